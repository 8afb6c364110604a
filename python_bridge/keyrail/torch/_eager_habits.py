"""Corner cases on which PyTorch's releases differ. Each is settled by asking the installed one."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily


def _holds(question: Callable[[torch.Tensor], torch.Tensor], x: float, dtype: torch.dtype) -> bool:
    with unset_fake_temporarily():  # The import may come under a fake mode.
        try:
            return bool(question(torch.full((1,), x, dtype=dtype, device="cpu")))
        except RuntimeError:
            return False


# Or else a bound that the dtype cannot hold is an error, or wraps around.
CLAMP_IGNORES_LOOSE_BOUNDS = _holds(lambda x: x.clamp(-1, 256) == x, 5, torch.uint8)
ANGLE_SEES_NEGATIVE_ZERO = _holds(lambda x: x.angle() > 0, -0.0, torch.float32)
