"""A whole problem, be it one system or a stack, from the gate to its Solution."""

from gpulsq.backend.protocol import Array
from gpulsq.operand import cut
from gpulsq.problem import Problem
from gpulsq.result import Solution
from gpulsq.solvers import auto
from gpulsq.solvers.auto import Answer
from gpulsq.solvers.system import System


def solve(problem: Problem) -> Solution:
    with problem.backend.session(problem.order):
        return solution(problem, _answer(problem))


def solution(problem: Problem, answer: Answer) -> Solution:
    xp = problem.backend.xp
    return Solution(
        x=problem.shaped(answer.x.swapaxes(1, 2), problem.dtype),
        rss=problem.shaped(answer.rss, problem.real_dtype),
        ok=problem.shaped(~xp.isnan(answer.rss), bool),
        rank=problem.shaped(answer.rank, xp.int64, per_problem=True),
        cond=problem.shaped(answer.cond, problem.real_dtype, per_problem=True),
        method=problem.shaped(answer.method, xp.int8, per_problem=True),
    )


def _answer(problem: Problem) -> Answer:
    gaps = targets_with_gaps(problem)
    if gaps is not None:
        problem.separate_targets()
    members, _, _, targets = problem.source.shape
    answer = Answer(problem, members, targets)
    auto.solve(System.whole(problem, problem.source, masked=gaps is not None), answer)
    return answer


def targets_with_gaps(problem: Problem) -> Array | None:
    """Under missing="drop", which (member, target) pairs have a NaN in b; None if none has."""
    backend, xp, b = problem.backend, problem.backend.xp, problem.source.b
    members, rows, targets = b.shape
    if problem.options.missing != "drop" or not members * rows * targets:
        return None
    gaps = xp.zeros((members, targets), bool)
    size = 4 * backend.tile_elements

    def mark(block: tuple[slice, slice]) -> None:
        some, columns = block
        for run in cut(rows, size // ((some.stop - some.start) * (columns.stop - columns.start))):
            gaps[some, columns] |= xp.isnan(b.read(some, run, columns)).any(axis=1)

    blocks = [
        (m, k) for m in cut(members, size // (rows * targets)) for k in cut(targets, size // 32)
    ]
    backend.each(mark, blocks)
    return gaps if gaps.any() else None
