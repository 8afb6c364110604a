"""Every operator's rule on symbolic sizes, against the same rule on numbers.

Sizes and guards are read back from their text, which Python evaluates. Set KEYRAIL_SAMPLES to
check more than a few samples of each operator.
"""

import math
import os
import random
from types import SimpleNamespace

import pytest
from op_samples import Sample
from outcomes import OPERATORS, aliasing, outcome, reads_data, tensors_in
from tests.ops.drawn import draw

import keyrail as kr

SAMPLES = int(os.environ.get("KEYRAIL_SAMPLES", "20"))
ROOM = 1 << 40


class SymbolicCall:
    """One run, with a variable for each size from 2 up, and maybe for each integer."""

    def __init__(self, op, args, with_integers):
        self.op, self.args, self.with_integers = op, args, with_integers
        self.examples = {}
        with kr.fake_mode() as mode:
            self.inputs = self._replaced(lambda name, x: mode.symbolic(x, name))
            self.outcome = outcome(op, self.inputs)
        self.guards = " and ".join(f"({guard})" for guard in [True, *mode.guards])

    def _replaced(self, replace):
        """The arguments, with `replace(name, example)` in place of each that has variables."""
        made = {}

        def visit(value, path):
            if isinstance(value, list):
                return [visit(item, f"{path}_{i}") for i, item in enumerate(value)]
            if isinstance(value, slice):
                return slice(*visit([value.start, value.stop, value.step], path))
            if isinstance(value, kr.Tensor):
                if id(value) not in made:
                    made[id(value)] = replace(path, value)
                return made[id(value)]
            whole = self.with_integers and type(value) is int and abs(value) < 1 << 20
            return replace(path, value) if whole else value

        return [visit(*pair) for pair in zip(self.args, self.op.parameters, strict=False)]

    def compare(self, resize=None, change=lambda n: n):
        """Returns whether the guards admit a call with other numbers, and whether it is good."""
        names = {"storage_bytes": lambda x: x.storage_bytes}

        def replace(name, example):
            if isinstance(example, int):
                names[name] = change(example)
                return names[name]
            x = resized(example, resize) if resize else mode.from_tensor(example)
            names[name] = SimpleNamespace(
                shape=x.shape,
                stride=x.stride().__getitem__,
                storage_bytes=kr.ops.samples.storage(example).nbytes if not resize else ROOM,
            )
            moves.append((x, (x.storage_offset() - example.storage_offset()) * x.itemsize))
            return x

        moves = []
        with kr.fake_mode() as mode:
            args = self._replaced(replace)
            expected = outcome(self.op, args)
        good = not isinstance(expected, Exception)
        if not eval(self.guards, {}, names):
            return False, good
        context = f"{args} under {self.guards}"
        if isinstance(self.outcome, Exception):
            assert not good, f"{self.outcome!r} for {context}"
            too_large = isinstance(self.outcome, OverflowError) and "too large" in str(expected)
            assert resize or too_large or type(expected) is type(self.outcome), context
        elif not good:  # A number that does not fit its dtype is found at replay.
            assert resize, f"{expected!r} for {context}"
            assert self.with_integers, f"{expected!r} for {context}"
            assert isinstance(expected, OverflowError) or "random_integers" in self.op.name, context
        else:
            for ours, theirs in zip(tensors_in(self.outcome), tensors_in(expected), strict=True):
                moved = next((by for x, by in moves if kr.shares_storage(x, theirs)), 0)
                assert self._layout(ours, names, moved) == self._layout(theirs, names, 0), context
                if not resize:
                    assert aliasing(ours, self.inputs) == aliasing(theirs, args), context
                else:
                    shared = [pair[1] for pair in aliasing(theirs, args)]
                    assert any(pair[1] for pair in aliasing(ours, self.inputs)) == any(shared)
        return True, good

    def _layout(self, x, names, moved):
        """Less what no element depends on: the stride of one element, and where none lie."""
        if any(type(size) is kr.SymInt and size.hint is None for size in x.shape):
            return x.dtype, x.ndim
        shape, strides, offset = eval(repr(layout_of(x)), {}, names)
        strides = strides or [math.prod(shape[axis + 1 :]) for axis in range(x.ndim)]
        steps = [stride for stride, size in zip(strides, shape, strict=True) if size > 1]
        place = None if 0 in shape else (steps, offset * x.itemsize + moved)
        return x.dtype, x.device, x.readonly, shape, place


def layout_of(x):
    """Row-major strides that are too long to be shown are None: the shape implies them."""
    is_implied = "..." in repr(x.stride()) and x.is_contiguous()
    return x.shape, None if is_implied else x.stride(), x.storage_offset()


def resized(x, resize):
    """A fake with other sizes whose axes lie in the same order, with the same gaps."""
    shape = [resize(size) if size >= 2 else size for size in x.shape]
    strides, old_span, new_span = list(x.stride()), 1, 1
    for axis in sorted(range(x.ndim), key=lambda i: (abs(strides[i]), shape[i] > 1, -i)):
        old = abs(strides[axis])
        steps = shape[axis] > 1
        new = -(-old * new_span // old_span) if steps or old == old_span else old
        strides[axis] = new if strides[axis] > 0 else -new
        if steps and old:
            old_span, new_span = old * x.shape[axis], new * shape[axis]
    storage = kr.empty(2 * ROOM, dtype=x.dtype, device=x.device)
    result = storage.as_strided(shape, strides, x.storage_offset() + ROOM)
    return kr.broadcast_to(result, shape) if x.readonly else result


def decides_by_size(op, args):
    """Whether a size decides how many results there are, or whether one is a view."""
    return op.name == "unstack" or (op.name == "reshape" and not args[0].is_contiguous())


def samples(op):
    if not op.attribute("samples"):
        calls = (Sample(op, seed).args for seed in range(SAMPLES // 2))
    else:
        calls = (args for args, _, _ in draw(op))
    calls = [args for args in calls if all(x.ndim <= 8 for x in tensors_in(args))]
    return random.Random(op.name).sample(calls, min(len(calls), SAMPLES))


@pytest.mark.parametrize(
    "op", [op for op in OPERATORS if "literal" not in op.tags and not reads_data(op)], ids=str
)
def test_a_rule_is_right_wherever_its_guards_hold(op):
    chance = random.Random(op.name)
    # These see the whole storage, which `resized` does not keep.
    sees_storage = "uses_offset" in op.tags or op.name.startswith(("resize", "view_bytes"))
    needless = []
    for args in samples(op):
        for with_integers in (False, True):
            call = SymbolicCall(op, args, with_integers)
            assert not isinstance(call.outcome, kr.DataDependentError), args
            if "..." in call.guards + repr(list(map(layout_of, tensors_in(call.outcome)))):
                assert with_integers  # It is too long to be shown in full.
                continue
            admitted, _ = call.compare()
            assert admitted, call.guards
            if sees_storage:
                continue
            for _ in range(2):
                call.compare(
                    lambda size: size + chance.choice([0, 0, 1, 3]),
                    lambda n: n + chance.choice([0, 0, 0, 0, -1, 1, 2]),
                )
            admitted, good = call.compare(lambda size: 2 * size)
            worked = isinstance(call.outcome, list)
            if good and worked and not (admitted or with_integers or decides_by_size(op, args)):
                needless.append((args, [x.stride() for x in tensors_in(args)], call.guards))
    assert not needless, needless[0]
