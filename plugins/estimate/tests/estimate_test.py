import numpy as np
import pytest

import keyrail as kr

RATES = {"peak_flops": 1e9, "peak_bytes_per_second": 1e8}


def floats(*shape):
    return kr.ones(shape, dtype=kr.float32)


def test_a_product_on_a_device_that_is_not_here():
    report = kr.estimate(kr.matmul, "absent", **RATES)(floats(8, 16), floats(16, 32))
    assert report.flops == report.matrix_flops == 2 * 8 * 16 * 32
    assert report.bytes_moved == report.peak_bytes == 4 * (8 * 16 + 16 * 32 + 8 * 32)
    assert report.seconds == pytest.approx(report.bytes_moved / 1e8)
    assert report.device == "absent:0"


def test_each_call_has_a_roof_of_its_own():
    report = kr.estimate(lambda x: x @ x + 1, "absent", **RATES)(floats(1000, 1000))
    assert report.seconds == pytest.approx(2e9 / 1e9 + 8e6 / 1e8)
    assert list(report.by_operator) == ["matmul", "add"]
    faster = kr.estimate(lambda x: x @ x, "absent", peak_matrix_flops={kr.float32: 4e9}, **RATES)
    assert faster(floats(1000, 1000)).seconds == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("f", "flops", "moved"),
    [
        (lambda x: x.T[1:].reshape(9, 2, 10), 0, 0),
        (lambda x: kr.empty(100), 0, 0),
        (lambda x: kr.zeros(100), 0, 800),
        (lambda x: x * x, 200, 1600),
        (lambda x: x.add_(x), 200, 1600),
        (lambda x: x + kr.broadcast_to(x[0], x.shape), 200, 1640),
        (lambda x: kr.exp(x[:10], out=x[10:]), 100, 800),
        (lambda x: x[:10].copy_(x[10:]), 0, 800),
        (lambda x: x.sum(axis=0), 200, 840),
        (lambda x: kr.take(x, kr.zeros(2, dtype=kr.int64), axis=0), 0, 16 + 16 + 160),
        (lambda x: x.__setitem__(kr.zeros(2, dtype=kr.int64), 1.0), 0, 16 + 16 + 80),
        (lambda x: kr.nn.linear(x, x[:3], x[0, :3]), 1200 + 60, 800 + 120 + 12 + 240),
        (lambda x: kr.sort(x[:, :8]), 160 * 3, 1280),
        (lambda x: kr.fft.rfft(x[:, :8]), 20 * 2.5 * 8 * 3, 640 + 800),
        (lambda x: kr.linalg.inv(x[:10]), 2000, 800),
        (lambda x: kr.nn.conv2d(x[None, None], x[None, None, :3, :3]), 18 * 8 * 18, 836 + 576),
    ],
)
def test_counts(f, flops, moved):
    report = kr.estimate(f, "absent")(floats(20, 10))
    assert (report.flops, report.bytes_moved, report.guessed) == (flops, moved, ())


def test_causal_attention_counts_the_scores_that_are_seen():
    q = floats(3, 10, 8)
    attend = kr.estimate(kr.nn.scaled_dot_product_attention, "absent")
    assert attend(q, q, q).matrix_flops == 3 * 100 * 32
    assert attend(q, q, q, is_causal=True).matrix_flops == 3 * 55 * 32


def test_the_peak_follows_what_the_function_holds():
    weight = floats(100)

    def f(x, again):
        kept = [x * weight for _ in range(5)]
        del kept[1:]
        return kept[0] + weight[::-1] + again

    x = floats(300)
    report = kr.estimate(f, "absent")(x[:100], x[100:200])
    assert (report.argument_bytes, report.captured_bytes, report.working_bytes) == (1200, 400, 2000)
    assert report.peak_bytes == 3600


def test_the_peak_is_the_allocators():
    def f(x):
        y = kr.nn.softmax(x @ x.T)
        grown = y[0].copy()
        grown.resize_((5000,))
        return kr.concat([y, y]).sum(axis=0)

    x = floats(50, 20)
    before = kr.memory_stats()["allocated_bytes"]
    kr.reset_peak_memory()
    f(x)
    real = kr.memory_stats()["peak_bytes"] - before
    assert kr.estimate(f)(x).working_bytes == real


def test_every_tensor_is_on_the_device_and_nothing_real_changes():
    total, rng = kr.zeros(4), kr.random.default_rng(1)
    with kr.fake_mode():
        elsewhere = kr.ones(4, device="other")
    seen = []

    def f(x, pair, scale):
        total.add_(x + pair["a"] + pair["b"] + kr.ones(4) + rng.random(4) + elsewhere)
        x.unsqueeze_(0)
        seen.extend([x.device, x.multiply_(scale).device])

    x = kr.arange(4.0)
    kr.estimate(f, "cuda:1")(x, {"a": np.ones(4), "b": elsewhere}, scale=2)
    assert seen == ["cuda:1"] * 2
    assert (total.tolist(), x.tolist()) == ([0] * 4, [0, 1, 2, 3])
    assert rng.random() == kr.random.default_rng(1).random()


