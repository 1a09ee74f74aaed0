"""Random jobs whose exact solutions are known by construction.

Entries lie on a grid on which A x is exact. Rows come in identical pairs with opposite residuals,
and groups, windows and gaps keep the pairs together, so every member has the solution x.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.data import evenly
from benchmarks.model import Data, row_blocks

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
    def nbytes(self):
        return self.elements * np.dtype(self.dtype).itemsize

    @property
    def near_square(self):
        return self.form == "single" and 1 / 2 <= self.n / self.d <= 2

    def scaled(self, factor):
        size = "n" if self.form == "single" else "members"
        return self._replace(**{size: factor * getattr(self, size)})

    @property
    def flops(self):
        """Those of the normal equations, for the floor."""
        n, order = 2 if self.form == "windows" else self.n, min(self.n, self.d)
        return self.members * (n * self.d * (order + 2 * self.k) + order**3 / 3)


def log_uniform(rng, least, most):
    return int(np.exp(rng.uniform(np.log(least), np.log(most + 1))))


def draw(rng, feature, least_bytes, most_bytes):
    """A job for `feature`, with `least_bytes` to about `most_bytes` of input, or a like cost."""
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
        found = found._replace(**dict(feature.fixed))
        # A peer has to build the masked stack that gaps stand for.
        size = 8 * found.elements * (d if feature.form == "gaps" else 1) + 8 * members * d * k
        affordable = size <= most_bytes and found.flops <= 50 * most_bytes
        if affordable and found.nbytes >= least_bytes and n >= feature.least_rows_per_column * d:
            return found


def _design(rng, rows, d, kind, dtype):
    A, blocks = rng.standard_normal((rows, d)), row_blocks(rows, d)
    if kind == "offset":
        A += 10 ** rng.uniform(1, MOST_DECADES[dtype] / 2)
    elif kind == "polynomial":
        terms = min(d, MOST_DEGREE[dtype] + 1)
        for at in blocks:
            A[at, :terms] = np.vander(rng.uniform(0, 1, len(A[at])), terms, increasing=True)
    elif kind == "dummies":
        levels = min(d - 1, 12)
        for level in range(levels):
            A[level::levels, 1 : levels + 1] = np.eye(levels)[level]
    elif kind == "graded":
        spectrum = np.logspace(0, -rng.uniform(1, MOST_DECADES[dtype]), d)
        rotation = np.linalg.qr(rng.standard_normal((d, d)))[0]
        for at in blocks:
            A[at] = (A[at] * spectrum) @ rotation
    if kind in HAS_CONSTANT:
        A[:, 0] = 1
    return A


def _round(values, grid):
    values /= grid
    np.round(values, out=values)
    values *= grid


def _planted(job, rng, rows, k):
    """The distinct rows of A, all of b, and x. With too few rows for pairs, the fit is exact."""
    d, paired = job.d, job.n >= 2 * job.d
    A = _design(rng, rows // 2 if paired else rows, d, job.kind, job.dtype)
    x, blocks = rng.choice([-2.0, -1, 1, 2], (d, k)), row_blocks(len(A), d + k)
    # These make x orthogonal to the null vector, and so the shortest solution.
    if job.kind == "dummies":
        x[0] = x[1 : min(d - 1, 12) + 1].sum(axis=0)
    elif job.kind == "deficient":
        x[-1] = x[0]
    largest = np.abs(x).max(axis=1)
    bound = max((np.abs(A[at]) @ largest).max() for at in blocks) + 16
    grid = 2.0 ** (np.ceil(np.log2(2 * bound)) - np.finfo(job.dtype).nmant)
    _round(A, grid)
    if job.kind == "deficient":
        A[:, -1] = A[:, 0]
    if not paired:
        b = A @ x
        # A is well conditioned, so that this is good to far better than the promise.
        shortest = np.linalg.lstsq(A, b)[0] if job.n < d else x
        return A, b.astype(job.dtype, copy=False), shortest
    residual, b = rng.standard_normal((len(A), k)), np.empty((len(A), 2, k), job.dtype)
    residual *= 10 ** rng.uniform(-3, 0)
    _round(residual, grid)
    for at in blocks:
        fit = A[at] @ x
        b[at, 0], b[at, 1] = fit + residual[at], fit - residual[at]
    return A, b.reshape(rows, k), x


def laid_out(job, folder, shape, rows):
    """An array in the job's type and layout. `rows` gives any slice of its first axis."""
    if job.layout == "memmap":
        A = np.lib.format.open_memmap(Path(folder, "A.npy"), "w+", job.dtype, shape)
    elif job.layout == "strided":
        A = np.zeros((*shape[:-1], 2 * shape[-1]), job.dtype)[..., ::2]
    else:
        A = np.empty(shape, job.dtype, "C" if job.layout == "C" else "F")
    for at in row_blocks(len(A), A[0].size):
        A[at] = rows(at).reshape(A[at].shape)
    if job.layout == "memmap":
        A.flush()  # or the disk would be busy while the contenders are timed
        return np.load(A.filename, mmap_mode="r")
    if job.layout == "frame":
        import pandas

        return pandas.DataFrame(A, columns=[f"x{j}" for j in range(shape[1])], copy=False)
    return A


def build(job, folder):
    """At its peak this holds the inputs and half as many numbers again."""
    rng, (members, n, d, k) = np.random.default_rng(job.seed), job[2:6]
    rows = {"single": n, "gaps": n, "windows": members + n}.get(job.form, members * n)
    rows += rows % 2
    distinct, b, x = _planted(job, rng, rows, members if job.form == "gaps" else k)
    copies, shape, order, options = rows // len(distinct), (rows, d), None, {}
    units = np.sqrt(copies * np.einsum("ij,ij->j", distinct, distinct))
    count = {"single": k, "windows": (rows - n) // 2 + 1}.get(job.form, members)
    picked = evenly(count, SAMPLE)
    if job.form == "stack":
        shape, b = (members, n, d), b.reshape(members, n, k)
    elif job.form == "gaps":
        hidden = rng.random((n // 2, members)) < 0.5
        hidden[: 2 * d] = False
        b[hidden.repeat(2, axis=0)], options = np.nan, {"missing": "drop"}
    elif job.form == "groups":
        order = rng.permutation(rows)
        b, options = b[order], {"groups": order // n}
    elif job.form == "windows":
        options, picked = {"window": n}, 2 * picked + n - 1

    def some_rows(at):
        each = rows // shape[0]
        places = np.arange(at.start * each, at.stop * each) if order is None else order[at]
        return distinct.take(places // copies, axis=0)

    if job.form in ("single", "gaps"):
        expected, sample = x.T[picked], lambda found: np.reshape(found, (d, -1)).T[picked]
    else:
        expected, sample = np.tile(x[:, 0], (len(picked), 1)), lambda found: _first(found[picked])
    b = b[..., 0] if b.shape[-1] == 1 else b
    return Data(laid_out(job, folder, shape, some_rows), b, expected, units, sample, options)


def _first(x):
    return x.reshape(*x.shape[:2], -1)[..., 0]
