"""The scores by which scikit-learn's RidgeCV compares penalties. Higher is better."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from gpulsq.backend.protocol import Array
from gpulsq.operand import cut, positions
from gpulsq.regression.ridge.data import Regression, Rescaled, Sample, splits
from gpulsq.regression.ridge.fits import Fits

# From y and predictions, both (n, k), and any weights, on the host: one score, or k of them.
Score: TypeAlias = Callable[[np.ndarray, np.ndarray, Any], list[float]]


class Search:
    """Scores come on the host as (penalties, k), or (penalties, 1) if `score` gives only one."""

    def __init__(self, problem: Regression, alphas: np.ndarray, score: Score | None) -> None:
        self.problem, self.score = problem, score
        self.backend, self.alphas = problem.backend, alphas
        self.fits = Fits(problem.sample(), alphas)
        self.rescaled: Rescaled | None = None  # once y is found to be in extreme units
        self.units: Any = 1.0  # leave-one-out scores are those of y times this

    def solve(self, alphas: np.ndarray) -> tuple[Array, Array]:
        chosen = self.backend.xp.asarray(alphas)
        if self.rescaled is None:
            return self.fits.line(chosen)[:2]
        fits = Fits(self.rescaled.problem.sample(), self.alphas)
        return self.rescaled.restored(*fits.line(chosen)[:2])

    def leave_one_out(self, store: bool, per_target: bool) -> tuple[np.ndarray, Array | None]:
        """Also, if `store`, each row's squared errors, or its predictions if there is a `score`."""
        problem = self.problem
        results = self._room() if store or self.score else None
        sums = self.fits.leave_one_out(results)
        if self.score:
            problem.require_finite(sums)
            scores = self._scored(self.fits.sample, results)
        else:
            if rescaled := problem.in_ordinary_units(sums, per_target):
                sums = Fits(rescaled.problem.sample(), self.alphas).leave_one_out()
                problem.require_finite(sums)
                self.rescaled, self.units = rescaled, self.backend.to_host(rescaled.units)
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
        for train, scored in splits(problem, cv):
            sums = Fits(train, self.alphas).held_out(scored, residuals)
            if self.score:
                problem.require_finite(sums)
                scores = self._scored(scored, residuals)
            else:
                if rescaled := problem.in_ordinary_units(sums, per_target=True):  # R^2 has none
                    train, scored = (Sample(rescaled.problem, own.rows) for own in (train, scored))
                    sums = Fits(train, self.alphas).held_out(scored)
                    problem.require_finite(sums)
                    self.rescaled = rescaled
                spread = _spread(scored)
                # As in scikit-learn, a constant target scores one if it is met, and else zero.
                scores = self.backend.to_host(xp.where(spread > 0, 1 - sums / spread, sums == 0))
            total, count = total + scores, count + 1
        return np.asarray(total / count)

    def _room(self) -> Array:
        _, rows, _, targets = self.problem.source.shape
        return self.backend.xp.zeros((rows, len(self.alphas), targets))

    def _scored(self, sample: Sample, residuals: Array) -> np.ndarray:
        """Turns the sample's rows of `residuals` into predictions, and scores them."""
        assert self.score is not None
        xp, to_host, weights = self.backend.xp, self.backend.to_host, sample.weights
        rows = positions(sample.numbers(sample.every), xp)
        y = sample.y(sample.every, slice(0, sample.shape[3]))
        roots = 1.0 if weights is None else xp.sqrt(weights)[:, None]
        truth, weights = to_host(y), None if weights is None else to_host(weights)
        scores = []
        for at in range(len(self.alphas)):
            residuals[rows, at] = predictions = y - residuals[rows, at] / roots
            scores.append(self.score(truth, to_host(predictions), weights))
        return np.array(scores, float)


def _spread(sample: Sample) -> Array:
    """Each target's weighted sum of squares about its mean."""
    backend, (_, rows, _, targets) = sample.backend, sample.shape
    weights = backend.xp.ones(rows) if sample.weights is None else sample.weights

    def work(run: slice) -> Array:
        y = sample.y(sample.every, run)
        y = y - y[:1]
        y -= weights @ y / weights.sum()
        return weights @ (y * y)

    return backend.xp.concatenate(backend.each(work, cut(targets, backend.tile_elements // rows)))
