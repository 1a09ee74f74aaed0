"""The CPU's kernels as the solvers call them: arrays in, arrays out."""

from typing import Any

import numpy as np
from numba import types

from gpulsq import thresholds
from gpulsq.backend.kernels import compiled
from gpulsq.backend.kernels.lanes import LANES
from gpulsq.backend.protocol import Array, Limits, Solved, Tile
from gpulsq.doubled import Doubled

BUFFER_ROWS = 32  # rows loaded at a time: for small d they stay in the first-level cache
_ANY_INPUT = types.Array(types.float64, 3, "A", readonly=True)


def solve(tile: Tile, limits: Limits) -> Solved:
    """Every member in double precision, and then in doubled precision those that need it."""
    inputs = _inputs(tile)
    count, rows, d = inputs[0].shape
    k = tile.b.shape[2]
    x, rss, cond = np.empty((count, d, k)), np.empty((count, 1, k)), np.empty((count, 1, 1))
    buffer, work = _scratch(BUFFER_ROWS, d + k + 1), _scratch(2 * d + 4, d + k)
    chosen, whitener = np.arange(count), np.empty((count, d * limits.whiten, d))
    for rounding, parts in ((1.0, ()), (thresholds.doubled_rounding(rows), (2,))):
        if len(chosen):
            sums = _scratch(d + 1, d + k, *parts)
            arguments = (chosen, limits, rounding, buffer, sums, work, x, rss, cond, whitener)
            _run(compiled.solve_members, inputs, arguments)
            chosen = np.isnan(cond[:, 0, 0]).nonzero()[0]
    return Solved(x, rss[:, 0], cond[:, 0, 0], whitener)


