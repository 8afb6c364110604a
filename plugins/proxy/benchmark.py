"""The cost of an operator in eager, in fake mode, while tracing and in a replay."""

import time
from collections.abc import Callable

import keyrail as kr

OPS_PER_STEP = 5


def program(x: kr.Tensor, steps: int) -> kr.Tensor:
    for _ in range(steps):
        y = x * 0.5
        rows = y[1:3]
        rows += 1.0
        x = y.T - x
    return x


def in_fake_mode(x: kr.Tensor, steps: int) -> kr.Tensor:
    with kr.fake_mode():
        return program(x, steps)


def measure(num_ops: int) -> dict[str, float]:
    """Returns the best time of each way in microseconds an operator. The ways take turns."""
    arguments = kr.zeros((4, 4)), num_ops // OPS_PER_STEP
    graph = kr.make_graph(program)(*arguments)
    ways: dict[str, Callable[..., object]] = {
        "eager": program,
        "fake": in_fake_mode,
        "fake trace": kr.make_graph(program, "fake"),
        "real trace": kr.make_graph(program, "real"),
        "replay": graph,
    }
    best = dict.fromkeys(ways, float("inf"))
    for _ in range(max(3, 500_000 // num_ops)):
        for name, way in ways.items():
            start = time.perf_counter()
            way(*arguments)
            best[name] = min(best[name], (time.perf_counter() - start) / num_ops * 1e6)
    return best


if __name__ == "__main__":
    for count in (1000, 1_000_000):
        times = ", ".join(f"{name} {cost:.2f}" for name, cost in measure(count).items())
        print(f"{count:>9,} operators, microseconds each: {times}")
