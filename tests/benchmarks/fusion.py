"""Chains of pointwise operators as Keyrail graphs, beside eager Keyrail, NumPy and PyTorch.

Prints a Markdown table of milliseconds. Each figure is the best of its rounds, in which the ways
take turns. Every way runs the same Python source, and their answers are compared first.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import keyrail as kr

TARGET = 3  # Times as fast as NumPy.


def arithmetic(xp: Any, x: Any, y: Any) -> Any:
    z = (x * 0.5 + y) * x - 2.0
    return xp.abs(z * z - y) * 0.25 + x - 1.0


def transcendental(xp: Any, x: Any, y: Any) -> Any:
    z = xp.tanh(x * 0.5 + y) * xp.exp(-y)
    return xp.log(xp.sqrt(z * z + 1.0))


def ways_to_run(chain: Callable[..., Any], arrays: list[Any], torch: Any) -> dict[str, Any]:
    tensors = [kr.asarray(array).copy() for array in arrays]

    def trace(mode: Any) -> kr.Graph:
        graph = kr.make_graph(lambda x, y: chain(kr, x, y), mode)(*tensors)
        assert len(graph.nodes) == 10
        return graph

    graph, symbolic = trace("fake"), trace("symbolic")
    ways = {
        "Graph": lambda: graph(*tensors),
        "Symbolic graph": lambda: symbolic(*tensors),
        "Eager": lambda: chain(kr, *tensors),
        "NumPy": lambda: chain(np, *arrays),
    }
    if torch is not None:
        copies = [torch.tensor(array) for array in arrays]
        ways["PyTorch"] = lambda: chain(torch, *copies)
    return ways


def measure(ways: dict[str, Any], rounds: int) -> dict[str, float]:
    expected = ways["NumPy"]()
    for name, way in ways.items():
        np.testing.assert_allclose(np.from_dlpack(way()), expected, 1e-4, 1e-5, err_msg=name)
    best = dict.fromkeys(ways, float("inf"))
    for _ in range(rounds):
        for name, way in ways.items():
            time.sleep(0.02)  # Until the last library's threads have stopped spinning.
            for _ in range(3):
                start = time.perf_counter()
                way()
                best[name] = min(best[name], (time.perf_counter() - start) * 1e3)
    return best


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="fusion", description=__doc__)
    parser.add_argument("--elements", type=int, default=4_000_000)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float64"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-torch", action="store_true")
    arguments = parser.parse_args()
    torch = None if arguments.no_torch else __import__("torch")

    names = ["Graph", "Symbolic graph", "Eager", "NumPy", *(["PyTorch"] if torch else [])]
    print_row("Ten operators", *names, "Graph against NumPy", "Target")
    print_row("---", *["---:"] * (len(names) + 2))
    rng = np.random.default_rng(0)
    for dtype in arguments.dtypes:
        arrays = [rng.standard_normal(arguments.elements).astype(dtype) for _ in range(2)]
        for chain in arithmetic, transcendental:
            best = measure(ways_to_run(chain, arrays, torch), arguments.rounds)
            times = [f"{best[name]:.3g}" for name in names]
            ratio = f"{best['NumPy'] / best['Graph']:.1f}x"
            print_row(f"{chain.__name__}, {dtype}", *times, ratio, f"{TARGET}x")


if __name__ == "__main__":
    main()
