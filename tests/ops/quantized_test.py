"""Quantized weights as a program sees them. ops_test.py checks the operators on their samples."""

import copy
import pickle

import numpy as np
import pytest

import keyrail as kr
from keyrail import nn

F32 = np.float32
both_widths = pytest.mark.parametrize("bits", [4, 8])


def normal(*shape):
    return kr.asarray(np.random.default_rng(shape).standard_normal(shape, F32))


def with_offsets(bits, rows=6):
    q = kr.quantize(normal(rows, 64), bits)
    return kr.Quantized(q.codes, q.scales.astype(kr.float32), bits, normal(rows, 2))


def assert_close(actual, expected, tolerance=2e-3):
    assert actual.dtype == expected.dtype
    a, b = (x.detach().to("cpu").astype(kr.float64).numpy() for x in (actual, expected))
    np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, strict=True)


def tensors_of(q):
    return [x.tolist() for x in (q.codes, q.scales, q.offsets) if x is not None]


# ---- Rounding


def gguf(groups, bits):
    """The values that Q4_0 or Q8_0 gives. Its codes come from the scale before that is rounded."""
    peaks = np.take_along_axis(groups, abs(groups).argmax(-1, keepdims=True), -1)
    scales = peaks / F32(-8) if bits == 4 else abs(peaks) / F32(127)
    ratios = groups / np.where(scales == 0, F32(1), scales)
    if bits == 4:
        codes = np.trunc(ratios + F32(8.5)).clip(0, 15) - 8
    else:
        codes = np.trunc(ratios + np.copysign(F32(0.5), ratios))
    return codes * scales.astype(np.float16).astype(F32)


def squared_errors(values, groups):
    return ((values.astype(np.float64) - groups) ** 2).sum(-1)


def hard_groups():
    """From below the least float16 scale up to the largest, with outliers, ties and zeros."""
    draw = np.random.default_rng(0)
    shape = (1500, 32)
    kinds = [draw.normal(size=shape), draw.standard_t(2, shape), draw.integers(-3, 4, shape)]
    groups = np.concatenate([*kinds, draw.random(shape), draw.random(shape) < 0.03])
    groups /= abs(groups).max(-1, keepdims=True).clip(1e-30)
    return (groups * 2.0 ** draw.uniform(-30, 18.99, (len(groups), 1))).astype(F32)


@both_widths
def test_no_group_has_a_larger_error_than_in_gguf(bits):
    groups = hard_groups()
    ours = squared_errors(kr.dequantize(kr.quantize(groups, bits)).numpy(), groups)
    assert (ours <= squared_errors(gguf(groups, bits), groups)).all()


@pytest.mark.parametrize(("bits", "ratio"), [(4, 0.94), (8, 0.85)])
def test_usual_weights_have_a_smaller_error_than_in_gguf(bits, ratio):
    groups = normal(2000, 32).numpy() * F32(0.05)
    q = kr.quantize(groups, bits)
    assert q.nbytes == 2000 * {4: 18, 8: 34}[bits]
    ours = squared_errors(kr.dequantize(q).numpy(), groups).sum()
    assert ours < ratio * squared_errors(gguf(groups, bits), groups).sum()


def test_the_largest_element_of_a_group_is_hardly_clipped():
    groups = normal(2000, 32)
    peaks = abs(groups).argmax(1, keepdims=True)
    ratios = kr.take_along_axis(kr.dequantize(kr.quantize(groups)) / groups, peaks, 1)
    assert abs(ratios - 1).max() < 0.04


@both_widths
def test_every_way_to_quantize_gives_the_same_bits(bits):
    groups = kr.asarray(hard_groups())

    def f(x):
        return kr.quantize(x, bits)

    decomposed = kr.make_graph(f, decompose=True)(groups)
    assert "quantize(" not in str(decomposed)
    others = [decomposed(groups), decomposed.optimize()(groups), f(groups.to("mtia"))]
    others += [f(groups.T.copy().T), f(groups.astype(kr.float64))]
    targets = kr.ops.cpu.targets()
    for target in reversed(targets):  # The default comes last, and stays.
        kr.ops.cpu.set_target(target)
        others.append(f(groups))
    expected = others.pop()
    for q in others:
        assert q.codes.to("cpu").tobytes() == expected.codes.tobytes()
        assert q.scales.to("cpu").tobytes() == expected.scales.tobytes()


