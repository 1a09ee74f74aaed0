"""The SVD of the centred, weighted design, U diag(s) V', which serves every penalty.

A ridge fit keeps the share s^2 / (s^2 + alpha) of each coordinate of U'y. The intercept is one
more direction, with s infinite.
"""

from dataclasses import dataclass
from operator import add

import numpy as np

from gpulsq.backend.protocol import Array, Backend
from gpulsq.operand import cut, length
from gpulsq.regression.ridge.data import Sample
from gpulsq.regression.ridge.svd import RESOLVED_SHARE
from gpulsq.result import Method
from gpulsq.solvers.svd import rank_floor
from gpulsq.solvers.system import System, largest_tile
from gpulsq.thresholds import SINGLE_FIT_GAIN_LIMIT

# Numbers in one block of the workspace, where the back end's tiles are smaller: a matmul needs
# about this many to run at full rate against a large U.
LEAST_BLOCK = 1 << 21
LEAST_TARGETS = 32
LEAST_TILE_ROWS = 512
# A low rank counts as this, or as this many for each of few rows, to keep residuals in cache.
LEAST_DEPTH, DEPTH_PER_ROW = 1024, 8
# Rounding the coefficients moves the fit by eps times the root of the gain: here by 1e-4 of y.
SOUND_GAIN_LIMIT = 1e24


def block_elements(backend: Backend) -> int:
    return max(LEAST_BLOCK, backend.tile_elements)


def tile_elements(backend: Backend) -> int:
    """A tile here takes many short calls, and on smaller ones the threads wait for each other."""
    return largest_tile(backend) // 4


def row_runs(sample: Sample, targets: int = 0) -> list[slice]:
    """Tiles that fit in the cache, if that leaves them tall enough to repay a d x d result."""
    columns = sample.shape[2]
    fitting = tile_elements(sample.backend) // 2 // (columns + targets)
    return cut(sample.count, max(fitting, LEAST_TILE_ROWS, 4 * columns))


