"""The entry point: solve, and gather what the statistics need."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpulsq.backend.devices import backend_of
from gpulsq.backend.protocol import Array, RowSets
from gpulsq.batch import groups as grouped
from gpulsq.batch import stacks, windows
from gpulsq.batch.labels import group_rows_of
from gpulsq.errors import InputError, InputTypeError
from gpulsq.options import Options, solve_options
from gpulsq.problem import Problem
from gpulsq.regression import wide
from gpulsq.regression.clusters import codes_of
from gpulsq.regression.estimates import Estimates, Names, find_constant, first_term
from gpulsq.regression.hac import check_lags
from gpulsq.regression.inputs import Inputs, errors_in_terms_of, read_inputs
from gpulsq.regression.pieces import Spans
from gpulsq.regression.results import Fit
from gpulsq.regression.rows import Rows
from gpulsq.regression.sandwich import covariance_kind
from gpulsq.regression.summaries import require_clusters
from gpulsq.regression.totals import (
    Totals,
    find_totals,
    totals_after,
    totals_from_card,
    totals_from_sums,
    window_totals,
)
from gpulsq.regression.units import target_units
from gpulsq.solvers import small
from gpulsq.solvers.answer import Answer
from gpulsq.solvers.fingerprint import Snapshot
from gpulsq.solvers.on_card import WHOLE_MEMBERS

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
        use_t: take p-values and intervals from Student's t, as is the default. False takes them
            from the normal law, as statsmodels does for robust covariances.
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
    inputs = read_inputs(X, y, data, weights, cluster, groups, bool(intercept), missing=missing)
    plain = kind == "classical" and lags is None and groups is None and window is None
    if plain and (found := _small_fit(inputs, options, use_t, device)):
        return found
    with errors_in_terms_of(inputs.names):
        problem = Problem(*inputs[:3], options, device, intercept=inputs.intercept, inference=True)
        check_lags(lags, kind, problem.rows)
        return _fit(problem, inputs, _Request(kind, lags, use_t, window, min_rows))


class _Request(NamedTuple):
    kind: str
    lags: int | None
    use_t: bool | None
    window: int | str | None
    min_rows: int | None


class _Solved(NamedTuple):
    answer: Answer
    totals: Totals
    names: Names
    spans: Spans | None = None
    ungrouped: Array | None = None  # as in `Rows`
    in_range: bool = False  # whether y's sums of squares are known to be
    sets: RowSets = WHOLE_MEMBERS


def _fit(problem: Problem, inputs: Inputs, request: _Request, rescale: bool = False) -> Fit:
    units, dtype = None, problem.dtype
    with problem.backend.session(problem.order):
        if rescale:
            units = target_units(problem)
            problem = problem.with_targets_times(units)
        clusters = tuple(_cluster_codes(labels, problem) for labels in inputs.clusters)
        # Rounded to single precision, the coefficients would leave their error in every score.
        with problem.solving_in_double():
            solved = _solve(problem, inputs, request)
        estimates, spans = _outline(problem, solved.answer, solved.totals), solved.spans
        if units is not None:
            segments = 1 if spans is None else len(spans.starts)
            owners = problem.backend.xp.arange(len(estimates.coef)) // segments
            estimates = replace(estimates, units=units[owners])
        rows = Rows(problem, estimates, spans, request.kind, request.lags, clusters)
        rows.ungrouped, rows.sets = solved.ungrouped, solved.sets
        robust, errors_stand = (None, False) if request.kind == "classical" else rows.robust()
    layout = replace(problem.layout, dtype=dtype) if rescale else problem.layout
    if spans is not None:
        layout = layout.segmented(len(spans.starts))
    elif clusters:
        with backend_of(problem.inputs["A"]).session():
            require_clusters(robust)

    def finish() -> Fit:
        with problem.backend.session(problem.order):
            at_home = _completed(estimates, solved.totals).moved(rows.home)
        return Fit(at_home, layout, solved.names, robust, request.use_t, rows)

    if rescale:
        return finish()
    if solved.answer.totals is not None:  # on a card, the rest takes more launches than the fit
        known = {"coef": rows.home(estimates.coef)}
        known |= {"stderr": robust.stderr} if robust and errors_stand else {}
        with backend_of(known["coef"]).session():
            known = {name: layout.shaped(values.astype(dtype)) for name, values in known.items()}
        return Fit._begun(known, solved.names, request.kind, request.use_t, finish)
    if solved.in_range:
        return finish()
    return finish()._or_if_out_of_range(lambda: _fit(problem, inputs, request, rescale=True))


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
        with problem.backend.session(), problem.solving_in_double():
            answer = Answer(problem, 1, stderr.shape[1])
            answer.record_solved(slice(0, 1), slice(0, stderr.shape[1]), solved)
            answer.record_solved_factor(slice(0, 1), solved)
            totals = totals_after(problem, answer)
            estimates = _completed(_outline(problem, answer, totals), totals)
        rows = Rows(problem, estimates, None, "classical", None, (), snapshot.unchanged)
        whole = Fit(estimates, problem.layout, names, None, use_t, rows)
        whole._model.stderr = stderr[None]
        return whole

    coef, errors = (solved.x[0, :, 0], stderr[:, 0]) if y.ndim == 1 else (solved.x[0], stderr)
    if X.dtype == y.dtype == np.float32:
        with np.errstate(over="ignore"):
            known = {"coef": coef.astype(X.dtype), "stderr": errors.astype(X.dtype)}
    else:
        known = {"coef": coef.copy(), "stderr": errors.copy()}
    return Fit._begun(known, names, "classical", use_t, finish)


def _solve(problem: Problem, inputs: Inputs, request: _Request) -> _Solved:
    xp, names, window = problem.backend.xp, inputs.names, request.window
    if inputs.groups is not None:
        grouping, ungrouped = group_rows_of(problem, inputs.groups, "groups")
        answer = grouped.find_answer(problem, grouping)
        spans = Spans(grouping.order, grouping.edges[:-1], grouping.edges[1:])
        names = names._replace(keys=grouping.keys)
        totals = totals_from_card(answer) or find_totals(problem, spans)
        return _Solved(answer, totals, names, spans, ungrouped, sets=grouping.sets)
    if window is not None:
        answer = windows.find_answer(problem, window, request.min_rows)
        span, _ = windows.checked(window, request.min_rows, problem)
        stops = xp.arange(1, problem.rows + 1)
        spans = Spans(None, xp.maximum(stops - span, 0), stops)
        totals = totals_from_card(answer) or window_totals(problem, span)
        sets = RowSets(window=span, longest=span)
        return _Solved(answer, totals, names._replace(rolling=True), spans, sets=sets)
    answer = wide.find_answer(problem) or stacks.find_answer(problem)
    if known := totals_from_card(answer) or totals_from_sums(problem, answer):
        return _Solved(answer, known, names, in_range=True)
    return _Solved(answer, find_totals(problem, None), names)


def _completed(outline: Estimates, totals: Totals) -> Estimates:
    backend, (members, columns, _) = outline.backend, outline.coef.shape
    if outline.intercept or outline.ridge:
        constant = first_term(backend, members, columns, outline.intercept)
    else:
        constant = find_constant(outline.whitener, totals.column_sums, totals.weight[:, 0])
    return replace(
        outline, tss=totals.tss((constant != 0).any(axis=1), backend.xp), constant=constant
    )


def _outline(problem: Problem, answer: Answer, totals: Totals) -> Estimates:
    """Without `tss` and `constant`, which no pass over the rows needs."""
    xp = problem.backend.xp
    return Estimates(
        coef=answer.x.astype(xp.float64, copy=False),
        whitener=answer.whitener,
        null=answer.null,
        rank=answer.rank,
        rss=answer.rss,
        tss=None,
        nobs=totals.count[:, 0].astype(xp.int64, copy=False),
        log_weights=totals.log_weights[:, 0],
        constant=None,
        intercept=problem.intercept,
        ridge=problem.options.ridge,
    )


def _cluster_codes(labels: Any, problem: Problem) -> Array:
    """A small integer for each row, the same within each cluster."""
    if type(labels) is np.ndarray and labels.dtype.kind == "i" and problem.backend.xp is np:
        fits = labels.shape == (problem.rows,) and problem.rows > 0
        if fits and labels.min() >= 0 and labels.max() < problem.rows // 64:
            return labels.astype(np.int64)  # they are such already, which saves a sort
    return codes_of(group_rows_of(problem, labels, "cluster")[0], problem.backend)
