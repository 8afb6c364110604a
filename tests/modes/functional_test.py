"""What `functionalize` promises beyond equal values."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from ways import AND_VIEWS, EAGER, FUNCTIONAL, NESTED, TRACED, seq

import keyrail as kr

both_forms = pytest.mark.parametrize("way", FUNCTIONAL + NESTED, ids=str)
every_way = pytest.mark.parametrize("way", [EAGER, *FUNCTIONAL, *NESTED, *TRACED], ids=str)


def matrix():
    return seq(24).reshape((4, 6))


def operators(f, *inputs, remove="mutations"):
    graph = kr.make_graph(kr.functionalize(f, remove=remove))(*inputs)
    return [node.op.name for node in graph.nodes]


# ---- The size of graphs

VIEWS = {
    "x[1:3, ::2]": "slice",
    "x[2]": "slice",
    "x[:, None, ::-1]": "slice",
    "kr.flip(x)": "slice",
    "x[1:][1:][:, 2]": "slice",
    "x.T": "transpose",
    "x.reshape((2, 12))": "view",
    "x.unsqueeze(0)": "view",
    "x.view(kr.int32)": "view_dtype",
    "kr.broadcast_to(x, (2, 4, 6))": "broadcast_to",
    "x.diagonal()": "as_strided",
    "x.unfold(1, 2, 3)": "as_strided",
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_one_node(view):
    def f(x):
        return eval(view, {"kr": kr, "x": x}).sum()

    copy = "strided_gather" if VIEWS[view] == "as_strided" else VIEWS[view] + ".pure"
    assert operators(f, matrix()) == [VIEWS[view], "sum"]
    assert operators(f, matrix(), remove=AND_VIEWS) == [copy, "sum"]


def test_views_share_the_views_that_they_came_from():
    def f(x):
        q, k, v = x.reshape((4, 3, 2)).transpose(1, 2, 0)
        return (q * k * v).sum()

    expected = "view transpose slice slice multiply slice multiply sum"
    assert operators(f, matrix()) == expected.split()
    assert operators(lambda x: f(x + 1), matrix()) == ["add", *expected.split()]


WRITES = {
    "x[1:3, ::-2] = 0": ["slice_scatter"],
    "x[1] = y": ["slice_scatter"],
    "x[1:][1:][0] = y": ["slice_scatter"],
    "x[1] += y": ["slice", "add", "slice_scatter"],
    "x.T[:, 1] = y": ["slice_scatter"],
    "x += y; x *= 2": ["add", "multiply"],
    "x.T.negative_()": ["transpose", "negative", "transpose"],
    "kr.exp(y, out=x[0])": ["exp", "slice_scatter"],
    "x[0].reshape((2, 3)).copy_(y.reshape((2, 3)) + 1)": ["view", "add", "view", "slice_scatter"],
    "x.diagonal().fill_(0)": ["view", "slice_scatter", "view"],
    "x.as_strided((2, 2), (7, 4), 0).fill_(0)": ["strided_scatter"],
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_takes_the_nodes_that_a_person_would_write(write):
    def f(x, y):
        exec(write, {"kr": kr, "x": x, "y": y})

    assert operators(f, matrix(), seq(6)) == [*WRITES[write], "copy_"]


def test_a_pure_function_is_left_as_it_is():
    assert operators(lambda x: kr.tanh(x @ x.T).sum(), matrix()) == [
        "transpose",
        "matmul",
        "tanh",
        "sum",
    ]


def test_a_write_to_a_result_needs_no_write_back():
    def f(x):
        y = x + 1
        y[0] = 0
        return y

    assert operators(f, matrix()) == ["add", "slice_scatter"]


def test_a_cache_is_scattered_into_and_weights_are_only_viewed():
    weight = kr.ones((8, 8))
    cache = kr.zeros((2, 2, 2, 16, 4))

    def f(x):
        k = (x @ weight.T).reshape((3, 2, 4)).swapaxes(0, 1)
        cache[1, 0, :, 5:8] = k
        return cache[1, 0, :, :8].sum()

    expected = "transpose matmul view transpose slice_scatter slice sum copy_"
    assert operators(f, kr.ones((3, 8))) == expected.split()


def test_inputs_that_only_share_a_storage_stay_apart():
    def f(p, q):
        p += q
        q += p

    x = matrix()
    assert operators(f, x[:2], x[2:]) == ["add", "add", "copy_", "copy_"]


def test_graphs_grow_linearly_however_many_views_live():
    def f(x):
        rows = kr.unstack(x)
        for row, previous in zip(rows[1:], rows, strict=False):
            row += previous

    # The previous row is still at hand, so each step takes a slice, an add and a scatter.
    assert len(operators(f, kr.ones((500, 2)))) == 1 + 3 * 499 + 1


# ---- Results and escaped tensors


@every_way
def test_results_alias_inputs_and_each_other(way):
    def f(x):
        y = x + 1
        y[0] = 0
        return x[1], y.T, y[2], x * 1

    (row, transposed, y_row, fresh), (x,) = way.run(f, lambda: (matrix(),))
    row.fill_(-1)
    y_row.fill_(-2)
    assert x[1].tolist() == [-1] * 6
    assert transposed.stride() == (1, 6)
    assert transposed[0].tolist() == [0, 8, -2, 20]
    assert fresh.tolist() == matrix().tolist()


@both_forms
def test_writes_and_escaped_tensors_survive_an_exception(way):
    escaped = []

    def f(x):
        y = x * 2
        escaped.append(y[1:])
        x.add_(1).unsqueeze_(0)
        y.negative_()
        raise KeyError("on purpose")

    x = seq(3)
    with pytest.raises(KeyError, match="on purpose"):
        way.prepare(f)(x)
    assert x.tolist() == [[2, 3, 4]]
    assert np.asarray(escaped[0]).tolist() == [-4, -6]


@pytest.mark.parametrize("mode", ["fake", "real"])
@both_forms
def test_an_escaped_tensor_stays_in_the_trace(way, mode):
    def outer(x):
        escaped = []

        def inner(x):
            y = x * 2
            escaped.extend([y[1:], x[1:]])
            y += 1

        way.prepare(inner)(x)
        return escaped[0] + escaped[1]

    assert kr.make_graph(outer, mode=mode)(kr.zeros((3,)))(seq(3)).tolist() == [7, 10]


@both_forms
def test_nothing_is_kept_alive(way):
    array = np.zeros(4)
    alive = weakref.ref(array)
    f = way.prepare(lambda x: x[1:].add_(1) * 2)
    result = f(kr.asarray(array))
    del array
    assert alive() is None
    assert result.tolist() == [2, 2, 2]


# ---- The host


@both_forms
def test_the_host_reads_current_values(way):
    def f(x):
        x[0] = 0
        y = x + 1
        y[1] = 0
        return [(t.tolist(), t[0].item(), bool(t[:1]), repr(t)) for t in (x, y)]

    assert way.prepare(f)(seq(2)) == f(seq(2))


@both_forms
@pytest.mark.parametrize("export", [np.from_dlpack, np.asarray, memoryview, kr.Tensor.numpy])
def test_an_export_that_would_share_memory_raises(way, export):
    for f in (export, lambda x: export(x + 1)):
        with pytest.raises(BufferError, match="functionalized"):
            way.prepare(f)(seq(2))


@both_forms
def test_an_export_that_copies_is_current(way):
    copy = way.prepare(lambda x: np.from_dlpack(x.add_(1), copy=True))(seq(2))
    assert copy.tolist() == [2, 3]


@both_forms
def test_results_are_as_real_or_fake_as_in_eager(way):
    def f(x):
        y = (x + 1)[1:]
        y += 1
        return y.is_fake, y

    was_fake, result = way.prepare(f)(seq(3))
    assert not was_fake
    assert not result.is_fake
    with kr.fake_mode():
        fake = kr.ones((3,), device="cuda")
    was_fake, result = way.prepare(f)(fake)
    assert was_fake
    assert result.is_fake
    assert (result * 2).device == "cuda:0"


@both_forms
def test_writes_cross_devices(way):
    def f(here, there):
        there[0] = here[1]
        there.T.copy_(here.T)
        there.as_strided((2, 2), (7, 4), 0).copy_(here[:2, :2])
        there.view(kr.complex128)[0] = here[0, :3]
        there += here[0, 0]
        here[:] = there
        return here + 1, there + 1

    with kr.fake_mode():
        results = way.prepare(f)(matrix(), kr.ones((4, 6), device="cuda"))
    assert [result.device for result in results] == ["cpu", "cuda:0"]


@both_forms
def test_streams_that_write_separate_rows(way):
    streams = [kr.Stream("mtia") for _ in range(2)]
    square = kr.ones((200, 200), dtype=kr.float32, device="mtia")
    x = kr.zeros((2, 200), dtype=kr.float32, device="mtia")
    kr.synchronize("mtia")

    def f(x):
        with streams[0]:
            x[0] = (square @ square @ square)[0]  # Slow, so that the other stream overtakes.
        with streams[1]:
            x[1] = 1

    way.prepare(f)(x)
    for row, stream, expected in zip(x, streams, [200 * 200, 1], strict=True):
        with stream:
            assert row.tolist() == [expected] * 200


# ---- Dtypes and layouts


@every_way
def test_bytes_survive_under_any_dtype(way):
    # Bools other than 0 and 1, and signalling NaNs.
    def f(x):
        x.view(kr.uint8)[1] = 7
        x[4:].view(kr.uint32)[0] = 0x7F800001
        x[4:].view(kr.float32)[1] = 1.0
        x[2] = True

    _, (x,) = way.run(f, lambda: (kr.zeros((12,), dtype=kr.bool),))
    assert x.view(kr.uint32).tolist() == [0x010700, 0x7F800001, 0x3F800000]


@every_way
def test_imports_that_overlap_by_half_an_element(way):
    def make_inputs():
        parts = np.arange(6.0)
        return kr.asarray(parts[:4].view(np.complex128)), kr.asarray(parts[1:5].view(np.complex128))

    def f(p, q):
        p[1] = 0
        q += 1j
        return p + 0

    result, (_, q) = way.run(f, make_inputs)
    assert result.tolist() == [1j, 1]
    assert q.tolist() == [1 + 1j, 5j]


@every_way
def test_results_have_eagers_strides_whatever_their_values_have(way):
    def f(x):
        x[0] = 0  # The scatter's result is row-major.
        y = x + 1
        return y.stride(), y

    (inside, y), _ = way.run(f, lambda: (matrix().T,))
    assert inside == y.stride() == (1, 6)


@pytest.mark.parametrize("way", TRACED, ids=str)
def test_a_graph_relies_on_an_offset_only_if_the_function_does(way):
    def relative(x):
        x[1:] += 1
        return x[:2] * 1

    b = seq(8)
    assert way.prepare(relative, seq(8)[:4])(b[4:]).tolist() == [5, 7]
    absolute = way.prepare(lambda x: x.as_strided((2,), (1,), 0) * 1, b[:4])
    with pytest.raises(kr.GuardError, match="offset"):
        absolute(b[4:])


@pytest.mark.parametrize("way", TRACED, ids=str)
def test_a_graph_relies_on_a_captured_tensor_that_it_reads_through_an_input(way):
    b = seq(4)
    captured = b[1:3]
    graph = way.prepare(lambda p: p.add_(1) + captured, b[1:3])
    with pytest.raises(kr.GuardError, match="overlaps"):
        graph(seq(2))


@pytest.mark.parametrize("way", [EAGER, *FUNCTIONAL, *TRACED], ids=str)
def test_bytes_beyond_the_last_whole_element(way):
    def make_inputs():
        return (kr.ones((10,), dtype=kr.uint8)[:8].view(kr.int64),)

    def f(x):
        x.view(kr.uint8).as_strided((2,), (1,), 8).add_(1)

    _, (x,) = way.run(f, make_inputs)
    assert x.view(kr.uint8).as_strided((3,), (1,), 7).tolist() == [1, 2, 2]


# ---- Errors

REFUSED = [
    "kr.broadcast_to(x, (2, 4, 6)).add_(1)",
    "x[0].add_(x)",
    "x[:, :2] = x",
    "x.astype(kr.int8).add_(x)",
    "x.astype(kr.int8).fill_(300)",
    "x.as_strided((2, 2), (1, 1), 0).fill_(0)",
    "x.as_strided((25,), (1,), 0)",
    "x.T.view(kr.int8)",
    "x.transpose_(0, 0)",
    "x.sum(axis=0, out=x[:, 0])",
    "x @ x",
    "x[4]",
    "kr.take(x, kr.asarray([9]), axis=0)",
]


@both_forms
@pytest.mark.parametrize("statement", REFUSED)
def test_errors_are_eagers_and_change_nothing(way, statement):
    def f(x):
        x[0] = 0
        with pytest.raises((ValueError, TypeError, IndexError, OverflowError)) as caught:
            exec(statement, {"kr": kr, "x": x})
        return caught.type, str(caught.value), x.stride(), x.tolist()

    assert way.prepare(f)(matrix()) == f(matrix())


def test_bad_arguments():
    with pytest.raises(ValueError, match="not 'views'"):
        kr.functionalize(abs, remove="views")
    with pytest.raises(TypeError, match="expected a function, got int"):
        kr.functionalize(3)


# ---- Other threads


def on_another_thread(f, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(f, *args).result()


def nested(f, remove="mutations"):
    return kr.functionalize(kr.functionalize(f, remove), remove)


def clear(x):
    x[-1] = 0


@pytest.mark.parametrize("other", [clear, kr.functionalize(clear)])
@pytest.mark.parametrize("is_part", [False, True])
@pytest.mark.parametrize("device", ["cpu", "mtia"])
@pytest.mark.parametrize("functionalize", [kr.functionalize, nested])
def test_a_write_by_another_thread_is_not_overwritten(functionalize, device, is_part, other):
    def f(x, y):
        x[0], y[0] = 7, 7
        on_another_thread(other, alias)

    x, y = kr.ones((2, 3) if is_part else (1, 3), device=device)[0], kr.ones(2)
    alias = x[:]
    with pytest.raises(RuntimeError, match="another thread wrote"):
        functionalize(f)(x, y)
    assert (x.tolist(), y.tolist()) == ([1, 1, 0], [7, 1])


@pytest.mark.parametrize("other", [clear, kr.functionalize(clear)])
@pytest.mark.parametrize("functionalize", [kr.functionalize, nested])
def test_threads_may_write_to_separate_parts_of_a_storage(functionalize, other):
    def f(mine):
        mine[0] = 7
        on_another_thread(other, theirs)
        mine[1] = 8

    x = kr.full((3, 2), float("nan"))
    theirs = x[:, 1]
    functionalize(f)(x[:, 0])
    np.testing.assert_array_equal(x.numpy(), [[7, np.nan], [8, np.nan], [np.nan, 0]])


@pytest.mark.parametrize("remove", ["mutations", "mutations_and_views"])
@pytest.mark.parametrize("functionalize", [kr.functionalize, nested])
def test_a_write_by_another_thread_shows_until_the_function_writes(functionalize, remove):
    def f(x):
        tail = x[1:]
        before = tail.sum()
        on_another_thread(clear, alias)
        after = tail.sum()
        x[0] = 7
        return before, after

    x = kr.ones(3)
    alias = x[:]
    assert [y.item() for y in functionalize(f, remove)(x)] == [2, 1]
    assert x.tolist() == [7, 1, 0]
