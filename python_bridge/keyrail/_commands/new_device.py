"""`keyrail new-device`: writes the source of a working device, and the files that build it."""

import os
import re
import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from keyrail._core import Device


class _Kind(NamedTuple):
    template: str
    headers: str  # Their Bazel target.


KINDS = {
    "minimal": _Kind("acme.c", "//core:abi"),
    "async": _Kind("async.c", "//core:abi"),
    "generated": _Kind("generated.c", "//core:codegen"),
}

_PACKAGE = Path(__file__).absolute().parents[1]
_RULE = """\
load("//tools/build:defs.bzl", "keyrail_plugin")

keyrail_plugin(
    name = "{name}",
    srcs = ["{name}.c"],
    deps = ["{headers}"],
)
"""
_PACKAGE_FILES = ["pyproject.toml", "setup.py"]


def _check_name(name: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise ValueError(
            f"{name!r} cannot name a device: use a lower-case letter, "
            "and then lower-case letters, digits and underscores"
        )
    try:
        Device(name)
    except ValueError:
        raise ValueError(
            f"{name!r} cannot name a device: x.is_{name} has another meaning"
        ) from None
    if any((_PACKAGE / "lib").rglob(f"{name}.so")):
        raise ValueError(f"{name!r} cannot name a device: it is one of Keyrail's own plugins")


def _template(file: str, name: str) -> str:
    return (_PACKAGE / "templates" / file).read_text(encoding="utf-8").replace("acme", name)


def _first_existing(folder: Path, names: list[str]) -> Path | None:
    return next((folder / name for name in names if os.path.lexists(folder / name)), None)


def _create_all_or_none(folder: Path, files: dict[Path, str]) -> None:
    with ExitStack() as undo:
        for level in [*reversed(folder.parents), folder]:
            if not level.is_dir():
                level.mkdir()
                undo.callback(level.rmdir)
        for path, text in files.items():
            with path.open("x", encoding="utf-8") as file:
                undo.callback(path.unlink)
                file.write(text)
        undo.pop_all()


def write_device(name: str, folder: Path, kind: str) -> str:
    """Writes NAME.c and the files that build it, never over another, and says what to do next."""
    _check_name(name)
    source = folder / f"{name}.c"
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    if os.path.lexists(source):
        raise ValueError(f"{source} already exists, and was left as it is")
    files = {source: _template(KINDS[kind].template, name)}
    c_file, library, place = (
        shlex.quote(str(path)) for path in (source, source.with_suffix(".so"), folder.absolute())
    )
    advice = [
        "To build the device and check it:\n\n"
        f'  cc -std=c11 -shared -fPIC -I"$(keyrail include-dir)" {c_file} -o {library}\n'
        f"  KEYRAIL_PLUGIN_PATH={place} keyrail check {name}"
    ]

    # Several devices may share a folder, which has only one Python package and one Bazel file.
    if taken := _first_existing(folder, [*_PACKAGE_FILES, "setup.cfg"]):
        advice.append(f"{taken} was left as it is. For a Python package, choose another folder.")
    else:
        files |= {folder / file: _template(f"{file}.in", name) for file in _PACKAGE_FILES}
        advice.append(f"To make a wheel of it:\n\n  pip wheel --no-deps {place}")
    rule = _RULE.format(name=name, headers=KINDS[kind].headers)
    if taken := _first_existing(folder, ["BUILD.bazel", "BUILD"]):
        advice.append(f"{taken} was left as it is; for Bazel, add:\n\n{rule.rstrip()}")
    else:
        files[folder / "BUILD.bazel"] = rule

    _create_all_or_none(folder, files)
    return "\n\n".join([f"Wrote {', '.join(map(str, files))}.", *advice])
