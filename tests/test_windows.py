"""`solve_rolling`: one regression for the window that ends at each row."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpulsq import solve_rolling
from gpulsq.batch import windows
from gpulsq.errors import InputError, InputTypeError, NonFiniteError, ShapeError
from tests.oracle import assert_each
from tests.problems import DTYPES, METHODS, gaussian, member, part, row_weights, run

STRETCHES = ("good", "kappa 1e9", "NaN in A", "offset", "duplicate", "NaN in b", "dummies", "zero")


def series(kinds=STRETCHES, k=None, length=13):
    """Stretches of each kind in turn, so that windows lie within them and across their joins."""
    pairs = [member(kind, length, k, seed) for seed, kind in enumerate(kinds)]
    return tuple(np.concatenate(pieces) for pieces in zip(*pairs, strict=True))


def check(device, A, b, window, *, rows=None, error=None, min_rows=None, **options):
    """Solve, and compare the windows that end at `rows` (by default all) with the exact answers."""
    solution = run(device, solve_rolling, A, b, window, min_rows=min_rows, **options)
    assert solution.x.shape == A.shape + b.shape[1:]
    weights = options.get("weights")

    def ending_at(i):
        span = slice(max(0, i + 1 - window) if window else 0, i + 1)
        return i, part(solution, i), A[span], b[span], None if weights is None else weights[span]

    assert_each(
        map(ending_at, range(len(A)) if rows is None else rows),
        min_rows=(window or A.shape[1]) if min_rows is None else min_rows,
        error=error,
        **{name: options[name] for name in ("ridge", "missing") if name in options},
    )
    return solution


@pytest.mark.parametrize("window", [1, 3, 4, 9, 16, None])
def test_every_window_of_a_mixed_series(device, window):
    check(device, *series((*STRETCHES, "Inf in A", "good")), window, missing="propagate")


@pytest.mark.parametrize(
    ("window", "min_rows"), [(9, None), (9, 6), (9, 1), (None, None), (None, 20)]
)
@pytest.mark.parametrize("weighted", [False, True])
def test_min_rows_counts_the_rows_that_exist(device, window, min_rows, weighted):
    A, b = series()
    weights = row_weights(len(A)) if weighted else None
    check(device, A, b, window, min_rows=min_rows, weights=weights, missing="drop")


@pytest.mark.parametrize("missing", ["propagate", "drop"])
@pytest.mark.parametrize("weighted", [False, True])
def test_several_targets(device, missing, weighted):
    A, b = series(STRETCHES[1:6], k=2)
    weights = row_weights(b.shape) if weighted else None
    check(device, A, b, 9, min_rows=6, weights=weights, missing=missing)


@pytest.mark.parametrize("window", [9, None])
def test_a_long_mixed_series(device, window):
    A, b = series()
    rows = range(len(A)) if window is None else range(1399 * len(A), 1400 * len(A))
    A, b = np.tile(A, (1400, 1)), np.tile(b, 1400)
    check(device, A, b, window, rows=[*rows, len(A) - 1], min_rows=6, missing="drop")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ridge", [0.0, 0.5])
def test_types_and_ridge(device, dtype, ridge):
    A, b = gaussian((20, 4), dtype), gaussian(20, dtype, seed=1)
    assert check(device, A, b, 9, ridge=ridge).x.dtype == dtype


@pytest.mark.parametrize("method", METHODS[1:])
def test_a_forced_method(device, method):
    check(device, *member("good", 30), 12, method=method)


def test_precise(device):
    check(device, *member("kappa 1e5", 30), 12, precise=True, error=2e-15)


@pytest.mark.parametrize("kinds", [("huge",), ("tiny",), ("huge", "good", "tiny")])
def test_extreme_magnitudes(device, kinds):
    # Windows across a join have rows that vanish beside their neighbours, and are left out.
    rows = [i for i in range(13 * len(kinds)) if i % 13 >= 8]
    check(device, *series(kinds), 9, rows=rows)


@pytest.mark.parametrize("window", [252, None])
@pytest.mark.parametrize("n", [600, 150_000])
def test_nothing_drifts_on_trending_regressors(device, n, window):
    noise = gaussian((n, 3))
    price, stamp = 100 + noise[:, 0].cumsum() / 10, 1.75e9 + 60.0 * np.arange(n)
    A = np.column_stack([np.ones(n), price, stamp, noise[:, 1]])
    rows = [3, 250, 251, 252, 503, 504, 599, *([n // 2] if window else []), n - 1]
    check(device, A, 2 * price + noise[:, 2], window, rows=rows)


def line(n):
    t = gaussian(n)
    return np.column_stack([np.ones(n), t]), 1 + 2 * t


@pytest.mark.parametrize("spoiled", ["A", "b"])
def test_an_outlier_leaves_no_trace(device, spoiled):
    A, b = line(300)
    (A[:, 1] if spoiled == "A" else b)[40] = 1e9
    x = run(device, solve_rolling, A, b, 20).x
    assert_allclose(x[np.r_[19:40, 60:300]], [[1, 2]] * 261, rtol=1e-11)


@pytest.mark.parametrize("missing", ["propagate", "drop"])
def test_the_slope_is_followed_after_a_nan(device, missing):
    A, b = line(200)
    b[100:] -= 5 * A[100:, 1]
    b[40] = np.nan
    solution = run(device, solve_rolling, A, b, 20, missing=missing)
    assert_array_equal(np.flatnonzero(~solution.ok), np.r_[:19, 40:60])
    assert_allclose(solution.x[60:100, 1], 2, rtol=1e-11)
    assert_allclose(solution.x[119:, 1], -3, rtol=1e-11)


@pytest.mark.parametrize("window", [10, 11, 10**12, None])
@pytest.mark.parametrize("n", [0, 10])
def test_a_window_as_long_as_the_data_or_longer(device, n, window):
    check(device, gaussian((n, 4)), gaussian(n, seed=1), window)


@pytest.mark.parametrize("row", [0, 37])
def test_a_non_finite_entry_is_named_by_its_row_in_the_input(device, row):
    A, b = gaussian((50, 4)), gaussian(50)
    A[row, 2] = np.nan
    with pytest.raises(NonFiniteError, match=rf"\bA\b.*\b{row}\b.*\b2\b"):
        run(device, solve_rolling, A, b, 9)


@pytest.mark.parametrize(
    ("window", "min_rows", "named"),
    [
        (0, None, "window"),
        (-3, None, "window"),
        (2.5, None, "window"),
        ("5", None, "window"),
        (5, -1, "min_rows"),
        (5, 6, "min_rows"),
        (5, 2.5, "min_rows"),
    ],
)
def test_a_bad_length_is_named(window, min_rows, named):
    with pytest.raises((InputError, InputTypeError), match=named):
        solve_rolling(*line(10), window, min_rows=min_rows)


@pytest.mark.parametrize(("a_shape", "b_shape"), [((9, 2), (8,)), ((3, 9, 2), (3, 9))])
def test_mismatched_shapes(device, a_shape, b_shape):
    with pytest.raises(ShapeError):
        run(device, solve_rolling, np.ones(a_shape), np.ones(b_shape), 3)


@pytest.mark.parametrize("window", [9, 30, None])
@pytest.mark.parametrize("own_weights", [False, True])
def test_sums_are_kept_for_a_stretch_of_chunks_at_a_time(device, window, own_weights, monkeypatch):
    monkeypatch.setattr(windows, "STRETCH_TILES", 0)
    monkeypatch.setattr(windows, "CHUNK_ROWS", 4)
    A, b = gaussian((90, 3)) + 100, gaussian((90, 2), seed=1)
    weights = row_weights(b.shape) if own_weights else None
    check(device, A, b, window, rows=range(0, 90, 7), weights=weights)
