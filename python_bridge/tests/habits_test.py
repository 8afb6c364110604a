"""What users of NumPy and PyTorch type without thinking either works, or says what to do."""

import numpy as np
import pytest

import keyrail as kr

INF, NAN = float("inf"), float("nan")
ARRAYS = {
    "scalar": np.array(2.0),
    "vector": np.array([3.0, 1.0, 2.0], np.float32),
    "matrix": np.array([[4, 0, 4], [1, 7, 0]]),
    "cube": np.arange(18.0).reshape(2, 3, 3)[:, ::-1],
    "odd": np.array([NAN, INF, -INF, 0, 1], np.float32),
}
CALLS = [
    "xp.sort(matrix, axis=None), xp.sort(scalar, None), xp.sort(matrix, 0)",
    "xp.argsort(cube, axis=None), cube.argsort(None), vector.argsort()",
    "*xp.where(matrix), *xp.where(vector > 1), xp.where(matrix > 1, matrix, -1)",
    "xp.linspace(vector, 7, 4), xp.linspace(0.1, matrix, 3, endpoint=False)",
    "xp.linspace(vector, matrix, 1), xp.linspace(vector, vector, 0), xp.linspace([1j, 0], 2, 3)",
    "xp.linspace(-matrix, matrix, 4, dtype=xp.int32),",
    "xp.absolute(-matrix), xp.power(matrix, 2), xp.true_divide(matrix, 2), xp.invert(matrix)",
    "xp.left_shift(matrix, 2), xp.right_shift(matrix, 1)",
    "xp.identity(2), xp.identity(3, xp.int8), xp.ravel(cube), xp.ravel(scalar)",
    "xp.atleast_1d(scalar), xp.atleast_1d(matrix), xp.atleast_2d(scalar), xp.atleast_2d(vector)",
    "xp.vstack([vector, matrix]), xp.vstack([scalar, scalar]), xp.vstack(cube)",
    "xp.hstack([vector, scalar]), xp.hstack((matrix, matrix)), xp.hstack([cube, cube])",
    "xp.diag(vector), xp.diag(vector, -2), xp.diag(vector, k=1), xp.diag(matrix, 1)",
    "xp.trace(matrix), xp.trace(cube), xp.trace(cube, 1, 1, 2), xp.trace(matrix > 0)",
    "xp.dot(vector, vector), matrix.dot(vector), xp.dot(matrix, cube), xp.dot(cube, matrix.T)",
    "xp.dot(vector, cube), xp.dot(cube, cube), xp.dot(scalar, matrix), vector.dot([1, 0, 2])",
    "xp.outer(matrix, vector), xp.outer(scalar, [1, 2])",
    "xp.isclose(odd, odd), xp.isclose(odd, -odd, equal_nan=True), xp.isclose(vector, 1.000001)",
    "xp.isclose(matrix, 5, atol=1), xp.isclose(4, matrix, rtol=0.5), xp.isclose(0.1 + 0.2, 0.3)",
    "xp.isclose(matrix.astype('u1'), 5, atol=1), xp.isclose(vector * 1j, vector * 1.000001j)",
    "xp.isclose(vector.astype('f2'), 1.0001),",
    "xp.array_equal(odd, odd), xp.array_equal(odd, odd, True), xp.array_equal(vector, [3, 1, 2])",
    "xp.array_equal(scalar, scalar[None]), xp.array_equal(matrix, matrix.astype('float'))",
    "xp.nan_to_num(odd), xp.nan_to_num(odd, nan=5, neginf=-1), xp.nan_to_num(matrix)",
    "xp.nan_to_num(odd.astype('c8'), posinf=9),",
    "xp.argwhere(matrix), xp.argwhere(vector > 9), xp.argwhere(scalar)",
    "xp.unique(matrix), *xp.unique(matrix, return_counts=True), *xp.unique(matrix, True, True)",
]


