"""The methods of Tensor that are operators, and those that need not be quick."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from keyrail import _core
from keyrail._core import Tensor
from keyrail._functions import shorthands, sorting
from keyrail._functions.dtypes import ML_DTYPES
from keyrail._functions.inspection import __array_namespace__, to_device
from keyrail._functions.statistics import cumprod, cumsum, std, var
from keyrail._gradients.grad_mode import is_grad_enabled, no_grad
from keyrail._numpy import __array_function__, __array_ufunc__
from keyrail._operators import imag, real
from keyrail._pickling import __copy__, __deepcopy__, __reduce_ex__, reduce_operator
from keyrail._runtime.exports import PLACES
from keyrail._runtime.ops import function_of, ops
from keyrail._tensors import printing, subclasses
from keyrail._tracing import questions
from keyrail.random import normal_, uniform_
from keyrail.typing import ArrayLike, DTypeLike

# These take their integers spread out too: `x.reshape(4, 1)`.
_VARIADIC = ("reshape", "transpose", "transpose_", "resize_")
_view_dtype = function_of("view_dtype")


def _part(view: Callable[[Tensor], Tensor]) -> property:
    """`x.real` or `x.imag`, to which one may assign."""

    def assign(self: Tensor, value: Any) -> None:
        view(self).copy_(value)

    return property(view, assign, doc=view.__doc__)


def ravel(self: Tensor) -> Tensor:
    """The elements along one axis, as a view where possible."""
    return self.contiguous().reshape(self.size)


def flatten(self: Tensor) -> Tensor:
    """A copy of the elements along one axis."""
    return self.reshape(self.size, copy=True)


def view(self: Tensor, dtype: Any, *sizes: Any) -> Tensor:
    """A view of the same bytes as another dtype; or, as in PyTorch, in another shape."""
    if sizes or isinstance(dtype, (int, tuple, list)):
        return self.reshape(dtype, *sizes, copy=False)
    result: Tensor = _view_dtype(self, dtype)
    return result


def zero_(self: Tensor) -> Tensor:
    """Sets every element to zero."""
    return self.fill_(False)


def fill(self: Tensor, value: ArrayLike) -> None:
    """Sets every element, as `fill_` does."""
    self.fill_(value)


def conjugate(self: Tensor) -> Tensor:
    """The complex conjugate of each element."""
    return self.conj()


def trace(
    self: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None
) -> Tensor:
    """The sum along a diagonal."""
    return shorthands.trace(self, offset, axis1, axis2, dtype)


def tobytes(self: Tensor) -> bytes:
    """The elements' bytes, in row-major order."""
    return bytes(_core.read_bytes(self))


def dot(self: Tensor, other: ArrayLike) -> Tensor:
    """`kr.dot(self, other)`."""
    return shorthands.dot(self, other)


