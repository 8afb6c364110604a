"""Estimating what a function would cost on a device, without running it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from keyrail import _core
from keyrail._core import DType, Tensor
from keyrail._graphs.graph import Graph
from keyrail._modes.mode_stack import FAKE_KEYS, RECORDING_KEYS, Scope, restoring_modes
from keyrail._modes.rates import GivenRates
from keyrail._modes.report import Estimate
from keyrail._runtime.ops import ops
from keyrail._tensors import trees
from keyrail._tensors.unwrapping import open_argument
from keyrail._tracing.plain_values import is_array
from keyrail._tracing.questions import note_fake_mode
from keyrail.typing import DeviceLike


def estimate(
    f: Callable[..., Any],
    device: DeviceLike | None = None,
    *,
    peak_flops: float | None = None,
    peak_matrix_flops: float | Mapping[DType, float] | None = None,
    peak_bytes_per_second: float | None = None,
) -> Callable[..., Estimate]:
    """Returns a function that takes `f`'s arguments and reports what the call would cost.

        report = kr.estimate(f, device="cuda")(x, y)
        report.flops, report.bytes_moved, report.peak_bytes, report.seconds
        print(report)  # A table by operator.

    `f` runs in fake mode, with every tensor taken to be on `device`, which need not exist. By
    default it is the first tensor argument's. The rates override the device's own.
    """
    if not callable(f):
        raise TypeError(f"estimate: expected a function, got {type(f).__name__}")
    rates = GivenRates(peak_flops, peak_matrix_flops, peak_bytes_per_second)
    rates.check()
    named = None if device is None else _core.resolve_device(device)

    @restoring_modes
    def report(*args: Any, **kwargs: Any) -> Estimate:
        leaves, spec = trees.flatten((args, kwargs), open_argument)
        first = next((leaf.device for leaf in leaves if isinstance(leaf, Tensor)), None)
        target = named or _core.resolve_device(first)
        with Scope() as scope:
            scope.suspend((*RECORDING_KEYS, "estimate", *FAKE_KEYS))
            fake = ops.fake.new_mode(True)
            note_fake_mode(fake)
            scope.push(FAKE_KEYS, fake)
            mode = ops.estimate.new_mode(target)
            fakes = {}
            for key, array in {id(leaf): leaf for leaf in leaves if is_array(leaf)}.items():
                alias = ops.fake.alias(fake, _core.asarray(array))
                moved = ops.estimate.add_argument(mode, alias)
                # A graph guards overlaps, which a move loses between separate storages.
                fakes[key] = alias if isinstance(f, Graph) else moved
            scope.push(["estimate"], mode)
            args, kwargs = trees.unflatten(spec, [fakes.get(id(x), x) for x in leaves])
            f(*args, **kwargs)
        return Estimate(target, ops.estimate.totals(mode), rates)

    return report
