"""The sums of any rows, with every product in doubled precision.

This is right whatever the conditioning, the rank and the units, at a few times the cost of
`plain`. It also takes stacks, and is where non-finite values are found.
"""

from itertools import product
from typing import Any

from gpulsq.backend import reductions
from gpulsq.backend.protocol import Array, SumKernels, Tile
from gpulsq.doubled import Doubled, exact_product
from gpulsq.operand import cut, cut_every, length
from gpulsq.problem import working_type
from gpulsq.solvers import survey
from gpulsq.solvers.extended import power_of_two
from gpulsq.solvers.system import DOUBLED_KERNEL_COLUMNS, System
from gpulsq.source import row_weights
from gpulsq.streaming import products
from gpulsq.streaming.sums import Sums, from_kernel, tally
from gpulsq.thresholds import LEAST_TARGETS_IN_RUN, TARGETS_PER_COLUMN

SLAB_ROWS = 512  # the longest sliced sums whose rounding stays clear of the rank cutoff


def reduce(system: System) -> Sums:
    backend = system.backend
    members, rows, columns, targets = system.shape
    kernels = _kernels(system)
    if kernels and members == 1 and rows and targets <= max(LEAST_TARGETS_IN_RUN, columns):
        return _in_range(system)
    found = Sums.zeros(backend, members, columns + 1, targets, working_type(system.problem.dtype))

    def fill(task: tuple[slice, slice]) -> None:
        found.put(*task, _in_range(system.select(task[0]).with_targets(task[1])))

    if rows and members:
        # Slices are several times the size of a slab, so many targets go a few at a time.
        most = LEAST_TARGETS_IN_RUN if kernels else backend.tile_elements // min(rows, SLAB_ROWS)
        most = max(TARGETS_PER_COLUMN * (columns + 1), most)
        size = (min(rows, 4 * SLAB_ROWS) + columns) * (columns + 1 + min(targets, most))
        at_once = 2 * backend.tile_elements // size
        backend.each(fill, list(product(cut(members, at_once), cut(targets, most))))
    return found


def _kernels(system: System) -> SumKernels | None:
    suits = system.shape[2] < DOUBLED_KERNEL_COLUMNS
    on_cpu = system.backend.kernels(system.problem.work) if suits else None
    return on_cpu or system.card_sum_kernels(ones=1)


def _in_range(system: System) -> Sums:
    backend, xp, kernels = system.backend, system.backend.xp, _kernels(system)
    sums = _compiled(system, kernels) if kernels else _sums(system, None)
    ordinary = survey.in_range(sums.diagonal())
    if kernels:  # in their sums, a zero is no underflow
        ordinary |= sums.diagonal() == 0
    if ordinary.all():
        return sums

    def work(rows: slice) -> Array:
        a, b, weights = _tile(system, rows)
        sizes = xp.abs(xp.concatenate([a, b], axis=2))
        return reductions.largest(xp, sizes if weights is None else sizes * xp.sqrt(weights))

    largest = backend.fold(work, system.row_runs(), xp.maximum)
    finite = xp.isfinite(largest)
    if system.problem.options.missing != "propagate" and not finite.all():
        survey.refuse(system.select(backend.nonzero(~finite.all(axis=1))[:1]))
    extreme = finite & ~ordinary & (largest > 0)
    if not extreme.any():
        return sums
    return _sums(system, 1 / power_of_two(xp.where(extreme, largest, 0.0), xp))


def _tile(system: System, rows: slice) -> Tile:
    """With the column of ones, and a member for every member."""
    xp, members = system.backend.xp, system.shape[0]
    a, b, weights = system.tile(rows)
    design = xp.empty((members, a.shape[1], a.shape[2] + 1), working_type(system.problem.dtype))
    design[:, :, 0], design[:, :, 1:] = 1, a
    b = xp.broadcast_to(b.astype(design.dtype, copy=False), (members, *b.shape[1:]))
    if weights is not None:
        weights = xp.broadcast_to(weights, (members, *weights.shape[1:]))
    return Tile(design, b, weights)


def _compiled(system: System, kernels: SumKernels) -> Sums:
    backend, xp, (members, rows, columns, targets) = system.backend, system.backend.xp, system.shape
    runs = system.kernel_runs()
    found = system.kernel_sums(kernels, True, runs, ones=1)
    upper, squares = map(Doubled, from_kernel(found.high, xp), from_kernel(found.low, xp))

    def count(run: slice) -> tuple[Array, Array]:
        tile, limits = system.kernel_tile(run)
        return tally(backend, row_weights(tile, limits.drop, xp), members, length(run))

    weighted = system.masked or "weights" in system.problem.inputs
    counted = system.total(count, runs) if weighted else tally(backend, None, members, rows)
    return Sums(backend, upper, squares, xp.ones((members, columns + 1 + targets)), *counted)


def _sums(system: System, scale: Array | None) -> Sums:
    backend, xp, (members, rows, columns, targets) = system.backend, system.backend.xp, system.shape
    order = columns + 1
    # Complex products have twice the terms.
    height = SLAB_ROWS // (2 if system.problem.dtype.kind == "c" else 1)
    size = members * (height + order) * (order + targets)
    step = height * max(1, backend.tile_elements // 2 // size)

    def work(run: slice) -> tuple[Any, ...]:
        a, b, weights = _tile(system, run)
        counted = tally(backend, weights, members, a.shape[1])
        if weights is not None:
            # Roots would round, so the rows take only the weights' powers of two.
            roots = power_of_two(xp.sqrt(weights), xp)
            a, b, weights = a * roots, b * roots, weights / roots / roots
        if scale is not None:
            a, b = a * scale[:, None, :order], b * scale[:, None, order:]
        slabs = max(1, -(-a.shape[1] // height))
        found = _sliced(system, Tile(*(_in_slabs(part, slabs, xp) for part in (a, b, weights))))
        by_member = (s.apply(lambda p: p.reshape(members, slabs, *p.shape[1:])) for s in found)
        return *map(Doubled.total, by_member), *counted

    runs = cut_every(rows, step)
    upper, squares, *counted = system.total(work, runs)
    units = xp.ones((members, order + targets)) if scale is None else scale
    return Sums(backend, upper, squares, units, *counted)


def _in_slabs(block: Array | None, slabs: int, xp: Any) -> Array:
    if block is None:
        return None
    members, rows, columns = block.shape
    if spare := -rows % slabs:
        block = xp.concatenate([block, xp.zeros((members, spare, columns), block.dtype)], axis=1)
    return block.reshape(members * slabs, (rows + spare) // slabs, columns)


def _sliced(system: System, tile: Tile) -> tuple[Doubled, Doubled]:
    backend, xp = system.backend, system.backend.xp
    a, b = products.sliced(tile.a, xp), products.sliced(tile.b, xp)
    if tile.weights is None:
        left, left_b, gram = a, b, products.gram(backend, a)
    else:
        left, left_b = (
            products.sliced(exact_product(part, tile.weights), xp, True) for part in tile[:2]
        )
        gram = products.inner(backend, left, a)
    upper = products.joined([gram, products.inner(backend, left, b)], 2, xp)
    return upper, products.dots(backend, left_b, b)
