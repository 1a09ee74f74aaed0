"""Ridge paths and the estimators have the solver's rank rule, and never lose the fit."""

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import gpulsq
from gpulsq.regression.ridge import tall
from gpulsq.sklearn import LinearRegression, Ridge, RidgeCV
from tests.oracle import exact
from tests.problems import call, fetch, gaussian
from tests.test_ridge import by_label, exact_path

with_and_without_intercept = pytest.mark.parametrize("intercept", [True, False])


def powers(rows, degree, low=0.0, high=10.0, dtype="float64"):
    t = np.linspace(low, high, rows)
    X = t[:, None] ** np.arange(1, degree + 1)
    return X.astype(dtype), (np.sin(t) + 0.1 * gaussian(rows)).astype(dtype)


def objective(device, X, y, coef, level, alpha):
    coef, level = fetch(device, coef).astype(float), fetch(device, level)
    return ((X.astype(float) @ coef + level - y) ** 2).sum() + alpha * coef @ coef


@with_and_without_intercept
@pytest.mark.parametrize("alpha", [0.0, 1e-6, 1.0])
@pytest.mark.parametrize("shape", [(200, 40), (20, 30)], ids=str)
def test_high_powers_are_fitted(device, shape, alpha, intercept):
    if device.xp is not np and (shape, alpha, intercept) != ((20, 30), 1e-6, True):
        pytest.skip("one case is enough for a device, which may be emulated")
    X, y = powers(*shape)
    # Twelve powers are within reach of exact arithmetic, and more can only fit better.
    few = X[:, :12]
    bound = objective(device, few, y, exact(few, y, ridge=alpha).x, 0.0, alpha)
    ridge = call(device, Ridge(alpha, fit_intercept=intercept).fit, X, y)
    lines = [(ridge.coef_, ridge.intercept_)]
    if not alpha:
        plain = call(device, LinearRegression(fit_intercept=intercept).fit, X, y)
        lines.append((plain.coef_, plain.intercept_))
        assert np.isfinite(device.get(plain.singular_)).all()
    path = call(device, gpulsq.ridge_cv, X, y, [alpha], intercept=intercept, cv=2)
    for coef, level in [*lines, (path.coef, path.intercept)]:
        assert objective(device, X, y, coef, level, alpha) <= 1.05 * bound


def test_high_powers_with_a_penalty_for_each_target():
    X, y = powers(200, 40)
    alphas, y = np.array([1.0, 1e80, 1e-6, 1.0]), y[:, None] * [1, 2, 3, 4]
    model = Ridge(alphas).fit(X, y)
    for target, alpha in enumerate(alphas):
        expected = gpulsq.fit(X, y[:, target], ridge=alpha).predict(X)
        assert_allclose(model.predict(X)[:, target], expected, atol=0.01)


@pytest.mark.parametrize("cv", [None, 4])
def test_high_powers_are_scored_as_refits_are(cv):
    X, y = powers(48, 19)
    weights, alphas = np.resize([1.0, 2.0, 0.0, 0.5], 48), [1e-6, 1e30, 1e-2]
    labels = np.arange(48) if cv is None else np.arange(48) // 4 % cv
    errors = np.zeros(3)
    for train, test in by_label(labels):
        for at, alpha in enumerate(alphas):
            fit = gpulsq.fit(X[train], y[train], weights=weights[train], ridge=alpha)
            errors[at] += weights[test] @ (fit.predict(X[test]) - y[test]) ** 2 / weights.sum()
    found = gpulsq.ridge_cv(X, y, alphas, weights=weights, cv=cv and labels)
    assert_allclose(found.errors, errors, rtol=0.02)
    if cv is None:
        model = RidgeCV(alphas, store_cv_results=True).fit(X, y, weights)
        assert_allclose(model.cv_results_.sum(axis=0) / weights.sum(), errors, 0.02)


