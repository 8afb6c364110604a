"""The simplifier against Python's own integers, on seeded random programs."""

import operator
import random
from types import SimpleNamespace

import pytest

import keyrail as kr

PROGRAMS = 150
STEPS = 30
POINTS = 60
LARGEST = 10**6


ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod] * 2
ARITHMETIC += [kr.sym_min, kr.sym_max] * 2 + [lambda a, b: abs(a) - b, lambda a, b: a**2 - ~b]
COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.gt, operator.ge]
CONNECTIVES = [operator.and_, operator.or_, operator.xor]
SYMBOLS = (kr.SymInt, kr.SymBool)


class Program:
    """Takes each step on symbols, and on the numbers of many points. The first is the hint."""

    def __init__(self, seed, mode):
        self.random = random.Random(seed)
        self.mode = mode
        spread = self.random.choice([3, 6, 20])
        points = [self._point(spread) for _ in range(POINTS)]
        rows, columns, i, j, _ = points[0]
        x = mode.symbolic(kr.empty((rows, columns)), "x")
        inputs = [*x.shape, mode.symbolic(i, "i"), mode.symbolic(j, "j"), kr.nonzero(x[0])[0].size]
        self.names = [
            {"x": SimpleNamespace(shape=point[:2]), "i": point[2], "j": point[3], "u0": point[4]}
            for point in points
        ]
        self.alive = list(range(POINTS))
        self.values = [(symbol, [point[k] for point in points]) for k, symbol in enumerate(inputs)]
        self.guards_seen = len(mode.guards)
        self.checks = 0

    def _point(self, spread):
        sizes = [self.random.randint(2, 2 + spread) for _ in range(2)]
        integers = [self.random.randint(-spread, spread) for _ in range(2)]
        return [*sizes, *integers, self.random.randint(0, sizes[1])]

    def operand(self):
        if self.random.random() < 0.3:
            number = self.random.choice([-3, -2, -1, 0, 1, 2, 2, 3, 4, 6, 8])
            return number, [number] * POINTS
        return self.random.choice(self.values[-6:] if self.random.random() < 0.5 else self.values)

    def apply(self, function, first, second):
        (a, plain_a), (b, plain_b) = first, second
        plain = dict.fromkeys(self.alive)
        for k in self.alive:
            if function not in (operator.floordiv, operator.mod) or plain_b[k] != 0:
                plain[k] = function(plain_a[k], plain_b[k])
        if plain[0] is None or any(abs(value or 0) > LARGEST for value in plain.values()):
            return None
        result = function(a, b)
        self.keep([k for k in self.alive if plain[k] is not None])
        self.check(result, plain)
        return result, plain

    def evaluate(self, text):
        """At each live point. None if the text is too long to be shown in full."""
        if "..." in text:
            return None
        code = compile(text, "<symbol>", "eval")
        return [eval(code, {}, self.names[k]) for k in self.alive]

    def check(self, symbol, plain):
        if type(symbol) in SYMBOLS and symbol.hint is not None:
            assert symbol.hint == plain[0], repr(symbol)
        if (values := self.evaluate(repr(symbol))) is not None:
            assert values == [plain[k] for k in self.alive], repr(symbol)
            self.checks += len(values)

    def keep(self, on_this_path):
        """The new guards have to admit exactly the points that go the same way."""
        guards = self.mode.guards[self.guards_seen :]
        self.guards_seen += len(guards)
        if (admitted := self.evaluate(" and ".join(f"({g})" for g in [True, *guards]))) is not None:
            assert [k for k, ok in zip(self.alive, admitted, strict=True) if ok] == on_this_path
        self.alive = on_this_path

    def condition(self):
        condition = self.apply(self.random.choice(COMPARISONS), self.operand(), self.operand())
        if self.random.random() < 0.3:
            return self.apply(self.random.choice(CONNECTIVES), condition, self.condition())
        return condition

    def branch(self):
        condition, plain = self.condition()
        if type(condition) is kr.SymBool and condition.hint is None:
            kr.assume(condition == plain[0])
        else:
            assert bool(condition) == plain[0]
        self.keep([k for k in self.alive if plain[k] == plain[0]])
        assert bool(condition) == plain[0]
        self.keep(self.alive)

    def step(self):
        if self.random.random() < 0.15:
            self.branch()
        elif value := self.apply(self.random.choice(ARITHMETIC), self.operand(), self.operand()):
            self.values.append(value)


@pytest.mark.parametrize("batch", range(4))
def test_expressions_and_guards_mean_what_the_program_did(batch):
    checks = 0
    for seed in range(batch * PROGRAMS, (batch + 1) * PROGRAMS):
        with kr.fake_mode() as mode:
            program = Program(seed, mode)
            for _ in range(STEPS):
                program.step()
            for symbol, plain in program.values:  # Simplified again, under all the guards.
                program.check(symbol + 0, plain)
        checks += program.checks
    assert checks > PROGRAMS * STEPS * POINTS // 4


@pytest.mark.parametrize(
    ("written", "canonical"),
    [
        ("(n + m) * (n - m) + m * m", "n * n"),
        ("n * m * 6 // (2 * m)", "3 * n"),
        ("(4 * n + 3) // 4", "n"),
        ("(4 * n + 3) % 4", "3"),
        ("n // 2 // 3", "n // 6"),
        ("n - n // 4 * 4", "n % 4"),
        ("-n // -2", "n // 2"),
        ("(n * m + m - 1) // m", "n"),
        ("kr.sym_max(n - 1, 0)", "n - 1"),
        ("kr.sym_min(n * m, n)", "n"),
        ("abs(-n)", "n"),
        ("n % m < m", "True"),
        ("2 * n == 2 * m + 1", "False"),
        ("3 * n + 3 <= 3 * m", "n < m"),
        ("n * m == 4 * m", "n == 4"),
        ("(n << 3 >> 1) & 7", "4 * (n % 2)"),
    ],
)
def test_equal_expressions_are_written_alike(written, canonical):
    mode = kr.fake_mode()
    n, m = mode.symbolic(5, "n"), mode.symbolic(7, "m")
    assert n >= 2
    assert m >= 2
    names = {"kr": kr, "n": n, "m": m}
    assert repr(eval(written, names)) == repr(eval(canonical, names))
    assert mode.guards == ["n >= 2", "m >= 2"]


def test_a_long_chain_costs_neither_stack_nor_correctness():
    mode = kr.fake_mode()
    symbol, plain = mode.symbolic(12345, "n"), 12345
    for i in range(20_000):
        symbol, plain = ((value * 31 + i) % 1009 + value // 2 for value in (symbol, plain))
    assert symbol.hint == plain
    assert len(repr(symbol)) < 2000
    assert symbol == plain
