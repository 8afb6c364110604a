"""Runs an operator's samples in eager PyTorch and through Keyrail, and gives a verdict."""

import contextlib
import itertools
import warnings
from typing import NamedTuple

import torch
from opinfo_samples import samples_of
from torch.utils._pytree import tree_leaves

import keyrail as kr
import keyrail.torch

# From best to worst. "refused" says what is not supported, and "error" is any other exception.
STATUSES = ("passed", "refused", "error", "crashed", "WRONG")
REFUSALS = (keyrail.torch.UnsupportedError, kr.DeviceError, torch._dynamo.exc.Unsupported)
RTOL, ATOL = 1e-4, 1e-5

UNINITIALIZED = ("empty", "new_empty")  # How their names start.
# A vector's sign is free. The database has a function for each sample that takes it away.
FREE_SIGNS = ("svd", "linalg.svd", "linalg.eig", "linalg.eigh")


def _is_kept_or_dropped(y, x, p=0.5, *_, **__):
    return (y == 0) | torch.isclose(y * (1 - p), x)


def _is_whole_between(y, low, high):
    return (y >= low) & (y < high) & (y == y.floor())


# What every random result has to satisfy, given the result and then the sample's arguments.
RANGES = {
    "bernoulli": lambda y, *_: (y == 0) | (y == 1),
    "exponential": lambda y, *_: y >= 0,
    "geometric": lambda y, *_: _is_whole_between(y, 1, torch.inf),
    "log_normal": lambda y, *_: y >= 0,
    "multinomial": lambda y, x, *_, **__: _is_whole_between(y, 0, x.shape[-1]),
    "nn.functional.dropout": _is_kept_or_dropped,
    "nn.functional.dropout2d": _is_kept_or_dropped,
    "nn.functional.dropout3d": _is_kept_or_dropped,
    "randint": lambda y, *args, **_: _is_whole_between(y, *(0, *args)[-3:-1]),
    "randint_like": lambda y, x, *bounds, **_: _is_whole_between(y, *(0, *bounds)[-2:]),
    "uniform": lambda y, x, low, high: (y >= low) & (y <= high),
}


class Verdict(NamedTuple):
    status: str
    reason: str = ""


def in_pytorch(sample):
    tensors = sample.copies()
    return sample.bound(tensors)(), tensors


def _in_float64(sample):
    tensors = [
        x.detach().double().requires_grad_(x.requires_grad) if x.dtype == torch.float32 else x
        for x in sample.copies()
    ]
    return sample.bound(tensors)(), tensors


def _run_compiled(call, **settings):
    """With `fullgraph`, so that no part of the call is left to PyTorch."""
    torch._dynamo.reset_code_caches()
    with torch._dynamo.config.patch(ignore_logging_functions={warnings.warn}):
        return torch.compile(call, backend="keyrail", fullgraph=True, **settings)()


def through_compile(sample, device, dynamic=False):
    tensors = sample.copies()
    return _run_compiled(
        sample.bound(tensors), dynamic=dynamic, options={"device": device}
    ), tensors


def through_dynamic(sample, device):
    return through_compile(sample, device, dynamic=True)


def on_the_device(sample, device, run=lambda call: call()):
    place = keyrail.torch.device(device)
    tensors = sample.copies(place)
    if sample.name == "tensor_split":  # PyTorch wants its indices on the CPU, for any device.
        tensors[1:] = sample.copies()[1:]
    with contextlib.nullcontext() if tensors else place:  # Or a factory would stay on the CPU.
        return run(sample.bound(tensors, place)), tensors


def compiled_on_the_device(sample, device):
    return on_the_device(sample, device, _run_compiled)


ROUTES = {
    "compile": through_compile,
    "dynamic": through_dynamic,
    "eager": on_the_device,
    "moved": compiled_on_the_device,
}


def _observe(sample, run, backward):
    """By name: the results and the inputs after the call, or the gradients of the inputs."""
    results, tensors = run(sample)
    if backward or sample.name in FREE_SIGNS:
        results = sample.given.output_process_fn_grad(results)
    results = tree_leaves(results)
    if backward:
        seen = {f"gradient {i}": x for i, x in enumerate(_gradients(results, tensors))}
    else:
        seen = {f"result {i}": x for i, x in enumerate(results)}
        seen |= {f"input {i}": x for i, x in enumerate(tensors)}
    return {name: x.detach().cpu() if torch.is_tensor(x) else x for name, x in seen.items()}


