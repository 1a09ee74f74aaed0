"""scikit-learn's LinearRegression, Ridge and RidgeCV, on gpulsq's solvers.

The parameters and attributes are scikit-learn's. Each estimator adds `device`, as in
`gpulsq.solve`. Those that tune scikit-learn's own solvers are accepted and have no effect.
"""

from numbers import Real
from typing import Any, Self

import numpy as np

try:
    from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
    from sklearn.metrics import check_scoring, r2_score
    from sklearn.model_selection import check_cv
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data
except ModuleNotFoundError as error:
    raise ImportError(
        "gpulsq.sklearn needs scikit-learn. Install it, or gpulsq's extra [sklearn]."
    ) from error

from gpulsq.backend.devices import as_array, backend_of, deliver
from gpulsq.backend.protocol import Array
from gpulsq.errors import InputError, InputTypeError, NonFiniteError
from gpulsq.inputs import frames
from gpulsq.regression.arrays import on_host
from gpulsq.regression.ridge import fixed
from gpulsq.regression.ridge.data import Regression, penalties
from gpulsq.regression.ridge.line import Line, Singular
from gpulsq.regression.ridge.path import predict
from gpulsq.regression.ridge.search import Search
from gpulsq.result import Method

__all__ = ["LinearRegression", "Ridge", "RidgeCV"]

SOLVERS = ("auto", "svd", "cholesky", "lsqr", "sparse_cg", "sag", "saga", "lbfgs")
FACTORIZATIONS: dict[int, str] = {
    way: way.name.lower().replace("normal", "cholesky") for way in Method
}


def _numbers(value: Any, name: str) -> Array:
    """An array, with scikit-learn's conversions and messages but none of its passes."""
    ready = frames.plain(value)
    if ready and ready.values.size and ready.values.ndim in (2, 2 if name == "X" else 1):
        return ready.values
    if hasattr(value, "toarray"):
        raise InputTypeError(
            f"{name} is sparse, and gpulsq needs dense data. Pass {name}.toarray()."
        )
    if isinstance(value, np.ma.MaskedArray):
        return value  # check_array would uncover the masked entries
    if hasattr(value, "__dlpack_device__") or hasattr(value, "__cuda_array_interface__"):
        value = as_array(value)
        if not isinstance(value, np.ndarray):
            return value
    # Integers stay as they are: the solver converts them a tile at a time.
    numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biu"
    dtype = None if numeric else (np.float64, np.float32)
    checks = {"ensure_all_finite": False, "ensure_2d": name == "X"}
    return check_array(value, dtype=dtype, input_name=name, **checks)


