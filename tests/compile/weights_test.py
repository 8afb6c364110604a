"""Packed and frozen weights: every edit is seen, and a frozen graph holds one copy."""

import gc

import numpy as np
import pytest

import keyrail as kr

X = kr.ones((8, 256), dtype=kr.float32)
WEIGHT_BYTES = 512 * 256 * 4


def new_weight(value=1.0):
    return kr.full((512, 256), value, dtype=kr.float32)


def allocated():
    gc.collect()
    return kr.memory_stats("cpu")["allocated_bytes"]


def warmed(graph, *args):
    for _ in range(3):
        graph(X, *args)
    return graph


def captured(w):
    graph = warmed(kr.make_graph(lambda x: kr.nn.linear(x, w))(X).optimize())
    return lambda: graph(X)


def declared(w):
    graph = warmed(
        kr.make_graph(lambda x, w: kr.nn.linear(x, w), weights=["w"])(X, w).optimize(), w
    )
    return lambda: graph(X, w)


def by_operator(w):
    w[3, 5] = 2


def by_view(w):
    w.T[5:6, 3:4].add_(1)


def by_out(w):
    kr.add(w[3, 5:6], 1, out=w[3, 5:6])


def by_dlpack(w):
    np.from_dlpack(w)[3, 5] = 2


def by_buffer(w):
    memoryview(w)[3, 5] = 2


def by_graph(w):
    def step(w, change):
        w += change * 1.0

    change = kr.zeros_like(w)
    change[3, 5] = 1
    kr.make_graph(kr.functionalize(step))(w.copy(), change).optimize()(w, change)


def by_functionalize(w):
    kr.functionalize(by_operator)(w)


def by_replacing(w):
    other = new_weight()
    by_operator(other)
    w.set_(other)


@pytest.mark.parametrize("bind", [captured, declared])
@pytest.mark.parametrize(
    "edit",
    [by_operator, by_view, by_out, by_dlpack, by_buffer, by_graph, by_functionalize, by_replacing],
)
def test_an_edit_is_seen_once_there_is_a_packed_copy(bind, edit):
    w = new_weight()
    before = allocated()
    run = bind(w)
    assert allocated() - before >= WEIGHT_BYTES
    edit(w)
    for _ in range(3):
        assert run()[0, 2:4].tolist() == [256, 257]


@pytest.mark.parametrize("bind", [captured, declared])
@pytest.mark.parametrize("is_imported", [False, True])
def test_memory_that_another_library_can_write_gets_no_copy(bind, is_imported):
    array = np.ones((512, 256), np.float32) if is_imported else np.from_dlpack(w := new_weight())
    before = allocated()
    run = bind(kr.asarray(array) if is_imported else w)
    assert allocated() - before < WEIGHT_BYTES / 2
    array[3, 5] = 2
    assert run()[0, 3].item() == 257


def test_all_sizes_share_one_copy_which_goes_with_the_weight_or_the_graph():
    w = new_weight()
    graph = kr.make_graph(lambda x, w: kr.nn.linear(x, w), "symbolic", weights=["w"])(
        X, w
    ).optimize()
    before = allocated()
    for rows in [8, 9, 10] * 3:
        graph(kr.ones((rows, 256), dtype=kr.float32), w)
    assert WEIGHT_BYTES <= allocated() - before < 1.5 * WEIGHT_BYTES
    del w
    assert allocated() - before == -WEIGHT_BYTES
    w = new_weight()
    warmed(graph, w)
    del graph
    assert allocated() == before


def test_a_weight_that_changes_at_every_run_gets_no_copy():
    w = new_weight()
    run = declared(w)
    held = allocated()
    for _ in range(3):
        w += 1
        run()
    assert held - allocated() >= WEIGHT_BYTES


LAYERS = {
    "linear": lambda x, w: kr.nn.linear(x, w),
    "transposed": lambda x, w: x @ w.T,
    "as exported": lambda x, w: kr.nn.linear(x, kr.swapaxes(w.T, 0, 1)),
    "convolution": lambda x, w: kr.nn.conv2d(kr.reshape(x, (1, 64, 4, 8)), w, padding=1),
}


def frozen(name):
    shape = (512, 64, 2, 2) if name == "convolution" else (512, 256)
    w = kr.asarray(np.random.default_rng(0).integers(-3, 4, shape), dtype=kr.float32)
    return kr.make_graph(lambda x: LAYERS[name](x, w))(X).optimize(freeze=True), w


@pytest.mark.parametrize("name", LAYERS)
def test_a_frozen_graph_holds_one_copy_also_when_it_is_loaded(name, tmp_path):
    before = allocated()
    graph, w = frozen(name)
    (held,) = map(graph.constant, graph.constants)
    assert not np.shares_memory(np.asarray(held), np.asarray(w))
    del held
    expected = LAYERS[name](X, w).tolist()
    del w
    assert warmed(graph)(X).tolist() == expected
    assert allocated() - before < 1.1 * WEIGHT_BYTES
    graph.save(tmp_path / "graph.krg")
    assert (tmp_path / "graph.krg").stat().st_size < 1.1 * WEIGHT_BYTES
    graph = warmed(kr.load_graph(tmp_path / "graph.krg"))
    assert allocated() - before < 1.1 * WEIGHT_BYTES
    assert graph.parts(X)
    with kr.no_compile():
        assert graph(X).tolist() == expected
    assert graph.optimize(freeze=True).to("mtia")(X.to_device("mtia")).tolist() == expected


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_reach_a_frozen_weight_and_pass_one_that_is_gone(name):
    graph, w = frozen(name)
    for_input = kr.grad(lambda x, w: kr.sum(LAYERS[name](x, w)))(X, w)
    for_weight = kr.grad(lambda w: kr.sum(LAYERS[name](X, w)))(w)
    w.requires_grad = True
    kr.sum(graph(X)).backward()
    kr.sum(graph.optimize().to("mtia")(X.to_device("mtia"))).backward()
    assert kr.all(w.grad == 2 * for_weight)
    del w
    gc.collect()
    assert kr.all(kr.grad(lambda x: kr.sum(graph(x)))(X) == for_input)


def test_an_override_gets_a_frozen_weight_as_it_was_traced():
    graph, w = frozen("linear")
    expected, seen = warmed(graph)(X).tolist(), []
    handle = kr.library.impl("linear", "cpu", lambda *args: seen.append(args[1]) or NotImplemented)
    try:
        assert graph(X).tolist() == expected
    finally:
        handle.remove()
    assert [(x.strides, x.tolist()) for x in seen] == [(w.strides, w.tolist())]


def test_the_file_of_a_frozen_graph_has_nothing_that_its_memory_held_before(tmp_path):
    w = new_weight()
    graph = kr.make_graph(lambda x: kr.nn.linear(x, w))(X)
    kr.empty_cache()
    secret = np.float32(123456)
    kr.full(WEIGHT_BYTES // 4 * 11 // 10, secret, dtype=kr.float32)  # The next block to be reused.
    graph.optimize(freeze=True).save(tmp_path / "graph.krg")
    assert secret.tobytes() not in (tmp_path / "graph.krg").read_bytes()


def test_a_weight_with_another_use_stays_where_it_is():
    w = new_weight()
    ids = kr.asarray([1, 2, 3, 4, 5, 6, 7, 8])
    before = allocated()
    graph = kr.make_graph(lambda i: kr.nn.linear(kr.take(w, i, axis=0), w))(ids).optimize(
        freeze=True
    )
    for _ in range(3):
        assert graph(ids)[0, 0].item() == 256
    assert allocated() - before < WEIGHT_BYTES / 2
