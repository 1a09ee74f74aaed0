"""The entry point: solve, and gather what the statistics need."""

from typing import Any

import numpy as np

from gpulsq.backend.protocol import Array
from gpulsq.batch import groups as grouped
from gpulsq.batch import stacks, windows
from gpulsq.batch.labels import group_rows
from gpulsq.errors import InputError, InputTypeError
from gpulsq.options import Options, solve_options
from gpulsq.problem import Problem
from gpulsq.regression.clusters import codes_of
from gpulsq.regression.estimates import Estimates, Names, find_constant, first_term
from gpulsq.regression.fingerprint import Snapshot
from gpulsq.regression.hac import check_lags
from gpulsq.regression.inputs import Inputs, errors_in_terms_of, read_inputs
from gpulsq.regression.pieces import Spans
from gpulsq.regression.results import Fit
from gpulsq.regression.rows import Rows
from gpulsq.regression.sandwich import covariance_kind
from gpulsq.regression.summaries import require_clusters
from gpulsq.regression.totals import Totals, find_totals, totals_after, window_totals
from gpulsq.solvers import small
from gpulsq.solvers.answer import Answer

__all__ = ["Fit", "fit"]


def fit(
    X: Any,
    y: Any = None,
    *,
    intercept: bool = True,
    cov: str = "classical",
    cluster: Any = None,
    weights: Any = None,
    missing: str = "raise",
    ridge: float = 0.0,
    groups: Any = None,
    window: int | str | None = None,
    min_rows: int | None = None,
    lags: int | None = None,
    use_t: bool | None = None,
    data: Any = None,
    method: str = "auto",
    precise: bool = False,
    device: str | None = None,
) -> Fit:
    """Regress y on X, with standard errors, tests and diagnostics.

    Args:
        X: (..., n, d) or (n,), as an array, frame or series; a formula such as "y ~ x + C(g)",
            with the frame as `y` or `data`; or a list of the names of columns of `data`.
        y: (..., n) or (..., n, k), or one name or a list of names of the frame's columns.
        intercept: put a column of ones first. X is not copied for it.
        cov: "classical"; "HC0" to "HC3", for unequal variances; or "HAC", for rows in time order.
        cluster: a label for each row, or two such columns, for errors that are correlated within
            each cluster.
        weights: (..., n), or like y. They multiply squared residuals, and a row of weight zero
            does not exist.
        missing: "raise", "drop" (for each target on its own) or "propagate", as in `solve`.
        ridge: the penalty on the squares of all coefficients but the intercept.
        groups: a label for each row, for one fit to each group. The labels come back as `keys`.
        window: a number of rows, or "expanding", for one fit to the window that ends at each row.
        min_rows: the fewest rows that give a window an answer.
        lags: of "HAC". The default is 4 (n / 100)^(2/9), rounded down.
        use_t: take p-values and intervals from Student's t, not the normal law. As in statsmodels,
            the default is to do so only for the classical covariance.
        data: a frame for the other arguments to name columns of.
        method, precise, device: as in `solve`.

    `weights`, `cluster` and `groups` may name columns of the frame. Where X is that frame, the
    columns that any argument names are not used as features.
    """
    kind = covariance_kind(cov, cluster is not None)
    options = solve_options(method, ridge, missing, None, precise)
    for name, flag in (("intercept", intercept), ("use_t", use_t or False)):
        if not isinstance(flag, (bool, np.bool_)):
            raise InputTypeError(f"{name}={flag!r} must be True or False.")
    if groups is not None and window is not None:
        raise InputError("Pass groups or window, not both.")
    if min_rows is not None and window is None:
        raise InputError("min_rows applies only with window=.")
    inputs = read_inputs(X, y, data, weights, cluster, groups, bool(intercept))
    plain = kind == "classical" and lags is None and groups is None and window is None
    if plain and (found := _small_fit(inputs, options, use_t, device)):
        return found
    with errors_in_terms_of(inputs.names):
        problem = Problem(*inputs[:3], options, device, intercept=inputs.intercept, inference=True)
        check_lags(lags, kind, problem.rows)
        with problem.backend.session(problem.order):
            clusters = tuple(_cluster_codes(labels, problem) for labels in inputs.clusters)
            answer, totals, spans, names = _solve(problem, inputs, window, min_rows)
            estimates = _estimates(problem, answer, totals)
            rows = Rows(problem, estimates, spans, kind, lags, clusters)
            robust = None if kind == "classical" else rows.robust()
            at_home = estimates.moved(rows.home)
    layout = problem.layout
    if spans is not None:
        layout = layout.segmented(len(spans.starts))
    elif clusters:
        with at_home.backend.session():
            require_clusters(robust)
    return Fit(at_home, layout, names, robust, use_t, rows)


