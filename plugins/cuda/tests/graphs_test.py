"""Compiled graphs as CUDA graphs, through the stand-in."""

import threading
import time
from pathlib import Path

import numpy as np
import pytest
from plugins.cuda.tests.stand_in import LAUNCH_FAILED, counted, fail, library, numbers, on_gpu
from python_bridge.tests.support import output_of

import keyrail as kr

WEIGHT = numbers(4, 4) / 8
WARM_UP = 8


def layers(x, indices, weight):
    x = x[indices]  # Its launch has another ticket each time.
    for _ in range(4):  # These do not fuse, so they are a batch even without the products.
        x = kr.cumulative_sum(x, axis=0)
    for _ in range(3):
        x = kr.maximum(x @ weight, -1) + 1
    return x


def operands(step):
    return numbers(5, 4) + step % 11, np.array([step % 5, 1, -1]), WEIGHT


def expected(step):
    return layers(*map(kr.asarray, operands(step))).tolist()


def traced():
    return kr.make_graph(layers)(*map(on_gpu, operands(0)))


def run(graph, step):
    return graph(*map(on_gpu, operands(step)))


@pytest.fixture(params=["", "all"], ids=["default", "all"])
def setting(request, monkeypatch):
    monkeypatch.setenv("KEYRAIL_CUDA_GRAPHS", request.param)
    return request.param


@pytest.fixture(autouse=True)
def stream(setting):
    """A new stream reads the setting, and has no graphs."""
    with kr.Stream("cuda") as stream:
        yield stream


def test_a_steady_run_is_one_graph_and_is_captured_only_on_request(setting):
    graph, inputs = traced(), [on_gpu(x) for x in operands(0)]
    captures = library.stand_in_captures()
    for _ in range(2 * WARM_UP):
        graph(*inputs)
    with counted() as counts:
        results = [graph(*inputs).tolist() for _ in range(5)]
    assert results == [expected(0)] * 5
    assert (counts["graph_launches"], counts["graphs_built"]) == (5, 0)
    assert (library.stand_in_captures() > captures) == (setting == "all")


def test_watchers_see_each_piece_of_a_run_that_has_become_a_graph(tmp_path):
    graph, inputs = traced(), [on_gpu(x) for x in operands(0)]
    for _ in range(2 * WARM_UP):
        graph(*inputs)
    with kr.profile() as profile, counted() as counts:
        assert graph(*inputs).tolist() == expected(0)
    [products] = [row for row in profile.rows if (row.name, row.device) == ("matmul", "cuda:0")]
    assert (products.calls, counts["graph_launches"]) == (3, 0)
    with kr.verify("cuda", folder=tmp_path) as verification, counted() as counts:
        assert graph(*inputs).tolist() == expected(0)
    assert (verification.unchecked, counts["graph_launches"]) == ({}, 0)
    assert verification.kernels + verification.parts >= 11


def test_a_watched_kernel_of_many_launches_is_not_held_back():
    a, b = on_gpu(numbers(8, 1, 2, 2)), on_gpu(numbers(3, 2, 2))  # It takes a call for each of 8.
    graph = kr.make_graph(lambda a, b: -(a @ b) + 1)(a, b)
    with kr.profile(), counted() as counts:
        for _ in range(2 * WARM_UP):
            graph(a, b)
    assert (counts["cublas_calls"], counts["graphs_built"]) == (8 * 2 * WARM_UP, 0)


def test_inputs_results_and_scratch_may_move_while_launches_are_queued():
    graph, weight, rng = traced(), on_gpu(WEIGHT), np.random.default_rng(0)
    kept, history = {}, kr.empty((200, 3, 4), dtype=kr.float32, device="cuda")
    with counted() as counts:
        for step in range(len(history)):
            x, indices, _ = operands(step)
            result = graph(on_gpu(x), on_gpu(indices), weight)
            history[step] = result
            kept[rng.integers(2)] = result  # So the allocator has other blocks at hand.
            if step == 150:
                kr.empty_cache("cuda")
    assert history.tolist() == [expected(step) for step in range(len(history))]
    assert counts["graph_launches"] > counts["graphs_built"] > 0


def test_a_bad_index_is_reported_by_the_run_that_had_it():
    graph, (x, indices, weight) = traced(), map(on_gpu, operands(0))
    for _ in range(2 * WARM_UP):
        graph(x, indices, weight)
    for bad in [7, 9]:
        indices[0] = bad
        with counted() as counts, pytest.raises(IndexError, match=f"index {bad} is out of range"):
            graph(x, indices, weight).tolist()
        assert counts["graph_launches"] == 1
    indices[0] = 0
    assert graph(x, indices, weight).tolist() == expected(0)


