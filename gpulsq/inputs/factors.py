"""Evaluating the factors of a formula, such as `x`, `np.log(x)` or `C(g)`, on some rows."""

import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.utils.cast import as_columns
from formulaic.utils.layered_mapping import LayeredMapping
from formulaic.utils.stateful_transforms import stateful_eval

from gpulsq.errors import GpulsqError, InputError, InputTypeError
from gpulsq.inputs import frames
from gpulsq.inputs.columns import NUMBERS, Kind
from gpulsq.inputs.expression import Expression
from gpulsq.inputs.scope import FUNCTIONS
from gpulsq.inputs.table import Column, column_of

# A comparison turns a NaN into False, which would pass for data, unless the term sees to nulls.
COMPARES = re.compile(r"[<>&|]|[=!]=|\.(isin|between|str)\b|\bnp\.(where|select)\(")
# These may give a row a value for its null, as may a term that reads other rows.
MAY_FILL = re.compile(
    r"\bnp\.(nan|fmax|fmin)|\bfill_value=|\.(interpolate|combine_first|where|mask)\("
)
MAKES_LEVELS = re.compile(r"^(C|hashed)\(|\.astype\('?(category|object)|(?<!\.)\bstr\b|\.format\b")
# These would bring out the digits that float64 drops from a long key or a time in nanoseconds.
CANCELS = re.compile(r" (-|%|//) ")
ANY_POWER = re.compile(r"\*\* (?!\d\d?\b)")  # which in Python's integers might never end
# pandas gives these in 32 bits, where the cube of a year overflows.
DATE_PART_TO_A_POWER = re.compile(r"\.dt\.\w+(?= \*\* (?!2\b))")
# Besides ufuncs and the transforms that keep a state, these treat each row on its own.
ROW_BY_ROW = frozenset({"I", "C", "Q", "Treatment", "abs", "np.where", "np.clip", "np.round"})
PROBED_ROWS = 64


class Reach(Enum):
    """Which rows a factor's value in one row depends on."""

    ROW = "its own, as in log(x) or center(x)"
    COLUMN = "all, in any order, as in x - x.mean() or x.rank()"
    NEIGHBOURS = "others by their position, as in lag(x) or x.cumsum()"


class Values(NamedTuple):
    """Of one factor."""

    data: Any  # a pandas Categorical, or float64 of shape (n,) or (n, columns)
    gaps: np.ndarray  # (n,): the rows that have no value
    fields: tuple[Any, ...] = ()  # the names of any columns
    metadata: Any = None  # formulaic's, which holds the contrasts of C
    is_text: bool = False

    @property
    def coded(self) -> bool:
        return isinstance(self.data, pd.Categorical)

    @property
    def column(self) -> np.ndarray:
        """One column of numbers, with NaN in the gaps."""
        return np.where(self.gaps, np.nan, self.data) if self.gaps.any() else self.data

    def at(self, rows: Any) -> "Values":
        return self._replace(data=self.data[rows], gaps=self.gaps[rows])

    def followed_by(self, other: "Values") -> "Values":
        join = pd.api.types.union_categoricals if self.coded else np.concatenate
        return self._replace(data=join([self.data, other.data]), gaps=np.r_[self.gaps, other.gaps])


