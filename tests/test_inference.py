"""The statistics of `fit`, against certified values, statsmodels and constructions."""

import os
import pickle
import re
from functools import reduce
from itertools import pairwise
from operator import add
from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

from gpulsq import InputError, solve
from gpulsq.options import Options
from gpulsq.problem import Problem
from gpulsq.regression import model, rows
from gpulsq.regression.fit import fit
from gpulsq.regression.sandwich import tile_sums
from gpulsq.regression.summaries import fit_from_summaries
from gpulsq.solvers.system import System
from tests.test_reference import CEILINGS, read_nist

COVARIANCES = ("classical", "HC0", "HC1", "HC2", "HC3", "HAC", "one-way", "two-way")
THEIR_NAMES = {
    "coef": "params",
    "stderr": "bse",
    "tvalues": "tvalues",
    "pvalues": "pvalues",
    "r2": "rsquared",
    "r2_adj": "rsquared_adj",
    "fvalue": "fvalue",
    "f_pvalue": "f_pvalue",
    "df_resid": "df_resid",
    "df_model": "df_model",
    "nobs": "nobs",
    "rss": "ssr",
    "sigma2": "scale",
    "loglik": "llf",
    "aic": "aic",
    "bic": "bic",
}


def sample(n=120, d=3, k=None, seed=0):
    """X, y, weights, and two columns of cluster labels."""
    random = np.random.default_rng(seed)
    X, labels = random.normal(size=(n, d)) + 1, random.integers((11, 14), size=(n, 2))
    y = X @ random.normal(size=(d, k or 1)) / 3 + random.normal(size=(n, k or 1)) * (1 + X[:, :1])
    y += random.normal(size=(11, 1))[labels[:, 0]] + random.normal(size=(14, 1))[labels[:, 1]]
    return X, y if k else y[:, 0], random.uniform(0.5, 2, n), labels


def keywords(cov, labels, put=np.asarray):
    if cov.endswith("way"):
        return {"cluster": put(labels[:, 0] if cov == "one-way" else labels)}
    return {"cov": cov}


def theirs(X, y, cov="classical", labels=None, weights=None, intercept=True, lags=None, **options):
    A = np.column_stack([np.ones(len(X)), X]) if intercept else X
    extra = {"maxlags": lags} if cov == "HAC" else None
    if cov.endswith("way"):
        codes = np.column_stack([np.unique(way, return_inverse=True)[1] for way in labels.T])
        cov, extra = "cluster", {"groups": codes[:, 0] if cov == "one-way" else codes}
    problem = sm.OLS(y, A) if weights is None else sm.WLS(y, A, weights)
    options = {"use_t": True} | options
    return problem.fit(cov_type=cov.replace("classical", "nonrobust"), cov_kwds=extra, **options)


def agree(device, ours, reference, at=(), target=None):
    # Their two-way covariance may be indefinite, and then F means nothing.
    definite = np.linalg.eigvalsh(reference.cov_params())[0] > 0
    for name, their_name in THEIR_NAMES.items():
        if definite or name not in ("fvalue", "f_pvalue"):
            with np.errstate(invalid="ignore"):
                expected = getattr(reference, their_name)
            found = device.get(getattr(ours, name))[at]
            found = found[..., target] if found.ndim > np.ndim(expected) else found
            assert_allclose(found, expected, rtol=1e-8, err_msg=name)


@pytest.mark.parametrize("name", CEILINGS)
def test_nist(device, name):
    if not (folder := os.environ.get("GPULSQ_REFERENCE_DATA")):
        pytest.skip("GPULSQ_REFERENCE_DATA does not name a folder of reference data")
    A, y, _, _ = read_nist(Path(folder), name)
    header = "\n".join((Path(folder) / "nist" / f"{name}.dat").read_text().splitlines()[30:60])
    stderr = np.array(re.findall(r"^\s*B\d+\s+\S+\s+(\S+)", header, re.M), float)
    sigma, r2 = (float(re.search(rf"{x} +([-\d]\S+)", header)[1]) for x in ("Deviation", "Squared"))
    ones = not name.startswith("NoInt")
    for intercept in {ones, False}:
        found = fit(device.put(A[:, intercept:]), device.put(y), intercept=intercept)
        close = {"rtol": 1e-7 if name == "Filip" else 1e-10, "atol": 1e-12 * (sigma == 0)}
        assert_allclose(device.get(found.stderr), stderr, **close)
        assert_allclose(device.get(found.sigma), sigma, **close)
        assert_allclose(device.get(found.r2), r2, **close)


