"""Data frames and series as arrays, with their names. Arrays pass without loading any library."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpulsq.backend.cpu import CPU
from gpulsq.backend.protocol import Array
from gpulsq.errors import InputError, InputTypeError

FLOATS = frozenset(map(np.dtype, "fd"))


def require(module: str, purpose: str, remedy: str) -> Any:
    """An optional library."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        library = module.partition(".")[0]
        raise ImportError(f"{purpose} needs {library}. Install {remedy}.") from error


def wrap(value: Any, name: str) -> Any:
    """A narwhals frame or series, or None if `value` is neither."""
    others = (np.ndarray, list, tuple, str, int, float)
    if value is None or isinstance(value, others) or type(value).__module__.startswith("cupy"):
        return None
    import narwhals as nw

    try:
        wrapped = nw.from_native(value, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise InputError(f"The columns of {name} need distinct names. {error}") from None
    if isinstance(wrapped, nw.LazyFrame):
        raise InputTypeError(f"{name} is a lazy frame. Collect it first.")
    return wrapped if isinstance(wrapped, nw.DataFrame | nw.Series) else None


class Plain(NamedTuple):
    values: np.ndarray
    names: tuple[Any, ...] | None = None
    pandas_index: Any = None


def plain(value: Any) -> Plain | None:
    """A NumPy array of real numbers, or pandas data of one floating type; None for the rest.

    These need no conversion, and wrapping a frame takes longer than a small fit.
    """
    if type(value) in (np.ndarray, np.memmap):
        return (
            Plain(np.asarray(value)) if value.dtype in FLOATS or value.dtype.kind in "biu" else None
        )
    pandas = sys.modules.get("pandas")
    if pandas and type(value) is pandas.Series and value.dtype in FLOATS:
        names = None if value.name in (None, "") else (value.name,)
        return Plain(value.to_numpy(), names, value.index)
    if pandas and type(value) is pandas.DataFrame and value.columns.is_unique:
        kinds = set(value.dtypes)
        if len(kinds) == 1 and kinds <= FLOATS:
            return Plain(value.to_numpy(), tuple(value.columns.tolist()), value.index)
    return None


def is_frame(wrapped: Any) -> bool:
    return hasattr(wrapped, "columns")


def library_of(wrapped: Any) -> str:
    return "polars" if wrapped.implementation.is_polars() else "pandas"


def require_columns(frame: Any, columns: Sequence[Any], name: str) -> None:
    present = set(frame.columns)
    if absent := [column for column in columns if column not in present]:
        shown = ", ".join(map(repr, frame.columns[:20])) + ", ..." * (len(present) > 20)
        raise InputError(f"{name} needs the column {absent[0]!r}, but the frame has {shown}.")


def check_indexes(named: Mapping[str, Any]) -> None:
    """Rows are paired by position, which is a mistake if pandas would pair them otherwise."""
    wrapped = {name: value for name, value in named.items() if value is not None}
    indexes = [
        (name, value.to_native().index)
        for name, value in wrapped.items()
        if value.implementation.is_pandas_like()
    ]
    for name, index in indexes[1:]:
        if not index.equals(indexes[0][1]):
            raise InputError(
                f"The indexes of {indexes[0][0]} and {name} differ, so their rows may not belong "
                "together. Align them with .loc or .reindex, or pass .to_numpy() to pair rows by "
                "position."
            )


def matrix(frame: Any, columns: Sequence[Any], name: str) -> np.ndarray:
    """(n, columns) in floating point, with NaN for nulls, at the cost of one copy at most."""
    import narwhals as nw

    require_columns(frame, columns, name)
    if frame.implementation.is_pandas():
        native = frame.to_native()
        native = native if list(columns) == frame.columns else native[list(columns)]
        if ready := plain(native):
            return ready.values
    series = [frame.get_column(column) for column in columns]
    single = all(some.dtype == nw.Float32 for some in series)
    found = np.empty((len(series), len(frame)), np.float32 if single else np.float64)

    def fill(at: int) -> None:
        found[at] = vector(series[at], name)

    with CPU.session():
        CPU.each(fill, range(len(series)))
    return found.T


def vector(series: Any, name: str) -> np.ndarray:
    import narwhals as nw

    if not (series.dtype.is_numeric() or series.dtype == nw.Boolean):
        raise InputTypeError(
            f"The column {series.name!r} of {name} holds {series.dtype}, not numbers. Convert it, "
            f"leave it out or, for categories, use a formula such as 'y ~ C({series.name})'."
        )
    return (series if series.dtype.is_float() else series.cast(nw.Float64)).to_numpy()


def labels(series: Any) -> Array:
    """With nulls masked, so that the others keep their type."""
    if not series.null_count():
        return series.to_numpy()
    present = series.drop_nulls().to_numpy()
    found = np.ma.masked_all(len(series), present.dtype)
    found[~series.is_null().to_numpy()] = present
    return found
