"""Which columns count as dependent, above all in single precision."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import gpulsq
from tests.oracle import exact
from tests.problems import call, fetch, gaussian, low_rank, run


def with_ones(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns]).astype(np.float32)


def years_and_their_squares(others=0):
    t = np.resize(np.arange(2005.0, 2025), 200)
    y = 0.01 * (t - 2015) ** 2 + 0.1 * gaussian(200)
    return with_ones(t, t * t, gaussian((200, others), seed=1)), y.astype(np.float32)


def years_beside_other_columns():
    return years_and_their_squares(12)


def unix_times():
    seconds = np.linspace(0, 3 * 3600, 200)
    return with_ones(1.7e9 + seconds), (seconds / 3600 + 0.1 * gaussian(200)).astype(np.float32)


def by_solve(device, A, b, **options):
    found = run(device, gpulsq.solve, A, b, **options)
    return found.x, found.rank


def by_svd(device, A, b, **options):
    return by_solve(device, A, b, method="svd", **options)


def by_factor(device, A, b, **options):
    found = run(device, call(device, gpulsq.factor, A, **options).solve, b)
    return found.x, found.rank


def by_stack(device, A, b, **options):
    x, rank = by_solve(device, np.stack([A] * 9), np.stack([b] * 9), **options)
    return x[-1], rank[-1]


def by_group(device, A, b, **options):
    found = run(device, gpulsq.solve_groups, A, b, np.zeros(len(A), int), **options)
    return found.x[0], found.rank[0]


def by_window(device, A, b, **options):
    found = run(device, gpulsq.solve_rolling, A, b, len(A), **options)
    return found.x[-1], found.rank[-1]


def by_stream(device, A, b, **options):
    found = run(device, call(device, gpulsq.Accumulator().update, A, b).solve, **options)
    return found.x, found.rank


def by_fit(device, A, b, **options):
    fit = call(device, gpulsq.fit, A, b, intercept=False, **options)
    return fetch(device, fit.coef), fetch(device, fit.rank)


every_route = pytest.mark.parametrize(
    "route", [by_solve, by_svd, by_factor, by_stack, by_group, by_window, by_stream, by_fit]
)


def assert_exact(x, A, b, ridge):
    norms, expected = np.linalg.norm(A.astype(float), axis=0), exact(A, b, ridge=ridge).x
    assert np.linalg.norm(norms * (x - expected)) <= 1e-6 * np.linalg.norm(norms * expected)


@every_route
@pytest.mark.parametrize("ridge", [0.0, 1e-9])
@pytest.mark.parametrize("build", [years_and_their_squares, years_beside_other_columns, unix_times])
def test_real_columns_in_single_precision_are_kept(device, build, ridge, route):
    A, b = build()
    x, rank = route(device, A, b, ridge=ridge)
    assert rank == A.shape[1]
    assert_exact(x, A, b, ridge)


def celsius_and_kelvin():
    c = 10 * gaussian(200, "float32")
    return with_ones(c, c + np.float32(273.15))


@every_route
def test_a_penalty_leaves_one_minimiser_however_small_it_is(device, route):
    A, b = celsius_and_kelvin(), gaussian(200, "float32", seed=1)
    x, rank = route(device, A, b, ridge=1e-9)
    assert rank == 3
    assert_exact(x, A, b, 1e-9)


@every_route
def test_rounding_in_single_precision_is_not_fitted(device, route):
    x, rank = route(device, celsius_and_kelvin(), gaussian(200, "float32", seed=1))
    assert rank == 2
    assert np.abs(x).max() < 0.1


def shares(order):
    parts = np.abs(gaussian((600, 200), "float32")).copy(order)
    return with_ones(parts / parts.sum(axis=1, keepdims=True))


def layer_normed(order):
    X = gaussian((1200, 768), "float32").copy(order)
    return (X - X.mean(axis=1, keepdims=True)) / X.std(axis=1, keepdims=True)


@pytest.mark.parametrize("order", "CF")  # which decides how NumPy's sums round
@pytest.mark.parametrize("build", [shares, layer_normed])
def test_many_columns_that_are_dependent_but_for_rounding(build, order):
    A = build(order)
    assert gpulsq.solve(A, gaussian(len(A), "float32", seed=1)).rank == A.shape[1] - 1


@given(st.integers(2, 12), st.integers(1, 11), st.integers(0, 99))
def test_storing_a_matrix_in_single_precision_never_raises_its_rank(columns, rank, seed):
    rank = min(rank, columns - 1)
    A = (gaussian((30, rank), seed=seed) @ gaussian((rank, columns), seed=seed + 1)).astype("f")
    assert gpulsq.solve(A, gaussian(30, "float32")).rank == rank


@pytest.mark.parametrize("dtype", ["float64", "complex128"])
def test_a_stack_of_long_members_of_two_ranks(device, dtype):
    A = np.stack([low_rank(1024, 4, rank, dtype) for rank in (3, 2)])
    b, expected = gaussian((2, 1024), dtype, seed=5), np.linalg.pinv(A, rtol=1e-10)
    assert_allclose(fetch(device, call(device, gpulsq.pinv, A)), expected, atol=1e-14)
    assert_allclose(
        run(device, gpulsq.solve, A, b).x, np.einsum("mij,mj->mi", expected, b), atol=1e-13
    )
