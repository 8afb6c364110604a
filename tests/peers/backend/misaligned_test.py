"""Weights at odd addresses are read where they lie, and stay there."""

import copy
import mmap

import pytest
import torch
from comparing import DEVICES, assert_same, compiled, with_gradients
from torch import nn

import keyrail as kr

WIDTH = 256


def misaligned(x, memory=None):
    memory = bytearray(x.nbytes + 1) if memory is None else memory
    result = torch.frombuffer(memory, dtype=x.dtype, offset=1).view(x.shape)
    result.view(-1).view(torch.uint8).copy_(x.detach().reshape(-1).view(torch.uint8))
    return result


def with_misaligned_weights(model):
    model = copy.deepcopy(model)
    for x in (*model.parameters(), *model.buffers()):
        x.data = misaligned(x)
    return model


class Tied(nn.Module):
    """It uses its weights as GPT-2 does."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(WIDTH, WIDTH)
        self.places = nn.Parameter(torch.randn(WIDTH, WIDTH))
        self.norm = nn.LayerNorm(WIDTH)
        self.inner = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH)
        self.head = nn.Linear(WIDTH, WIDTH, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, ids):
        x = self.norm(self.tokens(ids) + self.places[: len(ids)])
        return self.head(torch.addmm(self.norm.bias, x, self.inner))


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_no_large_weight_is_copied(dynamic):
    model, ids = Tied(), torch.tensor([3, 200, 7])
    fast = compiled(with_misaligned_weights(model), dynamic=dynamic)
    fast(ids)
    kr.reset_peak_memory("cpu")
    before = kr.memory_stats("cpu")["allocated_bytes"]
    assert_same(fast(ids), model(ids))
    assert kr.memory_stats("cpu")["peak_bytes"] < before + model.inner.nbytes // 4


@pytest.mark.parametrize("device", DEVICES)
def test_training(device):
    theirs, ids = Tied(), torch.tensor([3, 200, 7, 3, 0])
    ours = with_misaligned_weights(theirs)
    fast = compiled(ours, device)
    for _ in range(2):
        runs = [with_gradients(f(ids), list(f.parameters())) for f in (fast, theirs)]
        assert_same(*runs, tolerance=1e-3)
        for a, b, gradient in zip(ours.parameters(), theirs.parameters(), runs[1][1:], strict=True):
            b.data -= gradient * 1e-3
            a.data.copy_(b)
    assert all(x.data_ptr() % 2 for x in ours.parameters())


@pytest.mark.parametrize("access", [mmap.ACCESS_COPY, mmap.ACCESS_WRITE], ids=["private", "shared"])
@torch.no_grad()
def test_a_mapped_file_keeps_its_views(tmp_path, access):
    model, x = nn.Linear(8, 8), torch.ones(1, 8)
    (path := tmp_path / "weights").write_bytes(bytes(model.weight.nbytes + 1))
    with path.open("r+b") as file:
        model.weight.data = misaligned(model.weight, mmap.mmap(file.fileno(), 0, access=access))
    array = model.weight.detach().numpy()
    for fast in [compiled(model, device) for device in DEVICES] * 2:
        array[1, 7] += 9
        assert_same(fast(x), torch.from_numpy(array.sum(1))[None] + model.bias)
    assert model.weight.data_ptr() == array.ctypes.data


@pytest.mark.parametrize(
    "dtype",
    [torch.half, torch.bfloat16, torch.double, torch.int16, torch.int64, torch.complex128],
    ids=str,
)
def test_other_dtypes_uses_and_layouts(dtype):
    def f(x, w, ids):
        products = x @ w, w @ x.t(), w[1:] @ w.t(), x[0] @ w[:, ::2]
        return *products, w[:, ids], w.t() + 1, w[2].expand(3, -1) * 2, w.clone(), torch.cat([w, x])

    x, w = torch.randint(-2, 3, (2, 6, 6)).to(dtype)
    ids, fast = torch.tensor([5, -6]), compiled(f)
    for view in lambda w: w, torch.t:
        for weight in w, misaligned(w):
            assert_same(fast(x, view(weight), ids), f(x, view(w), ids))


@pytest.mark.parametrize("device", DEVICES)
def test_buffers_that_the_model_writes(device):
    theirs = nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))
    ours, x = with_misaligned_weights(theirs), torch.randn(4, 2, 3, 3)
    fast = compiled(ours, device)
    for _ in range(2):
        assert_same(fast(x), theirs(x))
    assert_same({name: x.clone() for name, x in ours.state_dict().items()}, theirs.state_dict())


@torch.no_grad()
def test_an_override_is_called_with_aligned_tensors():
    model, x, addresses = nn.Linear(4, 3), torch.ones(2, 4), []

    def linear(*tensors):
        addresses.extend(torch.from_dlpack(x).data_ptr() for x in tensors)
        return NotImplemented

    fast = compiled(with_misaligned_weights(model))
    fast(x)
    with kr.library.impl(kr.ops.linear, "cpu", linear):
        assert_same(fast(x), model(x))
    assert [address % 4 for address in addresses] == [0, 0, 0]
