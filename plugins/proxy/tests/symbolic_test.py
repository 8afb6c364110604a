"""Graphs whose sizes and integers are variables."""

import pytest

import keyrail as kr


def seq(*shape):
    return kr.arange(1.0, kr.zeros(shape).size + 1).reshape(shape)


def symbolic(f, *args, **options):
    return kr.make_graph(f, "symbolic", **options)(*args)


def run(node, args):
    return node.op(*args)


def assert_serves(graph, f, *args):
    expected = f(*args)
    for result in graph(*args), graph.interpret(run, *args):
        assert (result.tolist(), result.stride()) == (expected.tolist(), expected.stride())


def test_text_holds_expressions_and_no_nodes_for_them():
    def f(x, n):
        return kr.full((n + 1, x.shape[1]), 2 * n), x[:n]

    assert str(symbolic(f, seq(5, 3), 2)).splitlines()[:2] == [
        "def graph(x: float64[s0, s1], n: int):",
        "    v0: int64[n + 1, s1] = full([n + 1, s1], 2 * n)",
    ]


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y: kr.concat([x, y]).reshape(-1),
        lambda x, y: x.T[::-1] @ x + y.sum(axis=0),
        lambda x, y: x[1:] * (x.shape[0] // 2 - y.shape[0] % 3),
        lambda x, y: x / x.shape[0] ** 0.5 + kr.arange(x.shape[1]),
        lambda x, y: x[:, None] - y,
    ],
)
def test_one_graph_serves_other_sizes(f):
    graph = symbolic(f, seq(4, 4), seq(4, 4))
    for rows, other_rows, columns in [(4, 4, 4), (3, 7, 2), (9, 2, 5)]:
        assert_serves(graph, f, seq(rows, columns), seq(other_rows, columns))


def test_a_branch_is_a_guard_that_names_its_source():
    def f(state):
        x = state["x"]
        return x.add_(1) if x.shape[1] > 4 else x

    graph = symbolic(f, {"x": seq(2, 6)})
    assert "state['x'].shape[1] >= 5" in graph.guards
    small = seq(2, 3)
    with pytest.raises(kr.GuardError, match=r"shape\[1\] >= 5, but state\['x'\]\.shape\[1\] is 3"):
        graph({"x": small})
    assert small.tolist() == seq(2, 3).tolist()


def test_sizes_0_and_1_are_guarded():
    graph = symbolic(lambda x, y: x + y, seq(1, 3), seq(4, 3))
    assert graph(seq(1, 2), seq(5, 2)).shape == (5, 2)
    with pytest.raises(kr.GuardError, match=r"x\.shape\[0\] == 1, but it is 4"):
        graph(seq(4, 3), seq(4, 3))
    with pytest.raises(kr.GuardError, match=r"y\.shape\[0\] >= 2"):
        graph(seq(1, 3), seq(0, 3))
    with pytest.raises(kr.GuardError, match=r"x\.ndim == 2, but it is 1"):
        graph(seq(3), seq(4, 3))


def test_a_slice_that_was_cut_short_grows():
    assert symbolic(lambda x: x[:4], seq(3))(seq(6)).tolist() == [1, 2, 3, 4]


def test_the_layout_that_a_reshape_relied_on_is_guarded():
    graph = symbolic(lambda x: x.reshape(-1), seq(2, 3))
    with pytest.raises(kr.GuardError, match=r"x\.stride\(\) == \(x\.shape\[1\], 1\)"):
        graph(seq(3, 2).T)


def test_strides_that_skip_are_variables():
    def f(x):
        return x[1:] * 2

    assert_serves(symbolic(f, seq(4, 6)[:, :3]), f, seq(5, 9)[:, 2:4])
    assert_serves(symbolic(f, seq(2, 4, 6)[..., :3]), f, seq(3, 5, 9)[..., 2:4])


