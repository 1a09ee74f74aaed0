"""The work on one small problem, as plain loops: load, accumulate, factor, estimate kappa, solve.

Both devices run these. A number is a vector of lanes (see `primitives`), so the code never branches
on a number, and its loops along a row go through `across` and `step`.

With d columns and k targets, and width = d + k:
    rows     (count, width + 1)  A, b and the weight
    sums     (d + 1, width)      the upper triangle of A'W[A b]; below b's columns, b'Wb
    work     (WORK_ROWS, width)  a few numbers for each column, in double precision
    upper    (d + 1, d)          R for unit columns, and below it the inverse of its diagonal
    inverse  (d, d)              of `upper`
"""

import math

from gpulsq import thresholds
from gpulsq.backend.kernels.lanes import jitted
from gpulsq.backend.kernels.primitives import (
    Matrix,
    Number,
    across,
    await_copies,
    copy_columns,
    high,
    inverse_root,
    own,
    presence,
    select,
    step,
    summed,
    together,
    turn,
    turns,
    widened,
)
from gpulsq.backend.protocol import Limits
from gpulsq.thresholds import rss_error, step_error

# The rows of `work`, which number `outputs.WORK_ROWS`.
SQUARES, PIVOTS, SCALES, SPREADS, VECTOR, IMAGE, VERDICTS = range(7)
ROOM = VECTOR  # while factoring, its first entry is how many more pivots can be kept
# A target's verdict.
WRONG, X_RIGHT, RIGHT = 0.0, 1.0, 2.0


@jitted
def first_step(matrix: Matrix, column: int) -> int:
    """Where a loop starts that must take in `column`. What it finds before that is scratch."""
    return column & -step(matrix)


@jitted
def step_end(matrix: Matrix, column: int, width: int) -> int:
    """Past the last column of a step."""
    return min(column + step(matrix), width)


@jitted
def clear(matrix: Matrix, height: int, width: int) -> None:
    entries = across(matrix)
    for i in range(height):
        for j in range(0, width + step(matrix) - 1, step(matrix)):
            entries[i, j] = 0.0


@jitted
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
) -> None:
    """Copy rows, with zeros for those that do not exist."""
    mine = own(rows)
    together(rows)
    for r in range(turn(rows), count * limits.ones, turns(rows)):
        mine[r, 0] = presence(a, first + r)
    copy_columns(a, first, count, d - limits.ones, rows, limits.ones)
    copy_columns(b, first, count, k, rows, d)
    if limits.weighted:
        copy_columns(weights, first, count, 1, rows, d + k)
    await_copies(rows)
    entries = across(mine)
    for r in range(turn(rows), count, turns(rows)):
        weight = given = mine[r, d + k] if limits.weighted else presence(a, first + r)
        if limits.drop:
            gaps = 0.0
            for j in range(0, d + k, step(mine)):
                gaps = select(entries[r, j] == entries[r, j], gaps, 1.0)
            weight = select((summed(gaps, mine) == 0.0) & (weight == weight), weight, 0.0)
        if limits.drop or limits.weighted:
            weight = select(given < 0.0, math.nan, weight)
            scale = math.sqrt(weight) if times_roots and limits.weighted else 1.0
            for j in range(0, d + k, step(mine)):
                entries[r, j] = select(weight == 0.0, 0.0, entries[r, j] * scale)
        mine[r, d + k] = weight
    together(rows)


@jitted
def add_row(rows: Matrix, r: int, d: int, k: int, before: Matrix, after: Matrix) -> None:
    """after = before + one weighted row's products, in the precision of the sums."""
    weight = widened(rows[r, d + k], before[0, 0])
    for i in range(d):
        left = weight * rows[r, i]
        for j in range(i, d + k):
            after[i, j] = before[i, j] + left * rows[r, j]
    for j in range(d, d + k):
        after[d, j] = before[d, j] + weight * rows[r, j] * rows[r, j]


@jitted
def penalize(sums: Matrix, d: int, k: int, limits: Limits, work: Matrix) -> None:
    """Add the ridge, and note the squared norms of the columns of A and b."""
    for i in range(d):
        if limits.ridge > 0.0 and i >= limits.unpenalized:
            sums[i, i] = sums[i, i] + limits.ridge
        work[SQUARES, i] = high(sums[i, i])
    note_target_squares(sums, d, k, work)


@jitted
def note_target_squares(sums: Matrix, d: int, k: int, work: Matrix) -> None:
    squares, entries = across(work), across(sums)
    for j in range(d, d + k, step(sums)):
        squares[SQUARES, j] = high(entries[d, j])


