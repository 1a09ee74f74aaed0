"""The CPU's kernels. Each takes a tuple of arrays, in the order that its docstring gives.

The first two are always scratch space and the `Limits`. A kernel returns 0 when it is done, or
else, having done nothing, how many doubles of scratch space it needs.
"""

from typing import Any

from gpulsq.backend.kernels import arguments as given
from gpulsq.backend.kernels.arguments import Block, argument, dealt, every, some_columns, view
from gpulsq.backend.kernels.lanes import LANES, all_lanes, anchor, any_lane, jitted, lane_of
from gpulsq.backend.kernels.matrices import (
    address_of,
    below,
    doubled_alone,
    doubled_side_by_side,
    halves,
    plain_alone,
    plain_side_by_side,
)
from gpulsq.backend.kernels.outputs import ALL_RIGHT
from gpulsq.backend.kernels.per_problem import (
    IMAGE,
    RIGHT,
    VERDICTS,
    X_RIGHT,
    Matrix,
    across,
    add_residual_squares,
    add_row,
    clear,
    copy_columns,
    high,
    load_rows,
    select,
    summed,
    widened,
)
from gpulsq.backend.kernels.solving import (
    Results,
    Space,
    choose,
    least_in_doubled,
    results_at,
    solve_sums,
    some_targets,
    space_alone,
    space_side_by_side,
    store,
    store_triangle,
)
from gpulsq.backend.kernels.tiles import factor, sum_rows
from gpulsq.backend.protocol import Limits
from gpulsq.thresholds import BLOCK_ROWS, rounding_of_sums

# One problem's rows are dealt out to the lanes if it is this narrow, and has this many for each
# column: the lanes' sums must stay in the cache, and be worth adding up.
DEALT_WIDTH, DEALT_ROWS_PER_COLUMN = 80, 8
# One problem's targets are taken this many at a time, or four for each column.
TARGETS_AT_ONCE = 240

Parts = tuple[Matrix, Matrix]
Inputs = tuple[Block, Block, Block]


@jitted
def _start(arguments: int) -> tuple[Block, Limits, Inputs]:
    inputs = argument(arguments, 2), argument(arguments, 3), argument(arguments, 4)
    return argument(arguments, 0), given.read_limits(argument(arguments, 1).address), inputs


@jitted
def _lacking(scratch: Block, end: int) -> int:
    needed = (end - scratch.address) // 8 + 2 * LANES
    return needed if needed - LANES > scratch.rows else 0


@jitted
def _views(inputs: Inputs, space: Space) -> tuple[Any, Any, Any]:
    (a, b, weights), chosen, like = inputs, space.chosen, space.rows
    return view(a, chosen, like), view(b, chosen, like), view(weights, chosen, like)


