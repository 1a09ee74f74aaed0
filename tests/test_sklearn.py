"""The estimators beside scikit-learn's own."""

import importlib
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import linear_model
from sklearn.model_selection import GridSearchCV, GroupKFold, ShuffleSplit, TimeSeriesSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import gpulsq.sklearn as ours
from tests.test_ridge import exact_path, random_data, spoil

NAMES = ["LinearRegression", "Ridge", "RidgeCV"]
ALPHAS = [0.01, 1.0, 10.0, 300.0]
FITTED = "coef_ intercept_ rank_ singular_ alpha_ best_score_ cv_results_ n_features_in_"


def assert_same(device, name, X, y, w, **parameters):
    theirs = getattr(linear_model, name)(**parameters).fit(X, y, w)
    found = getattr(ours, name)(**parameters).fit(device.put(X), device.put(y), w)
    pairs = [
        (a, getattr(found, a), getattr(theirs, a)) for a in FITTED.split() if a in vars(theirs)
    ]
    for what, mine, expected in [*pairs, ("y", found.predict(device.put(X)), theirs.predict(X))]:
        mine = mine.get() if hasattr(mine, "get") else mine
        assert np.shape(mine) == np.shape(expected), what
        np.testing.assert_allclose(mine, expected, rtol=1e-7, atol=1e-9, err_msg=what)
    assert found.score(device.put(X), device.put(y)) == pytest.approx(theirs.score(X, y))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("name", NAMES)
def test_scikit_learns_checks(name):
    check_estimator(getattr(ours, name)())
    check_dataframe_column_names_consistency(name, getattr(ours, name)())


@pytest.mark.parametrize("name", NAMES)
def test_the_parameters_are_scikit_learns(name):
    theirs = getattr(linear_model, name)().get_params()
    assert getattr(ours, name)().get_params().keys() == theirs.keys() | {"device"}


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize("targets", [0, slice(1), slice(3)], ids=["vector", "column", "three"])
@pytest.mark.parametrize("shape", [(30, 4), (9, 15)], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_attributes_match(device, name, shape, targets, fit_intercept):
    X, y, w = random_data(*shape, 3)
    for weights in (None, w):
        assert_same(device, name, X + 5, y[:, targets], weights, fit_intercept=fit_intercept)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Ridge", {"alpha": np.array([0.1, 5, 70])}),
        ("Ridge", {"alpha": 0.0}),
        ("RidgeCV", {"alpha_per_target": True, "store_cv_results": True}),
        ("RidgeCV", {"scoring": "r2", "store_cv_results": True}),
        ("RidgeCV", {"scoring": "neg_mean_absolute_error", "alpha_per_target": True}),
        ("RidgeCV", {"cv": 3}),
        ("RidgeCV", {"cv": TimeSeriesSplit(3), "scoring": "neg_mean_absolute_error"}),
        ("RidgeCV", {"cv": ShuffleSplit(3, test_size=9, random_state=0)}),
    ],
)
def test_options_match(device, name, parameters):
    X, y, w = random_data(40, 5, 3)
    parameters = parameters | ({"alphas": ALPHAS} if name == "RidgeCV" else {})
    for weights in (None, w):
        assert_same(device, name, X, y, weights, **parameters)


def test_groups_reach_the_splitter_and_folds_allow_a_penalty_for_each_target():
    (X, y, _), groups = random_data(40, 5, 3), np.arange(40) % 4
    found = ours.RidgeCV(ALPHAS, cv=GroupKFold(4), alpha_per_target=True).fit(X, y, groups=groups)
    folds = list(GroupKFold(4).split(X, groups=groups))
    expected = [linear_model.RidgeCV(ALPHAS, cv=folds).fit(X, each).alpha_ for each in y.T]
    np.testing.assert_array_equal(found.alpha_, expected)


@pytest.mark.parametrize("constant", [0.1, 70.3])
@pytest.mark.parametrize("model", [ours.LinearRegression(), ours.Ridge(1e-40), ours.RidgeCV([0])])
def test_a_constant_feature_gets_no_slope(device, model, constant):
    _, y, w = random_data(500, 1, 1)
    model.fit(device.put(np.full((500, 1), constant)), device.put(y[:, 0]), device.put(w))
    assert abs(device.get(model.coef_)[0]) < 1e-15
    assert device.get(model.intercept_) == pytest.approx(np.average(y[:, 0], weights=w), rel=1e-12)
    assert getattr(model, "rank_", 0) == 0


@pytest.mark.parametrize("shape", [(16, 6), (7, 6), (6, 9)], ids=str)
@pytest.mark.parametrize("kind", ["offsets", "units", "trap", "trap in units", "constant", "zero"])
def test_hard_data_against_exact_arithmetic(device, kind, shape):
    X, y, w = random_data(*shape, 1)
    spoil(kind, X, y)
    models = ours.LinearRegression(), ours.Ridge(1e-10), ours.Ridge(1.0)
    paths, norms = exact_path(X, y[:, 0], w, [0, 1e-10, 1], True)[0], X.std(axis=0) + 1e-30
    for model, (level, *coef) in zip(models, paths, strict=True):
        model.fit(device.put(X), device.put(y[:, 0]), device.put(w))
        error = np.linalg.norm((device.get(model.coef_) - coef) * norms)
        assert error <= 1e-8 * np.linalg.norm(coef * norms) + 1e-25, model
        assert device.get(model.intercept_) == pytest.approx(level, rel=1e-7)


