"""What every kernel does on entry. Each takes a tuple of arrays, in its docstring's order.

The first two are always scratch space and the `Limits`. A kernel returns 0 when it is done, or
else, having done nothing, how many doubles of scratch space it needs.
"""

from typing import Any

from gpulsq.backend.kernels import arguments as given
from gpulsq.backend.kernels.arguments import Block, argument, some_columns
from gpulsq.backend.kernels.lanes import LANES, jitted
from gpulsq.backend.kernels.primitives import Matrix, view, widened
from gpulsq.backend.kernels.solving import Results, Space
from gpulsq.backend.protocol import Limits

Inputs = tuple[Block, Block, Block]


@jitted
def start(arguments: int) -> tuple[Block, Limits, Inputs]:
    inputs = argument(arguments, 2), argument(arguments, 3), argument(arguments, 4)
    return argument(arguments, 0), given.read_limits(argument(arguments, 1).address), inputs


@jitted
def results_at(arguments: int, first: int) -> Results:
    x, by_target = argument(arguments, first), argument(arguments, first + 1)
    return Results(x, by_target, argument(arguments, first + 2), argument(arguments, first + 3))


@jitted
def some_targets(results: Results, first: int) -> Results:
    x, by_target, facts, squares = results
    return Results(some_columns(x, first), some_columns(by_target, first), facts, squares)


@jitted
def lacking(scratch: Block, end: int) -> int:
    needed = (end - scratch.address) // 8 + 2 * LANES
    return needed if needed - LANES > scratch.rows else 0


@jitted
def views(inputs: Inputs, space: Space) -> tuple[Any, Any, Any]:
    (a, b, weights), chosen, like = inputs, space.chosen, space.rows
    return view(a, chosen, like), view(b, chosen, like), view(weights, chosen, like)


@jitted
def read_doubled(highs: Block, lows: Block, space: Space, matrix: Matrix) -> None:
    high_parts, low_parts = view(highs, space.chosen, matrix), view(lows, space.chosen, matrix)
    for i in range(highs.rows):
        for j in range(highs.columns):
            matrix[i, j] = widened(high_parts[i, j], matrix[0, 0]) + low_parts[i, j]
