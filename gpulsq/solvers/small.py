"""One small, plain, well-conditioned problem on the host, with as few calls as can be.

At this size the general route's bookkeeping costs many times the arithmetic. This is its first
rung alone, under the same error model; whatever that does not accept takes the general route.
"""

import math
from functools import partial

import numpy as np
from scipy.linalg import blas, lapack

from gpulsq import thresholds
from gpulsq.result import Method, Solution

# Up to this many numbers, a BLAS starts no threads, so the bits do not depend on its settings.
MOST_ELEMENTS = 8192
_DOUBLE = np.dtype(np.float64)
_TOLERANCE = thresholds.TOLERANCE["double"]
_NORMAL = np.int8(Method.NORMAL)


def solve(a: np.ndarray, b: np.ndarray) -> Solution | None:
    if a.ndim != 2 or b.ndim != 1 or a.dtype != _DOUBLE or b.dtype != _DOUBLE:
        return None
    rows, columns = a.shape
    if not 0 < columns <= rows == len(b) or a.size > MOST_ELEMENTS:
        return None
    transposed = a.T  # in Fortran order, as LAPACK wants it
    gram = blas.dsyrk(1.0, transposed)
    upper, x, failed = lapack.dposv(gram, blas.dgemv(1.0, transposed, b))
    if failed:
        return None
    gain = size = 0.0
    inverse = lapack.dpotri(upper, 0, 1)[0].diagonal().tolist()
    for square, growth, entry in zip(gram.diagonal().tolist(), inverse, x.tolist(), strict=True):
        if not thresholds.SMALLEST_SQUARE <= square <= thresholds.LARGEST_SQUARE:
            return None
        gain += square * growth
        size += square * entry * entry
    size = math.sqrt(size)
    b_squares = blas.ddot(b, b)
    if not thresholds.SMALLEST_SQUARE <= b_squares <= thresholds.LARGEST_SQUARE:
        return None
    if not thresholds.step_error(gain, size, math.sqrt(b_squares)) <= _TOLERANCE * size:
        return None
    residual = blas.dgemv(-1.0, transposed, x, 1.0, b, 0, 1, 0, 1, 1)
    rss = np.float64(blas.ddot(residual, residual))
    return Solution(x, rss, np.True_, np.int64(columns), partial(_cond, gram), _NORMAL)


def _cond(gram: np.ndarray) -> np.floating:
    norms = np.sqrt(gram.diagonal())
    values = np.linalg.eigvalsh(gram / norms / norms[:, None], UPLO="U")
    return np.sqrt(values[-1] / values[0])
