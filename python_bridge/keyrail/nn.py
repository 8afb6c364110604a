"""Layers and activations of neural networks, as functions."""

# These adapt their arguments. Importing keyrail adds the operators whose definitions say "nn", and
# lists both kinds in `__all__`.
# ruff: noqa: F401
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
