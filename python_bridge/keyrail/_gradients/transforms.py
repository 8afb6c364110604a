"""Gradients of functions, as functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from operator import index
from typing import Any

from keyrail._core import Tensor, asarray
from keyrail._runtime.ops import ops
from keyrail._tensors import trees


def grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """Returns a function that gives the gradient of `f`, whose result is a scalar.

    `argnums` says for which positional argument, or for which ones. Each may be nested tuples,
    lists, dicts, dataclasses and None, which its gradient then is too. With `has_aux`, `f` returns
    `(scalar, aux)` and the function `(gradient, aux)`. Calls nest: `grad(grad(f))` is the second
    derivative.
    """
    both = _differentiated("grad", f, argnums, has_aux)

    @functools.wraps(f, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, found = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the function gives `(what f returns, gradient)`."""
    return _differentiated("value_and_grad", f, argnums, has_aux)


def _differentiated(
    caller: str, f: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool
) -> Callable[..., tuple[Any, Any]]:
    if not callable(f):
        raise TypeError(f"{caller}: expected a function, got {type(f).__name__}")
    single = not isinstance(argnums, Iterable)
    numbers = list(map(index, argnums if isinstance(argnums, Iterable) else [argnums]))

    @functools.wraps(f, updated=())
    def both(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        places = _places(caller, numbers, len(args))
        given, spec = trees.flatten(tuple([args[i] for i in places]), trees.open_none)
        # The services, unlike `enable_grad` and `detach`, leave a trace of this differentiable.
        switch, recording = ops.autograd.set_enabled, ops.autograd.is_enabled()
        try:
            switch(True)  # In here, since Ctrl-C can land right after it.
            inputs = [_input(caller, x, recording) for x in given]
            _scope = ops.autograd.differentiating(inputs)
            replaced = dict(zip(places, trees.unflatten(spec, inputs), strict=True))
            value = f(*[replaced.get(i, arg) for i, arg in enumerate(args)], **kwargs)
        finally:
            _scope = None
            switch(recording)
        output = _scalar_in(caller, value, has_aux)
        # A result or the gradient needs a history only if something outside could ask for it.
        leaves, structure = trees.flatten(value) if has_aux else ([value], None)
        recorded = [i for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.requires_grad]
        of_use = [False] * len(recorded)
        if recording:
            of_use = ops.autograd.have_other_leaves([leaves[i] for i in recorded], inputs)
        found: list[Tensor | None] = [None] * len(inputs)
        if inputs and recorded[:1] == [0]:
            found = ops.autograd.grad([output], None, inputs, None, of_use[0])
        gradients = trees.unflatten(
            spec,
            [ops.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)],
        )
        for i, is_of_use in zip(recorded, of_use, strict=True):
            if not is_of_use:
                leaves[i] = ops.autograd.detach(leaves[i])
        return trees.unflatten(structure, leaves), gradients[0] if single else gradients

    return both


def _places(caller: str, numbers: list[int], count: int) -> list[int]:
    if not all(-count <= number < count for number in numbers):
        raise TypeError(
            f"{caller}: argnums is {numbers}, but there are {count} positional arguments"
        )
    places = [number % count for number in numbers]
    if len(set(places)) != len(places):
        raise ValueError(f"{caller}: argnums {numbers} names an argument twice")
    return places


def _input(caller: str, given: Any, recording: bool) -> Tensor:
    """A new tensor, so that only the uses of this argument count."""
    x = asarray(given)
    if x.dtype.kind != "f":
        error = NotImplementedError if x.dtype.kind == "c" else TypeError
        raise error(f"{caller}: only real floating-point arguments have gradients, not {x.dtype}")
    if recording and x.requires_grad:
        return x[...]
    alias: Tensor = ops.autograd.detach(x)
    return alias.requires_grad_()


def _scalar_in(caller: str, value: Any, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(value, (tuple, list)) and len(value) == 2):
        raise TypeError(f"{caller}: with has_aux the function must return a pair")
    output = value[0] if has_aux else value
    if isinstance(output, float):
        output = asarray(output)
    if not isinstance(output, Tensor):
        raise TypeError(f"{caller}: the function must return a scalar, not {type(output).__name__}")
    if output.ndim != 0 or output.dtype.kind != "f":
        raise TypeError(
            f"{caller}: the function must return a real scalar, not {output.dtype} of shape "
            f"{output.shape}"
        )
    return output
