"""Collectives and DistributedDataParallel over gloo. distributed_worker.py has the checks."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest


@pytest.mark.usefixtures("mtia")  # It compiles the adapter.
def test_two_processes_match_one_and_print_no_warning(tmp_path):
    def run(rank):
        worker = Path(__file__).with_name("distributed_worker.py")
        settings = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, worker, str(rank), tmp_path]
        return subprocess.run(
            command, env=os.environ | settings, capture_output=True, text=True, timeout=300
        )

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(run, range(2)))
    assert [done.stderr for done in results] == ["", ""]
    assert [(done.returncode, done.stdout.split()[-1]) for done in results] == [(0, "passed")] * 2
