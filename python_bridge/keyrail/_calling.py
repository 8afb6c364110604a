"""How a graph's Python arguments and results correspond to its flat lists of inputs and outputs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from keyrail import _tree
from keyrail._core import Device, DType, GuardError, SymBool, SymFloat, SymInt, Tensor, asarray
from keyrail._unwrapping import open_argument

if TYPE_CHECKING:
    from inspect import Signature

    from keyrail._replay import Histories

_PLAIN_TYPES = (type(None), int, float, complex, str, bytes, DType, Device, type)
_SYMBOL_TYPES = (SymInt, SymBool, SymFloat)


class Arguments:
    """The structure of the traced call, and its arguments that are not inputs of the graph.

    The inputs are the tensors, and the ints whose labels `is_dynamic` accepts.
    """

    def __init__(
        self,
        signature: Signature | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_dynamic: Callable[[str], bool] = lambda label: False,
    ):
        self.signature = signature
        leaves, self.spec = self.flatten(args, kwargs)
        _refuse_tensor_keys(self.spec, "arguments")
        self.labels = self._labels(self.spec)
        self.integers = {
            i for i, leaf in enumerate(leaves) if _is_integer(leaf) and is_dynamic(self.labels[i])
        }
        self.others = {
            i: _tree.specialize(leaf)
            for i, leaf in enumerate(leaves)
            if not _is_array(leaf) and i not in self.integers
        }
        self.has_subclasses = self.spec != _tree.flatten(self.bind(args, kwargs))[1]
        # The usual call needs no flattening.
        self._flat_types = None
        if self.spec == _tree.flatten(((None,) * len(leaves), {}))[1] and not self.others:
            self._flat_types = [int if i in self.integers else Tensor for i in range(len(leaves))]

    def flatten(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], _tree.Spec]:
        return _tree.flatten(self.bind(args, kwargs), open_argument)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Passes by position all that can be."""
        if kwargs and self.signature is not None:
            try:
                bound = self.signature.bind(*args, **kwargs)
            except TypeError:
                pass  # The function, or the comparison of structures, will complain.
            else:
                args, kwargs = bound.args, bound.kwargs
        return args, kwargs

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[Any]:
        """Checks everything but the graph's inputs, and returns those."""
        if not kwargs and [type(arg) for arg in args] == self._flat_types:
            return args
        leaves, spec = self.flatten(args, kwargs)
        if spec != self.spec:
            raise GuardError(
                f"the graph assumes that it is called as {self._outline(self.spec)}, "
                f"but it is called as {self._outline(spec)}"
            )
        inputs = []
        for i, leaf in enumerate(leaves):
            if i in self.others:
                if not _same_argument(self.others[i], _tree.specialize(leaf)):
                    self._refuse(self._guard(i), leaf)
            elif i in self.integers:
                if not _is_integer(leaf):
                    self._refuse(f"{self.labels[i]} is an int of 64 bits", leaf)
                inputs.append(leaf)
            elif isinstance(leaf, Tensor):
                inputs.append(leaf)
            elif _is_array(leaf):
                inputs.append(asarray(leaf))
            else:
                self._refuse(f"{self.labels[i]} is a tensor", leaf)
        return inputs

    @staticmethod
    def _refuse(guard: str, found: object) -> NoReturn:
        raise GuardError(f"the graph assumes that {guard}, but it is {_show(found)}")

    def guards(self) -> list[str]:
        return [self._guard(i) for i in self.others]

    def _guard(self, index: int) -> str:
        value = self.others[index]
        return f"{self.labels[index]} {'==' if _is_value(value) else 'is'} {_show(value)}"

    def _labels(self, spec: _tree.Spec) -> list[str]:
        assert spec is not None
        positional, named = spec[2]
        assert positional is not None and named is not None
        names = self._positional_names(len(positional[2])) + list(named[1] or ())
        specs = positional[2] + named[2]
        return [path for pair in zip(specs, names, strict=True) for path in _tree.paths(*pair)]

    def _positional_names(self, count: int) -> list[str]:
        names: list[str] = []
        rest = "args"
        for parameter in self.signature.parameters.values() if self.signature else ():
            if parameter.kind == parameter.VAR_POSITIONAL:
                rest = parameter.name
            elif parameter.kind < parameter.VAR_POSITIONAL:
                names.append(parameter.name)
        return names[:count] + [f"{rest}[{i}]" for i in range(count - len(names))]

    def _outline(self, spec: _tree.Spec) -> str:
        args, kwargs = _tree.unflatten(
            spec,
            [_Text("_")] * len(self._labels(spec)),
            lambda recipe, parts: _Text(recipe.outline(parts)),
        )
        return f"({', '.join([*map(repr, args), *(f'{k}={v!r}' for k, v in kwargs.items())])})"


