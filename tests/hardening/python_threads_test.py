"""Eight Python threads use operators, modes and registrations at once."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import keyrail as kr

THREADS = 8
ROUNDS = 15


def model(x):
    y = (x + 1) * 2
    y[1] += 2
    return y @ y.T


EXAMPLE = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
EXPECTED = model(EXAMPLE).tolist()


class Counting(kr.DispatchMode):
    calls = 0

    def dispatch(self, op, args, kwargs):
        self.calls += 1
        return op(*args, **kwargs)


def test_eight_threads():
    x = kr.asarray(EXAMPLE)
    on_device = x.to("mtia")
    weight = x.copy().requires_grad_()
    graph = kr.make_graph(model, "symbolic")(x)
    fake_mode = kr.fake_mode()
    with Counting() as alone:
        model(x)

    def long_kernel(lane):
        # It lets go of the GIL, and so does the wait for the stream below.
        assert (kr.from_dlpack(np.full(1 << 17, lane)) + 1).sum().item() == (lane + 1) << 17

    def stream(lane):
        with kr.Stream("mtia"):
            assert model(on_device).tolist() == EXPECTED

    def fake(lane):
        with fake_mode:
            assert model(x).is_fake

    def trace(lane):
        assert kr.make_graph(kr.functionalize(model))(x)(x).tolist() == EXPECTED

    def replay(lane):
        assert graph(x).tolist() == EXPECTED

    def backward(lane):
        with kr.autocast(kr.float16):
            model(weight).sum().backward()

    def python_mode(lane):
        with Counting() as counting:
            model(x)
        assert counting.calls == alone.calls

    def register(lane):
        op = kr.library.define(f"lane{lane}::shift{next(serials[lane])}(Tensor x) -> Tensor")
        with kr.library.impl(op, "composite", lambda x: x + lane):
            assert op(x)[0, 0].item() == 1 + lane
        with kr.library.impl(kr.ops.negative, "cpu", lambda x: x * -1):
            assert (-x)[0, 0].item() == -1

    serials = [iter(range(ROUNDS)) for _ in range(THREADS)]
    tasks = [long_kernel, stream, fake, trace, replay, backward, python_mode, register]

    def work(lane):
        for step in range(ROUNDS * len(tasks)):
            tasks[(lane + step) % len(tasks)](lane)

    kr.synchronize("mtia")
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(work, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)
    assert weight.grad.sum().item() == THREADS * ROUNDS * 480
