"""Lets PyTorch trace the gradients of `linalg.lstsq`."""

from __future__ import annotations

from typing import Any

import torch

from keyrail.torch._stand_ins import replace_calls

_DRIVERS = ("gels", "gelsy", "gelsd", "gelss")


def lstsq_driver(name: str | None) -> str:
    driver = "gelsy" if name is None else name.lower()
    torch._check(driver in _DRIVERS, lambda: f"linalg.lstsq: driver must be one of {_DRIVERS}")
    return driver


def replace_least_squares(module: torch.fx.GraphModule) -> None:
    replace_calls(module, [torch.linalg.lstsq], _differentiable_lstsq)


def _differentiable_lstsq(
    input: torch.Tensor, b: torch.Tensor, rcond: Any = None, *, driver: str | None = None
) -> Any:
    """PyTorch cannot trace the gradient of residuals whose size is a symbol, so this spells it."""
    solution, residuals, *others = found = torch.linalg.lstsq(input, b, rcond, driver=driver)
    if not residuals.requires_grad:
        return found
    residuals = residuals.detach()
    if lstsq_driver(driver) != "gelsy" and input.shape[-2] > input.shape[-1]:
        x = solution.detach()  # It is a minimum, so its own change adds nothing.
        errors = b - input @ x if x.ndim == input.ndim else b[..., None] - input @ x[..., None]
        squares = (errors * errors.conj()).real.sum(-2)
        residuals = squares[torch.arange(residuals.shape[0], device=b.device)]
    return type(found)([solution, residuals, *others])
