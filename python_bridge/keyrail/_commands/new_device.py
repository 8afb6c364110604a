"""`keyrail new-device`: writes the source of a working device."""

import re
import shlex
from pathlib import Path

from keyrail._core import Device

_PACKAGE = Path(__file__).absolute().parents[1]
_RULE = """\
load("//tools/build:defs.bzl", "keyrail_plugin")

keyrail_plugin(
    name = "acme",
    srcs = ["acme.c"],
    deps = ["//core:abi"],
)
"""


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


def _create(path: Path, template: str, name: str) -> None:
    with path.open("x", encoding="utf-8") as file:
        file.write(template.replace("acme", name))


def write_device(name: str, folder: Path) -> str:
    """Writes NAME.c and a Bazel file, never over another file, and says what to do next."""
    _check_name(name)
    source = folder / f"{name}.c"
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        _create(source, (_PACKAGE / "templates/acme.c").read_text(encoding="utf-8"), name)
    except FileExistsError:
        raise ValueError(f"{source} already exists, and was left as it is") from None

    # Several devices may share a folder, which has only one Bazel file.
    build = next((path for path in [folder / "BUILD"] if path.is_file()), folder / "BUILD.bazel")
    try:
        _create(build, _RULE, name)
        report = f"Wrote {source} and {build}.\n"
    except FileExistsError:
        rule = _RULE.replace("acme", name)
        report = f"Wrote {source}. {build} was left as it is; for Bazel, add:\n\n{rule}"

    c_file, library, place = (
        shlex.quote(str(path)) for path in (source, source.with_suffix(".so"), folder.absolute())
    )
    return (
        f"{report}\nTo build the device and check it:\n\n"
        f'  cc -std=c11 -shared -fPIC -I"$(keyrail include-dir)" {c_file} -o {library}\n'
        f"  KEYRAIL_PLUGIN_PATH={place} keyrail check {name}"
    )
