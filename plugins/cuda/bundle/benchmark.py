"""Measures Keyrail beside PyTorch on one device, in turns, and prints a Markdown table."""

import argparse
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

import keyrail as kr

Work = Callable[[], Any]
ROUNDS = 5
# Each with the number of elements that it moves for one of its operand.
BANDWIDTH = {
    "a + b": 3,
    "a * 2": 2,
    "a + b[0]": 2,
    "xp.exp(a)": 2,
    "a.sum()": 1,
    "a.sum(0)": 1,
    "a.sum(1)": 1,
    "a.max()": 1,
    "a.argmax(1)": 1,
    "a**2": 2,
    "softmax(a, -1)": 2,
    "layer_norm(a)": 2,
    "logits(a).sum(1)": 1,
}


def layer_norm(x: Any) -> Any:
    if isinstance(x, kr.Tensor):
        return kr.nn.layer_norm(x)
    return torch.nn.functional.layer_norm(x, x.shape[-1:])


def logits(x: Any) -> Any:
    """Nearly all of the elements, in rows of GPT-2's length, which is odd."""
    length = 50257
    return x.reshape(-1)[: x.shape[0] * x.shape[1] // length * length].reshape(-1, length)


class Bench:
    def __init__(self, device: str) -> None:
        self.device = device

    def wait(self) -> None:
        kr.synchronize(self.device)
        if self.device != "cpu":
            torch.cuda.synchronize(self.device)

    def seconds(self, works: list[Work], calls: int) -> list[float]:
        def measure(work: Work) -> float:
            self.wait()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            self.wait()
            return (time.perf_counter() - start) / calls

        rows = [[measure(work) for work in works] for _ in range(ROUNDS + 1)][1:]
        return [median(column) for column in zip(*rows, strict=True)]

    def pair(self, expression: str, a: Any, b: Any) -> list[Work]:
        """The expression in Keyrail and in PyTorch, on the same memory, once they agree."""
        scopes = [
            {"softmax": kr.nn.softmax, "xp": kr, "a": kr.from_dlpack(a), "b": kr.from_dlpack(b)},
            {"softmax": torch.softmax, "xp": torch, "a": a, "b": b},
        ]
        shared = {"layer_norm": layer_norm, "logits": logits}
        works = [eval(f"lambda: {expression}", scope | shared) for scope in scopes]
        if "argmax" not in expression or a.dtype == torch.float32:  # Halves have many ties.
            ours, theirs = torch.from_dlpack(works[0]()), works[1]()
            torch.testing.assert_close(ours, theirs, rtol=2e-2, atol=0.5)
        return works

    def operands(self, dtype: Any, *shape: int) -> list[Any]:
        return [torch.randn(shape, dtype=dtype, device=self.device) for _ in range(2)]


def print_row(
    name: str, ours: float, theirs: float, figure: float, target: float, unit: str
) -> None:
    times = f"{ours * 1e6:.1f} µs | {theirs * 1e6:.1f} µs"
    verdict = "" if figure >= target else "missed"
    print(f"| {name} | {times} | {figure:.2f} {unit} | {target} | {verdict} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--side", type=int, default=8192, help="of the large matrices")
    arguments = parser.parse_args()
    bench, side = Bench(arguments.device), arguments.side
    print(
        f"{kr.device_stats(bench.device).get('name', bench.device)}, PyTorch {torch.__version__}\n"
    )
    print("| Case | Keyrail | PyTorch | Figure | Target | |\n|---|---:|---:|---:|---:|---|")
    for dtype in [torch.float32, torch.bfloat16]:
        a, b = bench.operands(dtype, 2 * side, side)
        for expression, moved in BANDWIDTH.items():
            ours, theirs, copy = bench.seconds([*bench.pair(expression, a, b), a.clone], 20)
            print_row(
                f"{expression}, {dtype}",
                ours,
                theirs,
                moved / 2 * copy / ours,
                0.85,
                "of a copy's rate",
            )
    for dtype in [torch.float32, torch.float16, torch.bfloat16]:
        ours, theirs = bench.seconds(
            bench.pair("a @ b", *bench.operands(dtype, side // 2, side // 2)), 10
        )
        print_row(f"a @ b, {dtype}", ours, theirs, theirs / ours, 0.95, "of PyTorch's rate")
    for expression in ["a + b", "a * 2", "xp.exp(a)", "a.sum()"]:
        ours, theirs = bench.seconds(
            bench.pair(expression, *bench.operands(torch.float32, 8)), 5000
        )
        print_row(f"{expression}, 8 elements", ours, theirs, theirs / ours, 2, "of PyTorch's rate")


if __name__ == "__main__":
    main()
