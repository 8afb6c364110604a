"""Convolutions, adaptive pooling and `interpolate` reach a device whole, forward and backward."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from comparing import DEVICES, assert_same, compiled, twin, with_gradients

import keyrail as kr
import keyrail.torch

W1, W2, W3 = (torch.arange(4 * 3**n).cos().reshape(2, 2, *[3] * n) for n in (1, 2, 3))
UPSAMPLE = torch.nn.Upsample(scale_factor=2)


def images(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def resizes(x):
    return [
        UPSAMPLE(x),
        F.interpolate(x[:, :, 0], 9, mode="linear", align_corners=True),
        F.interpolate(x, scale_factor=(1.5, 0.7), mode="bilinear"),
        F.interpolate(x, (4, 11), mode="bicubic"),
        F.interpolate(x, scale_factor=1.7, mode="nearest-exact", recompute_scale_factor=True),
        F.interpolate(x[None], 3, mode="trilinear"),
    ]


def layers(x):
    return [
        F.conv1d(x[:, :, 0], W1, stride=2),
        F.conv3d(x[:, :, None], W3, padding=1),
        F.conv_transpose2d(x, W2, stride=2, output_padding=1),
        F.adaptive_avg_pool2d(x, 3),
        F.adaptive_max_pool2d(x, 3),
    ]


def calls_in(graph):
    return Counter(node.op.name for node in graph.nodes)


def assert_like_eager(fast, f, shape):
    x, y = (twin(images(*shape), requires_grad=True) for _ in range(2))
    assert_same(with_gradients(fast(x), [x]), with_gradients(f(y), [y]))


def test_layers_stay_whole_at_any_size():
    graphs = []
    fast = compiled(layers, "mtia", graphs, dynamic=True, fullgraph=True)
    for shape in (4, 2, 5, 7), (5, 2, 8, 6):
        assert_like_eager(fast, layers, shape)
    forward, backward = map(calls_in, graphs)
    whole = ["conv1d", "conv3d", "conv_transpose", "adaptive_avg_pool", "adaptive_max_pool"]
    assert forward >= Counter(whole)
    assert backward >= Counter(conv2d=1, interpolate_gradient=1)
    # The backward graph does not convolve the input again.
    assert [backward[name] for name in whole[:3]] == [0, 0, 2]


@pytest.mark.parametrize("device", DEVICES)
def test_resizing_stays_whole(device):
    graphs = []
    assert_like_eager(compiled(resizes, device, graphs, fullgraph=True), resizes, (3, 2, 5, 7))
    forward, backward = map(calls_in, graphs)
    assert forward["interpolate"] == backward["interpolate_gradient"] == 6


def test_one_graph_resizes_any_size():
    def f(x):
        return UPSAMPLE(x), F.interpolate(x[:, :, 0], 9, mode="linear")

    graphs = []
    fast = compiled(f, graphs=graphs, dynamic=True, fullgraph=True)
    for shape in (3, 2, 5, 7), (4, 2, 8, 6):
        assert_like_eager(fast, f, shape)
    assert len(graphs) == 2


def test_an_exported_program_holds_them_whole():
    class Resize(torch.nn.Module):
        def forward(self, x):
            return resizes(x)

    x = images(3, 2, 5, 7)
    graph = keyrail.torch.from_exported(torch.export.export(Resize(), (x,)))
    assert_same([torch.from_dlpack(y) for y in graph(kr.from_dlpack(x))], resizes(x))
    assert calls_in(graph)["interpolate"] == 6


def test_resizing_keeps_the_order_in_memory_and_the_dtype():
    x = images(2, 3, 5, 7).contiguous(memory_format=torch.channels_last)
    for each in x, (x * 50).abs().to(torch.uint8), x.bfloat16():
        ours, theirs = compiled(lambda x: UPSAMPLE(x))(each), UPSAMPLE(each)
        assert_same(ours, theirs)
        assert ours.stride() == theirs.stride()


def test_resizing_under_a_function_transform():
    slope = torch.func.grad(lambda x: F.interpolate(x, 9, mode="bilinear").sin().sum())
    x = images(1, 2, 5, 7)
    assert_same(compiled(slope, fullgraph=True)(x), slope(x))


def test_resizing_a_constant():
    def f(x):
        return x + F.interpolate(torch.tensor([[[2.0]]]), 3, mode="linear")

    assert_same(compiled(f, fullgraph=True)(images(3)), f(images(3)))
