"""A card's kernels as the solvers call them: arrays in, arrays out. See `protocol.CardKernels`."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gpulsq.backend.kernels.gpu import jobs, plan
from gpulsq.backend.kernels.gpu.jobs import LEFT_OVER, RETRY, WARP
from gpulsq.backend.kernels.gpu.launching import Launcher, address, strided
from gpulsq.backend.kernels.gpu.plan import Needs
from gpulsq.backend.kernels.gpu.solver import Solver
from gpulsq.backend.kernels.gpu.trees import ALWAYS, TreeOfSums, batch_of
from gpulsq.backend.protocol import (
    Array,
    Limits,
    RobustErrors,
    RowSets,
    Sandwich,
    Solved,
    Tile,
    Workload,
)
from gpulsq.doubled import Doubled

CHECKED_BY_THREAD = 16  # entries, at least
WARPS_WITHOUT_SHARED_MEMORY = 32  # on a multiprocessor


class GpuKernels:
    """Use it with its card current."""

    def __init__(self, xp: Any, launcher: Launcher) -> None:
        self._xp, self._launcher, self._card = xp, launcher, launcher.card
        self.most_columns = plan.most_columns(launcher.card)

    def solve(self, workload: Workload, limits: Limits) -> Solved:
        return Solver(self._xp, self._launcher, workload, limits).solve()

    def can_sum(self, columns: int, targets: int) -> bool:
        worst = Limits(weighted=True, doubled=True)
        needs = Needs.of("sum", columns, targets, plan.SHORT_ROWS, worst)
        return targets <= WARP and columns <= self.most_columns and plan.fits(needs, self._card)

    def sums(self, tile: Tile, limits: Limits) -> Array:
        return self._sums(tile, limits._replace(doubled=False))[0]

    def doubled_sums(self, tile: Tile, limits: Limits) -> Doubled:
        high, low = self._sums(tile, limits._replace(doubled=True))
        return Doubled(high, low)

    def add(self, one: Doubled, other: Doubled) -> Doubled:
        return one + other

    def _sums(self, tile: Tile, limits: Limits) -> Array:
        xp, workload = self._xp, Workload.of_tile(tile, limits.ones)
        (members, rows, d, k), limits = workload.shape, limits._replace(whiten=False)
        if not rows * members:
            return xp.zeros((1 + limits.doubled, members, d + 1, d + k))
        needs = Needs.of("sum", d, k, rows, limits)
        shape = plan.chunks_for(needs, members, rows, rows, self._card)
        sums = TreeOfSums(xp, self._launcher, plan.to_one_node(shape), limits.doubled)
        sums.fill(workload, needs, limits)
        return xp.triu(sums.roots().take(xp.asarray(_packed_places(d, k)), axis=2))

    def robust_errors(
        self, workload: Workload, limits: Limits, sandwich: Sandwich
    ) -> RobustErrors | None:
        xp, (_, _, d, k) = self._xp, workload.shape
        flags = xp.zeros(2, xp.int64)

        def job_of(chunks: jobs.SumChunks) -> jobs.SumScores:
            return jobs.SumScores(
                chunks=chunks,
                coef=strided(sandwich.coef),
                whitener=strided(sandwich.whitener),
                leverage_power=sandwich.leverage_power,
                leverage_margin=sandwich.leverage_margin,
                flags=address(flags),
            )

        sums = self._sum_scores(workload, limits, jobs.packed_entries(d, 0), job_of)
        meat, errors = xp.empty((len(sums), k, d, d)), xp.empty((len(sums), d, k))
        job = jobs.FindErrors(
            sums=strided(sums),
            factor=strided(sandwich.factor),
            whitener=strided(sandwich.whitener),
            meat=address(meat),
            errors=strided(errors),
            problems=len(sums),
            columns=d,
            targets=k,
            rank=address(sandwich.rank),
            noise=strided(sandwich.sigma2),
            least_share=sandwich.least_share,
            flags=address(flags),
        )
        self._launcher.in_threads(job, errors.size)
        found = flags.get()
        return None if found[LEFT_OVER] else RobustErrors(errors, meat, not found[RETRY])

    def cluster_totals(self, workload: Workload, limits: Limits, coef: Array) -> Array:
        members, _, d, k = workload.shape
        sums = self._sum_scores(
            workload, limits, d + 1, lambda chunks: jobs.SumClusters(chunks, strided(coef))
        )
        scores = sums[:, :, :d].reshape(members, -1, k * d)
        counts = sums[:, 0, d].reshape(members, -1, 1)
        return self._xp.concatenate([scores, counts], axis=2)

    def _sum_scores(
        self,
        workload: Workload,
        limits: Limits,
        entries: int,
        job_of: Callable[[jobs.SumChunks], Any],
    ) -> Array:
        """(problems, targets, entries). Each problem has a tree, since its scores are its own."""
        (_, rows, d, k), limits = workload.shape, limits._replace(doubled=False, whiten=False)
        tile, longest = workload.read(slice(0, rows)), workload.sets.longest or rows
        batch, needs = batch_of(workload, tile, 1), Needs.of("score", d, 1, longest, limits)
        shape = plan.chunks_for(needs, batch.problems * k, longest, longest, self._card)
        shape = plan.to_one_node(shape._replace(entries=entries))
        sums = TreeOfSums(self._xp, self._launcher, shape, doubled=False)
        team = plan.team_for(needs, shape.trees * shape.chunks, self._card)
        chunks = jobs.SumChunks(batch, limits, team.offsets, sums.tree, 0, shape.chunks, ALWAYS)
        self._launcher.in_teams(job_of(chunks), team, batch.problems * shape.chunks, k)
        sums.add_up(doubled=False)
        return sums.roots().reshape(batch.problems, k, entries)

    def checksums(self, arrays: list[Array]) -> Array:
        totals = self._xp.zeros((len(arrays), 2), self._xp.int64)
        most = WARP * WARPS_WITHOUT_SHARED_MEMORY * self._card.multiprocessors
        for at, array in enumerate(arrays):
            if array.size:
                finest_last = sorted(range(3), key=lambda axis: -abs(array.strides[axis]))
                array = array.transpose(finest_last)
                members, rows, columns = array.shape
                job = jobs.Checksum(strided(array), members, rows, columns, address(totals[at]))
                self._launcher.in_threads(job, min(-(-array.size // CHECKED_BY_THREAD), most))
        return totals

    def sort_labels(self, labels: Array) -> RowSets | None:
        xp, launcher, rows = self._xp, self._launcher, len(labels)
        labels = labels.astype(xp.int64, copy=False)
        packed, order = xp.empty(rows, xp.int64), xp.empty(rows, xp.int64)
        is_edge = xp.empty(rows + 1, bool)
        notes = xp.zeros(2, xp.int64)  # whether a label is too large, and the longest group
        row_bits, threads = rows.bit_length(), -(-rows // jobs.LABELS_BY_THREAD)
        packing = jobs.PackLabels(strided(labels), rows, row_bits, address(packed), address(notes))
        launcher.in_threads(packing, threads)
        packed.sort()
        finding = jobs.FindEdges(address(packed), rows, row_bits, address(order), address(is_edge))
        launcher.in_threads(finding, threads)
        edges = xp.flatnonzero(is_edge)
        (edges[1:] - edges[:-1]).max(out=notes[1:], keepdims=True)
        too_large, longest = notes.get().tolist()
        return None if too_large else RowSets(order, edges, longest=longest)


@functools.lru_cache(maxsize=64)
def _packed_places(columns: int, targets: int) -> np.ndarray:
    """For each entry of the sums' upper triangle, its place among the packed ones."""
    upper = np.triu(np.ones((columns + 1, columns + targets), bool))
    return np.cumsum(upper).reshape(upper.shape) - 1