@dataclass
class Spectrum:
    """For one sample, with r directions. A is X - origin, after any column of ones."""

    sample: Sample
    values: Array  # (r,): s
    directions: Array  # (columns, r): takes the rows of A to those of U
    origin: Array | None  # (d,): exact to subtract, unlike the mean
    left: Array | None = None  # (n, r): U, where it is stored
    polish: Array | None = None  # (r, r): makes U orthonormal where X is ill-conditioned
    outside: Array | None = None  # (n, n - r): the rest of the basis, for a wide design
    rotation: Array | None = None  # (r, r): a second factor of `directions`, not multiplied out
    known: Array | None = None  # (r, k): U'y, where it is stored
    method: Method = Method.SVD
    norms: Array | None = None  # (columns,): of the design, unless it is known to be benign
    extreme: bool = False  # whether the squares of those leave the range

    def suits(self, alphas: np.ndarray) -> list[bool]:
        """For which penalties it is sound: rounding its coefficients leaves the fit as it is."""
        if self.norms is None:
            return [True] * len(alphas)
        backend = self.sample.backend
        gains = backend.squares((self.directions * self.norms[:, None])[None])[0]
        gain = gains @ self.kept(backend.xp.asarray(alphas)) ** 2
        single = self.sample.problem.real_dtype == np.float32
        return (gain <= (SINGLE_FIT_GAIN_LIMIT if single else SOUND_GAIN_LIMIT)).tolist()

    def target_runs(self, width: int = 1) -> list[slice]:
        """Runs of targets whose coordinates, `width` times over, fill a block."""
        _, rows, columns, targets = self.sample.shape
        rank = max(1, len(self.values))
        depth = max(rank, min(LEAST_DEPTH, DEPTH_PER_ROW * rows))
        most = block_elements(self.sample.backend) // max(depth * width, columns)
        # Rebuilding U must cost less than using it.
        return cut(targets, max(most, LEAST_TARGETS, (self.left is None) * 4 * rank // width))

    def along(self, sample: Sample, rows: slice) -> Array:
        """Weighted rows of any sample, in the coordinates of U."""
        found = (self.directions.T @ sample.design(rows, self.origin).T).T
        return found if self.rotation is None else found @ self.rotation

    def basis(self, rows: slice) -> Array:
        """Rows of U."""
        if self.left is not None:
            return self.left[rows]
        rough = self.along(self.sample, rows)
        return rough if self.polish is None else rough @ self.polish

    def basis_at(self, rows: Array) -> Array:
        """The same for a few rows, by their positions."""
        if self.left is not None:
            return self.left[rows]
        rough = self.along(self.sample.subset(rows), slice(0, len(rows)))
        return rough if self.polish is None else rough @ self.polish

    def coordinates(self, targets: slice) -> Array:
        """U'(y - its origin): (r, targets)."""
        if self.known is not None:
            return self.known[:, targets]
        sample, levels = self.sample, self.sample.levels(targets)
        # X'y first is cheaper, but could leave the range if X is in extreme units.
        plain = self.left is None and self.polish is None and not self.extreme

        def work(rows: slice) -> Array:
            basis = sample.design(rows, self.origin) if plain else self.basis(rows)
            return sample.backend.inner(basis[None], sample.targets(rows, targets, levels)[None])[0]

        # The polish corrects U as it was rounded, so the tiles must be the same ones.
        runs = row_runs(sample, 0 if self.polish is not None else length(targets))
        found = sample.backend.fold(work, runs, add)
        return self.directions.T @ found if plain else found

    def keep_coordinates(self) -> None:
        """For a spectrum that serves more than once, if they are of bounded size."""
        backend, targets = self.sample.backend, self.sample.shape[3]
        if self.known is None and len(self.values) * targets <= block_elements(backend):
            parts = backend.each(self.coordinates, self.target_runs())
            self.known = parts[0] if len(parts) == 1 else backend.xp.concatenate(parts, axis=1)

    def kept(self, alphas: Array) -> Array:
        """The share of each coordinate that each penalty keeps: (r, penalties)."""
        ratios = self.sample.backend.xp.sqrt(alphas) / self.values[:, None]
        return 1 / (1 + ratios * ratios)

    def solve(self, alphas: Array) -> tuple[Array, Array]:
        """The coefficients (d, k) and intercepts (k,), for one penalty or one for each target."""
        sample, problem, xp = self.sample, self.sample.problem, self.sample.backend.xp
        first, targets = int(problem.intercept), sample.shape[3]
        coef = xp.empty((problem.columns - first, targets), problem.dtype)
        intercept, checks = xp.zeros(targets, problem.dtype), xp.empty((1, targets))

        def work(run: slice) -> None:
            x = self.coordinates(run) * self.kept(alphas if len(alphas) == 1 else alphas[run])
            x = x if self.rotation is None else self.rotation @ x
            level, check = self.directions[0] @ x if first else 0.0, 0.0
            fitting = tile_elements(sample.backend) // 2 // max(1, length(run))
            for rows in cut(len(coef), max(fitting, len(x))):
                coef[rows, run] = block = self.directions[first:][rows] @ x
                check = check + xp.zeros(len(block), coef.dtype) @ coef[rows, run]
                if self.origin is not None:
                    level -= self.origin[rows] @ block
            if first:
                intercept[run] = sample.levels(run) + level
            checks[0, run] = check + intercept[run]

        problem.backend.each(work, self.target_runs())
        problem.require_finite(checks)
        return coef, intercept


def with_intercept(
    backend: Backend, values: Array, directions: Array, means: Array, norm: Array
) -> tuple[Array, Array]:
    """`means` are those of X - origin, and `norm` is that of the weighted ones."""
    xp = backend.xp
    whole, every = xp.zeros((len(directions) + 1, len(values) + 1)), xp.empty(len(values) + 1)
    whole[0, 0], whole[0, 1:], whole[1:, 1:] = 1 / norm, -(means @ directions), directions
    every[0], every[1:] = xp.inf, values
    return every, whole


def is_resolved(sample: Sample, squares: Array, largest: Array, level: Array) -> bool:
    """Whether a Gram matrix with these eigenvalues gives every direction, and none is noise.

    It was rounded in proportion to `largest`. No column's squared norm exceeds that plus `level`.
    """
    independent = is_independent(sample, (largest + level) / squares[-1])
    return bool((squares[-1] >= RESOLVED_SHARE * largest) & independent)


def is_independent(sample: Sample, gain: Array) -> Array:
    """Whether the solver's rank rule surely keeps every direction, given a bound on the gain."""
    floor = rank_floor(sample.problem, sample.shape[2] ** 0.5)
    return gain * floor * floor < 1


def column_norms(design: System) -> Array:
    """(d,), in the user's units, from a system that the solver has been through."""
    return (design.norms if design.a_scale is None else design.norms / design.a_scale)[0]
