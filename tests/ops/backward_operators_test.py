"""The CPU's kernels for gradients at sizes that reach their tiles, and attention's memory."""

import numpy as np
import pytest
from tests.ops.references import REFERENCES

import keyrail as kr
from keyrail import nn, ops

OPTIONS = dict.fromkeys(["scale", "fill", "bias"]) | {"safe_softmax": True}
OPTIONS |= dict.fromkeys(["add_fill", "enable_gqa"], False)


def normal(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def as_list(results):
    return list(results) if isinstance(results, list | tuple) else [results]


def run(name, args, options, threads):
    def given(x):
        return kr.asarray(x) if isinstance(x, np.ndarray) else x

    before = kr.get_num_threads()
    kr.set_num_threads(threads)
    try:
        results = ops[name](*map(given, args), **{k: given(v) for k, v in options.items()})
    finally:
        kr.set_num_threads(before)
    return [x.numpy() for x in as_list(results)]


def check(name, *args, expected=None, **options):
    """Against the reference, and with the same bits for any number of threads."""
    if expected is None:
        with np.errstate(all="ignore"):
            expected = REFERENCES[name](*args, **options)
    results = run(name, args, options, 1)
    for found, again, wanted in zip(
        results, run(name, args, options, 3), as_list(expected), strict=True
    ):
        size = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        np.testing.assert_allclose(found, wanted, 0, size * 100 * np.finfo(found.dtype).eps)
        np.testing.assert_array_equal(found, again)
    return results


def decomposed(name, *args, **options):
    op = ops[name]
    given = [*args, *(options[each] for each in op.parameters[len(args) :])]
    given = [kr.asarray(x) if isinstance(x, np.ndarray) else x for x in given]
    return [x.numpy() for x in ops.ops.decompose(op, given)]


# The input's shape, the weight's, and the stride, padding and dilation.
CONVOLUTIONS = [
    ((5, 40, 13, 11), (70, 40, 3, 3), [1], [1], [1]),
    ((9, 32, 14, 17), (33, 32, 3, 3), [1], [0, 2, 1, 1], [1]),
    ((9, 140, 3, 3), (150, 140, 3, 3), [1], [1], [1]),
    ((9, 48, 9, 8), (80, 48, 3, 3), [2], [1], [1]),
    ((3, 3, 41, 37), (20, 3, 7, 7), [2], [3], [1]),
    ((8, 64, 6, 6), (34, 64, 1, 1), [2], [0], [1]),
    ((2, 52, 11, 12), (36, 26, 3, 2), [3, 2], [4, 0, 1, 2], [2, 4]),
    ((4, 19, 16, 15), (19, 1, 5, 3), [1, 2], [2], [1]),
    ((25, 1100), (9, 25, 4), [2], [3], [3]),
    ((2, 24, 4, 5, 6), (17, 24, 2, 3, 3), [1, 2, 1], [1], [1]),
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("case", CONVOLUTIONS, ids=str)
def test_a_convolution_and_its_gradients(rng, case, dtype):
    shape, filters, stride, padding, dilation = case
    rank = len(filters) - 2
    x, weight = (normal(rng, *each).astype(dtype) for each in (shape, filters))
    groups, bias = shape[-rank - 1] // filters[1], normal(rng, filters[0]).astype(dtype)
    args = x[..., ::-1], weight, bias, stride, padding, dilation, groups
    [y] = check(f"conv{rank}d", *args)
    args = x, y[..., ::-1], list(filters), stride, padding, dilation, groups
    check("conv_weight_gradient", *args, expected=decomposed("conv_weight_gradient", *args))
    bias, extra = normal(rng, shape[-rank - 1]).astype(dtype), [step - 1 for step in stride]
    args = y[..., ::-1], weight, bias, stride, padding, extra, groups, dilation
    check("conv_transpose", *args, expected=decomposed("conv_transpose", *args))


@pytest.mark.parametrize("junk", [np.nan, np.inf])
@pytest.mark.parametrize("side", [4, 16])
@pytest.mark.parametrize("spoiled", range(3))
def test_a_convolution_spreads_what_is_not_finite_as_its_decomposition_does(spoiled, side, junk):
    rng = np.random.default_rng(0)
    x, gradient = normal(rng, 2, 8, 32, side, side)
    weight, settings = normal(rng, 32, 32, 3, 3), ([1], [1])
    (x, weight, gradient)[spoiled][1, 2, 0, 0] = junk
    for name, args in {
        "conv2d": (x, weight, None, *settings, [1], 1),
        "conv_transpose": (gradient, weight, None, *settings, [0], 1, [1]),
        "conv_weight_gradient": (x, gradient, [32, 32, 3, 3], *settings, [1], 1),
    }.items():
        check(name, *args, expected=decomposed(name, *args))


def masks(rng, queries, keys):
    seen = rng.random((2, 1, queries, keys)) < 0.7
    seen[0, :, :, keys // 2 :] = seen[1, :, 3] = False
    padding = np.arange(keys) < np.reshape([keys - 20, 9], (2, 1, 1, 1))
    least = np.finfo(np.float32).min
    return [
        None,
        seen,
        padding,
        np.where(np.tri(queries, keys), 0, -np.inf).astype(np.float32),
        np.where(padding, normal(rng, 4, queries, keys), least),
    ]


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "sizes", [(150, 150, 32, 32, 4), (70, 133, 20, 7, 2), (200, 90, 80, 16, 1)]
)
def test_attention_and_its_gradient(rng, sizes, is_causal):
    queries, keys, width, value_width, groups = sizes
    query = normal(rng, 2, queries, 4, width).swapaxes(1, 2)
    key, value = (normal(rng, 2, keys, groups, n).swapaxes(1, 2) for n in (width, value_width))
    gradient, options = normal(rng, 2, 4, queries, value_width), OPTIONS | {"enable_gqa": True}
    for mask in masks(rng, queries, keys):
        args = query, key, value, mask, is_causal
        y, logs = check("attention_with_log_totals", *args, **options)
        check("scaled_dot_product_attention", *args, expected=y, **options)
        found = check("attention_gradient", gradient, None, None, *args, **options)
        check("attention_gradient", gradient, y, logs, *args, expected=found, **options)


@pytest.mark.parametrize("add_fill", [False, True])
@pytest.mark.parametrize("fill", [None, -3.0, float(np.finfo(np.float32).min)])
@pytest.mark.parametrize("junk", [0.0, np.nan, np.inf])
def test_attention_hides_scores_as_its_decomposition_does(junk, fill, add_fill):
    rng = np.random.default_rng(0)
    options = OPTIONS | {"fill": fill, "add_fill": add_fill}
    seen = rng.random((70, 70)) < 0.5
    seen[5] = seen[:, 60:] = False
    for spoiled in range(5):
        operands = [*normal(rng, 4, 70, 8), normal(rng, 70, 70)]
        operands[spoiled][-1 if spoiled in (2, 3) else 2, -1] = junk
        for hiding in (None, True), (seen, False), (seen, True), (operands[4], True):
            args = *operands[1:4], *hiding
            for name, given in {
                "scaled_dot_product_attention": args,
                "attention_gradient": (operands[0], None, None, *args),
            }.items():
                check(name, *given, expected=decomposed(name, *given, **options), **options)


@pytest.mark.parametrize("junk", [np.nan, np.inf])
@pytest.mark.parametrize("form", ["mask", "mask with an added fill", "bias"])
def test_is_causal_hides_junk_only_where_the_fill_replaces_it(form, junk):
    rng = np.random.default_rng(0)
    gradient, *operands = normal(rng, 4, 40, 8)
    added = normal(rng, 40, 40)
    added[2, 30] = junk
    mask, bias = (None, added) if form == "bias" else (added, None)
    options = OPTIONS | {"add_fill": "fill" in form, "bias": bias}
    kept = run("attention_with_log_totals", (*operands, mask, True), options, 1)
    for given in kept, (None, None):
        args = gradient, *given, *operands, mask, True
        expected = decomposed("attention_gradient", *args, **options)
        found = check("attention_gradient", *args, expected=expected, **options)
        assert np.isfinite(found[0]).all() == (form == "mask")


def test_the_gradients_of_some_keys_need_only_those_keys():
    gradient, *operands = kr.asarray(normal(np.random.default_rng(0), 4, 2, 40, 8))
    query, key, value = operands
    kept = ops.attention_with_log_totals(*operands)
    whole = ops.attention_gradient(gradient, None, None, *operands)
    part = ops.attention_gradient(gradient, *kept, query, key[:, 25:], value[:, 25:])
    for found, expected in zip(part[1:], whole[1:], strict=True):
        np.testing.assert_allclose(found.numpy(), expected[:, 25:].numpy(), atol=1e-5)


def test_a_decomposition_in_blocks_gives_what_the_kernel_does():
    rng = np.random.default_rng(0)
    gradient, query = normal(rng, 2, 4, 2100, 4)
    key, value = normal(rng, 2, 2, 2100, 4)
    args = query, key, value, rng.random((2100, 2100)) < 0.9, True
    options = OPTIONS | {"enable_gqa": True}
    for name, given in {
        "attention_with_log_totals": args,
        "attention_gradient": (gradient, None, None, *args),
    }.items():
        check(name, *given, expected=decomposed(name, *given, **options), **options)


def attention_gradients(query, key, value, mask):
    def loss(*operands):
        return nn.scaled_dot_product_attention(
            *operands, mask, is_causal=mask is None, enable_gqa=True
        ).sum()

    return kr.grad(loss, (0, 1, 2))(query, key, value)


@pytest.mark.parametrize("device", ["cpu", "mtia", "cuda"])
@pytest.mark.parametrize("is_masked", [False, True])
def test_the_memory_of_attentions_gradient_is_estimated_as_linear(device, is_masked):
    def peak(tokens):
        with kr.fake_mode():
            query, key, value = (kr.empty((1, n, tokens, 128), kr.float32) for n in (32, 8, 8))
            mask = kr.empty((1, 1, 1, tokens), kr.bool) if is_masked else None
        return kr.estimate(attention_gradients, device)(query, key, value, mask).peak_bytes

    longer = peak(32_000)
    assert longer < 2.2 * peak(16_000)
    assert longer < (3e9 if device == "cpu" else 8e9)


def test_the_gradient_of_attention_stores_no_scores():
    query, key, value = kr.asarray(normal(np.random.default_rng(0), 3, 2, 3000, 16))
    kr.reset_peak_memory("cpu")
    before = kr.memory_stats("cpu")["peak_bytes"]
    attention_gradients(query, key, value, None)
    assert kr.memory_stats("cpu")["peak_bytes"] - before < 20 * query.nbytes


@pytest.mark.parametrize("junk", [1.0, np.nan, np.inf])
def test_the_gradients_of_the_norms(rng, junk):
    gradient, x = normal(rng, 2, 5, 12, 30, 41)
    x += 10
    x[1, 2, 3, 4] = junk
    channels, row = normal(rng, 12), normal(rng, 41)
    check("layer_norm_gradient", gradient, x, row, 1e-5, None, None)
    check("rms_norm_gradient", gradient, x, row, None)
    check("group_norm_gradient", gradient, x, 3, channels, 1e-5, None, None)
    check("batch_norm_gradient", gradient, x, channels, 1e-5, None, None)


def test_a_line_of_one_element_has_no_gradient(rng):
    gradient, x = kr.asarray(normal(rng, 2, 50, 1))
    assert not ops.layer_norm_gradient(gradient, x, x[0])[0].any()


@pytest.mark.parametrize("junk", [1.0, np.nan, -np.inf])
@pytest.mark.parametrize("stride", [1, 2])
def test_max_pooling_and_its_gradient(rng, stride, junk):
    x = np.round(normal(rng, 3, 20, 21, 45))  # With many ties.
    x[1, 2, :5, -5:] = junk
    args = x, [3, 2], [stride], [1], [1, 2], True
    check("max_pool2d", *args)
    [places] = run("max_pool2d_indices", args, {}, 3)
    np.testing.assert_array_equal(places, REFERENCES["max_pool2d_indices"](*args))
    check("max_pool_gradient", normal(rng, 3, *places.shape[2:]), places[0, :3], [21, 45])


LAYERS = {
    "attention_gradient": lambda x: nn.scaled_dot_product_attention(x, x, x),
    "avg_pool2d_gradient": lambda x: nn.avg_pool2d(x, 2),
    "batch_norm_gradient": lambda x: ops.batch_norm_training(x, weight=x[0, :, 0, 0])[0],
    "group_norm_gradient": lambda x: nn.group_norm(x, 2, x[0, :, 0, 0], x[1, :, 0, 0]),
    "layer_norm_gradient": lambda x: ops.layer_norm(x, x[0, 0, 0], x[1, 0, 0]),
    "max_pool_gradient": lambda x: nn.max_pool2d(x, 2),
    "rms_norm_gradient": lambda x: ops.rms_norm(x, x[0, 0, 0]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_one_call_gives_all_of_a_layers_gradients_and_needs_no_result(name):
    x = kr.asarray(normal(np.random.default_rng(0), 2, 4, 6, 8))
    graph = kr.make_graph(kr.grad(lambda x: LAYERS[name](x).add_(1).sum()))(x)
    assert [node.op.name for node in graph.nodes].count(name) == 1
