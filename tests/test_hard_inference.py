"""Inference on data that invite a false certainty, in memory, in chunks and on Dask."""

import pickle

import dask.array as da
import mpmath
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from gpulsq import Accumulator, InputError, fit
from gpulsq.streaming.chunks import Chunk, fit_chunks
from tests.test_inference import sample, theirs


def in_chunks(X, y, weights=None, groups=None, cluster=None, **options):
    ways = cluster if isinstance(cluster, tuple) else () if cluster is None else (cluster,)

    def read():
        for at in (slice(first, first + 40) for first in range(0, len(X), 40)):
            parts = [None if part is None else part[at] for part in (X, y, weights, groups)]
            yield Chunk(*parts, tuple(way[at] for way in ways))

    return fit_chunks(read, names=None, targets=None, **options)


def on_dask(X, y, **options):
    return fit(da.from_array(X, (40, -1)), y, **options)


@pytest.fixture(params=[fit, in_chunks, on_dask])
def route(request):
    return request.param


@pytest.mark.parametrize("cov", ["HC1", "HAC", "cluster"])
def test_robust_errors_take_the_t_law(route, cov):
    X, y, _, labels = sample()
    options, df = ({"cluster": labels[:, 0] % 6}, 5) if cov == "cluster" else ({"cov": cov}, 116)
    found, normal = route(X, y, **options), route(X, y, use_t=False, **options)
    assert_allclose(found.pvalues, 2 * stats.t.sf(abs(found.tvalues), df))
    assert_allclose(found.conf_int()[:, 1], found.coef + stats.t.ppf(0.975, df) * found.stderr)
    assert_allclose(normal.pvalues, 2 * stats.norm.sf(abs(found.tvalues)))


@pytest.mark.parametrize("design", ["times", "large dummies", "small dummies", "zeros"])
@pytest.mark.parametrize("cov", ["HC1", "HAC"])
def test_f_with_dependent_columns_in_far_apart_units(route, design, cov):
    random = np.random.default_rng(0)
    step, y = random.integers(10**4, size=(300, 1)), random.normal(size=300)
    t, dummies = 1.7e18 + 2.0**36 * step, np.eye(3)[random.integers(3, size=300)]
    unit = {"large dummies": 2.0**70, "small dummies": 2.0**-70}.get(design, 1)
    X = np.c_[t, dummies * unit, dummies * t, np.zeros((300, int(design == "zeros")))]
    expected = theirs(np.c_[dummies[:, 1:], dummies * step], y, cov).fvalue
    assert_allclose(route(X, y, cov=cov).fvalue, expected, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["f", "d"])
@pytest.mark.parametrize("offset", [0, 100_000])
def test_a_covariance_that_is_exactly_zero(route, dtype, offset):
    _, y, _, labels = sample()
    g = labels[:, 0] % 4
    X, y = np.eye(4, dtype=dtype)[g][:, 1:], (y + offset).astype(dtype)
    found = route(X, y, cluster=g)
    for values in (found.stderr, found.pvalues, found.cov, found.fvalue, found.conf_int()):
        assert np.isnan(values).all()
    assert np.isnan([found.t_test([0, 1, -1, 0]).pvalues, found.f_test("x0").pvalue]).all()
    assert np.isnan(found.predict(X[:2], interval="confidence").lower).all()
    assert "zero or negative" in str(found.summary())


def test_only_the_errors_that_are_zero_are_withheld(device):
    x, y, _, _ = sample(d=1)
    g = np.arange(120) % 4
    x = x[:, 0] - np.array([x[g == level].mean() for level in range(4)])[g]
    X = np.c_[x + np.eye(4)[g][:, 1], np.eye(4)[g][:, 1:]]
    found = fit(device.put(X), device.put(y), cluster=device.put(g))
    with np.errstate(invalid="ignore"):
        expected = theirs(X, y, "one-way", g[:, None]).bse
    assert_allclose(device.get(found.stderr), np.where([0, 1, 1, 0, 0], expected, np.nan))
    assert np.isnan(device.get(found.t_test({"x0": 1, "x1": 1}).stderr))


