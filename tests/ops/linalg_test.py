"""Factorisations multiplied out, and the functions that Python composes against NumPy's."""

from operator import attrgetter

import numpy as np
import pytest

import keyrail as kr


def normal(*shape, dtype="float64"):
    rng = np.random.default_rng(shape)
    values = rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if "complex" in dtype else values).astype(
        dtype
    )


def close(actual, expected):
    actual = np.asarray(actual)
    tolerance = 300 * np.finfo(actual.dtype).eps if actual.dtype.kind in "fc" else 0
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def orthonormal(columns):
    columns = columns.numpy()
    product = columns.conj().mT @ columns
    close(product, np.broadcast_to(np.eye(columns.shape[-1]), product.shape))


every_dtype = pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])


@every_dtype
@pytest.mark.parametrize("shape", [(4, 4), (2, 3, 5), (2, 5, 3), (3, 0), (0, 3), (40, 33)])
def test_qr_and_svd(shape, dtype):
    x = normal(*shape, dtype=dtype)
    count = min(shape[-2:])
    for full in [False, True]:
        q, r = kr.linalg.qr(x, mode="complete" if full else "reduced")
        close(q @ kr.triu(r), x)
        close(q @ r, x)
        u, s, vh = kr.linalg.svd(x, full_matrices=full)
        close((u[..., :count] * s[..., None, :]) @ vh[..., :count, :], x)
        for columns in [q, u, vh.mT]:
            orthonormal(columns)


@every_dtype
@pytest.mark.parametrize("shape", [(1, 1), (3, 6, 6), (20, 20)])
def test_eigenvectors(shape, dtype):
    x = normal(*shape, dtype=dtype)
    values, vectors = kr.linalg.eig(x)
    close(x @ vectors, vectors * values[..., None, :])
    close(kr.linalg.vector_norm(vectors, axis=-2), 1)
    close(np.sort(abs(kr.linalg.eigvals(x)).numpy()), np.sort(abs(np.linalg.eigvals(x))))
    hermitian = x + x.conj().mT
    values, vectors = kr.linalg.eigh(np.tril(hermitian))
    close(hermitian @ vectors, vectors * values[..., None, :])
    orthonormal(vectors)


def test_errors_have_numpys_bases_and_nan_spreads():
    assert kr.linalg.LinAlgError.__bases__ == np.linalg.LinAlgError.__bases__
    with pytest.raises(kr.linalg.LinAlgError, match="inv: a matrix is singular"):
        kr.linalg.inv([[[1.0]], [[0.0]]])
    assert np.isnan(kr.linalg.solve([[np.nan, 1], [1, 2]], [1, 1]).numpy()).any()


def test_a_status_takes_the_place_of_an_error():
    matrices = [[[4.0, 2], [2, 2]], [[1, 2], [2, 4]], [[0, 0], [0, 1]], [[1, 0], [0, np.nan]]]
    factors, status = kr.ops.try_cholesky(kr.asarray(matrices))
    assert (factors[0].tolist(), status.tolist()) == ([[2, 0], [1, 1]], [0, 2, 1, 2])
    inverses, status = kr.ops.try_solve(kr.asarray(matrices))
    assert (inverses[0].tolist(), status.tolist()) == ([[0.5, -0.5], [-0.5, 1]], [0, 2, 1, 0])
    assert kr.ops.try_solve(kr.ones((2, 2)), kr.ones((3, 2, 1)))[1].tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "name", ["cholesky", "inv", "solve", "eig", "eigvals", "eigh", "eigvalsh", "svd", "svdvals"]
)
def test_an_optimized_graph_keeps_a_factorization_that_can_fail(name):
    def function(x):
        kr.ops[name](*[x] * (2 if name == "solve" else 1))
        return x * 2

    graph = kr.make_graph(function)(kr.eye(2)).optimize()
    with pytest.raises(kr.linalg.LinAlgError):
        graph(kr.full((2, 2), 0.0 if name in {"cholesky", "inv", "solve"} else np.inf))


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("svd", (26_754, 26_754), kr.float16),
        ("svd", (23_170, 43_000), kr.float16),
        ("eigh", (32_767, 32_767), kr.float16),
    ],
)
def test_a_workspace_that_lapack_cannot_index_is_refused(name, shape, dtype):
    """The results are allocated, but none of their pages is touched."""
    x = kr.broadcast_to(kr.zeros((), dtype), shape)
    with pytest.raises(ValueError, match=f"workspace .* {shape[0]} by {shape[1]}"):
        kr.linalg.svd(x, full_matrices=False) if name == "svd" else kr.linalg.eigh(x)


