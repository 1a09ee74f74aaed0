"""The one gate for columns: what each holds, however NumPy, pandas, Arrow or Polars stores it.

A column here is a narwhals series. Its values decide, and never its storage: int8, Decimal and
Python objects are all numbers, and are computed with in float64.
"""

import datetime
from decimal import Decimal
from enum import Enum
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpulsq.errors import InputTypeError


class Kind(Enum):
    """The values are for messages. Pickles of fits hold the names."""

    REAL = "numbers"
    WHOLE = "whole numbers"
    FLAG = "booleans"
    TEXT = "text"
    CATEGORY = "categories"
    DATE = "dates or durations"
    EMPTY = "only nulls"
    MIXED = "values of several types"
    UNUSABLE = "complex or nested values, or other objects"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return getattr, (Kind, self.name)


NUMBERS = frozenset({Kind.REAL, Kind.WHOLE, Kind.FLAG, Kind.EMPTY})
_OF_NUMPY = {"f": Kind.REAL, "i": Kind.WHOLE, "u": Kind.WHOLE, "b": Kind.FLAG}
_OF_NUMPY |= {"m": Kind.DATE, "M": Kind.DATE}
_OF_OBJECT = (  # the first that fits
    ((bool, np.bool_), Kind.FLAG),
    ((datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64), Kind.DATE),
    (Integral, Kind.WHOLE),
    ((Real, Decimal), Kind.REAL),
    ((str, bytes), Kind.TEXT),
)


def decoded(series: Any) -> Any:
    """Without those of Arrow's encodings that its own functions or pandas cannot work on."""
    native = series.to_native()
    in_arrow = series.implementation.is_pyarrow()
    if not (in_arrow or hasattr(native.dtype, "pyarrow_dtype")):
        return series
    import narwhals as nw
    import pyarrow as pa
    import pyarrow.compute as pc

    array = stored = native if in_arrow else pa.chunked_array(pa.array(native))
    if pa.types.is_run_end_encoded(array.type):
        array = pc.run_end_decode(array)
    if array.type in (pa.string_view(), pa.binary_view()):
        array = array.cast(pa.large_string() if array.type == pa.string_view() else pa.binary())
    if pa.types.is_dictionary(array.type) and any(c.dictionary.null_count for c in array.chunks):
        array = array.cast(array.type.value_type).dictionary_encode()
    if array is stored:
        return series
    return nw.from_native(array, series_only=True).alias(series.name)


def kind_of(series: Any) -> Kind:
    import narwhals as nw

    if series.implementation.is_pandas():
        native = series.to_native()
        if not hasattr(native.dtype, "pyarrow_dtype"):
            return kind_in_pandas(native)
    dtype = series.dtype
    if dtype.is_integer() or (dtype == nw.Decimal and dtype.scale == 0):
        return Kind.WHOLE
    if dtype.is_numeric():
        return Kind.REAL
    if dtype == nw.Boolean:
        return Kind.FLAG
    if dtype in (nw.String, nw.Binary):
        return Kind.TEXT
    if dtype in (nw.Categorical, nw.Enum):
        return Kind.CATEGORY
    if dtype.is_temporal():
        return Kind.DATE
    return Kind.UNUSABLE if dtype.is_nested() else _kind_of_objects(_objects(series)[0])


def kind_in_pandas(column: Any) -> Kind:
    """Of a pandas series or index whose type is not Arrow's."""
    import pandas as pd

    dtype = column.dtype
    if dtype.kind in _OF_NUMPY:
        return _OF_NUMPY[dtype.kind]
    if isinstance(dtype, pd.CategoricalDtype | pd.IntervalDtype):
        return Kind.CATEGORY
    if isinstance(dtype, pd.StringDtype):
        return Kind.TEXT
    if isinstance(dtype, pd.PeriodDtype):
        return Kind.DATE
    return _kind_of_objects(column.dropna().to_numpy(object))


def _kind_of_type(own: type) -> Kind:
    return next((kind for some, kind in _OF_OBJECT if issubclass(own, some)), Kind.UNUSABLE)


def _kind_of_objects(present: np.ndarray) -> Kind:
    types = set(map(type, present))
    kinds = set(map(_kind_of_type, types))
    if types == {Decimal} and all(value.as_tuple().exponent == 0 for value in present):
        return Kind.WHOLE  # as databases give their keys
    if len(kinds) < 2:
        return kinds.pop() if kinds else Kind.EMPTY
    if kinds <= NUMBERS:
        return Kind.REAL if Kind.REAL in kinds else Kind.WHOLE
    return Kind.MIXED


def _objects(series: Any) -> tuple[np.ndarray, np.ndarray]:
    """The values that are not null as Python objects, and a mask of their rows."""
    present = ~series.is_null().to_numpy()
    return np.fromiter(series.to_list(), object, len(series))[present], present


