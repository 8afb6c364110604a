"""No arguments make an operator or a service crash."""

import subprocess
import sys

import pytest
from tests.hardening import odd_arguments

import keyrail as kr


def test_every_operator_and_service():
    command = [sys.executable, "-W", "ignore", odd_arguments.__file__, "1"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    names = done.stdout.split()
    assert done.returncode == 0, f"{names[-1:]}: exit {done.returncode}: {done.stderr[-1000:]}"
    assert {"literal", "add.out", "proxy::run"} <= set(names)


@pytest.mark.parametrize("mode", ["fake", "real", "symbolic"])
def test_a_literal_of_a_traced_tensor_is_a_copy(mode):
    graph = kr.make_graph(lambda x: kr.ops.literal(x) + kr.ops.literal(x * 2), mode)(kr.ones(3))
    assert graph.optimize()(kr.arange(3.0)).tolist() == [0, 3, 6]
