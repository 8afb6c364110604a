"""The memory of a graph's run with its plan, beside the same graph node by node, and eager.

Prints a Markdown table. "Peak" is what a run adds to the bytes in use, and "Reserved" what it adds
to an empty allocator. "Refills" are the blocks that a later run still asks the device for. A time
is the best of its rounds, in which the ways take turns. Their answers are compared first.
"""

import argparse
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

import keyrail as kr

Tensors = list[kr.Tensor]
Case = tuple[Callable[..., Tensors], Callable[[], list[Any]]]


def normal(device: str, *shape: int, scale: float = 1) -> kr.Tensor:
    data = np.random.default_rng(shape).standard_normal(shape, dtype=np.float32) * scale
    return kr.asarray(data).to(device).copy()


def adam(device: str) -> Case:
    def step(parameters: Tensors, gradients: Tensors, means: Tensors, squares: Tensors) -> Tensors:
        for p, g, m, v in zip(parameters, gradients, means, squares, strict=True):
            m *= 0.9
            m += 0.1 * g
            v *= 0.999
            v += 0.001 * g * g
            p -= 1e-3 * m / (kr.sqrt(v) + 1e-8)
        return parameters

    shapes = [(512, 512), (512,)] * 16
    return step, lambda: [[kr.abs(normal(device, *s)) for s in shapes] for _ in range(4)]


def pyramid(device: str) -> Case:
    def levels(image: kr.Tensor) -> Tensors:
        energies = []
        for _ in range(8):
            size = len(image) * 4 // 5
            image = (image[:size, :size] + image[-size:, -size:]) * 0.5
            across, down = image[1:, 1:] - image[1:, :-1], image[1:, 1:] - image[:-1, 1:]
            energies.append(kr.max(kr.cumulative_sum(across * down, axis=1)))
        return energies

    return levels, lambda: [normal(device, 4000, 4000)]


def convolutions(device: str) -> Case:
    widths = [16, 24, 32, 64, 96]
    shapes = [[(6 * a, a, 1, 1), (6 * a, 1, 3, 3), (b, 6 * a, 1, 1)] for a, b in pairwise(widths)]
    blocks = [[normal(device, *shape, scale=0.2) for shape in block] for block in shapes]

    def network(x: kr.Tensor) -> Tensors:
        for expand, spread, project in blocks:
            x = kr.nn.relu(kr.nn.conv2d(x, expand))
            x = kr.nn.relu(kr.nn.conv2d(x, spread, stride=2, padding=1, groups=len(spread)))
            x = kr.nn.conv2d(x, project)
        return [x]

    return network, lambda: [normal(device, 16, 16, 112, 112)]


def ways_to_run(case: Case) -> dict[str, Callable[..., Tensors]]:
    f, make_inputs = case
    graph = kr.make_graph(kr.functionalize(f))(*make_inputs()).optimize()

    def node_by_node(*inputs: Any) -> Any:
        with kr.no_compile():
            return graph(*inputs)

    ways = {"Eager": f, "Node by node": node_by_node, "Planned": graph}
    expected = [x.to("cpu").numpy() for x in f(*make_inputs())]
    for name, way in ways.items():
        for found, wanted in zip(way(*make_inputs()), expected, strict=True):
            np.testing.assert_allclose(found.to("cpu").numpy(), wanted, 1e-3, 1e-2, err_msg=name)
    return ways


def measure_memory(way: Callable[..., Any], inputs: list[Any], device: str) -> list[str]:
    kr.empty_cache(device)
    kr.reset_peak_memory(device)
    stats = [kr.memory_stats(device)]
    for _ in range(3):
        way(*inputs)
        kr.synchronize(device)
        stats.append(kr.memory_stats(device))
    peak = stats[-1]["peak_bytes"] - stats[0]["allocated_bytes"]
    reserved = max(each["reserved_bytes"] for each in stats) - stats[0]["reserved_bytes"]
    refills = stats[-1]["device_allocations"] - stats[-2]["device_allocations"]
    return [f"{peak / 1e6:.1f}", f"{reserved / 1e6:.1f}", str(refills)]


def measure_time(way: Callable[..., Any], inputs: list[Any], device: str) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        way(*inputs)
        kr.synchronize(device)
        times.append((time.perf_counter() - start) * 1e3)
    return min(times)


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="graph_memory", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    device = arguments.device

    print_row("Program", "Way", "Peak, MB", "Reserved, MB", "Refills", "Estimate, MB", "ms")
    print_row("---", "---", *["---:"] * 5)
    for make_case in adam, pyramid, convolutions:
        case = make_case(device)
        ways, inputs = ways_to_run(case), case[1]()
        rounds = [
            {name: measure_time(way, inputs, device) for name, way in ways.items()}
            for _ in range(arguments.rounds)
        ]
        for name, way in ways.items():
            memory = measure_memory(way, inputs, device)
            estimate = kr.estimate(way)(*inputs).working_bytes
            best = min(times[name] for times in rounds)
            print_row(make_case.__name__, name, *memory, f"{estimate / 1e6:.1f}", f"{best:.3g}")


if __name__ == "__main__":
    main()
