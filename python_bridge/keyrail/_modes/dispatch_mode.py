"""Modes that are written in Python."""

from __future__ import annotations

from typing import Any, Self

from keyrail import _core
from keyrail._core import Operator
from keyrail._modes.mode_stack import Changes


class DispatchMode(_core.Setting):
    """Sees every operator that this thread calls inside `with mode:`. Override `dispatch`.

        class Logging(kr.DispatchMode):
            def dispatch(self, op, args, kwargs):
                print(op)
                return op(*args, **kwargs)

    Modes nest, and the one entered last sees a call first. One instance can be entered again, and
    by several threads.
    """

    __slots__ = ()

    def dispatch(self, op: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Gives the operator's results. Whatever it calls continues below this mode.

        Defaults are filled in, and `kwargs` holds the keyword-only arguments. Returning
        `NotImplemented` passes the call on as it is.
        """
        return NotImplemented

    def _keyrail_changes(self) -> tuple[Self, Changes]:
        return self, (("python_modes", _core.hold(self)),)
