"""Follows a page as a reader would, in the working directory, and compares what it prints.

Usage: reader.py PAGE ENVIRONMENT [LINE]
"""

import ast
import contextlib
import io
import os
import re
import subprocess
import sys
import tempfile
import types
from collections import defaultdict
from pathlib import Path

from pages import blocks_of


def compare(place, printed, shown):
    """Runs of white space are all alike, and `...` stands for any text."""
    parts = [re.escape(" ".join(part.split())) for part in shown.split("...")]
    if not re.fullmatch(".*".join(parts), " ".join(printed.split())):
        sys.exit(f"{place}: the page shows\n{shown}\nbut the output is\n{printed}")


def shown_in_comments(source):
    """For each `print(...)  # text`: the lines of the call, and the text."""
    lines = source.encode().split(b"\n")
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "print":
            rest = lines[node.end_lineno - 1][node.end_col_offset :].decode().strip()
            if rest.startswith("#"):
                yield node.lineno, rest[1:].strip()


def run_python(page, block, namespace):
    source = "\n" * (block.line - 1) + block.code
    in_comments = dict(shown_in_comments(source))
    printed = defaultdict(io.StringIO)

    def sorting_print(*values, **options):
        line = sys._getframe(1).f_lineno
        print(*values, **({"file": printed[line]} if line in in_comments else {}) | options)

    namespace["print"] = sorting_print
    with contextlib.redirect_stdout(io.StringIO()) as rest:
        exec(compile(source, page, "exec"), namespace)
    for line, shown in in_comments.items():
        compare(f"{page}:{line}", printed[line].getvalue(), shown)
    return rest.getvalue()


def run_shell(page, block):
    """What the commands export stays set for the blocks that follow."""
    with tempfile.NamedTemporaryFile() as exported:
        script = f"{block.code}env -0 >{exported.name}"
        done = subprocess.run(["bash", "-euo", "pipefail", "-c", script], stdout=subprocess.PIPE)
        if done.returncode != 0:
            sys.exit(f"{page}:{block.line}: exit status {done.returncode}\n{done.stdout.decode()}")
        os.environb.update(pair.split(b"=", 1) for pair in exported.read().split(b"\0")[:-1])
    return done.stdout.decode()


def follow(page, environment, first_line="0"):
    program = sys.modules["__main__"] = types.ModuleType("__main__")
    for block in blocks_of(page):
        if block.environment != environment or block.line < int(first_line):
            continue
        if block.starts_program and "keyrail" in sys.modules:
            command = [sys.executable, __file__, page, environment, str(block.line)]
            sys.exit(subprocess.call(command))
        if "save as" in block.notes:
            Path(block.notes["save as"]).parent.mkdir(parents=True, exist_ok=True)
            Path(block.notes["save as"]).write_text(block.code)
        if not block.runs:
            continue
        if block.language == "python":
            printed = run_python(page, block, vars(program))
        else:
            printed = run_shell(page, block)
        if block.output is not None:
            compare(f"{page}:{block.line}", printed, block.output)


if __name__ == "__main__":
    follow(*sys.argv[1:])
