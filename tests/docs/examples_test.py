"""The code in the README and the docs runs as it stands, and prints what they show."""

import configparser
import os
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
from pages import all_pages, blocks_of, name_of
from tests.devices.shell import shell

ENVIRONMENT = os.environ.get("DOCS_ENVIRONMENT", "toolchain")
READER = Path(__file__).with_name("reader.py")
PAGES = [
    page
    for page in all_pages(".")
    if any(block.runs and block.environment == ENVIRONMENT for block in blocks_of(page))
]


def install_entry_points(site):
    """As pip would. The package itself is already on the path."""
    groups = tomllib.loads(Path("pyproject.toml").read_text())["project"]["entry-points"]
    (info := site / "keyrail-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: keyrail\nVersion: 0\n")
    entries = configparser.ConfigParser()
    entries.read_dict(groups)
    with open(info / "entry_points.txt", "w") as file:
        entries.write(file)


def follow(page, folder):
    install_entry_points(folder / "site")
    command = shlex.join(["python", str(READER), str(page.absolute()), ENVIRONMENT])
    return shell(f'PYTHONPATH="$PYTHONPATH:$PWD/site" {command}', folder)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_reader_can_follow(page, tmp_path):
    shutil.copytree("examples", tmp_path / "examples", copy_function=shutil.copyfile)
    for block in blocks_of(page):
        if (quoted := Path(block.notes.get("from", ""))).is_file():
            (tmp_path / quoted).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(quoted, tmp_path / quoted)
    result = follow(page, tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.skipif(ENVIRONMENT != "toolchain", reason="it is the same in every environment")
@pytest.mark.parametrize(
    "text, complaint",
    [
        ("```python\nprint(1 + 1)  # 3\n```", "page.md:2: the page shows"),
        ("```python\nif False:\n    print(1)  # 1\n```", "page.md:3: the page shows"),
        ("```python\nprint('a b c')\n```\n\n```\na ... d\n```", "page.md:2: the page shows"),
        ("```sh\necho a\n```\n```text\nb\n```", "page.md:2: the page shows"),
        ("- Item\n  ```sh\n  false | cat\n  echo a\n  ```", "page.md:3: exit status 1"),
        ("```python\nimport keyrail\nx = 1\n```\n```python\nimport keyrail\nx\n```", "NameError"),
    ],
)
def test_a_wrong_page_fails(text, complaint, tmp_path):
    (page := tmp_path / "page.md").write_text(text)
    result = follow(page, tmp_path)
    assert result.returncode != 0
    assert complaint in result.stderr
