"""Fits at given penalties, with the intercept outside both the penalty and the norm."""

from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpulsq.backend.devices import backend_of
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

# A wide X's eigendecomposition, over n^3, in multiples of what the solver spends on n d k.
SPECTRAL_COST = 4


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
            root = root - self.null @ _solve(self.null, root, 0.0)[0]
        return 1 / graded_svd(backend, root, most=self.rank).values[: self.rank][::-1]


class Line(NamedTuple):
    """On the problem's device."""

    coef: Array  # (d, k)
    intercept: Array  # (k,)
    method: Method
    singular: Singular | None = None


def least_squares(problem: Regression) -> Line:
    """With no penalty. `problem` must be for inference."""
    rows, first = problem.present(), int(problem.intercept)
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
    whitener = accurate(system, factorization).matrix()[0] * units
    null = None if factorization.null is None else factorization.null[0] * units
    return _shortest(answer.x[0], Method(int(answer.method[0])), rank, whitener, null, first)


def _shortest(
    x: Array, method: Method, rank: int, whitener: Array, null: Array, first: int
) -> Line:
    """From the solver's x, which is shortest with the intercept counted."""
    if not first or rank == len(x):
        return _line(x, method, first, Singular(rank - first, whitener[first:]))
    x = (x - null @ _solve(null[1:], x[1:], 0.0)[0]).astype(x.dtype, copy=False)
    return _line(x, method, first, Singular(rank - 1, whitener[1:], null[1:]))


def ridge(problem: Regression) -> Line:
    """With the problem's own penalty, which is not zero."""
    sample, alpha, xp = problem.sample(), problem.options.ridge, problem.backend.xp
    _, count, columns, targets = sample.shape
    if count < columns and problem.intercept:
        if count == 1 or targets * columns > SPECTRAL_COST * count**2:
            return from_spectrum(problem, np.array([alpha]))
        centring, every = Centring(sample), slice(0, targets)
        design, centred = xp.empty((count - 1, columns - 1)), xp.empty((count - 1, targets))
        means = sample.origin + centring.apply(sample.x(sample.every), design)
        levels = sample.levels(every) + centring.apply(sample.y(sample.every, every), centred)
        if not xp.isfinite(means).all():
            ladder.first_pass(sample.system().without_targets(), use_gram=False)  # names any NaN
        problem.require_finite(levels[None])
        coef, method = _solve(design, centred, alpha)
        level = levels - means @ coef
        return Line(coef.astype(problem.dtype), level.astype(problem.dtype), method)
    answer = stacks.find_answer(problem)
    if problem.intercept and int(answer.rank[0]) < columns:
        # The penalty was lost in rounding, and the solver's norm counts the intercept.
        return from_spectrum(problem, np.array([alpha]))
    return _line(answer.x[0], Method(int(answer.method[0])), problem.intercept)


def from_spectrum(problem: Regression, alphas: np.ndarray) -> Line:
    """With one penalty, or one for each target."""
    problem = copy(problem)  # the spectrum is that of X alone, and needs its null space
    problem.options, problem.inference = Options(), True
    spectrum = for_coefficients(decompose(problem.sample()))
    coef, level = spectrum.solve(problem.backend.xp.asarray(alphas))
    values = spectrum.values[int(problem.intercept) :]
    return Line(coef, level, Method.SVD, Singular(len(values), values))


def _solve(a: Array, b: Array, alpha: float) -> tuple[Array, Method]:
    answer = stacks.find_answer(Problem(a, b, None, Options(ridge=alpha), backend_of(a).name))
    return answer.x[0], Method(int(answer.method[0]))


def _line(x: Array, method: Method, first: int, singular: Singular | None = None) -> Line:
    level = x[0] if first else backend_of(x).xp.zeros(x.shape[1], x.dtype)
    return Line(x[1:] if first else x, level, method, singular)
