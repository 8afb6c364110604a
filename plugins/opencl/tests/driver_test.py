"""What the plugin does with OpenCL's driver: starting it, streams, late errors, and two devices."""

import threading

import numpy as np
import pytest
from python_bridge.tests.support import output_of

import keyrail as kr

WHY_NOT = """
    import keyrail as kr
    try:
        kr.ones(1, device="opencl") + 1
    except (kr.DeviceError, ValueError) as error:
        print(error)
"""
LATE = "an earlier kernel on opencl:0 failed: integers cannot be raised to a negative power such as"


def power(exponent, device="opencl"):
    return kr.asarray([2, 2], device=device) ** kr.asarray([1, exponent], device=device)


def test_says_why_there_is_no_device(tmp_path):
    missing = output_of(WHY_NOT, KEYRAIL_OPENCL_LOADER=str(tmp_path / "libOpenCL.so"))
    assert "OpenCL's loader cannot be opened" in missing and str(tmp_path) in missing
    assert "lacks OpenCL 1.2's clGetPlatformIDs" in output_of(
        WHY_NOT, KEYRAIL_OPENCL_LOADER="libm.so.6"
    )
    assert "no OpenCL driver is installed" in output_of(WHY_NOT, OCL_ICD_VENDORS=str(tmp_path))
    assert "has to be from 1 to" in output_of(WHY_NOT, KEYRAIL_OPENCL_THREADS="many")


def test_a_bad_value_raises_once_at_the_next_wait():
    result = power(-3)
    power(-4)
    with pytest.raises(ValueError, match=f"{LATE} -3"):
        result.tolist()
    kr.synchronize("opencl")
    assert power(3).tolist() == [2, 8]


def test_an_event_reports_only_the_work_before_it():
    power(1)
    early = kr.current_stream("opencl").record_event()
    power(-1)
    early.synchronize()
    with pytest.raises(ValueError, match=f"{LATE} -1"):
        kr.synchronize("opencl")


def test_a_stream_reports_the_failures_of_one_that_it_waited_for():
    first, second, apart = (kr.Stream("opencl") for _ in range(3))
    with first:
        power(-5)
    second.wait_stream(first)
    first.wait_stream(second)
    apart.synchronize()
    with pytest.raises(ValueError, match=f"{LATE} -5"):
        second.synchronize()
    kr.synchronize("opencl")


@pytest.mark.parametrize("place", [0, 4096, 8500])
def test_a_failure_survives_more_checks_than_there_are_slots(place):
    base, good, bad = (kr.asarray([n], device="opencl") for n in (2, 1, -7))
    for i in range(8501):
        base ** (bad if i == place else good)
    with pytest.raises(ValueError, match=f"{LATE} -7"):
        kr.synchronize("opencl")
    assert (base**good).tolist() == [2]


def test_two_devices_copy_directly_and_in_order():
    x = kr.asarray(np.arange(1000), device="opencl:0")
    for _ in range(20):
        x = (x + 1).to("opencl:1")
        x = (x * 1).to("opencl:0")
    np.testing.assert_array_equal(x.numpy(), np.arange(1000) + 20)
    # With no wait on the way, the failure is still to come when the copy returns.
    moved = power(-2).to("opencl:1")
    with pytest.raises(ValueError, match=f"{LATE} -2"):
        moved.tolist()


def test_threads_share_a_kernel():
    results = {}

    def work(step):
        with kr.Stream("opencl"):
            x = kr.zeros(3, dtype=kr.int64, device="opencl")
            for _ in range(300):
                x = x + step
            results[step] = x.tolist()

    threads = [threading.Thread(target=work, args=(step,)) for step in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {step: [300 * step] * 3 for step in range(4)}


def test_a_program_can_end_with_work_queued(tmp_path):
    program = """
        import keyrail as kr
        x = kr.exp(kr.ones(1 << 22, dtype=kr.float32, device="opencl"))
        print("queued")
    """
    # PoCL finishes compiling a kernel on its own threads, when that first runs.
    assert output_of(program, POCL_CACHE_DIR=str(tmp_path), KEYRAIL_OPENCL_CACHE="") == "queued"
