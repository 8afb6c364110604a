"""The Tensor type: metadata, Python's operators, methods and text."""

import copy
import operator
import sys
import weakref

import numpy as np
import pytest
from support import assert_same

import keyrail as kr

ARITHMETIC = ["add", "sub", "mul", "truediv", "pow", "matmul", "and", "or", "xor"]
COMPARISONS = ["lt", "le", "eq", "ne", "gt", "ge"]
LEFT = np.array([[1, 2], [3, 4]], np.int16)
RIGHT = np.array([[2, 2], [1, 4]], np.int32)


def test_metadata():
    x = kr.zeros((4, 6), dtype=kr.float32)[1:, ::-2]
    assert (x.shape, x.ndim, x.size, x.itemsize, x.nbytes) == ((3, 3), 2, 9, 4, 36)
    assert (x.stride(), x.strides, x.storage_offset()) == ((6, -2), (24, -8), 11)
    assert (x.dtype, x.device) == (kr.float32, kr.Device("cpu"))
    assert (x.is_contiguous(), x.copy().is_contiguous()) == (False, True)
    assert (x.is_cpu, x.is_cuda, x.is_toy, x.is_fake, x.readonly) == (True, *[False] * 4)
    assert x.to("toy").is_toy
    assert not hasattr(x, "is_nonesuch")


@pytest.mark.parametrize("name", ARITHMETIC + COMPARISONS)
@pytest.mark.parametrize(
    "other", [RIGHT, RIGHT.tolist(), 2, True, np.int8(2), np.uint32(2), np.array(2)], ids=repr
)
def test_operators_with_anything_on_either_side(name, other):
    function = getattr(operator, f"__{name}__")
    if name == "matmul" and np.ndim(other) == 0:
        with pytest.raises(ValueError, match=r"^matmul: "):
            function(kr.asarray(LEFT), other)
        return
    assert_same(function(kr.asarray(LEFT), other), function(LEFT, other))
    assert_same(function(other, kr.asarray(LEFT)), function(other, LEFT))
    assert_same(function(kr.asarray(LEFT), kr.asarray(other)), function(LEFT, np.asarray(other)))


@pytest.mark.parametrize("scalar", [2.5, 2j, np.float64(2.5), np.complex128(2j), np.float16(2)])
def test_python_numbers_are_weak_and_numpy_scalars_are_not(scalar):
    array = np.ones(2, np.float32)
    assert_same(kr.asarray(array) * scalar, array * scalar)
    assert_same(scalar * kr.asarray(array), scalar * array)
    assert_same(kr.multiply(scalar, kr.asarray(array, device="toy")), scalar * array)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_operators_in_place(name):
    function = getattr(operator, f"__i{name}__")
    expected = LEFT.astype(float if name == "truediv" else np.int32)
    tensor = kr.array(expected)
    assert function(tensor, RIGHT) is tensor
    assert_same(tensor, function(expected, RIGHT))


@pytest.mark.parametrize("function", [operator.neg, operator.pos, operator.invert, abs])
def test_unary_operators(function):
    assert_same(function(kr.asarray(LEFT - 2)), function(LEFT - 2))


def test_integers_beyond_64_bits():
    integers = kr.asarray([0, 2**64 - 1], kr.uint64)
    assert (kr.ones(1) * 10**30).tolist() == [1e30]
    assert (integers / 2**64).tolist() == [0, 1]
    assert (integers < 2**64).tolist() == [True, True]
    assert (kr.asarray([-(2**63)]) == -(2**63) - 1).tolist() == [False]
    with pytest.raises(OverflowError, match=r"^add: 18446744073709551616 does not fit"):
        integers + 2**64


def test_other_types_get_their_turn():
    class Other:
        def __radd__(self, tensor):
            return "mine"

    x = kr.ones(2)
    assert x + Other() == "mine"
    assert (operator.eq(x, None), x != "a") == (False, True)
    for attempt in (lambda: x + "a", lambda: None * x, lambda: pow(x, 2, 3), lambda: pow(2, 3, x)):
        with pytest.raises(TypeError):
            attempt()


def test_numbers():
    assert (bool(kr.asarray([0.0])), int(kr.asarray(2.9)), float(kr.asarray(True))) == (False, 2, 1)
    assert type(int(kr.asarray(True))) is int
    assert complex(kr.asarray(1 + 2j)) == 1 + 2j
    assert "abc"[kr.asarray(1, kr.uint8)] == "b"
    assert kr.asarray(2**64 - 1).item() == 2**64 - 1
    assert f"{kr.asarray(2.0) / 3:.2f}" == "0.67"
    for size in (0, 2):
        with pytest.raises(ValueError, match=rf"^bool: .*\({size},\); use any"):
            bool(kr.ones(size))
    bad = [(int, [1, 2]), (float, 1j), (complex, []), (operator.index, 1.0), (operator.index, [1])]
    for function, data in bad:
        with pytest.raises(TypeError):
            function(kr.asarray(data))


def test_a_tensor_keeps_its_object():
    x = kr.ones((2, 2))
    same = [x.to("cpu"), x.to(kr.float64), x.contiguous(), x.add_(1), x.transpose_()]
    same += [kr.exp(x, out=x), kr.ops.probe.echo([x])[0]]
    assert all(tensor is x for tensor in same)
    assert {x: 1, x.copy(): 2}[x] == 1


def test_a_tensor_can_outlive_its_object():
    x = kr.arange(2)
    box, reference = kr.ops.probe.new_box(x), weakref.ref(x)
    del x
    assert reference() is None
    assert kr.ops.probe.open_box(box).tolist() == [0, 1]


