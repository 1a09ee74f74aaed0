"""A fit with far more terms than rows holds no d x d matrix, and loses nothing by that."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpulsq
from gpulsq.errors import NonFiniteError
from gpulsq.regression import wide
from tests.problems import call, fetch, gaussian

STATISTICS = (
    *("coef", "stderr", "cov", "pvalues", "estimable", "ok", "rank", "nobs", "df_resid"),
    *("df_model", "rss", "tss", "r2_adj", "fvalue", "aic", "loo_risk", "fitted", "leverage"),
)
COVARIANCES = {
    "classical": {},
    "HC1": {"cov": "HC1"},
    "HC3": {"cov": "HC3"},
    "HAC": {"cov": "HAC"},
    "cluster": {"cluster": np.arange(24) % 8},
}


def wide_data(kind):
    X, y = gaussian((24, 60)), gaussian((24, 2), seed=1) + 5
    if kind == "units":
        X = (X + 30) * np.geomspace(0.1, 1e3, 60)
    if kind == "repeated rows":  # three kinds of row, and a dummy that the data identify
        X = X[np.arange(24) % 3]
        X[:, 7] = np.arange(24) % 2
    return X, y, np.resize([1, 2, 0.5, 1, 0, 3, 1], 24)


def assert_same(device, found, expected):
    scale = np.nanmax(np.abs(np.append(expected, 1e-6)))
    assert_allclose(fetch(device, found), expected, rtol=1e-6, atol=1e-7 * scale)


@pytest.mark.parametrize("covariance", COVARIANCES)
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("ridge", [0.0, 300.0])
@pytest.mark.parametrize("kind", ["plain", "units", "repeated rows"])
def test_every_result_is_that_of_the_general_route(
    device, monkeypatch, kind, ridge, intercept, covariance
):
    if device.xp is not np and (kind, intercept, covariance) != ("repeated rows", True, "HC1"):
        pytest.skip("two cases are enough for a device, which may be emulated")
    X, y, weights = wide_data(kind)
    options = {"ridge": ridge, "intercept": intercept, "weights": weights} | COVARIANCES[covariance]
    expected = gpulsq.fit(X, y, **options)
    monkeypatch.setattr(wide, "LEAST_COLUMNS", 0)
    found = call(device, gpulsq.fit, X, y, **options)
    assert found._e.whitener.shape[2] <= len(X)
    for name in STATISTICS:
        assert_same(device, getattr(found, name), getattr(expected, name))
    new = np.vstack([X[:2], X[0] + 1])
    ends = call(device, found.predict, new, interval="confidence")
    for pair in zip(ends, expected.predict(new, interval="confidence"), strict=True):
        assert_same(device, *pair)
    for contrasts in (["x7"], ["x7", "x8"], expected.terms[:40]):
        assert_same(device, found.f_test(contrasts).fvalue, expected.f_test(contrasts).fvalue)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("ridge", [0.0, 50.0])
def test_memory_stays_near_that_of_the_data(ridge, dtype):
    X, y = gaussian((40, 4000), dtype), gaussian(40, dtype, seed=1)
    tracemalloc.start()
    try:
        fit = gpulsq.fit(X, y, ridge=ridge)
        str(fit.summary()), fit.leverage, fit.predict(X, interval="prediction")
        copy = pickle.loads(pickle.dumps(fit))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * 4000**2 / 4
    X, y = X.astype(float), y.astype(float)
    if ridge:
        centred = X - X.mean(axis=0)
        slopes = centred.T @ np.linalg.solve(centred @ centred.T + ridge * np.eye(40), y - y.mean())
        expected = np.append(y.mean() - X.mean(axis=0) @ slopes, slopes)
    else:
        expected = np.linalg.lstsq(np.column_stack([np.ones(40), X]), y)[0]
    assert copy.coef.dtype == dtype
    assert_allclose(copy.coef, expected, rtol=1e-6, atol=1e-13)


@pytest.mark.parametrize("ridge", [0.0, 1.0])
def test_missing_values(ridge):
    X, y = gaussian((10, 300)), gaussian((10, 2), seed=1)
    X[3, 200] = y[5, 0] = np.nan
    with pytest.raises(NonFiniteError, match="200"):
        gpulsq.fit(X, y[:, 1], ridge=ridge)
    assert not gpulsq.fit(X, y, ridge=ridge, missing="propagate").ok.any()
    both = gpulsq.fit(X, y, ridge=ridge, missing="drop").coef
    for target, dropped in enumerate([[3, 5], [3]]):
        rest = np.delete(X, dropped, axis=0), np.delete(y[:, target], dropped)
        alone = gpulsq.fit(X, y[:, target], ridge=ridge, missing="drop").coef
        expected = gpulsq.fit(*rest, ridge=ridge).coef
        assert_allclose([alone, both[:, target]], [expected] * 2, atol=1e-12)
