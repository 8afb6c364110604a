"""A process may fork, or exit, whatever its other threads are doing."""

import pytest
from tests.hardening.processes import succeeds

WORK = """
    rng, x, w = kr.random.default_rng(0), kr.eye(200) + 1, kr.ones(4).requires_grad_()
    def chain(y):
        for _ in range(300):
            y = kr.tanh(y) + y[:1]
        return y
    graph, mode = kr.make_graph(chain, "symbolic")(kr.ones(5)), kr.fake_mode()
    def fake():
        with mode:
            graph(x[0])
    def register():
        with kr.library.impl(kr.ops.negative, "cpu", lambda x: x * -1):
            -w
    jobs = [
        lambda: kr.linalg.inv(x),
        lambda: rng.random(1 << 16),
        lambda: graph(kr.ones(2 + rng.integers(99).item())),
        lambda: graph(w).sum().backward(),
        lambda: kr.make_graph(kr.functionalize(graph))(kr.ones(3)).optimize(),
        lambda: x.set_(kr.eye(200) + 1),
        fake,
        register,
    ]
    def repeat(job):
        while True:
            try:
                job()
            except RuntimeError:
                pass
            time.sleep(0)
    for job in jobs:
        job()
        threading.Thread(target=repeat, args=(job,), daemon=True).start()
"""


def test_a_child_can_do_all_that_its_parents_threads_were_doing():
    forks = """
    for _ in range(10):
        time.sleep(0.002)
        if (pid := os.fork()) == 0:
            signal.alarm(60)
            for job in jobs:
                job()
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
    """
    succeeds(WORK, forks)


@pytest.mark.parametrize(
    "hold", ["kr.library._lock", "kr.library.impl(kr.ops.random_uniform, 'cpu', pause)"]
)
def test_a_fork_while_a_thread_is_stopped_in_a_registration_or_a_draw(hold):
    succeeds(f"""
        rng, stopped = kr.random.default_rng(0), threading.Event()
        def pause(*args, **kwargs):
            if threading.current_thread() is not threading.main_thread():
                stopped.set()
                time.sleep(0.2)
            return NotImplemented
        def work():
            with {hold}:
                rng.random()
                pause()
        threading.Thread(target=work, daemon=True).start()
        stopped.wait()
        if (pid := os.fork()) == 0:
            signal.alarm(60)
            with kr.library.impl(kr.ops.negative, "cpu", abs):
                rng.random()
            os._exit(0)
        assert os.waitpid(pid, 0)[1] == 0
    """)


def test_exit_with_daemon_threads_at_work():
    succeeds(WORK, "time.sleep(0.05)")


def test_lapack_works_after_the_libraries_destructors():
    # The C library flushes its streams last of all. This one's pipe holds the exit up there.
    succeeds("""
        import ctypes, subprocess
        libc = ctypes.CDLL(None)
        libc.fdopen.restype = ctypes.c_void_p
        reader, writer = os.pipe()
        subprocess.Popen(["sh", "-c", "read -r line; sleep 0.3; cat >/dev/null"], stdin=reader)
        stream = ctypes.c_void_p(libc.fdopen(writer, b"w"))
        buffer = ctypes.c_void_p(ctypes.cast(libc.strdup, ctypes.CFUNCTYPE(
            ctypes.c_void_p, ctypes.c_char_p))(b" " * (1 << 20)))
        libc.setvbuf(stream, buffer, 0, ctypes.c_size_t(1 << 20))
        libc.fputs(b"\\n" * (1 << 18), stream)

        x, begun = kr.broadcast_to(kr.eye(400) + 1, (100, 400, 400)), threading.Event()
        def work():
            begun.set()
            for _ in range(100):
                kr.linalg.svdvals(x)
        threading.Thread(target=work, daemon=True).start()
        begun.wait()
        time.sleep(0.05)
    """)