@jitted
def factor_rows(
    sums: Matrix, first: int, last: int, start: int, stop: int, d: int, work: Matrix
) -> None:
    """Cholesky in place, to R and Q'b, with 1 / R's diagonal in the last row.

    It does the rows from `first` to `last` in the columns from `start` to `stop`. What lies above
    and to the left is done, and its products are taken out of these. A pivot that is lost in
    rounding gives a row of zeros, and so does any past the highest rank that the rows allow.
    """
    entries = across(sums)
    for i in range(first, last):
        if i >= start:
            pivot = sums[i, i]
            for p in range(first, i):
                pivot = pivot - sums[p, i] * sums[p, i]
            room = work[ROOM, 0]
            work[PIVOTS, i] = select(room > 0.0, high(pivot), 0.0)
            kept = (room > 0.0) & (high(pivot) > work[SQUARES, i] * thresholds.LOST_PIVOT)
            work[ROOM, 0] = select(kept, room - 1.0, room)
            sums[d, i] = select(kept, inverse_root(pivot), 0.0)
        root = sums[d, i]
        for j in range(max(first_step(sums, i), start), stop, step(sums)):
            total = entries[i, j]
            for p in range(first, i):
                total = total - sums[p, i] * entries[p, j]
            entries[i, j] = total * root


@jitted
def back_substitute(triangle: Matrix, d: int, right: Matrix, j: int, height: int) -> None:
    """Solve in place for the step of columns at j, which are zero below `height`."""
    entries = across(right)
    rest = height
    # Four rows at a time spare three trips to memory.
    while step(right) > 1 and rest > 4:
        substitute_rows(triangle, d, right, j, rest - 4, rest)
        rest -= 4
        s0, s1 = entries[rest, j], entries[rest + 1, j]
        s2, s3 = entries[rest + 2, j], entries[rest + 3, j]
        for p in range(rest - 1, -1, -1):
            left = entries[p, j] - triangle[p, rest] * s0 - triangle[p, rest + 1] * s1
            entries[p, j] = left - triangle[p, rest + 2] * s2 - triangle[p, rest + 3] * s3
    substitute_rows(triangle, d, right, j, 0, rest)


@jitted
def substitute_rows(triangle: Matrix, d: int, right: Matrix, j: int, first: int, last: int) -> None:
    entries = across(right)
    for i in range(last - 1, first - 1, -1):
        solved = entries[i, j] * triangle[d, i]
        entries[i, j] = solved
        for p in range(first, i):
            entries[p, j] = entries[p, j] - triangle[p, i] * solved


@jitted
def invert(triangle: Matrix, d: int, inverse: Matrix) -> None:
    """The upper triangle of the inverse, with zeros in the rows and columns of lost pivots."""
    entries = across(inverse)
    for j in range(0, d, step(inverse)):
        height = step_end(inverse, j, d)
        for i in range(height):
            entries[i, j] = 0.0
        for i in range(j, height):
            inverse[i, i] = 1.0
        back_substitute(triangle, d, inverse, j, height)


@jitted
def largest_eigenvalue(triangle: Matrix, d: int, work: Matrix) -> Number:
    """Of T T', by the power method."""
    entries, vectors = across(triangle), across(work)
    for i in range(d):
        spread = i * i * 0.61803 + i * 0.41421 + 0.9  # fixed, and without pattern
        work[VECTOR, i] = spread - math.floor(spread) - 0.4
    before = after = 1.0
    for _ in range(thresholds.POWER_STEPS):
        for j in range(0, d, step(work)):
            total = 0.0
            for i in range(step_end(work, j, d)):
                total = total + entries[i, j] * work[VECTOR, i]
            vectors[IMAGE, j] = total
        before = after
        after = 0.0
        for i in range(d):
            total = 0.0
            for j in range(first_step(work, i), d, step(work)):
                total = total + entries[i, j] * vectors[IMAGE, j]
            total = summed(total, work)
            work[VECTOR, i] = total
            after = after + total * total
    return math.sqrt(after / before)


