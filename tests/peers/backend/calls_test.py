"""What a compiled function does around its arithmetic: memory, writes, sizes and errors."""

import copy
import gc
import os
import subprocess
import sys
import tomllib
from itertools import combinations
from pathlib import Path

import pytest
import torch
from comparing import DEVICES, assert_same, compiled, twin, with_gradients
from torch import nn

import keyrail as kr

on_devices = pytest.mark.parametrize("device", DEVICES)


def sharing(tensors):
    storages = [x.untyped_storage().data_ptr() for x in tensors]
    return [a == b for a, b in combinations(storages, 2)]


def assert_like_eager(function, device, *inputs):
    """In values, strides and aliasing, for results and for the inputs afterwards."""
    ours, theirs = ([twin(x) for x in inputs] for _ in range(2))
    ours += compiled(function, device, fullgraph=True)(*ours)
    theirs += function(*theirs)
    assert_same(ours, theirs)
    assert [x.stride() for x in ours] == [x.stride() for x in theirs]
    assert sharing(ours) == sharing(theirs)


@on_devices
def test_results_alias_only_what_they_do_in_eager(device):
    def f(x):
        y = x + 1
        copies = x.clone(), x.flip(0), torch.cat([x]), x**1, y.clone(), x + 1, x.repeat(1, 1)
        return x, x.t(), x[1:, 0], y, y.view(-1), y[:, ::2], y[0].expand(2, -1), *copies

    assert_like_eager(f, device, torch.randn(3, 4))


@on_devices
def test_a_write_to_a_result_changes_no_later_result(device):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(3))

        def forward(self, x):
            return self.weight.clone(), torch.tensor([1.0, 2.0]), torch.zeros(2), x * 2

    model, x = Model(), torch.ones(3)
    fast = compiled(model, device)
    with torch.no_grad():
        first = fast(x)
        for y in first:
            y.fill_(7)
        assert_same(fast(x), Model()(torch.ones(3)))
        assert all((y == 7).all() for y in first)


@on_devices
def test_strides(device):
    def f(last, gappy, stretched, one, scalar, empty):
        pooled = nn.functional.max_pool2d(last, 2)
        padded = nn.functional.conv2d(last, last, padding=1)
        return pooled, padded, gappy.t() + 1, stretched * 2, one.clone(), scalar + 1, empty * 2

    last = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    one = torch.randn(2, 1, 1, 3).permute(0, 3, 1, 2)
    gappy, stretched = torch.randn(6, 8)[1::2, ::3], torch.randn(3).expand(2, 3)
    assert_like_eager(f, device, last, gappy, stretched, one, torch.tensor(2), torch.ones(0, 3))


@on_devices
def test_writes_to_inputs(device):
    def f(a, b, cache, position):
        old = a.clone()
        a.copy_(b)
        b.copy_(old)
        cache[position, ::2] += a[:2]
        return [old, a, cache[1]]

    inputs = torch.randn(3), torch.randn(6)[::2], torch.randn(4, 3).t(), torch.tensor([2])
    assert_like_eager(f, device, *inputs)


@on_devices
def test_writes_to_inputs_that_alias(device):
    def f(p, q):
        p.mul_(2)
        return q + 1

    for parts in (slice(3), slice(1, 4)), (slice(0, 6, 2), slice(1, 6, 2)), (slice(3), slice(3, 6)):
        ours, theirs = torch.arange(6.0), torch.arange(6.0)
        torch._dynamo.reset_code_caches()
        y = compiled(f, device)(*(ours[part] for part in parts))
        assert_same([y, ours], [f(*(theirs[part] for part in parts)), theirs])


@on_devices
@pytest.mark.parametrize("dynamic", [False, True])
def test_inputs_that_overlap_in_another_way_at_each_call(device, dynamic):
    def f(p, q):
        p.add_(10)
        return q * 1

    fast = compiled(f, device, dynamic=dynamic)
    fast(torch.ones(3), torch.ones(3))
    for length, p, q in (6, 0, 2), (6, 3, 2), (6, 2, 3), (9, 2, 3), (9, 2, 6), (6, 0, 2):
        ours, theirs = torch.arange(length * 1.0), torch.arange(length * 1.0)
        y = fast(ours[p : p + 3], ours[q : q + 3])
        assert_same([y, ours], [f(theirs[p : p + 3], theirs[q : q + 3]), theirs])
    assert fast(torch.ones(3), torch.ones(3)).tolist() == [1, 1, 1]


