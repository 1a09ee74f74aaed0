"""A Fit for callers who have reduced their rows themselves. See the package's docstring."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpulsq.backend.devices import backend_of
from gpulsq.backend.protocol import Array
from gpulsq.errors import InputError, ShapeError
from gpulsq.layout import Layout
from gpulsq.regression.estimates import Estimates, Names, Robust, default_terms, first_term
from gpulsq.regression.inference import standard_errors
from gpulsq.regression.results import Fit
from gpulsq.regression.sandwich import SandwichSums


def fit_from_summaries(
    *,
    coef: Array,
    whitener: Array,
    null: Array,
    rank: Array,
    rss: Array,
    tss: Array,
    nobs: Any,
    log_weights: Any = 0.0,
    intercept: bool = True,
    constant: Array | None = None,
    ridge: float = 0.0,
    terms: Sequence[str] | None = None,
    targets: Sequence[str] | None = None,
    features: Sequence[Any] | None = None,
    vectors: bool = False,
    keys: Array | None = None,
    own_rows: bool = False,
    sandwich: SandwichSums | Sequence[SandwichSums] | None = None,
    use_t: bool | None = None,
    dtype: Any = np.float64,
    units: Array | None = None,
) -> Fit:
    """A Fit without rows. The package's docstring has the shapes; the other keywords are:

    constant: `estimates.find_constant`, where a design without `intercept` may span a column of
        ones. `tss` is then about the mean for the members that do.
    features: the columns that `predict` takes from a frame; by default, the named terms.
    own_rows: each member has one target, and member t * groups + g is target t of group g.
    sandwich: sums for all the members, or a list of sums that covers them in order.
    dtype: of the results.
    units: (m, k), if the summaries are those of y times these; the same in every group.
    """
    backend = backend_of(coef)
    xp, (members, columns, k) = backend.xp, coef.shape
    count = 1 if keys is None else len(keys)
    if (k != 1 or members % max(1, count)) if own_rows else members != count:
        raise ShapeError(f"coef has shape {coef.shape}, which does not suit {count} group(s).")
    k = members // max(1, count) if own_rows else k
    member_axes, target_axes = ((0,), ()) if own_rows else ((), (0,))
    layout = Layout((k,), member_axes, target_axes, vectors and k == 1, own_rows, np.dtype(dtype))
    if features is None and terms is not None:
        features = terms[intercept:]
    names = Names(
        default_terms(columns, intercept) if terms is None else tuple(terms),
        None if targets is None else tuple(targets),
        keys,
        None if features is None else tuple(features),
    )
    with backend.session():
        estimates = Estimates(
            coef.astype(xp.float64),
            whitener,
            null,
            rank,
            rss,
            tss,
            xp.asarray(nobs).astype(xp.int64) + xp.zeros(members, xp.int64),
            xp.asarray(log_weights) + xp.zeros(members),
            first_term(backend, members, columns, intercept) if constant is None else constant,
            intercept,
            float(ridge),
            units,
        )
        sums = [sandwich] if isinstance(sandwich, SandwichSums) else sandwich
        robust = _robust(estimates, sums) if sums else None
        if keys is None:
            require_clusters(robust)
    return Fit(estimates, layout if keys is None else layout.segmented(count), names, robust, use_t)


def require_clusters(robust: Robust | None) -> None:
    """A lone fit with one cluster is a mistake. Among many, that one gets NaN."""
    clusters = None if robust is None else robust.clusters
    if clusters is not None and len(clusters) == 1 and clusters[0] == 1:
        raise InputError(
            "All rows are in a single cluster, so the variation between clusters cannot be "
            "estimated. Give labels for two or more, or use cov='HC1'."
        )


def _robust(estimates: Estimates, sums: Sequence[SandwichSums]) -> Robust:
    xp, parts, first = estimates.backend.xp, [], 0
    for some in sums:
        count = len(some.ways[0].parts[0].totals if some.meat is None else some.meat)
        own, first = slice(first, first + count), first + count
        finished = some.finish(
            estimates.whitener[own], estimates.nobs[own], estimates.usable_df[own]
        )
        parts.append((*finished, some.blind))
    if first != len(estimates.coef):
        raise ShapeError(f"The sandwich sums cover {first} of {len(estimates.coef)} members.")
    meat, clusters, blind = (
        None if part[0] is None else xp.concatenate(part) for part in zip(*parts, strict=True)
    )
    stderr = standard_errors(estimates.whitener, meat, blind)
    return Robust(sums[0].kind, stderr, meat, blind, clusters)
