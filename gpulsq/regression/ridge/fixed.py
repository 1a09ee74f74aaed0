"""Fits at given penalties, with the intercept outside both the penalty and the norm."""

from collections.abc import Callable
from copy import copy
from typing import NamedTuple

import numpy as np

from gpulsq.backend.devices import backend_of
from gpulsq.backend.protocol import Array, Solved
from gpulsq.batch import stacks
from gpulsq.options import Options, solve_options
from gpulsq.problem import Problem
from gpulsq.regression.ridge.data import Regression
from gpulsq.regression.ridge.spectrum import decompose, for_coefficients
from gpulsq.regression.ridge.svd import graded_svd
from gpulsq.solvers import small
from gpulsq.solvers.answer import Answer
from gpulsq.solvers.system import System

CHECKED_ROWS = 256


class Singular(NamedTuple):
    """What the singular values of the centred X come from. They cost more than the fit."""

    rank: int
    source: Array  # the values themselves, or a root (d, r) of the Gram matrix's pseudoinverse
    null: Array | None = None  # (d, q): what is still to be projected out of that root

    def values(self) -> Array:
        """As many as the rank, in descending order."""
        if self.source.ndim == 1:
            return self.source
        root, backend = self.source, backend_of(self.source)
        if self.null is not None:
            root = root - self.null @ _projection(self.null, root)
        return 1 / graded_svd(backend, root, most=self.rank).values[: self.rank][::-1]


class Line(NamedTuple):
    """On the problem's device."""

    coef: Array  # (d, k)
    intercept: Array | None  # (k,)
    method: int
    singular: Singular | None = None  # without a penalty

    def moved(self, move: Callable[[Array], Array]) -> "Line":
        def each(*arrays: Array) -> list[Array]:
            return [None if array is None else move(array) for array in arrays]

        coef, intercept = each(self.coef, self.intercept)
        singular = self.singular and Singular(self.singular.rank, *each(*self.singular[1:]))
        return Line(coef, intercept, self.method, singular)


def of_small(
    X: Array, y: Array, weights: Array, intercept: bool, alpha: float, device: str | None
) -> Line | None:
    """For a small problem that the kernel takes as it comes."""
    options = solve_options("auto", alpha)
    solved = small.find(X, y, weights, options, device, intercept, not alpha) if y.size else None
    if solved is None or not solved.rank[0]:  # as when the weights are all zero
        return None
    return _from_solver(solved, solved.spaces, int(intercept))


def of_problem(problem: Regression, alphas: np.ndarray) -> Line:
    """With one penalty, which the problem has too, or with a different one for each target."""
    rows, alpha = problem.present(), problem.options.ridge
    spare = (problem.rows if rows is None else len(rows)) - problem.columns
    # The solver's route for a wide X has no intercept and no null space.
    if (spare >= 0 or not problem.intercept) if alpha else (spare > 0 and not alphas.any()):
        answer = stacks.find_answer(problem)
        spaces = (answer.whitener, answer.null) if problem.inference else None
        if line := _from_solver(answer, spaces, int(problem.intercept), problem):
            return line
    problem = copy(problem)  # the spectrum is that of X alone, and needs its null space
    problem.options, problem.inference = Options(), True
    spectrum = for_coefficients(decompose(problem.sample(), alpha))
    coef, level = spectrum.solve(problem.backend.xp.asarray(alphas))
    values = spectrum.values[int(problem.intercept) :]
    return Line(coef, level, spectrum.method, Singular(len(values), values))


def _from_solver(
    found: Solved | Answer,
    spaces: tuple[Array, Array] | None,
    first: int,
    problem: Regression | None = None,
) -> Line | None:
    """The solver's x is shortest with the intercept counted. `spaces` come without a penalty."""
    x, rank, singular = found.x[0], int(found.rank[0]), None
    null = None
    if first and rank < len(x):
        if spaces is None:  # the penalty was lost in rounding
            return None
        null = spaces[1][0, :, : len(x) - rank]
        slide = null @ _projection(null[1:], x[1:])
        x, null = (x - slide, null[1:]) if _keeps_the_fit(problem, x, slide) else (x, null[1:])
    if spaces is not None:
        singular = Singular(rank - first, spaces[0][0, first:, :rank], null)
    return Line(x[first:], x[0] if first else None, int(found.method[0]), singular)


def _keeps_the_fit(problem: Regression | None, x: Array, slide: Array) -> bool:
    """On some of the rows. A long slide along a direction that is only nearly null does not."""
    if problem is None:  # the kernel vouches only for exact dependence
        return True
    step = max(problem.rows // (CHECKED_ROWS + problem.columns), 1)
    design = System.whole(problem, problem.source).without_targets()
    a = design.weighted(slice(0, problem.rows, step))[0][0]
    xp, share = problem.backend.xp, problem.tolerance**0.5
    return bool(xp.abs(a @ slide).max() <= share * xp.abs(a @ x).max())


def _projection(a: Array, b: Array) -> Array:
    """The x that brings a x nearest to b."""
    options, device = solve_options(), backend_of(a).name
    found = small.find(a, b, None, options, device)
    return (found or stacks.find_answer(Problem(a, b, None, options, device))).x[0]
