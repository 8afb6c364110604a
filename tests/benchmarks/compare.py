"""Measures Keyrail, NumPy and PyTorch in turns, and prints a Markdown table.

Each figure is the median of its rounds. A ratio is the other library's figure over Keyrail's, so
above 1 Keyrail is ahead. The cases are in cases.py.
"""

import argparse
import os
import re
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import geometric_mean, median
from tempfile import TemporaryDirectory

import numpy as np
from cases import LIBRARIES, SUITES, Fresh
from worker import Worker, python_for

TITLES = {"keyrail": "Keyrail", "numpy": "NumPy", "torch": "PyTorch"}
PEERS = LIBRARIES[1:]
RIVALS = {peer: TITLES[peer] for peer in PEERS} | {"faster": "the faster"}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="compare", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="a regex to find in SUITE/CASE")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=LIBRARIES)
    parser.add_argument("--model", type=Path, help="GPT-2's folder (default: download it)")
    arguments = parser.parse_args()
    if min(arguments.threads, arguments.rounds) < 1:
        parser.error("--threads and --rounds have to be at least 1")
    return arguments


def select(pattern):
    """The suites that have cases which match, with those cases by their full names."""
    suites = [{f"{suite}/{case.name}": case for case in cases} for suite, cases in SUITES.items()]
    chosen = [{k: v for k, v in suite.items() if re.search(pattern, k)} for suite in suites]
    if not any(chosen):
        sys.exit(f"no case matches {pattern!r}; there are:\n" + "\n".join(map("\n".join, suites)))
    return [suite for suite in chosen if suite]


def set_environment(threads):
    """Gives every library the same threads, and lets OpenBLAS choose its kernels for this CPU."""
    for prefix in ["KEYRAIL", "MKL", "OMP", "OPENBLAS"]:
        os.environ[f"{prefix}_NUM_THREADS"] = str(threads)
    for name in ["OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"]:
        os.environ.pop(name, None)


def in_turns(measure, libraries, rounds):
    """Each library's figure: the best median among its spellings. The order rotates."""
    samples = {library: [] for library in libraries}
    for turn in range(rounds):
        first = turn % len(libraries) if libraries else 0
        for library in libraries[first:] + libraries[:first]:
            samples[library].append(measure(library))
    return {k: min(map(median, zip(*rows, strict=True))) for k, rows in samples.items()}


def run_fresh(case, workers, rounds):
    def measure(library):
        command = [*python_for(library), "-c", case.programs[library]]
        return [float(subprocess.check_output(command))]

    return in_turns(measure, [name for name in workers if name in case.programs], rounds)


def run_timed(case, workers, rounds):
    libraries = [name for name in workers if name in case.expressions]
    first = None
    for library in libraries:
        for answer in workers[library].call("prepare", case.expressions[library], case.inputs):
            first = first or answer
            if not same_answer(answer, first):
                sys.exit(f"{case.name}: {library} gives {answer}, but {libraries[0]} {first}")
    seconds = in_turns(lambda library: workers[library].call("measure"), libraries, rounds)
    return {library: value / case.per for library, value in seconds.items()}


def same_answer(one, other):
    (shape, values), (other_shape, other_values) = one, other
    tolerance = 1e-3 if values.dtype.kind in "fc" else 0
    return shape == other_shape and np.allclose(values, other_values, tolerance, tolerance)


def show(value, unit):
    if value is None:
        return ""
    if unit == "x":
        return f"{value:.2f}x"
    scale, prefix = next(p for p in [(1, ""), (1e-3, "m"), (1e-6, "µ"), (0, "n")] if value >= p[0])
    return f"{value / (scale or 1e-9):.4g} {prefix}{unit}"


def print_row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def report(suite, workers, rounds):
    ratios = {peer: [] for peer in RIVALS}
    for name, case in suite.items():
        figures = (run_fresh if isinstance(case, Fresh) else run_timed)(case, workers, rounds)
        ahead = {p: figures[p] / figures["keyrail"] for p in PEERS if {p, "keyrail"} <= {*figures}}
        if ahead:
            ahead["faster"] = min(ahead.values())
        for peer, ratio in ahead.items():
            ratios[peer].append(ratio)
        cells = [show(figures.get(library), case.unit) for library in LIBRARIES]
        print_row(name, *cells, *[show(ahead.get(peer), "x") for peer in RIVALS])
    if len(suite) > 1:
        means = [f"**{geometric_mean(each):.2f}x**" if each else "" for each in ratios.values()]
        print_row(f"**{name.split('/')[0]}: geometric mean**", "", "", "", *means)


def processor():
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else os.uname().machine


def main():
    arguments = parse_arguments()
    suites = select(arguments.filter)
    set_environment(arguments.threads)
    if any("gpt2" in name for suite in suites for name in suite):
        from examples.language.files import GPT2_NAME, download

        os.environ["GPT2_FOLDER"] = str(arguments.model or download(GPT2_NAME))

    with ExitStack() as stack:
        # pip compiles a package's bytecode, and Bazel's read-only copy of ours has none.
        os.environ["PYTHONPYCACHEPREFIX"] = stack.enter_context(TemporaryDirectory())
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        workers = {
            library: stack.enter_context(closing(Worker(library, arguments.threads)))
            for library in arguments.libraries
        }
        versions = [f"{TITLES[name]} {worker.call('version')}" for name, worker in workers.items()]
        print(f"{', '.join(versions)}; {arguments.threads} threads on {processor()}\n")
        print_row("Case", *TITLES.values(), *[f"Against {title}" for title in RIVALS.values()])
        print_row("---", *["---:"] * (len(LIBRARIES) + len(RIVALS)))
        for suite in suites:
            report(suite, workers, arguments.rounds)


if __name__ == "__main__":
    main()
