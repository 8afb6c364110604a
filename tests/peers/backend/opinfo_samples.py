"""The operators and samples of PyTorch's own OpInfo database, as functions of a list of tensors."""

import importlib.util
import random
import sys
import types
import unittest
import warnings
from collections import Counter

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

# The database imports this package only for the base of a test class, which is not used here.
if importlib.util.find_spec("expecttest") is None:
    sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)

from torch.testing._internal import common_methods_invocations as database

# Its own wrapper saves the generator's state around a random operator, which cannot be compiled.
database.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)

OPERATORS = {
    op.full_name: op for op in database.op_db if torch.float32 in op.supported_dtypes("cpu")
}


class Sample:
    """One call. `number` is its place among all the samples of its operator."""

    def __init__(self, op, number, given):
        self.name, self.number, self.given = op.full_name, number, given
        self._function = op.op
        self._leaves, self._structure = tree_flatten((given.input, given.args, given.kwargs))
        self.tensors = [x for x in self._leaves if isinstance(x, torch.Tensor)]
        self.kind = (*given.kwargs, *map(_kind_of, self._leaves))

    def __str__(self):
        def brief(x):
            return f"{x.dtype}{list(x.shape)}" if isinstance(x, torch.Tensor) else x

        first, args, kwargs = tree_unflatten(map(brief, self._leaves), self._structure)
        words = [*map(str, (first, *args)), *(f"{name}={x}" for name, x in kwargs.items())]
        return f"sample {self.number} ({', '.join(words)})".replace("torch.", "").replace("'", "")

    def bound(self, tensors, device="cpu"):
        """The call with these tensors in the place of its own, as a function of no arguments."""
        rest = iter(tensors)
        leaves = [next(rest) if isinstance(x, torch.Tensor) else x for x in self._leaves]
        first, args, kwargs = tree_unflatten(leaves, self._structure)
        if kwargs.get("device") is not None:
            kwargs["device"] = device
        function = self._function
        return lambda: function(first, *args, **kwargs)

    def copies(self, device="cpu"):
        """Its tensors in new memory, with the same strides and offsets, and the same gaps."""
        made = {id(x): _copy(x, device) for x in self.tensors}
        return [made[id(x)] for x in self.tensors]


def _kind_of(x):
    if isinstance(x, torch.Tensor):
        return x.ndim == 0, x.numel() == 0, x.dtype
    return x if isinstance(x, (bool, str)) else type(x)


def _copy(x, device):
    if x.layout != torch.strided:
        return x.detach().to(device, copy=True).requires_grad_(x.requires_grad)
    memory = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device, copy=True)
    copy = memory.as_strided(x.shape, x.stride(), x.storage_offset())
    return copy.detach().requires_grad_(x.requires_grad)


def samples_of(name, *, backward, seed):
    """All of them, in an order that the seed decides, but one of each kind before any second."""
    op = OPERATORS[name]
    if backward and torch.float32 not in op.supported_backward_dtypes("cpu"):
        return []
    with warnings.catch_warnings(action="ignore"):
        given = list(op.sample_inputs("cpu", torch.float32, requires_grad=backward))
    samples = [Sample(op, number, each) for number, each in enumerate(given)]
    random.Random(f"{name} {seed}").shuffle(samples)
    seen = Counter()

    def count_of_its_kind(sample):
        seen[sample.kind] += 1
        return seen[sample.kind]

    return sorted(samples, key=count_of_its_kind)
