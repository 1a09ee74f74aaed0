"""cuBLAS's strided batched product. A pointer is the array that starts there."""

import ctypes

import numpy as np

from tests.standin.array import run

CONSTANTS = {"CUBLAS_OP_N": 0, "CUBLAS_OP_T": 1, "CUBLAS_OP_C": 2}
CONSTANTS |= {"CUBLAS_COMPUTE_64F": 70, "CUBLAS_GEMM_DEFAULT": -1}


def _matrices(start, operation, shape, leading, step):
    count, rows, columns = shape
    shape = (count, columns, rows) if operation else shape
    assert leading >= shape[1]
    strides = np.array([step, 1, leading]) * start.itemsize
    stack = np.lib.stride_tricks.as_strided(start, shape, strides)
    return (stack, stack.mT, stack.conj().mT)[operation]


def gemmStridedBatchedEx(handle, op_a, op_b, m, n, k, alpha, *rest):
    a, _, lda, step_a, b, _, ldb, step_b, beta, c, _, ldc, step_c, count, _, _ = rest
    assert [ctypes.c_double.from_address(x).value for x in (alpha, beta)] == [1, 0]

    def fill(a, b, c):
        left = _matrices(a, op_a, (count, m, k), lda, step_a)
        right = _matrices(b, op_b, (count, k, n), ldb, step_b)
        _matrices(c, 0, (count, m, n), ldc, step_c)[...] = left @ right

    run("gemm", fill, (a, b, c), written=[c])
