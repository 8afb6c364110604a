"""NumPy's functions and ufuncs on tensors. It passes with NumPy 1.23 too."""

import io

import numpy as np
import pytest
from support import output_of

import keyrail as kr

RNG = np.random.default_rng(0)
ARRAYS = {
    "a": RNG.uniform(0.1, 0.9, (3, 4)),
    "b": RNG.uniform(0.1, 0.9, (3, 4)),
    "v": RNG.uniform(0.1, 0.9, 4),
    "s": RNG.uniform(0.1, 0.9, (3, 3)) + np.eye(3),
    "i": RNG.integers(0, 4, (3, 4)),
    "m": RNG.random((3, 4)) < 0.6,
    "n": np.array([2, np.nan, 1, 2, np.nan, np.inf]),
}
IS_NUMPY_2 = not np.__version__.startswith("1.")

# One program a line. Those that write give what they wrote to as the last of their results.
SMOOTH = """
np.exp(a), np.add(a, 2), np.subtract(2, a), np.power(a, b), np.arctan2(a, v), np.fabs(-a)
np.divmod(a, b), np.matmul(s, a), np.reciprocal(a), np.multiply.outer(v, a)
np.add(a, b, out=a * 0), np.add(v, 1, out=a * 0), np.matmul(s, a, out=a * 0)
np.multiply(c := a * 1, c, out=c), np.multiply(c := b * 1, c, out=c, where=m)
np.log(a - 0.5, out=a * 2, where=a > 0.5), np.divide(a, i, out=a * 0, where=i != 0)
np.add.reduce(a), np.add.reduce(a, (0, 1), keepdims=True), np.maximum.reduce(a, 1, initial=0.8)
np.logaddexp.reduce(a), np.hypot.reduce(a, None), np.logaddexp.reduce(a, 1, keepdims=True)
np.add.accumulate(a), np.multiply.accumulate(a, 1), np.maximum.accumulate(a, 1)
np.add.at(c := v * 1, i, a), np.subtract.at(c, [0, 0, -1], 2), c
np.maximum.at(c := a * 1, (i % 3, i), b), np.multiply.at(c, np.s_[:, [1, 1]], s[:, :2]), c
np.sum(a), np.sum(a, 0, None, None, True), np.sum(a, where=m, initial=2), np.sum(a=a, axis=1)
np.prod(a, 1, where=m), np.max(a, 1), np.amin(a), np.min(a, 0, where=m, initial=0.7)
np.sum(a, 0, out=v * 0), np.mean(a, 0, out=v * 0), np.mean(a, where=m), np.mean(a, axis=(0, 1))
np.var(a), np.std(a, 1, ddof=1), np.var(a, where=m, ddof=1), np.std(a, where=m, keepdims=True)
np.cumsum(a), np.cumprod(a, 1), np.diff(a, 2), np.diff(a, prepend=0), np.trace(a, 1)
np.dot(s, a), np.dot(a, v, out=s[0] * 0), np.outer(v, a), np.tensordot(a, b), np.cross(s, s.T)
np.einsum("ij,kj", a, b, optimize=True), np.einsum(a, [0, 1], v, [1], [0]), np.einsum(a, [1, 0])
np.reshape(a, -1), np.reshape(a, (2, 6), order="F"), np.ravel(a, "F"), np.transpose(a), np.copy(a)
np.swapaxes(a, 0, 1), np.moveaxis(a, 0, -1), np.squeeze(np.expand_dims(a, 1)), np.flip(a, 0)
np.broadcast_to(v, (2, 4)), np.broadcast_arrays(a, v)
np.concatenate([a, b], 1), np.concatenate((a, v), None), np.stack([a, b], -1), np.split(a, 2, 1)
np.vstack([a, [1, 2, 3, 4]]), np.hstack([a, s]), np.stack(a), np.concatenate([v], out=v * 0)
np.tile(v, reps=2), np.repeat(a, 2, 0), np.roll(a, 1), np.pad(a, 1), np.pad(v, (1, 2), "reflect")
np.tril(a, 1), np.triu(a), np.diag(v), np.diagonal(a, 1), np.real(a), np.meshgrid(v, s[0])
np.meshgrid(v, s[0], sparse=True), np.linspace(v[0], v[1], 3), np.linspace(v, 2, 3, False, True)
np.where(m, a, 0), np.where(i, a, b), np.clip(a, 0.3, None), np.clip(a, v / 2, v, out=a * 0)
np.take(a, [1, 5]), np.take(v, i + 3, mode="wrap"), np.take(a, i, 0, mode="clip"), np.sort(a)
np.take_along_axis(a, i, 1), np.sort(a, 0, "stable"), np.nan_to_num(a), np.full_like(a, v[0])
np.linalg.norm(a), np.linalg.norm(a, 1, 0), np.linalg.norm(a, np.inf), np.linalg.det(s)
np.linalg.inv(s), np.linalg.solve(s, a), np.linalg.slogdet(s), np.linalg.matrix_power(s, 3)
np.copyto(c := a * 1, v, where=m), np.put(c, [0, -1, 5], v[:2]), np.fill_diagonal(c, v[3]), c
np.put(c := (a * 1).T, [1, 20], v, "clip"), np.putmask(c, m.T, v), c
np.put_along_axis(c := a * 1, i[:, :1], s[:, :1], 1), c
"""
OTHERS = """
np.less(a, b, dtype=bool), np.invert(i), np.rint(a * 9), np.rint(i), np.reciprocal(i + 1)
np.add(i, 1, dtype="f4"), np.add(a, 1, dtype=int, casting="unsafe"), np.sqrt(i, dtype=np.float32)
np.add(a, 1, out=i * 0, casting="unsafe"), np.divmod(i, 3, out=(i * 0, i * 0)), np.isnan(n)
np.logical_and.reduce(i), np.bitwise_xor.reduce(i, 1), np.logical_xor.accumulate(i)
np.add.reduce(m), np.var(v, ddof=4), np.reshape(a, np.array([6, 2]), order="F")
np.all(i, 0), np.any(m, where=~m), np.argmax(a), np.argmin(a, 1), np.count_nonzero(i, 0)
np.sum(i, dtype="i1"), np.mean(i), np.max(i, 1, where=m, initial=-1), np.max(a[:0], 0, initial=3)
np.argsort(a), np.searchsorted(np.sort(v), a, "right"), np.isin(i, [1, 2], invert=True)
np.nonzero(i), np.where(m), np.argwhere(m), np.round(a, 1), np.around(a), np.clip(i, 0.5, 1.5)
np.unique(i), np.unique(n), np.unique(n, True, True, True), np.unique(i, return_inverse=True)
np.isclose(a, b, atol=0.2), np.nan_to_num(n, posinf=9), np.nan_to_num(c := n * 1, copy=False), c
np.zeros_like(a), np.ones_like(a, int, shape=2), np.full_like(i, 2.5), np.empty_like(a, shape=0)
np.zeros(2, like=a), np.arange(3, like=a), np.eye(2, 3, like=a), np.array([1, 2], "f4", like=a)
np.linalg.cholesky(s @ s.T), np.linalg.eigvalsh(s), np.linalg.eigvalsh(s, "U"), np.linalg.eigh(s)[0]
np.linalg.svd(a, compute_uv=False), np.linalg.svd(s, hermitian=True)[1], abs(np.linalg.qr(a, "r"))
np.linalg.pinv(a), np.linalg.pinv(a, 0.5), np.linalg.matrix_rank(a), np.linalg.matrix_rank(a, 1)
np.linalg.eigvals(s + s.T).sum(), np.linalg.eig(s + s.T)[0].sum(), np.linalg.solve(s, s[0])
np.fft.fft(a), np.fft.irfft(a, 5, 0, "ortho"), np.fft.rfft2(a), np.fft.ifftn(a), np.fft.hfft(v)
np.fft.fftshift(a, 1), np.fft.ifft2(a, axes=(1, 0)), np.imag(np.fft.rfft(v))
"""
SINCE_NUMPY_2 = """
np.vecdot(a, v), np.unstack(a, axis=1), np.astype(a, "f4"), np.clip(a, max=0.5), np.concat([v, v])
np.cumulative_sum(v, include_initial=True), np.var(a, correction=1, mean=a.mean())
np.unique_all(i)[0].sum(), np.linalg.svdvals(a)
np.linalg.vector_norm(a, ord=1), np.linalg.matrix_norm(a), np.linalg.outer(v, v), np.linalg.trace(s)
np.stack([a, b], dtype="f4"), np.fft.fft(v, out=v * 0j), np.matrix_transpose(a)
"""
PROGRAMS = (SMOOTH + OTHERS + SINCE_NUMPY_2 * IS_NUMPY_2).replace("\n\n", "\n").strip().split("\n")


