"""`fit_chunks` and `Accumulator.fit` against `fit` on the same rows in memory."""

import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpulsq
from gpulsq.regression.fit import fit
from gpulsq.streaming.accumulator import Accumulator
from gpulsq.streaming.chunks import Chunk, fit_chunks
from tests.problems import call, dummies, fetch, gaussian, row_weights

N, CUTS = 240, (0, 0, 1, 3, 100, 101, 240)
STATISTICS = (
    "coef",
    "stderr",
    "pvalues",
    "r2",
    "fvalue",
    "loglik",
    "nobs",
    "rank",
    "df_resid",
)
ROW = np.arange(N)
FIRMS = np.array(["b", "a", "ccc"], object)[np.minimum(ROW // 30, ROW % 5) % 3]
COVARIANCES = [
    *({"cov": cov} for cov in ("classical", "HC0", "HC1", "HC2", "HC3", "HAC")),
    {"cov": "HAC", "lags": 7},
    {"clusters": (ROW % 17,)},
    {"clusters": (ROW // 4, (ROW % 23).astype(str))},
]


def table(k=2, gaps=False):
    X = gaussian((N, 3)) + np.array([0, 50, 0])
    y = X @ gaussian((3, k), seed=1) + gaussian((N, k), seed=2) * (1 + X[:, :1] ** 2)
    if gaps:
        X[7, 1] = y[150:153, 0] = y[2, -1] = np.nan
    return X, y


def assert_same(found, expected, device=None):
    for name in STATISTICS:
        value, wanted = getattr(found, name), getattr(expected, name)
        value = value if device is None else fetch(device, value)
        assert (value.shape, value.dtype) == (wanted.shape, wanted.dtype), name
        slack = 1e-8 if value.dtype.itemsize == 8 else 1e-4
        assert_allclose(value, wanted, rtol=slack, atol=1e-12, err_msg=name)
    assert found.cov_type == expected.cov_type


def reader(X, y, weights=None, groups=None, clusters=(), cuts=CUTS):
    def read():
        read.passes += 1
        for rows in (slice(*ends) for ends in pairwise(cuts)):
            parts = (None if part is None else part[rows] for part in (X, y, weights, groups))
            yield Chunk(*parts, tuple(labels[rows] for labels in clusters))

    read.passes = 0
    return read


def compare(X, y, weights=None, groups=None, clusters=(), device=None, **options):
    read = reader(X, y, weights, groups, clusters)
    found = fit_chunks(read, names=None, targets=None, device=device, **options)
    assert_same(
        found, fit(X, y, weights=weights, groups=groups, cluster=clusters or None, **options)
    )
    assert read.passes == 1 + (found.cov_type != "classical")
    return found


@pytest.mark.parametrize("options", COVARIANCES, ids=lambda options: options.get("cov", "cluster"))
@pytest.mark.parametrize("groups", [None, FIRMS], ids=["whole", "groups"])
@pytest.mark.parametrize("gaps", [False, True])
def test_every_covariance(device, options, groups, gaps):
    place = "cpu" if device.name == "numpy" else "cuda"
    extra = {"weights": row_weights(N), "missing": "drop"} if gaps else {}
    found = compare(*table(gaps=gaps), groups=groups, device=place, **extra, **options)
    if groups is not None:
        assert_array_equal(found.keys, ["a", "b", "ccc"])


@pytest.mark.parametrize("cov", ["classical", "HC3"])
@pytest.mark.parametrize("options", [{}, {"intercept": False}, {"ridge": 3.0}, {"missing": "drop"}])
def test_a_dummy_trap_and_a_row_of_leverage_one(cov, options):
    X, y = table()
    X = np.column_stack([X, dummies(N, 3)[0][:, 1:], ROW == 50])
    compare(X, y, cov=cov, **options)


def test_groups_too_small_to_fit():
    compare(*table(1), groups=np.minimum(ROW // 3, 5) + (ROW == 200), cov="HC1")


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("options", [{}, {"intercept": False}, {"ridge": 2.0}])
def test_an_accumulator_fits_like_fit(device, dtype, options):
    (X, y), weights, accumulator = (a.astype(dtype) for a in table()), row_weights(N), Accumulator()
    for rows in (slice(*ends) for ends in pairwise(CUTS)):
        call(device, accumulator.update, X[rows], y[rows, 0], weights[rows])
    found = accumulator.fit(names=["a", "b", "c"], **options)
    device.get(found.coef)
    assert_same(found, fit(X, y[:, 0], weights=weights, **options), device)
    assert found.terms[-3:] == ["a", "b", "c"]


def test_what_an_accumulator_cannot_fit():
    X, y = table()
    with pytest.raises(gpulsq.InputError, match="keeps no rows"):
        Accumulator().update(X, y).fit(cov="HC1")
    with pytest.raises(gpulsq.InputTypeError, match="real"):
        Accumulator().update(X * 1j, y).fit()
    with pytest.raises(gpulsq.ShapeError, match="names"):
        Accumulator().update(X, y).fit(names=["a"])


def test_an_ill_conditioned_fit_needs_one_pass():
    X = np.vander(np.linspace(3, 9, N), 10)[:, :-1]
    y = X.sum(axis=1, keepdims=True) + gaussian((N, 1))
    compare(X, y)


@pytest.mark.parametrize("groups", [None, FIRMS])
def test_errors_name_the_row_and_the_column(groups):
    X, y = table()
    names = {"names": ["a", "b", "c"], "targets": ["u", "v"]}
    y[130, 1] = np.inf
    with pytest.raises(gpulsq.NonFiniteError, match="Row 130 of column 'v' is infinite"):
        fit_chunks(reader(X, y, groups=groups), missing="drop", **names)
    X[100, 2] = np.nan
    with pytest.raises(gpulsq.NonFiniteError, match="Row 100 of column 'c' is NaN"):
        fit_chunks(reader(X, y, groups=groups), **names)


def test_rows_that_change_or_never_come_are_refused():
    once = reader(*table())()
    with pytest.raises(gpulsq.InputError, match="changed"):
        fit_chunks(lambda: once, names=None, targets=None, cov="HC0")
    with pytest.raises(gpulsq.InputError, match="no rows"):
        fit_chunks(list, names=None, targets=None)
    with pytest.raises(gpulsq.InputError, match="single cluster"):
        fit_chunks(reader(*table(), clusters=(ROW * 0,)), names=None, targets=None)


@pytest.mark.parametrize("cov", ["HAC", "cluster"])
def test_memory_does_not_grow_with_the_rows(cov):
    X, labels = gaussian((5000, 4)), np.arange(5000) % 50
    chunk = Chunk(X, gaussian((5000, 1), seed=1), None, labels % 3, (labels,) * (cov == "cluster"))

    def peak(count):
        tracemalloc.start()
        fit_chunks(lambda: [chunk] * count, names=None, targets=None, cov=cov)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    peak(40)
    assert peak(40) < peak(4) + 1e6
