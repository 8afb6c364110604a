"""How PyTorch spells the operators that the table lacks, in terms of those that it has."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table

from keyrail.torch import _composites, _fake_results, _older_releases  # noqa: F401
from keyrail.torch._affine_quantization import AFFINE_QUANTIZATION
from keyrail.torch._device.operators import WHOLE
from keyrail.torch._integer_results import histc, linspace, random
from keyrail.torch._interpolation import BYTE_RESIZINGS, upsample
from keyrail.torch._layouts import aten
from keyrail.torch._lowerings.experts import decompose_grouped_mm
from keyrail.torch._recurrent import CELLS
from keyrail.torch._rehearsal import is_rehearsed, rehearsed
from keyrail.torch._spellings import SPELLINGS
from keyrail.torch._table import LOWERINGS, on_change

_Table = dict[Any, Callable[..., Any]]


@cache
def decompositions() -> _Table:
    """For `torch.compile`."""
    return _like_eager(_of_pytorch(), sets_layout=True)


def export_decompositions() -> _Table:
    """Export has left out each `contiguous` that it thought needless, so layouts have to stay."""
    # Export's own take precedence, since some of the others, such as that of `item`, need data.
    table = _of_pytorch() | torch.export.default_decompositions().materialize()
    return _like_eager({op: f for op, f in table.items() if op not in LOWERINGS}, sets_layout=False)


def _like_eager(table: _Table, *, sets_layout: bool) -> _Table:
    draws = (getattr(aten.random, overload) for overload in ("default", "to", "from"))
    table = table | BYTE_RESIZINGS | dict.fromkeys(draws, random)
    table |= {aten._grouped_mm.default: decompose_grouped_mm, aten.histc.default: histc}
    for op in table:
        if op.overloadpacket is aten.linspace:
            table[op] = partial(linspace, table[op])
        elif found := re.fullmatch(r"aten\._?upsample_(\D+)\dd\.vec", str(op)):
            table[op] = partial(upsample, table[op], found[1].replace("_", "-"))
    return table | {
        op: rehearsed(op, table.get(op), sets_layout=sets_layout)
        for op in [*table, *LOWERINGS]
        if is_rehearsed(op)
    }


@cache
def _of_pytorch() -> _Table:
    known = decomposition_table | _core_aten_decompositions_post_autograd() | SPELLINGS | CELLS
    # Inside another decomposition, PyTorch leaves these whole if the tensors' device has a kernel.
    composites = [getattr(aten, name).default for name in WHOLE.split()]
    known |= {op: op.decompose for op in composites}
    return {
        op: function
        for op, function in (known | AFFINE_QUANTIZATION).items()
        if isinstance(op, torch._ops.OpOverload)
        and (op.namespace == "aten" or op in AFFINE_QUANTIZATION)
        and op not in LOWERINGS
        and not op._schema.is_mutable
    }


on_change.extend([_of_pytorch.cache_clear, decompositions.cache_clear])
