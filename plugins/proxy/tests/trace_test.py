"""What a trace records, and what it refuses."""

import collections
import mmap
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import keyrail as kr

both_modes = pytest.mark.parametrize("mode", ["fake", "real"])
Pair = collections.namedtuple("Pair", "first second")


def seq(n):
    return kr.arange(1.0, n + 1)


def op_names(graph):
    return [node.op.name for node in graph.nodes]


@both_modes
def test_nested_arguments_and_results(mode):
    def f(pair, options, *, scale=1):
        total = pair.first + options["bias"][0]
        return {"total": total * scale, "rest": [pair.second, None, (total.shape, options["name"])]}

    graph = kr.make_graph(f, mode)(Pair(seq(2), seq(1)), {"name": "n", "bias": [seq(2)]}, scale=3)
    second = seq(1)
    result = graph(Pair(seq(2) * 10, second), scale=3, options={"name": "n", "bias": [seq(2)]})
    assert result["total"].tolist() == [33, 66]
    assert result["rest"][0] is second
    assert result["rest"][1:] == [None, ((2,), "n")]
    assert [value.name for value in graph.inputs] == ["pair_0", "pair_1", "options_bias_0"]


@both_modes
def test_numpy_arguments_are_inputs(mode):
    graph = kr.make_graph(lambda a: a * 2, mode)(np.ones(2))
    assert graph(np.arange(2.0)).tolist() == [0, 2]


@both_modes
def test_only_a_real_trace_writes(mode):
    seen = []

    def f(x):
        seen.append(x)
        x.transpose_()[0].add_(10)

    x = seq(4).reshape(2, 2)
    graph = kr.make_graph(f, mode)(x)
    assert seen[0] is x if mode == "real" else seen[0].is_fake
    assert x.tolist() == ([[11, 13], [2, 4]] if mode == "real" else [[1, 2], [3, 4]])
    y = seq(4).reshape(2, 2)
    assert graph(y) is None
    assert (y.tolist(), y.stride()) == ([[11, 13], [2, 4]], (1, 2))


@pytest.mark.parametrize("mode", ["fake", "real", "symbolic"])
def test_resize_and_set(mode):
    def f(x, y):
        y.set_(x.resize_((2, 2))[1]).add_(10)
        return x * 1

    graph = kr.make_graph(f, mode)(seq(3), seq(1))
    x, y = seq(3), seq(1)
    assert graph(x, y).tolist() == x.tolist() == [[1, 2], [13, 10]]
    assert kr.shares_storage(x, y)
    with pytest.raises(kr.GuardError, match="storage of x has"):
        graph(seq(9)[:3], seq(1))


@both_modes
def test_captured_tensors_are_held_by_reference(mode):
    total = original = kr.zeros(2)

    def f(x):
        nonlocal total
        total += x
        return total

    graph = kr.make_graph(f, mode)(seq(2))
    assert total is original
    total.fill_(100)
    graph(seq(2))
    assert graph(seq(2)) is total
    assert total.tolist() == [102, 104]
    assert [graph.constant(value) is total for value in graph.constants] == [True]


@both_modes
def test_literals_and_factories_are_fresh_at_each_replay(mode):
    def f(x):
        return kr.asarray([1.0, 2.0]).add_(x), kr.zeros(2).add_(x), kr.asarray([5, 6])

    graph = kr.make_graph(f, mode)(seq(2))
    for _ in range(2):
        results = graph(seq(2))
        assert [result.tolist() for result in results] == [[2, 4], [1, 2], [5, 6]]
        results[2].fill_(0)


@both_modes
def test_memory_imported_inside_can_only_be_read(mode):
    with pytest.raises(RuntimeError, match="imported itself"):
        kr.make_graph(lambda: kr.asarray(np.zeros(2))[1:], mode)()
    with pytest.raises(RuntimeError, match="imported itself"):
        kr.make_graph(lambda x: kr.asarray(np.zeros(2)).add_(x), mode)(seq(2))
    graph = kr.make_graph(lambda x: x + np.ones(2), mode)(seq(2))
    assert graph(seq(2) * 2).tolist() == [3, 5]


@both_modes
def test_a_literal_can_be_read(mode):
    def f(x):
        c = kr.asarray([0.0])
        c[:].fill_(9)
        return x * c.item()

    assert kr.make_graph(f, mode)(seq(2))(seq(2) + 1).tolist() == [18, 27]


