"""Operators and kernels from Python."""

import itertools
import sys
import threading
import weakref

import numpy as np
import pytest
from support import assert_same, dies_soon, output_of

import keyrail as kr
from keyrail.library import impl

_numbers = itertools.count()
DEVICES = ["cpu", "mtia"]


def define(signature="(Tensor x) -> Tensor", **options):
    return kr.library.define(f"demo::op{next(_numbers)}{signature}", **options)


def seq(n, device="cpu"):
    return kr.arange(1, n + 1, dtype=kr.float32, device=device)


def names(graph):
    return [node.op.name for node in graph.nodes]


def doubler():
    """An operator that modes cannot see into."""
    op = define("(Tensor x, *, float by=2.0) -> Tensor", in_place=True, out=True)
    impl(op, "shape", lambda x, *, by: kr.empty_like(x))
    impl(op, "cpu", lambda x, *, by: kr.asarray(x.numpy() * np.float32(by)))
    return op


# ---- Defining


def test_a_defined_operator_is_like_any_other():
    op = kr.library.define(
        "demo::scale(Tensor x, float by=2) -> Tensor", doc="Hi", tags="pointwise"
    )
    assert kr.ops.demo.scale is op
    assert (op.doc, op.tags, op.plugin) == ("Hi", {"pointwise"}, None)
    with pytest.raises(NotImplementedError, match="demo::scale"):
        op(seq(2))

    @impl("demo::scale", "composite")
    def scale(x, by):
        return x * by

    assert (op(seq(2)).tolist(), op(seq(2), by=3).tolist()) == ([2, 4], [3, 6])
    assert kr.ops.probe.call(op, [seq(2)]).tolist() == [2, 4]
    assert repr(scale) == "<composite kernel of demo::scale>"
    with pytest.raises(ValueError, match="already defined"):
        kr.library.define("demo::scale(Tensor x, float by=2) -> Tensor", tags="pointwise")


@pytest.mark.parametrize(
    "marked",
    [
        "^",
        "demo::^(Tensor x) -> Tensor",
        "demo::bad(^Tensr x) -> Tensor",
        "demo::bad(Tensor x ^-> Tensor",
        "demo::bad(Tensor x, int ^x) -> Tensor",
        "demo::bad(Tensor x, int n=^0.5) -> Tensor",
        "demo::bad(Tensor x)^",
        "demo::bad(Tensor x) -> ^Tensor(a)",
    ],
)
def test_a_malformed_schema_is_refused_with_the_position(marked):
    with pytest.raises(ValueError, match=f"at position {marked.index('^')}:"):
        kr.library.define(marked.replace("^", ""))
    assert "demo::bad" not in kr.ops


@pytest.mark.parametrize(
    ("op", "key", "reason"),
    [
        ("no_such", "cpu", "there is no operator"),
        ("add", "cpus", "not one of the keys .*composite, cpu"),
        ("add", "shape", "rely on its own rule"),
        ("add_", "cpu", "derived from add"),
        ("read_data", "cpu", "relies on"),
        ("reshape", "cpu", "expands"),
        ("transpose", "cpu", "no device runs a view"),
        ("python::call", "composite", "service"),
    ],
)
def test_a_kernel_that_could_not_work_is_refused(op, key, reason):
    with pytest.raises(ValueError, match=reason):
        impl(op, key, abs)


def test_other_bad_arguments():
    with pytest.raises(TypeError, match="callable"):
        impl("add", "cpu", None)
    with pytest.raises(TypeError, match=r"kr\.ops"):
        impl(kr.add, "cpu", abs)
    with pytest.raises(ValueError, match="not one of the tags"):
        define(tags=["host_copy"])
    with pytest.raises(TypeError, match="string"):
        kr.library.define(3)
    with pytest.raises(RuntimeError, match="only a shape rule"):
        kr.library.unknown_size(max=3)


# ---- Under the modes


