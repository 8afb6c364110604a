"""Whatever a traced function asks Keyrail is guarded, in every form that its graph can take."""

import pickle

import numpy as np
import pytest

import keyrail as kr

MODES = ["fake", "real", "symbolic"]
# Each makes a graph from a function and its examples.
FORMS = {
    "plain": lambda f, mode, *args: kr.make_graph(f, mode)(*args),
    "functional": lambda f, mode, *args: kr.make_graph(kr.functionalize(f), mode)(*args),
    "optimized": lambda f, mode, *args: kr.make_graph(f, mode)(*args).optimize(),
    "moved": lambda f, mode, *args: kr.make_graph(f, mode)(*args).to("cpu"),
    "nested": lambda f, mode, *args: kr.make_graph(kr.make_graph(f, mode)(*args), mode)(*args),
    "saved": lambda f, mode, *args: pickle.loads(pickle.dumps(kr.make_graph(f, mode)(*args))),
}


def tracer(forms):
    @pytest.fixture(params=[(form, mode) for form in forms for mode in MODES], ids="-".join)
    def fixture(request):
        form, mode = request.param
        return lambda f, *args: FORMS[form](f, mode, *args)

    return fixture


trace = tracer(FORMS)
# A loaded graph has its own copies of captured tensors.
trace_by_reference = tracer([form for form in FORMS if form != "saved"])


def seq(n):
    return kr.arange(1.0, n + 1)


def read_only(x):
    return kr.broadcast_to(x, x.shape)


def test_shared_storage(trace):
    def f(p, q):
        return p * 0 if kr.shares_storage(p[1:], q) else p + q

    x, y = seq(4), seq(4)
    apart, together = trace(f, x[:2], y[2:]), trace(f, x[:2], x[2:])
    assert apart(y[:2], x[2:]).tolist() == [4, 6]
    assert together(y[:2], y[2:]).tolist() == [0, 0]
    with pytest.raises(kr.GuardError, match="not shares_storage"):
        apart(x[:2], x[2:])
    with pytest.raises(kr.GuardError, match="they do not"):
        together(x[:2], y[2:])


@pytest.mark.parametrize("imported", [False, True])
def test_storage_that_is_shared_with_a_captured_tensor(trace_by_reference, imported):
    array = np.ones(4)
    table = kr.asarray(array) if imported else seq(4)

    def f(x):
        return x * kr.shares_storage(x, table)

    inside = kr.asarray(array[:2]) if imported else table[:2]
    graph = trace_by_reference(f, inside)
    assert graph(inside).tolist() == inside.tolist()
    with pytest.raises(kr.GuardError):
        graph(seq(4)[:2])
    with pytest.raises(kr.GuardError):
        trace_by_reference(f, seq(4)[:2])(inside)


@pytest.mark.parametrize("ask", [lambda x: x.readonly, lambda x: x[1:].readonly])
def test_readonly(trace, ask):
    def f(x):
        return x * ask(x)

    assert trace(f, read_only(seq(2)))(read_only(seq(2) * 2)).tolist() == [2, 4]
    with pytest.raises(kr.GuardError, match="it is read-only"):
        trace(f, seq(2))(read_only(seq(2)))
    with pytest.raises(kr.GuardError, match="it is writable"):
        trace(f, read_only(seq(2)))(seq(2))


@pytest.mark.parametrize("ask", [lambda x: x.stride()[0], lambda x: x.T.strides[1]])
def test_the_stride_of_an_axis_of_size_one(trace, ask):
    graph = trace(lambda x: x * ask(x), kr.ones((1, 2)))
    assert graph(kr.ones((1, 2))).tolist() == [[ask(kr.ones((1, 2)))] * 2]
    with pytest.raises(kr.GuardError, match=r"stride\(\)"):
        graph(kr.ones((1, 5))[:, :2])


def test_the_strides_of_an_empty_tensor():
    graph = kr.make_graph(lambda x: x.stride())(kr.ones((4, 2))[:0])
    with pytest.raises(kr.GuardError, match=r"stride\(\)"):
        graph(kr.ones((4, 5))[:0, :2])


def in_fake_mode(ask):
    def asks(x):
        with kr.fake_mode():
            return ask(x)

    return asks


