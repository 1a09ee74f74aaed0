"""Diagnostics for a streamed fit: the residuals of the whole fit, at a sample of its rows."""

from pathlib import Path

import numpy as np

from gpulsq.cli.messages import note, quoted
from gpulsq.options import Options
from gpulsq.problem import Problem
from gpulsq.regression.results import Fit, parts_of
from gpulsq.regression.rows import Rows
from gpulsq.streaming.chunks import Chunk

MOST_ROWS, MOST_NUMBERS = 100_000, 1 << 22


class Sample:
    """The rows with the least random keys, which is a uniform sample of a stream of any length."""

    def __init__(self, intercept: bool, missing: str) -> None:
        self.intercept, self.options = intercept, Options(missing=missing)
        self.random = np.random.default_rng(0)
        self.rows = 0
        self.keys = np.empty(0)
        self.arrays: list[np.ndarray] = []  # X, y and any weights

    def add(self, chunk: Chunk) -> None:
        most = min(MOST_ROWS, max(1, MOST_NUMBERS // (chunk.X.shape[1] + chunk.y.shape[1])))
        keys = self.random.random(len(chunk.X))
        self.rows += len(keys)
        chosen = keys < (self.keys.max() if len(self.keys) == most else 1.0)
        arrays = [array[chosen] for array in chunk[:3] if array is not None]
        if self.arrays:
            arrays = [np.concatenate(pair) for pair in zip(self.arrays, arrays, strict=True)]
        keys = np.concatenate([self.keys, keys[chosen]])
        kept = np.argsort(keys)[:most]
        self.keys, self.arrays = keys[kept], [array[kept] for array in arrays]

    def draw(self, fit: Fit, path: Path) -> None:
        from matplotlib import pyplot

        pyplot.switch_backend("agg")  # never a window
        figure = self._attached_to(fit).plot()
        if len(self.keys) < self.rows:
            figure.suptitle(f"{figure.get_suptitle()} drawn from {self.rows:,}", parse_math=False)
        figure.savefig(path)
        pyplot.close(figure)
        if len(fit.targets) > 1:
            note(f"the plot is of the first target, {quoted(fit.targets[0])}")

    def _attached_to(self, fit: Fit) -> Fit:
        """The same estimates, holding these rows. A streamed fit has none."""
        estimates, layout, names, _ = parts_of(fit)
        x, y, weights = (*self.arrays, None)[:3]
        problem = Problem(x, y, weights, self.options, "cpu", intercept=self.intercept)
        if layout.own_rows:
            problem.separate_targets()
        with problem.backend.session(problem.order):
            rows = Rows(problem, estimates, None, "classical", None, ())
        return Fit(estimates, layout, names, rows=rows)
