"""`check_all` raises wherever it is called: under each mode, in graphs and on each device."""

import pytest

import keyrail as kr


def checked_sum(x):
    kr.ops.check_all(x >= 0, "{} is negative", x)
    return (x * x).sum()


def reloaded(graph, folder):
    graph.save(folder / "graph.krg")
    return kr.load_graph(folder / "graph.krg")


WAYS = {
    "eager": lambda x, _: checked_sum,
    "grad": lambda x, _: kr.grad(checked_sum),
    "functional": lambda x, _: kr.functionalize(checked_sum),
    "optimized": lambda x, _: kr.make_graph(checked_sum, "symbolic")(x).optimize(),
    "decomposed": lambda x, _: kr.make_graph(checked_sum, decompose=True)(x).optimize(),
    "gradient's graph": lambda x, _: kr.make_graph(kr.grad(checked_sum))(x).optimize(),
    "file": lambda x, folder: reloaded(kr.make_graph(checked_sum)(x), folder),
}


@pytest.mark.parametrize("device", ["cpu", "mtia"])
@pytest.mark.parametrize("way", WAYS)
def test_only_bad_values_raise(way, device, tmp_path):
    good, bad = (kr.asarray(x, kr.float32, device=device) for x in ([1, 2, 3], [1, -2.5, 3]))
    function = WAYS[way](good, tmp_path)
    for _ in range(3):  # A graph is compiled once it has been called again.
        assert function(good).tolist() == ([2, 4, 6] if "grad" in way else 14)
        with pytest.raises(ValueError, match=r"-2\.5 is negative"):
            function(bad).tolist()


def test_an_asynchronous_device_is_not_waited_for():
    x = kr.asarray([0, 1], device="mtia")
    with kr.no_fallback():
        kr.ops.check_all(x != 0, "division by zero", error="zero_division")
    with pytest.raises(ZeroDivisionError, match=r"an earlier check_all .* division by zero"):
        kr.synchronize("mtia")
