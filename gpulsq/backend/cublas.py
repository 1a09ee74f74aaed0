"""cuBLAS's batched product, on operands as they lie. CuPy's `matmul` would copy them to C order."""

import importlib
from typing import Any, NamedTuple

import numpy as np

from gpulsq.backend.protocol import Array

LARGEST_INT = 2**31 - 1


class Layout(NamedTuple):
    by_rows: bool  # whether the entries of a row are adjacent; if not, those of a column are
    leading: int  # from one such row or column to the next, in entries


def layout_of(a: Array) -> Layout | None:
    """That of a stack's matrices, or None if cuBLAS cannot read them."""
    if any(stride < 0 or stride % a.itemsize for stride in a.strides):
        return None
    rows, columns = a.shape[-2:]
    down, across = (stride // a.itemsize for stride in a.strides[-2:])
    if (columns == 1 or across == 1) and (rows == 1 or columns <= down <= LARGEST_INT):
        return Layout(True, columns if rows == 1 else down)
    if (rows == 1 or down == 1) and (columns == 1 or rows <= across <= LARGEST_INT):
        return Layout(False, rows if columns == 1 else across)
    return None


def readable(a: Array) -> Array:
    """`a` itself, or a copy if cuBLAS cannot read it."""
    return a if layout_of(a) else a.copy(order="C")


def empty_for(xp: Any, a: Array, shape: tuple[int, ...]) -> Array:
    """Matrices that `multiply` can fill with products of `a`, or of some of its rows."""
    if _writes_by_rows(a):
        return xp.empty(shape, a.dtype)
    return xp.empty((*shape[:-2], shape[-1], shape[-2]), a.dtype).swapaxes(-1, -2)


def _writes_by_rows(a: Array) -> bool:
    # cuBLAS conjugates only what it also transposes.
    return a.dtype.kind != "c" or _layout(a).by_rows


def multiply(xp: Any, a: Array, b: Array, out: Array) -> None:
    """out[i] = a[i]' b[i], in one call. A stack of one is shared. No size may be zero.

    All are float64 or all complex128. `a` and `b` have a layout, and `out` is cut from `empty_for`.
    """
    library = importlib.import_module("cupy_backends.cuda.libs.cublas")
    is_complex = out.dtype.kind == "c"
    kind = xp.cuda.runtime.CUDA_C_64F if is_complex else xp.cuda.runtime.CUDA_R_64F

    def described(stack: Array) -> tuple[int, int, int, int]:
        step = stack.strides[0] // stack.itemsize if len(stack) > 1 else 0
        return stack.data.ptr, kind, _layout(stack).leading, step

    # cuBLAS reads every matrix column by column, and so sees one that lies by rows transposed.
    plain, transposed = library.CUBLAS_OP_N, library.CUBLAS_OP_T
    adjoint = library.CUBLAS_OP_C if is_complex else transposed
    a_by_rows, b_by_rows = _layout(a).by_rows, _layout(b).by_rows
    if _writes_by_rows(a):  # the transpose of `out` is B^T conj(A)
        operations = plain if b_by_rows else transposed, adjoint if a_by_rows else plain
        left, right, written = b, a, out
    else:
        operations = adjoint, transposed if b_by_rows else plain
        left, right, written = a, b, out.swapaxes(1, 2)
    one, zero = np.ones(1, out.dtype), np.zeros(1, out.dtype)
    # CuPy gives the handle its current stream in every call, and leaves it taking host scalars.
    library.gemmStridedBatchedEx(
        xp.cuda.device.get_cublas_handle(),
        *operations,
        *(left.shape[2], right.shape[2], a.shape[1]),
        one.ctypes.data,
        *described(left),
        *described(right),
        zero.ctypes.data,
        *described(written),
        len(out),
        library.CUBLAS_COMPUTE_64F,
        library.CUBLAS_GEMM_DEFAULT,
    )


def _layout(a: Array) -> Layout:
    layout = layout_of(a)
    assert layout is not None
    return layout
