"""Exact answers, in rational arithmetic, for the numbers as they are stored."""

import sys
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from tests.problems import column_norms


class Exact(NamedTuple):
    x: np.ndarray
    rank: int
    rss: np.ndarray


class Promise(NamedTuple):
    error: float
    kappa: float


DOUBLE, SINGLE = Promise(error=1e-11, kappa=1e10), Promise(error=1e-6, kappa=1e5)


def promise(dtype):
    return SINGLE if np.finfo(dtype).bits == 32 else DOUBLE


def _integers(values):
    """Python integers and one power of two whose product is `values`."""
    mantissa, exponent = np.frexp(values.astype(np.float64))
    low = int(exponent.min(initial=0))
    digits = np.ldexp(mantissa, 53).astype(np.int64).astype(object)
    return digits << (exponent - low).astype(object), Fraction(2) ** (low - 53)


def _echelon(rows, d):
    """The non-zero rows of the reduced echelon form, with pivots in the first d columns."""
    rows, rank = rows.copy(), 0
    for j in range(d):
        pivot = next((i for i in range(rank, len(rows)) if rows[i, j]), None)
        if pivot is None:
            continue
        rows[[rank, pivot]] = rows[[pivot, rank]]
        rows[rank] = rows[rank] / rows[rank, j]
        for i in range(len(rows)):
            if i != rank and rows[i, j]:
                rows[i] = rows[i] - rows[i, j] * rows[rank]
        rank += 1
    return rows[:rank]


def _rounded(values):
    floats = [float(v) if abs(v) <= sys.float_info.max else np.inf for v in values.flat]
    return np.array(floats).reshape(values.shape)


def _exact_real(A, B, weights, ridge):
    d = A.shape[1]
    M, unit = _integers(np.hstack([A, B]))
    w, weight_unit = _integers(weights)
    weighted, unit = M * w[:, None], unit * unit * weight_unit
    sums = (M[:, :d].T @ weighted) * unit
    system = sums.copy()
    for j in range(d):
        system[j, j] += Fraction(float(ridge))
    reduced = _echelon(system, d)
    rank, R, x = len(reduced), reduced[:, :d], reduced[:, d:]
    if rank < d:
        # The shortest solution of R x = c lies in the row space of R.
        x = R.T @ _echelon(np.hstack([R @ R.T, x]), rank)[:, rank:]
    squares = (M[:, d:] * weighted[:, d:]).sum(axis=0) * unit
    rss = squares + (x * (sums[:, :d] @ x - 2 * sums[:, d:])).sum(axis=0)
    return Exact(_rounded(x), rank, _rounded(rss))


def exact(A, b, weights=None, ridge=0.0):
    """The shortest minimiser of sum(weights * |Ax - b|^2) + ridge * |x|^2, rounded once."""
    weights = np.ones(len(A)) if weights is None else weights
    B = b[:, None] if b.ndim == 1 else b
    A, B, weights = A[weights > 0], B[weights > 0], weights[weights > 0]
    if np.iscomplexobj(A) or np.iscomplexobj(B):
        real = np.block([[A.real, -A.imag], [A.imag, A.real]])
        x, rank, rss = _exact_real(real, np.vstack([B.real, B.imag]), np.tile(weights, 2), ridge)
        x, rank = x[: A.shape[1]] + 1j * x[A.shape[1] :], rank // 2
    else:
        x, rank, rss = _exact_real(A, B, weights, ridge)
    return Exact(x[:, 0], rank, rss[0]) if b.ndim == 1 else Exact(x, rank, rss)


def _norm(values):
    return np.hypot.reduce(np.abs(values).astype(np.float64), axis=0, initial=0.0)


def scaled_kappa(A, rank=None):
    """The condition number of the column-scaled matrix, over its first `rank` singular values."""
    s = np.linalg.svd(A / column_norms(A), compute_uv=False)[:rank]
    return s[0] / max(s[-1], 1e-300) if len(s) else 1.0