def test_a_composite_is_traced_as_what_it_calls():
    op = define("(Tensor x, Tensor[] others) -> (Tensor, Tensor[])")
    impl(op, "composite", lambda x, others: (x + 1, [x * other for other in others]))
    graph = kr.make_graph(lambda x: op(x, [x, x]), "symbolic")(seq(3))
    assert names(graph) == ["add", "multiply", "multiply"]
    assert graph(seq(2))[1][1].tolist() == [1, 4]


def test_a_device_kernel_and_a_rule_serve_every_form_and_device():
    op = doubler()
    assert op(seq(6)[::-2], by=3).tolist() == [18, 12, 6]
    x, out = seq(3), kr.zeros(3)
    assert kr.ops[op.name + "_"](x) is x and op(x, out=out) is out
    assert (x.tolist(), out.tolist()) == ([2, 4, 6], [4, 8, 12])
    y = op(seq(2, "mtia"))
    assert (y.device, y.tolist()) == ("mtia", [2, 4])
    assert kr.fallback_counts("mtia")[op.name] == 1
    with kr.fake_mode():
        y = op(kr.ones((5, 2), device="cuda"))
    assert (y.is_fake, y.shape, y.device) == (True, (5, 2), "cuda")


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_an_operator_with_a_rule_is_one_node(mode):
    op = doubler()
    graph = kr.make_graph(lambda x: op(x + 1, by=3), mode)(seq(3))
    assert names(graph) == ["add", op.name]
    assert graph(seq(3) * 2).tolist() == [9, 15, 21]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("keys", [["composite"], ["device"], ["composite", "shape"]])
@pytest.mark.parametrize("remove", ["mutations", "mutations_and_views"])
def test_an_operator_that_writes(device, keys, remove):
    op = define("(Tensor(a!) total, Tensor x) -> Tensor(a!)")
    for key in keys:
        kernel = (lambda total, x: total) if key == "shape" else kr.Tensor.add_
        impl(op, device if key == "device" else key, kernel)

    def f(x):
        y = x + 0
        view = y[1:]
        assert op(view, y[:-1]) is view
        op(x[:1], y[-1:])
        return y

    graph = kr.make_graph(kr.functionalize(f, remove=remove))(seq(4, device))
    assert [node.op.name for node in graph.nodes if node.op.mutates] == ["copy_"]
    for way in [f, kr.functionalize(f, remove=remove), graph, kr.make_graph(f)(seq(4, device))]:
        x = seq(4, device)
        assert (way(x).tolist(), x.tolist()) == ([1, 3, 5, 7], [8, 2, 3, 4])
    x = seq(4, device)
    with kr.fake_mode():
        assert f(x).is_fake
    assert x.tolist() == [1, 2, 3, 4]


def test_an_operator_that_returns_a_view():
    op = define("(Tensor(a) x) -> Tensor(a)")
    rule = impl(op, "shape", lambda x: x[1::2])

    def f(x):
        op(x).fill_(0)
        return x + 0

    for way in [f, kr.functionalize(f), kr.make_graph(kr.functionalize(f))(seq(4))]:
        assert way(seq(4)).tolist() == [1, 0, 3, 0]
    rule.remove()
    impl(op, "shape", lambda x: x + 1)
    with pytest.raises(ValueError, match="must give a view of the tensor 'x'"):
        op(seq(4))


def test_sym_ints_stay_symbolic():
    square_sum = define("(SymInt a, SymInt b) -> SymInt")
    impl(square_sum, "composite", lambda a, b: a * a + b * b)
    repeat = define("(Tensor x, SymInt times) -> Tensor")
    impl(repeat, "shape", lambda x, times: kr.empty(x.shape[0] * times, dtype=x.dtype))
    impl(repeat, "cpu", lambda x, times: kr.asarray(np.tile(x.numpy(), times)))
    assert square_sum(3, 4) == 25
    with kr.fake_mode() as mode:
        n = mode.symbolic(3, "n")
        assert type(square_sum(n, 4)) is kr.SymInt
        assert type(kr.ops.probe.call(square_sum, [n, n])) is kr.SymInt
        assert mode.guards == []

    def f(x, n):
        return repeat(x, square_sum(x.shape[0], n))

    graph = kr.make_graph(f, "symbolic")(seq(3), 4)
    assert graph(seq(2), 1).tolist() == [1, 2] * 5