@pytest.mark.parametrize(
    "ask",
    [
        len,
        lambda t: t.shape[0],
        lambda t: t.size,
        lambda t: t.nbytes,
        lambda t: t[1:].size,
        lambda t: (t + 1).size,
        in_fake_mode(len),
        in_fake_mode(lambda t: kr.concat([t, t]).size),
    ],
)
def test_the_shape_of_a_captured_tensor(trace_by_reference, ask):
    table = kr.ones(2)
    graph = trace_by_reference(lambda x: x * ask(table), seq(2))
    assert graph(seq(2)).tolist() == (seq(2) * ask(table)).tolist()
    table.resize_((5,))
    with pytest.raises(kr.GuardError, match=r"c\d\.shape == \(2,\)"):
        graph(seq(2))


def test_a_tensor_that_is_only_asked_about_is_not_part_of_the_graph():
    table = kr.ones(100_000)
    graph = kr.make_graph(lambda x: x * table.ndim)(seq(2))
    assert graph.constants == ()
    assert len(pickle.dumps(graph)) < 2000
    moved, frozen = graph.to("mtia"), graph.optimize(freeze=True)
    assert moved(seq(2).to("mtia")).tolist() == [1, 2]
    table.unsqueeze_(0)
    for call in (lambda: moved(seq(2).to("mtia")), lambda: frozen(seq(2))):
        with pytest.raises(kr.GuardError, match=r"c0\.shape"):
            call()


@pytest.mark.parametrize("mode", MODES)
def test_what_is_not_asked_stays_free(mode):
    def f(p, q, r):
        repr(p.shape), kr.shares_storage(p, p + 1), kr.shares_storage(p, q), q.readonly, q.stride()
        return p + q + r + kr.linalg.vector_norm(p) * 0

    graph = kr.make_graph(f, mode)(kr.ones((1, 2)), kr.ones((1, 2)), kr.ones((1, 2)))
    p = read_only(kr.ones((1, 5))[:, :2]).requires_grad_()
    assert graph(p, kr.ones((1, 2)), p[:]).tolist() == [[3, 3]]


@pytest.mark.parametrize(
    "ask",
    [
        lambda x: x.requires_grad,
        lambda x: (x * 2).requires_grad,
        lambda x: x[:].is_leaf,
        lambda x: (x * 2).grad_fn is None,
    ],
)
def test_whether_a_gradient_is_required(trace, ask):
    def f(x):
        return x * ask(x)

    plain, leaf = seq(2), seq(2).requires_grad_()
    for traced, other in [(plain, leaf), (leaf, plain)]:
        graph = trace(f, traced)
        assert graph(traced).tolist() == f(traced).tolist()
        with pytest.raises(kr.GuardError, match="requires_grad"):
            graph(other)


def test_a_check_before_a_hook_fixes_nothing_but_other_branches_do():
    def f(x, branch):
        y = x * (x.requires_grad if branch else 2)
        if y.requires_grad:
            y.register_hook(lambda grad: grad / 2)
        return y

    leaf = seq(2).requires_grad_()
    assert kr.make_graph(f)(leaf, False)(seq(2), False).tolist() == [2, 4]
    with pytest.raises(kr.GuardError, match="requires_grad"):
        kr.make_graph(f)(leaf, True)(seq(2), True)


def test_whether_a_captured_tensor_has_a_grad(trace_by_reference):
    w = seq(2).requires_grad_()
    graph = trace_by_reference(lambda x: x * (w.grad is None), seq(2))
    assert graph(seq(2)).tolist() == [1, 2]
    w.sum().backward()
    with pytest.raises(kr.GuardError, match=r"grad is None, but now .*grad is not None"):
        graph(seq(2))


def test_whether_gradients_are_recorded(trace):
    graph = trace(lambda x: x * kr.is_grad_enabled(), seq(2))
    assert graph(seq(2)).tolist() == [1, 2]
    with kr.no_grad(), pytest.raises(kr.GuardError, match=r"is_grad_enabled\(\)"):
        graph(seq(2))


@pytest.fixture
def default_device():
    yield kr.set_default_device
    kr.set_default_device(None)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.to(kr.get_default_device()),
        lambda x: x.to(kr.__array_namespace_info__().default_device()),
        lambda x: kr.asarray([1.0]),
        kr.make_graph(lambda x: x.to(kr.get_default_device()))(kr.ones(2)),
    ],
)
def test_the_default_device(mode, f, default_device):
    x = seq(2)
    graph = kr.make_graph(f, mode)(x)
    default_device("mtia")
    with pytest.raises(kr.GuardError, match="default device"):
        graph(x)


def test_a_function_that_changes_the_default_device(default_device):
    def f():
        first = kr.ones(1)
        default_device("mtia")
        second = kr.ones(1)
        default_device(None)
        return first, second

    assert [x.device.type for x in kr.make_graph(f)()()] == ["cpu", "mtia"]


