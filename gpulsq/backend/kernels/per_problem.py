"""The work on one small problem, as plain loops: load, accumulate, factor, estimate kappa, solve.

Nothing here says what a number is. On a GPU it is a float, and a thread has one problem. On the
CPU it is a SIMD vector with one problem in each lane, in double or in doubled precision. So the
code never branches on a number, and indexes its arrays only as `[i, j]`.

With d columns and k targets, and width = d + k:
    rows   (count, width + 1)  A, b and the weight
    sums   (d + 1, width)      the upper triangle of A'W[A b]; below b's columns, b'Wb
    work   (2 d + 4, width)    scratch space in double precision
"""

import math
from typing import Any

from gpulsq import thresholds
from gpulsq.backend.protocol import Limits
from gpulsq.thresholds import rss_error, step_error

Number = Any
Matrix = Any


def select(condition: Any, chosen: Number, otherwise: Number) -> Number:
    return chosen if condition else otherwise


def high(value: Number) -> Number:
    """Rounded to double precision."""
    return value


def widened(value: Number, like: Number) -> Number:
    """In the precision of `like`."""
    return value


def inverse_root(value: Number) -> Number:
    return 1.0 / math.sqrt(value)


def clear(matrix: Matrix, height: int, width: int) -> None:
    for i in range(height):
        for j in range(width):
            matrix[i, j] = 0.0


def load_rows(
    a: Matrix,
    b: Matrix,
    weights: Matrix,
    first: int,
    count: int,
    d: int,
    k: int,
    limits: Limits,
    times_roots: bool,
    rows: Matrix,
) -> Number:
    """Copy rows, with zeros for those that do not exist. Returns the sum of |b| over them."""
    magnitude = 0.0
    for r in range(count):
        # Two loops, since a GPU keeps `rows` in registers only if their bounds are constants.
        if limits.ones:
            rows[r, 0] = 1.0
            for j in range(1, d):
                rows[r, j] = a[first + r, j - 1]
        else:
            for j in range(d):
                rows[r, j] = a[first + r, j]
        for t in range(k):
            rows[r, d + t] = b[first + r, t]
        weight = weights[first + r, 0] if limits.weighted else 1.0
        if limits.drop:
            weight = select(weight == weight, weight, 0.0)
            for j in range(d + k):
                weight = select(rows[r, j] == rows[r, j], weight, 0.0)
        if limits.drop or limits.weighted:
            scale = math.sqrt(weight) if times_roots and limits.weighted else 1.0
            for j in range(d + k):
                rows[r, j] = select(weight == 0.0, 0.0, rows[r, j] * scale)
        rows[r, d + k] = weight
        for t in range(k):
            magnitude = magnitude + abs(rows[r, d + t])
    return magnitude


def add_row(rows: Matrix, r: int, d: int, k: int, before: Matrix, after: Matrix) -> None:
    """after = before + one weighted row's products, in the precision of the sums."""
    weight = widened(rows[r, d + k], before[0, 0])
    for i in range(d):
        left = weight * rows[r, i]
        for j in range(i, d + k):
            after[i, j] = before[i, j] + left * rows[r, j]
    for j in range(d, d + k):
        after[d, j] = before[d, j] + weight * rows[r, j] * rows[r, j]


