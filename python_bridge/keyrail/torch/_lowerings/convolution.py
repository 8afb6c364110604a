"""Convolutions of one to three axes, transposed or not, and their gradients, all by `conv2d`."""

from __future__ import annotations

from typing import Any, NamedTuple

from keyrail import Tensor, ops
from keyrail.torch._lowerings.common import filled, pad, per_axis, widen
from keyrail.torch._table import Call, lowers


class _Settings(NamedTuple):
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int

    @classmethod
    def of(cls, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> _Settings:
        rank = weight.ndim - 2
        return cls(
            per_axis(stride, rank), per_axis(padding, rank), per_axis(dilation, rank), groups
        )


def _correlate(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    widths: list[tuple[int, int]],
    dilation: list[int],
    groups: int,
) -> Tensor:
    """`widths` is the padding before and after each axis, which may be negative or symbolic."""
    if x.ndim == 3:
        x, weight = x.unsqueeze(2), weight.unsqueeze(2)
        y = _correlate(x, weight, bias, [1, *stride], [(0, 0), *widths], [1, *dilation], groups)
        return y.squeeze(2)
    if x.ndim == 5:
        # The depth joins the batch, once for each of its taps.
        x = pad(x, [widths[0], (0, 0), (0, 0)]).swapaxes(1, 2)
        batch, taps = x.shape[0], weight.shape[2]
        depth = (x.shape[1] - (taps - 1) * dilation[0] - 1) // stride[0] + 1
        x, weight, total = widen(x), widen(weight), None
        for tap in range(taps):
            planes = x[:, tap * dilation[0] :: stride[0]][:, :depth]
            planes = planes.reshape(batch * depth, *x.shape[2:])
            rest = stride[1:], widths[1:], dilation[1:], groups
            y = _correlate(planes, weight[:, :, tap], None if tap else bias, *rest)
            total = y if total is None else total + y
        assert total is not None
        return total.reshape(batch, depth, *total.shape[1:]).swapaxes(1, 2)
    sides = [side for pair in widths for side in pair]
    if not all(type(side) is int and side >= 0 for side in sides):
        x, sides = pad(x, widths), [0] * 4
    if sides[::2] == sides[1::2]:
        sides = sides[::2]
    return ops.conv2d(x, weight, bias, stride, sides, dilation, groups)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, s: _Settings) -> Tensor:
    widths = [(side, side) for side in s.padding]
    return _correlate(x, weight, bias, s.stride, widths, s.dilation, s.groups)


def _transposed(
    x: Tensor, weight: Tensor, bias: Tensor | None, s: _Settings, sizes: tuple[int, ...]
) -> Tensor:
    """Spreads the input out by the stride, and correlates it with the mirrored filters."""
    if any(step != 1 for step in s.stride):
        spread = [(n - 1) * step + 1 for n, step in zip(x.shape[2:], s.stride, strict=True)]
        zeros = filled([*x.shape[:2], *spread], 0, x.dtype, x.device)
        x = ops.slice_scatter(zeros, x, [..., *(slice(None, None, step) for step in s.stride)])
    inputs, outputs, *taps = weight.shape
    weight = weight.reshape(s.groups, inputs // s.groups, outputs, *taps).swapaxes(1, 2)
    weight = weight.reshape(s.groups * outputs, inputs // s.groups, *taps)
    weight = ops.contiguous(ops.flip(weight, list(range(2, weight.ndim))))
    axes = zip(taps, s.dilation, s.padding, sizes, x.shape[2:], strict=True)
    widths = [((k - 1) * gap - side, size + side - n) for k, gap, side, size, n in axes]
    return _correlate(x, weight, bias, [1] * len(taps), widths, s.dilation, s.groups)


def _weight_gradient(x: Tensor, gradient: Tensor, weight: Tensor, s: _Settings) -> Tensor:
    """Correlates the input with the gradient over the batch, with stride and dilation exchanged."""
    batch, channels, *sizes = x.shape
    x = ops.moveaxis(x.reshape(batch, s.groups, channels // s.groups, *sizes), [0, 2], [2, 0])
    x = x.reshape(channels // s.groups, s.groups * batch, *sizes)
    widths = [(side, side) for side in s.padding]
    filters = ops.contiguous(gradient.swapaxes(0, 1))
    y = _correlate(x, filters, None, s.dilation, widths, s.stride, s.groups)
    return ops.slice(y.swapaxes(0, 1), [slice(size) for size in weight.shape])


@lowers("convolution", "_convolution")
def convolution(
    call: Call,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *_: bool,
) -> Tensor:
    s = _Settings.of(weight, stride, padding, dilation, groups)
    if min(s.dilation) < 1:
        raise ValueError(f"convolution: the dilation must be positive, not {dilation}")
    if not transposed:
        return _forward(x, weight, bias, s)
    extra = per_axis(output_padding, weight.ndim - 2)
    if any(e >= max(step, gap) for e, step, gap in zip(extra, s.stride, s.dilation, strict=True)):
        raise ValueError(
            f"convolution: output_padding {extra} must be below the stride or dilation"
        )
    axes = zip(x.shape[2:], weight.shape[2:], s.stride, s.padding, s.dilation, extra, strict=True)
    sizes = [(n - 1) * step - 2 * side + (k - 1) * gap + e + 1 for n, k, step, side, gap, e in axes]
    return _transposed(x, weight, bias, s, tuple(sizes))


@lowers("convolution_backward")
def convolution_backward(
    call: Call,
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_shape: Any,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    wanted: list[bool],
) -> list[Tensor | None]:
    s = _Settings.of(weight, stride, padding, dilation, groups)
    of_input = of_weight = of_bias = None
    if wanted[0] and transposed:
        of_input = ops.slice(_forward(gradient, weight, None, s), [slice(n) for n in x.shape])
    elif wanted[0]:
        of_input = _transposed(gradient, weight, None, s, x.shape[2:])
    if wanted[1]:
        wide, narrow = (gradient, x) if transposed else (x, gradient)
        of_weight = _weight_gradient(wide, narrow, weight, s)
    if wanted[2]:
        of_bias = ops.sum(gradient, [0, *range(2, gradient.ndim)])
    return [of_input, of_weight, of_bias]
