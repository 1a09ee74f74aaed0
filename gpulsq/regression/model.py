"""A fitted model in the solver's layout, with whichever covariance was asked for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from gpulsq import thresholds
from gpulsq.backend.devices import backend_of
from gpulsq.backend.protocol import Array
from gpulsq.errors import InputError
from gpulsq.operand import Index, cut
from gpulsq.regression import inference
from gpulsq.regression.estimates import KEPT_MEAT, Estimates, Robust
from gpulsq.solvers.survey import in_range

if TYPE_CHECKING:
    from gpulsq.regression.rows import Rows

EVERY = slice(None)
# A fit that leaves more than this share of the total sum of squares is not examined for exactness.
INEXACT_SHARE = 1e-8
# A robust error above this share of the classical one is never taken for rounding.
ROBUST_SHARE = 0.01


def pick(values: Array, members: Index, targets: Array | None) -> Array:
    """Some members of (m, ..., k) values: with all targets, or with `targets` (members, k')."""
    if targets is None:
        return values[members]
    xp = backend_of(values).xp
    return xp.moveaxis(xp.moveaxis(values, -1, 1)[members[:, None], targets], 1, -1)


def _are_ordinary(rss: Array, tss: Array) -> Array:
    return (rss > INEXACT_SHARE * tss) & in_range(tss)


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
            return self._unless_zero(self.robust.stderr, e.whitener) * known
        return self._classical(e.whitener, known)

    @cached_property
    def _size(self) -> Array:
        """(m, k): about |y|, from its spread and the part of the fit that one term alone gives."""
        e, xp = self.estimates, self.estimates.backend.xp
        units = inference.standard_errors(e.whitener, None)
        return xp.sqrt(e.tss + e.backend.squares(xp.where(units > 0, e.coef / units, 0.0)))

    @cached_property
    def _least_error(self) -> Array:
        """(m, k): under loadings of norm one, a robust error below this is rounding alone.

        Scores cancel exactly in a cluster that has a dummy of its own, or in a row that has one.
        What is left is the error in the coefficients, which says nothing of the noise.
        """
        e, xp = self.estimates, self.estimates.backend.xp
        if e.ridge or self.robust is None:
            return xp.zeros(e.rss.shape)
        tolerance = thresholds.TOLERANCE["single" if self.itemsize == 4 else "double"]
        return xp.minimum(tolerance * self._size, ROBUST_SHARE * xp.sqrt(e.sigma2))

    def _unless_zero(
        self, errors: Array, loadings: Array, members: Index = EVERY, targets: Array | None = None
    ) -> Array:
        e, xp = self.estimates, self.estimates.backend.xp
        if xp is np:  # asking is cheap on the host, but makes a GPU wait
            sigma = np.sqrt(pick(e.sigma2, members, targets))[:, None]
            most = np.add.reduce(np.abs(loadings), axis=2, keepdims=True)  # at least their norms
            if not np.count_nonzero(errors < ROBUST_SHARE * most * sigma):
                return errors
        units = inference.standard_errors(loadings, None)
        least = pick(self._least_error, members, targets)
        return xp.where(errors < units * least[:, None], xp.nan, errors)

    @cached_property
    def may_be_degenerate(self) -> bool:
        """Whether some fit is nearly exact, or has sums of squares out of range. Most are not."""
        e = self.estimates
        return not (self.is_one_ordinary_fit() or _are_ordinary(e.rss, e.tss).all())

    def is_one_ordinary_fit(self) -> bool:
        """Quick to ask: it works on Python's floats, and needs no session."""
        e = self.estimates
        is_one = e.backend.xp is np and e.rss.size == 1
        return is_one and _are_ordinary(e.rss.item(), e.tss.item())

    def is_out_of_range(self) -> bool:
        """Whether some target needs other units: see units.py."""
        e, xp = self.estimates, self.estimates.backend.xp
        if not self.may_be_degenerate:
            return False
        suspects = e.backend.nonzero(~in_range(e.tss).all(axis=1))
        some = replace(self, estimates=e.moved(lambda array: array[suspects]))
        # A target of zeros is in any units, and one with no answer has NaN.
        coef = some.estimates.coef
        has_size = xp.isfinite(coef).all(axis=1) & (coef != 0).any(axis=1)
        return bool((has_size & ~in_range(some._size**2)).any())

    def _classical(
        self, loadings: Array, known: Array, members: Index = EVERY, targets: Array | None = None
    ) -> Array:
        e = self.estimates
        meat = None if e.shrinkage is None else e.shrinkage[members][:, None]
        unit = inference.standard_errors(loadings, meat) * known
        return unit * e.backend.xp.sqrt(pick(e.sigma2, members, targets))[:, None, :]

    def errors_of(
        self, combinations: Array, members: Index = EVERY, targets: Array | None = None
    ) -> Array:
        """(m, q, k): the standard errors of combinations (m or 1, q, d) of the coefficients.

        `targets` is as in `pick`, and needs a model that holds all its meat: see `parts`.
        """
        e, xp = self.estimates, self.estimates.backend.xp
        known = inference.estimable(combinations, e.null[members], self.itemsize)
        known, loadings = xp.where(known, 1.0, xp.nan), combinations @ e.whitener[members]
        if self.robust is None:
            return self._classical(loadings, known, members, targets)
        blind = None if self.robust.blind is None else self.robust.blind[members]
        own = members if targets is None else (members[:, None], targets)
        errors = self.over_targets(
            lambda meat, _: inference.standard_errors(loadings, meat[own], blind)
        )
        return known * self._unless_zero(errors, loadings, members, targets)

    def tvalues(self, departures: Array, stderr: Array, loadings: Array) -> Array:
        """(m, q, k), for combinations with these loadings (m, q, d)."""
        xp, rounding = self.estimates.backend.xp, self.is_rounding(departures, loadings)
        t = departures / stderr
        return t if rounding is None else xp.where(rounding, xp.nan, t)

    def is_rounding(self, departures: Array, loadings: Array) -> Array | None:
        """Where a departure and the residuals are both rounding alone; None for nowhere.

        Their ratio follows no t law, and often looks significant.
        """
        e, xp = self.estimates, self.estimates.backend.xp
        if not self.may_be_degenerate:
            return None
        exact = e.rss <= (thresholds.GRAM_ROUNDING * self._size) ** 2
        floor = thresholds.TOLERANCE["double"] * self._size[:, None]
        floor = floor * inference.standard_errors(loadings, None)
        return exact[:, None] & (xp.abs(departures) <= floor)

    def _target_runs(self) -> list[slice]:
        members, columns, width = self.estimates.whitener.shape
        return cut(self.estimates.coef.shape[2], KEPT_MEAT // max(1, members * columns * width))

    def parts(self, whole: bool = False) -> Iterator[tuple[slice, "Model"]]:
        """Runs of targets, or the `whole` as one, each with a model that holds any robust meat."""
        e, robust, every = self.estimates, self.robust, slice(0, self.estimates.coef.shape[2])
        if robust is None or robust.meat is not None:
            yield every, self
            return
        rows = self.need_rows("The robust covariance of so many targets")
        rows.verify()
        for run in [every] if whole else self._target_runs():
            some = replace(e, coef=e.coef[:, :, run], rss=e.rss[:, run], tss=e.tss[:, run])
            some = some if e.units is None else replace(some, units=e.units[:, run])
            kept = robust._replace(stderr=robust.stderr[:, :, run], meat=rows.meat(run))
            yield run, replace(self, estimates=some, robust=kept)

    def over_targets(self, work: Callable[[Array, slice], Array]) -> Array:
        """`work(meat, targets)` on runs of targets, with its results joined on their last axis."""
        e, xp = self.estimates, self.estimates.backend.xp
        if self.robust is None:
            shape = xp.eye(e.whitener.shape[2]) if e.shrinkage is None else e.shrinkage[:, None]
            found = [work(shape * e.sigma2[:, run, None, None], run) for run in self._target_runs()]
        else:
            found = [work(part.robust and part.robust.meat, run) for run, part in self.parts()]
        return found[0] if len(found) == 1 else xp.concatenate(found, axis=-1)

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
            lambda meat, run: inference.wald(
                loadings, departures[:, :, run], meat, blind, self._least_error[:, run]
            )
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