def test_determinant_survives_partial_products_that_overflow():
    assert kr.linalg.det(np.diag([2.0**800, -(2.0**800), 2.0**-1000])).item() == -(2.0**600)


def test_half_types_are_factorised_in_float32():
    x = normal(3, 3, dtype="float16")
    expected = np.linalg.inv(x.astype("float32")).astype("float16")
    np.testing.assert_allclose(kr.linalg.inv(x).numpy(), expected, rtol=2e-3, strict=True)


@pytest.mark.parametrize("dtype", [kr.float16, kr.bfloat16])
def test_rank_and_pinv_of_half_types(dtype):
    tall = kr.eye(1100, 3, dtype=dtype)
    assert kr.linalg.matrix_rank(tall).item() == 3
    inverse = kr.linalg.pinv(tall)
    assert inverse.dtype == dtype and inverse.tolist() == tall.T.tolist()
    assert kr.linalg.matrix_rank(kr.asarray(normal(5, 2) @ normal(2, 4), dtype)).item() == 2
    assert kr.linalg.matrix_rank(kr.full((4, 4), 60000, dtype=dtype)).item() == 1


def test_frequencies_are_not_cut_to_integers():
    with pytest.raises(TypeError, match=r"fftfreq: .*int32"):
        kr.fft.fftfreq(4, dtype=kr.int32)