def test_integers_are_inputs_and_outputs():
    graph = symbolic(
        lambda x, n, flag: (x * n, {"size": x.size - n, "big": n > 3}), seq(2), 5, True
    )
    product, facts = graph(seq(3), -7, True)
    assert (product.tolist(), facts) == ([-7, -14, -21], {"size": 10, "big": False})
    assert [str(item) for item in graph.inputs] == ["x", "n"]
    for bad in [2.0, True, seq(1), 2**64]:
        with pytest.raises(kr.GuardError, match="n is an int of 64 bits"):
            graph(seq(3), bad, True)
    with pytest.raises(kr.GuardError, match="flag == True"):
        graph(seq(3), 1, False)


def test_an_integer_that_python_needs_is_guarded():
    graph = symbolic(lambda x, n: sum(x * i for i in range(n)), seq(2), 3)
    assert graph(seq(3), 3).tolist() == [3, 6, 9]
    with pytest.raises(kr.GuardError, match="n == 3, but n is 4"):
        graph(seq(2), 4)


def test_arithmetic_that_python_would_refuse_or_widen_is_an_error():
    graph = symbolic(lambda x, n: x * (7 // n) + n * n, seq(2), 2)
    with pytest.raises(kr.GuardError, match="n is 0"):
        graph(seq(2), 0)
    with pytest.raises((OverflowError, kr.GuardError)):
        graph(seq(2), 2**40)


@pytest.mark.parametrize(
    ("dynamic", "shapes"),
    [
        (None, "(s0, s1) (s2,) (s3,) n"),
        (["x"], "(s0, s1) (4,) (5,)"),
        ("n", "(2, 3) (4,) (5,) n"),
        ({"x": -1, "cache": [0], "n": False}, "(2, s0) (s1,) (s2,)"),
        ({"cache": True, "cache[0]": False}, "(2, 3) (4,) (s0,)"),
    ],
)
def test_dynamic_narrows_the_variables(dynamic, shapes):
    graph = symbolic(lambda x, cache, n: x, seq(2, 3), [seq(4), seq(5)], 6, dynamic=dynamic)
    assert " ".join(str(getattr(item, "shape", item)) for item in graph.inputs) == shapes


def test_a_tensor_in_two_places_varies_as_either_asks():
    x, y = seq(2), seq(3)
    assert symbolic(lambda p, q: p + q, x, x, dynamic=["q"])(y, y).tolist() == [2, 4, 6]


def test_bad_dynamic():
    with pytest.raises(ValueError, match=r"names 'y'.*\['x'\]"):
        symbolic(lambda x: x, seq(2), dynamic=["y"])
    with pytest.raises(kr.AxisError, match="axis 1 is out of bounds for x"):
        symbolic(lambda x: x, seq(2), dynamic={"x": 1})
    with pytest.raises(TypeError, match="names of arguments"):
        kr.make_graph(abs, "symbolic", dynamic=[0])
    with pytest.raises(ValueError, match="needs mode='symbolic'"):
        kr.make_graph(abs, dynamic=["x"])


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: x[x > 2] * 2,
        lambda x: kr.zeros(kr.nonzero(x > 2)[0].shape[0] + 1),
        lambda x: x * (x > 2).sum().item(),
        lambda x: x[x.argmin().item(), ...],
        lambda x: kr.concat([kr.unique_values(x), x]),
    ],
)
def test_a_size_that_depends_on_data_is_a_variable(mode, f):
    graph = kr.make_graph(f, mode)(seq(4))
    for x in seq(4), seq(4) * 0, 9 - seq(4):
        assert_serves(graph, f, x)


def test_a_branch_on_data_is_refused_and_an_assumption_is_checked_at_its_node():
    with pytest.raises(kr.DataDependentError):
        symbolic(lambda x: x if x[x > 2].size > 1 else -x, seq(4))

    def f(x):
        large = x[x > 2]
        kr.assume(large.size > 1)
        return large if large.size > 1 else x

    graph = symbolic(f, seq(4))
    assert "    assert u0 >= 2" in str(graph).splitlines()
    assert graph(seq(5)).tolist() == [3, 4, 5]
    with pytest.raises(kr.GuardError, match="u0 >= 2, but u0 is 1, after masked_select"):
        graph(seq(3))


