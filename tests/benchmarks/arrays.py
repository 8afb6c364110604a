"""Array programs as optimized Keyrail graphs, beside `jax.jit`, eager Keyrail and NumPy.

Prints a Markdown table of milliseconds. Each figure is the best of its rounds, in which the ways
take turns. Every way runs the same Python source, and their answers are compared first. JAX comes
from PyPI (`pip install jax`). Without it the graphs are compared with NumPy.
"""

import argparse
import importlib
import importlib.util
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import keyrail as kr

Array = Any
Shape = tuple[int, ...]


def squared_error(xp: Any, x: Array, y: Array) -> Array:
    return xp.mean((x - y) ** 2)


def nearest_centre(xp: Any, points: Array, centres: Array) -> Array:
    return xp.argmin(xp.sum((points[:, None, :] - centres[None, :, :]) ** 2, axis=-1), axis=1)


def stencil(xp: Any, u: Array) -> Array:
    around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
    return u[1:-1, 1:-1] + 0.1 * (around - 4 * u[1:-1, 1:-1])


def residual_with_norm(xp: Any, x: Array, update: Array, weight: Array) -> Array:
    y = x + update
    return y / xp.sqrt(xp.mean(y * y, axis=-1, keepdims=True) + 1e-6) * weight


def adam(xp: Any, weight: Array, gradient: Array, mean: Array, root: Array) -> Array:
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.999 * root * root + 0.001 * gradient * gradient
    return weight - 1e-3 * (mean / 0.271) / (xp.sqrt(square / 0.003) + 1e-8), mean, square


def pairwise_forces(xp: Any, places: Array, masses: Array) -> Array:
    gaps = places[None, :, :] - places[:, None, :]
    squares = xp.sum(gaps * gaps, axis=-1) + 0.1
    return xp.sum(gaps * (masses / (squares * xp.sqrt(squares)))[:, :, None], axis=1)


def mlp_loss(xp: Any, w1: Array, b1: Array, w2: Array, b2: Array, x: Array, y: Array) -> Array:
    return xp.mean((xp.tanh(x @ w1 * 0.05 + b1) @ w2 + b2 - y) ** 2)


def arithmetic(xp: Any, x: Array, y: Array) -> Array:
    z = (x * 0.5 + y) * x - 2.0
    return xp.abs(z * z - y) * 0.25 + x - 1.0


def transcendental(xp: Any, x: Array, y: Array) -> Array:
    z = xp.tanh(x * 0.5 + y) * xp.exp(-y)
    return xp.log(xp.sqrt(z * z + 1.0))


def log_sum_exp(xp: Any, x: Array) -> Array:
    top = xp.max(x, axis=-1, keepdims=True)
    return xp.log(xp.sum(xp.exp(x - top), axis=-1)) + top[:, 0]


def column_moments(xp: Any, x: Array, y: Array) -> Array:
    return xp.mean(x * y, axis=0), xp.mean(x * x, axis=0)


def rotary(xp: Any, x: Array, cos: Array, sin: Array) -> Array:
    half = x.shape[-1] // 2
    return x * cos + xp.concat([-x[..., half:], x[..., :half]], axis=-1) * sin


def periodic_stencil(xp: Any, u: Array) -> Array:
    return xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u


class Case(NamedTuple):
    name: str
    program: Callable[..., Array]
    shapes: list[Shape]
    differentiated: int = 0  # How many of the first arguments get a gradient.


def main_cases(scale: float) -> list[Case]:
    n, side = int(1000 * scale), int(1000 * math.sqrt(scale))
    mlp: list[Shape] = [(256, 512), (512,), (512, 10), (10,), (n, 256), (n, 10)]
    return [
        Case("Squared error", squared_error, [(4000 * n,)] * 2),
        Case("Nearest centre, 32 dimensions", nearest_centre, [(10 * n, 32), (64, 32)]),
        Case("Nearest centre, 2 dimensions", nearest_centre, [(100 * n, 2), (16, 2)]),
        Case("Stencil", stencil, [(2 * side, 2 * side)]),
        Case("Residual with norm", residual_with_norm, [(4 * n, 768), (4 * n, 768), (768,)]),
        Case("Adam", adam, [(2000 * n,)] * 4),
        Case("Pairwise forces", pairwise_forces, [(side, 3), (side,)]),
        Case("An MLP's gradient", mlp_loss, mlp, 4),
    ]


