"""DLPack in both directions."""

import ctypes
import weakref

import numpy as np
import pytest
from capsules import IS_COPIED, READ_ONLY, Producer, name_of, new_capsule, peek
from support import NUMPY_DTYPES, assert_same, logged

import keyrail as kr

V1 = {"max_version": (1, 0)}
LAYOUTS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.T,
    "stepped": lambda a: a[1:, ::2],
    "reversed": lambda a: a[::-1, ::-1],
    "0-d": lambda a: a[1, 2, ...],
    "empty": lambda a: a[:0],
}


@pytest.mark.parametrize("dtype", NUMPY_DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_round_trip_shares_memory(dtype, layout):
    array = LAYOUTS[layout](np.arange(12).reshape(3, 4).astype(dtype))
    tensor = kr.from_dlpack(array)
    assert_same(tensor, array)
    back = np.from_dlpack(tensor)
    np.testing.assert_array_equal(back, array, strict=True)
    if array.size:
        assert (back.ctypes.data, back.strides) == (array.ctypes.data, array.strides)
    assert back.flags.writeable


@pytest.mark.parametrize(
    ("version", "name"),
    [
        (None, b"dltensor"),
        ((0, 8), b"dltensor"),
        ((1, 0), b"dltensor_versioned"),
        ((7, 0), b"dltensor_versioned"),
    ],
)
def test_the_capsule_follows_max_version(version, name):
    assert name_of(kr.ones(2).__dlpack__(max_version=version)) == name


def test_an_export_has_strides_and_no_byte_offset():
    array = np.arange(12.0).reshape(3, 4)
    managed = peek(kr.asarray(array)[1:].__dlpack__(**V1))
    assert (managed.major, managed.minor, managed.flags) == (1, 3, 0)
    assert (managed.tensor.data, managed.tensor.byte_offset) == (array[1:].ctypes.data, 0)
    assert managed.tensor.strides[:2] == [4, 1]


def test_an_export_outlives_its_tensor_and_ignores_later_in_place_views():
    tensor = kr.arange(6).reshape(2, 3)
    managed = peek(tensor.__dlpack__(**V1))
    tensor.transpose_()
    del tensor
    kr.full(6, -1)
    assert managed.tensor.shape[:2] == [2, 3]
    assert (ctypes.c_int64 * 6).from_address(managed.tensor.data)[:] == list(range(6))


@pytest.mark.parametrize("keywords", [{}, V1])
def test_an_unused_capsule_frees_its_memory(keywords):
    before = kr.memory_stats()["allocated_bytes"]
    capsule = kr.zeros(1000).__dlpack__(**keywords)
    assert kr.memory_stats()["allocated_bytes"] == before + 8000
    del capsule
    assert kr.memory_stats()["allocated_bytes"] == before


def test_read_only_survives_views_and_export():
    array = np.arange(4.0)
    array.flags.writeable = False
    view = kr.from_dlpack(array)[1:]
    assert view.readonly
    with pytest.raises(ValueError, match="read-only"):
        view += 1
    assert peek(view.__dlpack__(**V1)).flags == READ_ONLY
    assert kr.from_dlpack(view).readonly
    assert not np.from_dlpack(view).flags.writeable


def test_a_read_only_tensor_is_copied_for_the_legacy_form():
    array = np.arange(4.0)
    tensor = kr.broadcast_to(kr.asarray(array), 4)
    assert peek(tensor.__dlpack__()).tensor.data != array.ctypes.data
    with pytest.raises(BufferError, match="read-only"):
        tensor.__dlpack__(copy=False)


def test_a_copy_is_flagged_and_writable():
    array = np.arange(4.0)
    managed = peek(kr.broadcast_to(kr.asarray(array), 4).__dlpack__(copy=True, **V1))
    assert managed.flags == IS_COPIED
    assert managed.tensor.data != array.ctypes.data


def test_only_an_export_that_shares_tells_the_modes_so():
    tensor = kr.ones(2)
    with logged() as seen:
        tensor.__dlpack__()
        tensor.__dlpack__(copy=True)
    assert seen == ["share_data", "read_data"]


def test_export_from_another_device():
    tensor = kr.arange(3, device="toy")
    assert tensor.__dlpack_device__()[0] == 12
    assert np.from_dlpack(tensor, device="cpu").tolist() == [0, 1, 2]
    assert peek(tensor.__dlpack__(dl_device=(1, 0), **V1)).flags == IS_COPIED
    with pytest.raises(BufferError, match="not on the CPU"):
        tensor.__dlpack__(dl_device=(1, 0), copy=False)
    assert kr.shares_storage(kr.from_dlpack(tensor), tensor)
    assert_same(kr.from_dlpack(tensor, device="cpu"), np.arange(3))
    assert kr.from_dlpack(np.arange(3), device="toy").is_toy


@pytest.mark.parametrize("keywords", [{}, V1])
def test_no_other_library_can_take_a_handle_for_an_address(keywords):
    tensor = kr.arange(3.0, device="mtia")
    capsule = tensor.__dlpack__(**keywords)
    described = peek(capsule).tensor
    assert (described.code, described.data) == (3, None)  # kDLOpaqueHandle
    assert_same(kr.from_dlpack(capsule), np.arange(3.0))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"stream": 1}, ValueError, "1 is not a stream of cpu"),
        ({"stream": "a"}, TypeError, "'stream' must be an integer"),
        ({"dl_device": (2, 0)}, BufferError, r"to the device \(2, 0\)"),
        ({"dl_device": "cpu"}, TypeError, "tuple of two integers"),
        ({"max_version": (1,)}, TypeError, "tuple of two integers"),
        ({"copy": "yes"}, TypeError, "'copy' must be"),
        ({"nonsense": 1}, TypeError, "no argument named 'nonsense'"),
    ],
)
def test_bad_export_requests(keywords, error, message):
    with pytest.raises(error, match="^__dlpack__: .*" + message):
        kr.ones(2).__dlpack__(**keywords)