def add_rows(rows: Matrix, count: int, d: int, k: int, sums: Matrix) -> None:
    """Add rows that hold their weights' roots, in 3 x 3 tiles that stay in registers."""
    last = d + k - 1
    for i0 in range(0, d, 3):
        # At an edge, a tile repeats its last row or column.
        i1, i2 = min(i0 + 1, d - 1), min(i0 + 2, d - 1)
        for j0 in range(i0, d + k, 3):
            j1, j2 = min(j0 + 1, last), min(j0 + 2, last)
            s00 = s01 = s02 = s10 = s11 = s12 = s20 = s21 = s22 = 0.0
            for r in range(count):
                u0, u1, u2 = rows[r, i0], rows[r, i1], rows[r, i2]
                v0, v1, v2 = rows[r, j0], rows[r, j1], rows[r, j2]
                s00, s01, s02 = s00 + u0 * v0, s01 + u0 * v1, s02 + u0 * v2
                s10, s11, s12 = s10 + u1 * v0, s11 + u1 * v1, s12 + u1 * v2
                s20, s21, s22 = s20 + u2 * v0, s21 + u2 * v1, s22 + u2 * v2
            s00, s01, s02 = s00 + sums[i0, j0], s01 + sums[i0, j1], s02 + sums[i0, j2]
            s10, s11, s12 = s10 + sums[i1, j0], s11 + sums[i1, j1], s12 + sums[i1, j2]
            s20, s21, s22 = s20 + sums[i2, j0], s21 + sums[i2, j1], s22 + sums[i2, j2]
            sums[i0, j0], sums[i0, j1], sums[i0, j2] = s00, s01, s02
            sums[i1, j0], sums[i1, j1], sums[i1, j2] = s10, s11, s12
            sums[i2, j0], sums[i2, j1], sums[i2, j2] = s20, s21, s22
    for j in range(d, d + k):
        total = 0.0
        for r in range(count):
            total = total + rows[r, j] * rows[r, j]
        sums[d, j] = sums[d, j] + total


def factor(sums: Matrix, d: int, k: int, limits: Limits, work: Matrix) -> None:
    """Cholesky in place, to R and Q'b, with 1 / R's diagonal in the last row.

    A pivot that is lost in rounding gives a row of zeros. The squared norms of the columns of A
    and b go to work[0].
    """
    for i in range(d):
        pivot = sums[i, i] + limits.ridge * (i >= limits.unpenalized)
        work[0, i] = high(pivot)
        for p in range(i):
            pivot = pivot - sums[p, i] * sums[p, i]
        root = select(high(pivot) > work[0, i] * thresholds.LOST_PIVOT, inverse_root(pivot), 0.0)
        sums[d, i] = root
        sums[i, i] = pivot * root
        for j in range(i + 1, d + k):
            total = sums[i, j]
            for p in range(i):
                total = total - sums[p, i] * sums[p, j]
            sums[i, j] = total * root
    for j in range(d, d + k):
        work[0, j] = high(sums[d, j])


def largest_eigenvalue(work: Matrix, top: int, d: int) -> Number:
    """Of T T', by the power method, for the upper triangle T that starts at row `top` of work."""
    for i in range(d):
        work[2, i] = (i * i * 0.61803 + i * 0.41421 + 0.9) % 1.0 - 0.4
    before = after = 1.0
    for _ in range(thresholds.POWER_STEPS):
        for j in range(d):
            total = 0.0
            for i in range(j + 1):
                total = total + work[top + i, j] * work[2, i]
            work[3, j] = total
        before = after
        after = 0.0
        for i in range(d):
            total = 0.0
            for j in range(i, d):
                total = total + work[top + i, j] * work[3, j]
            work[2, i] = total
            after = after + total * total
    return math.sqrt(after / before)


def estimate_kappa(sums: Matrix, d: int, limits: Limits, work: Matrix) -> tuple[Number, Number]:
    """The gain and kappa, after `factor`. The gain is NaN unless the rank is surely full."""
    upper, inverse = 4, 4 + d
    smallest = largest = work[0, 0]
    trace = 0.0
    for j in range(d):
        smallest = select(work[0, j] < smallest, work[0, j], smallest)
        largest = select(work[0, j] > largest, work[0, j], largest)
        scale = inverse_root(work[0, j])
        for i in range(j + 1):
            work[upper + i, j] = high(sums[i, j]) * scale
        root = high(sums[d, j])
        work[inverse + j, j] = select(root > 0.0, root * scale * work[0, j], math.nan)
        trace = trace + work[inverse + j, j] * work[inverse + j, j]
        for i in range(j - 1, -1, -1):
            total = 0.0
            for p in range(i + 1, j + 1):
                total = total - work[upper + i, p] * work[inverse + p, j]
            total = total * work[inverse + i, i]
            work[inverse + i, j] = total
            trace = trace + total * total
    top = largest_eigenvalue(work, inverse, d)
    top = select(top * d < trace, trace / d, top)
    square = top * largest_eigenvalue(work, upper, d)
    cond = math.sqrt(select(square < 1.0, 1.0, square))
    bound = cond * thresholds.KAPPA_MARGIN
    certain = (
        (smallest >= thresholds.SMALLEST_SQUARE)
        & (largest <= thresholds.LARGEST_SQUARE)
        & (bound * limits.cutoff < 1.0)
        & (bound * limits.rcond * math.sqrt(largest / smallest) < 1.0)
    )
    return select(certain, math.sqrt(top * trace), math.nan), cond


