"""Data frames and series as arrays, with their names. Arrays pass without loading any library."""

import importlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpulsq.backend.cpu import CPU
from gpulsq.backend.protocol import Array
from gpulsq.errors import InputError, InputTypeError
from gpulsq.inputs.columns import labels, numbers, unboxed

_MARKS_OF_A_FRAME = ("iloc", "__arrow_c_stream__", "__arrow_c_array__", "collect")
_NOT_IN_MEMORY = ("__dask_graph__", "__cuda_array_interface__")
FLOATS = frozenset(map(np.dtype, "fd"))
_IN_DOUBLE = frozenset(map(np.dtype, ("float64", "int64", "int32")))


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

    if (pyarrow := sys.modules.get("pyarrow")) and isinstance(value, pyarrow.RecordBatch):
        value = pyarrow.Table.from_batches([value])
    try:
        wrapped = nw.from_native(value, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise InputError(f"The columns of {name} need distinct names. {error}") from None
    if isinstance(wrapped, nw.LazyFrame):
        raise InputTypeError(f"{name} is a lazy frame. Collect it first.")
    return wrapped if isinstance(wrapped, nw.DataFrame | nw.Series) else None


class Plain(NamedTuple):
    values: Array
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
        kinds = _types_in(value)
        if len(kinds) == 1 and kinds <= FLOATS:
            return Plain(value.to_numpy(), tuple(value.columns.tolist()), value.index)
    return None


def _types_in(frame: Any) -> set[Any]:
    """Of a pandas frame. Its public `dtypes` takes twice as long as a small solve."""
    try:
        return {block.dtype for block in frame._mgr.blocks}
    except AttributeError:
        return set(frame.dtypes)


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
        found[at] = numbers(series[at], name)

    with CPU.session():
        CPU.each(fill, range(len(series)))
    return found.T


def index_alone(value: Any) -> Any:
    """A pandas frame without its columns, to check later arguments against; otherwise None."""
    is_frame = isinstance(value, getattr(sys.modules.get("pandas"), "DataFrame", ()))
    return value.iloc[:, :0].copy() if is_frame else None


def arrays(**given: Any) -> list[Any]:
    """The arguments of a solver, with frames and series as arrays. The first is the design."""
    if ready := _all_as_stored(given.values()):
        return ready
    given = {name: own if name == "groups" else unboxed(own) for name, own in given.items()}
    values = list(given.values())
    if not any(map(_may_be_labelled, values)):
        return values
    wrapped = {name: _wrap_by_position(value, name) for name, value in given.items()}
    if getattr(values[0], "ndim", 2) == 2:  # in a stack, the rows of a frame are problems
        rows = len(values[0]) if hasattr(values[0], "__len__") else None
        check_indexes(
            {n: some for n, some in wrapped.items() if some is not None and len(some) == rows}
        )
    return [
        value if wrapped[name] is None else _array(wrapped[name], name)
        for name, value in given.items()
    ]


def _all_as_stored(values: Iterable[Any]) -> list[Any] | None:
    """None unless all hold the usual types of numbers, which their libraries convert rightly."""
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    found, index = [], None
    for value in values:
        own = type(value)
        if value is None or (own is np.ndarray and not value.dtype.hasobject):
            found.append(value)
            continue
        if pandas and (own is pandas.DataFrame or own is pandas.Series):
            types = _types_in(value) if own is pandas.DataFrame else {value.dtype}
            usual = types <= _IN_DOUBLE or types == {np.dtype("f")}
            if index is None:
                index = value.index
            elif not index.equals(value.index):
                return None
        elif polars and (own is polars.DataFrame or own is polars.Series):
            types = set(value.dtypes) if own is polars.DataFrame else {value.dtype}
            usual = types <= {polars.Float64, polars.Int64, polars.Int32} or types == {
                polars.Float32
            }
        else:
            return None
        if not usual:
            return None
        found.append(value.to_numpy())
    return found


def _may_be_labelled(value: Any) -> bool:
    """Tells arrays and tensors apart without importing narwhals."""
    own = type(value)
    if own is np.ndarray or value is None or any(hasattr(own, mark) for mark in _NOT_IN_MEMORY):
        return False
    return any(hasattr(own, mark) for mark in _MARKS_OF_A_FRAME)


def _wrap_by_position(value: Any, name: str) -> Any:
    """A solver reads no names, so they may repeat."""
    if not _may_be_labelled(value):
        return None
    if (polars := sys.modules.get("polars")) and type(value) is polars.Series:
        # One column that holds whole rows, as embeddings are kept.
        value = value.arr.to_struct() if value.dtype == polars.Array else value
        value = value.struct.unnest() if value.dtype == polars.Struct else value
    if hasattr(type(value), "set_axis") and value.ndim == 2 and not value.columns.is_unique:
        value = value.set_axis(range(value.shape[1]), axis=1)
    return wrap(value, name)


def _array(wrapped: Any, name: str) -> Array:
    native = wrapped.to_native()
    if name == "groups":
        has_zone = getattr(getattr(native, "dtype", None), "tz", None)  # which `labels` drops
        return native if is_frame(wrapped) or has_zone else labels(wrapped)
    if wrapped.implementation.is_pandas():
        types = list(native.dtypes) if is_frame(wrapped) else [native.dtype]
        if any(dtype.kind == "c" for dtype in types):
            return native.to_numpy()
    return matrix(wrapped, wrapped.columns, name) if is_frame(wrapped) else numbers(wrapped, name)
