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

    from gpulsq.regression.sandwich import tile_sums

    sums = tile_sums("HC3", tile, coef, whitener)
    sums = sums + tile_sums("HC3", ...)  # the next tile; sums also pickle
    result = fit_from_summaries(..., sandwich=sums)

Tiles are those of `System.tile`. Clusters take "cluster" and one or two arrays of labels, of any
type that sorts. `sandwich.covariance_kind` checks a user's `cov` and `cluster`. "HAC" needs the
rows in order, and has its own sums.
"""
