"""Transforms and factorisations that are large enough to be cut up and shared among threads."""

import numpy as np
import pytest

import keyrail as kr

every_dtype = pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
every_transform = pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])


def normal(*shape, dtype):
    real, imaginary = np.random.default_rng(shape).standard_normal((2, *shape))
    return (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)


def signal(name, *shape, dtype):
    return normal(*shape, dtype=dtype if name == "rfft" else np.result_type(dtype, 1j).name)


def wide(x):
    return x.astype(np.result_type(x, np.float64))


def on_any_threads(function, *arrays, **options):
    """The results, which have the same bits on one thread and on three."""
    before, runs = kr.get_num_threads(), []
    try:
        for threads in [1, 3]:
            kr.set_num_threads(threads)
            results = function(*map(kr.asarray, arrays), **options)
            runs.append([x.numpy() for x in (results if isinstance(results, tuple) else [results])])
    finally:
        kr.set_num_threads(before)
    for alone, shared in zip(*runs, strict=True):
        np.testing.assert_array_equal(alone, shared)
    return runs[0] if len(runs[0]) > 1 else runs[0][0]


def near(actual, expected, dtype, roundings=30):
    assert actual.shape == expected.shape
    limit = roundings * np.finfo(dtype).eps * np.linalg.norm(wide(expected))
    assert np.linalg.norm(wide(actual) - expected) <= limit


def orthonormal(columns):
    near(wide(columns).conj().T @ columns, np.eye(columns.shape[1]), columns.dtype)


@every_transform
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("n", [510, 512, 1009, 44100, 3**10, 2 * 16411, 2**18])
def test_one_line(name, dtype, n):
    x = signal(name, n, dtype=dtype)
    actual = on_any_threads(getattr(kr.fft, name), x, n=n)
    near(actual, getattr(np.fft, name)(wide(x), n), dtype, roundings=5)


@every_transform
@pytest.mark.parametrize("n", [1, 30, 75, 74, 600, 601, 700])
def test_lines_of_any_layout_are_cut_or_padded(name, n):
    x = signal(name, 640, 35, dtype="float32")
    narrow = x.real.astype("float16")
    for lines in [x, x.T.copy().T, x[::-1, ::2], x[:, :2], x[:0], narrow, narrow.T.copy().T]:
        actual = on_any_threads(getattr(kr.fft, name), lines, n=n, axis=0, norm="ortho")
        padded = wide(np.concatenate([lines, np.zeros_like(x[:, : lines.shape[1]], lines.dtype)]))
        near(actual, getattr(np.fft, name)(padded, n, 0, "ortho"), "float32", roundings=5)


@pytest.mark.parametrize("target", kr.ops.cpu.targets())
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(64, 1030), (8, 40, 70), (37, 850)])
def test_images_on_every_instruction_set(shape, dtype, target):
    x = normal(*shape, dtype=dtype)
    kr.ops.cpu.set_target(target)
    try:
        spectrum = on_any_threads(kr.fft.rfftn, x)
        near(spectrum, np.fft.rfftn(wide(x)), dtype, roundings=5)
        near(on_any_threads(kr.fft.irfftn, spectrum), x, dtype, roundings=5)
    finally:
        kr.ops.cpu.set_target(kr.ops.cpu.targets()[0])


@every_transform
@pytest.mark.parametrize("target", kr.ops.cpu.targets())
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_many_short_lines(name, dtype, target):
    x = signal(name, 531, 24, dtype=dtype)
    kr.ops.cpu.set_target(target)
    try:
        for n in range(1, 20):
            for lines in x, x[::-1], np.ascontiguousarray(x[:, :n]):
                actual = getattr(kr.fft, name)(kr.asarray(lines), n=n).numpy()
                near(actual, getattr(np.fft, name)(wide(lines), n), dtype, roundings=5)
    finally:
        kr.ops.cpu.set_target(kr.ops.cpu.targets()[0])


@every_transform
@pytest.mark.parametrize("n", [8, 96, 1000, 1009])
def test_a_line_does_not_feel_its_neighbours(name, n):
    x = signal(name, 20, n, dtype="float32")
    x[::2] = np.nan
    transform = getattr(kr.fft, name)
    np.testing.assert_array_equal(transform(x, n)[3].numpy(), transform(x[3], n).numpy())


