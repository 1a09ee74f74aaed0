"""From the sums of some problems to their results, on either device."""

import math
from typing import Any, NamedTuple

from gpulsq import thresholds
from gpulsq.backend.kernels.lanes import jitted
from gpulsq.backend.kernels.outputs import (
    ALL_RIGHT,
    B_SQUARES,
    B_TOTALS,
    COND,
    GAIN,
    IS_RIGHT,
    METHOD,
    RANK,
    RSS,
)
from gpulsq.backend.kernels.per_problem import (
    RIGHT,
    SCALES,
    VERDICTS,
    X_RIGHT,
    clear,
    estimate_kappa,
    factor_rows,
    invert,
    judge,
    note_target_squares,
    substitute,
)
from gpulsq.backend.kernels.primitives import (
    Matrix,
    Number,
    any_lane,
    below,
    gathered,
    high,
    own,
    select,
    together,
    turn,
    turns,
    view,
    widened,
)
from gpulsq.backend.kernels.shortest import (
    find_null_vectors,
    gain_in_row_space,
    orthonormalize,
    project,
)
from gpulsq.backend.kernels.tiles import factor
from gpulsq.backend.protocol import Limits
from gpulsq.result import Method

# Up to this order, R is inverted in doubled precision too. Past it, to roundoff times kappa.
EXACTLY_INVERTED = 64
UNCOUNTED = math.inf
_NORMAL = int(Method.NORMAL)


class Space(NamedTuple):
    chosen: Any  # the members at hand, for `view`
    rows: Matrix
    bounds: Matrix
    work: Matrix
    upper: Matrix
    inverse: Matrix
    plain: Matrix  # sums
    doubled: Matrix  # sums
    spare: Matrix  # doubled: a block of rows, or the null vectors and then the whitener
    end_of_sums: int  # forming the sums touches nothing past this
    end: int


class Results(NamedTuple):
    """As `outputs` describes them."""

    x: Any
    by_target: Any
    facts: Any
    squares: Any


@jitted
def store_triangle(source: Matrix, d: int, width: int, target: Matrix, top: int) -> None:
    for i in range(d):
        for j in range(width):
            target[top + i, j] = high(source[i, j]) if j >= i else 0.0


@jitted
def solve_sums(
    sums: Matrix,
    spare: Matrix | None,
    d: int,
    k: int,
    count: Number,
    rows: int,
    limits: Limits,
    space: Space,
    results: Results,
) -> Number:
    """All but `store`. Returns the gain, or NaN if A is in doubt.

    `spare` is None in double precision. `count` is the number of rows that exist, or UNCOUNTED.
    The sums round as much as a running sum over `rows` does.
    """
    work, chosen = space.work, space.chosen
    facts, squares = view(results.facts, chosen, work), view(results.squares, chosen, work)
    if limits.whiten:
        by_target = view(results.by_target, chosen, work)
        for t in range(k):
            by_target[B_TOTALS, t] = high(sums[0, d + t])
            by_target[B_SQUARES, t] = high(sums[d, d + t])
    factor(sums, d, k, count, limits, space.bounds, work)
    gain, kappa, rank = estimate_kappa(sums, d, limits, work, space.upper, space.inverse)
    if limits.triangle:
        store_triangle(sums, d, d, squares, 2 * d * limits.whiten)
    substitute(sums, d, k, limits)
    if spare is None:
        gain = select(rank == d, gain, math.nan)
        for i in range(d * limits.whiten):
            for j in range(d):
                squares[i, j] = space.inverse[i, j] * work[SCALES, i] if j >= i else 0.0
    else:
        gain = _finish_doubled(sums, spare, d, k, rank, gain, limits, space, squares)

    kappa = select(rank < d, math.inf, kappa)
    facts[COND, 0], facts[RANK, 0] = select(gain == gain, kappa, math.nan), rank
    facts[METHOD, 0] = _NORMAL
    if limits.method == _NORMAL:
        gain = select((rank == d) & (gain <= thresholds.NORMAL_GAIN_LIMIT), gain, math.nan)
    facts[GAIN, 0] = gain
    rounding = thresholds.rounding_of_sums(rows, d, spare is not None)
    gain = select(gain * rounding * thresholds.GRAM_ROUNDING <= limits.tolerance, gain, math.nan)
    judge(sums, d, k, gain, rows, spare is not None, limits, work)
    return gain