Z = normal(2, 3, 4, dtype="complex128")
SQUARES = normal(2, 3, 3)
DEFICIENT = normal(5, 2) @ normal(2, 4)
INTEGERS = np.arange(9, dtype="int8").reshape(3, 3)
CALLS = [
    *[
        ("linalg.vector_norm", [x], {"ord": order, "axis": axis, "keepdims": axis == 1})
        for order in [2, 1, 0, 3, -1, np.inf, -np.inf]
        for x, axis in [(Z, None), (Z, (0, 2)), (INTEGERS + 1, 1)]
    ],
    *[
        ("linalg.matrix_norm", [Z], {"ord": order, "keepdims": order == 1})
        for order in ["fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf]
    ],
    ("linalg.vector_norm", [normal(2, 0)], {"ord": np.inf, "axis": 1}),
    *[("linalg.matrix_power", [SQUARES, n], {}) for n in [0, 1, 2, 5, 6, -3]],
    ("linalg.matrix_power", [INTEGERS, 2], {}),
    *[
        (f"linalg.{name}", [x], {"rtol": rtol})
        for name in ["matrix_rank", "pinv"]
        for x, rtol in [(DEFICIENT, None), (Z, None), (Z, np.array([0.5, 1e-9]))]
    ],
    ("linalg.cross", [normal(2, 3, 1), normal(3, 4)], {"axis": -2}),
    ("linalg.outer", [normal(2), normal(3)], {}),
    ("linalg.trace", [Z], {"offset": 1}),
    ("linalg.diagonal", [Z], {"offset": -1}),
    ("vecdot", [Z, normal(3, 1)], {"axis": -2}),
    *[
        ("tensordot", [Z, normal(*shape)], {"axes": axes})
        for shape, axes in [((3, 4, 5), 2), ((2,), 0), ((4, 2), ([0, -1], [1, 0])), ((3,), (1, 0))]
    ],
    *[
        ("einsum", [subscripts, *(normal(*shape) for shape in shapes)], {})
        for subscripts, *shapes in [
            ("ij,jk->ik", (2, 3), (3, 4)),
            ("ii", (3, 3)),
            ("iij->ji", (3, 3, 2)),
            ("ba", (2, 3)),
            ("i,j", (2,), (3,)),
            ("...ij,...jk", (5, 1, 2, 3), (4, 3, 2)),
            ("i...->...", (2, 3, 4)),
            ("bij, bjk, kl -> lbi", (2, 3, 4), (2, 4, 5), (5, 6)),
            ("ij,ij,ij->j", (2, 3), (1, 3), (2, 1)),
            ("ij,k->", (2, 3), (4,)),
            (",i->i", (), (3,)),
            ("ij,jk", (2, 0), (0, 3)),
            ("iii", (2, 2, 2)),
        ]
    ],
    ("einsum", ["ij,jk->i", INTEGERS, normal(3, 2)], {}),
    *[
        (f"fft.{name}", [x], options)
        for name, x in [("fftn", Z), ("ifftn", Z), ("rfftn", Z.real), ("irfftn", Z)]
        for options in [
            {},
            {"norm": None},
            {"s": (5, 3), "axes": (2, 0), "norm": "ortho"},
            {"s": (-1,), "axes": (1,)},
        ]
    ],
    *[
        (f"fft.{name}", [x], {"n": 5, "axis": 1, "norm": norm})
        for name, x in [("hfft", Z), ("ihfft", Z.real)]
        for norm in [None, "backward", "ortho", "forward"]
    ],
    *[
        (f"fft.{name}", [Z], {"axes": axes})
        for name in ["fftshift", "ifftshift"]
        for axes in [None, 1]
    ],
    *[(f"fft.{name}", [n], {"d": 0.3}) for name in ["fftfreq", "rfftfreq"] for n in [1, 6, 7]],
]


@pytest.mark.parametrize(("name", "args", "kwargs"), CALLS, ids=[name for name, *_ in CALLS])
def test_composed_function(name, args, kwargs):
    expected = np.asarray(attrgetter(name)(np)(*args, **kwargs))
    args = [kr.asarray(arg) if isinstance(arg, np.ndarray) else arg for arg in args]

    def function(*args):
        return attrgetter(name)(kr)(*args, **kwargs)

    for actual in [function(*args), kr.make_graph(kr.functionalize(function))(*args)(*args)]:
        assert (actual.shape, str(actual.dtype)) == (expected.shape, expected.dtype.name)
        close(actual, expected)


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("einsum", ["ij,jk", Z[0], Z[0]], "'j' has sizes 4 and 3"),
        ("einsum", ["ii", Z[0]], r"\(3, 4\)"),
        ("einsum", ["ij", Z], r"\(2, 3, 4\)"),
        ("einsum", ["ij->k", Z[0]], "'k'"),
        ("einsum", ["ij->ii", Z[0]], "'ii'"),
        ("einsum", ["...j->j", Z], "'j'"),
        ("einsum", ["i1", Z[0]], "'i1'"),
        ("einsum", ["i,i", Z], "needs 2 operands"),
        ("tensordot", [Z, Z], r"\(2, 3, 4\)"),
        ("vecdot", [Z, SQUARES], "4 and 3"),
        ("linalg.cross", [Z, Z], "size 3"),
        ("linalg.outer", [Z, Z], r"\(2, 3, 4\)"),
        ("linalg.matrix_power", [Z, 2], "square"),
        ("fft.fftn", [Z, (2,), (0, 1)], r"s=\(2,\)"),
        ("fft.fftfreq", [0], "not 0"),
    ],
)
def test_bad_call(name, args, message):
    with pytest.raises(ValueError, match=f"{name.split('.')[-1]}: .*{message}"):
        attrgetter(name)(kr)(*args)


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize(
    ("shape", "order", "axis"),
    [
        ((2, 3, 4), None, None),
        ((5,), 1, None),
        ((3, 4), 2, None),
        ((2, 3, 4), np.inf, 1),
        ((2, 3, 4), 1, (2, 0)),
        ((2, 3, 4), "nuc", (0, 1)),
    ],
)
def test_norm(shape, order, axis, keepdims):
    x = normal(*shape)
    actual, expected = (xp.linalg.norm(x, order, axis, keepdims) for xp in (kr, np))
    assert actual.shape == expected.shape
    close(actual, expected)


def test_norm_refuses_an_order_that_does_not_suit_the_axes():
    for shape, order in [((2, 3, 4), 2), ((3,), "fro")]:
        with pytest.raises(ValueError, match=f"norm.*{order}"):
            kr.linalg.norm(normal(*shape), order)


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_lines_transform_together_as_they_do_alone(name, dtype):
    x = normal(19, 37, dtype=dtype)
    x = x.real if name == "rfft" else x
    if name == "irfft":
        x = x * 1j
    transform = getattr(kr.fft, name)
    for lines in [kr.asarray(x), kr.asarray(x.T.copy()).T]:
        for n in [None, 24, 41]:
            together = transform(lines, n=n).numpy()
            np.testing.assert_allclose(together, getattr(np.fft, name)(x, n=n), atol=1e-4)
            alone = [transform(line, n=n).numpy() for line in lines]
            np.testing.assert_array_equal(together, alone)
            np.testing.assert_array_equal(transform(lines.T, n=n, axis=0).numpy().T, alone)


