"""Checks and measures Keyrail on this host's GPU. It exits with 0 only if nothing is wrong."""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

import keyrail as kr

HERE = Path(kr.__file__).absolute().parents[1]
KIT = [sys.executable, "-m", "keyrail", "check", "cuda"]
# From the most telling on. The first three together should take under five minutes.
SCRIPTS = {
    "models": "real_gpu.py",
    "resident": "resident.py",
    "benchmark": "benchmark.py",
    "exchange": "exchange.py",
}
MOST_PROCESSES = 16  # Each has a context on the GPU.
MOST_SECONDS = 600  # For one of those, so that a hang does not cost the later ones.


def link_pip_libraries() -> None:
    """The plugin looks for NVIDIA's packages beside Keyrail, so the bundle gets a link to them."""
    link = HERE / "nvidia"
    if link.is_symlink():
        link.unlink()  # It may be another environment's.
    spec = importlib.util.find_spec("nvidia")
    for folder in (spec and spec.submodule_search_locations) or []:
        if not link.exists():
            link.symlink_to(folder)


def run_script(name: str, **environment: str) -> bool:
    try:
        command = [sys.executable, "-u", str(HERE / name)]
        return subprocess.call(command, env=os.environ | environment, timeout=MOST_SECONDS) == 0
    except subprocess.TimeoutExpired:
        print(f"stopped after {MOST_SECONDS} seconds")
        return False


def check(patterns: str, flags: list[str]) -> bool:
    """Most of a first run's time goes to NVRTC, so each core takes some of the operators."""
    names = [op.name for op in kr.ops if op.kernels and "service" not in op.tags]
    jobs = [
        ["--op", name, *flags]
        for name in names
        if any(fnmatch(name, each) for each in patterns.split(","))
    ]
    if not jobs:
        sys.exit(f"no operator matches {patterns!r}")

    def run(job: list[str]) -> bool:
        result = subprocess.run([*KIT, *job], capture_output=True, text=True)
        report = (
            result.stdout + result.stderr if result.returncode else result.stdout.splitlines()[-1]
        )
        print(f"{job[1]}: {report}", flush=True)
        return result.returncode == 0

    contract_holds = run(["--contract", "*"])
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_PROCESSES)) as pool:
        return contract_holds and all([*pool.map(run, jobs)])


def main() -> None:
    steps = [*SCRIPTS, "captured", "graphs", "kit"]
    parser = argparse.ArgumentParser(prog="keyrail-gpu", description=__doc__)
    parser.add_argument("--steps", nargs="+", choices=steps, default=steps)
    parser.add_argument("--op", default="*", help="only the operators that match, in the kit")
    parser.add_argument("--quick", action="store_true", help="leave out the kit's large samples")
    arguments = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE), os.getenv("PYTHONPATH")]))
    link_pip_libraries()
    try:
        print(kr.device_stats("cuda"), flush=True)
    except kr.DeviceError as error:
        sys.exit(str(error))

    flags = ["--quick"] if arguments.quick else []
    failed, start = [], time.monotonic()
    for step in arguments.steps:
        print(f"==== {step}", flush=True)
        if step == "kit":
            passed = check(arguments.op, flags)
        elif step == "graphs":
            passed = subprocess.call([*KIT, "--graph", "*", *flags]) == 0
        elif step == "captured":
            scripts = [SCRIPTS["models"], SCRIPTS["resident"]]
            passed = all(run_script(name, KEYRAIL_CUDA_GRAPHS="all") for name in scripts)
        else:
            passed = run_script(SCRIPTS[step])
        verdict = "passed" if passed else "FAILED"
        print(f"==== {step} {verdict}, {time.monotonic() - start:.0f} s from the start", flush=True)
        failed += [] if passed else [step]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
