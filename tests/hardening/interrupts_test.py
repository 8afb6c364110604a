"""Ctrl-C stops long work, and leaves things usable. Each piece of work would take many seconds."""

import contextlib
import inspect
import itertools
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest

import keyrail as kr
from keyrail import _core
from keyrail._gradients import grad_mode
from keyrail._tracing import questions

pytestmark = pytest.mark.usefixtures("usual_handlers")


@pytest.fixture
def usual_handlers():
    # A job in the background starts with SIGINT ignored.
    numbers = [signal.SIGINT, signal.SIGALRM]
    before = [signal.signal(number, signal.default_int_handler) for number in numbers]
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
    for number, handler in zip(numbers, before, strict=True):
        signal.signal(number, handler)


@contextlib.contextmanager
def ctrl_c_once(has_begun):
    def press():
        while not has_begun():
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)

    thread = threading.Thread(target=press, daemon=True)
    thread.start()
    yield
    thread.join()


def powers(x, begun, ended):
    begun += 1
    y = x
    for _ in range(4000):
        y = y @ x
    ended += y[0, 0]


@pytest.fixture(scope="module")
def graph():
    return kr.make_graph(powers, "symbolic")(kr.eye(3), kr.zeros(()), kr.zeros(()))


def assert_usable():
    assert [key for key in _core.list_keys() if _core.mode_top(key) is not None] == []
    x = kr.ones(3).requires_grad_()
    (x * x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("mode", [contextlib.nullcontext, kr.autocast])
def test_a_long_graph(graph, mode):
    begun, ended = np.zeros(()), np.zeros(())
    with ctrl_c_once(lambda: begun > 0), pytest.raises(KeyboardInterrupt), mode():
        graph(kr.eye(512), kr.asarray(begun), kr.asarray(ended))
    assert (begun, ended) == (1, 0)
    assert_usable()
    graph(kr.eye(2), kr.asarray(begun), kr.asarray(ended))
    assert (begun, ended) == (2, 1)


def test_a_handler_runs_during_the_graph_and_decides_the_exception(graph):
    begun, ended = np.zeros(()), np.zeros(())
    seen = []

    def handler(*_):
        seen.append(float(kr.asarray(ended) + len(seen)))
        if len(seen) == 3:
            raise ValueError("enough")
        signal.setitimer(signal.ITIMER_REAL, 0.005)

    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGALRM, handler)
    with ctrl_c_once(lambda: begun > 0), pytest.raises(ValueError, match=r"^enough$"):
        graph(kr.eye(512), kr.asarray(begun), kr.asarray(ended))
    assert (seen, ended) == ([0, 1, 2], 0)


def test_another_thread_s_graph_goes_on(graph):
    begun, ended = np.zeros(()), np.zeros(())
    arguments = kr.eye(64), kr.asarray(begun), kr.asarray(ended)
    worker = threading.Thread(target=graph, args=arguments)
    with pytest.raises(KeyboardInterrupt), ctrl_c_once(lambda: begun > 0):
        worker.start()
        time.sleep(30)
    worker.join()
    assert ended == 1


def test_a_long_backward_pass():
    # The gradient through each unfold is as large as the whole.
    large = kr.zeros(1 << 21).requires_grad_()
    loss = sum(large.unfold(0, 1, 1 << 20)[0, 0] for _ in range(10_000))
    loss.register_hook(lambda _: signal.setitimer(signal.ITIMER_REAL, 0.05) and None)
    with pytest.raises(KeyboardInterrupt):
        loss.backward()
    assert large.grad is None
    assert_usable()


@pytest.mark.parametrize("mode", ["fake", "real", "symbolic"])
def test_a_long_trace(mode):
    def endless(x):
        signal.setitimer(signal.ITIMER_REAL, 0.01)
        while True:
            x[0] += 1

    x = kr.zeros(3)
    with pytest.raises(KeyboardInterrupt):
        kr.make_graph(kr.functionalize(endless), mode)(x)
    assert_usable()
    assert kr.make_graph(lambda x: x + 1, mode)(x)(x).tolist()[1:] == [1, 1]


def test_a_trace_of_a_long_graph(graph):
    begun, ended = np.zeros(()), np.zeros(())
    with ctrl_c_once(lambda: begun > 0), pytest.raises(KeyboardInterrupt):
        kr.make_graph(graph, "real")(kr.eye(512), kr.asarray(begun), kr.asarray(ended))
    assert ended == 0
    assert_usable()


