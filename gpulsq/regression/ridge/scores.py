"""The errors on held-out rows, for every penalty at once.

Either kind of residual is base + U (gain * U'y), with one column of gains for each penalty. For
leave-one-out it is then divided by one minus the row's leverage.
"""

from collections.abc import Callable
from operator import add
from typing import Any, NamedTuple

from gpulsq.backend.protocol import Array
from gpulsq.operand import cut, length, positions
from gpulsq.regression.ridge.data import SHORT_AXIS, Sample
from gpulsq.regression.ridge.spectrum import Spectrum, block_elements, row_runs, tile_elements
from gpulsq.thresholds import UNIT_ROUNDOFF

# One minus a leverage has an error of about 1e-15. Below this the row is left out by refitting.
LEAST_SLACK = 1e-7
# A row with less than this outside the column space has only rounding there.
OUTSIDE_NOISE = 1e-22
# Such a row is refitted too, if rounding may move its error by this share of a residual.
LONE_ROW_ERROR = 1e-4
# In place of zero, so that a leverage of one has its limit: a root of alpha over the least s.
LEAST_ROOT = 2.0**-60
# Gains are smooth in s and alpha, so a few mixtures of them give all the others to this accuracy.
MIXING_TOLERANCE = {4: 1e-10, 8: 1e-14}  # by the size of a result
# Mixing errs in proportion to the largest gain, which is harmless within this range of s.
MIXING_RANGE = 1e3
# Mixing takes a small product for each row, and an SVD. This many targets and residuals repay them.
LEAST_MIXED_TARGETS, LEAST_MIXED_RESIDUALS = 16, 1 << 17
LEAST_TILE_ROWS = 128


class Block(NamedTuple):
    """t held-out rows, for k targets."""

    basis: Array  # (t, r)
    base: Array | None  # (t, k)
    factors: Array | None  # (t, penalties): what the residuals are multiplied by


def held_out(
    spectrum: Spectrum, test: Sample, alphas: Array, residuals: Array | None = None
) -> Array:
    """The weighted sums of squared errors, (penalties, k), on the rows of `test`.

    `residuals`, (n, penalties, k), receives the weighted errors themselves.
    """

    def blocks(run: slice) -> Callable[[slice], Block]:
        levels = spectrum.sample.levels(run)
        return lambda rows: Block(spectrum.along(test, rows), test.targets(rows, run, levels), None)

    return _sweep(spectrum, test, -spectrum.kept(alphas), blocks, residuals)