@pytest.mark.parametrize("read", [float, int, bool, kr.Tensor.item, kr.Tensor.tolist])
def test_a_read_is_refused_or_guarded(read):
    def f(x):
        return x * read(x.sum())

    with pytest.raises(kr.DataDependentError):
        kr.make_graph(f)(seq(2))
    graph = kr.make_graph(f, "real")(seq(2))
    assert graph(3 - seq(2)).tolist() == f(3 - seq(2)).tolist()
    with pytest.raises(kr.GuardError, match=r"\(v\d\) == (3\.0|True)"):
        graph(kr.zeros(2))


@both_modes
@pytest.mark.parametrize("export", [np.asarray, np.from_dlpack, memoryview, kr.Tensor.numpy])
def test_an_export_is_refused(mode, export):
    with pytest.raises((kr.DataDependentError, BufferError)):
        kr.make_graph(lambda x: x * float(export(x)[0]), mode)(seq(2))


@both_modes
def test_python_effects_that_a_graph_cannot_repeat_are_refused(mode):
    with pytest.raises(TypeError, match=r"result\[1\] is a SimpleNamespace"):
        kr.make_graph(lambda x: (x, types.SimpleNamespace(y=x + 1)), mode)(seq(2))
    with pytest.raises(RuntimeError, match="changed a list or a dict"):
        kr.make_graph(lambda cache: cache.append(cache[0] + 1), mode)([seq(2)])
    with pytest.raises(RuntimeError, match="changed a list or a dict"):
        kr.make_graph(lambda state: state.update(x=state["x"] + 1), mode)({"x": seq(2)})


@both_modes
def test_state_that_is_replaced_and_not_updated_is_refused(mode):
    state = [seq(2)]

    def f(x):
        state[0] = state[0] + x

    with pytest.raises(RuntimeError, match="update such state in place"):
        kr.make_graph(f, mode)(seq(2))


@both_modes
def test_a_result_from_another_thread_is_refused(mode):
    def f(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(kr.exp, x).result() + 1

    with pytest.raises(RuntimeError, match="another thread"):
        kr.make_graph(f, mode)(seq(2))


def assign(x, m):
    y = kr.empty_like(x)
    y[:] = m
    return y


@both_modes
@pytest.mark.parametrize("use", [lambda x, m: kr.array(m), kr.multiply, assign, lambda x, m: x[m]])
@pytest.mark.parametrize("size", [2, 20_000])
def test_an_array_that_changes_after_its_use_is_refused(mode, use, size):
    def f(x, copy):
        m = np.zeros(size, np.int64)
        y = use(x, m.copy() if copy else m)
        m[-1] = 1
        return x + y

    x = seq(size)
    with pytest.raises(RuntimeError, match="changed after the trace had met it"):
        kr.make_graph(f, mode)(x, False)
    assert kr.make_graph(f, mode)(x, True)(x, True).tolist() == f(x, False).tolist()


@both_modes
@pytest.mark.parametrize("size", [2, 2_200_000])
@pytest.mark.parametrize("way", ["imported", "read-only", "exported"])
def test_an_array_that_is_changed_and_restored_is_refused(mode, size, way):
    if way == "exported":
        shared = kr.zeros(size)
        m = shared.numpy()
    else:
        m = np.zeros(size)
        shared = kr.asarray(np.broadcast_to(m, size) if way == "read-only" else m)

    def f(x):
        x = x + shared.sum()
        m[-1] = 1
        x = x + shared.sum()
        m[-1] = 0
        return x

    with pytest.raises(RuntimeError, match="changed after the trace had met it"):
        kr.make_graph(f, mode)(seq(2))


def test_a_large_array_is_still_watched_after_a_traced_write():
    m = np.zeros(20_000)
    shared = kr.asarray(m)

    def f():
        shared.add_(1)
        m[0] = 5
        return shared * 1

    with pytest.raises(RuntimeError, match="changed after the trace had met it"):
        kr.make_graph(f, "real")()


def resident_pages():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1])


