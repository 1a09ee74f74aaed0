"""The inputs of a ridge regression: one design, its penalties, and subsets of its rows."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from numbers import Integral
from typing import Any, NoReturn

import numpy as np

from gpulsq.backend.protocol import Array, Tile
from gpulsq.batch.labels import group_rows
from gpulsq.errors import InputError, InputTypeError, NonFiniteError, ShapeError
from gpulsq.operand import Index
from gpulsq.options import Options
from gpulsq.problem import Problem
from gpulsq.regression.arrays import on_host, real_array
from gpulsq.solvers import survey
from gpulsq.solvers.system import System
from gpulsq.source import Source


class Regression(Problem):
    """A problem with one real X, (n, d), and one set of weights for all its targets."""

    def __init__(
        self,
        X: Any,
        y: Any,
        weights: Any,
        intercept: bool,
        device: str | None,
        ridge: float = 0.0,
        inference: bool = True,
    ) -> None:
        X, y = real_array(X, "X"), real_array(y, "y")
        if X.ndim != 2 or not X.size:
            raise ShapeError(
                f"X has shape {X.shape}, but must be (n, d) and not empty. For one column, pass "
                "X[:, None]."
            )
        if y.ndim not in (1, 2) or len(y) != len(X):
            raise ShapeError(f"y has shape {y.shape}, but must be ({len(X)},) or ({len(X)}, k).")
        if weights is not None:
            weights = real_array(weights, "weights")
            if weights.shape != (len(X),):
                raise ShapeError(f"weights has shape {weights.shape}, but must be ({len(X)},).")
        options = Options(ridge=ridge)
        super().__init__(
            X, y, weights, options, device, intercept=bool(intercept), inference=inference
        )

    def refuse(self, name: str, member: int, row: int, column: int, value: Any) -> NoReturn:
        if name == "A":
            entry = f"X[{row}, {column - self.intercept}]"
        elif name == "b":
            entry = f"y[{row}]" if self.vectors else f"y[{row}, {column}]"
        else:
            entry = f"weights[{row}]"
        what = "NaN" if np.isnan(value) else "infinite"
        raise NonFiniteError(f"{entry} is {what}. Correct it, or give its row weight zero.")

    def present(self, rows: Array | None = None) -> Array | None:
        """Those of `rows` whose weight is not zero. None stands for every row."""
        weights = weights_of(self.system(None))
        if weights is None:
            return rows
        if rows is not None:
            return rows[self.backend.nonzero(weights[rows] != 0)]
        rows = self.backend.nonzero(weights != 0)
        if not len(rows):
            raise InputError("The weights are all zero, so there is no row to fit.")
        return None if len(rows) == self.rows else rows

    def system(self, rows: Array | None) -> System:
        return System.whole(self, self.source if rows is None else _Rows(self.source, rows))

    def require_finite(self, results: Array) -> None:
        """`results`, (..., k), show which targets hold a NaN, at no pass of their own."""
        finite = self.backend.xp.isfinite(results).all(axis=0)
        if finite.all():
            return
        target = int((~finite).argmax())
        system = self.system(self.present()).with_targets(slice(target, target + 1))
        if not all(self.backend.xp.isfinite(system.tile(run).b).all() for run in system.row_runs()):
            survey.refuse(system)
        raise NonFiniteError(f"The results for target {target} overflow. Scale y down.")


class _Rows(Source):
    """Some rows of a source, gathered a tile at a time."""

    def __init__(self, source: Source, rows: Array) -> None:
        self.source, self.rows = source, rows
        self.shape = (1, len(rows), *source.shape[2:])

    def read(self, members: Index, rows: slice, targets: Index) -> Tile:
        return self.source.read(members, self.rows[None, rows], targets)

    def locate(self, member: int, row: int) -> tuple[int, int]:
        return member, int(self.rows[row])


def row_numbers(system: System, rows: slice) -> Index:
    """Where rows of a `Regression.system` lie in the input."""
    return system.source.rows[rows] if isinstance(system.source, _Rows) else rows


def read_targets(system: System, rows: slice) -> tuple[Array, Array | None]:
    """A tile's targets and weights, without the cost of reading its design."""
    source, at = system.problem.source, row_numbers(system, rows)
    at = at if isinstance(at, slice) else at[None]
    weights = None if source.weights is None else source.weights.read(slice(0, 1), at)
    return source.b.read(slice(0, 1), at, system.targets), weights


