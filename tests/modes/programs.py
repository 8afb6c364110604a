"""Seeded random programs of views and writes, as source text, and NumPy's answer to each.

The data are integers, so that every answer is exact, whatever dtype its bytes are read as.
"""

import math
import random
from dataclasses import dataclass

import numpy as np
import numpy_model

import keyrail as kr

BUFFER_SIZE = 48
DTYPES = ["xp.uint8", "xp.int16", "xp.int32", "xp.int64"]


def buffers(seed=0):
    data = np.random.default_rng(seed).integers(-99, 99, (2, BUFFER_SIZE), dtype=np.int32)
    # Of int64, so that they are aligned for every dtype.
    return {f"n{i}": row.view(np.int64).copy().view(np.int32) for i, row in enumerate(data)}


@dataclass
class Program:
    setup: list  # Lines that make tensors from the buffers n0 and n1.
    outside: list  # Their names.
    arguments: list  # The function captures any others that it names.
    captures: bool
    relays_captured: bool  # It applies an in-place view to a captured tensor.
    body: list
    returned: list
    escaped: list
    model: dict  # NumPy's variables at the end.

    def __str__(self):
        body = [
            *self.body,
            f"escape([{', '.join(self.escaped)}])",
            f"return [{', '.join(self.returned)}]",
        ]
        lines = [f"    {line}" for line in body]
        return "\n".join([*self.setup, f"def f({', '.join(self.arguments)}):", *lines])