@pytest.mark.parametrize("n", [12, 37, 74, 1000, 1001, 1009, 2018, 3 * 1024])
def test_the_terms_that_are_their_own_conjugates_are_real(n):
    own = [0, n // 2] if n % 2 == 0 else [0]
    spectrum = kr.fft.rfft(normal(n, dtype="float64")).numpy()
    assert not spectrum.imag[own].any()
    spoiled = spectrum.copy()
    spoiled.imag[own] = np.nan
    np.testing.assert_array_equal(
        kr.fft.irfft(spoiled, n).numpy(), kr.fft.irfft(spectrum, n).numpy()
    )


@every_dtype
@pytest.mark.parametrize("shape", [(230, 230), (420, 200), (200, 333)])
def test_lu(shape, dtype):
    x = normal(*shape, dtype=dtype)
    lu, pivots, status = on_any_threads(kr.ops.lu_factor, x)
    order = kr.ops.pivots_to_permutation(kr.asarray(pivots), shape[0]).numpy()
    lower = (np.tril(lu, -1) + np.eye(*shape))[:, : min(shape)]
    near(lower @ np.triu(lu)[: min(shape)], x[order], dtype)
    assert status == 0 and abs(lower).max() <= 2**0.5
    x[:, [70, 150]] = 0
    assert on_any_threads(kr.ops.lu_factor, x)[2] == 71


@every_dtype
def test_systems(dtype):
    n = 300
    a, b = normal(n, n, dtype=dtype), normal(n, 150, dtype=dtype)
    a = (a + 3 * n**0.5 * np.eye(n, dtype=dtype))[::-1]
    near(wide(a) @ on_any_threads(kr.linalg.solve, a, b), b, dtype)
    near(wide(a) @ on_any_threads(kr.linalg.inv, a), np.eye(n), dtype)
    solution = on_any_threads(kr.linalg.solve_triangular, a[::-1], b)
    near(np.triu(wide(a[::-1])) @ solution, b, dtype)
    solution, rank = on_any_threads(kr.ops.pivoted_lstsq, a[:, :200], b, rcond=1e-5)
    near(solution, np.linalg.lstsq(wide(a[:, :200]), b)[0], dtype)
    assert rank == 200
    factors, pivots, _ = kr.ops.ldl_factor(kr.asarray(a[::-1] + a[::-1].T))
    solution = kr.ops.ldl_solve(factors, kr.asarray(b), pivots).numpy()
    near(wide(a[::-1] + a[::-1].T) @ solution, b, dtype)


@every_dtype
@pytest.mark.parametrize("upper", [False, True])
def test_cholesky_reads_one_triangle_and_finds_the_first_bad_minor(upper, dtype):
    x = normal(230, 400, dtype=dtype)
    x = x @ x.conj().T
    given = np.where(np.tri(230, k=-1).T != 0, np.nan, x)
    factor = on_any_threads(kr.linalg.cholesky, given.conj().T if upper else given, upper=upper)
    lower = wide(factor.conj().T if upper else factor)
    near(lower @ lower.conj().T, x, dtype)
    assert not np.triu(lower, 1).any()
    for bad in [-1, np.nan]:
        x[100, 100] = x[200, 200] = bad
        assert on_any_threads(kr.ops.try_cholesky, x, upper=upper)[1] == 101


@every_dtype
@pytest.mark.parametrize("shape", [(250, 250), (830, 70), (245, 333)])
def test_qr(shape, dtype):
    x = normal(*shape, dtype=dtype)
    x[:, 40] = 0
    for mode in ["reduced", "complete"]:
        q, r = on_any_threads(kr.linalg.qr, x, mode=mode)
        near(wide(q) @ r, x, dtype)
        orthonormal(q)
        assert not np.tril(r, -1).any()


@every_dtype
@pytest.mark.parametrize("shape", [(290, 270), (600, 100), (100, 150)])
def test_svd(shape, dtype):
    x = normal(*shape, dtype=dtype)
    u, values, vh = on_any_threads(kr.linalg.svd, x, full_matrices=False)
    near(wide(u) * values @ vh, x, dtype)
    orthonormal(u)
    orthonormal(vh.T)
    near(on_any_threads(kr.linalg.svdvals, x), values, dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_svd_of_matrices_whose_rows_vanish_on_the_way(dtype):
    x = normal(90, 80, dtype=dtype)
    limits = np.finfo(dtype)
    graded = x * np.geomspace(1, limits.tiny, 80, dtype=dtype)
    for y in [x[:, :3] @ x[:3], np.ones_like(x), np.eye(90, 80, dtype=dtype), graded]:
        for scale in [1, limits.max**0.4, limits.max**-0.3]:
            u, values, vh = on_any_threads(kr.linalg.svd, y * scale, full_matrices=False)
            near(wide(u) * values @ vh / scale, y, dtype)
            orthonormal(u)
            orthonormal(vh.T)


def hermitian_matrices(dtype):
    x = normal(340, 340, dtype=dtype)
    yield x + x.conj().T
    x = x[:130, :130]
    yield x[:, :60] @ x[:, :60].conj().T  # Many eigenvalues are equal.
    steps = np.eye(130, k=1) + np.eye(130, k=-1)
    yield (steps + np.diag(abs(np.arange(130) - 64.5))).astype(dtype)  # They come in close pairs.
    yield (steps * np.finfo(dtype).max ** 0.4).astype(dtype)


@every_dtype
def test_eigh(dtype):
    for x in hermitian_matrices(dtype):
        values, vectors = on_any_threads(kr.linalg.eigh, x)
        near(wide(vectors) * values @ vectors.conj().T, x, dtype)
        orthonormal(vectors)
        assert (np.diff(values) >= 0).all()
        near(on_any_threads(kr.linalg.eigvalsh, x), values, dtype)


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_eig_and_expm(dtype):
    x = normal(200, 200, dtype=dtype) / 20
    values, vectors = on_any_threads(kr.linalg.eig, x)
    near(wide(x) @ vectors, vectors * values, dtype, roundings=100)
    near(on_any_threads(kr.linalg.expm, x) @ wide(vectors), vectors * np.exp(values), dtype, 100)
