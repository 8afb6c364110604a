"""One library in a process of its own, which is stopped whenever it is not that library's turn."""

import ctypes
import os
import pickle
import signal
import subprocess
import sys
import timeit
from pathlib import Path

import libraries
import numpy as np

PR_SET_PDEATHSIG = 1
SECONDS_PER_TIMING = 0.05


def python_for(library):
    """The NumPy beside PyTorch is built on MKL. The toolchain's has OpenBLAS, as PyPI's does."""
    if library == "torch" or "TOOLCHAIN_PYTHON" not in os.environ:
        return [sys.executable, "-P"]
    return [(Path(__file__).parents[2] / os.environ["TOOLCHAIN_PYTHON"]).resolve(), "-P"]


class Worker:
    def __init__(self, library, threads):
        self.library = library
        command = [*python_for(library), __file__, library, str(threads)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def call(self, method, *arguments):
        """Calls a method of Session, then stops the process so that its threads cannot spin."""
        self.process.send_signal(signal.SIGCONT)
        try:
            pickle.dump((method, arguments), self.process.stdin)
            self.process.stdin.flush()
            answer = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            raise SystemExit(f"{self.library} failed in {method}{arguments}") from None
        self.process.send_signal(signal.SIGSTOP)
        return answer

    def close(self):
        self.process.kill()
        self.process.wait()


class Session:
    """What runs in the worker's process."""

    def __init__(self, library, threads):
        self.names = libraries.load(library, threads)
        self.timers = []

    def version(self):
        return self.names["xp"].__version__

    def prepare(self, expressions, inputs):
        """Readies expressions for `measure`. Returns each one's shape and some of its values."""
        self.timers = []
        names = self.names | libraries.make_inputs(self.names, inputs)
        # Locals are the cheapest names to look up.
        setup = "; ".join(f"{name} = names[{name!r}]" for name in names)
        answers = []
        for expression in expressions:
            result = np.asarray(eval(expression, dict(names)))
            answers.append((result.shape, result.flat[:: result.size // 1000 | 1]))
            del result
            timer = timeit.Timer(expression, setup, globals={"names": names})
            calls = 1
            while (seconds := timer.timeit(calls)) < SECONDS_PER_TIMING / 4:
                calls *= 4
            self.timers.append((timer, max(1, round(calls * SECONDS_PER_TIMING / seconds))))
        return answers

    def measure(self):
        """The seconds that each expression takes."""
        seconds = []
        for timer, calls in self.timers:
            timer.timeit(calls // 4)  # Wakes the library's threads and refills the caches.
            seconds.append(timer.timeit(calls) / calls)
        return seconds


def serve(library, threads):
    # A stopped process would not notice that its parent had gone.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What a library prints must not mix with them.
    session = Session(library, threads)
    while sys.stdin.buffer.peek():
        method, arguments = pickle.load(sys.stdin.buffer)
        pickle.dump(getattr(session, method)(*arguments), answers)
        answers.flush()


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