def leave_one_out(
    spectrum: Spectrum, alphas: Array, residuals: Array | None = None
) -> tuple[Array, Array]:
    """The same for the spectrum's own rows, each predicted from all the others.

    Also returns the rows that are not in those sums, since only a refit can score them.
    """
    sample, backend, xp = spectrum.sample, spectrum.sample.backend, spectrum.sample.backend.xp
    count, outside = sample.count, spectrum.outside
    spectrum.keep_coordinates()
    smallest, sound = int(alphas.argmin()), xp.empty(count, bool)
    if outside is None:
        gains = -spectrum.kept(alphas)
    else:
        # U is square, so summing what the fit gives up avoids all cancellation.
        gains = _given_up(spectrum, alphas)
        rest, floor = xp.zeros(count), LEAST_SLACK * (gains.max(axis=0) if len(gains) else 0.0)
        if outside.size:
            rest = (outside * outside).sum(axis=1)
            outside, rest = outside * (rest > OUTSIDE_NOISE)[:, None], rest * (rest > OUTSIDE_NOISE)

    def factors(basis: Array, rows: slice) -> Array:
        """One over one minus the leverages; zero for the rows that need a refit."""
        slack = (gains.T @ (basis * basis).T).T
        beyond: Array = 1.0 if outside is None else rest[rows]
        if outside is None:
            sound[rows] = slack[:, smallest] > LEAST_SLACK - 1
        else:
            own = xp.where(beyond[:, None] > 0, LEAST_SLACK - beyond[:, None], floor)
            sound[rows] = (slack > own).all(axis=1)
        slack += xp.where(sound[rows], beyond, xp.inf)[:, None]
        return xp.divide(1.0, slack, out=slack)  # twice as fast as `reciprocal`

    # Where U is kept for many runs of targets, these are worth keeping too.
    known, many = None, sample.shape[3] > LEAST_MIXED_TARGETS
    if many and spectrum.left is not None and count * len(alphas) <= block_elements(backend):
        runs = cut(count, max(LEAST_TILE_ROWS, backend.tile_elements // max(1, len(gains))))
        known = xp.concatenate(backend.each(lambda at: factors(spectrum.basis(at), at), runs))

    def blocks(run: slice) -> Callable[[slice], Block]:
        levels, missed = sample.levels(run), None
        if outside is not None and outside.size:
            missed = outside.T @ sample.targets(sample.every, run, levels)

        def block(rows: slice) -> Block:
            basis = spectrum.basis(rows)
            if outside is None:
                base = sample.targets(rows, run, levels)
            else:
                base = None if missed is None else outside[rows] @ missed
            return Block(basis, base, factors(basis, rows) if known is None else known[rows])

        return block

    sums = _sweep(spectrum, sample, gains, blocks, residuals)
    doubtful = backend.nonzero(~sound)
    if outside is None and len(doubtful):
        lone_sums, doubtful = _lone_rows(spectrum, alphas, doubtful, residuals)
        sums += lone_sums
    return sums, doubtful


def _given_up(spectrum: Spectrum, alphas: Array) -> Array:
    """One minus `Spectrum.kept`, with no cancellation."""
    xp = spectrum.sample.backend.xp
    least = xp.minimum(spectrum.values.min(), 1.0) if len(spectrum.values) else 1.0
    ratios = spectrum.values[:, None] / xp.maximum(xp.sqrt(alphas), LEAST_ROOT * least)
    return 1 / (1 + ratios * ratios)


def _lone_rows(
    spectrum: Spectrum, alphas: Array, suspects: Array, residuals: Array | None
) -> tuple[Array, Array]:
    """The errors of those rows that least squares fits exactly, and which rows are left.

    Such a row, as the only one of its category, has nothing outside the column space. So it is
    scored as in a wide design, from what the penalty gives up.
    """
    sample, backend, xp = spectrum.sample, spectrum.sample.backend, spectrum.sample.backend.xp
    basis, gains = spectrum.basis_at(suspects), _given_up(spectrum, alphas)

    def outside_squares(rows: slice) -> Array:
        own = positions(rows, xp)[:, None] == suspects
        return backend.squares((spectrum.basis(rows) @ basis.T - own)[None])[0]

    def magnitudes(rows: slice) -> Array:
        return xp.abs(sample.design(rows, spectrum.origin)).sum(axis=0)

    exact = backend.fold(outside_squares, row_runs(sample), add) <= OUTSIDE_NOISE
    slack = (basis * basis) @ gains
    # A row of U is rounded at the size of its own row of X, and of the mean that is taken off it.
    entries = xp.abs(sample.subset(suspects).design(slice(0, len(suspects)), spectrum.origin))
    entries += backend.fold(magnitudes, row_runs(sample), add) / sample.count
    rounding = UNIT_ROUNDOFF * entries @ xp.abs(spectrum.directions)
    is_lone = exact & (rounding @ gains < LONE_ROW_ERROR * slack).all(axis=1)
    if not len(lone := backend.nonzero(is_lone)):
        return 0.0, suspects
    basis, factors = basis[lone], 1 / slack[lone]

    def blocks(run: slice) -> Callable[[slice], Block]:
        return lambda rows: Block(basis[rows], None, factors[rows])

    sums = _sweep(spectrum, sample.subset(suspects[lone]), gains, blocks, residuals)
    return sums, suspects[backend.nonzero(~is_lone)]


def _sweep(
    spectrum: Spectrum,
    scored: Sample,
    gains: Array,
    blocks: Callable[[slice], Callable[[slice], Block]],
    residuals: Array | None,
) -> Array:
    """Sum the squared residuals over tiles of `scored`, a run of targets at a time."""
    backend, xp, (rank, penalties) = scored.backend, scored.backend.xp, gains.shape
    gains, mixing = _compressed(spectrum, scored, gains)
    sums = xp.empty((penalties, scored.shape[3]))

    def work(run: slice) -> None:
        block, targets = blocks(run), length(run)
        gained = gains[:, :, None] * spectrum.coordinates(run)[:, None, :]

        def squares(rows: slice) -> Array:
            if mixing is None:
                errors = _errors(block(rows), gained)
            else:
                errors = _mixed_errors(xp, block(rows), gained, mixing)
            if residuals is not None:
                residuals[scored.numbers(rows), :, run] = errors
            return backend.squares(errors.reshape(1, len(errors), penalties * targets))

        fitting = tile_elements(backend) // (penalties * (targets + 1) + scored.shape[2])
        runs = cut(scored.count, max(fitting, LEAST_TILE_ROWS, min(rank, 1024) // 2))
        sums[:, run] = backend.fold(squares, runs, add).reshape(penalties, targets)

    backend.each(work, spectrum.target_runs(penalties))
    return sums


def _errors(block: Block, gained: Array) -> Array:
    """(t, penalties, k), from the gains times the coordinates, (r, penalties, k)."""
    (basis, base, factors), (rank, penalties, targets) = block, gained.shape
    gained = gained.reshape(rank, penalties * targets)
    errors = (gained.T @ basis.T).T if targets < SHORT_AXIS else basis @ gained
    errors = errors.reshape(len(basis), penalties, targets)
    if base is not None:
        errors += base[:, None, :]
    if factors is not None:
        errors *= factors[:, :, None]
    return errors


def _mixed_errors(xp: Any, block: Block, gained: Array, mixing: Array) -> Array:
    """The same from q gains. One product for each row mixes them, adds the base and scales."""
    (basis, base, factors), (rank, width, targets) = block, gained.shape
    parts = xp.empty((len(basis), (width + (base is not None)) * targets))
    xp.matmul(basis, gained.reshape(rank, width * targets), out=parts[:, : width * targets])
    if base is not None:
        parts[:, width * targets :] = base
    parts = parts.reshape(len(basis), -1, targets)
    mixing = mixing[:, : parts.shape[1]]
    return xp.matmul(mixing if factors is None else mixing * factors[:, :, None], parts)


def _compressed(spectrum: Spectrum, scored: Sample, gains: Array) -> tuple[Array, Array | None]:
    """Fewer gains (r, q), if that pays, and what restores the rest: (penalties, q), then ones."""
    problem, xp, (_, rows, _, targets) = scored.problem, scored.backend.xp, scored.shape
    values, penalties = spectrum.values[int(problem.intercept) :], gains.shape[1]
    if targets < LEAST_MIXED_TARGETS or not len(values):
        return gains, None
    if rows * targets * penalties < LEAST_MIXED_RESIDUALS or values[0] > MIXING_RANGE * values[-1]:
        return gains, None
    sizes = xp.abs(gains).max(axis=0)
    left, strengths, right = (part[0] for part in scored.backend.svd((gains / sizes)[None]))
    count = int((strengths > MIXING_TOLERANCE[problem.dtype.itemsize] * strengths[0]).sum())
    if count >= penalties:
        return gains, None
    mixing = xp.concatenate([right[:count].T * sizes[:, None], xp.ones((penalties, 1))], axis=1)
    return left[:, :count] * strengths[:count], mixing
