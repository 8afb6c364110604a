"""How long a large graph file takes to open, and to run for the first time.

Prints a Markdown table. Each round is a new process, and a time is the best of the rounds. The file
is in the page cache. "Own memory" is the anonymous memory that the graph adds to its process.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import keyrail as kr

WIDTH = 2048
LAYER_BYTES = WIDTH * WIDTH * 4


def save_model(path: Path, megabytes: int) -> None:
    count = max(round(megabytes * 1e6 / LAYER_BYTES), 1)
    weights = [kr.full((WIDTH, WIDTH), 1 / WIDTH, dtype=kr.float32) for _ in range(count)]

    def model(x: kr.Tensor) -> kr.Tensor:
        for weight in weights:
            x = kr.nn.relu(x @ weight)
        return x

    kr.make_graph(model)(kr.ones((1, WIDTH), dtype=kr.float32)).save(path)


def own_megabytes() -> float:
    return int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1.024e-3


def measure(path: Path) -> dict[str, float]:
    x = kr.ones((1, WIDTH), dtype=kr.float32)
    with tempfile.TemporaryDirectory() as folder:  # So that imports are not timed.
        kr.make_graph(lambda x: x + 1)(x).save(Path(folder, "small.krg"))
        kr.load_graph(Path(folder, "small.krg"))(x)
    memory, clock = own_megabytes(), [time.perf_counter()]
    graph = kr.load_graph(path)
    clock.append(time.perf_counter())
    for _ in range(4):
        y = graph(x)
        clock.append(time.perf_counter())
    memory = own_megabytes() - memory
    clock.append(time.perf_counter())
    os.close(os.open(path, os.O_WRONLY))
    clock.append(time.perf_counter())
    assert kr.array_equal(y, x) and kr.array_equal(graph(x), x)
    spans = [(end - start) * 1e3 for start, end in itertools.pairwise(clock)]
    return {
        "Open, ms": spans[0],
        "First run, ms": spans[1],
        "Later run, ms": min(spans[2:5]),
        "Own memory, MB": memory,
        "A writer waits, ms": spans[-1],
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="graph_files", description=__doc__)
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(measure(arguments.measure)))
        return

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.krg")
        save_model(path, arguments.megabytes)
        command = [sys.executable, __file__, "--measure", str(path)]
        rounds = [json.loads(subprocess.check_output(command)) for _ in range(arguments.rounds)]
        best = {key: min(each[key] for each in rounds) for key in rounds[0]}
        cells = {"File, MB": path.stat().st_size / 1e6, **best}
    for row in cells, ["---:"] * len(cells), [f"{x:.1f}" for x in cells.values()]:
        print("| " + " | ".join(row) + " |")


if __name__ == "__main__":
    main()
