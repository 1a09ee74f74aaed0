"""Batches of an Arrow C stream as NumPy arrays.

DuckDB's only streaming output that needs neither pandas nor pyarrow is this interface, whose layout
is frozen. Only what our own queries select is understood: doubles and text.
"""

from collections.abc import Iterator
from ctypes import (
    CFUNCTYPE,
    POINTER,
    PYFUNCTYPE,
    Structure,
    addressof,
    c_char,
    c_char_p,
    c_int,
    c_int64,
    c_void_p,
    py_object,
    pythonapi,
)
from typing import Any

import numpy as np


class StreamError(Exception):
    """The producer failed part of the way through. The message is its own."""


class _Array(Structure):
    pass


_Array._fields_ = [
    *((name, c_int64) for name in ("length", "null_count", "offset", "n_buffers", "n_children")),
    ("buffers", POINTER(c_void_p)),
    ("children", POINTER(POINTER(_Array))),
    ("dictionary", c_void_p),
    ("release", CFUNCTYPE(None, c_void_p)),
    ("private_data", c_void_p),
]


class _Stream(Structure):
    _fields_ = (
        ("get_schema", c_void_p),
        ("get_next", CFUNCTYPE(c_int, c_void_p, c_void_p)),
        ("get_last_error", CFUNCTYPE(c_char_p, c_void_p)),
        ("release", CFUNCTYPE(None, c_void_p)),
        ("private_data", c_void_p),
    )


_open_capsule = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", pythonapi))


class Batch:
    """Some rows. It, and any view that it gave, is valid only until the next batch is asked for."""

    def __init__(self, array: _Array) -> None:
        self._array = array
        self.rows: int = array.length

    def numbers(self, position: int) -> np.ndarray:
        """A DOUBLE column, with NaN for NULL."""
        column, start = self._column(position)
        values = _view(column.buffers[1], np.float64, start + self.rows)[start:]
        if not column.null_count or not column.buffers[0]:
            return values
        bits = _view(column.buffers[0], np.uint8, (start + self.rows + 7) // 8)
        present = np.unpackbits(bits, bitorder="little")[start : start + self.rows]
        return np.where(present, values, np.nan)

    def texts(self, position: int, first: int, step: int) -> list[str]:
        """Every `step`th cell of a VARCHAR column. None of them may be NULL."""
        column, start = self._column(position)
        ends = _view(column.buffers[1], np.int32, start + self.rows + 1)[start:]
        data = _view(column.buffers[2], np.uint8, int(ends[-1])).tobytes()
        spans = zip(ends[first:-1:step].tolist(), ends[first + 1 :: step].tolist(), strict=True)
        return [data[begin:end].decode() for begin, end in spans]

    def _column(self, position: int) -> tuple[_Array, int]:
        column = self._array.children[position].contents
        return column, column.offset + self._array.offset


def batches(capsule: Any) -> Iterator[Batch]:
    """The batches of a stream in the PyCapsule that `__arrow_c_stream__` returns."""
    address = _open_capsule(capsule, b"arrow_array_stream")
    stream = _Stream.from_address(address)
    try:
        while True:
            array = _Array()
            if stream.get_next(address, addressof(array)):
                raise StreamError((stream.get_last_error(address) or b"").decode(errors="replace"))
            if not array.release:
                return
            try:
                if array.length:
                    yield Batch(array)
            finally:
                array.release(addressof(array))
    finally:
        stream.release(address)


def _view(address: int | None, dtype: type[np.generic], count: int) -> np.ndarray:
    if not address or not count:
        return np.empty(0, dtype)
    memory = (c_char * (count * np.dtype(dtype).itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype)