def test_petersen(device):
    panel = np.loadtxt(Path(sm.__file__).parent / "stats" / "tests" / "test_data.txt")
    firm, year, x, y = map(device.put, panel.T)
    for options, published in [
        ({"cov": "HC1"}, [0.0284, 0.0284]),
        ({"cluster": firm}, [0.0670, 0.0506]),
        ({"cluster": year}, [0.0234, 0.0334]),
        ({"cluster": (firm, year)}, [0.0651, 0.0536]),
    ]:
        assert_allclose(device.get(fit(x, y, **options).stderr), published, atol=5e-5)


def test_grunfeld():
    frame = sm.datasets.grunfeld.load_pandas().data[:200]
    found = fit("invest ~ value + capital", frame, cluster="firm")
    assert_allclose(found.coef, [-42.714369, 0.11556216, 0.23067849], rtol=1e-6)
    assert_allclose(found.stderr, [20.425203, 0.01589434, 0.08496711], rtol=1e-6)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("cov", COVARIANCES)
def test_every_statistic_matches_statsmodels(device, cov, weighted):
    X, y, w, labels = sample()
    w, put, get = w if weighted else None, device.put, device.get
    for use_t in (None, False):
        options = keywords(cov, labels, put) | {"weights": put(w) if weighted else None}
        ours = fit(put(X), put(y), use_t=use_t, **options)
        reference = theirs(X, y, cov, labels, w, use_t=use_t is None)
        agree(device, ours, reference)
        assert_allclose(get(ours.cov), reference.cov_params(), rtol=1e-9)
        assert_allclose(get(ours.conf_int(0.9)), reference.conf_int(0.1), rtol=1e-9)
        R, value = np.array([[0, 1, -1, 0], [1, 0, 0, 2.0]]), np.array([0.1, 0.5])
        t, expected = ours.t_test(R, value), reference.t_test((R, value))
        assert_allclose(get(t.tvalues), expected.tvalue)
        assert_allclose(get(t.pvalues), expected.pvalue)
        assert_allclose(get(t.upper), expected.conf_int()[:, 1])
        f, expected = ours.f_test(R, value), reference.f_test((R, value))
        assert_allclose([get(f.fvalue), get(f.pvalue)], [expected.fvalue, expected.pvalue])
        new = reference.get_prediction(sm.add_constant(X[:5] * 2), weights=np.full(5, 3.0))
        new.df = getattr(reference, "df_resid_inference", new.df)  # as their conf_int does
        new.dist_args = (new.df,) if reference.use_t else ()
        mean, *ends = map(get, ours.predict(put(X[:5] * 2), interval="confidence"))
        assert_allclose(mean, new.predicted_mean)
        assert_allclose(np.transpose(ends), new.conf_int())
        _, *ends = map(get, ours.predict(put(X[:5] * 2), interval="prediction", weights=3))
        assert_allclose(np.transpose(ends), new.conf_int(obs=True))
    assert_allclose(get(ours.resid), reference.resid)
    assert_allclose(get(ours.fitted), reference.fittedvalues)
    whitened = sm.OLS(reference.model.wendog, reference.model.wexog).fit().get_influence()
    assert_allclose(get(ours.leverage), whitened.hat_matrix_diag)
    assert_allclose(get(ours.loo_risk), whitened.ess_press / len(y))


@pytest.mark.parametrize("cov", ["classical", "HC1"])
def test_a_constant_in_the_design_is_found(device, cov):
    X, y, _, labels = sample()
    for design in (X, np.c_[X, np.full(len(y), 2.5)], np.c_[X, np.eye(3)[labels[:, 0] % 3]]):
        ours = fit(device.put(design), device.put(y), intercept=False, cov=cov)
        # They give no robust F where the constant is implicit, so take the equivalent design.
        same = (
            theirs(design[:, :-1], y, cov) if design is not X else theirs(X, y, cov, None, None, 0)
        )
        for name in ("r2", "r2_adj", "fvalue", "df_model"):
            assert_allclose(device.get(getattr(ours, name)), getattr(same, THEIR_NAMES[name]))