def argsort(
    self: Tensor,
    axis: int | None = -1,
    *,
    descending: bool = False,
    stable: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """The indices that sort it along the axis, or flattened."""
    return sorting.argsort(self, axis, descending=descending, stable=stable, out=out)


def sort(self: Tensor, axis: int = -1, *, descending: bool = False, stable: bool = True) -> None:
    """Sorts it in place along the axis."""
    self.sort_(axis, descending=descending, stable=stable)


def nonzero(self: Tensor) -> tuple[Tensor, ...]:
    """For each axis, the indices of the nonzero elements, in row-major order."""
    return tuple(ops.nonzero(self))


def _is_recorded(x: Tensor) -> bool:
    return getattr(x, "requires_grad", False) and is_grad_enabled()


def _to_numpy(x: Tensor, copy: bool) -> Any:
    import numpy

    if x.dtype in ML_DTYPES:
        try:
            dtype = getattr(__import__("ml_dtypes"), x.dtype.name)
        except ImportError:
            raise TypeError(
                f"numpy: NumPy has no {x.dtype}; install ml_dtypes, or use x.astype(kr.float32)"
            ) from None
        bits = _core.uint8 if x.dtype.itemsize == 1 else _core.uint16
        return _to_numpy(x.view(bits), copy).view(dtype)
    if copy:
        return numpy.frombuffer(_core.read_bytes(x), x.dtype.name).reshape(x.shape)
    try:
        return numpy.asarray(memoryview(x))
    except BufferError:
        if not _is_recorded(x):
            raise
    with no_grad():
        return numpy.asarray(memoryview(x))


def numpy(self: Tensor) -> Any:
    """A NumPy array that shares its memory on the CPU, and is a copy from elsewhere."""
    return _to_numpy(self, copy=not self.is_cpu or subclasses.is_wrapper(self))


def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> Any:
    # NumPy asks only after the buffer protocol has failed, and drops the reason for that.
    if not self.is_cpu:
        raise TypeError(f"asarray: the tensor is on {self.device}; use x.numpy() to copy it")
    array = _to_numpy(self, copy=subclasses.is_wrapper(self) if copy is None else copy)
    if _is_recorded(self):
        raise RuntimeError(
            "asarray: the tensor requires a gradient, which NumPy would lose; compute with "
            "tensors, as in np.stack([x, y]) or a @ x, or read the values by x.detach(), "
            "x.numpy() or under no_grad()"
        )
    if dtype is None or array.dtype == dtype:
        return array
    if copy is False:
        raise ValueError(f"asarray: going from {self.dtype} to {dtype} needs a copy")
    return array.astype(dtype)


def __complex__(self: Tensor) -> complex:
    if not _core.assume(self.size == 1):
        raise TypeError(f"complex: needs a tensor with one element, not one of shape {self.shape}")
    return complex(self.item())


def __round__(self: Tensor, ndigits: int | None = None) -> Tensor | int:
    return int(self.round()) if ndigits is None else self.round(ndigits)


def __format__(self: Tensor, spec: str) -> str:
    if spec and self.ndim != 0:
        raise TypeError(f"format: {spec!r} needs a 0-d tensor, not one of shape {self.shape}")
    return format(printing.for_display(self).item(), spec) if spec else str(self)


def __contains__(self: Tensor, value: Any) -> bool:
    matches: object = self == value
    return isinstance(matches, Tensor) and bool(matches.any())


def _of_numpy_dtype(name: str) -> property:
    doc = f"The `{name}` of NumPy's dtype of the same name."
    return property(attrgetter(f"__numpy_dtype__.{name}"), doc=doc)


def add_methods() -> None:
    for name, op in PLACES["Tensor"].items():
        _core.make_method(op, name, name in _VARIADIC)

    methods = [ravel, flatten, numpy, __array__, __complex__, __format__, __contains__]
    methods += [__array_function__, __array_ufunc__, __array_namespace__, to_device, __round__]
    methods += [argsort, cumprod, cumsum, dot, nonzero, sort, std, var, view, zero_]
    methods += [conjugate, fill, tobytes, trace]
    methods += [normal_, uniform_]
    methods += [__copy__, __deepcopy__, __reduce_ex__]
    attributes = {method.__name__: method for method in methods} | {
        "real": _part(real),
        "imag": _part(imag),
        "is_fake": property(questions.is_fake),
        "__repr__": printing.describe,
        "__str__": printing.show,
        # Makes the operators of libraries that go by priority, such as pandas, step aside.
        "__array_priority__": 1000.0,
    }
    for name, value in attributes.items():
        setattr(Tensor, name, value)
    setattr(_core.Operator, "__reduce__", reduce_operator)  # noqa: B010
    # Libraries such as SciPy take the result of a NumPy function for an array, and ask for these.
    for name in ("char", "type"):
        setattr(_core.DType, name, _of_numpy_dtype(name))


def add_device_tests() -> None:
    """Adds `is_NAME` for each kind of device. Fake tensors need no plugin for the usual ones."""

    def test_for(kind: str) -> property:
        return property(lambda self: self.device.type == kind, doc=f"Whether it is on {kind}.")

    for kind in ("cpu", "cuda", "mtia", *_core.list_device_types()):
        if not hasattr(Tensor, f"is_{kind}"):
            setattr(Tensor, f"is_{kind}", test_for(kind))
