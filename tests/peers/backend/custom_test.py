"""Operators that Keyrail has no lowering for: the user writes one, or PyTorch runs them."""

import pytest
import torch
from comparing import DEVICES, assert_same, compiled, with_gradients
from torch import Tensor

import keyrail as kr
from keyrail.torch import UnsupportedError, _table, from_exported, lowering

on_devices = pytest.mark.parametrize("device", DEVICES)
aten = torch.ops.aten


@pytest.fixture(autouse=True)
def built_in_lowerings():
    """Starts each test with no fallback counted, and takes its registrations back."""
    entries, late = dict(_table.LOWERINGS), list(_table.LOWERINGS.late)
    for device in DEVICES:
        kr.fallback_counts(device, reset=True)
    yield
    _table.LOWERINGS.clear()
    _table.LOWERINGS.update(entries)
    _table.LOWERINGS.late[:] = late
    for callback in _table.on_change:
        callback()


def counts(device):
    """Of PyTorch's operators, whose names have dots."""
    return {name: n for name, n in kr.fallback_counts(device).items() if name.count(".") > 0}


@torch.library.custom_op("demo::scale", mutates_args=())
def scale(x: Tensor, by: float = 2.0, *, negate: bool = False) -> Tensor:
    return x * (-by if negate else by)


scale.register_fake(lambda x, by=2.0, *, negate=False: torch.empty_like(x))
scale.register_autograd(lambda ctx, gradient: (scale(gradient), None))


@torch.library.custom_op("demo::tile", mutates_args=())
def tile(x: Tensor, times: int) -> tuple[Tensor, Tensor]:
    return x.repeat(times), torch.tensor(x.stride())


tile.register_fake(lambda x, n: (x.new_empty(x.numel() * n), x.new_empty(1, dtype=torch.int64)))


@torch.library.custom_op("demo::positives", mutates_args=())
def positives(x: Tensor) -> tuple[Tensor, Tensor, int]:
    return x[x > 0], (x > 0).nonzero(), int((x < 0).sum())


@positives.register_fake
def _(x):
    count, others = (torch.library.get_ctx().new_dynamic_size() for _ in range(2))
    return x.new_empty(count), x.new_empty(count, 1, dtype=torch.int64), others


@torch.library.custom_op("demo::accumulate", mutates_args=["totals", "last"])
def accumulate(totals: list[Tensor], x: Tensor, last: Tensor | None) -> Tensor:
    for total in totals:
        total += x
    if last is not None:
        last.copy_(x)
    return totals[0].sum()


accumulate.register_fake(lambda totals, x, last: x.new_empty(()))


def lower_accumulate(totals, x, last):
    for total in totals:
        total += x
    if last is not None:
        last.copy_(x)
    return totals[0].sum()


