"""From sums to an answer: a small factor for the common solver, then refinement on the sums."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np

from gpulsq import thresholds
from gpulsq.backend.cpu import CPU
from gpulsq.backend.protocol import Array, Backend, Tile
from gpulsq.doubled import Doubled
from gpulsq.operand import cut
from gpulsq.problem import Problem, working_type
from gpulsq.solvers import auto, normal, rounding, survey
from gpulsq.solvers.answer import Answer
from gpulsq.solvers.extended import power_of_two
from gpulsq.solvers.system import DOUBLED_KERNEL_COLUMNS, System
from gpulsq.source import Arrays
from gpulsq.streaming import limits, products
from gpulsq.streaming.products import rounded, sliced
from gpulsq.streaming.sums import Sums


def find_answer(sums: Sums, problem: Problem) -> Answer:
    """`problem` gives the options and the types, and none of its rows is read."""
    backend, xp = sums.backend, sums.backend.xp
    sums = sums if problem.intercept else sums.without_ones()
    members, order, targets = sums.shape
    answer = Answer(problem, members, targets)
    left = _solve_compiled(sums, problem, answer)
    short = backend.nonzero(sums.count < max(order, 1))
    if len(short):
        answer.forget(backend.nonzero(sums.count == 0))
        left = left[backend.nonzero(sums.count[left] > 0)]
    reduced = copy.copy(problem)
    reduced.options = replace(problem.options, missing="propagate")
    reduced.dtype, reduced.inference = working_type(problem.dtype), True
    reduced.work, reduced.rows = 0, order

    def solve_run(run: slice) -> None:
        found, at = _solve(sums[left[run]], reduced, problem.inference), left[run]
        answer.x[at], answer.rss[at] = found.x, found.rss
        if not problem.inference:
            found.whitener = found.null = found.null[:, :0]
        answer.copy_factors(at, found)

    if len(left):
        backend.each(
            solve_run, cut(len(left), backend.piece_elements // (order + targets + 1) ** 2)
        )
    if len(short):  # with fewer rows than columns, full rank is less than the factor's order
        full = (answer.rank == sums.count) & ~xp.isnan(answer.cond)
        if len(wide := short[backend.nonzero(full[short])]):
            answer.cond[wide] = _wide_cond(sums[wide])
    return answer


def _solve_compiled(sums: Sums, problem: Problem, answer: Answer) -> Array:
    """In a kernel, if there is one. Returns the members that are left."""
    backend, xp, (members, order, targets) = sums.backend, sums.backend.xp, sums.shape
    real = sums.products.high.dtype.kind == "f"
    kernels = backend.kernels(real * int(sums.count.sum()) * order) if backend is CPU else None
    if not kernels or order > DOUBLED_KERNEL_COLUMNS or problem.options.factors_rows:
        return xp.arange(members)
    wanted = problem.limits(Tile(None, None, None))
    right = (sums.scale == 1).all(axis=1)

    def solve_run(run: slice) -> None:
        some = sums[run]
        parts = np.zeros((2, some.shape[0], order + 1, order + targets))
        parts[:, :, :order] = some.products.high, some.products.low
        parts[:, :, order, order:] = some.squares.high, some.squares.low
        solved = kernels.solve_sums(Doubled(*parts), 0, wanted)
        answer.record_solved(run, slice(0, targets), solved)
        answer.record_solved_factor(run, solved)
        # At full rank, any answer from doubled sums is as good as Householder's.
        sound = (solved.rank == order) & ~np.isnan(solved.cond + solved.gain)
        right[run] &= solved.all_right | (sound & survey.in_range(some.squares.high).all(axis=1))

    backend.each(solve_run, cut(members, 4 * backend.piece_elements // (order + targets + 1) ** 2))
    return backend.nonzero(~right)


def _wide_cond(sums: Sums) -> Array:
    backend, xp, order = sums.backend, sums.backend.xp, sums.shape[1]
    sums, _ = _normalized(sums)
    values = backend.singular_values(_factor(backend, sums.products)[:, :, :order])
    last = values[xp.arange(len(values)), xp.clip(sums.count - 1, 0, order - 1)]
    return values[:, 0] / last


def _normalized(sums: Sums) -> tuple[Sums, Array]:
    """With norms near one and zeros for what is not finite; and the columns that are finite."""
    xp, order = sums.backend.xp, sums.shape[1]
    squares = sums.diagonal()
    finite = xp.isfinite(squares)
    kept = finite[:, :order].all(axis=1)[:, None] & finite
    sums = sums.times(1 / power_of_two(xp.sqrt(xp.where(kept, squares, 0.0)), xp))
    cleared = replace(
        sums,
        products=sums.products.apply(lambda part: xp.where(kept[:, None, :], part, 0.0)),
        squares=sums.squares.apply(lambda part: xp.where(kept[:, order:], part, 0.0)),
    )
    return cleared, kept


def _solve(sums: Sums, problem: Problem, inference: bool) -> Answer:
    backend, xp, (members, order, targets) = sums.backend, sums.backend.xp, sums.shape
    sums, finite = _normalized(sums)
    a_scale, b_scale = sums.scale[:, :order, None], sums.scale[:, None, order:]
    factor = _factor(backend, sums.products) if order else sums.products.high
    # The shortest solution depends on A's units, but not on b's.
    source = Arrays.of(backend, factor[:, :, :order] / a_scale.swapaxes(1, 2), factor[:, :, order:])
    found = Answer(problem, members, targets)
    auto.solve(System.whole(problem, source), found)
    rss = sums.squares.high
    if order:
        rss = _refine(sums, problem, found, inference)
    found.x = xp.where(finite[:, None, order:], found.x / b_scale, xp.nan)
    found.rss = xp.where(finite[:, order:], rss / b_scale[:, 0] / b_scale[:, 0], xp.nan)
    found.forget(backend.nonzero(~finite[:, :order].all(axis=1)))
    return found


def _factor(backend: Backend, sums: Doubled) -> Array:
    """[R c] with R'[R c] = [G g], as good as a QR of the rows would give. R is square."""
    xp, order = backend.xp, sums.high.shape[1]
    gram = sums.high[:, :, :order]
    norms = xp.sqrt(gram.diagonal(axis1=1, axis2=2).real)
    factorization, _ = normal.cholesky(backend, normal.Gram.of(backend, gram, norms), norms)
    factor = backend.inner(factorization.inverse, sums.high)
    hard = backend.nonzero(~(factorization.gain <= limits.CHOLESKY_GAIN_LIMIT))
    if len(hard):
        factor[hard] = _graded_factor(backend, sums[hard])
    return factor