class Factor:
    """An expression, with the columns and the caller's variables that it uses."""

    def __init__(
        self, expression: Expression, table: Mapping[str, Column], variables: Mapping[str, Any]
    ) -> None:
        self.expression, self.text = expression, expression.text
        self.by_row = True  # until its reach is found to be wider
        self.table = {name: table[name] for name in expression.values if name in table}
        hidden = expression.functions & FUNCTIONS.keys()
        used = (expression.values | expression.functions) - hidden
        self.variables = {name: variables[name] for name in used if name in variables}
        if expression.is_name and not self.table:
            raise InputError(
                f"The formula does not suit the frame: it has no column {self.text!r}."
            )

    def table_at(self, rows: np.ndarray | int) -> tuple[dict[str, Column], int]:
        """`rows` is their positions, or their number if they are all."""
        if isinstance(rows, int):
            return self.table, rows
        return {name: column.at(rows) for name, column in self.table.items()}, len(rows)

    def nulls(self, rows: np.ndarray | int) -> np.ndarray:
        """The rows in which a column that it reads is null."""
        return _nulls(*self.table_at(rows))

    def evaluate(self, rows: np.ndarray | int, state: dict[str, Any]) -> Values:
        """Transforms such as `center` learn into an empty `state`, and else repeat what it says."""
        table, count = self.table_at(rows)
        if self.expression.is_name:
            return self._of_column(table[self.text])
        try:
            with warnings.catch_warnings(), np.errstate(all="ignore"):
                warnings.simplefilter("ignore", RuntimeWarning)  # its NaN is reported as a gap
                values, holds_nan = self._of_result(self._run(table, state))
        except GpulsqError:
            raise
        except Exception as error:  # the user's own code may raise anything
            complete = ~self._unfilled_nulls(table, count)
            if self.by_row and complete.any() and not complete.all():  # as astype(int) does on NaN
                return self._among_nulls(rows, complete, state)
            raise InputError(
                f"The formula does not suit the frame: {self.text} raises "
                f"{type(error).__name__}: {error}"
            ) from error
        if len(values.gaps) != count:
            raise InputError(f"{self.text} has {len(values.gaps):,} values for {count:,} rows.")
        may_fill = not self.by_row or MAY_FILL.search(self.text)
        if may_fill and holds_nan and not COMPARES.search(self.text):
            return values
        # A value for a null is then an accident, as in max(0, x), and must not pass for data.
        return values._replace(gaps=values.gaps | self._unfilled_nulls(table, count))

    def _unfilled_nulls(self, table: Mapping[str, Column], count: int) -> np.ndarray:
        return _nulls({name: table[name] for name in table.keys() - self.expression.filled}, count)

    def _among_nulls(
        self, rows: np.ndarray | int, complete: np.ndarray, state: dict[str, Any]
    ) -> Values:
        """From the `complete` ones of `rows` alone, with gaps in the others."""
        positions = np.arange(rows) if isinstance(rows, int) else rows
        values = self.evaluate(positions[complete], state).at(complete.cumsum() - 1)
        return values._replace(gaps=values.gaps | ~complete)

    def _run(self, table: Mapping[str, Column], state: dict[str, Any]) -> Any:
        """In float64, so that nothing overflows; but levels and operators such as & need types."""
        code = DATE_PART_TO_A_POWER.sub(r"\g<0>.astype(float)", self.text)

        def run(data: Mapping[str, Any]) -> Any:
            names = LayeredMapping(LayeredMapping(data, name="data"), self.variables, FUNCTIONS)
            return stateful_eval(code, names, None, state, None)

        exact = {name: column.values for name, column in table.items()}
        for name in self.expression.only_compared & table.keys():
            if table[name].single:  # where a stored 0.1 equals the formula's 0.1
                exact[name] = exact[name].astype(np.float32)
        whole = {name: own for name, own in table.items() if own.kind in (Kind.WHOLE, Kind.FLAG)}
        if not whole:
            return run(exact)
        doubles = exact | {name: column.in_double() for name, column in whole.items()}
        tries = [exact, doubles] if MAKES_LEVELS.search(self.text) else [doubles, exact]
        long = [name for name in whole if doubles[name].abs().max() >= 2**53]
        if long and tries[0] is doubles and not ANY_POWER.search(self.text):
            wanted = long if CANCELS.search(self.text) else self.expression.only_compared & {*long}
            tries.insert(0, doubles | {name: whole[name].in_python() for name in wanted})
        for data in tries[:-1]:
            with suppress(TypeError, LookupError, ValueError, ArithmeticError):
                return run(data)
        return run(tries[-1])

    def _of_result(self, result: Any) -> tuple[Values, bool]:
        """Also whether the result is of a type in which a null stays one."""
        metadata = getattr(result, "__formulaic_metadata__", None)
        parts = as_columns(result)
        parts = getattr(parts, "__wrapped__", parts) if metadata else parts
        if isinstance(parts, dict):
            fields = tuple(key for key in parts if not str(key).startswith("__"))
            columns = [self._of_column(_column(parts[key]), numeric=True).data for key in fields]
            data = np.array(columns).T
            return Values(data, np.isnan(data).any(axis=1), fields, metadata), True
        column = _column(parts)
        coded = metadata is not None and metadata.kind.value == "categorical"
        values = _levels(column) if coded else self._of_column(column)
        return values._replace(metadata=metadata), column.kind not in (Kind.WHOLE, Kind.FLAG)

    def _of_column(self, column: Column, numeric: bool = False) -> Values:
        if column.kind in NUMBERS:
            data = column.in_double().to_numpy()
            return Values(data, np.isnan(data))
        if column.kind in (Kind.TEXT, Kind.CATEGORY) and not numeric:
            return _levels(column)._replace(is_text=column.kind is Kind.TEXT)
        what = "column" if self.expression.is_name else "term"
        raise InputTypeError(
            f"The {what} {self.text!r} holds {column.kind.value}. Convert it to numbers or, for "
            f"one term for each value, write C({self.text})."
        )

    def reach(self, rows: np.ndarray, values: Values, state: dict[str, Any]) -> Reach:
        """Found by trial, where the text does not tell. `values` are those of `rows`."""
        if self._is_plainly_by_row() or not len(rows):
            return Reach.ROW

        def repeats(some: Any) -> bool:
            try:
                return _agree(self.evaluate(rows[some], state), values.at(some))
            except GpulsqError:
                return bool(values.gaps[some].all())

        sizes = values.data.codes if values.coded else values.data.reshape(len(rows), -1).sum(1)
        sizes = np.where(values.gaps, sizes[values.gaps.argmin()], sizes)
        telling = {sizes.argmin(), sizes.argmax(), self.nulls(rows).argmax(), len(rows) - 1}
        shuffled = np.random.default_rng(0).permutation(len(rows))
        some = shuffled[: min(PROBED_ROWS, len(rows) + 1 >> 1)]
        # A statistic may have no effect on these rows, as in x.fillna(x.mean()), yet on new ones.
        may_be_by_row = self.expression.summarised.isdisjoint(self.table)
        # One null can spoil a statistic, after which every row gets the same value, as if alone.
        complete = shuffled[~values.gaps[shuffled]][:PROBED_ROWS]
        trials = [some, *([row] for row in telling)]
        if len(complete) and values.gaps.any():
            trials.append(complete)
        if may_be_by_row and all(map(repeats, trials)):
            return Reach.ROW
        return Reach.COLUMN if repeats(shuffled) else Reach.NEIGHBOURS

    def _is_plainly_by_row(self) -> bool:
        def by_row(call: str) -> bool:
            function = getattr(np, call[3:], None) if call[:3] == "np." else FUNCTIONS.get(call)
            stateful = getattr(function, "__is_stateful_transform__", False)
            return call in ROW_BY_ROW or stateful or isinstance(function, np.ufunc)

        scalars = all(isinstance(value, Number | str) for value in self.variables.values())
        return scalars and not self.expression.indexes and all(map(by_row, self.expression.calls))


def _nulls(table: Mapping[str, Column], count: int) -> np.ndarray:
    found = np.zeros(count, bool)
    for column in table.values():
        found |= column.values.isna().to_numpy()
    return found


def _column(result: Any) -> Column:
    """What a term gives passes the same gate as a column of the frame."""
    return column_of(frames.wrap(pd.Series(result, copy=False), "a term"))


def _levels(column: Column) -> Values:
    data = pd.Categorical(column.values)
    return Values(data, data.isna())


def _agree(one: Values, other: Values) -> bool:
    if one.coded != other.coded or one.data.shape != other.data.shape:
        return False
    if (one.gaps != other.gaps).any():
        return False
    own, theirs = (np.asarray(values.data[~one.gaps]) for values in (one, other))
    if one.coded:
        return bool((own == theirs).all())
    # Sums in another order round otherwise.
    slack = 1e-9 * np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    return np.allclose(own, theirs, rtol=1e-9, atol=slack)