def test_a_rule_can_give_a_sym_int():
    op = define("(Tensor x) -> (Tensor, SymInt)")
    impl(op, "shape", lambda x: (x, 2 * x.shape[0]))
    impl(op, "cpu", lambda x: (-x, 2 * len(x)))
    graph = kr.make_graph(lambda x: kr.zeros(op(x)[1]), "symbolic")(seq(3))
    assert graph(seq(5)).shape == (10,)
    assert kr.functionalize(op)(seq(3))[1] == kr.make_graph(op)(seq(3))(seq(3))[1] == 6
    with kr.fake_mode():
        assert op(kr.asarray([1.0, 2.0]))[1] == 4
    with impl(op, "shape", lambda x: (x, None)):
        assert op(seq(2))[1] == 4
        with kr.fake_mode(), pytest.raises(kr.DataDependentError):
            op(seq(2))


def test_a_size_that_depends_on_data():
    op = define(tags="dynamic_shape")
    impl(op, "shape", lambda x: kr.empty(kr.library.unknown_size(max=x.size), dtype=x.dtype))
    impl(op, "cpu", lambda x: x[x > 2])
    assert op(seq(5)).tolist() == [3, 4, 5]
    graph = kr.make_graph(lambda x: op(x) + 1)(seq(3))
    assert graph(seq(3) + 1).tolist() == [4, 5]
    untagged = define()
    impl(untagged, "shape", lambda x: x[x > 2])
    with pytest.raises(kr.DataDependentError, match="unknown_size"):
        untagged(seq(3))


def test_fake_mode_runs_no_kernel_even_on_a_literal():
    op = doubler()
    with impl(op, "cpu", lambda x, *, by: 1 / 0), kr.fake_mode():
        assert op(kr.asarray([1.0, 2.0])).shape == (2,)


def test_a_rule_cannot_read_or_change_its_arguments():
    op = define()
    impl(op, "cpu", lambda x: x.T)
    x = kr.ones((2, 3))
    with impl(op, "shape", lambda x: x.transpose_().fill_(5)):
        assert op(x).shape == (3, 2)
    assert_same(x, np.ones((2, 3)))
    with (
        impl(op, "shape", lambda x: x if x.sum() > 0 else x.T),
        pytest.raises(kr.DataDependentError),
    ):
        op(x)


def test_a_call_that_sets_a_keyword_passes_over_a_kernel_that_lacks_it():
    op, x = kr.ops.scaled_dot_product_attention, kr.ones((1, 1))
    with impl(op, "cpu", lambda q, k, v, mask, is_causal, *, scale: v * scale):
        assert op(x, x, x, scale=5.0).item() == 5
        assert op(x, x, x, scale=5.0, bias=x).item() == op(x, x, x, safe_softmax=False).item() == 1


def test_a_device_kernel_overrides_a_composite_that_has_no_rule():
    op = define()
    impl(op, "composite", lambda x: x + 1)
    with impl(op, "mtia", lambda x: x + 100):
        assert [op(seq(1, device)).item() for device in DEVICES] == [2, 101]
        assert names(kr.make_graph(op)(seq(2))) == [op.name]
        assert names(kr.make_graph(op, decompose=True)(seq(2))) == ["add"]
    assert op(seq(1, "mtia")).item() == 2
    assert names(kr.make_graph(op)(seq(2))) == ["add"]


