"""What convolutions, adaptive pooling and interpolation cost, and how the modes see them."""

import numpy as np
import pytest

import keyrail as kr
from keyrail import nn


def data(*shape):
    return kr.asarray(np.random.default_rng(0).normal(size=shape), dtype=kr.float32)


LINE, IMAGE, VOLUME = data(2, 4, 9), data(2, 4, 9, 7), data(2, 4, 9, 7, 6)
W1, W2, W3 = data(4, 4, 3), data(4, 4, 3, 3), data(4, 4, 3, 3, 3)
LAYERS = {
    "conv1d": (lambda x: nn.conv1d(x, W1, stride=2), LINE),
    "conv2d": (lambda x: nn.conv2d(x, W2, stride=2, padding=1), IMAGE),
    "conv3d": (lambda x: nn.conv3d(x, W3, padding="same"), VOLUME),
    "conv_transpose": (lambda x: nn.conv_transpose2d(x, W2, stride=2, padding=1), IMAGE),
    "adaptive_avg_pool": (lambda x: nn.adaptive_avg_pool2d(x, (4, None)), IMAGE),
    "adaptive_max_pool": (lambda x: nn.adaptive_max_pool3d(x, 2), VOLUME),
    "interpolate": (lambda x: nn.interpolate(x, scale_factor=1.5, mode="bicubic"), IMAGE),
}


def gradient_of(f):
    return kr.grad(lambda x: kr.sin(f(x)).sum())


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_stays_whole_and_its_gradient_does_not_run_it_again(name):
    f, x = LAYERS[name]
    assert [node.op.name for node in kr.make_graph(f)(x).nodes] == [name]
    calls = [node.op.name for node in kr.make_graph(gradient_of(f))(x).nodes]
    assert calls.count(name) == 1
    assert not {"gather", "matmul", "unfold"} & set(calls)


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_one_graph_serves_other_sizes(name, decompose):
    f, x = LAYERS[name]
    for g in f, gradient_of(f):
        graph = kr.make_graph(g, "symbolic", decompose=decompose)(x)
        for more in 1, 2, 7:
            other = data(3, 4, *(size + more for size in x.shape[2:]))
            np.testing.assert_allclose(graph(other).numpy(), g(other).numpy(), atol=1e-3)


@pytest.mark.parametrize("name", LAYERS)
def test_the_accelerator_needs_no_fallback(name):
    f, x = LAYERS[name]
    with kr.no_fallback():
        moved = kr.make_graph(gradient_of(f))(x).to("mtia")(x.to("mtia"))
    np.testing.assert_allclose(moved.numpy(), gradient_of(f)(x).numpy(), atol=1e-3)


@pytest.mark.parametrize("name", LAYERS)
def test_autocast_halves_the_convolutions(name):
    f, x = LAYERS[name]
    with kr.autocast(kr.float16):
        assert f(x).dtype == (kr.float16 if name.startswith("conv") else kr.float32)


@pytest.mark.parametrize("f", [nn.conv1d, nn.conv_transpose1d])
def test_a_line_goes_to_the_kernel_of_conv2d_with_no_copy(f):
    x = data(2, 4, 4096)
    report = kr.estimate(lambda x: f(x, W1, padding=1))(x)
    assert report.matrix_flops == 2 * x.size * 4 * 3
    kr.reset_peak_memory("cpu")
    before = kr.memory_stats("cpu")["peak_bytes"]
    y = f(x, W1, padding=1)
    assert y.nbytes <= kr.memory_stats("cpu")["peak_bytes"] - before < 1.5 * y.nbytes


def test_the_nearest_element_keeps_its_dtype():
    labels = kr.asarray([[[2**62 + 1, -3]]])
    assert nn.interpolate(labels, 4).tolist() == [[[2**62 + 1, 2**62 + 1, -3, -3]]]


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("conv1d.*3 dimensions", lambda: nn.conv1d(IMAGE, W2, padding="same")),
        ("conv3d.*'full'", lambda: nn.conv3d(VOLUME, W3, padding="full")),
        ("conv_transpose1d.*3 dimensions", lambda: nn.conv_transpose1d(IMAGE, W2)),
        (r"adaptive_avg_pool2d.*\(1, 2, 3\)", lambda: nn.adaptive_avg_pool2d(VOLUME, (1, 2, 3))),
        ("3 or 4 dimensions", lambda: nn.adaptive_max_pool2d(VOLUME, 2)),
        ("3 or 4 dimensions", lambda: nn.adaptive_max_pool2d(data(3), (None, None))),
        ("'bilinear' does not suit", lambda: nn.interpolate(LINE, 4, mode="bilinear")),
        ("either size or scale_factor", lambda: nn.interpolate(LINE)),
        ("either size or scale_factor", lambda: nn.interpolate(LINE, 4, 2.0)),
        ("align_corners", lambda: nn.interpolate(LINE, 4, align_corners=True)),
        ("scale_factor", lambda: nn.interpolate(LINE, scale_factor=0.0)),
        ("scale_factor", lambda: nn.interpolate(LINE, scale_factor=kr.inf)),
    ],
)
def test_bad_arguments(message, call):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("device", ["cpu", "mtia"])
@pytest.mark.parametrize("stride", [1, 2])
def test_an_infinite_weight_spoils_only_the_gradient_of_what_it_reads(device, stride):
    weight, expected = np.ones((1, 1, 3, 3), np.float32), np.zeros((7, 7))
    weight[0, 0, 0, 0] = np.inf
    for i, j in np.ndindex(4 // stride + 1, 4 // stride + 1):
        expected[i * stride :, j * stride :][:3, :3] += weight[0, 0]
    w, x = kr.asarray(weight, device=device), data(1, 5, 5).to(device)
    gradient = kr.grad(lambda x: nn.conv2d(x, w, None, stride, 1).sum())
    for f in gradient, kr.make_graph(gradient, decompose=True)(x):
        assert f(x).tolist() == [expected[1:-1, 1:-1].tolist()]


@pytest.mark.parametrize("name", ["conv1d", "conv2d", "conv3d", "conv_transpose"])
def test_a_new_trace_of_a_decomposed_convolution_has_its_gradient(name):
    f, x = LAYERS[name]
    again = kr.make_graph(kr.make_graph(f, decompose=True)(x))(x)
    np.testing.assert_allclose(gradient_of(again)(x).numpy(), gradient_of(f)(x).numpy(), atol=1e-3)


def test_the_gradient_of_a_weight_does_not_copy_every_window():
    x, g = data(2, 4, 34, 66, 66), data(2, 6, 32, 64, 64)
    kr.reset_peak_memory("cpu")
    before = kr.memory_stats("cpu")["peak_bytes"]
    found = kr.ops.conv_weight_gradient(x, g, [6, 2, 3, 3, 3], groups=2).numpy()
    assert kr.memory_stats("cpu")["peak_bytes"] - before < 2.1 * (x.nbytes + g.nbytes)
    for i, j, k in np.ndindex(3, 3, 3):
        read = x.numpy()[:, 3, i : i + 32, j : j + 64, k : k + 64]
        expected = (read * g.numpy()[:, 4]).sum(dtype=np.float64)
        assert found[4, 1, i, j, k] == pytest.approx(expected, rel=1e-4, abs=0.05)
