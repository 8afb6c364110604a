"""What kr.nn's functions check before they reach their operators."""

import pytest

import keyrail as kr

IMAGES, FILTERS = kr.ones((1, 2, 5, 5)), kr.ones((3, 2, 2, 3))


def test_same_padding_puts_the_odd_row_last():
    y = kr.nn.conv2d(IMAGES, FILTERS, padding="same")
    assert y[0, 0].tolist() == [[8, 12, 12, 12, 8]] * 4 + [[4, 6, 6, 6, 4]]


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("conv2d.*'full'", lambda: kr.nn.conv2d(IMAGES, FILTERS, padding="full")),
        ("conv2d.*stride", lambda: kr.nn.conv2d(IMAGES, FILTERS, stride=2, padding="same")),
        (r"rms_norm.*\(2, 5\)", lambda: kr.nn.rms_norm(IMAGES, (2, 5))),
        (r"rms_norm.*\(25,\)", lambda: kr.nn.rms_norm(IMAGES, (5, 5), kr.ones(25))),
        ("batch_norm.*running_mean", lambda: kr.nn.batch_norm(IMAGES, None, None)),
        (r"batch_norm.*\(1, 2\)", lambda: kr.nn.batch_norm([[1, 2]], None, None, training=True)),
    ],
)
def test_bad_arguments(message, call):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    ("variance", "weight"),
    [
        (kr.ones(3), None),
        (kr.ones(2, dtype=kr.int64), None),
        (kr.broadcast_to(kr.ones(1), (2,)), None),
        (kr.ones(2), kr.ones(3)),
    ],
)
def test_a_refused_batch_norm_writes_nothing(variance, weight):
    mean = kr.zeros(2)
    with pytest.raises((ValueError, TypeError), match="batch_norm"):
        kr.nn.batch_norm(IMAGES, mean, variance, weight, training=True)
    assert mean.tolist() == [0, 0]


@pytest.mark.parametrize(("norm_type", "expected"), [(2, [3, 4]), (0, [300, 400])])
def test_max_norm_does_not_overflow_a_half_table(norm_type, expected):
    table = kr.asarray([[300, 400], [600, 800]], kr.float16)
    bags = kr.nn.embedding_bag(kr.asarray([[0]]), table, max_norm=5, norm_type=norm_type)
    assert bags.tolist() == [expected] and table.tolist() == [expected, [600, 800]]


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"attn_mask": kr.eye(6, k=1) > 0}])
def test_attention_drops_the_weights_that_dropout_would(options):
    query, key, value = kr.random.default_rng(0).standard_normal((3, 2, 6, 4))
    attend, rng = kr.nn.scaled_dot_product_attention, kr.random.default_rng
    weights = attend(query, key, kr.eye(6), **options)
    actual = attend(query, key, value, dropout_p=0.4, generator=rng(1), **options)
    assert kr.allclose(actual, kr.nn.dropout(weights, 0.4, generator=rng(1)) @ value)
    with pytest.raises(TypeError, match="generator"):
        attend(query, key, value, dropout_p=0.4)


def test_batch_norm_finds_the_variance_of_halves_in_float32():
    x = kr.asarray([[-1000], [1000]], kr.float16)
    assert kr.nn.batch_norm(x, None, None, training=True).tolist() == [[-1], [1]]


@pytest.mark.parametrize("device", ["cpu", "mtia"])
def test_a_constant_group_gives_its_weight_no_gradient(device):
    x = kr.full((4, 6, 25), 123456.7, kr.float32, device=device)
    gradient = kr.grad(lambda weight: kr.nn.group_norm(x, 2, weight).sum())(x[0, :, 0])
    assert gradient.tolist() == [0] * 6
