"""A fit with far more terms than rows, at a cost of n^2 d and with no d x d matrix.

Its whitener has a column for each direction of the row space, (1, d, r). Nothing else is needed,
even under a ridge, since the coefficients vary in no other direction. In place of a basis of the
null space it holds a few generic null vectors: what cancels on those cancels on all.
"""

import copy

import numpy as np

from gpulsq import thresholds
from gpulsq.backend.protocol import Array
from gpulsq.problem import Problem
from gpulsq.regression.ridge import wide
from gpulsq.regression.ridge.data import Regression
from gpulsq.regression.ridge.spectrum import Spectrum
from gpulsq.solvers.answer import Answer
from gpulsq.solvers.system import System

LEAST_COLUMNS = 256  # up to here d x d matrices are cheap
NULL_VECTORS = 3


def find_answer(problem: Problem) -> Answer | None:
    """None where the general route is as cheap, or is needed."""
    backend, xp, options = problem.backend, problem.backend.xp, problem.options
    _, rows, columns, targets = problem.source.shape
    if columns <= max(LEAST_COLUMNS, 2 * rows) or not rows * targets:
        return None
    if options.method != "auto" or options.precise or problem.inputs["A"].ndim > 2:
        return None
    if problem.source.shape[0] > 1 or (targets > 1 and problem.own_rows):
        return None
    a, b, weights = System.whole(problem, problem.source).tile(slice(0, rows))
    total = backend.squares(a).sum() + backend.squares(b).sum()
    ordinary = total <= thresholds.LARGEST_SQUARE  # the general route says what a NaN does
    if weights is not None:
        weights = weights[0, :, 0]
        ordinary &= xp.isfinite(weights).all() & weights.any()
    if not ordinary:
        return None
    # Without a penalty the intercept counts in the norm, as any other column does.
    centred = bool(problem.intercept and options.ridge)
    regression = Regression(a[0, :, int(centred) :], b[0], weights, centred, backend.name)
    regression.cutoff, regression.real_dtype = problem.cutoff, problem.real_dtype
    spectrum = wide.decompose(regression.sample(), 0.0)
    exact = wide.for_coefficients(spectrum)
    if not len(spectrum.values) or not exact.suits(np.array([options.ridge]))[0]:
        return None
    return _answer(problem, spectrum, exact, a[0])


def _answer(problem: Problem, spectrum: Spectrum, exact: Spectrum, a: Array) -> Answer:
    """`exact` is the same spectrum, for coefficients."""
    xp, ridge, targets = problem.backend.xp, problem.options.ridge, problem.source.shape[3]
    plain, alphas = copy.copy(problem), xp.full(1, ridge)
    plain.inference = False
    answer = Answer(plain, 1, targets)
    coef, level = exact.solve(alphas)
    answer.x[0] = coef if exact.origin is None else xp.concatenate([level[None], coef])
    answer.rss[0] = _rss(spectrum, ridge)
    answer.rank[0] = problem.columns if ridge else len(exact.values)

    roots = xp.sqrt(exact.kept(alphas)[:, 0])
    if exact.rotation is None:
        whitener = exact.directions * roots
    else:
        whitener = ((exact.rotation * roots).T @ exact.directions.T).T
    if exact.origin is not None:
        whitener[0] -= exact.origin @ whitener[1:]
    answer.whitener = whitener[None]
    answer.null = whitener[None, :, :0] if ridge else _null_vectors(exact, a, whitener)[None]
    return answer


def _rss(spectrum: Spectrum, ridge: float) -> Array:
    """U is square, so this is what the penalty gives up, and what lies outside the columns."""
    sample, every = spectrum.sample, slice(0, spectrum.sample.shape[3])
    assert spectrum.outside is not None
    given_up = 1 / (1 + (spectrum.values / ridge**0.5) ** 2)
    parts = (
        given_up[:, None] * spectrum.coordinates(every),
        spectrum.outside.T @ sample.targets(sample.every, every, sample.levels(every)),
    )
    return sum(sample.backend.squares(part[None])[0] for part in parts)


def _null_vectors(spectrum: Spectrum, a: Array, whitener: Array) -> Array:
    """(d, NULL_VECTORS), with exact zeros in the rows of identified coefficients."""
    sample, backend, xp = spectrum.sample, spectrum.sample.backend, spectrum.sample.backend.xp
    if sample.weights is not None:
        a = a[sample.numbers(sample.every)] * xp.sqrt(sample.weights)[:, None]
    norms = xp.sqrt(backend.squares(a[None]))
    norms = xp.where(norms > 0, norms, 1.0)
    steps = xp.arange(NULL_VECTORS * norms.size, dtype=float).reshape(NULL_VECTORS, -1)
    null = (xp.cos(steps**2 * 0.7 + 0.3)) / norms  # fixed, and without pattern
    for _ in range(2):
        null -= null @ a.T @ spectrum.basis(sample.every) @ whitener.T
    spreads = xp.sqrt(backend.squares(whitener.T[None])) * norms
    noise = xp.minimum(sample.problem.cutoff * (1 + spreads), thresholds.DEPENDENCE_NOISE_LIMIT)
    return xp.where((xp.abs(null * norms) <= noise).all(axis=0), 0.0, null).T