def leaves(value):
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in leaves(item)]
    return [] if value is None else [value]


def run(program, operands):
    return leaves(eval(f"({program})", {"np": np, **operands}))


def tensors_on(device):
    return {name: kr.array(array, device=device) for name, array in ARRAYS.items()}


def assert_like_numpy(program, results, device="cpu"):
    wanted = run(program, {name: array.copy() for name, array in ARRAYS.items()})
    for i, (ours, theirs) in enumerate(zip(results, map(np.asarray, wanted), strict=True)):
        assert type(ours) is kr.Tensor and ours.device == device, i
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), i
        np.testing.assert_allclose(ours.numpy(), theirs, 1e-6, 1e-9, err_msg=f"result {i}")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("device", ["cpu", "mtia"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_numpy_runs_our_operators_with_its_own_meaning(program, device):
    assert_like_numpy(program, run(program, tensors_on(device)), device)


@pytest.mark.parametrize("program", SMOOTH.strip().split("\n"))
def test_a_graph_holds_them(program):
    graph = kr.make_graph(kr.functionalize(lambda operands: run(program, operands)), "fake")
    other = {name: kr.zeros_like(x) for name, x in tensors_on("cpu").items()}
    assert_like_numpy(program, graph(other)(tensors_on("cpu")))


@pytest.mark.parametrize("program", SMOOTH.strip().split("\n"))
def test_gradients_pass_through_them(program):
    def loss(operands, scale):
        scaled = {k: x * scale if x.dtype.kind == "f" else x for k, x in operands.items()}
        return sum((result**2).sum() for result in run(program, scaled))

    slope = (loss(ARRAYS, 1 + 1e-6) - loss(ARRAYS, 1 - 1e-6)) / 2e-6
    assert kr.grad(loss, 1)(tensors_on("cpu"), 1.0).item() == pytest.approx(slope, rel=1e-5)


def test_every_function_that_both_have_is_covered():
    from keyrail._numpy.dispatch import ADAPTERS, ufuncs

    for prefix, theirs, ours in [
        ("", np, kr),
        ("linalg.", np.linalg, kr.linalg),
        ("fft.", np.fft, kr.fft),
    ]:
        for function in (getattr(theirs, name, None) for name in ours.__all__):
            if isinstance(function, np.ufunc):
                assert ufuncs.function_for(function), function
            elif hasattr(function, "_implementation"):
                assert prefix + function.__name__ in ADAPTERS


def test_questions_need_no_data():
    with kr.fake_mode():
        x = kr.ones((2, 3), kr.float32, device="mtia")
        assert (np.shape(x), np.ndim(x), np.size(x), np.size(x, -1)) == ((2, 3), 2, 6, 3)
        assert (np.result_type(x), np.can_cast(x, "f2")) == (np.float32, False)
        assert np.isrealobj(x) and np.iscomplexobj(x * 1j)


def test_comparisons_give_a_bool():
    x = kr.asarray([1, np.nan], device="mtia")
    assert np.allclose(x, x, equal_nan=True) is True
    assert np.allclose(x, x) is np.array_equal(x, x) is False


def test_an_array_on_the_left_gives_a_tensor():
    array, x = np.full(2, 3.0), kr.ones(2).requires_grad_()
    for _ in range(2):  # The second time takes a short cut.
        for result in (array + x, array @ x, array < x, np.float32(2) * x, divmod(array, x)[1]):
            assert type(result) is kr.Tensor
        assert np.add(np.ma.masked_equal([1, 2], 2), x.detach()).tolist() == [2, None]
        assert np.add(np.ones(2, np.longdouble), x.detach()).tolist() == [2, 2]


@pytest.mark.parametrize("device", ["cpu", "mtia"])
def test_an_array_can_be_written_to(device):
    total = alias = np.zeros(2)
    x = kr.asarray([1.0, 2.0], device=device)
    alias += x
    alias *= x
    assert alias is total and total.tolist() == [1, 4]
    assert np.cumsum(x, out=total) is total and total.tolist() == [1, 3]
    np.copyto(total, x, where=[False, True])
    np.add.at(total, [0, 0], x)
    assert total.tolist() == [4, 2]
    x.requires_grad_()
    for write in (
        total.__iadd__,
        lambda x: np.copyto(total, x),
        lambda x: np.cumsum(x, 0, None, total),
    ):
        with pytest.raises(TypeError, match="lose the gradient"):
            write(x)
    assert total.tolist() == [4, 2]


LACKING = {
    "function": np.median,
    "ufunc": np.cbrt,
    "method": np.subtract.reduce,
    "argument": lambda x: np.pad(x, 1, "mean"),
    "keyword": lambda x: np.unique(x, axis=0),
    "in a list": lambda x: np.dstack([x, x]),
    "by keyword": lambda x: np.average([1, 2, 3], weights=x),
}


@pytest.mark.parametrize("function", LACKING.values(), ids=LACKING)
def test_numpy_computes_what_we_lack_unless_that_loses_something(function):
    array = np.array([3.0, 1.0, 2.0])
    result = function(kr.asarray(array))
    assert isinstance(result, (np.ndarray, np.generic)) and np.all(result == function(array))
    w = kr.array(array).requires_grad_()
    with pytest.raises(TypeError, match="lose the gradient"):
        function(w * 1)
    with kr.no_grad():
        assert np.all(function(w) == result)
    with pytest.raises(TypeError, match="mtia"):
        function(kr.asarray(array, device="mtia"))
    with pytest.raises((TypeError, kr.DataDependentError)):
        kr.make_graph(function)(kr.asarray(array))


def test_a_result_with_no_gradient_loses_none():
    def f(x):
        np.save(io.BytesIO(), x)
        return x[np.argpartition(x, 1)[0]] * np.digitize(x, [0, 1.5]).sum()

    assert kr.grad(f)(kr.asarray([2.0, 1.0])).tolist() == [0, 3]
    np.testing.assert_allclose((kr.ones(2).requires_grad_() * 2).detach(), [2, 2])


WRITES = {
    "out": lambda x: np.exp(x, out=x),
    "out of a ufunc that we lack": lambda x: np.cbrt(x, out=x),
    "out by position": lambda x: np.nancumsum(np.ones((2, 2)), 0, None, x),
    "at": lambda x: np.negative.at(x, 0),
    "copyto": lambda x: np.copyto(x, 2),
    "place": lambda x: np.place(x, np.eye(2), [5]),
    "put": lambda x: np.put(x, 0, 2),
    "fill_diagonal": lambda x: np.fill_diagonal(x, 2, wrap=True),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_numpy_writes_as_an_operator_does(write):
    array, x, w = np.full((2, 2), 8.0), kr.full((2, 2), 8.0), kr.ones((2, 2)).requires_grad_()
    loss = (w * x).sum()
    assert write(x) is (None if write(array) is None else x)
    np.testing.assert_allclose(x, array)
    with pytest.raises(RuntimeError, match="in-place operation"):
        loss.backward()
    with pytest.raises((RuntimeError, TypeError), match="gradient"):
        write(w)
    with pytest.raises(ValueError, match="read-only"):
        write(kr.broadcast_to(x, (2, 2)))


@pytest.mark.parametrize("device", ["cpu", "mtia"])
def test_errors_are_those_that_numpys_callers_catch(device):
    x = kr.zeros((2, 2), device=device)
    with pytest.raises(np.linalg.LinAlgError):
        np.linalg.inv(x)
    with pytest.raises(ValueError, match="shape"):
        np.add(x, kr.ones(3, device=device))
    with pytest.raises(TypeError, match="float64"):
        np.add(x, 1, out=x.astype(int))


@pytest.mark.parametrize(("function", "shape"), [(np.atleast_1d, (1,)), (np.atleast_2d, (1, 1))])
def test_atleast_gives_an_array_if_that_loses_nothing(function, shape):
    x = kr.zeros(())
    function(x)[0] = 2
    assert float(x) == 2
    assert [(type(a), a.shape) for a in function(x, 1)] == [(np.ndarray, shape)] * 2

    with kr.fake_mode():
        fake = function(x)
    others = (x.to("mtia"), x.astype(kr.bfloat16), x.copy().requires_grad_(), fake)
    for made in (*map(function, others), *function(x, [others[2]])):
        assert (type(made), made.shape) == (kr.Tensor, shape)
    assert kr.grad(lambda y: function(y * y).sum())(x).tolist() == 4
    for wrap in (lambda f: f, kr.functionalize):
        graph = kr.make_graph(wrap(lambda y: function(y) * function(x)), "real")(x + 1)
        assert kr.grad(lambda y, graph=graph: graph(y).sum())(x + 2).tolist() == 2


@pytest.mark.parametrize("device", ["cpu", "mtia"])
def test_a_result_has_what_callers_ask_of_an_array(device):
    array = np.arange(6).reshape(2, 3) * np.complex64(1 + 2j)
    expected, made = np.negative(array).T, np.negative(kr.asarray(array, device=device)).T
    assert (made.dtype.type, made.dtype.char) == (expected.dtype.type, expected.dtype.char)
    assert made.tobytes() == expected.tobytes()
    assert made.conjugate().tolist() == expected.conjugate().tolist()
    assert made.trace(-1).tolist() == expected.trace(-1)
    assert made.fill(3) is expected.fill(3)
    assert made.tolist() == expected.tolist()


def test_numpy_is_not_imported_unasked():
    program = """
        import copy, pickle, sys
        import keyrail as kr
        pickle.loads(pickle.dumps(copy.deepcopy(kr.ones(2) + 1), 5))
        print("numpy" in sys.modules)
    """
    assert output_of(program) == "False"
