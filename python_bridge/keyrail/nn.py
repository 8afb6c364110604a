"""Layers and activations of neural networks, as functions."""
# mypy: disable-error-code="empty-body"

from __future__ import annotations

from keyrail._core import Tensor
from keyrail._nn.embeddings import embedding, embedding_bag
from keyrail._nn.layers import (
    avg_pool2d,
    batch_norm,
    conv2d,
    cross_entropy,
    dropout,
    max_pool2d,
    rms_norm,
    scaled_dot_product_attention,
)
from keyrail._runtime.ops import operator
from keyrail.typing import ArrayLike

__all__ = [
    "avg_pool2d",
    "batch_norm",
    "conv2d",
    "cross_entropy",
    "dropout",
    "embedding",
    "embedding_bag",
    "erf",
    "gelu",
    "layer_norm",
    "linear",
    "log_softmax",
    "max_pool2d",
    "relu",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
]


@operator
def relu(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`maximum(x, 0)`."""


@operator
def sigmoid(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`1 / (1 + exp(-x))`."""


@operator
def silu(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """`x * sigmoid(x)`."""


@operator
def erf(x: ArrayLike, *, out: Tensor | None = None) -> Tensor:
    """The error function of each element."""


@operator
def gelu(x: ArrayLike, approximate: str = "none", *, out: Tensor | None = None) -> Tensor:
    """`x` times the normal distribution function of `x`. `approximate` is "none" or "tanh"."""


@operator
def softmax(x: ArrayLike, axis: int = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along the axis."""


@operator
def log_softmax(x: ArrayLike, axis: int = -1) -> Tensor:
    """`log(softmax(x, axis))`, without its underflow."""


@operator
def layer_norm(
    x: ArrayLike, weight: ArrayLike | None = None, bias: ArrayLike | None = None, eps: float = 1e-5
) -> Tensor:
    """Gives the last axis mean 0 and variance 1, then scales by `weight` and adds `bias`."""


@operator
def linear(input: ArrayLike, weight: ArrayLike, bias: ArrayLike | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
