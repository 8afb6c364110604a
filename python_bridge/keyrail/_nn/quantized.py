"""Quantized weights: the tensors that make one up, and the way there and back."""

from __future__ import annotations

import operator
from typing import NoReturn

from keyrail._core import Device, DType, Tensor, asarray, float32
from keyrail._functions.dtypes import result_type
from keyrail._runtime.ops import ops
from keyrail.typing import ArrayLike, DeviceLike, DTypeLike


class Quantized:
    """A weight that is stored as integer codes of 4 or 8 bits: `code * scale + offset`.

    `kr.quantize` makes one. The operator `dequantize` says how to lay out tensors of your own.
    `dtype` is what `kr.dequantize` and `kr.nn.embedding` give.
    """

    # Trees treat it as a dataclass. A real one would add a tenth to the time of `import keyrail`.
    _keyrail_fields = ("codes", "scales", "bits", "offsets", "dtype")

    codes: Tensor
    scales: Tensor
    bits: int
    offsets: Tensor | None
    dtype: DType

    def __init__(
        self,
        codes: ArrayLike,
        scales: ArrayLike,
        bits: int,
        offsets: ArrayLike | None = None,
        dtype: DTypeLike = float32,
    ) -> None:
        codes, scales = asarray(codes), asarray(scales)
        offsets = None if offsets is None else asarray(offsets)
        parts = [codes, scales, operator.index(bits), offsets, result_type(dtype)]
        ops.ops.validate(ops.dequantize, parts)
        vars(self).update(zip(self._keyrail_fields, parts, strict=True))

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"cannot change the {name} of a Quantized: make a new one")

    __delattr__ = __setattr__

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weight, not of its codes."""
        *rows, size = self.codes.shape
        return (*rows, size * 8 // self.bits)

    @property
    def group_size(self) -> int:
        """How many neighbours in a row share a scale. It is 0 if the rows are empty."""
        groups = self.scales.shape[-1]
        return self.shape[-1] // groups if groups else 0

    @property
    def device(self) -> Device:
        """Where its tensors are."""
        return self.codes.device

    @property
    def nbytes(self) -> int:
        """The bytes of its codes, scales and offsets together."""
        return sum(x.nbytes for x in (self.codes, self.scales, self.offsets) if x is not None)

    def to(self, device: DeviceLike) -> Quantized:
        """The same weight on `device`. Its tensors are copied only if they are elsewhere."""
        codes, scales = ops.to(self.codes, device), ops.to(self.scales, device)
        offsets = None if self.offsets is None else ops.to(self.offsets, device)
        return Quantized(codes, scales, self.bits, offsets, self.dtype)

    def __repr__(self) -> str:
        return (
            f"Quantized(shape={self.shape}, bits={self.bits}, group_size={self.group_size}, "
            f"dtype={self.dtype.name}, device='{self.device}')"
        )


def quantize(weight: ArrayLike, bits: int = 4, group_size: int = 32) -> Quantized:
    """Rounds a weight to codes of 4 or 8 bits, with a float16 scale for each group in a row.

    The last axis must divide into groups of `group_size`, and every element must be finite.
    No gradient leads back to `weight`.
    """
    x = asarray(weight)
    codes, scales = ops.quantize(x.detach(), bits, group_size)
    return Quantized(codes, scales, bits, None, x.dtype)


def dequantize(weight: Quantized, dtype: DTypeLike | None = None) -> Tensor:
    """The values that a quantized weight stands for, in `dtype` or else in the weight's own."""
    if not isinstance(weight, Quantized):
        raise TypeError(f"dequantize: needs a Quantized, not {type(weight).__name__}")
    dtype = weight.dtype if dtype is None else dtype
    values: Tensor = ops.dequantize(weight.codes, weight.scales, weight.bits, weight.offsets, dtype)
    return values
