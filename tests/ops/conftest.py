import numpy as np
import pytest

from keyrail import ops


@pytest.fixture(params=ops.cpu.targets())
def rng(request):
    """Runs the test with each instruction set."""
    ops.cpu.set_target(request.param)
    yield np.random.default_rng(0)
    ops.cpu.set_target(ops.cpu.targets()[0])
