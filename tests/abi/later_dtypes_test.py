"""Plugins for the first ABI are never handed a float8 type, and programs that use one still run."""

from contextlib import contextmanager

import pytest

import keyrail as kr

witness = kr.ops.witness
FLOAT16 = 10
FIRST_LATER = 16

each_float8 = pytest.mark.parametrize("dtype", [kr.float8_e4m3fn, kr.float8_e5m2], ids=str)


@pytest.fixture(autouse=True)
def _sees_no_later_dtype():
    witness.seen()
    yield
    assert witness.seen() >> FIRST_LATER == 0


@contextmanager
def watching():
    witness.switch_mode(True)
    try:
        yield
    finally:
        witness.switch_mode(False)


def example(device):
    return kr.asarray([[1.0, -2.0, 0.5], [4.0, 0.0, 6.0]], kr.float32, device=device)


def program(x, dtype):
    narrow = x.astype(dtype)
    rows = kr.asarray([1, 1, 0], device=x.device)
    one = kr.ones((), kr.float32, device=x.device)
    written = kr.zeros((3, 2), dtype, device=x.device)
    written[:, 1] = narrow[0]
    written[0].copy_(kr.ones(2, dtype, device="cpu"))
    results = [
        kr.concat([narrow.T, written]),
        kr.concat([narrow, x]),
        kr.stack([narrow, narrow]),
        kr.take(narrow, rows, axis=0),
        kr.where(narrow == narrow[0], narrow, 3.0),
        x == narrow,
        kr.isinf(narrow),
        kr.scaled_matmul(narrow, narrow.T, one, one),
    ]
    return [result.astype(kr.float32) for result in results]


def values(tensors):
    return [x.tolist() for x in tensors]


@each_float8
@pytest.mark.parametrize("device", ["cpu", "witness", "first"])
def test_a_program_runs_by_the_fallback(device, dtype):
    expected = values(program(example(device), kr.float16))
    assert witness.seen() >> FLOAT16 & 1
    assert values(program(example(device), dtype)) == expected


@each_float8
def test_the_error_without_a_fallback_names_the_dtype(dtype):
    x = example("witness")
    with kr.no_fallback(), pytest.raises(kr.DeviceError, match=f"no kernel for {dtype}"):
        x.astype(dtype)


@each_float8
@pytest.mark.parametrize("device", ["witness", "first"])
def test_a_compiler_sees_bytes(device, dtype):
    x = example(device)
    held = x.astype(dtype)

    def function(x):
        return [*program(x, dtype), held.astype(kr.float32)]

    graph = kr.make_graph(function)(x)
    assert values(graph(x)) == values(graph.optimize()(x)) == values(function(x))


@each_float8
def test_a_mode_refuses_what_it_would_miss(dtype):
    x, narrow = example("cpu"), example("cpu").astype(dtype)
    calls = [
        lambda: x.astype(dtype),
        lambda: narrow.astype(kr.float32),
        lambda: narrow[1:],
        lambda: kr.zeros(2, dtype),
        lambda: kr.concat([x, narrow]),
        lambda: x.copy_(narrow),
        lambda: kr.add(x, x, out=narrow),
    ]
    with watching():
        for call in calls:
            with pytest.raises(TypeError, match=f"mode 'witness' was compiled before .*{dtype}"):
                call()
        kr.exp(kr.ones(2, kr.float16))
    assert witness.seen() == 1 << FLOAT16
    assert narrow.tolist() == x.tolist() == example("cpu").tolist()


@pytest.mark.parametrize("has_rule", [False, True])
def test_a_result_that_no_argument_foretells_is_withheld(has_rule):
    op = kr.library.define(f"later::narrow{has_rule:d}(Tensor x) -> Tensor")
    kr.library.impl(op, "cpu", lambda x: x.astype(kr.float8_e5m2))
    if has_rule:
        kr.library.impl(op, "shape", lambda x: kr.empty(x.shape, kr.float8_e5m2))
        witness.add_late_kernel(op)
    x = example("cpu")
    assert op(x).tolist() == x.tolist()
    with watching(), pytest.raises(TypeError, match="mode 'witness' was compiled before"):
        op(x)
    with pytest.raises(TypeError, match="since the operator was compiled before"):
        witness.apply(op, x)


def test_a_kernel_below_a_mode_may_use_float8_inside():
    op = kr.library.define("later::rounded(Tensor x) -> Tensor")
    kr.library.impl(op, "cpu", lambda x: x.astype(kr.float8_e5m2).astype(x.dtype))
    x = kr.full(2, 1.1)
    with watching():
        rounded = op(x)
    assert rounded.tolist() == witness.apply(op, x).tolist() == [1, 1]


@each_float8
def test_a_kernel_that_is_registered_later_is_passed_over(dtype):
    witness.add_late_kernel(kr.ops.isnan)
    kr.isnan(kr.ones(2, kr.float16))
    assert witness.seen() >> FLOAT16 & 1
    assert kr.isnan(kr.asarray([kr.nan, 1], dtype)).tolist() == [True, False]


@each_float8
def test_its_own_operators_refuse(dtype):
    x = kr.ones(2, dtype)
    assert witness.twice(kr.ones(2)).shape == (4,)
    calls = [
        lambda: witness.twice(x),
        lambda: witness.ruled(x),
        lambda: witness.ruled(kr.ones(2), dtype),
        lambda: witness.service([1, [x]]),
        lambda: kr.ops["first::above"](x.to("first")),
    ]
    for call in calls:
        with pytest.raises(TypeError, match=f"{dtype} is not supported, since the operator was"):
            call()


@each_float8
def test_a_device_is_not_asked_for_its_rate(dtype):
    assert kr.ops.estimate.rates("witness", kr.float16)[1] == 2e9
    assert kr.ops.estimate.rates("witness", dtype)[1] != 2e9
