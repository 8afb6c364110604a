"""What the samples cannot show: NumPy's habits, signs of zero, and named results."""

import numpy as np
import pytest

import keyrail as kr

ARRAY = np.random.default_rng(0).standard_normal((4, 5))


@pytest.mark.parametrize("name", ["mean", "prod", "var", "std", "cumsum", "cumprod"])
@pytest.mark.parametrize("options", [{}, {"axis": 1}, {"axis": 0, "dtype": np.float32}])
def test_numpys_functions_call_the_methods(name, options):
    actual, expected = (getattr(np, name)(x, **options) for x in (kr.asarray(ARRAY), ARRAY))
    assert isinstance(actual, kr.Tensor)
    np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-5, strict=True)


def test_ddof_is_another_name_for_correction():
    x, out = kr.asarray(ARRAY), kr.empty(5)
    assert x.std(0, ddof=1, out=out) is out
    np.testing.assert_allclose(out.numpy(), ARRAY.std(0, ddof=1))
    with pytest.raises(ValueError, match="var: give correction=1 or ddof=2"):
        kr.var(x, correction=1, ddof=2)


def test_the_sort_method_works_in_place():
    x = kr.array(ARRAY)
    assert x.sort(0) is None
    assert x.tolist() == np.sort(ARRAY, 0).tolist()


@pytest.mark.parametrize("dtype", [kr.float16, kr.bfloat16, kr.float32, kr.float64])
@pytest.mark.parametrize("descending", [False, True])
def test_zeros_of_both_signs_keep_their_order(dtype, descending):
    values = np.random.default_rng(0).choice([0.0, -0.0, 1.0, -1.0], 300).tolist()
    actual = kr.sort(kr.asarray([kr.nan, *values], dtype=dtype), descending=descending)
    assert repr(actual.tolist()) == repr([*sorted(values, reverse=descending), kr.nan])


@pytest.mark.parametrize("dtype", [kr.float32, kr.float64])
def test_a_running_sum_of_negative_zeros(dtype):
    assert repr(kr.full(40, -0.0, dtype=dtype).cumsum().tolist()) == repr([-0.0] * 40)


def test_a_sorter_may_not_count_from_the_end():
    with pytest.raises(IndexError, match="index -2 is out of range"):
        kr.searchsorted([3, 1, 2], [2, 9], sorter=[-2, -1, 0])


def test_the_parts_of_a_set_have_names():
    x = kr.asarray([[5, 3], [5, 5]])
    parts = {
        "values": [3, 5],
        "indices": [1, 0],
        "inverse_indices": [[1, 0], [1, 1]],
        "counts": [1, 3],
    }
    for found in [kr.unique_all(x), kr.unique_counts(x), kr.unique_inverse(x)]:
        for name, part in found._asdict().items():
            assert part.tolist() == parts[name]
