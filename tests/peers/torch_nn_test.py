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


@pytest.mark.parametrize("batch", [(), (1,), (2, 9)])
def test_linear(normal, batch):
    check("linear", normal(*batch, 67), normal(35, 67))
    check("linear", normal(*batch, 67), normal(67, 35).T, bias=normal(35))


def test_embedding(normal):
    check("embedding", torch.tensor([[0, 6], [3, 3]]), normal(7, 5))


@pytest.mark.parametrize(("queries", "keys"), [(1, 37), (9, 9), (4, 9), (9, 4), (70, 70)])
def test_attention(normal, queries, keys):
    operands = normal(2, 3, queries, 16), normal(2, 3, keys, 16), normal(2, 3, keys, 8)
    visible = normal(queries, keys) > 0
    visible[0] = False
    masks = [{"attn_mask": visible}, {"attn_mask": normal(3, 1, keys)}, {"is_causal": True}]
    for options in [{}, {"scale": 0.5}, *masks]:
        check("scaled_dot_product_attention", *operands, **options)
