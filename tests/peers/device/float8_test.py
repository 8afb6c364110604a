"""float8 tensors on a device."""

import pytest
import torch

import keyrail as kr
import keyrail.torch

each_float8 = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)


def bits(x):
    return x.cpu().view(torch.uint8).tolist()


@each_float8
def test_casts_are_pytorchs(device, dtype):
    x = torch.tensor([0.3, -464, 465, 61440, -1e9, torch.inf])
    narrow = x.to(device).to(dtype)
    assert bits(narrow) == bits(x.to(device, dtype)) == bits(x.to(dtype))
    assert narrow.float().tolist()[:2] == x.to(dtype).float().tolist()[:2]
    assert bits(narrow.abs()) == bits(x.to(dtype).abs())


@each_float8
def test_memory_is_shared(device, dtype):
    x = torch.ones(2, 3).to(device, dtype)
    ours = keyrail.torch.to_keyrail(x)
    ours[1] = 0.5
    assert f"torch.{ours.dtype}" == str(dtype) == str(keyrail.torch.to_torch(ours).dtype)
    assert x.cpu().tolist() == [[1] * 3, [0.5] * 3]


@each_float8
def test_scaled_mm_stays_in_keyrail(dtype):
    x, w = torch.randint(-8, 9, (2, 16, 32)).to(dtype)
    args = x, w.t(), torch.full((16, 1), 0.5), torch.full((1, 16), 4.0)
    placed = [each.to(keyrail.torch.device("cpu")) for each in args]
    with kr.no_fallback():
        ours = torch._scaled_mm(*placed, out_dtype=torch.float32)
    assert ours.tolist() == torch._scaled_mm(*args, out_dtype=torch.float32).tolist()
