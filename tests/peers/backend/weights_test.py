"""Weights stay on their device until they change, and go with their model."""

import gc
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
    array = np.arange(WIDTH * WIDTH, dtype=np.float32).reshape(WIDTH, WIDTH)
    model = nn.Embedding.from_pretrained(torch.from_numpy(array))
    fast, x = compiled(model, "mtia"), torch.arange(WIDTH)
    fast(x)
    for place, source in [
        ((1, 77), lambda: -9),
        ((-1, -1), lambda: np.nextafter(array[-1, -1], 0)),
        ([5, 13], lambda: array[[13, 5]]),
        ((9, slice(4)), lambda: -array[9, :4]),
    ]:
        array[place] = source()
        assert torch.equal(fast(x), model(x))


@torch.no_grad()
def test_a_write_while_the_weight_is_sent():
    model, x = nn.Linear(2, 2, bias=False), torch.ones(2)
    fast, before = compiled(model, "mtia"), model.weight.clone()

    class Writing(kr.DispatchMode):
        def dispatch(self, op, args, kwargs):
            if op == kr.ops.transfer and args[0].shape == (2, 2):
                model.weight.fill_(7)
            return NotImplemented

    fast(x)
    keyrail.torch.refresh_weights()
    with Writing():
        assert fast(x).tolist() == [14, 14]
    model.weight.copy_(before)
    assert_same(fast(x), model(x))


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_a_weight_that_becomes_its_conjugate(device):
    model, x = nn.Linear(2, 2, dtype=torch.complex64), torch.ones(2, dtype=torch.complex64)
    fast = compiled(model, device)
    fast(x)
    model.weight.data = model.weight.data.conj()
    assert_same(fast(x), model(x))


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_the_model_is_left_as_it_was(device):
    model, x = nn.Linear(2, 2).requires_grad_(False), torch.ones(2)
    fast, address = compiled(model, device), model.weight.data_ptr()
    fast(x)
    assert not torch._C._is_cow_tensor(model.weight) and model.weight.data_ptr() == address
    for nbytes in 0, 64:
        model.weight.untyped_storage().resize_(nbytes)
    model.weight.fill_(3)
    assert_same(fast(x), model(x))
    torch.utils.swap_tensors(model.weight, nn.Parameter(torch.eye(2), requires_grad=False))
    assert_same(fast(x), model(x))


def on_the_device():
    gc.collect()
    kr.synchronize("mtia")
    return kr.memory_stats("mtia")["allocated_bytes"]


@torch.no_grad()
def test_a_refresh_frees_the_copies():
    model, x = nn.Linear(WIDTH, WIDTH), torch.ones(WIDTH)
    fast = compiled(model, "mtia")
    fast(x)
    before = on_the_device()
    keyrail.torch.refresh_weights()
    assert on_the_device() <= before - WEIGHT_BYTES
    assert sent_during(lambda: fast(x))


@torch.no_grad()
def test_views_of_one_storage_do_not_pile_up():
    model, memory = nn.Linear(WIDTH, WIDTH, bias=False), torch.randn(WIDTH + 12, WIDTH)
    fast, x, before = compiled(model, "mtia"), torch.ones(WIDTH), on_the_device()
    for start in range(12):
        model.weight.data = memory[start : start + WIDTH]
        assert_same(fast(x), model(x))
    assert on_the_device() < before + 5 * WEIGHT_BYTES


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
