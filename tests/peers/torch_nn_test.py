"""kr.nn takes the arguments of torch.nn.functional, and gives its answers."""

import pytest
import torch
import torch.nn.functional as F

import keyrail as kr

# PyTorch's answer is computed in float64, so these are Keyrail's errors alone.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@pytest.fixture(params=TOLERANCES, ids=str)
def normal(request):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(request.param)


def check(name, *args, reference=None, **kwargs):
    def run(function, convert):
        def each(value):
            return convert(value) if isinstance(value, torch.Tensor) else value

        return function(*map(each, args), **{key: each(value) for key, value in kwargs.items()})

    actual = torch.from_dlpack(run(getattr(kr.nn, name), kr.from_dlpack))
    expected = run(
        reference or getattr(F, name), lambda x: x.double() if x.is_floating_point() else x
    )
    assert actual.dtype == next(x.dtype for x in args if x.is_floating_point())
    tolerance = TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual.double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ["relu", "gelu", "silu", "sigmoid"])
def test_activations(normal, name):
    check(name, 4 * normal(5, 67))


def test_erf_and_approximate_gelu(normal):
    check("erf", 2 * normal(67), reference=torch.erf)
    check("gelu", 4 * normal(67), approximate="tanh")


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax(normal, name, axis):
    check(name, 4 * normal(3, 5, 67), axis)


def test_layer_norm(normal):
    def reference(x, *args, **kwargs):
        return F.layer_norm(x, x.shape[-1:], *args, **kwargs)

    check("layer_norm", normal(2, 5, 67), reference=reference)
    check("layer_norm", normal(67, 5).T, normal(67), normal(67), eps=0.1, reference=reference)


def test_group_norm(normal):
    check("group_norm", normal(2, 6, 67), 3)
    check("group_norm", normal(2, 5, 7, 6).permute(0, 3, 1, 2), 2, normal(6), normal(6), eps=0.1)


@pytest.mark.parametrize("batch", [(), (1,), (2, 9)])
def test_linear(normal, batch):
    check("linear", normal(*batch, 67), normal(35, 67))
    check("linear", normal(*batch, 67), normal(67, 35).T, bias=normal(35))


def test_embedding(normal):
    check("embedding", torch.tensor([[0, 6], [3, 3]]), normal(7, 5))
    check("embedding", torch.tensor([[0, 6], [3, 3]]), normal(7, 5), padding_idx=-1)


def test_embedding_shortens_the_rows_in_use():
    table = torch.randn((7, 5), generator=torch.Generator().manual_seed(0))
    ours, indices = kr.from_dlpack(table.clone()), torch.tensor([[0, 6], [3, 3]])
    actual = kr.nn.embedding(kr.from_dlpack(indices), ours, max_norm=1.5, norm_type=1)
    expected = F.embedding(indices, table, max_norm=1.5, norm_type=1)
    torch.testing.assert_close([*map(torch.from_dlpack, (actual, ours))], [expected, table])


@pytest.mark.parametrize("mask_shape", [(5, 9), (6, 5, 9), (2, 1, 1, 9)])
def test_attention_with_grouped_heads(normal, mask_shape):
    operands = normal(2, 6, 5, 16), normal(2, 2, 9, 16), normal(2, 2, 9, 8)
    check("scaled_dot_product_attention", *operands, normal(*mask_shape), enable_gqa=True)


@pytest.mark.parametrize(("queries", "keys"), [(1, 37), (9, 9), (4, 9), (9, 4), (70, 70)])
def test_attention(normal, queries, keys):
    operands = normal(2, 3, queries, 16), normal(2, 3, keys, 16), normal(2, 3, keys, 8)
    visible = normal(queries, keys) > 0
    visible[0] = False
    masks = [{"attn_mask": visible}, {"attn_mask": normal(3, 1, keys)}, {"is_causal": True}]
    for options in [{}, {"scale": 0.5}, *masks]:
        check("scaled_dot_product_attention", *operands, **options)


