"""Sharing out a system among the CPU's kernels. What they do not vouch for is left over."""

from itertools import product

from gpulsq.backend.kernels.cpu import CALL_CYCLES, cycles, is_tall
from gpulsq.backend.protocol import Array, Kernels, Solved
from gpulsq.operand import cut, cut_every, length
from gpulsq.solvers import from_sums
from gpulsq.solvers.answer import Answer
from gpulsq.solvers.factorization import Part
from gpulsq.solvers.system import (
    System,
    largest_tile,
)
from gpulsq.thresholds import FEW_TARGETS, targets_in_run

# With this many members or runs of targets, each thread takes whole ones of up to this many rows.
MANY_TASKS, WHOLE_ROWS = 8, 8192


def solve(system: System, answer: Answer) -> tuple[list[Part], list[System]]:
    """Record what is right. Returns parts whose targets need refining, and what is left over."""
    problem, backend = system.problem, system.backend
    members, rows, columns, targets = system.shape
    if not (members and is_tall(rows, columns, problem.options.ridge) and from_sums.suits(system)):
        return [], [system]
    if not (kernels := backend.kernels(problem.work)):
        return [], [system]
    least = targets_in_run(columns)
    count = -(-targets // least)
    count = count if count >= MANY_TASKS else 1 << max(count - 1, 0).bit_length()  # shares evenly
    runs = cut(targets, -(-targets // count))
    short = cycles(rows, columns, min(targets, least)) <= CALL_CYCLES
    whole = short or (rows <= WHOLE_ROWS and members * len(runs) >= MANY_TASKS)
    right = backend.xp.zeros((members, max(targets, 1)), bool)
    parts: list[Part] = []
    with backend.kernel_threads():
        if not whole:
            parts = _solve_long(system, kernels, runs, answer, right)
        else:
            _solve_whole(system, kernels, answer, right)
    if system.masked:  # the CPU's kernels give zeros where there are no rows
        unfitted = (answer.rss[system.members][:, system.targets] == 0).all(axis=1)
        unfitted = backend.nonzero(unfitted | (answer.rank[system.members] == 0))
        if len(unfitted):
            right[unfitted] |= answer.forget_rowless(system.select(unfitted))[:, None]
    if members == 1:
        left = backend.nonzero(~right[0])
        return parts, [system.with_targets(left[:targets])] if len(left) else []
    return parts, [system.select(backend.nonzero(~right.all(axis=1)))]


def _solve_whole(system: System, kernels: Kernels, answer: Answer, right: Array) -> None:
    backend, (members, rows, columns, targets) = system.backend, system.shape
    room, each = largest_tile(backend) // 2, cycles(rows, columns, 0)
    # Threads need enough tasks to share.
    most = max(members * cycles(rows, columns, targets) // (2 * MANY_TASKS), CALL_CYCLES)
    at_once = min(room // rows, most // (cycles(rows, columns, 1) - each + 1))
    at_once = max(at_once, targets_in_run(columns))
    own = min(targets, at_once)
    size = rows * (own + columns * (not system.source.shares_design)) + columns * (columns + own)
    each = cycles(rows, columns, own)
    count = max(min(room // size, most // each), 1)
    if count >= 8 or (members >= 8 and each <= CALL_CYCLES):
        count = max(count & -8, 8)  # whole vectors of members

    def solve_task(task: tuple[slice, slice]) -> None:
        some = system.select(task[0]).with_targets(task[1])
        tile, limits = some.kernel_tile(slice(0, rows))
        _record(some, kernels.solve(tile, from_sums.limits_for(some, limits)), answer, right, task)

    backend.each(solve_task, list(product(cut_every(members, count), cut(targets, at_once))))


def _solve_long(
    system: System, kernels: Kernels, runs: list[slice], answer: Answer, right: Array
) -> list[Part]:
    problem = system.problem

    def solve_task(task: tuple[slice, slice]) -> Part | None:
        some = system.select(task[0]).with_targets(task[1])
        # A plain factor that needs refining is too rough for covariances and singular values.
        refinable = length(task[1]) <= FEW_TARGETS and not (problem.inference or problem.spectrum)
        found = from_sums.attempt(some, kernels, refinable)
        _record(some, found.solved, answer, right, task)
        if right[task[0]].all() or len(runs) > 1 or not (part := from_sums.part_of(some, found)):
            return None
        left = system.backend.nonzero(~right[task[0].start, : some.shape[3]])
        right[task[0]] = True
        return part._replace(system=part.system.with_targets(left))

    tasks = list(product(cut(system.shape[0], 1), runs))
    # Threads share either the tasks or the rows of each, which gives the same bits.
    few_rows = system.shape[1] <= from_sums.ROWS_PER_SHARED * system.shape[2]
    by_task = len(tasks) >= MANY_TASKS or few_rows
    found = system.backend.each(solve_task, tasks) if by_task else map(solve_task, tasks)
    return [part for part in found if part]


def _record(
    system: System, solved: Solved, answer: Answer, right: Array, task: tuple[slice, slice]
) -> None:
    answer.record_solved(system.members, system.targets, solved)
    if not task[1].start:  # so that the bits do not depend on which run ends last
        answer.record_solved_factor(system.members, solved)
    if length(task[1]):
        right[task] = solved.right
    else:
        right[task[0], 0] = solved.all_right
