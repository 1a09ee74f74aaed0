"""The SVD of the centred, weighted design, U diag(s) V', which serves every penalty.

A ridge fit keeps the share s^2 / (s^2 + alpha) of each coordinate of U'y. The intercept is one
more direction, with s infinite.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import add

from gpulsq import thresholds
from gpulsq.backend.protocol import Array, Backend, Tile
from gpulsq.operand import Index, cut
from gpulsq.regression.ridge.centring import Centring
from gpulsq.regression.ridge.data import read_columns, read_targets, unscaled, weights_of
from gpulsq.regression.ridge.svd import (
    RESOLVED_SHARE,
    complement,
    graded_svd,
    gram_eigen,
    long_runs,
)
from gpulsq.result import Method
from gpulsq.solvers import auto, ladder, normal, survey
from gpulsq.solvers.factorization import accurate, largest_eigenvalue
from gpulsq.solvers.system import System
from gpulsq.source import Source

# Numbers in one block of the workspace, where the back end's tiles are smaller: a matmul needs
# about this many to run at full rate against a large U.
LEAST_BLOCK = 1 << 21
KEPT_BLOCKS = 4  # a tall U up to this size is stored; a larger one is rebuilt from each tile of X
LEAST_TARGETS = 32
LEAST_DEPTH = 1024  # a low rank counts as this, so that tiles of residuals stay in cache
# The blur in a wide design's null space is eps times the square of the range of s. Removing it
# takes d^3 work.
NULL_SPACE_RANGE, NULL_SPACE_COLUMNS = 1e4, 1024


def block_elements(backend: Backend) -> int:
    return max(LEAST_BLOCK, backend.tile_elements)


@dataclass(frozen=True)
class Spectrum:
    """For the rows of one system, with r directions. A is X after any column of ones."""

    system: System
    values: Array  # (r,): s
    directions: Array  # (columns, r): takes the rows of A - shift to those of U
    shift: Array | None  # (columns,): exact to subtract, unlike the mean; zero for the ones
    anchor: int  # the heaviest row
    left: Array | None = None  # (n, r): U, where it is stored
    polish: Array | None = None  # (r, r): makes U orthonormal where X is ill-conditioned
    outside: Array | None = None  # (n, n - r): the rest of the basis, for a wide design
    rotation: Array | None = None  # (r, r): a second factor of `directions`, not multiplied out

    def with_targets(self, targets: Index) -> "Spectrum":
        return replace(self, system=self.system.with_targets(targets))

    def target_runs(self, width: int = 1) -> list[slice]:
        """Runs of targets whose coordinates, `width` times over, fill a block."""
        _, _, columns, targets = self.system.shape
        rank = max(1, len(self.values))
        most = block_elements(self.system.backend) // max(max(rank, LEAST_DEPTH) * width, columns)
        # Rebuilding U must cost less than using it.
        return cut(targets, max(most, LEAST_TARGETS, (self.left is None) * 4 * rank // width))

    def levels(self) -> Array | float:
        """What is taken off the targets first, so that an offset costs them no digits."""
        if not self.system.problem.intercept:
            return 0.0
        return self.system.tile(slice(self.anchor, self.anchor + 1)).b[0]

    def design(self, system: System, rows: slice) -> Array:
        """Rows of any system, shifted and weighted."""
        a, _, weights = system.without_targets().tile(rows)
        return _weighted(system, a[0] if self.shift is None else a[0] - self.shift, weights)

    def targets(self, system: System, rows: slice, levels: Array | float) -> Array:
        b, weights = read_targets(system, rows)
        return _weighted(system, b[0] - levels, weights)

    def along(self, design: Array) -> Array:
        """Rows of `design`, in the coordinates of U."""
        found = design @ self.directions
        return found if self.rotation is None else found @ self.rotation

    def basis(self, rows: slice) -> Array:
        """Rows of U."""
        if self.left is not None:
            return self.left[rows]
        rough = self.along(self.design(self.system, rows))
        return rough if self.polish is None else rough @ self.polish

    def coordinates(self) -> Array:
        """U'y, (r, k)."""
        system, levels = self.system, self.levels()
        plain = self.left is None and self.polish is None

        def work(rows: slice) -> tuple[Array]:
            basis = self.design(system, rows) if plain else self.basis(rows)
            return (system.backend.inner(basis[None], self.targets(system, rows, levels)[None])[0],)

        # The polish corrects U as it was rounded, so the tiles must be the same ones.
        (found,) = system.total(work, None if self.polish is None else self.polished_runs())
        return self.directions.T @ found if plain else found

    def polished_runs(self) -> list[slice]:
        return self.system.without_targets().factor_runs()

    def kept(self, alphas: Array) -> Array:
        """The share of each coordinate that each penalty keeps: (r, penalties)."""
        return 1 / (1 + (self.system.backend.xp.sqrt(alphas) / self.values[:, None]) ** 2)

    def solve(self, alphas: Array) -> tuple[Array, Array]:
        """The coefficients (d, k) and the intercepts (k,), for a penalty for each target."""
        problem, xp = self.system.problem, self.system.backend.xp
        first, targets = int(problem.intercept), self.system.shape[3]
        coef = xp.empty((problem.columns - first, targets), problem.dtype)
        intercept = xp.zeros(targets, problem.dtype)

        def work(run: slice) -> None:
            some = self.with_targets(run)
            x = some.coordinates() * self.kept(alphas[run])
            x = self.directions @ (x if self.rotation is None else self.rotation @ x)
            coef[:, run] = x[first:]
            if first:
                moved = 0.0 if self.shift is None else self.shift @ x
                intercept[run] = (some.levels() + (x[:1] - moved))[0]

        problem.backend.each(work, self.target_runs())
        return coef, intercept


