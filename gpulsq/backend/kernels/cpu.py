"""The CPU's kernels as the solvers call them: arrays in, arrays out."""

import functools
import threading
from typing import Any

import numpy as np

from gpulsq.backend.kernels import levels, outputs, selftest
from gpulsq.backend.kernels.library import kernel
from gpulsq.backend.protocol import Array, Limits, Solved, Tile
from gpulsq.doubled import Doubled

# With fewer members too many lanes are idle; past the other two, members do better one at a time.
SIDE_BY_SIDE_MEMBERS, SIDE_BY_SIDE_WIDTH, SIDE_BY_SIDE_ROWS = 4, 48, 8192
SHORT_ROWS = 256  # a longer member can fill the lanes with its own rows
KEPT_SCRATCH = 1 << 19  # a thread keeps this many doubles, so as not to fault them in again
# A call of this many cycles outweighs the Python around it, and is not worth sharing out.
CALL_CYCLES = 1 << 20
NOTHING = np.empty(0)


class _Scratch(threading.local):
    space = NOTHING


_scratch = _Scratch()


@functools.lru_cache(maxsize=256)
def packed(limits: Limits) -> Array:
    return np.array(limits, float)


def cycles(rows: int, columns: int, targets: int) -> int:
    """Roughly what one problem takes in double precision."""
    return 1 + (rows + columns) * (columns * (columns + 16) + 2 * targets * (columns + 8)) // 20


def is_tall(rows: int, columns: int, ridge: float) -> bool:
    """Whether A'A is the matrix to factor. A ridge makes it so where it is not much the larger."""
    return rows >= columns or (ridge > 0 and columns <= 2 * rows + 32)


def run(name: str, *arguments: Array) -> None:
    """Call a kernel with packed limits and arrays of float64, or for its inputs of float32."""
    while needed := kernel(name)((_scratch.space, *arguments)):
        space = np.empty(needed)
        if needed > KEPT_SCRATCH:
            kernel(name)((space, *arguments))
            return
        _scratch.space = space


def solve(tile: Tile, limits: Limits) -> Solved:
    """Every member in double precision, and then in doubled precision those that need it."""
    inputs = _inputs(tile)
    count, (_, rows, d), k = max(map(len, inputs)), tile.a.shape, tile.b.shape[2]
    found = outputs_for(count, d + limits.ones, k, limits)
    together = count >= SIDE_BY_SIDE_MEMBERS * (1 if rows < SHORT_ROWS else 2)
    together &= rows <= SIDE_BY_SIDE_ROWS
    together &= d + k <= SIDE_BY_SIDE_WIDTH
    run("solve_side_by_side" if together else "solve_alone", packed(limits), *inputs, *found)
    return solved_from(found, limits)


def require_right() -> None:
    """Loads the kernels. Raises whatever went wrong."""
    for members in (3, 2 * SIDE_BY_SIDE_MEMBERS):
        problem = selftest.known(40, members)
        selftest.require_right(problem, solve(problem.tile, selftest.LIMITS), np.asarray)


class CpuKernels:
    solve = staticmethod(solve)

    def sums(self, tile: Tile, limits: Limits) -> Array:
        return _sums(tile, limits._replace(doubled=False))[0]

    def doubled_sums(self, tile: Tile, limits: Limits) -> Doubled:
        return Doubled(*_sums(tile, limits._replace(doubled=True)))

    def add(self, one: Doubled, other: Doubled) -> Doubled:
        terms = (one.high, one.low, other.high, other.low)
        total = np.empty((2, *one.high.shape))
        run("add", packed(Limits()), *(part.ravel() for part in (*terms, *total)))
        return Doubled(*total)

    def solve_sums(
        self, sums: Array | Doubled, rows: int, limits: Limits, before: Solved | None = None
    ) -> Solved:
        doubled = isinstance(sums, Doubled)
        parts = (sums.high, sums.low) if isinstance(sums, Doubled) else (sums, sums)
        count, height, width = parts[0].shape
        found = outputs_for(count, height - 1, width - height + 1, limits)
        if before is not None:
            x, by_target, _, _ = found
            x[...] = before.x
            by_target[:, outputs.RSS], by_target[:, outputs.IS_RIGHT] = before.rss, before.right
        notes = np.array([rows, before is not None], float)
        run("solve_from_sums", packed(limits._replace(doubled=doubled)), *parts, notes, *found)
        return solved_from(found, limits)

    def gradient(self, tile: Tile, x: Doubled, limits: Limits) -> tuple[Doubled, Array]:
        lanes = levels.LANES[str(levels.of_this_cpu())]
        if len(x.high) == 1 and tile.b.shape[2] >= lanes:  # a lane for each target
            by_target = tile._replace(b=tile.b.swapaxes(0, 2))
            gradient, rss = self.gradient(by_target, x.apply(np.transpose), limits)
            return gradient.apply(np.transpose), rss.T
        (count, d, k), alone = x.high.shape, len(x.high) == 1
        if alone:
            count, (tile, limits) = lanes, _dealt(tile, limits, lanes)
        parts = np.empty((2, count, d + 1, k))
        run("gradient", packed(limits), *_inputs(tile), x.high, x.low, *parts)
        total = Doubled(*parts)[None].total() if alone else Doubled(*parts)
        return total[:, :d], total.high[:, d]

    def totals_by_code(self, tile: Tile, codes: Array, count: int) -> Array:
        totals = np.zeros((count, tile.a.shape[2] * tile.b.shape[2] + 1))
        inputs = (np.ascontiguousarray(block, float) for block in _inputs(tile))
        limits = packed(Limits(weighted=tile.weights is not None))
        run("totals_by_code", limits, *inputs, np.ascontiguousarray(codes, np.int64), totals)
        return totals

    def solve_windows(
        self, tile: Tile, middles: Doubled, length: int, limits: Limits
    ) -> tuple[Solved, Array]:
        (count, height, width), (a, b, weights) = middles.high.shape, _inputs(tile)
        found = outputs_for(count * length, height - 1, width - height + 1, limits)
        upper = np.empty((count * length, height - 1, width))
        inputs = (np.broadcast_to(a, (count, *a.shape[1:])), b, weights)
        run("solve_windows", packed(limits), *inputs, *found, middles.high, middles.low, upper)
        return solved_from(found, limits), upper


