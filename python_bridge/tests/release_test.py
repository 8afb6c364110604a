"""Python's memory is given back under the GIL, whichever thread lets go of it."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from capsules import consume, delete_on_bare_thread
from support import dies_soon, output_of

import keyrail as kr

PRELUDE = """
        import os, sys, threading, time, weakref
        import numpy as np
        import keyrail as kr
        from support import dies_soon

        kept = threading.local()  # Dropping a box drains the list, so the last one stays.

        def release_elsewhere(on_death=None):
            array = np.ones(3)
            reference = weakref.ref(array, on_death)
            kept.box = kr.ops.probe.new_box(kr.from_dlpack(array))
            del array
            kr.ops.probe.empty_box_on_thread(kept.box)
            return reference

        def release_threads():
            def name(task):
                try:
                    with open(f"/proc/self/task/{task}/comm") as file:
                        return file.read()
                except OSError:
                    return "ended"
            return list(map(name, os.listdir("/proc/self/task"))).count("keyrail-release\\n")
"""


@pytest.mark.parametrize("load", [kr.from_dlpack, kr.asarray])
@pytest.mark.parametrize("hold_gil", [False, True])
def test_a_bare_thread_never_waits_for_the_gil(load, hold_gil):
    array = np.ones(3)
    reference = weakref.ref(array)
    managed = consume(load(array).__dlpack__())
    del array
    assert reference() is not None
    delete_on_bare_thread(managed, hold_gil)
    assert dies_soon(reference)


def test_the_thread_starts_only_when_it_is_needed_and_only_once():
    program = """
        for _ in range(100):
            kr.from_dlpack(np.ones(3)) + np.ones(3)
            kr.asarray(np.ones(3), dtype=kr.float32)
        print(release_threads())
        for _ in range(3):
            reference = release_elsewhere()
            assert dies_soon(reference)
        print(release_threads())
    """
    assert output_of(PRELUDE + program).split() == ["0", "1"]


def test_a_pending_exception_survives_a_release():
    died = []

    class Owner(np.ndarray):
        def __del__(self):
            try:
                raise KeyError("inside")
            except KeyError:
                died.append(True)

    with pytest.raises(ZeroDivisionError):
        _ = [kr.from_dlpack(Owner(3)), 1 / 0]  # The tensor dies as the stack unwinds.
    assert died == [True]


def test_a_long_chain_of_arrays_and_tensors_needs_no_stack():
    root = array = np.ones(1)
    reference = weakref.ref(root)
    del root
    for _ in range(100_000):
        array = np.asarray(kr.asarray(array))
    del array
    assert reference() is None


def test_a_collection_may_free_tensors_while_arguments_are_converted():
    class Collecting:
        def __index__(self):
            gc.collect()
            return 2

    array = np.ones(3)
    reference = weakref.ref(array)
    cycle = [kr.asarray(array)]
    cycle.append(cycle)
    del array, cycle
    assert kr.arange(4).reshape(Collecting(), 2).tolist() == [[0, 1], [2, 3]]
    assert reference() is None


def test_releases_from_many_threads_all_arrive():
    def churn(_):
        references = []
        for _ in range(200):
            array = np.ones(3)
            references.append(weakref.ref(array))
            managed = consume(kr.from_dlpack(array).__dlpack__())
            del array
            delete_on_bare_thread(managed)
        return references

    with ThreadPoolExecutor(4) as pool:
        references = [reference for batch in pool.map(churn, range(4)) for reference in batch]
    assert all(map(dies_soon, references))


@pytest.mark.parametrize("attempt", range(3))
def test_exit_while_daemon_threads_release_and_compute(attempt):
    program = """
        def release():
            while True:
                reference = release_elsewhere(lambda _: time.sleep(0))
                running.set()

        def compute():
            x = kr.from_dlpack(np.ones(300_000))
            while True:
                x + np.ones(1)

        running = threading.Event()
        for work in (release, release, compute):
            threading.Thread(target=work, daemon=True).start()
        running.wait()
        time.sleep(0.02)
        print("leaving")
    """
    assert output_of(PRELUDE + program, PYTHONMALLOC="debug") == "leaving"


def test_exit_waits_for_a_release_that_is_running_and_leaks_later_ones():
    before = """
        import atexit

        @atexit.register  # Before Keyrail's own hook, so it runs after it.
        def afterwards():
            print("threads", release_threads_settled())
            reference = release_elsewhere()
            del kept.box
            print("leaked", reference() is not None)
    """
    program = """
        def release_threads_settled():
            # The kernel lists a thread for a moment after it has been joined.
            dies_soon(lambda: release_threads() or None)
            return release_threads()

        def slowly(_):
            started.set()
            time.sleep(0.2)
            print("released")

        started = threading.Event()
        reference = release_elsewhere(slowly)
        started.wait()
    """
    expected = ["released", "threads 0", "leaked True"]
    assert output_of(before + PRELUDE + program, PYTHONMALLOC="debug").splitlines() == expected


def test_a_forked_child_starts_its_own_thread_and_exits():
    program = """
        reference = release_elsewhere()
        assert dies_soon(reference)
        inherited = kr.from_dlpack(np.arange(3))
        if (child := os.fork()) == 0:
            assert release_threads() == 0
            reference = release_elsewhere()
            print(dies_soon(reference), release_threads(), inherited.sum().item())
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        reference = release_elsewhere()
        print(dies_soon(reference))
    """
    output = output_of(PRELUDE + program, PYTHONWARNINGS="ignore::DeprecationWarning")
    assert output.splitlines() == ["True 1 3", "7", "True"]


def test_fork_in_the_middle_of_releases():
    program = """
        def release():
            while not done:
                release_elsewhere()

        done = False
        thread = threading.Thread(target=release)
        thread.start()
        for _ in range(20):
            if (child := os.fork()) == 0:
                reference = release_elsewhere()
                os._exit(0 if dies_soon(reference) else 1)
            print(os.waitpid(child, 0)[1], end="", flush=True)
        done = True
        thread.join()
    """
    assert output_of(PRELUDE + program, PYTHONWARNINGS="ignore::DeprecationWarning") == "0" * 20