def test_a_fake_trace_reads_only_the_small_operands_in_a_large_mapping(tmp_path):
    with open(tmp_path / "weights", "w+b") as file:
        file.truncate(256 << 20)
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        weights = kr.asarray(np.frombuffer(mapping))

        def change(x):
            y = x * weights[0]
            file.write(b"changed!")
            file.flush()
            return y

        with pytest.raises(RuntimeError, match="changed after the trace had met it"):
            kr.make_graph(change)(seq(2))
    before = resident_pages()
    kr.make_graph(lambda x: x * weights.sum())(seq(2))
    assert (resident_pages() - before) * mmap.PAGESIZE < 32 << 20


@both_modes
@pytest.mark.parametrize("size", [3, 20_000])
def test_traced_writes_to_overlapping_imports_are_not_refused(mode, size):
    m = np.zeros(size)
    whole, tail = kr.asarray(m), kr.asarray(m[1:])
    graph = kr.make_graph(lambda: whole.sum() + tail.add_(1).add_(1)[0] + whole[1], mode)()
    m[:] = 0
    assert graph().item() == 4


@pytest.mark.parametrize("mode", ["fake", "real", "symbolic"])
@pytest.mark.parametrize("target", ["input", "captured", "temporary", "functional"])
def test_a_write_by_another_thread_is_refused(mode, target):
    w = seq(2)

    def f(x):
        y = kr.functionalize(lambda: (x * w).add_(1))() if target == "functional" else x * w
        with ThreadPoolExecutor(1) as pool:
            pool.submit({"input": x, "captured": w}.get(target, y).add_, 1).result()
        return y.add_(2) + 1

    with pytest.raises(RuntimeError, match="out of the trace's sight"):
        kr.make_graph(f, mode)(seq(2))


@pytest.mark.parametrize("mode", ["fake", "real", "symbolic"])
@pytest.mark.parametrize("target", ["input", "captured"])
def test_so_is_one_during_a_functionalized_call(mode, target):
    w = seq(2)

    def f(x):
        y = x * w
        with ThreadPoolExecutor(1) as pool:
            pool.submit({"input": x, "captured": w}[target].add_, 1).result()
        return y.add_(x * w)

    with pytest.raises(RuntimeError, match="out of the trace's sight"):
        kr.make_graph(kr.functionalize(f), mode)(seq(2))


@both_modes
def test_a_generator_needs_a_seed_or_to_come_from_outside(mode):
    with pytest.raises(RuntimeError, match="outside the traced function"):
        kr.make_graph(lambda: kr.random.default_rng().random(2), mode)()
    rng = kr.random.default_rng()
    graph = kr.make_graph(lambda: rng.random(2), mode)()
    assert graph().tolist() != graph().tolist()


@pytest.mark.parametrize(
    ("traced", "other"), [(1, 1.0), (1, True), (0.0, -0.0), ((1, "a"), (1.0, "a")), ("a", 1)]
)
def test_keys_are_compared_exactly(traced, other):
    graph = kr.make_graph(lambda d: [(key, x + 1) for key, x in d.items()])({traced: seq(1)})
    assert graph({traced: seq(1)})[0][0] == traced
    with pytest.raises(kr.GuardError, match="called as"):
        graph({other: seq(1)})


def test_tensor_keys_are_refused_and_symbolic_keys_are_fixed():
    with pytest.raises(TypeError, match="results has a tensor in a key"):
        kr.make_graph(lambda x: [{(0, x + 1): 1}])(seq(2))
    with pytest.raises(TypeError, match="arguments has a tensor in a key"):
        kr.make_graph(len)({seq(2): 1})
    graph = kr.make_graph(lambda x: {x.shape[0]: x, x.shape: x}, "symbolic")(seq(2))
    size, shape = graph(seq(2))
    assert (type(size), type(shape[0]), size, shape) == (int, int, 2, (2,))
    with pytest.raises(kr.GuardError):
        graph(seq(3))


def test_catching_an_error_is_refused_if_it_depends_on_data():
    def f(x, indices):
        try:
            return kr.take(x, indices, axis=0)
        except (IndexError, TypeError):
            return x * 0

    with pytest.raises(kr.DataDependentError, match="caught an error"):
        kr.make_graph(f, "real")(seq(2), kr.asarray([5]))
    assert op_names(kr.make_graph(f, "real")(seq(2), kr.asarray([0.5]))) == ["multiply"]


