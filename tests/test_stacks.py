"""Stacks of problems, and one design with weights or gaps for each target."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpulsq import solve
from gpulsq.errors import MethodError, NonFiniteError
from tests.oracle import assert_each, assert_solves, exact, scaled_error
from tests.problems import (
    DTYPES,
    FIELDS,
    FINITE,
    KINDS,
    METHODS,
    gaussian,
    low_rank,
    member,
    mixed_stack,
    part,
    row_weights,
    run,
    with_spectrum,
)

# Enough copies of a mixed stack for the job to count as large.
COPIES = 700


def assert_members(solution, A, b, weights=None, labels=None, **options):
    labels = labels or range(len(A))
    own = [None] * len(A) if weights is None else weights
    members = ((label, part(solution, i), A[i], b[i], own[i]) for i, label in enumerate(labels))
    assert_each(members, **options)


@pytest.mark.parametrize("copies", [1, COPIES])
@pytest.mark.parametrize("k", [None, 3])
@pytest.mark.parametrize("weighting", [None, "rows", "targets"])
@pytest.mark.parametrize("missing", ["propagate", "drop"])
def test_every_member_of_a_mixed_stack(device, missing, weighting, k, copies):
    if weighting == "targets" and not k:
        k = 1
    kinds = KINDS if missing == "propagate" else (*FINITE, "NaN in A", "NaN in b")
    A, b = mixed_stack(kinds, k=k)
    weights = weighting and row_weights(b.shape if weighting == "targets" else b.shape[:2])

    def tile(array):
        return None if array is None else np.concatenate([array] * copies)

    solution = run(device, solve, tile(A), tile(b), weights=tile(weights), missing=missing)
    per_target = weighting == "targets" or (missing == "drop" and k)
    assert solution.rank.shape == (copies * len(A),) + ((k,) if per_target else ())
    for start in {0, (copies - 1) * len(A)}:
        assert_members(part(solution, slice(start, None)), A, b, weights, kinds, missing=missing)
    assert_array_equal(solution.ok, tile(solution.ok[: len(A)]))


@pytest.mark.parametrize("n", [1, 3, 4, 5, 70])
@pytest.mark.parametrize("ridge", [0.0, 0.5])
def test_members_of_any_height(device, n, ridge):
    kinds = ("good", "offset", "zero column", "duplicate", "dummies", "zero")
    A, b = mixed_stack(kinds, n)
    assert_members(run(device, solve, A, b, ridge=ridge), A, b, labels=kinds, ridge=ridge)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("precise", [False, True])
def test_members_of_every_type(device, dtype, precise):
    kappas = (2, 200, 5e4) if np.finfo(dtype).bits == 32 else (2, 1e4, 5e9)
    A = np.stack([*(with_spectrum(16, 4, kappa, dtype) for kappa in kappas)])
    A = np.concatenate([A, low_rank(16, 4, 2, dtype)[None]])
    b = gaussian((4, 16), dtype, seed=7)
    solution = run(device, solve, A, b, precise=precise)
    assert solution.x.dtype == dtype
    assert_members(solution, A, b)
    if precise:
        assert_members(solution, A[:3], b[:3], error=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("method", METHODS[1:])
def test_a_forced_method_runs_on_every_member(device, method):
    kinds = ("good", "units", "huge", "tiny", "NaN in A", "Inf in b")
    A, b = mixed_stack(kinds)
    solution = run(device, solve, A, b, method=method, missing="propagate")
    assert_members(solution, A, b, labels=kinds)
    assert (solution.method[:4] == method).all()


@pytest.mark.parametrize("method", ["normal", "qr"])
def test_a_forced_method_refuses_a_singular_member(device, method):
    with pytest.raises(MethodError):
        run(device, solve, *mixed_stack(("good", "duplicate")), method=method)


def test_each_member_has_its_own_method_and_cond(device):
    solution = run(device, solve, *mixed_stack(("good", "kappa 1e9", "duplicate")))
    assert solution.method[0] == "normal"
    assert set(solution.method) <= {"normal", "qr", "svd"}
    assert solution.cond[0] < 30
    assert 1e8 < solution.cond[1] < 1e10
    assert np.isinf(solution.cond[2])


@pytest.mark.parametrize("copies", [1, COPIES])
def test_trouble_changes_no_bit_of_another_member(device, copies):
    A, b = (np.concatenate([array] * copies) for array in mixed_stack(KINDS))
    kept = np.arange(len(A)) % len(KINDS) < 4
    calm = np.where(kept[:, None, None], A, A[0]), np.where(kept[:, None], b, b[0])
    expected = run(device, solve, *calm, missing="propagate").x
    assert_array_equal(run(device, solve, A, b, missing="propagate").x[kept], expected[kept])


def test_a_non_finite_member_is_named(device):
    A, b = gaussian((30, 16, 4)), gaussian((30, 16))
    A[23, 11, 2] = np.nan
    with pytest.raises(NonFiniteError, match=r"\bA\b.*\b23\b.*\b11\b.*\b2\b"):
        run(device, solve, A, b)


@pytest.mark.parametrize("count", [10, 10_000])
def test_every_other_member_has_a_zero_first_column(device, count):
    A, b = gaussian((count, 16, 4)), gaussian((count, 16), seed=1)
    A[::2, :, 0] = 0
    first, second = (run(device, solve, A, b) for _ in range(2))
    assert_array_equal(first.rank, [3, 4] * (count // 2))
    assert_allclose(first.x, np.matvec(np.linalg.pinv(A), b), atol=1e-11)
    for name in FIELDS:
        assert_array_equal(getattr(first, name), getattr(second, name))


@pytest.mark.parametrize("rows", [12, 0])
def test_a_repeated_matrix_with_one_b_repeats_the_answer(device, rows):
    A, b = gaussian((rows, 3)), gaussian(rows, seed=1)
    repeated = device.xp.broadcast_to(device.put(A), (5, rows, 3))
    x = device.get(solve(repeated, device.put(b)).x)
    expected = np.linalg.lstsq(A, b)[0] if rows else np.full(3, np.nan)
    np.testing.assert_allclose(x, np.tile(expected, (5, 1)), atol=1e-13)


def test_weights_broadcast_over_a_shared_matrix(device):
    A, b, weights = gaussian((1, 16, 4)), gaussian((5, 16), seed=1), row_weights((5, 16))
    stack = np.repeat(A, 5, axis=0)
    assert_members(run(device, solve, A, b, weights=weights), stack, b, weights)
    assert_members(run(device, solve, stack, b, weights=weights[0]), stack, b, weights[[0] * 5])


def peak_bytes(function):
    function()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("form", ["matrix", "stack of one", "zero strides"])
def test_a_broadcast_matrix_is_factored_once(form):
    A, b = gaussian((200, 150)), gaussian((1000, 200, 1), seed=1)
    shared = {
        "matrix": A,
        "stack of one": A[None],
        "zero strides": np.broadcast_to(A, (1000, *A.shape)),
    }[form]
    solution = solve(shared, b, device="cpu")
    assert solution.rank.shape == (1000,)
    # One factorization serving all targets does the arithmetic of the matrix form, bit for bit.
    assert_array_equal(solution.x[..., 0].T, solve(A, b[..., 0].T.copy(), device="cpu").x)
    assert peak_bytes(lambda: solve(shared, b, device="cpu")) < 100 * A.nbytes


def clouded(kind, k=24):
    """One design whose targets keep from none to all of their rows."""
    A, b = member(kind, 24, k)
    seen = np.random.default_rng(0).permuted(np.arange(24)[:, None] < np.arange(k), axis=0)
    return A, b, seen


@pytest.mark.parametrize("form", ["gaps", "weights", "both"])
@pytest.mark.parametrize("kind", [kind for kind in FINITE if kind != "units"])
def test_every_target_has_its_own_rows(device, kind, form):
    A, b, seen = clouded(kind)
    weights = None if form == "gaps" else row_weights(b.shape) * (seen | (form == "both"))
    options = {"weights": weights, "missing": "raise" if form == "weights" else "drop"}
    b[~seen] = np.nan
    solution = run(device, solve, A, b, **options)
    assert solution.rank.shape == solution.cond.shape == solution.method.shape == (24,)
    assert_solves(solution, A, b, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ridge", [0.0, 0.5])
def test_gaps_with_shared_weights_ridge_and_a_gap_in_the_design(device, dtype, ridge):
    A, b = gaussian((24, 4), dtype), gaussian((24, 24), dtype, seed=1)
    A[5, 1] = b[~clouded("good")[2]] = np.nan
    options = {"weights": row_weights(24).astype(A.real.dtype), "ridge": ridge, "missing": "drop"}
    assert_solves(run(device, solve, A, b, **options), A, b, **options)


def test_a_bad_row_spoils_only_the_targets_that_weigh_it(device):
    A, b, weights = gaussian((16, 4)), gaussian((16, 3), seed=1), np.ones((16, 3))
    A[5, 1], weights[5, 1:], b[9, 2] = np.inf, 0, np.nan
    solution = run(device, solve, A, b, weights=weights, missing="propagate")
    assert_array_equal(solution.ok, [False, True, False])
    assert_solves(solution, A, b, weights=weights)


@pytest.mark.parametrize("kind", ["good", "offset"])
def test_very_many_targets_with_gaps(device, kind):
    A, b, seen = clouded(kind)
    b[~seen] = np.nan
    x = run(device, solve, A, np.tile(b, 1200), missing="drop").x
    for j in range(4, 24):
        rows = A[seen[:, j]], b[seen[:, j], j : j + 1]
        assert scaled_error(*rows, x[:, j::24], exact(*rows).x) <= 1e-11


def test_gaps_never_build_the_stack_of_designs():
    A, b = gaussian((160, 8)), gaussian((160, 30_000))
    b[b > 0] = np.nan
    assert peak_bytes(lambda: solve(A, b, missing="drop", device="cpu")) < 256e6 < 30_000 * A.nbytes
