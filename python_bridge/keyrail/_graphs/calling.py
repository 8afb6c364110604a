"""How a graph's Python arguments and results correspond to its flat lists of inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from types import CellType, CodeType, FunctionType
from typing import TYPE_CHECKING, Any, NoReturn

from keyrail._core import GuardError, SymBool, SymFloat, SymInt, Tensor, asarray, mode_top
from keyrail._tensors import trees
from keyrail._tensors.unwrapping import Recipe, dispatching_instances, open_argument
from keyrail._tracing.dict_order import Order
from keyrail._tracing.plain_values import is_array, is_plain, is_value, same_argument, show
from keyrail._tracing.questions import listeners

if TYPE_CHECKING:
    from inspect import Signature

    from keyrail._graphs.replay import Histories
    from keyrail._tracing.attributes import AttributeGuard
    from keyrail._tracing.questions import GradGuard

_SYMBOL_TYPES = (SymInt, SymBool, SymFloat)


class _Reordered(list[Any]):
    """The inputs of a call whose dicts have other orders than in the trace."""

    orders: dict[trees.Place, list[int]]


class Arguments:
    """The structure of the traced call, and its arguments that are not inputs of the graph.

    The inputs are the tensors, and the ints whose labels `is_dynamic` accepts.
    """

    # What the function has asked. Whoever makes the graph sets them, with `assume`.
    facts: Sequence[AttributeGuard | GradGuard] = ()
    # The dicts whose order the function has not looked at.
    unordered: Collection[trees.Place] = ()
    # For a dict in the result that has the order of one of those, as a gradient does: its place.
    followed: Mapping[trees.Place, trees.Place] = {}

    def __init__(
        self,
        signature: Signature | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_dynamic: Callable[[str], bool] = lambda label: False,
        inputs: list[Any] | None = None,
    ):
        """It adds this call's inputs to `inputs`."""
        self.signature = signature
        leaves, self.spec = self.flatten(args, kwargs)
        self.is_flat = self.spec == (
            tuple,
            None,
            ((tuple, None, (None,) * len(leaves)), (dict, (), ())),
        )
        self.kinds = () if self.is_flat else trees.kinds(self.spec)
        if not self.is_flat:
            _refuse_tensor_keys(self.spec, "arguments")
        if listeners:  # The dicts may be an outer trace's.
            self.spec = trees.replace_dicts(self.spec, lambda place, kind, keys: dict)
        self.labels = self._labels(self.spec)
        self.integers = {
            i for i, leaf in enumerate(leaves) if _is_integer(leaf) and is_dynamic(self.labels[i])
        }
        self.others = {
            i: trees.specialize(leaf)
            for i, leaf in enumerate(leaves)
            if not is_array(leaf) and i not in self.integers
        }
        # By place among the leaves, the class of each input that is not a plain tensor.
        self.classes = {
            i: type(leaf)
            for i, leaf in enumerate(leaves)
            if type(leaf) is not Tensor and isinstance(leaf, Tensor)
        }
        self.has_subclasses = Recipe in map(type, self.kinds)
        if inputs is not None:
            inputs += [
                leaf if isinstance(leaf, Tensor) or i in self.integers else asarray(leaf)
                for i, leaf in enumerate(leaves)
                if i not in self.others
            ]
        # The usual call needs no flattening.
        self._flat_types = None
        if self.is_flat and not self.others:
            self._flat_types = [
                int if i in self.integers else self.classes.get(i, Tensor)
                for i in range(len(leaves))
            ]

    def assume(self, facts: Sequence[AttributeGuard | GradGuard], classes: Any = None) -> None:
        self.facts = facts
        self.classes = classes or self.classes
        if facts or classes:
            self._flat_types = None

    def flatten(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[list[Any], trees.Spec]:
        return trees.flatten(self.bind(args, kwargs), open_argument)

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
        inputs: list[Any] = []
        if spec != self.spec:
            inputs = _Reordered()
            leaves, inputs.orders = self._arrange(leaves, spec)
        if listeners:
            self._pass_orders_on(spec)
        for i, leaf in enumerate(leaves):
            if i in self.others:
                if not same_argument(self.others[i], trees.specialize(leaf)):
                    self._refuse(self._guard(i), leaf)
            elif i in self.integers:
                if not _is_integer(leaf):
                    self._refuse(f"{self.labels[i]} is an int of 64 bits", leaf)
                inputs.append(leaf)
            elif type(leaf) is Tensor and i not in self.classes:
                inputs.append(leaf)
            else:
                inputs.append(self._as_tensor(i, leaf))
        if self.facts and not _is_estimating():
            # A wrapper has its own `requires_grad`.
            wrappers = dispatching_instances(self.bind(args, kwargs)) if self.has_subclasses else []
            subjects = inputs + wrappers
            for fact in self.facts:
                fact.check(subjects)
        return inputs

    def _as_tensor(self, index: int, leaf: Any) -> Tensor:
        if not is_array(leaf):
            self._refuse(f"{self.labels[index]} is a tensor", leaf)
        tensor: Tensor = leaf if isinstance(leaf, Tensor) else asarray(leaf)
        if self.classes.get(index, Tensor) != type(tensor) and not _is_estimating():  # noqa: E721
            raise GuardError(
                f"the graph assumes that {self._class_guard(index)}, "
                f"but it is {type(tensor).__name__}"
            )
        return tensor

    def _arrange(self, leaves: list[Any], spec: trees.Spec) -> tuple[list[Any], Any]:
        orders: dict[trees.Place, list[int]] = {}
        arranged = trees.arrange(self.spec, spec, iter(leaves), orders)
        if arranged is not None and all(place in self.unordered for place in orders):
            return arranged, orders
        raise GuardError(
            f"the graph assumes that it is called as {_outline(self.spec)}, "
            f"but it is called as {_outline(spec)}"
            + ("" if arranged is None else "; the function went through the keys unsorted")
        )

    def _pass_orders_on(self, spec: trees.Spec) -> None:
        """Under a trace, that one's function depends on whatever orders this graph's did."""
        is_reordered = spec != self.spec
        for place, kind in trees.containers(spec):
            if type(kind) is Order:
                is_free = place in self.unordered and place not in self.followed.values()
                kind.matters |= is_reordered or not is_free

    def follow(self, result: Any, inputs: Sequence[Any]) -> Any:
        """Gives the dicts in the result that were made from arguments the orders of this call's."""
        if type(inputs) is not _Reordered or not self.followed:
            return result

        def builder(place: trees.Place, kind: Any, keys: Any) -> Any:
            order = inputs.orders.get(self.followed[place]) if place in self.followed else None
            if order is None or len(order) != len(keys):
                return kind
            return lambda pairs: dict(map(list(pairs).__getitem__, order))

        leaves, spec = trees.flatten(result)
        return trees.unflatten(trees.replace_dicts(spec, builder), leaves)

    @staticmethod
    def _refuse(guard: str, found: object) -> NoReturn:
        raise GuardError(f"the graph assumes that {guard}, but it is {show(found)}")

    def guards(self) -> list[str]:
        classes = map(self._class_guard, self.classes)
        return [*map(self._guard, self.others), *classes, *map(str, self.facts)]

    def _class_guard(self, index: int) -> str:
        return f"type({self.labels[index]}) is {self.classes.get(index, Tensor).__name__}"

    def _guard(self, index: int) -> str:
        value = self.others[index]
        return f"{self.labels[index]} {'==' if is_value(value) else 'is'} {show(value)}"

    def _labels(self, spec: trees.Spec) -> list[str]:
        assert spec is not None
        positional, named = spec[2]
        assert positional is not None and named is not None
        names = self._positional_names(len(positional[2])) + list(named[1] or ())
        specs = positional[2] + named[2]
        return [path for pair in zip(specs, names, strict=True) for path in trees.paths(*pair)]

    def _positional_names(self, count: int) -> list[str]:
        names: list[str] = []
        rest = "args"
        for parameter in self.signature.parameters.values() if self.signature else ():
            if parameter.kind == parameter.VAR_POSITIONAL:
                rest = parameter.name
            elif parameter.kind < parameter.VAR_POSITIONAL:
                names.append(parameter.name)
        return names[:count] + [f"{rest}[{i}]" for i in range(count - len(names))]


class Results:
    """The structure of what the function returned, and its results that are not outputs."""

    histories: Histories | None = None

    def __init__(self, leaves: list[Any], spec: trees.Spec, arguments: Arguments):
        _refuse_tensor_keys(spec, "results")
        self._spec = spec
        self._others = {i: leaf for i, leaf in enumerate(leaves) if not is_output(leaf)}
        self.num_outputs = len(leaves) - len(self._others)
        for i, leaf in self._others.items():
            if not is_plain(leaf) and all(leaf is not arg for arg in arguments.others.values()):
                # It might hold tensors, which no replay would renew.
                path = list(trees.paths(spec, "result"))[i]
                raise TypeError(
                    f"make_graph: {path} is a {type(leaf).__name__}; a traced function returns "
                    "tensors and plain values, in tuples, lists, dicts and dataclasses"
                )

    def build(self, outputs: Sequence[Any], builder: Callable[..., Any] | None = None) -> Any:
        if self._spec is None and outputs:
            return outputs[0]
        return trees.unflatten(self._spec, merge(outputs, self._others), builder)


def is_output(leaf: object) -> bool:
    """Whether a replay has to compute this result again."""
    return isinstance(leaf, Tensor) or type(leaf) in _SYMBOL_TYPES


def merge(computed: Iterable[Any], others: dict[int, Any]) -> list[Any]:
    """Returns all the leaves, from the inputs or outputs and the other leaves by position."""
    leaves = list(computed)
    if not others:
        return leaves
    rest = iter(leaves)
    return [others[i] if i in others else next(rest) for i in range(len(leaves) + len(others))]


def signature_of(function: Callable[..., Any]) -> Signature | None:
    is_bare = type(function) is FunctionType and not (
        function.__defaults__ or function.__kwdefaults__ or vars(function)
    )
    return _signature_of_code(function.__code__) if is_bare else _read_signature(function)


@lru_cache(maxsize=256)  # Reading one takes a tenth of a small trace.
def _signature_of_code(code: CodeType) -> Signature | None:
    closure = tuple(CellType() for _ in code.co_freevars)
    return _read_signature(FunctionType(code, {}, closure=closure))


def _read_signature(function: Callable[..., Any]) -> Signature | None:
    import inspect  # Here, since it takes longer to import than Keyrail.

    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def _is_integer(value: Any) -> bool:
    return type(value) is SymInt or (type(value) is int and -(2**63) <= value < 2**63)


def _refuse_tensor_keys(spec: trees.Spec, where: str) -> None:
    if trees.has_tensor_key(spec):
        raise TypeError(
            f"make_graph: a dict among the {where} has a tensor in a key, which a graph cannot "
            "follow; make the tensor a value"
        )


def _is_estimating() -> bool:
    """An estimate passes plain stand-ins for the caller's tensors."""
    return mode_top("estimate") is not None


def _outline(spec: Any) -> str:
    (_, _, positional), (_, names, named) = spec[2]
    keywords = map("{}={}".format, names, map(trees.outline, named))
    return f"({', '.join([*map(trees.outline, positional), *keywords])})"