def test_a_mode_s_kernel_stands_in_while_the_mode_is_on():
    op = doubler()
    with impl(op, "proxy", lambda x, *, by: op(x - 1, by=by) + by):
        graph = kr.make_graph(op)(seq(2))
        assert names(graph) == ["subtract", op.name, "add"]
        assert graph(seq(2)).tolist() == op(seq(2)).tolist() == [2, 4]

    def f(x):
        x += 1
        return op(x)

    with impl(op, "functional", lambda x, *, by: x * -by):
        assert kr.functionalize(f)(seq(2)).tolist() == [-4, -6]

    ruleless = define()
    impl(ruleless, "fake", lambda x: kr.empty(7))
    with kr.fake_mode():
        escaped = ruleless(seq(2))
    assert (escaped.is_fake, escaped.shape, ruleless(escaped).is_fake) == (True, (7,), True)


def test_kernels_for_autocast_and_autograd():
    op, x = doubler(), seq(2)
    with impl(op, "autocast", lambda x, *, by: op(x.astype(kr.float64), by=by)):
        with kr.autocast(kr.bfloat16):
            assert op(x).dtype == kr.float64
        assert op(x).dtype == kr.float32
    with impl(op, "autograd", lambda x, *, by: x * by):
        assert kr.grad(lambda x: op(x, by=5).sum())(x).tolist() == [5, 5]


# ---- Derivatives


@pytest.mark.parametrize("device", DEVICES)
def test_a_derivative_serves_eagerly_to_second_order_and_traced(device):
    op = define("(Tensor x, Tensor y, *, int power=2) -> Tensor")
    impl(op, "shape", lambda x, y, *, power: x)
    impl(op, "cpu", lambda x, y, *, power: kr.asarray(x.numpy() ** power * y.numpy()))

    @impl(op, "derivative")
    def derivative(grad, result, x, y, *, power):
        return grad * power * result / x, grad * x**power

    x, y = seq(2, device).requires_grad_(), (seq(2, device) * 5).requires_grad_()
    op(x, y, power=3).sum().backward()
    assert (x.grad.tolist(), y.grad.tolist()) == ([15, 120], [1, 8])

    slope = kr.grad(lambda x: op(x, kr.ones_like(x), power=3).sum())
    assert kr.grad(lambda x: slope(x).sum())(seq(2, device)).tolist() == [6, 12]
    assert kr.make_graph(slope, "symbolic")(seq(2, device))(seq(3, device)).tolist() == [3, 12, 27]


def test_a_derivative_overrides_a_composite_s_and_a_built_in_one():
    op = define()
    impl(op, "composite", lambda x: x * 3)
    slope = kr.grad(lambda x: (op(x) + kr.negative(x)).sum())
    assert slope(seq(1)).item() == 2
    with impl(op, "derivative", lambda grad, result, x: grad * 10):
        assert slope(seq(1)).item() == 9
    with impl("negative", "derivative", lambda grad, result, x: grad * 100):
        assert slope(seq(1)).item() == 103
    with impl("negative", "derivative", lambda grad, result, x: NotImplemented):
        assert slope(seq(1)).item() == 2
        x = seq(1).requires_grad_()
        y = kr.negative(x).sum()
    y.backward()
    assert (x.grad.item(), slope(seq(1)).item()) == (-1, 2)


@pytest.mark.parametrize("gradient", ["text", kr.ones(3), (None, None, None)])
def test_a_wrong_gradient_raises(gradient):
    op = doubler()
    impl(op, "derivative", lambda grad, result, x, *, by: gradient)
    with pytest.raises((TypeError, ValueError, RuntimeError)):
        kr.grad(lambda x: op(x).sum())(seq(2))


# ---- Overrides


def test_overrides_stack_and_come_off_in_any_order():
    x = seq(1)
    first = impl("negative", "cpu", lambda x: x + 10)
    with impl("negative", "cpu", lambda x: x + 20):
        assert (-x).item() == 21
        first.remove()
        first.remove()
        assert (-x).item() == 21
    assert (-x).item() == -1