class CpuKernels:
    def sums(self, tile: Tile, limits: Limits) -> Array:
        pieces, tile, limits = _spread(tile, limits)
        found = _sums(tile, limits)
        return found.reshape(len(found) // pieces, pieces, *found.shape[1:]).sum(axis=1)

    def doubled_sums(self, tile: Tile, limits: Limits) -> Doubled:
        pieces, tile, limits = _spread(tile, limits)
        return _gathered(_sums(tile, limits, 2), pieces)

    def gradient(self, tile: Tile, x: Doubled, limits: Limits) -> tuple[Doubled, Array]:
        if len(x.high) == 1 and tile.b.shape[2] >= LANES:  # a lane for each target
            by_target = tile._replace(b=tile.b.swapaxes(0, 2))
            gradient, rss = self.gradient(by_target, x.apply(np.transpose), limits)
            return gradient.apply(np.transpose), rss.T
        pieces, tile, limits = _spread(tile, limits)
        inputs = _inputs(tile)
        count, (_, d, k) = len(inputs[0]), x.high.shape
        sums = _scratch(-(-count // LANES), d + 1, k, 2)
        own_x = _to_lanes(x.apply(lambda part: part.repeat(pieces, axis=0)))
        buffers = _scratch(BUFFER_ROWS, d + k + 1), _scratch(BUFFER_ROWS, 1, 2)
        _run(compiled.gradient_members, inputs, (np.arange(count), limits, own_x, *buffers, sums))
        total = _gathered(_from_lanes(sums, count), pieces)
        return total[:, :d], total.high[:, d]

    def totals_by_code(self, tile: Tile, codes: Array, count: int) -> Array:
        totals = np.zeros((count, tile.a.shape[2] * tile.b.shape[2] + 1))
        others = (tile.weights is not None, np.ascontiguousarray(codes, np.int64), totals)
        _run(compiled.totals_by_code, _inputs(tile), others)
        return totals

    def solve_windows(
        self, tile: Tile, middles: Doubled, length: int, limits: Limits
    ) -> tuple[Solved, Array]:
        inputs = _inputs(tile)
        count, rows, d = inputs[0].shape
        k = tile.b.shape[2]
        shapes = ((length * d, k), (length, k), (length, 1), (length * d, d + k))
        x, rss, cond, upper = (np.empty((count, *shape)) for shape in shapes)
        scratch = (
            _scratch(rows, d + k + 1),
            _scratch((length + 3) * (d + 1), d + k, 2),
            _scratch(2 * d + 4, d + k),
        )
        whitener = np.empty((count, length * d * limits.whiten, d))
        outputs = (x, rss, cond, whitener, upper)
        arguments = (np.arange(count), limits, _to_lanes(middles), *scratch, *outputs)
        _run(compiled.solve_windows, inputs, arguments)
        whitener = whitener.reshape(count * length, d * limits.whiten, d)
        solved = Solved(x.reshape(-1, d, k), rss.reshape(-1, k), cond.reshape(-1), whitener)
        return solved, upper.reshape(-1, d, d + k)


def _sums(tile: Tile, limits: Limits, *parts: int) -> Array:
    inputs = _inputs(tile)
    count, d, k = len(inputs[0]), tile.a.shape[2] + limits.ones, tile.b.shape[2]
    sums = _scratch(-(-count // LANES), d + 1, d + k, *parts)
    arguments = (np.arange(count), limits, _scratch(BUFFER_ROWS, d + k + 1), sums)
    _run(compiled.sum_members, inputs, arguments)
    return _from_lanes(sums, count)


def _spread(tile: Tile, limits: Limits) -> tuple[int, Tile, Limits]:
    """Deal a lone member's rows out to the lanes, padded with rows of weight zero."""
    if len(_inputs(tile)[0]) > 1:
        return 1, tile, limits
    rows = tile.a.shape[1]
    spare = -rows % LANES
    # Where rows lie close, as in Fortran order, the lanes share cache lines by taking turns.
    neighbours = abs(tile.a.strides[1]) <= 32
    if spare and tile.weights is None:
        tile, limits = tile._replace(weights=np.ones((1, rows, 1))), limits._replace(weighted=True)

    def spread(block: Array) -> Array:
        if spare:
            block = np.concatenate([block, np.zeros((1, spare, block.shape[2]))], axis=1)
        if neighbours:
            return block.reshape(block.shape[1] // LANES, LANES, block.shape[2]).swapaxes(0, 1)
        return block.reshape(LANES, block.shape[1] // LANES, block.shape[2])

    weights = None if tile.weights is None else spread(tile.weights)
    return LANES, Tile(spread(tile.a), spread(tile.b), weights), limits


def _gathered(found: Array, pieces: int) -> Doubled:
    """Doubled results (m, ..., 2), with those of a lone member's pieces added up."""
    parts = Doubled(found[..., 0], found[..., 1])
    return parts if pieces == 1 else parts[None].total()


def _inputs(tile: Tile) -> tuple[Array, ...]:
    blocks = (tile.a, tile.b, tile.a if tile.weights is None else tile.weights)
    count = max(len(block) for block in blocks)
    return tuple(
        block if len(block) == count else np.broadcast_to(block, (count, *block.shape[1:]))
        for block in blocks
    )


_entries: dict[tuple[Any, ...], Any] = {}


def _run(kernel: Any, inputs: tuple[Array, ...], others: tuple[Any, ...]) -> None:
    """Call the one compiled form that takes inputs of every layout."""
    key = (kernel, *(getattr(other, "ndim", None) for other in others))
    if key not in _entries:
        kinds = (*[_ANY_INPUT] * len(inputs), *(kernel.typeof_pyval(other) for other in others))
        _entries[key] = kernel.compile(kinds)
    _entries[key](*inputs, *others)


def _scratch(*shape: int) -> Array:
    """An array of packs that starts on a cache line."""
    size = LANES
    for length in shape:
        size *= length
    memory = np.empty(size + 8)
    start = -memory.ctypes.data % 64 // 8
    return memory[start : start + size].reshape(*shape, LANES)


def _to_lanes(values: Doubled) -> Array:
    """(m, rows, columns) -> (groups, rows, columns, 2, LANES). Spare lanes repeat the last."""
    count, *shape = values.high.shape
    groups = -(-count // LANES)
    order = np.minimum(np.arange(groups * LANES), count - 1).reshape(groups, LANES)
    lanes = _scratch(groups, *shape, 2)
    for at, part in enumerate((values.high, values.low)):
        lanes[..., at, :] = part[order].transpose(0, 2, 3, 1)
    return lanes


def _from_lanes(lanes: Array, count: int) -> Array:
    members_first = lanes.transpose(0, -1, *range(1, lanes.ndim - 1))
    return members_first.reshape(len(lanes) * LANES, *lanes.shape[1:-1])[:count]
