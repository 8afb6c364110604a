"""A GPT-2 with a few random weights, and the same network in NumPy."""

import numpy as np
from examples.language.gpt2 import GPT2, Config
from examples.language.weights import Weights
from examples.tests.array_file import ArrayFile

LAYERS, HEADS, WIDTH, POSITIONS, VOCABULARY = 2, 3, 24, 40, 262


def random_weights():
    shapes = {"wte.weight": (VOCABULARY, WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    parts = {"ln_1": (WIDTH,), "attn.c_attn": (WIDTH, 3 * WIDTH), "attn.c_proj": (WIDTH, WIDTH)}
    parts |= {"ln_2": (WIDTH,), "mlp.c_fc": (WIDTH, 4 * WIDTH), "mlp.c_proj": (4 * WIDTH, WIDTH)}
    layers = {f"h.{i}.{name}": shape for i in range(LAYERS) for name, shape in parts.items()}
    for name, shape in (layers | {"ln_f": (WIDTH,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(0, 0.05 if "bias" in name else 0.5, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def model(device=None):
    config = Config(1e-5, LAYERS, HEADS, WIDTH, 4 * WIDTH, POSITIONS, VOCABULARY)
    return GPT2(config, Weights(ArrayFile(random_weights()), device))


def reference_logits(weights, tokens):
    """In float64, a head at a time and with no cache."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def attend(query, key, value):
        scores = np.tril(np.exp(query @ key.T / np.sqrt(WIDTH // HEADS)))
        return scores / scores.sum(-1, keepdims=True) @ value

    x = weights["wte.weight"][tokens].astype(np.float64) + weights["wpe.weight"][: len(tokens)]
    for layer in [f"h.{i}" for i in range(LAYERS)]:
        parts = np.split(linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn"), 3 * HEADS, -1)
        heads = [attend(*parts[head::HEADS]) for head in range(HEADS)]
        x += linear(np.hstack(heads), f"{layer}.attn.c_proj")
        up = linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
        up *= (1 + np.tanh(np.sqrt(2 / np.pi) * (up + 0.044715 * up**3))) / 2
        x += linear(up, f"{layer}.mlp.c_proj")
    return norm(x, "ln_f") @ weights["wte.weight"].T


def reference_generate(weights, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(reference_logits(weights, tokens)[-1].argmax()))
    return tokens[len(prompt) :]
