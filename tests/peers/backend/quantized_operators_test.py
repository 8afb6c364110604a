"""PyTorch's packed products, and its operators that quantize, against eager PyTorch."""

import os
import subprocess
import sys

import pytest
import torch
from comparing import DEVICES, assert_same, compiled, with_gradients, without_dynamo

import keyrail as kr
from keyrail.torch import from_exported
from keyrail.torch._program import Program

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed
FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def lowered(function, *args, device="cpu", graphs=None):
    def compiler(module, _):
        return Program(module, kr.Device(device), (), None if graphs is None else graphs.append)

    if device == "cpu":
        with kr.no_fallback():  # Or PyTorch might be compared with itself.
            return without_dynamo(function, compiler)(*args)
    return without_dynamo(function, compiler)(*args)


def check_product(function, *args, device="cpu", expected=None):
    graphs = []
    found = lowered(function, *args, device=device, graphs=graphs)
    expected = function(*args) if expected is None else expected
    assert [node.op.name for node in graphs[0].nodes].count("quantized_linear") == 1
    # A device may round the inputs to 16 bits, and a half type rounds the result.
    bound = max(torch.finfo(expected.dtype).eps, 1e-4) * expected.abs().max().item()
    torch.testing.assert_close(found, expected, rtol=0, atol=bound)


