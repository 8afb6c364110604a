"""The GPT-2 network, with a cache of keys and values that it updates in place."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import keyrail as kr

from .files import check_settings, reading
from .weights import Weights

# For each layer, its keys and its values: (heads, positions, head size).
Cache = list[tuple[kr.Tensor, kr.Tensor]]

# What a config.json can change but this network cannot.
FIXED_SETTINGS = {
    "activation_function": "gelu_new",
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
}


@dataclass(frozen=True)
class Config:
    epsilon: float
    layers: int
    heads: int
    width: int
    mlp_width: int
    positions: int
    vocabulary: int

    @classmethod
    def load(cls, path: Path) -> Self:
        with reading(path) as file:
            settings = json.load(file)
            settings["n_inner"] = settings.get("n_inner") or 4 * settings["n_embd"]
            sizes = ["n_layer", "n_head", "n_embd", "n_inner", "n_positions", "vocab_size"]
            check_settings(settings, FIXED_SETTINGS, sizes)
            if settings["n_embd"] % settings["n_head"]:
                raise ValueError("n_embd is not a multiple of n_head")
            epsilon = float(settings.get("layer_norm_epsilon", 1e-5))
            return cls(epsilon, *[settings[name] for name in sizes])


class Linear:
    def __init__(self, weights: Weights, name: str, inputs: int, outputs: int) -> None:
        # GPT-2 stores (inputs, outputs). The transpose is a view, which `linear` reads as it lies.
        self.weight = weights.tensor(f"{name}.weight", inputs, outputs).T
        self.bias = weights.tensor(f"{name}.bias", outputs)

    def __call__(self, x: kr.Tensor) -> kr.Tensor:
        return kr.nn.linear(x, self.weight, self.bias)


class LayerNorm:
    def __init__(self, weights: Weights, name: str, config: Config) -> None:
        self.weight = weights.tensor(f"{name}.weight", config.width)
        self.bias = weights.tensor(f"{name}.bias", config.width)
        self.epsilon = config.epsilon

    def __call__(self, x: kr.Tensor) -> kr.Tensor:
        return kr.nn.layer_norm(x, self.weight, self.bias, eps=self.epsilon)


class Block:
    def __init__(self, weights: Weights, name: str, config: Config) -> None:
        width, mlp_width = config.width, config.mlp_width
        self.heads = config.heads
        self.attention_norm = LayerNorm(weights, f"{name}.ln_1", config)
        self.attention_in = Linear(weights, f"{name}.attn.c_attn", width, 3 * width)
        self.attention_out = Linear(weights, f"{name}.attn.c_proj", width, width)
        self.mlp_norm = LayerNorm(weights, f"{name}.ln_2", config)
        self.mlp_in = Linear(weights, f"{name}.mlp.c_fc", width, mlp_width)
        self.mlp_out = Linear(weights, f"{name}.mlp.c_proj", mlp_width, width)

    def __call__(self, x: kr.Tensor, keys: kr.Tensor, values: kr.Tensor, start: int) -> kr.Tensor:
        x = x + self.attend(self.attention_norm(x), keys, values, start)
        return x + self.mlp_out(kr.nn.gelu(self.mlp_in(self.mlp_norm(x)), approximate="tanh"))

    def attend(self, x: kr.Tensor, keys: kr.Tensor, values: kr.Tensor, start: int) -> kr.Tensor:
        count = x.shape[0]
        end = start + count
        qkv = self.attention_in(x).reshape(count, 3, self.heads, -1).transpose(1, 2, 0, 3)
        keys[:, start:end] = qkv[1]
        values[:, start:end] = qkv[2]

        # is_causal lines the first query up with the first key, so it fits only an empty cache.
        # After that one token may see every key, and several need a mask that is shifted.
        mask = None
        if start > 0 and count > 1:
            mask = kr.tril(kr.ones((count, end), dtype=kr.bool, device=x.device), k=start)
        mixed = kr.nn.scaled_dot_product_attention(
            qkv[0], keys[:, :end], values[:, :end], attn_mask=mask, is_causal=start == 0
        )
        return self.attention_out(mixed.swapaxes(0, 1).reshape(count, -1))


class GPT2:
    def __init__(self, config: Config, weights: Weights) -> None:
        self.config = config
        self.device = weights.device
        root = "transformer." if "transformer.wte.weight" in weights.file else ""
        self.token_embedding = weights.tensor(f"{root}wte.weight", config.vocabulary, config.width)
        self.position_embedding = weights.tensor(
            f"{root}wpe.weight", config.positions, config.width
        )
        self.blocks = [Block(weights, f"{root}h.{i}", config) for i in range(config.layers)]
        weights.refuse(f"{root}h.{config.layers}.ln_1.weight")
        self.final_norm = LayerNorm(weights, f"{root}ln_f", config)

    @classmethod
    def load(cls, folder: Path, device: kr.Device | str | None = None) -> Self:
        config = Config.load(folder / "config.json")
        with Weights.open(folder, device) as weights:
            return cls(config, weights)

    def new_cache(self, positions: int) -> Cache:
        shape = (self.config.heads, positions, self.config.width // self.config.heads)
        zeros = partial(kr.zeros, shape, dtype=kr.float32, device=self.device)
        return [(zeros(), zeros()) for _ in self.blocks]

    def __call__(self, tokens: kr.Tensor, cache: Cache, start: int = 0) -> kr.Tensor:
        """The state after each token. They follow the first `start` in the cache, and join it."""
        positions = self.position_embedding[start : start + tokens.shape[0]]
        x = kr.nn.embedding(tokens, self.token_embedding) + positions
        for block, (keys, values) in zip(self.blocks, cache, strict=True):
            x = block(x, keys, values, start)
        return self.final_norm(x)

    def logits(self, states: kr.Tensor) -> kr.Tensor:
        return kr.nn.linear(states, self.token_embedding)

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """The likeliest token to follow, up to `count` times: fewer if the context fills up."""
        if not prompt:
            raise ValueError("the prompt is empty")
        if len(prompt) > self.config.positions:
            raise ValueError(
                f"the prompt has {len(prompt)} tokens, "
                f"and the model reads at most {self.config.positions}"
            )
        return self._generate(prompt, min(len(prompt) + count - 1, self.config.positions))

    def _generate(self, tokens: Sequence[int], positions: int) -> Iterator[int]:
        cache = self.new_cache(positions)
        start = 0
        while start + len(tokens) <= positions:
            states = self(kr.asarray(tokens, device=self.device), cache, start)
            start += len(tokens)
            tokens = [int(self.logits(states[-1]).argmax())]
            yield tokens[0]
