"""`from_exported`."""

import copy
import io
import os
import subprocess
from pathlib import Path

import pytest
import torch
from comparing import DEVICES, assert_same
from torch import nn
from torch.export import Dim, export

import keyrail as kr
from keyrail.torch import UnsupportedError, from_exported


def ours(x, device="cpu"):
    return kr.from_dlpack(x).to(device)


def theirs(x):
    return torch.from_dlpack(x.to("cpu"))


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@torch.no_grad()
def test_weights_lie_with_their_outputs_side_by_side():
    model = nn.Sequential(nn.Conv2d(16, 32, 3), nn.Linear(64, 48), nn.Linear(48, 32, bias=False))
    x = torch.randn(1, 16, 5, 66)
    graph = from_exported(export(model, (x,)))
    layers = [node for node in graph.nodes if node.op.name in ("conv2d", "linear")]
    assert [graph.constant(node.args[1]).strides[0] for node in layers] == [x.itemsize] * 3
    torch.testing.assert_close(theirs(graph(kr.from_dlpack(x))), model(x))


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_dynamic_sizes_down_to_one_and_their_limits(device, tmp_path):
    model = nn.Sequential(
        nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )
    sizes = ({0: Dim("batch", max=9), 2: Dim("height", min=5)},)
    program = export(model.eval(), (torch.randn(2, 2, 6, 5),), dynamic_shapes=sizes)
    from_exported(program, device).save(tmp_path / "model.krg")
    graph = kr.load_graph(tmp_path / "model.krg")
    for batch, height in (2, 6), (1, 5), (9, 12):
        x = torch.randn(batch, 2, height, 5)
        assert_same(theirs(graph(ours(x, device))), model(x))
    for batch, height in (10, 6), (2, 4):
        with pytest.raises(kr.GuardError, match=r"input\.shape"):
            graph(ours(torch.randn(batch, 2, height, 5), device))


@pytest.mark.parametrize("route", ["plain", "strict", "loaded"])
def test_the_branches_that_the_model_took_are_guards(route):
    class Model(nn.Module):
        def forward(self, x, *rest):
            return x + 1 if x.shape[0] % 2 == 0 and x.shape[0] > rest[0].shape[0] else x - 1

    sizes = {0: Dim.AUTO}, ({0: Dim.AUTO},)
    examples = torch.ones(6), torch.ones(3)
    program = export(Model(), examples, dynamic_shapes=sizes, strict=route == "strict")
    if route == "loaded":
        program = reloaded(program)
    graph = from_exported(program)
    assert graph(ours(torch.ones(4)), ours(torch.ones(2))).tolist() == [2] * 4
    for lengths in (5, 2), (4, 7):
        with pytest.raises(kr.GuardError):
            graph(*(ours(torch.ones(n)) for n in lengths))


def test_grid_sample_takes_an_image_of_one_pixel():
    grid = torch.randn(2, 3, 4, 2)
    model = Calling(lambda x: nn.functional.grid_sample(x, grid, align_corners=False))
    sizes = ({2: Dim("height"), 3: Dim("width")},)
    graph = from_exported(export(model, (torch.randn(2, 3, 4, 5),), dynamic_shapes=sizes))
    for size in 1, 7:
        x = torch.randn(2, 3, size, size)
        assert_same(theirs(graph(ours(x))), model(x))


def test_a_size_that_is_derived_from_one_that_no_input_has():
    model = Calling(lambda x: x + 1 if x.shape[0] % 2 else x - 1)
    graph = from_exported(export(model, (torch.ones(7),), dynamic_shapes=({0: 2 * Dim("n") + 1},)))
    assert graph(ours(torch.ones(5))).tolist() == [2] * 5
    with pytest.raises(kr.GuardError):
        graph(ours(torch.ones(6)))


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file)


def write_to_a_copy(x):
    y = x + 1
    y.t().contiguous().zero_()
    return y


DIFFERENT_AT_ONE = {
    "squeeze": lambda x: x.squeeze() * 2,
    "one axis": lambda x: x.squeeze(0).sum(0),
    "several axes": lambda x: x.squeeze((0, 1)),
    "in place": lambda x: (x + 1).squeeze_(0),
    "only its rank": lambda x: x * x.squeeze().dim(),
    "a copy that would be a view": write_to_a_copy,
    "the statistics of a batch": lambda x: nn.functional.batch_norm(x, None, None, training=True),
}
SAME_AT_ONE = {
    "a fixed axis": lambda x: x[:, :1].squeeze(1),
    "reduced": lambda x: x.squeeze().exp().sum(),
    "reshaped": lambda x: x.squeeze().view(-1),
    "a copy that nothing tells from a view": lambda x: (x + 1).t().contiguous().relu_(),
}


