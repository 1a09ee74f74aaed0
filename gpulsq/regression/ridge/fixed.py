"""Fits at given penalties, with the intercept outside both the penalty and the norm."""

import numpy as np

from gpulsq import thresholds
from gpulsq.backend.protocol import Array
from gpulsq.batch import stacks
from gpulsq.options import solve_options
from gpulsq.regression.ridge.data import Regression
from gpulsq.regression.ridge.fits import Fits
from gpulsq.regression.ridge.line import Line, Singular, from_solver
from gpulsq.solvers import small
from gpulsq.solvers.system import System

__all__ = ["Singular", "of_problem", "of_small"]  # pickles from 0.1.0 look for Singular here


def of_small(
    X: Array, y: Array, weights: Array, intercept: bool, alpha: float, device: str | None
) -> Line | None:
    """For a small problem that the kernel takes as it comes."""
    options = solve_options("auto", alpha)
    solved = small.find(X, y, weights, options, device, intercept, not alpha) if y.size else None
    if solved is None or not solved.rank[0]:  # as when the weights are all zero
        return None
    if X.dtype == np.float32 and solved.gain[0] > thresholds.SINGLE_FIT_GAIN_LIMIT:
        return None  # the kernel does not know that the coefficients will be rounded
    return from_solver(solved, solved.spaces, int(intercept))


def of_problem(problem: Regression, alphas: np.ndarray) -> Line:
    """With one penalty, which the problem has too, or with a different one for each target."""
    rows = problem.present()
    if len(alphas) == 1 and _suits_solver(problem, problem.rows if rows is None else len(rows)):
        answer = stacks.find_answer(problem)
        spaces = (answer.whitener, answer.null) if problem.inference else None
        whole = System.whole(problem, problem.source)
        if line := from_solver(answer, spaces, int(problem.intercept), whole):
            return line
    fits = Fits(problem.sample(), np.unique(alphas), scored=False)
    return fits.line(problem.backend.xp.asarray(alphas))


def _suits_solver(problem: Regression, rows: int) -> bool:
    """On a wide X it takes d x d matrices for an intercept, or for the singular values."""
    if problem.options.ridge:
        return rows >= problem.columns or not problem.intercept
    return rows > problem.columns
