"""Tells PyTorch's tracer the shapes of the results that it cannot work out by itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._prims_common import suggest_memory_format
from torch._subclasses import fake_impls
from torch._subclasses.fake_tensor import DynamicOutputShapeException

from keyrail.torch._layouts import aten


def is_for_another_backend() -> bool:
    translator = getattr(symbolic_convert.tls, "current_tx", None)
    if translator is None:
        return False
    backend = getattr(translator.output.compiler_fn, "compiler_fn", None)
    return not getattr(backend, "__module__", "").startswith("keyrail.")


def _ctc_loss(mode: Any, op: Any, x: torch.Tensor, *_: Any, **__: Any) -> Any:
    """The second result is working memory of a size that depends on data. Keyrail needs none."""
    if is_for_another_backend():
        raise DynamicOutputShapeException(op)  # As PyTorch does without this rule.
    return x.new_empty(x.shape[1]), x.new_empty(x.shape[1], x.shape[0], 0)


def _like_argument(index: int) -> Callable[..., torch.Tensor]:
    return lambda mode, op, *args, **_: args[index].new_empty(args[index].shape)


def _before_resizing(mode: Any, op: Any, gradient: torch.Tensor, *args: Any, **_: Any) -> Any:
    return gradient.new_empty(args[1]).contiguous(memory_format=suggest_memory_format(gradient))


_RULES: dict[Any, Callable[..., Any]] = {
    aten._ctc_loss.default: _ctc_loss,
    aten._ctc_loss.Tensor: _ctc_loss,
    aten._ctc_loss_backward.default: _like_argument(1),
    aten._ctc_loss_backward.Tensor: _like_argument(1),
    aten.fractional_max_pool3d_backward.default: _like_argument(1),
    aten._dirichlet_grad.default: _like_argument(0),
    aten._standard_gamma_grad.default: _like_argument(0),
}
for _name in "_upsample_bicubic2d_aa_backward", "_upsample_lanczos2d_aa_backward":
    if hasattr(aten, _name):
        _RULES[getattr(aten, _name).default] = _before_resizing
for _op, _rule in _RULES.items():
    if _op not in fake_impls.op_implementations_dict:
        fake_impls.register_op_impl(_op)(_rule)


def _unique_consecutive(
    mode: Any,
    op: Any,
    x: torch.Tensor,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: Any = None,
) -> Any:
    """PyTorch's rule repeats the input's axes if `dim` is -1."""
    axis = x.ndim - 1 if dim == -1 and x.ndim > 0 else dim
    return fake_impls.unique_consecutive(mode, op, x, return_inverse, return_counts, axis)


fake_impls.op_implementations_dict[aten.unique_consecutive.default] = _unique_consecutive