@pytest.mark.parametrize("dynamic", [None, True])
@torch.inference_mode()
def test_overlapping_inputs_of_several_sizes_in_inference_mode(dynamic):
    def f(p, q):
        p.add_(10)
        return q * len(p)

    graphs = []
    fast = compiled(f, "mtia", graphs, dynamic=dynamic)
    for size, p, q in (3, 0, 2), (4, 1, 2), (4, 2, 1), (2, 0, 5):
        ours, theirs = torch.arange(8.0), torch.arange(8.0)
        y = fast(ours[p : p + size], ours[q : q + size])
        assert_same([y, ours], [f(theirs[p : p + size], theirs[q : q + size]), theirs])
    assert len(graphs) == 4


def test_an_input_that_later_overlaps_a_buffer_or_has_a_gradient():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(4))

        def forward(self, x):
            self.total.add_(1)
            return x * 1

    fast = compiled(model := Model())
    assert fast(torch.zeros(2)).tolist() == [0, 0] and fast(model.total[1:3]).tolist() == [2, 2]

    def f(p, q):
        p.mul_(2)
        return q.sum()

    fast, x = compiled(f), torch.ones(5, requires_grad=True)
    fast((x * 1)[:3], (x * 1)[2:])
    y = x * 1
    assert torch.autograd.grad(fast(y[:3], y[2:]), x)[0].tolist() == [0, 0, 2, 1, 1]


def test_inputs_that_only_share_a_storage_need_no_new_graph():
    def f(p, q, r):
        p.add_(q)
        return q + r

    graphs, x = [], torch.ones(3, 4)
    fast = compiled(f, "mtia", graphs)
    fast(*(torch.ones(3, 4)[:, 0] for _ in range(3)))
    for i in 0, 1, 2:
        fast(x[:, i + 1], x[:, i], x[:, 0])
    assert x[0].tolist() == [1, 2, 3, 4] and len(graphs) == 1


def test_overlap_that_pytorch_cannot_see_is_refused():
    memory = bytearray(24)
    p, q = (torch.frombuffer(memory, dtype=torch.float32, count=4, offset=n) for n in (0, 8))
    fast = compiled(lambda p, q: p.add_(1) + q)
    fast(torch.ones(4), torch.ones(4))
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match="overlap and one is written"):
        fast(p, q)


@on_devices
def test_an_offset_in_the_storage_of_an_input(device):
    fast, x = compiled(lambda x: x.as_strided((2,), (1,), 3) * 1, device), torch.arange(9.0)
    assert fast(x[:6]).tolist() == fast(x[2:8]).tolist() == [3, 4]


