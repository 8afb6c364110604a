"""PyTorch's layers with their weights quantized. A layer becomes one by a change of its class."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from keyrail.torch._lowerings import quantized  # noqa: F401
from keyrail.torch._pretrained import save_pretrained_as
from keyrail.torch._read_only import ReadOnly
from keyrail.torch._tensors import place_of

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
        if torch.compiler.is_compiling():
            return self._floats(self.weight_codes, self.weight_scales)
        with torch.inference_mode(False):  # Or it would not count writes.
            values = self._floats(self.weight_codes, self.weight_scales)
            return values.as_subclass(ReadOnly) if type(values) is Tensor else values

    def _floats(self, codes: Tensor, scales: Tensor) -> Tensor:
        values = _ops.dequantize.default(codes, scales, self.weight_dtype)
        return values.T if self.is_transposed else values

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        """The codes go by the weight's name, with a third axis. A float model then refuses them,
        where a lenient loader would pass over a missing weight and leave it random."""
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[f"{prefix}weight"] = state.pop(f"{prefix}weight_codes").unsqueeze(-1)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        codes, errors = state.pop(f"{prefix}weight", None), args[-1]
        if codes is not None:
            if codes.dtype == self.weight_codes.dtype:
                state[f"{prefix}weight_codes"] = codes.squeeze(-1)
            else:
                errors.append(
                    f"{prefix}weight has {codes.dtype}, but the layer's codes have "
                    f"{self.weight_codes.dtype}: quantize the model as the saved one was."
                )
                return
        super()._load_from_state_dict(state, prefix, *args)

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
    save_pretrained_as(float_state)
    return object.__new__(quantized_class(float_class))


def float_state(model: nn.Module, state: dict[str, Any] | None) -> dict[str, Any] | None:
    """That state, or else the model's, as a float model would have it. Tied weights stay tied."""
    modules = model.named_modules(remove_duplicate=False)
    layers = {path: layer for path, layer in modules if isinstance(layer, _Layer)}
    if not layers:
        return state
    state, made = dict(model.state_dict() if state is None else state), {}
    for path, layer in layers.items():
        if f"{path}.weight" in state and f"{path}.weight_scales" in state:
            codes, scales = state[f"{path}.weight"].squeeze(-1), state.pop(f"{path}.weight_scales")
            if (key := (place_of(codes), layer.is_transposed)) not in made:
                made[key] = layer._floats(codes, scales)
            state[f"{path}.weight"] = made[key]
    return state