@pytest.mark.parametrize("shares_stream", [True, False])
def test_threads(stream, shares_stream):
    graph, results = traced(), {}

    def work(first):
        with stream if shares_stream else kr.Stream("cuda"):
            results[first] = [run(graph, first + i).tolist() for i in range(20)]

    threads = [threading.Thread(target=work, args=[first]) for first in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {first: [expected(first + i) for i in range(20)] for first in range(3)}


def test_another_thread_first_queues_what_a_run_holds_back(stream):
    x, seen = on_gpu(np.ones(3, np.float32)), []

    def work():
        with stream:
            seen.append((x * 2).tolist())

    kr.ops.cuda.enter_graph("cuda")
    x += 1
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    kr.ops.cuda.leave_graph("cuda")
    assert seen == [[4, 4, 4]]


def test_memory_is_given_back_only_after_the_held_work_that_uses_it():
    x = on_gpu(np.ones(3, np.float32))
    kr.ops.cuda.enter_graph("cuda")
    y = (x + 1) * 2
    kr.empty_cache("cuda")
    kr.ops.cuda.leave_graph("cuda")
    assert y.tolist() == [4, 4, 4]


def test_a_thread_that_ends_inside_a_run_loses_no_work(stream):
    x = on_gpu(np.ones(3, np.float32))

    def work():
        with stream:
            kr.ops.cuda.enter_graph("cuda")
            x.__iadd__(1)

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    # Python's `join` returns before the thread's own storage is gone.
    while Path(f"/proc/self/task/{thread.native_id}").exists():
        time.sleep(0.001)
    assert x.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("setting", "function"),
    [
        ("all", "cuStreamEndCapture"),
        ("kernels", "cuGraphInstantiateWithFlags"),
        ("kernels", "cuGraphAddKernelNode_v2"),
    ],
    indirect=["setting"],
)
def test_a_graph_that_the_driver_refuses_costs_only_speed(function):
    graph, inputs = traced(), [on_gpu(x) for x in operands(0)]
    fail(function, LAUNCH_FAILED)
    assert [graph(*inputs).tolist() for _ in range(WARM_UP)] == [expected(0)] * WARM_UP
    assert library.stand_in_planned_failures() == 0


def test_held_work_that_fails_raises_from_its_run():
    graph, inputs = traced(), [on_gpu(x) for x in operands(0)]
    for _ in range(2 * WARM_UP):
        graph(*inputs)
    fail("cuGraphLaunch", LAUNCH_FAILED)
    with pytest.raises(kr.DeviceError, match="cuGraphLaunch failed"):
        graph(*inputs)
    assert graph(*inputs).tolist() == expected(0)


@pytest.mark.parametrize("setting", ["all"], indirect=True)
def test_a_graph_with_the_programs_own_code_holds_nothing_back():
    same = kr.library.define("cuda_test::same(Tensor x) -> Tensor")
    kr.library.impl(same, "shape")(kr.empty_like)
    kr.library.impl(same, "cuda")(lambda x: x + 0)
    inputs = [on_gpu(x) for x in operands(0)]
    graph = kr.make_graph(lambda *xs: same(layers(*xs)))(*inputs)
    with counted() as counts:
        for _ in range(2 * WARM_UP):
            graph(*inputs)
    assert counts["graphs_built"] == 0


@pytest.mark.parametrize("setting", ["all"], indirect=True)
def test_graphs_are_bounded_and_can_be_turned_off():
    program = """
        import keyrail as kr
        from plugins.cuda.tests.stand_in import library
        x = kr.ones((400, 400), dtype=kr.float32, device="cuda")
        for size in range(1, 300):
            row = x[:1, :size]
            for _ in range(8):
                kr.ops.cuda.enter_graph("cuda")
                for _ in range(4):
                    row @ row.T
                kr.ops.cuda.leave_graph("cuda")
        print(kr.device_stats("cuda")["graphs_built"] >= 299, library.stand_in_live_graphs())
    """
    assert output_of(program) == f"True {2 * 256}"  # Each has an original and an instance.
    assert output_of(program, KEYRAIL_CUDA_GRAPHS="off") == "False 0"


def test_an_unknown_setting_is_refused(monkeypatch):
    monkeypatch.setenv("KEYRAIL_CUDA_GRAPHS", "yes")
    with pytest.raises(ValueError, match="must be off, kernels or all, not 'yes'"):
        kr.Stream("cuda")
