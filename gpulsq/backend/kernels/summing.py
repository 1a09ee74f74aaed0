"""The kernels that form sums of products, and add them up."""

from typing import Any

from gpulsq.backend.kernels.arguments import Block, argument, dealt
from gpulsq.backend.kernels.entry import Inputs, lacking, start, views
from gpulsq.backend.kernels.lanes import LANES, anchor, jitted
from gpulsq.backend.kernels.loading import upcoming
from gpulsq.backend.kernels.matrices import (
    doubled_alone,
    halves,
    plain_alone,
)
from gpulsq.backend.kernels.per_problem import load_rows
from gpulsq.backend.kernels.primitives import Matrix, across, high, summed, view
from gpulsq.backend.kernels.scratch import choose, space_alone, space_side_by_side
from gpulsq.backend.kernels.solving import Space, store_triangle
from gpulsq.backend.kernels.tiles import add_rows, begin_sums, mark_underflows
from gpulsq.backend.protocol import Limits
from gpulsq.thresholds import block_rows

# One problem's rows are dealt out to the lanes if it is this narrow, and has this many for each
# column: the lanes' sums must stay in the cache, and be worth adding up.
DEALT_WIDTH, DEALT_ROWS_PER_COLUMN = 80, 8

Parts = tuple[Matrix, Matrix]


@jitted
def sum_chosen(
    inputs: Inputs,
    first: int,
    d: int,
    k: int,
    limits: Limits,
    space: Space,
    spare: Matrix | None,
    sums: Matrix,
) -> None:
    """The chosen members' rows, from `first` on."""
    (a, b, weights), last = views(inputs, space), inputs[0].rows
    rows, bounds, block = space.rows, space.bounds, block_rows(d)
    begin_sums(d, k, bounds, sums)
    for r in range(min(block, last - first)):
        across(rows)[r, d + k] = 0.0
    for top in range(first, last, block):
        count = min(block, last - top)
        load_rows(a, b, weights, top, count, d, k, limits, spare is None, rows)
        add_rows(rows, count, d, k, limits, spare, bounds, sums, upcoming(a, top, block))
    if spare is not None:
        mark_underflows(d, k, bounds, sums)


@jitted
def sum_alone(
    inputs: Inputs,
    d: int,
    k: int,
    limits: Limits,
    spaces: tuple[Space, Space],
    spares: tuple[Any, Any],
    both: tuple[Matrix, Matrix],
) -> int:
    """Into the first of `both`; the second is side by side. Returns the longest run of rows."""
    (a, b, weights), (alone, lanes), (sums, partial) = inputs, spaces, both
    suits = d + k <= min(DEALT_WIDTH, a.rows // DEALT_ROWS_PER_COLUMN - 4)
    whole = a.rows & -LANES if suits else 0
    sum_chosen(inputs, whole, d, k, limits, alone, spares[0], sums)
    if not whole:
        return a.rows
    member = alone.chosen[0]
    choose(lanes, 0, LANES)
    inputs = dealt(a, member), dealt(b, member), dealt(weights, member)
    sum_chosen(inputs, 0, d, k, limits, lanes, spares[1], partial)
    for i in range(d + 1):
        for j in range(i, d + k):
            sums[i, j] = sums[i, j] + summed(partial[i, j], sums)
    return a.rows // LANES


@jitted
def spaces_alone(scratch: Block, d: int, k: int) -> tuple[Space, Space]:
    width = min(d + k, DEALT_WIDTH)
    lanes = space_side_by_side(scratch.address, min(d, width), width)
    return space_alone(lanes.end_of_sums, d, d + k), lanes


def sums(arguments: int) -> int:
    """A, b, weights, and the high and the low parts to fill; the low ones if `Limits.doubled`."""
    scratch, limits, inputs = start(arguments)
    highs, lows = argument(arguments, 5), argument(arguments, 6)
    d, k = inputs[0].columns + limits.ones, inputs[1].columns
    alone, lanes = spaces = spaces_alone(scratch, d, k)
    if lacking(scratch, alone.end_of_sums):
        return lacking(scratch, alone.end_of_sums)
    for member in range(highs.members):
        choose(alone, member, member + 1)
        if limits.doubled:
            spares = (alone.spare, lanes.spare)
            sum_alone(inputs, d, k, limits, spaces, spares, (alone.doubled, lanes.doubled))
            found, low = halves(alone.doubled)
            store_triangle(low, d + 1, d + k, view(lows, alone.chosen, low), 0)
        else:
            found = alone.plain
            sum_alone(inputs, d, k, limits, spaces, (None, None), (found, lanes.plain))
        store_triangle(found, d + 1, d + k, view(highs, alone.chosen, found), 0)
    return 0


def add(arguments: int) -> int:
    """The high and low parts of two doubled vectors, and those of their sum. All are dense."""
    one = _flat(arguments, 2), _flat(arguments, 3)
    other = _flat(arguments, 4), _flat(arguments, 5)
    total, size = (_flat(arguments, 6), _flat(arguments, 7)), argument(arguments, 2).rows
    like = doubled_alone(argument(arguments, 2).address, 0)
    for j in range(0, size & -LANES, LANES):
        _add(_across(one), _across(other), _across(total), j, like)
    for j in range(size & -LANES, size):
        _add(one, other, total, j, like)
    return 0


@jitted
def _flat(arguments: int, position: int) -> Matrix:
    return plain_alone(argument(arguments, position).address, 0)


@jitted
def _across(parts: Parts) -> Parts:
    return across(parts[0]), across(parts[1])


@jitted
def _add(one: Parts, other: Parts, total: Parts, j: int, like: Matrix) -> None:
    found = anchor(one[0][0, j], like) + other[0][0, j] + (one[1][0, j] + other[1][0, j])
    total[0][0, j], total[1][0, j] = high(found), high(found - high(found))
