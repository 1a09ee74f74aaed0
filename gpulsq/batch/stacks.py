"""A whole problem, be it one system or a stack, from the gate to its Solution."""

from typing import Any

import numpy as np

from gpulsq.backend.protocol import Array
from gpulsq.operand import Index, cut
from gpulsq.problem import Problem
from gpulsq.result import Solution
from gpulsq.solvers import auto, on_card
from gpulsq.solvers.answer import Answer
from gpulsq.solvers.system import System


def solve(problem: Problem) -> Solution:
    with problem.backend.session(problem.order):
        return solution(problem, find_answer(problem))


def solution(problem: Problem, answer: Answer, segments: int | None = None) -> Solution:
    """In the user's shape and place. Any groups or windows, `segments` of them, come first."""
    layout = problem.layout if segments is None else problem.layout.segmented(segments)

    def shaped(values: Array, dtype: Any, per_problem: bool = False) -> Array:
        return problem.delivered(layout.shaped(values, dtype, per_problem))

    return Solution(
        x=shaped(answer.x, problem.dtype),
        rss=shaped(answer.rss, problem.real_dtype),
        ok=shaped(~problem.backend.xp.isnan(answer.rss) if answer.ok is None else answer.ok, bool),
        rank=shaped(answer.rank, np.int64, per_problem=True),
        cond=shaped(answer.cond, problem.real_dtype, per_problem=True),
        method=shaped(answer.method, np.int8, per_problem=True),
    )


def find_answer(problem: Problem) -> Answer:
    backend = problem.backend
    if on_card.serves_members(problem):
        return _find_on_card(problem)
    whole = System.whole(problem, problem.source)
    members, _, _, targets = whole.shape
    answer, gaps = Answer(problem, members, targets), targets_with_gaps(problem)
    if gaps is None:
        auto.solve(whole, answer)
        return answer

    # Each target with gaps is a problem of its own. Those of one A without any still share it.
    rest: Index = slice(0, members * targets)
    if members == 1 and len(complete := backend.nonzero(~gaps[0])):
        auto.solve(whole.with_targets(complete), answer)
        rest = backend.nonzero(gaps[0])
    problem.separate_targets()
    answer.separate_targets()
    auto.solve(System.whole(problem, problem.source).select(rest), answer)
    return answer


def _find_on_card(problem: Problem) -> Answer:
    """There, setting the complete targets apart would take a copy of them."""
    separate_targets_with_gaps(problem)
    found = on_card.solve(problem)
    assert found is not None
    if found.all_right is None:
        return found.answer
    whole = System.whole(problem, problem.source)
    if whole.shape[0] == 1:
        left = whole.with_targets(problem.backend.nonzero(~found.right[0]))
    else:
        left = whole.select(problem.backend.nonzero(~found.all_right))
    auto.solve(left, found.answer)
    return found.answer


def separate_targets_with_gaps(problem: Problem) -> None:
    """If some target has gaps, make every target a member."""
    if problem.options.missing != "drop" or problem.source.shape[3] < 2:
        return
    kernels, arrays = on_card.kernels_for(problem), on_card.arrays_in_place(problem)
    if kernels and arrays:
        has_gaps = bool(kernels.checksums([arrays[1]])[0, 1])
    else:
        has_gaps = targets_with_gaps(problem) is not None
    if has_gaps:
        problem.separate_targets()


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
