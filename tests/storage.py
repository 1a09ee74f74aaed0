"""The many ways in which pandas, Arrow and Polars store the same column."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa


def _decimals(values):
    return [None if value is None else Decimal(value) for value in values]


def _pandas(*types):
    return {f"pandas {own}": lambda v, own=own: pd.Series(v, dtype=own) for own in types}


def _numpy(*types):
    """These hold no null, so a column with one becomes objects."""
    return {
        f"pandas {own}": lambda v, own=own: pd.Series(v, dtype=object if None in v else own)
        for own in types
    }


def _arrow(*types, prepare=list):
    def plain(own):
        return lambda v: pa.chunked_array([prepare(v[:3]), prepare(v[3:])], own)

    def in_pandas(own):
        return lambda v: pd.Series(pd.arrays.ArrowExtensionArray(plain(own)(v)))

    return {f"arrow {own}": plain(own) for own in types} | {
        f"pandas {own}[pyarrow]": in_pandas(own) for own in types
    }


def _polars(*types, prepare=list):
    return {f"polars {own}": lambda v, own=own: pl.Series(prepare(v), dtype=own) for own in types}


def _in_nanoseconds(values):
    return pd.Series(pd.to_datetime(values)).dt.as_unit("ns")


def _at_midnight(values):
    return [None if day is None else pd.Timestamp(day).to_pydatetime() for day in values]


# Each takes a list, in which None is a null. Real numbers must be exact in float16.
REAL = {
    **_pandas("float64", "float32", "float16", "Float64", "Float32", object, "Sparse[float]"),
    "pandas decimals": lambda v: pd.Series(_decimals(v), dtype=object),
    **_arrow(pa.float64(), pa.float32()),
    **_arrow(pa.decimal128(12, 4), prepare=_decimals),
    **_polars(pl.Float64, pl.Float32, pl.Object),
    **_polars(pl.Decimal(12, 4), prepare=_decimals),
}
WHOLE = {
    **_numpy("int8", "uint8", "int32", "int64", "uint64"),
    **_pandas("Int8", "UInt16", "Int64", object),
    "pandas decimals": REAL["pandas decimals"],
    **_arrow(pa.int8(), pa.uint64()),
    **_arrow(pa.decimal128(12, 0), prepare=_decimals),
    **_polars(pl.Int8, pl.UInt32, pl.Int64, pl.Int128),
    **_polars(pl.Decimal(12, 0), prepare=_decimals),
}
FLAG = {**_numpy("bool"), **_pandas("boolean", object), **_arrow(pa.bool_()), **_polars(pl.Boolean)}
TEXT = {
    **_pandas(object, "str", "string[python]", "string[pyarrow]", "category"),
    **_arrow(pa.string(), pa.large_string(), pa.dictionary(pa.int8(), pa.string())),
    **_polars(pl.String, pl.Categorical),
    "polars Enum": lambda v: pl.Series(v, dtype=pl.Enum(["", *sorted(set(v) - {None})])),
}
DATE = {
    **_pandas(object, "datetime64[s]"),
    "pandas datetime64[ns]": _in_nanoseconds,
    **_arrow(pa.date32()),
    **_arrow(pa.timestamp("ms"), prepare=_at_midnight),
    **_polars(pl.Date),
    **_polars(pl.Datetime("us"), prepare=_at_midnight),
}
FRAMES = {"pandas": pd.DataFrame, "arrow": pa.table, "polars": pl.DataFrame}


def frame_with(stored, name, values, **others):
    """A frame with one column in this storage, which is a pair from one of the tables above."""
    label, store = stored
    others = {key: np.asarray(column) for key, column in others.items()}
    return FRAMES[label.split()[0]]({name: store(list(values)), **others})
