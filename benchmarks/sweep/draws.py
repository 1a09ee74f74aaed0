"""Random jobs whose exact solutions are known by construction.

Entries lie on a grid on which A x is exact. Rows come in identical pairs with opposite residuals,
and groups, windows and gaps keep the pairs together, so every member has the solution x.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.model import Data

KINDS = ("gaussian", "offset", "polynomial", "dummies", "graded", "deficient")
HAS_CONSTANT = ("offset", "polynomial", "dummies")
LAYOUTS = ("C", "Fortran", "strided", "memmap", "frame")
MOST_DEGREE = {"float64": 9, "float32": 3}
MOST_DECADES = {"float64": 9, "float32": 3}
SAMPLE = 40


class Draw(NamedTuple):
    feature: str
    form: str  # "single", "stack", "gaps", "groups" or "windows"
    members: int
    n: int  # rows of each member
    d: int
    k: int
    dtype: str
    layout: str
    kind: str
    seed: int

    def __str__(self):
        batch = f"{self.members} of " * (self.members > 1)
        targets = f", {self.k} targets" * (self.k > 1)
        return f"{batch}{self.n} x {self.d}{targets}, {self.kind}, {self.dtype}, {self.layout}"

    @property
    def elements(self):
        rows = self.members + self.n if self.form == "windows" else self.members * self.n
        return rows * (1 if self.form == "gaps" else self.d + self.k)

    @property
    def flops(self):
        """Those of the normal equations, for the floor."""
        n, order = 2 if self.form == "windows" else self.n, min(self.n, self.d)
        return self.members * (n * self.d * (order + 2 * self.k) + order**3 / 3)


def log_uniform(rng, least, most):
    return int(np.exp(rng.uniform(np.log(least), np.log(most + 1))))


def draw(rng, feature, most_bytes):
    """A job for `feature`, with no more than about `most_bytes` of input or a like cost."""
    while True:
        batched = feature.form != "single"
        d = log_uniform(rng, 2, 48 if batched else feature.most_columns)
        n = log_uniform(rng, 4 * d + 8, 5000) if batched else log_uniform(rng, 4, most_bytes // 16)
        many = feature.targets and rng.random() < 0.35
        k = log_uniform(rng, 2, 16 if batched else 200_000) if many else 1
        members = log_uniform(rng, 2, most_bytes // 200) if batched else 1
        dtype = "float32" if rng.random() < 0.25 else "float64"
        kind = "gaussian" if n < 2 * d or feature.form == "gaps" else rng.choice(feature.kinds)
        layout = rng.choice(LAYOUTS[:-1] if feature.form == "stack" else LAYOUTS)
        sizes = (members, n + n % 2, d, k)
        found = Draw(feature.name, feature.form, *sizes, dtype, layout, kind, rng.integers(2**31))
        # A peer has to build the masked stack that gaps stand for.
        size = 8 * found.elements * (d if feature.form == "gaps" else 1) + 8 * members * d * k
        affordable = size <= most_bytes and found.flops <= 50 * most_bytes
        if affordable and n >= feature.least_rows_per_column * d:
            return found


def _design(rng, rows, d, kind, dtype):
    A = rng.standard_normal((rows, d))
    if kind == "offset":
        A += 10 ** rng.uniform(1, MOST_DECADES[dtype] / 2)
    elif kind == "polynomial":
        terms = min(d, MOST_DEGREE[dtype] + 1)
        A[:, :terms] = np.vander(rng.uniform(0, 1, rows), terms, increasing=True)
    elif kind == "dummies":
        levels = min(d - 1, 12)
        A[:, 1 : levels + 1] = np.eye(levels)[np.arange(rows) % levels]
    elif kind == "graded":
        spectrum = np.logspace(0, -rng.uniform(1, MOST_DECADES[dtype]), d)
        A = (A * spectrum) @ np.linalg.qr(rng.standard_normal((d, d)))[0]
    if kind in HAS_CONSTANT:
        A[:, 0] = 1
    return A


def _planted(job, rng, rows, k):
    """A, b and x. Where there are too few rows for pairs, the fit is exact."""
    d, paired = job.d, job.n >= 2 * job.d
    A = _design(rng, rows // 2 if paired else rows, d, job.kind, job.dtype)
    x = rng.choice([-2.0, -1, 1, 2], (d, k))
    # These make x orthogonal to the null vector, and so the shortest solution.
    if job.kind == "dummies":
        x[0] = x[1 : min(d - 1, 12) + 1].sum(axis=0)
    elif job.kind == "deficient":
        x[-1] = x[0]
    bound = (np.abs(A) @ np.abs(x).max(axis=1)).max() + 16
    grid = 2.0 ** (np.ceil(np.log2(2 * bound)) - np.finfo(job.dtype).nmant)
    A = np.round(A / grid) * grid
    if job.kind == "deficient":
        A[:, -1] = A[:, 0]
    b = A @ x
    if paired:
        residual = np.round(rng.standard_normal(b.shape) * 10 ** rng.uniform(-3, 0) / grid) * grid
        A, b = A.repeat(2, axis=0), np.stack([b + residual, b - residual], axis=1).reshape(-1, k)
    elif job.n < d:
        x = np.linalg.lstsq(A, b)[0]  # well conditioned, so good to far better than the promise
    return A.astype(job.dtype), b.astype(job.dtype), x


def laid_out(A, layout, folder):
    if layout == "Fortran":
        return np.asfortranarray(A)
    if layout == "strided":
        return A.repeat(2, axis=-1)[..., ::2]
    if layout == "memmap":
        np.save(Path(folder, "A.npy"), A)
        return np.load(Path(folder, "A.npy"), mmap_mode="r")
    if layout == "frame":
        import pandas

        return pandas.DataFrame(A, columns=[f"x{j}" for j in range(A.shape[1])])
    return A


def build(job, folder):
    rng, (members, n, d, k) = np.random.default_rng(job.seed), job[2:6]
    rows = {"single": n, "gaps": n, "windows": members + n}.get(job.form, members * n)
    rows += rows % 2
    A, b, x = _planted(job, rng, rows, members if job.form == "gaps" else k)
    units, options = np.linalg.norm(A.astype(float), axis=0), {}
    count = {"single": k, "windows": (rows - n) // 2 + 1}.get(job.form, members)
    picked = np.unique(np.linspace(0, count - 1, SAMPLE).astype(int))
    if job.form == "stack":
        A, b = A.reshape(members, n, d), b.reshape(members, n, k)
    elif job.form == "gaps":
        hidden = rng.random((n // 2, members)) < 0.5
        hidden[: 2 * d] = False
        b[hidden.repeat(2, axis=0)], options = np.nan, {"missing": "drop"}
    elif job.form == "groups":
        order = rng.permutation(rows)
        A, b, options = A[order], b[order], {"groups": order // n}
    elif job.form == "windows":
        options, picked = {"window": n}, 2 * picked + n - 1

    if job.form in ("single", "gaps"):
        expected, sample = x.T[picked], lambda found: np.reshape(found, (d, -1)).T[picked]
    else:
        expected, sample = np.tile(x[:, 0], (len(picked), 1)), lambda found: _first(found[picked])
    b = b[..., 0] if b.shape[-1] == 1 else b
    return Data(laid_out(A, job.layout, folder), b, expected, units, sample, options)


def _first(x):
    return x.reshape(*x.shape[:2], -1)[..., 0]
