"""Targets so large or small that their sums of squares leave the range of float64.

The solver finds their coefficients, but no rss can hold 1e-400. Such a fit is made again on y times
powers of two, its `Estimates.units`, which are divided out of each result as it is read.
"""

from gpulsq.backend.protocol import Array
from gpulsq.problem import Problem
from gpulsq.regression.pieces import Piece, pieces
from gpulsq.solvers.extended import power_of_two


def target_units(problem: Problem) -> Array:
    """(members, targets): the powers of two that bring each weighted target to about one."""
    backend, xp = problem.backend, problem.backend.xp
    members, _, columns, targets = problem.source.shape
    largest = xp.zeros((members, targets))

    def fill(piece: Piece) -> None:
        def work(rows: slice) -> Array:
            _, b, weights = piece.system.tile(rows)
            sizes = xp.abs(b if weights is None else b * xp.sqrt(weights))
            return xp.where(xp.isfinite(sizes), sizes, 0.0).max(axis=1)

        largest[piece.system.members] = piece.fold(work, xp.maximum)

    tile_rows = max(64, backend.tile_elements // (columns + targets))
    backend.each(fill, pieces(problem, None, tile_rows, slice(0, targets)))
    return 1 / power_of_two(largest, xp)
