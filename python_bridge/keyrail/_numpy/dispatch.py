"""Decides whether Keyrail or NumPy computes a call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

import keyrail as kr
from keyrail import Tensor
from keyrail._numpy import functions, linalg, plain_calls, plain_types, reductions, ufuncs, writes
from keyrail._numpy.common import ADAPTERS, Unsupported, store
from keyrail._numpy.fallback import NumPyCall

_ADAPTING_MODULES = (functions, linalg, reductions, writes)  # Importing them fills ADAPTERS.

# After these NumPy gets its turn: it may take what Keyrail does not, such as an array of strings
# or complex numbers to sort, and otherwise raises the error that its callers expect.
_DECLINED = (TypeError, ValueError, IndexError, OverflowError)

_WRITE_TO_FIRST = {"copyto", "fill_diagonal", "place", "put", "put_along_axis", "putmask"}

# Before NumPy 2.4, a function that is written in C has no signature.
_PARAMETERS_IN_C = {
    "concatenate": (1, ("arrays", "axis", "out")),
    "copyto": (2, ("dst", "src", "casting", "where")),
    "dot": (2, ("a", "b", "out")),
}


class _Signature(NamedTuple):
    name: str
    num_required: int
    positional: tuple[str, ...]  # Empty if unknown or unlimited.
    defaults: dict[str, Any]

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The required arguments, and by name the others that are not at their defaults."""
        named = dict(zip(self.positional, args, strict=False)) | kwargs
        if self.positional:
            args = [named.pop(name) for name in self.positional[: self.num_required]]
        return args, {
            key: value for key, value in named.items() if not self._is_default(key, value)
        }

    def _is_default(self, key: str, value: Any) -> bool:
        default = self.defaults.get(key, inspect.Parameter.empty)
        return value is default or (type(value) is str and value == default)


@cache
def _signature(function: Callable[..., Any]) -> _Signature:
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return _Signature(name, *_PARAMETERS_IN_C.get(name, (0, ())), {"out": None})
    is_unlimited = any(p.kind is p.VAR_POSITIONAL for p in parameters)
    positional = [p for p in parameters if p.kind < p.VAR_POSITIONAL and not is_unlimited]
    return _Signature(
        name,
        sum(p.default is p.empty for p in positional),
        tuple(p.name for p in positional),
        {p.name: p.default for p in parameters},
    )


def _is_foreign(kind: type, protocol: str) -> bool:
    """Whether a type gives NumPy's functions a meaning of its own, which a tensor would drop."""
    if kind in plain_types or issubclass(kind, (Tensor, kr.SymInt, kr.SymFloat, kr.SymBool)):
        return False
    if issubclass(kind, np.ndarray) and kind is not np.ndarray and hasattr(kind, "mask"):
        return True
    usual = getattr(np.ndarray, protocol)
    return getattr(kind, protocol, usual) is not usual


def _recover(
    error: Exception,
    name: str,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    written: Sequence[Any],
) -> Any:
    """Hands a call that Keyrail has declined to NumPy, if that can read the tensors."""
    if not isinstance(error, _DECLINED):
        raise error
    # Of a call that Keyrail merely lacks, its own error would say nothing useful.
    lacks = isinstance(error, Unsupported) or "unexpected keyword argument" in str(error)
    try:
        call = NumPyCall(name, args, kwargs, written)
    except (TypeError, BufferError, kr.DataDependentError) as refusal:
        if isinstance(error, kr.linalg.LinAlgError):
            raise np.linalg.LinAlgError(*error.args) from None
        raise (refusal if lacks else error) from None
    try:
        return call.run(function)
    except Exception as failure:
        failure.__suppress_context__ = lacks
        raise


def call_function(
    like: Tensor,
    function: Callable[..., Any],
    types: Collection[type],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    signature = _signature(function)
    name = signature.name
    required, named = signature.bind(args, kwargs)
    written = [named["out"]] if "out" in named else []
    if (
        name in _WRITE_TO_FIRST
        or named.get("overwrite_input")
        or (name == "nan_to_num" and not named.get("copy", True))
    ):
        written.append(required[0])
    try:
        adapter = ADAPTERS.get(name)
        if adapter is None or any(_is_foreign(kind, "__array_function__") for kind in types):
            raise Unsupported
        if not all(isinstance(x, Tensor) for x in written):
            raise Unsupported
        if name in functions.MADE_LIKE:
            named.pop("like", None)
            named.setdefault("device", like.device)
        out = None if adapter.takes_out else named.pop("out", None)
        result = adapter.function(*required, **named)
        if out is None:
            return result
        if out.shape != result.shape:
            raise ValueError(f"{name}: the result has shape {result.shape}, and out {out.shape}")
        return store(result, out)
    except Exception as error:
        return _recover(error, f"numpy.{name}", function, args, kwargs, written)


def _written_by_ufunc(method: str, inputs: Sequence[Any], options: dict[str, Any]) -> list[Any]:
    return [x for x in (inputs[:1] if method == "at" else options.get("out", ())) if x is not None]


def call_ufunc(ufunc: Any, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    try:
        function = ufuncs.function_for(ufunc)
        written = _written_by_ufunc(method, inputs, options)
        if (
            function is None
            or method not in ufuncs.METHODS
            or any(_is_foreign(type(x), "__array_ufunc__") for x in inputs)
            or not all(isinstance(x, Tensor) for x in written)
        ):
            raise Unsupported
        if ufunc.nin <= 2:
            plain_calls[ufunc] = function
            plain_types.update(type(x) for x in inputs if type(x).__module__ == "numpy")
        return ufuncs.METHODS[method](ufunc, function, *inputs, **options)
    except Exception as error:
        return recover_ufunc(error, ufunc, method, inputs, options)


def recover_ufunc(
    error: Exception, ufunc: Any, method: str, inputs: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
    written = _written_by_ufunc(method, inputs, options)
    return _recover(error, name, getattr(ufunc, method), inputs, options, written)
