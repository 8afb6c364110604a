"""Subclasses of Tensor: those that are the tensor, and wrappers, which have no data themselves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar, cast

from keyrail import _core
from keyrail._core import Operator, Tensor
from keyrail._runtime.ops import ops
from keyrail._tensors import trees
from keyrail.typing import DeviceLike, DTypeLike

_Subclass = TypeVar("_Subclass", bound=Tensor)

# As in objects.h.
WRAPPER, DISPATCHES, OWN_LAYOUT = 1, 2, 4

# The attribute in which a twin notes the state of its original that it was made from.
_DRESSED_AS = "_keyrail_dressed_as"

# Whether any tensor with data has dispatched to its class. Until then no graph can hold one.
data_dispatches = False


def is_wrapper(x: Tensor) -> bool:
    return bool(_core.traits(x) & WRAPPER)


def same_sizes(a: Sequence[int], b: Sequence[int]) -> bool:
    """Compares them as text, since `==` would guard on symbols."""
    return repr(tuple(a)) == repr(tuple(b))


def _overrides(cls: type, name: str) -> bool:
    return any(name in vars(base) for base in cls.__mro__[: cls.__mro__.index(Tensor)])


def _has_own_layout(cls: type) -> bool:
    return any(_overrides(cls, name) for name in ("shape", "stride", "device"))


def _traits_of(cls: Any, caller: str) -> int:
    if not isinstance(cls, type) or not issubclass(cls, Tensor):
        raise TypeError(f"{caller}: expected a subclass of Tensor, not {cls!r}")
    dispatches = DISPATCHES if _overrides(cls, "__keyrail_dispatch__") else 0
    return dispatches | (OWN_LAYOUT if _has_own_layout(cls) else 0)


def _instantiate(cls: type[_Subclass], tensor: Tensor, traits: int) -> _Subclass:
    self = _core.bind_subclass(cls, tensor, traits)
    if traits & OWN_LAYOUT:
        # If it has no attributes yet, it is asked again after `__init__`.
        with suppress(AttributeError):
            self.refresh_layout()
    return self


def _new_shell(shape: Any, strides: Any, offset: Any, dtype: Any, device: Any) -> Tensor:
    shell = _core.new_shell(shape, strides, offset, dtype, device)
    fake = _core.mode_top("fake")
    return shell if fake is None else ops.fake.alias(fake, shell)


# ---- Methods of Tensor


def make_wrapper(
    cls: type[_Subclass],
    shape: Sequence[int],
    strides: Sequence[int] | None = None,
    storage_offset: int | None = None,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> _Subclass:
    """An instance of `cls` with this layout and no data. Its operators go to the class.

    Sizes may be SymInts. Strides are in elements, and row-major by default.
    """
    traits = _traits_of(cls, "make_wrapper")
    if not traits & DISPATCHES:
        raise TypeError(f"make_wrapper: {cls.__name__} does not define __keyrail_dispatch__")
    dtype = _core.float64 if dtype is None else dtype
    device = _core.resolve_device(None) if device is None else device
    try:
        shell = _new_shell(shape, strides, storage_offset, dtype, device)
    except (TypeError, ValueError) as error:
        error.args = (str(error).replace("new_shell", "make_wrapper", 1),)
        raise
    self = _instantiate(cls, shell, traits | WRAPPER)
    if requires_grad:
        ops.autograd.set_requires_grad(self, True)
    return self


def as_subclass(self: Tensor, cls: type[_Subclass]) -> _Subclass:
    """A view of all of it that is an instance of `cls`. `kr.Tensor` gives a plain one."""
    global data_dispatches
    traits = _traits_of(cls, "as_subclass")
    if is_wrapper(self):
        raise TypeError(f"as_subclass: a {type(self).__name__} is a wrapper, with no data to view")
    view: Any = _core.call_plainly(Tensor.__getitem__, (self, ...))
    if view is self or type(view) is not Tensor:
        raise TypeError("as_subclass: a mode did not give a new, plain view of the tensor")
    data_dispatches |= bool(traits & DISPATCHES)
    return cast("_Subclass", view) if cls is Tensor else _instantiate(cls, view, traits)


def refresh_layout(self: Tensor) -> None:
    """Asks a subclass for its own `shape`, `stride()` and `device`, and stores them for C.

    That happens by itself at creation, and after each operator that goes to the class.
    """
    shape, strides = tuple(self.shape), tuple(self.stride())
    stored_shape = vars(Tensor)["shape"].__get__(self)
    reshaped = not same_sizes(shape, stored_shape)
    if (
        reshaped
        or not same_sizes(strides, Tensor.stride(self))
        or vars(Tensor)["device"].__get__(self) != self.device
    ):
        kept = None if reshaped and not _overrides(type(self), "stride") else strides
        offset = None if is_wrapper(self) else self.storage_offset()
        _core.take_layout(self, _new_shell(shape, kept, offset, self.dtype, self.device))


def __keyrail_dispatch__(
    cls: type, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    """Runs the operator on the tensors themselves, as if they were plain. For `super()`."""
    if any(isinstance(x, Tensor) and is_wrapper(x) for x in trees.flatten((args, kwargs))[0]):
        return NotImplemented
    return _core.call_plainly(functools.partial(op, **kwargs), args)


def __init_subclass__(cls: type[Tensor], **keywords: Any) -> None:
    super(Tensor, cls).__init_subclass__(**keywords)
    if not _has_own_layout(cls):
        return
    initialize: Callable[..., None] = cls.__init__

    @functools.wraps(initialize)
    def __init__(self: Tensor, *args: Any, **kwargs: Any) -> None:
        if initialize is not object.__init__:
            initialize(self, *args, **kwargs)
        if type(self) is cls:
            self.refresh_layout()

    setattr(cls, "__init__", __init__)  # noqa: B010


def _keyrail_read(cls: Any, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Dispatches a read. The host needs data, though the class may wrap all that it returns."""
    result = cls.__keyrail_dispatch__(op, args, kwargs)
    if not isinstance(result, Tensor) or not is_wrapper(result):
        return result
    parts = [part for part in state_of(result).values() if isinstance(part, Tensor)]
    return parts[0] if len(parts) == 1 else result


