"""Graph files. The proxy plugin writes the graph; this adds how Python calls it, as JSON.

Files that exist depend on the words here, which docs/reference/graph-files.md lists.
"""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections import OrderedDict, namedtuple
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import Parameter, Signature
from typing import Any

from keyrail import _core
from keyrail._core import Device, DType, Object, PluginError, Tensor
from keyrail._graphs.calling import Arguments, Results
from keyrail._graphs.replay import Histories
from keyrail._nn.quantized import Quantized
from keyrail._runtime.ops import ops
from keyrail._tensors import trees
from keyrail._tracing.attributes import ABSENT, AttributeGuard, Input
from keyrail._tracing.grad_uses import from_rows, to_rows
from keyrail._tracing.plain_values import is_numpy
from keyrail._tracing.questions import FAKE, GRAD_MODE, QUESTIONS, GradGuard
from keyrail.typing import DeviceLike

_Loaded = tuple[Object, Arguments, Results]

_KINDS = {
    "positional": Parameter.POSITIONAL_ONLY,
    "either": Parameter.POSITIONAL_OR_KEYWORD,
    "*": Parameter.VAR_POSITIONAL,
    "keyword": Parameter.KEYWORD_ONLY,
    "**": Parameter.VAR_KEYWORD,
}
_TYPES = {kind.__name__: kind for kind in (bool, int, float, complex)}
_SEQUENCES = {kind.__name__: kind for kind in (tuple, list, frozenset)}
_MAPPINGS = {"dict": dict, "ordered_dict": OrderedDict}


class _Slot:
    """A leaf that is an input or an output of the graph."""


_COMPUTED, _INTEGER = _Slot(), _Slot()


def save(handle: Object, arguments: Arguments, results: Results, path: Any) -> None:
    path, interface = os.fsdecode(path), _describe(arguments, results)
    with _reporting("save", path):
        ops.proxy.save(handle, path, interface)


def load(path: Any, device: DeviceLike | None, captured: bool = True) -> _Loaded:
    path = os.fsdecode(path)
    with _reporting("load_graph", path):
        handle, interface = ops.proxy.load(path, device, captured)
    return _rebuild(handle, interface, f"load_graph: {path}")


def to_bytes(handle: Object, arguments: Arguments, results: Results) -> bytes:
    interface = _describe(arguments, results)
    with _reporting("pickle"):
        return bytes(_core.read_bytes(ops.proxy.serialize(handle, interface)))


def from_bytes(data: bytes) -> _Loaded:
    with _reporting("pickle"):
        handle, interface = ops.proxy.deserialize(_core.asarray(memoryview(data), device="cpu"))
    return _rebuild(handle, interface, "pickle")


@contextmanager
def _reporting(name: str, path: str | None = None) -> Iterator[None]:
    """Names the function that was called, and gives an OSError its usual subclass."""
    try:
        yield
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        if isinstance(error, OSError) and (found := re.search(r"\(errno (\d+)\)$", str(error))):
            raise OSError(int(found[1]), os.strerror(int(found[1])), path) from None
        error.args = (re.sub(r"^proxy::\w+", name, str(error)),)
        raise


# ---- Writing


def _describe(arguments: Arguments, results: Results) -> str:
    slots = [
        _INTEGER if i in arguments.integers else _COMPUTED for i in range(len(arguments.labels))
    ]
    leaves = [arguments.others.get(i, slot) for i, slot in enumerate(slots)]
    for label, leaf in zip(arguments.labels, leaves, strict=True):
        _encode(leaf, label)  # So that an error names the argument.
    args, kwargs = trees.unflatten(arguments.spec, leaves, _refuse_subclass)
    words = {kind: word for word, kind in _KINDS.items()}
    parameters = arguments.signature and [
        [parameter.name, words[parameter.kind], parameter.default is not parameter.empty]
        for parameter in arguments.signature.parameters.values()
    ]
    fields = {
        "parameters": parameters,
        "args": _encode(args, "an argument's key"),
        "kwargs": _encode(kwargs, "an argument's key"),
        "result": _encode(
            results.build([_COMPUTED] * results.num_outputs, _refuse_subclass), "a result"
        ),
    }
    if (histories := results.histories) is not None and histories.uses:
        fields["passes"] = [histories.has_backward, histories.has_grads, to_rows(histories.uses)]
    fields |= {key: rows for key, rows in _describe_guards(arguments).items() if rows}
    return json.dumps(fields, separators=(",", ":"))


def _describe_guards(arguments: Arguments) -> dict[str, list[Any]]:
    """The loaded graph has its own captured tensors, and no class of the program's, to guard."""
    facts = arguments.facts
    return {
        "unordered": sorted(arguments.unordered),
        "followed": sorted(arguments.followed.items()),
        "classes": [[leaf, cls.__name__] for leaf, cls in arguments.classes.items()],
        "attributes": [
            [label, owner.place, name, *([] if value is ABSENT else [_encode(value, label)])]
            for label, owner, name, value in (x for x in facts if isinstance(x, AttributeGuard))
            if type(owner) is Input
        ],
        "autograd": [
            x for x in facts if isinstance(x, GradGuard) and not isinstance(x.subject, Tensor)
        ],
    }