@jitted
def _sum(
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
    (a, b, weights), last = _views(inputs, space), inputs[0].rows
    sum_rows(a, b, weights, first, last, d, k, limits, space.rows, spare, space.bounds, sums)


@jitted
def _sum_alone(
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
    _sum(inputs, whole, d, k, limits, alone, spares[0], sums)
    if not whole:
        return a.rows
    member = alone.chosen[0]
    choose(lanes, 0, LANES)
    inputs = dealt(a, member), dealt(b, member), dealt(weights, member)
    _sum(inputs, 0, d, k, limits, lanes, spares[1], partial)
    for i in range(d + 1):
        for j in range(i, d + k):
            sums[i, j] = sums[i, j] + summed(partial[i, j], sums)
    return a.rows // LANES


@jitted
def _spaces_alone(scratch: Block, d: int, k: int) -> tuple[Space, Space]:
    width = min(d + k, DEALT_WIDTH)
    lanes = space_side_by_side(scratch.address, min(d, width), width)
    return space_alone(lanes.end_of_sums, d, d + k), lanes


def solve_alone(arguments: int) -> int:
    """A, b, weights, and the four outputs. One member at a time."""
    (scratch, limits, (a, b, weights)), everything = _start(arguments), results_at(arguments, 5)
    d = a.columns + limits.ones
    most = min(b.columns, max(TARGETS_AT_ONCE, 4 * d))
    alone, lanes = spaces = _spaces_alone(scratch, d, most)
    if _lacking(scratch, alone.end):
        return _lacking(scratch, alone.end)
    for member in range(everything.x.members):
        choose(alone, member, member + 1)
        plain, all_right = limits.plain, True
        for first in range(0, max(b.columns, 1), max(most, 1)):
            k, results = min(most, b.columns - first), some_targets(everything, first)
            inputs, right, tried = (a, some_columns(b, first), weights), False, plain
            if plain:
                both = (alone.plain, lanes.plain)
                rows = _sum_alone(inputs, d, k, limits, spaces, (None, None), both)
                rounding = rounding_of_sums(rows, d, False)
                vouched = solve_sums(alone.plain, None, d, k, rounding, limits, alone, results)
                right = any_lane(store(alone.plain, d, k, vouched, RIGHT, False, alone, results))
                plain = any_lane(vouched) or not limits.doubled
            if limits.doubled and not right:
                spares, pair = (alone.spare, lanes.spare), (alone.doubled, lanes.doubled)
                rounding = rounding_of_sums(
                    _sum_alone(inputs, d, k, limits, spaces, spares, pair), d, True
                )
                right = any_lane(_solve_doubled(d, k, rounding, tried, limits, alone, results))
            all_right = all_right and right
        view(everything.facts, alone.chosen, alone.rows)[ALL_RIGHT, 0] = 1.0 * all_right
    return 0


@jitted
def _solve_doubled(
    d: int, k: int, rounding: float, again: bool, limits: Limits, space: Space, results: Results
) -> Any:
    vouched = solve_sums(space.doubled, space.spare, d, k, rounding, limits, space, results)
    return store(space.doubled, d, k, vouched, least_in_doubled(limits), again, space, results)


def solve_side_by_side(arguments: int) -> int:
    """A, b, weights, and the four outputs. Members that need doubled precision queue for it."""
    (scratch, limits, inputs), results = _start(arguments), results_at(arguments, 5)
    (members, n), d, k = (results.x.members, inputs[0].rows), results.x.rows, results.x.columns
    space = space_side_by_side(scratch.address, d, d + k)
    if _lacking(scratch, space.end + 16 * LANES):
        return _lacking(scratch, space.end + 16 * LANES)
    queue, waiting = given.integers(space.end), 0
    for first in range(0, members, LANES):
        choose(space, first, members)
        right = _solve_plain(inputs, d, k, limits, space, results) if limits.plain else 0.0
        for lane in range(min(LANES, members - first)):
            queue[waiting] = first + lane
            waiting += lane_of(right, lane) == 0.0
        while waiting >= LANES or (waiting and first + LANES >= members):
            for lane in range(LANES):
                space.chosen[lane] = queue[min(lane, waiting - 1)]
            _sum(inputs, 0, d, k, limits, space, space.spare, space.doubled)
            _solve_doubled(d, k, rounding_of_sums(n, d, True), limits.plain, limits, space, results)
            waiting = max(waiting - LANES, 0)
            for at in range(waiting):
                queue[at] = queue[at + LANES]
    return 0


@jitted
def _solve_plain(
    inputs: Inputs, d: int, k: int, limits: Limits, space: Space, results: Results
) -> Any:
    """1 for the members that are right. A close fit has its rss from the rows."""
    n, sums, work, rows = inputs[0].rows, space.plain, space.work, space.rows
    _sum(inputs, 0, d, k, limits, space, None, sums)
    vouched = solve_sums(sums, None, d, k, rounding_of_sums(n, d, False), limits, space, results)
    close = False
    for j in range(d, d + k):
        close = close or any_lane(work[VERDICTS, j] == X_RIGHT)
    if close:
        a, b, weights = _views(inputs, space)
        clear(below(work, IMAGE), 1, d + k)
        for first in range(0, n, BLOCK_ROWS):
            count = min(BLOCK_ROWS, n - first)
            if n > BLOCK_ROWS:
                load_rows(a, b, weights, first, count, d, k, limits, True, rows)
            add_residual_squares(rows, count, d, k, sums, work)
        for j in range(d, d + k):
            sums[d, j] = select(work[VERDICTS, j] == RIGHT, sums[d, j], work[IMAGE, j])
    return select(store(sums, d, k, vouched, X_RIGHT, False, space, results), 1.0, 0.0)


def sums(arguments: int) -> int:
    """A, b, weights, and the high and the low parts to fill; the low ones if `Limits.doubled`."""
    scratch, limits, inputs = _start(arguments)
    highs, lows = argument(arguments, 5), argument(arguments, 6)
    d, k = inputs[0].columns + limits.ones, inputs[1].columns
    alone, lanes = spaces = _spaces_alone(scratch, d, k)
    if _lacking(scratch, alone.end_of_sums):
        return _lacking(scratch, alone.end_of_sums)
    for member in range(highs.members):
        choose(alone, member, member + 1)
        if limits.doubled:
            spares = (alone.spare, lanes.spare)
            _sum_alone(inputs, d, k, limits, spaces, spares, (alone.doubled, lanes.doubled))
            found, low = halves(alone.doubled)
            store_triangle(low, d + 1, d + k, view(lows, alone.chosen, low), 0)
        else:
            found = alone.plain
            _sum_alone(inputs, d, k, limits, spaces, (None, None), (found, lanes.plain))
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


def solve_from_sums(arguments: int) -> int:
    """High parts, low parts, [the rows in a tile, whether it is again], four outputs."""
    (scratch, limits, (highs, lows, notes)), results = _start(arguments), results_at(arguments, 5)
    d, k, noted = results.x.rows, results.x.columns, given.doubles(notes.address)
    rows = int(noted[0]) // (LANES if d + k <= DEALT_WIDTH else 1)
    rounding, again = rounding_of_sums(rows, d, limits.doubled), noted[1] != 0.0
    space = space_alone(scratch.address, d, d + k)
    if _lacking(scratch, space.end):
        return _lacking(scratch, space.end)
    found, low = halves(space.doubled) if limits.doubled else (space.plain, space.plain)
    for member in range(results.x.members):
        choose(space, member, member + 1)
        clear(found, d + 1, d + k)
        copy_columns(view(highs, space.chosen, found), 0, d + 1, d + k, found, 0)
        if limits.doubled:
            clear(low, d + 1, d + k)
            copy_columns(view(lows, space.chosen, low), 0, d + 1, d + k, low, 0)
            _solve_doubled(d, k, rounding, again, limits, space, results)
        else:
            vouched = solve_sums(found, None, d, k, rounding, limits, space, results)
            store(found, d, k, vouched, RIGHT, False, space, results)
    return 0


@jitted
def _read_doubled(highs: Block, lows: Block, space: Space, matrix: Matrix) -> None:
    high_parts, low_parts = view(highs, space.chosen, matrix), view(lows, space.chosen, matrix)
    for i in range(highs.rows):
        for j in range(highs.columns):
            matrix[i, j] = widened(high_parts[i, j], matrix[0, 0]) + low_parts[i, j]


def solve_windows(arguments: int) -> int:
    """A, b, weights, four outputs, the middles' high and low parts, and the triangles to fill.

    A member of the inputs is a chunk, and one of the outputs a window: see `Kernels`.
    """
    (scratch, limits, inputs), results = _start(arguments), results_at(arguments, 5)
    middles, triangles = (argument(arguments, 9), argument(arguments, 10)), argument(arguments, 11)
    n, d, k, chunks = inputs[0].rows, results.x.rows, results.x.columns, inputs[0].members
    length, height = results.x.members // chunks, d + 1
    leaving, space = n - length, space_side_by_side(scratch.address, d, d + k)
    rows = plain_side_by_side(space.end, d + k)
    prefix = doubled_side_by_side(address_of(below(rows, n)), d + k)
    middle, suffixes = below(prefix, height), below(prefix, 2 * height)
    end = address_of(below(suffixes, (min(leaving, length) + 1) * height))
    if _lacking(scratch, end):
        return _lacking(scratch, end)
    for first in range(0, chunks, LANES):
        choose(space, first, chunks)
        a, b, weights = _views(inputs, space)
        load_rows(a, b, weights, 0, n, d, k, limits, False, rows)
        _read_doubled(middles[0], middles[1], space, middle)
        suffix = middle
        for r in range(leaving - 1, -1, -1):
            longer = below(suffixes, min(r, length) * height)
            add_row(rows, r, d, k, suffix, longer)
            suffix = longer
        clear(prefix, height, d + k)
        for r in range(length):
            add_row(rows, leaving + r, d, k, prefix, prefix)
            parts = (prefix, below(suffixes, r * height) if r < leaving else middle)
            x, by_target, facts, squares = results
            some = Results(
                every(x, length, r),
                every(by_target, length, r),
                every(facts, length, r),
                every(squares, length, r),
            )
            if not _solve_window(parts, d, k, n, limits, space, some):
                _join(parts, d, k, space.doubled)
                factor(space.doubled, d, k, limits, space.bounds, space.work)
                own = view(every(triangles, length, r), space.chosen, rows)
                store_triangle(space.doubled, d, d + k, own, 0)
    return 0


@jitted
def _join(parts: tuple[Matrix, Matrix], d: int, k: int, total: Matrix) -> None:
    for i in range(d + 1):
        for j in range(max(i - 4, 0), d + k):  # the factor's tiles reach below the diagonal
            total[i, j] = parts[0][i, j] + parts[1][i, j] if j >= i else 0.0


@jitted
def _solve_window(
    parts: tuple[Matrix, Matrix],
    d: int,
    k: int,
    rows: int,
    limits: Limits,
    space: Space,
    results: Results,
) -> bool:
    """Whether every lane is right."""
    if limits.plain:
        total = space.plain
        for i in range(d + 1):
            for j in range(max(i - 4, 0), d + k):
                total[i, j] = high(parts[0][i, j]) + high(parts[1][i, j]) if j >= i else 0.0
        vouched = solve_sums(total, None, d, k, 1.0, limits, space, results)
        if all_lanes(store(total, d, k, vouched, RIGHT, False, space, results)):
            return True
    _join(parts, d, k, space.doubled)
    rounding = rounding_of_sums(rows * BLOCK_ROWS // 2, d, True)
    return all_lanes(_solve_doubled(d, k, rounding, limits.plain, limits, space, results))


def gradient(arguments: int) -> int:
    """A, b, weights, x's high and low parts, and those of (m, d + 1, k) sums to fill.

    The sums are A'W(b - A x) in doubled precision, and below it the rss.
    """
    scratch, limits, inputs = _start(arguments)
    highs, lows = argument(arguments, 7), argument(arguments, 8)
    n, d, k = inputs[0].rows, highs.rows - 1, highs.columns
    space = space_side_by_side(scratch.address, 0, d + k)
    x, rows = doubled_side_by_side(space.end, k), space.rows
    total, residuals = below(x, d), below(x, 2 * d + 1)
    if _lacking(scratch, address_of(below(residuals, BLOCK_ROWS))):
        return _lacking(scratch, address_of(below(residuals, BLOCK_ROWS)))
    for member in range(0, highs.members, LANES):
        choose(space, member, highs.members)
        a, b, weights = _views(inputs, space)
        _read_doubled(argument(arguments, 5), argument(arguments, 6), space, x)
        clear(total, d + 1, k)
        for first in range(0, n, BLOCK_ROWS):
            count = min(BLOCK_ROWS, n - first)
            load_rows(a, b, weights, first, count, d, k, limits, False, rows)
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
                        total[j, t] = total[j, t] + weighted * rows[r, j]
                    total[d, t] = total[d, t] + high(weighted) * high(residuals[r, 0])
        high_parts, low_parts = view(highs, space.chosen, rows), view(lows, space.chosen, rows)
        for j in range(d + 1):
            for t in range(k):
                high_parts[j, t] = high(total[j, t])
                low_parts[j, t] = high(total[j, t] - high(total[j, t]))
    return 0


def totals_by_code(arguments: int) -> int:
    """A, b and weights in float64 and C order, the codes, and the totals to add to."""
    _, limits, (a, b, weights) = _start(arguments)
    codes, totals = given.integers(argument(arguments, 5).address), argument(arguments, 6)
    d, k = a.columns, b.columns
    for r in range(a.rows):
        own = given.doubles(totals.address + codes[r] * totals.row_step)
        row = given.doubles(a.address + r * a.row_step)
        for t in range(k):
            scale = given.doubles(b.address)[r * k + t]
            for j in range(d):
                own[t * d + j] += scale * row[j]
        own[k * d] += not limits.weighted or given.doubles(weights.address)[r] != 0
    return 0
