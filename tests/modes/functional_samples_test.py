"""Every operator's samples, in every form, give eager's answer in both functional forms."""

import itertools
import random

import pytest
from tests.ops.checks import assert_close
from tests.ops.drawn import ERRORS, draw
from ways import AND_VIEWS, EAGER, FUNCTIONAL, Way

import keyrail as kr

# Functional mode refuses to share memory, and functional_test.py checks that.
PLAIN = {op.name: op for op in kr.ops if op.attribute("samples") and "shares_data" not in op.tags}
NAMES = {op.name for op in kr.ops}
FORMS = [
    (name, suffix)
    for name in PLAIN
    for suffix in ("", "_", ".out", ".pure")
    if name + suffix in NAMES and (suffix == "" or name + suffix not in PLAIN)
]
# Large samples and every pair of dtypes are for kernels, which derived forms share with plain ones.
LARGE = 5000
MOST_DERIVED_SAMPLES = 120
REFUSALS = tuple(ERRORS.values())


def mapped(function, value):
    if isinstance(value, list | tuple):
        return [mapped(function, item) for item in value]
    return function(value) if isinstance(value, kr.Tensor) else value


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, kr.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


class Call:
    """A sample that can be made again, with the same layouts and aliasing."""

    def __init__(self, op, args):
        self.op, self.args = op, args
        self.storages, self.places = [], {}
        for x in tensors_in(args):
            known = (i for i, each in enumerate(self.storages) if kr.shares_storage(x, each))
            index = next(known, len(self.storages))
            if index == len(self.storages):
                self.storages.append(kr.ops.samples.storage(x))
            self.places[x] = index, x.shape, x.stride(), x.storage_offset()

    def fresh_storages(self):
        return [storage.copy() for storage in self.storages]

    def arguments_on(self, storages):
        views = {}
        for x, (index, *region) in self.places.items():
            view = storages[index].view(x.dtype).as_strided(*region)
            views[x] = kr.broadcast_to(view, x.shape) if x.readonly else view
        return mapped(views.get, self.args)

    def attempt(self, args):
        try:
            return self.op(*args)
        except REFUSALS as error:
            return f"{type(error).__name__}: {error}"


# Where the operands come from. Each gives the result, the arguments and their storages.


def on_inputs(call, way):
    args = call.arguments_on(storages := call.fresh_storages())
    return way.prepare(call.attempt)(args), args, storages


def on_written_inputs(call, way):
    def f():
        for storage, contents in zip(storages, call.storages, strict=True):
            storage.copy_(contents)
        return call.attempt(args)

    args = call.arguments_on(storages := [kr.zeros_like(storage) for storage in call.storages])
    return way.prepare(f)(), args, storages


def on_results(call, way):
    def f():
        args = call.arguments_on(storages := call.fresh_storages())
        return call.attempt(args), args, storages

    return way.prepare(f)()


def metadata(outcome):
    result, _, storages = outcome
    tensors = tensors_in(outcome[:2])
    identities = [id(x) for x in tensors]

    def describe(x):
        strides = [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]
        layout = x.size and (strides, x.storage_offset())
        aliasing = [kr.shares_storage(x, storage) for storage in storages]
        return x.dtype, x.shape, layout, x.readonly, aliasing, identities.index(id(x))

    return repr(mapped(lambda _: None, result)), [describe(x) for x in tensors]


def assert_same_values(actual, expected, tolerance):
    is_bfloat16 = actual.dtype == kr.bfloat16
    numpy_lacks = is_bfloat16 or actual.dtype in (kr.float8_e4m3fn, kr.float8_e5m2)
    ours, theirs = (
        (x.astype(kr.float32) if numpy_lacks else x).numpy() for x in (actual, expected)
    )
    if ours.tobytes() == theirs.tobytes():
        return
    # Values below the mode can have other strides, by which a kernel orders its sums.
    ulps, floor = tolerance or (0, 0)
    assert_close(ours, theirs, ulps + (2**16 if ulps and is_bfloat16 else 0), floor)


def destination(rng, result, exact):
    """A reversed, stepped or transposed view to hold the result, or now and then a misfit."""
    # A wider dtype would show an inexact result's error at its own, finer, scale.
    dtype = (
        result.dtype if rng.random() < 0.9 else rng.choice([kr.int8, kr.complex128][: 1 + exact])
    )
    shape = result.shape if rng.random() < 0.97 else (2, 3, *result.shape[:4])
    step = rng.choice([1, 1, -1, 2])
    if not shape:
        return kr.zeros((3,), dtype=dtype)[1, ...]
    if rng.random() < 0.5:
        return kr.zeros((abs(step) * shape[0], *shape[1:]), dtype=dtype)[::step]
    return kr.zeros(shape[::-1], dtype=dtype).T


def calls(name, suffix):
    rng = random.Random(name)
    plain, op = PLAIN[name], kr.ops[name + suffix]
    exact = plain.attribute("tolerance") is None
    samples = draw(plain)
    if suffix and len(samples) > MOST_DERIVED_SAMPLES:
        samples = rng.sample(samples, MOST_DERIVED_SAMPLES)
    for args, _, _ in samples:
        if suffix and any(x.size > LARGE for x in tensors_in(args)):
            continue
        if suffix == "_" and not isinstance(args[0], kr.Tensor):
            continue
        if suffix == ".out":
            result = Call(plain, args).attempt(args)
            if not isinstance(result, kr.Tensor):
                continue
            same = [x for x in tensors_in(args) if x.shape == result.shape and rng.random() < 0.2]
            args = [same[0] if same else destination(rng, result, exact), *args]
        yield Call(op, args)


@pytest.mark.parametrize(("name", "suffix"), FORMS, ids=[name + suffix for name, suffix in FORMS])
def test_both_forms_give_eagers_answer(name, suffix):
    tolerance = PLAIN[name].attribute("tolerance")
    # A literal's data are the program's text, not a tensor that it computed.
    sources = [on_inputs] if name == "literal" else [on_inputs, on_written_inputs, on_results]
    sources = itertools.cycle(sources)
    valid = []
    for call in calls(name, suffix):
        expected = on_inputs(call, EAGER)
        expected_metadata = metadata(expected)
        if not isinstance(expected[0], str):
            valid.append(call)
        for way, source in zip(FUNCTIONAL, sources, strict=False):
            try:
                actual = source(call, way)
                assert metadata(actual) == expected_metadata
                if tolerance != "unspecified":
                    pairs = (tensors_in(outcome[::2]) for outcome in (actual, expected))
                    for pair in zip(*pairs, strict=True):
                        assert_same_values(*pair, tolerance)
            except Exception as error:
                shown = mapped(lambda x: (x.dtype, *call.places[x]), call.args)  # noqa: B023
                error.add_note(f"{way}, {source.__name__}: {shown}")
                raise
    assert valid
    if "reads_data" not in PLAIN[name].tags:
        for call in valid[:: len(valid) // 3 + 1]:
            # Preparing a graph checks that it has no write and no view but the final ones.
            args = call.arguments_on(call.fresh_storages())
            Way((AND_VIEWS,), "real").prepare(lambda args, op=call.op: op(*args), args)
