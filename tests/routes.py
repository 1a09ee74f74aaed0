"""Every entry point, as a function of a device and a `Hard` that gives x and any rank."""

import dask
import dask.array as da
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import gpulsq
from gpulsq import cli
from gpulsq.sklearn import LinearRegression, Ridge, RidgeCV
from tests.problems import call, fetch, gaussian, run


def by_solve(device, case, **options):
    found = run(device, gpulsq.solve, case.A, case.b, **keywords(case), **options)
    return found.x, found.rank


def by_svd(device, case):
    return by_solve(device, case, method="svd")


def by_lstsq(device, case):
    x, _, rank, _ = call(device, gpulsq.lstsq, case.A, case.b)
    return x, rank


def by_factor(device, case):
    found = run(device, call(device, gpulsq.factor, case.A, **keywords(case)).solve, case.b)
    return found.x, found.rank


def by_many_targets(device, case):
    found = run(device, gpulsq.solve, case.A, np.tile(case.b[:, None], 12), **keywords(case))
    return found.x[:, -1], found.rank


def by_gaps(device, case):
    B = np.column_stack([np.append(np.nan, case.b[1:]), case.b]).astype(case.dtype)
    found = run(device, gpulsq.solve, case.A, B, missing="drop", **keywords(case))
    return found.x[:, 1], found.rank[1]


def by_stack(device, case):
    A = np.stack([gaussian(case.A.shape, case.A.dtype), case.A])
    found = run(device, gpulsq.solve, A, np.stack([case.b] * 2), **keywords(case))
    return found.x[1], found.rank[1]


def by_group(device, case):
    labels = np.zeros(len(case.A), int)
    found = run(device, gpulsq.solve_groups, case.A, case.b, labels, **keywords(case))
    return found.x[0], found.rank[0]


def by_window(device, case):
    rows = len(case.A)
    options = keywords(case) | {"min_rows": rows if case.weights is None else 30}
    found = run(device, gpulsq.solve_rolling, case.A, case.b, rows, **options)
    return found.x[-1], found.rank[-1]


def by_accumulator(device, case):
    stream = gpulsq.Accumulator()
    for rows in (slice(0, 3), slice(3, None)):
        weights = None if case.weights is None else case.weights[rows]
        call(device, stream.update, case.A[rows], case.b[rows], weights)
    found = stream.solve(ridge=case.ridge)
    return found.x, found.rank


def by_dask(device, case, **options):
    def in_blocks(array):
        if array is None:
            return None
        return da.from_array(device.put(array), 25, name=False, asarray=False)

    A, b, weights = map(in_blocks, (case.A, case.b, case.weights))
    with dask.config.set(scheduler="synchronous"):
        found = gpulsq.solve(A, b, weights=weights, ridge=case.ridge, **options)
    return found.x, found.rank


def by_fit(device, case, intercept=False):
    X = case.A[:, int(intercept) :]
    found = call(device, gpulsq.fit, X, case.b, intercept=intercept, **keywords(case))
    return found.coef, found.rank


def by_ridge_cv(device, case, intercept=False):
    X, options = case.A[:, int(intercept) :], {"weights": case.weights, "intercept": intercept}
    found = call(device, gpulsq.ridge_cv, X, case.b, [case.ridge], cv=2, **options)
    return joined(device, found.intercept, found.coef, intercept), None


def by_estimator(device, case, intercept=False):
    model = Ridge(case.ridge) if case.ridge else LinearRegression()
    model.set_params(fit_intercept=intercept)
    call(device, model.fit, case.A[:, int(intercept) :], case.b, case.weights)
    rank = None if case.ridge else model.rank_ + intercept
    return joined(device, model.intercept_, model.coef_, intercept), rank


def by_ridge_cv_estimator(device, case, intercept=False):
    model = RidgeCV(
        [case.ridge], fit_intercept=intercept, cv=[(np.arange(1, len(case.A)), [0, -1])]
    )
    call(device, model.fit, case.A[:, int(intercept) :], case.b, case.weights)
    return joined(device, model.intercept_, model.coef_, intercept), None


def by_command_solve(device, case):
    options = ["--ridge", repr(case.ridge), "--device", "cuda" if device.name == "cuda" else "cpu"]
    np.save("A.npy", case.A)
    np.save("b.npy", case.b)
    if case.weights is not None:
        np.save("weights.npy", case.weights)
        options += ["--weights", "weights.npy"]
    assert cli.main(["solve", "A.npy", "b.npy", "-o", "x.npy", *options]) == 0
    return np.load("x.npy"), None


def by_command_fit(device, case, intercept=False):
    options = ["--ridge", repr(case.ridge), "--device", "cuda" if device.name == "cuda" else "cpu"]
    options += [] if intercept else ["--no-intercept"]
    columns = {f"x{j}": column for j, column in enumerate(case.A.T[int(intercept) :])}
    if case.weights is not None:
        columns["w"] = case.weights
        options += ["--weights", "w"]
    pq.write_table(pa.table(columns | {"y": case.b}), "data.parquet")
    assert cli.main(["fit", "data.parquet", "-t", "y", "-o", "coef.parquet", *options]) == 0
    return pq.read_table("coef.parquet")["coef"].to_numpy(), None


def keywords(case):
    return {"weights": case.weights, "ridge": case.ridge}


def joined(device, level, coef, intercept):
    coef = fetch(device, coef)
    return np.append(fetch(device, level), coef) if intercept else coef
