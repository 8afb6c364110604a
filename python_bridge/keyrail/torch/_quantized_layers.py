"""PyTorch's layers with their weights quantized. A layer becomes one by a change of its class."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from keyrail.torch._lowerings import quantized  # noqa: F401

_ops = torch.ops.keyrail


class QuantizedWeight(nn.Module):  # type: ignore[misc]
    """Tied layers share one, so that they stay tied wherever the model is moved."""

    def __init__(self, codes: Tensor, scales: Tensor, bits: int, dtype: torch.dtype):
        super().__init__()
        self.bits, self.dtype = bits, dtype
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)

    def dequantize(self, rows: Tensor | None = None) -> Tensor:
        codes, scales = self.codes, self.scales
        if rows is not None:
            codes, scales = torch.embedding(codes, rows), torch.embedding(scales, rows)
        return _ops.dequantize.default(codes, scales, self.bits, self.dtype)

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to`, `half` and the like set the dtype that it stands for, and cast nothing."""
        model = convert(torch.empty(0, dtype=self.dtype, device=self.codes.device))

        def keeping_dtype(x: Tensor) -> Tensor:
            is_cast = convert(x.new_empty(0)).dtype != x.dtype
            return x.to(model.device) if is_cast else convert(x)

        super()._apply(keeping_dtype, recurse)
        self.dtype = model.dtype
        return self

    def extra_repr(self) -> str:
        return f"bits={self.bits}, dtype={self.dtype}"


class _Layer:
    quantized: QuantizedWeight
    float_class: type[nn.Module]
    is_transposed = False  # Whether its float weight has a column for each output.

    @property
    def weight(self) -> Tensor:
        """A new copy in floats, for code that reads a layer's weight and does not call it."""
        values = self.quantized.dequantize()
        return values.T if self.is_transposed else values

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Its class was made at run time, so no pickle could name it."""
        return new_layer, (self.float_class,), self.__getstate__()


class _Linear(_Layer):
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        weight, bias, place = self.quantized, self.bias, input.device.type
        if place != "meta" and torch.is_autocast_enabled(place) and input.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(place)
            input, bias = input.to(dtype), None if bias is None else bias.to(dtype)
        return _ops.quantized_linear.default(input, weight.codes, weight.scales, weight.bits, bias)


class _Conv1D(_Linear):
    is_transposed = True


class _Embedding(_Layer):
    def forward(self, input: Tensor) -> Tensor:
        return self.quantized.dequantize(input)


def _kinds() -> dict[type[nn.Module], type[_Layer]]:
    kinds = {nn.Linear: _Linear, nn.Embedding: _Embedding}
    # A model that has one of these has imported it.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return kinds if conv1d is None else kinds | {conv1d: _Conv1D}


@cache
def quantized_class(float_class: type[nn.Module]) -> Any:
    """A subclass of it, or None if it is no such layer.

    A class that derives from a layer keeps its own methods, whose `super()` is now quantized.
    """
    for root, kind in _kinds().items():
        if issubclass(float_class, root):
            bases = (kind, root) if float_class is root else (float_class, quantized_class(root))
            return type(f"Quantized{float_class.__name__}", bases, {"float_class": float_class})
    return None


def new_layer(float_class: type[nn.Module]) -> Any:
    """With no state yet. Pickles name this function."""
    return object.__new__(quantized_class(float_class))
