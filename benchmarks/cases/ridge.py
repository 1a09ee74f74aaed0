"""The scikit-learn estimators, and ridge paths with the best penalty for each target."""

import importlib
from functools import partial

import numpy as np

from benchmarks import data
from benchmarks.cases.core import TOY, flops
from benchmarks.model import Call, Case, Contender, Data, Target, row_blocks, to_host

ALPHAS = np.logspace(-2, 5, 20)


def _centred(array):
    array = to_host(array).astype(float)
    return array - array.mean(axis=0)


def _centred_blocks(X, y):
    """A function that yields the rows of X and y about their means, in blocks of float64."""
    means = [array.mean(axis=0, dtype=float) for array in (X, y)]
    blocks = row_blocks(len(X), X.shape[1] + y[0].size)
    return lambda: ((X[at] - means[0], y[at] - means[1]) for at in blocks)


def coefficients(X, y, alpha):
    """From the normal equations, which is sound on Gaussian columns."""
    gram, cross = alpha * np.eye(X.shape[1]), 0
    for rows, targets in _centred_blocks(X, y)():
        gram += rows.T @ rows
        cross += rows.T @ targets
    return np.linalg.solve(gram, cross)


def one_target(n, d, *, alpha):
    job = data.tall(n, d)
    return Data(job.A, job.b + 3, coefficients(job.A, job.b, alpha)[None], job.units)


def _svd(X, y):
    """s and V' of the centred X, and a function that yields U and the centred y in blocks."""
    if len(X) < 2 * X.shape[1]:
        u, s, vh = np.linalg.svd(_centred(X), full_matrices=False)
        return s, vh, lambda: [(u, _centred(y))]
    blocks = _centred_blocks(X, y)
    squares, v = np.linalg.eigh(sum(rows.T @ rows for rows, _ in blocks()))
    s = np.sqrt(squares)
    return s, v.T, lambda: ((rows @ v / s, targets) for rows, targets in blocks())


def many_targets(k, n, d, *, dtype="float64", xp=np):
    """Targets from nearly pure signal to nearly pure noise, so that their penalties differ."""
    rng = xp.random.default_rng(0)
    X, y = rng.standard_normal((n, d), dtype=dtype), rng.standard_normal((n, k), dtype=dtype)
    strengths = xp.asarray(np.geomspace(3, 0.3, k) / d**0.5, dtype)
    signal = rng.standard_normal((d, k), dtype=dtype) * strengths
    for at in row_blocks(n, d + k):
        y[at] += X[at] @ signal
    picked = data.evenly(k)

    # The textbook leave-one-out.
    s, vh, blocks = _svd(to_host(X), to_host(y if len(picked) == k else y[:, picked]))
    coordinates = sum(u.T @ sample for u, sample in blocks())
    kept, errors = s**2 / (s**2 + ALPHAS[:, None]), np.zeros((len(ALPHAS), len(picked)))
    for u, sample in blocks():
        for error, share, slack in zip(errors, kept, 1 - 1 / n - kept @ (u * u).T, strict=True):
            error += slack**-2 @ (sample - u @ (share[:, None] * coordinates)) ** 2
    # A near tie may go either way in single precision, so only clear winners are checked.
    best, second = np.sort(errors, axis=0)[:2]
    clear, alphas = second > best * (1 + 1e-4), ALPHAS[np.argmin(errors, axis=0)]
    clear |= ~clear.any() & (second / best == (second / best).max())
    expected = (vh.T @ (coordinates * s[:, None] / (s[:, None] ** 2 + alphas))).T
    return Data(X, y, expected[clear], np.ones(d), lambda x: x[:, picked[clear]].T)


def estimator(library, name, **parameters):
    module = "gpulsq.sklearn" if library == "gpulsq" else "sklearn.linear_model"
    parameters |= {"device": "cpu"} if library == "gpulsq" else {}

    def prepare(job):
        model = getattr(importlib.import_module(module), name)
        return Call(lambda: model(**parameters).fit(job.A, job.b), lambda fit: fit.coef_.T)

    return Contender(library, prepare, "ours" if library == "gpulsq" else "peer")


def _ridge_cv(job):
    from gpulsq.regression.ridge import ridge_cv

    device = "cpu" if isinstance(job.A, np.ndarray) else None
    return Call(lambda: ridge_cv(job.A, job.b, ALPHAS, device=device), lambda fit: fit.coef)


def _himalaya(job):
    """Its ridge path has no leave-one-out, so it takes its default of five folds."""
    from himalaya.backend import set_backend
    from himalaya.ridge import RidgeCV

    set_backend("numpy" if isinstance(job.A, np.ndarray) else "cupy")
    model = partial(RidgeCV, ALPHAS, fit_intercept=True)
    return Call(lambda: model().fit(job.A, job.b), lambda fit: fit)


def _at_its_own_penalties(job):
    """Folds choose other penalties than leave-one-out, so check the fit at those it chose."""
    picked = data.evenly(job.b.shape[1])

    def recovered(fit):
        X, y = _centred(job.A), _centred(job.b[:, picked])
        coef, alphas = to_host(fit.coef_[:, picked]), to_host(fit.best_alphas_)[picked]
        cross = X.T @ y
        return ((X.T @ (X @ coef) + alphas * coef) / np.linalg.norm(cross, axis=0)).T

    cross = _centred(job.A).T @ _centred(job.b[:, picked])
    return Data(job.A, job.b, (cross / np.linalg.norm(cross, axis=0)).T, job.units, recovered)


ours = Contender("gpulsq", _ridge_cv, "ours")
himalaya = Contender("himalaya, 5 folds", _himalaya, "aside", _at_its_own_penalties, "himalaya")


def path_flops(k, n, d):
    """U'y and the coefficients. Mixing can make the penalties' products cheaper than any count."""
    return 2 * min(n, d) * (n * d + (n + d) * k)


CASES = [
    *(
        Case(
            f"{name}.fit, 1,000,000 x 20",
            partial(one_target, alpha=alpha),
            (1_000_000, 20),
            TOY,
            (estimator("gpulsq", name), estimator("scikit-learn", name)),
            flops,
            (Target(speedup),),
        )
        for name, alpha, speedup in [("LinearRegression", 0.0, 6), ("Ridge", 1.0, 2)]
    ),
    Case(
        "ridge_cv 2000 x 300, 5000 targets, 20 penalties",
        many_targets,
        (5000, 2000, 300),
        (200, 60, 8),
        (
            ours,
            estimator("scikit-learn", "RidgeCV", alphas=ALPHAS, alpha_per_target=True),
            himalaya,
        ),
        path_flops,
        (Target(2, ("scikit-learn",)),),
    ),
    Case(
        "ridge_cv 300 x 10,000, 2 targets, 20 penalties",
        many_targets,
        (2, 300, 10_000),
        (20, 30, 200),
        (ours, estimator("scikit-learn", "RidgeCV", alphas=ALPHAS, alpha_per_target=True)),
        path_flops,
    ),
]
