"""float8 as storage, under every mode. tests/peers has its conversions against ml_dtypes'."""

import copy
import pickle
from itertools import islice

import numpy as np
import pytest
from tests.ops.checks import KeyrailOperands, check_each
from tests.ops.samples import SPECS

import keyrail as kr

E4M3, E5M2 = kr.float8_e4m3fn, kr.float8_e5m2
each_float8 = pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
each_device = pytest.mark.parametrize("device", ["cpu", "mtia"])


def every_value(dtype, device="cpu"):
    return kr.arange(256, dtype=kr.uint8, device=device).reshape(16, 16).view(dtype)


def bits(x):
    return x.view(kr.uint8).tolist()


def written(x):
    x = x.copy()
    x[::2, 3] = x[1::2, 5]
    x[kr.asarray([15, 0], device=x.device)] = x[7]
    return x


MOVES = {
    "copy": lambda x: x.T.copy(),
    "slice": lambda x: x[::-1, 3::2].contiguous(),
    "index": lambda x: x[kr.asarray([7, -1, 7], device=x.device)],
    "points": lambda x: x[(kr.arange(16, device=x.device),) * 2],
    "mask": lambda x: x[x.view(kr.uint8) % 3 != 0],
    "embedding": lambda x: kr.nn.embedding(kr.asarray([[15], [7]], device=x.device), x),
    "concat": lambda x: kr.concat([x, x.T], axis=1),
    "stack": lambda x: kr.stack([x, x]),
    "roll": lambda x: kr.roll(kr.tile(x, (1, 2)), 3),
    "tril": kr.tril,
    "pad": lambda x: kr.pad(kr.pad(x, 1), 2, mode="reflect"),
    "where": lambda x: kr.where(x.view(kr.uint8) > 100, x, x.T),
    "write": written,
}


@each_float8
@each_device
@pytest.mark.parametrize("name", MOVES)
def test_moves_keep_every_bit(name, device, dtype):
    result = MOVES[name](every_value(dtype, device))
    assert result.dtype == dtype
    assert bits(result) == MOVES[name](every_value(kr.uint8)).tolist()


@pytest.mark.parametrize("name", MOVES.keys() - {"mask"})
def test_moves_under_modes(name):
    move, x = MOVES[name], every_value(E5M2)
    expected = move(x)
    with kr.FakeMode():
        fake = move(kr.empty((16, 16), E5M2))
    assert (fake.shape, fake.dtype) == (expected.shape, E5M2)
    for function in move, kr.functionalize(move):
        graph = kr.make_graph(function)(x)
        assert bits(graph(x)) == bits(graph.optimize()(x)) == bits(expected)


@each_float8
def test_pickles_and_graph_files(dtype, tmp_path):
    x = every_value(dtype).T
    for twin in pickle.loads(pickle.dumps(x)), copy.deepcopy(x):
        assert (twin.dtype, bits(twin)) == (dtype, bits(x))
    y = kr.ones((1, 16), kr.float32)
    graph = kr.make_graph(lambda y: kr.concat([x, (y * 3).astype(dtype)]))(y)
    graph.save(tmp_path / "graph.krg")
    assert bits(kr.load_graph(tmp_path / "graph.krg")(y)) == bits(graph(y))


def test_freezing_leaves_a_weight_narrow():
    weight, x = kr.ones((4, 4), E4M3), kr.ones((1, 4), kr.float32)
    graph = kr.make_graph(lambda x: x @ weight.astype(kr.float32))(x).optimize(freeze=True)
    assert "cast" in [node.op.name for node in graph.nodes]
    assert graph(x).tolist() == [[4] * 4]


def test_numbers_and_text():
    x = kr.asarray([1.1, -448, 465, 2**-9], E4M3)
    assert repr(x[:3]) == "Tensor([   1.125, -448.   ,      nan], dtype=float8_e4m3fn)"
    assert (x[3].item(), float(x[1]), int(x[1]), bool(x[3])) == (2**-9, -448, -448, True)
    assert kr.full(2, 61440, dtype=E5M2).tolist() == [kr.inf] * 2
    assert kr.eye(2, dtype=E5M2).tolist() == [[1, 0], [0, 1]]


@each_float8
def test_limits(dtype):
    info, values = kr.finfo(dtype), every_value(dtype).astype(kr.float64).numpy().ravel()
    positive = values[np.isfinite(values) & (values > 0)]
    assert (info.max, info.min, info.bits) == (positive[-1], -positive[-1], 8)
    assert (info.smallest_subnormal, info.eps) == (positive[0], positive[positive > 1][0] - 1)
    assert info.smallest_normal == positive[0] / info.eps


@each_float8
@pytest.mark.parametrize(
    "other", ["bool", "int8", "int16", "int64", "float16", "bfloat16", "float64", "c8"]
)
def test_promotion(dtype, other):
    """The narrowest dtype that holds both, in Python and in the operators."""
    wider = {"bool": dtype, "int8": kr.float16, "int16": kr.float32, "int64": kr.float64}
    joined = kr.concat([kr.ones(1, dtype), kr.ones(1, other)])
    assert joined.dtype == kr.result_type(dtype, other) == wider.get(other, other)
    assert kr.result_type(E4M3, E5M2) == kr.concat([kr.ones(1, E4M3), kr.ones(1, E5M2)]).dtype


@each_float8
@each_device
def test_tests_of_values(device, dtype):
    x = every_value(dtype, device)
    wide = x.astype(kr.float32)
    for test in kr.isnan, kr.isinf, kr.isfinite, lambda x: x == x.T, lambda x: x != 2:
        assert test(x).tolist() == test(wide).tolist()