@both_widths
def test_zeros_and_tiny_weights(bits):
    assert not kr.dequantize(kr.quantize(kr.zeros((2, 32)), bits)).any()
    tiny = normal(4, 32) * 1e-6  # At 8 bits GGUF's scale would round to 0.
    assert abs(kr.dequantize(kr.quantize(tiny, bits)) - tiny).max() < (3e-7 if bits == 4 else 3e-8)


@both_widths
@pytest.mark.parametrize("device", ["cpu", "mtia"])
def test_a_float16_weight_never_comes_back_infinite(bits, device):
    values = np.random.default_rng(0).uniform(-59_968, 59_968, (500, 32))
    weight = kr.asarray(values, kr.float16, device=device)
    assert kr.isfinite(kr.dequantize(kr.quantize(weight, bits))).all()
    graph = kr.make_graph(lambda x: kr.quantize(x, bits), decompose=True)(weight)
    weight[7, 7] = 60_000
    for function in graph, lambda x: kr.quantize(x, bits):
        with pytest.raises(ValueError, match=r"small enough for float16.* is 6"):
            function(weight).codes.tolist()


@pytest.mark.parametrize("device", ["cpu", "mtia"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 8321040.0])
def test_bad_weights_are_refused_in_a_graph_too(bad, device):
    good = normal(300, 64).to(device)
    weight = good.copy()
    weight[211, 45] = bad

    def f(x):
        kr.quantize(x, 8)  # Unused, but still checked.
        return x + 1

    graphs = [kr.make_graph(f, decompose=flag)(good).optimize() for flag in (False, True)]
    for function in [f, *graphs]:
        with pytest.raises(ValueError, match=f"must be finite.* is {bad}"):
            function(weight).tolist()


def test_a_row_must_divide_into_groups():
    with pytest.raises(ValueError, match=r"quantize: .*shape \(3, 48\) into groups of 32"):
        kr.quantize(normal(3, 48))
    graph = kr.make_graph(lambda x: kr.quantize(x).codes, "symbolic")(normal(3, 64))
    assert graph(normal(5, 96)).shape == (5, 48)
    with pytest.raises((ValueError, kr.GuardError), match="32"):
        graph(normal(3, 48))


# ---- The class, and the layers


@both_widths
def test_what_a_weight_knows_of_itself(bits):
    q = kr.quantize(normal(2, 3, 64).astype(kr.bfloat16).requires_grad_(), bits, group_size=16)
    assert (q.shape, q.bits, q.group_size, q.dtype) == ((2, 3, 64), bits, 16, kr.bfloat16)
    assert (q.nbytes, q.offsets, q.scales.requires_grad) == (48 * bits + 48, None, False)
    assert kr.dequantize(q).dtype == kr.bfloat16
    assert kr.dequantize(q, kr.float64).dtype == kr.float64
    assert repr(q) == (
        f"Quantized(shape=(2, 3, 64), bits={bits}, group_size=16, dtype=bfloat16, device='cpu')"
    )


def test_a_weight_from_its_tensors():
    codes, scales = np.array([[0x0F, 0x98]], np.uint8), np.array([[2, 0.5]], F32)
    assert kr.dequantize(kr.Quantized(codes, scales, 4)).tolist() == [[14, -16, 0, 0.5]]
    assert kr.dequantize(kr.Quantized(codes, scales, 4, scales)).tolist() == [[16, -14, 0.5, 1]]
    with pytest.raises(TypeError, match="codes of 8 bits must be int8"):
        kr.Quantized(codes, scales, 8)
    with pytest.raises(ValueError, match=r"scales of shape \(2, 1\)"):
        kr.Quantized(codes, scales.T, 4)
    with pytest.raises((ValueError, kr.DeviceError), match="mtia"):
        kr.Quantized(kr.asarray(codes, device="mtia"), scales, 4)
    with pytest.raises(TypeError, match="needs a Quantized"):
        kr.dequantize(codes)


