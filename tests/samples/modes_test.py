"""Every operator gives eager's answer, or eager's error, in fake mode and from a graph."""

import pytest
from op_samples import Sample

import keyrail as kr

# The twin of a composite has no shape rule. No mode needs it, since the composite expands first.
WITHOUT_RULE = {"fill_.pure", "masked_fill_.pure"}
OPERATORS = [
    op for op in kr.ops if not op.tags & {"service", "shares_data"} and op.name not in WITHOUT_RULE
]
# Their kernels can refuse values that no rule can see.
KERNELS_THAT_REFUSE = {"gather", "take", "embedding", "pow"}
KERNELS_THAT_REFUSE |= {"cholesky", "inv", "solve", "searchsorted"}
KERNELS_THAT_REFUSE |= {"cross_entropy", "embedding_bag"}
KERNELS_THAT_REFUSE |= {"index", "index_put", "take_along_axis", "resize", "resize_as"}
# The shapes of their results depend on data, or can.
DYNAMIC = {op for op in OPERATORS if "dynamic_shape" in op.tags} | {kr.ops.repeat}
UNTRACEABLE = {kr.ops.resize_, kr.ops.resize_as_, kr.ops.set_}
GOOD_CALLS = 12
MAX_SEEDS = 3000
ERRORS = (ValueError, TypeError, IndexError, OverflowError, NotImplementedError, ZeroDivisionError)
ERRORS += (BufferError,)  # Imported memory cannot grow.


def outcome(call, sample, with_data):
    """All that a caller can see afterwards: of the results, and of the arguments."""
    try:
        result = call(*sample.args)
    except ERRORS as error:
        return type(error), str(error)
    results = list(result) if isinstance(result, (list, tuple)) else [result]
    return [describe(x, sample, with_data) for x in results + sample.tensors]


def describe(x, sample, with_data):
    if not isinstance(x, kr.Tensor):
        return repr(x)
    layout = x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.readonly
    aliasing = [(x is other, kr.shares_storage(x, other)) for other in sample.tensors]
    return layout, aliasing, repr(x.tolist()) if with_data else None


def seeds(op):
    """Yields seeds until enough have given good calls. Bad calls thin out, to keep it quick."""
    good = 0
    for seed in range(MAX_SEEDS):
        worked = isinstance(outcome(caller(op), Sample(op, seed), False), list)
        good += worked
        if worked or seed < 3 * GOOD_CALLS:
            yield seed
        if good == GOOD_CALLS:
            return
    pytest.fail(f"only {good} of {MAX_SEEDS} calls were good")


def caller(op):
    if op.name == "read_data":  # Through tolist(): a trace refuses to use its result as a tensor.
        return lambda x: repr(x.tolist())
    return lambda *args: op(*args)


def depends_on_data(op, eager):
    """Whether a kernel, and not the rule, refused the call."""
    return isinstance(eager, tuple) and op.name.split(".")[0].rstrip("_") in KERNELS_THAT_REFUSE


@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.name)
def test_fake_mode_gives_eagers_metadata(op):
    for seed in seeds(op):
        eager = outcome(caller(op), Sample(op, seed), with_data=False)
        sample = Sample(op, seed)
        with kr.fake_mode() as mode:
            if "literal" not in op.tags:
                sample.args = [twins(mode, arg) for arg in sample.args]
                sample.tensors = twins(mode, sample.tensors)
            try:
                fake = outcome(caller(op), sample, with_data=False)
            except kr.DataDependentError:
                reads = "Tensor" not in op.schema.split("->")[1] or "reads_data" in op.tags
                assert reads or op in DYNAMIC
                continue
        if not (depends_on_data(op, eager) and isinstance(fake, list)):
            assert fake == eager, f"seed {seed}: {Sample(op, seed).args}"


def twins(mode, arg):
    if isinstance(arg, list):
        return [twins(mode, item) for item in arg]
    return mode.from_tensor(arg) if isinstance(arg, kr.Tensor) else arg


@pytest.mark.parametrize("mode", ["fake", "real"])
@pytest.mark.parametrize("op", OPERATORS, ids=lambda op: op.name)
def test_a_replay_on_fresh_data_gives_eagers_answer(op, mode):
    reads = "reads_data" in op.tags or op.schema.endswith("bool") or op in DYNAMIC
    if op in UNTRACEABLE:
        pytest.skip("a trace refuses it")
    if "literal" in op.tags or (reads and mode == "fake"):
        pytest.skip("its operand is a constant, or has to be real")
    # Fresh memory may hold anything, and a read is right only for the data that it saw.
    with_data = not op.name.startswith("empty")
    data_seed = 0 if reads else 1
    replays = 0
    for seed in seeds(op):
        try:
            graph = kr.make_graph(caller(op), mode)(*Sample(op, seed).args)
        except ERRORS as error:
            assert (type(error), str(error)) == outcome(caller(op), Sample(op, seed), False)
            continue
        eager = outcome(caller(op), Sample(op, seed, data_seed), with_data)
        replayed = outcome(graph, Sample(op, seed, data_seed), with_data)
        if not (depends_on_data(op, eager) and replayed[0] == eager[0]):
            assert replayed == eager, f"seed {seed}: {graph}"
        replays += 1
    assert replays >= GOOD_CALLS