@pytest.mark.parametrize("shape", [(67,), (5, 67)])
def test_rms_norm(normal, shape):
    check("rms_norm", normal(2, 5, 67), shape, eps=0.1)
    check("rms_norm", normal(2, 5, 67), shape, normal(*shape))


@pytest.mark.parametrize("shape", [(9, 5), (3, 5, 7), (2, 5, 4, 6)])
@pytest.mark.parametrize("training", [False, True])
def test_batch_norm(normal, shape, training):
    x, running = normal(*shape), [normal(5), normal(5).abs() + 0.5]
    expected = [each.double().clone() for each in running]
    F.batch_norm(x.double(), *expected, training=training, momentum=0.3)
    check("batch_norm", x, *[each.clone() for each in running], normal(5), normal(5), training)
    kr.nn.batch_norm(*map(kr.from_dlpack, (x, *running)), training=training, momentum=0.3)
    tolerance = TOLERANCES[x.dtype]
    actual = [each.double() for each in running]
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    check("batch_norm", x, None, None, training=True)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stride": (2, 3), "padding": (1, 2)},
        {"padding": "same"},
        {"padding": "same", "dilation": (2, 3), "groups": 2},
        {"padding": "valid", "stride": 2, "groups": 6},
    ],
    ids=str,
)
def test_conv2d(normal, options):
    weight = normal(12, 6 // options.get("groups", 1), 3, 4)
    check("conv2d", normal(2, 6, 11, 13), weight, normal(12), **options)
    check("conv2d", normal(11, 13, 6).permute(2, 0, 1), weight, **options)


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("window", [(2,), (3, 2, 1), ((2, 3), (3, 1), (1, 0)), (2, 2, 1)], ids=str)
def test_pooling(normal, window, ceil_mode):
    x = normal(2, 3, 9, 12)
    for dilation in (1, 2):
        options = {"dilation": dilation, "ceil_mode": ceil_mode}
        check("max_pool2d", x, *window, **options)
        _, places = kr.nn.max_pool2d(kr.from_dlpack(x), *window, **options, return_indices=True)
        expected = F.max_pool2d(x.double(), *window, **options, return_indices=True)[1]
        assert places.tolist() == expected.tolist()
    for options in [{}, {"count_include_pad": False}, {"divisor_override": 5}]:
        check("avg_pool2d", x, *window, ceil_mode=ceil_mode, **options)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag(normal, mode):
    indices, table = torch.tensor([1, 2, 4, 5, 4, 3, 2, 6]), normal(7, 5)
    check("embedding_bag", indices.reshape(2, 4), table, mode=mode, padding_idx=-3)
    check("embedding_bag", indices, table, torch.tensor([0, 3, 3, 7]), mode=mode)
    check(
        "embedding_bag", indices, table, torch.tensor([0, 8]), mode=mode, include_last_offset=True
    )
    if mode == "sum":
        check("embedding_bag", indices[None], table, mode=mode, per_sample_weights=normal(1, 8))


@pytest.mark.parametrize("norm_type", [1, 2, float("inf")])
def test_embedding_bag_shortens_the_rows_in_use(norm_type):
    indices, theirs = torch.tensor([[0, 2], [2, 3]]), torch.arange(10.0).reshape(5, 2)
    ours = kr.from_dlpack(theirs.clone())
    actual = kr.nn.embedding_bag(kr.from_dlpack(indices), ours, None, 1.5, norm_type)
    expected = F.embedding_bag(indices, theirs, None, 1.5, norm_type)
    torch.testing.assert_close([*map(torch.from_dlpack, (actual, ours))], [expected, theirs])


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy(normal, reduction, smoothing):
    labels = torch.tensor([[0, 4, -100], [2, 2, 1]])
    options = {"reduction": reduction, "label_smoothing": smoothing}
    for weight in [None, normal(5).abs()]:
        check("cross_entropy", normal(6, 5), labels.ravel(), weight, **options)
        check("cross_entropy", normal(2, 5, 3), labels, weight, **options)
        check("cross_entropy", normal(5), labels[0, 1], weight, **options)
        check("cross_entropy", normal(2, 5, 3), normal(2, 5, 3).softmax(1), weight, **options)
