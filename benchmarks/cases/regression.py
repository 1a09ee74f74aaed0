"""Regression with inference. What is checked is the standard errors, or the t values."""

from functools import partial
from operator import attrgetter

import numpy as np

from benchmarks.cases.core import TOY, TOY_TARGETS, flops, flops_of_many
from benchmarks.contenders import contender, namespace
from benchmarks.data import SAMPLE
from benchmarks.model import Call, Case, Contender, Data, Target, to_host

CLUSTERS = 1000


def _with_ones(X, xp):
    return xp.concatenate([xp.ones((len(X), 1)), X], axis=1)


def _textbook_errors(X, y, xp, cov="classical", cluster=None):
    """From the normal equations, which is sound on these well-conditioned designs."""
    A = _with_ones(X, xp)
    (n, d), bread = A.shape, xp.asarray(np.linalg.inv(to_host(A.T @ A)))
    resid = y - A @ (bread @ (A.T @ y))
    if cluster is not None:
        sums = xp.stack([xp.bincount(cluster, weights=A[:, j] * resid) for j in range(d)], axis=1)
        count = len(xp.unique(cluster))
        scores = sums * (count / (count - 1) * (n - 1) / (n - d)) ** 0.5
    elif cov == "HC3":
        scores = A * (resid / (1 - ((A @ bread) * A).sum(axis=1)))[:, None]
    else:
        return xp.sqrt(bread.diagonal() * (resid @ resid) / (n - d))
    return xp.sqrt((bread @ (scores.T @ scores) @ bread).diagonal())


def _textbook_t(X, Y, xp):
    A = _with_ones(X, xp)
    pinv = xp.linalg.pinv(A) if xp is np else xp.asarray(np.linalg.pinv(to_host(A)))
    coef = pinv @ Y
    resid = Y - A @ coef
    variances = (resid * resid).sum(axis=0) / (A.shape[0] - A.shape[1])
    return coef / xp.sqrt((pinv * pinv).sum(axis=1)[:, None] * variances)


def one_target(n, d, cov="classical", xp=np):
    random = xp.random.default_rng(0)
    X = random.standard_normal((n, d))
    y = X @ random.standard_normal(d) + random.standard_normal(n) * (1 + xp.abs(X[:, 0]))
    options = {"cov": cov}
    if cov == "cluster":
        labels = np.random.default_rng(1).integers(min(CLUSTERS, n // 10), size=n)
        options["cluster"] = xp.asarray(labels)
    expected = to_host(_textbook_errors(X, y, xp, **options))
    return Data(X, y, expected[None], np.ones(d + 1), options=options)


def many_targets(k, n, d, xp=np):
    random = xp.random.default_rng(0)
    X, Y = random.standard_normal((n, d)), random.standard_normal((n, k))
    Y += X @ random.standard_normal((d, k))
    step = max(1, k // SAMPLE)
    expected = to_host(_textbook_t(X, Y[:, ::step], xp)).T
    return Data(X, Y, expected, np.ones(d + 1), lambda t: t[:, ::step].T)


def _frame(library, data):
    columns = {f"x{j}": data.A[:, j].copy() for j in range(data.A.shape[1])}
    return __import__(library).DataFrame(columns | {"y": data.b})


def ours(statistic, library=None, name="gpulsq", role="ours"):
    def prepare(data):
        from gpulsq.regression.fit import fit

        inputs = (data.A, data.b) if library is None else (_frame(library, data), "y")
        options = data.options | ({"device": "cpu"} if namespace(data) is np else {})
        return Call(lambda: attrgetter(statistic)(fit(*inputs, **options)))

    return Contender(name, prepare, role)


@contender("statsmodels")
def statsmodels(data):
    from statsmodels.regression.linear_model import OLS

    A, cov = _with_ones(data.A, np), data.options["cov"].replace("classical", "nonrobust")
    keywords = {"groups": data.options["cluster"]} if cov == "cluster" else None
    return Call(lambda: OLS(data.b, A).fit(cov_type=cov, cov_kwds=keywords).bse)


@contender("by hand")
def errors_by_hand(data):
    return Call(lambda: _textbook_errors(data.A, data.b, namespace(data), **data.options))


@contender("pinv(X) @ Y")
def t_by_hand(data):
    return Call(lambda: _textbook_t(data.A, data.b, namespace(data)))


def errors(name, cov, speedup, *contenders):
    contenders = (*(contenders or [ours("stderr")]), statsmodels)
    build, targets = partial(one_target, cov=cov), (Target(speedup, ("statsmodels",)),)
    return Case(f"fit 1,000,000 x 20, {name}", build, MILLION, TOY, contenders, flops, targets)


MILLION = (1_000_000, 20)
T_VALUES = (ours("tvalues"), t_by_hand)

CASES = [
    errors("standard errors", "classical", 30),
    errors("HC3", "HC3", 15),
    errors("1,000 clusters", "cluster", 15),
    Case(
        "fit 1,000,000 x 20, from a frame",
        one_target,
        MILLION,
        TOY,
        (
            ours("stderr", "polars"),
            ours("stderr", "pandas", "gpulsq, pandas", "aside"),
            ours("stderr", None, "gpulsq, arrays", "aside"),
            statsmodels,
        ),
        flops,
        workspace=lambda nbytes: 1.1 * nbytes + 64e6,
    ),
    Case(
        "fit 300 x 20, 100,000 targets, t values",
        many_targets,
        (100_000, 300, 20),
        TOY_TARGETS,
        T_VALUES,
        flops_of_many,
        (Target(2),),
    ),
]
