"""Every way in to gpulsq, each with the libraries that a user would otherwise call."""

import importlib
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import contenders as by
from benchmarks.cases import ridge
from benchmarks.model import Call, Contender
from benchmarks.sweep import draws

FULL_RANK = ("gaussian", "offset", "polynomial", "graded")
STREAMED_ROWS = 100_000


class Feature(NamedTuple):
    name: str
    contenders: Callable  # (draw, folder) -> ours, then the peers
    form: str = "single"
    kinds: tuple[str, ...] = draws.KINDS
    targets: bool = True
    most_columns: int = 3000
    least_rows_per_column: float = 0
    build: Callable = draws.build
    promised: bool = True  # whether promise 1 covers it


def ours(run, x=attrgetter("x")):
    def prepare(data):
        import gpulsq

        return Call(lambda: run(gpulsq, data), x)

    return Contender("gpulsq", prepare, "ours")


def on_arrays(peer):
    """A peer that needs a plain array gets one, untimed."""

    def prepare(data):
        plain = data.A if type(data.A) is np.ndarray else np.array(data.A)
        return peer.prepare(replace(data, A=plain))

    return replace(peer, prepare=prepare)


LAPACK = (by.numpy_lstsq, by.scipy_gelsy, on_arrays(by.torch_gels))


def against_lapack(run, x=attrgetter("x")):
    return lambda job, folder: (ours(run, x), *LAPACK)


def forced(method):
    return against_lapack(lambda lib, data: lib.solve(data.A, data.b, method=method))


def _accumulate(lib, data):
    stream, A = lib.Accumulator(), np.asarray(data.A)
    for first in range(0, len(A), STREAMED_ROWS):
        stream.update(A[first : first + STREAMED_ROWS], data.b[first : first + STREAMED_ROWS])
    return stream.solve()


def _pinv(job, folder):
    def contender(name, load, role="peer"):
        def prepare(data):
            invert = load()
            return Call(lambda: invert(data.A), lambda found: np.asarray(found, float) @ data.b)

        return Contender(name, prepare, role)

    def torch_pinv():
        import torch

        return lambda A: torch.linalg.pinv(torch.from_numpy(np.asarray(A)))

    return (
        contender("gpulsq", lambda: importlib.import_module("gpulsq").pinv, "ours"),
        contender("numpy", lambda: np.linalg.pinv),
        contender("torch", torch_pinv),
    )


@by.contender("torch gelsd")
def _torch_gelsd(data):
    import torch

    A, b = torch.from_numpy(np.array(data.A)), torch.from_numpy(data.b)
    b = b[..., None] if b.ndim < A.ndim else b
    return Call(lambda: torch.linalg.lstsq(A, b, driver="gelsd").solution)


def batched(function, *peers):
    return lambda job, folder: (by.ours(function), *map(on_arrays, peers))


def _fit(job, folder):
    intercept = job.kind not in draws.HAS_CONSTANT

    def run(lib, data):
        found = lib.fit(data.A, data.b, intercept=intercept)
        return found.coef, found.stderr

    def statsmodels(data):
        import statsmodels.api as sm

        def run():
            found = sm.OLS(data.b, sm.add_constant(data.A) if intercept else data.A).fit()
            return found.params, found.bse

        return Call(run, slopes)

    def slopes(found):
        return np.asarray(found[0])[intercept:]

    return ours(run, slopes), Contender("statsmodels", statsmodels)


def estimators(name, **parameters):
    def contenders(job, folder):
        own = {"fit_intercept": name != "LinearRegression" or job.kind not in draws.HAS_CONSTANT}
        return [ridge.estimator(lib, name, **own, **parameters) for lib in ("gpulsq", "sklearn")]

    return contenders


def _with_ridge(job, folder):
    data = draws.build(job, folder)
    X, y = (np.asarray(part, float) for part in (data.A, data.b))
    u, s, vh = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)
    x = (vh.T * (s / (s * s + 1))) @ (u.T @ (y - y.mean(axis=0)))
    return replace(data, expected=data.sample(x))


def _with_penalties(job, folder):
    data = ridge.many_targets(max(job.k, 2), job.n, job.d, dtype=job.dtype)
    return replace(data, A=draws.laid_out(data.A, job.layout, folder))


def _ridge_cv(job, folder):
    return ridge.ours, ridge.estimator("sklearn", "RidgeCV", **PATH)


PATH = {"alphas": ridge.ALPHAS, "alpha_per_target": True}
NUMPY_SCRIPT = "import sys, numpy as n; A, b, x = sys.argv[1:]; "
NUMPY_SCRIPT += "n.save(x, n.linalg.lstsq(n.load(A), n.load(b))[0])"


def _command(job, folder):
    A, b, x = (str(Path(folder, f"command-{name}.npy")) for name in "Abx")

    def contender(name, role, *arguments):
        def prepare(data):
            np.save(A, data.A)
            np.save(b, data.b)
            line = [sys.executable, *arguments]
            return Call(
                lambda: subprocess.run(line, check=True, capture_output=True), lambda _: np.load(x)
            )

        return Contender(name, prepare, role)

    return (
        contender("gpulsq", "ours", "-m", "gpulsq", "solve", A, b, "-o", x),
        contender("numpy script", "peer", "-c", NUMPY_SCRIPT, A, b, x),
    )


TALL = {"least_rows_per_column": 2}
PLAIN = {"kinds": ("gaussian",), "promised": False, "least_rows_per_column": 0.05}
FEATURES = [
    *[Feature("solve", forced("auto"))] * 3,
    Feature("solve normal", forced("normal"), kinds=("gaussian",)),
    Feature("solve qr", forced("qr"), kinds=FULL_RANK),
    Feature("solve svd", forced("svd")),
    Feature("lstsq", against_lapack(lambda lib, data: lib.lstsq(data.A, data.b), itemgetter(0))),
    Feature("factor", against_lapack(lambda lib, data: lib.factor(data.A).solve(data.b))),
    Feature("pinv", _pinv, targets=False, promised=False),
    Feature("Accumulator", against_lapack(_accumulate), promised=False, **TALL),
    Feature("stack", batched("solve", by.torch_gels, _torch_gelsd), "stack"),
    Feature("gaps", batched("solve", by.torch_gels), "gaps", targets=False),
    Feature("groups", batched("solve_groups", by.polars_groups), "groups", targets=False),
    Feature("windows", batched("solve_rolling", by.polars_windows), "windows", targets=False),
    Feature("fit", _fit, targets=False, **TALL),
    Feature("LinearRegression", estimators("LinearRegression"), **TALL),
    Feature("Ridge", estimators("Ridge"), build=_with_ridge, **PLAIN),
    Feature("ridge_cv", _ridge_cv, build=_with_penalties, **PLAIN),
    Feature("RidgeCV", estimators("RidgeCV", **PATH), build=_with_penalties, **PLAIN),
    Feature("command", _command),
]
