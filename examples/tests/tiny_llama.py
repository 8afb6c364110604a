"""A Llama with a few random weights, and the same network in NumPy."""

import numpy as np
from examples.language.llama import Config, Llama
from examples.language.weights import Weights
from examples.tests.array_file import ArrayFile

import keyrail as kr

CONFIG = Config(
    layers=2,
    heads=4,
    cached_heads=2,
    width=32,
    mlp_width=64,
    positions=600,
    vocabulary=258,
    head_size=8,
    epsilon=1e-5,
    rotary_base=1000.0,
    ties_embedding=True,
)


def random_weights():
    shapes = {"embed_tokens": (CONFIG.vocabulary, 32), "norm": (32,)}
    parts = {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    parts |= {f"self_attn.{x}_proj": (32 if x in "qo" else 16, 32) for x in "qkvo"}
    parts |= {"mlp.gate_proj": (64, 32), "mlp.up_proj": (64, 32), "mlp.down_proj": (32, 64)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(2) for name, shape in parts.items()}
    rng = np.random.default_rng(0)
    return {
        f"model.{name}.weight": rng.normal(len(shape) == 1, 0.3, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def model(bits=32, device=None, cache_dtype=kr.float32, weights=None):
    file = ArrayFile(weights or random_weights())
    return Llama(CONFIG, Weights(file, device), bits, cache_dtype)


def reference_logits(weights, tokens):
    """In float64, a head at a time and with no cache."""

    def linear(x, name):
        return x @ weights[f"model.{name}.weight"].T

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weights[f"model.{name}.weight"]

    def rotate(x):
        angles = np.outer(range(len(x)), CONFIG.rotary_base ** (-np.arange(4) / 4))
        turned = (x[:, :4] + 1j * x[:, 4:]) * np.exp(1j * angles)
        return np.hstack([turned.real, turned.imag])

    def attend(query, key, value):
        scores = np.tril(np.exp(rotate(query) @ rotate(key).T / np.sqrt(8)))
        return scores / scores.sum(-1, keepdims=True) @ value

    x = weights["model.embed_tokens.weight"][tokens].astype(np.float64)
    for layer in "layers.0", "layers.1":
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(y, f"{layer}.self_attn.{p}_proj").reshape(len(x), -1, 8) for p in "qkv")
        heads = [attend(q[:, i], k[:, i // 2], v[:, i // 2]) for i in range(4)]
        x += linear(np.hstack(heads), f"{layer}.self_attn.o_proj")
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = linear(y, f"{layer}.mlp.gate_proj"), linear(y, f"{layer}.mlp.up_proj")
        x += linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
    return linear(norm(x, "norm"), "embed_tokens")
