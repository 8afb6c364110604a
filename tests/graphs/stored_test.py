"""Files that every release has to open. Never write them again: add others for a new version."""

import collections
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import keyrail as kr

STORED = Path(__file__).parent / "stored"


def layer():
    weight = kr.arange(12.0, dtype=kr.float32).reshape(3, 4)
    bias, calls = weight[2, ::-1][:3], kr.zeros((), dtype=kr.int64)

    def f(x, options):
        calls.add_(1)
        y = kr.nn.linear(x, weight, bias) * options["scale"]
        y[:, 1:] -= kr.asarray([1, 2], dtype=kr.float32)
        return {
            "y": kr.nn.gelu(y, approximate="tanh"),
            "sums": (y.sum(axis=[0]), calls + 0, "done"),
        }

    return f


def symbolic(x, cache, start):
    cache[start : start + x.shape[0]] = x
    return cache[: start + x.shape[0]].sum(), x[x > 1] * 1j, x.shape[0] // 2


def reads(x):
    y = kr.concat([x, x.astype(kr.int8)[..., None].reshape(-1)]).unsqueeze_(0)
    return kr.linalg.qr(y)[1] * x[0].item() + len(x[:2].tolist()), kr.nonzero(x)[0].to("cpu")


@dataclasses.dataclass
class Batch:
    x: object
    mask: object = None


def questions(batch, weights):
    x, w = batch.x, weights["w"]
    scale = x.stride()[0] + w.readonly + kr.shares_storage(x, w) + x.requires_grad
    return Batch(x @ w * scale + weights["b"])


def ones(*shape):
    return kr.ones(shape, dtype=kr.float32)


def test_a_layer_with_constants_and_state():
    graph, f = kr.load_graph(STORED / "v1_layer.krg"), layer()
    for _ in range(2):
        assert repr(graph(ones(2, 4), {"scale": 0.5})) == repr(f(ones(2, 4), {"scale": 0.5}))
    assert graph(ones(2, 4), options={"scale": 0.5})["sums"][0].tolist() == [17, 30, 43]


def test_symbolic_sizes():
    cache = kr.ones(9)
    total, picked, half = kr.load_graph(STORED / "v1_symbolic.krg")(kr.arange(4.0), cache, 3)
    assert (total.item(), picked.tolist(), half) == (9, [2j, 3j], 2)
    assert cache.tolist() == [1, 1, 1, 0, 1, 2, 3, 1, 1]


def test_guards_on_data():
    graph = kr.load_graph(STORED / "v1_reads.krg")
    assert repr(graph(kr.zeros(3))) == repr(reads(kr.zeros(3)))
    with pytest.raises(kr.GuardError):
        graph(kr.ones(3))


def test_a_pickle():
    graph = pickle.loads((STORED / "v1_symbolic.pickle").read_bytes())
    assert repr(graph(kr.ones(2), kr.ones(7), 2)) == repr(symbolic(kr.ones(2), kr.ones(7), 2))


def step(w):
    kr.nn.relu(w).sum().backward()


def test_a_rewritten_graph_with_its_original():
    graph = kr.load_graph(STORED / "v2_original.krg")  # Of relu, decomposed.
    assert graph.nodes[0].op == kr.ops.maximum
    assert kr.grad(lambda x: graph(x).sum())(kr.arange(2.0)).tolist() == [0, 1]


def test_a_backward_pass_that_assigns_grad():
    graph, w = kr.load_graph(STORED / "v2_backward.krg"), kr.arange(2.0).requires_grad_()
    for calls in (1, 2):
        graph(w)
        assert w.grad.tolist() == [0, calls]


def test_a_dataclass_and_guards_on_questions():
    graph = kr.load_graph(STORED / "v2_questions.krg")  # Traced under autocast.
    x, w, b = ones(1, 2), ones(2, 2), ones(2)
    with kr.autocast():
        assert graph(Batch(x), {"b": b, "w": w}).x.tolist() == [[5, 5]]
    for bad in (ones(1, 3)[:, :2], w[:1], ones(1, 2).requires_grad_()):
        with pytest.raises(kr.GuardError):
            graph(Batch(bad), {"w": w, "b": b})
    with kr.autocast(kr.float16), pytest.raises(kr.GuardError, match="autocast"):
        graph(Batch(x), {"w": w, "b": b})


Pair = collections.namedtuple("Pair", "first second")


def mixed(x, n):
    parts = {"z": x.detach() * 2, 'a"],': None, ("k", 1): Pair(1j, x * 3)}
    return [n + 1, "slot", parts, x.detach() + 1, 2.5, None, x + 1]


@pytest.mark.parametrize("version", [1, 2])
def test_an_opaque_graph_knows_which_of_its_results_had_a_history(version):
    graph, x = kr.load_graph(STORED / f"v{version}_opaque.krg"), kr.ones(3).requires_grad_()
    for form in (graph, pickle.loads(pickle.dumps(graph))):
        for f in (mixed, form):
            _, _, parts, detached, _, _, last = f(x, 5)
            tensors = [parts["z"], parts["k", 1].second, detached, last]
            assert [each.requires_grad for each in tensors] == [False, True, False, True]
        with pytest.raises(NotImplementedError, match="through this graph"):
            form(x, 5)[-1].sum().backward()


def draws(rng):
    return kr.concat([rng.random(2), rng.normal(size=2)])


@pytest.mark.parametrize("optimized", [False, True])
@pytest.mark.parametrize("form", ["plain", "functional", "no_views"])
def test_calls_that_overlap_never_repeat_a_draw(form, optimized):
    graph, results = kr.load_graph(STORED / f"v1_draws_{form}.krg"), []
    graph = graph.optimize() if optimized else graph

    class Overlapping(kr.DispatchMode):
        def dispatch(self, op, args, kwargs):
            result = op(*args, **kwargs)
            if op == kr.ops.random_uniform:
                with ThreadPoolExecutor(1) as pool:
                    results.append(pool.submit(graph).result())
            return result

    with Overlapping():
        first = graph()
    rng = kr.random.default_rng(7)
    assert [x.tolist() for x in (first, *results, graph())] == [
        draws(rng).tolist() for _ in range(3)
    ]