class _Linear(MultiOutputMixin, RegressorMixin, BaseEstimator):
    fit_intercept: bool
    device: str | None
    coef_: Array
    intercept_: Array

    def _inputs(self, X: Any, y: Any, weights: Any) -> tuple[Array, Array, Array | None]:
        if getattr(self, "positive", False):
            raise InputError(
                "positive=True is not supported: gpulsq solves without constraints. Use "
                f"sklearn.linear_model.{type(self).__name__} for that."
            )
        if not isinstance(self.fit_intercept, (bool, np.bool_)):
            raise InputError(f"fit_intercept={self.fit_intercept!r} must be True or False.")
        array = _numbers(X, "X")
        self._note_features(X, array, y)
        y = _beside(array, _numbers(y, "y"))
        if weights is None:
            return array, y, None
        if isinstance(weights, Real):
            weights = np.full(len(array), float(weights))
        return array, y, _beside(array, _numbers(weights, "sample_weight"))

    def _note_features(self, X: Any, array: Array, y: Any) -> None:
        """`validate_data` takes longer than a small fit, so it gets only the unusual cases."""
        columns = getattr(X, "columns", None)
        names = None if columns is None else np.array(columns, object)
        if y is None or array.ndim != 2 or (names is not None and set(map(type, names)) != {str}):
            validate_data(self, array if names is None else X, y, skip_check_array=True)
            return
        self.n_features_in_ = array.shape[1]
        if names is None:
            self.__dict__.pop("feature_names_in_", None)
        else:
            self.feature_names_in_ = names

    def _fit_line(self, X: Array, y: Array, weights: Array, alphas: Any) -> Line:
        """With one penalty as a float, or several in an array. The line lies where X does."""
        intercept, targets = bool(self.fit_intercept), 1 if y.ndim < 2 else y.shape[1]
        if not isinstance(alphas, float):
            if len(alphas) not in (1, targets):
                raise InputError(f"alpha has {len(alphas)} penalties, but y has {targets} targets.")
            alphas = float(alphas[0]) if (alphas == alphas[0]).all() else alphas
        shared = isinstance(alphas, float)
        line = fixed.of_small(X, y, weights, intercept, alphas, self.device) if shared else None
        if line is None:
            problem = Regression(X, y, weights, intercept, self.device, alphas if shared else 0.0)
            with problem.backend.session(problem.order):
                line = fixed.of_problem(problem, np.atleast_1d(alphas)).moved(problem.delivered)
        self._keep(X, y, line.coef, line.intercept)
        return line

    def _keep(self, X: Array, y: Array, coef: Array, intercept: Array | None) -> None:
        """From (d, k) and (k,), where X lies."""
        flat = y.ndim == 1 or (y.shape[1] == 1 and not isinstance(self, LinearRegression))
        dtype = X.dtype if X.dtype == np.float32 else np.dtype(float)
        if coef.dtype != dtype:
            on_cpu = isinstance(X, np.ndarray)  # where a session would cost more than the fit
            with np.errstate(over="ignore") if on_cpu else backend_of(X).session():
                coef = coef.astype(dtype)
                intercept = None if intercept is None else intercept.astype(dtype)
        self.coef_ = coef[:, 0] if flat else coef.T
        if intercept is None or not self.fit_intercept:
            self.intercept_ = 0.0
        else:
            self.intercept_ = intercept[0] if y.ndim == 1 else intercept

    def predict(self, X: Any) -> Array:
        """X @ coef_.T + intercept_, on the device where X lies."""
        check_is_fitted(self)
        array = _numbers(X, "X")
        validate_data(
            self, X if hasattr(X, "columns") else array, reset=False, skip_check_array=True
        )
        found, backend = predict(array, self.coef_.T, self.intercept_), backend_of(array)
        with backend.session():
            # A NaN or an infinity in X shows in its row's predictions, which are fewer to check.
            if not backend.xp.isfinite(found[:, :1] if found.ndim == 2 else found).all():
                raise NonFiniteError("X holds a NaN or an infinity, or a prediction overflows.")
        return found

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R^2, averaged over the targets."""
        weights = None if sample_weight is None else on_host(sample_weight)
        return r2_score(on_host(y), on_host(self.predict(X)), sample_weight=weights)


def _beside(X: Array, array: Array) -> Array:
    """As in scikit-learn, y and the weights follow X to its device."""
    if type(array) is type(X) is np.ndarray or backend_of(array) is backend_of(X):
        return array
    return deliver(array, backend_of(array), X)


class LinearRegression(_Linear):
    """Ordinary least squares. Where X is rank-deficient, `coef_` has the least norm.

    Attributes:
        coef_: (d,) or (k, d).
        intercept_: a number, or (k,).
        rank_, singular_: those of the centred, weighted X, by the rank rule of `gpulsq.solve`.
    """

    def __init__(
        self,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        tol: float = 1e-6,
        n_jobs: int | None = None,
        positive: bool = False,
        device: str | None = None,
    ) -> None:
        self.fit_intercept, self.copy_X, self.tol = fit_intercept, copy_X, tol
        self.n_jobs, self.positive, self.device = n_jobs, positive, device

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """X is (n, d), y is (n,) or (n, k), and sample_weight is (n,)."""
        X, y, weights = self._inputs(X, y, sample_weight)
        singular = self._fit_line(X, y, weights, 0.0).singular
        assert singular is not None
        self.rank_, self._singular, self._order = singular.rank, singular, min(X.shape)
        return self

    @property
    def singular_(self) -> Array:
        """Found when first read."""
        backend = backend_of(self._singular.source)
        with backend.session(self._order):
            self._singular = Singular(self.rank_, self._singular.values())
            padded = backend.xp.zeros(self._order, self.coef_.dtype)
            padded[: self.rank_] = self._singular.source
        return padded

    def __getstate__(self) -> Any:
        hasattr(self, "singular_")  # so that a pickle holds d values, and not their d x d source
        return super().__getstate__()


class Ridge(_Linear):
    """Least squares plus alpha * |coef_|^2. `alpha` is one penalty, or one for each target.

    Attributes:
        coef_, intercept_: as in `LinearRegression`.
        solver_: the factorization that ran: "cholesky", "qr" or "svd".
        n_iter_: (k,). Ones, since the solvers are direct.
    """

    def __init__(
        self,
        alpha: Any = 1.0,
        *,
        fit_intercept: bool = True,
        copy_X: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        solver: str = "auto",
        positive: bool = False,
        random_state: Any = None,
        device: str | None = None,
    ) -> None:
        self.alpha, self.fit_intercept, self.copy_X = alpha, fit_intercept, copy_X
        self.max_iter, self.tol, self.solver = max_iter, tol, solver
        self.positive, self.random_state, self.device = positive, random_state, device

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """X is (n, d), y is (n,) or (n, k), and sample_weight is (n,)."""
        if self.solver not in SOLVERS:
            raise InputError(f"solver={self.solver!r} is not known. Use one of {SOLVERS}.")
        plain = type(self.alpha) is float and 0 <= self.alpha < np.inf
        alphas = self.alpha if plain else penalties(self.alpha, "alpha")
        line = self._fit_line(*self._inputs(X, y, sample_weight), alphas)
        self.solver_, self.n_iter_ = FACTORIZATIONS[line.method], np.empty(line.coef.shape[1], int)
        self.n_iter_.fill(1)
        return self


class RidgeCV(_Linear):
    """Ridge with the best of `alphas`, by exact leave-one-out or by the folds of `cv`.

    Attributes:
        coef_, intercept_: as in `LinearRegression`.
        alpha_, best_score_: numbers, or (k,) with `alpha_per_target`. The default score is minus
            the mean squared error for leave-one-out, and the mean R^2 over given folds.
        cv_results_: with `store_cv_results`, (n, penalties) or (n, k, penalties): the squared
            leave-one-out errors, or the predictions if `scoring` is set.
    """

    def __init__(
        self,
        alphas: Any = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: Any = None,
        cv: Any = None,
        gcv_mode: str | None = None,
        store_cv_results: bool = False,
        alpha_per_target: bool = False,
        device: str | None = None,
    ) -> None:
        self.alphas, self.fit_intercept, self.scoring, self.cv = alphas, fit_intercept, scoring, cv
        self.gcv_mode, self.store_cv_results = gcv_mode, store_cv_results
        self.alpha_per_target, self.device = alpha_per_target, device

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """As for `Ridge`. `groups`, (n,), goes to the splitter `cv`."""
        if self.cv is not None and self.store_cv_results:
            raise InputError("cv!=None and store_cv_results=True are incompatible.")
        tried = penalties(self.alphas, "alphas")
        X, y, weights = self._inputs(X, y, sample_weight)
        problem = Regression(X, y, weights, self.fit_intercept, self.device)
        backend, targets = problem.backend, problem.source.shape[3]
        own = bool(self.alpha_per_target) and targets > 1
        score = None if self.scoring is None else _Score(self, own)
        with backend.session(problem.order):
            search = Search(problem, tried, score)
            if self.cv is None:
                scores, results = search.leave_one_out(self.store_cv_results, own)
                if self.store_cv_results:
                    self.cv_results_ = results
            else:
                scores = search.folds(check_cv(self.cv).split(*map(_for_splitter, (X, y)), groups))
            scores = scores if own else scores.mean(axis=1, keepdims=True)
            # A score may be undefined, as R^2 is on a fold of one row.
            best = np.where(np.isnan(scores), -np.inf, scores).argmax(axis=0)
            self._keep(X, y, *map(problem.delivered, search.solve(tried[best])))
        with np.errstate(over="ignore"):
            top = scores[best, np.arange(len(best))] / search.units / search.units
        self.alpha_ = tried[best] if own else float(tried[best[0]])
        self.best_score_ = top if own else float(top[0])
        return self


def _for_splitter(array: Array) -> np.ndarray:
    """A splitter needs only the number of rows of X, and may read a single target."""
    if isinstance(array, np.ndarray) or array.ndim == 1:
        return on_host(array)
    return np.broadcast_to(0.0, array.shape)


class _Identity(RegressorMixin, BaseEstimator):
    """Lets a scorer judge predictions that are already made."""

    def predict(self, predictions: np.ndarray) -> np.ndarray:
        return predictions


class _Score:
    """`RidgeCV.scoring` as a function of held-out predictions: one score, or one a target."""

    def __init__(self, estimator: RidgeCV, per_target: bool) -> None:
        self.scorer, self.per_target = check_scoring(estimator, estimator.scoring), per_target

    def __call__(self, y: np.ndarray, predictions: np.ndarray, weights: Any) -> list[float]:
        options = {} if weights is None else {"sample_weight": weights}
        parts: Any = range(y.shape[1]) if self.per_target or y.shape[1] == 1 else [slice(None)]
        return [self.scorer(_Identity(), predictions[:, at], y[:, at], **options) for at in parts]
