"""A graph of any operator's call, replayed on fresh data, does what the call does."""

import random

import numpy as np
import pytest
from op_samples import Sample
from outcomes import reads_data, tensors_in
from tests.ops.drawn import ERRORS, draw

import keyrail as kr
from keyrail._functions.dtypes import ML_DTYPES

MODES = ["fake", "real", "symbolic"]
REFUSALS = (*ERRORS.values(), kr.GuardError)
# A literal's operand is no input.
# The pure form of a composite has no shape rule, and no mode makes one.
OPERATORS = [
    op
    for op in kr.ops
    if not op.tags & {"service", "shares_data", "literal"}
    and op.name not in {"fill_.pure", "masked_fill_.pure"}
]
SAMPLED = [op for op in OPERATORS if op.attribute("samples")]
SAMPLES_EACH = 24
LARGEST = 20_000
RANDOM_CALLS = 4


def each(operators):
    return pytest.mark.parametrize("op", operators, ids=lambda op: op.name)


def caller(op):
    if op.name == "read_data":  # Through tolist(): a trace refuses to use its result as a tensor.
        return lambda x: repr(x.tolist())
    return lambda *args: op(*args)


def outcome(call, args):
    """The error, or else the results followed by the arguments' tensors."""
    try:
        result = call(*args)
    except REFUSALS as error:
        return error
    return [*(result if isinstance(result, (list, tuple)) else [result]), *tensors_in(args)]


def metadata(found, args):
    def describe(x):
        if not isinstance(x, kr.Tensor):
            return repr(x)
        layout = x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.readonly
        return layout, [(x is y, kr.shares_storage(x, y)) for y in tensors_in(args)]

    return [describe(x) for x in found]


def elements(x):
    return (x.astype(kr.float32) if x.dtype in ML_DTYPES else x).numpy()


def assert_same_bits(ours, eager):
    assert elements(ours).tobytes() == elements(eager).tobytes(), f"{ours} is not {eager}"


def assert_replays(op, graph, sample, assert_same=assert_same_bits):
    """Returns whether there was a result."""
    eager_args, args = cloned(sample), cloned(sample)
    eager, ours = outcome(caller(op), eager_args), outcome(graph, args)
    if isinstance(eager, Exception):
        assert isinstance(ours, (type(eager), kr.GuardError)), f"{eager!r}, but\n{graph}"
        return False
    assert not isinstance(ours, Exception), f"{ours!r} from\n{graph}"
    assert metadata(ours, args) == metadata(eager, eager_args), graph
    if op.attribute("tolerance") != "unspecified" and not op.name.startswith("empty"):
        for pair in zip(tensors_in(ours), tensors_in(eager), strict=True):
            assert_same(*pair)
    return True


def data_seed(op, mode):
    """What a real trace has read, or has seen the size of, becomes a guard."""
    sized_by_data = "dynamic_shape" in op.tags or op.name in {"repeat", "index", "index_put_"}
    return 0 if mode == "real" and (reads_data(op) or sized_by_data) else 1


def trace(op, mode, args, **options):
    """Gives None if the trace refuses, which it may only with a reason."""
    try:
        return kr.make_graph(caller(op), mode, **options)(*cloned(args))
    except kr.DataDependentError:
        assert mode != "real"
        assert reads_data(op)
    except REFUSALS as error:
        eager = outcome(caller(op), cloned(args))
        assert type(error) is type(eager), f"{error!r} for {args}"
        assert mode == "symbolic" or str(error) == str(eager)
    return None


def cloned(args):
    """Equal tensors on storages of their own, which they share as the originals do."""
    clones, storages = {}, []

    def clone(x):
        if isinstance(x, list):
            return [clone(item) for item in x]
        if isinstance(x, kr.Tensor) and id(x) not in clones:
            flat = next((flat for y, flat in storages if kr.shares_storage(x, y)), None)
            if flat is None:
                storages.append((x, flat := kr.ops.samples.storage(x).copy()))
            view = flat[:0].view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())
            clones[id(x)] = kr.broadcast_to(view, x.shape) if x.readonly else view
        return clones.get(id(x), x)

    return clone(args)


