"""Traceable forms of the operators that PyTorch composes in C++ by touching a tensor's data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from keyrail.torch._layouts import aten
from keyrail.torch._own_tracing import is_own_tracing

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _replaces(op: Any) -> Callable[[Callable[..., Any]], None]:
    """Only tracing consults these, and all but Keyrail's keeps PyTorch's form."""

    def register(ours: Callable[..., Any]) -> None:
        def compose(*args: Any, **kwargs: Any) -> Any:
            if is_own_tracing():
                return ours(*args, **kwargs)
            return op._op_dk(_COMPOSITE, *args, **kwargs)

        if _COMPOSITE not in op.py_kernels:
            op.py_impl(_COMPOSITE)(compose)

    return register


@_replaces(aten.ctc_loss.IntList)
def _ctc_loss(x: torch.Tensor, targets: torch.Tensor, *args: Any, **options: Any) -> Any:
    lengths = (torch.tensor(each, dtype=torch.int64, device=x.device) for each in args[:2])
    return aten.ctc_loss.Tensor(x, targets, *lengths, *args[2:], **options)


@_replaces(aten.cov.default)
def _cov(
    x: torch.Tensor, *, correction: int = 1, fweights: Any = None, aweights: Any = None
) -> torch.Tensor:
    torch._check(x.ndim <= 2 and x.dtype != torch.bool, lambda: "cov needs a matrix of numbers")
    x = x.reshape(1, -1) if x.ndim < 2 else x
    weights = None
    for given, name, is_float in (fweights, "fweights", False), (aweights, "aweights", True):
        if given is not None:
            _check_weights(given, name, is_float, x.shape[1])
            weights = given if weights is None else weights * given

    def weighed(values: torch.Tensor) -> torch.Tensor:
        return values if weights is None else values * weights

    if weights is None:
        total = x.new_full((), x.shape[1], dtype=torch.int64)
    else:
        total = weights.sum()
        aten._assert_async.msg(total != 0, "the weights of cov add up to 0")
    lost = correction if aweights is None else correction * weighed(aweights).sum() / total
    centred = x - weighed(x).sum(1, keepdim=True) / total
    return (centred @ weighed(centred).T.conj() / (total - lost).clamp(min=0)).squeeze()


def _check_weights(weights: torch.Tensor, name: str, is_float: bool, count: int) -> None:
    problem = f"the {name} of cov must be {'a float' if is_float else 'an integer'} for each column"
    is_suitable = weights.is_floating_point() == is_float and weights.ndim <= 1
    torch._check(is_suitable and weights.dtype != torch.bool, lambda: problem)
    torch._check(weights.numel() == count, lambda: problem)
    aten._assert_async.msg((weights >= 0).all(), f"the {name} of cov cannot be negative")
