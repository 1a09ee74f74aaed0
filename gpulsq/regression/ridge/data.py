"""The inputs of a ridge regression: one design, its penalties, and subsets of its rows."""

from collections.abc import Iterator
from copy import copy
from functools import cached_property
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gpulsq.backend.devices import backend_of, deliver
from gpulsq.backend.protocol import Array, Limits, Tile
from gpulsq.batch.labels import group_rows_of
from gpulsq.errors import InputError, InputTypeError, NonFiniteError, ShapeError
from gpulsq.operand import Index
from gpulsq.options import accuracy_of, solve_options
from gpulsq.problem import Problem, float_type
from gpulsq.regression.arrays import on_host, real_array
from gpulsq.solvers import survey
from gpulsq.solvers.system import System
from gpulsq.source import Source

ONE = slice(0, 1)  # the only member
# NumPy's loops are slow along a shorter axis, so a block with fewer columns is stored by column.
SHORT_AXIS = 24
# Nothing here reports an rss, so the solver need not spend a pass on that of a close fit.
UNUSED_RSS_TOLERANCE = 1e30
ORDINARY_EXPONENT = 150  # errors of a y within this many powers of two of one have squares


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
        options = solve_options("auto", ridge)
        super().__init__(
            X, y, weights, options, device, intercept=bool(intercept), inference=not ridge
        )

        self.rss_tolerance = UNUSED_RSS_TOLERANCE
        # The estimators round their coefficients to X's type, whatever y's is.
        self.real_dtype = dtype = float_type(X)
        self.cutoffs = [  # without a penalty, and under any
            accuracy_of(dtype, dtype, self.columns, solve_options("auto", alpha)).cutoff
            for alpha in (0.0, 1.0)
        ]
        self.cutoff = self.cutoffs[ridge > 0]

    def limits(self, tile: Tile) -> Limits:
        return super().limits(tile)._replace(rss_tolerance=self.rss_tolerance, cutoff=self.cutoff)

    def variant(self, ridge: float, cutoff: float) -> "Regression":
        """The same rows, for a solve that also finds the whitener and the null space."""
        other = copy(self)
        other.options, other.cutoff, other.inference = solve_options("auto", ridge), cutoff, True
        return other

    def refuse(self, name: str, member: int, row: int, column: int, value: Any) -> NoReturn:
        if name == "A":
            entry = f"X[{row}, {column - self.intercept}]"
        elif name == "b":
            entry = f"y[{row}]" if self.vectors else f"y[{row}, {column}]"
        else:
            entry = f"weights[{row}]"
        what = "NaN" if np.isnan(value) else "infinite"
        raise NonFiniteError(f"{entry} is {what}. Correct it, or give its row weight zero.")

    @cached_property
    def weights(self) -> Array | None:
        """(n,), on the device."""
        given = self.source.weights
        return None if given is None else given.read(ONE, slice(0, self.rows))[0, :, 0]

    def present(self, rows: Array | None = None) -> Array | None:
        """Those of `rows` whose weight is not zero. None stands for every row."""
        if self.weights is None or not self.may_lack_rows:
            return rows
        if rows is not None:
            return rows[self.backend.nonzero(self.weights[rows] != 0)]
        rows = self.backend.nonzero(self.weights != 0)
        if not len(rows):
            raise InputError("The weights are all zero, so there is no row to fit.")
        return rows

    def sample(self) -> "Sample":
        return Sample(self, self.present())

    def require_finite(self, results: Array) -> None:
        """`results`, (..., k), show which targets hold a NaN, at no pass of their own."""
        finite = self.backend.xp.isfinite(results)
        if finite.all():
            return
        target = int((~finite.all(axis=0)).argmax())
        system = self.sample().system().with_targets(slice(target, target + 1))
        if not all(self.backend.xp.isfinite(system.tile(run).b).all() for run in system.row_runs()):
            survey.refuse(system)
        raise NonFiniteError(f"The results for target {target} overflow. Scale y down.")

    def in_ordinary_units(self, errors: Array, per_target: bool) -> "Rescaled | None":
        """None unless y is so large or small that its squared `errors`, (..., k), cannot be ranked.

        Unless `per_target`, the targets keep their relative sizes.
        """
        xp, worst = self.backend.xp, errors.max(axis=0)[None]
        if survey.in_range(worst).all():
            return None
        units, _ = survey.target_scales(self.sample().system(), worst)
        if units is not None:
            blank = (worst == 0) & (units == 1)  # a target of zeros has no say
            units = units[0] if per_target else xp.where(blank, units.max(), units).min(axis=1)
        if units is None or (xp.abs(xp.log2(units)) < ORDINARY_EXPONENT).all():
            self.require_finite(errors)
            return None
        X, y = self.inputs["A"], self.inputs["b"]
        with backend_of(y).session():
            y = y * deliver(units, self.backend, y)
        scaled = Regression(X, y, self.inputs.get("weights"), self.intercept, self.backend.name)
        return Rescaled(scaled, units)