@pytest.mark.parametrize("keywords", [{}, V1])
def test_our_own_export_gives_back_its_storage(keywords):
    tensor = kr.arange(6.0)
    back = kr.from_dlpack(tensor[2:].__dlpack__(**keywords))
    assert (back.storage_offset(), back.readonly) == (2, False)
    assert back.as_strided((2,), (1,), 0).tolist() == [0, 1]


@pytest.mark.parametrize("major", [0, 1])
def test_the_deleter_runs_once_when_the_last_view_dies(major):
    producer = Producer(major=major)
    view = kr.from_dlpack(producer)[1:]
    assert name_of(producer.capsule).startswith(b"used_")
    assert view.readonly == (major == 0)
    assert producer.deletions == 0
    del view
    assert producer.deletions == 1
    with pytest.raises(BufferError, match="has been consumed"):
        kr.from_dlpack(producer)
    assert producer.deletions == 1


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"shape": (2, 2)}, [[0, 1], [2, 3]]),
        ({"shape": None, "byte_offset": 24}, 3),
        ({"shape": (0, 2), "data": None}, []),
        ({"shape": (0,), "data": 3}, []),
        ({"shape": (3,), "strides": (-2,), "byte_offset": 32}, [4, 2, 0]),
        ({"shape": (2, 2), "strides": (0, 1)}, [[0, 1], [0, 1]]),
        ({"deleter": False}, [0, 1, 2, 3]),
    ],
)
def test_unusual_but_valid_imports(fields, expected):
    producer = Producer(**fields)
    assert kr.from_dlpack(producer).tolist() == expected
    assert producer.deletions == fields.get("deleter", 1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"major": 2}, "version 2.0"),
        ({"ndim": -1}, "not -1"),
        ({"shape": (1,) * 65}, "not 65"),
        ({"shape": None, "ndim": 1}, "shape is null"),
        ({"shape": (-1,)}, "negative"),
        ({"shape": (2**40, 2**40)}, "too large"),
        ({"shape": (4,), "strides": (2**62,)}, "too large"),
        ({"shape": (4,), "strides": (-(2**63),)}, "overflows"),
        ({"byte_offset": 2**64 - 8}, "overflows"),
        ({"data": None}, "null"),
        ({"bits": 24}, "24 bits"),
        ({"code": 11, "bits": 8}, "code 11"),
        ({"lanes": 4}, "4 lanes"),
        ({"device_type": 7}, "device"),
        ({"device_type": 12}, "device"),
    ],
)
def test_a_refused_capsule_stays_with_its_producer(fields, message):
    producer = Producer(**fields)
    with pytest.raises(BufferError, match="^from_dlpack: .*" + message):
        kr.from_dlpack(producer)
    assert name_of(producer.capsule) == b"dltensor_versioned"
    assert producer.deletions == 0