def _gradients(results, tensors):
    outputs = [y for y in results if torch.is_tensor(y) and y.requires_grad]
    sources = [x for x in tensors if x.requires_grad]
    if not outputs or not sources:
        return []
    outputs = [torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in outputs]
    outputs = [y if y.layout == torch.strided else y.to_dense() for y in outputs]
    mixtures = [torch.arange(y.numel()).cos().reshape(y.shape).to(y) for y in outputs]
    return torch.autograd.grad(outputs, sources, mixtures, materialize_grads=True)


def _expectations(name, backward, seed):
    """Each sample that eager PyTorch can run, what it gives, and whether it drew random numbers."""
    for sample in samples_of(name, backward=backward, seed=seed):
        state = torch.manual_seed(seed).get_state()
        try:
            expected = _observe(sample, in_pytorch, backward)
        except Exception:
            continue
        if expected:
            yield sample, expected, not torch.equal(state, torch.get_rng_state())


def _compare(sample, ours, theirs, is_random, backward):
    assert ours.keys() == theirs.keys(), f"gives {list(ours)}, not {list(theirs)}"
    for name, b in theirs.items():
        a = ours[name]
        if not torch.is_tensor(b):
            assert type(a) is type(b) and (a == b or (a != a and b != b)), f"{name} is {a}, not {b}"
            continue
        assert torch.is_tensor(a), f"{name} is {a}, not a tensor"
        kinds = [(x.dtype, list(x.shape), x.layout) for x in (a, b)]
        assert kinds[0] == kinds[1], f"{name} is {kinds[0]}, not {kinds[1]}"
        if sample.name.startswith("resize_"):  # What it adds is not initialized.
            a, b = (x.flatten()[: sample.tensors[0].numel()] for x in (a, b))
        if is_random:
            _check_range(sample, name, a, b)
        elif not (sample.name.startswith(UNINITIALIZED) and name.startswith("result")):
            _check_values(sample, name, a, b, backward)


def _check_range(sample, name, a, b):
    assert a.isfinite().all() or not b.isfinite().all(), f"{name} is not finite"
    if name == "result 0" and sample.name in RANGES:
        given = sample.given
        is_inside = RANGES[sample.name](a, given.input, *given.args, **given.kwargs)
        assert is_inside.all(), f"{name} has {a[~is_inside][0]}, which is out of range"


def _check_values(sample, name, a, b, backward):
    bounds = {"rtol": RTOL, "atol": ATOL} if b.is_floating_point() or b.is_complex() else {}
    try:
        torch.testing.assert_close(a, b, equal_nan=True, msg=f"{name}: {{}}".format, **bounds)
    except AssertionError:
        if not bounds or not _is_as_accurate(sample, name, a, b, backward):
            raise


def _is_as_accurate(sample, name, a, b, backward):
    """Where float32 itself is too coarse, twice eager's own error against float64 is allowed."""
    try:
        exact = _observe(sample, _in_float64, backward)[name]
        error = (b - exact).abs().nan_to_num(0, 0).max().item()
    except Exception:
        return False
    is_close = torch.isclose(a.to(exact.dtype), exact, RTOL, ATOL + 2 * error, equal_nan=True)
    return bool((is_close | torch.isclose(a, b, RTOL, ATOL, equal_nan=True)).all())


def _judge_sample(sample, expected, is_random, run, backward):
    try:
        with kr.no_fallback():
            ours = _observe(sample, run, backward)
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        status = "refused" if isinstance(cause, REFUSALS) else "error"
        notes = " ".join(getattr(cause, "__notes__", ()))
        return _failure(status, sample, f"{type(cause).__name__}: {str(cause)[:300]} {notes[:200]}")
    try:
        _compare(sample, ours, expected, is_random, backward)
    except AssertionError as error:
        return _failure("WRONG", sample, str(error))
    return Verdict("passed")


def _failure(status, sample, message):
    return Verdict(status, " ".join(f"{sample}: {message}".split()))


def judge(name, run, *, backward=False, samples=None, seed=0):
    """The worst verdict on so many samples, or None if eager PyTorch has nothing to compare with.

    `run` takes a sample, and gives its results and the tensors that it was run on.
    """
    with warnings.catch_warnings(action="ignore"):
        chosen = itertools.islice(_expectations(name, backward, seed), samples)
        verdicts = [_judge_sample(*each, run, backward) for each in chosen]
    return max(verdicts, key=lambda verdict: STATUSES.index(verdict.status), default=None)
