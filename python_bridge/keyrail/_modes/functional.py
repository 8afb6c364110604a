"""Functional mode: a function keeps its meaning, and the modes below see only pure operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal, ParamSpec, TypeVar

from keyrail._core import mode_pop, mode_push
from keyrail._runtime.ops import ops

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def functionalize(
    f: Callable[_Args, _Result], remove: Literal["mutations", "mutations_and_views"] = "mutations"
) -> Callable[_Args, _Result]:
    """Returns a function that does what `f` does, by way of pure operators.

    The only writes that a trace or a device sees are the last steps: one `copy_` into each input or
    captured tensor that `f` changed. With `remove="mutations_and_views"` it sees copies in place of
    views too.

        graph = kr.make_graph(kr.functionalize(f))(x)
    """
    if not callable(f):
        raise TypeError(f"functionalize: expected a function, got {type(f).__name__}")
    if remove not in ("mutations", "mutations_and_views"):
        raise ValueError(
            f"functionalize: remove must be 'mutations' or 'mutations_and_views', not {remove!r}"
        )
    new_mode, finish = ops.functional.new_mode, ops.functional.finish
    remove_views = remove == "mutations_and_views"

    # A callable object's attributes are its state, which a copy would not follow.
    @functools.wraps(f, updated=())
    def functional(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        mode = new_mode(remove_views)
        try:
            mode_push("functional", mode)  # In here, since Ctrl-C can land right after it.
            return f(*args, **kwargs)
        finally:
            try:
                mode_pop("functional", mode)
            finally:
                finish(mode)

    return functional
