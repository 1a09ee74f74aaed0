"""The SVD of the centred, weighted design, U diag(s) V', which serves every penalty.

A ridge fit keeps the share s^2 / (s^2 + alpha) of each coordinate of U'y. The intercept is one
more direction, with s infinite.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import add

from gpulsq import thresholds
from gpulsq.backend.protocol import Array, Backend, Tile
from gpulsq.operand import Index, cut, length
from gpulsq.regression.ridge.centring import Centring
from gpulsq.regression.ridge.data import SHORT_AXIS, Sample
from gpulsq.regression.ridge.svd import (
    RESOLVED_SHARE,
    complement,
    graded_svd,
    gram_eigen,
    long_runs,
)
from gpulsq.result import Method
from gpulsq.solvers import auto, ladder, normal
from gpulsq.solvers.factorization import accurate, largest_eigenvalue
from gpulsq.solvers.system import System, largest_tile
from gpulsq.source import Source

# Numbers in one block of the workspace, where the back end's tiles are smaller: a matmul needs
# about this many to run at full rate against a large U.
LEAST_BLOCK = 1 << 21
KEPT_BLOCKS = 4  # a tall U up to this size is stored; a larger one is rebuilt from each tile of X
LEAST_TARGETS = 32
LEAST_TILE_ROWS = 512
# A low rank counts as this, or as this many for each of few rows, to keep residuals in cache.
LEAST_DEPTH, DEPTH_PER_ROW = 1024, 8
# The blur in a wide design's null space is eps times the square of the range of s. Removing it
# takes d^3 work.
NULL_SPACE_RANGE, NULL_SPACE_COLUMNS = 1e4, 1024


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

    def coordinates(self, targets: slice) -> Array:
        """U'(y - its origin): (r, targets)."""
        if self.known is not None:
            return self.known[:, targets]
        sample, levels = self.sample, self.sample.levels(targets)
        plain = self.left is None and self.polish is None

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


def decompose(sample: Sample, alpha: float = 0.0) -> Spectrum:
    """With `alpha`, the result may serve only to `solve` with that penalty."""
    return _tall(sample) if sample.count > sample.shape[2] else _wide(sample, alpha)


def for_coefficients(spectrum: Spectrum) -> Spectrum:
    """The same, with the null space taken out exactly if the wide route may have blurred it.

    Rounding in dependent columns competes with columns that are far smaller. That moves the
    coefficients along the null space, which no prediction sees.
    """
    sample = spectrum.sample
    values = spectrum.values[int(sample.problem.intercept) :]
    affordable = sample.shape[2] <= NULL_SPACE_COLUMNS
    if spectrum.outside is None or not affordable or not len(values):
        return spectrum
    return _tall(sample) if values[0] > NULL_SPACE_RANGE * values[-1] else spectrum


def _tall(sample: Sample) -> Spectrum:
    """From a small square matrix, so that X is never copied."""
    backend, xp, (_, _, columns, targets) = sample.backend, sample.backend.xp, sample.shape
    few = slice(0, targets if targets <= LEAST_TARGETS else 0)  # these share the pass
    origin, levels, runs = sample.origin, sample.levels(few), row_runs(sample, few.stop)
    designs = []

    def work(rows: slice) -> Array:
        design = sample.design(rows, origin)[None]
        designs.extend(design[: len(runs) == 1])
        y = sample.targets(rows, few, levels)[None]
        if columns < SHORT_AXIS:  # here the BLAS's symmetric product is several times the slower
            return backend.inner(design, xp.concatenate([design, y], axis=2))[0]
        return xp.concatenate([backend.gram(design), backend.inner(design, y)], axis=2)[0]

    sums = backend.fold(work, runs, add)
    means = None if origin is None else sums[0, 1:columns] / sums[0, 0]
    found, rough = _from_gram(sample, sums[:, :columns], means), False
    if found is None:
        found, rough = _from_rows(sample, None if origin is None else origin + means)
    else:
        found.left = (found.directions.T @ designs[0].T).T if designs else None
        found.known = found.directions.T @ sums[:, columns:] if few.stop == targets else None
    if rough:
        # Cholesky QR from the large directions down moves each by no more than its own error.
        gram = backend.fold(lambda at: backend.gram(found.basis(at)[None]), row_runs(sample), add)
        found.polish = backend.inverse_cholesky(gram)[0]
    fits = sample.count * len(found.values) <= KEPT_BLOCKS * block_elements(backend)
    if found.left is None and fits and (rough or not few.stop):
        left = xp.empty((sample.count, len(found.values)))

        def fill(rows: slice) -> None:
            left[rows] = found.basis(rows)

        backend.each(fill, row_runs(sample))
        found.left, found.polish = left, None
    return found


