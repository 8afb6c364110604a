"""Pickles, resizing, and the array functions that are written in Python."""

import pickle

import numpy as np
import pytest
from support import NUMPY_DTYPES, assert_same, needs_bad_alloc

import keyrail as kr

# Never change these: files like them are out there, and have to load.
FORMAT_1 = {
    "protocol 2": b"\x80\x02ckeyrail._pickling\nload_tensor\nq\x00(K\x01X\x05\x00\x00\x00int16q\x01"
    b"K\x02K\x01\x86q\x02X\x03\x00\x00\x00cpuq\x03c_codecs\nencode\nq\x04X\x06\x00\x00\x00\x02\x01"
    b"\xc3\xbd\xc3\xbfq\x05X\x06\x00\x00\x00latin1q\x06\x86q\x07Rq\x08tq\tRq\n.",
    "protocol 5": b"\x80\x05\x8c\x11keyrail._pickling\x8c\x0bload_tensor\x93(K\x01\x8c\x05int16"
    b"K\x02K\x01\x86\x8c\x03cpu\x96\x04\x00\x00\x00\x00\x00\x00\x00\x02\x01\xfd\xfftR.",
}


@pytest.mark.parametrize("name", FORMAT_1)
def test_stored_pickles_load(name):
    assert_same(pickle.loads(FORMAT_1[name]), np.array([[258], [-3]], np.int16))


def test_what_is_stored():
    load, fields = kr.asarray([[258, -3]], kr.int16).T.__reduce_ex__(4)
    assert (load.__module__, load.__name__) == ("keyrail._pickling", "load_tensor")
    assert fields == (1, "int16", (2, 1), "cpu", b"\x02\x01\xfd\xff")


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("dtype", [*NUMPY_DTYPES, "bfloat16"])
def test_a_pickle_gives_a_fresh_equal_tensor(dtype, protocol):
    x = kr.arange(12).astype(dtype).reshape(3, 4)
    for view in [x, x.T[::-2], x[1, 1], x[:0], kr.broadcast_to(x[1], (2, 4)), x.to("toy")]:
        loaded = pickle.loads(pickle.dumps(view, protocol))
        assert (loaded.shape, loaded.dtype, loaded.device) == (view.shape, view.dtype, view.device)
        assert loaded.tolist() == view.tolist()
        assert loaded.is_contiguous() and not loaded.readonly and not kr.shares_storage(loaded, x)


def test_pickles_that_cannot_load_as_they_were():
    stored = FORMAT_1["protocol 5"]
    for old, new, message in [
        (b"(K\x01", b"(K\x02", "format 2"),
        (b"int16", b"int32", "4 bytes are not"),
        (b"int16", b"int17", "no dtype 'int17'"),
    ]:
        with pytest.raises(ValueError, match=message):
            pickle.loads(stored.replace(old, new))
    with pytest.warns(UserWarning, match="npu:0 is not here"):
        assert pickle.loads(stored.replace(b"\x03cpu", b"\x05npu:0")).is_cpu
    with kr.fake_mode(), pytest.raises(kr.DataDependentError):
        pickle.dumps(kr.ones(3))


@pytest.mark.parametrize("device", ["cpu", "toy"])
def test_resizing_grows_the_storage_under_every_view(device):
    x = kr.arange(1, 4, device=device)
    tail = x[1:]
    assert x.resize_(2, 3) is x
    assert x.tolist() == [[1, 2, 3], [0, 0, 0]]
    tail += 10
    assert x.resize_as_(kr.empty(4)).tolist() == [1, 12, 13, 0]
    assert kr.empty(0, device=device).resize_(2).tolist() == [0, 0]


def test_a_resize_that_fails_changes_nothing():
    x = kr.arange(3)
    with pytest.raises(MemoryError):
        x.resize_(2**50)
    with pytest.raises(ValueError, match="read-only"):
        kr.broadcast_to(x, (2, 3)).resize_(2)
    exported = x.numpy()
    with pytest.raises(BufferError, match="resize_"):
        x.resize_(100)
    assert x.tolist() == exported.tolist() == [0, 1, 2]


def test_set_shares_elements_but_not_later_layouts():
    x, y = kr.zeros(1), kr.arange(6.0).reshape(2, 3).T
    assert x.set_(y) is x
    x[0] = -1
    y.unsqueeze_(0)
    assert (x.shape, y[0, 0].tolist()) == ((3, 2), [-1, -1])
    assert x.set_(kr.broadcast_to(y, (2, 3, 2))).readonly


