"""`torch.compile` on tensors that live on a device."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

import keyrail as kr
import keyrail.torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset_code_caches()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield


def compiled(function, graphs=None, **settings):
    options = {"on_graph": None if graphs is None else graphs.append}
    return torch.compile(function, backend="keyrail", options=options, **settings)


def moved():
    """The bytes that have crossed since it was last asked."""
    return sum(kr.transfer_stats("mtia", reset=True).values())


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, check_device=False, rtol=1e-4, atol=1e-4)


def test_a_training_step_stays_on_the_device(mtia):
    model = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 32))
    twin, x = copy.deepcopy(model).to(mtia), torch.randn(16, 32)

    def trainer(model, x, prepare):
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        loss_of, update = prepare(lambda: (model(x) - x).square().mean()), prepare(optimizer.step)

        def step():
            optimizer.zero_grad()
            (loss := loss_of()).backward()
            update()
            return loss

        return step

    graphs = []
    theirs = trainer(model, x, lambda f: f)
    ours = trainer(twin, x.to(mtia), lambda f: compiled(f, graphs))
    addresses = [p.data_ptr() for p in twin.parameters()]
    assert_close(ours(), theirs())  # While it compiles, PyTorch may read tensors to describe them.
    for _ in range(2):
        moved()
        with kr.no_fallback():
            loss = ours()
        # AdamW keeps its count of steps on the CPU, and two numbers follow for each parameter.
        assert moved() <= 2 * 4 * len(addresses)
        assert_close(loss, theirs())
    assert len(graphs) == 3 and addresses == [p.data_ptr() for p in twin.parameters()]
    assert_close(twin.state_dict(), model.state_dict())


def test_an_optimizers_step_holds_no_second_copy_of_its_state():
    theirs = [nn.Parameter(torch.randn(100, 100)) for _ in range(6)]
    ours = [nn.Parameter(p.detach().to(keyrail.torch.device("cpu"))) for p in theirs]
    for p, twin in zip(theirs, ours, strict=True):
        p.grad = torch.randn_like(p)
        twin.grad = p.grad.to(twin.device)
    their_step, our_step = torch.optim.Adam(theirs).step, compiled(torch.optim.Adam(ours).step)
    for _ in range(2):
        their_step()
        kr.reset_peak_memory("cpu")
        before = kr.memory_stats("cpu")["allocated_bytes"]
        our_step()
    assert kr.memory_stats("cpu")["peak_bytes"] - before < 2 * theirs[0].nbytes
    assert_close(ours, theirs)


def test_weights_that_are_edited_or_replaced_are_seen(device):
    model, x = nn.Linear(8, 8).to(device), torch.randn(3, 8).to(device)

    def f(scale, x):  # A number on the CPU comes between the tensors on the device.
        return model(x * scale)

    graphs = []
    run = compiled(f, graphs)
    edits = [
        lambda: None,
        lambda: model.weight.data.mul_(2),
        lambda: setattr(model.bias, "data", torch.ones(8, device=device)),
        lambda: setattr(model, "weight", nn.Parameter(torch.randn(8, 8).to(device))),
    ]
    with torch.no_grad():
        for edit in edits:
            edit()
            assert_close(run(torch.tensor(3.0), x), f(3, x))
    assert len(graphs) == 1


def test_attention_with_a_broadcast_mask_stays_whole(device):
    def attend(x, seen):
        return functional.scaled_dot_product_attention(x, x, x, seen.expand(2, 1, 5, 5))

    x, seen, graphs = torch.randn(2, 3, 5, 8), torch.arange(5).view(5, 1) != 2, []
    assert_close(compiled(attend, graphs)(x.to(device), seen.to(device)), attend(x, seen))
    assert "multiply" not in [node.op.name for node in graphs[0].nodes]
    twin = x.to(device).requires_grad_()
    attend(twin, seen.to(device)).sum().backward()
    attend(x.requires_grad_(), seen).sum().backward()
    assert_close(twin.grad, x.grad)


def test_generate_with_a_static_cache(mtia):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 99}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 99, (2, 5))
    options = {"min_new_tokens": 12, "max_new_tokens": 12, "cache_implementation": "static"}
    expected = copy.deepcopy(model).generate(prompt, **options)

    model, prompt, graphs = model.to(mtia), prompt.to(mtia), []
    model.forward = compiled(model.forward, graphs, fullgraph=True)
    moved()
    with kr.no_fallback():
        tokens = model.generate(prompt, **options)
    assert moved() < 12 * 100 and tokens.tolist() == expected.tolist()
    assert len(graphs) <= 3
    assert "scaled_dot_product_attention" in [node.op.name for node in graphs[-1].nodes]


def test_inputs_are_written_in_place_and_views_stay_views(device):
    def f(table, row):
        row.mul_(2)
        table[0] += 1
        return table.T, table + 0

    theirs = torch.arange(6.0).reshape(3, 2)
    ours, fast = theirs.to(device), compiled(f)
    for i in 1, 0, 2:  # Each overlaps in its own way.
        results = fast(ours, ours[i])
        assert_close([results, ours], [f(theirs, theirs[i]), theirs])
        assert results[0].data_ptr() == ours.data_ptr() != results[1].data_ptr()


def test_sizes_may_vary_and_layouts_are_eagers(mtia):
    def f(x):
        return (x * 2).flip(0), x.T.cos(), x[x > 0]

    graphs = []
    fast = compiled(f, graphs, dynamic=True, fullgraph=True)
    for x in torch.randn(3, 4), torch.randn(5, 7):
        ours, theirs = fast(x.to(mtia)), f(x)
        assert_close(ours, theirs)
        assert [y.stride() for y in ours] == [y.stride() for y in theirs]
    assert len(graphs) == 1


def test_the_cpu_and_two_devices_in_one_graph(mtia):
    other = keyrail.torch.device("mtia:1")

    def f(x, scale, rows, counter):
        counter += 1
        y = x[rows] * scale + torch.tensor([1.0, 2.0], device=x.device)
        return y.cpu().double() + counter, (y * y.sum().item()).to(other), rows.to(x.device)

    x, counter = torch.randn(3, 2), torch.zeros(2)
    scale, rows = torch.tensor(0.5, dtype=torch.float64), torch.tensor([2, 0])
    with kr.no_fallback():
        ours = compiled(f, fullgraph=True)(x.to(mtia), scale, rows, counter)
    assert [y.device for y in ours] == [torch.device("cpu"), other, mtia]
    assert_close(ours, f(x, scale, rows, counter - 1))
    assert counter.tolist() == [1, 1]


def test_draws_come_from_the_devices_generator(mtia):
    fast = compiled(lambda x: torch.stack([torch.rand_like(x), torch.rand_like(x)]))
    x = torch.ones(8, device=mtia)
    state, of_cpu = torch.keyrail.get_rng_state(mtia), torch.get_rng_state()
    moved()
    draws = [fast(x), fast(x)]
    assert moved() == 0 and torch.equal(torch.get_rng_state(), of_cpu)
    assert len(torch.cat(draws).cpu().unique()) == 32
    torch.keyrail.set_rng_state(state, mtia)
    assert torch.equal(fast(x), draws[0])


def test_attention_and_interpolate_stay_whole(mtia):
    def f(x):
        mask = torch.full((6, 6), -torch.inf, device=x.device).triu(1)
        y = functional.interpolate(x, scale_factor=2.0, mode="bilinear")
        return functional.scaled_dot_product_attention(y, y, y, mask)

    x, graphs = torch.randn(1, 2, 3, 4), []
    assert_close(compiled(f, graphs)(x.to(mtia)), f(x))
    names = [node.op.name for node in graphs[0].nodes if not node.op.is_view]
    assert names == ["interpolate", "scaled_dot_product_attention"]


def test_what_eager_refuses_is_refused(mtia):
    x = torch.ones(2, 2, device=mtia)
    with pytest.raises(RuntimeError, match="same dtype"):
        compiled(lambda x: x @ x.double())(x)
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(lambda x: torch.full((2,), -1e9, dtype=torch.float16, device=x.device))(x)


@torch.library.custom_op("device_demo::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() * 2)


twice.register_fake(torch.empty_like)


def test_pytorch_runs_what_has_no_lowering_on_the_cpu(mtia):
    def f(x):
        return torch.cond(x.sum() > 0, lambda x: x + torch.ones_like(x), torch.sin, (twice(x),))

    kr.fallback_counts("mtia", reset=True)
    y = compiled(f, fullgraph=True)(torch.ones(2, device=mtia))
    assert y.device == mtia and y.tolist() == [3, 3]
    assert kr.fallback_counts("mtia") == {"device_demo.twice.default": 1, "higher_order.cond": 1}


def test_a_custom_operators_kernel_for_the_device_runs_there(mtia):
    @torch.library.custom_op("device_demo::bump", mutates_args=["x"], device_types="keyrail")
    def bump(x: torch.Tensor, by: torch.Tensor) -> torch.Tensor:
        assert by.is_cpu
        keyrail.torch.to_keyrail(x).add_(by.item())
        return x * 2

    bump.register_fake(lambda x, by: torch.empty_like(x))
    x, fast = torch.ones(64, device=mtia), compiled(lambda x, by: bump(x[1:], by) + 1)
    fast(x, torch.tensor(1.0))
    moved()
    with kr.no_fallback():
        y = fast(x, torch.tensor(2.0))
    assert moved() <= 8 and y.tolist() == [9] * 63 and x.tolist() == [1] + [4] * 63


def test_a_device_with_no_index_is_the_current_one(mtia):
    fast = compiled(lambda: torch.ones(2, device="keyrail") + 1)
    for device in mtia, keyrail.torch.device("mtia:1"), mtia:
        with torch.accelerator.device_index(device.index):
            assert fast().device == device


def test_calls_that_pytorch_traces_otherwise_for_a_device(mtia):
    def f(norm, x):
        return norm(x), torch.cdist(x, x + 1, compute_mode="use_mm_for_euclid_dist")

    norm, x = nn.BatchNorm1d(3).eval(), torch.randn(4, 3)
    expected = f(norm, x)
    with kr.no_fallback():
        assert_close(compiled(f)(norm.to(mtia), x.to(mtia)), expected)


def test_export_asks_for_a_model_on_the_cpu(mtia):
    program = torch.export.export(nn.Linear(2, 2).to(mtia), (torch.ones(2, device=mtia),))
    with pytest.raises(keyrail.torch.UnsupportedError, match="inputs on the CPU"):
        keyrail.torch.from_exported(program, str(mtia))
