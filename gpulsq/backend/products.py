"""Products over the rows of CuPy arrays."""

import importlib
import math
from typing import Any

import numpy as np

from gpulsq.backend.protocol import Array
from gpulsq.backend.stacked_linalg import abs_squared, adjoint

# The error model allows for one running sum over up to LONGEST_RUN rows. Half as many err half as
# much, and are used where a run's product has so few entries that more of them cost nothing.
LONGEST_RUN, SHORT_RUN, SMALL_PRODUCT = 512, 256, 2048
LARGEST_INT = 2**31 - 1

# Filling a card: a product gets one thread block per patch of its result, however long the sum.
# These are reasoned from how the libraries work, not measured.
PATCH = 64
BUSY_BLOCKS = 1024
BUSY_SUMS = 1 << 16
LEAST_SLAB_ROWS = 256
SYRK_ORDER = 768  # from here one triangle has patches enough


def products_of_runs(a: Array, b: Array) -> Array:
    """A'B over each short run of rows: (n, d), (n, k) -> (runs, d, k). No size may be zero.

    It takes at most two cuBLAS calls, and no copy if each operand has one axis without gaps.
    """
    xp = importlib.import_module("cupy")
    a, b = _for_cublas(xp, a[None]), _for_cublas(xp, b[None])
    (_, rows, columns), targets = a.shape, b.shape[2]
    height = _run_height(rows, columns * targets)
    (a_runs, a_rest), (b_runs, b_rest) = split_rows(a, height), split_rows(b, height)
    parts = xp.empty((math.ceil(rows / height), columns, targets), a.dtype)
    _gemm(xp, a_runs[0], b_runs[0], parts[: rows // height])
    if rows % height:
        _gemm(xp, a_rest, b_rest, parts[-1:])
    return parts


def split_rows(a: Array, height: int) -> tuple[Array, Array]:
    """Views of a stack's rows: (m, n // height, height, ...), and those left over."""
    runs = a.shape[1] // height
    whole, rest = a[:, : runs * height], a[:, runs * height :]
    return whole.reshape(len(a), runs, height, *a.shape[2:]), rest


def _run_height(rows: int, entries: int) -> int:
    if rows <= LONGEST_RUN:
        return rows
    return SHORT_RUN if entries <= SMALL_PRODUCT else LONGEST_RUN


def _layout(a: Array) -> tuple[bool, int] | None:
    """Whether a stack's matrices lie row by row, and their leading dimension, if they have one."""
    if any(stride < 0 or stride % a.itemsize for stride in a.strides):
        return None
    rows, columns = a.shape[-2:]
    down, across = (stride // a.itemsize for stride in a.strides[-2:])
    if (columns == 1 or across == 1) and (rows == 1 or columns <= down <= LARGEST_INT):
        return True, columns if rows == 1 else down
    if (rows == 1 or down == 1) and (columns == 1 or rows <= across <= LARGEST_INT):
        return False, rows if columns == 1 else across
    return None


def _for_cublas(xp: Any, a: Array) -> Array:
    return a if _layout(a) else xp.ascontiguousarray(a)


def _gemm(xp: Any, a: Array, b: Array, out: Array) -> None:
    """out[i] = a[i]^T b[i], for a C-ordered `out`. cuBLAS sees that as B^T A, column by column."""
    cublas = importlib.import_module("cupy_backends.cuda.libs.cublas")
    runtime = xp.cuda.runtime
    kind = runtime.CUDA_C_64F if out.dtype.kind == "c" else runtime.CUDA_R_64F
    a_layout, b_layout = _layout(a), _layout(b)
    assert a_layout is not None
    assert b_layout is not None
    (a_by_rows, a_leading), (b_by_rows, b_leading) = a_layout, b_layout
    count, columns, targets = out.shape
    one, zero = np.ones(1, out.dtype), np.zeros(1, out.dtype)
    # CuPy sets the handle's stream in every call, and leaves it taking scalars from the host.
    cublas.gemmStridedBatchedEx(
        xp.cuda.device.get_cublas_handle(),
        cublas.CUBLAS_OP_N if b_by_rows else cublas.CUBLAS_OP_T,
        cublas.CUBLAS_OP_T if a_by_rows else cublas.CUBLAS_OP_N,
        *(targets, columns, a.shape[1]),
        one.ctypes.data,
        *(b.data.ptr, kind, b_leading, b.strides[0] // b.itemsize),
        *(a.data.ptr, kind, a_leading, a.strides[0] // a.itemsize),
        zero.ctypes.data,
        *(out.data.ptr, kind, targets, out.strides[0] // out.itemsize),
        count,
        cublas.CUBLAS_COMPUTE_64F,
        cublas.CUBLAS_GEMM_DEFAULT,
    )


def gram(xp: Any, a: Array) -> Array:
    members, rows, order = a.shape
    few_rows = rows < 2 * LEAST_SLAB_ROWS
    if members == 1 and a.size and a.dtype.kind == "f" and (order >= SYRK_ORDER or few_rows):
        # CuPy's syrk misreads a matrix with gaps, and copies one ordered unlike `out`.
        matrix = a[0] if a[0].flags.f_contiguous else xp.ascontiguousarray(a[0])
        out = xp.zeros((order, order), a.dtype, "C" if matrix.flags.c_contiguous else "F")
        product = importlib.import_module("cupy.cublas").syrk("T", matrix, out=out)[None]
    else:
        product = inner(a, a)
    return xp.where(xp.tri(order, k=-1, dtype=bool), adjoint(product), product)


def inner(a: Array, b: Array) -> Array:
    if a.dtype.kind != "c":
        return _transposed_product(a, b)
    if a.size <= b.size:  # conjugating copies, so do it to the smaller
        return _transposed_product(a.conj(), b)
    return _transposed_product(a, b.conj()).conj()


def _transposed_product(a: Array, b: Array) -> Array:
    """A^T B, as a sum over slabs of rows where the result alone would leave the card idle."""
    rows, members = a.shape[1], len(a) if len(b) == 1 else len(b)
    patches = members * math.ceil(a.shape[2] / PATCH) * math.ceil(b.shape[2] / PATCH)
    slabs = min(BUSY_BLOCKS // max(1, patches), rows // LEAST_SLAB_ROWS)
    # CuPy 14.2 copies a transposed operand of a batched product, but not of a plain one.
    if slabs < 2 or not patches:
        return (a[0].T @ b[0])[None] if members == 1 else a.swapaxes(1, 2) @ b
    (a_slabs, a_rest), (b_slabs, b_rest) = _slabs(a, slabs), _slabs(b, slabs)
    if a.size <= b.size:
        total = (a_slabs.swapaxes(2, 3) @ b_slabs).sum(axis=1)
    else:
        total = (b_slabs.swapaxes(2, 3) @ a_slabs).sum(axis=1).swapaxes(1, 2)
    return total + a_rest.swapaxes(1, 2) @ b_rest if rows % slabs else total


def squares(a: Array) -> Array:
    members, rows, columns = a.shape
    slabs = min(BUSY_SUMS // max(1, members * columns), rows // LEAST_SLAB_ROWS)
    if slabs < 2:
        return abs_squared(a).sum(axis=1)
    whole, rest = _slabs(abs_squared(a), slabs)
    return whole.sum(axis=2).sum(axis=1) + rest.sum(axis=1)


def _slabs(a: Array, count: int) -> tuple[Array, Array]:
    """Views of the rows: (m, count, n // count, d), and those left over."""
    members, rows, columns = a.shape
    height = rows // count
    return a[:, : count * height].reshape(members, count, height, columns), a[:, count * height :]
