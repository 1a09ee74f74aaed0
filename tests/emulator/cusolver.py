"""The routines of cuSOLVER that gpulsq reaches, with its limits and its silent failures.

They take cuSOLVER's own parameters less the handle.
"""

import numpy as np
import scipy.linalg

from tests.emulator.cublas import FILL_MODE_LOWER, triangle
from tests.emulator.library_call import Call

LARGEST_BATCHED_SVD = 32


def _report(call: Call, info: int, statuses: list[int]) -> None:
    call.vector(info, len(statuses), np.int32, writes=True)[:] = statuses


def _require_finite(call: Call, matrices: np.ndarray) -> np.ndarray:
    call.require(np.isfinite(matrices).all(), "a NaN or an Inf has no defined result on a card")
    return matrices


def _put_real(call: Call, address: int, values: np.ndarray) -> None:
    call.vector(address, values.size, call.dtype.char.lower(), writes=True)[:] = values.ravel()


def potrf(call, fill_mode, n, a, lda, work, work_size, info):
    """A failure leaves finite numbers that look like a factor. CuPy ignores the status."""
    factorise = scipy.linalg.get_lapack_funcs("potrf", dtype=call.dtype)
    matrices, statuses = call.read(a, n, n, lda, whole=False), []
    for matrix in matrices:
        matrix[...], status = factorise(matrix, lower=fill_mode == FILL_MODE_LOWER, clean=False)
        statuses.append(status)
    not_finite = ~np.isfinite(matrices) & triangle(n, fill_mode)
    statuses = np.where(statuses, statuses, not_finite.any(axis=(1, 2)))
    for member in np.flatnonzero(statuses):
        matrices[member][not_finite[member]] = 1
        unfinished = np.arange(statuses[member] - 1, n)
        matrices[member, unfinished, unfinished] = 1
    call.write(a, lda, matrices)
    _report(call, info, statuses)


def potrf_batched(call, fill_mode, n, a, lda, info, members):
    call.require_batch(members)
    potrf(call, fill_mode, n, call.batch(a, members), lda, None, 0, info)


def geqrf(call, m, n, a, lda, tau, work, work_size, info):
    (matrix,) = _require_finite(call, call.read(a, m, n, lda))
    (reflectors, scales), _ = scipy.linalg.qr(matrix, mode="raw", check_finite=False)
    call.write(a, lda, reflectors)
    call.vector(tau, len(scales), call.dtype, writes=True)[:] = scales
    _report(call, info, [0])


def orgqr(call, m, n, k, a, lda, tau, work, work_size, info):
    multiply_out = scipy.linalg.get_lapack_funcs("orgqr", dtype=call.dtype)
    (reflectors,) = call.read(a, m, n, lda, whole=False)
    call.write(a, lda, multiply_out(reflectors, call.vector(tau, k, call.dtype))[0])
    _report(call, info, [0])


def gesvd(call, job_u, job_vt, m, n, a, lda, s, u, ldu, vt, ldvt, work, work_size, rwork, info):
    call.require(m >= n, "it takes no wide matrix")
    matrix = _require_finite(call, call.read(a, m, n, lda))
    if job_u == ord("N"):
        values = np.linalg.svdvals(matrix)
    else:
        left, values, right = np.linalg.svd(matrix, full_matrices=job_u == ord("A"))
        call.write(u, ldu, left)
        call.write(vt, ldvt, right)
    _put_real(call, s, values)
    _report(call, info, [0])


def gesvdj_batched(call, with_vectors, m, n, a, s, u, v, members):
    """For dense members, as CuPy passes them."""
    call.require(max(m, n) <= LARGEST_BATCHED_SVD, "it takes no matrix past 32 x 32")
    call.require_batch(members)
    matrices = _require_finite(call, call.read(call.strided(a, m * n, members), m, n, m))
    left, values, right = np.linalg.svd(matrices)
    _put_real(call, s, values)
    if with_vectors:
        call.write(call.strided(u, m * m, members), m, left)
        call.write(call.strided(v, n * n, members), n, right.conj().mT)


def _eigh(call, with_vectors, fill_mode, n, a, lda, w):
    matrices = np.where(triangle(n, fill_mode), call.read(a, n, n, lda, whole=False), 0)
    side = "L" if fill_mode == FILL_MODE_LOWER else "U"
    values, vectors = np.linalg.eigh(_require_finite(call, matrices), side)
    _put_real(call, w, values)
    call.write(a, lda, vectors if with_vectors else np.full_like(vectors, np.nan))


def xsyevd(call, params, with_vectors, fill_mode, n, a_type, a, lda, w_type, w, *rest):
    _eigh(call, with_vectors, fill_mode, n, a, lda, w)
    _report(call, rest[-1], [0])


def syevj_batched(call, with_vectors, fill_mode, n, a, w, members):
    """For dense members, as CuPy passes them."""
    call.require_batch(members)
    _eigh(call, with_vectors, fill_mode, n, call.strided(a, n * n, members), n, w)
