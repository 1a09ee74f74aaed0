"""CuPy's linear algebra, with the limits and the silent failures of cuSOLVER and cuBLAS."""

import math

import numpy as np

from tests.standin.array import ndarray, run
from tests.standin.machine import StandInError, machine

MAX_MEMBERS = 65_535  # a grid's second and third axes, along which batched routines lay members
MAX_ELEMENTS = 2**31 - 1
MAX_BATCHED_SVD = 32


def _library(name, function, a, *others, finite=False):
    if not isinstance(a, ndarray):
        raise np.linalg.LinAlgError(f"{name} takes only cupy.ndarray")
    if math.prod(a.shape[:-2]) > MAX_MEMBERS or a.size > MAX_ELEMENTS:
        raise StandInError(f"{name} of shape {a.shape} is past the library's limits")
    if finite and not np.isfinite(a._data).all():
        raise StandInError(f"{name} of a NaN or an Inf is undefined on a card")
    if machine.linalg_errors == "raise":
        machine.wait("errstate")
    return run(name + ("Batched" if a.ndim > 2 else ""), function, (a, *others))


def _garbage_cholesky(a):
    """Stops at the first bad pivot, and leaves finite numbers that look like a factor."""
    lower = np.tril(a)
    for j in range(len(a)):
        pivot = lower[j, j].real - np.vdot(lower[j, :j], lower[j, :j]).real
        if not 0 < pivot < np.inf:
            if machine.linalg_errors == "raise":
                raise np.linalg.LinAlgError("Error reported by potrf in cuSOLVER")
            lower[np.arange(j, len(a)), np.arange(j, len(a))] = 1
            return np.where(np.isfinite(lower), lower, 1)
        lower[j, j] = np.sqrt(pivot)
        lower[j + 1 :, j] -= lower[j + 1 :, :j] @ lower[j, :j].conj()
        lower[j + 1 :, j] /= lower[j, j]
    return lower


def _potrf(a):
    try:
        lower = np.linalg.cholesky(a)
        if np.isfinite(lower).all():
            return lower
    except np.linalg.LinAlgError:
        pass
    return np.stack([_potrf(member) for member in a]) if a.ndim > 2 else _garbage_cholesky(a)


def cholesky(a):
    return _library("potrf", _potrf, a)


def qr(a, mode="reduced"):
    if a.ndim > 2:
        raise StandInError("CuPy's qr loops over the members of a stack")
    return _library("geqrf", lambda x: np.linalg.qr(x, mode), a, finite=True)


def svd(a, full_matrices=True, compute_uv=True):
    if a.ndim > 2 and max(a.shape[-2:]) > MAX_BATCHED_SVD:
        raise StandInError("CuPy's svd loops over the members of a stack past 32 x 32")
    return _library("gesvd", lambda x: np.linalg.svd(x, full_matrices, compute_uv), a, finite=True)


def eigh(a, UPLO="L"):
    return _library("syevd", lambda x: np.linalg.eigh(x, UPLO), a, finite=True)


def eigvalsh(a, UPLO="L"):
    return _library("syevd", lambda x: np.linalg.eigvalsh(x, UPLO), a, finite=True)


def norm(x, ord=None, axis=None, keepdims=False):
    return run("norm", np.linalg.norm, (x, ord, axis, keepdims))


def solve_triangular(a, b, lower=False, overwrite_b=False):
    if a.shape[-1] != a.shape[-2] or a.shape[:-1] != b.shape[: a.ndim - 1]:
        raise ValueError("incompatible dimensions or batch count")
    if not np.can_cast(b.dtype, a.dtype):
        raise StandInError("CuPy's solve_triangular would cast b to the type of a")

    def trsm(a, b):
        x = np.array(b if b.ndim == a.ndim else b[..., None], dtype=a.dtype)
        size = a.shape[-1]
        for i in range(size) if lower else reversed(range(size)):
            row, known = slice(i, i + 1), slice(0, i) if lower else slice(i + 1, size)
            x[..., row, :] -= a[..., row, known] @ x[..., known, :]
            x[..., row, :] /= a[..., row, row]
        return x.reshape(b.shape)

    return _library("trsm", trsm, a, b)


def syrk(trans, a, out=None, lower=False):
    if a.ndim != 2 or a.size == 0 or trans not in ("N", "T"):
        raise StandInError("syrk takes one matrix that is not empty, and never conjugates")
    if out is None:
        out = run("zeros", np.zeros, ((a.shape[trans == "T"],) * 2, a.dtype, "F"))
    if not (a.flags.c_contiguous if out.flags.c_contiguous else a.flags.f_contiguous):
        raise StandInError("CuPy's syrk copies or misreads an `a` that is not ordered like `out`")

    def fill(a, out):
        triangle = np.tri(len(out), dtype=bool)
        product = a.T @ a if trans == "T" else a @ a.T
        np.copyto(out, product, casting="no", where=triangle if lower else triangle.T)

    run("syrk", fill, (a, out), written=[out])
    return out