@pytest.mark.parametrize("cov", COVARIANCES)
def test_many_tiles(cov):
    X, y, w, labels = sample(70_000, 8)
    y[::7], kept = np.nan, np.arange(len(y)) % 7 > 0
    ours = fit(X, y, weights=w, missing="drop", **keywords(cov, labels))
    reference = theirs(X[kept], y[kept], cov, labels[kept], w[kept])
    assert_allclose(ours.stderr, reference.bse, rtol=1e-9)
    assert_allclose([ours.r2, ours.loglik], [reference.rsquared, reference.llf], rtol=1e-10)


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("cov", COVARIANCES)
def test_many_targets(device, cov, gaps):
    X, Y, _, labels = sample(k=5)
    if gaps:
        Y[:30, 1] = Y[::3, 4] = X[50, 1] = Y[labels[:, 0] == 2, 2] = np.nan
    ours = fit(device.put(X), device.put(Y), missing="drop", **keywords(cov, labels, device.put))
    R = np.eye(4)[2:]
    for t in range(5):
        kept = np.isfinite(Y[:, t] + X[:, 1])
        reference = theirs(X[kept], Y[kept, t], cov, labels[kept])
        agree(device, ours, reference, target=t)
        assert_allclose(device.get(ours.f_test(R).fvalue)[t], reference.f_test(R).fvalue)
        assert_allclose(device.get(ours.resid)[kept, t], reference.resid)
        assert np.isnan(device.get(ours.resid)[~kept, t]).all()


@pytest.mark.parametrize("cov", COVARIANCES)
def test_stacks(device, cov):
    parts = [sample(k=2, seed=seed) for seed in range(3)]
    X, Y, w = (np.stack([part[i] for part in parts]) for i in range(3))
    labels, put = parts[0][3], device.put
    own = fit(put(X), put(Y), weights=put(w), **keywords(cov, labels, put))
    shared = fit(put(X[:1]), put(Y), **keywords(cov, labels, put))
    for i in range(3):
        agree(device, own, theirs(X[i], Y[i, :, 1], cov, labels, w[i]), i, 1)
        agree(device, shared, theirs(X[0], Y[i, :, 1], cov, labels), i, 1)
    assert_allclose(device.get(own.predict(put(X))), device.get(own.fitted))
    assert_allclose(device.get(shared.predict(put(X[0]))), device.get(shared.fitted))


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("cov", COVARIANCES)
def test_groups(device, cov, gaps):
    X, Y, w, labels = sample(500, k=2)
    groups = np.random.default_rng(1).permutation(np.repeat([5, 7, 8, 9], [90, 92, 91, 227]))
    Y[::9, 1] = np.nan if gaps else 0
    put, get = device.put, device.get
    options = keywords(cov, labels, put) | {"weights": put(w), "missing": "drop"}
    ours = fit(put(X), put(Y), groups=put(groups), **options)
    predicted = ours.predict(put(X), groups=put(groups), interval="prediction")
    for g, key in enumerate(get(ours.keys)):
        kept = (groups == key) & np.isfinite(Y[:, 1])
        reference = theirs(X[kept], Y[kept, 1], cov, labels[kept], w[kept])
        agree(device, ours, reference, g, 1)
        assert_allclose(get(ours.resid)[kept, 1], reference.resid)
        if cov != "two-way":
            new = reference.get_prediction(sm.add_constant(X[kept]), weights=np.ones(kept.sum()))
            new.dist_args = (getattr(reference, "df_resid_inference", new.df),)
            new.df = new.dist_args[0]
            assert_allclose(get(predicted.upper)[kept, 1], new.conf_int(obs=True)[:, 1])
        leverage = get(ours.leverage)
        assert_allclose((leverage[:, 1] if gaps or leverage.ndim > 1 else leverage)[kept].sum(), 4)


@pytest.mark.parametrize("window", [45, "expanding"])
@pytest.mark.parametrize("cov", ["classical", "HC3", "HAC", "one-way"])
def test_windows(device, cov, window):
    X, y, w, labels = sample()
    y[60], put = np.nan, device.put
    options = keywords(cov, labels, put) | {"weights": put(w), "missing": "drop", "min_rows": 30}
    ours = fit(put(X), put(y), window=window, **options)
    assert np.isnan(device.get(ours.stderr)[:29]).all()
    for end in (29, 44, 45, 77, 119):
        kept = range(0 if window == "expanding" else max(0, end - 44), end + 1)
        kept = [i for i in kept if i != 60]
        reference = theirs(X[kept], y[kept], cov, labels[kept], w[kept])
        agree(device, ours, reference, end)
        assert_allclose(device.get(ours.resid)[end], reference.resid[-1])


