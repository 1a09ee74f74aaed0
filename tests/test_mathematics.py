"""The identities that define least squares, on generated matrices of every shape and rank."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gpulsq import factor, pinv, solve
from tests.oracle import assert_solves, exact
from tests.problems import call, fetch, gaussian, low_rank, run


@st.composite
def problems(draw):
    n, d = draw(st.integers(1, 9)), draw(st.integers(1, 6))
    rank, seed = min(n, d) - draw(st.integers(0, min(n, d))), draw(st.integers(0, 10_000))
    dtype = draw(st.sampled_from(["float64", "complex128"]))
    exponents = draw(st.lists(st.integers(-2, 2), min_size=d, max_size=d))
    A = low_rank(n, d, rank, dtype, seed) * np.exp2(exponents)
    return A, gaussian(n, dtype, seed + 2)


def assert_small(difference, *sizes):
    """`difference` is negligible beside the product of the norms of `sizes`."""
    assert np.linalg.norm(difference) <= 1e-10 * np.prod([np.linalg.norm(s) for s in sizes])


def assert_orthonormal(columns):
    np.testing.assert_allclose(columns.conj().T @ columns, np.eye(columns.shape[1]), atol=1e-11)


@given(problem=problems())
def test_the_thin_svd(device, problem):
    A, _ = problem
    U, s, Vh = (fetch(device, piece) for piece in call(device, factor, A).svd())
    (n, d), p = A.shape, min(A.shape)
    assert (U.shape, s.shape, Vh.shape) == ((n, p), (p,), (p, d))
    assert_small((U * s) @ Vh - A, A)
    assert_small(s - np.linalg.svd(A, compute_uv=False), A)
    assert_orthonormal(U)
    assert_orthonormal(Vh.conj().T)


@given(problem=problems())
def test_the_four_penrose_conditions(device, problem):
    A, _ = problem
    P = fetch(device, call(device, pinv, A))
    assert_small(A @ P @ A - A, A, P, A)
    assert_small(P @ A @ P - P, P, A, P)
    assert_small(A @ P - (A @ P).conj().T, A, P)
    assert_small(P @ A - (P @ A).conj().T, A, P)


@given(problem=problems())
def test_the_solution_is_the_pseudoinverse_times_b_and_the_shortest_minimiser(device, problem):
    A, b = problem
    solution, P = run(device, solve, A, b), fetch(device, call(device, pinv, A))
    assert_small(solution.x - P @ b, P, b)
    assert_solves(solution, A, b)


@given(problem=problems())
def test_the_residual_is_orthogonal_to_the_columns(device, problem):
    A, b = problem
    x = run(device, solve, A, b).x
    assert_small(A.conj().T @ (A @ x - b), A, np.abs(A) @ np.abs(x) + np.abs(b))


@given(problem=problems())
def test_the_fit_is_the_projection_onto_the_column_space(device, problem):
    A, b = problem
    project = call(device, factor, A).project
    fit = fetch(device, call(device, project, b))
    basis = np.linalg.svd(A)[0][:, : exact(A, b).rank]
    assert_small(fit - basis @ (basis.conj().T @ b), b)
    assert_small(fit - A @ run(device, solve, A, b).x, b)
    assert_small(fetch(device, call(device, project, fit)) - fit, b)


@given(problem=problems())
def test_every_minimiser_is_the_solution_plus_a_null_vector(device, problem):
    A, b = problem
    x, N = run(device, solve, A, b).x, fetch(device, call(device, factor, A).null_space())
    d = A.shape[1]
    assert N.shape == (d, d - exact(A, b).rank)
    assert_orthonormal(N)
    assert_small(A @ N, A)
    assert_small(N.conj().T @ x, x)
    # Another minimiser: the one nearest to an arbitrary point.
    start = gaussian(d, A.dtype)
    other = start + exact(A, b - A @ start).x
    assert_small(x + N @ (N.conj().T @ other) - other, np.abs(other) + np.abs(start))


@given(problem=problems(), seed=st.integers(0, 100))
def test_whole_weights_repeat_rows(device, problem, seed):
    A, b = problem
    counts = np.random.default_rng(seed).integers(0, 4, len(A))
    solution = run(device, solve, A, b, weights=counts)
    assert_solves(solution, A.repeat(counts, axis=0), b.repeat(counts))


@given(problem=problems(), root=st.sampled_from([2.0**-8, 1.0, 32.0]))
def test_ridge_appends_rows_of_the_identity(device, problem, root):
    A, b = problem
    d = A.shape[1]
    expected = exact(np.vstack([A, root * np.eye(d)]), np.concatenate([b, np.zeros(d)])).x
    assert_small(run(device, solve, A, b, ridge=root**2).x - expected, expected)