def _from_gram(sample: Sample, gram: Array, means: Array) -> Spectrum | None:
    """From A'A alone, if that is well conditioned: as it stands, or once its columns are scaled."""
    backend, xp, origin = sample.backend, sample.backend.xp, sample.origin
    centred, squares, level = gram, gram.diagonal()[int(origin is not None) :], 0.0
    if origin is not None:
        centred, centre = gram[1:, 1:] - means[:, None] * gram[0, 1:], origin + means
        level = 2 * gram[0, 0] * (centre @ centre)
    least, most = squares.min(), squares.max()
    if not thresholds.SMALLEST_SQUARE <= least <= most <= thresholds.LARGEST_SQUARE:
        return None
    eigen = gram_eigen(backend, centred[None]) if least >= RESOLVED_SHARE * most else None
    if eigen is not None and _is_resolved(sample, eigen[0], max(most, eigen[0][0]), level):
        vectors, values = eigen[1], xp.sqrt(eigen[0])
    else:
        norms = xp.sqrt(squares)[None]
        found, _ = normal.cholesky(backend, normal.Gram.of(backend, centred[None], norms), norms)
        # The rank rule scales the columns before they are centred, which shrinks them this much.
        shrunk = 1.0 if origin is None else 1 + 2 * gram[0, 0] * (centre**2 / squares).sum()
        noise = thresholds.KAPPA_MARGIN**2 * sample.problem.cutoff**2 * len(gram) * shrunk
        if not found.gain[0] <= min(thresholds.GRAM_ALONE_GAIN_LIMIT, 1 / noise):
            return None
        vectors, values, _, _ = graded_svd(backend, backend.invert_upper(found.inverse)[0].T)
    directions = vectors / values
    if origin is not None:
        values, directions = _with_intercept(backend, values, directions, means, gram[0, 0] ** 0.5)
    return Spectrum(sample, values, directions, origin)


def _from_rows(sample: Sample, origin: Array | None) -> tuple[Spectrum, bool]:
    """With the solver's rank and a triangular factor; and whether that is ill-conditioned."""
    backend, xp, first = sample.backend, sample.backend.xp, int(origin is not None)
    ((design, factorization, _),) = auto.factorize(sample.system().without_targets())
    columns, span = sample.shape[2], None
    if not factorization.rank:
        return Spectrum(sample, xp.zeros(0), xp.zeros((columns, 0)), origin), False
    if factorization.null is not None:
        # Any penalty keeps the coefficients orthogonal to the null space.
        units = 1.0 if design.a_scale is None else design.a_scale[0, :, None]
        span = xp.zeros((columns, factorization.rank))
        span[0, 0] = first
        span[first:, first:] = complement(backend, (factorization.null[0] * units)[first:])
    upper, rough = _triangle(System.whole(sample.problem, _Reduced(sample, origin, span)))

    # With the ones first, the rest of the triangle is that of the centred X.
    vectors, values, _, _ = graded_svd(backend, upper[first:, first:].T)
    directions = vectors / values
    if first:
        values, directions = _with_intercept(
            backend, values, directions, upper[0, 1:] / upper[0, 0], upper[0, 0]
        )
    return Spectrum(
        sample, values, directions if span is None else span @ directions, origin
    ), rough


def _with_intercept(
    backend: Backend, values: Array, directions: Array, means: Array, norm: Array
) -> tuple[Array, Array]:
    """`means` are those of X - origin, and `norm` is that of the weighted ones."""
    xp = backend.xp
    whole, every = xp.zeros((len(directions) + 1, len(values) + 1)), xp.empty(len(values) + 1)
    whole[0, 0], whole[0, 1:], whole[1:, 1:] = 1 / norm, -(means @ directions), directions
    every[0], every[1:] = xp.inf, values
    return every, whole


class _Reduced(Source):
    """A @ span, weighted: of full rank, and without the offsets' ill-conditioning."""

    def __init__(self, sample: Sample, origin: Array | None, span: Array | None) -> None:
        self.sample, self.origin, self.span = sample, origin, span
        self.shape = (1, sample.count, sample.shape[2] if span is None else span.shape[1], 0)

    def read(self, members: Index, rows: slice, targets: Index) -> Tile:
        a = self.sample.design(rows, self.origin)
        a = (a if self.span is None else a @ self.span)[None]
        return Tile(a, a[:, :, :0], None)


def _triangle(design: System) -> tuple[Array, bool]:
    """R, and whether it is ill-conditioned."""
    backend = design.backend
    design, gram = ladder.first_pass(design, use_gram=True)
    found, _ = normal.cholesky(backend, normal.Gram.of(backend, gram, design.norms), design.norms)
    gain = float(found.gain[0])
    if gain <= thresholds.PLAIN_PRODUCT_GAIN_LIMIT:
        upper = backend.invert_upper(accurate(design, found).inverse)[0]
    else:
        upper = design.triangle()[0]
    rough = not gain <= thresholds.GRAM_ALONE_GAIN_LIMIT
    return upper if design.a_scale is None else upper / design.a_scale, rough