class Results:
    """The structure of what the function returned, and its results that are not outputs."""

    histories: Histories | None = None

    def __init__(self, leaves: list[Any], spec: _tree.Spec, arguments: Arguments):
        _refuse_tensor_keys(spec, "results")
        self._spec = spec
        self._others = {i: leaf for i, leaf in enumerate(leaves) if not is_output(leaf)}
        self.num_outputs = len(leaves) - len(self._others)
        for i, leaf in self._others.items():
            if not _is_plain(leaf) and all(leaf is not arg for arg in arguments.others.values()):
                # It might hold tensors, which no replay would renew.
                path = list(_tree.paths(spec, "result"))[i]
                raise TypeError(
                    f"make_graph: {path} is a {type(leaf).__name__}; a traced function returns "
                    "tensors and plain values, in tuples, lists and dicts"
                )

    def build(self, outputs: Sequence[Any], builder: Callable[..., Any] | None = None) -> Any:
        if self._spec is None and outputs:
            return outputs[0]
        return _tree.unflatten(self._spec, merge(outputs, self._others), builder)


def is_output(leaf: object) -> bool:
    """Whether a replay has to compute this result again."""
    return isinstance(leaf, Tensor) or type(leaf) in _SYMBOL_TYPES


def merge(computed: Iterable[Any], others: dict[int, Any]) -> list[Any]:
    """Returns all the leaves, from the inputs or outputs and the other leaves by position."""
    leaves = list(computed)
    for position, leaf in others.items():
        leaves.insert(position, leaf)
    return leaves


def signature_of(function: Callable[..., Any]) -> Signature | None:
    import inspect  # Here, since it takes longer to import than Keyrail.

    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


class _Text(str):
    def __repr__(self) -> str:
        return str(self)


def _is_numpy(value: object, kind: str) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, getattr(numpy, kind))


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) or _is_numpy(value, "ndarray")


def _is_integer(value: Any) -> bool:
    return type(value) is SymInt or (type(value) is int and -(2**63) <= value < 2**63)


def _refuse_tensor_keys(spec: _tree.Spec, where: str) -> None:
    if _tree.has_tensor_key(spec):
        raise TypeError(
            f"make_graph: a dict among the {where} has a tensor in a key, which a graph cannot "
            "follow; make the tensor a value"
        )


def _is_plain(value: object) -> bool:
    from enum import Enum

    return isinstance(value, (*_PLAIN_TYPES, Enum, range)) or _is_numpy(value, "generic")


def _is_value(value: object) -> bool:
    """Whether an equal object would do as well as this one."""
    return _is_plain(value) or isinstance(value, (slice, frozenset))


def _same_argument(traced: object, given: object) -> bool:
    if traced is given:
        return True
    if type(traced) is not type(given) or not _is_value(traced):
        return False
    if isinstance(traced, (float, complex, slice)) or _is_numpy(traced, "generic"):
        return repr(traced) == repr(given)  # It tells 0.0 from -0.0, and lets NaN equal NaN.
    return traced == given


def _show(value: object) -> str:
    if _is_value(value):
        return repr(value)
    if hasattr(type(value), "__dlpack__") and not _is_array(value):
        return "an array of another library; convert it with kr.from_dlpack"
    return "a tensor" if _is_array(value) else f"the {type(value).__name__} at {id(value):#x}"