def test_resizing_in_fake_mode():
    with kr.fake_mode():
        x = kr.asarray([1, 2]).resize_as_(kr.empty((3, 4), device="cuda"))
        assert (x.shape, x.device, (x + 1)[2].shape) == ((3, 4), "cpu", (4,))
        with pytest.raises(kr.DataDependentError):
            x.tolist()
        assert x.set_(kr.asarray([5])).tolist() == [5]


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize(
    "widths", [0, 2, (3,), (1, 9), ((0, 1), (7, 2), (1, 0)), [[1], [0], [2]], np.array([[1, 2]])]
)
def test_pad(mode, widths):
    array = np.arange(6, dtype=np.int8).reshape(2, 3, 1)
    padded = kr.pad(array, widths, mode)
    assert_same(padded, np.pad(array, widths, mode))
    assert not np.shares_memory(padded.numpy(), array)


@pytest.mark.parametrize("values", [7, (1.5, 2), ((1, 2), (3, 4))])
def test_pad_with_constants(values):
    for array in [np.ones((2, 3), np.float32), np.ones((0, 2), int)]:
        expected = np.pad(array, (1, 2), constant_values=values)
        assert_same(kr.pad(array, (1, 2), constant_values=values), expected)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kr.pad([1], -1), ValueError, "pad: .*-1"),
        (lambda: kr.pad([1], 1.5), TypeError, "pad: .*1.5"),
        (lambda: kr.pad([1], (1, 2, 3)), ValueError, r"pad: .*\(1, 2, 3\)"),
        (lambda: kr.pad([1], 1, "mean"), ValueError, "pad: .*mean"),
        (lambda: kr.pad([], 1, "edge"), ValueError, "pad: .*empty"),
        (lambda: kr.broadcast_shapes((2,), (3,)), ValueError, r"\(2,\) and \(3,\)"),
        (lambda: kr.broadcast_shapes((-1,)), ValueError, "-1"),
        (lambda: kr.broadcast_arrays([1, 2], [1, 2, 3]), ValueError, r"\(2,\) and \(3,\)"),
        (lambda: kr.meshgrid([1], indexing="yx"), ValueError, "meshgrid: .*yx"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("shapes", [[], [()], [(2, 1), (3,)], [(0,), (4, 1), (1, 1, 1)]])
def test_broadcasting(shapes):
    assert kr.broadcast_shapes(*shapes) == np.broadcast_shapes(*shapes)
    arrays = [np.arange(np.prod(shape, dtype=int)).reshape(shape) for shape in shapes]
    for pair in zip(kr.broadcast_arrays(*arrays), np.broadcast_arrays(*arrays), strict=True):
        assert_same(*pair)


@pytest.mark.parametrize("indexing", ["xy", "ij"])
@pytest.mark.parametrize("sizes", [[], [3], [2, 3], [2, 0, 4]])
def test_meshgrid(sizes, indexing):
    axes = [np.arange(size, dtype=np.float32) for size in sizes]
    ours, theirs = (xp.meshgrid(*axes, indexing=indexing) for xp in (kr, np))
    for pair in zip(ours, theirs, strict=True):
        assert_same(*pair)


def test_numpy_habits():
    x = kr.ones((2, 3), kr.int8)
    assert_same(kr.stack([x, x], 1), np.ones((2, 2, 3), np.int8))
    assert_same(kr.full(2, np.float32(1)), np.ones(2, np.float32))
    assert_same(kr.full((2, 2), [1, 2], kr.int8), np.full((2, 2), [1, 2], np.int8))
    assert_same(x.repeat([0, 2], 0).nonzero()[1], np.array([0, 1, 2] * 2))


@pytest.mark.parametrize("xp", [np, kr])
def test_arrays_stand_for_positions_and_shapes(xp):
    parts = kr.split(kr.arange(5), xp.cumsum(xp.asarray([1, 2])))
    assert [part.tolist() for part in parts] == [[0], [1, 2], [3, 4]]
    assert kr.broadcast_shapes(xp.asarray([1, 2]), (3, 1)) == (3, 2)


@pytest.mark.parametrize("axis", [None, 1])
def test_an_empty_list_takes_nothing(axis):
    x = np.ones((2, 3), np.int8)
    assert_same(kr.take(x, [], axis), np.take(x, [], axis))


def test_padding_tells_the_zeros_apart():
    padded = kr.pad([1.0], 1, constant_values=(0.0, -0.0))
    assert kr.signbit(padded).tolist() == [False, False, True]


def test_a_diagonal_beyond_64_bits_is_empty():
    assert not kr.eye(2, k=2**70).any() and not kr.eye(2, k=-(2**70)).any()


@needs_bad_alloc
def test_a_hopeless_nest_of_tensors_is_refused_at_once():
    nest = [kr.ones(1)]
    for _ in range(50):
        nest = [nest, nest]
    with pytest.raises(MemoryError):
        kr.asarray(nest)