def _weighted(system: System, block: Array, weights: Array | None) -> Array:
    return block if weights is None else block * system.backend.xp.sqrt(weights[0])


def decompose(system: System) -> Spectrum:
    """`system` must have no row of weight zero."""
    _, rows, columns, _ = system.shape
    return _tall(system) if rows > columns else _wide(system)


def for_coefficients(spectrum: Spectrum) -> Spectrum:
    """The same, with the null space taken out exactly if the wide route may have blurred it.

    Rounding in dependent columns competes with columns that are far smaller. That moves the
    coefficients along the null space, which no prediction sees.
    """
    system = spectrum.system
    values = spectrum.values[int(system.problem.intercept) :]
    affordable = system.shape[2] <= NULL_SPACE_COLUMNS
    if spectrum.outside is None or not affordable or not len(values):
        return spectrum
    return _tall(system) if values[0] > NULL_SPACE_RANGE * values[-1] else spectrum


def _tall(system: System) -> Spectrum:
    """From the small triangular factor, so that X is never copied."""
    backend, xp, first = system.backend, system.backend.xp, int(system.problem.intercept)
    ((design, factorization, _),) = auto.factorize(system.without_targets())
    weights, columns = weights_of(system), system.shape[2]
    anchor = 0 if weights is None else int(weights.argmax())
    if not factorization.rank:
        nothing = xp.zeros((columns, 0))
        return Spectrum(system, xp.zeros(0), nothing, None, anchor)

    shift = span = None
    rough = bool(factorization.gain[0] > thresholds.GRAM_ALONE_GAIN_LIMIT)
    if factorization.method == Method.NORMAL and not rough:
        upper = backend.invert_upper(factorization.inverse)
    else:
        if factorization.null is not None:
            # Any penalty keeps the coefficients orthogonal to the null space.
            units = 1.0 if design.a_scale is None else design.a_scale[0, :, None]
            span = xp.zeros((columns, factorization.rank))
            span[0, 0] = first
            span[first:, first:] = complement(backend, (factorization.null[0] * units)[first:])
        shift = _means(unscaled(design)) if first else None
        reduced = System.whole(system.problem, _Reduced(unscaled(design), shift, span))
        design, upper, rough = _triangle(reduced)
    upper = (upper if design.a_scale is None else upper / design.a_scale[:, None, :])[0]

    # With the ones first, the rest of the triangle is that of the centred X.
    vectors, values, _, _ = graded_svd(backend, upper[first:, first:].T)
    directions = vectors / values
    if first:
        values, directions = _with_intercept(
            backend, values, directions, upper[0, 1:] / upper[0, 0], upper[0, 0]
        )
    directions = directions if span is None else span @ directions
    found = Spectrum(system, values, directions, shift, anchor)
    stored = system.shape[1] * len(values) <= KEPT_BLOCKS * block_elements(backend)
    runs = found.polished_runs()
    if rough:
        # Cholesky QR from the large directions down moves each by no more than its own error.
        (gram,) = system.total(lambda rows: (backend.gram(found.basis(rows)[None]),), runs)
        found = replace(found, polish=backend.inverse_cholesky(gram)[0])
    if stored and (rough or len(found.target_runs(LEAST_TARGETS)) > 1):
        left = xp.empty((system.shape[1], len(values)))

        def fill(rows: slice) -> None:
            left[rows] = found.basis(rows)

        backend.each(fill, runs)
        return replace(found, left=left, polish=None)
    return found


def _with_intercept(
    backend: Backend, values: Array, directions: Array, means: Array, norm: Array
) -> tuple[Array, Array]:
    """`means` are those of X - shift, and `norm` is that of the weighted ones."""
    xp = backend.xp
    whole = xp.zeros((len(directions) + 1, len(values) + 1))
    whole[0, 0], whole[0, 1:], whole[1:, 1:] = 1 / norm, -(means @ directions), directions
    return xp.concatenate([xp.full(1, xp.inf), values]), whole


def _means(design: System) -> Array:
    def work(rows: slice) -> tuple[Array]:
        a, _, weights = design.tile(rows)
        return (design.backend.inner(a[:, :, :1] if weights is None else weights, a)[0, 0],)

    (sums,) = design.total(work)
    means = sums / sums[0]
    means[0] = 0
    return means


