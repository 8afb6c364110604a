"""NumPy's protocols, by which its functions and ufuncs run Keyrail's operators on tensors.

The other modules here import NumPy, so they load only once NumPy has called a tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache
from types import ModuleType
from typing import Any

from keyrail._core import Tensor

# What `array + tensor` needs: Keyrail's function for each ufunc that has been met, and the types
# of operand that are known to leave the call to us.
plain_calls: dict[Any, Callable[..., Any]] = {}
plain_types: set[type] = {Tensor, bool, int, float}


@cache
def _dispatch() -> ModuleType:
    from keyrail._numpy import dispatch

    return dispatch


def __array_ufunc__(self: Tensor, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
    function = plain_calls.get(ufunc)
    if (
        function is None
        or options
        or method != "__call__"
        or type(inputs[0]) not in plain_types
        or type(inputs[-1]) not in plain_types
    ):
        return _dispatch().call_ufunc(ufunc, method, inputs, options)
    try:
        return function(*inputs)
    except Exception as error:
        return _dispatch().recover_ufunc(error, ufunc, method, inputs, options)


def __array_function__(
    self: Tensor,
    function: Callable[..., Any],
    types: Collection[type],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    return _dispatch().call_function(self, function, types, args, kwargs)
