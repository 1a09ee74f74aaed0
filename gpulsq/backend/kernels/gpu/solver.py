"""The launches of one solve on a card. The host waits once, to learn whether anything is left."""

from typing import Any

from gpulsq.backend import products
from gpulsq.backend.kernels.gpu import jobs, plan
from gpulsq.backend.kernels.gpu.jobs import LEFT_OVER, RETRY, WARP, Outputs, Solve, Tree
from gpulsq.backend.kernels.gpu.launching import Launcher, address, strided
from gpulsq.backend.kernels.gpu.plan import Needs
from gpulsq.backend.kernels.gpu.trees import (
    ALWAYS,
    TreeOfSums,
    batch_of,
    in_few_parts,
    members_in_sector,
)
from gpulsq.backend.protocol import Array, Limits, Solved, Tile, Workload

MANY_TARGETS = 64  # from here A'b is most of the work, which cuBLAS does on tensor cores


class Solver:
    """For one workload."""

    def __init__(self, xp: Any, launcher: Launcher, workload: Workload, limits: Limits) -> None:
        self.xp, self.launcher, self.card, self.limits = xp, launcher, launcher.card, limits
        _, rows, self.columns, self.targets = workload.shape
        self.is_streamed = workload.rows_at_once < rows
        # Streamed rows are all in the tree, so solving reads none of them.
        self.tile = tile = workload.read(slice(0, 0 if self.is_streamed else rows))
        self.workload = workload if self.is_streamed else workload._replace(read=lambda _: tile)
        self.longest = workload.sets.longest or rows
        needs = Needs.of("solve", self.columns, self.targets, self.longest, limits)
        self.run_targets = plan.run_of_targets(needs, self.card)
        self.batch = batch_of(workload, self.tile, self.run_targets)._replace(rows=rows)
        self.flags = xp.zeros(2, xp.int64)
        self._allocate_results()

    def _allocate_results(self) -> None:
        xp, (d, k), count = self.xp, (self.columns, self.targets), self.batch.problems
        dtype, whiten = self.workload.dtype, self.limits.whiten
        real = xp.float64 if whiten else dtype  # a fit goes on to compute with them
        self.results = {
            "x": xp.empty((count, d, k), dtype),
            "rss": xp.empty((count, k), real),
            "right": xp.empty((count, k), bool),
            "cond": xp.empty(count, real),
            "rank": xp.empty(count, xp.int64),
            "method": xp.empty(count, xp.int8),
            "all_right": xp.empty((count, self.batch.runs), bool),
        }
        squares = 2 * whiten + self.limits.triangle
        self.squares: Array = xp.zeros((count, squares * d, d)) if squares else None
        self.totals: list[Array] = [None] * len(jobs.Tallies._fields)
        if whiten:
            floats = (xp.empty((count, width)) for width in (1, 1, d, k, k))
            self.totals = [xp.empty((count, 1), xp.int64), *floats]

    def solve(self) -> Solved:
        limits, sets = self.limits, self.workload.sets
        sums = TreeOfSums(self.xp, self.launcher, self._shape_of_tree(), True)
        if self._suits_cublas():
            self._solve_many_targets()
            self._solve_in_doubled(sums, again=True)
        elif not sums.tree.levels or sets.window:
            # Windows' nodes are a small part of their work, so those are doubled from the start.
            self._fill(sums, limits)
            self._solve(sums, limits, again=False)
        else:
            if limits.plain:
                self._fill(sums, limits._replace(doubled=False))
                self._solve(sums, limits._replace(doubled=False), again=False)
            self._solve_in_doubled(sums, again=limits.plain)
        return self._solved(bool(self.flags.get()[LEFT_OVER]))

    def _needs(self, purpose: plan.Purpose, limits: Limits) -> Needs:
        return Needs.of(purpose, self.columns, self.run_targets, self.longest, limits)

    def _shape_of_tree(self) -> Tree:
        workload, (members, rows, _, _) = self.workload, self.workload.shape
        needs = self._needs("sum", self.limits)
        trees = members * self.batch.runs
        if workload.sets.window:
            return plan.tree_for_windows(needs, trees, rows, workload.sets.window)
        if self.longest <= plan.SHORT_ROWS and not self.is_streamed:
            return Tree()
        tree = plan.chunks_for(needs, trees, rows, workload.rows_at_once, self.card)
        if tree.chunk_rows >= self.longest:
            return Tree()
        if self.batch.problems == 1:  # a lone team would be slow to add up many nodes
            return plan.to_one_node(tree)
        levels = 2 if workload.sets.edges is None else 3
        return plan.with_levels(tree, levels, -(-self.longest // tree.chunk_rows))

    def _fill(self, sums: TreeOfSums, limits: Limits, unless: jobs.Unless = ALWAYS) -> None:
        if sums.tree.levels:
            sums.fill(self.workload, self._needs("sum", limits), limits, unless)

    def _job(self, sums: TreeOfSums, limits: Limits, team: plan.Team, again: bool) -> Solve:
        arrays = {name: strided(array) for name, array in self.results.items()}
        return Solve(
            batch=self.batch,
            limits=limits,
            offsets=team.offsets,
            tree=sums.tree,
            outputs=Outputs(**arrays, squares=strided(self.squares)),
            tallies=jobs.Tallies(*map(strided, self.totals)),
            least_rows=self.workload.sets.least_rows,
            again=again,
            flags=address(self.flags),
        )

    def _solve(self, sums: TreeOfSums, limits: Limits, again: bool) -> None:
        problems, runs = self.batch.problems, self.batch.runs
        team = plan.team_for(
            self._needs("solve", limits), problems * runs, self.card, members_in_sector(self.tile)
        )
        self.launcher.in_teams(self._job(sums, limits, team, again), team, problems, runs)

    def _solve_in_doubled(self, sums: TreeOfSums, again: bool) -> None:
        """If `again`, the launches end at once unless the one before asked for them."""
        if again and self.is_streamed and not self.flags.get()[RETRY]:
            return  # a wait costs less than a second upload
        limits = self.limits._replace(plain=False)
        # Groups share their member's tree, so one that is right does not spare it.
        all_right = address(self.results["all_right"]) if self.batch.spans == 1 else 0
        unless = jobs.Unless(address(self.flags) + 8 * RETRY, all_right)
        self._fill(sums, limits, unless if again else ALWAYS)
        self._solve(sums, limits, again)

    def _suits_cublas(self) -> bool:
        """Whether A'b is a plain product of the inputs as they lie, with many targets."""
        limits, (a, b, _) = self.limits, self.tile
        if self.targets < MANY_TARGETS or self.batch.problems > 1 or self.is_streamed:
            return False
        if limits.weighted or limits.drop or limits.ones or self.workload.sets.longest:
            return False
        dense = all(x.itemsize == 8 and 8 in x.strides[1:] and min(x.strides) >= 0 for x in (a, b))
        partial_products = b.size * self.columns // products.SHORT_RUN
        suits = limits.plain and not limits.whiten and partial_products <= self.card.workspace
        return suits and dense

    def _solve_many_targets(self) -> None:
        xp, launcher, (a, b, _) = self.xp, self.launcher, self.tile
        limits, rows = self.limits._replace(doubled=False), a.shape[1]
        needs = self._needs("sum", limits)._replace(targets=0)
        shape = plan.to_one_node(plan.chunks_for(needs, 1, rows, rows, self.card))
        gram, design = TreeOfSums(xp, launcher, shape, False), Tile(a, b[:, :, :0], None)
        gram.fill(Workload.of_tile(design, 0), needs, limits)
        cross = in_few_parts(xp, launcher, products.products_of_runs(a[0], b[0]))
        squares = self._squares_of_columns(b)
        team = plan.team_of(self._needs("solve", limits), WARP)
        job = jobs.SolveTargets(
            solve=self._job(gram, limits, team, again=False),
            cross=strided(cross),
            cross_parts=len(cross),
            squares=strided(squares),
            squares_parts=len(squares),
            chain=min(rows, products.SHORT_RUN),
        )
        at_once = self.card.multiprocessors * max(self.card.shared_bytes // team.warp_bytes, 1)
        launcher.in_teams(job, team, min(self.batch.runs, at_once, self.card.warps))

    def _squares_of_columns(self, matrix: Array) -> Array:
        (_, rows, columns), run_rows = matrix.shape, products.SHORT_RUN
        parts = self.xp.empty((-(-rows // run_rows), columns))
        lanes = WARP if matrix.strides[1] < matrix.strides[2] else 1
        job = jobs.SumColumns(strided(matrix), rows, columns, run_rows, address(parts))
        self.launcher.in_threads(job, parts.size * lanes, lanes)
        return in_few_parts(self.xp, self.launcher, parts)

    def _solved(self, some_left: bool) -> Solved:
        d, found = self.columns, dict(self.results)
        found["all_right"] = found["all_right"].all(axis=1) if some_left else None
        if self.limits.whiten:
            found["spaces"] = self.squares[:, :d], self.squares[:, d : 2 * d]
            found["totals"] = self.totals
        if self.limits.triangle:
            found["upper"] = self.squares[:, -d:]
        return Solved(**found)
