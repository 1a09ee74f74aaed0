"""The spectrum of a wide design, from the rows themselves, with U completed to a square."""

from dataclasses import replace
from operator import add

from gpulsq import thresholds
from gpulsq.backend.protocol import Array
from gpulsq.regression.ridge import tall
from gpulsq.regression.ridge.centring import Centring
from gpulsq.regression.ridge.data import Sample
from gpulsq.regression.ridge.spectrum import (
    Spectrum,
    column_norms,
    is_independent,
    is_resolved,
    with_intercept,
)
from gpulsq.regression.ridge.svd import (
    RESOLVED_SHARE,
    complement,
    graded_svd,
    gram_eigen,
    long_runs,
)
from gpulsq.result import Method
from gpulsq.solvers import auto, ladder
from gpulsq.solvers.svd import rank_floor
from gpulsq.solvers.system import System
from gpulsq.source import Arrays

# The blur in the null space is eps times the square of the range of s. Removing it from c columns
# takes c^3 work.
NULL_SPACE_RANGE, NULL_SPACE_COLUMNS = 1e4, 1024


def decompose(sample: Sample, alpha: float) -> Spectrum:
    """With `alpha`, the result may serve only to `solve` with that penalty."""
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

    rotation = norms = None
    if inverse is not None:
        # X'P P'y has the penalty in it already, so every direction is kept whole.
        values, left, rotation = xp.full(len(inverse), xp.inf), inverse, inverse
    elif eigen is not None and is_resolved(sample, eigen[0], eigen[0][0], level):
        values, left, rotation = xp.sqrt(eigen[0]), eigen[1], eigen[1] / eigen[0]
    if rotation is not None:
        # V = X'U / s. For few targets, applying its two factors costs less than their product.
        directions, outside = centred.T, left[:, :0]
        if centring is not None:
            centred[0, 0], centred[1:, 0] = 1.0, -(rest @ means)
            nothing = xp.zeros(rows - 1)
            values, rotation = with_intercept(backend, values, rotation, nothing, centring.norm)
        if targets > columns:
            directions, rotation = directions @ rotation, None
    else:
        norms = column_norms(ladder.first_pass(sample.system().without_targets(), False)[0])
        if split := _split_rows(sample, rest / norms[first:]):
            rest, eigen = split[0].T @ rest, None
        directions, values, left, outside = graded_svd(backend, rest.T, eigen=eigen)
        del centred, rest
        if split:
            left, outside = split[0] @ left, xp.concatenate([split[0] @ outside, split[1]], axis=1)
        directions /= values
        if centring is not None:
            values, directions = with_intercept(backend, values, directions, means, centring.norm)
    if centring is not None:
        left = centring.restore(left)
        outside = centring.restore(outside)[:, 1:] if outside.shape[1] else left[:, :0]
    method = Method.SVD if inverse is None else Method.NORMAL
    spectrum = Spectrum(sample, values, directions, origin, left, method=method, norms=norms)
    return replace(spectrum, outside=outside, rotation=rotation)


def _penalised_inverse(sample: Sample, gram: Array, alpha: float, largest: Array) -> Array | None:
    """P with P P' = (gram + alpha I)^-1, if that is well conditioned and hides no noise.

    No column of X has a squared norm above `largest`.
    """
    backend, xp = sample.backend, sample.backend.xp
    gram = gram + alpha * xp.eye(gram.shape[1])
    inverse = backend.inverse_cholesky(gram)[0]
    diagonal = backend.squares(inverse.T[None])[0]  # of the inverse; its sum bounds the norm
    gain = diagonal @ gram[0].diagonal()
    independent = is_independent(sample, largest * diagonal.max())
    return inverse if (gain * RESOLVED_SHARE <= 1) & independent else None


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


def _split_rows(sample: Sample, scaled: Array) -> tuple[Array, Array] | None:
    """Orthonormal bases of the column space and of the rest; None if there is no rest.

    `scaled` is the centred X over the norms that its columns had before, which the rank rule uses.
    """
    backend, xp = sample.backend, sample.backend.xp
    if not len(scaled):
        return None
    gram = backend.gram(scaled.T[None])
    gain = backend.squares(backend.inverse_cholesky(gram)).sum()
    if (gain * gram[0].trace() <= thresholds.NORMAL_GAIN_LIMIT) & is_independent(sample, gain):
        return None
    # What centring took from the columns lies along one direction.
    offsets = xp.abs(scaled.any(axis=0).sum() - gram[0].trace())
    squares, vectors = gram_eigen(backend, gram)
    floor = rank_floor(sample.problem, xp.sqrt(squares[0] + offsets))
    rank = int(((squares >= RESOLVED_SHARE * squares[0]) & (squares > floor**2)).sum())
    # The Gram matrix cannot tell a small direction from none, so the rows must confirm it.
    if not backend.squares((scaled.T @ vectors[:, rank:])[None]).sum() <= floor**2:
        _, values, rows = (part[0] for part in backend.svd(backend.qr_upper(scaled.T[None])))
        rank, vectors = int((values > floor).sum()), rows.T
    return None if rank == len(vectors) else (vectors[:, :rank], vectors[:, rank:])


def for_coefficients(spectrum: Spectrum) -> Spectrum:
    """The same, with the null space taken out exactly if this route may have blurred it.

    Rounding in dependent columns competes with columns that are far smaller. That moves the
    coefficients along the null space, which no prediction sees.
    """
    sample, first = spectrum.sample, int(spectrum.sample.problem.intercept)
    values = spectrum.values[first:]
    if spectrum.outside is None or spectrum.norms is None or not len(values):
        return spectrum
    if values[0] <= NULL_SPACE_RANGE * values[-1]:
        return spectrum
    if sample.shape[2] <= NULL_SPACE_COLUMNS:
        return tall.decompose(sample)
    backend, xp, norms = sample.backend, sample.backend.xp, spectrum.norms[first:]
    count = min(int((norms > NULL_SPACE_RANGE * values[-1]).sum()), NULL_SPACE_COLUMNS)
    large = xp.argsort(-norms)[: max(count, 1)] + first
    columns = sample.design(sample.every, None)[:, xp.concatenate([xp.arange(first), large])][None]
    source = Arrays.of(backend, columns, columns[:, :, :0])
    ((design, factorization, _),) = auto.factorize(System.whole(sample.problem, source))
    if factorization.null is None:
        return spectrum
    span = complement(backend, tall.null_vectors(design, factorization)[first:])
    directions = spectrum.directions.copy()
    directions[large] = span @ (span.T @ directions[large])
    if first:  # the intercept follows, since these vectors are null only once X is centred
        means = columns[0, :, 0] @ sample.design(sample.every, spectrum.origin)[:, large]
        moved = directions[large] - spectrum.directions[large]
        directions[0] -= means @ moved / sample.total_weight()
    return replace(spectrum, directions=directions)
