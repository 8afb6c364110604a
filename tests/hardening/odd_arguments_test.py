"""No arguments make an operator or a service crash."""

import subprocess
import sys

from tests.hardening import odd_arguments


def test_every_operator_and_service():
    command = [sys.executable, "-W", "ignore", odd_arguments.__file__, "1"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    names = done.stdout.split()
    assert done.returncode == 0, f"{names[-1:]}: exit {done.returncode}: {done.stderr[-1000:]}"
    assert {"literal", "add.out", "proxy::run"} <= set(names)
