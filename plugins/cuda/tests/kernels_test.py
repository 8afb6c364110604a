"""Models, and the kernels that differ on CUDA, by its shuffles and its conversions of float16."""

import numpy as np
import pytest
from examples.tests import tiny_gpt2 as tiny
from plugins.cuda.bundle.models import resnet18
from plugins.cuda.tests.stand_in import counted, numbers, on_gpu

import keyrail as kr


@pytest.fixture(autouse=True)
def with_no_fallback():
    with kr.no_fallback():
        yield


def test_gpt2():
    weights, prompt = tiny.random_weights(), [5, 200, 17, 90]
    tokens = list(tiny.model("cuda:1").generate(prompt, 12))
    assert tokens == tiny.reference_generate(weights, prompt, 12)


def test_resnet18():
    images = kr.asarray(numbers(2, 3, 40, 40) / 9)
    ours, expected = (resnet18(x, width=4, classes=10) for x in (images.to("cuda"), images))
    np.testing.assert_allclose(ours.numpy(), expected.numpy(), rtol=1e-4, atol=1e-4)


def test_every_float16_converts_as_on_the_cpu():
    halves = kr.arange(1 << 16).astype(kr.uint16).view(kr.float16)
    for x, dtype in [(halves, kr.float32), (halves.astype(kr.float32) * 1.0007, kr.float16)]:
        ours, expected = x.to("cuda").astype(dtype).numpy(), x.astype(dtype).numpy()
        np.testing.assert_array_equal(ours, expected)
        np.testing.assert_array_equal(np.signbit(ours), np.signbit(expected))


# Teams of a few lanes, of a warp and of several; interleaved teams; and rows that groups share.
ROWS = [((9, 5), 1), ((3, 100), 1), ((2, 3000), 1), ((300, 7), 0), ((700, 40), 0), ((1, 50257), 1)]


@pytest.mark.parametrize("name", ["sum", "max", "argmin"])
@pytest.mark.parametrize(("shape", "axis"), ROWS)
def test_reductions(name, shape, axis):
    x = numbers(*shape)
    np.testing.assert_array_equal(getattr(on_gpu(x), name)(axis).numpy(), getattr(x, name)(axis))


@pytest.mark.parametrize("dtype", [np.int64, np.complex128])
def test_values_of_several_words_are_shuffled(dtype):
    x = numbers(3, 500, dtype=dtype) * (2**40 + 1 if dtype == np.int64 else 1 / 8 + 2j)
    np.testing.assert_array_equal(on_gpu(x).sum(1).numpy(), x.sum(1))


def test_a_search_finds_the_first_extreme_or_nan():
    x = numbers(8, 4099)
    x[1, [77, 3000]], x[2], x[3, -1] = np.nan, -np.inf, 10
    np.testing.assert_array_equal(on_gpu(x).argmax(1).numpy(), x.argmax(1))


@pytest.mark.parametrize("layer", [kr.nn.softmax, kr.nn.layer_norm])
@pytest.mark.parametrize("shape", [(5, 33), (24, 768), (1, 50257)])
def test_layers(layer, shape):
    x = numbers(*shape) / 3
    np.testing.assert_allclose(layer(on_gpu(x)).numpy(), layer(kr.asarray(x)).numpy(), 1e-5, 1e-6)


@pytest.mark.parametrize("shape", [(7, 20), (3, 700), (1, 40_000)])
def test_scans(shape):
    x = numbers(*shape, dtype=np.int16)
    np.testing.assert_array_equal(on_gpu(x).cumsum(1).numpy(), x.cumsum(1), strict=True)


def test_a_graph_is_fused():
    def function(x):
        return (x * x - x).sum(1) * 2

    x = numbers(64, 512)
    graph = kr.make_graph(function)(on_gpu(x))
    with counted() as counts:
        np.testing.assert_array_equal(graph(on_gpu(x)).numpy(), function(x))
    assert counts["generated_launches"] == 1
