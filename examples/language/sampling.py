"""Chooses the next token from the network's scores."""

import math
import random

import keyrail as kr


class Sampler:
    """Draws among the `top` likeliest tokens. A temperature of 0 always takes the likeliest."""

    def __init__(self, temperature: float = 0.3, top: int = 40, seed: int | None = None) -> None:
        self.temperature = temperature
        self.top = top if temperature else 1
        self.random = random.Random(seed)

    def __call__(self, logits: kr.Tensor) -> int:
        # Only these few numbers leave the device. A NaN would be the first of them.
        best = kr.topk(logits, min(self.top, logits.shape[0]))
        scores: list[float] = best.values.tolist()
        tokens: list[int] = best.indices.tolist()
        if not math.isfinite(scores[0]):
            raise ValueError(f"the model's numbers overflowed: a token's score is {scores[0]}")
        if self.top == 1:
            return tokens[0]
        weights = [math.exp((score - scores[0]) / self.temperature) for score in scores]
        return self.random.choices(tokens, weights)[0]