class Generator:
    """Runs each line as it is written, in eager Keyrail and in NumPy."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.eager = {"xp": kr, **buffers()}
        self.model = {"xp": numpy_model, **buffers()}
        self.in_setup = True
        self.count = 0
        self.names = []
        self.lines = []
        self.relaid = []

    def generate(self):
        rng = self.rng
        for _ in range(rng.randint(1, 3)):
            self.make_source()
        setup, outside = [line for line in self.lines if "refused" not in line], self.names
        self.in_setup = False
        self.lines = []
        self.names = rng.sample(outside, rng.randint(1, min(4, len(outside))))
        arguments = self.names[: rng.choice([len(self.names), rng.randint(0, len(self.names))])]
        captured = [self.eager[name] for name in self.names[len(arguments) :]]

        steps = [self.view, self.write, self.compute, self.view_in_place, self.peek]
        for step in rng.choices(steps, [8, 7, 3, 1.5, 1], k=rng.randint(2, 20)):
            # Mostly recent ones, for long chains.
            step(rng.choice(self.names[-3:] if rng.random() < 0.5 else self.names))
        returned = rng.choices(self.names, k=rng.randint(0, 4))
        escaped = rng.choices(self.names, k=rng.choice([0, 0, 1, 2]))
        relays = any(a is b for a in captured for b in self.relaid)
        return Program(
            setup,
            outside,
            arguments,
            bool(captured),
            relays,
            self.lines,
            returned,
            escaped,
            self.model,
        )

    # ---- Running lines

    def run(self, line):
        """False if eager refuses the line, which then has to be refused in every mode."""
        try:
            exec(line, self.eager)
        except (ValueError, TypeError, OverflowError) as error:
            self.lines.append(f"with refused({type(error).__name__}): {line}")
            return False
        exec(line, self.model)
        self.lines.append(line)
        return True

    def assign(self, expression):
        name = f"v{self.count}"
        if not self.run(f"{name} = {expression}"):
            return
        self.count += 1
        model = self.model[name]
        known = (self.model[f"v{i}"].storage for i in range(self.count - 1))
        if "asarray" not in expression and not any(model.storage is other for other in known):
            if self.in_setup:
                return  # A test could not put fresh data in a copy.
            model.lay_out(self.eager[name].stride())
        self.names.append(name)

    # ---- Steps

    def make_source(self):
        rng = self.rng
        if self.names and rng.random() < 0.5:
            self.view(rng.choice(self.names))
        else:
            size = rng.choice([8, 12, 24, 24, 36, 48])
            start = 2 * rng.randint(0, (BUFFER_SIZE - size) // 2)
            self.assign(f"xp.asarray(n{rng.choice([0, 0, 1])}[{start}:{start + size}])")
            self.assign(f"{self.names[-1]}.reshape({self.factors(size)})")
        for _ in range(rng.randint(0, 2)):
            self.view(self.names[-1])

    def view(self, x):
        rng, tensor = self.rng, self.eager[x]
        shape, rank = tensor.shape, tensor.ndim
        wider = [*rng.choice([[], [2]]), *[2 if size == 1 else size for size in shape]]
        choices = [
            *[f"{x}[{self.index(shape)}]"] * 4,
            *[f"{x}.reshape({self.factors(tensor.size)})"] * 2,
            *[f"{x}.{self.relayout(x)}"] * 3,
            f"{x}.view({rng.choice(DTYPES)})",
            f"xp.broadcast_to({x}, {wider})",
        ]
        if rank > 0:
            axis = rng.randrange(rank)
            choices.append(f"xp.flip({x}, axis={axis})")
            if shape[axis] > 0:
                size, step = rng.randint(1, min(shape[axis], 4)), rng.randint(1, 4)
                choices.append(f"{x}.unfold({axis}, {size}, {step})")
        if rank > 1:
            choices.append(f"{x}.diagonal({rng.randint(-1, 1)}, *{rng.sample(range(rank), 2)})")
        if rank > 4 or tensor.size > 200:
            choices = choices[:1]
        self.assign(rng.choice(choices))

    def view_in_place(self, x):
        self.relaid.append(self.eager[x])
        self.run(f"{x}.{self.relayout(x).replace('(', '_(', 1)}")

    def write(self, x):
        rng, shape = self.rng, self.eager[x].shape
        index = self.index(shape)
        part = eval(f"{x}[{index}]", self.eager).shape
        lines = [
            f"{x}[{index}] = {self.operand(part)}",
            f"{x}[{index}] += {self.operand(part)}",
            f"{x}.{rng.choice(['add_', 'multiply_', 'copy_'])}({self.operand(shape)})",
            f"{x}.fill_({rng.randint(0, 99)})",
            f"{x}.negative_()",
            f"xp.subtract({self.tensor_of(shape)}, {self.operand(shape)}, out={x})",
        ]
        self.run(rng.choices(lines, [3, 2, 4, 1, 1, 1])[0])

    def compute(self, x):
        rng, shape = self.rng, self.eager[x].shape
        choices = [
            *[f"xp.{rng.choice(['add', 'multiply'])}({x}, {self.operand(shape)})"] * 3,
            f"{x}.copy()",
            f"{x}.contiguous()",
            f"{x}.astype({rng.choice(DTYPES)})",
        ]
        if shape:
            choices.append(f"xp.concat([{x}, {self.tensor_of(shape)}])")
            if self.eager[x].dtype != kr.uint8:  # Its sum would later promote to a float.
                choices.append(f"{x}.sum(axis={rng.randrange(len(shape))})")
        self.assign(rng.choice(choices))

    def peek(self, x):
        self.lines.append(f"peek({x})")

    # ---- Arguments

    def relayout(self, x):
        """A call of a view method that also has an in-place form."""
        rng, tensor = self.rng, self.eager[x]
        rank = tensor.ndim
        choices = [
            *[f"transpose({rng.sample(range(rank), rank)})"] * 2,
            f"unsqueeze({rng.randint(0, rank)})",
            "squeeze()",
        ]
        if rank > 0:
            choices.append(f"swapaxes({rng.randrange(rank)}, {rng.randrange(rank)})")
        shape = [rng.randint(1, 4) for _ in range(rng.randint(1, 3))]
        strides = [rng.choice([-4, -1, 0, 1, 1, 2, 3, 4, 5, 6, 12]) for _ in shape]
        reach = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        least = -sum(min(distance, 0) for distance in reach)
        model = self.model[x]
        most = model.storage.size // model.array.itemsize - 1 - sum(max(d, 0) for d in reach)
        if least <= most:
            choices += [f"as_strided({shape}, {strides}, {rng.randint(least, most)})"] * 2
        return rng.choice(choices)

    def index(self, shape):
        rng = self.rng
        items = []
        for size in shape[: rng.randint(1, max(1, len(shape)))]:
            if rng.random() < 0.1:
                items.append("None")
            low, high = sorted([rng.randint(0, size), rng.randint(0, size)])
            high += low == high and rng.random() < 0.9
            step = rng.choice([1, 1, 2, 3])
            choices = [":", f"{low}:{high}:{step}", f"{low // 2}:", f"::{step}", f"{high}::-{step}"]
            if size > 0:
                choices.append(str(rng.randrange(-size, size)))
            items.append(rng.choice(choices))
        return ", ".join([*items, "..."])

    def factors(self, size):
        shape = []
        for _ in range(self.rng.randint(0, 2)):
            shape.append(self.rng.choice([n for n in range(1, 7) if size % n == 0]))
            size //= shape[-1]
        return self.rng.sample([*shape, size], len(shape) + 1)

    def tensor_of(self, shape):
        """An expression of that shape, if possible from memory that the program has."""
        count = math.prod(shape)
        x = self.rng.choice(self.names)
        size = self.eager[x].size
        if self.eager[x].shape == tuple(shape):
            return x
        if size >= count:
            start = self.rng.randint(0, size - count)
            return f"{x}.reshape([{size}])[{start}:{start + count}].reshape({list(shape)})"
        element = f"{x}.reshape([{size}])[0, ...]" if size else f"{x}.astype(xp.int32).sum(None)"
        return f"xp.broadcast_to({element}, {shape})"

    def operand(self, shape):
        """A number, or a tensor that broadcasts to the shape."""
        rng = self.rng
        if rng.random() < 0.3:
            return rng.randint(1, 9)
        if rng.random() < 0.3:
            shape = [rng.choice([1, size]) for size in shape[rng.randint(0, len(shape)) :]]
        return self.tensor_of(shape)


def generate(seed):
    return Generator(seed).generate()
