"""Layers and activations of neural networks, as functions."""

# These adapt their arguments. Importing keyrail adds the operators whose definitions say "nn", and
# lists both kinds in `__all__`.
# ruff: noqa: F401
from keyrail._nn.embeddings import embedding, embedding_bag
from keyrail._nn.layers import (
    avg_pool2d,
    batch_norm,
    cross_entropy,
    dropout,
    linear,
    max_pool2d,
    rms_norm,
    scaled_dot_product_attention,
)
from keyrail._nn.windows import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    interpolate,
)
