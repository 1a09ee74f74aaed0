"""The scores by which scikit-learn's RidgeCV compares penalties. Higher is better."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from gpulsq.backend.protocol import Array
from gpulsq.operand import cut, positions
from gpulsq.regression.ridge.data import Regression, read_targets, row_numbers, splits
from gpulsq.regression.ridge.fixed import coefficients
from gpulsq.regression.ridge.scores import held_out, leave_one_out
from gpulsq.regression.ridge.spectrum import decompose
from gpulsq.solvers.system import System

# From y and predictions, both (n, k), and any weights, on the host: one score, or k of them.
Score: TypeAlias = Callable[[np.ndarray, np.ndarray, Any], list[float]]


class Search:
    """Scores come on the host as (penalties, k), or (penalties, 1) if `score` gives only one."""

    def __init__(self, problem: Regression, alphas: np.ndarray, score: Score | None) -> None:
        self.problem, self.score = problem, score
        self.backend, self.alphas = problem.backend, problem.backend.xp.asarray(alphas)
        self.spectrum = decompose(problem.system(problem.present()))

    def solve(self, alphas: np.ndarray) -> tuple[Array, Array]:
        return coefficients(self.spectrum, self.backend.xp.asarray(alphas))

    def leave_one_out(self, store: bool) -> tuple[np.ndarray, Array | None]:
        """Also, if `store`, each row's squared errors, or its predictions if there is a `score`."""
        problem, system = self.problem, self.spectrum.system
        results = self._room() if store or self.score else None
        sums = leave_one_out(self.spectrum, self.alphas, results)
        problem.require_finite(sums)
        if self.score:
            scores = self._scored(system, results)
        else:
            scores = self.backend.to_host(sums) / -problem.rows
        if not store or results is None:
            return scores, None
        if not self.score:
            results *= results
        results = results[:, :, 0] if problem.vectors else results.swapaxes(1, 2)
        return scores, problem.delivered(results.astype(problem.dtype, copy=False))

    def folds(self, cv: Any) -> np.ndarray:
        """The mean over the folds of `score`, or of R^2."""
        problem, xp = self.problem, self.backend.xp
        residuals, total, count = self._room() if self.score else None, 0.0, 0
        for train, test in splits(problem, cv):
            scored, fitted = problem.system(test), decompose(problem.system(train))
            sums = held_out(fitted, scored, self.alphas, residuals)
            problem.require_finite(sums)
            if self.score:
                scores = self._scored(scored, residuals)
            else:
                spread = _spread(scored)
                # As in scikit-learn, a constant target scores one if it is met, and else zero.
                scores = self.backend.to_host(xp.where(spread > 0, 1 - sums / spread, sums == 0))
            total, count = total + scores, count + 1
        return np.asarray(total / count)

    def _room(self) -> Array:
        _, rows, _, targets = self.problem.source.shape
        return self.backend.xp.zeros((rows, len(self.alphas), targets))

    def _scored(self, system: System, residuals: Array) -> np.ndarray:
        """Turns the system's rows of `residuals` into predictions, and scores them."""
        assert self.score is not None
        xp, to_host, every = self.backend.xp, self.backend.to_host, slice(0, system.shape[1])
        rows, (y, weights) = positions(row_numbers(system, every), xp), read_targets(system, every)
        roots = 1.0 if weights is None else xp.sqrt(weights[0])
        truth, weights = to_host(y[0]), None if weights is None else to_host(weights[0, :, 0])
        scores = []
        for at in range(len(self.alphas)):
            residuals[rows, at] = predictions = y[0] - residuals[rows, at] / roots
            scores.append(self.score(truth, to_host(predictions), weights))
        return np.array(scores, float)


def _spread(system: System) -> Array:
    """Each target's weighted sum of squares about its mean."""
    backend, (_, rows, _, targets) = system.backend, system.shape

    def work(run: slice) -> Array:
        y, weights = read_targets(system.with_targets(run), slice(0, rows))
        weights = backend.xp.ones((1, rows, 1)) if weights is None else weights
        y = y - y[:, :1]
        y -= backend.inner(weights, y) / weights.sum()
        return backend.inner(weights, y * y)[0, 0]

    return backend.xp.concatenate(backend.each(work, cut(targets, backend.tile_elements // rows)))