@both_widths
def test_copies_pickles_and_moves(bits):
    q = with_offsets(bits)
    moved = q.to("mtia")
    assert {x.device for x in (moved, moved.scales, moved.offsets)} == {kr.Device("mtia")}
    for other in [copy.deepcopy(q), pickle.loads(pickle.dumps(q)), moved.to("cpu")]:
        assert (repr(other), tensors_of(other)) == (repr(q), tensors_of(q))
        assert not kr.shares_storage(other.codes, q.codes)
    assert b"keyrail._nn" not in pickle.dumps(q)


def test_linear_takes_any_weight_by_place_or_by_name():
    q, x, bias = with_offsets(8), normal(3, 64), normal(6)
    expected = x @ kr.dequantize(q).T + bias
    for weight in q, kr.dequantize(q), kr.dequantize(q).numpy():
        assert_close(nn.linear(x, weight, bias), expected)
        assert_close(nn.linear(x, bias=bias, weight=weight), expected)
    assert pickle.loads(pickle.dumps(nn.linear)) is nn.linear


@both_widths
def test_embedding_unpacks_only_its_rows(bits):
    q, indices = with_offsets(bits, rows=5000), kr.asarray([[4999, 0], [7, 7]])
    assert nn.embedding(indices, q).tolist() == kr.dequantize(q)[indices].tolist()
    assert nn.embedding(7, q).tolist() == kr.dequantize(q)[7].tolist()
    assert kr.estimate(nn.embedding)(indices, q).bytes_moved < 3000
    with pytest.raises(IndexError, match="5000"):
        nn.embedding([5000], q)
    with pytest.raises(ValueError, match="max_norm"):
        nn.embedding(indices, q, max_norm=1)
    with pytest.raises(ValueError, match=r"must be a matrix, not of shape \(2, 3, 64\)"):
        nn.embedding(indices, kr.quantize(normal(2, 3, 64), bits))


# ---- Modes


def model(indices, q):
    return nn.linear(nn.embedding(indices, q), q, kr.dequantize(q)[:, 0])


def plain_model(indices, q):
    weight = kr.dequantize(q)
    return nn.linear(weight[indices], weight, weight[:, 0])


@both_widths
@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("mode", ["fake", "real", "symbolic"])
def test_graphs_take_or_capture_a_weight(bits, decompose, mode, tmp_path):
    q, indices = with_offsets(bits), kr.asarray([1, 5, 2])
    taking = kr.make_graph(kr.functionalize(model), mode, decompose=decompose)(indices, q)
    capturing = kr.make_graph(lambda i: model(i, q), mode, decompose=decompose)(indices)
    assert ("quantized_linear" in str(taking)) != decompose
    other = q
    if mode == "symbolic":
        indices, other = kr.asarray([0, 3, 3, 4]), kr.quantize(normal(9, 128), bits, 16)
        other = kr.Quantized(other.codes, other.scales.astype(kr.float32), bits, normal(9, 8))
    for graph, args in (taking, [other]), (capturing, []):
        graph.save(tmp_path / "model.krg")
        for each in graph, graph.optimize(freeze=True), kr.load_graph(tmp_path / "model.krg"):
            assert_close(each(indices, *args), plain_model(indices, *args or [q]))


def test_a_saved_graph_gives_a_weight_of_the_real_class():
    w = normal(4, 64)
    q = pickle.loads(pickle.dumps(kr.make_graph(kr.quantize)(w)))(w)
    assert type(q) is kr.Quantized
    assert tensors_of(q) == tensors_of(kr.quantize(w))


