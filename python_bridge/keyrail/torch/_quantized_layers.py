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


class _Layer(nn.Module):  # type: ignore[misc]
    """Dynamo checks each attribute that `forward` reads, at every call, so there are few."""

    # Buffers, which tied layers share.
    weight_codes: Tensor
    weight_scales: Tensor
    weight_dtype: torch.dtype
    float_class: type[nn.Module]
    is_transposed = False  # Whether its float weight has a column for each output.

    @property
    def weight(self) -> Tensor:
        """A new copy in floats, for code that reads a layer's weight and does not call it."""
        values = _ops.dequantize.default(self.weight_codes, self.weight_scales, self.weight_dtype)
        return values.T if self.is_transposed else values

    def _apply(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """`to`, `half` and the like set the dtype that the codes stand for, and cast no scale."""
        codes, scales = self.weight_codes, self.weight_scales
        wanted = convert(codes.new_empty(0, dtype=self.weight_dtype))

        def convert_or_move(x: Tensor) -> Tensor:
            if x is not codes and x is not scales:
                return convert(x)
            is_cast = convert(x.new_empty(0)).dtype != x.dtype
            moved = x.to(wanted.device) if is_cast else convert(x)
            if moved is x or not torch._has_compatible_shallow_copy_type(x, moved):
                return moved
            x.data = moved  # As for a parameter, so that tied layers stay tied.
            return x

        super()._apply(convert_or_move, recurse)
        self.weight_dtype = wanted.dtype
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Its class was made at run time, so no pickle could name it."""
        return new_layer, (self.float_class,), self.__getstate__()


class _Linear(_Layer):
    bias: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        bias, place = self.bias, input.device.type
        if place != "meta" and torch.is_autocast_enabled(place) and input.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(place)
            input, bias = input.to(dtype), None if bias is None else bias.to(dtype)
        return _ops.quantized_linear.default(input, self.weight_codes, self.weight_scales, bias)


class _Conv1D(_Linear):
    is_transposed = True


class _Embedding(_Layer):
    def forward(self, input: Tensor) -> Tensor:
        codes, scales = (torch.embedding(x, input) for x in (self.weight_codes, self.weight_scales))
        return _ops.dequantize.default(codes, scales, self.weight_dtype)


def _kinds() -> dict[Any, type[_Layer]]:
    kinds = {nn.Linear: _Linear, nn.Embedding: _Embedding}
    # A model that has one of these has imported it.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    return kinds if conv1d is None else kinds | {conv1d: _Conv1D}


@cache
def quantized_class(float_class: Any) -> Any:
    """A subclass of it, or None if it is no such layer.

    A class that derives from a layer keeps its own methods, whose `super()` is now quantized.
    """
    for root, kind in _kinds().items():
        if issubclass(float_class, root):
            bases = (kind, root) if float_class is root else (float_class, quantized_class(root))
            return type(f"Quantized{float_class.__name__}", bases, {"float_class": float_class})
    return None


def new_layer(float_class: Any) -> Any:
    """With no state yet. Pickles name this function."""
    return object.__new__(quantized_class(float_class))
