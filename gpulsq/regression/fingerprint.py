"""A checksum of a problem's inputs, which tells whether the caller has changed them since.

A copy would be as safe, but would double the memory and cost more than the fit itself.
"""

import math
from operator import add

from gpulsq.backend.protocol import Array
from gpulsq.operand import Operand, cut
from gpulsq.problem import Problem

COLUMNS_AT_ONCE = 1024
STRETCH = 8  # a block is read once and not copied, so it need not fit in the cache
IN_PLACE_OF_A_GAP = 0.7390851332151607  # any number that data are unlikely to hold


def fingerprint(problem: Problem) -> Array:
    """A sum of each column with weights that follow no pattern, so that order matters too."""
    source = problem.source
    gaps = problem.options.missing != "raise" or problem.may_lack_rows
    operands = [part for part in (source.a, source.b, source.weights) if part is not None]
    return problem.backend.xp.concatenate([_of(operand, gaps) for operand in operands])


def _of(operand: Operand, gaps: bool) -> Array:
    backend, xp, (members, rows, columns) = operand.backend, operand.backend.xp, operand.shape
    if not members * rows * columns:
        return xp.zeros(0)
    members = 1 if operand.shared else members
    width = min(columns, max(COLUMNS_AT_ONCE, backend.tile_elements // 64))
    size = backend.tile_elements * (1 if gaps else STRETCH)
    height = min(rows, max(1, min(size // width, backend.tile_elements // 4)))
    depth = min(members, max(1, min(size // (width * height), backend.tile_elements // 4)))
    probe = xp.cos(xp.arange(max(height, depth), dtype=float) ** 2 * 0.7 + 0.3) + 1.5
    blocks = list(enumerate((m, r) for m in cut(members, depth) for r in cut(rows, height)))

    def of_columns(run: slice) -> Array:
        def of_block(numbered: tuple[int, tuple[slice, slice]]) -> Array:
            number, place = numbered
            block = operand.read(*place, run)
            if gaps:
                block = xp.where(xp.isfinite(block), block, IN_PLACE_OF_A_GAP)
            sums = backend.inner(probe[None, : block.shape[1], None], block)[:, 0]
            return (probe[: len(sums)] @ sums) * (math.cos(number**2 * 0.7) + 1.5)

        return backend.fold(of_block, blocks, add)

    return xp.concatenate(backend.each(of_columns, cut(columns, width)))
