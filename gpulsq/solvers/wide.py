"""Wide problems, through the tall matrix A': the minimum-norm x is A'y with A A' y = b.

That costs n^2 d, where the general route would work with d x d matrices. It scales A's rows and
not its columns, so it declines members whose columns differ too much in size for that.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from gpulsq import thresholds
from gpulsq.backend.protocol import Array, Tile
from gpulsq.doubled import Doubled
from gpulsq.operand import Index, length, positions
from gpulsq.problem import Problem
from gpulsq.solvers import from_sums, ladder, survey
from gpulsq.solvers.extended import extended_product
from gpulsq.solvers.factorization import Part, Transposed
from gpulsq.solvers.refine import Goal, refine
from gpulsq.solvers.system import Moments, System
from gpulsq.source import Arrays, Source


def factorize(system: System) -> tuple[list[Part], Array]:
    """The parts that this route can solve, and the members that it leaves."""
    backend, xp, problem = system.backend, system.backend.xp, system.problem
    (count, rows, _, _), ridge = system.shape, problem.options.ridge
    a, _, weights = system.without_targets().tile(slice(0, rows))
    a = xp.broadcast_to(a, (count, *a.shape[1:]))
    squares = backend.squares(a)
    row_squares = backend.squares(a.swapaxes(1, 2))
    weights = xp.ones((count, rows)) if weights is None else weights[:, :, 0] + xp.zeros((count, 1))

    # A row that does not exist becomes the equation y = 0.
    penalty = xp.where(weights == 0, 1.0, ridge / weights)
    ordinary = survey.in_range(row_squares + penalty).all(axis=1) & xp.isfinite(weights).all(axis=1)
    # A ridge is part of every column, so that none is smaller than it.
    squares = squares + ridge / xp.maximum(weights.max(axis=1, keepdims=True), 1e-300)
    ordinary &= (survey.in_range(squares) | (squares == 0)).all(axis=1)
    smallest = xp.where(squares > 0, squares, xp.inf).min(axis=1)
    spread = xp.sqrt(xp.maximum(squares.max(axis=1) / smallest, 1.0))
    uniform = (weights == weights[:, :1]).all(axis=1)

    flipped = a.conj().swapaxes(1, 2) if a.dtype.kind == "c" else a.swapaxes(1, 2)
    source = Arrays.of(backend, flipped, flipped[:, :, :0])
    penalized = ridge > 0 or bool((weights == 0).any())
    transposed = System.whole(problem, source, penalty=penalty if penalized else None)
    transposed = transposed.select(backend.nonzero(ordinary))
    parts, left = [], xp.ones(count, bool)
    if not transposed.shape[0]:
        return [], backend.nonzero(left)
    # Refining many targets, or any of a small problem, costs more than a better factor.
    refined = rows >= from_sums.REFINED_COLUMNS and system.shape[3] <= thresholds.FEW_TARGETS
    tolerance = (
        None if refined or not backend.kernels(problem.work) else problem.tolerance / 2 / spread[0]
    )
    if part := from_sums.factorize(transposed, tolerance=tolerance):
        found: Iterable[Part] = [part]
    else:
        found = ladder.factorize(transposed, raises=False)
    for flipped_system, factorization, _ in found:
        members = positions(flipped_system.members, xp)
        noise = factorization.gain * spread[members] * thresholds.UNIT_ROUNDOFF**2
        usable = noise <= max(problem.tolerance, thresholds.TOLERANCE["double"])
        if problem.real_dtype.itemsize == 4:  # the fit must survive the rounding of x
            by_row = backend.squares(factorization.matrix().swapaxes(1, 2))
            gain = (by_row * (weights[members] != 0)).max(axis=1) * squares[members].max(axis=1)
            usable &= gain <= thresholds.SINGLE_FIT_GAIN_LIMIT
        if factorization.rank < rows:
            # Then the weights matter, and the rank must be the one that unit columns would give.
            same_rank = spread[members] * problem.cutoff * problem.promised_kappa <= 1
            usable &= uniform[members] & same_rank & (not penalized)
        if problem.options.rcond is not None:
            # The transpose's singular values are A's only without weights or a ridge.
            size = (row_squares * weights).sum(axis=1)[members] + ridge
            usable &= (uniform[members] & (not penalized)) | (
                ridge > problem.options.rcond**2 * size
            )
        chosen = backend.nonzero(usable)
        if len(chosen):
            members = members[chosen]
            left[members] = False
            present = (weights[members] != 0).sum(axis=1)
            flipped_part = Transposed(flipped_system.select(chosen), spread[members], present)
            part = Part(system.select(members), factorization.select(chosen), flipped_part)
            if system.shape[3] > system.shape[2] and _needs_no_refining(part):
                operator = _product(flipped_part.system, part.factorization.matrix())
                operator = operator @ part.factorization.matrix().conj().swapaxes(1, 2)
                part = part._replace(transposed=flipped_part._replace(operator=operator))
            parts.append(part)
    return parts, backend.nonzero(left)


def _tolerance(part: Part, problem: Problem) -> Array:
    """(m, 1): the error allowed in y, for unit rows."""
    assert part.transposed is not None
    spread = part.transposed.spread
    if problem.options.ridge:
        # y is then huge wherever A' is nearly singular, and x does not grow with it.
        spread = spread * 10 * part.factorization.gain**0.5
    return problem.tolerance / spread[:, None]


def _needs_no_refining(part: Part, problem: Problem | None = None) -> bool:
    factorization, gain = part.factorization, part.factorization.gain[:, None]
    error = gain**0.5 * thresholds.RESIDUAL_ROUNDING
    if factorization.squared:
        error = gain * thresholds.GRAM_ROUNDING
    tolerance = _tolerance(part, problem or part.system.problem)
    return factorization.basis is None and bool((2 * error <= tolerance).all())


def _product(flipped: System, y: Array) -> Array:
    return flipped.tile(slice(0, flipped.shape[1])).a @ y


def solve(system: System, part: Part) -> tuple[Array, Array]:
    """x and rss for `system`, which is the part's own with some of its targets."""
    backend, xp, factorization = system.backend, system.backend.xp, part.factorization
    assert part.transposed is not None and system.moments is not None
    count, rows, _, targets = system.shape
    b = xp.broadcast_to(system.tile(slice(0, rows)).b, (count, rows, targets))
    if part.transposed.operator is not None:
        x = part.transposed.operator @ b
    elif _needs_no_refining(part, system.problem):
        y = factorization.expand(factorization.coordinates(backend, b))
        x = _product(part.transposed.system, y)
    else:
        x = _refined(system, part, b)
    if factorization.rank == rows and not system.problem.options.ridge:
        return x, system.moments.squares * 0.0  # an exact fit; NaN targets stay NaN
    return x, system.residual_squares(x)