def test_calls_leak_nothing():
    x, array, shape = kr.ones((2, 2)), np.ones(2), [4, 1]

    def work():
        x.reshape(shape), x + array, x[[0]], x.sum(axis=0, keepdims=True), x.tolist(), x.device
        kr.concat([x, x]), kr.from_dlpack(array), memoryview(x), x.__dlpack__(), x * np.int8(2)
        for fail in (lambda: x.reshape([3]), lambda: kr.concat([x, "a"]), lambda: x[0, "a"]):
            try:
                fail()
            except (ValueError, TypeError, IndexError):
                continue

    def counts():
        objects = [x, array, shape, kr.Tensor, x.device, x.dtype]
        return [*map(sys.getrefcount, objects), kr.memory_stats()["allocated_bytes"]]

    work()
    before, blocks = counts(), sys.getallocatedblocks()
    for _ in range(1000):
        work()
    assert counts() == before
    assert sys.getallocatedblocks() - blocks < 500


def test_methods_take_numpy_spellings():
    array = np.arange(24.0).reshape(2, 3, 4)
    calls = [
        lambda x: x.reshape(4, -1),
        lambda x: x.reshape([4, 6]),
        lambda x: x.reshape(-1),
        lambda x: x.reshape(np.array([4, 6])),
        lambda x: x.transpose(),
        lambda x: x.transpose(1, 2, 0),
        lambda x: x.transpose((1, 2, 0)),
        lambda x: x.T.ravel(),
        lambda x: x.mT.flatten(),
        lambda x: x.sum(),
        lambda x: x.sum(1, dtype=np.float32),
        lambda x: x.mean(axis=(0, -1), keepdims=True),
        lambda x: x.argmax(np.int64(1)),
        lambda x: x[:1].squeeze(0),
        lambda x: x.astype(int),
        lambda x: x.view("int32"),
        lambda x: (x + 1j * x[::-1]).T.imag,
        lambda x: (x + 1j).astype("complex64").real,
        lambda x: x.imag,
    ]
    for call in calls:
        assert_same(call(kr.asarray(array)), call(array))


def test_out():
    x, out = kr.arange(6).reshape(2, 3), kr.empty(3)
    assert x.sum(axis=0, out=out) is out
    assert out.tolist() == [3, 5, 7]
    assert kr.add(x, 1, out=None).tolist() == [[1, 2, 3], [4, 5, 6]]
    with pytest.raises(TypeError, match=r"^add: 'out' must be a tensor"):
        kr.add(out, 1, out=np.empty(3))
    with pytest.raises(TypeError, match=r"^reshape: has no argument named 'out'"):
        x.reshape(6, out=out)


def test_to():
    x = kr.ones(2)
    moved = [x.to("toy", kr.int8), x.to(dtype=np.int8, device="toy"), x.to("int8").to("toy")]
    assert {(y.device, y.dtype) for y in moved} == {(kr.Device("toy"), kr.int8)}
    assert x.type_as(moved[0]).device == "toy"


def test_copying():
    x = kr.arange(3)
    for duplicate in (copy.copy(x), copy.deepcopy([x])[0]):
        assert duplicate.tolist() == [0, 1, 2]
        assert not kr.shares_storage(duplicate, x)
    with pytest.raises(TypeError):
        kr.Tensor()


@pytest.mark.parametrize(
    ("tensor", "text"),
    [
        (kr.asarray(2.5), "Tensor(2.5)"),
        (kr.asarray([True, False]), "Tensor([ True, False])"),
        (kr.asarray([[1, -20], [3, 4]]), "Tensor([[  1, -20],\n        [  3,   4]])"),
        (kr.asarray([0.1, 200 / 3], kr.float32), "Tensor([ 0.1     , 66.666664], dtype=float32)"),
        (kr.asarray([1.0, kr.nan, -kr.inf]), "Tensor([  1.,  nan, -inf])"),
        (kr.asarray([1e-7, 2.5]), "Tensor([1.0e-07, 2.5e+00])"),
        (kr.asarray([1 + 2j, 0.5 - 1j]), "Tensor([1. +2.j, 0.5-1.j])"),
        (kr.asarray([0.1, 1.5], kr.bfloat16), "Tensor([0.1, 1.5], dtype=bfloat16)"),
        (kr.zeros(0), "Tensor([], dtype=float64)"),
        (kr.zeros((2, 0), dtype=kr.int8), "Tensor([], shape=(2, 0), dtype=int8)"),
        (kr.arange(2, device="toy"), "Tensor([0, 1], device='toy:0')"),
        (kr.arange(2000), "Tensor([   0,    1,    2, ..., 1997, 1998, 1999], shape=(2000,))"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_repr(tensor, text):
    assert repr(tensor) == text


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 2, 3), (40, 40), (2, 30, 30)])
def test_str_is_laid_out_like_numpy(shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    assert str(kr.asarray(array)) == str(array)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
def test_floats_have_numpys_digits(dtype):
    rng = np.random.default_rng(0)
    for scale in (0.5, 7, 90):
        values = rng.uniform(-1, 1, (2, 3, 2)) * scale
        array = (values[0] + 1j * values[1] if dtype == "complex64" else values[0]).astype(dtype)
        assert str(kr.asarray(array)) == str(array)
        assert str(kr.asarray(array)[0, 0]) == str(array[0, 0])


def test_long_rows_wrap():
    lines = repr(kr.arange(100)).splitlines()
    assert max(map(len, lines)) <= 80
    assert eval("".join(lines), {"Tensor": list}) == list(range(100))
