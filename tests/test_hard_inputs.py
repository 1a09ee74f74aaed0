"""Hard inputs that do not fit the table in `hard_cases`: long, empty, masked or not finite."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpulsq import factor, pinv, solve, solve_rolling
from gpulsq.errors import NonFiniteError
from tests import routes
from tests.hard_cases import Hard
from tests.oracle import assert_solves, exact, promise, scaled_error
from tests.problems import METHODS, call, dummies, fetch, gaussian, run, target, with_spectrum

every_method = pytest.mark.parametrize("method", METHODS)
LONG_ROUTES = [routes.by_solve, routes.by_svd, routes.by_lstsq, routes.by_factor, routes.by_stack]
LONG_ROUTES += [routes.by_group, routes.by_accumulator]


def long_float32():
    x = np.linspace(5, 6, 200_000, dtype=np.float32)
    return np.column_stack([np.ones_like(x), x]), 3 - 2 * x, [3, -2], 2


def long_dummy_trap_and_a_tiny_column():
    (A, level), z = dummies(5000, 4), gaussian(5000)
    return np.column_stack([A, 1e-12 * z]), level + 1 + 3 * z, [2, -1, 0, 1, 2, 3e12], 5


@pytest.mark.parametrize("build", [long_float32, long_dummy_trap_and_a_tiny_column])
@pytest.mark.parametrize("route", LONG_ROUTES)
def test_many_rows_change_neither_the_rank_nor_the_digits(device, build, route):
    A, b, expected, expected_rank = build()
    x, rank = route(device, Hard(A, b))
    assert rank == expected_rank
    assert scaled_error(A, b, fetch(device, x), np.array(expected)) <= promise(A.dtype).error


@every_method
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize(("n", "d"), [(50, 4), (38, 45), (100_000, 4)])
def test_a_non_finite_entry_is_named(device, method, value, n, d):
    A, b = gaussian((n, d)), gaussian(n, seed=1)
    row = max(37, n - 13)
    A[row, 2] = value
    with pytest.raises(NonFiniteError, match=rf"\bA\b.*\b{row}\b.*\b2\b"):
        run(device, solve, A, b, method=method)
    A[row, 2], b[row] = 0, value
    with pytest.raises(NonFiniteError, match=rf"\bb\b.*\b{row}\b"):
        run(device, solve, A, b, method=method)


@pytest.mark.parametrize("function", [factor, pinv])
def test_an_infinity_stops_a_factorization(device, function):
    A = gaussian((50, 4))
    A[37, 2] = np.inf
    with pytest.raises(NonFiniteError, match=r"\b37\b.*\b2\b"):
        call(device, function, A)


@every_method
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_spoiled_target_leaves_the_other_exact(device, method, value):
    A, b = gaussian((30, 3)), gaussian((30, 2), seed=1)
    b[4, 0] = value
    solution = run(device, solve, A, b, method=method, missing="propagate")
    assert_array_equal(solution.ok, [False, True])
    assert np.isnan(solution.rss[0])
    assert_solves(solution, A, b, missing="propagate")


@every_method
def test_a_spoiled_matrix_spoils_every_target(device, method):
    A, b = gaussian((30, 3)), gaussian((30, 2), seed=1)
    A[4, 0] = np.inf
    assert_solves(run(device, solve, A, b, method=method, missing="propagate"), A, b)


@every_method
@pytest.mark.parametrize(("n", "d"), [(0, 3), (5, 0), (0, 0), (5, 3)])
@pytest.mark.parametrize("targets", [(), (2,), (0,)])
def test_empty_problems(device, method, n, d, targets):
    A, b = gaussian((n, d)), gaussian((n, *targets), seed=1)
    solution = run(device, solve, A, b, method=method)
    assert solution.x.shape == (d, *targets)
    assert solution.rss.shape == solution.ok.shape == targets
    assert solution.rank == min(n, d)
    assert (solution.ok == bool(n)).all()
    if not n:
        assert np.isnan(solution.x).all()
    elif not d:
        assert not solution.x.any()
        assert_allclose(solution.rss, (b**2).sum(axis=0))


@every_method
@pytest.mark.parametrize("hidden_in", ["A", "b"])
def test_masked_entries_are_never_data(method, hidden_in):
    A, b = gaussian((30, 3)), gaussian(30, seed=1)
    (A[:, 1] if hidden_in == "A" else b)[7] = -9999
    masked = np.ma.masked_equal(A, -9999), np.ma.masked_equal(b, -9999)
    with pytest.raises(NonFiniteError, match=r"\b7\b"):
        solve(*masked, method=method)
    assert not solve(*masked, method=method, missing="propagate").ok
    solution = solve(*masked, method=method, missing="drop")
    assert_solves(solution, np.delete(A, 7, axis=0), np.delete(b, 7))


@pytest.mark.parametrize("missing", ["raise", "drop", "propagate"])
@pytest.mark.parametrize(("method", "kappa"), [*((m, 5) for m in METHODS), ("auto", 1e9)])
def test_a_row_of_weight_zero_does_not_exist(device, method, kappa, missing):
    A = with_spectrum(30, 3, kappa)
    b, weights = target(A), np.ones(30)
    A[0, 1], A[1, 0], A[2], b[3], b[4], weights[:5] = np.nan, np.inf, 1e308, np.nan, -np.inf, 0
    solution = run(device, solve, A, b, weights=weights, method=method, missing=missing)
    assert_solves(solution, A[5:], b[5:])


@pytest.mark.parametrize(("method", "kappa"), [*((m, 5) for m in METHODS), ("auto", 1e9)])
def test_drop_leaves_out_nan_but_not_infinity(device, method, kappa):
    A = with_spectrum(30, 3, kappa)
    b = target(A)
    A[0, 1] = b[1] = np.nan
    assert_solves(run(device, solve, A, b, method=method, missing="drop"), A[2:], b[2:])
    b[17] = np.inf
    with pytest.raises(NonFiniteError, match=r"\b17\b"):
        run(device, solve, A, b, method=method, missing="drop")


@every_method
def test_ndim_alone_says_that_b_holds_vectors(device, method):
    A, b = gaussian((5, 5, 2)), gaussian((5, 5), seed=1)
    x = run(device, solve, A, b, method=method).x
    assert_allclose(x, [exact(*pair).x for pair in zip(A, b, strict=True)], rtol=1e-10)


@pytest.mark.parametrize("seed", [6, 13])
def test_a_wide_problem_with_offsets_in_many_units(device, seed):
    rng = np.random.default_rng(seed)
    A = (rng.normal(size=(24, 40)) + 10 ** rng.uniform(0, 8, 40)) * 10 ** rng.uniform(-6, 6, 40)
    b = rng.normal(size=24)
    assert_solves(run(device, solve, A, b), A, b)


def test_a_wide_problem_whose_dual_solution_has_no_square(device):
    A = np.array([[-4, 128, 393216, 10], [10, 144, -786432, -12]]) * 2.0**-200
    b = np.array([7e56, -2e56])
    assert_solves(run(device, solve, A, b), A, b)


@pytest.mark.parametrize("degree", [40, 70])
def test_a_polynomial_with_no_gap_at_the_rank_cutoff_still_fits(device, degree):
    t = np.linspace(1, 2, 300)
    A, b = np.vander(t, degree), np.sin(5 * t) + 0.01 * np.cos(1e3 * t)
    whole, windows = run(device, solve, A, b), run(device, solve_rolling, A, b, 300)
    for x in (whole.x, windows.x[-1]):
        assert np.abs(A @ x - b).max() < 0.03
