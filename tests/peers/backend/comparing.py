"""Runs a function in eager PyTorch and through Keyrail, and compares all that can be seen."""

import torch
from torch._functorch.aot_autograd import aot_function
from torch.utils._pytree import tree_leaves

from keyrail.torch._decompositions import decompositions
from keyrail.torch._own_tracing import own_tracing

DEVICES = ["cpu", "mtia"]


def compiled(function, device="cpu", graphs=None, **settings):
    options = {"device": device, "on_graph": None if graphs is None else graphs.append}
    return torch.compile(function, backend="keyrail", options=options, **settings)


def without_dynamo(function, compiler, **settings):
    """Traced as the backend would, but faster. `compiler` gets each of AOTAutograd's graphs."""
    traced = aot_function(function, compiler, decompositions=decompositions(), **settings)
    return own_tracing()(traced)


def twin(tensor, requires_grad=False):
    """A copy with the same strides and offset, and the same values in the gaps."""
    copy = torch.empty(0, dtype=tensor.dtype)
    copy.set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    return copy.requires_grad_(requires_grad and tensor.is_floating_point())


def with_gradients(results, sources):
    """The tensors among the results, and then the gradient of a fixed mixture of them."""
    tensors = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor)]
    outputs, sources = ([x for x in xs if x.requires_grad] for xs in (tensors, sources))
    if not outputs:
        return tensors
    mixtures = [torch.arange(y.numel()).cos().reshape(y.shape).to(y.dtype) for y in outputs]
    return [*tensors, *torch.autograd.grad(outputs, sources, mixtures, materialize_grads=True)]


def assert_same(ours, theirs, tolerance=1e-4):
    for a, b in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        # By default the comparison allows one rounding of a half type, and none of an integer.
        is_single = getattr(b, "dtype", None) in (torch.float32, torch.complex64)
        bounds = {"rtol": tolerance, "atol": tolerance} if is_single else {}
        torch.testing.assert_close(a, b, equal_nan=True, **bounds)
