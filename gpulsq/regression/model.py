"""A fitted model in the solver's layout, with whichever covariance was asked for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from gpulsq.backend.protocol import Array
from gpulsq.errors import InputError
from gpulsq.operand import Index, cut
from gpulsq.regression import inference
from gpulsq.regression.estimates import KEPT_MEAT, Estimates, Robust

if TYPE_CHECKING:
    from gpulsq.regression.rows import Rows

EVERY = slice(None)


@dataclass
class Model:
    estimates: Estimates
    robust: Robust | None
    use_t: bool
    rows: "Rows | None"
    itemsize: int  # of the design's numbers, which limits what can be called estimable

    def need_rows(self, what: str) -> "Rows":
        if self.rows is None:
            raise InputError(
                f"{what} needs the rows, and this fit holds only summaries of them: it was "
                "streamed or unpickled. Use predict(X) on the rows, or fit arrays in memory."
            )
        return self.rows

    @cached_property
    def df_denom(self) -> Array:
        """(m,): the degrees of freedom of the covariance's estimate."""
        e, clusters = self.estimates, self.robust and self.robust.clusters
        if clusters is None:
            return e.usable_df
        return e.backend.xp.where(clusters > 1, clusters - 1.0, e.backend.xp.nan)

    @property
    def df_t(self) -> Array | None:
        return self.df_denom if self.use_t else None

    @cached_property
    def identified(self) -> Array:
        """(m, d)."""
        e = self.estimates
        return (e.null == 0).all(axis=2) & (e.rank > 0)[:, None]

    @cached_property
    def stderr(self) -> Array:
        e, xp = self.estimates, self.estimates.backend.xp
        known = xp.where(self.identified, 1.0, xp.nan)[:, :, None]
        if self.robust is not None:
            return self.robust.stderr * known
        return self._classical(e.whitener, EVERY, known)

    def _classical(self, loadings: Array, members: Index, known: Array) -> Array:
        e = self.estimates
        meat = None if e.shrinkage is None else e.shrinkage[members][:, None]
        unit = inference.standard_errors(loadings, meat) * known
        return unit * e.backend.xp.sqrt(e.sigma2[members])[:, None, :]

    def errors_of(self, combinations: Array, members: Index = EVERY) -> Array:
        """(m, q, k): the standard errors of combinations (m or 1, q, d) of the coefficients."""
        e, xp = self.estimates, self.estimates.backend.xp
        known = inference.estimable(combinations, e.null[members], self.itemsize)
        known, loadings = xp.where(known, 1.0, xp.nan), combinations @ e.whitener[members]
        if self.robust is None:
            return self._classical(loadings, members, known)
        blind = None if self.robust.blind is None else self.robust.blind[members]
        return known * self.over_targets(
            lambda meat, _: inference.standard_errors(loadings, meat[members], blind)
        )

    def over_targets(self, work: Callable[[Array, slice], Array]) -> Array:
        """`work(meat, targets)` on runs of targets, with its results joined on their last axis."""
        e, xp = self.estimates, self.estimates.backend.xp
        members, columns, targets = e.coef.shape
        if self.robust is not None and self.robust.meat is not None:
            return work(self.robust.meat, slice(0, targets))
        if self.robust is not None:
            self.need_rows("The robust covariance of so many targets").verify()
        parts = []
        for run in cut(targets, KEPT_MEAT // max(1, members * columns**2)):
            if self.robust is None:
                shape = xp.eye(columns) if e.shrinkage is None else e.shrinkage[:, None]
                meat = shape * e.sigma2[:, run, None, None]
            else:
                assert self.rows is not None
                meat = self.rows.meat(run)
            parts.append(work(meat, run))
        return xp.concatenate(parts, axis=-1)

    def covariance(self) -> Array:
        """(m, d, d, k)."""
        xp, whitener = self.estimates.backend.xp, self.estimates.whitener[:, None]
        found = self.over_targets(
            lambda meat, _: xp.moveaxis(whitener @ meat @ whitener.swapaxes(2, 3), 1, 3)
        )
        unknown = xp.isnan(self.stderr)
        return xp.where(unknown[:, :, None] | unknown[:, None], xp.nan, found)

    def wald(self, loadings: Array, departures: Array) -> Array:
        e, blind = self.estimates, self.robust and self.robust.blind
        if self.robust is None and not e.ridge:
            return e.backend.squares(departures) / e.sigma2
        return self.over_targets(
            lambda meat, run: inference.wald(loadings, departures[:, :, run], meat, blind)
        )

    @cached_property
    def df_model(self) -> Array:
        e = self.estimates
        return e.backend.xp.maximum(e.parameters - e.has_constant.astype(e.rank.dtype), 0)

    @cached_property
    def fvalue(self) -> Array:
        e, xp = self.estimates, self.estimates.backend.xp
        if e.ridge or not e.coef.size:
            return xp.full(e.rss.shape, xp.nan)
        if self.robust is None:
            total = xp.maximum(e.tss - e.rss, 0.0) / e.sigma2
        else:
            total = self.wald(*inference.model_hypothesis(e))
        df = self.df_model[:, None]
        return xp.where((df > 0) & (e.tss > 0), total / df, xp.nan)
