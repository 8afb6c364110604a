"""Weights stay on their device until they change, and go with their model."""

import gc
import mmap
import weakref

import numpy as np
import pytest
import torch
from comparing import DEVICES, assert_same, compiled
from torch import nn

import keyrail as kr
import keyrail.torch

WIDTH = 128
WEIGHT_BYTES = WIDTH * WIDTH * 4


def sent_during(function):
    """Whether as much as a weight crossed the link to mtia."""
    before = kr.device_stats("mtia")["host_link_bytes"]
    function()
    return kr.device_stats("mtia")["host_link_bytes"] - before >= WEIGHT_BYTES


def step(model, **options):
    model.weight.grad = torch.ones_like(model.weight)
    torch.optim.SGD([model.weight], 0.5, **options).step()


CHANGES = {
    "in place": lambda model: model.weight.mul_(2),
    "a step": step,
    "a fused step": lambda model: step(model, fused=True),
    "load_state_dict": lambda model: model.load_state_dict(nn.Linear(WIDTH, WIDTH).state_dict()),
    "new data": lambda model: setattr(model.weight, "data", torch.randn(WIDTH, WIDTH)),
    "a new parameter": lambda model: setattr(model, "weight", nn.Parameter(model.weight + 1)),
    "through data": lambda model: model.weight.data.add_(1),
    "one element through data": lambda model: model.weight.data[1, 77].add_(1),
    "one element through NumPy": lambda model: np.put(model.weight.detach().numpy(), 205, 3),
    "another layout": lambda model: setattr(model.weight, "data", model.weight.data.t()),
}


@torch.no_grad()
def test_every_change_is_noticed_on_every_device():
    model, x = nn.Linear(WIDTH, WIDTH), torch.randn(1, WIDTH)
    fast = [compiled(model, device) for device in [*DEVICES, "mtia:1"]]
    for name, change in {"nothing": lambda model: None, **CHANGES}.items():
        change(model)
        for each in fast:
            torch.testing.assert_close(each(x), model(x), atol=1e-4, rtol=1e-4, msg=name)
        assert not sent_during(lambda: fast[1](x)), name


@torch.no_grad()
def test_weights_that_share_a_storage():
    memory = torch.zeros(2, WIDTH)
    model = nn.LayerNorm(WIDTH)
    model.weight.data, model.bias.data = memory
    fast, x = compiled(model, "mtia"), torch.randn(WIDTH)
    for _ in range(2):
        memory.add_(1)
        assert_same(fast(x), model(x))


@torch.no_grad()
def test_memory_that_pytorch_does_not_own():
    array, model = np.ones((WIDTH, WIDTH), np.float32), nn.Linear(WIDTH, WIDTH)
    model.weight.data = torch.from_numpy(array)
    fast, x = compiled(model, "mtia"), torch.ones(1, WIDTH)
    assert sent_during(lambda: fast(x)) and not sent_during(lambda: fast(x))
    for change in (
        CHANGES["through data"],
        lambda _: array.fill(3),
        lambda m: m.weight[1, 77].add_(1),
    ):
        change(model)
        assert_same(fast(x), model(x))
    array[1, 77] = 9  # Between the samples.
    keyrail.torch.refresh_weights()
    assert_same(fast(x), model(x))


def misaligned_model(memory):
    model = nn.Linear(WIDTH, WIDTH)
    model.weight.data = torch.frombuffer(memory, dtype=torch.float32, offset=3).view(WIDTH, WIDTH)
    return model


