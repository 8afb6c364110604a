"""An optimized or decomposed graph still calls overrides, and has its function's gradient."""

import math
import os
import pickle
import random
import subprocess
import sys

import numpy as np
import pytest
from tests.ops.drawn import draw

import keyrail as kr
from keyrail.library import define, impl

INF = math.inf


def names(graph):
    return [node.op.name for node in graph.nodes]


def loaded(graph):
    return pickle.loads(pickle.dumps(graph))


def moved(graph):
    return graph.to("mtia").to("cpu")


def interpreted(graph):
    return lambda *args: graph.interpret(lambda node, given: node.op(*given), *args)


def retraced(graph):
    return kr.make_graph(graph)(matrix())


# These keep the original.
KEEPING = [lambda graph: graph, kr.Graph.optimize, loaded, moved]


def matrix():
    return kr.sin(kr.arange(4.0)).reshape(2, 2)


def attention(x):
    return kr.nn.softmax(x @ x.mT) @ x


def optimize(f, *args):
    return kr.make_graph(f)(*args).optimize()


def decompose(f, *args):
    return kr.make_graph(f, decompose=True)(*args)


REWRITES = [
    (optimize, attention, "softmax"),
    (optimize, attention, "scaled_dot_product_attention"),
    (optimize, lambda x: 0.5 * x * (1 + kr.nn.erf(x / 2**0.5)), "erf"),
    (optimize, lambda x: x + kr.exp(kr.ones((2, 2))), "exp"),
    (optimize, lambda x: kr.exp(x) + kr.exp(x), "exp"),
    (optimize, lambda x: (kr.exp(x), x + 1)[1], "exp"),
    (decompose, attention, "softmax"),
    (decompose, lambda x: (x * 2).relu_(), "relu"),
    (decompose, lambda x: (kr.nn.relu(x), x + 1)[1], "relu"),
    (decompose, kr.functionalize(lambda x: kr.nn.silu(x.T)[0], "mutations_and_views"), "silu"),
]


class Counted:
    """An override that gives other numbers, and counts its calls."""

    def __init__(self):
        self.calls = 0

    def __call__(self, x, *args, **kwargs):
        self.calls += 1
        return x * 3

    def outcome(self, f):
        self.calls = 0
        return f(matrix()).tolist(), self.calls


@pytest.mark.parametrize("form", KEEPING)
@pytest.mark.parametrize(("rewrite", "f", "op"), REWRITES)
def test_an_override_is_called_whenever_it_was_installed(rewrite, f, op, form):
    earlier, override = form(rewrite(f, matrix())), Counted()
    earlier(matrix())
    with impl(op, "cpu", override):
        later = form(rewrite(f, matrix()))
        assert override.calls == 0
        assert override.outcome(earlier) == override.outcome(later) == override.outcome(f)
    for graph in earlier, later:
        assert kr.allclose(graph(matrix()), f(matrix()))


@pytest.mark.parametrize("rewrite", [optimize, decompose])
def test_a_graph_without_its_original_refuses_an_override(rewrite):
    graph = rewrite(attention, matrix())
    others = [interpreted(graph), loaded(retraced(graph))]
    for other in others:
        assert kr.allclose(other(matrix()), attention(matrix()))
        with impl("softmax", "cpu", Counted()), pytest.raises(kr.GuardError, match="softmax"):
            other(matrix())


def test_the_rewritten_nodes_run_while_nothing_can_tell():
    class Listing(kr.DispatchMode):
        def dispatch(self, op, args, kwargs):
            seen.append(op.name)
            return NotImplemented

    seen, x = [], matrix()
    graph = loaded(optimize(attention, x))
    x.requires_grad_()
    with impl("cos", "cpu", Counted()), kr.no_grad(), Listing():
        graph(x)
    assert seen == names(graph) == ["scaled_dot_product_attention"]


@pytest.mark.parametrize("rewrite", [optimize, decompose])
@pytest.mark.parametrize("is_early", [False, True])
def test_a_modes_kernel_for_one_operator_is_called(rewrite, is_early):
    graph = rewrite(attention, matrix())
    with impl("softmax", "functional", lambda x, axis: x * 3):
        graph = rewrite(attention, matrix()) if is_early else graph
        assert kr.allclose(*(kr.functionalize(f)(matrix()) for f in (graph, attention)))
        assert kr.allclose(graph(matrix()), attention(matrix()))


def gradient(f, x):
    return kr.grad(lambda x: f(x).sum())(x)


@pytest.mark.parametrize("form", KEEPING)
@pytest.mark.parametrize("rewrite", [optimize, decompose])
def test_a_derivative_that_is_installed_later_is_used(rewrite, form):
    graph = form(rewrite(attention, matrix()))
    with impl("softmax", "derivative", lambda grad, result, x, axis: grad * 5):
        assert kr.allclose(gradient(graph, matrix()), gradient(attention, matrix()))


def test_a_programs_operator_keeps_its_own_derivative():
    op = define("originals::straight_through(Tensor x) -> Tensor")
    impl(op, "composite", lambda x: kr.floor(x)[...])
    impl(op, "derivative", lambda grad, result, x: grad * 7)
    for f in op, kr.functionalize(lambda x: op(x)[::-1]):
        graph = decompose(f, matrix())
        assert op.name not in names(graph)
        for kept in graph, graph.optimize(), moved(graph):
            assert gradient(kept, matrix()).tolist() == [[7, 7], [7, 7]]
        for form in interpreted, retraced, loaded:
            assert form(graph)(matrix().requires_grad_()).tolist() == f(matrix()).tolist()
            with pytest.raises(NotImplementedError, match="straight_through"):
                gradient(form(graph), matrix())


