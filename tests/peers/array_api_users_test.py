"""Libraries that are written to the array API run unchanged on Keyrail, and give NumPy's values."""

import einops.array_api
import numpy as np
import pytest
import scipy.fft
import scipy.signal
import scipy.special
import scipy.stats
import sklearn
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import StandardScaler

import keyrail as kr

RNG = np.random.default_rng(0)
LABELS = np.arange(90) % 3
X = RNG.standard_normal((90, 5)) + 2 * RNG.standard_normal((3, 5))[LABELS]
TARGETS = X @ RNG.standard_normal(5) + RNG.standard_normal(90)


def compare(function, *arrays, tolerance=1e-9):
    expected = function(*arrays)
    with sklearn.config_context(array_api_dispatch=True):
        actual = function(*(kr.asarray(array, copy=True) for array in arrays))
    assert isinstance(actual, kr.Tensor)
    np.testing.assert_allclose(
        actual.numpy(), expected, rtol=tolerance, atol=tolerance, strict=True
    )


@pytest.mark.parametrize(
    ("estimator", "method", "y"),
    [
        (PCA(3, svd_solver="full"), "transform", LABELS),
        (PCA(3, svd_solver="covariance_eigh"), "transform", LABELS),
        (Ridge(solver="svd"), "predict", TARGETS),
        (LinearDiscriminantAnalysis(), "predict_proba", LABELS),
        (LinearDiscriminantAnalysis(), "predict", LABELS),
        (LogisticRegression(), "predict_proba", LABELS),
        (GaussianMixture(3, init_params="random", random_state=0), "score_samples", LABELS),
        (StandardScaler(), "transform", LABELS),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_scikit_learn(estimator, method, y):
    def run(x, y):
        return getattr(sklearn.clone(estimator).fit(x, y), method)(x)

    compare(run, X, y, tolerance=1e-7)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: scipy.fft.rfft(x, axis=0),
        lambda x: scipy.special.logsumexp(x, axis=1),
        scipy.stats.zscore,
        lambda x: scipy.signal.fftconvolve(x, x[:7, :3], mode="same"),
    ],
    ids=["rfft", "logsumexp", "zscore", "fftconvolve"],
)
def test_scipy(function):
    compare(function, X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: einops.array_api.rearrange(x, "(a b) c -> b (c a)", a=9),
        lambda x: einops.array_api.reduce(x, "(a b) c -> c a", "mean", a=9),
        lambda x: einops.array_api.repeat(x, "a c -> a (r c)", r=2),
        lambda x: einops.array_api.pack([x, x[:, 0]], "a *")[0],
    ],
    ids=["rearrange", "reduce", "repeat", "pack"],
)
def test_einops(function):
    compare(function, X)