def substitute(sums: Matrix, d: int, k: int, limits: Limits, work: Matrix) -> None:
    """Replace Q'b with x and b'Wb with the rss. |D x| goes to work[1]."""
    for j in range(d, d + k):
        rss = sums[d, j]
        size = 0.0
        for i in range(d - 1, -1, -1):
            total = sums[i, j]
            rss = rss - total * total
            for p in range(i + 1, d):
                total = total - sums[i, p] * sums[p, j]
            total = total * sums[d, i]
            sums[i, j] = total
            size = size + work[0, i] * high(total) * high(total)
            if limits.ridge > 0.0 and i >= limits.unpenalized:
                rss = rss - total * total * limits.ridge
        sums[d, j] = select(high(rss) < 0.0, 0.0, rss)
        work[1, j] = math.sqrt(size)


def judge(
    sums: Matrix,
    d: int,
    k: int,
    gain: Number,
    b_magnitude: Number,
    rounding: float,
    limits: Limits,
    work: Matrix,
) -> tuple[Number, Number]:
    """1 or 0: whether every x is accurate, and whether every rss is.

    `rounding` is the size of the errors in the sums, over those of double precision.
    """
    x_right = select(gain * rounding <= thresholds.NORMAL_GAIN_LIMIT, 1.0, 0.0)
    rss_right = 1.0
    for j in range(d, d + k):
        square, size = work[0, j], work[1, j]
        norm = math.sqrt(square)
        in_range = (square >= thresholds.SMALLEST_SQUARE) & (square <= thresholds.LARGEST_SQUARE)
        accurate = step_error(gain, size, norm) * rounding <= size * limits.tolerance
        x_right = select((in_range & accurate) | (b_magnitude == 0.0), x_right, 0.0)
        accurate = rss_error(size, size, norm) <= high(sums[d, j]) * limits.rss_tolerance
        rss_right = select(accurate, rss_right, 0.0)
    return x_right, rss_right


def add_residual_squares(
    rows: Matrix, count: int, d: int, k: int, sums: Matrix, work: Matrix
) -> None:
    """Add to work[2] the squared residuals of rows that hold their weights' roots."""
    for j in range(d, d + k):
        total = 0.0
        for r in range(count):
            residual = rows[r, j]
            for i in range(d):
                residual = residual - rows[r, i] * high(sums[i, j])
            total = total + residual * residual
        work[2, j] = work[2, j] + total


def store(
    sums: Matrix,
    d: int,
    k: int,
    limits: Limits,
    work: Matrix,
    at: int,
    x: Matrix,
    rss: Matrix,
    whitener: Matrix,
) -> None:
    """Write the results as the `at`-th of those that each output holds, one below another."""
    for t in range(k):
        for i in range(d):
            x[at * d + i, t] = high(sums[i, d + t])
        rss[at, t] = high(sums[d, d + t])
    if limits.whiten:
        for i in range(d):
            scale = inverse_root(work[0, i])
            for j in range(d):
                whitener[at * d + i, j] = work[4 + d + i, j] * scale if j >= i else 0.0


def add_gradient(
    rows: Matrix, count: int, d: int, k: int, x: Matrix, residuals: Matrix, sums: Matrix
) -> None:
    """Add A'W(b - A x) to the first d rows of sums, (d + 1, k), and the rss to the last."""
    for t in range(k):
        for r in range(count):
            residuals[r, 0] = rows[r, d + t]
        for j in range(d):
            entry = -x[j, t]
            for r in range(count):
                residuals[r, 0] = residuals[r, 0] + entry * rows[r, j]
        for r in range(count):
            weighted = residuals[r, 0] * rows[r, d + k]
            for j in range(d):
                sums[j, t] = sums[j, t] + weighted * rows[r, j]
            sums[d, t] = sums[d, t] + high(weighted) * high(residuals[r, 0])
