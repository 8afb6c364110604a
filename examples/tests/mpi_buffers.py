"""What happens when mpi4py is given a tensor. Two ranks run it."""

import ctypes

import numpy as np
import pytest
from mpi4py import MPI

import keyrail as kr

world = MPI.COMM_WORLD


class OnlyDLPack:
    """Hides the buffer protocol, which mpi4py tries first."""

    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


def check_nothing_is_copied():
    for present in (lambda x: x, OnlyDLPack):
        memory = np.full(1000, world.rank + 1, np.float32)
        x = kr.asarray(memory)[10:]
        allocations = kr.memory_stats("cpu")["allocations"]
        assert MPI.buffer(present(x)).address == memory.ctypes.data + 40
        world.Allreduce(MPI.IN_PLACE, present(x))
        assert kr.memory_stats("cpu")["allocations"] == allocations
        assert memory.tolist() == [world.rank + 1] * 10 + [3] * 990

    own = kr.zeros(4, dtype=kr.int32)
    ctypes.c_int32.from_address(MPI.buffer(own).address + 4).value = 7
    assert own.tolist() == [0, 7, 0, 0]


def check_dtypes_are_inferred():
    for dtype in (kr.int8, kr.uint16, kr.int64, kr.float32, kr.float64, kr.complex64):
        total = kr.empty((), dtype=dtype)
        world.Allreduce(kr.asarray(world.rank + 1, dtype), total)
        assert total.item() == 3
    x = kr.full(3, world.rank + 1.5, kr.bfloat16)
    world.Bcast([x, MPI.BYTE])
    assert x.tolist() == [1.5] * 3


def check_what_cannot_be_written_is_refused():
    frozen = kr.broadcast_to(kr.ones(3), (3,))
    total = kr.zeros(3)
    world.Allreduce(frozen, total)
    assert total.tolist() == [2] * 3
    with pytest.raises(BufferError):
        world.Allreduce(total, frozen)
    with pytest.raises(BufferError, match="contiguous"):
        world.Allreduce(total, kr.zeros(6)[::2])
    assert frozen.tolist() == [1] * 3


def check_a_transpose_goes_in_the_order_of_memory():
    x, received = kr.arange(6).reshape(2, 3), kr.empty(6, dtype=kr.int64)
    MPI.COMM_SELF.Allreduce(x.T, received)
    assert received.tolist() == [0, 1, 2, 3, 4, 5]
    MPI.COMM_SELF.Allreduce(x.T.contiguous(), received)
    assert received.tolist() == [0, 3, 1, 4, 2, 5]


def check_a_device_is_refused():
    x = kr.ones(300, dtype=kr.float32, device="mtia")[1:]
    with pytest.raises(BufferError, match="mtia:0"):
        world.Allreduce(MPI.IN_PLACE, x)
    world.Allreduce(MPI.IN_PLACE, on_host := x.to("cpu"))
    assert on_host.tolist() == [2] * 299


def check_autograd_notices_a_received_message():
    w = kr.ones(3).requires_grad_()
    loss = (w * w).sum()
    world.Allreduce(w, kr.empty(3))
    loss.backward(retain_graph=True)
    assert w.grad.tolist() == [2] * 3
    world.Allreduce(MPI.IN_PLACE, w)
    with pytest.raises(RuntimeError, match="has since been modified"):
        loss.backward()


def check_a_request_keeps_the_memory():
    x, other = kr.zeros(100), 1 - world.rank
    request = world.Irecv(x, other)
    with pytest.raises(BufferError):
        x.resize_(10_000)
    world.Send(kr.full(100, world.rank + 1.0), other)
    request.Wait()
    assert x.tolist() == [other + 1] * 100


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
print("checked")
