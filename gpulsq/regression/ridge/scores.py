"""The errors on held-out rows, for every penalty at once.

Either kind of residual is base + U (gain * U'y), with one column of gains for each penalty. For
leave-one-out it is then divided by one minus the row's leverage.
"""

from collections.abc import Callable
from typing import NamedTuple

from gpulsq.backend.protocol import Array
from gpulsq.errors import InputError
from gpulsq.operand import cut, length, positions
from gpulsq.regression.ridge.data import Regression, row_numbers, weights_of
from gpulsq.regression.ridge.spectrum import Spectrum, block_elements, decompose
from gpulsq.solvers.system import System

# One minus a leverage has an error of about 1e-15. Below this the row is left out by refitting.
LEAST_SLACK = 1e-7
# A row of a wide design with less than this outside the column space has only rounding there.
OUTSIDE_NOISE = 1e-22
# In place of zero, so that a leverage of one has its limit: a root of alpha over the least s.
LEAST_ROOT = 2.0**-60
# Gains are smooth in s and alpha, so a few mixtures of them give all the others to this accuracy.
MIXING_TOLERANCE = {4: 1e-10, 8: 1e-14}  # by the size of a result
# Mixing errs in proportion to the largest gain, which is harmless within this range of s.
MIXING_RANGE = 1e3
# A multiplication in the thin mixing product takes about as long as this many in a large one.
MIXING_COST = 4
LEAST_MIXED_TARGETS = 16
LEAST_TILE_ROWS = 128


class Block(NamedTuple):
    """t held-out rows, for k targets."""

    basis: Array  # (t, r)
    base: Array | None  # (t, k)
    factors: Array | None  # (t, penalties): what the residuals are multiplied by


def total_weight(system: System) -> Array:
    weights = weights_of(system)
    return system.shape[1] if weights is None else weights.sum()


def held_out(
    spectrum: Spectrum, test: System, alphas: Array, residuals: Array | None = None
) -> Array:
    """The weighted sums of squared errors, (penalties, k), on the rows of `test`.

    `residuals`, (n, penalties, k), receives the weighted errors themselves.
    """

    def blocks(some: Spectrum) -> Callable[[slice], Block]:
        levels, part = some.levels(), test.with_targets(some.system.targets)
        return lambda rows: Block(
            some.along(some.design(part, rows)), some.targets(part, rows, levels), None
        )

    return _sweep(spectrum, test, -spectrum.kept(alphas), blocks, residuals)


