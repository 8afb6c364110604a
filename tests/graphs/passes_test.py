"""Graph.optimize and Graph.to."""

import pickle
import random

import numpy as np
import pytest

import keyrail as kr


def seq(n=4):
    return kr.arange(1.0, n + 1)


def names(graph):
    return [node.op.name for node in graph.nodes]


def outcome(f):
    """Two calls, with the results of the first spoiled in between."""
    seen = []
    for _ in range(2):
        x = seq()
        results = f(x)
        tensors = [x, *(results if isinstance(results, tuple) else [results])]
        seen.append([(t.tolist(), t.dtype, t.stride(), t.readonly) for t in tensors])
        seen.append([(a is b, kr.shares_storage(a, b)) for a in tensors for b in tensors])
        for tensor in tensors:
            tensor.fill_(-1)
    return repr(seen)


def unused_writes(x):
    y = x * 2
    z = y + 1
    y[1:] += 5
    return z


def write_through_a_view(x):
    y = x * 2
    y[1:].add_(1)
    return y


def write_between(x):
    before = x + 1
    x[1:].add_(1)
    return before * (x + 1)


def one_copy_is_written(x):
    a, b = x + 1, x + 1
    a += 1
    return a * b


def one_view_is_relaid(x):
    a, b = x[1:], x[1:]
    a.unsqueeze_(0)
    return a + 0, b + 0


def a_constant_is_written(x):
    c = kr.arange(4.0) * 2
    c += x
    return c + 0


def a_constant_is_handed_over(x):
    y = kr.arange(4.0) * 2
    x.set_(y)
    y.add_(1)
    return x + 0


def a_written_view_and_its_twin_are_returned(x):
    return x[1:].add_(1), x[1:]


CASES = [
    (lambda x: (kr.exp(x).sum(), x + 1)[1], ["add"]),
    (unused_writes, ["multiply", "add"]),
    (write_through_a_view, ["multiply", "slice", "add_"]),
    (lambda x: (x.add_(1), kr.ones(2))[1], ["add_", "ones"]),
    (lambda x: kr.exp(x + 1) * kr.exp(x + 1), ["add", "exp", "multiply"]),
    (lambda x: x[1:] * x[1:], ["slice", "multiply"]),
    (lambda x: (x * kr.asarray([2.0])) - (x * kr.asarray([2.0])), ["multiply", "subtract"]),
    (lambda x: 1 / (x * 0.0) - 1 / (x * -0.0), ["multiply", "divide"] * 2 + ["subtract"]),
    (lambda x: kr.copysign(x, np.nan) - kr.copysign(x, -np.nan), ["copysign"] * 2 + ["subtract"]),
    (lambda x: x / kr.asarray([0.0]) - x / kr.asarray([-0.0]), ["divide"] * 2 + ["subtract"]),
    (lambda x: (x + 1, x + 1), ["add", "add"]),
    (
        lambda x: ((x + 1) * 2, (x + 1)[1:], (x + 1)[1:]),
        ["add", "multiply", "slice", "add", "slice"],
    ),
    (a_written_view_and_its_twin_are_returned, ["slice", "add_", "slice"]),
    (write_between, ["add", "slice", "add_", "add", "multiply"]),
    (one_copy_is_written, ["add", "add", "add_", "multiply"]),
    (one_view_is_relaid, ["slice", "slice", "unsqueeze_", "add", "add"]),
    (lambda x: x + (kr.arange(8.0) * 2)[::2], ["add"]),
    (lambda x: kr.exp(kr.arange(4.0) * 2), ["copy"]),
    (lambda x: (kr.arange(4.0) * 2)[1:], ["copy", "slice"]),
    (lambda x: kr.asarray([1.0, 2.0]), ["literal"]),
    (lambda x: x * (kr.asarray([1.0, 2.0]) + 1)[1].item(), ["multiply"]),
    (lambda x: x + kr.ones(2**18)[:4], ["ones", "slice", "add"]),
    (a_constant_is_written, ["copy", "add_", "add"]),
    (a_constant_is_handed_over, ["copy", "set_", "add_", "add"]),
]


@pytest.mark.parametrize(("f", "expected"), CASES)
def test_optimize(f, expected):
    graph = kr.make_graph(f)(seq())
    text = str(graph)
    assert names(graph.optimize()) == expected
    assert outcome(graph.optimize()) == outcome(f)
    assert names(graph.optimize().optimize()) == expected
    assert str(graph) == text


