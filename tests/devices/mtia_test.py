"""The simulator as a program sees it. The conformance kit checks its kernels' values."""

import numpy as np
import pytest
from python_bridge.tests.support import output_of

import keyrail as kr
from keyrail import nn

MB = 1 << 20
LAUNCH_SECONDS = 1e-6


def normal(*shape, dtype=kr.float32):
    return kr.asarray(np.random.default_rng(shape).standard_normal(shape)).astype(dtype)


def estimate(function):
    kr.ops.mtia.reset_stats("mtia")
    function()
    return kr.device_stats("mtia")


def empty(*shape, dtype):
    return kr.empty(shape, dtype=dtype, device="mtia")


def cache_write(x, w, i):
    cache = kr.zeros((2, 9, 8), dtype=x.dtype, device=x.device)
    cache[:, 3:7] = x[:4, :8]
    cache[:, i] = w[:3, :8]
    return cache


LAYERS = {
    "matmul": lambda x, w, i: x @ w.T,
    "linear": lambda x, w, i: nn.linear(x[0], w, w[:, 0]),
    "pointwise": lambda x, w, i: nn.gelu(x * 0.5 + w[0]),
    "reductions": lambda x, w, i: x.mean(0) + x.max(1)[0],
    "softmax": lambda x, w, i: nn.softmax(x, axis=0),
    "layer norm": lambda x, w, i: nn.layer_norm(x, w[0], w[1]),
    "attention": lambda x, w, i: nn.scaled_dot_product_attention(x, w, w, is_causal=True),
    "gather": lambda x, w, i: w[i],
    "embedding_bag": lambda x, w, i: nn.embedding_bag(i[None], w),
    "cache writes": cache_write,
}


@pytest.mark.parametrize("dtype", [kr.float32, kr.float16, kr.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_what_models_need_has_kernels(name, dtype):
    inputs = [normal(5, 100, dtype=dtype), normal(130, 100, dtype=dtype), kr.asarray([8, 0, 2])]
    with kr.no_fallback():
        actual = LAYERS[name](*[x.to("mtia") for x in inputs])
    assert (actual.is_mtia, actual.dtype) == (True, dtype)
    got, wanted = (x.astype(kr.float32).numpy() for x in (actual, LAYERS[name](*inputs)))
    np.testing.assert_allclose(got, wanted, rtol=2 * kr.finfo(dtype).eps, atol=1e-4)


WHOLE_LINES = {
    "cumulative_sum": lambda x: kr.cumulative_sum(x > 0, axis=0, include_initial=True),
    "argsort": lambda x: kr.argsort(kr.floor(x), axis=0, descending=True),
    "searchsorted": lambda x: kr.searchsorted(kr.cumulative_sum(abs(x[0]) > 1), x > 0),
    "nonzero": lambda x: kr.stack(kr.nonzero(x > 1)),
    "masked_select": lambda x: x[x > 1],
    "random_normal": lambda x: kr.ops.random_normal(
        kr.arange(2, device=x.device), [999, 333], dtype=x.dtype
    ),
}


@pytest.mark.parametrize("name", WHOLE_LINES)
def test_what_sampling_needs_has_kernels(name):
    x = normal(70, 130)
    with kr.no_fallback():
        actual = WHOLE_LINES[name](x.to("mtia"))
    assert actual.tolist() == WHOLE_LINES[name](x).tolist()


def test_int8_products_wrap_unless_an_int32_bias_widens_them():
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 70, 300), np.int8)
    x, weight = kr.asarray(a, device="mtia"), kr.asarray(b, device="mtia")
    with kr.no_fallback():
        wrapped = x @ weight.T
        exact = nn.linear(x, weight, kr.zeros(70, dtype=kr.int32, device="mtia"))
    np.testing.assert_array_equal(wrapped.numpy(), a @ b.T, strict=True)
    np.testing.assert_array_equal(exact.numpy(), a.astype(np.int32) @ b.T, strict=True)


def test_the_runtime_makes_up_for_float64_and_complex():
    x = kr.asarray([[1.0, 4.0], [9.0, 16.0]], device="mtia")
    kr.fallback_counts("mtia", reset=True)
    assert (kr.sqrt(x.T) * 1j).tolist() == [[1j, 3j], [2j, 4j]]
    assert kr.fallback_counts("mtia") == {"sqrt": 1, "multiply": 1}
    with pytest.raises(kr.DeviceError, match="mtia has no float64; use float32"), kr.no_fallback():
        kr.sqrt(x)


