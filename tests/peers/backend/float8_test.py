"""Compiled functions with float8 tensors give eager's bits."""

import pytest
import torch
from comparing import DEVICES, assert_same, compiled

import keyrail as kr

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
each_float8 = pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
HUGE = torch.tensor([464, 465, 61440, -1e9, torch.inf, torch.nan, 1.0625 + 1e-12], dtype=float)


def assert_same_values(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert a.dtype == b.dtype
        torch.testing.assert_close(a.double(), b.double(), rtol=0, atol=0, equal_nan=True)


@each_float8
@pytest.mark.parametrize("device", DEVICES)
def test_casts_and_moves(device, dtype):
    def function(x, rows):
        narrow = x.to(dtype)
        filled = torch.full((2,), 448.0, dtype=dtype)
        padded = torch.nn.functional.pad(narrow, (1, 1), value=2.0)
        return narrow, narrow.to(E4M3), torch.cat([narrow[rows], filled]), padded, narrow[:2].int()

    graphs, rows = [], torch.tensor([6, 0, 2])
    assert_same_values(compiled(function, device, graphs)(HUGE, rows), function(HUGE, rows))
    assert not any("torch::fallback" in str(graph) for graph in graphs)


def test_arithmetic_is_left_to_pytorch():
    def function(x):
        return [torch.mm(x, x), x.abs(), x == 1, x.float() + 1]

    x = torch.arange(-8.0, 8).reshape(4, 4).to(E4M3)
    kr.fallback_counts("cpu", reset=True)
    assert_same_values(compiled(function)(x), function(x))
    assert kr.fallback_counts("cpu")["aten.mm.default"] == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("by_row", [False, True])
def test_scaled_mm(by_row, device):
    def function(x, w, a, b, bias):
        return [
            torch._scaled_mm(x, w.t(), a, b, out_dtype=torch.float32),
            torch._scaled_mm(x, w.t(), a, b, bias.bfloat16(), out_dtype=torch.bfloat16),
            torch._scaled_mm(x, w.t(), a, b, scale_result=bias[0], out_dtype=E4M3).float(),
        ]

    torch.manual_seed(0)
    x, w = torch.randint(-8, 9, (5, 32)).to(E4M3), torch.randint(-8, 9, (16, 32)).to(E5M2)
    shapes = [(5, 1), (1, 16)] if by_row else [(), ()]
    args = x, w, *(2.0 ** torch.randint(-2, 4, shape) for shape in shapes), torch.full((16,), 2.0)
    graphs = []
    assert_same(compiled(function, device, graphs)(*args), function(*args))
    assert sum(node.op.name == "scaled_matmul" for node in graphs[0].nodes) >= 2
