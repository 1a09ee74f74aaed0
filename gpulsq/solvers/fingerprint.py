"""A checksum of a problem's inputs, which tells whether the caller has changed them since.

A copy of large inputs would be as safe, but would double the memory and cost more than the fit.
"""

import math
from collections.abc import Callable, Iterable
from functools import cache
from operator import add
from typing import Any

import numpy as np

from gpulsq.backend.protocol import Array
from gpulsq.operand import Operand, cut
from gpulsq.problem import Problem
from gpulsq.solvers.on_card import arrays_in_place

COPIED_BYTES = 1 << 20  # up to here a copy is the cheaper
COLUMNS_AT_ONCE = 1024
STRETCH = 4  # a block is read once, so it need not fit in the cache
IN_PLACE_OF_A_GAP = 0.7390851332151607  # any number that data are unlikely to hold


class Snapshot:
    """Small arrays on the host, and what they held."""

    def __init__(self, arrays: Iterable[np.ndarray]) -> None:
        self.held = [(array[...], array.copy("K")) for array in arrays]

    @staticmethod
    def suits(array: Array) -> bool:
        return type(array) is np.ndarray and array.nbytes <= COPIED_BYTES

    def copies(self) -> list[np.ndarray]:
        return [copy for _, copy in self.held]

    def unchanged(self) -> bool:
        return all(array.tobytes() == copy.tobytes() for array, copy in self.held)


def watch(problem: Problem) -> Callable[[], bool]:
    """A test of whether the inputs are still as they are now. Both need a session."""
    if all(map(Snapshot.suits, problem.inputs.values())):
        return Snapshot(problem.inputs.values()).unchanged
    earlier, xp = _checksum(problem), problem.backend.xp
    return lambda: bool(xp.array_equal(_checksum(problem), earlier, equal_nan=True))


def _checksum(problem: Problem) -> Array:
    """A sum of each column with weights that follow no pattern, so that order matters too."""
    source, kernels = problem.source, problem.backend.card_kernels(problem.work, 1)
    if kernels and (arrays := arrays_in_place(problem)):
        return kernels.checksums(arrays)
    gaps = problem.options.missing != "raise" or problem.may_lack_rows
    operands = [part for part in (source.a, source.b, source.weights) if part is not None]
    return problem.backend.xp.concatenate([_of(operand, gaps) for operand in operands])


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
