"""`asarray`, and the ways back to NumPy and Python."""

import array
import collections
import ctypes
import io
import sys
import types

import numpy as np
import pytest
from support import NUMPY_DTYPES, assert_same, logged, needs_bad_alloc

import keyrail as kr


@pytest.mark.parametrize(
    "data",
    [
        *(True, 3, 2.5, 1 + 2j, 2**63, -(2**63), np.float32(1.5), np.uint8(7), np.True_),
        *([], [[], []], [True, False], [True, 2], [1, 2.5], [1, 2j], [[1, 2], (3, 4)]),
        *([1, 2**63], [-1, 2**63], [2**63, 2**64 - 1], range(4), collections.deque([1, 2])),
        [np.float32(1), np.float32(2)],
        [np.float32(1), 2],
        [np.int8(1), np.uint8(2), np.float16(3)],
        [np.int8(1), True],
        [np.arange(2, dtype=np.int16), np.arange(2, dtype=np.float32)],
        [[1, 2], np.array([3.5, 4])],
        [[np.array(1), 2], [3, 4]],
    ],
    ids=repr,
)
def test_numbers_and_sequences_follow_numpy(data):
    tensor = kr.asarray(data)
    assert_same(tensor, np.asarray(data))
    assert not tensor.readonly
    assert tensor.tolist() == np.asarray(data).tolist()


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_a_given_dtype(dtype):
    data = [[0, 1], [True, 100.75]]
    assert_same(kr.asarray(data, dtype=dtype), np.asarray(data, dtype=dtype))
    assert_same(kr.asarray(np.array(data), dtype), np.array(data).astype(dtype))


def test_the_edges_of_a_dtype():
    assert kr.asarray([-128.9, 127.9, -128, 127], kr.int8).tolist() == [-128, 127, -128, 127]
    assert kr.asarray([-(2.0**63), 2**63 - 1], kr.int64).tolist() == [-(2**63), 2**63 - 1]
    assert kr.asarray([10**30, 0.5]).tolist() == [1e30, 0.5]
    assert kr.asarray([10**30], kr.float64).tolist() == [1e30]


def test_tensors_in_a_list_are_stacked():
    rows = kr.arange(6).reshape(2, 3)
    assert_same(kr.asarray([rows[1], [7, 8, 9]]), [[3, 4, 5], [7, 8, 9]])
    assert kr.asarray([[7, 8, 9], rows[1].to("toy")]).is_toy


def itself(*others):
    items = list(others)
    items += [items, items]
    return items


def nested(depth, width=1):
    items = 0
    for _ in range(depth):
        items = [items] * width
    return items


@pytest.mark.parametrize(
    ("make", "dtype", "error", "message"),
    [
        (lambda: [[1, 2], [3]], None, ValueError, "ragged"),
        (lambda: [1, [2]], None, ValueError, "ragged"),
        (lambda: [[1], 2], None, ValueError, "ragged"),
        (lambda: [[], [[]]], None, ValueError, "ragged"),
        (lambda: [np.ones(2), np.ones(3)], None, ValueError, "shape"),
        (itself, None, ValueError, "more than 64 deep"),
        (lambda: itself(kr.ones(1)), None, ValueError, "more than 64 deep"),
        (lambda: nested(65), None, ValueError, "more than 64 deep"),
        pytest.param(lambda: nested(55, 2), None, MemoryError, "memory", marks=needs_bad_alloc),
        (lambda: nested(64, 3), None, ValueError, "too large"),
        (lambda: "12", None, TypeError, "cannot make a tensor from '12'"),
        (lambda: [1, None], None, TypeError, "None is not a number"),
        (lambda: {1: 2}, None, TypeError, "cannot make a tensor"),
        (lambda: [2**64], None, OverflowError, "18446744073709551616 does not fit in int64"),
        (lambda: [10**400], "float64", OverflowError, "too large"),
        (lambda: [128], "int8", OverflowError, "128 does not fit in int8"),
        (lambda: [-1], "uint64", OverflowError, "-1 does not fit in uint64"),
        (lambda: [2.0**63], "int64", OverflowError, "does not fit in int64"),
        (lambda: [float("nan")], "int32", ValueError, "nan does not fit"),
        (lambda: [1j], "float32", TypeError, "cannot convert"),
        (lambda: [1], "float8", TypeError, "'float8' is not a dtype"),
        (lambda: np.array(["a"]), None, TypeError, "format '1w'"),
        (lambda: np.array([None]), None, TypeError, "format 'O'"),
        (lambda: np.ones(1, np.longdouble), None, TypeError, "format 'g'"),
        (lambda: np.zeros(1, "i4,f4"), None, TypeError, "format 'T"),
        (lambda: np.zeros(1, "M8[s]"), None, TypeError, "is not a dtype"),
        (lambda: np.datetime64(1, "s"), None, TypeError, "is not a dtype"),
    ],
)
def test_bad_input(make, dtype, error, message):
    with pytest.raises(error, match="^(asarray|stack): .*" + message):
        kr.asarray(make(), dtype)


def test_an_error_does_not_print_an_enormous_list():
    with pytest.raises(TypeError, match="not an object of type list"):
        kr.zeros(nested(55, 2))


def test_a_list_that_shrinks_while_it_is_read():
    class Clearing(collections.UserList):
        def __len__(self):
            rows.clear()
            return 1

    rows = [Clearing([1]), [2], [3]]
    with pytest.raises(IndexError):
        kr.asarray(rows)