@every_dtype
@pytest.mark.parametrize(
    ("matrices", "sides"),
    [((5, 5), (3, 5, 2)), ((3, 5, 5), (5,)), ((2, 1, 4, 4), (3, 4, 1)), ((0, 0), (0, 2))],
)
def test_lu_solve(matrices, sides, dtype):
    a, b = normal(*matrices, dtype=dtype), normal(*sides, dtype=dtype)
    for trans, matrix in enumerate([a, a.mT, a.conj().mT]):
        close(kr.linalg.lu_solve(kr.linalg.lu_factor(a), b, trans), np.linalg.solve(matrix, b))


def test_lu_solve_refuses_what_has_no_solution():
    with pytest.raises(kr.linalg.LinAlgError, match="singular"):
        kr.linalg.lu_solve(kr.linalg.lu_factor(kr.ones((2, 2))), kr.ones(2))
    with pytest.raises(ValueError, match=r"\(3,\)"):
        kr.linalg.lu_solve(kr.linalg.lu_factor(kr.eye(2)), kr.ones(3))


@every_dtype
@pytest.mark.parametrize("hermitian", [False, True])
def test_ldl_with_swaps_and_blocks(hermitian, dtype):
    lower, b = np.tril(normal(3, 6, 6, dtype=dtype), -1), normal(6, 2, dtype=dtype)
    factors, pivots, status = kr.ops.ldl_factor(kr.asarray(lower), hermitian=hermitian)
    assert (pivots < 0).any() and not status.any()
    x = kr.ops.ldl_solve(factors, kr.asarray(b), pivots, hermitian=hermitian)
    close((lower + (lower.conj() if hermitian else lower).mT) @ x, np.broadcast_to(b, x.shape))


def test_expm_of_large_and_of_bad_matrices():
    turn = kr.linalg.expm(np.float32([[0, 1e5], [-1e5, 0]]))
    close(turn, [[np.cos(1e5), np.sin(1e5)], [-np.sin(1e5), np.cos(1e5)]])
    np.testing.assert_allclose(
        kr.linalg.expm(np.diag([-600.0, 600])), np.diag(np.exp([-600, 600])), 1e-11
    )
    assert kr.linalg.expm(np.diag([-1e300, -1e300])).tolist() == [[0, 0], [0, 0]]
    batch = kr.linalg.expm(np.array([np.diag([bad, 0]) for bad in (np.inf, np.nan, 0)]))
    assert kr.isnan(batch[:2]).all() and batch[2].tolist() == [[1, 0], [0, 1]]


@every_dtype
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_pivots_stay_valid_for_numbers_that_are_not_finite(bad, dtype):
    for n in (1, 2, 7, 70):
        x = normal(4, n, n, dtype=dtype)
        x[0], x[1, -1], x[2, :, 0], x[3, n // 2, n // 2] = [bad] * 4
        x, b = kr.asarray(x), kr.ones(n, dtype=getattr(kr, dtype))
        assert kr.linalg.lu_solve(kr.linalg.lu_factor(x), b, check_singular=False).shape == (4, n)
        factors, pivots, _ = kr.ops.ldl_factor(x)
        assert kr.ops.ldl_solve(factors, b, pivots).shape == (4, n)


def test_least_squares_refuses_too_many_columns():
    with pytest.raises(ValueError, match="workspace"):
        kr.ops.pivoted_lstsq(kr.ones((0, 2**25), dtype=kr.float32), kr.ones((0, 0)), 0.0)


@pytest.mark.parametrize("shapes", [((9, 4), (3, 4, 5)), ((3, 4, 5), (5, 9)), ((4, 9), (9, 5))])
def test_grouped_products_and_their_gradients_stay_on_mtia(shapes):
    def run(device):
        x, y = (kr.asarray(normal(*shape, dtype="float32"), device=device) for shape in shapes)
        ends = kr.asarray([1, 1, 8], dtype=kr.int32, device=device)
        loss = kr.value_and_grad(
            lambda x, y: kr.sin(kr.nn.grouped_matmul(x, y, ends)).sum(), (0, 1)
        )
        with kr.no_fallback():
            value, gradients = loss(x, y)
        return [each.numpy() for each in (value, *gradients)]

    for pair in zip(run("mtia"), run("cpu"), strict=True):
        close(*pair)