def other_cases(scale: float) -> list[Case]:
    n, side = int(1000 * scale), int(1000 * math.sqrt(scale))
    return [
        Case("Ten arithmetic operators", arithmetic, [(4000 * n,)] * 2),
        Case("Ten with transcendentals", transcendental, [(4000 * n,)] * 2),
        Case("Log of a sum of exponentials", log_sum_exp, [(2 * n, 1000)]),
        Case("Moments of columns", column_moments, [(4 * n, 500)] * 2),
        Case("Rotary embedding", rotary, [(4, 8, n, 64), (n, 64), (n, 64)]),
        Case("Periodic stencil", periodic_stencil, [(side, side)]),
    ]


def ways_to_run(case: Case, dtype: str, jax: Any, eager: bool) -> dict[str, Callable[[], Any]]:
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, dtype=np.dtype(dtype)) for shape in case.shapes]

    def function(xp: Any, grad: Any) -> Callable[..., Any]:
        def run(*args: Array) -> Any:
            return case.program(xp, *args)

        return grad(run, tuple(range(case.differentiated))) if case.differentiated else run

    tensors = [kr.asarray(array).copy() for array in arrays]
    ours = function(kr, kr.grad)
    graph = kr.make_graph(ours)(*tensors)
    optimized = graph.optimize()
    ways = {"Optimized": lambda: optimized(*tensors), "Graph": lambda: graph(*tensors)}
    if eager:
        ways["Eager"] = lambda: ours(*tensors)
    if (eager or jax is None) and not case.differentiated:
        ways["NumPy"] = lambda: case.program(np, *arrays)
    if jax is not None:
        theirs, copies = jax.jit(function(jax.numpy, jax.grad)), jax.device_put(arrays)
        ways["JAX"] = lambda: jax.block_until_ready(theirs(*copies))
    return ways


def answers_of(way: Callable[[], Any]) -> list[Any]:
    results = way()
    return [np.asarray(x) for x in (results if isinstance(results, (tuple, list)) else [results])]


def compare_answers(ways: dict[str, Callable[[], Any]]) -> None:
    expected = answers_of(ways["Graph"])
    for name, way in ways.items():
        for found, wanted in zip(answers_of(way), expected, strict=True):
            if wanted.dtype.kind == "i":  # Rounding may decide a near tie.
                assert np.mean(found != wanted) < 1e-3, name
            else:
                margin = 1e-4 * np.abs(wanted).max()
                np.testing.assert_allclose(found, wanted, 1e-3, margin, err_msg=name)


def measure(ways: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    best = dict.fromkeys(ways, math.inf)
    for _ in range(rounds):
        for name, way in ways.items():
            time.sleep(0.005)  # Until the last library's threads have stopped spinning.
            end = time.perf_counter() + 0.03
            while (start := time.perf_counter()) < end:
                way()
                best[name] = min(best[name], (time.perf_counter() - start) * 1e3)
    return best


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="arrays", description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the amount of work")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="a part of the programs' names")
    parser.add_argument("--eager", action="store_true", help="time eager Keyrail and NumPy too")
    parser.add_argument("--target", choices=kr.ops.cpu.targets(), help="Keyrail's instruction set")
    arguments = parser.parse_args()
    jax = importlib.import_module("jax") if importlib.util.find_spec("jax") else None
    if jax is not None:
        jax.config.update("jax_enable_x64", arguments.dtype == "float64")
    if arguments.target:
        kr.ops.cpu.set_target(arguments.target)

    peer = "NumPy" if jax is None else "JAX"
    names = ["Optimized", "Graph", *(["Eager", "NumPy"] if arguments.eager else [])]
    names += [peer] * (peer not in names)
    print_row("Program", *names, f"Optimized against {peer}")
    print_row("---", *["---:"] * (len(names) + 1))
    for cases in main_cases(arguments.scale), other_cases(arguments.scale):
        ratios = []
        for case in cases:
            if arguments.only.lower() not in case.name.lower():
                continue
            ways = ways_to_run(case, arguments.dtype, jax, arguments.eager)
            compare_answers(ways)
            best = measure(ways, arguments.rounds)
            if peer in best:
                ratios.append(best[peer] / best["Optimized"])
            times = [f"{best[name]:.3g}" if name in best else "" for name in names]
            print_row(case.name, *times, f"{ratios[-1]:.2f}x" if peer in best else "")
        if ratios:
            mean = statistics.geometric_mean(ratios)
            print_row("**Geometric mean**", *[""] * len(names), f"**{mean:.2f}x**")


if __name__ == "__main__":
    main()
