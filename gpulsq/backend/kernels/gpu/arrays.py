"""Single entries of the caller's arrays: how results are written."""

import operator
from typing import Any

from numba import types
from numba.extending import overload

from gpulsq.backend.kernels import primitives
from gpulsq.backend.kernels.gpu import instructions as gpu
from gpulsq.backend.kernels.gpu.jobs import FLOAT32, FLOAT64, INT64, Strided
from gpulsq.backend.kernels.gpu.matrices import as_pack, as_scalar
from gpulsq.backend.kernels.lanes import OPTIONS, jitted


@jitted
def member_of(array: Strided, member: int, first_column: int) -> Strided:
    """From this column on. A member below zero is no array: it reads as 0, and is not written."""
    address, member_step, row_step, column_step, kind = array
    address = address + member * member_step + first_column * column_step
    address = address if array.address and member >= 0 else 0
    return Strided(address, member_step, row_step, column_step, kind)


@jitted
def address_in(array: Strided, i: int, j: int) -> int:
    return array.address + i * array.row_step + j * array.column_step


@jitted
def read(array: Strided, i: int, j: int) -> float:
    """Of floats or bytes."""
    address = address_in(array, i, j)
    if not array.address:
        return 0.0
    if array.kind == FLOAT64:
        return gpu.read_double(address)
    return gpu.read_single(address) if array.kind == FLOAT32 else float(gpu.read_byte(address))


@jitted
def write(array: Strided, i: int, j: int, value: float) -> None:
    address = address_in(array, i, j)
    if not array.address:
        return
    if array.kind == FLOAT64:
        gpu.write_double(address, value)
    elif array.kind == FLOAT32:
        gpu.write_single(address, value)
    elif array.kind == INT64:
        gpu.write_integer(address, int(value))
    else:
        gpu.write_byte(address, int(value))


def _is_array(kind: Any) -> bool:
    return getattr(kind, "instance_class", None) is Strided


def _is_array_for_each_row(kind: Any) -> bool:
    """The rows of `outputs` differ in type, so each is an array of its own."""
    return isinstance(kind, types.UniTuple) and _is_array(kind.dtype)


@overload(primitives.view, jit_options=OPTIONS, strict=False)
def _view(array: Any, chosen: Any, like: Any) -> Any:
    return lambda array, chosen, like: array  # `member_of` has chosen already


@overload(operator.getitem, jit_options=OPTIONS, strict=False)
def _get(array: Any, at: Any) -> Any:
    if isinstance(at, types.BaseTuple) and _is_array(array):
        return lambda array, at: as_pack(read(array, at[0], at[1]))
    if isinstance(at, types.BaseTuple) and _is_array_for_each_row(array):
        return lambda array, at: as_pack(read(array[at[0]], 0, at[1]))
    return None


@overload(operator.setitem, jit_options=OPTIONS, strict=False)
def _set(array: Any, at: Any, value: Any) -> Any:
    if _is_array(array):
        return lambda array, at, value: write(array, at[0], at[1], as_scalar(as_pack(value)))
    if _is_array_for_each_row(array):
        return lambda array, at, value: write(array[at[0]], 0, at[1], as_scalar(as_pack(value)))
    return None