@pytest.mark.parametrize("cov", ["HC0", "HC1", "HAC"])
def test_a_level_of_one_row_has_no_robust_error(route, cov):
    _, y, _, _ = sample()
    X = np.eye(2)[(np.arange(120) == 7) * 1]
    assert_array_equal(np.isnan(route(X, y, intercept=False, cov=cov).pvalues), [False, True])


def test_single_precision_keeps_a_tiny_p(route):
    x, noise = np.random.default_rng(0).normal(size=(2, 200, 1)).astype("f")
    found = route(x, (2.5 * x + noise)[:, 0])
    t = mpmath.mpf(float(found.tvalues[1]))
    expected = float(mpmath.betainc(99, 0.5, 0, 198 / (198 + t * t), regularized=True))
    assert 0 < expected < 1e-60
    for p in (found.pvalues[1], found.f_pvalue, found.t_test("x0").pvalues):
        assert_allclose(p, expected, rtol=1e-4)
    assert_allclose([found.f_test("x0").pvalue, found.to_dict()["p"][1]], expected, rtol=1e-4)


UNITS = [(2.0**-660, 1), (2.0**660, 1), (1, 2.0**-564), (1, 2.0**564), (2.0**-500, 2.0**-564)]


def assert_same_but_for_units(found, plain, unit, weight, get=np.asarray):
    powers = {"coef": 1, "stderr": 1, "tvalues": 0, "pvalues": 0, "r2": 0, "fvalue": 0}
    for name, power in powers.items():
        assert_allclose(get(getattr(found, name)) / unit**power, getattr(plain, name), 1e-8)
    assert_allclose(get(found.sigma) / unit / weight**0.5, plain.sigma)
    assert_allclose(get(found.conf_int()) / np.asarray(unit)[..., None], plain.conf_int())


@pytest.mark.parametrize(("unit", "weight"), UNITS)
@pytest.mark.parametrize("cov", ["classical", "HC3", "HAC", "cluster"])
def test_extreme_units(route, cov, unit, weight):
    X, y, w, labels = sample()
    options = {"cluster": labels[:, 0]} if cov == "cluster" else {"cov": cov}
    plain = fit(X, y, weights=w, **options)
    found = pickle.loads(pickle.dumps(route(X, y * unit, weights=w * weight, **options)))
    assert_same_but_for_units(found, plain, unit, weight)
    assert_allclose(found.loglik + len(y) * np.log(unit), plain.loglik)
    assert_allclose(found.t_test("x1", unit).tvalues, plain.t_test("x1", 1).tvalues)
    assert_allclose(found.f_test("x1", unit).fvalue, plain.f_test("x1", 1).fvalue)
    new = found.predict(X[:3], interval="prediction", weights=weight)
    assert_allclose(np.array(new) / unit, plain.predict(X[:3], interval="prediction"))


@pytest.mark.parametrize("cov", ["classical", "HC3"])
@pytest.mark.parametrize("way", ["plain", "no intercept", "gaps", "groups", "window", "stack"])
def test_each_target_has_its_own_units(device, way, cov):
    X, Y, _, labels = sample(k=5)
    unit, put, get = 2.0 ** np.array([-660, 0, 660, -530, 300]), device.put, device.get
    Y[::7, 0] = np.nan if way == "gaps" else 0
    X, Y = (np.stack([X, X[::-1]]), np.stack([Y, Y])) if way == "stack" else (X, Y)
    options = {"cov": cov} | {
        "no intercept": {"intercept": False},
        "gaps": {"missing": "drop"},
        "groups": {"groups": labels[:, 0] % 3},
        "window": {"window": 50},
    }.get(way, {})
    plain, found = fit(X, Y, **options), fit(put(X), put(Y * unit), **options)
    assert_same_but_for_units(found, plain, unit, 1, get)
    assert_allclose(get(found.resid) / unit, plain.resid)
    by = {"groups": options["groups"]} if way == "groups" else {}
    assert_allclose(get(found.predict(put(X), **by)) / unit, plain.predict(X, **by))
    assert_allclose(get(found.rss)[..., 4] / unit[4] ** 2, plain.rss[..., 4])