@pytest.mark.parametrize(
    "case", [(8, 30, 1, 3), (12, 16, 0, 10), (20, 30, 1, 3), (10, 12, 0, 10)], ids=str
)
@pytest.mark.parametrize("alpha", [0.0, 1e-6])
def test_rounding_the_coefficients_to_single_precision_keeps_the_fit(case, alpha):
    X, y = powers(*case, dtype="float32")
    x = gpulsq.solve(X, y, ridge=alpha).x
    path = gpulsq.ridge_cv(X, y, [alpha], cv=2)
    lines = [(x, 0.0), (path.coef, path.intercept)]
    for targets in (y, y.astype(float)):
        model = Ridge(alpha).fit(X, targets)
        lines.append((model.coef_, model.intercept_))
    for coef, level in lines:
        assert objective(None, X, y, coef, level, alpha) < 0.5 * y @ y


def test_a_year_and_its_square_in_single_precision(device):
    t = np.resize(np.arange(2005.0, 2025), 60)
    X = np.column_stack([t, t * t]).astype("f")
    y = (0.01 * (t - 2015) ** 2 + 0.1 * gaussian(60)).astype("f")
    coefs, errors = exact_path(X, y, np.ones(60), [0, 1e-4], True)
    plain, ridge = (call(device, model.fit, X, y) for model in (LinearRegression(), Ridge(1e-4)))
    assert_allclose([device.get(plain.coef_), device.get(ridge.coef_)], coefs[:, 1:], rtol=1e-5)
    found = call(device, gpulsq.ridge_cv, X, y, [0, 1e-4])
    assert_allclose(device.get(found.errors), errors, rtol=1e-5)


def test_only_a_penalty_of_zero_takes_single_precision_rounding_for_zero(device):
    celsius, y = 10 * gaussian(40, "float32"), gaussian(40, "float32", seed=1)
    X, ones = np.column_stack([celsius, celsius + np.float32(273.15)]), np.ones(40)
    found = device.get(call(device, gpulsq.ridge_cv, X, y, [1e-9, 0, 1]).errors)
    assert_allclose(found[::2], exact_path(X, y, ones, [1e-9, 1], True)[1], rtol=1e-5)
    assert_allclose(found[1], exact_path(X[:, :1], y, ones, [0], True)[1], rtol=1e-5)


@with_and_without_intercept
@pytest.mark.parametrize("seconds", [1e2, 1e5, 1e8])
def test_a_repeated_row_among_unix_times(device, seconds, intercept):
    X, y, alphas = gaussian((5, 20)), gaussian(5, seed=1), [0, 1e-3, 1.0]
    X[:, :4] = 1.7e9 + seconds * X[:, :4]
    X[1] = X[0]
    found = call(device, gpulsq.ridge_cv, X, y, alphas, intercept=intercept)
    errors = exact_path(X, y, np.ones(5), alphas, intercept)[1]
    assert_allclose(device.get(found.errors), errors, rtol=1e-6)


@given(st.integers(0, 999), st.booleans())
def test_a_wide_design_has_the_solvers_rank(seed, intercept):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(7, 12)) * 10.0 ** rng.integers(-6, 7, 12)
    X = (X + 1e9 * (rng.random(12) < 0.2) * np.abs(X[0]))[rng.integers(0, 7, 7)]
    model = LinearRegression(fit_intercept=intercept).fit(X, rng.normal(size=7))
    assert model.rank_ == len(np.unique(X, axis=0)) - intercept


@with_and_without_intercept
def test_large_repeated_columns_of_a_very_wide_design_share_their_coefficient(device, intercept):
    X, y = gaussian((8, 1100)), gaussian(8, seed=1)
    X[:, 5] = X[:, 900] = 1e9 + 1e8 * X[:, 5]
    found = call(device, gpulsq.ridge_cv, X, y, [1.0], intercept=intercept)
    # Two copies of a column act as one that is longer by the root of two.
    merged = np.delete(X, 900, axis=1)
    merged[:, 5] *= 2**0.5
    expected = gpulsq.fit(merged, y, ridge=1.0, intercept=intercept)
    assert_allclose(device.get(found.coef)[[5, 900]], expected.coef[5 + intercept] / 2**0.5, 1e-8)
    assert_allclose(found.predict(X), expected.predict(merged), atol=1e-9)


