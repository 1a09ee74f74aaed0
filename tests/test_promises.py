"""The four promises: digits, minimum norm, independence and bounded memory."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from gpulsq import solve
from gpulsq.errors import MethodError
from tests.oracle import assert_solves, exact, promise, scaled_error, scaled_kappa
from tests.problems import (
    DTYPES,
    FIELDS,
    dummies,
    gaussian,
    in_units,
    low_rank,
    row_weights,
    run,
    target,
    with_spectrum,
)

DOUBLE_KAPPAS = (1.5, 30, 90, 300, 1e4, 1e6, 1e7, 1e8, 9e9)
SINGLE_KAPPAS = (1.5, 90, 3e3, 9e4)
CONDITIONS = [
    *(("float64", kappa) for kappa in DOUBLE_KAPPAS),
    *(("float32", kappa) for kappa in SINGLE_KAPPAS),
    *(("complex128", kappa) for kappa in (30, 1e6, 9e9)),
    *(("complex64", kappa) for kappa in (30, 9e4)),
]


@pytest.mark.parametrize("residual", [0, 1e-6, 1, 1e4])
@pytest.mark.parametrize(("dtype", "kappa"), CONDITIONS)
def test_digits_whatever_the_conditioning_residual_and_units(device, dtype, kappa, residual):
    for seed, decades in enumerate([0, 12]):
        A = in_units(with_spectrum(60, 5, kappa, dtype, seed), decades)
        assert scaled_kappa(A) <= promise(dtype).kappa
        b = target(A, residual, seed=seed)
        assert_solves(run(device, solve, A, b), A, b)


@pytest.mark.parametrize("shape", [(1, 1), (7, 1), (2, 2), (9, 9), (10, 9), (80, 14), (30_011, 3)])
@pytest.mark.parametrize("kappa", [10, 1e5, 1e9])
def test_digits_whatever_the_shape(device, shape, kappa):
    A = with_spectrum(*shape, kappa)
    b = target(A)
    assert_solves(run(device, solve, A, b), A, b)


@pytest.mark.parametrize(("dtype", "kappa"), [("float64", 50), ("float64", 1e9), ("float32", 1e4)])
def test_digits_across_many_row_blocks(device, dtype, kappa):
    # Repeating the rows leaves the exact solution as it was, and makes rounding errors add up.
    A = with_spectrum(101, 6, kappa, dtype)
    b = target(A, 1)
    solution = run(device, solve, np.tile(A, (2000, 1)), np.tile(b, 2000))
    solution.rss = solution.rss / 2000
    assert_solves(solution, A, b)


@pytest.mark.parametrize(("dtype", "kappa"), CONDITIONS)
def test_digits_for_each_of_many_targets(device, dtype, kappa):
    A = with_spectrum(40, 4, kappa, dtype)
    b = in_units(np.hstack([target(A, residual, k=3) for residual in (0, 1e-3, 1, 1e4)]), 8)
    solution = run(device, solve, A, np.tile(b, 250))
    expected = np.tile(exact(A, b).x, 250)
    assert scaled_error(A, np.tile(b, 250), solution.x, expected) <= promise(dtype).error


@pytest.mark.parametrize("ridge", [0.0, 1e-12, 0.3, 1e6])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("dtype", "kappa"),
    [("float64", 5), ("float64", 1e5), ("float64", 1e9), ("float32", 1e4), ("complex128", 1e5)],
)
def test_digits_with_weights_and_ridge(device, dtype, kappa, weighted, ridge):
    A = in_units(with_spectrum(50, 4, kappa, dtype), 2)
    b = target(A, 1, k=2)
    weights = row_weights(50).astype(A.real.dtype) if weighted else None
    options = {"weights": weights, "ridge": ridge}
    assert_solves(run(device, solve, A, b, **options), A, b, **options)


def test_digits_with_weights_of_very_different_sizes(device):
    A, b, weights = gaussian((40, 4)), gaussian(40, seed=1), np.ones(40)
    weights[[17, 31]] = 1e16
    assert_solves(run(device, solve, A, b, weights=weights), A, b, weights=weights)


@pytest.mark.parametrize("kappa", [2, 50, 1e4])
def test_a_target_orthogonal_to_the_columns(device, kappa):
    half, r = with_spectrum(20, 4, kappa), gaussian(20, seed=1)
    A, b = np.vstack([half, half]), np.concatenate([r, -r])
    assert_solves(run(device, solve, A, b), A, b)


@pytest.mark.parametrize(("dtype", "kappa"), CONDITIONS)
def test_precise_gives_all_the_digits(device, dtype, kappa):
    A = in_units(with_spectrum(50, 4, kappa, dtype), 6)
    b = target(A, 1, k=2)
    assert_solves(run(device, solve, A, b, precise=True), A, b, error=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("residual", [1e-3, 1e-6, 1e-9])
@pytest.mark.parametrize("k", [None, 300])
def test_the_rss_of_a_close_fit_is_not_lost_to_cancellation(device, residual, k):
    A = with_spectrum(30, 3, 5)
    b = target(A, residual, k)
    np.testing.assert_allclose(run(device, solve, A, b).rss, exact(A, b).rss, rtol=1e-5)


@pytest.mark.parametrize("kappa", DOUBLE_KAPPAS)
def test_cond_estimates_the_scaled_condition_number(device, kappa):
    A = in_units(with_spectrum(60, 6, kappa), 10)
    assert 0.1 <= run(device, solve, A, target(A)).cond / scaled_kappa(A) <= 10


def test_auto_takes_the_fast_route_when_it_is_safe(device):
    A = in_units(gaussian((200, 5)), 10)
    assert run(device, solve, A, target(A)).method == "normal"


@pytest.mark.parametrize(("method", "kappa"), [("normal", 1e13), ("normal", None), ("qr", None)])
def test_a_forced_method_that_cannot_solve_names_the_remedy(device, method, kappa):
    A = with_spectrum(50, 4, kappa) if kappa else dummies(50, 3)[0]
    with pytest.raises(MethodError, match=r"auto|svd"):
        run(device, solve, A, gaussian(50), method=method)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("method", ["auto", "svd"])
@pytest.mark.parametrize(
    ("n", "d", "rank"), [(40, 6, 3), (40, 6, 5), (6, 6, 1), (4, 12, 4), (5, 12, 2), (1, 5, 1)]
)
def test_minimum_norm(device, n, d, rank, method, dtype):
    A, b = low_rank(n, d, rank, dtype, seed=1), gaussian((n, 2), dtype, seed=5)
    solution = run(device, solve, A, b, method=method)
    assert_solves(solution, A, b)
    assert np.isinf(solution.cond) == (rank < min(n, d))


@pytest.mark.parametrize("spread", [3, 10])
@pytest.mark.parametrize(("n", "d", "rank"), [(40, 5, 3), (3, 8, 3)])
def test_the_norm_is_minimised_in_the_users_units(device, n, d, rank, spread):
    A = low_rank(n, d, rank) * 2.0 ** np.linspace(-spread, spread, d).round()
    b = gaussian(n, seed=5)
    assert_solves(run(device, solve, A, b), A, b)


@pytest.mark.parametrize("ridge", [0.0, 1e-6, 2.0])
@pytest.mark.parametrize(("n", "d", "rank"), [(30, 5, 3), (5, 9, 5), (5, 9, 2)])
def test_deficient_problems_with_weights_and_ridge(device, n, d, rank, ridge):
    A, b = low_rank(n, d, rank), gaussian(n, seed=5)
    options = {"weights": row_weights(n), "ridge": ridge}
    assert_solves(run(device, solve, A, b, **options), A, b, **options)


@pytest.mark.parametrize("kappa", [10, 1e4, 1e7, 1e9])
def test_digits_of_a_wide_problem(device, kappa):
    A, b = with_spectrum(4, 16, kappa), gaussian(4, seed=1)
    assert_solves(run(device, solve, A, b), A, b, error=promise(A.dtype).error)


def test_a_very_wide_problem(device):
    A, b = gaussian((12, 30_000)), gaussian(12, seed=1)
    expected = np.linalg.lstsq(A, b)[0]
    assert scaled_error(A, b, run(device, solve, A, b).x, expected) <= 1e-11


@pytest.mark.parametrize("kappa", [5, 1e5, 1e9])
@pytest.mark.parametrize("trouble", [np.nan, np.inf, 1e300, 1e-300])
def test_one_targets_trouble_leaves_the_others(device, kappa, trouble):
    A = with_spectrum(40, 4, kappa)
    b = target(A, k=3)
    b[:, 1] = trouble
    solution = run(device, solve, A, b, missing="propagate")
    assert scaled_error(A, b[:, ::2], solution.x[:, ::2], exact(A, b[:, ::2]).x) <= 1e-11
    assert solution.ok[::2].all()


def tall(kind, n, d=12):
    A = gaussian((n, d), "float32" if kind == "float32" else "float64")
    if kind == "offset":
        A += 1e3
    elif kind == "singular":
        A[:, -1] = A[:, 0]
    elif kind == "kappa 1e9":
        A[:, -1] = A[:, 0] + 2e-9 * A[:, -1]
    return A, gaussian(n, A.dtype, seed=1)


@pytest.mark.parametrize("kind", ["good", "offset", "singular", "kappa 1e9"])
def test_the_same_call_gives_the_same_bits(device, kind):
    A, b = tall(kind, 50_000)
    first, second = (run(device, solve, A, b) for _ in range(2))
    for name in FIELDS:
        np.testing.assert_array_equal(getattr(first, name), getattr(second, name))


def test_concurrent_callers_get_the_same_bits():
    A, b = tall("offset", 50_000)
    alone = solve(A, b, device="cpu").x
    with ThreadPoolExecutor(4) as pool:
        for x in pool.map(lambda _: solve(A, b, device="cpu").x, range(8)):
            np.testing.assert_array_equal(x, alone)


def workspace(A, b, **options):
    """The peak bytes that a solve allocates beyond its x."""
    # The first call pays for imports and compiling, which are no part of the workspace.
    solve(A, b, device="cpu", **options)
    tracemalloc.start()
    try:
        x = solve(A, b, device="cpu", **options).x
        return tracemalloc.get_traced_memory()[1] - x.nbytes
    finally:
        tracemalloc.stop()


TALL_VARIANTS = {
    "plain": lambda A, b: (A, b, {}),
    "weights": lambda A, b: (A, b, {"weights": row_weights(len(b))}),
    "drop": lambda A, b: (A, np.where(b > 2, np.nan, b), {"missing": "drop"}),
    "Fortran order": lambda A, b: (np.asfortranarray(A), b, {}),
    "strided": lambda A, b: (A[::-1, 1:], b[::-1], {}),
    "big-endian": lambda A, b: (A.astype(">f8"), b, {}),
    "integers": lambda A, b: ((10 * A).astype(np.int64), b, {}),
    "masked": lambda A, b: (np.ma.masked_greater(A, 4, copy=False), b, {"missing": "drop"}),
    "svd": lambda A, b: (A, b, {"method": "svd"}),
}


@pytest.mark.parametrize(
    ("kind", "variant"),
    [
        *(("good", variant) for variant in TALL_VARIANTS),
        *((kind, "plain") for kind in ("float32", "offset", "singular", "kappa 1e9")),
    ],
)
def test_a_tall_matrix_is_never_copied_whole(kind, variant):
    A, b, options = TALL_VARIANTS[variant](*tall(kind, 600_000, 20))
    with threadpool_limits(2):  # each thread has a workspace of its own
        assert workspace(A, b, **options) <= A.nbytes / 2


@pytest.mark.parametrize("kappa", [5, 1e5])
def test_many_targets_are_never_copied_whole(kappa):
    A, b = with_spectrum(300, 5, kappa), gaussian((300, 40_000))
    assert workspace(A, b) <= 0.1 * b.nbytes + 64e6
