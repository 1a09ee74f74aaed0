"""The kernels that solve whole problems, from their rows or from their sums."""

from typing import Any

from gpulsq.backend.kernels import arguments as given
from gpulsq.backend.kernels.arguments import some_columns
from gpulsq.backend.kernels.entry import Inputs, lacking, results_at, some_targets, start, views
from gpulsq.backend.kernels.lanes import LANES, jitted, lane_of
from gpulsq.backend.kernels.matrices import halves
from gpulsq.backend.kernels.outputs import ALL_RIGHT
from gpulsq.backend.kernels.per_problem import (
    IMAGE,
    RIGHT,
    VERDICTS,
    X_RIGHT,
    add_residual_squares,
    clear,
    load_rows,
)
from gpulsq.backend.kernels.primitives import any_lane, below, copy_columns, select, view
from gpulsq.backend.kernels.scratch import choose, space_alone, space_side_by_side
from gpulsq.backend.kernels.solving import (
    UNCOUNTED,
    Results,
    Space,
    solve_doubled,
    solve_sums,
    store,
)
from gpulsq.backend.kernels.summing import DEALT_WIDTH, spaces_alone, sum_alone, sum_chosen
from gpulsq.backend.protocol import Limits
from gpulsq.thresholds import BLOCK_ROWS, targets_in_run


def solve_alone(arguments: int) -> int:
    """A, b, weights, and the four outputs. One member at a time."""
    (scratch, limits, (a, b, weights)), everything = start(arguments), results_at(arguments, 5)
    d = a.columns + limits.ones
    most = min(b.columns, targets_in_run(d))
    alone, lanes = spaces = spaces_alone(scratch, d, most)
    if lacking(scratch, alone.end):
        return lacking(scratch, alone.end)
    for member in range(everything.x.members):
        choose(alone, member, member + 1)
        plain, all_right = limits.plain, True
        for first in range(0, max(b.columns, 1), max(most, 1)):
            k, results = min(most, b.columns - first), some_targets(everything, first)
            inputs, right, tried = (a, some_columns(b, first), weights), False, plain
            if plain:
                both = (alone.plain, lanes.plain)
                rows = sum_alone(inputs, d, k, limits, spaces, (None, None), both)
                gain = solve_sums(alone.plain, None, d, k, UNCOUNTED, rows, limits, alone, results)
                right = any_lane(store(alone.plain, d, k, gain, RIGHT, False, alone, results))
                plain = any_lane(gain == gain)
            if not right:
                spares, pair = (alone.spare, lanes.spare), (alone.doubled, lanes.doubled)
                rows = sum_alone(inputs, d, k, limits, spaces, spares, pair)
                right = any_lane(
                    solve_doubled(d, k, UNCOUNTED, rows, tried, limits, alone, results)
                )
            all_right = all_right and right
        view(everything.facts, alone.chosen, alone.rows)[ALL_RIGHT, 0] = 1.0 * all_right
    return 0


def solve_side_by_side(arguments: int) -> int:
    """A, b, weights, and the four outputs. Members that need doubled precision queue for it."""
    (scratch, limits, inputs), results = start(arguments), results_at(arguments, 5)
    (members, n), d, k = (results.x.members, inputs[0].rows), results.x.rows, results.x.columns
    space = space_side_by_side(scratch.address, d, d + k)
    if lacking(scratch, space.end + 16 * LANES):
        return lacking(scratch, space.end + 16 * LANES)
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
            sum_chosen(inputs, 0, d, k, limits, space, space.spare, space.doubled)
            solve_doubled(d, k, UNCOUNTED, n, limits.plain, limits, space, results)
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
    sum_chosen(inputs, 0, d, k, limits, space, None, sums)
    gain = solve_sums(sums, None, d, k, UNCOUNTED, n, limits, space, results)
    close = False
    for j in range(d, d + k):
        close = close or any_lane(work[VERDICTS, j] == X_RIGHT)
    if close:
        a, b, weights = views(inputs, space)
        clear(below(work, IMAGE), 1, d + k)
        for first in range(0, n, BLOCK_ROWS):
            count = min(BLOCK_ROWS, n - first)
            if n > BLOCK_ROWS:
                load_rows(a, b, weights, first, count, d, k, limits, True, rows)
            add_residual_squares(rows, count, d, k, sums, work)
        for j in range(d, d + k):
            sums[d, j] = select(work[VERDICTS, j] == RIGHT, sums[d, j], work[IMAGE, j])
    return select(store(sums, d, k, gain, X_RIGHT, False, space, results), 1.0, 0.0)


def solve_from_sums(arguments: int) -> int:
    """High parts, low parts, [the rows in a tile, whether it is again], four outputs."""
    (scratch, limits, (highs, lows, notes)), results = start(arguments), results_at(arguments, 5)
    d, k, noted = results.x.rows, results.x.columns, given.doubles(notes.address)
    rows = int(noted[0]) // (LANES if d + k <= DEALT_WIDTH else 1)
    again = noted[1] != 0.0
    space = space_alone(scratch.address, d, d + k)
    if lacking(scratch, space.end):
        return lacking(scratch, space.end)
    found, low = halves(space.doubled) if limits.doubled else (space.plain, space.plain)
    for member in range(results.x.members):
        choose(space, member, member + 1)
        clear(found, d + 1, d + k)
        copy_columns(view(highs, space.chosen, found), 0, d + 1, d + k, found, 0)
        if limits.doubled:
            clear(low, d + 1, d + k)
            copy_columns(view(lows, space.chosen, low), 0, d + 1, d + k, low, 0)
            solve_doubled(d, k, UNCOUNTED, rows, again, limits, space, results)
        else:
            gain = solve_sums(found, None, d, k, UNCOUNTED, rows, limits, space, results)
            store(found, d, k, gain, RIGHT, False, space, results)
    return 0
