"""The spectrum of a tall design, from a small square matrix, so that X is never copied."""

from operator import add

from gpulsq import thresholds
from gpulsq.backend.protocol import Array, Tile
from gpulsq.operand import Index
from gpulsq.regression.ridge.data import SHORT_AXIS, Sample
from gpulsq.regression.ridge.spectrum import (
    LEAST_TARGETS,
    Spectrum,
    block_elements,
    column_norms,
    is_independent,
    is_resolved,
    row_runs,
    with_intercept,
)
from gpulsq.regression.ridge.svd import RESOLVED_SHARE, complement, graded_svd, gram_eigen
from gpulsq.solvers import auto, ladder, normal
from gpulsq.solvers.factorization import Factorization, accurate
from gpulsq.solvers.system import System
from gpulsq.source import Source

KEPT_BLOCKS = 4  # a U up to this size is stored; a larger one is rebuilt from each tile of X


def decompose(sample: Sample) -> Spectrum:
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
    if eigen is not None and is_resolved(sample, eigen[0], max(most, eigen[0][0]), level):
        vectors, values = eigen[1], xp.sqrt(eigen[0])
    else:
        norms = xp.sqrt(squares)[None]
        found, _ = normal.cholesky(backend, normal.Gram.of(backend, centred[None], norms), norms)
        # The rank rule scales the columns before they are centred, which shrinks them this much.
        shrunk = 1.0 if origin is None else 1 + 2 * gram[0, 0] * (centre**2 / squares).sum()
        independent = is_independent(sample, thresholds.KAPPA_MARGIN**2 * found.gain[0] * shrunk)
        if not (found.gain[0] <= thresholds.GRAM_ALONE_GAIN_LIMIT) & independent:
            return None
        vectors, values, _, _ = graded_svd(backend, backend.invert_upper(found.inverse)[0].T)
    directions = vectors / values
    if origin is not None:
        values, directions = with_intercept(backend, values, directions, means, gram[0, 0] ** 0.5)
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
        span = xp.zeros((columns, factorization.rank))
        span[0, 0] = first
        span[first:, first:] = complement(backend, null_vectors(design, factorization)[first:])
    upper, rough = _triangle(System.whole(sample.problem, _Reduced(sample, origin, span)))

    # With the ones first, the rest of the triangle is that of the centred X.
    vectors, values, _, _ = graded_svd(backend, upper[first:, first:].T)
    directions = vectors / values
    if first:
        values, directions = with_intercept(
            backend, values, directions, upper[0, 1:] / upper[0, 0], upper[0, 0]
        )
    directions = directions if span is None else span @ directions
    norms, extreme = column_norms(design), design.a_scale is not None
    return Spectrum(sample, values, directions, origin, norms=norms, extreme=extreme), rough


def null_vectors(design: System, factorization: Factorization) -> Array:
    """(d, d - r), in the user's units."""
    assert factorization.null is not None
    return factorization.null[0] * (1.0 if design.a_scale is None else design.a_scale[0, :, None])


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