class Rescaled(NamedTuple):
    problem: Regression  # with y times `units`
    units: Array  # (k,) or (1,): powers of two

    def restored(self, coef: Array, intercept: Array) -> tuple[Array, Array]:
        """In the user's units."""
        coef, intercept = coef / self.units, intercept / self.units
        self.problem.require_finite(self.problem.backend.xp.vstack([coef, intercept]))
        return coef, intercept


class Sample(Source):
    """Some rows of a regression, or all for None, read a block at a time. None has weight zero."""

    def __init__(self, problem: Regression, rows: Array | None) -> None:
        self.problem, self.backend, self.rows = problem, problem.backend, rows
        self.count = problem.rows if rows is None else len(rows)
        self.shape, self.every = (1, self.count, *problem.source.shape[2:]), slice(0, self.count)
        weights = problem.weights
        self.weights = weights if weights is None or rows is None else weights[rows]
        self.anchor = 0 if self.weights is None else int(self.weights.argmax())  # the heaviest row
        self.origin: Array = None
        self._levels: Array = None
        if problem.intercept:
            # That row of X and of y is taken off first, so that an offset costs no digits.
            row = slice(self.anchor, self.anchor + 1)
            self.origin, self._levels = self.x(row)[0], self.y(row, slice(0, self.shape[3]))[0]

    def system(self) -> System:
        return System.whole(self.problem, self.problem.source if self.rows is None else self)

    def subset(self, rows: Array) -> "Sample":
        """By their positions in this sample."""
        return Sample(self.problem, rows if self.rows is None else self.rows[rows])

    def total_weight(self) -> Array:
        return self.count if self.weights is None else self.weights.sum()

    def numbers(self, rows: slice) -> Index:
        """Where these rows lie in the input."""
        return rows if self.rows is None else self.rows[rows]

    def _index(self, rows: slice) -> Index:
        return rows if self.rows is None else self.rows[None, rows]

    def read(self, members: Index, rows: slice, targets: Index) -> Tile:
        return self.problem.source.read(members, self._index(rows), targets)

    def locate(self, member: int, row: int) -> tuple[int, int]:
        return member, row if self.rows is None else int(self.rows[row])

    def x(self, rows: slice, columns: slice | None = None) -> Array:
        """A block of X, which has no column of ones."""
        return self.problem.source.a.read(ONE, self._index(rows), columns)[0]

    def y(self, rows: slice, targets: slice) -> Array:
        return self.problem.source.b.read(ONE, self._index(rows), targets)[0]

    def levels(self, targets: slice) -> Array:
        return None if self.origin is None else self._levels[targets]

    def design(self, rows: slice, origin: Array | None) -> Array:
        """[1, X - origin], or X alone, times the roots of the weights."""
        return self._moved(self.x(rows), rows, origin, int(self.problem.intercept))

    def targets(self, rows: slice, targets: slice, origin: Array | None) -> Array:
        """y - origin, times the roots of the weights."""
        return self._moved(self.y(rows, targets), rows, origin, 0)

    def _moved(self, block: Array, rows: slice, origin: Array | None, ones: int) -> Array:
        xp, (count, width) = self.backend.xp, block.shape
        by_column = width < SHORT_AXIS or block.strides[0] < block.strides[1]
        moved = xp.empty((count, ones + width), order="F" if by_column else "C")
        if ones:
            moved[:, 0] = 1.0
        origin = xp.zeros(width) if origin is None else origin
        xp.subtract(block.T, origin[:, None], out=moved[:, ones:].T)
        if self.weights is not None:
            moved *= xp.sqrt(self.weights[rows])[:, None]
        return moved


def penalties(value: Any, name: str) -> np.ndarray:
    """One or more penalties as a vector on the host."""
    found = np.array(on_host(real_array(value, name)), float, ndmin=1)
    if found.ndim != 1 or not found.size:
        raise ShapeError(f"{name} has shape {found.shape}, but must be a list of penalties.")
    if not (found[found.argmin()] >= 0 and found[found.argmax()] < np.inf):
        raise InputError(f"{name} must be finite and not negative, but is {found}.")
    return found


def splits(problem: Regression, cv: Any) -> Iterator[tuple[Sample, Sample]]:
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
        yield Sample(problem, train), Sample(problem, test)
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
        folds, _ = group_rows_of(problem, cv, "cv")
        order, edges = folds.order, folds.edges.tolist()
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