MAKERS = [
    "kr.arange(4.0)",
    "kr.asarray([3.0, 1.0, 4.0, 1.0])",
    "weight[::-1]",
    "{0}[::-1]",
    "{0}[...]",
]
MAKERS += ["{0} + {1}", "{0} * 2", "{0}.copy()", "kr.roll({0}, 1)", "{0}.as_strided((4,), (1,), 0)"]
WRITERS = ["{0}.add_({1})", "{0}[1:3].fill_(7)", "{0}.unsqueeze_(0).squeeze_(0)", "{0}.set_({1})"]


def repetitive_program(seed):
    rng, names, made, lines = random.Random(seed), ["x"], [], []
    for i in range(rng.randint(3, 14)):
        operands = rng.choices(names, k=2)
        if rng.random() < 0.15:
            lines.append(rng.choices(WRITERS, [3, 3, 1, 1])[0].format(*operands))
            continue
        repeats = made and rng.random() < 0.4
        made.append(rng.choice(made) if repeats else rng.choice(MAKERS).format(*operands))
        names.append(f"v{i}")
        lines.append(f"v{i} = {made[-1]}")
    returned = [f"{name}{rng.choice(['', ' + 0'])}," for name in rng.choices(names, k=3)]
    return "\n    ".join(["def f(x):", *lines, f"return {' '.join(returned)}"])


def test_random_programs_that_repeat_themselves():
    before = after = 0
    for seed in range(1500):
        source = repetitive_program(seed)
        ours, eager = ({"kr": kr, "weight": seq()} for _ in range(2))
        for scope in ours, eager:
            exec(source, scope)
        f = kr.functionalize(ours["f"]) if seed % 3 == 0 else ours["f"]
        graph = kr.make_graph(f)(seq())
        optimized = graph.optimize()
        loaded = pickle.loads(pickle.dumps(optimized))
        expected = outcome(eager["f"])
        assert outcome(optimized) == outcome(loaded) == expected, f"{source}\n{optimized}"
        before, after = before + len(graph.nodes), after + len(optimized.nodes)
    assert after < 0.7 * before


def test_inputs_that_overlap_are_one_memory():
    def f(p, q):
        before = q + 1
        p.fill_(0)
        return before * (q + 1)

    a, b = seq(), seq()
    assert (
        kr.make_graph(f)(a[:3], a[1:]).optimize()(a[:3], a[1:]).tolist() == f(b[:3], b[1:]).tolist()
    )


def test_an_unused_captured_tensor_is_dropped_unless_a_guard_names_it():
    base, unused = seq(), seq()
    head = base[:2]
    graph = kr.make_graph(lambda: (head * unused[:2], base.add_(1))[1])().optimize()
    assert graph().tolist() == [2, 3, 4, 5]
    assert all(graph.constant(value) is not unused for value in graph.constants)


def test_random_draws_stay_apart_and_in_step():
    def make(rng):
        def f(x):
            rng.random(4)
            return x + rng.random(4) - rng.random(4)

        return f

    graph = kr.make_graph(make(kr.random.default_rng(1)))(seq()).optimize(freeze=True)
    assert names(graph).count("random_uniform") == 2
    assert outcome(graph) == outcome(make(kr.random.default_rng(1)))


def test_captured_tensors_stay_live_unless_frozen():
    weight = kr.ones((2, 4))
    graph = kr.make_graph(lambda x: x @ (weight * 2).T)(seq())
    live, frozen = graph.optimize(), graph.optimize(freeze=True)
    weight += 1
    assert (names(frozen), frozen(seq()).tolist()) == (["linear"], [20, 20])
    assert live(seq()).tolist() == [40, 40]


def test_guards_and_checks_of_data_stay():
    def f(x, index):
        x[index]
        return x * 2 if x.sum() > 0 else x

    graph = kr.make_graph(f, "real")(seq(), kr.asarray([0])).optimize()
    with pytest.raises(IndexError):
        graph(seq(), kr.asarray([9]))
    with pytest.raises(kr.GuardError):
        graph(-seq(), kr.asarray([0]))
    singular = kr.make_graph(lambda x: x + kr.linalg.inv(kr.zeros((4, 4))))(seq()).optimize()
    with pytest.raises(kr.linalg.LinAlgError):
        singular(seq())


def ints(*numbers):
    return kr.asarray(numbers)


