"""Short chunks wait in a buffer until they are worth a pass, since a pass has a fixed cost."""

from typing import Any

import numpy as np

from gpulsq import thresholds
from gpulsq.backend.cpu import CPU
from gpulsq.problem import Problem, working_type

# The buffer holds this many numbers, or this many rows a column: a few times the sums themselves.
ELEMENTS, ROWS_PER_COLUMN = 1 << 18, 4
_LARGEST = 1 / thresholds.SMALLEST_ENTRY
_INPUTS = ("A", "b", "weights")


def _kind(*arrays: Any) -> list[Any]:
    """All that the gate checks of plain arrays, but their lengths and their values."""
    return [(x.dtype, x.ndim, x.shape[1:]) if type(x) is np.ndarray else type(x) for x in arrays]


class Waiting:
    """Rows on the host that hold nothing that could be refused, so a later pass cannot fail."""

    def __init__(self, like: Problem) -> None:
        a, b = like.inputs["A"], like.inputs["b"]
        self.capacity, self.rows, self._weighted = _capacity(like), 0, False
        self.columns = like.columns
        self._a = np.empty((self.capacity, *a.shape[1:]), working_type(a.dtype))
        self._b = np.empty((self.capacity, *b.shape[1:]), working_type(b.dtype))
        self._weights = np.empty(self.capacity)
        self._passed: list[list[Any]] = []  # the kinds of chunk that the gate has let through
        self._missing = like.options.missing

    @staticmethod
    def suits(problem: Problem) -> bool:
        a, b, weights = map(problem.inputs.get, _INPUTS)
        plain = all(type(array) is np.ndarray for array in problem.inputs.values())
        short = problem.backend is CPU and 2 * problem.rows <= _capacity(problem)
        shared = weights is None or weights.ndim == 1
        return plain and short and shared and _ordinary(a, b, weights, problem.options.missing)

    def holds(self, problem: Problem) -> bool:
        pairs = ((problem.inputs["A"], self._a), (problem.inputs["b"], self._b))
        return all(np.can_cast(new.dtype, own.dtype) for new, own in pairs)

    def learn(self, problem: Problem) -> None:
        if (kind := _kind(*map(problem.inputs.get, _INPUTS))) not in self._passed:
            self._passed.append(kind)

    def takes(self, a: Any, b: Any, weights: Any) -> bool:
        """Whether a chunk is so like one that was learnt that it needs no gate."""
        if _kind(a, b, weights) not in self._passed or 2 * len(a) > self.capacity:
            return False
        paired = len(b) == len(a) and (weights is None or len(weights) == len(a))
        return paired and _ordinary(a, b, weights, self._missing)

    def add(self, a: np.ndarray, b: np.ndarray, weights: np.ndarray | None) -> None:
        at = slice(self.rows, self.rows + len(a))
        self._a[at], self._b[at], self._weights[at] = a, b, 1 if weights is None else weights
        self.rows, self._weighted = at.stop, self._weighted or weights is not None

    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        at = slice(0, self.rows)
        return self._a[at], self._b[at], self._weights[at] if self._weighted else None

    def clear(self) -> None:
        self.rows, self._weighted = 0, False


def _capacity(problem: Problem) -> int:
    width = problem.columns + problem.axes[-1] + 1
    return max(ELEMENTS // width, ROWS_PER_COLUMN * (problem.columns + 1))


def _ordinary(a: Any, b: Any, weights: Any, missing: str) -> bool:
    """No infinity, overflow or negative weight; and no NaN, if that is an error."""
    least, most = (np.minimum, np.maximum) if missing == "raise" else (np.fmin, np.fmax)

    def within(values: np.ndarray, floor: float) -> bool:
        values = np.abs(values) if values.dtype.kind == "c" else values
        low, high = least.reduce(values, None, initial=0), most.reduce(values, None, initial=0)
        return floor <= float(low) and float(high) <= _LARGEST

    return within(a, -_LARGEST) and within(b, -_LARGEST) and (weights is None or within(weights, 0))
