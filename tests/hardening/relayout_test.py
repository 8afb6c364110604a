"""In-place views of a tensor that a call is using, on another thread or on the same one."""

import contextlib
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tests.hardening import meddling

import keyrail as kr

N = 384
CHANGES = {
    "set_": lambda w: w.set_(kr.zeros(3)),
    "resize_": lambda w: w.resize_((2 * N, N)),
    "unsqueeze_": lambda w: w.unsqueeze_(0),
    "graph": lambda w: kr.make_graph(lambda x: x.unsqueeze_(0))(kr.eye(N))(w),
    "functionalize": kr.functionalize(lambda w: w.set_(kr.zeros(3))),
}


@pytest.fixture
def no_switches():
    """Threads then change places only where one lets go of the GIL."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    yield
    sys.setswitchinterval(interval)


def during(work, change):
    """Makes the change once the work has let go of the GIL, and gives the work's result."""
    results = []
    thread = threading.Thread(target=lambda: results.append(work()))
    thread.start()
    change()
    kr.empty_cache("cpu")
    thread.join()
    return results[0]


def power(w, count=300):
    x = w[:2]
    for _ in range(count):
        x = x @ w[:]
    return x


@pytest.mark.usefixtures("no_switches")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("use", ["kernel", "view", "captured", "input"])
def test_a_change_waits_for_the_call(use, change):
    w = kr.eye(N)
    view = w[:]
    captured, given = kr.make_graph(lambda: power(w))(), kr.make_graph(power)(w)
    work = {
        "kernel": lambda: kr.linalg.inv(w),
        "view": lambda: kr.linalg.inv(view),
        "captured": captured,
        "input": lambda: given(w),
    }[use]
    result = during(work, lambda: CHANGES[change](w))
    np.testing.assert_array_equal(result.numpy(), np.eye(len(result), N))
    assert w.shape != (N, N)


def test_calls_that_overlap_do_not_keep_a_change_waiting():
    w, stop = kr.eye(N), threading.Event()
    graph = kr.make_graph(lambda: power(w))()

    def serve():
        seen = set()
        while not stop.is_set():
            seen.add(abs(graph()[0, 0].item()))
        return seen

    with ThreadPoolExecutor(3) as pool:
        served = [pool.submit(serve) for _ in range(3)]
        for _ in range(5):
            time.sleep(0.001)
            w.set_(-w)
        stop.set()
    assert set().union(*(each.result() for each in served)) <= {1}


def test_pickles_and_backward_passes_meet_changes():
    w, stop = kr.ones(1 << 17), threading.Event()

    def differentiate():
        x = kr.ones(()).requires_grad_()
        (x * w).sum().backward()
        return x.grad

    def use(work):
        while not stop.is_set():
            with contextlib.suppress(RuntimeError):
                assert work().sum().item() == 1 << 17

    with ThreadPoolExecutor(2) as pool:
        uses = [pool.submit(use, f) for f in (differentiate, lambda: pickle.loads(pickle.dumps(w)))]
        for _ in range(50):
            w.set_(kr.ones(1 << 17))
            kr.empty_cache("cpu")
        stop.set()
    for each in uses:
        each.result()


def test_a_thread_that_is_stopped_in_python_holds_up_nobody():
    entered, changed = threading.Event(), threading.Event()

    class Waits(kr.DispatchMode):
        def dispatch(self, op, args, kwargs):
            entered.set()
            changed.wait()
            return NotImplemented

    def work():
        with Waits():
            return graph(theirs)

    theirs, mine = kr.eye(4), kr.ones((2, 3))
    graph, holder = kr.make_graph(power)(theirs), kr.make_graph(lambda: mine + 1)()
    result = during(work, lambda: (entered.wait(), mine.transpose_(), changed.set()))
    assert (result.tolist(), mine.shape) == (np.eye(2, 4).tolist(), (3, 2))
    assert holder.constants


def test_a_kernel_that_changes_its_argument_and_declines():
    def shrink(x):
        x.set_(kr.zeros(1))
        return NotImplemented

    with kr.library.impl(kr.ops.tanh, "cpu", shrink), pytest.raises(RuntimeError, match="middle"):
        kr.tanh(kr.ones(1 << 20))


def test_a_kernel_may_put_the_layout_back_or_resize_what_it_writes():
    op = kr.library.define("relayout::row(Tensor x, Tensor(a!) out) -> ()")

    def row(x, out):
        out.set_(x.unsqueeze_(0).copy())
        x.squeeze_(0)

    out = kr.zeros(1)
    with kr.library.impl(op, "cpu", row):
        op(kr.ones(2), out)
    assert out.tolist() == [[1, 1]]


class Flips(kr.DispatchMode):
    def __init__(self, tensor):
        self.pending = [tensor]

    def dispatch(self, op, args, kwargs):
        if self.pending:
            self.pending.pop().transpose_()
        return op(*args, **kwargs)


def test_a_mode_that_changes_an_argument():
    x = kr.ones((2, 3))
    with Flips(x), pytest.raises(RuntimeError, match="middle of the call"):
        x.sum(0)


def test_a_mode_that_changes_what_a_graph_captured():
    x, w = kr.ones(2), kr.ones((2, 3))
    graph = kr.make_graph(lambda x: (x + 1, w.sum(0) / w.shape[0]))(x)
    with Flips(w), pytest.raises(RuntimeError, match="while the graph ran"):
        graph(x)


@pytest.mark.parametrize("change", ["set_", "unsqueeze_"])
def test_a_hook_that_changes_its_gradient(change):
    x = kr.ones((N, N)).requires_grad_()
    y = x @ x
    y.register_hook(lambda g: (CHANGES[change](g), None)[1])
    with pytest.raises(RuntimeError, match="has become"):
        (y * y).sum().backward()


# A copy to another kind of device goes by way of the host, and so waits too.
@pytest.mark.parametrize("device", ["cpu", "acme"])
@pytest.mark.parametrize("side", ["source", "target"])
def test_a_signal_handler_that_changes_a_side_of_a_copy(side, device):
    def change(*_):
        changed = to if side == "target" else y
        changed.set_(kr.zeros(1, "float32", device=changed.device))

    before = signal.signal(signal.SIGALRM, change)
    try:
        # More work each time, until the signal comes during the wait.
        for count in (4, 16, 64, 256):
            x = y = kr.eye(1024, dtype=kr.float32).to("mtia")
            to = kr.zeros((1024, 1024), "float32", device=device)
            for _ in range(count):
                y = y @ x
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            try:
                to.copy_(y)
            except RuntimeError as error:
                assert "middle of the call" in str(error)
                break
            except ValueError:
                continue  # It came before the call.
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        else:
            pytest.fail("the copy never waited")
    finally:
        signal.signal(signal.SIGALRM, before)
    assert (y if side == "target" else to.copy_(x))[0, 0].item() == 1


def test_a_change_at_each_point_of_many_workloads():
    command = [sys.executable, "-W", "ignore", meddling.__file__, "1"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.splitlines()) == (0, list(meddling.WORKLOADS)), done.stderr
