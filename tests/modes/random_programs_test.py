"""Random programs give NumPy's answer in eager, and eager's in every other way.

KEYRAIL_TEST_SEEDS=START:STOP chooses other programs.
"""

import contextlib
import os

import numpy as np
import programs
import pytest
from ways import ALL, AND_VIEWS, EAGER, TRACED

import keyrail as kr

SEEDS = range(*map(int, os.environ.get("KEYRAIL_TEST_SEEDS", "0:400").split(":")))
BATCH = 50


def layout_of(shape, strides, offset):
    """Only what decides where elements lie."""
    if 0 in shape:
        return None
    return [stride for size, stride in zip(shape, strides, strict=True) if size > 1], offset


def describe(tensor):
    return {
        "dtype": str(tensor.dtype),
        "shape": tensor.shape,
        "layout": layout_of(tensor.shape, tensor.stride(), tensor.storage_offset()),
        "readonly": tensor.readonly,
        "values": tensor.tolist(),
    }


def describe_model(model):
    array = model.array
    strides = [stride // array.itemsize for stride in array.strides]
    offset = (array.ctypes.data - model.storage.ctypes.data) // array.itemsize
    return {
        "dtype": str(array.dtype),
        "shape": array.shape,
        "layout": layout_of(array.shape, strides, offset),
        "readonly": not array.flags.writeable,
        "values": array.tolist(),
    }


def partition(items, related):
    """For each item, the first that it is related to."""
    return [next(i for i, other in enumerate(items) if related(item, other)) for item in items]


class World:
    """The memory and the tensors of one run of a program."""

    def __init__(self, program, code, traced):
        self.program = program
        self.buffers = programs.buffers()
        self.escaped = []
        self.peeks = []
        self.scope = {"xp": kr, "refused": pytest.raises, **self.buffers}
        # A graph repeats neither.
        self.scope["peek"] = (lambda _: None) if traced else self.peek
        self.scope["escape"] = (lambda _: None) if traced else self.escaped.extend
        exec(code, self.scope)
        self.f = self.scope["f"]
        self.outside = [self.scope[name] for name in program.outside]
        self.arguments = [self.scope[name] for name in program.arguments]

    def peek(self, tensor):
        self.peeks.append(describe(tensor))

    def memory(self):
        return [buffer.tolist() for buffer in self.buffers.values()]

    def fill(self, seed):
        for name, data in programs.buffers(seed).items():
            self.buffers[name][:] = data


class Outcome:
    def __init__(self, program, code, way):
        world = World(program, code, way.trace)
        layouts = [(t.shape, t.stride(), t.storage_offset()) for t in world.outside]
        world.fill(seed=1)  # So that a graph is traced on other data than it is called on.
        prepared = way.prepare(world.f, *world.arguments)
        if way.trace and not program.captures:
            world = World(program, code, way.trace)
        for tensor, layout in zip(world.outside, layouts, strict=True):
            tensor.as_strided_(*layout)
        world.fill(seed=0)

        returned = prepared(*world.arguments)
        tensors = [*world.outside, *returned, *world.escaped]
        self.memory = world.memory()
        self.tensors = [describe(tensor) for tensor in tensors]
        self.identities = partition(tensors, lambda a, b: a is b)
        self.storages = partition(tensors, kr.shares_storage)
        self.peeks = world.peeks


def check_against_numpy(program, eager):
    models = [program.model[name] for name in program.outside + program.returned + program.escaped]
    assert eager.memory == [program.model[name].tolist() for name in ("n0", "n1")]
    for actual, model in zip(eager.tensors, models, strict=True):
        expected = describe_model(model)
        assert actual == expected
    assert eager.storages == partition(
        [model.storage for model in models], lambda a, b: a is b or np.may_share_memory(a, b)
    )


def check_against_eager(program, eager, way, outcome):
    count = len(outcome.tensors)
    assert outcome.memory == eager.memory, way
    assert outcome.identities == eager.identities[:count], way
    assert outcome.storages == eager.storages[:count], way
    assert way.trace or outcome.peeks == eager.peeks, way
    is_copy = AND_VIEWS in way.removals[: None if way.trace else -1]
    for i, (actual, expected) in enumerate(zip(outcome.tensors, eager.tensors, strict=False)):
        sharers = {
            outcome.identities[j] for j in range(count) if eager.storages[j] == eager.storages[i]
        }
        # Without views, a result that shares nothing is a copy of the view that eager returns.
        if is_copy and i >= len(program.outside) and len(sharers) == 1:
            actual = {**actual, "layout": expected["layout"], "readonly": expected["readonly"]}
        assert actual == expected, f"{way}, tensor {i}"


def moved(arguments, seed):
    """Tensors of the same layouts, at other offsets and with other overlaps, and their memory."""
    rng = np.random.default_rng(seed)
    memory = rng.integers(-(2**40), 2**40, (len(arguments), 64))
    tensors = []
    for x in arguments:
        storage = kr.asarray(memory[rng.integers(len(memory))]).view(x.dtype)
        shift = int(rng.integers(3)) * 8 // x.dtype.itemsize  # Every dtype stays aligned.
        tensor = storage.as_strided(x.shape, x.stride(), x.storage_offset() + shift)
        tensors.append(kr.broadcast_to(tensor, x.shape) if x.readonly else tensor)
    return tensors, memory


def check_on_moved_inputs(program, code, way, seed):
    """A graph gives eager's answer or a GuardError. Returns whether it gave an answer."""
    worlds = [World(program, code, traced=True) for _ in range(2)]
    (inputs, memory), (eager_inputs, eager_memory) = (moved(w.arguments, seed) for w in worlds)
    graph = way.prepare(worlds[0].f, *worlds[0].arguments)
    for world in worlds:
        world.fill(seed=0)
    try:
        results = graph(*inputs)
    except kr.GuardError:
        assert memory.tolist() == eager_memory.tolist()
        return False
    expected = worlds[1].f(*eager_inputs)
    assert memory.tolist() == eager_memory.tolist()
    assert worlds[0].memory() == worlds[1].memory()
    assert [t.tolist() for t in results] == [t.tolist() for t in expected]
    assert [describe(t) for t in inputs] == [describe(t) for t in eager_inputs]
    return True


@contextlib.contextmanager
def generated(seed):
    """Gives a program and its code, and shows it if the block fails."""
    with np.errstate(over="ignore"):
        program = programs.generate(seed)
    try:
        yield program, compile(str(program), f"<program {seed}>", "exec")
    except BaseException as error:
        error.add_note(f"seed {seed}:\n{program}")
        raise


@pytest.mark.parametrize("first", SEEDS[::BATCH])
def test_every_way_agrees(first):
    for seed in range(first, min(first + BATCH, SEEDS.stop)):
        with generated(seed) as (program, code):
            eager = Outcome(program, code, EAGER)
            check_against_numpy(program, eager)
            for way in ALL[1:]:
                # Fake mode refuses to change a real tensor's layout.
                if not (way.trace == "fake" and program.relays_captured):
                    check_against_eager(program, eager, way, Outcome(program, code, way))


def test_graphs_hold_wherever_their_guards_do():
    answers = []
    for seed in SEEDS:
        with generated(seed) as (program, code):
            # What eager refuses may depend on where the inputs lie.
            if not program.relays_captured and "refused" not in str(program):
                answers += [check_on_moved_inputs(program, code, way, seed) for way in TRACED]
    assert sum(answers) > len(answers) / 4
