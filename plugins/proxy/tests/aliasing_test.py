"""Traced on tensors that lie one way and called on others, a graph is right or refuses."""

import random

import numpy as np
import pytest

import keyrail as kr

STATEMENTS = [
    "{0}.add_(1)",
    "{0}[..., 1:] = {1}[..., :2] * 2",
    "{0}.multiply_({1}.sum())",
    "{0}.view(kr.int32).bitwise_xor_(1)",
    "{0}.unsqueeze_(0)",
    "{0}.as_strided((2,), (1,), 1).add_(100)",
    "out.append({0}.as_strided((2,), (1,), 1) + 0)",
    "out.append({0} + {1})",
    "out.append({0} + {1})",
    "out.append({0}[..., :2])",
    "out.append(({0} + {1}) * {1}.ndim)",
]
FORMS = {
    "plain": lambda f: f,
    "functional": kr.functionalize,
    "no views": lambda f: kr.functionalize(f, remove="mutations_and_views"),
}


class World:
    """Two buffers, and a captured tensor `c` in the first."""

    def __init__(self, source):
        self.arrays = [np.arange(9), np.arange(9) + 20]
        self.bases = [kr.asarray(array) for array in self.arrays]
        self.captured = self.bases[0][1:4]
        scope = {"kr": kr, "c": self.captured}
        exec(source, scope)
        self.f = scope["f"]

    def arguments(self, places):
        tensors = []
        for kind, buffer, start in places:
            if kind == "view":
                tensors.append(self.bases[buffer][start : start + 3])
            elif kind == "import":
                tensors.append(kr.asarray(self.arrays[buffer][start : start + 3]))
            else:
                tensors.append(tensors[0] if tensors and kind == "again" else self.captured)
        return tensors

    def reset(self):
        self.arrays[0][:], self.arrays[1][:] = np.arange(9), np.arange(9) + 20
        self.captured.as_strided_((3,), (1,), 1)

    def state(self, tensors):
        return [x.tolist() for x in [*self.arrays, self.captured, *tensors]]


def random_place(rng):
    kind = rng.choices(["view", "import", "again", "captured"], [6, 3, 1, 1])[0]
    return kind, rng.randrange(2), rng.choice([0, 0, 1, 2, 4, 6])


def random_source(rng):
    lines = [rng.choice(STATEMENTS).format(*rng.choices("ppqqc", k=2)) for _ in range(3)]
    return "\n    ".join(["def f(p, q):", "out = []", *lines, "return out"])


@pytest.mark.parametrize("mode", ["fake", "real", "symbolic"])
@pytest.mark.parametrize("form", FORMS)
def test_other_placements(form, mode):
    accepted = refused = 0
    for seed in range(300):
        rng = random.Random(seed)
        source, traced_places = random_source(rng), [random_place(rng), random_place(rng)]
        world = World(source)
        try:
            graph = kr.make_graph(FORMS[form](world.f), mode)(*world.arguments(traced_places))
        except RuntimeError as error:
            assert "the layout of" in str(error)  # Of a captured tensor, in a fake trace.
            continue
        for attempt in range(6):
            places = [random_place(rng) if attempt else place for place in traced_places]
            context = f"seed {seed}: {traced_places} then {places}\n{source}\n{graph}"
            world.reset()
            arguments = world.arguments(places)
            before = world.state(arguments)
            try:
                results = graph(*arguments)
            except kr.GuardError:
                assert attempt > 0, context
                assert world.state(arguments) == before, context
                refused += 1
                continue
            eager = World(source)
            eager_arguments = eager.arguments(places)
            expected = eager.state(eager_arguments + eager.f(*eager_arguments))
            assert world.state(arguments + results) == expected, context
            accepted += attempt > 0
    assert accepted > 200
    assert refused > 200