def _wide(sample: Sample, alpha: float) -> Spectrum:
    """From the rows themselves, with U completed to a square."""
    backend, xp, first = sample.backend, sample.backend.xp, int(sample.problem.intercept)
    _, rows, columns, targets = sample.shape
    centring, origin = Centring(sample) if first else None, sample.origin
    centred, means, gram = _centred(sample, centring)
    rest, level = centred[first:, first:], 0.0
    if centring is not None:
        level = (centring.norm * xp.abs(origin + means).max()) ** 2
    size = float(gram[0].trace())
    in_range = thresholds.SMALLEST_SQUARE <= size <= thresholds.LARGEST_SQUARE
    inverse = _penalised_inverse(sample, gram, alpha, size + level) if in_range and alpha else None
    eigen = gram_eigen(backend, gram) if in_range and inverse is None else None
    del gram

    rotation = None
    if inverse is not None:
        # X'P P'y has the penalty in it already, so every direction is kept whole.
        values, left, rotation = xp.full(len(inverse), xp.inf), inverse, inverse
    elif eigen is not None and _is_resolved(sample, eigen[0], eigen[0][0], level):
        values, left, rotation = xp.sqrt(eigen[0]), eigen[1], eigen[1] / eigen[0]
    if rotation is not None:
        # V = X'U / s. For few targets, applying its two factors costs less than their product.
        directions, outside = centred.T, left[:, :0]
        if centring is not None:
            centred[0, 0], centred[1:, 0] = 1.0, -(rest @ means)
            nothing = xp.zeros(rows - 1)
            values, rotation = _with_intercept(backend, values, rotation, nothing, centring.norm)
        if targets > columns:
            directions, rotation = directions @ rotation, None
    else:
        directions, values, left, outside = graded_svd(
            backend, rest.T, _noise_test(sample), eigen=eigen
        )
        del centred, rest
        directions /= values
        if centring is not None:
            values, directions = _with_intercept(backend, values, directions, means, centring.norm)
    if centring is not None:
        left = centring.restore(left)
        outside = centring.restore(outside)[:, 1:] if outside.shape[1] else left[:, :0]
    method = Method.SVD if inverse is None else Method.NORMAL
    return Spectrum(sample, values, directions, origin, left, None, outside, rotation, None, method)


def _penalised_inverse(sample: Sample, gram: Array, alpha: float, largest: Array) -> Array | None:
    """P with P P' = (gram + alpha I)^-1, if that is well conditioned and hides no noise.

    No column of X has a squared norm above `largest`.
    """
    backend, xp = sample.backend, sample.backend.xp
    gram = gram + alpha * xp.eye(gram.shape[1])
    inverse = backend.inverse_cholesky(gram)[0]
    diagonal = backend.squares(inverse.T[None])[0]  # of the inverse; its sum bounds the norm
    gain = diagonal @ gram[0].diagonal()
    noise = sample.problem.cutoff**2 * sample.shape[2] * largest * diagonal.max()
    return inverse if (gain * RESOLVED_SHARE <= 1) & (noise < 1) else None


def _centred(sample: Sample, centring: Centring | None) -> tuple[Array, Array, Array]:
    """The weighted rows, as `Centring.apply` gives them, their means and their Gram matrix.

    Under a centring, the first row and column are left zero for the intercept.
    """
    backend, xp, first = sample.backend, sample.backend.xp, int(centring is not None)
    _, rows, columns, _ = sample.shape
    by_column = sample.problem.inputs["A"].flags.f_contiguous
    centred = xp.zeros((rows, columns), order="F" if by_column else "C")
    rest, means = centred[first:, first:], xp.zeros(columns - first)

    def work(run: slice) -> Array:
        block = sample.x(sample.every, run)
        if centring is not None:
            means[run] = centring.apply(block, rest[:, run])
        else:
            weights = sample.weights
            rest[:, run] = block if weights is None else block * xp.sqrt(weights)[:, None]
        return backend.gram(rest[:, run].T[None])

    return centred, means, backend.fold(work, long_runs(backend, columns - first, rows), add)


def _is_resolved(sample: Sample, squares: Array, largest: Array, level: Array) -> bool:
    """Whether a Gram matrix with these eigenvalues gives every direction, and none is noise.

    It was rounded in proportion to `largest`. No column's squared norm exceeds that plus `level`.
    """
    noise = sample.problem.cutoff**2 * sample.shape[2] * (largest + level)
    return bool((squares[-1] >= RESOLVED_SHARE * largest) & (squares[-1] > noise))


def _noise_test(sample: Sample) -> Callable[[Array], Array]:
    """The rank rule: X'u is judged with X's columns at unit norm before centring."""
    backend, xp, first = sample.backend, sample.backend.xp, int(sample.problem.intercept)
    design, _ = ladder.first_pass(sample.system().without_targets(), False)  # names any NaN
    norms = (design.norms if design.a_scale is None else design.norms / design.a_scale)[0]
    scaled = sample.design(sample.every, None)[None]
    scaled /= norms
    floor = sample.problem.cutoff**2 * xp.fmax(largest_eigenvalue(backend, scaled, outer=True), 1)
    return lambda columns: backend.squares((columns / norms[first:, None])[None])[0] <= floor