@pytest.mark.parametrize(
    ("check", "good", "bad", "error"),
    [
        (lambda n: 2**n, ints(1), ints(-1), ValueError),
        (lambda n: n.copy().pow_(n), ints(1), ints(-1), ValueError),
        (lambda n: kr.nn.cross_entropy(kr.ones((1, 2)), n), ints(1), ints(2), IndexError),
        (lambda n: kr.searchsorted(seq(1), seq(), sorter=n), ints(0), ints(5), IndexError),
        (lambda n: kr.repeat(seq(1), n), ints(1), ints(-1), ValueError),
        (lambda n: kr.ones(2, kr.int8) + n, 5, 300, OverflowError),
        (lambda n: kr.full(2, n, dtype=kr.uint8), 5, -1, OverflowError),
        (lambda n: kr.ones(2) * (1 // n), 5, 0, ZeroDivisionError),
        (lambda n: kr.ones(n), 5, -1, ValueError),
    ],
)
def test_a_call_that_is_made_for_its_error_stays(check, good, bad, error):
    def f(x, n):
        check(n)
        return x + 1

    graph = kr.make_graph(f, "symbolic")(seq(), good).optimize()
    assert graph(seq(), good).tolist() == [2, 3, 4, 5]
    with pytest.raises(error):
        f(seq(), bad)
    with pytest.raises((error, kr.GuardError)):
        graph(seq(), bad)


def test_calls_of_the_programs_own_operators_are_neither_dropped_nor_folded():
    calls = []
    op = kr.library.define("passes::counted(Tensor x) -> Tensor")
    kr.library.impl(op, "shape", kr.empty_like)
    kr.library.impl(op, "cpu", lambda x: calls.append(x.size) or x + 1)
    graph = kr.make_graph(lambda x: (op(x[1:]), op(x) + op(x) + op(kr.ones(1)))[1])(seq())
    assert graph.optimize()(seq()).tolist() == [6, 8, 10, 12]
    assert calls == [3, 4, 1]


def test_symbolic_graphs():
    def f(x):
        return x[x > 2].sum() + kr.arange(x.shape[0]) * kr.arange(x.shape[0]) + kr.ones(3).sum()

    graph = kr.make_graph(f, "symbolic")(seq()).optimize()
    assert (names(graph).count("arange"), names(graph).count("ones")) == (1, 0)
    assert graph(seq(7)).tolist() == f(seq(7)).tolist()


def test_passes_are_not_traced_and_need_no_device():
    graph = kr.make_graph(lambda x: x + kr.ones(4) * 2)(seq())
    made = []
    outer = kr.make_graph(lambda x: made.append(graph.optimize()) or made[0](x))(seq())
    assert (names(outer), outer(seq()).tolist()) == (["add"], [3, 4, 5, 6])
    absent = graph.to("absent").optimize()
    with kr.fake_mode():
        assert absent(kr.ones(4, device="absent")).device == "absent:0"


def test_to_moves_inputs_constants_and_factories():
    state = np.zeros(5, np.float32)
    total, tail = kr.asarray(state[:4]), kr.asarray(state[2:])

    def f(x):
        total.add_(
            x + kr.asarray([1.0], dtype=kr.float32) + kr.ones(4, dtype=kr.float32, device="cpu")
        )
        return tail * 2, kr.ops.add(1, 2)

    x = seq().astype(kr.float32)
    graph = kr.make_graph(f)(x)
    moved = graph.to("mtia:1")
    with kr.no_fallback():
        y, number = moved(x.to("mtia:1"))
    assert (y.tolist(), y.device, number.item(), number.device) == (
        [10, 12, 0],
        "mtia:1",
        3,
        "mtia:1",
    )
    assert {value.device for value in moved.inputs + moved.outputs} == {kr.Device("mtia:1")}
    assert not state.any()
    assert moved.to("cpu")(x)[0].tolist() == [20, 24, 0]
    with pytest.raises(kr.GuardError, match="mtia:1"):
        moved(x)
    graph.to("cpu")(x)
    assert state.tolist() == [3, 4, 5, 6, 0]


def test_to_a_device_that_is_not_here():
    weight = seq()
    with pytest.raises(kr.DeviceError, match="absent"):
        kr.make_graph(lambda x: x + weight)(seq()).to("absent")
    with pytest.raises(ValueError, match="not a device"):
        kr.make_graph(kr.exp)(seq()).to("no such")
    with kr.fake_mode():
        fake = seq()
    graph = kr.make_graph(lambda x: x + fake)(seq()).to("absent")
    with kr.fake_mode():
        assert graph(kr.ones(4, device="absent")).device == "absent:0"
