"""From the sums of some problems to their results, and the scratch space for it."""

import math
from typing import Any, NamedTuple

from gpulsq import thresholds
from gpulsq.backend.kernels.arguments import Block, argument, integers, some_columns, view
from gpulsq.backend.kernels.lanes import LANES, any_lane, jitted
from gpulsq.backend.kernels.matrices import (
    PACK_BYTES,
    address_of,
    below,
    doubled_alone,
    doubled_side_by_side,
    plain_alone,
    plain_side_by_side,
)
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
    WORK_ROWS,
    X_RIGHT,
    Matrix,
    Number,
    clear,
    estimate_kappa,
    high,
    invert,
    judge,
    select,
    substitute,
)
from gpulsq.backend.kernels.shortest import find_null_vectors, orthonormalize, project
from gpulsq.backend.kernels.tiles import factor
from gpulsq.backend.protocol import Limits
from gpulsq.result import Method
from gpulsq.thresholds import block_rows

# Up to this order, R is inverted in doubled precision too. Past it, to roundoff times kappa.
EXACTLY_INVERTED = 64
_NORMAL, _QR, _SVD = int(Method.NORMAL), int(Method.QR), int(Method.SVD)


class Space(NamedTuple):
    chosen: Any  # LANES indices of members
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


@jitted
def _space(address: int, d: int, width: int, plain: Any, doubled: Any) -> Space:
    address = address + PACK_BYTES - 1 & -PACK_BYTES
    rows = plain(address + PACK_BYTES, width)
    bounds = below(rows, block_rows(d))
    work = below(bounds, 2)
    # The two precisions take turns in one place.
    sums = below(work, WORK_ROWS)
    precise = doubled(address_of(sums), width)
    spare = below(precise, d + 1)
    upper = plain(address_of(below(spare, max(block_rows(d), 2 * d))), d)
    ends = address_of(below(spare, block_rows(d))), address_of(below(upper, 2 * d + 1))
    inverse = below(upper, d + 1)
    return Space(integers(address), rows, bounds, work, upper, inverse, sums, precise, spare, *ends)


@jitted
def space_alone(address: int, d: int, width: int) -> Space:
    return _space(address, d, width, plain_alone, doubled_alone)


@jitted
def space_side_by_side(address: int, d: int, width: int) -> Space:
    return _space(address, d, width, plain_side_by_side, doubled_side_by_side)


@jitted
def choose(space: Space, first: int, members: int) -> None:
    """Members from `first` on. Lanes past the end repeat the last."""
    for lane in range(LANES):
        space.chosen[lane] = min(first + lane, members - 1)


class Results(NamedTuple):
    """As `outputs` describes them."""

    x: Block
    by_target: Block
    facts: Block
    squares: Block


@jitted
def results_at(arguments: int, first: int) -> Results:
    x, by_target = argument(arguments, first), argument(arguments, first + 1)
    return Results(x, by_target, argument(arguments, first + 2), argument(arguments, first + 3))


@jitted
def some_targets(results: Results, first: int) -> Results:
    x, by_target, facts, squares = results
    return Results(some_columns(x, first), some_columns(by_target, first), facts, squares)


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
    rounding: float,
    limits: Limits,
    space: Space,
    results: Results,
) -> Number:
    """All but `store`. `spare` is None in double precision. Returns whether A was vouched for."""
    work, chosen = space.work, space.chosen
    facts, squares = view(results.facts, chosen, work), view(results.squares, chosen, work)
    if limits.whiten:
        by_target = view(results.by_target, chosen, work)
        for t in range(k):
            by_target[B_TOTALS, t] = high(sums[0, d + t])
            by_target[B_SQUARES, t] = high(sums[d, d + t])
    factor(sums, d, k, limits, space.bounds, work)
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
        gain = gain * _finish_doubled(sums, spare, d, k, rank, limits, space, squares)

    method = select(rank < d, _SVD, select(gain <= thresholds.NORMAL_GAIN_LIMIT, _NORMAL, _QR))
    kappa = select(rank < d, math.inf, kappa)
    facts[COND, 0], facts[RANK, 0] = select(gain == gain, kappa, math.nan), rank
    facts[METHOD, 0] = method if limits.method < 0 else limits.method
    if limits.method == _NORMAL:
        gain = select(method == _NORMAL, gain, math.nan)
    facts[GAIN, 0] = gain
    gain = select(gain * rounding * thresholds.GRAM_ROUNDING <= limits.tolerance, gain, math.nan)
    b_magnitude, each_entry = (1.0, False) if spare is None else (0.0, limits.each_entry)
    judge(sums, d, k, gain, b_magnitude, each_entry, rounding, limits, work)
    return gain == gain


@jitted
def _finish_doubled(
    sums: Matrix,
    null: Matrix,
    d: int,
    k: int,
    rank: Number,
    limits: Limits,
    space: Space,
    squares: Matrix,
) -> Number:
    """The shortest solution, and any whitener. Returns by how much that adds to the gain."""
    work = space.work
    deficient, growth = any_lane(rank < d), select(rank < d, math.nan, 1.0)
    deficient = deficient and limits.ridge == 0.0 and limits.method not in (_NORMAL, _QR)
    if deficient:
        growth = find_null_vectors(sums, d, limits, work, null)
        for j in range(d * limits.whiten):
            lost = high(sums[d, j]) == 0.0
            for i in range((j + 1) * any_lane(lost)):
                squares[d + i, j] = select(lost, high(null[j, i]), 0.0)
        orthonormalize(sums, d, null)
        project(sums, d, null, sums, d, d + k)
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
    return growth


@jitted
def store(
    sums: Matrix,
    d: int,
    k: int,
    vouched: Number,
    least_verdict: float,
    again: bool,
    space: Space,
    results: Results,
) -> Number:
    """Write x and the rss; `again`, only where they were not right. Returns where all are right."""
    work, chosen = space.work, space.chosen
    x, by_target = view(results.x, chosen, work), view(results.by_target, chosen, work)
    all_right = select(vouched, 1.0, 0.0)
    for t in range(k):
        right = select(work[VERDICTS, d + t] >= least_verdict, 1.0, 0.0)
        if again:
            kept = by_target[IS_RIGHT, t] == 1.0
            right = select(kept, 1.0, right)
            sums[d, d + t] = select(kept, by_target[RSS, t], sums[d, d + t])
            for i in range(d * any_lane(kept)):
                sums[i, d + t] = select(kept, x[i, t], sums[i, d + t])
        by_target[RSS, t], by_target[IS_RIGHT, t] = high(sums[d, d + t]), right
        all_right = all_right * right
    for i in range(d):
        for t in range(k):
            x[i, t] = high(sums[i, d + t])
    view(results.facts, chosen, work)[ALL_RIGHT, 0] = all_right
    return all_right == 1.0


@jitted
def least_in_doubled(limits: Limits) -> float:
    """There an rss is as good as a pass over the rows would give, which is not all its digits."""
    return RIGHT if limits.tolerance < thresholds.UNIT_ROUNDOFF else X_RIGHT
