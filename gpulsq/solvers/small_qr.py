"""A forced QR or SVD of one small, well-conditioned problem, without the general bookkeeping."""

import math

import numpy as np

from gpulsq import thresholds
from gpulsq.backend.cpu import CPU
from gpulsq.backend.protocol import Array
from gpulsq.options import Options, accuracy_of
from gpulsq.result import Method, Solution

MOST_ELEMENTS, MOST_TARGETS = 1 << 16, 16
# Reflections round as long sums do, on both sides, where `pass_noise` counts on a residual's.
REFLECTION_ROUNDING = 2 * thresholds.GRAM_ROUNDING / thresholds.RESIDUAL_ROUNDING


def suits(a: Array, b: Array, options: Options) -> bool:
    """For NumPy arrays of float64 or float32, with no weights."""
    targets, plain = 1 if b.ndim == 1 else b.shape[1], options.rcond is None and not options.ridge
    small = a.size + b.size <= MOST_ELEMENTS and 0 < targets <= MOST_TARGETS
    own_ranks = options.missing == "drop" and b.ndim > 1
    return plain and small and 0 < a.shape[1] <= len(a) and not (options.precise or own_ranks)


def solve(a: Array, b: Array, options: Options) -> Solution | None:
    """From the Householder QR of [A b]. None unless x is within the promise as it stands."""
    columns = a.shape[1]
    both = np.concatenate([a, b if b.ndim > 1 else b[:, None]], axis=1, dtype=float)
    squares = np.vecdot(both.T, both.T)
    least, most = squares.min(), squares.max()
    if not thresholds.SMALLEST_SQUARE <= least <= most <= thresholds.LARGEST_SQUARE:
        return None
    triangle, norms = CPU.qr_upper(both[None])[0], np.sqrt(squares)
    upper, along = triangle[:columns, :columns] / norms[:columns], triangle[:columns, columns:]
    if options.method == "svd":
        left, values, right = (part[0] for part in CPU.svd(upper[None]))
        scaled_x = right.T.dot(left.T.dot(along) / values[:, None])
        gain, cond = values[-1] ** -2, values[0] / values[-1]
    else:
        inverse = CPU.invert_upper(upper[None])[0]
        scaled_x, spreads = inverse.dot(along), np.vecdot(inverse, inverse)
        gain, cond = spreads.sum(), math.sqrt(spreads.max() * np.vecdot(upper, upper).max())
    outside = triangle[columns:, columns:].T
    rss, size = np.vecdot(outside, outside), np.sqrt(np.vecdot(scaled_x.T, scaled_x.T))
    accuracy = accuracy_of(a.dtype, b.dtype, columns, options)
    error = REFLECTION_ROUNDING * thresholds.pass_noise(gain, size, norms[columns:], 0.0)
    error += 2 * thresholds.step_error(gain, 0.0, np.sqrt(rss))
    sound = gain <= thresholds.PLAIN_RESIDUAL_GROWTH**2 and gain * accuracy.cutoff**2 < 1
    if not (sound and (error <= accuracy.tolerance * size).all()):
        return None
    x = (scaled_x / norms[:columns, None]).astype(accuracy.dtype, copy=False)
    rss, method = rss.astype(accuracy.dtype, copy=False), int(Method[options.method.upper()])
    x, rss = (x, rss) if b.ndim > 1 else (x[:, 0], rss[0])
    return Solution(x, rss, rss == rss, np.int64(columns), accuracy.dtype.type(cond), method)
