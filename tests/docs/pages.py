"""Splits a page into its blocks of code. docs/building.md has the conventions."""

import dataclasses
import re
import textwrap
from pathlib import Path

_BLOCK = re.compile(
    r"(?:^ *<!-- (?P<note>[^\n]*) -->\n)?"
    r"^(?P<indent> *)```(?P<language>\S*)\n(?P<code>.*?)^(?P=indent)```$",
    re.DOTALL | re.MULTILINE,
)
_NOTE = re.compile(r"(from|save as|needs|not run:) (.+)")
_NEEDS = {
    "mpi": re.compile(r"^ *(mpirun|(import|from) mpi4py)\b", re.MULTILINE),
    "peers": re.compile(
        r"^ *(import|from) (einops|scipy|sklearn|torch|transformers|keyrail\.torch)\b", re.MULTILINE
    ),
}
_STARTS_PROGRAM = re.compile(r"^import keyrail\b", re.MULTILINE)


@dataclasses.dataclass
class Block:
    line: int  # That of its first line of code.
    language: str
    code: str
    notes: dict[str, str]
    output: str | None = None
    starts_program: bool = False
    environment: str = "toolchain"

    @property
    def runs(self):
        return self.language in ("python", "sh") and self.notes.keys() <= {"needs"}


def all_pages(root):
    return [Path(root, "README.md"), *sorted(Path(root, "docs").rglob("*.md"))]


def name_of(page):
    """Tells apart two pages of one file name, such as `plugins` and `reference-plugins`."""
    folder = page.parent.name
    return f"{folder}-{page.stem}" if folder == "reference" else page.stem


def prose_of(page):
    return _BLOCK.sub("", Path(page).read_text())


def blocks_of(page):
    text = Path(page).read_text()
    blocks, end = [], 0
    for found in _BLOCK.finditer(text):
        line = text.count("\n", 0, found.start("code")) + 1
        code = textwrap.dedent(found["code"])
        follows_code = blocks and blocks[-1].runs and not text[end : found.start()].strip()
        end = found.end()
        if follows_code and found["language"] in ("", "text") and blocks[-1].output is None:
            blocks[-1].output = code
            continue
        note = _NOTE.fullmatch(found["note"] or "")
        assert note or not found["note"], f"{page}:{line}: unknown note {found['note']!r}"
        blocks.append(Block(line, found["language"], code, {note[1]: note[2]} if note else {}))
    for program in _programs(blocks):
        needed = {name for block in program for name in _needs(block)}
        assert len(needed) <= 1 and needed <= _NEEDS.keys(), f"{page}: a program needs {needed}"
        for block in program:
            block.environment = next(iter(needed), "toolchain")
    return blocks


def _programs(blocks):
    """Groups the blocks that build on each other, and so have to run in one environment."""
    programs = [[]]
    for block in blocks:
        if block.runs and block.language == "python":
            block.starts_program = bool(_STARTS_PROGRAM.search(block.code))
        if block.starts_program or "needs" in block.notes:
            programs.append([])
        programs[-1].append(block)
    return programs


def _needs(block):
    if "needs" in block.notes:
        return {block.notes["needs"]}
    return {name for name, sign in _NEEDS.items() if block.runs and sign.search(block.code)}
