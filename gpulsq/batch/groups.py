"""One problem for each group of rows."""

from typing import Any

from gpulsq.batch import segments
from gpulsq.batch.labels import group_rows
from gpulsq.problem import Problem
from gpulsq.result import Solution
from gpulsq.solvers.auto import Answer


def solve(problem: Problem, labels: Any) -> Solution:
    backend = problem.backend
    with backend.session(problem.order):
        segments.prepare(problem, "solve_groups")
        keys, order, edges = group_rows(labels, problem.rows, backend, "groups")
        groups = segments.Segments(
            problem, order, edges[:-1], edges[1:], lambda group: f"group {keys[group]}"
        )
        members, _, _, targets = groups.shape
        answer = Answer(problem, members, targets)
        if members:
            groups.solve(backend.xp.arange(members), answer)
        found = segments.solution(problem, answer, len(keys))
    found.keys = keys
    return found