def test_a_file_does_not_need_an_operator_that_was_decomposed(tmp_path):
    op = define("originals::only_here(Tensor x) -> Tensor")
    impl(op, "composite", lambda x: x * 2)
    impl(op, "derivative", lambda grad, result, x: grad * 7)
    decompose(op, kr.ones(())).save(tmp_path / "g.krg")
    code = (
        "import keyrail as kr; g = kr.load_graph('g.krg'); print(g(kr.ones(()))); kr.grad(g)(1.0)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.stdout == "2.0\n" and "NotImplementedError" in done.stderr


def test_a_decomposed_write_refuses_a_gradient_that_would_bypass_its_derivative():
    op = define("originals::double(Tensor(a!) x) -> ()")
    impl(op, "composite", lambda x: (x.multiply_(2), None)[1])
    impl(op, "derivative", lambda grad, result, x: grad * 7)
    graph, x = decompose(op, matrix()), matrix().requires_grad_() * 1
    graph(x)
    with pytest.raises(NotImplementedError, match="originals::double"):
        x.sum().backward()


@pytest.mark.parametrize("mode", ["fake", "real", "symbolic"])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: (x * 1).square_().relu_(),
        lambda x: kr.clip(x, 0, 1, out=kr.zeros_like(x)),
        kr.functionalize(lambda x: (x * 1).T.relu_()[1:] + kr.nn.sigmoid(x)[0]),
        kr.functionalize(
            lambda x: kr.nn.max_pool2d(x[None].mT.relu(), 2)[0], "mutations_and_views"
        ),
        kr.grad(lambda x: (kr.nn.sigmoid(x) * x).sum()),
    ],
)
def test_gradients_through_writes_and_views(f, mode):
    x = kr.asarray([[0.0, 1.0], [1.0, -2.0]])
    graph = kr.make_graph(f, mode, decompose=True)(x)
    assert {node.op for node in graph.nodes} <= kr.primitives()
    for form in KEEPING:
        assert kr.allclose(form(graph)(x), f(x))
        assert kr.allclose(gradient(form(graph), x), gradient(f, x))


@pytest.mark.parametrize("is_early", [False, True])
def test_a_frozen_leaf_gets_its_gradient(is_early):
    w = kr.ones(2).requires_grad_(is_early)
    graph = kr.make_graph(lambda x: x * (w * 3))(kr.ones(2)).optimize(freeze=True)
    w.requires_grad_()
    graph(kr.asarray([1.0, 2.0])).sum().backward()
    assert w.grad.tolist() == [3, 6]


def test_a_file_leaves_out_the_tensors_that_were_frozen():
    w = kr.ones(100_000)
    frozen = kr.make_graph(lambda x: x * w.sum())(kr.ones(2)).optimize(freeze=True)
    assert len(pickle.dumps(frozen)) < 10_000
    assert loaded(frozen)(kr.ones(2)).tolist() == [100_000] * 2


def test_a_gradient_goes_on_from_a_moved_copy_to_the_captured_leaf():
    w, x = kr.ones(2, kr.float32).requires_grad_(), kr.asarray([1, 2], kr.float32)
    graph = kr.make_graph(lambda x: x * w)(x).to("mtia")
    for _ in range(2):
        graph(x.to("mtia")).sum().backward()
    assert w.grad.tolist() == [2, 4]


# ---- Every operator that has a decomposition

DECOMPOSED = [op for op in kr.ops if op.attribute("samples") and op not in kr.primitives()]
POINTS = [[0.0, 1.0, -1.0, 0.5, 2.5], [0.25], [0.0, -0.0, 1.0, 1e3, -1e3, INF, -INF, math.nan]]


def is_float(x):
    return isinstance(x, kr.Tensor) and x.dtype.kind == "f"


def functions_of_floats(op):
    """A few small samples, each as a function of its floating-point arguments, and their shapes."""
    found = []
    for args, error, _ in draw(op):
        tensors = [x for x in args if isinstance(x, kr.Tensor)]
        if error is not None or any(x.size > 300 or x.dtype.kind == "c" for x in tensors):
            continue

        def f(*floats, args=args):
            rest = iter(floats)
            result = op(*(next(rest) * 1 if is_float(x) else x for x in args))
            y = result[0] if isinstance(result, (list, tuple)) else result
            return (y * kr.cos(kr.arange(y.size)).reshape(y.shape)).sum()

        shapes = [x.shape for x in args if is_float(x)]
        try:
            if shapes and f(*(kr.ones(s).requires_grad_() for s in shapes)).requires_grad:
                kr.grad(f)(*map(kr.ones, shapes))
                found.append((f, shapes))
        except (TypeError, ValueError, AttributeError, IndexError, RuntimeError):
            continue
    return random.Random(op.name).sample(found, min(len(found), 4))


@pytest.mark.parametrize("op", DECOMPOSED, ids=str)
def test_a_decomposed_graph_has_eagers_gradient_at_ties_bounds_and_infinities(op):
    rng = np.random.default_rng(0)
    for f, shapes in functions_of_floats(op):
        every = range(len(shapes))
        examples = list(map(kr.ones, shapes))
        graph = decompose(f, *examples)
        forms = [graph, loaded(graph.optimize()), kr.make_graph(graph)(*examples)]
        for points in POINTS:
            args = [kr.asarray(np.array(rng.choice(points, shape))) for shape in shapes]
            expected = kr.grad(f, every)(*args)
            for form in forms:
                try:
                    found = kr.grad(form, every)(*args)
                except NotImplementedError:
                    assert form is forms[-1]
                    continue
                for ours, eager in zip(found, expected, strict=True):
                    np.testing.assert_allclose(ours.numpy(), eager.numpy(), 1e-3, 1e-6)
