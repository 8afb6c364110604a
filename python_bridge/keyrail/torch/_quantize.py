"""Quantizes the weights of a PyTorch model in place."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

import keyrail as kr
from keyrail.torch._device.sharing import wrap
from keyrail.torch._pretrained import save_pretrained_as
from keyrail.torch._quantized_layers import float_state, quantized_class
from keyrail.torch._tensors import CPU, from_torch, home_of, place_of, to_torch

_Model = TypeVar("_Model", bound=nn.Module)


class _Use(NamedTuple):
    name: str
    owner: nn.Module
    matrix: torch.Tensor | None  # With a row for each output. None if this use needs the floats.


def quantize(model: _Model, bits: int = 4, group_size: int = 32) -> _Model:
    """Stores the weights of the model's linear layers and embeddings in 4 or 8 bits, as
    `kr.quantize` does, and lets go of their floats. Returns the model, which it changes in place.

    Tied weights stay tied. A weight whose rows do not divide into groups, or that is not finite, is
    a `ValueError` that names it. After an error the model is as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize: expected a torch.nn.Module, not {type(model).__name__}")
    kr.quantize(kr.zeros((0, 0), dtype=kr.float32, device=CPU), bits, group_size)  # Checks those.
    made = [
        (uses, _quantized(uses[0].name, uses[0].matrix, bits, group_size))
        for uses in _tied_uses(model)
        if all(use.matrix is not None for use in uses)
        and len({place_of(use.matrix) for use in uses}) == 1
    ]
    save_pretrained_as(float_state)
    for uses, (codes, scales) in made:
        for _, layer, _ in uses:
            layer.weight_dtype = layer.weight.dtype
            del layer.weight
            layer.__class__ = quantized_class(layer.__class__)
            layer.register_buffer("weight_codes", codes)
            layer.register_buffer("weight_scales", scales)
    return model


def _tied_uses(model: nn.Module) -> list[list[_Use]]:
    """For each tensor that the model holds, all the places where it does."""
    found: dict[Any, list[_Use]] = {}
    for path, owner in model.named_modules():
        for name, x in (owner._parameters | owner._buffers).items():
            if x is None:
                continue
            full_name = f"{path}.{name}" if path else name
            is_wanted = name == "weight" and _is_quantizable(owner)
            if is_wanted and (fault := _obstacle(x) or _name_in_use(owner)) is not None:
                raise ValueError(f"cannot quantize {full_name}: {fault}")
            matrix = None
            if is_wanted:
                matrix = (
                    x.detach().T if quantized_class(owner.__class__).is_transposed else x.detach()
                )
            key = id(x) if _obstacle(x) or not x.numel() else (x.device, place_of(x))
            found.setdefault(key, []).append(_Use(full_name, owner, matrix))
    return list(found.values())


def _is_quantizable(layer: nn.Module) -> bool:
    """An embedding with `max_norm` writes to its weight."""
    return getattr(layer, "max_norm", None) is None and quantized_class(layer.__class__) is not None


def _name_in_use(layer: nn.Module) -> str | None:
    names = "weight_codes", "weight_scales", "weight_dtype"
    return next((f"its layer already has {name}" for name in names if hasattr(layer, name)), None)


def _obstacle(x: torch.Tensor) -> str | None:
    if type(x) not in (torch.Tensor, nn.Parameter) or x.layout != torch.strided or x.is_nested:
        return f"it is not a plain, dense tensor, but a {type(x).__name__} in {x.layout}"
    if not x.is_cpu and home_of(x) is None:
        return f"it is on {x.device}, and not on the CPU or one of Keyrail's devices"
    if x.dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64) or x.ndim != 2:
        return f"it is not a matrix of floats, but has {x.dtype} and the shape {tuple(x.shape)}"
    return None


def _quantized(name: str, matrix: torch.Tensor, bits: int, group_size: int) -> list[torch.Tensor]:
    home = home_of(matrix)
    try:
        weight = kr.quantize(from_torch(matrix, home or CPU), bits, group_size)
        kr.synchronize(weight.device)  # An asynchronous device reports bad values at a wait.
    except ValueError as error:
        raise ValueError(f"cannot quantize {name}: {error}") from None
    with torch.inference_mode(False):  # Or `load_state_dict` could not write to them.
        return list(map(to_torch if home is None else wrap, (weight.codes, weight.scales)))
