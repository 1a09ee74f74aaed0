"""The passes over the rows that follow a fit: robust covariances, residuals and leverage."""

from dataclasses import dataclass
from operator import add
from typing import Any

from gpulsq.backend.devices import deliver
from gpulsq.backend.protocol import Array, RowSets
from gpulsq.errors import InputError
from gpulsq.operand import cut, length
from gpulsq.problem import Problem, float_type
from gpulsq.regression import on_card, sandwich
from gpulsq.regression.estimates import KEPT_MEAT, Estimates, Robust
from gpulsq.regression.hac import hac_sums
from gpulsq.regression.inference import standard_errors
from gpulsq.regression.pieces import Piece, Spans, pieces
from gpulsq.regression.sandwich import LEVERAGE_MARGIN, SandwichSums
from gpulsq.solvers.fingerprint import watch
from gpulsq.solvers.on_card import WHOLE_MEMBERS
from gpulsq.source import without_absent_rows


@dataclass
class Rows:
    """Refers to the caller's arrays. Create it inside a session of the problem's back end."""

    problem: Problem
    estimates: Estimates  # on the problem's device
    spans: Spans | None
    kind: str
    lags: int | None
    clusters: tuple[Array, ...]  # an integer for each row, in each way
    unchanged: Any = None  # tells whether the inputs are as they were; by default, as they are now
    ungrouped: Array | None = None  # rows that do not count and have no group, on the host
    sets: RowSets = WHOLE_MEMBERS  # the spans, as a card's kernels take them

    def __post_init__(self) -> None:
        self.unchanged = self.unchanged or watch(self.problem)

    @property
    def itemsize(self) -> int:
        return float_type(self.problem.inputs["A"]).itemsize

    def home(self, values: Array) -> Array:
        """On the device that the input came from."""
        if values is None:
            return None
        return deliver(values, self.problem.backend, self.problem.inputs["A"])

    def verify(self) -> None:
        backend = self.problem.backend
        with backend.session(self.problem.order):
            if not self.unchanged():
                raise InputError(
                    "X, y or weights have been changed since the fit, and this result is computed "
                    "from them when it is first read. Read it before changing them, or fit a copy."
                )

    def robust(self) -> tuple[Robust, bool]:
        """Also whether its errors are known to stand as they are: see `Model.stderr`."""
        e, xp = self.estimates, self.problem.backend.xp
        (members, columns, width), targets = e.whitener.shape, e.coef.shape[2]
        size = members * width**2
        if self.kind == "cluster" and self.problem.rows:  # each cluster has totals too
            count = int(self.clusters[0].max()) + 1
            size += columns * (count if len(self.clusters) == 1 else self.problem.rows)
        keep = targets == 1 or members * width**2 * targets <= KEPT_MEAT
        if keep and (found := on_card.robust_errors(self.problem, self.sets, e, self.kind)):
            blind = xp.zeros(e.whitener.shape) if self.kind in ("HC2", "HC3") else None
            parts = (found.stderr, found.meat, blind, None)
            return Robust(self.kind, *map(self.home, parts)), found.ordinary
        errors, meats = [], []
        for run in cut(targets, KEPT_MEAT // max(1, size)):
            meat, blind, clusters = self._sandwich(run)
            errors.append(standard_errors(e.whitener, meat, blind))
            meats += [meat] * keep
        kept = None if not keep else meats[0] if len(meats) == 1 else xp.concatenate(meats, axis=1)
        parts = (xp.concatenate(errors, axis=2), kept, blind, clusters)
        return Robust(self.kind, *map(self.home, parts)), False

    def meat(self, targets: slice) -> Array:
        with self.problem.backend.session(self.problem.order):
            return self.home(self._sandwich(targets)[0])

    def _sandwich(self, targets: slice) -> tuple[Array, Array | None, Array | None]:
        e, kind, backend = self.estimates, self.kind, self.problem.backend
        xp, (members, columns, width), df = backend.xp, e.whitener.shape, e.usable_df
        is_whole = kind == "cluster" and self.spans is None and length(targets) == e.coef.shape[2]
        if is_whole and (sums := on_card.cluster_sums(self.problem, self.clusters, e.coef)):
            meat, clusters = sums.finish(e.whitener, e.nobs, df)
            return meat, None, clusters
        meat = xp.empty((members, length(targets), width, width))
        blind = xp.zeros((members, width, width)) if kind in ("HC2", "HC3") else None
        clusters = xp.zeros(members, xp.int64) if kind == "cluster" else None

        def fill(piece: Piece) -> None:
            own = piece.system.members
            coef, whitener = e.coef[own, :, targets], e.whitener[own]

            def work(rows: slice) -> SandwichSums:
                labels = tuple(piece.pick(codes, rows) for codes in self.clusters)
                tile, kernels = piece.system.tile(rows), piece.system.gram_kernels()
                return sandwich.tile_sums(kind, tile, coef, whitener, labels, kernels)

            if kind == "HAC":
                sums = hac_sums(piece, coef, whitener, e.nobs[own], self.lags)
            else:
                sums = piece.fold(work, add)
            meat[own], count = sums.finish(whitener, e.nobs[own], df[own])
            if blind is not None:
                blind[own] = sums.blind
            if clusters is not None:
                clusters[own] = count

        tile_rows = sandwich.tile_rows(backend, kind, columns, length(targets))
        backend.each(fill, pieces(self.problem, self.spans, tile_rows, targets))
        return meat, blind, clusters

    def loo_risk(self) -> Array:
        e, backend, xp = self.estimates, self.problem.backend, self.problem.backend.xp
        _, columns, targets = e.coef.shape

        def fill(piece: Piece) -> None:
            own = piece.system.members
            coef, whitener = e.coef[own], e.whitener[own]

            def work(rows: slice) -> Array:
                a, b = piece.system.weighted(rows)
                z = a @ whitener
                room = 1 - sandwich.leverage(backend, z, None)
                errors, alone = (b - a @ coef) / room, room <= LEVERAGE_MARGIN
                if alone.any():
                    # The rank falls without such a row, and the solution of least norm loses its
                    # part along the row's column of the pseudoinverse.
                    along = z @ whitener.swapaxes(1, 2)
                    lost = along @ coef / sandwich.leverage(backend, along, None)
                    errors = xp.where(alone, xp.nan if e.ridge else lost, errors)
                return backend.squares(errors)

            total[own] = piece.fold(work, add)

        self.verify()
        with backend.session(self.problem.order):
            total = xp.empty(e.rss.shape)
            tile_rows = sandwich.tile_rows(backend, "HC3", columns, targets)
            backend.each(fill, pieces(self.problem, self.spans, tile_rows, slice(0, targets)))
            return self.home(total / e.nobs[:, None])

    def per_row(self, what: str) -> Array:
        """The "fitted" values, "resid" or "leverage", in the user's shape and place."""
        problem, backend, xp = self.problem, self.problem.backend, self.problem.backend.xp
        owners, rows, columns, targets = problem.source.shape
        width = 1 if what == "leverage" else targets
        drop = problem.options.missing == "drop"

        def fill(block: tuple[slice, slice]) -> None:
            members, run = block
            tile = problem.source.read(members, run, slice(0, targets))
            if what == "leverage":
                z = self._times(tile.a, self.estimates.whitener, members, segments, run)
                values = sandwich.leverage(backend, z, tile.weights)
            else:
                values = self._times(tile.a, self.estimates.coef, members, segments, run)
            if what == "resid":
                values = tile.b - values
            if what != "fitted" and (drop or tile.weights is not None):
                counted = without_absent_rows(tile, drop, xp)
                values = xp.where(counted.weights != 0, values, xp.nan)
            found[members, run] = values

        self.verify()
        with backend.session(problem.order):
            found, segments = xp.empty((owners, rows, width), problem.dtype), self._segments()
            size = columns + targets if segments is None else columns * (columns + targets)
            most = max(64, 2 * backend.tile_elements // (size + 1))
            runs = cut(rows, most)
            backend.each(fill, [(m, r) for m in cut(owners, most // max(1, rows)) for r in runs])
            if self.ungrouped is not None:
                found[:, xp.asarray(self.ungrouped)] = xp.nan
            if what == "leverage":
                return self.home(problem.layout.shaped(found[:, :, 0], per_problem=True))
            return self.home(problem.layout.shaped(found))

    def residual_scale(self) -> Array:
        """(..., n, k): the root of each row's weight over the noise's deviation."""
        problem, xp = self.problem, self.problem.backend.xp
        owners, rows, _, _ = problem.source.shape
        members, run = slice(0, owners), slice(0, rows)
        self.verify()
        with problem.backend.session(problem.order):
            weights = problem.source.weights
            roots = xp.ones((1, rows, 1)) if weights is None else weights.read(members, run) ** 0.5
            inverse = self.estimates.sigma2[:, None, :] ** -0.5
            scale = self._times(roots, inverse, members, self._segments(), run)
            return self.home(problem.layout.full(scale))

    def _segments(self) -> Array | None:
        """For each row, its group, or the window that ends at it."""
        xp, spans = self.problem.backend.xp, self.spans
        if spans is None:
            return None
        positions = xp.arange(self.problem.rows)
        if spans.order is None:
            return positions
        segments = xp.empty_like(positions)
        segments[spans.order] = xp.searchsorted(spans.stops, positions, side="right")
        return segments

    def _times(
        self, a: Array, matrices: Array, owners: slice, segments: Array | None, rows: slice
    ) -> Array:
        """Each row of `a` times the matrix of the member that it belongs to."""
        if self.spans is None or segments is None:
            return a @ matrices[owners]
        first = self.problem.backend.xp.arange(owners.start, owners.stop) * len(self.spans.starts)
        return (a[:, :, None, :] @ matrices[first[:, None] + segments[rows]])[:, :, 0]
