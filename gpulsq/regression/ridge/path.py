"""Ridge regression with the penalty chosen by cross-validation."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np

from gpulsq.backend.cpu import THREADED_BLAS_ORDER
from gpulsq.backend.devices import backend_of, deliver
from gpulsq.backend.protocol import Array
from gpulsq.errors import ShapeError
from gpulsq.regression.estimates import Names
from gpulsq.regression.inputs import errors_in_terms_of, new_rows, read_inputs
from gpulsq.regression.ridge.data import Regression, penalties, splits
from gpulsq.regression.ridge.fits import Fits


@dataclass(frozen=True, eq=False)
class RidgeFit:
    """What `ridge_cv` found. The arrays lie where X does, and have no axis k if y has none.

    Attributes:
        coef: (d, k). From all the rows, with the chosen penalties.
        intercept: (k,). Zero without one.
        alpha: (k,). The chosen penalties: the first of `alphas` with the least error.
        alphas: (penalties,). Those that were tried, in the order given.
        errors: (penalties, k). The weighted mean squared error over all the held-out rows.
        terms: the names of the rows of `coef`.
        targets: the names of the targets.
    """

    coef: Array
    intercept: Array
    alpha: Array
    alphas: Array
    errors: Array
    _names: Names = field(repr=False)

    @property
    def terms(self) -> list[str]:
        return list(self._names.terms[len(self._names.terms) - len(self.coef) :])

    @property
    def targets(self) -> list[str]:
        return self._names.of_targets(None if self.coef.ndim == 1 else self.coef.shape[1])

    def predict(self, X: Any) -> Array:
        """X @ coef + intercept, on the device where X lies. Frame columns are matched by name."""
        return predict(new_rows(X, self._names, len(self.coef)), self.coef, self.intercept)


def predict(X: Array, coef: Array, intercept: Array) -> Array:
    if X.shape[-1:] != coef.shape[:1]:
        raise ShapeError(f"X has shape {X.shape}, but the fit has {len(coef)} columns.")
    if isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(np.result_type(X, np.float32)), np.nan)
    home, backend = backend_of(coef), backend_of(X)
    with backend.session(THREADED_BLAS_ORDER):  # one product, so the BLAS keeps its threads
        found = X @ deliver(coef, home, X)
        found += intercept if isinstance(intercept, float) else deliver(intercept, home, X)
        return found


def ridge_cv(
    X: Any,
    y: Any,
    alphas: Any,
    *,
    intercept: bool = True,
    cv: Any = None,
    weights: Any = None,
    per_target: bool = True,
    data: Any = None,
    device: str | None = None,
) -> RidgeFit:
    """Minimise sum(weights * (X coef + intercept - y)^2) + alpha * |coef|^2 for the best alpha.

    One factorization of X serves every penalty and target; given folds take one more each.

    Args:
        X: (n, d). Real; tall or wide, of any rank. Frames and formulas are read as in `fit`.
        y: (n,) or (n, k), or names of the frame's columns; or the frame, after a formula.
        alphas: (penalties,). Zero gives the least-squares `coef` of least norm.
        intercept: whether to fit one. It is not penalised.
        cv: None for exact leave-one-out; a number of folds of consecutive rows; (n,) labels of
            each row's fold; or an iterable of (training rows, test rows).
        weights: (n,). They weigh the held-out errors too. A row of weight zero does not exist.
        per_target: whether each target gets its own penalty. If not, all get the one with the
            least mean error.
        data: a frame for X, y, `weights` and the labels of `cv` to name columns of.
        device: as in `solve`.
    """
    tried = penalties(alphas, "alphas")
    labels = None if isinstance(cv, Integral) else cv
    inputs = read_inputs(X, y, data, weights, None, labels, bool(intercept), groups_name="cv")
    with errors_in_terms_of(inputs.names):
        problem = Regression(inputs.X, inputs.y, inputs.weights, inputs.intercept, device)
        cv = cv if labels is None else inputs.groups
        return RidgeFit(*_path(problem, tried, cv, per_target), inputs.names)


def _path(
    problem: Regression, tried: np.ndarray, cv: Any, per_target: bool
) -> tuple[Array, Array, Array, Array, Array]:
    backend, xp = problem.backend, problem.backend.xp
    with backend.session(problem.order):
        alphas = xp.asarray(tried)
        fits = Fits(problem.sample(), tried)
        cv = list(cv) if isinstance(cv, Iterator) else cv
        scores = errors = _errors(fits, cv)
        if rescaled := problem.in_ordinary_units(errors, per_target):
            fits = Fits(rescaled.problem.sample(), tried)
            scores = _errors(fits, cv)
            problem.require_finite(scores)
            errors = scores / rescaled.units / rescaled.units
        if not per_target:
            scores = xp.broadcast_to(scores.sum(axis=1, keepdims=True), scores.shape)
        best = alphas[scores.argmin(axis=0)]
        coef, level = fits.line(best)[:2]
        if rescaled:
            coef, level = rescaled.restored(coef, level)

        def result(values: Array) -> Array:
            return problem.delivered(values[..., 0] if problem.vectors else values)

        return result(coef), result(level), result(best), problem.delivered(alphas), result(errors)


def _errors(fits: Fits, cv: Any) -> Array:
    """(penalties, k), from the fits of all the rows."""
    if cv is None:
        return fits.leave_one_out() / fits.sample.total_weight()
    sums, weight = 0.0, 0.0
    for train, test in splits(fits.sample.problem, cv):
        sums += Fits(train, fits.alphas).held_out(test)
        weight += test.total_weight()
    return sums / weight