@pytest.mark.parametrize("device", ["cpu", "toy"])
@pytest.mark.parametrize("call", CALLS)
def test_numpys_answers(call, device):
    tensors = {name: kr.asarray(array, device=device) for name, array in ARRAYS.items()}
    actual, expected = (
        eval(f"({call})", tensors | {"xp": kr}),
        eval(f"({call})", ARRAYS | {"xp": np}),
    )
    for ours, numpys in zip(actual, expected, strict=True):
        ours = ours if isinstance(ours, bool) else ours.numpy()
        np.testing.assert_allclose(ours, numpys, rtol=1e-6, strict=True)


def test_linspace_ends_exactly_and_passes_gradients():
    stop = kr.asarray([0.3, 0.9]).requires_grad_()
    points = kr.linspace(0.1, stop, 8)
    assert points[-1].tolist() == [0.3, 0.9]
    points.sum().backward()
    assert stop.grad.tolist() == pytest.approx([4, 4])


def test_pytorchs_methods():
    x = kr.asarray([1.0, 4.0])
    assert x.sqrt().pow(3).tolist() == [1, 8]
    assert x.mul_(3).sub_(1).div_(2) is x
    assert x.tolist() == [1, 5.5]
    assert x.zero_().tolist() == [0, 0]
    assert kr.ones(2, bool).zero_().tolist() == [False, False]


def test_view_takes_a_dtype_or_a_shape():
    x = kr.zeros((2, 3))
    views = x.view(3, 2), x.view(-1), x.view((6, 1)), x.view(dtype=kr.int32)
    assert [view.shape for view in views] == [(3, 2), (6,), (6, 1), (2, 6)]
    assert all(kr.shares_storage(x, view) for view in views)
    with pytest.raises(ValueError, match="copy"):
        x.T.view(-1)


@pytest.mark.parametrize(
    "name",
    [
        "int",
        "float",
        "double",
        "complex",
        "i1",
        "i2",
        "i4",
        "i8",
        "u1",
        "u2",
        "u4",
        "u8",
        "f2",
        "f4",
        "f8",
        "c8",
        "c16",
    ],
)
def test_numpy_and_keyrail_read_each_others_dtypes(name):
    assert np.zeros(1, kr.zeros(1, name).dtype).dtype == np.dtype(name)


def test_a_module_lists_only_what_is_public():
    for module in (kr.autograd, kr.fft, kr.library, kr.linalg, kr.nn, kr.random, kr.typing):
        assert dir(module) == sorted(module.__all__)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("x.sum(dim=0)", "sum: has no argument named 'dim'; Keyrail says 'axis'"),
        ("x.sum(keepdim=True)", "sum: .*Keyrail says 'keepdims'"),
        ("kr.ones(3, requires_grad=True)", r"ones: .*call \.requires_grad_\(\) on the result"),
        ("kr.zeros(2, 3)", "zeros: .*a shape is one argument"),
        ("kr.where(x > 0, x)", "where: 'x2' must be"),
        ("kr.linspace(x, 1, -1)", "linspace: .*-1"),
        ("kr.diag(x[None, None])", "diag: needs a vector or a matrix"),
        ("kr.make_graph(kr.exp, x)", r"make_graph: .*as in make_graph\(f\)\(x, y\)"),
        ("kr.make_graph(kr.exp)(x)(x[1:])", "the graph assumes that"),
        ("kr.make_graph(abs, decompose=True, keep=[abs])(x)", "make_graph: .*operator of kr.ops"),
        ("kr.make_graph(kr.exp)(x)(type('T', (), {'__dlpack__': 0})())", "the graph .*from_dlpack"),
        ("x.backward()", "backward: an output"),
        ("kr.arange(3).requires_grad_()", "requires_grad: only real"),
        ("kr.autocast(kr.int8)", "autocast: the dtype"),
        ("kr.set_num_threads(0)", "set_num_threads: "),
        (
            "kr.plugin_mode('fakes', kr.ops.fake.new_mode(True)).__enter__()",
            "no loaded .*'fakes'",
        ),
    ],
)
def test_a_mistake_is_explained_in_public_names(mistake, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=f"^{message}"):
        eval(mistake, {"kr": kr, "x": kr.ones(3)})
