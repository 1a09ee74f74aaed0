"""One small, plain problem on the host, with as few calls as can be.

At this size the general route's bookkeeping costs many times the arithmetic. This is its first
rung alone, under the same error model; whatever that does not accept takes the general route.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from gpulsq import thresholds
from gpulsq.backend.cpu import CPU, SUM_RUN
from gpulsq.backend.devices import wants_default_device
from gpulsq.result import Method, Solution
from gpulsq.solvers.refine import FEW_TARGETS

# Up to this many numbers a BLAS starts no threads, so there is no need to take a turn.
UNTHREADED_ELEMENTS = 1 << 13
MOST_ELEMENTS, MOST_ORDER = 1 << 17, 128
# The platform's long double refines in a few calls; past this size, sliced matmuls are faster.
LONG_DOUBLE_ELEMENTS = 1 << 15
_LONG_DOUBLE_ROUNDING = float(np.finfo(np.longdouble).eps / np.finfo(np.float64).eps)

_DOUBLE, _SINGLE = np.dtype(np.float64), np.dtype(np.float32)
_NORMAL = np.int8(Method.NORMAL)


# Bound on first use: SciPy takes as long to import as all the rest, and large jobs do not need it.
blas: Any = None
lapack: Any = None


def _import_scipy() -> None:
    global blas, lapack
    from scipy.linalg import blas as loaded_blas
    from scipy.linalg import lapack as loaded_lapack

    lapack, blas = loaded_lapack, loaded_blas


class _OneTarget:
    """SciPy's wrappers and Python floats: each NumPy call would add a tenth to the time."""

    all = bool

    @staticmethod
    def norm(values: np.ndarray) -> float:
        return math.sqrt(blas.ddot(values, values))

    @staticmethod
    def smallest(values: np.ndarray, size: float) -> float:
        return max(min(map(abs, values.tolist())), thresholds.SMALLEST_ENTRY_SHARE * size)

    @staticmethod
    def inner(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return blas.dgemv(1.0, a.T, b)

    @staticmethod
    def residual(a: np.ndarray, x: np.ndarray, b: np.ndarray) -> np.ndarray:
        return blas.dgemv(-1.0, a.T, x, 1.0, b, 0, 1, 0, 1, 1)


class _SeveralTargets:
    all = staticmethod(np.ndarray.all)

    @staticmethod
    def norm(values: np.ndarray) -> np.ndarray:
        return np.sqrt(np.einsum("ij,ij->j", values, values))

    @staticmethod
    def smallest(values: np.ndarray, size: np.ndarray) -> np.ndarray:
        # Among many targets some entry is always small, and the general route would not care.
        if len(size) > FEW_TARGETS:
            return size
        return np.maximum(np.abs(values).min(axis=0), thresholds.SMALLEST_ENTRY_SHARE * size)

    @staticmethod
    def inner(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return blas.dgemm(1.0, a.T, b.T, 0.0, None, 0, 1)

    @staticmethod
    def residual(a: np.ndarray, x: np.ndarray, b: np.ndarray) -> np.ndarray:
        return blas.dgemm(-1.0, x, a.T, 1.0, b.T, 1).T


def solve(a: Any, b: Any, device: str | None) -> Solution | None:
    """The solution under the default options, or None to ask for the general route."""
    if not (type(a) is type(b) is np.ndarray and a.ndim == 2 and 0 < b.ndim < 3 and b.size):
        return None
    rows, columns = a.shape
    elements = a.size + b.size
    if rows != len(b) or elements > MOST_ELEMENTS or not 0 < min(rows, columns) <= MOST_ORDER:
        return None
    if not wants_default_device(device):
        return None
    dtype: np.dtype = _DOUBLE
    if a.dtype is not _DOUBLE or b.dtype is not _DOUBLE:
        if not all(x.dtype.kind in "biu" or x.dtype.char in "fd" for x in (a, b)):
            return None
        dtype = _SINGLE if a.dtype.char == b.dtype.char == "f" else _DOUBLE
    # A design that was rounded to single precision has a lower rank cutoff.
    limit = thresholds.PROMISED_KAPPA["single"] if a.dtype.char == "f" else math.inf
    limit = min(limit**2 / columns, thresholds.NORMAL_GAIN_LIMIT)
    if blas is None:
        _import_scipy()
    if elements <= UNTHREADED_ELEMENTS:
        return _solve(a, b, dtype, limit)
    with CPU.session():
        return _solve(a, b, dtype, limit)


def _solve(a: np.ndarray, b: np.ndarray, dtype: np.dtype, gain_limit: float) -> Solution | None:
    a, b = np.ascontiguousarray(a, _DOUBLE), np.ascontiguousarray(b, _DOUBLE)
    calls: Any = _OneTarget if b.ndim == 1 else _SeveralTargets
    wide = len(a) < a.shape[1]  # then x = A'y, with A A' y = b
    gram = blas.dsyrk(1.0, a.T, 0.0, None, wide)
    upper, x, failed = lapack.dposv(gram, b if wide else calls.inner(a, b))
    squares, b_norm = gram.diagonal(), calls.norm(b)
    least, most, listed = thresholds.SMALLEST_SQUARE, thresholds.LARGEST_SQUARE, squares.tolist()
    if failed or not least <= min(listed) <= sum(listed) <= most:
        return None
    if not calls.all((b_norm >= least**0.5) & (b_norm <= most**0.5)):
        return None
    gain = blas.ddot(lapack.dpotri(upper)[0].diagonal(), squares)
    # These products are single running sums, which may be longer than the error model allows.
    gain *= max(1.0, max(a.shape) / (2 * SUM_RUN))
    if not gain <= gain_limit:
        return None

    norms = np.sqrt(squares) if b.ndim == 1 else np.sqrt(squares)[:, None]
    scaled = norms * x
    least_size = size = calls.norm(scaled)
    if a.size <= thresholds.EACH_ENTRY_ELEMENTS:
        least_size = calls.smallest(scaled, size)
    tolerance = thresholds.tolerance(dtype is _SINGLE)
    if wide:
        # The promise is in the columns' units, in which the error may be larger by this much.
        x, units = calls.inner(a, x), _SeveralTargets.norm(a)
        spread = calls.norm(x) * units.max() / calls.norm((x.T * units).T)
        if not calls.all(thresholds.step_error(gain, spread, 0.0) <= tolerance):
            return None
        residual = b_norm * 0.0
    elif calls.all(thresholds.step_error(gain, size, b_norm) <= tolerance * least_size):
        residual = calls.norm(calls.residual(a, x, b))
    else:
        if a.size * (b.size // len(b)) > LONG_DOUBLE_ELEMENTS or not calls.all(size > 0):
            return None
        long = a.astype(np.longdouble)
        residuals = b - long.dot(x)
        step = lapack.dpotrs(upper, long.T.dot(residuals).astype(_DOUBLE))[0]
        x += step
        residual = calls.norm(residuals.astype(_DOUBLE) - a.dot(step))
        error = thresholds.step_error(gain, calls.norm(norms * step), 0.0)
        error += thresholds.pass_noise(gain, size, b_norm, residual) * _LONG_DOUBLE_ROUNDING
        if not calls.all(error <= tolerance * calls.smallest(norms * x, size)):
            return None

    rss, ok = residual * residual, np.True_ if b.ndim == 1 else np.ones(b.shape[1], bool)
    if dtype is _SINGLE:
        with np.errstate(all="ignore"):
            x, rss = x.astype(dtype), dtype.type(rss)
    elif b.ndim == 1:
        rss = np.float64(rss)
    return Solution(x, rss, ok, np.int64(len(gram)), partial(_cond, gram, dtype), _NORMAL)


def _cond(gram: np.ndarray, dtype: np.dtype) -> np.floating:
    norms = np.sqrt(gram.diagonal())
    with CPU.session():
        values = np.linalg.eigvalsh(gram / norms / norms[:, None], UPLO="U")
    return dtype.type(np.sqrt(values[-1] / values[0]))


def singular_values(a: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Of a matrix that `solve` accepted, with at most UNTHREADED_ELEMENTS."""
    return lapack.dgesdd(a, 0)[1].astype(dtype, copy=False)
