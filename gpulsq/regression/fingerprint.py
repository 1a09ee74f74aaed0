"""A checksum of a problem's inputs, which tells whether the caller has changed them since.

A copy of large inputs would be as safe, but would double the memory and cost more than the fit.
"""

import math
from functools import cache
from operator import add
from typing import Any

import numpy as np

from gpulsq.backend.protocol import Array
from gpulsq.operand import Operand, cut
from gpulsq.problem import Problem

COPIED_BYTES = 1 << 19  # up to here a copy is the cheaper
COLUMNS_AT_ONCE = 1024
STRETCH = 4  # a block is read once, so it need not fit in the cache
IN_PLACE_OF_A_GAP = 0.7390851332151607  # any number that data are unlikely to hold


def snapshot(*arrays: Array) -> list[bytes] | None:
    """The contents of small arrays on the host, in row-major order; None for any others."""
    for array in arrays:
        if type(array) is not np.ndarray or array.nbytes > COPIED_BYTES:
            return None
    return [array.tobytes() for array in arrays]


def fingerprint(problem: Problem) -> list[bytes] | Array:
    """A snapshot, or a sum of each column with weights of no pattern, so that order matters too."""
    if copied := snapshot(*problem.inputs.values()):
        return copied
    source = problem.source
    gaps = problem.options.missing != "raise" or problem.may_lack_rows
    operands = [part for part in (source.a, source.b, source.weights) if part is not None]
    return problem.backend.xp.concatenate([_of(operand, gaps) for operand in operands])


def matches(problem: Problem, earlier: list[bytes] | Array) -> bool:
    now = fingerprint(problem)
    if isinstance(now, list):
        return now == earlier
    return bool(problem.backend.xp.array_equal(now, earlier, equal_nan=True))


def _probe(xp: Any, count: int) -> Array:
    return xp.cos(xp.arange(count, dtype=float) ** 2 * 0.7 + 0.3) + 1.5


_kept_probe = cache(_probe)  # on the host, where its cosines take as long as a pass


def _of(operand: Operand, gaps: bool) -> Array:
    backend, xp, (members, rows, columns) = operand.backend, operand.backend.xp, operand.shape
    if not members * rows * columns:
        return xp.zeros(0)
    members = 1 if operand.shared else members
    width = min(columns, max(COLUMNS_AT_ONCE, backend.tile_elements // 64))
    size, longest = backend.tile_elements * (1 if gaps else STRETCH), backend.tile_elements // 2
    height = min(rows, max(1, min(size // width, longest)))
    depth = min(members, max(1, min(size // (width * height), longest)))
    probe = _kept_probe(np, max(1, longest)) if xp is np else _probe(xp, max(height, depth))
    blocks = list(enumerate((m, r) for m in cut(members, depth) for r in cut(rows, height)))

    def of_columns(run: slice) -> Array:
        def of_block(numbered: tuple[int, tuple[slice, slice]]) -> Array:
            number, place = numbered
            block = operand.read(*place, run)
            if gaps:
                block = xp.where(xp.isfinite(block), block, IN_PLACE_OF_A_GAP)
            weights = probe[: block.shape[1]]
            sums = (
                weights @ block if xp is np else backend.inner(weights[None, :, None], block)[:, 0]
            )
            return (probe[: len(sums)] @ sums) * (math.cos(number**2 * 0.7) + 1.5)

        return backend.fold(of_block, blocks, add)

    return xp.concatenate(backend.each(of_columns, cut(columns, width)))