def _small_fit(
    inputs: Inputs, options: Options, use_t: bool | None, device: str | None
) -> Fit | None:
    """Here the bookkeeping costs many times the solve, so it waits until it is needed."""
    X, y, weights, _, _, intercept, names = inputs
    given = (X, y) if weights is None else (X, y, weights)
    if options.ridge or options.missing == "drop" or not all(map(Snapshot.suits, given)):
        return None
    solved = small.find(X, y, weights, options, device, intercept, whiten=True) if y.size else None
    if solved is None or solved.spaces is None:
        return None
    (whitener, null), rank, snapshot = solved.spaces, solved.rank.item(), Snapshot(given)
    df = (len(X) if weights is None else np.count_nonzero(weights)) - rank
    if df <= 0 or not rank:
        return None
    stderr = np.sqrt(np.vecdot(whitener, whitener)).T * np.sqrt(solved.rss / df)
    if rank < len(stderr):
        stderr[null[0].any(axis=1)] = np.nan

    def finish() -> Fit:
        X, y, weights = (*snapshot.copies(), None)[:3]
        problem = Problem(X, y, weights, options, "cpu", intercept=intercept, inference=True)
        with problem.backend.session():
            answer = Answer(problem, 1, stderr.shape[1])
            answer.record_solved(slice(0, 1), slice(0, stderr.shape[1]), solved)
            answer.record_solved_factor(slice(0, 1), solved)
            estimates = _estimates(problem, answer, totals_after(problem, answer))
        rows = Rows(problem, estimates, None, "classical", None, (), snapshot.unchanged)
        whole = Fit(estimates, problem.layout, names, None, use_t, rows)
        whole._model.stderr = stderr[None]
        return whole

    coef, errors = (solved.x[0, :, 0], stderr[:, 0]) if y.ndim == 1 else (solved.x[0], stderr)
    if not X.dtype == y.dtype == np.float32:
        return Fit._begun(coef.copy(), errors.copy(), names, use_t, finish)
    with np.errstate(over="ignore"):
        return Fit._begun(coef.astype(X.dtype), errors.astype(X.dtype), names, use_t, finish)


def _solve(
    problem: Problem, inputs: Inputs, window: Any, min_rows: int | None
) -> tuple[Answer, Totals, Spans | None, Names]:
    xp, names = problem.backend.xp, inputs.names
    if inputs.groups is not None:
        grouping = group_rows(inputs.groups, problem.rows, problem.backend, "groups")
        answer = grouped.find_answer(problem, grouping)
        spans = Spans(grouping.order, grouping.edges[:-1], grouping.edges[1:])
        return answer, find_totals(problem, spans), spans, names._replace(keys=grouping.keys)
    if window is not None:
        answer = windows.find_answer(problem, window, min_rows)
        span, _ = windows.checked(window, min_rows, problem)
        stops = xp.arange(1, problem.rows + 1)
        spans = Spans(None, xp.maximum(stops - span, 0), stops)
        return answer, window_totals(problem, span), spans, names._replace(rolling=True)
    answer = stacks.find_answer(problem)
    return answer, totals_after(problem, answer), None, names


def _estimates(problem: Problem, answer: Answer, totals: Totals) -> Estimates:
    backend, xp, ridge = problem.backend, problem.backend.xp, problem.options.ridge
    if problem.intercept or ridge:
        constant = first_term(backend, len(answer.x), problem.columns, problem.intercept)
    else:
        constant = find_constant(answer.whitener, totals.column_sums, totals.weight[:, 0])
    return Estimates(
        coef=answer.x.astype(xp.float64, copy=False),
        whitener=answer.whitener,
        null=answer.null,
        rank=answer.rank,
        rss=answer.rss,
        tss=totals.tss((constant != 0).any(axis=1), xp),
        nobs=totals.count[:, 0].astype(xp.int64),
        log_weights=totals.log_weights[:, 0],
        constant=constant,
        intercept=problem.intercept,
        ridge=ridge,
    )


def _cluster_codes(labels: Any, problem: Problem) -> Array:
    """A small integer for each row, the same within each cluster."""
    if type(labels) is np.ndarray and labels.dtype.kind == "i" and problem.backend.xp is np:
        fits = labels.shape == (problem.rows,) and problem.rows > 0
        if fits and labels.min() >= 0 and labels.max() < problem.rows // 64:
            return labels.astype(np.int64)  # they are such already, which saves a sort
    return codes_of(group_rows(labels, problem.rows, problem.backend, "cluster"), problem.backend)
