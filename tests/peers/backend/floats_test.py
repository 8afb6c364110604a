"""A program in float32 runs on a device that has no float64."""

import pytest
import torch
from comparing import assert_same, compiled

import keyrail as kr

PROGRAMS = {
    "whole range": lambda x, rate: x * torch.arange(0.0, x.shape[0]),
    "range in steps": lambda x, rate: x * torch.arange(0, x.shape[0] / 4, 0.25),
    "logspace": lambda x, rate: x * torch.logspace(0, 1, x.shape[0]),
    "argument": lambda x, rate: x * (1 - rate**2),
    "from sizes": lambda x, rate: x * x.shape[0] ** -0.5,
    "from data": lambda x, rate: x / (x.sum().item() / 3 + 1),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_float64_is_needed(name):
    program = compiled(PROGRAMS[name], "mtia", fullgraph=True, dynamic=True)
    for x, rate in (torch.rand(5), 0.3), (torch.rand(8), 0.9):
        with kr.no_fallback():
            assert_same(program(x, rate), PROGRAMS[name](x, rate))


def test_a_python_float_keeps_its_precision_and_its_gradient():
    def program(x, beta):
        return x * (1 / (1 - beta))

    x, beta = torch.ones(2, requires_grad=True), 1 - 1e-9
    with kr.no_fallback():
        compiled(program, "mtia", dynamic=True)(x, beta).sum().backward()
    assert x.grad.tolist() == pytest.approx([1e9, 1e9], rel=1e-6)


def test_a_0d_float64_joins_other_tensors_on_the_device():
    def program(x, s):
        return torch.stack([s * 2, x.sum()]), s + 1, s.expand(3) @ x, x.add_(s)

    s = torch.tensor(0.1, dtype=torch.float64)
    ours, theirs = (f(torch.ones(3).double(), s) for f in (compiled(program, "mtia"), program))
    assert_same(ours, theirs)


def test_a_whole_range_needs_one_graph_for_all_sizes():
    graphs = []
    program = compiled(PROGRAMS["whole range"], graphs=graphs, dynamic=True)
    assert [program(torch.ones(n), 0).tolist() for n in (2, 3)] == [[0, 1], [0, 1, 2]]
    assert len(graphs) == 1
