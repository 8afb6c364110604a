"""Tells PyTorch's tracer the shapes of the results that it cannot work out by itself.

A rule takes the operator's arguments. It applies only while PyTorch traces for Keyrail. The two
at the end correct rules of PyTorch's, and hold for every tracer, or `torch.export` would be wrong.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._library.fake_impl import FakeImplCtx
from torch._prims_common import suggest_memory_format
from torch._subclasses import fake_impls

from keyrail.torch._layouts import aten
from keyrail.torch._least_squares import lstsq_driver
from keyrail.torch._own_tracing import is_own_tracing
from keyrail.torch._table import find_operator

_Rule = Callable[..., Any]


def _shapes(names: str) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        def apply(mode: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
            return rule(*args, **kwargs) if is_own_tracing() else NotImplemented

        for name in names.split():
            op = find_operator(f"aten::{name}" if "." in name else f"aten::{name}.default")
            if op is not None and op not in fake_impls.op_implementations_dict:
                fake_impls.register_op_impl(op)(apply)
        return rule

    return register


if not aten._transformer_encoder_layer_fwd.default.has_kernel_for_dispatch_key(
    torch._C.DispatchKey.Meta
):  # As in PyTorch 2.11.
    _shapes("_transformer_encoder_layer_fwd")(lambda x, *_, **__: x.new_empty(x.shape))


@_shapes("_ctc_loss _ctc_loss.Tensor")
def _ctc_loss(x: torch.Tensor, *_: Any, **__: Any) -> Any:
    """The second result is working memory of a size that depends on data. Keyrail needs none."""
    return x.new_empty(x.shape[1]), x.new_empty(x.shape[1], x.shape[0], 0)


@_shapes("_ctc_loss_backward _ctc_loss_backward.Tensor fractional_max_pool3d_backward")
@_shapes("multi_margin_loss_backward multilabel_margin_loss_backward")
def _like_input(gradient: torch.Tensor, x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


@_shapes("binomial _sample_dirichlet _standard_gamma_grad _dirichlet_grad")
def _like_parameters(*args: Any, **_: Any) -> torch.Tensor:
    first, *others = (x for x in args if isinstance(x, torch.Tensor))
    _check_floats(first, *others)
    return first.new_empty(torch.broadcast_shapes(first.shape, *(x.shape for x in others)))


@_shapes("_upsample_bicubic2d_aa_backward _upsample_lanczos2d_aa_backward")
def _before_resizing(gradient: torch.Tensor, size: Any, shape: Any, *_: Any, **__: Any) -> Any:
    return gradient.new_empty(shape).contiguous(memory_format=suggest_memory_format(gradient))


@_shapes("fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask")
@_shapes("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def _values_and_mask(x: torch.Tensor, *_: Any, **__: Any) -> Any:
    return _fake_quantized(x), torch.empty_like(x, dtype=torch.bool)


@_shapes("_fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_channel_affine")
def _fake_quantized(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
    _check_floats(x)
    return torch.empty_like(x)


@_shapes("_fake_quantize_learnable_per_tensor_affine_backward")
@_shapes("_fake_quantize_learnable_per_channel_affine_backward")
def _like_learned(gradient: torch.Tensor, *args: Any, **_: Any) -> Any:
    return tuple(map(torch.empty_like, args[:3]))


def _check_floats(first: torch.Tensor, *others: Any) -> None:
    dtypes = {x.dtype for x in (first, *others) if isinstance(x, torch.Tensor)}
    is_valid = first.is_floating_point() and len(dtypes) == 1
    torch._check(is_valid, lambda: f"expected floats of one dtype, not {dtypes}")


@_shapes("_histogramdd_from_bin_cts _histogramdd_from_bin_tensors")
def _histogram(points: torch.Tensor, bins: Any, **options: Any) -> torch.Tensor:
    """Each of `bins` is a number of bins, or a vector of their edges."""
    weight, bounds = options.get("weight"), options.get("range")
    _check_floats(points, weight, *bins)
    counts = [b.numel() - 1 if isinstance(b, torch.Tensor) else b for b in bins]
    torch._check(
        points.ndim > 1
        and len(bins) == points.shape[-1]
        and all(count > 0 for count in counts)
        and all(b.ndim == 1 for b in bins if isinstance(b, torch.Tensor)),
        lambda: "a histogram needs at least one bin for each coordinate",
    )
    torch._check(
        weight is None or (weight.shape or (1,)) == points.shape[:-1],
        lambda: "a histogram needs one weight for each point",
    )
    torch._check(
        bounds is None
        or (
            len(bounds) == 2 * len(bins)
            and all(
                -math.inf < low <= high < math.inf
                for low, high in zip(bounds[::2], bounds[1::2], strict=True)
            )
        ),
        lambda: f"the range {bounds} is not a finite interval for each coordinate",
    )
    return points.new_empty(counts)


@_shapes("_histogramdd_bin_edges")
def _edges(points: torch.Tensor, bins: Any, **options: Any) -> list[torch.Tensor]:
    return [points.new_empty(count + 1) for count in _histogram(points, bins, **options).shape]


@_shapes("histogram.bin_ct histogram.bins_tensor")
def _histogram_and_edges(x: torch.Tensor, bins: Any = 100, **options: Any) -> Any:
    counts = _histogram(x.new_empty(*(x.shape or (1,)), 1), [bins], **options)
    return counts, x.new_empty(counts.shape[0] + 1)


def _column_major(like: torch.Tensor, batch: Sequence[int], rows: int, cols: int) -> torch.Tensor:
    return like.new_empty([*batch, cols, rows]).mT


@_shapes("geqrf")
def _geqrf(x: torch.Tensor) -> Any:
    torch._check(x.ndim >= 2, lambda: "torch.geqrf: input must have at least 2 dimensions.")
    *batch, rows, cols = x.shape
    return _column_major(x, batch, rows, cols), x.new_empty([*batch, torch.sym_min(rows, cols)])


@_shapes("linalg_lstsq")
def _lstsq(
    a: torch.Tensor, b: torch.Tensor, rcond: Any = None, *, driver: str | None = None
) -> Any:
    driver = lstsq_driver(driver)
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    b = b.unsqueeze(-1) if is_vector else b
    torch._check(
        a.ndim == b.ndim >= 2 and a.shape[-2] == b.shape[-2],
        lambda: f"linalg.lstsq: needs matrices with as many rows, not {a.shape} and {b.shape}",
    )
    torch._check(
        a.dtype == b.dtype and a.dtype.to_real() in (torch.float32, torch.float64),
        lambda: f"linalg.lstsq: needs one single or double dtype, not {a.dtype} and {b.dtype}",
    )
    *own_batch, rows, cols = a.shape
    batch, real = torch.broadcast_shapes(own_batch, b.shape[:-2]), a.dtype.to_real()
    has_values = driver in ("gelsd", "gelss")
    residuals = [*batch, b.shape[-1]] if driver != "gelsy" and rows > cols else [0]
    if has_values and rows > cols:  # They are there only if every matrix has full rank.
        residuals[0] = FakeImplCtx(a.fake_mode, aten.linalg_lstsq.default).new_dynamic_size()
    return (
        a.new_empty([*batch, cols]) if is_vector else _column_major(a, batch, cols, b.shape[-1]),
        a.new_empty(residuals, dtype=real),
        a.new_empty([0] if driver == "gels" else own_batch, dtype=torch.int64),
        a.new_empty([*own_batch, torch.sym_min(rows, cols)] if has_values else [0], dtype=real),
    )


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


def _masked_select(mode: Any, op: Any, x: torch.Tensor, mask: torch.Tensor) -> Any:
    """PyTorch's rule bounds the count by the size of `x`, though the mask may stretch it."""
    pairs = zip(reversed(x.shape), reversed(mask.shape), strict=False)
    if mask.ndim > x.ndim or any((a == 1) is True and (b == 1) is not True for a, b in pairs):
        x, mask = torch.broadcast_tensors(x, mask)
    return fake_impls.masked_select(mode, op, x, mask)


fake_impls.op_implementations_dict[aten.masked_select.default] = _masked_select
