"""Devices, memory, fallbacks, streams and threads."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import output_of, run_python

import keyrail as kr


@pytest.fixture
def toy_by_default():
    kr.set_default_device("toy")
    yield
    kr.set_default_device(None)


def test_devices():
    assert {"cpu", "toy:0"} <= set(kr.devices())
    assert kr.get_default_device() == "cpu"


def test_the_default_device(toy_by_default):
    array = np.ones(2)
    made = [kr.zeros(2), kr.asarray([1]), kr.asarray(1), kr.asarray(array), kr.ones(2) + array]
    assert all(tensor.is_toy for tensor in made)
    host = kr.ones(2, device="cpu")
    kept = [kr.asarray(host), kr.asarray(array, copy=False), kr.from_dlpack(array)]
    assert all(tensor.is_cpu for tensor in [*kept, host + array, host * [1, 2], host[[0]]])


def test_lists_join_the_device_of_their_neighbours():
    x = kr.ones(2, device="toy")
    assert (x * [2, 3]).tolist() == [2, 3]
    assert kr.concat([[0.0], x]).is_toy


def test_the_default_device_from_the_environment():
    program = "import keyrail as kr; print(kr.ones(1).device)"
    assert output_of(program, KEYRAIL_DEFAULT_DEVICE="toy") == "toy:0"
    error = run_python(program, KEYRAIL_DEFAULT_DEVICE="nonesuch").stderr
    assert "DeviceError" in error
    assert "KEYRAIL_DEFAULT_DEVICE=nonesuch" in error


@pytest.mark.parametrize(
    "function",
    [
        *(kr.set_default_device, kr.synchronize, kr.memory_stats, kr.reset_peak_memory),
        *(kr.empty_cache, kr.fallback_counts, kr.Stream, kr.current_stream),
        *(kr.ones(1).to, lambda device: kr.ones(1, device=device)),
    ],
)
@pytest.mark.parametrize("device", ["nonesuch", "toy:2"])
def test_a_missing_device(function, device):
    with pytest.raises(kr.DeviceError, match=device.partition(":")[0]):
        function(device)
    assert kr.get_default_device() == "cpu"


@pytest.mark.skipif("libasan" in os.environ.get("LD_PRELOAD", ""), reason="ASan keeps freed memory")
def test_emptying_the_cache_gives_small_blocks_back_to_the_system():
    program = """
        import os, keyrail as kr
        def resident():
            with open("/proc/self/statm") as file:
                return int(file.read().split()[1]) * os.sysconf("SC_PAGESIZE")
        tensors = [kr.ones(1 << 16, kr.uint8, device="cpu") for _ in range(512)]
        before = resident()
        del tensors[::2]
        kr.empty_cache("cpu")
        print(before - resident())
    """
    assert int(output_of(program)) > 12 << 20


def test_memory_statistics():
    kr.empty_cache("toy")
    kr.reset_peak_memory("toy")
    before = kr.memory_stats("toy")
    kr.empty(1000, device="toy")
    after = kr.memory_stats("toy")
    assert after["allocated_bytes"] == before["allocated_bytes"]
    assert after["peak_bytes"] == before["allocated_bytes"] + 8000
    assert after["reserved_bytes"] >= before["reserved_bytes"] + 8000
    assert after["allocations"] == before["allocations"] + 1
    kr.empty_cache("toy")
    assert kr.memory_stats("toy")["reserved_bytes"] == before["reserved_bytes"]


def test_fallbacks_are_counted_and_can_be_forbidden():
    x = kr.asarray([1.0], device="toy")
    kr.fallback_counts("toy", reset=True)
    kr.exp(x + x + x)
    assert kr.fallback_counts("toy", reset=True) == {"add": 2, "exp": 1}
    assert kr.fallback_counts("toy") == {}
    with pytest.raises(kr.DeviceError, match=r"^exp: .*toy"), kr.no_fallback():
        kr.exp(x)
    assert (x + x).tolist() == [2]


def test_streams_nest_on_their_own_thread_and_device():
    default, on_cpu = kr.current_stream("toy"), kr.current_stream()
    outer, inner = kr.Stream("toy"), kr.Stream("toy")
    assert len({default, outer, inner, kr.current_stream("toy")}) == 3
    with outer:
        with inner, inner, ThreadPoolExecutor(1) as pool:
            assert (kr.current_stream("toy"), kr.current_stream()) == (inner, on_cpu)
            assert pool.submit(kr.current_stream, "toy").result() == default
        assert kr.current_stream("toy") == outer
    assert kr.current_stream("toy") == default


def test_events_follow_queued_work():
    x = kr.asarray([1], kr.float32, device="toy")
    first, second, event = kr.Stream("toy"), kr.Stream("toy"), kr.Event()
    assert (event.query(), event.device) == (True, None)
    kr.synchronize("toy")
    with first:
        y = x + x
        event.record(first)
    assert (event.query(), first.query(), event.device) == (False, False, "toy")
    with second:
        second.wait_event(event)
        assert (y + x).tolist() == [3]
    assert (event.query(), first.query()) == (True, True)


@pytest.mark.parametrize(
    "wait",
    [
        lambda stream, y: stream.synchronize(),
        lambda stream, y: stream.record_event().synchronize(),
        lambda stream, y: kr.synchronize("toy"),
        lambda stream, y: y.__dlpack__(),
    ],
)
def test_each_wait_finishes_the_work(wait):
    with kr.Stream("toy") as stream:
        x = kr.asarray([1], kr.float32, device="toy")
        y = x + x
    y.__dlpack__(stream=-1)
    assert not stream.query()
    wait(stream, y)
    assert stream.query()


def test_a_stream_can_wait_for_another():
    with kr.Stream("toy") as stream:
        x = kr.asarray([1], kr.float32, device="toy")
        y = x + x
    kr.current_stream("toy").wait_stream(stream)
    assert y.tolist() == [2]


def test_a_late_failure_comes_from_the_wait():
    x = kr.asarray([0], kr.float32, device="toy")
    x / x
    with pytest.raises(kr.DeviceError, match=r"^synchronize: toy divided by zero"):
        kr.synchronize("toy")


def test_threads():
    program = """
        import keyrail as kr
        print(kr.get_num_threads())
        kr.set_num_threads(1)
        print(kr.get_num_threads())
    """
    assert output_of(program, KEYRAIL_NUM_THREADS="3").split() == ["3", "1"]
    with pytest.raises(ValueError, match="set_num_threads"):
        kr.set_num_threads(0)


def test_transfers_are_counted_by_direction():
    kr.transfer_stats("toy", reset=True)
    x = kr.ones(100, dtype=kr.float32).to("toy")
    x[:10].to("cpu")
    expected = {"to_device": 400, "to_host": 40, "between_devices": 0}
    assert kr.transfer_stats("toy") == expected
    assert kr.transfer_stats("toy", reset=True) == expected
    assert set(kr.transfer_stats("toy").values()) == set(kr.transfer_stats("cpu").values()) == {0}


def test_work_outside_keyrail_counts_as_a_fallback():
    kr.fallback_counts("toy", reset=True)
    kr._core.announce_fallback("toy", "aten::unknown.Tensor")
    with kr.no_fallback(), pytest.raises(kr.DeviceError, match="Tensor would run"):
        kr._core.announce_fallback("toy", "aten::unknown.Tensor")
    assert kr.fallback_counts("toy", reset=True) == {"aten::unknown.Tensor": 1}
