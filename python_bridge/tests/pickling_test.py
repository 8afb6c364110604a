"""What copies and pickles keep, and what they cost."""

import copy
import io
import pickle
import tracemalloc

import numpy as np
import pytest
from wrappers import Tagged, Wrapper

import keyrail as kr

BYTES = 1 << 20
LAYOUTS = {
    "dense": lambda x: x,
    "a part": lambda x: kr.concat([x, x])[len(x) :],
    "read-only": lambda x: kr.broadcast_to(x, x.shape),
    "leaf": lambda x: x.requires_grad_(),
    "subclass": lambda x: x.as_subclass(Tagged),
    "bfloat16": lambda x: x.view(kr.bfloat16),
    "transposed": lambda x: x.reshape(8, 64, -1).transpose(1, 2, 0),
    "reversed": lambda x: x[::-1],
    "device": lambda x: x.to("mtia"),
}


def large(layout="dense"):
    return LAYOUTS[layout](kr.arange(BYTES // 4, dtype=kr.float32).reshape(512, -1))


def copies_made_by(work):
    """The peak of new host memory, Python's and Keyrail's, in units of a large tensor."""
    kr.reset_peak_memory("cpu")
    before = kr.memory_stats("cpu")["allocated_bytes"]
    tracemalloc.start()
    try:
        work()
        in_python = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    return round((in_python + kr.memory_stats("cpu")["peak_bytes"] - before) / BYTES)


class Sink:
    def write(self, data):
        pass


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_copies_that_pickling_takes(layout):
    x = large(layout)
    assert copies_made_by(lambda: pickle.dump(x, Sink(), 4)) == 1
    assert copies_made_by(lambda: pickle.dump(x, Sink(), 5)) == (layout in ("reversed", "device"))


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_large_tensor_loads_as_a_fresh_one(layout, protocol):
    x = large(layout)
    y = pickle.loads(pickle.dumps(x, protocol))
    assert (type(y), y.dtype, y.device, y.shape) == (type(x), x.dtype, x.device, x.shape)
    assert y.is_contiguous() and kr.array_equal(x, y, equal_nan=True)
    with kr.no_grad():
        y.resize_(2 * y.size).fill_(1)
    assert not kr.shares_storage(x, y) and y.min() == 1


def test_protocol_5_loads_into_the_tensors_own_memory():
    file = io.BytesIO(pickle.dumps(large(), 5))
    assert copies_made_by(lambda: pickle.load(file)) == 1


def test_buffers_out_of_band():
    x, buffers = large(), []
    stream = pickle.dumps(x, 5, buffer_callback=buffers.append)
    [buffer] = buffers
    assert len(stream) < 200 and np.shares_memory(np.asarray(buffer), x.numpy())
    received = bytearray(buffer)
    loaded = [
        pickle.loads(stream, buffers=[b]) for b in (buffer, bytes(buffer), received, received)
    ]
    for y in loaded:
        assert kr.array_equal(x, y)
        y += 1  # No other sees it.


@pytest.mark.parametrize("protocol", [4, 5])
def test_modes_see_a_pickle_being_written_and_loaded(protocol):
    def f(x):
        x += 1
        return pickle.loads(pickle.dumps(x, protocol)).add_(1)

    assert kr.array_equal(kr.functionalize(f)(large()), large() + 2)
    graph = kr.make_graph(f, "real")(large())
    for _ in range(2):
        assert kr.array_equal(graph(large()), large() + 2)


CLONES = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "protocol 2": lambda x: pickle.loads(pickle.dumps(x, 2)),
    "protocol 5": lambda x: pickle.loads(pickle.dumps(x, 5)),
}


@pytest.mark.parametrize("make", [kr.asarray, Wrapper, lambda x: x.as_subclass(Tagged)])
@pytest.mark.parametrize("clone", CLONES.values(), ids=CLONES)
def test_a_copy_has_the_attributes_and_the_grad(clone, make):
    w = make(kr.ones(2)).requires_grad_()
    w.notes = [True, w]
    (w * 3).sum().backward()
    twin = clone(w)
    assert twin.notes[0] is True and twin.notes[1] is (w if clone is copy.copy else twin)
    assert type(twin) is type(w) and twin.requires_grad and twin.grad.tolist() == [3, 3]
    twin.grad += 1
    assert w.grad.tolist() == [3, 3]


def test_a_deep_copy_under_kr_grad_keeps_the_gradient():
    def f(params):
        return (copy.deepcopy(params)["w"] * 3).sum()

    assert kr.grad(f)({"w": kr.ones(2)})["w"].tolist() == [3, 3]
    with pytest.raises(RuntimeError, match="differentiating"):
        kr.grad(CLONES["protocol 5"])(1.0)


def test_functions_and_operators_are_pickled_by_name():
    modules = (kr, kr.autograd, kr.fft, kr.library, kr.linalg, kr.nn, kr.random)
    found = [getattr(module, name) for module in modules for name in module.__all__]
    for each in [*filter(callable, found), *kr.ops, kr.Tensor.sum, kr.Tensor.numpy]:
        assert pickle.loads(pickle.dumps(each)) is copy.deepcopy(each) is each
    assert pickle.loads(pickle.dumps(kr.ops)).add.out is kr.ops.add.out
    with pytest.raises(ValueError, match="no plugin defines the operator 'adz'"):
        pickle.loads(pickle.dumps(kr.ops.add).replace(b"add", b"adz"))
