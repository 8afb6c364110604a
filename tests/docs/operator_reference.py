"""Writes docs/reference/operators.md from the definitions in plugins/ops."""

import textwrap
from pathlib import Path

import keyrail as kr
from keyrail._commands.ops import KINDS, facts_of, kind_of

PAGE = Path("docs/reference/operators.md")
COMMAND = "tools/bazel run //tests/docs:operator_reference"
OPENING = f"""\
# Operator reference

What each built-in operator computes. `keyrail ops NAME` prints the same entry, with the devices
that have a kernel for it, and `kr.ops.NAME` calls it. [Operators](../operators.md) has the rules
that they share.

A schema is written as [the plugin reference](plugin-api.md#schemas) describes. A negative axis
counts from the end. The matrices of linear algebra are the last two axes, and the axes before them
are batches. Of the derived forms, `NAME_` works in place, `NAME.out` writes to a tensor that you
give, and `NAME.pure` returns a new tensor where the operator would give a view or change an
argument.

This page is generated from the definitions in `plugins/ops`. After changing one, run
`{COMMAND}` from the root of the repository.

| Kind | What that means | Operators |
|---|---|---|
"""


def current():
    chosen = [op for op in kr.ops if op.plugin == "ops" and kind_of(op) in KINDS]
    lines = []
    for kind, meaning in KINDS.items():
        links = " ".join(f"[`{op.name}`](#{op.name})" for op in chosen if kind_of(op) == kind)
        lines.append(f"| {kind.capitalize()} | {meaning} | {links} |")
    for op in chosen:
        facts = " ".join(f"{label}: {text}." for label, text in facts_of(op).items())
        lines += ["", f"## {op.name}", "", f"`{op.schema}`", "", op.doc, ""]
        lines += textwrap.wrap(facts, 110)
    return OPENING + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current())