def _refuse_subclass(recipe: Any, parts: object) -> None:
    raise TypeError(
        f"a graph file cannot hold the class {recipe.cls.__name__}; trace a function that takes "
        "and returns the tensors inside it"
    )


def _encode(value: Any, label: str) -> Any:
    def each(items: Any) -> list[Any]:
        return [_encode(item, label) for item in items]

    kind = type(value)
    if value is None or kind in (bool, str):
        return value
    if kind is _Slot:
        return ["integer" if value is _INTEGER else "slot"]
    if kind in _SEQUENCES.values():
        return [
            kind.__name__,
            *(sorted(each(value), key=repr) if kind is frozenset else each(value)),
        ]
    if kind in _MAPPINGS.values():
        return ["dict" if kind is dict else "ordered_dict", *map(each, value.items())]
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        _named_tuple(kind.__name__, kind._fields)  # Better to fail now than when it is loaded.
        return ["named_tuple", kind.__name__, list(kind._fields), *each(value)]
    if trees.is_dataclass(kind):
        attributes = trees.attributes_of(value)
        fields = [name for name in attributes if name in (trees.fields_of(kind) or ())]
        _dataclass(kind.__name__, fields)
        return ["dataclass", kind.__name__, fields, *map(each, attributes.items())]
    if kind in (slice, range):
        return [kind.__name__, *each((value.start, value.stop, value.step))]
    if kind is complex:
        return ["complex", value.real.hex(), value.imag.hex()]
    if kind in (int, float, bytes):
        return [kind.__name__, hex(value) if kind is int else value.hex()]
    if kind in (DType, Device):
        return ["dtype", value.name] if kind is DType else ["device", str(value)]
    if value is ...:
        return ["ellipsis"]
    if kind is type and value in _TYPES.values():
        return ["type", value.__name__]
    if is_numpy(value, "generic") and value.dtype.kind in "biufc":
        return ["numpy", value.dtype.name, value.tobytes().hex()]
    raise TypeError(
        f"a graph file cannot hold {label}, an object of type {kind.__name__}; trace a function "
        "that captures the object, or that uses a plain value in its place"
    )


# ---- Reading


class _ByFields(type):
    """Makes a class equal to any of its name and kind, and fields if it is a named tuple.

    Loading cannot import the program's own.
    """

    def __eq__(cls, other: object) -> bool:
        mine, theirs = (
            [getattr(c, a, None) for a in ("__name__", "_fields")] + [dataclasses.is_dataclass(c)]
            for c in (cls, other)
        )
        return mine == theirs

    def __ne__(cls, other: object) -> bool:
        return not cls == other

    def __hash__(cls) -> int:
        return hash(cls.__name__)


def _named_tuple(name: str, fields: Any) -> Any:
    # namedtuple accepts only identifiers.
    return _ByFields(name, (namedtuple(name, fields, rename=True),), {"__slots__": ()})


def _dataclass(name: str, fields: list[str]) -> Any:
    if (name, fields) == (Quantized.__name__, [*Quantized._keyrail_fields]):
        return Quantized
    # make_dataclass accepts only identifiers.
    return _ByFields(name, (dataclasses.make_dataclass(name, fields),), {})


def _dtype(name: str) -> DType:
    dtype = getattr(_core, name, None)
    if not isinstance(dtype, DType):
        raise ValueError(f"there is no dtype {name!r}")
    return dtype


def _numpy_scalar(name: str, digits: str) -> Any:
    import numpy

    if not re.fullmatch(r"bool|(u?int|float|complex)\d+", name):
        raise ValueError(f"there is no dtype {name!r}")
    return numpy.frombuffer(bytes.fromhex(digits), name)[0]


_LEAVES: dict[str, Callable[..., Any]] = {
    "slot": lambda: _COMPUTED,
    "integer": lambda: _INTEGER,
    "int": lambda digits: int(digits, 16),
    "float": float.fromhex,
    "complex": lambda real, imag: complex(float.fromhex(real), float.fromhex(imag)),
    "bytes": bytes.fromhex,
    "dtype": _dtype,
    "device": Device,
    "ellipsis": lambda: ...,
    "type": _TYPES.__getitem__,
    "numpy": _numpy_scalar,
}


def _decode(tree: Any) -> Any:
    if tree is None or isinstance(tree, (bool, str)):
        return tree
    word, *rest = tree
    if word in _SEQUENCES:
        return _SEQUENCES[word](map(_decode, rest))
    if word in _MAPPINGS:
        return _MAPPINGS[word]((_decode(key), _decode(item)) for key, item in rest)
    if word == "named_tuple":
        return _named_tuple(rest[0], rest[1])._make(map(_decode, rest[2:]))
    if word == "dataclass":
        attributes = [(name, _decode(item)) for name, item in rest[2:]]
        if any(
            name.startswith("__") and name.endswith("__") for name in [*rest[1], *dict(attributes)]
        ):
            raise ValueError("a dataclass has an attribute with a special name")
        return trees.with_attributes(_dataclass(rest[0], rest[1]), attributes)
    if word in ("slice", "range"):
        return (slice if word == "slice" else range)(*map(_decode, rest))
    return _LEAVES[word](*rest)