def test_a_strided_operand_costs_a_copy_but_a_transposed_weight_does_not():
    x = kr.ones((8, 8), dtype=kr.float32, device="mtia")
    assert estimate(lambda: kr.exp(x))["commands"] == 1
    assert estimate(lambda: kr.exp(x[:, ::2]))["commands"] == 2
    assert estimate(lambda: nn.linear(x, x.T))["commands"] == 1


def test_a_bad_index_raises_at_the_next_wait_and_has_written_nothing():
    x = kr.zeros(4, dtype=kr.float32, device="mtia")
    x[kr.asarray([0, 4], device="mtia")] = 1
    with pytest.raises(IndexError, match=r"index_put_ on mtia:0 failed: index 4 is out of range"):
        kr.synchronize("mtia")
    assert x.tolist() == [0, 0, 0, 0]


def test_memory_is_not_reused_while_another_stream_needs_it():
    busy = kr.zeros(MB, dtype=kr.float32, device="mtia")
    x = kr.ones(1000, dtype=kr.float32, device="mtia")
    kr.synchronize("mtia")
    with kr.Stream("mtia") as side:
        for _ in range(100):
            busy += 1
        total = x.sum()
    del x
    successors = [kr.full(1000, 7, dtype=kr.float32, device="mtia") for _ in range(4)]
    side.synchronize()
    assert (total.item(), successors[0][0].item()) == (1000, 7)


@pytest.mark.parametrize(("dtype", "rate"), [(kr.bfloat16, 177e12), (kr.int8, 354e12)], ids=str)
def test_a_large_product_is_estimated_at_the_matrix_engines_rate(dtype, rate):
    x = kr.ones((512, 512), dtype=dtype, device="mtia")
    kr.ops.mtia.reset_stats("mtia")
    kr.abs(x)  # Brings it into SRAM.
    before = kr.device_stats("mtia")
    x @ x
    after = kr.device_stats("mtia")
    assert after["matrix_operations"] == 2 * 512**3
    seconds = after["estimated_seconds"] - before["estimated_seconds"]
    assert seconds == pytest.approx(LAUNCH_SECONDS + 2 * 512**3 / rate)
    assert "estimate" in after["note"]


def test_memory_traffic_is_estimated_by_where_the_data_is():
    x = empty(MB, dtype=kr.float32)
    from_lpddr, from_sram = 4 * MB / 204.8e9, (4 * MB + 4) / 2.7e12
    assert estimate(lambda: (x.max(), x.max()))["estimated_seconds"] == pytest.approx(
        2 * LAUNCH_SECONDS + from_lpddr + from_sram
    )
    download = estimate(x.numpy)
    assert download["host_link_bytes"] == 4 * MB
    assert download["estimated_seconds"] == pytest.approx(LAUNCH_SECONDS + 4 * MB / 32e9)


@pytest.mark.parametrize(
    ("name", "text", "outcome"),
    [
        ("DEVICES", "", "2 68719476736"),
        ("DEVICES", "3", "3 68719476736"),
        ("CAPACITY", "512M", "2 536870912"),
        ("CAPACITY", "1GiB", "2 1073741824"),
        ("DEVICES", "0", "KEYRAIL_MTIA_DEVICES is 0"),
        ("DEVICES", "two", "not 'two'"),
        ("CAPACITY", "1.5G", "not '1.5G'"),
        ("CAPACITY", "99999999999T", "not '99999999999T'"),
    ],
)
def test_settings(monkeypatch, name, text, outcome):
    monkeypatch.setenv(f"KEYRAIL_MTIA_{name}", text)
    program = """
        import keyrail as kr
        try:
            capacity = kr.ops.mtia.get_capacity("mtia")
            print(sum(device.type == "mtia" for device in kr.devices()), capacity)
        except kr.DeviceError as error:
            print(error)
    """
    assert output_of(program).endswith(outcome)


def test_a_loop_over_several_large_sizes_settles_in_the_cache():
    def step():
        for size in [100, 70, 40]:
            empty(size * MB, dtype=kr.int8)
        return kr.memory_stats("mtia")["device_allocations"]

    assert step() == step()