@on_devices
def test_results_saved_tensors_and_gradients_can_grow(device):
    saved, x = [], torch.ones(2, 3, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = compiled(lambda x: (x @ x.t()).exp(), device)(x)
    y.sum().backward()
    with torch.no_grad():
        empty, part = compiled(lambda x: (x[:0] + 1, (x + 1)[0]), device)(x)
    for tensor in y, x.grad, empty, part, *(t for t in saved if t is not x):
        tensor = tensor.detach()
        before = tensor.flatten().clone()
        assert torch.equal(tensor.resize_(100)[: len(before)], before)
        assert tensor.fill_(1).sum() == 100


def test_a_result_is_not_copied_and_gives_its_memory_back_when_it_grows():
    def in_use():
        return kr.memory_stats("cpu")["allocated_bytes"]

    fast, x = compiled(lambda x: x + 1), torch.ones(10_000)
    fast(x)
    gc.collect()
    before, y = in_use(), fast(x)
    assert in_use() >= before + x.nbytes
    y.resize_(20_000)
    assert in_use() == before


def test_results_are_copied_if_storages_are_not_as_expected(monkeypatch):
    monkeypatch.setattr("keyrail.torch._resizing._ALLOCATOR", None)
    y = compiled(lambda x: x.t() + 1)(torch.ones(2, 3))
    assert y.stride() == (1, 3) and y.resize_(9)[:6].tolist() == [2] * 6


def test_squeezing_a_size_that_depends_on_data():
    fast = compiled(lambda x: x[x > 0].squeeze() * 2, fullgraph=True)
    assert fast(torch.tensor([1.0, 2.0])).tolist() == [2, 4]
    with pytest.raises(kr.GuardError):
        fast(torch.tensor([1.0, 0.0]))
    fast = compiled(lambda x: (x[x > 0].squeeze() * 2).sum(), fullgraph=True)
    assert fast(torch.tensor([1.0, 0.0])) == 2


@on_devices
def test_the_negative_and_conjugate_bits(device):
    def f(conjugate, negative):
        y = conjugate * 2, negative + 1
        negative.add_(1)
        return y

    z = torch.randn(2, 3, dtype=torch.complex64)
    ours, theirs = z.clone(), z.clone()
    assert ours[1].conj().imag.is_neg()
    y = compiled(f, device)(ours[0].clone().conj(), ours[1].conj().imag)
    assert_same([y, ours], [f(theirs[0].conj(), theirs[1].conj().imag), theirs])


@on_devices
def test_graph_breaks(device):
    def f(x):
        y = (x * 2).t()
        if y.sum() > 0:
            y = y.sin()
        return y.t().view(-1).cumsum(0)

    graphs = []
    fast = compiled(f, device, graphs)
    for x in torch.rand(2, 3), -torch.rand(2, 3):
        ours, theirs = twin(x, True), twin(x, True)
        assert_same(with_gradients(fast(ours), [ours]), with_gradients(f(theirs), [theirs]))
    assert len(graphs) == 6


@on_devices
def test_one_graph_serves_every_size_forward_and_backward(device):
    layer = nn.Linear(4, 6)

    def f(x, start):
        y = layer(x).flatten(0, 1)[start:].softmax(0)
        return torch.cat([y, y[::2]]).t() * torch.arange(6)[:, None] / x.shape[1], y.shape[0] * 2

    graphs = []
    fast = compiled(f, device, graphs, dynamic=True)
    for batch, length, start in (2, 5, 3), (3, 7, 2), (9, 3, 6):
        x = torch.randn(batch, length, 4, requires_grad=True)
        ours, theirs, sources = fast(x, start), f(x, start), [x, layer.weight]
        assert ours[1] == theirs[1]
        assert_same(with_gradients(ours, sources), with_gradients(theirs, sources))
    assert len(graphs) == 2


def test_sizes_and_numbers_become_dynamic_by_themselves():
    graphs = []
    fast = compiled(lambda x, scale: x.reshape(-1, 2).sum(0) * scale, "mtia", graphs)
    for size in 4, 6, 8, 20:
        assert_same(fast(torch.ones(size), size / 8), torch.full((2,), size**2 / 16))
    assert len(graphs) == 2


@on_devices
def test_training_follows_eager(device):
    theirs = nn.Sequential(
        nn.Conv2d(2, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 3),
    )
    ours = copy.deepcopy(theirs)
    fast = compiled(ours, device)
    batches = [(torch.randn(5, 2, 6, 6), torch.randint(3, (5,))) for _ in range(3)]
    for model in fast, theirs:
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for x, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), labels).backward()
            optimizer.step()
    assert_same(ours.state_dict(), theirs.state_dict())
    with torch.inference_mode():
        assert_same(fast.eval()(x), theirs.eval()(x))


@pytest.mark.parametrize("recompute", [False, True])
def test_dropout_uses_one_mask_forward_and_backward(recompute):
    def drop(x):
        return nn.functional.dropout(x, 0.5).square()

    def f(x):
        return (
            torch.utils.checkpoint.checkpoint(drop, x, use_reentrant=False)
            if recompute
            else drop(x)
        )

    x = torch.ones(200, requires_grad=True)
    y = compiled(f, "mtia", fullgraph=True)(x)
    y.sum().backward()
    assert set(y.tolist()) == {0, 4} and torch.equal(x.grad, y * 2)


@on_devices
@pytest.mark.parametrize(
    "normalize",
    [
        lambda x, w: nn.functional.batch_norm(x, None, None, w, training=True),
        lambda x, w: nn.functional.layer_norm(x, [25], w.repeat(9)[:25]),
        lambda x, w: nn.functional.group_norm(x, 1, w),
    ],
    ids=["batch", "layer", "group"],
)
def test_equal_elements_are_normalized_to_zero_in_training(device, normalize):
    x, w = torch.full((4, 3, 25), 123456.7), torch.ones(3, requires_grad=True)
    y = compiled(normalize, device)(x, w)
    y.sum().backward()
    assert_same([y, w.grad], [torch.zeros_like(x), torch.zeros(3)])


