"""A backward pass through a loop over the parts of a tensor costs as much as the loop did."""

import numpy as np
import pytest

import keyrail as kr

WIDTH = 4


def indices(x, *numbers):
    return kr.asarray(numbers, device=x.device)


def squares(parts):
    return kr.stack([(part * part).sum() * (i % 3 + 1) for i, part in enumerate(parts)]).sum()


def heads(x):
    while len(x):
        head, x = x[0], x[1:]
        yield head
        yield head[1:]


def each(pick, skip=0):
    return lambda x: squares(pick(x, i) for i in range(len(x) - skip))


def filling(start, write):
    def f(x):
        buffer = start(x)
        for i in range(len(x)):
            write(buffer, i, x[i])
        return (kr.sin(buffer) * x).sum()

    return f


def assign(buffer, i, row):
    buffer[i] = row * row


def recur(buffer, i, row):
    buffer[i] = kr.tanh(buffer[i - 1] + row)


def add_to_elements(buffer, i, row):
    buffer[i, 1:] += row[:-1] + buffer[i // 2, 0]


def put(buffer, i, row):
    buffer[indices(row, i, i // 2, i - len(buffer))] = kr.stack([row, row * 2, row * row])


def add_to_picks(buffer, i, row):
    buffer[indices(row, i, i // 2, i)] += row * row + buffer[indices(row, 0, 0)].sum() / 9


def put_elements(buffer, i, row):
    buffer[indices(row, i, -1), indices(row, 0, 1)] = row[:2] + buffer[indices(row, i), [-1]]


def put_in_views(buffer, i, row):
    buffer[1:][indices(row, i - 1, i // 2, -1, i // 2)] = row * row
    buffer.T[::-1, i // 2 :][indices(row, 0, 3), indices(row, 0, -1)] += row[:2] / 9


def column_major(x):
    return kr.zeros(x.shape[::-1], device=x.device).T * x


PURE = {
    "unstack": lambda x: squares(kr.unstack(x)),
    "split": lambda x: squares(kr.split(x, len(x))),
    "iteration": squares,
    "stacked again": lambda x: kr.sin(kr.stack(kr.unstack(x)[::-1])).sum(),
    "columns": lambda x: squares(kr.unstack(x.T * 1, axis=1)),
    "gaps and repeats": each(lambda x, i: x[i // 4 * 2 : i // 4 * 2 + 1, ..., None]),
    "embeddings": each(lambda x, i: kr.nn.embedding(indices(x, [i, 0], [i, i // 2]), x)),
    "bags": each(lambda x, i: kr.nn.embedding_bag(indices(x, [i, 0, i]), x)),
    "picks": each(lambda x, i: x[indices(x, i, -1, i)]),
    "picked elements": each(lambda x, i: x[indices(x, i, -1), indices(x, -2, 0)]),
}
OTHERS = {
    "elements": each(lambda x, i: x[i][i % WIDTH] * x[-i, 1]),
    "windows": each(lambda x, i: x[i : i + 3]),
    "steps": each(lambda x, i: x[i : i + 4 : 2, ::-1]),
    "rearranged each time": each(lambda x, i: kr.flip(x[None].squeeze(0).T)[:, i]),
    "flattened each time": each(lambda x, i: x.reshape(-1)[i * WIDTH + 1 :][:WIDTH]),
    "diagonals": each(lambda x, i: x.diagonal(-i)),
    "strided": each(lambda x, i: x.as_strided((2,), (3,), i * WIDTH)),
    "picks of views": each(lambda x, i: kr.take(x, indices(x, i, i, 2 * i)) * x.T[[1], [i]]),
    "picks and rows": each(lambda x, i: x[indices(x, i, 0, i)] * x[i]),
    "broadcast each time": each(lambda x, i: kr.broadcast_to(x, (3, *x.shape))[1:, i]),
    "unfolded each time": each(lambda x, i: x.unfold(0, 3, 1)[i : i + 2], skip=3),
    "picks of windows": each(lambda x, i: x.unfold(1, 2, 1)[indices(x, i, 0, i)]),
    "heads": lambda x: squares(heads(x)),
    "filled": filling(kr.zeros_like, assign),
    "filled result": filling(lambda x: x * 2, assign),
    "filled column-major": filling(column_major, recur),
    "filled view": filling(lambda x: kr.zeros((len(x) + 1, WIDTH), device=x.device)[1:], recur),
    "recurrence": filling(kr.zeros_like, recur),
    "added to": filling(lambda x: x * 2, add_to_elements),
    "put": filling(lambda x: x * 2, put),
    "added to picks": filling(kr.zeros_like, add_to_picks),
    "put elements": filling(lambda x: x * 2, put_elements),
    "put in views": filling(lambda x: x * 2, put_in_views),
    "put in views of columns": filling(column_major, put_in_views),
    "put in a view": filling(lambda x: kr.zeros((len(x) + 1, WIDTH), device=x.device)[1:], put),
}
LOOPS = PURE | OTHERS


class Work(kr.DispatchMode):
    """Counts calls, and the elements that they make or write."""

    total = 0

    def dispatch(self, op, args, kwargs):
        result = op(*args, **kwargs)
        made = args[2] if op == kr.ops.index_put_ else None if op.is_view else result
        self.total += 1 + (made.size if isinstance(made, kr.Tensor) else 0)
        return result


def work(f, x):
    with Work() as mode:
        f(x)
    return mode.total


def rows(count, seed=0, device="cpu"):
    return kr.asarray(np.random.default_rng(seed).normal(size=(count, WIDTH)) / 2, device=device)


def assert_linear(cost):
    assert cost(96) < 4.6 * cost(24)


def curvature(f):
    return kr.grad(lambda x: kr.sin(kr.grad(f)(x)).sum())


def check_slope(f, gradient, x):
    v = rows(len(x), 1, x.device)
    expected = (f(x + 1e-6 * v) - f(x - 1e-6 * v)) / 2e-6
    assert (gradient * v).sum().item() == pytest.approx(expected.item(), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("device", ["cpu", "mtia"])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_has_the_right_gradient_at_a_linear_cost(name, device):
    f, x = LOOPS[name], rows(11, device=device)
    check_slope(f, kr.grad(f)(x), x)
    assert_linear(lambda count: work(kr.grad(f), rows(count, device=device)))


@pytest.mark.parametrize("name", LOOPS)
def test_so_has_its_gradient(name):
    f, x = LOOPS[name], rows(11)
    check_slope(lambda x: kr.sin(kr.grad(f)(x)).sum(), curvature(f)(x), x)
    assert_linear(lambda count: work(curvature(f), rows(count)))


@pytest.mark.parametrize("mode", ["fake", "real", "symbolic"])
@pytest.mark.parametrize("name", LOOPS)
def test_its_graph_is_right(name, mode):
    gradient, x = kr.grad(LOOPS[name]), rows(11)
    for f in (gradient, kr.functionalize(gradient)):
        graph = kr.make_graph(f, mode)(rows(11, 1))
        for form in (graph, graph.optimize()):
            np.testing.assert_allclose(form(x).numpy(), gradient(x).numpy(), 1e-9, 1e-12)


@pytest.mark.parametrize("name", LOOPS)
def test_its_graph_is_linear(name):
    f = kr.grad(LOOPS[name])
    f = kr.functionalize(f) if name in PURE else f
    assert_linear(lambda count: work(kr.make_graph(f)(rows(count)), rows(count)))


@pytest.mark.parametrize("name", list(OTHERS)[: list(OTHERS).index("filled")])
def test_many_parts_need_no_writes_where_those_are_dear(name):
    f, x = LOOPS[name], rows(40)
    gradient = kr.functionalize(kr.grad(f))
    check_slope(f, gradient(x), x)
    check_slope(f, kr.grad(f)(x), x)
    assert_linear(lambda count: kr.estimate(gradient)(rows(count)).bytes_moved)


@pytest.mark.parametrize("name", ["windows", "elements", "picks and rows"])
def test_nor_do_those_of_a_subclass(name):
    class Counted(kr.Tensor):
        total = 0

        @classmethod
        def __keyrail_dispatch__(cls, op, args, kwargs):
            result = super().__keyrail_dispatch__(op, args, kwargs)
            if type(result) is not kr.Tensor:
                return result
            cls.total += 0 if op.is_view else result.size
            return result.as_subclass(cls)

    def cost(count):
        x, Counted.total = rows(count).requires_grad_(), 0
        LOOPS[name](x).backward(kr.ones(()).as_subclass(Counted))
        total = Counted.total
        check_slope(LOOPS[name], x.grad.as_subclass(kr.Tensor), x.detach())
        return total

    assert_linear(cost)


def test_a_replayed_functional_loop_is_differentiated_at_a_linear_cost():
    def cost(count):
        x = rows(count).requires_grad_()
        return work(kr.Tensor.backward, kr.make_graph(kr.functionalize(LOOPS["filled"]))(x)(x))

    assert_linear(cost)


def test_a_few_parts_leave_a_graph_free_of_writes():
    graph = kr.make_graph(kr.grad(lambda x: squares([x[1:] - x[:-1], x.T[0]])))(rows(5))
    assert not any(node.op.mutates for node in graph.nodes)


def test_hooks_on_rows_see_their_gradients_at_a_linear_cost():
    def f(x):
        parts = kr.unstack(x)
        for part in parts:
            part.register_hook(lambda grad: grad * 3)
        return kr.stack(parts).sum()

    assert kr.all(kr.grad(f)(rows(9)) == 3)
    assert_linear(lambda count: work(kr.grad(f), rows(count)))


def test_a_hook_on_a_view_sees_what_a_later_put_leaves_of_it():
    x, seen = rows(12).requires_grad_(), []
    buffer = x * 1
    for i in range(11):
        view = buffer[1:]
        if i == 2:
            view.register_hook(seen.append)
        view[indices(x, i)] = 0
    buffer.sum().backward()
    assert seen[0][:, 0].tolist() == [1] * 2 + [0] * 9
    assert x.grad[:, 0].tolist() == [1] + [0] * 11


def test_a_pass_writes_to_no_gradient_that_it_was_given_or_gave():
    x, start, seen = rows(12).requires_grad_(), kr.ones((12, WIDTH)), []
    buffer = x * 1
    for i in range(12):
        if i == 3:
            buffer.register_hook(seen.append)
        buffer[i] = 0
    buffer.backward(start)
    assert kr.all(start == 1) and seen[0][:, 0].tolist() == [1] * 3 + [0] * 9


@pytest.mark.parametrize(
    "part", [lambda x, i: x[i:] * 1, lambda x, i: kr.concat([x[i], kr.zeros(x.size)]) * 1]
)
def test_parts_that_wait_hold_little_memory(part):
    def allocated():
        return kr.memory_stats("cpu")["allocated_bytes"]

    x, levels, total = kr.ones((64, 64)).requires_grad_(), [], 0
    for i in range(64):
        total = total + part(x, i).sum()
        total.register_hook(lambda grad: levels.append(allocated()))
    total.backward()
    assert max(levels) - levels[0] < 6 * x.nbytes


def test_auxiliary_results_are_examined_together(monkeypatch):
    def f(x):
        steps = [x]
        for _ in range(50):
            steps.append(steps[-1] * 1)
        return steps[-1], [*steps, weight * steps[7]]

    weight, asked = kr.asarray(2.0).requires_grad_(), []
    service = kr.ops.autograd.have_other_leaves
    monkeypatch.setattr(
        kr.ops.autograd, "have_other_leaves", lambda *args: asked.append(1) or service(*args)
    )
    aux = kr.grad(f, has_aux=True)(1.0)[1]
    assert [x.requires_grad for x in aux] == [False] * 51 + [True] and len(asked) == 1
