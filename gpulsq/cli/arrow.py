"""Arrow arrays to and from NumPy, by way of their buffers.

pyarrow's own conversions, and its functions when given a Python value, import pandas if that is
installed, which takes longer than a small file's whole fit.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def to_numpy(array: pa.Array) -> np.ndarray:
    """Numbers or booleans, of which none is null."""
    if pa.types.is_boolean(array.type):
        return to_numpy(array.cast(pa.uint8())).view(bool)
    return np.from_dlpack(array)


def to_floats(array: pa.Array) -> np.ndarray:
    """Numbers, or text that is plainly numbers, as float64 with NaN for null."""
    floats = array if array.type == pa.float64() else array.cast(pa.float64(), safe=False)
    if floats.null_count:
        floats = pc.coalesce(floats, from_numpy(np.array([np.nan]))[0])
    return to_numpy(floats)


def from_numpy(values: np.ndarray) -> pa.Array:
    if values.dtype.kind in "OU":
        return from_texts(values.tolist())
    if values.dtype == bool:
        return from_numpy(values.view(np.uint8)).cast(pa.bool_())
    buffers = [None, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def from_texts(texts: Sequence[str]) -> pa.Array:
    encoded = list(map(str.encode, texts))
    ends = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(ends), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


def is_blank(texts: pa.Array) -> np.ndarray:
    return to_numpy(pc.binary_length(pc.utf8_trim_whitespace(texts))) == 0


def is_among(texts: pa.Array, choices: Sequence[str]) -> np.ndarray:
    return to_numpy(pc.is_in(texts, value_set=from_texts(choices)))


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    """Which cells the regular expression matches in full."""
    return to_numpy(pc.match_substring_regex(texts, f"^(?:{pattern})$"))


def selected(array: pa.Array, chosen: np.ndarray) -> pa.Array:
    return array.filter(from_numpy(chosen))


def without_nulls(texts: pa.Array) -> pa.Array:
    return pc.coalesce(texts, from_texts([""])[0])
