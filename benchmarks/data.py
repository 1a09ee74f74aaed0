"""Builders of benchmark data. Those that take `xp` build it on that array library's device."""

import numpy as np

from benchmarks.model import Data, to_host

SAMPLE = 60
SINGULAR_EVERY = 100


def _normal(xp, shape, dtype="float64", seed=0):
    return xp.random.default_rng(seed).standard_normal(shape, dtype=dtype)


def evenly(count, most=SAMPLE):
    return np.unique(np.linspace(0, count - 1, most).astype(int))


def _spread(count):
    """Positions to check, from first to last, including some that a singular variant spoils."""
    even = np.linspace(0, count - 1, SAMPLE).astype(int)
    return np.union1d(even, even[::6] // SINGULAR_EVERY * SINGULAR_EVERY)


def _reference(problems):
    """Coefficients and column norms of each (A, b), from NumPy's SVD solver."""
    rows = []
    for A, b in problems:
        A, b = to_host(A).astype(float), to_host(b).astype(float)
        norms = np.linalg.norm(A, axis=0)
        norms[norms == 0] = 1
        x, _, rank, _ = np.linalg.lstsq(A / norms, b)
        # Scaling keeps columns in small units, but would change which solution is shortest.
        rows.append((x / norms if rank == A.shape[1] else np.linalg.lstsq(A, b)[0], norms))
    return map(np.array, zip(*rows, strict=True))


def _planted(half, x, residual, xp=np):
    """A problem whose solution is x: each row appears twice, with opposite residuals."""
    fit, picked = half @ x, _spread(x.shape[1]) if x.ndim == 2 else None
    b = xp.concatenate([fit, fit])
    b[: len(half)] += residual
    b[len(half) :] -= residual
    A, units = xp.concatenate([half, half]), to_host(xp.linalg.norm(half, axis=0))
    if picked is None:
        return Data(A, b, to_host(x).astype(float)[None], units)
    return Data(A, b, to_host(x)[:, picked].T.astype(float), units, lambda x: x[:, picked].T)


def tall(n, d, k=None, *, dtype="float64", offset=0.0, xp=np):
    half, targets = _normal(xp, (n // 2, d), dtype), (k,) if k else ()
    half += offset
    x, residual = _normal(xp, (d, *targets), dtype, 1), _normal(xp, (n // 2, *targets), dtype, 2)
    return _planted(half, x, residual, xp)


def many_targets(k, n, d, **options):
    return tall(n, d, k, **options)


def dummy_trap(n, d, levels=4, *, xp=np):
    half, x = _normal(xp, (n // 2, d)), _normal(xp, d, seed=1)
    categories = np.random.default_rng(3).integers(levels, size=n // 2)
    half[:, 0] = 1
    half[:, 1 : levels + 1] = xp.asarray(np.eye(levels)[categories])
    # This makes x orthogonal to the null vector (1, -1, ..., -1, 0, ...), and so the shortest.
    x[0] = x[1 : levels + 1].sum()
    return _planted(half, x, _normal(xp, n // 2, seed=2), xp)


def ill_conditioned(n, d, kappa=1e9):
    rotation = np.linalg.qr(_normal(np, (d, d), seed=3))[0]
    half = (_normal(np, (n // 2, d)) * np.geomspace(1, 1 / kappa, d)) @ rotation
    x = np.random.default_rng(1).choice([-3.0, -2, -1, 1, 2, 3], d)
    # A larger residual would leave no peer with a correct digit, and so nothing to compare.
    residual = _normal(np, n // 2, seed=2) / kappa
    # On this grid every sum is exact, so that x is the solution to its last digit.
    grid = 2.0 ** (np.ceil(np.log2((np.abs(half) @ np.abs(x)).max())) - 52)
    return _planted(np.round(half / grid) * grid, x, np.round(residual / grid) * grid)


def wide(d, n):
    A = _normal(np, (n, d))
    x = A.T @ _normal(np, n, seed=1)
    return Data(A, A @ x, x[None], np.ones(d))


def stack(count, n, d, *, singular=False, dtype="float64", xp=np):
    A = _normal(xp, (count, n, d), dtype)
    if singular:
        A[::SINGULAR_EVERY, :, -1] = A[::SINGULAR_EVERY, :, 0]
    b, picked = A.sum(axis=-1) + _normal(xp, (count, n), dtype, 1), _spread(count)
    return Data(A, b, *_reference((A[i], b[i]) for i in picked), lambda x: x[picked])


def pixels(k, n, d, *, hidden, singular=False, xp=np):
    """A level, a trend and yearly harmonics over five years, with a share of b under cloud."""
    years = np.sort(np.random.default_rng(0).uniform(0, 5, n))
    waves = [f(2 * np.pi * j * years) for j in range(1, d) for f in (np.cos, np.sin)]
    A = xp.asarray(np.column_stack([np.ones(n), years, *waves[: d - 2]]))
    b = A @ _normal(xp, (d, k), seed=1) + _normal(xp, (n, k), seed=2)
    b[xp.random.default_rng(3).random((n, k)) < hidden] = np.nan
    if singular:
        b[d:, ::SINGULAR_EVERY] = np.nan
    picked = _spread(k)
    problems = ((A[xp.isfinite(b[:, j])], b[:, j][xp.isfinite(b[:, j])]) for j in picked)
    return Data(A, b, *_reference(problems), lambda x: x[:, picked].T, {"missing": "drop"})


def voxels(k, n, d, *, xp=np):
    """One design with a weight for every entry of b, as in diffusion MRI."""
    A, picked = _normal(xp, (n, d)), _spread(k)
    b = A @ _normal(xp, (d, k), seed=1) + _normal(xp, (n, k), seed=2)
    root = xp.exp(_normal(xp, (n, k), seed=3) / 2)
    problems = ((A * root[:, j, None], b[:, j] * root[:, j]) for j in picked)
    return Data(A, b, *_reference(problems), lambda x: x[:, picked].T, {"weights": root**2})


def _series(n, d, trend):
    A = _normal(np, (n, d))
    if trend:
        A[:, 0] = 1
    b = A.sum(axis=1) + _normal(np, n, seed=1)
    if trend == "price":
        A[:, 1] = 100 * np.exp(1e-3 * A[:, 1].cumsum())
        b += A[:, 1]
    elif trend == "time":
        A[:, 1] = 1.75e9 + 60.0 * np.arange(n)
    return A, b


def groups(n, d, rows_each, *, singular=False, trend=None, xp=np):
    """Unsorted labels. With a trend, each group covers a stretch of the series of its own."""
    A, b = _series(n, d, trend)
    labels = np.arange(n) // rows_each
    if singular:
        spoiled = labels % SINGULAR_EVERY == 0
        A[spoiled, -1] = A[spoiled, 0]
    picked = _spread(labels[-1] + 1)
    spans = (slice(i * rows_each, (i + 1) * rows_each) for i in picked)
    reference = _reference((A[span], b[span]) for span in spans)
    order = np.random.default_rng(2).permutation(n)
    A, b, labels = (xp.asarray(array[order]) for array in (A, b, labels))
    return Data(A, b, *reference, lambda x: x[picked], {"groups": labels})


def windows(n, d, window, *, singular=False, trend=None, xp=np):
    A, b = _series(n, d, trend)
    if singular:
        rows = window + n // SINGULAR_EVERY
        A[:rows, -1] = A[:rows, 0]
    starts = _spread(n - window + 1)
    reference = _reference((A[i : i + window], b[i : i + window]) for i in starts)
    A, b = xp.asarray(A), xp.asarray(b)
    return Data(A, b, *reference, lambda x: x[starts + window - 1], {"window": window})


def with_singular_members(build):
    """A builder of the job with 1% of its members singular, which carries the regular job too."""

    def build_both(*sizes):
        data = build(*sizes, singular=True)
        data.regular = build(*sizes)
        return data

    return build_both