@jitted
def estimate_kappa(
    sums: Matrix, d: int, limits: Limits, work: Matrix, upper: Matrix, inverse: Matrix
) -> tuple[Number, Number, Number]:
    """The gain, kappa and number of the columns whose pivots `factor_rows` kept.

    The gain is NaN unless those columns are surely independent.
    """
    smallest, largest, everything, rank = math.inf, 0.0, 0.0, 0.0
    scales = across(work)
    scales[SCALES, first_step(work, d - 1)] = 0.0
    for j in range(d):
        square = work[SQUARES, j]
        smallest = select((square < smallest) & (square > 0.0), square, smallest)
        largest = select(square > largest, square, largest)
        everything = everything + square
        work[SCALES, j] = select(square > 0.0, inverse_root(square), 0.0)
        upper[d, j] = high(sums[d, j]) * work[SCALES, j] * square
        rank = rank + select(upper[d, j] > 0.0, 1.0, 0.0)
    entries, scaled = across(sums), across(upper)
    for i in range(d):
        for j in range(first_step(work, i), d, step(work)):
            scale = scales[SCALES, j]
            scaled[i, j] = select(scale > 0.0, high(entries[i, j]) * scale, 0.0)
        for j in range(first_step(work, i), i):
            upper[i, j] = 0.0
    invert(upper, d, inverse)
    entries, trace = across(inverse), 0.0
    for i in range(d):
        total = 0.0
        for j in range(first_step(work, i), d, step(work)):
            total = total + entries[i, j] * entries[i, j]
        work[SPREADS, i] = summed(total, work)
        trace = trace + work[SPREADS, i]
    top = largest_eigenvalue(inverse, d, work)
    top = select(top * d < trace, trace / d, top)
    square = top * largest_eigenvalue(upper, d, work)
    cond = math.sqrt(select(square < 1.0, 1.0, square))
    bound = cond * thresholds.KAPPA_MARGIN
    certain = (
        (smallest >= thresholds.SMALLEST_SQUARE)
        & (everything <= thresholds.LARGEST_SQUARE)
        & (bound * limits.cutoff < 1.0)
        & (bound * limits.rcond * math.sqrt(largest / smallest) < 1.0)
    )
    return select(certain, math.sqrt(top * trace), math.nan), cond, rank


@jitted
def substitute(sums: Matrix, d: int, k: int, limits: Limits) -> None:
    """Replace Q'b with x and b'Wb with the rss."""
    entries = across(sums)
    for j in range(d, d + k, step(sums)):
        rss = entries[d, j]
        for i in range(d):
            rss = rss - entries[i, j] * entries[i, j]
        back_substitute(sums, d, sums, j, d)
        if limits.ridge > 0.0:
            for i in range(d):
                if i >= limits.unpenalized:
                    rss = rss - entries[i, j] * entries[i, j] * limits.ridge
        entries[d, j] = rss


@jitted
def judge(
    sums: Matrix,
    d: int,
    k: int,
    gain: Number,
    rows: int,
    doubled: bool,
    limits: Limits,
    work: Matrix,
) -> None:
    """Give each target its verdict, from running sums over this many `rows`."""
    rounding = thresholds.rounding_of_sums(rows, d, doubled)
    cross_share = thresholds.cross_share(rows, d, doubled)
    entries, notes = across(sums), across(work)
    for j in range(d, d + k, step(sums)):
        size, least = 0.0, math.inf
        for i in range(d):
            term = work[SQUARES, i] * high(entries[i, j]) * high(entries[i, j])
            size, least = size + term, select((term < least) & (term > 0.0), term, least)
        square, size = notes[SQUARES, j], math.sqrt(size)
        norm, wanted = math.sqrt(square), size
        if doubled and limits.each_entry:
            floor = size * thresholds.SMALLEST_ENTRY_SHARE
            wanted = select(least <= size * size, math.sqrt(least), size)
            wanted = select(wanted < floor, floor, wanted)
        floor = norm * thresholds.UNIT_ROUNDOFF
        wanted = select(wanted < floor, floor, wanted) * limits.tolerance
        in_range = (square >= thresholds.SMALLEST_SQUARE) & (square <= thresholds.LARGEST_SQUARE)
        if doubled:  # there a b'Wb of zero is no underflow
            in_range = in_range | (square == 0.0)
        x_right = in_range & (step_error(gain, size, norm * cross_share) * rounding <= wanted)
        rss, error = high(entries[d, j]), rss_error(size, size, norm) * rounding
        rss_right = error <= rss * limits.rss_tolerance
        # What is left of a cancellation, within its own error, is an exact fit.
        entries[d, j] = select(rss <= error, 0.0, rss)
        notes[VERDICTS, j] = select(x_right, select(rss_right, RIGHT, X_RIGHT), WRONG)


@jitted
def add_residual_squares(
    rows: Matrix, count: int, d: int, k: int, sums: Matrix, work: Matrix
) -> None:
    """Add to work[IMAGE] the squared residuals of rows that hold their weights' roots."""
    for j in range(d, d + k):
        total = 0.0
        for r in range(count):
            residual = rows[r, j]
            for i in range(d):
                residual = residual - rows[r, i] * high(sums[i, j])
            total = total + residual * residual
        work[IMAGE, j] = work[IMAGE, j] + total
