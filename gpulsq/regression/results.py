"""The result of a regression."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any

import numpy as np

from gpulsq.backend.cpu import CPU
from gpulsq.backend.protocol import Array
from gpulsq.layout import Layout
from gpulsq.regression import contrasts as tests
from gpulsq.regression import distributions
from gpulsq.regression.estimates import Estimates, Names, Robust
from gpulsq.regression.model import Model

if TYPE_CHECKING:
    from gpulsq.regression.predict import Interval
    from gpulsq.regression.rows import Rows
    from gpulsq.regression.summary import Summary


def _statistic(
    dtype: Any = None, per_problem: bool = False, power: int = 0
) -> Callable[[Any], Any]:
    """An attribute that is found when first read, by a function that uses the solver's layout.

    It grows as that `power` of y.
    """

    def decorate(find: Callable[["Fit"], Array]) -> Any:
        @wraps(find)
        def read(self: "Fit") -> Array:
            with self._backend.session():
                values = self._e.in_user_units(find(self), power)
                counts = dtype is int and values.dtype.kind == "i"
                own = np.int64 if counts else None if dtype is int else dtype
                return self._layout.shaped(values, own, per_problem)

        return cached_property(read)

    return decorate


class Fit:
    """Coefficients and their statistics, as arrays on the device of the input.

    Values for each term are (..., d, k), and those for each target (..., k). There is no k for one
    target given as a vector. The leading axes are those of a stack, the groups or the windows.
    What depends only on the rows (`rank`, `nobs`, `df_resid`) has k only if targets have their
    own. A statistic that the data do not determine is NaN.
    """

    def __init__(
        self,
        estimates: Estimates,
        layout: Layout,
        names: Names,
        robust: Robust | None = None,
        use_t: bool | None = None,
        rows: "Rows | None" = None,
    ) -> None:
        self._name(names, "classical" if robust is None else robust.kind, use_t)
        itemsize = layout.dtype.itemsize if rows is None else rows.itemsize
        self._state: Any = Model(estimates, robust, self.use_t, rows, itemsize), layout

    def _name(self, names: Names, cov_type: str, use_t: bool | None) -> None:
        self.terms, self.keys, self._names = list(names.terms), names.keys, names
        self.cov_type = cov_type
        self.use_t = use_t is None or bool(use_t)

    @classmethod
    def _begun(
        cls,
        known: dict[str, Array],
        names: Names,
        cov_type: str,
        use_t: bool | None,
        finish: Callable[[], "Fit"],
    ) -> "Fit":
        """A fit that calls `finish` when anything but the `known` attributes is read."""
        self = cls.__new__(cls)
        self._name(names, cov_type, use_t)
        self.__dict__.update(known, _state=finish)
        return self

    def _or_if_out_of_range(self, refit: Callable[[], "Fit"]) -> "Fit":
        """This fit, or that of `refit`. On a GPU asking is a wait, so it is left until needed."""
        model, backend = self._model, self._backend

        def settle() -> "Fit":
            with backend.session():
                if not model.is_out_of_range():
                    return self
            if backend is not CPU:
                model.need_rows("A target in such units").verify()
            return refit()

        if backend is CPU:
            return self if model.is_one_ordinary_fit() else settle()
        return Fit._begun({"coef": self.coef}, self._names, self.cov_type, self.use_t, settle)

    def _finished(self) -> tuple[Model, Layout]:
        state = self._state
        if callable(state):
            state = self._state = state()._state
        return state

    @property
    def _model(self) -> Model:
        return self._finished()[0]

    @property
    def _layout(self) -> Layout:
        return self._finished()[1]

    @property
    def _e(self) -> Estimates:
        return self._model.estimates

    def __getstate__(self) -> dict[str, Any]:
        """A pickle leaves the rows behind."""
        model, layout = self._finished()
        return self.__dict__ | {"_state": (replace(model, rows=None), layout)}

    def __repr__(self) -> str:
        return f"Fit(coef of shape {self.coef.shape}, cov={self.cov_type!r}; see .summary())"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @property
    def _backend(self) -> Any:
        return self._e.backend

    @cached_property
    def targets(self) -> list[str]:
        return self._names.of_targets(None if self._layout.vectors else self._layout.axes[-1])

    @_statistic(power=1)
    def coef(self) -> Array:
        """The coefficients, with any intercept first; of least norm where they are not unique."""
        return self._e.coef.copy()

    @_statistic(power=1)
    def stderr(self) -> Array:
        return self._model.stderr.copy()

    @_statistic()
    def tvalues(self) -> Array:
        return self._model.tvalues(self._e.coef, self._model.stderr, self._e.whitener)

    @_statistic(np.float64)
    def pvalues(self) -> Array:
        """Two-sided, from Student's t if `use_t` and else from the normal law."""
        t = self._model.tvalues(self._e.coef, self._model.stderr, self._e.whitener)
        return distributions.two_sided(t, self._model.df_t)

    @_statistic(bool, per_problem=True)
    def estimable(self) -> Array:
        """Whether the data identify each term. Those that they do not have NaN for `stderr`."""
        return self._model.identified

    @_statistic(power=2)
    def cov(self) -> Array:
        """The covariance of the coefficients: (..., d, d, k)."""
        return self._model.covariance()

    @_statistic(bool)
    def ok(self) -> Array:
        return ~self._backend.xp.isnan(self._e.rss)

    @_statistic(int, per_problem=True)
    def rank(self) -> Array:
        return self._e.rank.copy()

    @_statistic(int, per_problem=True)
    def nobs(self) -> Array:
        """How many rows count: not those dropped, or of weight zero."""
        return self._e.nobs.copy()

    @_statistic(int, per_problem=True)
    def df_resid(self) -> Array:
        return self._e.df_resid.copy()

    @_statistic(int, per_problem=True)
    def df_model(self) -> Array:
        return self._model.df_model.copy()

    @property
    def n_clusters(self) -> Array | None:
        """How many clusters have rows; of two ways, the fewer."""
        clusters = self._model.robust and self._model.robust.clusters
        with self._backend.session():
            return None if clusters is None else self._layout.shaped(clusters, np.int64, True)

    @_statistic(power=2)
    def rss(self) -> Array:
        return self._e.rss.copy()

    @_statistic(power=2)
    def tss(self) -> Array:
        """The total sum of squares: about the mean if the design spans a constant."""
        return self._e.tss.copy()

    @_statistic(power=2)
    def sigma2(self) -> Array:
        """The unbiased estimate of the noise variance, rss / df_resid."""
        return self._e.sigma2.copy()

    @_statistic(power=1)
    def sigma(self) -> Array:
        return self._backend.xp.sqrt(self._e.sigma2)

    def _unexplained(self) -> Array:
        xp = self._backend.xp
        return xp.where(self._e.tss > 0, self._e.rss / self._e.tss, xp.nan)

    @_statistic()
    def r2(self) -> Array:
        return 1 - self._unexplained()

    @_statistic()
    def r2_adj(self) -> Array:
        e = self._e
        return 1 - self._unexplained() * ((e.nobs - 1.0 * e.has_constant) / e.usable_df)[:, None]

    @_statistic()
    def fvalue(self) -> Array:
        """F for the hypothesis that only a constant matters, under the chosen covariance."""
        return self._model.fvalue.copy()

    @_statistic(np.float64)
    def f_pvalue(self) -> Array:
        model = self._model
        return distributions.f_tail(model.fvalue, model.df_model[:, None], model.df_denom[:, None])

    @_statistic(power=2)
    def train_loss(self) -> Array:
        """rss / nobs, which is also the noise variance of greatest likelihood."""
        return self._e.rss / self._e.nobs[:, None]

    def _loglik(self) -> Array:
        e, xp = self._e, self._backend.xp
        nobs = xp.where(xp.isnan(e.usable_df), xp.nan, e.nobs)[:, None]
        log_variance = xp.log(2 * math.pi * e.rss / nobs)
        if e.units is not None:
            log_variance -= 2 * xp.log(e.units)
        return (e.log_weights[:, None] - nobs * (log_variance + 1)) / 2

    @_statistic()
    def loglik(self) -> Array:
        """The Gaussian log-likelihood at its maximum."""
        return self._loglik()

    @_statistic()
    def aic(self) -> Array:
        return 2 * self._e.parameters[:, None] - 2 * self._loglik()

    @_statistic()
    def bic(self) -> Array:
        cost = self._backend.xp.log(1.0 * self._e.nobs) * self._e.parameters
        return cost[:, None] - 2 * self._loglik()

    @_statistic(power=2)
    def loo_risk(self) -> Array:
        """The mean weighted squared error in predicting each row from all the others."""
        return self._model.need_rows("loo_risk").loo_risk()

    def _like_y(self, what: str) -> Array:
        rows, units = self._model.need_rows(what), self._e.units
        if units is None:
            return rows.per_row(what)
        with self._backend.session():
            units = self._layout.shaped(units[:, None], np.float64)
            units = units if rows.spans is None else units[0]  # groups and windows share theirs
            return (rows.per_row(what) / units).astype(self._layout.dtype)

    @cached_property
    def fitted(self) -> Array:
        """X coef, shaped like y. Each row takes its own group, or the window that ends at it."""
        return self._like_y("fitted")

    @cached_property
    def resid(self) -> Array:
        """y - fitted, not weighted; NaN in the rows that do not count."""
        return self._like_y("resid")

    @cached_property
    def leverage(self) -> Array:
        """The diagonal of the hat matrix; NaN in the rows that do not count."""
        return self._model.need_rows("leverage").per_row("leverage")

    def conf_int(self, level: float = 0.95) -> Array:
        """Confidence intervals: the shape of `coef`, and a last axis of (lower, upper)."""
        with self._backend.session():
            margin = distributions.critical_value(level, self._model.df_t) * self._model.stderr
            ends = [self._e.in_user_units(self._e.coef + sign * margin) for sign in (-1, 1)]
            return self._backend.xp.stack([self._layout.shaped(end) for end in ends], axis=-1)

    def t_test(self, contrasts: Any, value: Any = 0.0, level: float = 0.95) -> tests.TTest:
        """Test that each contrast equals `value`.

        A contrast is d numbers, a term's name, or weights by name such as {"a": 1, "b": -1}.
        Give one, or a list or (q, d) matrix of them.
        """
        parsed = tests.parse(contrasts, value, self._names.terms)
        with self._backend.session():
            return tests.t_test(self._model, self._layout, *parsed, level)

    def f_test(self, contrasts: Any, value: Any = 0.0) -> tests.FTest:
        """Test that all the contrasts, given as in `t_test`, equal `value` together."""
        matrix, values, _ = tests.parse(contrasts, value, self._names.terms)
        with self._backend.session():
            return tests.f_test(self._model, self._layout, matrix, values)

    def predict(
        self,
        X: Any,
        *,
        interval: str | None = None,
        level: float = 0.95,
        weights: Any = None,
        groups: Any = None,
    ) -> "Array | Interval":
        """The fitted values (..., rows, k) at new rows X. A frame's columns are matched by name.

        `interval` of "confidence" (for the mean) or "prediction" (for a new observation, of weight
        `weights`) gives (mean, lower, upper). A fit by groups takes each row's label in `groups`;
        without that, every group or window predicts every row. The leading axes of a stack X
        broadcast against those of the fit.
        """
        from gpulsq.regression.predict import predict

        return predict(self._model, self._layout, self._names, X, interval, level, weights, groups)

    def summary(self, level: float = 0.95, max_fits: int = 6) -> "Summary":
        """Tables for a terminal or a notebook: one for each of the first `max_fits` fits."""
        from gpulsq.regression.summary import summarise

        return summarise(self, level, max_fits)

    def to_dict(self, level: float = 0.95) -> dict[str, np.ndarray]:
        """The columns of `to_frame`, as NumPy arrays."""
        from gpulsq.regression.tidy import tidy_columns

        return tidy_columns(self, level)

    def to_frame(self, level: float = 0.95, library: str | None = None) -> Any:
        """A row for each term of each fit, in "pandas" or "polars": by default, that of X."""
        from gpulsq.regression.tidy import tidy_frame

        return tidy_frame(self.to_dict(level), library or self._names.library)

    def plot(self, target: int | str = 0, at: int | tuple[int, ...] = ()) -> Any:
        """A matplotlib figure of residual diagnostics, for one target of a stack's problem `at`."""
        from gpulsq.regression.plots import plot_fit

        return plot_fit(self, target, at)


def parts_of(fit: Fit) -> tuple[Estimates, Layout, Names, Robust | None]:
    """What a fit was made from, for code that makes another of it."""
    return fit._e, fit._layout, fit._names, fit._model.robust