@jitted
def solve_more_targets(
    sums: Matrix, d: int, k: int, gain: Number, rows: int, limits: Limits, work: Matrix
) -> None:
    """After `solve_sums` in double precision, for sums of other targets in place of its own."""
    note_target_squares(sums, d, k, work)
    factor_rows(sums, 0, d, d, d + k, d, work)
    substitute(sums, d, k, limits)
    judge(sums, d, k, gain, rows, False, limits, work)


@jitted
def _finish_doubled(
    sums: Matrix,
    null: Matrix,
    d: int,
    k: int,
    rank: Number,
    gain: Number,
    limits: Limits,
    space: Space,
    squares: Matrix,
) -> Number:
    """The shortest solution, and any whitener. Returns the gain, which a lost rank adds to."""
    work = space.work
    deficient, growth = any_lane(rank < d), select(rank < d, math.nan, 1.0)
    deficient = deficient and limits.ridge == 0.0 and limits.method != _NORMAL
    if deficient:
        growth = find_null_vectors(sums, d, limits, work, null)
        for j in range(d * limits.whiten):
            lost = high(sums[d, j]) == 0.0
            for i in range((j + 1) * any_lane(lost)):
                squares[d + i, j] = select(lost, high(null[j, i]), 0.0)
        orthonormalize(sums, d, null)
        project(sums, d, null, sums, d, d + k)
        rough = (rank < d) & (gain * growth > thresholds.rough_gain_limit(limits.tolerance))
        if d <= EXACTLY_INVERTED and any_lane(rough):
            closer = gain_in_row_space(sums, d, work, null) * (d - rank)
            # Factoring the columns that were kept still costs their own gain.
            closer = select(closer * growth < gain, gain / growth, closer)
            gain = select(rough & (closer < gain), closer, gain)
    if limits.whiten:
        whitener = below(null, d)
        clear(whitener, d, d)
        if d <= EXACTLY_INVERTED:
            invert(sums, d, whitener)
        else:
            for i in range(d):
                for j in range(i, d):
                    whitener[i, j] = space.inverse[i, j] * work[SCALES, i]
        if deficient:
            project(sums, d, null, whitener, 0, d)
        for i in range(d):
            for j in range(d):
                squares[i, j] = high(whitener[i, j])
    return gain * growth


@jitted
def store(
    sums: Matrix,
    d: int,
    k: int,
    gain: Number,
    least_verdict: float,
    again: bool,
    space: Space,
    results: Results,
) -> Number:
    """Write x and the rss; `again`, only where they were not right. Returns where all are right."""
    work, chosen = space.work, space.chosen
    x, by_target = view(results.x, chosen, work), view(results.by_target, chosen, work)
    mine, wrong = own(sums), widened(0.0, gain)
    together(sums)
    for t in range(turn(sums), k, turns(sums)):
        right = select(work[VERDICTS, d + t] >= least_verdict, 1.0, 0.0)
        if again:
            kept = by_target[IS_RIGHT, t] == 1.0
            right = select(kept, 1.0, right)
            mine[d, d + t] = select(kept, by_target[RSS, t], mine[d, d + t])
            for i in range(d):
                mine[i, d + t] = select(kept, x[i, t], mine[i, d + t])
        by_target[RSS, t], by_target[IS_RIGHT, t] = high(mine[d, d + t]), right
        wrong = wrong + (1.0 - right)
    for i in range(d):
        for t in range(turn(sums), k, turns(sums)):
            x[i, t] = high(mine[i, d + t])
    together(sums)
    all_right = (gathered(wrong, sums) == 0.0) & (gain == gain)
    view(results.facts, chosen, work)[ALL_RIGHT, 0] = select(all_right, 1.0, 0.0)
    return all_right


@jitted
def solve_doubled(
    d: int,
    k: int,
    count: Number,
    rows: int,
    again: bool,
    limits: Limits,
    space: Space,
    results: Results,
) -> Number:
    """From `space.doubled`. Returns where all targets are right."""
    gain = solve_sums(space.doubled, space.spare, d, k, count, rows, limits, space, results)
    # Here an rss is as good as a pass over the rows would give, which is not all its digits.
    least_verdict = RIGHT if limits.tolerance < thresholds.UNIT_ROUNDOFF else X_RIGHT
    return store(space.doubled, d, k, gain, least_verdict, again, space, results)
