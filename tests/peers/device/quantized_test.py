"""Quantized models and PyTorch's own quantized operators, with their tensors on a device."""

import copy

import pytest
import torch
from torch import nn

import keyrail as kr
import keyrail.torch


def tied_model():
    model = nn.Sequential(nn.Embedding(10, 32), nn.Linear(32, 32), nn.Linear(32, 10, bias=False))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("bits", [4, 8])
@torch.no_grad()
def test_a_model_is_quantized_before_or_after_it_is_moved(bits, device):
    model, tokens = tied_model(), torch.tensor([[3, 1, 4]])
    moved_first = keyrail.torch.quantize(copy.deepcopy(model).to(device), bits)
    expected = keyrail.torch.quantize(model, bits)(tokens)
    model.to(device)
    assert model[0].weight_codes is model[2].weight_codes
    for each in model, moved_first, torch.compile(model, backend="keyrail", fullgraph=True):
        with kr.no_fallback():
            y = each(tokens.to(device))
        assert y.device == device
        torch.testing.assert_close(y.cpu(), expected, rtol=2e-2, atol=2e-2)
    assert model.to("cpu", torch.bfloat16)[2].weight_scales.equal(
        moved_first[2].weight_scales.cpu()
    )


def test_a_weight_that_is_not_finite_is_named(device):
    model = tied_model().to(device)
    model[1].weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"1\.weight"):
        keyrail.torch.quantize(model)
    assert type(model[0]) is nn.Embedding


def test_pytorchs_operators_stay_on_the_device(device):
    def f(x, values, factors):
        packed = torch._convert_weight_to_int4pack_for_cpu(values, 2)
        codes = torch.ops.quantized_decomposed.quantize_per_tensor(x, 0.1, 0, -8, 7, torch.int8)
        return (
            packed,
            torch._weight_int4pack_mm_for_cpu(x, packed, 32, factors),
            torch._weight_int8pack_mm(x, codes, x[:, 0].contiguous()),
            torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -8, 7),
        )

    args = torch.randn(3, 64), torch.randint(16, (48, 64), dtype=torch.int32), torch.rand(2, 48, 2)
    with kr.no_fallback():
        found = f(*(x.to(device) for x in args))
    torch.testing.assert_close([x.cpu() for x in found], f(*args), rtol=1e-2, atol=1e-2)