def test_a_compiled_optimizer():
    theirs, x = nn.Linear(3, 3, bias=False), torch.randn(2, 3)
    ours = copy.deepcopy(theirs)
    for model in ours, theirs:
        optimizer = torch.optim.AdamW(model.parameters(), 0.1, foreach=True)
        step = compiled(optimizer.step, "mtia") if model is ours else optimizer.step
        for _ in range(3):
            model(x).square().sum().backward()
            step()
    assert_same(ours.weight, theirs.weight)


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_the_fused_encoder_layer(norm_first):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(
        8, 2, 6, 0, activation, batch_first=True, norm_first=norm_first
    )
    x, padding = torch.randn(2, 3, 8), torch.tensor([[0, 0, 0], [0, 0, 1]]).bool()
    masks = torch.ones(3, 3).triu(1).bool() if norm_first else None, padding
    assert_same(compiled(layer.eval())(x, *masks), layer(x, *masks))


def test_autocast():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Softmax(-1)), torch.randn(2, 8)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        assert_same(compiled(model, "mtia")(x), model(x))


def test_keyrails_own_autocast_changes_nothing():
    fast, x = compiled(lambda x: x @ x), torch.randn(4, 4)
    with kr.autocast():
        inside = fast(x)
    assert_same([inside, fast(x)], [x @ x] * 2)


@on_devices
def test_a_bad_index_is_an_error(device):
    fast = compiled(nn.Embedding(5, 2).requires_grad_(False), device)
    for bad in 5, -1:
        with pytest.raises(IndexError, match="out of"):
            fast(torch.tensor([0, bad]))
    assert fast(torch.tensor([0, 4])).shape == (2, 2)


def test_assertions_hold_at_run_time():
    def f(x):
        torch._assert_async((x > 0).all(), "x is not positive")
        count = x.sum().long().item()
        torch._check(count <= 5)
        return x.new_ones(count)

    fast = compiled(f, "mtia", fullgraph=True)
    assert fast(torch.ones(2)).tolist() == [1, 1]
    for bad in [0.0, 2.0], [3.0, 3.0]:
        with pytest.raises(kr.GuardError):
            fast(torch.tensor(bad))
    assert fast(torch.tensor([1.0, 2.0])).tolist() == [1, 1, 1]


def refusal(function, *inputs, **options):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed) as caught:
        torch.compile(function, backend="keyrail", options=options)(*inputs)
    return caught.value.inner_exception


def test_pytorch_runs_what_is_disabled():
    exponential = torch.compiler.disable(lambda x: torch.matrix_exp(x))
    x = torch.randn(2, 2)
    assert_same(compiled(lambda x: exponential(x * 2) + 1)(x), torch.matrix_exp(x * 2) + 1)


def test_other_refusals():
    x = torch.ones(2)
    assert "keep the model and its inputs on the CPU" in str(refusal(lambda x: x + 1, x.to("meta")))
    assert "but not 'devise'" in str(refusal(lambda x: x + 2, x, devise="mtia"))
    assert "nonesuch" in str(refusal(lambda x: x + 3, x, device="nonesuch"))
    assert "must be a function" in str(refusal(lambda x: x + 4, x, on_graph=[]))


def test_the_default_device():
    graphs = []
    kr.set_default_device("mtia:1")
    try:
        y = compiled(lambda x: x + torch.arange(2), None, graphs)(torch.ones(2))
    finally:
        kr.set_default_device("cpu")
    assert y.tolist() == [1, 2] and graphs[0].outputs[0].device == "mtia:1"


def test_the_entry_point_is_found_and_only_it_imports_pytorch(tmp_path):
    group = "torch_dynamo_backends"
    entries = tomllib.loads(Path("pyproject.toml").read_text())["project"]["entry-points"][group]
    (info := tmp_path / "keyrail-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: keyrail\n")
    (info / "entry_points.txt").write_text(f"[{group}]\nkeyrail = {entries['keyrail']}\n")
    program = """
import sys, keyrail
assert "torch" not in sys.modules
import torch
print(torch.compile(lambda x: x + 1, backend="keyrail", options={"device": "mtia"})(torch.ones(1)))
"""
    env = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    assert subprocess.check_output([sys.executable, "-c", program], env=env) == b"tensor([2.])\n"