def int4_weight(rows, width, group_size, dtype=torch.float32):
    values = torch.randint(16, (rows, width), dtype=torch.int32)
    return values, torch.randn(width // group_size, rows, 2).to(dtype)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_product_with_int8_weights(dtype, device):
    codes = torch.randint(-128, 128, (10, 64), dtype=torch.int8)
    args = torch.randn(3, 64).to(dtype), codes, (torch.rand(10) / 50).to(dtype)
    check_product(lambda *args: torch._weight_int8pack_mm(*args), *args, device=device)


@pytest.mark.parametrize(
    ("rows", "group_size", "dtype", "device"),
    [
        (16, 32, torch.float32, "cpu"),
        (64, 64, torch.bfloat16, "cpu"),
        (112, 128, torch.float16, "cpu"),
        (176, 32, torch.float32, "mtia"),
    ],
)
def test_int4_weights_in_the_layout_of_this_cpu(rows, group_size, dtype, device):
    def pack(values):
        return torch._convert_weight_to_int4pack_for_cpu(values, 2)

    def product(x, packed, factors):
        return torch._weight_int4pack_mm_for_cpu(x, packed, group_size, factors)

    values, factors = int4_weight(rows, 128, group_size, dtype)
    assert_same(lowered(pack, values, device=device), pack(values))
    check_product(product, torch.randn(3, 128).to(dtype), pack(values), factors, device=device)


def test_int4_weights_in_the_layout_of_a_cpu_without_vectors():
    script = """if True:
        import torch, keyrail as kr
        from keyrail.torch._lowerings import packed
        values = torch.randint(16, (80, 32), dtype=torch.int32)
        ours = torch.from_dlpack(packed.pack_for_cpu(None, kr.from_dlpack(values), 2))
        assert ours.equal(torch._convert_weight_to_int4pack_for_cpu(values, 2))
        x, factors = torch.eye(32), torch.randn(1, 80, 2)
        x_, ours_, factors_ = map(kr.from_dlpack, (x, ours, factors))
        y = torch.from_dlpack(packed.int4_product_for_cpu(None, x_, ours_, 32, factors_))
        assert y.allclose(torch._weight_int4pack_mm_for_cpu(x, ours, 32, factors), atol=1e-3)
    """
    settings = {"ATEN_CPU_CAPABILITY": "default", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=os.environ | settings, check=True)


def test_an_exported_graph_reorders_its_int4_weights_once():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            values, self.factors = int4_weight(2064, 2048, 128)
            self.packed = torch._convert_weight_to_int4pack_for_cpu(values, 2)

        def forward(self, x):
            return torch._weight_int4pack_mm_for_cpu(x, self.packed, 128, self.factors)

    layer, x = Layer(), torch.randn(1, 2048)
    graph = from_exported(torch.export.export(layer, (x,)))
    assert [node.op.name for node in graph.nodes] == ["quantized_linear"]
    assert_same(torch.from_dlpack(graph(kr.from_dlpack(x))), layer(x), 2e-2)


@pytest.mark.parametrize("tiles", [2, 4, 8])
def test_int4_weights_in_the_layout_of_a_gpu(tiles):
    """PyTorch has no kernel for these on the CPU, so the layout is spelled out here."""
    values, factors = int4_weight(16, 256, 64)
    pairs = (values[:, ::2] << 4 | values[:, 1::2]).byte()
    packed = lowered(lambda x: torch._convert_weight_to_int4pack(x, tiles), pairs)
    block, outer, thread, inner = torch.meshgrid(*map(torch.arange, packed.shape), indexing="ij")
    row, first = 8 * block + thread // 4, 16 * (outer * tiles + 2 * inner) + 2 * (thread % 4)
    for place, column in enumerate([0, 8, 16, 24, 1, 9, 17, 25]):
        assert_same(packed >> 4 * place & 15, values[row, first + column])

    def product(x, packed, factors):
        return torch._weight_int4pack_mm(x, packed, 64, factors)

    x, (scales, offsets) = torch.randn(3, 256), factors.repeat_interleave(64, 0).unbind(-1)
    check_product(product, x, packed, factors, expected=x @ ((values.T - 8) * scales + offsets))


@pytest.mark.parametrize("group_size", [32, 64])
def test_a_product_that_rounds_its_inputs_to_bytes(group_size):
    def product(x, codes, scales, bias):
        packed = aten._dyn_quant_pack_4bit_weight(codes, scales, bias, group_size, 64, 6)
        return aten._dyn_quant_matmul_4bit(x, packed, group_size, 64, 6)

    x = torch.randn(4, 64)
    x[1], x[2], x[3] = 0, x[2].abs(), torch.linspace(-127.5, 127.5, 64).round() + 0.5
    codes, scales = torch.randint(256, (6, 32), dtype=torch.uint8), torch.rand(6, 64 // group_size)
    check_product(product, x, codes, scales, None)
    if torch.__version__ >= (2, 14):  # Earlier releases may leave the bias out.
        check_product(product, x, codes, scales, torch.randn(6))


@pytest.mark.parametrize(
    ("rows", "group_size", "groups", "message"),
    [(24, 32, 2, "multiple of 16"), (16, 16, 4, "group size"), (16, 32, 1, "do not suit")],
)
def test_a_bad_packed_weight_is_refused(rows, group_size, groups, message):
    def product(x, packed, factors):
        return torch._weight_int4pack_mm_for_cpu(x, packed, group_size, factors)

    args = torch.ones(1, 64), torch.ones(rows, 32, dtype=torch.uint8), torch.ones(groups, rows, 2)
    with pytest.raises(RuntimeError, match=message):
        lowered(product, *args)


def per_tensor(x):
    scale, zero = decomposed.choose_qparams.tensor(x, 0, 255, 1e-7, torch.uint8)
    bounds = torch.tensor(3), torch.tensor(200)
    codes = decomposed.quantize_per_tensor.tensor(x, scale, zero, 0, 255, torch.uint8)
    fixed = decomposed.quantize_per_tensor(x, 0.02, -3, -128, 127, torch.int8)
    return (
        (scale, zero, codes, fixed),
        decomposed.choose_qparams_symmetric.tensor(x, 0, 255, 1e-7, torch.uint8),
        decomposed.choose_qparams_symmetric.tensor(x * 0, -127, 127, 1e-3, torch.int8),
        decomposed.quantize_per_tensor.tensor2(x, scale, zero, *bounds, torch.uint8),
        decomposed.dequantize_per_tensor.tensor(codes, scale, zero, 0, 255, torch.uint8),
        decomposed.dequantize_per_tensor.tensor2(
            codes, scale, zero, *bounds, torch.uint8, out_dtype=x.dtype
        ),
        decomposed.dequantize_per_tensor(fixed, 0.02, -3, -128, 127, torch.int8, out_dtype=x.dtype),
    )


def per_channel(x):
    scales, zeros = x[0].abs().double() / 100 + 0.01, torch.arange(x.shape[1]) % 7
    settings = 1, -128, 127, torch.int8
    codes = decomposed.quantize_per_channel(x, scales, zeros, *settings)
    return (
        codes,
        decomposed.dequantize_per_channel(codes, scales, zeros, *settings),
        decomposed.dequantize_per_channel(
            codes, scales.float(), None, *settings, out_dtype=x.dtype
        ),
        decomposed.fake_quant_per_channel(x.float(), scales, zeros, 1, -8, 7),
    )


def per_token(x):
    results = []
    for choose in (
        decomposed.choose_qparams_per_token,
        decomposed.choose_qparams_per_token_asymmetric,
    ):
        settings = *choose(x, torch.int8), -128, 127, torch.int8
        codes = decomposed.quantize_per_token(x, *settings)
        results += [codes, decomposed.dequantize_per_token(codes, *settings, torch.float32)]
    return results


def per_group(x):
    scales = x.unflatten(1, (-1, 8)).abs().amax(-1) / 7
    settings = -8, 7, torch.int8, 8
    codes = decomposed.quantize_per_channel_group(x, scales, torch.ones_like(scales), *settings)
    return codes, *(
        decomposed.dequantize_per_channel_group(codes, scales, zeros, *settings, x.dtype)
        for zeros in (None, torch.ones_like(scales))
    )


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("function", [per_tensor, per_channel, per_token, per_group])
def test_quantizing_and_dequantizing(function, dtype):
    x = torch.randn(12, 32).to(dtype)
    torch.testing.assert_close(lowered(function, x), function(x), rtol=0, atol=0)


def fake_quantized(x, scales, zeros):
    whole, learned = zeros.detach().int(), (-8, 7, 0.5)
    return (
        torch.fake_quantize_per_tensor_affine(x, 0.1, 2, -8, 7),
        torch.fake_quantize_per_tensor_affine(x, scales.detach()[0], whole[0], -8, 7),
        torch.fake_quantize_per_channel_affine(x, scales.detach(), whole, 1, -8, 7),
        torch.fake_quantize_per_channel_affine(x, scales.detach(), zeros.detach(), 1, -8, 7),
        torch._fake_quantize_learnable_per_tensor_affine(x, scales[1:2], zeros[1:2], *learned),
        torch._fake_quantize_learnable_per_channel_affine(x, scales, zeros, 1, *learned),
    )


@pytest.mark.parametrize("device", DEVICES)
def test_fake_quantization_and_its_gradients(device):
    args = torch.randn(5, 3, 4), torch.rand(3) / 5 + 0.05, torch.tensor([1.3, -2.6, 0.0])
    args = [x.requires_grad_() for x in args]
    found = lowered(fake_quantized, *args, device=device)
    assert_same(with_gradients(found, args), with_gradients(fake_quantized(*args), args), 1e-5)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
def test_fake_quantization_of_ties_and_of_numbers_that_are_not_finite(dtype):
    x = torch.tensor([0.25, 0.75, -0.25, torch.nan, torch.inf, -torch.inf, 1e30]).expand(1, 2, 7)
    args = x.to(dtype).contiguous(), torch.tensor([0.5, 0.5]), torch.tensor([1.0, -2.0])
    torch.testing.assert_close(
        lowered(fake_quantized, *args), fake_quantized(*args), rtol=0, atol=0
    )


def test_bad_values_are_refused_as_in_eager():
    def far_zero(x):
        return torch.fake_quantize_per_channel_affine(x, x[0], (9 * x[0]).int(), 1, -8, 7)

    with pytest.raises(RuntimeError, match="zero point 9"):
        lowered(far_zero, torch.ones(2, 2))
    with pytest.raises(RuntimeError, match="NaN"):
        lowered(per_group, torch.full((2, 8), torch.nan))


def test_through_dynamo_and_export_at_any_size():
    class Model(torch.nn.Module):
        def forward(self, x):
            return (
                per_token(x),
                per_channel(x),
                torch.fake_quantize_per_tensor_affine(x, 0.1, 2, -8, 7),
            )

    model, x = Model(), torch.randn(5, 16)
    with kr.no_fallback():
        assert_same(compiled(model, fullgraph=True, dynamic=True)(x), model(x))
    graph = from_exported(torch.export.export(model, (x,)))
    found = torch.utils._pytree.tree_map(torch.from_dlpack, graph(kr.from_dlpack(x)))
    assert_same(found, model(x))