@torch.library.custom_op("demo::noise", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def noise(x: Tensor) -> Tensor:
    return torch.rand_like(x)


noise.register_fake(torch.empty_like)


@on_devices
def test_pytorch_runs_an_operator_inside_the_graph_and_is_counted(device):
    def f(x):
        return scale(x.flip(0).sin()).cos()

    x, graphs = torch.randn(3, 4, requires_grad=True), []
    fast = compiled(f, device, graphs, fullgraph=True)
    for _ in range(2):
        assert_same(with_gradients(fast(x), [x]), with_gradients(f(x), [x]))
    assert len(graphs) == 2 and counts(device) == {"demo.scale.default": 4}
    with kr.no_fallback(), pytest.raises(kr.DeviceError, match=r"demo\.scale"):
        fast(x)


def test_a_call_of_constants_is_still_made_at_every_run():
    fast = compiled(lambda x: x + scale(torch.ones(2)))
    assert [fast(torch.zeros(2)).tolist() for _ in range(3)] == [[2, 2]] * 3
    assert counts("cpu") == {"demo.scale.default": 3}


@on_devices
def test_one_graph_serves_all_sizes_and_the_operator_sees_eagers_strides(device):
    def f(x):
        return tile((x + 1)[1::2], x.shape[0])

    graphs = []
    fast = compiled(f, device, graphs, dynamic=True)
    for size in 7, 9, 12:
        assert_same(fast(x := torch.randn(size)), f(x))
    assert len(graphs) == 1


@on_devices
def test_sizes_and_numbers_that_depend_on_data(device):
    def f(x):
        values, places, others = positives(x)
        return values * places[:, 0] + others

    graphs = []
    fast = compiled(f, device, graphs, fullgraph=True)
    for x in torch.tensor([[1.0, -2, 3, 4], [-1, -1, 0, -1], [0, 0, 5, 0]]):
        assert_same(fast(x), f(x))
    assert len(graphs) == 1


@pytest.mark.parametrize("is_lowered", [False, True])
@on_devices
def test_an_operator_that_writes(device, is_lowered):
    def f(table, gapped, x):
        before = table.clone()
        total = accumulate([table[1], table[:, 2], gapped[:3]], x, table[0, :3])
        return before, total + accumulate([gapped[1:]], x, None)

    if is_lowered:
        lowering(accumulate)(lower_accumulate)
    x, ours = torch.randn(3), [torch.randn(3, 3), torch.randn(9)]
    theirs = [each.clone() for each in ours]
    result = compiled(f, device, fullgraph=True)(ours[0], ours[1][1::2].detach(), x)
    assert_same([result, ours], [f(theirs[0], theirs[1][1::2], x), theirs])
    assert counts(device) == ({} if is_lowered else {"demo.accumulate.default": 2})


def test_random_draws_differ_and_follow_the_seed():
    fast, x = compiled(lambda x: torch.stack([noise(x), noise(x), torch.rand(8)])), torch.ones(8)
    torch.manual_seed(1)
    draws = torch.cat([fast(x), fast(x)])
    assert len(draws.unique()) == draws.numel()
    torch.manual_seed(1)
    assert torch.equal(fast(x), draws[:3])


@on_devices
def test_control_flow(device):
    def f(x):
        y = torch.cond(x.sum() > 0, lambda x: x + torch.ones(3), lambda x: x * 2, (x,))
        y = torch.cond(x.shape[0] > 4, torch.sin, torch.cos, (y,))
        return torch.while_loop(lambda y: y.abs().sum() < 50, lambda y: (y * 2,), (y,))[0]

    fast = compiled(f, device, fullgraph=True, dynamic=True)
    for x in torch.ones(2, 3), -torch.ones(5, 3), torch.ones(3, 3):
        assert_same(fast(x), f(x))
    assert counts(device)["higher_order.while_loop"] == 3


def test_a_graph_with_a_dtype_that_keyrail_lacks_runs_in_pytorch():
    def f(x):
        return x.to(torch.float8_e5m2fnuz).float() + 1

    fast, x = compiled(f, "mtia"), torch.randn(4)
    assert_same(fast(x), f(x))
    assert list(counts("mtia").values()) == [1]
    with kr.no_fallback(), pytest.raises(kr.DeviceError):
        fast(x)


def test_an_error_of_the_operator_reaches_the_caller():
    @torch.library.custom_op("demo::fail", mutates_args=())
    def fail(x: Tensor) -> Tensor:
        raise KeyError("mine")

    fail.register_fake(torch.empty_like)
    with pytest.raises(KeyError, match="mine"):
        compiled(lambda x: fail(x) + 1)(torch.ones(2))


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported(function, x):
    return from_exported(torch.export.export(Calling(function), (x,)))


def test_export_names_what_is_missing_with_its_line():
    def f(x):
        return scale(x) + noise(x)

    with pytest.raises(UnsupportedError, match=r"demo\.scale.*custom_test.*demo\.noise"):
        exported(f, torch.ones(2))


@pytest.mark.parametrize(
    "named", [scale, torch.ops.demo.scale, torch.ops.demo.scale.default, "demo::scale"], ids=str
)
def test_a_lowering_serves_compile_and_export(named):
    lowering(named)(lambda x, by: x * by)
    x = torch.randn(3)
    with kr.no_fallback():
        assert_same(compiled(lambda x: scale(x), "mtia")(x), x * 2)
    assert exported(scale, x)(kr.from_dlpack(x)).tolist() == (x * 2).tolist()


def test_export_of_a_lowering_that_writes():
    lowering(accumulate)(lower_accumulate)
    graph = exported(lambda x: accumulate([x[0]], x[1] * 2, None), torch.ones(2, 2))
    x = kr.ones((2, 2), dtype=kr.float32)
    assert graph(x).item() == 6 and x.tolist() == [[3, 3], [1, 1]]


def test_a_name_may_be_defined_later():
    lowering("demo::later")(lambda x, dtype: kr.full(x.shape, 7, dtype=dtype, device=x.device))

    @torch.library.custom_op("demo::later", mutates_args=())
    def later(x: Tensor, dtype: torch.dtype) -> Tensor:
        raise AssertionError("the lowering should run")

    later.register_fake(lambda x, dtype: torch.empty_like(x, dtype=dtype))
    assert compiled(lambda x: later(x, torch.int32))(torch.ones(2)).tolist() == [7, 7]


def test_a_lowering_wins_over_built_in_ones_and_over_decompositions():
    def f(x):
        return x.sin(), torch.ops.aten.hardswish(x)

    x = torch.tensor([1.0, 2.0])
    assert_same(compiled(f)(x), f(x))
    lowering(aten.sin)(lambda x: x + 10)
    lowering("aten::hardswish")(lambda x: x + 20)
    torch._dynamo.reset_code_caches()
    assert_same(compiled(f)(x), (x + 10, x + 20))
    assert [y.tolist() for y in exported(f, x)(kr.from_dlpack(x))] == [[11, 12], [21, 22]]


def test_a_call_that_a_lowering_declines_goes_on():
    lowering(aten.add.Tensor)(lambda x, y: x - y if x.ndim == 1 else NotImplemented)
    lowering(scale)(lambda x, by: x * by)
    x = torch.ones(2)
    fast = compiled(lambda x: (x + 1, x[None] + 1, x.add(1, alpha=3), scale(x, negate=True)))
    assert [y.flatten()[0].item() for y in fast(x)] == [0, 2, 4, -2]
    assert counts("cpu") == {"demo.scale.default": 1}
    with pytest.raises(UnsupportedError, match="declined"):
        exported(lambda x: scale(x, negate=True), x)


def test_a_lowering_that_could_never_run_is_refused():
    for op in aten.linear, aten.add_.Tensor, "aten::no_such_thing", "scale":
        with pytest.raises(ValueError, match="lowering: "):
            lowering(op)
    with pytest.raises(TypeError, match=r"torch\.ops"):
        lowering(torch.sin)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, by: x[1:], r"demo\.scale.* gave the shape"),
        (lambda x, by: None, r"demo\.scale.* gave NoneType"),
        (lambda x, by: (x, x), r"demo\.scale.* gave 2 results"),
        (lambda x, by: x.mul_(by), "read-only"),
    ],
)
def test_a_lowering_that_breaks_the_rules_is_an_error(function, message):
    lowering(scale)(function)
    with pytest.raises(RuntimeError, match=message):
        compiled(lambda x: scale(x + 1), dynamic=True)(torch.ones(4))


def test_a_lowering_may_leave_out_results_that_nothing_uses():
    lowering(tile)(lambda x, times: (kr.concat([x] * times), None))
    assert compiled(lambda x: tile(x, 2)[0])(torch.ones(2)).tolist() == [1] * 4


def test_an_operator_that_contradicts_its_fake_is_named():
    @torch.library.custom_op("demo::shortened", mutates_args=())
    def shortened(x: Tensor) -> Tensor:
        return x[1:].clone()

    shortened.register_fake(torch.empty_like)
    with pytest.raises(ValueError, match=r"demo\.shortened.*\(3,\).*fake gave \(4,\)"):
        compiled(lambda x: shortened(x) + 1)(torch.ones(4))
