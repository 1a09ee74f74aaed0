"""The routines of cuBLAS that gpulsq reaches, with cuBLAS's own parameters less the handle."""

import numpy as np
import scipy.linalg

from tests.emulator import device
from tests.emulator.library_call import Addresses, Call

OP_N, OP_T, OP_C = 0, 1, 2
FILL_MODE_LOWER, FILL_MODE_UPPER = 0, 1


def triangle(order: int, fill_mode: int) -> np.ndarray:
    lower = np.tri(order, dtype=bool)
    return lower if fill_mode == FILL_MODE_LOWER else lower.T


def chained_product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A B for stacks, each entry as one chain of FMAs: the worst order that a card might use."""
    if a.dtype.kind == "c":
        terms = np.stack([b.real, b.imag], axis=2).reshape(len(b), -1, b.shape[2])
        product = np.empty((*a.shape[:2], b.shape[2]), a.dtype)
        for part, factors in ((product.real, (a.real, -a.imag)), (product.imag, (a.imag, a.real))):
            part[...] = chained_product(np.stack(factors, axis=3).reshape(*a.shape[:2], -1), terms)
        return product
    a, b = np.ascontiguousarray(a), np.ascontiguousarray(b)
    product = np.zeros((*a.shape[:2], b.shape[2]), a.dtype)
    multiply = getattr(device.native(), f"ptx_chained_product_f{8 * a.itemsize}")
    multiply(a.ctypes.data, b.ctypes.data, product.ctypes.data, *product.shape, a.shape[2])
    return product


def _operand(call: Call, a: Addresses, op: int, rows: int, columns: int, lda: int) -> np.ndarray:
    if op == OP_N:
        return call.read(a, rows, columns, lda)
    transposed = call.read(a, columns, rows, lda).mT
    return transposed.conj() if op == OP_C else transposed


def _product(call: Call, alpha: int, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    product = chained_product(a, b) if call.machine.chain_sums else a @ b
    return product if call.scalar(alpha) == 1 else call.scalar(alpha) * product


def gemm(call, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
    left, right = _operand(call, a, op_a, m, k, lda), _operand(call, b, op_b, k, n, ldb)
    result = _product(call, alpha, left, right)
    if call.scalar(beta):
        result += call.scalar(beta) * call.read(c, m, n, ldc)
    call.write(c, ldc, result)


def gemm_batched(call, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc, members):
    a, b, c = (call.batch(pointers, members) for pointers in (a, b, c))
    gemm(call, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)


def gemm_ex(call, op_a, op_b, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, *rest):
    _, ldc, *_ = rest
    gemm(call, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)


def gemm_strided_batched_ex(call, op_a, op_b, m, n, k, alpha, *rest):
    a, _, lda, stride_a, b, _, ldb, stride_b, beta, c, _, ldc, stride_c, members, *_ = rest
    strides = ((a, stride_a), (b, stride_b), (c, stride_c))
    a, b, c = (call.strided(address, stride, members) for address, stride in strides)
    gemm(call, op_a, op_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc)


def syrk(call, fill_mode, op, n, k, alpha, a, lda, beta, c, ldc):
    left, old = _operand(call, a, op, n, k, lda), call.read(c, n, n, ldc, whole=False)
    result = _product(call, alpha, left, left.mT)
    if call.scalar(beta):
        result += call.scalar(beta) * old
    call.write(c, ldc, np.where(triangle(n, fill_mode), result, old))


def trsm(call, side, fill_mode, op, unit_diagonal, m, n, alpha, a, lda, b, ldb):
    order, solve = n if side else m, scipy.linalg.get_blas_funcs("trsm", dtype=call.dtype)
    factor, lower = call.scalar(alpha), fill_mode == FILL_MODE_LOWER
    triangles, solutions = call.read(a, order, order, lda, whole=False), call.read(b, m, n, ldb)
    for matrix, solution in zip(triangles, solutions, strict=True):
        solution[...] = solve(factor, matrix, solution, side, lower, op, unit_diagonal)
    call.write(b, ldb, solutions)


def trsm_batched(call, side, fill_mode, op, unit_diagonal, m, n, alpha, a, lda, b, ldb, members):
    call.require_batch(members)
    a, b = call.batch(a, members), call.batch(b, members)
    trsm(call, side, fill_mode, op, unit_diagonal, m, n, alpha, a, lda, b, ldb)
