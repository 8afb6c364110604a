"""Changes a tensor's layout at each point of a workload in turn. Any error will do.

A point is a step of Python or a call of an operator. Another thread makes the change, so that no
mode sees it.
"""

import contextlib
import copy
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import keyrail as kr

CHANGES = [
    lambda x: x.set_(kr.zeros((), x.dtype, device=x.device)),
    lambda x: x.set_(kr.zeros((2,) * 8, x.dtype, device=x.device)),
    lambda x: x.resize_((600, 600)),
    lambda x: x.transpose_(),
]


def model(x, w):
    y = kr.nn.softmax(x @ w.T, -1)
    y[1:, ::2] += w[1:, ::2].sum()
    return kr.concat([y, y * x[:, :1]])[kr.asarray([0, 2]), 1:].sum() + w[x > 0].sum()


def write(x, w):
    row = x[1]
    row += w[0]
    w.T[2].mul_(2)
    x.unsqueeze_(0)
    return row, x + w


def backward(x, w):
    w.requires_grad_()
    (x * w).sum().backward()
    yield w.grad
    y = x.copy()
    yield y
    y[0] = w[1]
    model(y, w).backward()


class Index:
    def __index__(self):
        return 1


def graph_of(w, f=lambda x, w: kr.tanh(x * w[:] + 1) @ w.T):
    return kr.make_graph(lambda x: f(x, w))


WORKLOADS = {
    "eager": model,
    "indexing": lambda x, w: (
        x[Index(), [Index()]],
        x[..., Index()],
        w.__setitem__([Index()], x[0]),
    ),
    "backward": backward,
    "functionalize": kr.functionalize(write),
    "real trace": lambda x, w: kr.make_graph(kr.functionalize(write), "real")(x, w)(x, w),
    "trace": lambda x, w: graph_of(w)(x).optimize(freeze=True)(x),
    "graph file": lambda x, w: pickle.loads(pickle.dumps(graph_of(w)(x).to("mtia"))),
    "copies": lambda x, w: (
        pickle.dumps(x, 5),
        copy.deepcopy([x, w]),
        x.tolist(),
        bytes(w),
        str(x),
    ),
    "device": lambda x, w: w.copy_(kr.linalg.qr(x.to("mtia"))[0].sum()),
}


class Passes(kr.DispatchMode):
    pass


def decline(*args, **kwargs):
    return NotImplemented


def run(workload, place, change, which, pool):
    """False if the workload has no such place."""
    tensors = [kr.ones((3, 4)), kr.ones((3, 4))]
    places = itertools.count()

    def meddle(frame, event, _):
        if event == "call" and next(places) == place:
            with contextlib.suppress(Exception):
                pool.submit(change, tensors[which % len(tensors)]).result()

    with contextlib.suppress(Exception):
        sys.setprofile(meddle)
        try:
            result = workload(*tensors)
            if workload is backward:
                tensors.extend(result)
        finally:
            sys.setprofile(None)
    return next(places) > place


def main(stride):
    for name in ("add", "multiply", "matmul", "sum", "tanh", "softmax", "qr"):
        kr.library.impl(getattr(kr.ops, name), "cpu", decline)
    changes = itertools.cycle(CHANGES[:3] + CHANGES[1:] + CHANGES[:1])
    with ThreadPoolExecutor(1) as pool:
        for name, workload in WORKLOADS.items():
            print(name, flush=True)
            for mode in (contextlib.nullcontext, Passes):
                for step in itertools.count():
                    with mode():
                        if not run(workload, int(step * stride), next(changes), step, pool):
                            break


if __name__ == "__main__":
    main(float(sys.argv[1]))
