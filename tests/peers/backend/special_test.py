"""Special functions: their digits against SciPy, and their edges against eager PyTorch."""

from functools import partial
from math import inf, nan

import numpy as np
import pytest
import torch
from comparing import assert_same, with_gradients, without_dynamo
from scipy import special

import keyrail as kr
from keyrail.torch._program import Program

SIZES = np.concatenate([np.geomspace(1e-300, 1e300, 61), np.geomspace(1e-3, 700, 400)])
BOTH_SIGNS = np.concatenate([SIZES, -SIZES])
EDGES = [-inf, -2.0, -1.5, -1.0, -0.0, 0.0, 0.5, 1.0, 2.0, 3.0, inf, nan]
POLYNOMIALS = [name for name in dir(torch.special) if "_polynomial_" in name]


def lowered(function):
    def compiler(module, _):
        program = Program(module, kr.Device("cpu"), (), None)

        def run(args):
            with kr.no_fallback():
                return program(list(args))

        run._boxed_call = True
        return run

    return without_dynamo(function, compiler)


def grid(first, second):
    return np.array(first, float)[:, None], np.array(second, float)


def assert_digits(function, reference, *args, tolerance, floor=1e-300):
    """In float64 to the tolerance, and in float32 to its last place."""
    with np.errstate(all="ignore"):
        for dtype, bound in (np.float64, tolerance), (np.float32, 2e-7):
            given = [np.asarray(x, dtype) for x in args]
            given = [np.where(np.isinf(x) | (x == 0), dtype(2), x) for x in given]
            expected = reference(*(x.astype(float) for x in given)).astype(dtype)
            actual = lowered(function)(*map(torch.from_numpy, given)).numpy()
            least = max(floor * bound, np.finfo(dtype).tiny)
            np.testing.assert_allclose(actual, expected, rtol=bound, atol=least)


WAVES = np.linspace(-40, 40, 801)
TAILS = np.concatenate([np.geomspace(1e-320, 0.5, 300), np.geomspace(1e-5, 1e-3, 99)])
# A reference, arguments, and the size below which only the absolute error counts.
OF_ONE = {
    "airy_ai": (lambda x: special.airy(x)[0], WAVES[WAVES < 2], 1),
    "bessel_j0": (partial(special.jv, 0), WAVES, 1),
    "bessel_j1": (partial(special.jv, 1), WAVES, 1),
    "bessel_y0": (partial(special.yv, 0), WAVES, 1),
    "bessel_y1": (partial(special.yv, 1), WAVES, 1),
    "i0": (special.i0, BOTH_SIGNS, 0),
    "i0e": (special.i0e, BOTH_SIGNS, 0),
    "i1": (special.i1, BOTH_SIGNS, 0),
    "i1e": (special.i1e, BOTH_SIGNS, 0),
    "modified_bessel_i0": (special.i0, BOTH_SIGNS, 0),
    "modified_bessel_i1": (special.i1, BOTH_SIGNS, 0),
    "modified_bessel_k0": (special.k0, BOTH_SIGNS, 0),
    "modified_bessel_k1": (special.k1, BOTH_SIGNS, 0),
    "scaled_modified_bessel_k0": (special.k0e, BOTH_SIGNS, 0),
    "scaled_modified_bessel_k1": (special.k1e, BOTH_SIGNS, 0),
    "spherical_bessel_j0": (partial(special.spherical_jn, 0), BOTH_SIGNS, 0),
    "ndtri": (special.ndtri, np.concatenate([TAILS, 1 - TAILS]), 0),
}


@pytest.mark.parametrize("name", OF_ONE)
def test_functions_of_one_argument(name):
    function, (reference, x, floor) = getattr(torch.special, name), OF_ONE[name]
    assert_digits(function, reference, x, tolerance=1e-13, floor=floor)
    edges = torch.tensor(EDGES)
    assert_same(lowered(function)(edges), function(edges))


def test_the_tail_of_airys_function():
    x = np.geomspace(1, 110, 99)
    assert_digits(torch.special.airy_ai, lambda x: special.airy(x)[0], x, tolerance=1e-12)


def test_zeta():
    s, q = grid([1.001, 1.5, 2, 3, 7.25, 30, 120], [*np.geomspace(1e-3, 1e12, 60), -0.3, -50.75])
    assert_digits(torch.special.zeta, special.zeta, s, q, tolerance=1e-13)


@pytest.mark.parametrize("n", [1, 2, 5, 40])
def test_polygamma(n):
    x = np.concatenate([np.geomspace(1e-3, 1e6, 60), -np.arange(30) - 0.3])
    assert_digits(partial(torch.polygamma, n), partial(special.polygamma, n), x, tolerance=1e-13)


@pytest.mark.parametrize("name", ["gammainc", "gammaincc"])
def test_incomplete_gamma(name):
    function, reference = getattr(torch.special, name), getattr(special, name)
    a, x = grid([1e-20, 1e-5, 0.3, 1, 4.5, 19.9, 20, 150], np.geomspace(1e-3, 600, 200))
    assert_digits(function, reference, a, x, tolerance=1e-12)
    a, deviations = grid([1e3, 1e6, 1e12, 1e30], np.linspace(-4, 4, 9))
    assert_digits(function, reference, a, a + deviations * np.sqrt(a), tolerance=1e-12)


