"""Handing a whole problem to a card's kernels. What they do not vouch for is left over."""

from itertools import product
from typing import NamedTuple

import numpy as np

from gpulsq.backend.kernels.cpu import is_tall
from gpulsq.backend.protocol import Array, CardKernels, Limits, RowSets, Tile, Workload
from gpulsq.operand import Index, cut, length
from gpulsq.problem import Problem
from gpulsq.solvers.answer import Answer

WHOLE_MEMBERS = RowSets()
# Groups and windows read their rows in any order, so all must be on the card: this many tiles.
TILES_AT_ONCE = 2
LEAST_ROWS_AT_ONCE = 4096  # where there are many targets too


class Found(NamedTuple):
    answer: Answer
    right: Array  # (problems, targets); None if nothing is left over
    all_right: Array  # (problems,); likewise


def kernels_for(problem: Problem) -> CardKernels | None:
    """The card's kernels, if they can serve this problem's columns and method."""
    if problem.options.factors_rows or not problem.rows * problem.source.shape[0]:
        return None
    return problem.backend.card_kernels(problem.work, problem.columns)


def serves_members(problem: Problem) -> bool:
    """Whether `solve` is the route for whole members. A wide A has a better one."""
    tall = is_tall(problem.rows, problem.columns, problem.options.ridge)
    return tall and kernels_for(problem) is not None


def arrays_in_place(problem: Problem) -> list[Array] | None:
    """A, b and any weights, if the caller had them on a card in a form that its kernels read.

    Input from the host never counts, so that its bits do not depend on whether it found room.
    """
    source, backend = problem.source, problem.backend
    operands = [part for part in (source.a, source.b, source.weights) if part is not None]
    if isinstance(problem.inputs["A"], np.ndarray):
        return None
    if all(operand.flat and backend.is_readable(operand.array) for operand in operands):
        return [operand.array for operand in operands]
    return None


def workload_of(problem: Problem, sets: RowSets = WHOLE_MEMBERS) -> Workload | None:
    """The whole problem, unless reading it at once would take too much memory."""
    members, rows, _, targets = problem.source.shape
    tiles = 1 if sets is WHOLE_MEMBERS else TILES_AT_ONCE
    fits = members * rows * _width(problem, targets) <= tiles * problem.backend.tile_elements
    if not (fits or arrays_in_place(problem)):
        return None
    return _piece(problem, slice(0, members), slice(0, targets), rows)._replace(sets=sets)


def limits_of(problem: Problem, sets: RowSets = WHOLE_MEMBERS) -> Limits:
    members, rows, columns, targets = problem.source.shape
    limits = problem.limits(Tile(None, None, problem.source.weights))
    limits = limits._replace(ones=int(problem.intercept))
    alone = members == 1 and sets is WHOLE_MEMBERS
    return limits.alone(rows * columns, targets) if alone else limits


def solve(problem: Problem, sets: RowSets = WHOLE_MEMBERS) -> Found | None:
    """None if the kernels do not serve it. Problem m * count + s is set s of member m."""
    if not (kernels := kernels_for(problem)):
        return None
    if workload := workload_of(problem, sets):
        solved = kernels.solve(workload, limits_of(problem, sets))
        right = None if solved.all_right is None else solved.right
        return Found(Answer.from_card(problem, solved), right, solved.all_right)
    return _solve_in_pieces(problem, kernels) if sets is WHOLE_MEMBERS else None


def _width(problem: Problem, targets: int) -> int:
    """How many numbers a row takes when it is copied."""
    return problem.columns + targets + (problem.source.weights is not None)


def _piece(problem: Problem, members: Index, targets: Index, rows_at_once: int) -> Workload:
    def read(rows: slice) -> Tile:
        return problem.source.read_for_kernel(members, rows, targets)

    shape = length(members), problem.rows, problem.columns, length(targets)
    return Workload(read, shape, rows_at_once, problem.dtype)


def _solve_in_pieces(problem: Problem, kernels: CardKernels) -> Found:
    """For input that is uploaded, converted or gathered, a tile at a time."""
    xp, room = problem.backend.xp, problem.backend.tile_elements
    members, rows, _, targets = problem.source.shape
    most_targets = min(targets, max(room // min(rows, LEAST_ROWS_AT_ONCE) - _width(problem, 0), 1))
    rows_at_once = max(room // _width(problem, most_targets), 1)
    answer, limits = Answer(problem, members, targets), limits_of(problem)
    right, all_right = xp.empty((members, targets), bool), xp.ones(members, bool)
    complete = True
    for some, run in product(cut(members, rows_at_once // rows), cut(targets, most_targets)):
        solved = kernels.solve(_piece(problem, some, run, min(rows_at_once, rows)), limits)
        answer.record_solved(some, run, solved)
        if not run.start:
            answer.record_solved_factor(some, solved)
        right[some, run] = solved.right
        if solved.all_right is not None:
            all_right[some] &= solved.all_right
            complete = False
    return Found(answer, None, None) if complete else Found(answer, right, all_right)
