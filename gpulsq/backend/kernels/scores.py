"""The kernels that total rows times their residuals: in all, and by cluster."""

from gpulsq.backend.kernels import arguments as given
from gpulsq.backend.kernels.arguments import argument
from gpulsq.backend.kernels.entry import lacking, read_doubled, start, views
from gpulsq.backend.kernels.lanes import LANES
from gpulsq.backend.kernels.matrices import doubled_side_by_side
from gpulsq.backend.kernels.per_problem import clear, load_rows
from gpulsq.backend.kernels.primitives import address_of, below, high, view
from gpulsq.backend.kernels.scratch import choose, space_side_by_side
from gpulsq.thresholds import BLOCK_ROWS


def gradient(arguments: int) -> int:
    """A, b, weights, x's high and low parts, and those of (m, d + 1, k) sums to fill.

    The sums are A'W(b - A x) in doubled precision, and below it the rss.
    """
    scratch, limits, inputs = start(arguments)
    highs, lows = argument(arguments, 7), argument(arguments, 8)
    n, d, k = inputs[0].rows, highs.rows - 1, highs.columns
    space = space_side_by_side(scratch.address, 0, d + k)
    x, rows = doubled_side_by_side(space.end, k), space.rows
    total, residuals = below(x, d), below(x, 2 * d + 1)
    if lacking(scratch, address_of(below(residuals, BLOCK_ROWS))):
        return lacking(scratch, address_of(below(residuals, BLOCK_ROWS)))
    for member in range(0, highs.members, LANES):
        choose(space, member, highs.members)
        a, b, weights = views(inputs, space)
        read_doubled(argument(arguments, 5), argument(arguments, 6), space, x)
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
    _, limits, (a, b, weights) = start(arguments)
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