@pytest.mark.parametrize("key", ["cpu", "composite", "shape", "fake"])
def test_not_implemented_passes_the_call_to_the_kernel_beneath(key):
    op = define()
    impl(op, "shape", lambda x: x)
    impl(op, "composite" if key == "composite" else "cpu", lambda x: x + 1)
    seen = []
    with impl(op, key, lambda x: seen.append(x.shape) or NotImplemented):
        assert op(seq(2)).tolist() == [2, 3]
        with kr.fake_mode():
            assert op(seq(2)).is_fake
    assert seen


def test_a_built_in_composite_can_be_overridden_in_part():
    with impl("contiguous", "composite", lambda x: NotImplemented if x.ndim == 1 else x.copy()):
        x, y = seq(2), kr.ones((2, 2))
        assert x.contiguous() is x and y.contiguous() is not y
    op = define()
    impl(op, "composite", lambda x: NotImplemented)
    with pytest.raises(NotImplementedError, match="returned NotImplemented"):
        op(x)


def test_the_dispatch_cache_is_hit_and_a_change_clears_it():
    op, x = define(), seq(2)
    impl(op, "composite", lambda x: x + 1)

    def misses():
        before = kr.library.dispatch_tables_built()
        for _ in range(20):
            op(x)
        return kr.library.dispatch_tables_built() - before

    assert misses() >= 1
    assert misses() == 0
    with impl(op, "composite", lambda x: x + 2):
        assert [misses(), misses()] == [1, 0]
    assert [misses(), misses()] == [1, 0]


def test_a_kernel_that_removes_itself_finishes_and_is_freed():
    def kernel(x):
        handle.remove()
        return -x + 100

    handle, reference = impl("negative", "cpu", kernel), weakref.ref(kernel)
    del kernel
    assert (-seq(1)).item() == 99
    assert dies_soon(reference)


def test_overrides_come_and_go_while_other_threads_dispatch():
    seen, done = set(), threading.Event()

    def work(size):  # The large size lets go of the GIL before it calls the kernel.
        x = kr.ones(size)
        while not done.is_set():
            seen.add((size, kr.negative(x)[-1].item()))

    sizes = [1, 2, 100_000]
    threads = [threading.Thread(target=work, args=(size,)) for size in sizes]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for thread in threads:
            thread.start()
        for turn in range(200_000):
            with impl("negative", "cpu", lambda x: x * 7):
                done.wait(1e-5)
            if turn > 300 and len(seen) >= 6:
                break
            done.wait(1e-5)
    finally:
        done.set()
        for thread in threads:
            thread.join()
        sys.setswitchinterval(interval)
    assert seen == set(itertools.product(sizes, [-1, 7]))


# ---- Kernels that misbehave


def a_fake(x):
    with kr.fake_mode():
        return kr.empty_like(x)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("key", ["device", "composite"])
@pytest.mark.parametrize(
    ("kernel", "error", "message"),
    [
        (lambda x: None, TypeError, "gave None for result 0, which must be a tensor"),
        (lambda x: 1.5, TypeError, "must be a tensor"),
        (lambda x: x.numpy(), TypeError, "must be a tensor"),
        (lambda x: (x, x), TypeError, "must be a tensor"),
        (lambda x: x[1:], ValueError, "where the shape rule says"),
        (lambda x: x[None], ValueError, "where the shape rule says"),
        (lambda x: x > 0, ValueError, "where the shape rule says"),
        (lambda x: x.to("mtia:1"), ValueError, "mtia:1"),
        (a_fake, ValueError, "no data"),
        (lambda: None, TypeError, "takes 0 positional arguments"),
    ],
)
def test_a_wrong_result_raises(device, key, kernel, error, message):
    op = define()
    impl(op, "shape", lambda x: x)
    impl(op, device if key == "device" else key, kernel)
    with pytest.raises(error, match=message):
        op(seq(3, device))