def _refined(system: System, part: Part, b: Array) -> Array:
    backend, xp, (count, _, columns, targets) = system.backend, system.backend.xp, system.shape
    assert part.transposed is not None
    flipped = part.transposed.system
    flipped = replace(
        flipped,
        problem=system.problem,  # a Factor's parts were made for a problem with no b
        source=_WithZeroTargets(flipped.source, targets, xp),
        targets=slice(0, targets),
        offset=b,
        moments=Moments(b, xp.zeros((count, targets))),
    )
    tolerance = _tolerance(part, system.problem)
    y, low, _, _ = refine(flipped, part.factorization, Goal(tolerance / 2))

    # x = A'y cancels by up to kappa.
    loss = float((xp.sqrt(part.factorization.gain) * thresholds.RESIDUAL_ROUNDING).max())
    excess = 2 * loss / float(tolerance.min())
    bits = next((b for b in thresholds.EXTRA_BITS if excess <= 2.0**b), thresholds.EXTRA_BITS[-1])
    pair = Doubled(y, 0.0 if low is None else low)
    x = xp.empty((count, columns, targets), xp.result_type(y.dtype, b.dtype))

    def fill(run: slice) -> None:
        block = flipped.tile(run).a
        x[:, run] = (
            extended_product(backend, block, flipped.norms, pair, bits) if bits else block @ y
        )

    backend.each(fill, flipped.row_runs())
    return x


class _WithZeroTargets(Source):
    def __init__(self, source: Source, targets: int, xp: Any) -> None:
        self.source, self.xp = source, xp
        self.shape = (*source.shape[:3], targets)

    def read(self, members: Index, rows: slice, targets: Index) -> Tile:
        a = self.source.read(members, rows, slice(0, 0)).a
        return Tile(a, self.xp.zeros((*a.shape[:2], length(targets))), None)
