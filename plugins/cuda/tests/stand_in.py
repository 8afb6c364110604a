"""What the tests ask of the stand-in for NVIDIA's libraries, and what they share."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

import keyrail as kr

library = ctypes.CDLL(os.environ["KEYRAIL_CUDA_DRIVER"])
OUT_OF_MEMORY, LAUNCH_FAILED = 2, 719


def fail(function: str, status: int) -> None:
    """The next call of the function with this exported name gives `status`."""
    library.stand_in_fail(function.encode(), status)


@contextlib.contextmanager
def counted() -> Iterator[dict[str, int]]:
    """Gives a dict that, after the block, says by how much each of the device's counts grew."""
    growth: dict[str, int] = {}
    before = kr.device_stats("cuda")
    yield growth
    for name, count in kr.device_stats("cuda").items():
        if isinstance(count, int):
            growth[name] = count - before[name]


def numbers(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)


def on_gpu(array: Any) -> kr.Tensor:
    return kr.asarray(array, device="cuda")
