"""Judges the backend by PyTorch's OpInfo database, in float32, and counts the verdicts."""

import argparse
import json
import logging
import multiprocessing
import re
import signal
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from opinfo_judge import ROUTES, STATUSES, judge
from opinfo_samples import OPERATORS

SECONDS_FOR_AN_OPERATOR = 600
RULE = """\
An operator counts if it takes float32 on PyTorch's CPU, and eager PyTorch runs one of its samples.
It counts for backward if such a sample has a gradient. It passes if every sample tried does."""


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="regular expressions for whole names (default: every operator)")
    add("--samples", type=int, help="how many to try for each operator (default: all)")
    add("--seed", type=int, default=0, help="decides which samples those are")
    routes = "dynamic compiles with symbolic sizes, and moved with tensors that are on the device"
    add("--route", choices=ROUTES, default="compile", help=routes)
    add("--device", default="cpu", help="Keyrail's device")
    add("--only", choices=["forward", "backward"], help="default: both, but forward for eager")
    add("--shard", default="1/1", help="2/3 takes the second of every three operators")
    add("--log", type=Path, help="keeps the verdicts; a run skips those that are there already")
    add("--retry", action="store_true", help="judge again what failed in the log")
    return parser.parse_args()


def read(log):
    """The last record of each job."""
    records = map(json.loads, log.read_text().splitlines())
    return {(record["name"], record["direction"]): record for record in records}


def work(jobs, log, options):
    run = partial(ROUTES[options.route], device=options.device)
    for name, direction in jobs:
        signal.alarm(SECONDS_FOR_AN_OPERATOR)
        start, backward = time.process_time(), direction == "backward"
        verdict = judge(name, run, backward=backward, samples=options.samples, seed=options.seed)
        seconds = round(time.process_time() - start, 2)
        append(log, name, direction, *(verdict or (None, "")), seconds=seconds)


def append(log, name, direction, status, reason, **more):
    record = {"name": name, "direction": direction, "status": status, "reason": reason, **more}
    with log.open("a") as file:
        print(json.dumps(record), file=file)


def sweep(jobs, log, options):
    """In a child process, so that a crash loses one operator."""
    log.touch()
    if options.retry:
        kept = [record for record in read(log).values() if record["status"] in ("passed", None)]
        log.write_text("".join(json.dumps(record) + "\n" for record in kept))
    done = read(log)
    while left := [job for job in jobs if job not in done]:
        child = multiprocessing.get_context("fork").Process(target=work, args=(left, log, options))
        child.start()
        child.join()
        done = read(log)
        if lost := next((job for job in left if job not in done), None):
            append(log, *lost, "crashed", f"the process ended with status {child.exitcode}")
            done = read(log)
    return [done[job] for job in jobs if done[job]["status"]]


def report(records, directions):
    for record in sorted(records, key=lambda record: STATUSES.index(record["status"])):
        if record["status"] != "passed":
            print("{status} {name} {direction}: {reason}".format(**record))
    for direction in directions:
        counts = Counter(record["status"] for record in records if record["direction"] == direction)
        if total := counts.total():
            others = ", ".join(f"{counts[status]} {status}" for status in STATUSES[1:])
            passed = counts["passed"]
            print(f"{direction}: {passed} of {total} passed ({passed / total:.1%}); {others}")
    print(RULE)


def main():
    options = parse_arguments()
    logging.disable(logging.CRITICAL)  # PyTorch logs the errors that it also raises.
    pattern = "|".join(options.names) or ".*"
    shard, shards = map(int, options.shard.split("/"))
    names = [name for name in OPERATORS if re.fullmatch(pattern, name)][shard - 1 :: shards]
    if not names:
        raise SystemExit(f"no operator is named {pattern}")
    directions = ["forward"] if options.route == "eager" else ["forward", "backward"]
    directions = [options.only] if options.only else directions
    jobs = [(name, direction) for name in names for direction in directions]
    with tempfile.TemporaryDirectory() as folder:
        report(sweep(jobs, options.log or Path(folder, "log"), options), directions)


if __name__ == "__main__":
    main()