def test_an_outlier_leaves_no_trace_in_later_windows():
    X, y, _, _ = sample()
    y[10] = 1e12
    assert_allclose(fit(X, y, window=20).r2[30], theirs(X[11:31], y[11:31]).rsquared, rtol=1e-11)


@pytest.mark.parametrize("lags", [0, 1, 30, 119])
def test_hac_lags(lags):
    X, y, _, _ = sample()
    assert_allclose(fit(X, y, cov="HAC", lags=lags).stderr, theirs(X, y, "HAC", lags=lags).bse)


@pytest.mark.parametrize("cov", COVARIANCES)
def test_rows_of_weight_zero_do_not_exist(device, cov):
    X, y, _, labels = sample(100, 1)
    w = (np.arange(100) % 10 == 0) * 1.0
    X[1], y[2] = np.inf, np.nan
    ours = fit(*map(device.put, (X, y)), weights=device.put(w), **keywords(cov, labels, device.put))
    assert device.get(ours.df_resid) == 8
    agree(device, ours, theirs(X[::10], y[::10], cov, labels[::10]))


def test_a_constant_feature_is_flagged(device):
    _, y, w, _ = sample()
    found = fit(device.put(np.full(len(y), 0.1)), device.put(y), weights=device.put(w))
    assert device.get(found.rank) == 1
    assert not device.get(found.estimable).any()
    assert np.isnan(device.get(found.fvalue))


@pytest.mark.parametrize("cov", ["classical", "HC3", "one-way"])
def test_the_dummy_trap(device, cov):
    X, y, _, labels = sample(d=1)
    g, get = labels[:, 1] % 2, device.get
    found = fit(device.put(np.c_[g, 1 - g, X]), device.put(y), **keywords(cov, labels, device.put))
    reference = theirs(np.c_[g, X], y, cov, labels)
    assert_array_equal(get(found.estimable), [False, False, False, True])
    assert np.isnan(get(found.pvalues)[:3]).all()
    assert_allclose(get(found.pvalues)[3], reference.pvalues[2])
    assert_allclose(get(found.fvalue), reference.fvalue)
    assert_allclose(get(found.t_test({"x0": 1, "x1": -1}).pvalues), reference.pvalues[1])
    assert np.isnan(get(found.t_test("x0").pvalues))
    assert np.isnan(get(found.f_test(["x0", "x2"]).pvalue))
    lower = get(found.predict(device.put([[1.0, 0, 3], [1, 1, 3]]), interval="confidence").lower)
    assert_array_equal(np.isnan(lower), [False, True])
    assert "Not estimable" in str(found.summary())


@pytest.mark.parametrize("cov", ["HC2", "HC3"])
def test_a_dummy_for_a_single_row(device, cov):
    X, y, _, _ = sample()
    found = fit(device.put(np.c_[X, np.arange(len(y)) == 0]), device.put(y), cov=cov)
    assert_allclose(device.get(found.stderr), [*theirs(X[1:], y[1:], cov).bse, np.nan])
    assert np.isnan(device.get(found.fvalue))
    assert "leverage one" in str(found.summary())


@pytest.mark.parametrize("cov", COVARIANCES)
@pytest.mark.parametrize("n", [3, 4])
def test_no_residual_degrees_of_freedom(device, cov, n):
    X, y, _, labels = sample(n)
    found = fit(device.put(X), device.put(y), **keywords(cov, labels, device.put))
    assert device.get(found.df_resid) == 0
    for name in ("stderr", "pvalues", "sigma2", "fvalue", "r2_adj", "aic"):
        assert np.isnan(device.get(getattr(found, name))).all(), name
    assert "No residual degrees" in str(found.summary())


def test_too_few_clusters(device):
    X, y, _, labels = map(device.put, sample())
    with pytest.raises(InputError, match="single cluster"):
        fit(X, y, cluster=labels[:, 0] * 0)
    with pytest.raises(InputError, match="single cluster"):
        fit(X, y, cluster=labels[:, 0], weights=labels[:, 0] == 3)
    within = fit(X, y, cluster=labels[:, 0] % 2, groups=labels[:, 0] % 2)
    assert np.isnan(device.get(within.stderr)).all()
    assert np.isnan(device.get(fit(X, y, cluster=labels[:, 0] % 3).fvalue))