def read_columns(system: System, columns: slice) -> Array:
    """(n, columns) of X, which has no column of ones."""
    at = row_numbers(system, slice(0, system.shape[1]))
    at = at if isinstance(at, slice) else at[None]
    return system.problem.source.a.read(slice(0, 1), at, columns)[0]


def weights_of(system: System) -> Array | None:
    weights = read_targets(system.without_targets(), slice(0, system.shape[1]))[1]
    return None if weights is None else weights[0, :, 0]


def unscaled(system: System) -> System:
    """`system` in the user's units."""
    return replace(system, a_scale=None, norms=None, moments=None)


def penalties(value: Any, name: str) -> np.ndarray:
    """One or more penalties as a vector on the host."""
    found = np.atleast_1d(on_host(real_array(value, name))).astype(float)
    if found.ndim != 1 or not found.size:
        raise ShapeError(f"{name} has shape {found.shape}, but must be a list of penalties.")
    if not (np.isfinite(found) & (found >= 0)).all():
        raise InputError(f"{name} must be finite and not negative, but is {found}.")
    return found


def splits(problem: Regression, cv: Any) -> Iterator[tuple[Array, Array]]:
    """The training rows and the test rows of each fold, without those of weight zero."""
    scored = False
    for fold, (train, test) in enumerate(_all_splits(problem, cv)):
        train, test = problem.present(train), problem.present(test)
        assert train is not None and test is not None
        if not len(test):
            continue
        if not len(train):
            raise InputError(f"Fold {fold} of cv leaves no row to train on. Use more folds.")
        scored = True
        yield train, test
    if not scored:
        raise InputError("cv holds out no row. A generator of folds can be used only once.")


def _all_splits(problem: Regression, cv: Any) -> Iterator[tuple[Array, Array]]:
    xp, rows = problem.backend.xp, problem.rows
    if isinstance(cv, Integral):
        order = problem.present()
        order = xp.arange(rows) if order is None else order
        if not 2 <= int(cv) <= len(order):
            raise InputError(f"cv={cv} must be from 2 to the number of rows, {len(order)}.")
        size, longer = divmod(len(order), int(cv))
        edges = [fold * size + min(fold, longer) for fold in range(int(cv) + 1)]
    else:
        if hasattr(cv, "get_n_splits"):
            raise InputTypeError("cv is a splitter. Pass its folds, as in cv=splitter.split(X).")
        cv = list(cv) if isinstance(cv, Iterator) else cv
        if isinstance(cv, list | tuple) and all(map(_is_pair, cv)):
            for pair in cv:
                train, test = (xp.asarray(_checked_rows(part, rows)) for part in pair)
                yield train, test
            return
        _, order, found = group_rows(cv, rows, problem.backend, "cv")
        edges = found.tolist()
    for first, last in pairwise(edges):
        yield xp.concatenate([order[:first], order[last:]]), order[first:last]


def _is_pair(item: Any) -> bool:
    if not isinstance(item, list | tuple) or len(item) != 2:
        return False
    return all(hasattr(part, "__len__") and not isinstance(part, str) for part in item)


def _checked_rows(part: Any, rows: int) -> np.ndarray:
    found = on_host(part)
    if found.dtype == bool and found.shape == (rows,):
        return np.flatnonzero(found)
    if found.ndim != 1 or (found.size and found.dtype.kind not in "iu"):
        raise InputTypeError("Each fold of cv must be two lists of row numbers, or two row masks.")
    if found.size and not -rows <= int(found.min()) <= int(found.max()) < rows:
        raise InputError(f"cv names rows {found.min()} to {found.max()}, but X has {rows} rows.")
    return found.astype(np.int64) % rows
