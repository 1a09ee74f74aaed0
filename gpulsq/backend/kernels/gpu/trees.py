"""The host's side of summing rows on a card: describing them, and building a tree of their sums."""

import math
from typing import Any

from gpulsq.backend.kernels.gpu import plan
from gpulsq.backend.kernels.gpu.jobs import AddUp, Batch, SumChunks, Tree, Unless
from gpulsq.backend.kernels.gpu.launching import Launcher, address, strided
from gpulsq.backend.kernels.gpu.plan import Needs
from gpulsq.backend.protocol import Array, Limits, Tile, Workload

ALWAYS = Unless()
SECTOR_BYTES = 32  # the least that a card fetches
FEW_PARTS = 4  # a kernel adds up so many as it reads them


def batch_of(workload: Workload, tile: Tile, run_targets: int) -> Batch:
    """Every problem of the workload, in the tile's rows."""
    members, rows, columns, targets = workload.shape
    spans = workload.sets.per_member(rows)
    runs = -(-targets // run_targets) if targets else 1
    return Batch(
        a=strided(tile.a),
        b=strided(tile.b),
        weights=strided(tile.weights),
        rows=tile.a.shape[1],
        columns=columns,
        targets=targets,
        problems=members * spans,
        spans=spans,
        runs=runs,
        run_targets=run_targets,
        order=address(workload.sets.order),
        edges=address(workload.sets.edges),
        window=workload.sets.window,
    )


def members_in_sector(tile: Tile) -> int:
    """How many teams a warp needs to use all it fetches: 1, unless members lie side by side."""
    interleaved = [x for x in tile if x is not None and len(x) > 1 and x.strides[0] == x.itemsize]
    return max((SECTOR_BYTES // x.itemsize for x in interleaved), default=1)


class TreeOfSums:
    """A `Tree` and its memory."""

    def __init__(self, xp: Any, launcher: Launcher, shape: Tree, doubled: bool) -> None:
        self._launcher, self._nodes = launcher, plan.nodes_by_level(shape)
        self._parts = xp.empty((1 + doubled, sum(self._nodes) * shape.trees, shape.entries))
        highs = address(self._parts)
        self.tree = shape._replace(highs=highs, lows=(highs + self._parts.nbytes // 2) * doubled)

    def fill(
        self, workload: Workload, needs: Needs, limits: Limits, unless: Unless = ALWAYS
    ) -> None:
        """From all the rows of each member, whatever spans they are in."""
        (members, rows, _, _), tree = workload.shape, self.tree
        step = workload.rows_at_once
        if step < rows:
            step -= step % tree.chunk_rows
        for first in range(0, rows, step):
            tile = workload.read(slice(first, min(first + step, rows)))
            batch = batch_of(workload, tile, needs.targets)
            batch = batch._replace(problems=members, spans=1, edges=0, window=0)
            team = plan.team_for(
                needs, tree.trees * tree.chunks, self._launcher.card, members_in_sector(tile)
            )
            chunks = -(-batch.rows // tree.chunk_rows)
            job = SumChunks(
                batch, limits, team.offsets, tree, first // tree.chunk_rows, chunks, unless
            )
            self._launcher.in_teams(job, team, members * chunks, batch.runs)
        self.add_up(limits.doubled, unless)

    def add_up(self, doubled: bool, unless: Unless = ALWAYS) -> None:
        """The levels above the first."""
        tree, start = self.tree, 0
        for nodes, above in zip(self._nodes, self._nodes[1:], strict=False):
            end = start + 8 * tree.trees * nodes * tree.entries
            lows, total_lows = (tree.lows + start, tree.lows + end) if doubled else (0, 0)
            job = AddUp(
                highs=tree.highs + start,
                lows=lows,
                total_highs=tree.highs + end,
                total_lows=total_lows,
                trees=tree.trees,
                nodes=nodes,
                fan=1 << tree.fan_bits,
                entries=tree.entries,
                unless=unless,
            )
            self._launcher.in_threads(job, tree.trees * above * tree.entries)
            start = end

    def roots(self) -> Array:
        """(1 or 2 parts, trees, entries), where the last level has one node."""
        return self._parts[:, -self.tree.trees :]


def in_few_parts(xp: Any, launcher: Launcher, parts: Array) -> Array:
    """An array in C order, with its first axis added up until FEW_PARTS or fewer are left."""
    if len(parts) <= FEW_PARTS:
        return parts
    fan, entries = math.isqrt((len(parts) - 1) // FEW_PARTS) + 1, parts.size // len(parts)
    for _ in range(2):
        total = xp.empty((-(-len(parts) // fan), *parts.shape[1:]))
        job = AddUp(address(parts), 0, address(total), 0, 1, len(parts), fan, entries, ALWAYS)
        launcher.in_threads(job, total.size)
        parts = total
    return parts