def _rebuild(handle: Object, interface: str, context: str) -> _Loaded:
    _, inputs, _, outputs = ops.proxy.outline(handle, constants=False)
    slots = [_COMPUTED if kind == "value" else _INTEGER for kind, _ in inputs]
    try:
        if not interface:  # It was saved from C.
            result = _COMPUTED if len(outputs) == 1 else (_COMPUTED,) * len(outputs)
            return handle, *_calling(None, tuple(slots), {}, result, slots, len(outputs))
        fields = json.loads(interface)
        signature = None
        if fields["parameters"] is not None:
            signature = Signature([_parameter(*each) for each in fields["parameters"]])
        args, kwargs, result = (_decode(fields[key]) for key in ("args", "kwargs", "result"))
        arguments, results = _calling(signature, args, kwargs, result, slots, len(outputs))
        if "passes" in fields:
            results.histories = _histories(fields, slots.count(_COMPUTED), result)
        _restore_guards(arguments, slots, fields)
        return handle, arguments, results
    except ImportError as error:
        raise PluginError(f"{context}: the graph file needs {error.name}") from None
    except (
        ValueError,
        TypeError,
        LookupError,
        ArithmeticError,
        RecursionError,
        AttributeError,
        SyntaxError,
    ) as error:
        raise ValueError(
            f"{context}: the graph file is corrupted: its interface is not valid: {error!r:.200}"
        ) from None


def _restore_guards(arguments: Arguments, slots: list[_Slot], fields: dict[str, Any]) -> None:
    tensors = {i for i, slot in enumerate(slots) if slot is _COMPUTED}

    def tensor_input(place: Any) -> int:
        if type(place) is not int or place not in tensors:
            raise ValueError(f"input {place!r} is not a tensor")
        return place

    facts: list[AttributeGuard | GradGuard] = []
    for label, place, name, *value in fields.get("attributes", ()):
        stored = _decode(*value) if value else ABSENT
        facts.append(AttributeGuard(str(label), Input(tensor_input(place)), str(name), stored))
    for label, place, question, answer in fields.get("autograd", ()):
        if question not in QUESTIONS:
            raise ValueError(f"there is no question {question!r}")
        subject = None if question in (GRAD_MODE, FAKE) else tensor_input(place)
        facts.append(GradGuard(str(label), subject, question, bool(answer)))
    classes = {leaf: _ByFields(name, (), {}) for leaf, name in fields.get("classes", ())}
    if not all(type(leaf) is int and 0 <= leaf < len(arguments.labels) for leaf in classes):
        raise ValueError("a class belongs to no argument")
    arguments.assume(facts, classes)
    arguments.unordered = set(map(tuple, fields.get("unordered", ())))
    arguments.followed = {tuple(made): tuple(given) for made, given in fields.get("followed", ())}


def _histories(fields: dict[str, Any], num_inputs: int, result: Any) -> Histories:
    has_backward, has_grads, rows = fields["passes"]
    _, grads = result if has_grads else (None, ())
    uses = from_rows(rows, num_inputs, len(trees.flatten(result)[0]), len(grads))
    return Histories(num_inputs, uses, bool(has_backward), bool(has_grads))


def _parameter(name: str, kind: str, has_default: bool) -> Parameter:
    return Parameter(name, _KINDS[kind], default=None if has_default else Parameter.empty)


def _calling(
    signature: Signature | None, args: Any, kwargs: Any, result: Any, slots: list[_Slot], count: int
) -> tuple[Arguments, Results]:
    if type(args) is not tuple or type(kwargs) is not dict or {*map(type, kwargs)} - {str}:
        raise TypeError("the arguments are not a tuple and a dict")
    with_slots = Arguments(signature, args, kwargs)
    leaves = list(with_slots.others.values())
    results, results_spec = trees.flatten(result)
    if [x for x in leaves if type(x) is _Slot] != slots or count != sum(
        type(x) is _Slot for x in results
    ):
        raise ValueError("it does not match the graph's inputs and outputs")

    tensor = _core.asarray(bytearray(1), device="cpu")
    dynamic = {label for label, x in zip(with_slots.labels, leaves, strict=True) if x is _INTEGER}
    examples = [tensor if x is _COMPUTED else 0 if x is _INTEGER else x for x in leaves]
    args, kwargs = trees.unflatten(with_slots.spec, examples)
    arguments = Arguments(signature, args, kwargs, dynamic.__contains__)
    outputs = [tensor if type(x) is _Slot else x for x in results]
    # A result that is not plain, such as a slice, has to count as an argument that was passed on.
    passed_on = Arguments(None, tuple(results), {})
    return arguments, Results(outputs, results_spec, passed_on)