@pytest.mark.parametrize("kind", ["trap in units", "singleton in units", "outlier"])
def test_a_wide_graded_ridge_with_many_targets(device, kind):
    X, y, w = random_data(10, 16, 40)
    spoil(kind, X, y)
    (_, *coef), norms = exact_path(X, y[:, 0], w, [0.3], True)[0][0], X.std(axis=0)
    found = device.get(ours.Ridge(0.3).fit(device.put(X), device.put(y), w).coef_)[0]
    assert np.linalg.norm((found - coef) * norms) <= 1e-10 * np.linalg.norm(coef * norms)


@pytest.mark.parametrize("shape", [(30, 5), (5, 9)], ids=str)
def test_singular_values_outlast_the_input_and_follow_a_refit(shape):
    X, y, _ = random_data(*shape, 1)
    spoil("trap", X, y)
    expected, model = np.linalg.svdvals(X - X.mean(axis=0)), ours.LinearRegression()
    assert not hasattr(model, "singular_")
    for factor in (1, 3):
        design = X * factor
        model.fit(design, y)
        design[:] = 0
        for fitted in (pickle.loads(pickle.dumps(model)), model):
            np.testing.assert_allclose(fitted.singular_, expected * factor, atol=1e-12)


def test_the_intercept_is_outside_the_norm(device):
    X = np.eye(4)[np.arange(40) % 4]
    assert_same(device, "LinearRegression", X, X @ [1, 2, 3, 4], None)


@pytest.mark.parametrize("name", NAMES)
def test_types_frames_and_pickling(name):
    X, y, _ = random_data(20, 2, 1)
    model = getattr(ours, name)().fit(X.astype("f4"), y[:, 0])
    assert model.coef_.dtype == model.predict(X.astype("f4")).dtype == np.float32
    for library in (pd, pytest.importorskip("polars")):
        frame = library.DataFrame({"u": X[:, 0], "v": X[:, 1]})
        model = pickle.loads(pickle.dumps(model.fit(frame, library.Series(y[:, 0]), 2.0)))
        assert list(model.feature_names_in_) == ["u", "v"]
        with pytest.raises(ValueError, match="same order"):
            model.predict(frame[["v", "u"]])


@pytest.mark.parametrize("name", NAMES)
def test_a_refit_replaces_the_features(name):
    X, y, _ = random_data(20, 3, 1)
    model = getattr(ours, name)().fit(pd.DataFrame(X, columns=list("uvw")), pd.Series(y[:, 0]))
    assert model.feature_names_in_.dtype == object and model.n_features_in_ == 3
    for unnamed in (X[:, :2], pd.DataFrame(X[:, :2])):
        model.fit(pd.DataFrame(X, columns=list("uvw")), y).fit(unnamed, y)
        assert not hasattr(model, "feature_names_in_") and model.n_features_in_ == 2
    with pytest.raises(TypeError, match="string names"):
        model.fit(pd.DataFrame(X, columns=["u", 1, 2]), y)


@pytest.mark.parametrize("shape", [(20, 3), (4, 9)], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_bad_numbers_are_named(device, name, shape):
    (X, y, w), model = random_data(*shape, 2), getattr(ours, name)()
    for inputs, words in [
        ((np.where(X[2, 1] == X, np.nan, X), y, w), r"X\[2, 1\] is NaN"),
        ((X, np.where(y == y[3, 1], np.inf, y), w), r"y\[3, 1\] is infinite"),
        ((X, y, np.where(w == w[1], -1e-9, w)), r"weights\[1\] is negative"),
        ((X, y, 0 * w), "all zero"),
    ]:
        with pytest.raises(ValueError, match=words):
            model.fit(*map(device.put, inputs))


def test_a_pipeline_in_a_grid_search():
    X, y, _ = random_data(40, 5, 2)
    found, expected = (
        GridSearchCV(make_pipeline(StandardScaler(), model()), {"ridge__alpha": ALPHAS}).fit(X, y)
        for model in (ours.Ridge, linear_model.Ridge)
    )
    assert found.best_params_ == expected.best_params_
    np.testing.assert_allclose(found.predict(X), expected.predict(X))


def test_refusals():
    X, y, _ = random_data(20, 2, 2)
    for model in (ours.LinearRegression, ours.Ridge):
        with pytest.raises(ValueError, match="positive=True is not supported"):
            model(positive=True).fit(X, y)
        with pytest.raises(TypeError, match="toarray"):
            model().fit(scipy.sparse.csr_array(X), y)
        with pytest.raises(ValueError, match=r"X\[0, 0\] is NaN"):
            model().fit(np.ma.masked_equal(X, X[0, 0]), y)
    with pytest.raises(ValueError, match="3 penalties"):
        ours.Ridge([1, 2, 3]).fit(X, y)


def test_a_missing_scikit_learn_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    monkeypatch.delitem(sys.modules, "gpulsq.sklearn")
    with pytest.raises(ImportError, match=r"extra \[sklearn\]"):
        importlib.import_module("gpulsq.sklearn")


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_a_polynomial_with_no_gap_at_the_rank_cutoff_still_fits(fit_intercept):
    t = np.linspace(1, 2, 900)
    X, y = np.vander(t, 50), np.sin(5 * t) + 0.01 * np.cos(1e3 * t)
    model = ours.LinearRegression(fit_intercept=fit_intercept).fit(X, y)
    assert np.abs(model.predict(X) - y).max() < 0.03
    assert np.isfinite(model.singular_).all()
