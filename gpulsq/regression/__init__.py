"""Regression: least squares with the statistics that analysts read from it.

`fit.fit` takes rows in memory. Code that sees its rows only in passing builds the same `Fit` from
the two parts below. Their arrays are on one device, in float64, and laid out as in
`solvers.answer.Answer`: m members (groups), d terms with any intercept first, and k targets.

From summaries, with no rows:

    from gpulsq.regression.summaries import fit_from_summaries

    result = fit_from_summaries(
        coef=answer.x,             # (m, d, k)
        whitener=answer.whitener,  # (m, d, d)
        null=answer.null,          # (m, d, d)
        rank=answer.rank,          # (m,)
        rss=answer.rss,            # (m, k)
        tss=tss,                   # (m, k): weighted, and about the mean if there is an intercept
        nobs=nobs,                 # (m,): rows of positive weight
        log_weights=log_weights,   # (m,): summed over those rows; leave it out for no weights
        intercept=True,
        terms=["intercept", "x"],
        targets=["y"],
        vectors=True,              # drop the axis of targets from the results
        keys=None,                 # or the m groups' labels, which keeps their axis
    )

`resid`, `fitted`, `leverage`, `loo_risk` and `plot()` of that result raise an `InputError`.

Robust covariances, from a second pass over blocks of any size and in any order:

    from gpulsq.regression.sandwich import sandwich_sums

    sums = sandwich_sums("HC3", X, y, coef, whitener, intercept=True, weights=w, drop=False)
    sums = sums + sandwich_sums("HC3", ...)  # the next block; sums also pickle
    result = fit_from_summaries(..., sandwich=sums)

X is (rows, d - intercept), y is (rows, k) and weights are (rows,). Clusters take "cluster" and
`cluster=(labels,)` or `cluster=(labels, other_labels)`, of any type that sorts. With groups, keep
sums for each from its own rows, `coef[g : g + 1]` and `whitener[g : g + 1]`, and pass them as a
list. `sandwich.covariance_kind` checks a user's `cov` and `cluster`. "HAC" needs the rows in
order, so only `fit` offers it.
"""