@pytest.mark.parametrize("access", [mmap.ACCESS_COPY, mmap.ACCESS_WRITE], ids=["private", "shared"])
@torch.no_grad()
def test_a_misaligned_weight_in_a_mapped_file(tmp_path, access):
    path, x = tmp_path / "weights", torch.ones(1, WIDTH)
    path.write_bytes(b"abc" + np.ones(WIDTH * WIDTH, np.float32).tobytes())
    with path.open("r+b") as file:
        model = misaligned_model(mmap.mmap(file.fileno(), 0, access=access))
    row, array = model.state_dict()["weight"][1], model.weight.detach().numpy()
    there, here = compiled(model, "mtia"), compiled(model, "cpu")
    assert sent_during(lambda: there(x)) and not sent_during(lambda: there(x))
    assert_same(here(x), model(x))
    assert (model.weight.data_ptr() % 4 == 0) == (access == mmap.ACCESS_COPY)
    gc.collect()
    assert array.sum() == WIDTH * WIDTH
    row[77] = 9
    assert model.weight[1, 77] == 9
    assert_same(here(x), model(x))
    assert_same(there(x), model(x))


@torch.no_grad()
def test_a_misaligned_weight_stays_in_its_owners_buffer():
    memory, x = bytearray(3 + WEIGHT_BYTES), torch.ones(1, WIDTH)
    model = misaligned_model(memory)
    fast = compiled(model, "cpu")
    fast(x)
    memory[823:827] = np.float32(9).tobytes()
    assert_same(fast(x), model.bias + 9 * (torch.arange(WIDTH) == 1)[None])


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_a_weight_that_becomes_its_conjugate(device):
    model, x = nn.Linear(2, 2, dtype=torch.complex64), torch.ones(2, dtype=torch.complex64)
    fast = compiled(model, device)
    fast(x)
    model.weight.data = model.weight.data.conj()
    assert_same(fast(x), model(x))


@torch.no_grad()
def test_a_storage_can_be_resized_after_a_refresh():
    model, x = nn.Linear(2, 2), torch.ones(2)
    fast = compiled(model, "mtia")
    fast(x)
    keyrail.torch.refresh_weights()
    for nbytes in 0, 16:
        model.weight.untyped_storage().resize_(nbytes)
    model.weight.fill_(3)
    assert_same(fast(x), model(x))


def test_a_plain_tensor_stays_only_if_it_is_marked():
    fast, x = compiled(lambda x: x.sum(), "mtia"), torch.ones(WIDTH, WIDTH)
    assert sent_during(lambda: fast(x)) and sent_during(lambda: fast(x))
    torch._dynamo.mark_static_address(x)
    fast = compiled(lambda x: x.mean(), "mtia")
    assert sent_during(lambda: fast(x)) and not sent_during(lambda: fast(x))


def test_the_backward_pass_finds_the_weights_there():
    model, x = nn.Linear(WIDTH, WIDTH).requires_grad_(False), torch.randn(1, WIDTH)
    fast = compiled(model, "mtia")
    assert sent_during(lambda: fast(x.requires_grad_()).sum().backward())
    assert not sent_during(lambda: fast(x).sum().backward())


@pytest.mark.parametrize("device", DEVICES)
@torch.inference_mode()
def test_a_buffer_that_the_model_writes(device):
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rows", torch.zeros(3, 2))

        def forward(self, position, row):
            self.rows[position] += row
            return self.rows.sum()

    model, row = Cache(), torch.ones(2)
    fast = compiled(model, device)
    assert [fast(torch.tensor([i]), row).item() for i in (0, 2)] == [2, 4]
    with pytest.raises(IndexError):
        fast(torch.tensor([3]), row)
    model.rows[0] = 5
    assert fast(torch.tensor([1]), row) == 14
    assert model.rows[:, 0].tolist() == [5, 1, 1]


@pytest.mark.parametrize("device", DEVICES)
def test_nothing_outlives_the_model(device):
    gc.collect()
    before = kr.memory_stats("mtia")["allocated_bytes"]
    model = nn.Linear(WIDTH, WIDTH)
    compiled(model, device)(torch.ones(1, WIDTH, requires_grad=True)).sum().backward()
    assert (kr.memory_stats("mtia")["allocated_bytes"] >= before + WEIGHT_BYTES) == (
        device == "mtia"
    )
    storage = weakref.ref(model.weight.untyped_storage())
    del model
    gc.collect()
    kr.synchronize("mtia")
    assert storage() is None
    assert kr.memory_stats("mtia")["allocated_bytes"] < before + WEIGHT_BYTES
