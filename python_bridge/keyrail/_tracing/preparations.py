"""Recognising a test of `requires_grad` that only prepares for a gradient, and so needs no guard.

    if y.requires_grad:                x = x if x.requires_grad else x[...].requires_grad_()
        y.register_hook(fn)

Both ways through such a branch compute the same. Only the code shows that, since a trace takes one.
"""

from __future__ import annotations

from functools import lru_cache
from types import CodeType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dis import Instruction

_FILLERS = ("EXTENDED_ARG", "JUMP_FORWARD", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "TO_BOOL")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE", "LOAD_GLOBAL", "LOAD_NAME")
_LONGEST_BRANCH = 24

# What a branch may do, in the words of `_word`. `x` is the variable that was tested.
_HOOK = r"x \.register_hook( (x|name|constant|function|\.\w+))+ call drop"
_REQUIRE = r" \.requires_grad_( constant)? call"
_NEW_LEAF = rf"x (\.detach call|\.\.\. index){_REQUIRE}"


@lru_cache(maxsize=256)
def only_prepares(code: CodeType, offset: int, answer: bool) -> bool:
    """Whether what follows the answer would do for the other too. `offset` is the question's."""
    import dis
    import re

    steps = list(dis.get_instructions(code))
    at = max(i for i, step in enumerate(steps) if step.offset <= offset)
    variable, question = steps[at - 1 : at + 1]
    if question.argval != "requires_grad" or not variable.opname.startswith(
        (*_VARIABLES, "STORE_FAST_LOAD_FAST")
    ):
        return False
    name = variable.argval[-1] if isinstance(variable.argval, tuple) else variable.argval
    jump = _path(steps, steps[at + 1].offset)[0]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return False

    # The compiler may have copied the code where the two meet, so its place in the source counts.
    paths = [_path(steps, steps[steps.index(jump) + 1].offset), _path(steps, jump.argval)]
    first, second = ([(x.opname, x.argrepr, x.positions) for x in path] for path in paths)
    meeting = next((x for x in first if x in second), None)
    if meeting is None:
        return False
    if_true, if_false = (
        " ".join(_word(step, name) for step in path[: marks.index(meeting)])
        for path, marks in zip(paths, (first, second), strict=True)
    )
    if jump.opname.endswith("TRUE"):
        if_true, if_false = if_false, if_true
    # A replay can leave out a hook or a `requires_grad_()` that it has no use for, but not add one.
    allowed = [("x", _NEW_LEAF), ("", f"{_NEW_LEAF} assign")]
    allowed += [(_HOOK, "")] if answer else [("", f"x{_REQUIRE} (drop|assign)")]
    return any(re.fullmatch(a, if_true) and re.fullmatch(b, if_false) for a, b in allowed)


def _path(steps: list[Instruction], offset: int) -> list[Instruction]:
    """The first few steps from there, up to a return or a jump backwards."""
    path: list[Instruction] = []
    for step in steps:
        if step.offset < offset:
            continue
        if step.opname == "JUMP_FORWARD":
            offset = step.argval
        if step.opname not in _FILLERS:
            path.append(step)
        if len(path) == _LONGEST_BRANCH or step.opname.startswith(("RETURN", "JUMP_BACKWARD")):
            break
    return path


def _word(step: Instruction, name: str) -> str:
    kind, value = step.opname, step.argval
    if kind.startswith(_VARIABLES):
        values = value if isinstance(value, tuple) else [value]
        return " ".join("x" if each == name else "name" for each in values)
    if kind in ("LOAD_ATTR", "LOAD_METHOD"):
        return f".{value}"
    if kind == "LOAD_CONST":
        return "..." if value is Ellipsis else "?" if value is False else "constant"
    if kind in ("BUILD_TUPLE", "MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):
        return "function"
    if kind == "BINARY_SUBSCR" or (kind == "BINARY_OP" and step.argrepr == "[]"):
        return "index"
    if kind in ("STORE_FAST", "STORE_DEREF") and value == name:
        return "assign"
    return {"CALL": "call", "POP_TOP": "drop"}.get(kind, "?")