def test_extreme_units_on_the_other_routes():
    X, Y, w, labels = sample(k=2)
    unit, g = np.array([2.0**-660, 1]), labels[:, 0] % 3
    assert_same_but_for_units(Accumulator().update(X, Y * unit).fit(), fit(X, Y), unit, 1)
    found = in_chunks(X, Y * unit, groups=g, cov="HC1")
    assert_same_but_for_units(found, fit(X, Y, groups=g, cov="HC1"), unit, 1)
    stack = fit(da.from_array(np.stack([X, X]), (1, -1, -1)), np.stack([Y, Y * unit]))
    assert_allclose(stack.stderr[1] / unit, fit(X, Y).stderr)
    single = fit(X.astype("f"), Y.astype("f"), weights=w * 1e-170, cov="HC3")
    assert single.stderr.dtype == single.resid.dtype == np.float32
    assert_allclose(single.stderr, fit(X, Y, weights=w, cov="HC3").stderr, rtol=1e-5)


LABELS = {
    "floats": lambda codes, gaps: np.where(gaps, np.nan, codes),
    "objects": lambda codes, gaps: np.where(gaps, None, codes.astype(str)),
    "masked": lambda codes, gaps: np.ma.masked_array(codes, gaps),
    "dates": lambda codes, gaps: np.where(gaps, np.datetime64("NaT"), codes.astype("M8[D]")),
}


@pytest.mark.parametrize("kind", LABELS)
@pytest.mark.parametrize("role", ["cluster", "groups", "both"])
@pytest.mark.parametrize("why", ["dropped", "weight zero"])
def test_a_row_that_does_not_count_needs_no_label(route, kind, role, why):
    X, y, w, codes = sample(200)
    gaps = (np.arange(200) < 45) | (np.arange(200) % 9 == 0)
    (y if why == "dropped" else w)[gaps] = np.nan if why == "dropped" else 0
    groups, one, two = (LABELS[kind](c, gaps) for c in (codes[:, 0] % 2, *(codes % 10).T))

    def call(route, rows):
        options = {"weights": w[rows], "missing": "drop" if why == "dropped" else "raise"}
        options |= {} if role == "cluster" else {"groups": groups[rows]}
        options |= {} if role == "groups" else {"cluster": (one[rows], two[rows])}
        return route(X[rows], y[rows], **options)

    assert_allclose(call(route, slice(None)).stderr, call(fit, ~gaps).stderr)
    y[81], w[81] = 1, 1
    with pytest.raises(InputError, match=r"(\[81\]|row 80: \w+\[1\]) is missing"):
        call(route, slice(None))


@pytest.mark.parametrize("library", [pd, pl])
def test_null_labels_in_a_frame(library):
    X, y, _, codes = sample(d=1)
    ids = [None, *(2**60 + codes[1:, 0] % 3).tolist()]  # too close together for floats
    ids = pd.array(ids, "Int64") if library is pd else ids
    frame = library.DataFrame({"x": X[:, 0], "y": np.r_[np.nan, y[1:]], "id": ids})
    assert fit("y ~ x", frame, cluster="id", missing="drop").n_clusters == 3
    by_group = fit("y ~ x", frame, groups="id", missing="drop")
    assert_array_equal(by_group.keys, 2**60 + np.arange(3))
    assert_array_equal(np.isnan(by_group.fitted), np.arange(120) == 0)


def test_missing_labels_on_a_device(device):
    X, y, w, codes = sample()
    w[3], labels = 0, np.where(np.arange(120) == 3, np.nan, codes[:, 0])
    found = fit(device.put(X), device.put(y), weights=device.put(w), cluster=device.put(labels))
    assert_allclose(device.get(found.stderr), fit(X, y, weights=w, cluster=codes[:, 0]).stderr)
