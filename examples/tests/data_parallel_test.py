"""The data-parallel example under mpirun, and tensors as mpi4py's buffers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[1]


def mpirun(ranks, *arguments):
    # With `-m mpi4py`, an exception in one rank ends them all.
    command = ["mpirun", "-n", str(ranks), sys.executable, "-m", "mpi4py", *arguments]
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, timeout=50).stdout


def trained(ranks, folder):
    report = mpirun(
        ranks, EXAMPLES / "data_parallel.py", "--steps=30", "--save", folder / "weights"
    )
    words = report.split()
    assert words[1] == f"{ranks},"
    return np.fromfile(folder / "weights", np.float32), float(words[3]), float(words[7])


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return trained(1, tmp_path_factory.mktemp("alone"))


@pytest.mark.parametrize("ranks", [2, 3])  # Three take unequal shares.
def test_ranks_learn_what_one_process_does(ranks, alone, tmp_path):
    weights, first, last = trained(ranks, tmp_path)
    assert last < first / 3
    np.testing.assert_allclose(weights, alone[0], rtol=0, atol=1e-5)
    assert (first, last) == pytest.approx(alone[1:], abs=2e-3)


def test_tensors_as_buffers():
    assert "checked" in mpirun(2, EXAMPLES / "tests/mpi_buffers.py")
