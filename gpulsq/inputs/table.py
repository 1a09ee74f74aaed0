"""The columns that a formula reads, and holding new data to the kinds that they had in the fit."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import narwhals as nw
import numpy as np
import pandas as pd

from gpulsq.errors import InputError, InputTypeError
from gpulsq.inputs import columns, frames
from gpulsq.inputs.columns import NUMBERS, Kind

# Text with no more levels than this is taken for labels, whatever it looks like.
FEW_LEVELS = 10
# Whole numbers as text are taken for codes unless they have this many levels for each row.
DISTINCT_SHARE = 0.9
_NUMBER = re.compile(r"\s*[-+(]?[$€£¥]?\s*[-+]?[.,]?\d[\d.,' ]*([eE][-+]?\d+)?\s*[%)$€£¥]?\s*")


class Held(NamedTuple):
    """What a fit remembers of a column."""

    kind: Kind
    dtype: Any = None  # pandas' own, for categories and dates


class Column(NamedTuple):
    kind: Kind
    values: Any  # as `columns.in_pandas` gives them
    single: bool = False  # whether they were stored as float32

    @property
    def held(self) -> Held:
        keeps_type = self.kind in (Kind.CATEGORY, Kind.DATE)
        return Held(self.kind, self.values.dtype if keeps_type else None)

    def in_double(self) -> Any:
        if self.kind not in (Kind.WHOLE, Kind.FLAG):
            return self.values
        return pd.Series(self.values.to_numpy(np.float64, na_value=np.nan), copy=False)

    def in_python(self) -> Any:
        """Whole numbers as Python's own, which neither round nor overflow."""
        return self.values.astype(object).where(self.values.notna(), np.nan)

    def at(self, rows: np.ndarray) -> "Column":
        """Of the type that it would have without the other rows' nulls."""
        values = self.values.iloc[rows].reset_index(drop=True)
        if self.kind in NUMBERS and hasattr(values.dtype, "numpy_dtype") and not values.hasnans:
            values = values.astype(values.dtype.numpy_dtype)
        return self._replace(values=values)


def column_of(series: Any) -> Column:
    series = columns.decoded(series)
    kind = columns.kind_of(series)
    return Column(kind, columns.in_pandas(series, kind), series.dtype == nw.Float32)


def read(frame: Any, names: Iterable[str], held: Mapping[str, Held]) -> dict[str, Column]:
    """Those of `names` that the frame has. It must have all that are `held`."""
    own = {str(name): name for name in frame.columns}
    frames.require_columns(frame, [own.get(name, name) for name in held], "The formula")
    table = {name: column_of(frame.get_column(own[name])) for name in names if name in own}
    return table | {name: _hold(table[name], held[name], name) for name in held}


def _hold(column: Column, held: Held, name: str) -> Column:
    """A new column, of the type that the fit saw if its values allow."""
    if column.kind is Kind.CATEGORY:
        column = column_of(frames.wrap(column.values.astype(object), name))
    found, wanted = column.kind, held.kind
    if wanted is Kind.CATEGORY:
        wanted = columns.kind_of(frames.wrap(pd.Series(held.dtype.categories), name))
    if column.values.isna().all():
        blank = np.float64 if held.kind in NUMBERS else held.dtype or "string"
        return Column(Kind.REAL if held.kind in NUMBERS else held.kind, _blank(column, blank))
    labels = wanted in (Kind.MIXED, Kind.UNUSABLE, Kind.CATEGORY)  # which may be anything
    if not (found is wanted or {found, wanted} <= NUMBERS or labels):
        raise InputTypeError(
            f"The column {name!r} holds {found.value}, but in the fit it held {wanted.value}. "
            "Convert it."
        )
    if wanted in NUMBERS:
        column = _as_number_of_kind(column, wanted)
    if held.kind is Kind.CATEGORY:
        return Column(held.kind, _as_category(column.values, held.dtype, name))
    if held.kind is Kind.DATE:
        try:
            return Column(held.kind, column.values.astype(held.dtype))
        except (TypeError, ValueError):
            raise InputTypeError(
                f"The column {name!r} is of type {column.values.dtype}, but in the fit it was "
                f"{held.dtype}. Convert it."
            ) from None
    return Column(held.kind, column.values) if labels else column


def _blank(column: Column, dtype: Any) -> Any:
    return pd.Series(index=column.values.index, dtype=dtype)


def _as_number_of_kind(column: Column, kind: Kind) -> Column:
    if column.kind is kind:
        return column
    values = column.in_double().to_numpy()
    nulls = np.isnan(values)
    allowed = np.isin(values, (0, 1)) if kind is Kind.FLAG else values == np.round(values)
    if kind in (Kind.WHOLE, Kind.FLAG) and (nulls | (allowed & (abs(values) < 2**63))).all():
        return Column(kind, columns.exactly(values, nulls, kind))
    return Column(Kind.REAL, pd.Series(values))


def _as_category(values: Any, dtype: Any, name: str) -> Any:
    codes = dtype.categories.get_indexer(values)
    unseen = values[(codes < 0) & values.notna()]
    if not len(unseen):
        return pd.Series(pd.Categorical.from_codes(codes, dtype=dtype))
    if dtype.ordered:
        raise unseen_levels(name, unseen)
    return pd.Series(pd.Categorical(values, [*dtype.categories, *unseen.unique()]))


def unseen_levels(name: str, values: Any) -> InputError:
    shown = ", ".join(map(repr, values.drop_duplicates()[:5].tolist()))
    return InputError(
        f"{name} has levels that the fit did not see in a row that counts: {shown}. Leave out "
        "those rows, or fit again with them."
    )


def refuse_numbers_as_text(name: str, levels: Any, rows: int) -> None:
    """A dummy for each price or measurement would fit perfectly and mean nothing."""
    if len(levels) <= FEW_LEVELS:
        return
    sample = levels[:: max(1, len(levels) // 200)]
    numbers = [level for level in sample if isinstance(level, str) and _NUMBER.fullmatch(level)]
    codes = all(number.replace(" ", "").isdecimal() for number in numbers)
    if 2 * len(numbers) > len(sample) and not (codes and len(levels) < DISTINCT_SHARE * rows):
        raise InputTypeError(
            f"The column {name!r} holds numbers as text, such as {numbers[0]!r}, with "
            f"{len(levels):,} distinct values. Convert it to numbers or, if they are labels, write "
            f"C({name})."
        )


def digest(table: Mapping[str, Column]) -> bytes:
    """Equal for the same values in the same order."""
    hashes = (pd.util.hash_pandas_object(table[name].values).to_numpy() for name in sorted(table))
    return hashlib.sha256(b"".join(some.tobytes() for some in hashes)).digest()