def test_a_fake_trace_can_print_its_tensors(capsys):
    assert op_names(kr.make_graph(lambda x: print(x + 1))(seq(2))) == ["add"]
    assert "shape=(2,)" in capsys.readouterr().out


def test_an_input_that_is_also_captured():
    w = seq(2)
    assert kr.make_graph(lambda x: x - w)(w)(seq(2) * 10).tolist() == [9, 18]
    graph = kr.make_graph(lambda x: x - w, "real")(w)
    assert graph(w).tolist() == [0, 0]
    with pytest.raises(kr.GuardError, match="also reach"):
        graph(seq(2) * 10)
    with pytest.raises(RuntimeError, match="also captured"):
        kr.make_graph(lambda x: x.unsqueeze_(0) - w)(w)


@both_modes
def test_a_graph_keeps_only_what_it_needs(mode):
    arrays = [np.ones(2), np.ones(2)]
    input_array, captured_array = map(weakref.ref, arrays)
    tensors = [kr.asarray(arrays[1])]
    graph = kr.make_graph(lambda x: x + tensors[0], mode)(kr.asarray(arrays[0]))
    arrays.clear()
    tensors.clear()
    assert input_array() is None
    assert captured_array() is not None
    del graph
    assert captured_array() is None


@both_modes
@pytest.mark.parametrize("inner_mode", ["fake", "real"])
def test_an_inner_trace_does_not_leak_and_its_calls_are_recorded(mode, inner_mode):
    w = seq(2)

    def outer(x):
        y = x + 1
        inner = kr.make_graph(lambda a: a * y - w, inner_mode)(x)
        assert op_names(inner) == ["multiply", "subtract"]
        return inner(x)

    graph = kr.make_graph(outer, mode)(seq(2))
    assert op_names(graph) == ["add", "multiply", "subtract"]
    assert graph(seq(2) * 2).tolist() == [5, 18]


@both_modes
def test_an_inner_trace_has_no_effect_that_the_outer_would_miss(mode):
    def outer(x, inner_mode):
        kr.make_graph(lambda a: a.add_(1).unsqueeze_(0), inner_mode)(x)
        return x + 0

    assert kr.make_graph(outer, mode)(seq(2), "fake")(seq(2), "fake").tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="cannot really write to a"):
        kr.make_graph(outer, mode)(seq(2), "real")

    def smuggle(x):
        escaped = []
        kr.make_graph(lambda a: escaped.append(a * 2), "real")(x)
        return x + escaped[0]

    with pytest.raises(RuntimeError, match="inner trace"):
        kr.make_graph(smuggle, mode)(seq(2))


@both_modes
def test_fake_mode_inside_a_trace_is_not_recorded(mode):
    def f(x):
        with kr.fake_mode():
            size = kr.concat([x.add_(1), x]).size
        return x * size

    graph = kr.make_graph(f, mode)(seq(2))
    assert op_names(graph) == ["multiply"]
    assert graph(seq(2)).tolist() == [4, 8]


@both_modes
def test_fake_inputs_trace_and_replay(mode):
    w = seq(2)
    with kr.fake_mode():
        cpu, cuda = kr.ones(2), kr.ones(2, device="cuda")
    assert kr.make_graph(lambda x: x + w, mode)(cpu)(seq(2)).tolist() == [2, 4]
    graph = kr.make_graph(lambda x: x + kr.ones_like(x), mode)(cuda)
    with kr.fake_mode():
        result = graph(cuda)
    assert result.is_fake
    assert result.device == "cuda"


@both_modes
def test_an_exception_leaves_the_modes_as_they_were(mode):
    def outer(x):
        with pytest.raises(ValueError, match="broadcast"):
            kr.make_graph(lambda a: a + kr.ones(3), mode)(x)
        return x * 2

    x = seq(2)
    with pytest.raises(ZeroDivisionError):
        kr.make_graph(lambda a: a + 1 / 0, mode)(x)
    assert x.numpy().tolist() == [1, 2]
    assert kr.make_graph(outer, mode)(x)(x + 1).tolist() == [4, 6]


def test_bad_modes_and_functions():
    with pytest.raises(ValueError, match="'fast'"):
        kr.make_graph(abs, mode="fast")
    with pytest.raises(TypeError, match="expected a function"):
        kr.make_graph(seq(2))