def test_misaligned_data_is_copied_or_refused():
    producer = Producer(byte_offset=1)
    with pytest.raises(BufferError, match="aligned"):
        kr.from_dlpack(producer, copy=False)
    tensor = kr.from_dlpack(producer)
    assert producer.deletions == 1
    assert_same(tensor, np.frombuffer(producer.memory, count=4, offset=1))


def test_a_producer_without_keywords_is_asked_again():
    class Old:
        def __dlpack__(self, stream=None):
            return array.__dlpack__()

    array = np.arange(3.0)
    shared, copied = kr.from_dlpack(Old()), kr.from_dlpack(Old(), copy=True, device="cpu")
    array[0] = 9
    assert (shared.tolist(), shared.readonly) == ([9, 1, 2], True)
    assert (copied.tolist(), copied.readonly) == ([0, 1, 2], False)


def test_the_request_reaches_the_producer():
    producer = Producer(flags=IS_COPIED)
    tensor = kr.from_dlpack(producer, copy=True, device="cpu")
    assert producer.keywords == {"max_version": (1, 3), "dl_device": (1, 0), "copy": True}
    assert tensor.numpy().ctypes.data == ctypes.addressof(producer.memory)  # Not copied twice.
    del tensor
    with pytest.raises(BufferError, match="made a copy"):
        kr.from_dlpack(Producer(flags=IS_COPIED), copy=False)


def test_a_subclass_may_override_a_method_that_was_remembered():
    class Doubling(np.ndarray):
        def __dlpack__(self, **keywords):
            return (np.asarray(self) * 2).__dlpack__(**keywords)

    array = np.arange(3)
    for _ in range(2):
        assert kr.from_dlpack(array).tolist() == [0, 1, 2]
        assert kr.from_dlpack(array.view(Doubling)).tolist() == [0, 2, 4]


def test_things_that_are_not_producers():
    class Liar:
        def __dlpack__(self, **keywords):
            return 3

    with pytest.raises(AttributeError, match="has no __dlpack__"):
        kr.from_dlpack([1])
    with pytest.raises(BufferError, match="gave 3, not a capsule"):
        kr.from_dlpack(Liar())
    for name in (b"other", None):
        with pytest.raises(BufferError, match="is not DLPack's"):
            kr.from_dlpack(new_capsule(1, name, None))


@pytest.mark.parametrize("load", [kr.from_dlpack, kr.asarray])
def test_separate_imports_of_one_array_are_aliases(load):
    array = np.arange(1.0, 101.0)
    expected = np.concatenate([array[:1], array[1:] + array[:-1]])
    later, earlier = load(array[1:]), load(array[:-1])
    assert kr.shares_storage(later, earlier)
    assert not kr.shares_storage(load(array[:50]), load(array[50:]))
    later += earlier
    np.testing.assert_array_equal(array, expected)


@pytest.mark.parametrize("load", [kr.from_dlpack, kr.asarray])
def test_del_frees_the_array_at_once(load):
    array = np.ones(3)
    reference = weakref.ref(array)
    tensor = load(array)
    del array
    assert reference() is not None
    del tensor
    assert reference() is None
