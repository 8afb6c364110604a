"""The Llama network. One symbolic graph reads a prompt and decodes, whatever the lengths."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import keyrail as kr

from .cache import Cache
from .files import check_settings, reading
from .weights import Matrix, Weights

# For each number of bits, the most tokens that are read at a time. More are slightly faster, and
# fewer keep the activations small beside the weights.
CHUNKS = {32: 256, 16: 256, 8: 256, 4: 128}

# What a config.json can change but this network cannot.
FIXED_SETTINGS = {
    "model_type": "llama",
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "rope_type": "default",
    "rope_scaling": None,
}
SIZES = [
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "vocab_size",
]


@dataclass(frozen=True)
class Config:
    head_size: int
    epsilon: float
    rotary_base: float
    ties_embedding: bool
    layers: int
    heads: int
    cached_heads: int  # Of keys, and as many of values. Each serves a group of the queries' heads.
    width: int
    mlp_width: int
    positions: int
    vocabulary: int

    @classmethod
    def load(cls, path: Path) -> Self:
        with reading(path) as file:
            settings = json.load(file)
            settings |= settings.get("rope_parameters") or {}
            settings.setdefault("num_key_value_heads", settings["num_attention_heads"])
            check_settings(settings, FIXED_SETTINGS, SIZES)
            heads = settings["num_attention_heads"]
            if heads % settings["num_key_value_heads"]:
                raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
            head_size = settings.get("head_dim") or settings["hidden_size"] // heads
            if not isinstance(head_size, int) or head_size < 2 or head_size % 2:
                raise ValueError(f"a head's size is {head_size!r}, not a positive even number")
            epsilon = float(settings.get("rms_norm_eps", 1e-6))
            rotary_base = float(settings.get("rope_theta", 10_000))
            if not epsilon >= 0:
                raise ValueError(f"rms_norm_eps is {epsilon}, and has to be at least 0")
            if not rotary_base > 0:
                raise ValueError(f"rope_theta is {rotary_base}, not a positive number")
            is_tied = bool(settings.get("tie_word_embeddings"))
            return cls(
                head_size, epsilon, rotary_base, is_tied, *[settings[name] for name in SIZES]
            )


@dataclass(frozen=True)
class Places:
    """What every layer needs to know about where the tokens stand."""

    positions: kr.Tensor  # (tokens,)
    visible: kr.Tensor  # (tokens, the cache's capacity)
    cos: kr.Tensor  # (tokens, heads of queries, keys and values, 2, half a head)
    sin: kr.Tensor


def rotary_frequencies(config: Config) -> kr.Tensor:
    """The angle by which each element of the queries, keys and values turns for each position.

    An element turns with its partner in the head's other half, hence the two signs. Values turn by
    zero, so that one set of calls serves all the heads.
    """
    size = config.head_size
    rates = [config.rotary_base ** (-i / size) for i in range(0, size, 2)]
    turning = [[[-rate for rate in rates], rates]] * (config.heads + config.cached_heads)
    still = [[[0.0] * len(rates)] * 2] * config.cached_heads
    return kr.asarray(turning + still, kr.float32, device="cpu")


class Block:
    def __init__(self, weights: Weights, name: str, config: Config, bits: int) -> None:
        def matrix(inputs: int, **outputs: int) -> Matrix:
            group = "mlp" if outputs.keys() & {"gate", "down"} else "self_attn"
            rows = {f"{name}.{group}.{part}_proj.weight": n for part, n in outputs.items()}
            return weights.matrix(rows, inputs, bits)

        queries, keys = config.heads * config.head_size, config.cached_heads * config.head_size
        self.config = config
        self.attention_norm = weights.tensor(f"{name}.input_layernorm.weight", config.width)
        self.attention_in = matrix(config.width, q=queries, k=keys, v=keys)
        self.attention_out = matrix(queries, o=config.width)
        self.mlp_norm = weights.tensor(f"{name}.post_attention_layernorm.weight", config.width)
        self.mlp_in = matrix(config.width, gate=config.mlp_width, up=config.mlp_width)
        self.mlp_out = matrix(config.mlp_width, down=config.width)

    def __call__(
        self, x: kr.Tensor, cached: kr.Tensor, places: Places, last_only: bool
    ) -> kr.Tensor:
        config = self.config
        heads = kr.nn.linear(normalize(x, self.attention_norm, config), self.attention_in)
        halves = heads.reshape(places.cos.shape)
        turned = halves * places.cos + kr.flip(halves, 2) * places.sin
        heads = turned.reshape(x.shape[0], -1, config.head_size).swapaxes(0, 1)
        cached[:, places.positions] = heads[config.heads :]

        queries, visible = heads[: config.heads], places.visible
        if last_only:
            x, queries, visible = x[-1:], queries[:, -1:], visible[-1:]
        keys, values = cached[: config.cached_heads], cached[config.cached_heads :]
        mixed = kr.nn.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
        x = x + kr.nn.linear(mixed.swapaxes(0, 1).reshape(x.shape[0], -1), self.attention_out)

        both = kr.nn.linear(normalize(x, self.mlp_norm, config), self.mlp_in)
        gate, up = both[:, : config.mlp_width], both[:, config.mlp_width :]
        return x + kr.nn.linear(kr.nn.silu(gate) * up, self.mlp_out)


def normalize(x: kr.Tensor, weight: kr.Tensor, config: Config) -> kr.Tensor:
    return kr.nn.rms_norm(x, config.width, weight, config.epsilon)


class Llama:
    """Its matrices have `bits` bits for each weight. Activations are always float32."""

    def __init__(self, config: Config, weights: Weights, bits: int, cache_dtype: kr.DType) -> None:
        def table(name: str, bits: int) -> Matrix:
            return weights.matrix({f"{name}.weight": config.vocabulary}, config.width, bits)

        self.config = config
        self.device = weights.device
        self.cache_dtype = cache_dtype
        self.chunk = CHUNKS[bits]
        # Rounding harms the matrix that gives the logits most, so it keeps at least 8 bits.
        if config.ties_embedding:
            self.embedding = self.output = table("model.embed_tokens", max(bits, 8))
        else:
            self.embedding = table("model.embed_tokens", bits)
            self.output = table("lm_head", max(bits, 8))
        self.blocks = [
            Block(weights, f"model.layers.{i}", config, bits) for i in range(config.layers)
        ]
        weights.refuse(f"model.layers.{config.layers}.input_layernorm.weight")
        self.final_norm = weights.tensor("model.norm.weight", config.width)
        self.nbytes = weights.nbytes
        self.frequencies = rotary_frequencies(config).to(self.device)
        self.graph = self._trace()

    @classmethod
    def load(
        cls,
        folder: Path,
        bits: int,
        device: kr.Device | str | None = None,
        cache_dtype: kr.DType = kr.float16,
    ) -> Self:
        config = Config.load(folder / "config.json")
        with Weights.open(folder, device) as weights:
            return cls(config, weights, bits, cache_dtype)

    def new_cache(self) -> Cache:
        config = self.config
        shape = (config.layers, 2 * config.cached_heads, config.positions, config.head_size)
        return Cache(shape, self.cache_dtype, self.device)

    def logits(
        self,
        tokens: kr.Tensor,
        positions: kr.Tensor,
        layers: list[kr.Tensor],
        last_only: bool = True,
    ) -> kr.Tensor:
        """A row of scores for what follows the last token, or each. They join the cache."""
        angles = positions.to(kr.float32).reshape(-1, 1, 1, 1) * self.frequencies
        visible = kr.arange(layers[0].shape[1], device=self.device) <= positions[:, None]
        places = Places(positions, visible, kr.cos(angles), kr.sin(angles))
        x = kr.nn.embedding(tokens, self.embedding).to(kr.float32)
        for block, cached in zip(self.blocks, layers, strict=True):
            x = block(x, cached, places, last_only and block is self.blocks[-1])
        return kr.nn.linear(normalize(x, self.final_norm, self.config), self.output)

    def _trace(self) -> kr.Graph:
        # Positions are data and not sizes, so that all the steps of decoding share a compiled plan.
        config = self.config
        shape = (2 * config.cached_heads, 3, config.head_size)
        layers = [kr.empty(shape, self.cache_dtype, device=self.device) for _ in self.blocks]
        tokens, positions = (kr.arange(2, device=self.device) for _ in range(2))
        dynamic = {"tokens": 0, "positions": 0, "layers": 1}
        tracer = kr.make_graph(self.logits, "symbolic", dynamic=dynamic, min_size=1)
        return tracer(tokens, positions, layers)

    def read(self, tokens: Sequence[int], cache: Cache) -> kr.Tensor:
        """Adds tokens to the cache, and gives the scores for the one that follows them."""
        if not tokens:
            raise ValueError("there are no tokens to read")
        cache.reserve(len(cache.tokens) + len(tokens))
        # Chunks of about one length can share a plan, and blocks of memory.
        step = math.ceil(len(tokens) / math.ceil(len(tokens) / self.chunk))
        for first in range(0, len(tokens), step):
            chunk, start = tokens[first : first + step], len(cache.tokens)
            positions = kr.arange(start, start + len(chunk), device=self.device)
            inputs = kr.asarray(chunk, device=self.device), positions, cache.layers
            logits: kr.Tensor = self.graph(*inputs)
            cache.tokens += chunk
        return logits[0]
