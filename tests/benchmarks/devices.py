"""Measures a device beside Keyrail's own CPU plugin, in turns, and prints a Markdown table."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from examples.language.files import GPT2_NAME, download
from examples.language.gpt2 import GPT2

import keyrail as kr

# Few enough that the device's queue takes them all without making the caller wait.
BURST = 200
TOKENS = 32

SMALL = {
    "add": "a + b",
    "times a scalar": "a * 2.0",
    "add in place": "a += b",
    "exp": "kr.exp(a)",
    "sum": "a.sum()",
    "8x8 matmul": "m @ m",
    "softmax": "kr.nn.softmax(m)",
}


def queuing(statement: str, device: str) -> Callable[[], float]:
    """Gives a function that measures the seconds for which one small call keeps its caller."""
    a, b, m = (kr.zeros(shape, dtype=kr.float32, device=device) for shape in (8, 8, (8, 8)))
    names = {"kr": kr}
    exec(f"def burst(a, b, m):\n for _ in range({BURST}): {statement}", names)

    def once() -> float:
        kr.synchronize(device)
        start = time.perf_counter()
        names["burst"](a, b, m)
        return (time.perf_counter() - start) / BURST

    return lambda: median(once() for _ in range(50))


def decoding(folder: Path, device: str) -> Callable[[], float]:
    model = GPT2.load(folder, device)

    def measure() -> float:
        start = time.perf_counter()
        list(model.generate([1000], TOKENS))
        return (time.perf_counter() - start) / TOKENS

    return measure


def report(name: str, measures: list[Callable[[], float]], rounds: int, unit: str) -> None:
    rows = [[measure() for measure in measures] for _ in range(rounds + 1)][1:]
    cpu, device = map(median, zip(*rows, strict=True))
    scale = {"ns": 1e9, "ms": 1e3}[unit]
    print(
        f"| {name} | {cpu * scale:.4g} {unit} | {device * scale:.4g} {unit} | {device / cpu:.2f}x |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="devices", description=__doc__)
    parser.add_argument("--device", default="mtia")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", type=Path, help="GPT-2's folder (default: download it)")
    arguments = parser.parse_args()
    devices = ["cpu", arguments.device]
    print(f"| Case | cpu | {arguments.device} | Times as long |\n|---|---:|---:|---:|")
    for name, statement in SMALL.items():
        report(name, [queuing(statement, device) for device in devices], arguments.rounds, "ns")
    folder = arguments.model or download(GPT2_NAME)
    measures = [decoding(folder, device) for device in devices]
    report("GPT-2, decoding a token", measures, arguments.rounds, "ms")


if __name__ == "__main__":
    main()