def double_in_place(x):
    with kr.no_grad():
        x *= 2
    return x


def within(make):
    def run(x):
        with make():
            x + 1

    return run


def nested(x):
    with kr.no_grad(), kr.fake_mode(), kr.enable_grad(), kr.fake_mode():
        x + 1


@kr.no_grad()
def generate(x):
    yield x + 1
    yield x + 2


class Options:
    scale = 2


WEIGHT = kr.ones(2).requires_grad_()
RUNS = {
    "make_graph": kr.make_graph(kr.functionalize(double_in_place)),
    "real trace": kr.make_graph(kr.functionalize(double_in_place), "real", decompose=True),
    "attributes": lambda x: kr.make_graph(lambda x, options: x * options.scale)(x, Options()),
    "functionalize": kr.functionalize(lambda x: x.add_(1)),
    "estimate": kr.estimate(double_in_place, device="mtia"),
    "no_grad": within(kr.no_grad),
    "decorator": kr.no_grad(lambda x: x + 1),
    "generator": lambda x: list(generate(x)),
    "autocast": within(kr.autocast),
    "fake_mode": within(kr.fake_mode),
    "nested": nested,
    "DispatchMode": within(kr.DispatchMode),
    "plugin_mode": within(lambda: kr.plugin_mode("autocast", kr.ops.autocast.new_mode(None))),
    "stream": within(lambda: kr.Stream("mtia")),
    "no_fallback": within(kr.no_fallback),
    "no_compile": within(kr.no_compile),
    "grad": kr.grad(kr.sum),
    "opaque replay": kr.make_graph(lambda x: (x * WEIGHT).detach())(kr.ones(2)),
}


def settings():
    switches = _core.allow_fallback, kr.ops.proxy.allow_compile
    found = [switch(True) for switch in switches]
    modes = [_core.mode_top(key) for key in _core.list_keys()]
    of_traces = {**questions.listeners}, {**grad_mode.steered}, list(vars(Options))
    return found, modes, of_traces, kr.is_grad_enabled(), kr.current_stream("mtia")


@pytest.mark.parametrize("around", [contextlib.nullcontext, kr.no_grad])
@pytest.mark.parametrize("name", RUNS)
def test_no_mode_stays_behind_wherever_it_lands(name, around):
    # Python runs handlers as it enters a function, and after it has called one in C.
    def interrupt_at(place):
        places = itertools.count()

        def profile(frame, event, _):
            # One that lands in a generator's clean-up is only printed.
            is_foreign_generator = frame.f_code.co_flags & inspect.CO_GENERATOR and (
                frame.f_code.co_name != "generate"
            )
            if is_foreign_generator or event not in ("call", "c_return"):
                return
            if next(places) == place:
                raise KeyboardInterrupt

        return profile

    run = RUNS[name]
    run(kr.ones(2))
    with around():
        before = settings()
        for place in itertools.count():
            x = kr.ones(2)
            try:
                sys.setprofile(interrupt_at(place))
                run(x)
                sys.setprofile(None)
                break
            except KeyboardInterrupt:
                assert settings() == before
    assert_usable()
    assert place > 2


def test_no_mode_stays_behind_after_real_signals():
    # An operator is not a function to a profiler, and a handler can run after it too.
    runs = [RUNS[name] for name in ("no_grad", "no_compile", "grad", "opaque replay")]
    x, before = kr.ones(2), settings()
    for step in range(2000):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 2e-5 + step * 4e-8)
            while True:
                runs[step % len(runs)](x)
        assert settings() == before


@pytest.mark.parametrize("wait", [lambda y: kr.synchronize("mtia"), lambda y: y[0, 0].item()])
def test_a_long_wait_for_a_device(wait):
    # More work each time, until the device is still busy when the wait has ended.
    for size in (512, 1024, 2048, 4096):
        x = y = kr.eye(size, dtype=kr.float32).to("mtia")
        kr.synchronize("mtia")
        for _ in range(8):
            y = y @ x
        end = kr.current_stream("mtia").record_event()
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.005)
            wait(y)
            time.sleep(30)
        was_busy = not end.query()
        assert y[0, 0].item() == 1
        if was_busy:
            break
    assert was_busy
