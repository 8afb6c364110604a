"""Every operator, and every form derived from it, against NumPy on its samples."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from tests.ops.checks import Operands, check, check_each, run_reference
from tests.ops.samples import DTYPES, SPECS, Destinations, Sample

import keyrail as kr

OPS = {op.name: op for op in kr.ops if "service" not in op.tags}


def having(suffix):
    """The operators that have a form which is named so, and has no samples of its own."""
    return [name for name in SPECS if name + suffix in OPS and name + suffix not in SPECS]


def check_form(spec, function, samples):
    check_each(spec.name, samples, partial(check, spec, function))


def test_every_operator_has_samples():
    forms = {name + suffix for name in SPECS for suffix in ["", "_", ".out", ".pure"]}
    assert sorted(OPS.keys() - forms) == []


@pytest.mark.parametrize("name", SPECS)
def test_operator(name):
    check_form(SPECS[name], OPS[name], SPECS[name].samples())


def store(result, out):
    """What an in-place or out= form does, once the pure one has computed its result."""
    out[...] = np.asarray(result)
    return out


def overlaps_itself(array):
    return array.size and any(
        n > 1 and not s for n, s in zip(array.shape, array.strides, strict=True)
    )


def writing_to(out, result, sample):
    """The sample, marked invalid if `out` cannot take the result."""
    errors = []
    if out.shape != np.shape(result) or overlaps_itself(out):
        errors.append(ValueError)
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        errors.append(TypeError)
    return replace(sample, error=tuple(errors))


def valid_samples(spec):
    """Each valid sample with its result."""
    for sample in spec.samples():
        result, errors = run_reference(spec, sample, Operands(sample))
        if not errors:
            yield sample, result


@pytest.mark.parametrize("name", [name for name in having("_") if not OPS[name].is_view])
def test_in_place_form(name):
    spec = SPECS[name]
    samples = (
        writing_to(sample.args[0], result, sample)
        for sample, result in valid_samples(spec)
        if isinstance(sample.args[0], np.ndarray)
    )

    def reference(x, *args, **kwargs):
        return store(spec.reference(x, *args, **kwargs), x)

    check_form(replace(spec, name=f"{name}_", reference=reference), OPS[f"{name}_"], samples)


def destinations(draw, spec, sample, result):
    """One that fits, and now and then an operand, another dtype or a wrong shape."""
    yield draw.array(result.shape, result.dtype)
    for arg in sample.args:
        fits = isinstance(arg, np.ndarray) and (arg.shape, arg.dtype) == (
            result.shape,
            result.dtype,
        )
        if fits and draw.random() < 0.3:
            yield arg[::-1] if arg.ndim and draw.random() < 0.5 else arg
    # A wider dtype would show an inexact result's error at its own, finer, scale.
    if draw.random() < 0.1 and not (spec.ulps and result.dtype.kind in "fc"):
        yield draw.array(result.shape, draw.choice(DTYPES))
    if draw.random() < 0.03 and result.ndim:
        yield draw.array(result.shape[:-1], result.dtype)


@pytest.mark.parametrize("name", having(".out"))
def test_out_form(name):
    spec, draw = SPECS[name], Destinations(name)
    samples = (
        writing_to(out, result, Sample((out, *sample.args), sample.kwargs))
        for sample, result in valid_samples(spec)
        for out in destinations(draw, spec, sample, result)
    )

    def reference(out, *args, **kwargs):
        result = spec.reference(*args, **kwargs)
        widens = OPS[name].attribute("dtype_for_out") and kwargs.get("dtype") is None
        if widens and result.dtype.kind in "iu" and out.dtype.kind in "fc":
            wide = np.result_type(result.dtype, out.dtype)
            result = getattr(np, name)(args[0], axis=(*args, None)[1], **{**kwargs, "dtype": wide})
        return store(result, out)

    check_form(replace(spec, reference=reference), OPS[f"{name}.out"], samples)


@pytest.mark.parametrize("name", [name for name in having("_") if OPS[name].is_view])
def test_in_place_view(name):
    def changed_operand(x, *args, **kwargs):
        shape = x.shape
        try:
            assert OPS[f"{name}_"](x, *args, **kwargs) is x
        except Exception:
            assert x.shape == shape
            raise
        return x

    check_form(SPECS[name], changed_operand, SPECS[name].samples())


@pytest.mark.parametrize("name", having(".pure"))
def test_pure_form(name):
    spec = SPECS[name]

    def reference(x, *args, **kwargs):
        if OPS[name].is_view:
            return spec.reference(x, *args, **kwargs).copy()
        result = spec.reference(written := x.copy(), *args, **kwargs)
        return [result, written] if name == "take_draws_" else written

    samples = (sample for sample, _ in valid_samples(spec))
    check_form(replace(spec, reference=reference, row_major=False), OPS[f"{name}.pure"], samples)