def dress(self: _Subclass, fake: Tensor, mode: _core.Object) -> _Subclass:
    """Gives a fake stand-in this tensor's class and attributes, with twins as inner tensors.

    What fake mode has since done to the stand-in stays, until this tensor itself changes.
    """
    flattens = is_wrapper(self) and hasattr(self, "__tensor_flatten__")
    inner, context = inner_tensors(self) if flattens else ({}, None)
    twins = {name: twin_of(mode, tensor) for name, tensor in inner.items()}
    state = state_of(self)
    # A twin keeps no real tensor alive that it has no use for.
    marks = {k: id(v) if isinstance(v, Tensor) else v for k, v in state.items()} | twins
    if type(fake) is not Tensor and _same_items(getattr(fake, _DRESSED_AS, None), marks):
        return cast("_Subclass", fake)
    model = rebuild(type(self), twins, context, fake.shape, fake.stride()) if flattens else self
    if type(fake) is not Tensor:
        for name in state_of(fake):
            Tensor.__delattr__(fake, name)
    elif type(model) is not Tensor:
        fake = _core.bind_subclass(type(model), fake, _core.traits(model))
    if type(fake) is not Tensor:
        set_state(fake, {_DRESSED_AS: marks})
    dressed: _Subclass = set_state(fake, state_of(model))
    return dressed


def _same_items(a: dict[str, Any] | None, b: dict[str, Any]) -> bool:
    def same(x: object, y: object) -> bool:
        return x is y or (type(x) is type(y) is int and x == y)

    return a is not None and a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)


# ---- Attributes and inner tensors


def state_of(x: Tensor) -> dict[str, Any]:
    """Its attributes, with those in `__slots__`."""
    state: Any = object.__getstate__(x)
    found = (state[0] or {}) | state[1] if isinstance(state, tuple) else dict(state or ())
    found.pop(_DRESSED_AS, None)
    return found


def set_state(x: Any, state: dict[str, Any]) -> Any:
    for name, value in state.items():
        Tensor.__setattr__(x, name, value)
    return x


def inner_tensors(wrapper: Any) -> tuple[dict[str, Tensor], Any]:
    """The tensors that `__tensor_flatten__` names, and its context."""
    kind = type(wrapper).__name__
    if not hasattr(wrapper, "__tensor_flatten__") or not hasattr(wrapper, "__tensor_unflatten__"):
        raise TypeError(
            f"{kind} needs __tensor_flatten__ and __tensor_unflatten__, to list its inner tensors"
        )
    match wrapper.__tensor_flatten__():
        case [[*names], context] if all(isinstance(name, str) for name in names):
            inner = {name: getattr(wrapper, name) for name in names}
        case _:
            raise TypeError(f"{kind}.__tensor_flatten__ must give a list of names, and a context")
    for name, tensor in inner.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{kind}.__tensor_flatten__ names {name!r}, which is a {type(tensor).__name__}, "
                "not a tensor"
            )
    return inner, context


def rebuild(cls: Any, inner: dict[str, Tensor], context: Any, shape: Any, strides: Any) -> Tensor:
    wrapper = cls.__tensor_unflatten__(inner, context, shape, strides)
    if not isinstance(wrapper, Tensor) or not is_wrapper(wrapper):
        raise TypeError(
            f"{cls.__name__}.__tensor_unflatten__ gave a {type(wrapper).__name__}, not a wrapper"
        )
    if _core.traits(wrapper) & OWN_LAYOUT:
        wrapper.refresh_layout()
    return wrapper


def twin_of(mode: _core.Object, x: Tensor) -> Tensor:
    twin: Tensor = ops.fake.twin(mode, x)
    return twin if twin is x else dress(x, twin, mode)


def copy_flags(stand_in: Tensor, original: Tensor) -> None:
    if (copy := _core.find_op("autograd::copy_flags")) is not None:
        copy(stand_in, original)


# ---- Copies and pickles


def reduce(x: Tensor) -> tuple[Any, ...]:
    if is_wrapper(x):
        fields: Any = (tuple(x.shape), tuple(x.stride()), x.dtype.name, str(x.device))
    else:
        fields = x.as_subclass(Tensor).detach()
    return load_subclass, (type(x), fields, x.requires_grad), x.__getstate__()


def load_subclass(cls: type[Tensor], fields: Any, requires_grad: bool = False) -> Tensor:
    if isinstance(fields, Tensor):
        return (
            fields.as_subclass(cls).requires_grad_() if requires_grad else fields.as_subclass(cls)
        )
    shape, strides, dtype, device = fields
    return make_wrapper(
        cls, shape, strides, dtype=dtype, device=device, requires_grad=requires_grad
    )


def add_methods() -> None:
    for method in (as_subclass, refresh_layout):
        setattr(Tensor, method.__name__, method)
    setattr(Tensor, "_keyrail_dress", dress)  # noqa: B010
    for function in (__keyrail_dispatch__, __init_subclass__, _keyrail_read):
        setattr(Tensor, function.__name__, classmethod(function))
    setattr(Tensor, "make_wrapper", staticmethod(make_wrapper))  # noqa: B010
