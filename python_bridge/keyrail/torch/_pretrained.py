"""Makes Transformers save a quantized model with floats, which are all that it can load."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from torch import nn

_FloatState = Callable[[nn.Module, Any], Any]


def save_pretrained_as(float_state: _FloatState) -> None:
    """`float_state` takes a model and the caller's `state_dict`, and gives the one to save.

    It applies to all of Transformers' models, since a layer does not know which it belongs to.
    """
    if (module := sys.modules.get("transformers.modeling_utils")) is not None:
        _wrap(module.PreTrainedModel, float_state)


@cache
def _wrap(base: Any, float_state: _FloatState) -> None:
    save = base.save_pretrained
    signature = inspect.signature(save)

    @wraps(save)
    def save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        call = signature.bind(model, *args, **kwargs)
        call.arguments["state_dict"] = float_state(model, call.arguments.get("state_dict"))
        return save(*call.args, **call.kwargs)

    base.save_pretrained = save_pretrained