class _Reduced(Source):
    """(A - shift) @ span: of full rank, and without the offsets' ill-conditioning."""

    def __init__(self, design: System, shift: Array | None, span: Array | None) -> None:
        self.design, self.shift, self.span = design, shift, span
        self.shape = (*design.shape[:2], design.shape[2] if span is None else span.shape[1], 0)

    def read(self, members: Index, rows: slice, targets: Index) -> Tile:
        a, b, weights = self.design.tile(rows)
        a = a if self.shift is None else a - self.shift
        return Tile(a if self.span is None else (a[0] @ self.span)[None], b, weights)


def _triangle(design: System) -> tuple[System, Array, bool]:
    """The system in range, its R, and whether it is ill-conditioned."""
    backend = design.backend
    design, gram = ladder.first_pass(design, use_gram=True)
    found, _ = normal.cholesky(backend, normal.Gram.of(backend, gram, design.norms), design.norms)
    gain = float(found.gain[0])
    if not gain <= thresholds.PLAIN_PRODUCT_GAIN_LIMIT:
        return design, design.triangle(), True
    upper = backend.invert_upper(accurate(design, found).inverse)
    return design, upper, gain > thresholds.GRAM_ALONE_GAIN_LIMIT


def _wide(system: System) -> Spectrum:
    """From the rows themselves, with U completed to a square."""
    backend, xp, first = system.backend, system.backend.xp, int(system.problem.intercept)
    _, rows, columns, targets = system.shape
    centring = Centring.of(system) if first else None
    centred, means, gram = _centred(system, centring)
    rest, shift, level = centred[first:, first:], None, 0.0
    if centring is not None:
        shift = system.without_targets().tile(slice(centring.anchor, centring.anchor + 1)).a[0, 0]
        shift = shift * (xp.arange(columns) > 0)
        level = (centring.norm * xp.abs(shift[1:] + means).max()) ** 2
    eigen = gram_eigen(backend, gram) if survey.in_range(xp.trace(gram[0])) else None
    del gram

    rotation = None
    if eigen is not None and _is_resolved(system, eigen[0], level):
        # V = X'U / s. For few targets, applying its two factors costs less than their product.
        values, left, outside = xp.sqrt(eigen[0]), eigen[1], eigen[1][:, :0]
        directions, rotation = centred.T, xp.eye(rows)
        rotation[first:, first:] = left / eigen[0]
        if centring is not None:
            centred[0, 0], centred[1:, 0] = 1 / centring.norm, -(rest @ means)
            values = xp.concatenate([xp.full(1, xp.inf), values])
        if targets > columns:
            directions, rotation = directions @ rotation, None
    else:
        directions, values, left, outside = graded_svd(
            backend, rest.T, _noise_test(system), eigen=eigen
        )
        del centred, rest
        directions /= values
        if centring is not None:
            values, directions = _with_intercept(backend, values, directions, means, centring.norm)
    if centring is not None:
        left = xp.concatenate([centring.roots[:, None], centring.restore(backend, left)], axis=1)
        outside = centring.restore(backend, outside)
    anchor = 0 if centring is None else centring.anchor
    return Spectrum(system, values, directions, shift, anchor, left, None, outside, rotation)


def _centred(system: System, centring: Centring | None) -> tuple[Array, Array, Array]:
    """The weighted rows, as `Centring.apply` gives them, their means and their Gram matrix.

    Under a centring, the first row and column are left zero for the intercept.
    """
    backend, xp, first = system.backend, system.backend.xp, int(centring is not None)
    (_, rows, columns, _), weights = system.shape, weights_of(system)
    centred, means = xp.zeros((rows, columns)), xp.zeros(columns - first)
    rest = centred[first:, first:]

    def work(run: slice) -> Array:
        block = read_columns(system, run)
        if centring is not None:
            block, means[run] = centring.apply(block)
        elif weights is not None:
            block = block * xp.sqrt(weights)[:, None]
        rest[:, run] = block
        return backend.gram(block.T[None])

    return centred, means, backend.fold(work, long_runs(backend, columns - first, rows), add)


def _is_resolved(system: System, squares: Array, level: Array) -> bool:
    """Whether the Gram matrix gives every direction accurately, and `_noise_test` passes all.

    No column's squared norm exceeds the largest of `squares` plus `level`.
    """
    noise = system.problem.cutoff**2 * system.shape[2] * (squares[0] + level)
    return bool((squares[-1] >= RESOLVED_SHARE * squares[0]) & (squares[-1] > noise))


def _noise_test(system: System) -> Callable[[Array], Array]:
    """The rank rule: X'u is judged with X's columns at unit norm before centring."""
    backend, xp, first = system.backend, system.backend.xp, int(system.problem.intercept)
    design, _ = ladder.first_pass(system.without_targets(), use_gram=False)  # names any NaN
    norms = (design.norms if design.a_scale is None else design.norms / design.a_scale)[0]
    a, _, weights = unscaled(design).tile(slice(0, system.shape[1]))
    scaled = _weighted(system, a[0] / norms, weights)[None]
    floor = system.problem.cutoff**2 * xp.fmax(largest_eigenvalue(backend, scaled, outer=True), 1)
    return lambda columns: backend.squares((columns / norms[first:, None])[None])[0] <= floor
