"""A problem with no rows has no answer, on every route."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpulsq
from tests.oracle import assert_solves
from tests.problems import METHODS, call, fetch, gaussian, part, run

every_method = pytest.mark.parametrize("method", METHODS)
with_and_without_ridge = pytest.mark.parametrize("ridge", [0.0, 0.5])


def assert_no_answer(solution):
    for values in (solution.x, solution.rss, solution.cond):
        assert np.isnan(values).all()
    assert not np.any(solution.ok)
    assert not np.any(solution.rank)
    assert np.all(solution.method == "none")


@every_method
@with_and_without_ridge
@pytest.mark.parametrize("shape", [(12, 3), (3, 50), (40_000, 12)])
@pytest.mark.parametrize("cause", ["weights", "gaps in b", "gaps in A"])
def test_one_problem(device, cause, shape, ridge, method):
    A, b = gaussian(shape), gaussian(shape[0], seed=1)
    options = {"method": method, "ridge": ridge, "missing": "drop"}
    if cause == "weights":
        options |= {"weights": np.zeros(len(b)), "missing": "raise"}
    else:
        (b if cause == "gaps in b" else A[:, 1])[:] = np.nan
    assert_no_answer(run(device, gpulsq.solve, A, b, **options))
    factor = call(device, gpulsq.factor, A, **options)
    assert_no_answer(run(device, factor.solve, b))
    if cause != "gaps in b":
        assert (fetch(device, factor.rank), factor.method) == (0, "none")


@every_method
@with_and_without_ridge
@pytest.mark.parametrize("dtype", ["float64", "complex64"])
def test_one_member_target_or_group_among_others(device, dtype, ridge, method):
    A, b = gaussian((40, 12, 3), dtype), gaussian((40, 12), dtype, seed=1)
    b[5] = 0  # this one fits nothing too, but has rows
    weights = np.ones(b.shape, b.real.dtype)
    weights[2] = 0
    options = {"method": method, "ridge": ridge}
    labels = np.arange(40).repeat(12)
    rows = A.reshape(-1, 3), b.ravel(), labels
    for found in (
        run(device, gpulsq.solve, A, b, weights=weights, **options),
        run(device, gpulsq.solve_groups, *rows, weights=weights.ravel(), **options),
    ):
        assert_no_answer(part(found, 2))
        assert_array_equal(found.ok, np.arange(40) != 2)
        assert_solves(part(found, 5), A[5], b[5], ridge=ridge)
    gaps = np.where(weights > 0, b, np.nan).T
    found = run(device, gpulsq.solve, A[0], gaps, missing="drop", **options)
    assert_no_answer(part(found, (..., 2)))
    assert_solves(found, A[0], gaps, missing="drop", ridge=ridge)


@with_and_without_ridge
def test_rows_of_zeros_are_rows(device, ridge):
    weights = np.zeros(20_000)
    weights[-1] = 1
    A, b = np.zeros((20_000, 6)), np.zeros(20_000)
    found = run(device, gpulsq.solve, A, b, weights=weights, ridge=ridge)
    assert found.ok
    assert_array_equal(found.x, 0)


@every_method
@with_and_without_ridge
def test_a_window(device, ridge, method):
    A, b, weights = gaussian((30, 1)), gaussian(30, seed=1), np.ones(30)
    weights[10:20] = 0
    options = {"weights": weights, "method": method, "ridge": ridge, "min_rows": 1}
    found = run(device, gpulsq.solve_rolling, A, b, 6, **options)
    assert_no_answer(part(found, slice(15, 20)))
    assert found.ok.sum() == 25


@every_method
@with_and_without_ridge
def test_a_stream(device, ridge, method):
    A, b = gaussian((12, 3)), gaussian((12, 2), seed=1)
    b[:, 0] = np.nan
    stream = gpulsq.Accumulator(missing="drop")
    call(device, stream.update, A[:0], b[:0])
    assert_no_answer(run(device, stream.solve, method=method, ridge=ridge))
    call(device, stream.update, A, b)
    found = run(device, stream.solve, method=method, ridge=ridge)
    assert_no_answer(part(found, (..., 0)))
    assert_solves(found, A, b, missing="drop", ridge=ridge)


@with_and_without_ridge
@pytest.mark.parametrize("intercept", [False, True])
def test_a_fit(device, intercept, ridge):
    X, y = gaussian((20, 2)), gaussian((20, 2), seed=1)
    options = {"intercept": intercept, "ridge": ridge}
    fit = call(device, gpulsq.fit, X, y, weights=np.zeros(20), **options)
    assert np.isnan(device.get(fit.coef)).all()
    assert np.isnan(device.get(fit.stderr)).all()


def test_lstsq_keeps_numpys_zeros(device):
    A, b = np.zeros((0, 3)), np.zeros((0, 2))
    for found, expected in zip(
        call(device, gpulsq.lstsq, A, b), np.linalg.lstsq(A, b), strict=True
    ):
        assert_allclose(fetch(device, found), expected)
