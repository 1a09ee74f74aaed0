"""Solving in kernels, from sums alone: in double precision, or else in doubled precision.

The Gram matrix in doubled precision holds all that the promise needs up to a kappa of about 1e9,
and tells an exact dependence from a near one. What a kernel does not vouch for is left over.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from gpulsq import thresholds
from gpulsq.backend.kernels.cpu import CALL_CYCLES, cycles, is_tall
from gpulsq.backend.protocol import Array, Kernels, Limits, Solved, Tile
from gpulsq.doubled import Doubled
from gpulsq.operand import cut, length
from gpulsq.problem import Problem
from gpulsq.result import Method
from gpulsq.solvers import svd
from gpulsq.solvers.answer import Answer
from gpulsq.solvers.factorization import Factorization, Part
from gpulsq.solvers.system import (
    DOUBLED_KERNEL_COLUMNS,
    KERNEL_COLUMNS,
    Moments,
    System,
    largest_tile,
)
from gpulsq.thresholds import FEW_TARGETS

# With this many members or runs of targets, each thread takes whole ones of up to this many rows.
MANY_TASKS, WHOLE_ROWS = 8, 8192
LEAST_TARGETS, TARGETS_PER_COLUMN = 240, 4  # in a run, which forms the Gram matrix for itself
# From this many columns, refining a few targets costs less than sums in doubled precision.
REFINED_COLUMNS = 96
ROWS_PER_SHARED = 16  # with fewer rows for each column, much of the work comes after the sums
SAMPLE_ROWS, SAMPLE_ROWS_PER_COLUMN, ROWS_PER_SAMPLED = 512, 6, 12


def solve(system: System, answer: Answer) -> tuple[list[Part], list[System]]:
    """Record what is right. Returns parts that need only refining, and what is left over."""
    problem, backend, (members, rows, columns, targets) = (
        system.problem,
        system.backend,
        system.shape,
    )
    tall = is_tall(rows, columns, problem.options.ridge)
    if not (tall and members and rows and 0 < columns <= _most_columns(system, True)):
        return [], [system]
    least = max(LEAST_TARGETS, TARGETS_PER_COLUMN * columns)
    count = -(-targets // least)
    count = count if count >= MANY_TASKS else 1 << max(count - 1, 0).bit_length()  # shares evenly
    runs = cut(targets, -(-targets // count))
    short = cycles(rows, columns, min(targets, least)) <= CALL_CYCLES
    whole = short or (rows <= WHOLE_ROWS and members * len(runs) >= MANY_TASKS)
    kernels = backend.kernels(problem.work)
    kernel = backend.fused_solver(system.shape, problem.work)
    if not kernels and (not targets or problem.spectrum or problem.options.method in ("qr", "svd")):
        kernel = None  # a card's does the normal equations, and no more
    right = backend.xp.zeros((members, max(targets, 1)), bool)
    parts: list[Part] = []
    if not (kernel or kernels):
        return [], [system]
    with backend.kernel_threads():
        if kernel and (whole or not kernels):
            _solve_whole(system, kernel, answer, right)
        elif kernels:
            parts = _solve_long(system, kernels, runs, answer, right)
    if members == 1:
        left = backend.nonzero(~right[0])
        return parts, [system.with_targets(left[:targets])] if len(left) else []
    return parts, [system.select(backend.nonzero(~right.all(axis=1)))]


def _most_columns(system: System, plain: bool) -> int:
    if not plain or system.problem.options.method in ("qr", "svd"):
        return DOUBLED_KERNEL_COLUMNS
    _, rows, columns, _ = system.shape
    return KERNEL_COLUMNS * (2 if rows <= ROWS_PER_SHARED * columns else 1)


def comes_first(system: System) -> bool:
    """Whether kernels have had their turn by the time that a member reaches the ladder."""
    return system.shape[2] <= _most_columns(system, True)


def _limits(system: System, limits: Limits) -> Limits:
    members, rows, columns, targets = system.source.shape
    return limits.alone(rows * columns, targets) if members == 1 else limits


def _solve_whole(
    system: System, kernel: Callable[[Tile, Limits], Solved], answer: Answer, right: Array
) -> None:
    backend, (members, rows, columns, targets) = system.backend, system.shape
    room, each = largest_tile(backend) // 2, cycles(rows, columns, 0)
    # A card takes all that it has room for. Threads need enough tasks to share.
    most = max(members * cycles(rows, columns, targets) // (2 * MANY_TASKS), CALL_CYCLES)
    most = most if backend.kernel_types else 1 << 62
    at_once = min(room // rows, most // (cycles(rows, columns, 1) - each + 1))
    at_once = max(at_once, LEAST_TARGETS, TARGETS_PER_COLUMN * columns)
    own = min(targets, at_once)
    size = rows * (own + columns * (not system.source.shares_design)) + columns * (columns + own)
    each = cycles(rows, columns, own)
    count = max(min(room // size, most // each) & -8, 8 if each <= CALL_CYCLES else 1)

    def solve_task(task: tuple[slice, slice]) -> None:
        some = system.select(task[0]).with_targets(task[1])
        tile, limits = some.kernel_tile(slice(0, rows))
        _record(some, kernel(tile, _limits(some, limits)), answer, right, task)

    runs = [slice(first, min(first + count, members)) for first in range(0, members, count)]
    backend.each(solve_task, list(product(runs, cut(targets, at_once))))


def _solve_long(
    system: System, kernels: Kernels, runs: list[slice], answer: Answer, right: Array
) -> list[Part]:
    def solve_task(task: tuple[slice, slice]) -> Part | None:
        some = system.select(task[0]).with_targets(task[1])
        attempt = _attempt(some, kernels, refinable=length(task[1]) <= FEW_TARGETS)
        _record(some, attempt.solved, answer, right, task)
        if attempt.solved.all_right[0] or len(runs) > 1 or not (part := _part(some, attempt)):
            return None
        left = system.backend.nonzero(~right[task[0].start])
        right[task[0]] = True
        return part._replace(system=part.system.with_targets(left)) if len(left) else None

    tasks = list(product(cut(system.shape[0], 1), runs))
    # Threads share either the tasks or the rows of each, which gives the same bits.
    few_rows = system.shape[1] <= ROWS_PER_SHARED * system.shape[2]
    by_task = len(tasks) >= MANY_TASKS or few_rows
    found = system.backend.each(solve_task, tasks) if by_task else map(solve_task, tasks)
    return [part for part in found if part]


def confirmed(solved: Solved, problem: Problem) -> Solved:
    """For method="svd", with the rank confirmed and kappa found by the SVD of each triangle."""
    if problem.options.method != "svd":
        return solved
    upper = np.where(np.isnan(solved.cond)[:, None, None], 0.0, solved.upper)
    cond = svd.confirmed_cond(problem.backend, upper, solved.rank, problem.cutoff)
    known = ~np.isnan(cond)
    right, all_right = solved.right & known[:, None], solved.all_right & known
    return solved._replace(cond=cond, right=right, all_right=all_right)


def _record(
    system: System, solved: Solved, answer: Answer, right: Array, task: tuple[slice, slice]
) -> None:
    solved = confirmed(solved, system.problem)
    answer.record_solved(system.members, system.targets, solved)
    if length(task[1]):
        right[task] = solved.right
    else:
        right[task[0], 0] = solved.all_right


class _Attempt(NamedTuple):
    sums: Any  # plain or `Doubled`
    solved: Solved
    again: Callable[[], Solved]  # the same, with the whitener


def _attempt(system: System, kernels: Kernels, refinable: bool, **changes: Any) -> _Attempt:
    """For one member: the first precision that is right, or is good enough to refine from."""
    _, rows, columns, targets = system.shape
    refinable &= columns >= REFINED_COLUMNS or not targets
    sample = slice(0, min(rows, max(SAMPLE_ROWS, SAMPLE_ROWS_PER_COLUMN * columns)))
    limits = _limits(system, system.kernel_tile(slice(0, 0))[1])
    limits = limits._replace(**changes)

    def suffices(solved: Solved) -> bool:
        usable = solved.gain[0] <= thresholds.NORMAL_GAIN_LIMIT
        return bool(solved.all_right[0] or (refinable and usable))

    def solved_from(some: System, runs: list[slice], doubled: bool, before: Any) -> _Attempt:
        sums = some.kernel_sums(kernels, doubled, runs)
        own = limits
        if system.penalty is not None:
            at, own = (slice(None), *[np.arange(columns)] * 2), own._replace(ridge=0.0)
            sums[at] = sums[at] + system.penalty
        longest = length(runs[0])
        return _Attempt(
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


def _part(system: System, attempt: _Attempt) -> Part | None:
    """The attempt's factorization, if refinement can start from it."""
    problem, (_, _, columns, _), doubled = system.problem, system.shape, attempt.sums
    sums = doubled.high if isinstance(doubled, Doubled) else doubled
    solved = attempt.solved if attempt.solved.spaces else attempt.again()
    assert solved.spaces is not None
    rank, method, gain = int(solved.rank[0]), Method(int(solved.method[0])), solved.gain
    if rank < columns:  # rounding the whitener tilts its span
        usable = gain**0.5 * thresholds.RESIDUAL_ROUNDING <= problem.tolerance
    elif method == Method.NORMAL:
        usable = gain <= thresholds.NORMAL_GAIN_LIMIT
    else:
        usable = (solved.cond <= thresholds.CHOLESKY_QR_KAPPA_LIMIT) & (gain == gain)
    if not usable[0] or problem.options.method == "svd":
        return None
    whitener, null = solved.spaces
    squared = not isinstance(doubled, Doubled)
    factorization = Factorization(method, whitener, gain, solved.cond, squared=squared)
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
    members, rows, columns, _ = system.shape
    kernels = system.backend.kernels(system.problem.work)
    suits = members == system.source.shape[0] == 1 and columns <= _most_columns(system, plain)
    if not (kernels and suits and rows) or system.problem.options.method == "svd":
        return None
    changes: dict[str, Any] = {"whiten": True} | ({} if plain else {"plain": False})
    changes |= {} if tolerance is None else {"tolerance": tolerance}
    design = system.without_targets()
    part = _part(design, _attempt(design, kernels, tolerance is None, **changes))
    return part and part._replace(system=replace(part.system, targets=system.targets, moments=None))
