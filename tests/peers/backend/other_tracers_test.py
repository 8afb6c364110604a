"""What Keyrail teaches PyTorch's tracer applies only while that traces for Keyrail."""

import pytest
import torch
from comparing import assert_same, compiled
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import keyrail as kr
import keyrail.torch


def alignments(x, targets):
    return torch._ctc_loss(x, targets, [5], [2])


def test_fake_tensors_do_not_get_keyrails_shapes():
    """Keyrail's rule leaves the second result empty."""
    inputs = torch.randn(5, 1, 4).log_softmax(2), torch.tensor([[1, 2]])
    assert_same(compiled(lambda *x: alignments(*x)[0])(*inputs), alignments(*inputs)[0])
    with FakeTensorMode() as mode, pytest.raises(DynamicOutputShapeException):
        alignments(*map(mode.from_tensor, inputs))
    assert_same(torch.compile(alignments, backend="aot_eager")(*inputs), alignments(*inputs))


def test_make_fx_gets_pytorchs_own_composite():
    def loss(x, targets):
        return torch.ctc_loss(x, targets, [5], [2])

    with torch._dispatch.python.enable_python_dispatcher():
        graph = make_fx(loss)(torch.randn(5, 1, 4), torch.tensor([[1, 2]])).graph
    assert torch.ops.aten._ctc_loss.default in [node.target for node in graph.nodes]


def test_export_has_the_corrected_rules():
    class Selecting(torch.nn.Module):
        def forward(self, x):
            return x[0].masked_select(x > 0), x.unique_consecutive(dim=-1)

    x = torch.ones(3, 2)
    graph = keyrail.torch.from_exported(torch.export.export(Selecting(), (x,)))
    assert [y.tolist() for y in graph(kr.from_dlpack(x))] == [[1] * 6, [[1]] * 3]