def chebyshev_sum(sign):
    return lambda n, x: special.eval_chebyu(n, x) + sign * special.eval_chebyu(n - 1, x)


@pytest.mark.parametrize(
    ("name", "reference", "degrees"),
    [
        ("chebyshev_polynomial_t", special.eval_chebyt, [32, 33, 1000]),
        ("chebyshev_polynomial_u", special.eval_chebyu, [32, 33, 1000]),
        ("chebyshev_polynomial_v", chebyshev_sum(-1), [32, 33, 1000]),
        ("chebyshev_polynomial_w", chebyshev_sum(1), [32, 33, 1000]),
        ("hermite_polynomial_h", special.eval_hermite, [20, 201]),
        ("hermite_polynomial_he", special.eval_hermitenorm, [20, 201]),
        ("laguerre_polynomial_l", special.eval_laguerre, [100, 32768, 32769, 50000]),
        ("legendre_polynomial_p", special.eval_legendre, [100, 32768, 32769, 50000]),
    ],
)
def test_polynomials(name, reference, degrees):
    x, n = grid([-1.00001, -1, -0.83, -0.2, 0.37, 0.999, 1, 1.00002], [1, 2, 7, *degrees])
    function = getattr(torch.special, name)
    assert_digits(function, lambda x, n: reference(n.astype(int), x), x, n, tolerance=1e-9, floor=1)


def test_huge_orders_take_no_time():
    x, n = kr.asarray([0.0, 1.0, 3.0]), 2.0**52
    middle = np.sqrt(2 / np.pi / n)
    legendre = kr.ops.orthogonal_polynomial(x, n, "legendre").tolist()
    assert abs(legendre[0]) <= middle and legendre[1:] == [1, inf]
    assert kr.ops.orthogonal_polynomial(x, n, "chebyshev_u").tolist()[1:] == [n + 1, inf]
    near_zero = kr.ops.orthogonal_polynomial(x / n, n, "laguerre").numpy()
    np.testing.assert_allclose(near_zero, special.j0(2 * np.sqrt(x.numpy())), 1e-13)
    assert kr.ops.zeta(2, -n / 4 - 0.5).item() == pytest.approx(np.pi**2)
    assert kr.ops.zeta(1e300, x + 0.5).tolist() == [inf, 0, 0]
    assert kr.ops.gammainc(1e300, 1e300).item() == 0.5


def test_an_overflow_keeps_its_sign():
    x = kr.asarray([-1e200, 1e200])
    for family in "chebyshev_t", "hermite_h", "legendre":
        assert kr.ops.orthogonal_polynomial(x, 9, family).tolist() == [-inf, inf]


@pytest.mark.parametrize("name", ["zeta", "gammainc", "gammaincc", *POLYNOMIALS])
def test_edges_of_two_arguments(name):
    function, edges = getattr(torch.special, name), torch.tensor(EDGES, dtype=torch.float64)
    assert_same(lowered(function)(edges[:, None], edges), function(edges[:, None], edges))


def test_edges_of_polygamma():
    def function(x):
        # At the negative poles, eager's first order gives a rounding error where this gives inf.
        return [torch.polygamma(n, x) for n in (0, 2, 3)], torch.polygamma(1, x[x_is_clear])

    x_is_clear = [i for i, x in enumerate(EDGES) if x not in (-1, -2)]
    assert_same(lowered(function)(torch.tensor(EDGES)), function(torch.tensor(EDGES)))


def assert_exact(function, *args):
    torch.testing.assert_close(
        lowered(function)(*args), function(*args), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_frexp_and_ldexp_are_exact(dtype):
    info = torch.finfo(dtype)
    extremes = [info.max, info.tiny, info.tiny * info.eps, -3 * info.tiny * info.eps, 0.1]
    x = torch.tensor([*EDGES, *extremes], dtype=dtype)
    powers = torch.tensor([-(2**31), -2100, -1074, -150, -25, -1, 0, 30, 200, 1024, 2090, 2**30])
    assert_exact(lambda x, n: (*x.frexp(), x[:, None].expand(-1, len(n)).ldexp(n)), x, powers)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_gcd_and_lcm(dtype):
    x = torch.tensor([0, 1, 12, -18, 89, 55, 126, torch.iinfo(dtype).max]).to(dtype)
    assert_exact(lambda x: (x.gcd(x[:, None]), x.lcm(x[:, None])), x)


def test_gradients():
    def function(x):
        names = ["i0", "i0e", "i1", "i1e", "erfcx", "log_ndtr", "digamma"]
        a = x.detach() + 2
        return [
            *(getattr(torch.special, name)(x * 4 - 1.1) for name in names),
            *(torch.special.ndtri(x), x.polygamma(2), torch.special.zeta(a, x), a.igamma(x)),
            *(a.igammac(x), x.frexp()[0], x.ldexp(x), x.ldexp(a.int())),
        ]

    x = torch.linspace(0.1, 0.9, 9, dtype=torch.float64, requires_grad=True)
    assert_same(*(with_gradients(f(x), [x]) for f in (lowered(function), function)))


def test_complex_activations():
    def function(z):
        return z.sigmoid(), torch.nn.functional.silu(z.detach()), z.logaddexp(z[:, None] / 2)

    z = torch.tensor([0, 1 + 2j, -3 + 0.5j, 40 - 1j, -40 + 7j], requires_grad=True)
    assert_same(*(with_gradients(f(z), [z]) for f in (lowered(function), function)))
