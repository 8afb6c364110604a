"""Elementwise results that the samples cannot take from NumPy, or do not tell apart."""

from math import inf, nan, pi

import numpy as np
import pytest

import keyrail as kr


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("floor_divide", (inf, -2.0), -inf),
        ("floor_divide", (-1.0, inf), -0.0),
        ("floor_divide", (0.0, -3.0), -0.0),
        ("floor_divide", (-(2**63), -1), -(2**63)),
        ("floor_divide", (7, 0), 0),
        ("remainder", (-(2**63), -1), 0),
        ("remainder", (4.0, -2.0), -0.0),
        ("remainder", (-1.0, inf), inf),
        ("nextafter", (0.0, -0.0), -0.0),
        ("ceil", (-0.5,), -0.0),
        ("sign", (-0.0,), 0.0),
        ("log2", (2.0**-1074,), -1074.0),
        ("log10", (1e15,), 15.0),
        ("logaddexp", (-inf, -inf), -inf),
        ("logaddexp", (1e308, 1e308), 1e308),
        ("expm1", (complex(-0.0, 0),), 0j),
        ("expm1", (complex(inf, 0),), complex(inf, 0)),
        ("expm1", (complex(nan, 0),), complex(nan, 0)),
        ("expm1", (complex(-inf, inf),), complex(-1, 0)),
        ("expm1", (1e-20 + 1e-20j,), 1e-20 + 1e-20j),
        ("log1p", (1e-20 + 1e-20j,), 1e-20 + 1e-20j),
        ("acosh", (complex(0, nan),), complex(nan, pi / 2)),
        ("tanh", (complex(inf, 2),), complex(1, 0)),
        ("tanh", (complex(0, inf),), complex(0, nan)),
        ("sign", (complex(inf, nan),), complex(nan, nan)),
        ("sign", (complex(1.2e308, 1.6e308),), pytest.approx(0.6 + 0.8j, rel=1e-15)),
        ("round", (1e300, 100), 1e300),
        ("round", (0.5, 400), 0.5),
        ("round", (-1e300, -400), -0.0),
    ],
)
def test_value(name, arguments, expected):
    actual = getattr(kr, name)(kr.asarray(arguments[0]), *arguments[1:]).item()
    if isinstance(expected, int | float | complex):
        assert repr(actual) == repr(expected)  # It tells the zeros apart, and lets NaN equal NaN.
    else:
        assert actual == expected


def test_nextafter_takes_a_step_of_bfloat16():
    x = kr.asarray([1, -1, 0, inf], kr.bfloat16)
    assert kr.nextafter(x, 2).tolist() == [1 + 2**-7, -1 + 2**-8, 2**-133, kr.finfo(x).max]


def test_divmod():
    x = kr.asarray([7, -7])
    assert [part.tolist() for part in divmod(x, 2)] == [[3, -4], [1, 1]]
    assert [part.tolist() for part in divmod(np.int8(9), x)] == [[1, -2], [2, -5]]
    with pytest.raises(TypeError, match="divmod"):
        divmod(x, "2")


def test_pythons_round():
    assert repr(round(kr.asarray(2.5))) == "2"
    assert round(kr.asarray([0.125, 0.375]), 2).tolist() == [0.12, 0.38]


def test_augmented_assignment_writes_in_place():
    x = alias = kr.asarray([100, -100], kr.int16)
    x //= 7
    x <<= 3
    x %= 100
    x >>= 1
    assert x is alias and x.tolist() == [6, 40]


def test_the_parts_of_a_complex_tensor_can_be_written():
    z = kr.asarray([1 + 2j, 3 + 4j])[::-1]
    z.real += 10
    z.imag = [5, 6]
    kr.imag(z)[0] = 0
    assert z.tolist() == [13, 11 + 6j]


def test_a_real_tensor_has_no_imaginary_part_to_write():
    x = kr.ones(2)
    assert x.real is x and x.imag.tolist() == [0, 0]
    with pytest.raises(ValueError, match="read-only"):
        x.imag = 1