def leave_one_out(spectrum: Spectrum, alphas: Array, residuals: Array | None = None) -> Array:
    """The same for each of the spectrum's own rows, predicted from all the others."""
    system, backend, xp = spectrum.system, spectrum.system.backend, spectrum.system.backend.xp
    problem, count, outside = system.problem, system.shape[1], spectrum.outside
    assert isinstance(problem, Regression)
    if count < 2:
        raise InputError("Leave-one-out needs two rows or more, but there is 1 sample.")
    if outside is None:
        gains, rest = -spectrum.kept(alphas), xp.broadcast_to(xp.ones(1), (count, 1))
    else:
        # U is square, so summing what the fit gives up avoids all cancellation.
        values = spectrum.values[:, None]
        least = xp.concatenate([spectrum.values, xp.ones(1)]).min()
        gains = 1 / (1 + (values / xp.maximum(xp.sqrt(alphas), LEAST_ROOT * least)) ** 2)
        rest = (outside * outside).sum(axis=1, keepdims=True)
        outside, rest = outside * (rest > OUTSIDE_NOISE), rest * (rest > OUTSIDE_NOISE)
    exact_scale = xp.concatenate([gains, xp.zeros((1, len(alphas)))]).max(axis=0)
    doubtful, smallest = xp.zeros(count, bool), int(alphas.argmin())

    def factors(basis: Array, rows: slice) -> Array:
        """One over one minus the leverages; zero for the rows that need a refit."""
        slack = (basis * basis) @ gains
        slack += rest[rows]
        if outside is None:
            sound = slack[:, smallest] > LEAST_SLACK
        else:
            sound = (slack > LEAST_SLACK * xp.where(rest[rows] > 0, 1.0, exact_scale)).all(axis=1)
        doubtful[rows] = ~sound
        slack += xp.where(sound, 0.0, xp.inf)[:, None]
        return xp.reciprocal(slack, out=slack)

    # Where U is kept for many runs of targets, these are worth keeping too.
    known = None
    if spectrum.left is not None and count * len(alphas) <= block_elements(backend):
        runs = cut(count, max(LEAST_TILE_ROWS, backend.tile_elements // max(1, len(gains))))
        known = xp.concatenate(backend.each(lambda at: factors(spectrum.basis(at), at), runs))

    def blocks(some: Spectrum) -> Callable[[slice], Block]:
        levels, missed = some.levels(), None
        if outside is not None and outside.size:
            missed = outside.T @ some.targets(some.system, slice(0, count), levels)

        def block(rows: slice) -> Block:
            basis = some.basis(rows)
            if outside is None:
                base = some.targets(some.system, rows, levels)
            else:
                base = None if missed is None else outside[rows] @ missed
            return Block(basis, base, factors(basis, rows) if known is None else known[rows])

        return block

    sums = _sweep(spectrum, system, gains, blocks, residuals)
    for row in backend.nonzero(doubtful).tolist():
        rows = positions(row_numbers(system, slice(0, count)), xp)
        others = decompose(problem.system(xp.concatenate([rows[:row], rows[row + 1 :]])))
        sums += held_out(others, problem.system(rows[row : row + 1]), alphas, residuals)
    return sums


def _sweep(
    spectrum: Spectrum,
    scored: System,
    gains: Array,
    blocks: Callable[[Spectrum], Callable[[slice], Block]],
    residuals: Array | None,
) -> Array:
    """Sum the squared residuals over tiles of `scored`, a run of targets at a time."""
    backend, xp, (rank, penalties) = scored.backend, scored.backend.xp, gains.shape
    gains, mixing = _compressed(spectrum, gains)
    width = gains.shape[1]
    sums = xp.empty((penalties, scored.shape[3]))

    def work(run: slice) -> None:
        some, targets = spectrum.with_targets(run), length(run)
        block = blocks(some)
        gained = (gains[:, :, None] * some.coordinates()[:, None, :]).reshape(rank, width * targets)

        def squares(rows: slice) -> tuple[Array]:
            basis, base, factors = block(rows)
            errors = (basis @ gained).reshape(len(basis), width, targets)
            if mixing is not None:
                errors = xp.matmul(mixing, errors)
            if base is not None:
                errors += base[:, None, :]
            if factors is not None:
                errors *= factors[:, :, None]
            if residuals is not None:
                residuals[row_numbers(scored, rows), :, run] = errors
            return (backend.squares(errors.reshape(1, len(basis), penalties * targets)),)

        fitting = backend.tile_elements // (penalties * targets + scored.shape[2])
        runs = cut(scored.shape[1], max(fitting, LEAST_TILE_ROWS, min(rank, 1024) // 2))
        sums[:, run] = scored.total(squares, runs)[0].reshape(penalties, targets)

    backend.each(work, spectrum.target_runs(penalties))
    return sums


def _compressed(spectrum: Spectrum, gains: Array) -> tuple[Array, Array | None]:
    """Fewer gains (r, q), and the mixing (penalties, q) that restores the rest, if that pays."""
    system, xp, (rank, penalties) = spectrum.system, spectrum.system.backend.xp, gains.shape
    values = spectrum.values[int(system.problem.intercept) :]
    if system.shape[3] < LEAST_MIXED_TARGETS or rank <= MIXING_COST * penalties:
        return gains, None
    if values[0] > MIXING_RANGE * values[-1]:
        return gains, None
    sizes = xp.abs(gains).max(axis=0)
    left, strengths, right = (part[0] for part in system.backend.svd((gains / sizes)[None]))
    tolerance = MIXING_TOLERANCE[system.problem.dtype.itemsize]
    count = int((strengths > tolerance * strengths[0]).sum())
    if count * (rank + MIXING_COST * penalties) >= rank * penalties:
        return gains, None
    return left[:, :count] * strengths[:count], right[:count].T * sizes[:, None]