def test_the_default_device_is_the_first_arguments():
    with kr.fake_mode():
        x = kr.ones(4, device="cuda")
    assert kr.estimate(kr.exp)(x).device == "cuda:0"
    assert kr.estimate(lambda: kr.ones(3))().device == "cpu"


def test_sizes_that_depend_on_data_are_upper_bounds():
    report = kr.estimate(lambda x: x[x > 0] * 2, "absent")(floats(1000))
    assert report.by_operator["multiply"].flops == 1000
    assert report.working_bytes == 8000
    assert report.bounded == ("masked_select",)
    assert "upper bounds: masked_select" in str(report)
    with pytest.raises(kr.DataDependentError, match="no upper bound"):
        kr.estimate(kr.repeat)(floats(3), kr.arange(3))
    with pytest.raises(kr.DataDependentError):
        kr.estimate(lambda x: x if x.sum() > 0 else -x)(floats(3))


def test_the_report_says_where_its_rates_come_from():
    with kr.fake_mode():
        x = kr.ones((4096, 4096), dtype=kr.bfloat16)
    card = kr.estimate(kr.matmul, "cuda")(x, x)
    assert card.seconds == pytest.approx(2 * 4096**3 / 989e12, rel=0.01)
    assert "Rates (published for the NVIDIA H100" in str(card)
    given = kr.estimate(kr.matmul, "cuda", peak_flops=989e12, peak_bytes_per_second=3e12)(x, x)
    assert " ".join(str(given).splitlines()[2].split()) == "matmul 1 137.4 G 67.11 MB 139 us"
    assert given.rates.source == "as given"
    assert kr.estimate(kr.matmul, "mtia")(x, x).rates.source == "from the mtia plugin"

    unknown = kr.estimate(kr.matmul, "absent")(x, x)
    assert unknown.seconds is None
    assert "rates of absent are not known" in str(unknown)
    assert kr.estimate(kr.matmul, "absent", peak_flops=1e9)(x, x).seconds is None


def test_the_cpu_is_measured_outside_modes_and_the_allocator():
    report = kr.estimate(kr.matmul, "cpu")(floats(64, 64), floats(64, 64))
    before = kr.memory_stats()["allocations"]
    with kr.fake_mode():
        assert report.seconds > 0
    assert kr.memory_stats()["allocations"] == before
    assert "measured on this machine" in str(report)


def test_it_combines_with_other_modes():
    def f(x):
        x[0] += 1
        return x @ x

    x = floats(8, 8)
    plain = kr.estimate(f, "cuda")(x)
    assert kr.estimate(kr.make_graph(f)(x), "cuda")(x).flops == plain.flops == 8 + 1024
    assert kr.estimate(kr.functionalize(f), "cuda")(x).flops == plain.flops
    assert kr.estimate(kr.make_graph(f), "cuda")(x).flops == 0
    assert kr.estimate(kr.estimate(f), "cuda")(x).flops == 0
    assert kr.make_graph(lambda x: kr.estimate(f)(x).flops)(x).nodes == ()


def test_an_argument_that_grows_counts_on_any_device():
    def grow(x):
        return x.resize_((1000,)).fill_(0)

    for device in ("cpu", "cuda"):
        assert kr.estimate(grow, device)(floats(4)).peak_bytes == 16 + 4000


def test_a_size_that_comes_from_item_is_refused():
    with pytest.raises(kr.DataDependentError):
        kr.estimate(lambda x: x[: x.argmax().item()] * 2, "cuda")(floats(4))


def test_a_graph_from_any_device():
    x, w = floats(4), floats(4)
    graph = kr.make_graph(lambda x: x * w + kr.ones(4, dtype=kr.float32))(x)
    for f in (graph, graph.to("mtia"), lambda x: graph(x)):
        assert kr.estimate(f, "cuda")(x).flops == 8
    on_card = kr.make_graph(lambda x: x + 1)(x).to("cuda")
    assert kr.estimate(on_card, "cuda")(x).flops == 4
    with pytest.raises(kr.GuardError, match="cpu"):
        graph(x.to("mtia"))


def test_bad_input():
    with pytest.raises(TypeError, match="expected a function, got int"):
        kr.estimate(3)
    with pytest.raises(ValueError, match="peak_flops must be positive, not 0"):
        kr.estimate(kr.exp, peak_flops=0)
    with pytest.raises(TypeError, match="peak_bytes_per_second must be a number"):
        kr.estimate(kr.exp, peak_bytes_per_second="fast")
    with pytest.raises(ValueError, match="inner sizes 3 and 2 differ"):
        kr.estimate(kr.matmul, "cuda")(floats(2, 3), floats(2, 3))
    assert not kr.ones(1).is_fake