@pytest.mark.parametrize(
    ("results", "value", "message"),
    [
        ("()", 1, "must return None"),
        ("(int, int)", (1, 2, 3), "a tuple of 2 results, not 3"),
        ("(int, int)", 1, "a tuple of 2 results, not 1"),
        ("(Tensor, int)", (seq(1), "2"), "'result 1' must be an integer"),
        ("Tensor[]", [seq(1), None], "a list of tensors"),
        ("SymInt", 1.5, "must be an integer"),
    ],
)
def test_a_wrong_count_or_type_raises(results, value, message):
    op = define(f"() -> {results}")
    impl(op, "composite", lambda: value)
    with pytest.raises(TypeError, match=message):
        op()


def test_the_device_and_the_shape_are_checked_in_every_role():
    op = define()
    with impl(op, "mtia", lambda x: x.to("cpu")), pytest.raises(ValueError, match="on cpu for"):
        op(seq(2, "mtia"))
    with impl(op, "shape", lambda x: kr.empty(2)), pytest.raises(ValueError, match="on cpu for"):
        op(seq(2, "mtia"))
    for kernel in [lambda x: x[1:], lambda x: x.to("mtia")]:
        refused = pytest.raises(ValueError, match="the Python kernel gave")
        with impl("negative", "fake", kernel), kr.fake_mode(), refused:
            kr.negative(seq(2))


def test_a_result_never_aliases_an_argument_unless_the_schema_says_so():
    op = define()
    impl(op, "cpu", lambda x: x)
    x = seq(2)
    with impl(op, "shape", lambda x: x):
        assert not kr.shares_storage(op(x), x)


def test_endless_recursion_raises_on_any_stack():
    program = """
        import sys, threading
        import keyrail as kr

        class Reentering(kr.DispatchMode):
            def dispatch(self, op, args, kwargs):
                with self:
                    return op(*args, **kwargs)

        def recurse():
            x = kr.ones(2)
            for key in ["composite", "cpu", "shape"]:
                with kr.library.impl(op, key, lambda x: op(x)):
                    attempt(op, x)
            with Reentering():
                attempt(kr.negative, x)
            print((-x).tolist() == [-1, -1])

        def attempt(function, x):
            try:
                function(x)
            except RecursionError:
                print("raised", end=" ")

        sys.setrecursionlimit(1_000_000)
        op = kr.library.define("demo::loop(Tensor x) -> Tensor")
        recurse()
        threading.stack_size(256 << 10)
        threading.Thread(target=recurse).start()
    """
    assert output_of(program).splitlines() == ["raised " * 4 + "True"] * 2


def test_an_exception_leaves_no_mode_on_and_reaches_a_graph_s_caller():
    class Oops(Exception):
        pass

    def fail(x, *, by):
        raise Oops

    op = doubler()
    graph = kr.make_graph(op)(seq(2))
    for key, way in [("cpu", graph), ("cpu", kr.functionalize(op)), ("shape", kr.make_graph(op))]:
        with impl(op, key, fail), pytest.raises(Oops) as caught:
            way(seq(2))
        assert caught.traceback[-1].name == "fail"
        assert op(seq(2)).tolist() == [2, 4]


def test_a_kernel_with_no_rule_cannot_hand_back_its_argument():
    op = kr.library.define("demo::unruly(Tensor x) -> Tensor")
    kr.library.impl(op, "cpu", lambda x: x[::-1])
    x = kr.arange(3.0)
    assert op(x).tolist() == [2, 1, 0] and not kr.shares_storage(op(x), x)


def test_a_rule_that_traces_itself_fails_at_once():
    op = kr.library.define("demo::self_tracing(Tensor x) -> Tensor")
    calls = []

    def rule(x):
        calls.append(None)
        assert len(calls) < 1000
        return kr.make_graph(kr.functionalize(op))(x)(x)

    kr.library.impl(op, "shape", rule)
    with pytest.raises(RecursionError):
        op(kr.ones(1))
    assert len(calls) < 200
