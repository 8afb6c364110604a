"""Calls every operator and service with arguments that it does not expect. Any error will do.

It prints each name first, so that a crash shows where it happened.
"""

import contextlib
import itertools
import random
import re
import sys

import keyrail as kr
from keyrail import _core

ops = kr.ops
# These change the process or its files, whatever their arguments.
LEFT_OUT = {"cpu::set_num_threads", "mtia::set_capacity", "proxy::save", "autograd::set_enabled"}
PARAMETER = re.compile(r"(\w+)(?:\(\w!?\))?(\[\])?(\?)? \w+(=?)")


class Wrapper(kr.Tensor):
    def __new__(cls, inner):
        self = kr.Tensor.make_wrapper(cls, inner.shape, dtype=inner.dtype, device=inner.device)
        self.inner = inner
        return self

    @classmethod
    def __keyrail_dispatch__(cls, op, args, kwargs):
        return op(*[x.inner if isinstance(x, cls) else x for x in args], **kwargs)


class Arguments:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = lambda *items: self.random.choice(items)
        self.mode = kr.fake_mode()
        self.symbol = self.mode.symbolic(2, "n")

    def tensor(self):
        shape = self.pick((), (0,), (2,), (2,), (2, 2), (2, 2), (1, 2, 2, 2))
        x = kr.ones(shape, self.pick("float32", "float32", "int64", "uint8", "bool"))
        return self.pick(
            lambda: x,
            lambda: x,
            lambda: x.to("mtia"),
            lambda: self.mode.from_tensor(x),
            lambda: self.mode.symbolic(x, "x"),
            lambda: Wrapper(x),
            lambda: x.astype("float32").requires_grad_() * 2,
            lambda: kr.broadcast_to(x, (2, *shape)),
        )()

    def estimator(self):
        with self.mode:
            return ops.estimate.new_mode("cpu")

    def object(self):
        graph = GRAPH._handle
        return self.pick(
            lambda: graph,
            lambda: ops.proxy.begin(graph, [kr.ones(2)]),
            lambda: ops.proxy.new_trace([]),
            lambda: ops.fake.new_mode(self.pick(False, True)),
            lambda: ops.functional.new_mode(),
            self.estimator,
            lambda: ops.autograd.grad_fn(kr.ones(2).requires_grad_() * 2),
            lambda: kr.library.hold(lambda *args: args),
        )()

    def of(self, kind):
        if kind == "Any" and self.random.random() < 0.6:
            return [
                self.of(self.pick("Tensor", "Any", "SymInt")) for _ in range(self.pick(0, 1, 2))
            ]
        if kind == "Any" or self.random.random() < 0.02:
            kind = self.pick("Tensor", "Scalar", "Object", "Op", "str", "DType", "Index", "None")
        if kind == "Operand":
            kind = self.pick("Tensor", "Tensor", "Scalar")
        if kind in ("Tensor", "Object"):
            return self.tensor() if kind == "Tensor" else self.object()
        integers = (0, 0, 1, 1, 2, -1, 70, -(2**63))
        return self.pick(
            *{
                "int": integers,
                "SymInt": (*integers, self.symbol),
                "Index": (*integers, self.symbol, None, ..., slice(self.symbol)),
                "Scalar": (*integers, self.symbol, 0.5, 1j, True),
                "float": (0.0, 0.5, -1.0, float("nan")),
                "bool": (False, True),
                "str": ("", "mean", "none"),
                "DType": (kr.float32, kr.int64, kr.complex64),
                "Device": ("cpu", "mtia", "absent"),
                "Op": (ops.add, ops.sum, ops.set_, ops.split, ops.literal, ops.proxy.run, ops.item),
                "None": (None,),
            }[kind]
        )

    def for_call(self, op):
        args = []
        listed = op.schema.partition("(")[2].rpartition(") ->")[0].partition("*")[0]
        for kind, is_list, optional, has_default in PARAMETER.findall(listed):
            if has_default and self.random.random() < 0.5:
                break
            if optional and self.random.random() < 0.5:
                args.append(None)
            elif is_list:
                args.append([self.of(kind) for _ in range(self.pick(0, 1, 1, 2))])
            else:
                args.append(self.of(kind))
        return args


class Passes(kr.DispatchMode):
    pass


def within(block):
    def call(op, args):
        with block():
            op(*args)

    return call


def traced(mode):
    def call(op, args):
        places = [i for i, x in enumerate(args) if type(x) is kr.Tensor]
        tensors = [args[i] for i in places]

        def f(*given):
            replaced = dict(zip(places, given, strict=True))
            return op(*[replaced.get(i, x) for i, x in enumerate(args)])

        graph = kr.make_graph(f, mode)(*tensors)
        str(graph)
        graph.optimize()(*tensors)

    return call


GRAPH = kr.make_graph(lambda x: x * x.sum().item(), "real")(kr.ones(2))
WAYS = [
    within(contextlib.nullcontext),
    within(contextlib.nullcontext),
    *map(within, [kr.fake_mode, kr.autocast, Passes]),
    *map(traced, ["fake", "real", "symbolic"]),
    lambda op, args: kr.functionalize(op)(*args),
    lambda op, args: kr.estimate(op)(*args),
]


def main(rounds, names=()):
    for op in _core.list_ops():
        if op.name in LEFT_OUT or (names and op.name not in names):
            continue
        print(op.name, flush=True)
        # A service has more ways to be wrong, since no shape rule stands before it.
        count = rounds * (10 if "::" in op.name else 1)
        for seed, way in enumerate(itertools.chain(*[WAYS] * count)):
            args = Arguments(f"{op.name} {seed}").for_call(op)
            with contextlib.suppress(Exception):
                way(op, args)
            with contextlib.suppress(Exception):
                kr.synchronize("mtia")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
