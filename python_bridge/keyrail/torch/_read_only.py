"""The floats of a quantized weight. A change to them would be lost, so it is an error."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.utils._pytree import tree_map_only


class ReadOnly(Tensor):  # type: ignore[misc]
    """Its views are read-only too. All other results are plain tensors."""

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        # In PyTorch 2.11 the first is false once Dynamo has handed its graph on.
        if not torch.compiler.is_compiling() and detect_fake_mode() is None:
            return _call_without_changes(function, args, kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


def _call_without_changes(function: Any, args: Any, kwargs: Any) -> Any:
    """It may change a weight before that is noticed, but the layer makes a new one each time."""
    versions: list[tuple[Tensor, int]] = []

    def plain(x: Tensor) -> Tensor:
        x = x.as_subclass(Tensor).detach()  # With no `_base`, which Dynamo would follow for ever.
        versions.append((x, x._version))
        return x

    def protected(y: Tensor) -> Tensor:
        is_view = any(torch._C._is_alias_of(x, y) for x, _ in versions)
        return y.as_subclass(ReadOnly) if is_view else y

    is_replaced = function == Tensor.data.__set__ and isinstance(args[0], ReadOnly)
    with torch._C.DisableTorchFunctionSubclass():
        args, kwargs = tree_map_only(ReadOnly, plain, (args, kwargs))
    result = function(*args, **kwargs)
    if is_replaced or any(x._version != version or x.requires_grad for x, version in versions):
        raise RuntimeError(
            "cannot change or train the weight of a quantized layer: do that before "
            "keyrail.torch.quantize, or use a clone"
        )
    return tree_map_only(Tensor, protected, result)
