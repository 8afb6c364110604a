"""What several of the bridge's tests need."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time

import numpy as np
import pytest

import keyrail as kr
from keyrail import _core

NUMPY_DTYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
]

needs_bad_alloc = pytest.mark.skipif(
    "libasan" in os.environ.get("LD_PRELOAD", ""), reason="ASan's operator new aborts, never throws"
)


def assert_same(tensor, expected):
    """The tensor has the shape, dtype and elements of the NumPy array or scalar."""
    assert isinstance(tensor, kr.Tensor)
    actual, expected = tensor.numpy(), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(actual, expected)


def run_python(program, *arguments, **environment):
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program), *arguments],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=60,
    )


def output_of(program, *arguments, **environment):
    result = run_python(program, *arguments, **environment)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def dies_soon(reference):
    """Waits, without calling Keyrail, until a weak reference is dead."""
    deadline = time.monotonic() + 20
    while reference() is not None and time.monotonic() < deadline:
        time.sleep(0.001)
    return reference() is None


@contextlib.contextmanager
def logged():
    """Gives a list that, after the block, names the operators that a mode saw in it."""
    names = []
    box = kr.ops.probe.new_box("")
    _core.mode_push("log", box)
    try:
        yield names
    finally:
        _core.mode_pop("log", box)
        names.extend(kr.ops.probe.open_box(box).split())
