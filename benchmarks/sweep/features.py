"""Every way in to gpulsq, each with the libraries that a user would otherwise call."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from benchmarks import contenders as by
from benchmarks.cases import ridge
from benchmarks.model import Call, Contender, to_host
from benchmarks.sweep import commands, draws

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
    fixed: tuple[tuple[str, str], ...] = ()  # fields of the draw that are not left to chance
    gpu_peers: tuple[Contender, ...] = ()  # a feature with none is not run on a GPU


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


@by.contender("torch gelsd")
def _torch_gelsd(data):
    import torch

    A, b = torch.from_numpy(np.array(data.A)), torch.from_numpy(data.b)
    vectors = b.ndim < A.ndim
    b = b[..., None] if vectors else b
    return Call(
        lambda: torch.linalg.lstsq(A, b, driver="gelsd").solution,
        lambda x: x[..., 0] if vectors else x,
    )


class Peers(NamedTuple):
    cpu: tuple[Contender, ...]
    gpu: tuple[Contender, ...]


# NumPy's lstsq is gelsd, and CuPy's is an SVD.
BY_SVD = Peers((by.numpy_lstsq, _torch_gelsd), (by.cupy_lstsq,))
BY_QR = Peers((by.scipy_gelsy, on_arrays(by.torch_gels)), (by.torch_gels,))
BY_ANY_METHOD = Peers((by.numpy_lstsq, *BY_QR.cpu), BY_SVD.gpu + BY_QR.gpu)


def against_lapack(name, run, x=attrgetter("x"), peers=BY_ANY_METHOD, **more):
    contenders = (ours(run, x), *peers.cpu)
    return Feature(name, lambda job, folder: contenders, gpu_peers=peers.gpu, **more)


def forced(method):
    return lambda lib, data: lib.solve(data.A, data.b, method=method)


def _accumulate(lib, data):
    stream, A = lib.Accumulator(), data.A.to_numpy() if hasattr(data.A, "to_numpy") else data.A
    for first in range(0, len(A), STREAMED_ROWS):
        stream.update(A[first : first + STREAMED_ROWS], data.b[first : first + STREAMED_ROWS])
    return stream.solve()


def _inverse(name, module, role="peer"):
    def prepare(data):
        library, b = importlib.import_module(module), to_host(data.b).astype(float)
        invert = library.pinv if role == "ours" else library.linalg.pinv
        A = library.from_dlpack(data.A) if module == "torch" else data.A
        return Call(lambda: invert(A), lambda found: to_host(found) @ b)

    return Contender(name, prepare, role)


TORCH_PINV, CUPY_PINV = _inverse("torch", "torch"), _inverse("cupy", "cupy")


def _pinv(job, folder):
    return _inverse("gpulsq", "gpulsq", "ours"), _inverse("numpy", "numpy"), on_arrays(TORCH_PINV)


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
    x = ridge.coefficients(np.asarray(data.A), data.b, alpha=1.0)
    return replace(data, expected=data.sample(x))


def _with_penalties(job, folder):
    data = ridge.many_targets(max(job.k, 2), job.n, job.d, dtype=job.dtype)
    if job.layout == "C":
        return data
    return replace(data, A=draws.laid_out(job, folder, data.A.shape, data.A.__getitem__))


def _ridge_cv(job, folder):
    return ridge.ours, ridge.estimator("sklearn", "RidgeCV", **PATH)


PATH = {"alphas": ridge.ALPHAS, "alpha_per_target": True}
TALL = {"least_rows_per_column": 2}
PLAIN = {"kinds": ("gaussian",), "promised": False, "least_rows_per_column": 0.05}
IN_FILE = {"build": commands.table, "targets": False, "promised": False, **TALL}
TORCH_ON_GPU = {"gpu_peers": (by.torch_gels,)}
# A draw's number names its feature by place, so nothing here may move: add to LATER_FEATURES.
FEATURES = [
    *[against_lapack("solve", forced("auto"))] * 3,
    against_lapack("solve normal", forced("normal"), kinds=("gaussian",)),
    against_lapack("solve qr", forced("qr"), peers=BY_QR, kinds=FULL_RANK),
    against_lapack("solve svd", forced("svd"), peers=BY_SVD),
    against_lapack("lstsq", lambda lib, data: lib.lstsq(data.A, data.b), itemgetter(0)),
    against_lapack("factor", lambda lib, data: lib.factor(data.A).solve(data.b)),
    Feature("pinv", _pinv, targets=False, promised=False, gpu_peers=(CUPY_PINV, TORCH_PINV)),
    against_lapack("Accumulator", _accumulate, promised=False, **TALL),
    Feature("stack", batched("solve", by.torch_gels, _torch_gelsd), "stack", **TORCH_ON_GPU),
    Feature("gaps", batched("solve", by.torch_gels), "gaps", targets=False, **TORCH_ON_GPU),
    Feature("groups", batched("solve_groups", by.polars_groups), "groups", targets=False),
    Feature("windows", batched("solve_rolling", by.polars_windows), "windows", targets=False),
    Feature("fit", _fit, targets=False, **TALL),
    Feature("LinearRegression", estimators("LinearRegression"), **TALL),
    Feature("Ridge", estimators("Ridge"), build=_with_ridge, **PLAIN),
    Feature("ridge_cv", _ridge_cv, build=_with_penalties, **PLAIN),
    Feature("RidgeCV", estimators("RidgeCV", **PATH), build=_with_penalties, **PLAIN),
    Feature("command", commands.solve, build=commands.arrays),
]
# Text has no single precision.
LATER_FEATURES = [
    Feature(
        "command fit", commands.fit, fixed=(("layout", "csv"), ("dtype", "float64")), **IN_FILE
    ),
    Feature("command fit", commands.fit, fixed=(("layout", "parquet"),), **IN_FILE),
]
LATER_NUMBERS = 100_000


def numbers(count):
    """0 to `count`, and after each round of FEATURES a draw of each later one: 100000, 200000..."""
    for number in range(count):
        yield number
        finished, left = divmod(number + 1, len(FEATURES))
        if not left:
            yield from (
                LATER_NUMBERS * (at + 1) + finished - 1 for at in range(len(LATER_FEATURES))
            )


def feature_of(number):
    later = number // LATER_NUMBERS
    return LATER_FEATURES[later - 1] if later else FEATURES[number % len(FEATURES)]