@pytest.mark.parametrize("route", [lambda program: program, reloaded], ids=["plain", "loaded"])
@pytest.mark.parametrize("name", DIFFERENT_AT_ONE | SAME_AT_ONE)
def test_a_size_of_one(name, route):
    model, x = Calling((DIFFERENT_AT_ONE | SAME_AT_ONE)[name]), torch.randn(4, 2)
    graph = from_exported(route(export(model, (x[:3].clone(),), dynamic_shapes=({0: Dim("n")},))))
    assert_same(theirs(graph(ours(x))), model(x))
    if name in SAME_AT_ONE:
        assert_same(theirs(graph(ours(x[:1]))), model(x[:1]))
    else:
        with pytest.raises(kr.GuardError):
            graph(ours(x[:1]))


def test_a_declared_least_size_of_two():
    def graph_for(size):
        return from_exported(export(Calling(torch.neg), (torch.ones(3),), dynamic_shapes=([size],)))

    assert graph_for(Dim.AUTO)(ours(torch.ones(1))).tolist() == [-1]
    with pytest.raises(kr.GuardError):
        graph_for(Dim("n", min=2))(ours(torch.ones(1)))


class Cache(nn.Module):
    def __init__(self, written, read):
        super().__init__()
        self.register_buffer("written", written)
        self.register_buffer("read", read, persistent=False)

    def forward(self, x):
        before = self.read * 1
        self.written.add_(x.sum())
        return before, self.read * 1, self.written * 1


def buffer_at(memory, offset):
    return torch.frombuffer(memory, dtype=torch.float32, count=3, offset=offset)


VIEWS = {
    "a part is written": lambda x: (x[:2], x),
    "the whole is written": lambda x: (x, x[1:, ::2]),
    "transposed": lambda x: (x[1:].t(), x[:2]),
    "apart": lambda x: (x[:, 0], x[:, 1]),
    "the same": lambda x: (x, x),
    "equal": lambda x: (x, x.detach()),
    "separate imports": lambda x: (buffer_at(x.numpy(), 0), buffer_at(x.numpy(), 8)),
}


@pytest.mark.parametrize("name", VIEWS)
def test_buffers_that_are_views_of_each_other(name):
    model, x = Cache(*VIEWS[name](torch.arange(12.0).view(3, 4))), torch.ones(3)
    program = export(model, (x,), dynamic_shapes=({0: Dim("n")},))
    before = copy.deepcopy(program.state_dict), str(program.graph)
    graph = from_exported(program, "mtia")
    assert_same(program.state_dict, before[0])
    assert str(program.graph) == before[1]
    for x in torch.ones(3), torch.ones(5):
        assert_same(list(map(theirs, graph(ours(x, "mtia")))), model(x))


def test_examples_that_overlap():
    class Model(nn.Module):
        def forward(self, p, q):
            return p.add_(1) + q

    x = torch.ones(5)
    graph = from_exported(export(Model(), (x[:3], x[2:]), dynamic_shapes=[[Dim("n")]] * 2))
    assert graph(ours(torch.ones(2)), ours(torch.ones(2))).tolist() == [3, 3]
    with pytest.raises(kr.GuardError):
        graph(ours(x)[:3], ours(x)[2:])


def test_buffers_that_are_views_with_other_dtypes():
    x = torch.zeros(4)
    with pytest.raises(UnsupportedError, match="read and written overlap"):
        from_exported(export(Cache(x, x.view(torch.int32)), (torch.ones(2),)))


def test_keywords_are_not_taken_by_position():
    class Model(nn.Module):
        def forward(self, x, y):
            return x - y

    graph = from_exported(export(Model(), (), {"y": torch.ones(1), "x": torch.ones(1)}))
    x, y = ours(torch.tensor([5.0])), ours(torch.tensor([1.0]))
    assert graph(x=x, y=y).item() == graph(y=y, x=x).item() == 4
    with pytest.raises(kr.GuardError, match=r"called as \(y=_, x=_\)"):
        graph(x, y)