def mixed(x):
    with kr.autocast(enabled=False):
        exact = x @ x
    return exact, x @ x


def test_autocast(trace):
    x = kr.ones((2, 2), kr.float32)
    plain = trace(mixed, x)
    with kr.autocast(kr.bfloat16):
        cast = trace(mixed, x)
        results = [cast(x), cast.interpret(lambda node, args: node.op(*args), x)]
        with pytest.raises(kr.GuardError, match="autocast is off, but it is bfloat16"):
            plain(x)
        with kr.autocast(enabled=False):
            assert [y.dtype for y in plain(x)] == [kr.float32, kr.float32]
    for result in (*results, cast(x)):
        assert [y.dtype for y in result] == [kr.float32, kr.bfloat16]
    with kr.autocast(kr.float16), pytest.raises(kr.GuardError, match="off or bfloat16"):
        cast(x)


def test_a_graph_that_autocast_would_not_change_runs_under_it(trace):
    x, y = kr.ones((2, 2)), kr.ones(2, kr.float32)
    graph = trace(lambda x, y: (x @ x, (y * 2).sum()), x, y)
    with kr.autocast():
        assert [z.dtype for z in graph(x, y)] == [kr.float64, kr.float32]


def test_autocast_matters_to_a_product_that_was_folded_away():
    w = kr.ones((2, 2), kr.float32)
    graph = kr.make_graph(lambda x: x + w @ w)(w + 1).optimize(freeze=True)
    with kr.autocast(), pytest.raises(kr.GuardError, match="autocast"):
        graph(w)


def hook_and_scale(x):
    if x.requires_grad:
        x.register_hook(print)
        x = x * 2
    return x + 1


def hook_or_scale(x):
    if x.requires_grad:
        x.register_hook(print)
    else:
        x = x * 2
    return x + 1


def use_then_hook(x):
    y = x * x.requires_grad
    x.register_hook(print)
    return y


def gradient_or_itself(x):
    return kr.autograd.grad((x * x).sum(), [x])[0] if x.requires_grad else x


def scale_and_require(x):
    if not x.requires_grad:
        x = x[...].requires_grad_() * 2
    return x + 1


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "f", [hook_and_scale, hook_or_scale, use_then_hook, gradient_or_itself, scale_and_require]
)
def test_a_check_before_a_hook_is_guarded_if_it_decides_more(f, mode):
    requires = f is not scale_and_require
    graph = kr.make_graph(f, mode)(seq(2).requires_grad_(requires))
    with pytest.raises(kr.GuardError, match="requires_grad"):
        graph(seq(2).requires_grad_(not requires))


def hook_last(x, scale=2):
    y = x * 2
    if y.requires_grad:
        y.register_hook(lambda grad: grad * scale)
    return y


def require_first(x):
    if not x.requires_grad:
        x = x.detach().requires_grad_()
    return kr.autograd.grad((x * x).sum(), [x])[0]


@pytest.mark.parametrize(
    ("f", "requires"), [(hook_last, True), (require_first, True), (require_first, False)]
)
def test_a_branch_that_only_prepares_for_a_gradient_is_free(f, requires):
    graph = kr.make_graph(f)(seq(2).requires_grad_(requires))
    assert graph(seq(2).requires_grad_(not requires)).tolist() == [2, 4]


@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize(
    "ask",
    [
        lambda x: (x[2:].T * 2).stride(),
        lambda x: (x[:, 2:].T * 2)[None].stride(),
        lambda x: (x[:, 3:] * 2).stride(),
        lambda x: x[2:][::-1].stride(),
        lambda x: x[3:][::-1].storage_offset(),
    ],
)
def test_the_layout_of_a_result_whose_size_turns_out_small(ask, functional):
    for example in (3, 6):
        try:
            f = kr.functionalize(ask) if functional else ask
            graph = kr.make_graph(f, "symbolic")(kr.ones((example, example)))
        except RuntimeError as error:
            assert example == 3 and "eager's strides" in str(error)
            continue
        for size in (2, 3, 4, 6, 7):
            x = kr.ones((size, size))
            try:
                assert graph(x) == ask(x)
            except kr.GuardError:
                assert size != example and (example == 3 or size < 6)


def test_strides_can_be_read_where_a_size_is_one_for_the_example():
    graph = kr.make_graph(lambda x: (x[1:] * 2).stride(), "symbolic")(kr.ones((2, 3)))
    assert graph(kr.ones((2, 3))) == (3, 1)
