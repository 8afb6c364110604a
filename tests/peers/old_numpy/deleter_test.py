"""NumPy 1.23.5 on Python 3.11: its DLPack deleter touches Python without taking the GIL.

The fault shows only under PYTHONMALLOC=debug, so the programs run in processes of their own.
"""

import signal
import sys

import numpy as np
import pytest
from python_bridge.tests.support import assert_same, output_of, run_python

import keyrail as kr

PRELUDE = """
        import weakref
        import numpy as np
        import keyrail as kr
        from python_bridge.tests.capsules import consume, delete_on_bare_thread
        from python_bridge.tests.support import dies_soon

        array = np.arange(4.0)
        reference = weakref.ref(array)
"""


def test_these_are_the_old_versions():
    assert (np.__version__, sys.version_info[:2]) == ("1.23.5", (3, 11))


def test_control_the_deleter_aborts_on_a_bare_thread():
    program = """
        managed = consume(array.__dlpack__())
        del array
        delete_on_bare_thread(managed)
    """
    result = run_python(PRELUDE + program, PYTHONMALLOC="debug")
    assert result.returncode == -signal.SIGABRT
    assert "without holding the GIL" in result.stderr


@pytest.mark.parametrize("load", ["from_dlpack", "asarray"])
@pytest.mark.parametrize("hold_gil", [False, True])
def test_keyrail_survives_the_same_and_frees_the_array(load, hold_gil):
    program = f"""
        managed = consume(kr.{load}(array).__dlpack__(max_version=(1, 0)))
        del array
        print(reference() is not None)
        delete_on_bare_thread(managed, {hold_gil})
        print(dies_soon(reference))
    """
    assert output_of(PRELUDE + program, PYTHONMALLOC="debug").split() == ["True", "True"]


def test_exit_while_bare_threads_release():
    program = """
        import threading

        def release():
            while True:
                managed = consume(kr.from_dlpack(np.ones(3)).__dlpack__(max_version=(1, 0)))
                delete_on_bare_thread(managed)
                progress.release()

        progress = threading.Semaphore(0)
        for _ in range(2):
            threading.Thread(target=release, daemon=True).start()
        for _ in range(50):
            progress.acquire()
        print("leaving")
    """
    assert output_of(PRELUDE + program, PYTHONMALLOC="debug") == "leaving"


def test_a_legacy_capsule_is_read_only_but_asarray_can_write():
    array = np.arange(3.0)
    assert kr.from_dlpack(array).readonly
    kr.asarray(array).add_(1)
    assert array.tolist() == [1, 2, 3]


def test_old_numpy_takes_tensors():
    tensor = kr.arange(6.0).reshape(2, 3).T
    assert np.shares_memory(np.from_dlpack(tensor), np.asarray(tensor))
    assert np.from_dlpack(kr.broadcast_to(kr.ones(1), 2)).tolist() == [1, 1]
    assert_same(np.ones(2) + tensor, np.arange(1.0, 7.0).reshape(2, 3).T)
    assert_same(np.float64(2) * kr.ones(1, dtype=np.float32), [2.0])
    assert_same(kr.asarray([True], np.bool_), [True])
