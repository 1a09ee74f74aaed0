"""Kinds of input on which least-squares libraries have given wrong answers."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpulsq import factor, lstsq, pinv, solve, solve_groups, solve_rolling
from gpulsq.errors import MethodError, NonFiniteError
from tests.oracle import assert_solves, exact, scaled_error
from tests.problems import METHODS, call, dummies, fetch, gaussian, run, target, with_spectrum

every_method = pytest.mark.parametrize("method", METHODS)


class Hard(NamedTuple):
    A: np.ndarray
    b: np.ndarray
    x: object
    rank: int
    may_refuse: tuple = ()
    error: float = 1e-11


def with_intercept(*columns):
    return np.column_stack([np.ones_like(columns[0]), *columns])


def long_float32():
    x = np.linspace(5, 6, 200_000, dtype=np.float32)
    return Hard(with_intercept(x), 3 - 2 * x, [3, -2], 2, error=1e-6)


def time_stamps():
    k = np.arange(600.0)
    return Hard(with_intercept(1.75e9 + k), 10 + k / 4, [10 - 1.75e9 / 4, 0.25], 2, ("normal",))


def flag_beside_a_huge_column():
    u, flag = np.linspace(1e16, 2e16, 500), np.arange(500) % 3 == 0
    return Hard(with_intercept(u, flag), 2.0 + 5 * flag, [2, 0, 5], 3)


def dummy_trap():
    A, level = dummies(5000, 4)
    return Hard(A, level + 1.0, [2, -1, 0, 1, 2], 4, ("normal", "qr"))


def dummy_trap_and_a_tiny_column():
    (A, b, x, *_), z = dummy_trap(), gaussian(5000)
    return Hard(np.column_stack([A, 1e-12 * z]), b + 3 * z, [*x, 3e12], 5, ("normal", "qr"))


def celsius_and_kelvin():
    c = np.linspace(-10, 35, 1000, dtype=np.float32)
    b = 1 + c / 2 + gaussian(1000, "float32") / 10
    # The answer is that of the columns as they were before float32 rounded the third.
    line = exact(with_intercept(c), b).x
    x = np.linalg.pinv([[1, 0, 273.15], [0, 1, 1]]) @ line
    return Hard(with_intercept(c, c + np.float32(273.15)), b, x, 2, ("normal", "qr"), 1e-4)


def one_row():
    return Hard(np.array([[1.0, 10.0]]), np.array([101.0]), [1, 10], 1, ("normal", "qr"))


def repeated_column():
    u, v = gaussian((2, 50))
    return Hard(np.column_stack([u, v, u]), 4 * u - v, [2, -1, 2], 2, ("normal", "qr"))


def rescaled(exponent):
    A, b = gaussian((40, 3)), gaussian(40, seed=1)
    return Hard(np.ldexp(A, exponent), np.ldexp(b, exponent), exact(A, b).x, 3)


def huge():
    return rescaled(660)


def tiny():
    return rescaled(-660)


def all_zero():
    return Hard(np.zeros((6, 3)), np.ones(6), [0, 0, 0], 0, ("normal", "qr"))


def complex_entries():
    A, b = gaussian((30, 3), complex), gaussian(30, complex, seed=1)
    return Hard(A, b, exact(A, b).x, 3)


every_case = pytest.mark.parametrize(
    "build",
    [
        long_float32,
        time_stamps,
        flag_beside_a_huge_column,
        dummy_trap,
        dummy_trap_and_a_tiny_column,
        celsius_and_kelvin,
        one_row,
        repeated_column,
        huge,
        tiny,
        all_zero,
        complex_entries,
    ],
)


def assert_right(case, x, rank):
    assert x.dtype == case.A.dtype
    assert rank == case.rank
    assert scaled_error(case.A, case.b, x, np.asarray(case.x)) <= case.error


@every_case
@every_method
def test_each_method_is_right_or_refuses(device, build, method):
    case = build()
    try:
        solution = run(device, solve, case.A, case.b, method=method)
    except MethodError:
        assert method in case.may_refuse
    else:
        assert_right(case, solution.x, solution.rank)
        assert solution.ok
        assert solution.rss.dtype.kind == "f"


def by_lstsq(device, A, b):
    x, _, rank, _ = call(device, lstsq, A, b)
    return fetch(device, x), fetch(device, rank)


def by_factor(device, A, b):
    solution = run(device, call(device, factor, A).solve, b)
    return solution.x, solution.rank


def by_many_targets(device, A, b):
    solution = run(device, solve, A, np.tile(b[:, None], 12))
    return solution.x[:, -1], solution.rank


def by_stack(device, A, b):
    solution = run(device, solve, np.stack([gaussian(A.shape, A.dtype), A]), np.stack([b, b]))
    return solution.x[1], solution.rank[1]


def by_weights_per_target(device, A, b):
    B = np.column_stack([b, b])
    solution = run(device, solve, A, B, weights=np.full(B.shape, 4, A.real.dtype))
    return solution.x[:, 1], solution.rank[1]


def by_group(device, A, b):
    solution = run(device, solve_groups, A, b, np.zeros(len(A), int))
    return solution.x[0], solution.rank[0]


def by_window(device, A, b):
    solution = run(device, solve_rolling, A, b, len(A))
    return solution.x[-1], solution.rank[-1]


@every_case
@pytest.mark.parametrize(
    "route",
    [by_lstsq, by_factor, by_many_targets, by_stack, by_weights_per_target, by_group, by_window],
)
def test_each_route_is_right(device, build, route):
    case = build()
    assert_right(case, *route(device, case.A, case.b))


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
