"""A misspelt `"name"_op` compiles, and fails only when it is called. This reads the source tree."""

import re
from pathlib import Path

import keyrail as kr

ROOT = Path("README.md").resolve().parent
FOLDERS = ["conformance", "core", "examples", "libs", "plugins", "python_bridge"]


def test_every_literal_names_an_operator():
    literals = {
        (name, str(file.relative_to(ROOT)))
        for folder in FOLDERS
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".cc", ".h") and file.parent.name != "tests"
        for name in re.findall(r'"([^"\s]+)"_op\b', file.read_text())
    }
    assert len(literals) > 100
    assert sorted(each for each in literals if each[0] not in kr.ops) == []