def test_rank_64():
    assert kr.asarray(nested(64)).tolist() == nested(64)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
def test_arrays_are_shared_both_ways(dtype):
    source = np.arange(24).astype(dtype).reshape(4, 6)[::-1, 1::2]
    tensor = kr.asarray(source, copy=False)
    for back in (np.asarray(tensor), tensor.numpy(), np.asarray(memoryview(tensor))):
        np.testing.assert_array_equal(back, source, strict=True)
        assert (back.ctypes.data, back.strides) == (source.ctypes.data, source.strides)


def records(dtype, align=False):
    table = np.zeros(3, np.dtype(dtype, align=align))
    table["f1"] = [1, 2, 3]
    return table["f1"]


@pytest.mark.parametrize(
    ("source", "obstacle"),
    [
        (np.arange(6, dtype=">i4").reshape(2, 3).T, "wrong order"),
        (np.array([1 + 2j, 3 - 4j], ">c8"), "wrong order"),
        (np.array(1.5, ">f2"), "wrong order"),
        (records("u1,f8"), "not whole elements"),
        (records("f8,c16")[::-1], "not whole elements"),
        (records("u1,i4,3u1"), "misaligned"),
    ],
)
def test_what_dlpack_cannot_carry_is_copied(source, obstacle):
    assert_same(kr.asarray(source), source.astype(source.dtype.newbyteorder("=")))
    with pytest.raises(ValueError, match=obstacle):
        kr.asarray(source, copy=False)


def test_an_aligned_field_is_shared():
    field = records("u1,f8", align=True)
    kr.asarray(field).add_(1)
    assert field.tolist() == [2, 3, 4]


def test_other_buffers():
    raw = bytearray(b"\1\2")
    tensor = kr.asarray(raw)
    tensor += 1
    assert raw == b"\2\3"
    with pytest.raises(BufferError):
        raw.append(0)
    del tensor
    raw.append(0)
    assert kr.asarray(b"\1\2").readonly
    assert_same(kr.asarray(array.array("h", [1, -2])), np.array([1, -2], np.int16))
    assert_same(kr.asarray((ctypes.c_float * 2 * 1)((1, 2))), np.array([[1, 2]], np.float32))


def test_objects_with_only_one_protocol():
    source = np.arange(3)
    for method in ("__array__", "__dlpack__"):
        wrapper = type("Wrapper", (), {method: staticmethod(getattr(source, method))})()
        assert kr.asarray(wrapper).numpy().ctypes.data == source.ctypes.data


def test_copy():
    source = np.arange(3.0)
    tensor = kr.asarray(source)
    assert kr.asarray(tensor) is kr.asarray(tensor, kr.float64, copy=False) is tensor
    for copy in (kr.asarray(source, copy=True), kr.array(source), kr.array(tensor)):
        assert_same(copy, source)
        assert not kr.shares_storage(copy, tensor)
    for data, dtype in [([1], None), (1, None), (source, kr.float32), (tensor, kr.int8)]:
        with pytest.raises(ValueError, match="copy is False"):
            kr.asarray(data, dtype, copy=False)


def test_modes_see_literals_and_reads():
    source = np.ones(2)
    with logged() as seen:
        kr.asarray(source)
        kr.asarray(source.astype(">f8"))
        kr.asarray(np.float32(1))
        tensor = kr.asarray([1])
        tensor.tolist(), int(tensor), bool(tensor), tensor.numpy()
    assert seen == ["literal"] * 3 + ["read_data", "item", "item", "share_data"]


def test_the_buffer_honours_what_the_consumer_needs():
    tensor = kr.zeros((2, 2), dtype=kr.uint8)
    assert io.BytesIO(b"\1\2\3\4").readinto(tensor) == 4
    assert memoryview(tensor.T).tobytes() == b"\1\3\2\4"
    with pytest.raises(BufferError, match="contiguous"):
        io.BytesIO().write(tensor.T)
    with pytest.raises(TypeError, match="read-write"):
        io.BytesIO(b"\0").readinto(kr.broadcast_to(tensor, (2, 2)))
    assert np.asarray(kr.zeros((0, 3))).shape == (0, 3)
    assert np.asarray(kr.asarray(2.5))[()] == 2.5


def test_a_buffer_keeps_its_layout_and_memory():
    tensor = kr.arange(6).reshape(2, 3)
    view = memoryview(tensor)
    tensor.transpose_()
    del tensor
    assert view.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_numpy_from_another_device():
    tensor = kr.asarray([[1.5, 2]], device="toy")
    with pytest.raises(TypeError, match=r"toy:0; use x\.numpy\(\)"):
        np.asarray(tensor)
    copy = tensor.numpy()
    copy += 1
    assert (copy.tolist(), tensor.tolist()) == ([[2.5, 3]], [[1.5, 2]])
    assert kr.zeros((0, 2), device="toy").numpy().shape == (0, 2)


def test_bfloat16_needs_ml_dtypes_to_reach_numpy(monkeypatch):
    tensor = kr.asarray([1.5, -2], kr.bfloat16)
    assert tensor.tolist() == [1.5, -2]
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    for convert in (np.asarray, kr.Tensor.numpy):
        with pytest.raises(TypeError, match="install ml_dtypes"):
            convert(tensor)
    monkeypatch.setitem(sys.modules, "ml_dtypes", types.SimpleNamespace(bfloat16=np.int16))
    assert tensor.numpy().tolist() == [0x3FC0, -0x4000]
