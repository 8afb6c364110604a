"""Products, convolution and attention at sizes that reach their tiled and streamed kernels."""

import numpy as np
import pytest

import keyrail as kr


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def launches():
    return kr.device_stats("opencl")["generated_launches"]


def check(function, *arrays, most_launches=1, tolerance=3e-6):
    """Compares with the CPU in float64, relative to the largest result."""
    operands = [kr.asarray(array, device="opencl") for array in arrays]
    before = launches()
    with kr.no_fallback():
        found = function(*operands)
    assert launches() - before <= most_launches
    wanted = function(*(kr.asarray(a.astype(float) if a.dtype.kind == "f" else a) for a in arrays))
    pairs = zip(found, wanted, strict=True) if isinstance(found, tuple) else [(found, wanted)]
    for x, y in pairs:
        largest = np.nanmax(np.abs(y.numpy()))
        np.testing.assert_allclose(x.numpy(), y.numpy(), rtol=0, atol=tolerance * largest)


@pytest.mark.parametrize(
    ("rows", "depth", "cols"), [(1, 2500, 77), (3, 100, 1100), (70, 1540, 45), (301, 28, 270)]
)
def test_linear(rows, depth, cols):
    operands = numbers(rows, depth), numbers(cols, depth), numbers(cols)
    check(kr.ops.linear, *operands, most_launches=2 if depth > 2000 else 1)


def test_batches_that_broadcast_with_a_transposed_left_operand():
    check(lambda a, b: a.mT @ b, numbers(2, 1, 259, 37), numbers(3, 259, 52))


def test_a_vector_times_a_matrix_and_the_reverse():
    check(kr.matmul, numbers(300), numbers(300, 601))
    check(lambda a, b: a.mT @ b, numbers(300, 601), numbers(300))


def test_half_precision_sums_in_float32():
    check(kr.matmul, numbers(33, 704, dtype="e"), numbers(704, 40, dtype="e"), tolerance=5e-4)


def test_float64():
    check(kr.ops.linear, numbers(33, 270, dtype="d"), numbers(41, 270, dtype="d"), tolerance=1e-14)


def test_a_very_long_sum_keeps_its_digits():
    x = np.abs(numbers(3_000_001))
    check(kr.matmul, x, x, most_launches=2, tolerance=1e-6)


CONVOLUTIONS = {
    "same size": ((2, 31, 13, 11), (20, 31, 3, 3), {"padding": [1]}),
    "strided groups": (
        (2, 12, 23, 19),
        (22, 6, 3, 2),
        {"stride": [2, 3], "padding": [2, 0, 1, 3], "dilation": [2, 1], "groups": 2},
    ),
    "depthwise": ((2, 9, 30, 27), (9, 1, 3, 3), {"padding": [1], "groups": 9}),
}


@pytest.mark.parametrize(("images", "weight", "options"), CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_convolution(images, weight, options):
    operands = numbers(*images), numbers(*weight), numbers(weight[0])
    check(lambda *given: kr.ops.conv2d(*given, **options), *operands)


@pytest.mark.parametrize(
    ("rows", "bits", "group"), [(1, 4, 32), (2, 8, 96), (19, 4, 32), (19, 8, 6)]
)
def test_quantized_linear(rows, bits, group):
    codes, scales = kr.ops.quantize(kr.asarray(numbers(131, 288)), bits, group)

    def product(x, codes, scales, offsets):
        return kr.ops.quantized_linear(
            x, codes, scales.astype(kr.float16), bits, offsets.astype(kr.float32)
        )

    operands = numbers(rows, 288), codes.numpy(), scales.numpy(), numbers(*scales.shape)
    check(product, *operands, most_launches=3)


@pytest.mark.parametrize("bits", [4, 8])
def test_dequantize(bits):
    codes, scales = kr.ops.quantize(kr.asarray(numbers(131, 288)), bits)
    with kr.no_fallback():
        found = kr.ops.dequantize(codes.to("opencl"), scales.to("opencl"), bits)
    np.testing.assert_array_equal(found.numpy(), kr.ops.dequantize(codes, scales, bits).numpy())


def test_causal_attention_of_grouped_heads_passes_on_a_hidden_nan():
    value = numbers(2, 150, 72)
    value[1, 149, 70] = np.nan

    def attend(*given):
        return kr.ops.attention_with_log_totals(*given, is_causal=True, enable_gqa=True)

    check(attend, numbers(4, 141, 20), numbers(2, 150, 20), value)


def test_attention_with_a_mask_that_blinds_a_query():
    mask = numbers(70, 133) > 0
    mask[5] = False
    mask[6, :100] = False

    def attend(query, key, value, mask, bias):
        return kr.ops.scaled_dot_product_attention(query, key, value, mask, bias=bias)

    check(attend, numbers(2, 70, 33), numbers(133, 33), numbers(133, 9), mask, numbers(2, 1, 133))


@pytest.mark.parametrize(("heads", "keys", "most_launches"), [(3, 333, 1), (1, 2100, 2)])
def test_one_query(heads, keys, most_launches):
    operands = numbers(heads, 1, 68), numbers(heads, keys, 68), numbers(heads, keys, 300)
    check(kr.ops.attention_with_log_totals, *operands, most_launches=most_launches)


def check_epilogue(function, *arrays):
    """A compiled graph makes one launch, and gives eager's bits."""
    operands = [kr.asarray(array, device="opencl") for array in arrays]
    graph = kr.make_graph(function)(*operands)
    before = launches()
    found = graph(*operands)
    assert launches() - before == 1
    np.testing.assert_array_equal(found.numpy(), function(*operands).numpy())


def test_a_convolution_takes_its_batch_norm_residual_and_activation():
    def block(x, weight, mean, variance, residual):
        y = kr.ops.conv2d(x, weight, mean, padding=[1], groups=2)
        return kr.ops.relu(kr.ops.batch_norm(y, mean, variance, variance, mean) + residual)

    statistics = numbers(20), np.exp(numbers(20))
    images = numbers(2, 12, 13, 11)
    check_epilogue(block, images, numbers(20, 6, 3, 3), *statistics, numbers(2, 20, 13, 11))


def test_an_epilogue_rounds_as_its_calls_do():
    def layer(x, weight, gate):
        return (kr.ops.gelu(x @ weight).mT * gate).astype(kr.float32) > 0.25

    check_epilogue(layer, *(numbers(*shape, dtype="e") for shape in [(33, 704), (704, 40), (33,)]))
