"""What `estimate` returns."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from keyrail._core import Device, DType
from keyrail._modes.rates import GivenRates, Rates, find_rates

# So many kernel launches, each with these FLOPs, matrix FLOPs of a dtype, and bytes.
_Launch = tuple[int, float, float, DType | None, float]


class OperatorEstimate(NamedTuple):
    """The work of all the calls of one operator."""

    name: str
    calls: int
    flops: int
    bytes_moved: int
    seconds: float | None


class Estimate:
    """The work and the memory of one call of a function. Print it for a table by operator."""

    device: Device
    flops: int  # A multiply-add is two.
    matrix_flops: int  # The part of `flops` that is in matrix products.
    bytes_moved: int  # Between the device's memory and its kernels.
    argument_bytes: int  # The storages of the arguments.
    captured_bytes: int  # Those of the other tensors from outside, such as weights.
    working_bytes: int  # The most that the function's own tensors hold at once, results included.
    peak_bytes: int  # The sum of those three.
    bounded: tuple[str, ...]  # The operators whose result sizes are upper bounds.
    guessed: tuple[str, ...]  # Those whose FLOPs nothing states.

    def __init__(self, device: Device, totals: Sequence[Any], given: GivenRates):
        *memory, rows = totals
        self.device = device
        self.argument_bytes, self.captured_bytes, self.working_bytes = map(int, memory)
        self.peak_bytes = self.argument_bytes + self.captured_bytes + self.working_bytes
        self.bounded = tuple(sorted(op.name for op, _, bounded, _, _ in rows if bounded))
        self.guessed = tuple(sorted(op.name for op, _, _, guessed, _ in rows if guessed))
        self._given = given
        self._rows = [(op.name, calls, launches) for op, calls, _, _, launches in rows]
        self._launches: list[_Launch] = [each for row in self._rows for each in row[2]]
        self.flops, self.matrix_flops, self.bytes_moved = _add_up(self._launches)

    @cached_property
    def rates(self) -> Rates:
        """The rates behind `seconds`. The CPU's are measured when they are first needed."""
        dtypes = {launch[3] for launch in self._launches if launch[3] is not None}
        return find_rates(self.device, sorted(dtypes, key=str), self._given)

    @property
    def seconds(self) -> float | None:
        """The roofline time, or None if a rate that it needs is not known."""
        return _roofline(self._launches, self.rates)

    @cached_property
    def by_operator(self) -> dict[str, OperatorEstimate]:
        """Each operator's share, by its name, with the slowest first."""
        rows = []
        for name, calls, launches in self._rows:
            flops, _, moved = _add_up(launches)
            rows.append(
                OperatorEstimate(name, calls, flops, moved, _roofline(launches, self.rates))
            )
        rows.sort(key=lambda row: (-(row.seconds or 0), -row.flops, -row.bytes_moved, row.name))
        return {row.name: row for row in rows}

    def __str__(self) -> str:
        rows = list(self.by_operator.values())
        calls = sum(row.calls for row in rows)
        rows.append(OperatorEstimate("total", calls, self.flops, self.bytes_moved, self.seconds))
        table = [("operator", "calls", "FLOPs", "bytes moved", "time"), *map(_cells, rows)]
        first, *rest = (max(map(len, column)) for column in zip(*table, strict=True))
        lines = ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], rest)]) for row in table]
        return "\n".join([f"Estimate for {self.device}", *lines, *self._notes()])

    __repr__ = __str__

    def _notes(self) -> list[str]:
        sizes = self.peak_bytes, self.argument_bytes, self.captured_bytes, self.working_bytes
        memory = "Peak memory: {} = arguments {} + captured {} + working {}"
        notes = [memory.format(*(_scaled(size, "B") for size in sizes))]
        rates = self.rates
        known = [
            _scaled(rate, unit)
            for rate, unit in [
                (rates.flops, "FLOP/s"),
                *((rate, f"FLOP/s in {d.name} products") for d, rate in rates.matrix_flops.items()),
                (rates.bytes, "B/s"),
            ]
            if rate
        ]
        if known:
            notes.append(f"Rates ({rates.source}): {', '.join(known)}")
        if self.seconds is None:
            notes.append(
                f"No time, since the rates of {self.device.type} are not known: "
                "pass peak_flops and peak_bytes_per_second."
            )
        if self.bounded:
            notes.append(f"Sizes that depend on data are upper bounds: {', '.join(self.bounded)}")
        if self.guessed:
            notes.append(f"Guessed at one FLOP an element: {', '.join(self.guessed)}")
        return notes


def _add_up(launches: Sequence[_Launch]) -> tuple[int, int, int]:
    matrix = sum(count * round(flops) for count, _, flops, _, _ in launches)
    other = sum(count * round(flops) for count, flops, _, _, _ in launches)
    return matrix + other, matrix, sum(count * round(moved) for count, _, _, _, moved in launches)


def _roofline(launches: Sequence[_Launch], rates: Rates) -> float | None:
    total = 0.0
    for count, flops, matrix_flops, dtype, moved in launches:
        matrix_rate = rates.flops if dtype is None else rates.matrix_flops[dtype]
        pairs = (flops, rates.flops), (matrix_flops, matrix_rate), (moved, rates.bytes)
        if any(amount and not rate for amount, rate in pairs):
            return None
        general, matrix, memory = (amount / rate if rate else 0.0 for amount, rate in pairs)
        total += count * max(general + matrix, memory)
    return total


def _cells(row: OperatorEstimate) -> tuple[str, ...]:
    time = "?" if row.seconds is None else _scaled(row.seconds, "s")
    return row.name, str(row.calls), _scaled(row.flops, ""), _scaled(row.bytes_moved, "B"), time


def _scaled(amount: float, unit: str) -> str:
    """Four digits and a decimal prefix: "1.234 GB"."""
    prefixes = ["n", "u", "m", ""] if unit == "s" else ["", "k", "M", "G", "T", "P", "E"]
    if not amount:
        return f"0 {unit}".rstrip()
    amount *= 1e9 if unit == "s" else 1
    while amount >= 999.95 and len(prefixes) > 1:
        amount /= 1000
        del prefixes[0]
    return f"{amount:.4g} {prefixes[0]}{unit}".rstrip()
