"""How fast a device is at best, for estimates."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import NamedTuple

from keyrail import _core
from keyrail._core import Device, DType, Tensor
from keyrail._runtime.ops import ops

# NVIDIA's figures for dense work. Products of other dtypes, float32 too, run at the general rate.
_CARD = "NVIDIA H100 SXM"
_CARD_FLOPS = 67e12
_CARD_MATRIX_FLOPS = {"float16": 989e12, "bfloat16": 989e12}
_CARD_BYTES = 3.35e12


class Rates(NamedTuple):
    """Amounts a second; None where nothing is known. `source` says where they come from."""

    flops: float | None
    matrix_flops: Mapping[DType, float | None]
    bytes: float | None
    source: str


class GivenRates(NamedTuple):
    """The rates that the user named, which override the device's."""

    flops: float | None
    matrix_flops: float | Mapping[DType, float] | None
    bytes: float | None

    def check(self) -> None:
        """Raises unless each is a positive number or None."""
        matrix = self.matrix_flops
        if isinstance(matrix, Mapping) and not all(isinstance(key, DType) for key in matrix):
            raise TypeError(f"estimate: the keys of peak_matrix_flops must be dtypes: {matrix!r}")
        for name, rates in [
            ("peak_flops", [self.flops]),
            ("peak_matrix_flops", matrix.values() if isinstance(matrix, Mapping) else [matrix]),
            ("peak_bytes_per_second", [self.bytes]),
        ]:
            for rate in rates:
                if rate is not None and not isinstance(rate, (int, float)):
                    raise TypeError(f"estimate: {name} must be a number, not {rate!r}")
                if rate is not None and not rate > 0:
                    raise ValueError(f"estimate: {name} must be positive, not {rate!r}")

    def matrix(self, dtype: DType) -> float | None:
        """The rate of products of one dtype, which a general rate also sets."""
        rates = self.matrix_flops
        return (rates.get(dtype) if isinstance(rates, Mapping) else rates) or self.flops


def find_rates(device: Device, dtypes: Collection[DType], given: GivenRates) -> Rates:
    """Returns the given rates, with the device's in place of those that are missing."""
    if given.flops and given.bytes:
        return Rates(given.flops, {d: given.matrix(d) for d in dtypes}, given.bytes, "as given")
    own = _device_rates(device, dtypes)
    partly = given.flops or given.bytes or given.matrix_flops
    return Rates(
        given.flops or own.flops,
        {dtype: given.matrix(dtype) or own.matrix_flops[dtype] or own.flops for dtype in dtypes},
        given.bytes or own.bytes,
        f"as given, or else {own.source}" if partly else own.source,
    )


def _device_rates(device: Device, dtypes: Collection[DType]) -> Rates:
    flops, _, bandwidth = ops.estimate.rates(device)
    matrix = {dtype: ops.estimate.rates(device, dtype)[1] for dtype in dtypes}
    if flops or bandwidth or any(matrix.values()):
        is_card = device.type == "cuda" and bandwidth == _CARD_BYTES
        source = f"published for the {_CARD}" if is_card else f"from the {device.type} plugin"
        return Rates(flops, matrix, bandwidth, source)
    if device.type == "cuda":
        matrix = {dtype: _CARD_MATRIX_FLOPS.get(dtype.name) for dtype in dtypes}
        return Rates(_CARD_FLOPS, matrix, _CARD_BYTES, f"published for the {_CARD}")
    if device.type == "cpu":
        from concurrent.futures import ThreadPoolExecutor

        # Another thread is outside whatever modes this one is in.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(_measure_cpu, dtypes).result()
    return Rates(None, matrix, None, "unknown")


def _measure_cpu(dtypes: Collection[DType]) -> Rates:
    threads = ops.cpu.get_num_threads()
    flops, bandwidth = _measure_elementwise(threads)
    matrix = {dtype: _measure_product(dtype, threads) for dtype in dtypes}
    return Rates(flops, matrix, bandwidth, f"measured on this machine, with {threads} thread(s)")


# `threads` is only the cache's key.
@cache
def _measure_elementwise(threads: int) -> tuple[float, float]:
    in_cache = _scratch(_core.float32, 1 << 18)
    source, target = (_scratch(_core.uint8, 1 << 26) for _ in range(2))
    return (
        in_cache.size / _best_time(lambda: ops.multiply_(in_cache, in_cache)),
        2 * source.size / _best_time(lambda: ops.copy_(target, source)),
    )


@cache
def _measure_product(dtype: DType, threads: int) -> float:
    side = 512
    a, b, out = (_scratch(dtype, side * side).reshape(side, side) for _ in range(3))
    per_term = 8 if dtype.name.startswith("complex") else 2
    return per_term * side**3 / _best_time(lambda: ops.matmul.out(out, a, b))


def _scratch(dtype: DType, count: int) -> Tensor:
    """Zeros in Python's memory, so that the allocator's statistics stay as they are."""
    return _core.asarray(bytearray(count * dtype.itemsize), device="cpu").view(dtype)


def _best_time(work: Callable[[], object]) -> float:
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
