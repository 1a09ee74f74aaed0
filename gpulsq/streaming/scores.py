"""The second pass, for robust covariances: sums of scores under coefficients that are known.

Members are ordered as in `reduction.Reduced`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpulsq.backend.devices import as_array, backend_of
from gpulsq.backend.protocol import Array, Backend, Tile
from gpulsq.batch.labels import group_rows
from gpulsq.errors import InputError
from gpulsq.operand import Index, cut, positions
from gpulsq.options import Options
from gpulsq.problem import Problem
from gpulsq.regression.clusters import ClusterTotals, Part, codes_of
from gpulsq.regression.sandwich import SandwichSums, grams, tile_rows, tile_sums
from gpulsq.solvers.system import System
from gpulsq.streaming.chunk import Chunk, ChunkProblem, Place, past_missing_labels
from gpulsq.streaming.reduction import members_of, on_host, padded_groups, size_classes

CHANGED = "The rows changed between the two passes that this covariance needs."


@dataclass(frozen=True)
class Meat(SandwichSums):
    """Sums that are finished already."""

    clusters: Array | None = None

    def finish(self, whitener: Array, nobs: Array, df: Array) -> tuple[Array, Array | None]:
        if self.clusters is None:
            return super().finish(whitener, nobs, df)
        return self.meat * ((nobs - 1) / df)[:, None, None, None], self.clusters

    def apply(self, function: Callable[[Array], Array]) -> "Meat":
        parts = {name: getattr(self, name) for name in ("meat", "blind", "clusters")}
        return replace(self, **{n: function(p) for n, p in parts.items() if p is not None})


class Scores(NamedTuple):
    """Of the rows so far."""

    sums: SandwichSums
    rows: int
    history: Array | None = None  # for HAC, (m, most lags, k d): the latest rows' scores

    def plus(self, later: "Scores") -> "Scores":
        return Scores(self.sums + later.sums, self.rows + later.rows, later.history)

    def on_host(self) -> "Scores":
        def moved(way: ClusterTotals) -> ClusterTotals:
            labels, totals = way.merged()
            return ClusterTotals((Part(tuple(map(on_host, labels)), on_host(totals)),))

        kind, ways = self.sums.kind, tuple(map(moved, self.sums.ways))
        sums = SandwichSums(kind, on_host(self.sums.meat), on_host(self.sums.blind), ways)
        return Scores(sums, self.rows, on_host(self.history))


@dataclass(frozen=True)
class SecondPass:
    kind: str
    options: Options
    intercept: bool
    coef: Array  # (m, d, k)
    whitener: Array  # (m, d, d)
    keys: Array | None
    lags: Array | None  # (m,)
    device: str | None
    units: Array | None  # (owners, k): `coef` is that of y times these

    def on(self, backend: Backend) -> "SecondPass":
        if backend is self.backend:
            return self
        arrays = {name: getattr(self, name) for name in ("coef", "whitener", "lags", "units")}
        with backend.session():
            moved = {n: backend.xp.asarray(on_host(a)) for n, a in arrays.items() if a is not None}
        return replace(self, keys=on_host(self.keys), **moved)

    @property
    def backend(self) -> Backend:
        return backend_of(self.coef)

    @property
    def owners(self) -> int:
        return len(self.coef) // (1 if self.keys is None else max(1, len(self.keys)))

    def scores(self, chunk: Chunk, place: Place, history: Array | None) -> Scores:
        """`history` is that of the chunk before. Only HAC has one, and so needs them in order."""
        found = past_missing_labels(
            lambda own: self._scores(own, place, history), chunk, place, self.options, self.device
        )
        return found._replace(rows=len(chunk.X))

    def _scores(self, chunk: Chunk, place: Place, history: Array | None) -> Scores:
        problem: Problem = ChunkProblem(chunk, place, self.options, self.device, self.intercept)
        here = self.on(problem.backend)
        with problem.backend.session(problem.columns):
            if self.owners > 1:
                problem.separate_targets()
            if here.units is not None:
                problem = problem.with_targets_times(here.units)
            if self.kind == "cluster":
                return Scores(here._clustered(problem, chunk), problem.rows)
            return here._dense(problem, chunk.groups, history)

    def _numbers(self, keys: Array) -> Array:
        """The groups' numbers among those of the whole table."""
        known, keys = on_host(self.keys), on_host(keys)
        found = np.searchsorted(known, keys)
        if (found >= len(known)).any() or (known[found] != keys).any():
            raise InputError(CHANGED)
        return self.backend.xp.asarray(found)

    def _stacks(self, problem: Problem, labels: Any) -> Iterator[tuple[Index, System]]:
        if self.keys is None:
            yield slice(0, self.owners), System.whole(problem, problem.source)
            return
        grouping = group_rows(labels, problem.rows, problem.backend, "groups")
        numbers = self._numbers(grouping.keys)
        for groups, system in padded_groups(problem, grouping):
            yield members_of(numbers[groups], self.owners, problem.backend.xp), system

    def _dense(self, problem: Problem, labels: Any, history: Array | None) -> Scores:
        backend, xp, (members, columns, targets) = self.backend, self.backend.xp, self.coef.shape
        meat = xp.zeros((members, targets, columns, columns))
        blind = xp.zeros(self.whitener.shape) if self.kind in ("HC2", "HC3") else None
        if self.lags is not None:
            shape = (members, int(self.lags.max()) if members else 0, targets * columns)
            history = xp.zeros(shape) if history is None else xp.asarray(history).copy()
        most = tile_rows(backend, self.kind, columns, targets)

        def fill(task: tuple[Array, System]) -> None:
            at, system = task
            coef, whitener, runs = self.coef[at], self.whitener[at], cut(system.shape[1], most)
            if history is not None:
                for rows in runs:
                    scores, present = _whitened_scores(system.tile(rows), coef, whitener, xp)
                    found, history[at] = self._windows(at, history[at], scores, present)
                    meat[at] += found
                return
            kernels = system.gram_kernels()
            sums = backend.fold(
                lambda rows: tile_sums(self.kind, system.tile(rows), coef, whitener, (), kernels),
                runs,
                SandwichSums.__add__,
            )
            meat[at] = sums.meat
            if blind is not None:
                blind[at] = sums.blind

        for index, system in self._stacks(problem, labels) if problem.rows else ():
            runs = cut(system.shape[0], most // system.shape[1])
            backend.each(fill, [(positions(index, xp)[run], system.select(run)) for run in runs])
        return Scores(SandwichSums(self.kind, meat, blind), problem.rows, history)

    def _windows(
        self, at: Array, history: Array, scores: Array, present: Array
    ) -> tuple[Array, Array]:
        """Newey and West's meat is that of the sums of every lags + 1 rows, over lags + 1."""
        assert self.lags is not None
        xp, (_, columns, targets) = self.backend.xp, self.coef.shape
        (members, rows, width), kept, lags = scores.shape, history.shape[1], self.lags[at][:, None]
        each, steps, count = xp.arange(members)[:, None], xp.arange(rows), present.sum(axis=1)
        if not present.all():  # rows that do not exist are no step in time
            scores = scores[each, xp.argsort(steps + rows * ~present, axis=1)]
        series = xp.concatenate([xp.zeros((members, 1, width)), history, scores], axis=1)
        running = xp.cumsum(series, axis=1)
        windows = running[:, kept + 1 :] - running[each, steps + kept - lags]
        windows *= ((steps < count[:, None]) / xp.sqrt(lags + 1.0))[:, :, None]
        meat = grams(self.backend, windows.reshape(members, rows, targets, columns).swapaxes(1, 2))
        return meat, series[each, count[:, None] + 1 + xp.arange(kept)]

    def _clustered(self, problem: Problem, chunk: Chunk) -> SandwichSums:
        backend, xp, (_, columns, targets) = self.backend, self.backend.xp, self.coef.shape
        system, labels = (
            System.whole(problem, problem.source),
            [as_array(some) for some in chunk.clusters],
        )
        if self.keys is not None:
            grouping = group_rows(chunk.groups, problem.rows, backend, "groups")
            numbers = self._numbers(grouping.keys)[codes_of(grouping, backend)]
            if len(labels) == 2:
                cells = zip(*(some.tolist() for some in labels), strict=True)
                labels.append(np.fromiter(cells, object, problem.rows))

        def work(rows: slice) -> SandwichSums:
            a, b, weights = tile = system.tile(rows)
            own = tuple(some[rows] for some in labels)
            if self.keys is None:  # the kernels take codes, and these labels are the user's own
                return tile_sums(self.kind, tile, self.coef, self.whitener, own)
            coef = self.coef[numbers[rows] * self.owners + xp.arange(self.owners)[:, None]]
            residual = b - (a[:, :, :, None] * coef).sum(axis=2)
            weights = xp.ones((1, a.shape[1], 1)) if weights is None else weights
            scores = (residual * weights)[:, :, :, None] * a[:, :, None, :]
            present = (weights != 0) + xp.zeros((self.owners, 1, 1))
            scores = scores.reshape(self.owners, a.shape[1], targets * columns)
            values = xp.concatenate([scores, present], axis=2)
            ways = tuple(ClusterTotals.of((numbers[rows], some), values) for some in own)
            return SandwichSums(self.kind, ways=ways)

        runs = cut(problem.rows, tile_rows(backend, self.kind, columns, targets) // self.owners)
        return backend.fold(work, runs, SandwichSums.__add__)

    def finish(self, scores: Scores) -> Meat:
        backend, xp, (sums, _, history) = self.backend, self.backend.xp, scores
        with backend.session():
            if self.kind == "cluster":
                return self._finish_clusters(sums.ways)
            meat = sums.meat
            if history is not None and history.size:  # the windows that run past the end
                every = xp.ones(history.shape[:2], bool)
                at = xp.arange(len(history))
                meat = meat + self._windows(at, history, xp.zeros_like(history), every)[0]
            return Meat(self.kind, meat, sums.blind)

    def _finish_clusters(self, ways: tuple[ClusterTotals, ...]) -> Meat:
        backend, xp, (members, columns, targets) = self.backend, self.backend.xp, self.coef.shape
        meat, fewest = xp.zeros((members, targets, columns, columns)), None
        # Cameron, Gelbach and Miller: add the two ways, and subtract their cells.
        for way, sign in zip(ways, (1, 1, -1), strict=False):
            labels, totals = way.merged()
            cells, counts = totals.shape[1], xp.zeros(members, xp.int64)
            edges = xp.arange(2 if cells else 1) * cells
            if self.keys is not None:
                edges = xp.searchsorted(labels[0], xp.arange(len(self.keys) + 1))
            for groups, size in size_classes(backend, edges):
                rows, stops = edges[groups][:, None] + xp.arange(size), edges[groups + 1][:, None]
                own = xp.where(
                    (rows < stops)[:, :, None], totals[:, xp.minimum(rows, stops - 1)], 0.0
                )
                at = members_of(groups, self.owners, xp)
                own = own.swapaxes(0, 1).reshape(len(at), size, -1)
                counts[at] = count = (own[:, :, -1] > 0).sum(axis=1)
                found = own[:, :, :-1].reshape(len(at), size, targets, columns).swapaxes(1, 2)
                share = xp.where(count > 1, sign * count / (count - 1), xp.nan)[:, None, None, None]
                meat[at] += grams(backend, found @ self.whitener[at][:, None]) * share
            fewest = counts if fewest is None else xp.minimum(fewest, counts)
        return Meat(self.kind, meat, clusters=fewest)


def _whitened_scores(tile: Tile, coef: Array, whitener: Array, xp: Any) -> tuple[Array, Array]:
    """(m, rows, k d), and which rows exist."""
    a, b, weights = tile
    residual = b - a @ coef
    present = xp.ones(residual.shape[:2], bool)
    if weights is not None:
        residual, present = residual * weights, present & (weights[:, :, 0] != 0)
    scores = residual[:, :, :, None] * (a @ whitener)[:, :, None, :]
    return scores.reshape(*present.shape, coef.shape[1] * coef.shape[2]), present
