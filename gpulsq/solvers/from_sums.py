"""One long problem in kernels: threads sum its rows, and one call factors the sums.

The Gram matrix in doubled precision holds all that the promise needs up to a kappa of about 1e9,
and tells an exact dependence from a near one. Past that, it still gives a factor to refine from.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpulsq import thresholds
from gpulsq.backend.protocol import Kernels, Limits, Solved
from gpulsq.doubled import Doubled
from gpulsq.operand import length
from gpulsq.result import Method
from gpulsq.solvers.factorization import Factorization, Part
from gpulsq.solvers.system import (
    DOUBLED_KERNEL_COLUMNS,
    KERNEL_COLUMNS,
    Moments,
    System,
)

# From this many columns, refining a few targets costs less than sums in doubled precision.
REFINED_COLUMNS = 96
ROWS_PER_SHARED = 16  # with fewer rows for each column, much of the work comes after the sums
# The first rows of a problem that has many times as many say which precision to start in.
SAMPLE_ROWS, SAMPLE_ROWS_PER_COLUMN, ROWS_PER_SAMPLED = 512, 6, 12


def suits(system: System, plain: bool = True) -> bool:
    """Whether kernels beat the BLAS at this width; in doubled precision, unless `plain`."""
    _, rows, columns, _ = system.shape
    if system.problem.options.factors_rows:
        return False
    most = KERNEL_COLUMNS * (3 if rows <= ROWS_PER_SHARED * columns else 1)
    # Singular values need R, which the other routes may find only by a Householder QR.
    if not plain or system.problem.spectrum:
        most = DOUBLED_KERNEL_COLUMNS
    return rows > 0 and 0 < columns <= most


def limits_for(system: System, limits: Limits) -> Limits:
    members, rows, columns, targets = system.source.shape
    return limits.alone(rows * columns, targets) if members == 1 else limits


class Attempt(NamedTuple):
    sums: Any  # plain or `Doubled`
    solved: Solved
    again: Callable[[], Solved]  # the same, with the whitener


def attempt(system: System, kernels: Kernels, refinable: bool, **changes: Any) -> Attempt:
    """For one member: the first precision that is right, or is good enough to refine from."""
    _, rows, columns, targets = system.shape
    refinable &= columns >= REFINED_COLUMNS or not targets
    sample = slice(0, min(rows, max(SAMPLE_ROWS, SAMPLE_ROWS_PER_COLUMN * columns)))
    limits = limits_for(system, system.kernel_tile(slice(0, 0))[1])._replace(**changes)

    def suffices(solved: Solved) -> bool:
        usable = solved.gain[0] <= thresholds.NORMAL_GAIN_LIMIT
        return bool(solved.all_right[0] or (refinable and usable))

    def solved_from(some: System, runs: list[slice], doubled: bool, before: Any) -> Attempt:
        sums, own = some.kernel_sums(kernels, doubled, runs), limits
        if system.penalty is not None:
            at, own = (slice(None), *[np.arange(columns)] * 2), own._replace(ridge=0.0)
            sums[at] = sums[at] + system.penalty
        longest = length(runs[0])
        return Attempt(
            sums,
            kernels.solve_sums(sums, longest, own, before),
            lambda: kernels.solve_sums(sums, longest, own._replace(whiten=True)),
        )

    plain, before = limits.plain, None
    if plain and rows >= ROWS_PER_SAMPLED * sample.stop:
        # With several targets only A is judged, so that no target's bits depend on another.
        judged = system if targets == 1 else system.without_targets()
        plain = suffices(solved_from(judged, [sample], False, None).solved)
    if plain:
        found = solved_from(system, system.kernel_runs(), False, None)
        if suffices(found.solved):
            return found
        before = found.solved
    return solved_from(system, system.kernel_runs(), True, before)


def part_of(system: System, found: Attempt) -> Part | None:
    """The attempt's factorization, if refinement can start from it."""
    problem, columns, squared = system.problem, system.shape[2], not isinstance(found.sums, Doubled)
    sums = found.sums if squared else found.sums.high
    solved = found.solved if found.solved.spaces else found.again()
    assert solved.spaces is not None
    rank, gain = int(solved.rank[0]), solved.gain
    if rank < columns:  # rounding the whitener tilts its span
        usable = gain**0.5 * thresholds.RESIDUAL_ROUNDING <= problem.tolerance
    elif squared:
        usable = gain <= thresholds.NORMAL_GAIN_LIMIT
    else:
        usable = (solved.cond <= thresholds.CHOLESKY_QR_KAPPA_LIMIT) & (gain == gain)
    if not usable[0] or np.isnan(solved.cond[0]):
        return None
    whitener, null = solved.spaces
    factorization = Factorization(Method.NORMAL, whitener, gain, solved.cond, squared=squared)
    if rank < columns:
        spaces = {"basis": whitener[:, :, :rank], "null": null[:, :, : columns - rank]}
        factorization = replace(factorization, inverse=np.eye(rank)[None], **spaces)
    squares = sums[:, :columns].diagonal(axis1=1, axis2=2)
    moments = Moments(sums[:, :columns, columns:], sums[:, columns, columns:])
    norms = np.sqrt(np.where(squares > 0, squares, 1.0))
    if system.penalty is None and problem.options.ridge:
        system = system.penalized()
    return Part(replace(system, norms=norms, moments=moments), factorization)


def factorize(system: System, plain: bool = True, tolerance: float | None = None) -> Part | None:
    """The factorization of one member, where kernels can find it.

    It is one to refine from or, given a `tolerance`, as good as can be had towards that.
    """
    kernels, alone = system.backend.kernels(system.problem.work), system.source.shape[0] == 1
    if not (kernels and alone and system.shape[0] and suits(system, plain)):
        return None
    changes: dict[str, Any] = {"whiten": True} | ({} if plain else {"plain": False})
    changes |= {} if tolerance is None else {"tolerance": tolerance}
    design = system.without_targets()
    part = part_of(design, attempt(design, kernels, tolerance is None, **changes))
    return part and part._replace(system=replace(part.system, targets=system.targets, moments=None))