def _inputs(tile: Tile) -> tuple[Array, Array, Array]:
    return tile.a, tile.b, tile.a if tile.weights is None else tile.weights


def outputs_for(count: int, d: int, k: int, limits: Limits) -> tuple[Array, Array, Array, Array]:
    return (
        np.empty((count, d, k)),
        np.empty((count, 2 + 2 * limits.whiten, k)),
        np.empty((count, outputs.FACTS, 1)),
        np.zeros((count, d * (2 * limits.whiten + limits.triangle), d)),
    )


def solved_from(found: tuple[Array, Array, Array, Array], limits: Limits) -> Solved:
    x, by_target, facts, squares = found
    d, (cond, rank, method, all_right, gain) = x.shape[1], facts[:, :, 0].T
    more: dict[str, Any] = {"upper": squares[:, -d:]} if limits.triangle else {}
    if limits.whiten:
        more["spaces"] = _spaces(squares[:, :d], squares[:, d : 2 * d], (rank < d) & (cond == cond))
        more["b_moments"] = by_target[:, outputs.B_TOTALS :].swapaxes(0, 1)
    rss, right = by_target[:, outputs.RSS], by_target[:, outputs.IS_RIGHT] == 1
    return Solved(x, rss, right, all_right == 1, cond, rank, method, gain, **more)


def _spaces(whitener: Array, null: Array, deficient: Array) -> tuple[Array, Array]:
    """With their columns of zeros last."""
    if len(members := deficient.nonzero()[0]):
        lost = null.diagonal(axis1=1, axis2=2)[members] != 0
        for space, last in ((whitener, lost), (null, ~lost)):
            order = last.argsort(axis=1, kind="stable")
            if len(space) == 1:
                space[0] = space[0].take(order[0], axis=1)
            else:
                space[members] = np.take_along_axis(space[members], order[:, None], axis=2)
    return whitener, null


def _sums(tile: Tile, limits: Limits) -> Array:
    inputs = _inputs(tile)
    d, k = tile.a.shape[2] + limits.ones, tile.b.shape[2]
    parts = np.empty((1 + limits.doubled, max(map(len, inputs)), d + 1, d + k))
    run("sums", packed(limits), *inputs, parts[0], parts[-1])
    return parts


def _dealt(tile: Tile, limits: Limits, lanes: int) -> tuple[Tile, Limits]:
    """A lone member's rows as a member for each lane, padded with rows of weight zero."""
    rows = tile.a.shape[1]
    spare = -rows % lanes
    if spare and tile.weights is None:
        tile, limits = tile._replace(weights=np.ones((1, rows, 1))), limits._replace(weighted=True)

    def deal(block: Array) -> Array:
        if spare:
            block = np.concatenate([block, np.zeros((1, spare, block.shape[2]))], axis=1)
        return block.reshape(block.shape[1] // lanes, lanes, block.shape[2]).swapaxes(0, 1)

    weights = None if tile.weights is None else deal(tile.weights)
    return Tile(deal(tile.a), deal(tile.b), weights), limits