def test_arithmetic_is_refused_eagerly_and_under_fake_mode():
    def refuse_all():
        x = kr.ones((2, 2), E4M3)
        for call in lambda: x + 1, lambda: x @ x, lambda: x < 1e3, x.sum, lambda: x.add_(1):
            with pytest.raises(TypeError, match="float8_e4m3fn is not supported; convert it"):
                call()

    refuse_all()
    with kr.FakeMode():
        refuse_all()


class NarrowedOperands(KeyrailOperands):
    """The sample's float32 arrays, rounded to float8 and then held in `dtype`."""

    def __init__(self, sample, dtype):
        self.dtype = dtype
        super().__init__(sample)

    def view(self, buffer, *region):
        if buffer.dtype != np.float32:
            return super().view(buffer, *region)
        return kr.asarray(buffer).astype(E4M3).astype(self.dtype).as_strided(*region)


# Their results are unspecified, or depend on the bytes.
_UNCOMPARABLE = ("empty", "empty_like", "resize_", "resize_as_", "view_dtype", "view_bytes")


@pytest.mark.parametrize("name", [name for name in SPECS if name not in _UNCOMPARABLE])
def test_every_operator_refuses_or_is_right(name):
    def run(sample, dtype):
        operands = NarrowedOperands(sample, dtype)
        results = kr.ops[name](*operands.args, **operands.kwargs)
        return results if isinstance(results, list | tuple) else [results]

    def check(sample):
        try:
            actual = run(sample, E4M3)
        except TypeError as error:
            assert "float8_e4m3fn" in str(error)
            return True
        for ours, wide in zip(actual, run(sample, kr.float32), strict=True):
            if isinstance(ours, kr.Tensor):
                ours, wide = (x.astype(ours.dtype).astype("c16").numpy() for x in (ours, wide))
            np.testing.assert_array_equal(ours, wide)
        return True

    def suits(sample):
        arrays = [x for arg in sample.args for x in (arg if type(arg) is list else [arg])]
        dtypes = {x.dtype.name for x in arrays if isinstance(x, np.ndarray)}
        if sample.error or "float32" not in dtypes or dtypes - {"float32", "bool", "int64"}:
            return False
        try:
            run(sample, kr.float32)
        except Exception:
            return False
        return True

    samples = list(islice(filter(suits, SPECS[name].samples()), 8))
    if not samples:
        pytest.skip("it has no sample in float32")
    check_each(name, samples, check)


@each_float8
@each_device
@pytest.mark.parametrize(("m", "k", "n"), [(1, 300, 200), (3, 4100, 21), (70, 130, 90)])
def test_scaled_matmul(m, k, n, device, dtype):
    rng = np.random.default_rng(m)
    x, w = (kr.asarray(rng.normal(0, 40, (rows, k))).astype(dtype) for rows in (m, n))
    factors = [rng.uniform(0.5, 2, shape).astype("f4") for shape in [(m, 1), (n,), (n,)]]
    product = x.astype(kr.float64).numpy() @ w.astype(kr.float64).numpy().T
    expected = product * factors[0] * factors[1] + factors[2]
    operands = [kr.asarray(each, device=device) for each in (x, w, *factors)]
    operands[1] = operands[1].T
    actual = kr.scaled_matmul(*operands)
    assert actual.dtype == kr.float32
    np.testing.assert_allclose(actual.numpy(), expected, 1e-5, 1e-6 * abs(expected).max())
    with kr.autocast():
        assert kr.scaled_matmul(*operands).tolist() == actual.tolist()
    assert kr.scaled_matmul(*operands, kr.bfloat16).tolist() == actual.astype(kr.bfloat16).tolist()


def test_gradients_reach_the_wide_operands():
    w = kr.asarray([[1, 2], [4, 8]], E4M3)
    x, scale = kr.asarray([[1, 3]], kr.float32), kr.asarray([0.5, 2], kr.float32)
    one = kr.ones((), kr.float32)
    by_x, by_scale = kr.grad(lambda x, s: kr.scaled_matmul(x, w, one, s).sum(), (0, 1))(x, scale)
    assert (by_x.tolist(), by_scale.tolist()) == ([[4.5, 18]], [13, 26])


@each_float8
def test_a_gradient_is_never_rounded_to_float8(dtype):
    """It would be 0 here, in either type."""
    x, w = kr.asarray([[1.1, 3]], kr.float32), kr.ones((2, 2), dtype)
    one, small = kr.ones((), kr.float32), kr.full((), 2**-20, dtype=kr.float32)

    def rounded(x):
        return x.astype(dtype).astype(x.dtype)

    for loss in (
        lambda x: (rounded(x) * small).sum(),
        lambda x: kr.scaled_matmul(x.astype(dtype), w, small, one).sum(),
    ):
        with pytest.raises(TypeError, match=f"cannot pass through a tensor of dtype {dtype}"):
            kr.grad(loss)(x)
    straight_through = kr.grad(lambda x: ((x + (rounded(x) - x).detach()) * small).sum())
    assert straight_through(x).tolist() == [[2**-20] * 2]


@pytest.mark.parametrize("function", [np.sum, np.mean, np.average, np.cbrt, np.add.reduce])
def test_numpy_does_not_compute_in_float8(function):
    with pytest.raises(TypeError, match=r"float8_e4m3fn.*; convert it first"):
        function(kr.full(2, 448, dtype=E4M3))
