"""Fourier transforms and factorisations, in Keyrail, SciPy and PyTorch on the same threads.

Prints a Markdown table of milliseconds a call. Each figure is the best of its rounds, in which the
libraries take turns.
"""

import argparse
import math
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import scipy.fft
import scipy.linalg
import torch

import keyrail as kr

# A library's threads spin for a while after its call, and would slow the next library.
PAUSE_SECONDS = 0.02
ROUND_SECONDS = 0.03
SCIPY_OPTIONS: dict[str, dict[str, Any]] = {
    "cholesky": {"lower": True},
    "qr": {"mode": "economic"},
    "eigh": {"driver": "evd"},
    "svd": {"full_matrices": False},
    "solve": {"assume_a": "general"},
}


@dataclass
class Case:
    function: str
    shape: tuple[int, ...]
    axis: int | None = None

    def __str__(self) -> str:
        along = "" if self.axis is None else f", axis {self.axis}"
        return f"`{self.function}` {' x '.join(map(str, self.shape))}{along}"

    def inputs(self, dtype: str) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        x = rng.standard_normal(self.shape, dtype=np.dtype(dtype))
        if self.function in {"fft", "fftn", "irfft"}:
            return [x + 1j * x[..., ::-1]]
        if self.function in {"cholesky", "eigh", "eigvalsh"}:
            x = x + x.mT
        if self.function in {"cholesky", "solve", "inv"}:
            x += 8 * self.shape[-1] ** 0.5 * np.eye(self.shape[-1], dtype=dtype)
        return [x, x[..., :1].copy() + 1] if self.function == "solve" else [x]

    def calls(self, dtype: str, threads: int) -> list[Callable[[], Any]]:
        arrays = self.inputs(dtype)
        ours = [kr.asarray(array).copy() for array in arrays]
        tensors = [torch.tensor(array) for array in arrays]
        name = self.function
        if "fft" in name:
            axis, dim = ({} if self.axis is None else {key: self.axis} for key in ["axis", "dim"])
            return [
                partial(getattr(kr.fft, name), *ours, **axis),
                partial(getattr(scipy.fft, name), *arrays, workers=threads, **axis),
                partial(getattr(torch.fft, name), *tensors, **dim),
            ]
        reduced = {"full_matrices": False} if name == "svd" else {}
        options = SCIPY_OPTIONS.get(name, {})
        return [
            partial(getattr(kr.linalg, name), *ours, **reduced),
            partial(getattr(scipy.linalg, name), *arrays, check_finite=False, **options),
            partial(getattr(torch.linalg, name), *tensors, **reduced),
        ]

    def comparable(self, result: Any) -> np.ndarray:
        """What does not depend on a choice of signs."""
        if self.function == "qr":
            return np.asarray(result[0]) @ np.asarray(result[1])
        if self.function == "eigh":
            values, vectors = map(np.asarray, result)
            return (vectors * values[..., None, :]) @ vectors.mT
        if self.function == "svd":
            u, values, vh = map(np.asarray, result)
            return (u * values[..., None, :]) @ vh
        return np.asarray(result)


MAIN = [
    Case("rfft", (2**20,)),
    Case("rfft", (2**22,)),
    Case("rfftn", (1024, 1024)),
    Case("rfftn", (2048, 2048)),
    *[Case(name, (1000, 1000)) for name in ["solve", "cholesky", "qr", "eigh", "svdvals"]],
]
OTHERS = [
    *[Case("rfft", (n,)) for n in [64, 1000, 4096, 44100, 3**12, 10**6, 1_000_003]],
    *[Case("fft", (n,)) for n in [1024, 2**16, 2**20]],
    Case("irfft", (2**20 + 1,)),
    *[Case("rfft", shape) for shape in [(4096, 400), (1000, 1009), (16, 2**16), (100_000, 8)]],
    Case("fft", (1000, 1000), axis=0),
    Case("rfftn", (1080, 1920)),
    Case("fftn", (96, 96, 96)),
    *[
        Case(name, shape)
        for name in ["solve", "cholesky", "qr", "eigh", "svdvals"]
        for shape in [(64, 32, 32), (100, 100), (300, 300)]
    ],
    *[Case(name, (2048, 2048)) for name in ["solve", "cholesky"]],
    *[Case(name, (10_000, 200)) for name in ["qr", "svdvals"]],
    *[Case(name, (1000, 1000)) for name in ["inv", "eigvalsh", "svd"]],
]


def best_of_a_round(call: Callable[[], Any]) -> float:
    time.sleep(PAUSE_SECONDS)
    best = math.inf
    deadline = time.perf_counter() + ROUND_SECONDS
    while (start := time.perf_counter()) < deadline or best == math.inf:
        call()
        best = min(best, time.perf_counter() - start)
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", nargs="+", default=["float32", "float64"])
    parser.add_argument("--others", action="store_true", help="other sizes, batches and axes")
    parser.add_argument("--only", default="", help="a pattern that the cases must match")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    threads = kr.get_num_threads()
    torch.set_num_threads(threads)
    cases = [case for case in (OTHERS if args.others else MAIN) if re.search(args.only, str(case))]
    print("| Case | Dtype | Keyrail | SciPy | PyTorch | Speed-up |\n|---|---|---:|---:|---:|---:|")
    for dtype in args.dtype:
        ratios = []
        for case in cases:
            calls = case.calls(dtype, threads)
            actual, expected = (case.comparable(call()) for call in calls[:2])
            error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
            assert error < 100 * np.finfo(dtype).eps, (case, error)
            rounds = [[best_of_a_round(call) for call in calls] for _ in range(args.rounds)]
            times = np.min(rounds, axis=0) * 1e3
            ratios.append(min(times[1:]) / times[0])
            figures = " | ".join(f"{each:.3g}" for each in times)
            print(f"| {case} | {dtype} | {figures} | {ratios[-1]:.2f}x |", flush=True)
        print(f"| Geometric mean | {dtype} | | | | {statistics.geometric_mean(ratios):.2f}x |")


if __name__ == "__main__":
    main()
