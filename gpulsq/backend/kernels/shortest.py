"""The minimum-norm solution, where Cholesky in doubled precision has lost pivots.

Each lost pivot is a column that the earlier ones explain, and gives a null vector. Substitution
leaves those columns at zero; taking the null space out of that solution makes it the shortest.
"""

import math

from gpulsq import thresholds
from gpulsq.backend.kernels.lanes import jitted
from gpulsq.backend.kernels.per_problem import PIVOTS, SCALES, SPREADS, SQUARES, first_step
from gpulsq.backend.kernels.primitives import (
    Matrix,
    Number,
    across,
    any_lane,
    high,
    inverse_root,
    select,
    step,
    summed,
)
from gpulsq.backend.protocol import Limits


@jitted
def _dot(one: Matrix, i: int, other: Matrix, j: int, first: int, last: int) -> Number:
    """Of two rows. Whatever stands beside a zero of the second does not count."""
    ones, others = across(one), across(other)
    total = 0.0
    for p in range(first_step(one, first), last, step(one)):
        total = total + select(high(others[j, p]) == 0.0, 0.0, ones[i, p] * others[j, p])
    return summed(total, one)


@jitted
def _substitute_along(sums: Matrix, d: int, vectors: Matrix, row: int, last: int) -> None:
    """Fill a row before its entry `last`, so that R times it is zero there."""
    for i in range(last - 1, -1, -1):
        vectors[row, i] = -(_dot(sums, i, vectors, row, i + 1, last + 1) * sums[d, i])


@jitted
def _take_out(null: Matrix, q: int, row: int) -> None:
    """From a row, its part along the unit row q."""
    entries, share = across(null), _dot(null, row, null, q, 0, q + 1)
    for p in range(0, q + 1, step(null)):
        entries[row, p] = entries[row, p] - share * entries[q, p]


@jitted
def find_null_vectors(sums: Matrix, d: int, limits: Limits, work: Matrix, null: Matrix) -> Number:
    """Row j of `null` for each lost pivot j. Returns how much they add to the gain, or NaN."""
    entries = across(null)
    misfits, longest, smallest, largest = 0.0, 1.0, math.inf, 0.0
    for j in range(d):
        lost = high(sums[d, j]) == 0.0
        if not any_lane(lost):
            continue
        for p in range(0, d, step(null)):
            entries[j, p] = 0.0
        null[j, j] = select(lost, 1.0, 0.0)
        _substitute_along(sums, d, null, j, j)
        whole = 1.0
        for i in range(j - 1, -1, -1):
            scaled = high(null[j, i]) * work[SCALES, j]
            whole = whole + scaled * scaled * work[SQUARES, i]
        misfit = select(lost & (work[PIVOTS, j] > 0.0), work[PIVOTS, j], 0.0)
        misfit = misfit * work[SCALES, j] * work[SCALES, j]
        misfits, longest = misfits + misfit, select(whole > longest, whole, longest)
        for i in range(j + 1):
            size = abs(high(null[j, i])) * work[SCALES, j] * math.sqrt(work[SQUARES, i])
            spread = math.sqrt(work[SPREADS, i])
            noise = size <= thresholds.dependence_noise(spread, math.sqrt(misfit), math.sqrt(whole))
            if i < j:
                null[j, i] = select(noise, 0.0, null[j, i])
                # The solution was found with this entry, so it must be too small to matter.
                misfits = select(noise & (size * 8 > limits.tolerance), math.nan, misfits)
            square = select(noise, math.nan, work[SQUARES, i])
            square = select(size > 0.0, square, math.nan)
            smallest = select(square < smallest, square, smallest)
            largest = select(square > largest, square, largest)
    # The norm is minimised in the user's units, in which errors move between these columns.
    growth = longest * select(largest > smallest, largest / smallest, 1.0)
    return select(misfits <= limits.cutoff * limits.cutoff, growth, math.nan)


@jitted
def orthonormalize(sums: Matrix, d: int, null: Matrix) -> None:
    entries = across(null)
    for j in range(d):
        if not any_lane(high(sums[d, j]) == 0.0):
            continue
        for i in range(j):
            if any_lane(high(sums[d, i]) == 0.0):
                _take_out(null, i, j)
        square = _dot(null, j, null, j, 0, j + 1)
        scale = select(high(square) > 0.0, inverse_root(square), 0.0)
        for p in range(0, j + 1, step(null)):
            entries[j, p] = entries[j, p] * scale


@jitted
def gain_in_row_space(sums: Matrix, d: int, work: Matrix, null: Matrix) -> Number:
    """The squared norm of the pseudoinverse for unit columns. It uses row d of `null`.

    The columns that were kept are just the first independent ones, whose own gain can be far more.
    """
    entries, gain = across(null), 0.0
    for j in range(d):
        for p in range(0, d, step(null)):
            entries[d, p] = 0.0
        null[d, j] = sums[d, j]
        _substitute_along(sums, d, null, d, j)
        for q in range(d):
            if any_lane(high(sums[d, q]) == 0.0):
                _take_out(null, q, d)
        for i in range(d):
            gain = gain + high(null[d, i]) * high(null[d, i]) * work[SQUARES, i]
    return gain


@jitted
def project(sums: Matrix, d: int, null: Matrix, matrix: Matrix, first: int, last: int) -> None:
    """Take the null space out of these columns of the matrix."""
    entries = across(matrix)
    for q in range(d):
        lost = high(sums[d, q]) == 0.0
        if not any_lane(lost):
            continue
        for j in range(first, last, step(matrix)):
            share = 0.0
            for i in range(q + 1):
                share = share + null[q, i] * entries[i, j]
            for i in range(q + 1):
                entries[i, j] = select(lost, entries[i, j] - share * null[q, i], entries[i, j])
