"""The kernel that solves windows."""

from gpulsq.backend.kernels.arguments import argument, every
from gpulsq.backend.kernels.entry import lacking, read_doubled, results_at, start, views
from gpulsq.backend.kernels.lanes import LANES, jitted
from gpulsq.backend.kernels.matrices import all_lanes, doubled_side_by_side, plain_side_by_side
from gpulsq.backend.kernels.per_problem import RIGHT, add_row, clear, load_rows
from gpulsq.backend.kernels.primitives import Matrix, address_of, below, high, view
from gpulsq.backend.kernels.scratch import choose, space_side_by_side
from gpulsq.backend.kernels.solving import (
    UNCOUNTED,
    Results,
    Space,
    solve_doubled,
    solve_sums,
    store,
    store_triangle,
)
from gpulsq.backend.kernels.tiles import factor
from gpulsq.backend.protocol import Limits
from gpulsq.thresholds import BLOCK_ROWS


def solve_windows(arguments: int) -> int:
    """A, b, weights, four outputs, the middles' high and low parts, and the triangles to fill.

    A member of the inputs is a chunk, and one of the outputs a window: see `Kernels`.
    """
    (scratch, limits, inputs), results = start(arguments), results_at(arguments, 5)
    middles, triangles = (argument(arguments, 9), argument(arguments, 10)), argument(arguments, 11)
    n, d, k, chunks = inputs[0].rows, results.x.rows, results.x.columns, inputs[0].members
    length, height = results.x.members // chunks, d + 1
    leaving, space = n - length, space_side_by_side(scratch.address, d, d + k)
    rows = plain_side_by_side(space.end, d + k)
    prefix = doubled_side_by_side(address_of(below(rows, n)), d + k)
    middle, suffixes = below(prefix, height), below(prefix, 2 * height)
    end = address_of(below(suffixes, (min(leaving, length) + 1) * height))
    if lacking(scratch, end):
        return lacking(scratch, end)
    for first in range(0, chunks, LANES):
        choose(space, first, chunks)
        a, b, weights = views(inputs, space)
        load_rows(a, b, weights, 0, n, d, k, limits, False, rows)
        read_doubled(middles[0], middles[1], space, middle)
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
                factor(space.doubled, d, k, UNCOUNTED, limits, space.bounds, space.work)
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
        gain = solve_sums(total, None, d, k, UNCOUNTED, 1, limits, space, results)
        if all_lanes(store(total, d, k, gain, RIGHT, False, space, results)):
            return True
    _join(parts, d, k, space.doubled)
    rows = rows * BLOCK_ROWS // 2  # each was added to the sums by itself
    return all_lanes(solve_doubled(d, k, UNCOUNTED, rows, limits.plain, limits, space, results))
