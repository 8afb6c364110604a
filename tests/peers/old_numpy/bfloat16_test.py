"""The bfloat16 of ml_dtypes, which neither DLPack nor the buffer protocol carries for NumPy."""

import ml_dtypes
import numpy as np
import pytest

import keyrail as kr


def test_arrays_are_shared_both_ways():
    array = np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3).T
    tensor = kr.asarray(array, copy=False)
    assert tensor.dtype is kr.bfloat16
    tensor *= 1.5
    assert array.astype(float).tolist() == [[0, 4.5], [1.5, 6], [3, 7.5]]
    for back in (tensor.numpy(), np.asarray(tensor)):
        assert back.dtype == ml_dtypes.bfloat16
        assert (back.ctypes.data, back.strides) == (array.ctypes.data, array.strides)


def test_scalars_and_the_dtype():
    half = ml_dtypes.bfloat16(0.5)
    for tensor in (kr.asarray(half), kr.asarray([half]), kr.asarray(0.5, ml_dtypes.bfloat16)):
        assert (tensor.dtype, tensor.item()) == (kr.bfloat16, 0.5)


def test_its_other_types_are_refused():
    with pytest.raises(TypeError, match=r"float8_e4m3fnuz.* is not a dtype"):
        kr.asarray(np.ones(2, ml_dtypes.float8_e4m3fnuz))
