"""The lowerings, one family to a module. Importing them fills the table."""

from keyrail.torch._lowerings import (  # noqa: F401
    attention,
    convolution,
    embeddings,
    exponents,
    factories,
    indexing,
    layers,
    losses,
    matrices,
    numbers,
    pointwise,
    pooling,
    reductions,
    sampling,
    special,
    views,
)
