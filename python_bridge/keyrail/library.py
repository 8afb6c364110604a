"""Defining operators, and giving them kernels that are written in Python.

op = kr.library.define("demo::square_sum(SymInt a, SymInt b) -> SymInt")
handle = kr.library.impl(op, "composite", lambda a, b: a * a + b * b)
handle.remove()
"""

from __future__ import annotations

import os
from _thread import RLock
from collections.abc import Callable, Iterable
from typing import Any, Self, overload

from keyrail import _core
from keyrail._core import Operator

__all__ = ["Registration", "define", "dispatch_tables_built", "hold", "impl", "unknown_size"]

_Kernel = Callable[..., Any]

_TAGS = (
    *("pointwise", "factory", "host_scalars", "device_argument", "cross_device"),
    *("dynamic_shape", "random", "uses_offset", "checks_data"),
)
# The host and the bridge rely on what these operators do to memory.
_RESERVED_TAGS = frozenset({"host_copy", "reads_data", "shares_data", "literal", "in_place_view"})
_ROLES = {"composite": "decomposition", "shape": "rule"}

_lock = RLock()
# A forked child must find no registration half made.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)
# This interpreter's, oldest first.
_registrations: dict[Operator, list[Registration]] = {}
_implied_rules: dict[Operator, int] = {}


class Registration:
    """A kernel that `impl` installed. It stays until `remove`, or the end of a `with` block."""

    __slots__ = ("__weakref__", "_function", "_role", "_undo", "key", "op")

    def __init__(self, op: Operator, key: str, role: str, function: _Kernel) -> None:
        self.op = op
        self.key = key
        self._role = role
        # Held as the runtime holds it, so that the interpreter gets it back when it closes.
        self._function: _core.Object | None = _core.hold(function)
        with _lock:
            if role == "derivative":
                self._undo = _take_over_derivative(op)
            else:
                target = None if key in _ROLES else key
                self._undo = [_core.register_kernel(op, role, target, function)]
            _registrations[op] = [*_registrations.get(op, ()), self]
            _update_implied_rule(op)

    def remove(self) -> None:
        """Uncovers what the kernel overrode. Calls that are running finish with it."""
        with _lock:
            if self._function is None:
                return
            for registration in self._undo:
                _core.unregister(registration)
            _registrations[self.op] = [r for r in _registrations[self.op] if r is not self]
            _update_implied_rule(self.op)
            self._function = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def __repr__(self) -> str:
        return f"<{'removed ' if self._function is None else ''}{self.key} kernel of {self.op}>"


def define(
    schema: str,
    *,
    tags: str | Iterable[str] = (),
    doc: str = "",
    in_place: bool = False,
    out: bool = False,
) -> Operator:
    """Adds an operator, such as `"demo::scale(Tensor x, float by=2.0) -> Tensor"`, for good.

    `tags` tell modes what the schema cannot, such as "random" or "dynamic_shape". `in_place` also
    derives `demo::scale_`, and `out` lets it take `out=`.
    """
    names = (tags,) if isinstance(tags, str) else tuple(tags)
    for name in names:
        if name not in _TAGS:
            raise ValueError(f"define: {name!r} is not one of the tags {', '.join(_TAGS)}")
    return _core.define(schema, doc, names, bool(in_place) | bool(out) << 1)


@overload
def impl(op: Operator | str, key: str, function: _Kernel) -> Registration: ...
@overload
def impl(op: Operator | str, key: str) -> Callable[[_Kernel], Registration]: ...
def impl(op: Operator | str, key: str, function: Any = ...) -> Any:
    """Gives an operator a kernel, over any that it has for that key. It is also a decorator.

    The function takes the operator's arguments, with defaults filled in. The keys are:

    - "composite": computes the results with other operators.
    - "shape": takes fake tensors, and gives ones with the results' shapes and dtypes.
    - "derivative": takes `(grad, result, *args)`, and gives a gradient for each argument.
    - A kind of device, such as "cpu": computes the results there.
    - A mode, such as "autocast": stands in for the operator while that mode is on.

    A function that returns `NotImplemented` passes the call to the kernel that it overrode.
    """
    op = _find(op)
    role = _role_of(key)
    _check_allowed(op, key, role)

    def register(kernel: _Kernel) -> Registration:
        if not callable(kernel):
            raise TypeError(f"impl: a kernel must be callable, not {type(kernel).__name__}")
        return Registration(op, key, role, _with_known_keywords(op, kernel))

    return register if function is ... else register(function)


def unknown_size(*, min: int = 0, max: int) -> int:
    """For the shape rule of a "dynamic_shape" operator: a size that depends on data."""
    return _core.unknown_size(min, max)


def hold(function: _Kernel) -> _core.Object:
    """An object that a plugin can keep, and give to the service `python::call` to run it."""
    return _core.hold(function)


def dispatch_tables_built() -> int:
    """How often the process has had to work out an operator's kernels, having missed the cache."""
    return _core.dispatch_tables_built()


def _find(op: Operator | str) -> Operator:
    if isinstance(op, Operator):
        return op
    if not isinstance(op, str):
        raise TypeError(f"impl: expected an operator of kr.ops or its name, not {op!r}")
    if (found := _core.find_op(op)) is None:
        raise ValueError(f"impl: there is no operator {op!r}")
    return found


