"""PyTorch's OpenMP threads do not go on spinning beside Keyrail's."""

import os
import subprocess
import sys

import pytest
import torch
from comparing import compiled

from keyrail.torch import _program

# The test lets threads spin for far longer than it waits for this script.
SCRIPT = """if True:
    import os, pathlib, time, torch, keyrail as kr
    from keyrail.torch._openmp import stop_spinning

    def running_threads():
        states = (path.read_text() for path in pathlib.Path("/proc/self/task").glob("*/stat"))
        return sum(state.rpartition(")")[2].split()[0] == "R" for state in states)

    torch.set_num_threads(2)
    kr.set_num_threads(len(os.sched_getaffinity(0)))
    for _ in range(2):
        assert torch.ones(1 << 20).sum() == 1 << 20
        stop_spinning()
        while running_threads() > 1:
            time.sleep(0.01)
    assert torch.get_num_threads() == 2
"""


def run(script, **settings):
    env = os.environ | settings | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, timeout=240)
    assert done.returncode == 0 and b"OMP:" not in done.stderr, done.stderr.decode()


def test_they_go_to_sleep_and_work_again_afterwards():
    run(SCRIPT, KMP_BLOCKTIME="1000000", GOMP_SPINCOUNT="infinite")


def test_they_also_do_if_another_package_has_loaded_gnus_runtime():
    compiler = os.environ.get("CXX", "c++")
    path = subprocess.check_output([compiler, "-print-file-name=libgomp.so.1"], text=True).strip()
    loading = f"import ctypes; assert not hasattr(ctypes.CDLL({path!r}), 'kmp_set_blocktime')\n"
    run(loading + SCRIPT, KMP_BLOCKTIME="1000000", GOMP_SPINCOUNT="infinite")


def test_an_active_wait_policy_draws_no_complaint_from_the_runtime():
    run(SCRIPT.replace("running_threads() > 1", "False"), OMP_WAIT_POLICY="active")


@pytest.mark.parametrize(("long_run", "expected"), [(-1, True), (float("inf"), False)])
def test_only_a_long_graph_stops_them(long_run, expected, monkeypatch):
    stops, fast = [], compiled(torch.neg)
    monkeypatch.setattr(_program, "_LONG_RUN_SECONDS", long_run)
    monkeypatch.setattr(_program, "stop_spinning", lambda: stops.append(None))
    for _ in range(3):
        fast(torch.ones(2))
    assert bool(stops) == expected
