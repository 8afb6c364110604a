"""Bad input that samples cannot hold: devices, read-only tensors and sizes beyond any memory."""

import numpy as np
import pytest

import keyrail as kr

PETABYTE = 2**50


def huge(*shape):
    """A tensor of any size that takes no memory."""
    return kr.broadcast_to(kr.ones((), dtype=kr.uint8), shape)


def assert_fails(error, function, *mentions):
    with pytest.raises(error) as raised:
        function()
    for value in mentions:
        assert str(value) in str(raised.value)


TOO_MUCH_MEMORY = {
    "empty": lambda: kr.empty(PETABYTE, dtype=kr.uint8),
    "zeros": lambda: kr.zeros(PETABYTE // 8),
    "arange": lambda: kr.arange(PETABYTE // 8),
    "add": lambda: huge(2**25, 1) + huge(1, 2**25),
    "matmul": lambda: huge(2**25, 1) @ huge(1, 2**25),
    "copy": lambda: huge(PETABYTE).copy(),
    "concat": lambda: kr.concat([huge(PETABYTE // 2)] * 2),
}


@pytest.mark.parametrize("name", TOO_MUCH_MEMORY)
def test_an_allocation_that_cannot_be_met(name):
    assert_fails(MemoryError, TOO_MUCH_MEMORY[name], name, PETABYTE)
    assert (kr.ones(3) + 1).tolist() == [2, 2, 2]


OVERFLOWING_SIZES = {
    "add": lambda: huge(2**40, 1) + huge(1, 2**40),
    "matmul": lambda: huge(2**40, 1) @ huge(1, 2**40),
    "concat": lambda: kr.concat([huge(2**59)] * 32),
    "stack": lambda: kr.stack([huge(2**59)] * 32),
    "astype": lambda: huge(2**59).astype(kr.complex128),
    "take": lambda: kr.take(huge(1, 2**40), kr.broadcast_to(kr.asarray(0), (2**40,)), axis=0),
    "unfold": lambda: huge(2**41).unfold(0, 2**40, 1),
}


@pytest.mark.parametrize("name", OVERFLOWING_SIZES)
def test_a_result_whose_size_overflows(name):
    assert_fails(ValueError, OVERFLOWING_SIZES[name], name)


@pytest.mark.parametrize("device", ["nowhere", "cpu:7", "cpu:-1", "cpu:x", ""])
def test_a_device_that_does_not_exist(device):
    x = kr.ones(3)
    for function in [lambda: kr.ones(3, device=device), lambda: x.to(device)]:
        assert_fails((ValueError, kr.DeviceError), function, device)
    assert x.tolist() == [1, 1, 1]


@pytest.mark.parametrize("name", ["add", "add_", "matmul", "linear", "concat", "stack"])
def test_operands_on_two_devices(name):
    with kr.fake_mode():  # Which can pretend to have a second device on any machine.
        operands = kr.ones((2, 2)), kr.ones((2, 2), device="cuda")
        args = [operands] if name in ["concat", "stack"] else operands
        assert_fails(ValueError, lambda: getattr(kr.ops, name)(*args), name, "cpu", "cuda:0")


WRITES = {
    "add_": lambda x: x.add_(1),
    "negative_": lambda x: x.negative_(),
    "copy_": lambda x: x.copy_(kr.zeros(x.shape)),
    "fill_": lambda x: x.fill_(0),
    "multiply": lambda x: kr.multiply(x, 2, out=x),
    "sum": lambda x: kr.sum(kr.ones((2, *x.shape)), axis=0, out=x),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_read_only_array(name):
    array = np.arange(4.0)
    array.flags.writeable = False
    for x in [kr.asarray(array), kr.asarray(array)[::-1].reshape(2, 2)]:
        assert_fails(ValueError, lambda x=x: WRITES[name](x), name, "read-only")
    assert array.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", WRITES)
def test_a_write_to_a_view_that_overlaps_itself(name):
    x = kr.arange(4.0)
    assert_fails(ValueError, lambda: WRITES[name](x.unfold(0, 2, 1)), name, "overlap")
    assert x.tolist() == [0, 1, 2, 3]


def test_a_negative_integer_exponent_writes_nothing_even_when_it_comes_last():
    x, exponents = kr.full(300_000, 3), kr.full(300_000, 2)
    exponents[-1] = -1
    assert_fails(ValueError, lambda: x.pow_(exponents), "pow", -1)
    assert (x.numpy() == 3).all()
