"""The names that a case's expressions see, for each library. A process imports only its own."""

import functools
import json
import os
from pathlib import Path

import numpy as np


class NumPyLayers:
    """NumPy has no layers. These work in place where they can, as a careful user's would."""

    @staticmethod
    def softmax(x, axis):
        y = x - x.max(axis, keepdims=True)
        np.exp(y, out=y)
        y /= y.sum(axis, keepdims=True)
        return y

    @staticmethod
    def layer_norm(x, weight, bias):
        y = x - x.mean(-1, keepdims=True)
        y /= np.sqrt(np.vecdot(y, y)[..., None] / x.shape[-1] + 1e-5)
        y *= weight
        y += bias
        return y

    @staticmethod
    def conv2d(x, weight, bias, padding):
        padded = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, weight.shape[2:], (2, 3))
        y = np.tensordot(windows, weight, [(1, 4, 5), (1, 2, 3)])
        y += bias
        return y.transpose(0, 3, 1, 2)

    @staticmethod
    def gelu(x, approximate):
        assert approximate == "tanh"
        y = (x * x * 0.044715 + 1) * x * (2 / np.pi) ** 0.5
        np.tanh(y, out=y)
        y += 1
        y *= x
        y *= 0.5
        return y


def gpt2_loader(load):
    return functools.cache(lambda **kw: load(Path(os.environ["GPT2_FOLDER"]), **kw))


def gpt2_bytes(folder, positions):
    """The size of a GPT-2's float32 weights and of its cache."""
    config = json.loads((folder / "config.json").read_text())
    width = config["n_embd"]
    layer = 12 * width * width + 13 * width + 2 * positions * width
    outside_layers = (config["vocab_size"] + config["n_positions"] + 2) * width
    return 4 * (config["n_layer"] * layer + outside_layers)


def load_keyrail(threads):
    from examples.language.gpt2 import GPT2

    import keyrail as kr

    assert kr.get_num_threads() == threads
    own = lambda array: kr.asarray(array).copy()  # noqa: E731
    return {"xp": kr, "nn": kr.nn, "own": own, "gpt2": gpt2_loader(GPT2.load)}


def load_numpy(threads):
    return {"xp": np, "nn": NumPyLayers, "own": np.array}


def load_torch(threads):
    import torch
    from torch_gpt2 import GPT2

    torch.set_num_threads(threads)
    # The mode lasts as long as this object does.
    mode = torch.inference_mode()
    mode.__enter__()
    names = {"xp": torch, "nn": torch.nn.functional, "own": torch.tensor}
    return names | {"gpt2": gpt2_loader(GPT2), "mode": mode}


def load(library, threads):
    """Returns the names. `own(array)` copies a NumPy array into the library's own memory."""
    loaders = {"keyrail": load_keyrail, "numpy": load_numpy, "torch": load_torch}
    return loaders[library](threads) | {"np": np}


def make_inputs(names, expressions):
    """Evaluates a case's inputs. `rng` and `normal` give every library the same numbers."""
    rng = np.random.default_rng(0)

    def normal(*shape, dtype=np.float32):
        return names["own"](rng.standard_normal(shape).astype(dtype))

    scope = names | {"rng": rng, "normal": normal}
    return {name: eval(expression, scope) for name, expression in expressions.items()}
