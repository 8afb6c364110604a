"""Eager calls: when they are traced, what they raise, and what surrounds them."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import keyrail as kr
import keyrail.torch
from keyrail.torch._device import recipes


@pytest.fixture
def traces(monkeypatch, mtia):
    """The names of the operators that are traced during the test."""
    kr.ops.torch_adapter.forget_recipes()
    names, trace = [], recipes.trace
    monkeypatch.setattr(recipes, "trace", lambda *args: names.append(args[0]) or trace(*args))
    return names


def close(ours, theirs, **bounds):
    assert_close(ours, theirs, check_device=False, **bounds)


VARYING = {
    "scalars": lambda x, n: x[:4].clone().addcdiv_(x[:4], x[4:8], value=-0.3 / n).mul_(n) + 1 / n,
    "signs": lambda x, n: torch.add(x, x, alpha=(n % 5 - 2) / 2).clamp(min=n / 30 - 1),
    "powers": lambda x, n: x ** (n % 7 / 2),
    "integers": lambda x, n: (x.long() + n - 20) // 3 * (n / 4),
    "joins": lambda x, n: torch.cat([x[:n], x[: n // 2]]).softmax(0),
    "products": lambda x, n: functional.linear(x[:n], x[:, None, 0].expand(-1, 3), x[:, 1]),
    "reductions": lambda x, n: x[:n].var(0) + x[:n].mean(),
    "factories": lambda x, n: torch.arange(n, 2 * n, device=x.device) + x.new_full([n], n / 3),
    "strides": lambda x, n: x[:n].t().contiguous()[:1, -1:] + x[:n].t().contiguous()[:, :2],
    "masks": lambda x, n: x[:n][x[:n] > 1.5],
    "decomposed": lambda x, n: functional.smooth_l1_loss(x[:n], x[-n:]) + x[:n].flip(0).trace(),
}


@pytest.mark.parametrize("name", VARYING)
def test_varying_sizes_and_numbers_stop_being_traced(name, traces, mtia):
    x = torch.rand(80, 3) + 1
    on_device = x.to(mtia)
    for n in range(2, 70):
        if n == 50:
            traces.clear()
        close(VARYING[name](on_device, n), VARYING[name](x, n))
    assert traces == []


def test_a_symbolic_graph_keeps_pytorchs_errors(mtia):
    for n in range(2, 14):
        x = torch.ones(n, n + 1, device=mtia)
        x.masked_fill_(x > 0, n), x.topk(n), x.add_(x[0])
    with pytest.raises(RuntimeError):
        x.add_(x[0, 1:])
    with pytest.raises(RuntimeError, match="out of range"):
        x.topk(100)


@pytest.mark.parametrize(
    "call, wrong",
    [
        (lambda x, n: x.half().masked_fill(x > 0, n / 2), -1e9),
        (lambda x, n: x.char().masked_fill(x > 0, n), 300),
        (lambda x, n: x.new_full([2], n, dtype=torch.int16), -40_000),
        (lambda x, n: functional.pad(x, (n, 1), "reflect"), 20),
        (lambda x, n: torch.randint(n, 20, [2], device=x.device), 20),
        (lambda x, n: torch.multinomial(x, n), 21),
    ],
)
def test_a_symbolic_graph_refuses_the_numbers_that_pytorch_does(call, wrong, traces, mtia):
    x = torch.ones(1, 20, device=mtia)
    for n in range(2, 14):
        call(x, n)
    for where in "cpu", mtia:
        with pytest.raises(RuntimeError):
            call(x.to(where), wrong).cpu()


def test_operands_may_overlap_in_new_ways(device):
    x = torch.arange(8.0, device=device)
    x[:4].add_(x[4:])
    x[:4].add_(x[:4])
    assert x.tolist() == [8, 12, 16, 20, 4, 5, 6, 7]


def test_the_default_dtype_is_heeded(mtia):
    x = torch.arange(3, device=mtia)
    assert (x / 2).dtype == torch.float32
    torch.set_default_dtype(torch.float64)
    try:
        assert (x / 2).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_layers_stay_whole_without_a_gradient(traces, mtia):
    x = torch.ones(2, 3, 4, device=mtia)
    weight = torch.ones(5, 4, device=mtia, requires_grad=True)
    traces.clear()
    with torch.no_grad():
        functional.linear(x, weight)
    assert traces == ["aten::linear"]
    functional.linear(x, weight).sum().backward()
    assert weight.grad.unique().tolist() == [6]


def test_a_mode_sees_the_parts_and_not_the_tracing(traces, mtia):
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.overloadpacket.__name__)
            return op(*args, **kwargs or {})

    seen, x = [], torch.ones(2, 2, device=mtia)
    with Log(), kr.autocast(), torch.device(mtia):
        y = functional.linear(x, x)
    assert seen == ["t", "mm"] and y.dtype == torch.float32 and y.sum() == 8


def test_transforms(device):
    x, weight = torch.randn(3, 4), torch.randn(2, 4)

    def program(x, weight):
        def layer(row):
            return functional.linear(row, weight).tanh().sum()

        return torch.vmap(torch.func.grad(layer))(x), torch.func.jvp(layer, (x,), (x,))

    close(program(x.to(device), weight.to(device)), program(x, weight))


def test_mixing_devices(mtia):
    x, other = torch.ones(3, device=mtia), keyrail.torch.device("mtia:1")
    for wrong in torch.ones(3), torch.ones(3, device=other), torch.tensor(1.0, device=other):
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            x + wrong
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            wrong.add_(x)
    assert (x * torch.tensor(2.0))[torch.tensor([0, 2])].tolist() == [2, 2]


def test_bad_arguments_raise_pytorchs_own_error(device):
    x = torch.ones(2, 3, device=device)
    with kr.no_fallback():
        with pytest.raises(RuntimeError, match=r"mat1 and mat2 shapes cannot be multiplied"):
            x @ x
        with pytest.raises(IndexError, match="Dimension out of range"):
            x.sum(5)
        with pytest.raises(RuntimeError, match="can't be cast"):
            x.long().div_(2)
        with pytest.raises(RuntimeError, match="overlaps itself"):
            x[:1].expand(2, 3).add_(1)
    assert x.sum() == 6


def test_bad_values_raise_and_leave_the_tensors_usable(device):
    x = torch.ones(3, device=device)
    with pytest.raises(IndexError) as caught:
        x[torch.tensor([3], device=device)].cpu()
    assert isinstance(caught.value, RuntimeError)
    with pytest.raises(torch.linalg.LinAlgError):
        torch.linalg.inv(x.expand(3, 3))
    assert x.sum() == 3


def test_a_failed_kernel_raises_its_own_error(traces):
    x = torch.ones(3, device=keyrail.torch.device("acme"))

    def broken(x):
        raise RuntimeError("the chip is on fire")

    with kr.library.impl(kr.ops.sin, "acme", broken), pytest.raises(RuntimeError, match="on fire"):
        x.sin()
    close(x.sin(), torch.ones(3).sin())


def test_a_full_device(mtia):
    x = torch.ones(2**20, device=mtia)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**37, device=mtia)
    with pytest.raises(torch.OutOfMemoryError):
        x[:, None] + x[: 2**16]
    with pytest.raises(torch.OutOfMemoryError):
        x.resize_(2**37)
    assert x.shape == (2**20,) and x[-1] == 1


def test_a_custom_operator_runs_on_the_cpu_and_is_counted(mtia):
    with torch.library._scoped_library("device_test", "DEF") as library:
        library.define("bump(Tensor(a!) x, float by) -> Tensor")
        library.impl("bump", lambda x, by: x.add_(by).sum(), "CPU")
        x = torch.zeros(2, device=mtia)
        kr.fallback_counts("mtia", reset=True)
        with kr.no_fallback(), pytest.raises(kr.DeviceError, match="bump"):
            torch.ops.device_test.bump(x, 1.0)
        total = torch.ops.device_test.bump(x, 2.0)
    assert (x.tolist(), total.item(), total.device) == ([2, 2], 4, mtia)
    assert list(kr.fallback_counts("mtia").values()) == [1]


def test_a_lowering_wins_over_a_custom_operators_own_kernel(mtia):
    keyrail.torch.lowering("device_test::early")(lambda x: x + 10)
    early, late = (
        torch.library.custom_op(
            name, lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        for name in ("device_test::early", "device_test::late")
    )
    for op in early, late:
        op.register_fake(torch.empty_like)
    x = torch.zeros(1, device=mtia)
    assert (early(x), late(x)) == (10, 1)
    keyrail.torch.lowering(late)(lambda x: x + 20)
    assert (late(x), late(x.cpu())) == (20, 1)


def test_an_operator_with_no_result_still_runs(mtia):
    with torch.library._scoped_library("device_effects", "DEF") as library:
        library.define("check(Tensor x) -> ()")
        seen = []
        library.impl("check", lambda x: seen.append(len(x)), "CPU")
        torch.library.register_fake("device_effects::check", lambda x: None, lib=library)
        for n in range(1, 12):
            torch.ops.device_effects.check(torch.ones(n, device=mtia))
        assert seen == [*range(1, 12)]

        keyrail.torch.lowering("device_effects::check")(lambda x: kr.ops.check_all(x > 1, "small"))
        with pytest.raises(RuntimeError, match="small"):
            torch.ops.device_effects.check(torch.ones(1, device=mtia))
            torch.accelerator.synchronize(mtia)


def test_hooks_may_raise(device):
    x = torch.ones(2, device=device, requires_grad=True)
    y = x * 2
    hook = y.register_hook(lambda gradient: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        y.sum().backward(retain_graph=True)
    hook.remove()
    y.sum().backward()
    assert x.grad.tolist() == [2, 2]


def test_no_fallback_holds_in_the_backward_pass(mtia):
    x = torch.ones(2, device=mtia, dtype=torch.float64, requires_grad=True)
    y, gradient = x.sin(), torch.ones_like(x)
    with kr.no_fallback(), pytest.raises(kr.DeviceError):
        y.backward(gradient)


def test_the_backward_pass_stays_on_any_thread_that_calls_it(mtia):
    x, threads = torch.ones(2, device=mtia, requires_grad=True), []
    x.register_hook(lambda gradient: threads.append(threading.get_ident()))
    y, gradient = x.view(1, 2).cpu().sin().to(mtia).t(), torch.ones(2, 1, device=mtia)
    with torch.autograd.set_multithreading_enabled(True):
        y.backward(gradient, retain_graph=True)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(y.backward, gradient).result()
        assert threads == [threading.get_ident(), pool.submit(threading.get_ident).result()]


def test_seeds_and_generators(device):
    def draws(**options):
        return torch.cat([torch.rand(50, device=device, **options) for _ in range(2)])

    torch.manual_seed(1)
    first, cpu_state = draws(), torch.get_rng_state()
    torch.manual_seed(1)
    assert draws().equal(first) and len(first.unique()) == 100 and not draws().equal(first)
    assert torch.get_rng_state().equal(cpu_state)
    generator = torch.Generator(device).manual_seed(1)
    state = generator.get_state()
    assert draws(generator=generator).equal(first)
    assert draws(generator=generator.set_state(state)).equal(first)
    with torch.random.fork_rng([device], device_type="keyrail"):
        inside = draws()
    assert draws().equal(inside)
    with pytest.raises(RuntimeError, match="device type for generator"):
        draws(generator=torch.Generator())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoint_draws_the_same_dropout_again(device, use_reentrant):
    x = torch.ones(100, device=device, requires_grad=True)
    y = checkpoint(lambda x: functional.dropout(x) * x, x, use_reentrant=use_reentrant)
    y.sum().backward()
    assert 0 < y.count_nonzero() < 100 and x.grad.equal(2 * y)


def test_autocast_follows_the_rules_of_the_cpu(device):
    def program(where):
        torch.manual_seed(0)
        layer, x = torch.nn.Linear(8, 8).to(where), torch.randn(4, 8).to(where)
        with torch.autocast(x.device.type, torch.bfloat16):
            y = layer(x)
            joined, loss = torch.cat([y, x]), functional.mse_loss(y.relu(), x)
        loss.backward()
        return y, joined, loss, layer.weight.grad

    close(program(device), program("cpu"), rtol=2e-2, atol=2e-2)


def test_streams_and_events(mtia):
    with torch.accelerator.device_index(mtia.index):
        default, stream = torch.accelerator.current_stream(), torch.Stream(mtia)
        start, end = (torch.Event(mtia, enable_timing=True) for _ in range(2))
        x, ours = torch.ones(64, 64, device=mtia), kr.current_stream("mtia")
        stream.wait_stream(default)
        with stream:
            assert torch.accelerator.current_stream() == stream != default
            assert kr.current_stream("mtia") != ours
            start.record()
            y = x @ x
            end.record()
        default.wait_event(end)
        y.record_stream(default)
        assert torch.accelerator.current_stream() == default and y[0, 0] == 64
        torch.accelerator.synchronize()
        assert end.query() and stream.query() and start.elapsed_time(end) > 0


def test_memory_figures(mtia):
    memory = torch.accelerator
    memory.synchronize(mtia)
    before = memory.memory_allocated(mtia)
    memory.reset_peak_memory_stats(mtia)
    x = torch.empty(1000, device=mtia)
    assert memory.memory_allocated(mtia) == before + 4000 <= memory.memory_reserved(mtia)
    del x
    memory.empty_cache()
    assert (memory.memory_allocated(mtia), memory.max_memory_allocated(mtia) - 4000) == (
        before,
    ) * 2


@pytest.mark.skipif(not hasattr(torch.accelerator, "empty_host_cache"), reason="an older PyTorch")
def test_emptying_the_host_cache_leaves_pinned_tensors(mtia):
    x = torch.ones(3, device=mtia).cpu().pin_memory()
    torch.accelerator.empty_host_cache()
    assert x.is_pinned() and x.sum() == 3


def test_writes_and_recipes_hold_no_memory(traces, mtia):
    x, memory = torch.ones(1000, device=mtia), torch.accelerator
    halves = x.half()
    memory.synchronize(mtia)
    memory.reset_peak_memory_stats(mtia)
    before = memory.memory_allocated(mtia)
    x.zero_().add_(x).copy_(halves).mul_(3)
    assert memory.max_memory_allocated(mtia) < before + 100 and x[0] == 3


def test_threads(traces, mtia):
    def work(start):
        x = torch.arange(start, start + 20.0)
        for n in range(2, 20):
            close((x.to(mtia)[:n] * n).cumsum(0), (x[:n] * n).cumsum(0))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_the_slot_is_taken_only_when_asked_for_and_needs_a_compiler(tmp_path, mtia):
    torch.save(torch.arange(3, device=mtia), file := tmp_path / "saved.pt")
    program = f"""
import os, unittest.mock, torch, keyrail, keyrail.torch
with unittest.mock.patch.dict(os.environ, KEYRAIL_CACHE={str(tmp_path)!r}, CXX="no-such-compiler"):
    try:
        keyrail.torch.device("cpu")
    except keyrail.PluginError as error:
        print(error)
print(torch.load({str(file)!r}, map_location="cpu"), torch._C._get_privateuse1_backend_name())
print(torch.load({str(file)!r}), flush=True)
if os.fork() == 0:  # The child has lost mtia, but not the other devices.
    torch.keyrail.set_device(keyrail.torch.device("cpu"))
    x = torch.ones(1, device="keyrail", requires_grad=True)
    print(torch.autograd.grad(x * 2, x)[0].item(), flush=True)
    try:
        torch.empty(1, device="{mtia}")
    except keyrail.DeviceError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert "no C++ compiler 'no-such-compiler'" in lines[0]
    assert lines[1:3] == ["tensor([0, 1, 2]) privateuseone", f"tensor([0, 1, 2], device='{mtia}')"]
    assert lines[3] == "2.0" and lines[4].startswith("mtia:0 cannot be used")