def test_a_constant_target_has_no_r2():
    X, _, w, _ = sample()
    found = fit(X, np.full(len(X), 0.1), weights=w)
    assert np.isnan([found.r2, found.fvalue]).all()


@pytest.mark.parametrize("cov", ["classical", "HC3", "HAC", "two-way"])
def test_units_and_offsets_do_not_matter(cov):
    X, y, _, labels = sample()
    X, y = np.round(X * 64), np.round(y * 64)
    plain = fit(X, y, **keywords(cov, labels))
    moved = fit((X + 2.0**30) * [2.0**-600, 1, 2.0**600], y + 2.0**30, **keywords(cov, labels))
    assert_allclose(moved.tvalues[1:], plain.tvalues[1:], rtol=1e-6)
    assert_allclose([moved.r2, moved.fvalue], [plain.r2, plain.fvalue], rtol=1e-6)


def test_ridge(device):
    X, y, _, _ = sample()
    A = sm.add_constant(X)
    operator = np.linalg.solve(A.T @ A + np.diag([0, 40, 40, 40]), A.T)
    maker = np.eye(len(y)) - A @ operator
    sigma2 = np.sum((maker @ y) ** 2) / np.sum(maker**2)
    found = fit(device.put(X), device.put(y), ridge=40)
    assert_allclose(device.get(found.coef), operator @ y)
    assert_allclose(device.get(found.cov), sigma2 * operator @ operator.T)
    assert_allclose(device.get(found.stderr) ** 2, sigma2 * (operator**2).sum(axis=1))
    assert_allclose(device.get(found.loo_risk), np.mean((maker @ y / maker.diagonal()) ** 2))
    robust = fit(device.put(X), device.put(y), ridge=40, cov="HC0")
    assert_allclose(device.get(robust.stderr) ** 2, operator**2 @ (maker @ y) ** 2)


@pytest.mark.parametrize("d", [3, 30])
def test_leave_one_out_equals_refitting(device, d):
    X, y, _, _ = sample(12, d)
    errors = [y[i] - X[i] @ solve(np.delete(X, i, 0), np.delete(y, i)).x for i in range(12)]
    found = fit(device.put(X), device.put(y), intercept=False)
    assert_allclose(device.get(found.loo_risk), np.mean(np.square(errors)))


@pytest.mark.parametrize("cov", ["HC3", "one-way"])
def test_covariances_too_large_to_keep(device, monkeypatch, cov):
    X, Y, _, labels = map(device.put, sample(k=7))
    kept = fit(X, Y, **keywords(cov, labels, lambda x: x))
    for module in (rows, model):
        monkeypatch.setattr(module, "KEPT_MEAT", 40)
    found = fit(X, Y, **keywords(cov, labels, lambda x: x))
    for name in ("stderr", "fvalue", "cov"):
        assert_allclose(device.get(getattr(found, name)), device.get(getattr(kept, name)))


@pytest.mark.parametrize("cov", [cov for cov in COVARIANCES if cov != "HAC"])
def test_summaries_and_blocks_give_the_same_fit(device, cov):
    X, y, w, labels = sample()
    put, sums = device.put, None
    e = fit(put(X), put(y), weights=put(w))._e
    ways = {"one-way": 1, "two-way": 2}.get(cov, 0)
    if cov != "classical":
        problem = Problem(put(X), put(y), put(w), Options(), None, intercept=True)
        system, kind = System.whole(problem, problem.source), "cluster" if ways else cov
        runs = [slice(*ends) for ends in pairwise([0, 0, 1, 3, 20, 30, 40, 50, 60, 100, 120])]
        with problem.backend.session():
            blocks = [
                tile_sums(
                    kind,
                    system.tile(run),
                    e.coef,
                    e.whitener,
                    tuple(labels[run].T.astype(str)[:ways]),
                )
                for run in runs
            ]
        sums = reduce(add, pickle.loads(pickle.dumps(blocks)) if device.name == "numpy" else blocks)
    parts = ("coef", "whitener", "null", "rank", "rss", "tss", "nobs", "log_weights")
    found = fit_from_summaries(**{p: getattr(e, p) for p in parts}, vectors=True, sandwich=sums)
    agree(device, found, theirs(X, y, cov, labels, w))
    for name in ("resid", "fitted", "leverage", "loo_risk"):
        with pytest.raises(InputError, match=f"{name} needs the rows"):
            getattr(found, name)
