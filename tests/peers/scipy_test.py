"""SciPy with its default settings, under which it treats a tensor as it would an array."""

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse

import keyrail as kr

TARGET = kr.asarray([1.0, -2.0, 0.5])


def loss(x):
    return np.sum(np.square(x - TARGET))


@pytest.mark.parametrize("method", ["BFGS", "CG", "L-BFGS-B", "Newton-CG", "SLSQP", "TNC"])
def test_an_optimizer_takes_our_gradients(method):
    def both(x):
        return kr.value_and_grad(loss)(kr.array(x))

    found = scipy.optimize.minimize(both, kr.zeros(3), jac=True, method=method)
    np.testing.assert_allclose(found.x, TARGET, atol=1e-5)


def test_an_optimizer_takes_a_result_of_numpy():
    found = scipy.optimize.minimize(loss, np.zeros(3))
    np.testing.assert_allclose(found.x, TARGET, atol=1e-5)


def test_matrices_are_made_from_tensors():
    assert scipy.linalg.toeplitz(TARGET[:2]).tolist() == [[1, -2], [-2, 1]]
    assert (scipy.sparse.csr_array(kr.eye(3) * 2) @ TARGET).tolist() == [2, -4, 1]
