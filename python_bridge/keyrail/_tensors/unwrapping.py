"""Tensors that dispatch to their class, as containers of the plain tensors that a graph takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from keyrail import _core
from keyrail._core import SymBool, SymFloat, SymInt, Tensor
from keyrail._tensors import subclasses, trees
from keyrail._tensors.subclasses import same_sizes

# The parts that are not attributes, as they are written after the tensor's name.
_ITSELF, _SHAPE, _STRIDES, _CONTEXT = "", ".shape", ".stride()", ".__tensor_flatten__()[1]"


class Recipe(trees.Container):
    """How to make such a tensor from its parts."""

    def __init__(self, model: Tensor, context: Any, laid_out_like: str | None = None):
        self.cls = type(model)
        self.dtype = model.dtype
        self.context = context
        self.laid_out_like = laid_out_like

    def build(self, parts: dict[str, Any]) -> Tensor:
        special = (_ITSELF, _SHAPE, _STRIDES, _CONTEXT)
        inner = {path[1:]: part for path, part in parts.items() if path not in special}
        context = parts.get(_CONTEXT, self.context)
        if _ITSELF in parts:
            tensor: Tensor = parts[_ITSELF].as_subclass(self.cls)
            subclasses.set_state(tensor, context | inner)
            return tensor
        if self.laid_out_like is not None:
            shape, strides = inner[self.laid_out_like].shape, inner[self.laid_out_like].stride()
        else:
            shape = parts[_SHAPE]
            strides = parts[_STRIDES] if _STRIDES in parts else _row_major(shape)
        return subclasses.rebuild(self.cls, inner, context, shape, strides)

    def outline(self, parts: dict[str, str]) -> str:
        words = [f"{path[1:]}={part}" if path else part for path, part in parts.items()]
        words.append(f"dtype={self.dtype}")
        if self.context is not None:
            words.append(f"context={self.context!r:.200}")
        return f"{self.cls.__name__}({', '.join(words)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.cls)


def open_argument(x: object) -> tuple[Recipe, dict[str, Any]] | None:
    """The recipe and the parts, by path, or None for anything else than such a tensor."""
    if not isinstance(x, Tensor) or not _core.traits(x) & subclasses.DISPATCHES:
        return None
    if not subclasses.is_wrapper(x):
        return _open_attributes(x)
    inner, context = subclasses.inner_tensors(x)
    parts: dict[str, Any] = {f".{name}": tensor for name, tensor in inner.items()}
    for name, tensor in inner.items():
        if tensor.dtype is x.dtype and same_sizes(layout_of(tensor), layout_of(x)):
            return Recipe(x, context, name), parts
    parts[_SHAPE] = tuple(x.shape)
    if not same_sizes(x.stride(), _row_major(x.shape)):
        parts[_STRIDES] = tuple(x.stride())
    return Recipe(x, context), parts


def _open_attributes(x: Tensor) -> tuple[Recipe, dict[str, Any]]:
    state = subclasses.state_of(x)
    tensors = {f".{k}": state.pop(k) for k, v in list(state.items()) if isinstance(v, Tensor)}
    return Recipe(x, state), {_ITSELF: x.as_subclass(Tensor), **tensors}


def open_result(
    is_new: Callable[[Tensor], bool], x: object
) -> tuple[Recipe, dict[str, Any]] | None:
    """The same, but a replay also computes the symbols and tensors in the context.

    It also opens any tensor that the function has made and given a class or attributes.
    """
    if not isinstance(x, Tensor):
        return None
    opened = open_argument(x)
    if opened is None and (type(x) is not Tensor or object.__getstate__(x)) and is_new(x):
        opened = _open_attributes(x)
    if opened is not None:
        recipe, parts = opened
        computed = (SymInt, SymBool, SymFloat, Tensor)
        if any(isinstance(leaf, computed) for leaf in trees.flatten(recipe.context)[0]):
            parts[_CONTEXT], recipe.context = recipe.context, None
    return opened


def dispatching_instances(obj: object) -> list[Tensor]:
    """Returns the tensors that flattening opens, in the order in which they are built again."""
    found = []
    for leaf in trees.flatten(obj)[0]:
        if type(leaf) is not Tensor and (opened := open_argument(leaf)) is not None:
            found += [*dispatching_instances(opened[1]), leaf]
    return found


def layout_of(x: Tensor) -> tuple[int, ...]:
    return (*x.shape, *x.stride())


def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _core.new_shell(shape, None, None, "bool", "cpu").stride()