def test_inputs_are_row_major_whatever_the_examples_were():
    model = Calling(lambda x: x.flatten() * 2)
    for x in torch.randn(3, 2).t(), torch.randn(2, 8)[:, :3], torch.randn(3).expand(2, 3):
        assert_same(theirs(from_exported(export(model, (x,)), "mtia")(ours(x, "mtia"))), model(x))


def test_a_weight_is_not_tied_to_its_conjugate():
    model, z = Calling(lambda x: x * model.z + model.conjugate), torch.tensor([1 + 2j])
    model.register_buffer("z", z)
    model.register_buffer("conjugate", z.conj())
    assert from_exported(export(model, (torch.ones(1),)))(ours(torch.ones(1))).item() == 2


def test_effects_and_numbers_from_data():
    model, x = Calling(lambda x: x.inverse() * x.sum().item()), torch.randn(2, 2) + 3 * torch.eye(2)
    with kr.autocast():
        graph = from_exported(export(model, (x,)))
    assert_same(theirs(graph(ours(x))), model(x))


def test_arguments_results_and_writes():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, pair, factor, *, total):
            self.calls += 1
            total += pair[0].sum()
            return {"y": pair[1][::2] * pair[0] * factor, "rest": (self.calls.clone(), None, 3)}

    model, n = Model(), Dim("n")
    sizes = {"pair": [{0: n}, {0: 2 * n}], "factor": None, "total": None}
    pair, total = [torch.ones(3), torch.ones(6)], torch.zeros(())
    graph = from_exported(export(model, (pair, 2), {"total": total}, dynamic_shapes=sizes))
    pair, total = [kr.full((n,), 2, dtype=kr.float32) for n in (4, 8)], ours(total)
    for calls in 1, 2:
        result = graph(pair, 2, total=total)
        assert result["y"].tolist() == [8] * 4 and result["rest"] == (calls, None, 3)
    assert total.item() == 16 and model.calls == 0
    with pytest.raises(kr.GuardError, match="factor == 2"):
        graph(pair, 3, total=total)
    with pytest.raises(kr.GuardError):
        graph([pair[0], pair[1][:7]], 2, total=total)


def test_it_has_its_own_weights_and_tied_ones_once():
    model = nn.Sequential(nn.Embedding(50, 40), nn.Linear(40, 50, bias=False)).requires_grad_(False)
    model[1].weight = model[0].weight
    x = torch.tensor([1, 2])
    graph, expected = from_exported(export(model, (x,))), model(x)
    model[0].weight.zero_()
    assert_same(theirs(graph(ours(x))), expected)
    first, *rest = map(graph.constant, graph.constants)
    assert all(kr.shares_storage(first, other) for other in rest)


def test_each_call_draws_anew():
    graph = from_exported(export(nn.Dropout(), (torch.ones(64),)))
    first, second = (graph(kr.ones(64, dtype=kr.float32)).tolist() for _ in range(2))
    assert set(first) == {0, 2} and first != second


@torch.no_grad()
def test_layers_that_dynamo_leaves_to_pytorch():
    model, x = nn.LSTM(3, 4, batch_first=True), torch.randn(2, 3, 3)
    assert_same(theirs(from_exported(export(model, (x,)))(ours(x))[0]), model(x)[0])


@torch.no_grad()
def test_c_runs_it(tmp_path):
    model, x = nn.Sequential(nn.Linear(2, 4), nn.GELU(), nn.LayerNorm(4)), torch.randn(3, 2)
    program = export(model, (x[:2].clone(),), dynamic_shapes=({0: Dim("n")},))
    from_exported(program).save(tmp_path / "f.krg")
    env = os.environ | {"KEYRAIL_PLUGIN_PATH": str(Path(kr.__file__).parent / "lib/plugins")}
    command = ["examples/run_graph", tmp_path / "f.krg", *map(str, x.flatten().tolist())]
    printed = subprocess.check_output(command, env=env).split()
    assert_same(torch.tensor(list(map(float, printed))), model(x).flatten())


def test_refusals():
    with pytest.raises(TypeError, match="not Linear"):
        from_exported(nn.Linear(2, 2))
    with pytest.raises(UnsupportedError, match=r"no torch\.float8_e5m2fnuz"):
        from_exported(export(Calling(lambda x: x.to(torch.float8_e5m2fnuz)), (torch.ones(2),)))
    branch = Calling(lambda x: torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,)))
    with pytest.raises(UnsupportedError, match=r"higher_order\.cond"):
        from_exported(export(branch, (torch.ones(2),)))