def _with_known_keywords(op: Operator, kernel: _Kernel) -> _Kernel:
    """Schemas grow, so a kernel may lack their last keywords. A call that sets one passes it by."""
    keywords = op.parameters[_core.describe_op(op)[1] :]
    if not keywords:
        return kernel
    import ast
    import inspect
    import re

    try:
        known = inspect.signature(kernel).parameters
        unknown = {}
        for name in reversed(keywords):
            if name in known or not (default := re.search(rf" {name}=([^,)]+)", op.schema)):
                break
            unknown[name] = ast.literal_eval(default[1])
    except (ValueError, SyntaxError):  # It has no signature, or a default is not a plain literal.
        return kernel
    if not unknown or any(each.kind is each.VAR_KEYWORD for each in known.values()):
        return kernel

    def call(*args: Any, **kwargs: Any) -> Any:
        for name, default in unknown.items():
            given = kwargs.pop(name)
            if type(given) is not type(default) or given != default:
                return NotImplemented
        return kernel(*args, **kwargs)

    return call


def _role_of(key: str) -> str:
    roles = dict.fromkeys(_core.list_device_types(), "device")
    roles |= dict.fromkeys(_core.list_keys(), "mode")
    roles |= _ROLES | {"derivative": "derivative"}
    if not isinstance(key, str) or key not in roles:
        raise ValueError(f"impl: {key!r} is not one of the keys {', '.join(sorted(roles))}")
    return roles[key]


def _check_allowed(op: Operator, key: str, role: str) -> None:
    origin = _core.describe_op(op)[0]
    built_in_roles = {role for role, _, plugin in (origin or op).kernels if plugin is not None}
    expands = "decomposition" in built_in_roles and "rule" not in built_in_roles
    if "service" in op.tags:
        reason = "it is a plugin's service, not a tensor operator"
    elif expands and role != "decomposition":
        reason = "it expands into other operators before any mode or device sees it"
    elif role == "mode":
        return
    elif origin is not None:
        reason = f"it is derived from {origin}; give that one the kernel"
    elif role == "derivative":
        return
    elif op.tags & _RESERVED_TAGS:
        reason = "the runtime relies on what it does to memory"
    elif role == "rule" and op.plugin is not None:
        reason = f"the kernels of the plugin {op.plugin!r} rely on its own rule"
    elif role == "device" and op.is_view:
        reason = "no device runs a view; its shape rule makes it"
    else:
        return
    raise ValueError(f"impl: {op} cannot take a {key!r} kernel: {reason}")


def _functions(op: Operator, role: str) -> list[_Kernel]:
    """Newest first."""
    found = (r._function for r in reversed(_registrations.get(op, ())) if r._role == role)
    return [_core.held(function) for function in found if function is not None]


def _first_answer(functions: list[_Kernel], args: Iterable[Any], kwargs: dict[str, Any]) -> Any:
    for function in functions:
        if (answer := function(*args, **kwargs)) is not NotImplemented:
            return answer
    return NotImplemented


def _update_implied_rule(op: Operator) -> None:
    """Supplies a shape rule that goes without saying, if a kernel needs one.

    With no rule a composite expands at once, so nothing would reach a device's kernel, a mode's or
    a derivative. Run on fakes, the composite is the rule. An operator that only writes needs none.
    """
    written = _core.describe_op(op)[2]
    roles = {registration._role for registration in _registrations[op]}
    roles |= {role for role, _, plugin in op.kernels if plugin is not None and role == "rule"}
    needed = (
        op.plugin is None
        and "rule" not in roles
        and bool(roles - {"decomposition"})
        and ("decomposition" in roles or None not in written)
    )

    def rule(*args: Any, **kwargs: Any) -> Any:
        if None in written:
            return _first_answer(_functions(op, "decomposition"), args, kwargs)
        by_name = dict(zip(op.parameters, args, strict=False)) | kwargs
        results = tuple(by_name[name] for name in written if name is not None)
        return results[0] if len(results) == 1 else results or None

    if needed and op not in _implied_rules:
        _implied_rules[op] = _core.register_kernel(op, "rule", None, rule)
    elif not needed and op in _implied_rules:
        _core.unregister(_implied_rules.pop(op))


# Autograd finds a derivative as an attribute that names a service. All interpreters serve it.
_DERIVATIVE = _core.define(
    "python::derivative(Op op, Any args, Any results, Any grads, Any needed) -> Any",
    "Runs the derivative that the calling interpreter has for the operator.",
    ("service",),
    0,
)


def _plugin_derivative(op: Operator) -> Any:
    current = op.attribute("derivative")
    return op.attribute("covered_derivative") if current is _DERIVATIVE else current


def _take_over_derivative(op: Operator) -> list[int]:
    covered = _plugin_derivative(op)
    attributes = {
        "covered_derivative": covered,
        "derivative_reads": None,
        "derivative": _DERIVATIVE,
    }
    return [_core.register_attribute(op, name, value) for name, value in attributes.items()]


def _differentiate(
    op: Operator, args: list[Any], results: list[Any], grads: list[Any], needed: list[bool]
) -> Any:
    count = _core.describe_op(op)[1]
    grad, result = (grads[0], results[0]) if len(results) == 1 else (tuple(grads), tuple(results))
    keywords = dict(zip(op.parameters[count:], args[count:], strict=True))
    answer = _first_answer(_functions(op, "derivative"), (grad, result, *args[:count]), keywords)
    if answer is NotImplemented:
        if (covered := _plugin_derivative(op)) is None:
            raise NotImplementedError(f"{op}: this interpreter has no derivative for the call")
        return covered(op, args, results, grads, needed)
    # Only a tuple has an item for each argument. A list is the gradient of a first one that is.
    return (answer,) if isinstance(answer, list) and isinstance(args[0], list) else answer


_core.register_kernel(_DERIVATIVE, "decomposition", None, _differentiate)