def numbers(series: Any, name: str) -> np.ndarray:
    """In float32 if the column is, and else in float64, with NaN for nulls."""
    import narwhals as nw

    series = decoded(series)
    if (kind := kind_of(series)) not in NUMBERS:
        held, remedy = (
            kind.value if series.dtype == nw.Object or kind is Kind.MIXED else series.dtype,
            "",
        )
        if kind in (Kind.TEXT, Kind.CATEGORY):
            remedy = f", or for categories use a formula such as 'y ~ C({series.name})'"
        raise InputTypeError(
            f"The column {series.name!r} of {name} holds {held}, not numbers. Convert it or leave "
            f"it out{remedy}."
        )
    dtype, native = series.dtype, series.to_native()
    own = np.float32 if dtype == nw.Float32 else np.float64
    if dtype in (nw.Decimal, nw.Object, nw.Unknown) and not series.implementation.is_pandas():
        values, present = _objects(series)  # a cast would round some decimals twice
        found = np.full(len(series), np.nan)
        found[present] = values.astype(np.float64)
        return found
    if kind is Kind.EMPTY:
        return np.full(len(series), np.nan)
    if series.implementation.is_pandas():
        if native.dtype == object or dtype == nw.Decimal:
            return native.to_numpy(object, na_value=np.nan).astype(np.float64)
        return native.to_numpy(own, na_value=np.nan)
    if kind is Kind.WHOLE and series.implementation.is_pyarrow():  # it refuses to round in a cast
        return series.to_numpy().astype(np.float64)
    return (series if own is np.float32 else series.cast(nw.Float64)).to_numpy()


def unboxed(value: Any) -> Any:
    """In float64 if it is a NumPy array of Python numbers and None. Anything else is unchanged."""
    if type(value) is not np.ndarray or value.dtype != object or not value.ndim:
        return value
    kinds = {_kind_of_type(own) for own in set(map(type, value.flat)) - {type(None)}}
    return value.astype(np.float64) if kinds <= NUMBERS else value


def labels(series: Any) -> np.ndarray:
    """With nulls masked, so that the others keep their type."""
    import narwhals as nw

    series = decoded(series)
    present = series.drop_nulls() if series.null_count() else series
    too_long = series.dtype in (nw.Int128, nw.UInt128)
    present = np.array(present.to_list(), object) if too_long else present.to_numpy()
    if len(present) == len(series):
        return present
    found = np.ma.masked_all(len(series), present.dtype)
    found[~series.is_null().to_numpy()] = present
    return found


def in_pandas(series: Any, kind: Kind) -> Any:
    """The column as a formula sees it: of one pandas type for each kind, and with no index.

    Whole numbers and booleans stay exact here, since they may be the levels of `C`.
    """
    import pandas as pd

    if kind in (Kind.REAL, Kind.EMPTY):
        return pd.Series(numbers(series, "data").astype(np.float64, copy=False), copy=False)
    if kind in NUMBERS:
        values = labels(series)
        return exactly(np.ma.getdata(values), np.ma.getmaskarray(values), kind)
    native = series.to_native()
    if series.implementation.is_pandas() and not hasattr(native.dtype, "pyarrow_dtype"):
        if kind is Kind.CATEGORY:
            return native.astype("category").reset_index(drop=True)
        if native.dtype != object and getattr(native.dtype, "na_value", None) is not pd.NA:
            return native.reset_index(drop=True)
    if kind is Kind.CATEGORY:
        return _categories(series)
    if kind is Kind.DATE:
        return _dates(series)
    if series.implementation.is_pandas():
        return pd.Series(native.to_numpy(object, na_value=None))
    return pd.Series(series.to_numpy() if kind is Kind.TEXT else series.to_list())


def exactly(values: np.ndarray, nulls: np.ndarray, kind: Kind) -> Any:
    """A pandas series of whole numbers in 64 bits, or of booleans."""
    import pandas as pd

    if nulls.any():
        values = np.where(nulls, values.dtype.type(0), values)
    if values.dtype == object and kind is Kind.WHOLE:
        values = np.fromiter(map(int, values), object, len(values))
    if kind is Kind.WHOLE and len(values) and not -(2**63) <= values.min() <= values.max() < 2**63:
        return pd.Series(values.astype(object), dtype=object).mask(nulls)
    values = values.astype(bool if kind is Kind.FLAG else np.int64, copy=False)
    nullable = pd.arrays.BooleanArray if kind is Kind.FLAG else pd.arrays.IntegerArray
    return pd.Series(nullable(values, nulls) if nulls.any() else values, copy=False)


def _categories(series: Any) -> Any:
    """In the column's own order if it has one, and else sorted."""
    import narwhals as nw
    import pandas as pd

    if series.dtype == nw.Enum:
        return pd.Series(pd.Categorical(series.to_numpy(), series.dtype.categories, ordered=True))
    if series.implementation.is_polars():
        return pd.Series(pd.Categorical(series.to_numpy()))
    column = series.to_arrow().to_pandas()
    levels = column.cat.categories
    return column if column.cat.ordered else column.cat.reorder_categories(levels.sort_values())


def _dates(series: Any) -> Any:
    import narwhals as nw
    import pandas as pd

    if series.dtype in (nw.Datetime, nw.Duration) and series.implementation.is_polars():
        column, zone = pd.Series(series.to_numpy()), getattr(series.dtype, "time_zone", None)
        return column.dt.tz_localize("UTC").dt.tz_convert(zone) if zone else column
    if series.dtype in (nw.Datetime, nw.Duration):
        return series.to_arrow().to_pandas()
    values, present = _objects(series)
    column = pd.Series(values.tolist(), np.flatnonzero(present))
    if all(type(value) is datetime.date for value in values):
        column = pd.to_datetime(column)
    return column.reindex(pd.RangeIndex(len(series)))