def test_expressions_can_be_inspected():
    graph = symbolic(lambda x, n: (x[x > 0], kr.zeros(x.shape[0] + n)), seq(3), 2)
    (size,), n = graph.inputs[0].shape, graph.inputs[1]
    (unknown,), (total,) = (output.shape for output in graph.outputs)
    assert (size.op, size.name, size.source, size.producer) == (
        "variable",
        "s0",
        "x.shape[0]",
        None,
    )
    assert (total.op, set(total.operands)) == ("+", {size, n})
    assert eval(str(total), {"s0": 4, "n": 5}) == 9
    assert graph.nodes[-1].args[0] == [total]
    assert unknown.producer is graph.outputs[0].producer


def test_a_graph_that_is_traced_again_keeps_its_variables_and_guards():
    def f(x, n):
        return x[x > n][:, None] * x.shape[0] if x.shape[0] > 2 else x

    inner = symbolic(f, seq(3), 1)
    for call in inner, lambda x, n: inner.interpret(run, x, n):
        outer = symbolic(call, seq(4), 2)
        assert_serves(outer, f, seq(7), 4)
        with pytest.raises(kr.GuardError, match=">= 3"):
            outer(seq(2), 1)


@pytest.mark.parametrize("inner_mode", ["fake", "real", "symbolic"])
def test_an_inner_trace_of_symbolic_sizes_is_right_or_guarded(inner_mode):
    def f(x, n):
        return kr.make_graph(lambda a, k: a * a.shape[0] + k, inner_mode)(x, n)(x, n)

    graph = symbolic(f, seq(3), 1)
    assert graph(seq(3), 1).tolist() == [4, 7, 10]
    if inner_mode == "symbolic":
        assert graph(seq(2), 5).tolist() == [7, 9]
    else:
        for args in (seq(2), 1), (seq(3), 2):
            with pytest.raises(kr.GuardError):
                graph(*args)


def test_overlap_is_guarded_at_the_sizes_of_each_call():
    graph = symbolic(lambda p, q: p.fill_(0).sum() + q, seq(2), seq(2))
    base = seq(6)
    assert graph(base[:3], base[3:]).tolist() == [4, 5, 6]
    with pytest.raises(kr.GuardError, match="q overlaps p"):
        graph(base[:4], base[3:])


def test_a_very_deep_expression_needs_no_deep_stack():
    def f(x, n):
        for i in range(20_000):
            n = (n * 3 + i) % 1009
        return x * n

    graph = symbolic(f, seq(2), 1)
    assert_serves(graph, f, seq(3), 77)
    assert len(str(graph)) < 10_000


def test_sizes_from_one():
    def f(x):
        y = kr.nn.softmax(x.T @ x) + x[-1]
        return kr.concat([y.reshape(-1), (x * x.sum(1, keepdims=True)).reshape(-1)])

    graph = symbolic(f, seq(3, 2), dynamic={"x": 0}, min_size=1)
    for rows in 1, 2, 5:
        assert_serves(graph, f, seq(rows, 2))
    with pytest.raises(kr.GuardError, match=">= 1"):
        graph(seq(0, 2))
    with pytest.raises(ValueError, match="min_size must be 1 or 2"):
        symbolic(f, seq(3, 2), min_size=0)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, y: x.squeeze(),
        lambda x, y: x + y,
        lambda x, y: x * 2 if x.shape[0] > 1 else x,
        lambda x, y: x.T.contiguous().add_(1) + x.T,
        lambda x, y: x.T.reshape(-1).add_(1) + x.sum(),
        lambda x, y: kr.broadcast_to(x, y.shape) * x[1:].sum(),
        lambda x, y: x.copy().copy_(y),
    ],
)
def test_a_size_of_one_gives_eagers_answer_or_fails_a_guard(f):
    graph = symbolic(f, seq(3, 2), seq(3, 2), min_size=1)
    for shapes in [(1, 2), (1, 2)], [(1, 2), (3, 2)], [(3, 2), (3, 1)], [(3, 1), (3, 1)]:
        try:
            result = graph(*(seq(*shape) for shape in shapes))
        except kr.GuardError:
            continue
        assert result.tolist() == f(*(seq(*shape) for shape in shapes)).tolist()
