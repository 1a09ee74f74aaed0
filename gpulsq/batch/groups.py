"""One problem for each group of rows."""

from typing import Any

from gpulsq.batch import segments, stacks
from gpulsq.batch.labels import Grouping, group_rows_of
from gpulsq.problem import Problem
from gpulsq.result import Solution
from gpulsq.solvers import on_card
from gpulsq.solvers.answer import Answer


def solve(problem: Problem, labels: Any) -> Solution:
    with problem.backend.session(problem.order):
        grouping, _ = group_rows_of(problem, labels, "groups")
        found = stacks.solution(problem, find_answer(problem, grouping), len(grouping.keys))
    found.keys = grouping.keys
    return found


def find_answer(problem: Problem, grouping: Grouping) -> Answer:
    """Its member m * groups + g is group g of the problem's member m."""
    segments.prepare(problem, "solve_groups")
    backend, (keys, order, edges, _) = problem.backend, grouping
    groups = segments.Segments(problem, order, edges[:-1], edges[1:], lambda g: f"group {keys[g]}")
    members, _, _, targets = groups.shape
    if found := on_card.solve(problem, grouping.sets):
        if found.all_right is not None:
            groups.solve(backend.nonzero(~found.all_right), found.answer)
        return found.answer
    answer = Answer(problem, members, targets)
    groups.solve(backend.xp.arange(members), answer)
    return answer
