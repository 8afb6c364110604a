"""Tensors pass between Keyrail and PyTorch with no copy."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch

import keyrail as kr

DTYPES = ["bool", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"]
DTYPES += [f"{sign}int{bits}" for sign in ["", "u"] for bits in [8, 16, 32, 64]]
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[1:, ::2],
    "0-d": lambda x: x[1, 2, ...],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_from_pytorch(dtype, view):
    theirs = view(torch.arange(12).reshape(3, 4).to(getattr(torch, dtype)))
    ours = kr.from_dlpack(theirs)
    assert ours.dtype == getattr(kr, dtype)
    assert (ours.shape, ours.stride(), ours.tolist()) == (
        theirs.shape,
        theirs.stride(),
        theirs.tolist(),
    )
    ours.fill_(0)
    assert not np.any(theirs.tolist())


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_to_pytorch(dtype, view):
    ours = view(kr.arange(12).reshape(3, 4).astype(getattr(kr, dtype)))
    theirs = torch.from_dlpack(ours)
    assert theirs.dtype == getattr(torch, dtype)
    assert (theirs.shape, theirs.stride(), theirs.tolist()) == (
        ours.shape,
        ours.stride(),
        ours.tolist(),
    )
    theirs.zero_()
    assert not np.any(ours.tolist())


def test_empty_and_expanded_tensors():
    assert kr.from_dlpack(torch.empty(2, 0, 3)).shape == (2, 0, 3)
    assert torch.from_dlpack(kr.empty((2, 0, 3))).shape == (2, 0, 3)
    expanded = kr.from_dlpack(torch.arange(3).expand(2, 3))
    assert (expanded.stride(), expanded.tolist()) == ((0, 1), [[0, 1, 2], [0, 1, 2]])
    with pytest.raises(ValueError, match="overlap"):
        expanded += 1


def test_a_copy_on_request():
    theirs = torch.ones(3)
    kr.from_dlpack(theirs, copy=True).fill_(0)
    assert theirs.tolist() == [1, 1, 1]
    ours = kr.ones(3)
    torch.from_dlpack(ours, copy=True).zero_()
    assert ours.tolist() == [1, 1, 1]


def test_memory_lives_until_the_last_library_lets_go():
    array = np.arange(4.0)
    alive = weakref.ref(array)
    last = kr.from_dlpack(torch.from_dlpack(kr.from_dlpack(torch.from_numpy(array))))
    del array
    gc.collect()
    assert alive() is not None
    assert last.tolist() == [0, 1, 2, 3]
    del last
    assert alive() is None


def test_separate_imports_of_one_tensor_are_seen_to_overlap():
    theirs = torch.ones(100)
    later = kr.from_dlpack(theirs[1:])
    later += kr.from_dlpack(theirs[:-1])
    assert theirs.tolist() == [1] + [2] * 99


def test_a_dtype_that_keyrail_lacks():
    with pytest.raises(BufferError, match="dtype"):
        kr.from_dlpack(torch.zeros(3, dtype=torch.float8_e4m3fnuz))


def test_a_lazily_negated_view_keeps_its_sign():
    view = torch.tensor([1 + 2j]).conj().imag
    assert view.is_neg()
    assert kr.from_dlpack(view).tolist() == kr.asarray(view).tolist() == [-2]
    with pytest.raises(BufferError, match="copy is False"):
        kr.from_dlpack(view, copy=False)


def test_autograd_notices_a_write_by_pytorch():
    y = kr.exp(kr.zeros(2).requires_grad_())
    torch.from_dlpack(kr.broadcast_to(y, 2)).fill_(5)  # PyTorch ignores that it is read-only.
    with pytest.raises(RuntimeError, match="has since been modified"):
        y.sum().backward()


def test_another_backend_does_not_take_a_handle_for_its_address():
    program = """
import torch, keyrail as kr
torch.utils.backend_registration._setup_privateuseone_for_python_backend("other")
try:
    torch.from_dlpack(kr.ones(2, device="mtia"))
except BufferError:
    print("refused")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "refused\n", done.stderr


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_passes_both_ways(name):
    theirs = torch.arange(256, dtype=torch.uint8).view(getattr(torch, name)).reshape(16, 16).T
    ours = kr.from_dlpack(theirs)
    back = torch.from_dlpack(ours)
    assert ours.dtype == name
    assert (back.dtype, back.data_ptr(), back.stride()) == (
        theirs.dtype,
        theirs.data_ptr(),
        (1, 16),
    )
    np.testing.assert_array_equal(ours.astype(kr.float32).numpy(), theirs.float().numpy())
