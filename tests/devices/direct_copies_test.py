"""Copies between two devices of one kind."""

import numpy as np
import pytest

import keyrail as kr

SOURCE, TARGET = "mtia:0", "mtia:1"
GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


def full(value, device):
    return kr.full(1000, value, dtype=kr.float32, device=device)


def keep_busy(device):
    """Queues enough work that the current stream falls well behind the program."""
    busy = kr.zeros(1 << 20, dtype=kr.float32, device=device)
    for _ in range(50):
        busy += 1


def failing_gather(device):
    return kr.take(full(1, device), kr.asarray([1000], device=device))


def into_columns(x, dtype):
    return kr.empty((4, 12), dtype=dtype, device=TARGET)[:, ::2].copy_(x)


@pytest.mark.parametrize(
    ("transfer", "expected", "nbytes"),
    [
        (lambda x: x.to(TARGET), GRID, 96),
        (lambda x: x[1:3].to(TARGET), GRID[1:3], 48),
        (lambda x: x.T[::-2].to(TARGET), GRID.T[::-2], 48),
        (lambda x: x.to(TARGET, kr.int16), GRID.astype(np.int16), 96),
        (lambda x: kr.asarray(x, device=TARGET), GRID, 96),
        (lambda x: kr.empty_like(x, device=TARGET)[2].copy_(x[1]), GRID[1], 24),
        (lambda x: into_columns(x, kr.float16), GRID.astype(np.float16), 96),
        (lambda x: into_columns(x[1], kr.float32), np.tile(GRID[1], (4, 1)), 24),
    ],
)
def test_no_byte_visits_the_host(transfer, expected, nbytes):
    x = kr.asarray(GRID, device=SOURCE)
    for device in (SOURCE, TARGET):
        kr.ops.mtia.reset_stats(device)
        kr.transfer_stats(device, reset=True)
    y = transfer(x)
    for device, received in [(SOURCE, 0), (TARGET, nbytes)]:
        stats = kr.device_stats(device)
        assert (stats["host_link_bytes"], stats["peer_link_bytes"]) == (0, received)
        counted = {"to_device": 0, "to_host": 0, "between_devices": nbytes}
        assert kr.transfer_stats(device) == counted
    assert str(y.device) == TARGET
    np.testing.assert_array_equal(y.numpy(), expected, strict=True)


@pytest.mark.parametrize("late", [SOURCE, TARGET])
def test_it_is_ordered_on_both_streams(late):
    with kr.Stream(SOURCE), kr.Stream(TARGET):
        x, y = full(1, SOURCE), full(2, TARGET)
        keep_busy(late)
        x += 10
        before = y.sum()
        y.copy_(x)
        x += 100
        after = y.sum()
        assert (before.item(), after.item(), x[0].item()) == (2000, 11000, 111)


def test_the_source_outlives_a_copy_on_another_stream():
    x = full(1, SOURCE)
    kr.synchronize(SOURCE)
    keep_busy(TARGET)
    with kr.Stream(SOURCE):
        y = x.to(TARGET)
    del x
    successors = [full(7, SOURCE) for _ in range(4)]
    assert (y.sum().item(), successors[0][0].item()) == (1000, 7)


def test_the_destination_outlives_a_copy_on_another_stream():
    x, y = full(1, SOURCE), full(2, TARGET)
    kr.synchronize(TARGET)
    keep_busy(SOURCE)
    with kr.Stream(TARGET):
        y.copy_(x)
    del y
    successors = [full(7, TARGET) for _ in range(4)]
    kr.synchronize(TARGET)
    assert [z.sum().item() for z in successors] == [7000] * 4


def test_a_failure_follows_the_bytes_and_is_raised_once():
    y = failing_gather(SOURCE).to(TARGET)
    with pytest.raises(IndexError, match="gather on mtia:0 failed"):
        y.tolist()
    kr.synchronize(SOURCE)


def test_it_does_so_even_if_the_stream_that_failed_has_ended():
    with kr.Stream(SOURCE) as side:
        y = failing_gather(SOURCE).to(TARGET)
        end = side.record_event()
    while not end.query():
        pass
    del side, end  # Keyrail's own last wait for the stream takes the failure from the driver.
    with pytest.raises(IndexError, match="gather on mtia:0 failed"):
        y.tolist()
    kr.synchronize(SOURCE)


def test_a_failure_of_the_destination_stays_there():
    failing_gather(TARGET)
    full(1, SOURCE).to(TARGET)
    kr.synchronize(SOURCE)
    with pytest.raises(IndexError, match="gather on mtia:1 failed"):
        kr.synchronize(TARGET)


@pytest.mark.parametrize(
    ("source", "target", "staged"),
    [("toy:0", "toy:1", 0), ("toy:1", "toy:0", 1), ("toy:0", "mtia:1", 1)],
    ids=["direct", "declined", "two kinds"],
)
def test_the_host_carries_what_the_plugin_does_not(source, target, staged):
    x = kr.asarray(GRID, device=source)
    kr.transfer_stats(target, reset=True)
    before = kr.memory_stats("cpu")["allocations"]
    y = (x + x).to(target)
    assert kr.memory_stats("cpu")["allocations"] - before == staged
    assert kr.transfer_stats(target) == {"to_device": 0, "to_host": 0, "between_devices": 96}
    assert y.tolist() == (2 * GRID).tolist()