def with_lone_rows(kind):
    X = np.column_stack([gaussian((24, 3)), np.eye(24)[:, :5]])
    if kind == "every level":
        X = np.column_stack([X, 1 - X[:, 3:].sum(axis=1)])
    if kind == "units":
        X[:, :2] *= [1e-5, 1e6]
    if kind == "collinear":
        X[:, 1] = X[:, 0] + 1e-3 * X[:, 1]
    return X, gaussian(24, seed=1), np.linspace(0.5, 2, 24)


@with_and_without_intercept
@pytest.mark.parametrize("kind", ["plain", "every level", "units", "collinear"])
def test_dummies_that_occur_once_need_no_refits(device, monkeypatch, kind, intercept):
    (X, y, weights), alphas, factored = with_lone_rows(kind), [0, 1e-8, 1e-3, 10], []
    monkeypatch.setattr(tall, "decompose", lambda s, f=tall.decompose: factored.append(s) or f(s))
    found = call(device, gpulsq.ridge_cv, X, y, alphas, weights=weights, intercept=intercept)
    assert len(factored) == 1
    errors = exact_path(X, y, weights, alphas, intercept)[1]
    assert_allclose(device.get(found.errors), errors, rtol=1e-6)


@pytest.mark.parametrize("outlier", [1e7, 1e12, 1e16, 1e30])
def test_an_outlier_is_not_taken_for_a_dummy(device, outlier):
    X, y, weights = with_lone_rows("plain")
    X[9, 1] = outlier
    found = call(device, gpulsq.ridge_cv, X, y, [1e-8, 1.0], weights=weights)
    assert_allclose(device.get(found.errors), exact_path(X, y, weights, [1e-8, 1], True)[1], 1e-6)


@pytest.mark.parametrize("exponent", [-660, 660])
@pytest.mark.parametrize(("cv", "per_target"), [(None, True), (None, False), (3, True)])
def test_the_units_of_y_never_change_the_choice_of_penalty(device, cv, per_target, exponent):
    X, alphas = gaussian((30, 4)), [1e-3, 3.0, 1e3]
    y = X @ gaussian((4, 2), seed=1) * [0.3, 0.0] + gaussian((30, 2), seed=2)
    y = y if per_target else np.column_stack([y, np.zeros(30)])
    ordinary = gpulsq.ridge_cv(X, y, alphas, cv=cv, per_target=per_target)
    assert alphas[0] not in ordinary.alpha  # which a tie would give
    scaled = np.ldexp(y, exponent)
    found = call(device, gpulsq.ridge_cv, X, scaled, alphas, cv=cv, per_target=per_target)
    assert_allclose(fetch(device, found.alpha), ordinary.alpha)
    assert_allclose(np.ldexp(fetch(device, found.coef), -exponent), ordinary.coef)
    model = RidgeCV(alphas, cv=cv, alpha_per_target=per_target)
    chosen = model.fit(X, y).alpha_
    assert_allclose(call(device, model.fit, X, scaled).alpha_, chosen)


@given(
    rows=st.integers(4, 20),
    spare=st.integers(-2, 3),
    span=st.sampled_from([(1, 3), (5, 6), (50, 51), (2000, 2010)]),
    alpha=st.sampled_from([1e-20, 1e-12, 1e-6]),
)
@example(rows=6, spare=2, span=(2000, 2010), alpha=1e-6)
def test_a_tiny_penalty_in_single_precision_never_loses_the_fit(rows, spare, span, alpha):
    degree = min(rows + spare, int(38 / np.log10(span[1])))
    X, y = powers(rows, degree, *span, dtype="float32")
    model, stream = Ridge(alpha).fit(X, y), gpulsq.Accumulator().update(X, y)
    lines = [(gpulsq.solve(X, y, ridge=alpha).x, 0.0), (stream.solve(ridge=alpha).x, 0.0)]
    for coef, level in [*lines, (model.coef_, model.intercept_)]:
        assert objective(None, X, y, coef, level, alpha) < y @ y