@both_widths
@pytest.mark.parametrize("decompose", [False, True])
def test_freezing_keeps_a_weight_packed(bits, decompose):
    q, x = kr.quantize(normal(48, 256), bits), normal(2, 256)
    graph = kr.make_graph(lambda x: x @ kr.dequantize(q).T, decompose=decompose)(x)
    frozen = graph.optimize(freeze=True)
    assert len(pickle.dumps(frozen)) < 48 * 256 * 2
    assert_close(frozen(x), graph(x))


@both_widths
@pytest.mark.parametrize("device", ["cpu", "mtia"])
def test_an_estimate_counts_the_packed_bytes(bits, device):
    with kr.fake_mode():
        q = kr.quantize(kr.empty((1 << 16, 1 << 16), dtype=kr.float32), bits)
        x = kr.empty(1 << 16, dtype=kr.float32)
    assert q.codes.is_fake
    report = kr.estimate(nn.linear, device)(x, q)
    assert report.bytes_moved == report.peak_bytes == q.nbytes + 2 * x.nbytes


def test_autocast_casts_the_input_but_not_the_scales():
    q, x, bias = with_offsets(8), normal(3, 64), normal(6)
    with kr.autocast():
        y = nn.linear(x, q, bias)
    expected = nn.linear(x.astype(kr.bfloat16), q, bias.astype(kr.bfloat16))
    assert (y.dtype, y.tolist()) == (kr.bfloat16, expected.tolist())


@both_widths
@pytest.mark.parametrize("dtype", [kr.float32, kr.float64, kr.float16])
def test_gradients_are_those_of_the_formula(bits, dtype):
    codes = with_offsets(bits).codes
    integers = kr.dequantize(kr.Quantized(codes, kr.ones((6, 1), dtype=kr.float32), bits))

    def whole(x, scales, offsets, bias):
        return nn.linear(x, kr.Quantized(codes, scales, bits, offsets), bias)

    def unpacked(x, scales, offsets, bias):
        return nn.linear(x, kr.dequantize(kr.Quantized(codes, scales, bits, offsets)), bias)

    def formula(x, scales, offsets, bias):
        return x @ (integers * scales.repeat(32, 1) + offsets.repeat(32, 1)).T + bias

    args = normal(2, 3, 64).astype(dtype), normal(6, 2) / 64, normal(2, 6).T, normal(6)
    g = normal(2, 3, 6).astype(kr.float16)

    def gradients(f, argnums):
        return kr.grad(lambda *args: (f(*args) * g).sum(), argnums)(*args)

    for argnums in (0, 1, 2, 3), (0,), (1,), (2,), (3,):
        for f in whole, unpacked, kr.make_graph(whole)(*args):
            for pair in zip(gradients(f, argnums), gradients(formula, argnums), strict=True):
                assert_close(*pair)


def test_a_padding_row_gets_no_gradient():
    q = with_offsets(4)

    def loss(offsets):
        table = kr.Quantized(q.codes, q.scales, 4, offsets)
        return nn.embedding([0, 1, 1], table, padding_idx=0).sum()

    assert kr.grad(loss)(q.offsets)[:3].tolist() == [[0, 0], [64, 64], [0, 0]]


# ---- mtia


@both_widths
@pytest.mark.parametrize("rows", [1, 100])
def test_mtia_needs_no_fallback(bits, rows):
    weight, indices = normal(130, 576) / 24, kr.arange(rows)
    with kr.no_fallback():
        y = model(indices.to("mtia"), kr.quantize(weight.to("mtia"), bits))
    assert_close(y, plain_model(indices, kr.quantize(weight, bits)))


@both_widths
def test_mtia_reads_only_the_packed_bytes(bits):
    q, x = kr.quantize(normal(256, 512), bits).to("mtia"), normal(512).to("mtia")
    kr.ops.mtia.reset_stats("mtia")
    nn.linear(x, q)
    stats = kr.device_stats("mtia")
    assert (stats["commands"], stats["lpddr_bytes"]) == (1, q.nbytes + x.nbytes)
    assert stats["matrix_operations"] == stats["simd_operations"] == 2 * 256 * 512
