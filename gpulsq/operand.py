"""Reading blocks of an input of any layout, without copying the whole of it."""

import math
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from gpulsq.backend.protocol import Array, Backend

Index: TypeAlias = Any  # a slice with a start and a stop, or an integer array on the device


def length(index: Index) -> int:
    return index.stop - index.start if isinstance(index, slice) else len(index)


def within(outer: Index, inner: Index) -> Index:
    """The positions that `inner` picks from those of `outer`."""
    if not isinstance(outer, slice):
        return outer[inner]
    if isinstance(inner, slice):
        return slice(outer.start + inner.start, outer.start + inner.stop)
    return inner + outer.start


def positions(index: Index, xp: Any) -> Array:
    return xp.arange(index.start, index.stop) if isinstance(index, slice) else index


def block(members: Index, targets: Index, xp: Any, columns: int) -> tuple[Array, Array]:
    """Indices of these members and targets in arrays of shapes (m, k) and (m, d, k)."""
    if isinstance(members, slice) or isinstance(targets, slice):
        return (members, targets), (members, slice(None), targets)
    rows = positions(slice(0, columns), xp)[:, None]
    return (members[:, None], targets), (members[:, None, None], rows, targets)


def cut(count: int, most: int) -> list[slice]:
    """`count` things in nearly equal runs of at most `most`. Nothing makes one empty run."""
    runs = max(1, -(-count // max(1, most)))
    return [slice(count * run // runs, count * (run + 1) // runs) for run in range(runs)]


def cut_every(count: int, step: int) -> list[slice]:
    """`count` things in runs of exactly `step`, but for the last."""
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]


class Operand:
    """An array with axes (*members, rows, *columns), read as if they were three.

    Axes of length one are broadcast to the full shapes, `members` and, if given, `columns`.
    """

    def __init__(
        self,
        array: Array,
        members: tuple[int, ...],
        backend: Backend,
        dtype: np.dtype[Any],
        columns: tuple[int, ...] | None = None,
    ) -> None:
        self.backend, self.dtype = backend, dtype
        axis = len(members)
        own, rows, own_columns = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
        columns = columns or own_columns
        self.shared = math.prod(own) == 1
        self.shape = (math.prod(members), rows, math.prod(columns))
        self.flat = (
            array.size == 0
            or 0 in self.shape
            or (
                (self.shared or (own == members and _merges(array, range(axis))))
                and own_columns == columns
                and _merges(array, range(axis + 1, array.ndim))
            )
        )
        if self.flat:
            self.array = array.reshape(
                math.prod(own), rows, math.prod(columns if rows == 0 else own_columns)
            )
        else:
            self.array = array.transpose(*range(axis), *range(axis + 1, array.ndim), axis)
            self.member_shape, self.column_shape = members, columns

    def read(
        self, members: Index, rows: Index, columns: Index | None = None, for_kernel: bool = False
    ) -> Array:
        """(members or 1, rows, columns) on the device.

        `rows` may be (members, rows) indices, if `members` is an array. A kernel may take the block
        as it lies.
        """
        if columns is None:
            columns = slice(0, self.shape[2])
        members, rows, columns = map(self._where_stored, (members, rows, columns))
        if self.shared:
            members = slice(0, 1)
        block = (self._slice if self.flat else self._gather)(members, rows, columns)
        if for_kernel and self.backend.is_readable(block):
            return block
        single = for_kernel and block.dtype.char == "f"  # as it would be, had it been readable
        return self.backend.load(block, np.dtype(np.float32) if single else self.dtype)

    def _slice(self, members: Index, rows: Index, columns: Index) -> Array:
        if not isinstance(rows, slice):
            if not isinstance(columns, slice):  # then there is one member
                return self.array[0][rows[:, :, None], columns]
            if self.shared:
                return _take_rows(self.array[0, :, columns], rows)
            return self.array[:, :, columns][members[:, None], rows]
        if isinstance(members, slice):
            return self.array[members, rows][:, :, columns]
        if isinstance(columns, slice):
            return self.array[:, rows, columns][members]
        return self.array[:, rows].swapaxes(1, 2)[members[:, None], columns].swapaxes(1, 2)

    def _gather(self, members: Index, rows: slice, columns: Index) -> Array:
        xp = np if isinstance(self.array, np.ndarray) else self.backend.xp
        shape = (length(members), length(columns))
        index = _unravel(xp.broadcast_to(positions(members, xp)[:, None], shape), self.member_shape)
        index += _unravel(xp.broadcast_to(positions(columns, xp), shape), self.column_shape)
        own = tuple(at % size for at, size in zip(index, self.array.shape, strict=False))
        return self.array[..., rows][own].swapaxes(1, 2)

    def _where_stored(self, index: Index) -> Index:
        if isinstance(index, slice | np.ndarray) or not isinstance(self.array, np.ndarray):
            return index
        return self.backend.to_host(index)


def _take_rows(matrix: Array, rows: Array) -> Array:
    # take is the faster, but it first copies a matrix that is not contiguous.
    if matrix.flags.c_contiguous:
        return matrix.take(rows, axis=0)
    if matrix.flags.f_contiguous:
        return matrix.T.take(rows, axis=1).transpose(1, 2, 0)
    return matrix[rows]


def _unravel(flat: Array, shape: tuple[int, ...]) -> list[Array]:
    return [flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]


def _merges(array: Array, axes: range) -> bool:
    """Whether reshaping these axes into one gives a view."""
    long = [axis for axis in axes if array.shape[axis] > 1]
    return all(
        array.strides[outer] == array.strides[inner] * array.shape[inner]
        for outer, inner in pairwise(long)
    )