def scaled_error(A, b, x, expected):
    """The largest |D(x - x*)| / |D x*| of any target, against |b| where x* is rounding noise."""
    D = column_norms(A).reshape((-1,) + (1,) * (x.ndim - 1))
    size, noise = _norm(D * expected), 100 * np.finfo(x.dtype).eps * _norm(b)
    size = np.where(size > noise, size, _norm(b))
    return np.max(_norm(D * (x - expected)) / np.where(size > 0, size, 1), initial=0)


def _assert_rss(found, A, b, expected, dtype):
    with np.errstate(over="ignore", under="ignore"):
        squares = _norm(b) ** 2
    if np.any(squares > np.finfo(dtype).max):
        return
    # Forming a residual rounds at the size of its terms, and a sum of squares at that of b.
    terms = _norm((column_norms(A) * expected.x.T).T)
    noise = 16 * np.finfo(dtype).eps * terms
    slack = noise * (2 * np.sqrt(expected.rss) + noise) + 1e-13 * squares
    assert np.all(found >= 0)
    assert np.all(np.abs(found - expected.rss) <= 100 * promise(dtype).error * expected.rss + slack)


def _assert_one(x, rss, rank, ok, A, b, weights, ridge, missing, min_rows, error):
    """Targets that share their rows and weights."""
    exists = weights > 0
    if missing == "drop":
        exists &= ~np.isnan(np.column_stack([A, b])).any(axis=1)
    A, b, weights = A[exists], b[exists], weights[exists]
    if len(A) < max(min_rows, 1) or not (np.isfinite(A).all() and np.isfinite(b).all()):
        assert np.isnan(x).all(), "a problem without an answer must give NaN"
        assert not np.any(ok)
        return
    assert np.all(ok)
    assert np.isfinite(x).all()
    expected = exact(A, b, weights, ridge)
    root = np.sqrt(weights.astype(np.float64))
    A, b, d = root[:, None] * A, (root * b.T).T, A.shape[1]
    penalised = np.vstack([A, np.sqrt(ridge) * np.eye(d)]) if ridge else A
    kappa, promised = scaled_kappa(penalised, expected.rank), promise(x.dtype)
    if kappa > promised.kappa:
        return
    if not ridge:
        assert rank == expected.rank
    if error is None:
        # The promise of digits is for finite kappa; a null space is known to eps * kappa.
        error = promised.error * (1 if expected.rank == d else kappa)
    found = scaled_error(penalised, b, x, expected.x)
    assert found <= error, f"error {found:.1e} > {error:.1e} at kappa {kappa:.1e}"
    _assert_rss(rss, A, b, expected, x.dtype)


def assert_solves(
    solution, A, b, *, weights=None, ridge=0.0, missing="raise", min_rows=0, error=None
):
    """Assert that the x, rss, rank and ok of one problem keep the promises."""
    x, rss, rank, ok = (np.asarray(getattr(solution, f)) for f in ("x", "rss", "rank", "ok"))
    assert x.shape == A.shape[1:] + b.shape[1:]
    assert rss.shape == ok.shape == b.shape[1:]
    weights = np.ones(len(A)) if weights is None else weights
    options = (ridge, missing, min_rows, error)
    if b.ndim == 1 or (weights.ndim == 1 and rank.ndim == 0 and np.isfinite(b).all()):
        _assert_one(x, rss, rank, ok, A, b, weights, *options)
        return
    for j in range(b.shape[1]):
        own_weights = weights if weights.ndim == 1 else weights[:, j]
        own_rank = rank[j] if rank.ndim else rank
        _assert_one(x[:, j], rss[j], own_rank, ok[j], A, b[:, j], own_weights, *options)


def assert_each(problems, **options):
    """`assert_solves` on each (label, solution, A, b, weights), naming the one that fails."""
    for label, solution, A, b, weights in problems:
        try:
            assert_solves(solution, A, b, weights=weights, **options)
        except AssertionError as failure:
            failure.add_note(f"in member {label!r}")
            raise
