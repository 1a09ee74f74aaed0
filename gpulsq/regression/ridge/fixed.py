"""Fits at given penalties, with the intercept outside both the penalty and the norm."""

from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpulsq.backend.protocol import Array
from gpulsq.batch import stacks
from gpulsq.options import Options
from gpulsq.problem import Problem
from gpulsq.regression.ridge.centring import Centring
from gpulsq.regression.ridge.data import Regression
from gpulsq.regression.ridge.spectrum import decompose, for_coefficients
from gpulsq.regression.ridge.svd import graded_svd
from gpulsq.result import Method
from gpulsq.solvers import auto, ladder
from gpulsq.solvers.answer import Answer
from gpulsq.solvers.factorization import accurate
from gpulsq.solvers.system import System


class Line(NamedTuple):
    """On the problem's device."""

    coef: Array  # (d, k)
    intercept: Array  # (k,)
    method: Method
    values: Array | None = None  # the centred X's singular values, as many as its rank


def least_squares(problem: Regression) -> Line:
    """With no penalty. `problem` must be for inference."""
    backend, xp, first = problem.backend, problem.backend.xp, int(problem.intercept)
    rows = problem.present()
    if (problem.rows if rows is None else len(rows)) <= problem.columns:
        return from_spectrum(problem, np.zeros(1))
    whole = System.whole(problem, problem.source)
    (part,) = auto.factorize(whole)
    system, factorization, rank = part.system, part.factorization, part.factorization.rank
    # An answer for inference would spend a pass in doubled precision on its whitener.
    plain = copy(problem)
    plain.inference = False
    answer = Answer(plain, 1, whole.shape[3])
    auto.solve_parts([part._replace(system=replace(system, problem=plain))], whole, answer)
    units = 1.0 if system.a_scale is None else system.a_scale[0, :, None]
    x, whitener = answer.x[0], accurate(system, factorization).matrix()[0] * units
    if first and rank < problem.columns:
        # The solver's x is shortest with the intercept counted. Slide it along the null space.
        assert factorization.null is not None
        null, both = factorization.null[0] * units, xp.concatenate([x, whitener], axis=1)
        both -= null @ _solve(problem, null[1:], both[1:], 0.0)[0]
        x, whitener = both[:, : x.shape[1]].astype(problem.dtype), both[:, x.shape[1] :]
    # These rows of the whitener are a root of the centred Gram matrix's pseudoinverse.
    inverses = graded_svd(backend, whitener[first:], most=rank - first).values
    values = 1 / inverses[: rank - first][::-1]
    return _line(problem, x, Method(int(answer.method[0])))._replace(values=values)


def ridge(problem: Regression) -> Line:
    """With the problem's own penalty, which is not zero."""
    sample, alpha, xp = problem.sample(), problem.options.ridge, problem.backend.xp
    _, count, columns, targets = sample.shape
    if count < columns and problem.intercept:
        if count == 1 or targets > columns:  # centring would copy all the targets
            return from_spectrum(problem, np.array([alpha]))
        centring, every = Centring(sample), slice(0, targets)
        design, centred = xp.empty((count - 1, columns - 1)), xp.empty((count - 1, targets))
        means = sample.origin + centring.apply(sample.x(sample.every), design)
        levels = sample.levels(every) + centring.apply(sample.y(sample.every, every), centred)
        if not xp.isfinite(means).all():
            ladder.first_pass(sample.system().without_targets(), use_gram=False)  # names any NaN
        problem.require_finite(levels[None])
        coef, method = _solve(problem, design, centred, alpha)
        level = levels - means @ coef
        return Line(coef.astype(problem.dtype), level.astype(problem.dtype), method)
    answer = stacks.find_answer(problem)
    if problem.intercept and int(answer.rank[0]) < columns:
        # The penalty was lost in rounding, and the solver's norm counts the intercept.
        X, y, weights = map(problem.inputs.get, ("A", "b", "weights"))
        plain = Regression(X, y, weights, True, problem.backend.name)
        return from_spectrum(plain, np.array([alpha]))
    return _line(problem, answer.x[0], Method(int(answer.method[0])))


def from_spectrum(problem: Regression, alphas: np.ndarray) -> Line:
    """With one penalty, or one for each target."""
    spectrum = decompose(problem.sample())
    coef, level = for_coefficients(spectrum).solve(problem.backend.xp.asarray(alphas))
    return Line(coef, level, Method.SVD, spectrum.values[int(problem.intercept) :])


def _solve(problem: Problem, a: Array, b: Array, alpha: float) -> tuple[Array, Method]:
    answer = stacks.find_answer(Problem(a, b, None, Options(ridge=alpha), None, placed_as=problem))
    return answer.x[0], Method(int(answer.method[0]))


def _line(problem: Problem, x: Array, method: Method) -> Line:
    if problem.intercept:
        return Line(x[1:], x[0], method)
    return Line(x, problem.backend.xp.zeros(x.shape[1], x.dtype), method)