def _graded_factor(backend: Backend, sums: Doubled) -> Array:
    """The same for any rank, from two eigendecompositions that each resolve half the digits.

    In the eigenvectors of the rounded G, the doubled G is graded, and survives rounding. The
    factor is formed as P'[G g], so that a dependence among G's columns holds among its own.
    """
    xp, order = backend.xp, sums.high.shape[1]
    values, vectors = backend.eigh(sums.high[:, :, :order])
    largest, vectors = xp.maximum(values[:, -1:], 0.25), sliced(vectors, xp)
    rotated = products.inner(backend, vectors, sums)
    graded = rounded(products.inner(backend, products.adjoint(rotated[:, :, :order]), vectors))
    sizes = xp.sqrt(xp.maximum(values, limits.RESOLVED * largest))[:, :, None]
    values, vectors = backend.eigh(graded / sizes / sizes.swapaxes(1, 2))
    kept = values > limits.RESOLVED_DOUBLED / limits.RESOLVED
    vectors = xp.where(kept[:, None, :], vectors / xp.sqrt(values)[:, None, :], 0.0)
    return backend.inner(vectors, rounded(rotated) / sizes)


def _refine(sums: Sums, problem: Problem, found: Answer, inference: bool) -> Array:
    """Give x and the whitener the digits that rounding the factor cost. Returns the rss."""
    backend, xp, order = sums.backend, sums.backend.xp, sums.shape[1]
    units, cross = sums.scale[:, :order, None], sums.products[:, :, order:]
    gram = sliced(sums.products[:, :, :order], xp, left_only=True)
    roots: Any = problem.options.ridge**0.5 * (xp.arange(order) >= int(problem.intercept))[:, None]

    whitener = found.whitener / units
    # Covariances need the whitener's own digits, but x only a whitener that makes steps converge.
    limit = thresholds.GRAM_ALONE_GAIN_LIMIT if inference else thresholds.PLAIN_PRODUCT_GAIN_LIMIT
    gain = float(backend.squares(whitener).sum(axis=1).max()) - limits.TRACE_PER_COLUMN * order
    steps = 1 if gain <= thresholds.GRAM_ALONE_GAIN_LIMIT else limits.REFINEMENT_STEPS
    if not gain <= limit:
        unused = xp.eye(order) * (xp.arange(order) >= found.rank[:, None, None])
        whitened = products.inner(backend, whitener, products.inner(backend, gram, whitener))
        whitened = rounded(whitened) + backend.gram(roots * found.whitener) + unused
        better = whitener @ backend.inverse_cholesky(whitened)
        whitener = xp.where(xp.isfinite(better).all(axis=(1, 2))[:, None, None], better, whitener)
        found.whitener = whitener * units

    def refine_run(run: slice) -> Array:
        x, own = found.x[:, :, run] / units, cross[:, :, run]

        def gradient(x: Array) -> Doubled:
            return own - products.inner(backend, gram, x)

        def rss(x: Array) -> Array:
            return rounded(sums.squares[:, run] - products.dots(backend, x, own + gradient(x)))

        def objective(x: Array) -> Array:
            return rss(x) + backend.squares(x * units * roots)

        for _ in range(steps):
            downhill = rounded(gradient(x)) - x * units * roots * roots * units
            x = x + whitener @ backend.inner(whitener, downhill)
        if rounding.threatens_fit(problem, np.float64(gain)):
            norms = xp.sqrt(sums.diagonal()[:, :order] + ((units * roots) ** 2)[:, :, 0])
            x = rounding.keeping_the_fit(problem, x, whitener, norms, objective)
        found.x[:, :, run] = x * units
        return rss(x)

    runs = cut(sums.shape[2], max(auto.LEAST_TARGETS, backend.piece_elements // order))
    return xp.maximum(xp.concatenate(backend.each(refine_run, runs), axis=1), 0.0)
