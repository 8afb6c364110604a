"""What the docs link to, name and quote exists. It reads the source tree, so it is never cached."""

import ast
import re
import runpy
import textwrap
import tomllib
from pathlib import Path

import pytest
from pages import all_pages, blocks_of, name_of, prose_of

ROOT = Path("README.md").resolve().parent
FOLDERS = "conformance|core|docs|examples|libs|plugins|python_bridge|tests|third_party|tools"
# What the docs tell the reader to make.
IMAGINED = re.compile(r"\bNAME\b|plugins/acme")

each_page = pytest.mark.parametrize("page", all_pages(ROOT), ids=name_of)


def links_in(page):
    found = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page)))
    return [link for link in found if not link.startswith("https://")]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def is_target(package, name):
    """Loops make names out of files and out of parts, so either will do."""
    build = ROOT / package / "BUILD.bazel"
    if not build.exists():
        return False
    return any(build.parent.glob(f"{name}*")) or name.partition("_")[0] in build.read_text()


@each_page
def test_links(page):
    assert [link for link in links_in(page) if not leads_somewhere(link, page)] == []


@each_page
def test_paths_and_targets(page):
    paths = re.findall(rf"`((?:{FOLDERS})/[\w./-]*)[` ]", page.read_text())
    assert [
        path for path in paths if not (ROOT / path).exists() and not IMAGINED.search(path)
    ] == []
    labels = re.findall(rf"//((?:{FOLDERS})(?:/\w+)*)(?::([\w.-]+))?", page.read_text())
    assert [x for x in labels if not is_target(*x) and not IMAGINED.search(":".join(x))] == []


@each_page
def test_each_block_is_run_or_quoted_or_says_why_not(page):
    for block in blocks_of(page):
        place = f"{page.name}:{block.line}"
        if "from" in block.notes:
            source = (ROOT / block.notes["from"]).read_text()
            indented = (textwrap.indent(block.code, " " * depth) for depth in (0, 2, 4, 8))
            assert any(code in source for code in indented), f"{place} is not in its file"
        elif block.language == "python":
            ast.parse(block.code, place)
        elif block.language == "toml":
            tomllib.loads(block.code)
        elif block.language not in ("sh", "text", ""):
            assert block.notes.keys() & {"save as", "not run:"}, f"nothing checks {place}"


@pytest.mark.parametrize("name", ["writing-a-device", "writing-kernels", "asynchronous-devices"])
def test_the_guides_to_devices_need_only_the_wheel(name):
    page = ROOT / f"docs/{name}.md"
    blocks = blocks_of(page)
    assert [link for link in links_in(page) if link.startswith("../")] == []
    shown = "\n".join([prose_of(page), *(block.code for block in blocks)])
    assert re.findall(rf"\b(?:{FOLDERS})/\S*", shown) == []
    quoted = {Path(block.notes["from"]).parent for block in blocks if "from" in block.notes}
    assert quoted <= {Path("python_bridge/keyrail/templates")}


@pytest.mark.parametrize("page, pages", [("README.md", "*.md"), ("docs/README.md", "**/*.md")])
def test_the_readme_lists_each_guide_and_the_index_every_page(page, pages):
    page = ROOT / page
    linked = {(page.parent / link.partition("#")[0]).resolve() for link in links_in(page)}
    assert set(ROOT.glob(f"docs/{pages}")) - linked - {page} == set()


def test_the_chart_shows_the_current_figures():
    draw = runpy.run_path(str(ROOT / "tests/benchmarks/chart.py"))["draw"]
    page = ROOT / "docs/performance.md"
    assert page.with_suffix(".svg").read_text() == draw(page.read_text())


def test_pages_that_the_source_names_exist():
    files = [file for folder in FOLDERS.split("|") for file in (ROOT / folder).rglob("*.*")]
    texts = {file: file.read_bytes() for file in files if file.is_file() and file.suffix != ".pyc"}
    named = {
        (name, file) for file in texts for name in re.findall(rb"docs/[\w/-]+\.md", texts[file])
    }
    assert named
    assert [(name, file) for name, file in named if not (ROOT / name.decode()).exists()] == []
