"""A GPT-2 with a few random weights: its files, and the same network in NumPy."""

import json

import numpy as np
from examples.gpt.tokenizer import CHARACTER_OF, END_OF_TEXT

LAYERS, HEADS, WIDTH, POSITIONS = 2, 3, 24, 40
MERGES = [("l", "l"), ("h", "e"), ("he", "ll"), ("e", "l"), ("Ġ", "hell")]
WORDS = [*(CHARACTER_OF[byte] for byte in range(256)), *map("".join, MERGES), END_OF_TEXT]


def random_weights():
    shapes = {"wte.weight": (len(WORDS), WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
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


def write_safetensors(path, weights, edit_header=lambda header: None):
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for name, array in weights.items():
        span = [offset, offset := offset + array.nbytes]
        header[name] = {
            "dtype": f"F{8 * array.itemsize}",
            "shape": array.shape,
            "data_offsets": span,
        }
    edit_header(header)
    text = json.dumps(header).encode()
    data = b"".join(array.tobytes() for array in weights.values())
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def write_folder(folder, weights):
    config = {"n_layer": LAYERS, "n_head": HEADS, "n_embd": WIDTH, "n_positions": POSITIONS}
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": len(WORDS)}))
    (folder / "vocab.json").write_text(json.dumps({word: i for i, word in enumerate(WORDS)}))
    merges = "\n".join(["#version: 0.2", *map(" ".join, MERGES), ""])
    (folder / "merges.txt").write_text(merges, encoding="utf-8")
    write_safetensors(folder / "model.safetensors", weights)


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