def drawn_samples(op):
    """Some of them, good and bad, each with its arguments on two sets of data."""
    pairs = [(first[0], second[0]) for first, second in zip(draw(op, 0), draw(op, 1), strict=True)]
    pairs = [pair for pair in pairs if all(x.size <= LARGEST for x in tensors_in(pair[0]))]
    return random.Random(op.name).sample(pairs, min(len(pairs), SAMPLES_EACH))


def schema_samples(op):
    """A few good calls drawn from the schema alone, and the first few bad ones."""
    good, bad = [], []
    for seed in range(3000):
        failed = isinstance(outcome(caller(op), Sample(op, seed).args), Exception)
        (bad if failed else good).append(seed)
        if len(good) == RANDOM_CALLS:
            seeds = good + bad[:RANDOM_CALLS]
            return [(Sample(op, seed).args, Sample(op, seed, 1).args) for seed in seeds]
    pytest.fail(f"only {len(good)} random calls were good")


def check_replays(op, samples, mode, assert_same=assert_same_bits, **options):
    """Returns the graphs that have given a result."""
    graphs = []
    for sample in samples:
        graph = trace(op, mode, sample[0], **options)
        if graph and assert_replays(op, graph, sample[data_seed(op, mode)], assert_same):
            graphs.append(graph)
    assert graphs or (reads_data(op) and mode != "real")
    return graphs


def assert_close(ours, eager):
    """The conformance kit holds decompositions to their tolerances. This finds wrong wiring."""
    loose = 1e-1 if ours.dtype in (kr.float16, *ML_DTYPES) else 1e-3
    a, b = elements(ours), elements(eager)
    scale = np.abs(b[np.isfinite(b)]).max(initial=1) if a.dtype.kind in "fc" else 0
    np.testing.assert_allclose(a, b, rtol=0, atol=loose * float(scale))


def grown(value, by, integers):
    """Row-major tensors whose sizes from 2 up are larger, and maybe such integers too."""
    if isinstance(value, list):
        return [grown(item, by, integers) for item in value]
    if not isinstance(value, kr.Tensor):
        return value + by if integers and type(value) is int and 2 <= value < 100 else value
    for axis, size in enumerate(value.shape):
        if size >= 2 and by:
            value = kr.take(value, kr.arange(size + by) % size, axis=axis)
    return value.copy()


def check_other_sizes(op, samples):
    """A symbolic graph is right for them, or refuses. Returns how many it has served."""

    def resized(args, by, integers):
        named = zip(op.parameters, args, strict=False)
        return [grown(arg, 0 if name == "state" else by, integers) for name, arg in named]

    served = 0
    for args, _ in samples:
        few_axes = all(x.ndim <= 6 for x in tensors_in(args))
        graph = trace(op, "symbolic", resized(args, 0, False)) if few_axes else None
        for larger in [resized(args, 1, False), resized(args, 2, True)] if graph else []:
            if not isinstance(outcome(graph, cloned(larger)), kr.GuardError):
                served += assert_replays(op, graph, larger)
    return served


@each(SAMPLED)
def test_drawn_samples(op):
    samples = drawn_samples(op)
    for mode in MODES:
        check_replays(op, samples, mode)
    if reads_data(op):
        return
    assert check_other_sizes(op, samples) > 0
    for mode in [] if op in kr.primitives() else ["fake", "symbolic"]:
        graphs = check_replays(op, samples, mode, assert_close, decompose=True)
        called = {node.op for graph in graphs for node in graph.nodes}
        assert called <= kr.primitives() | {kr.ops.proxy.note}  # Notes are for the trace.


@each(OPERATORS)
def test_calls_drawn_from_the_schema(op):
    samples = schema_samples(op)
    for mode in MODES:
        check_replays(op, samples, mode)
