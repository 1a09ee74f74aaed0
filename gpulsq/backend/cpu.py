"""The NumPy back end."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np

from gpulsq.backend import lapack, reductions, threads
from gpulsq.backend.kernels import cpu as kernels
from gpulsq.backend.kernels import levels, library, selftest
from gpulsq.backend.protocol import KERNEL_TYPES, Array, Item, Kernels, Part

# From about this order the BLAS's own threads match ours on the rows, and also share the factoring.
THREADED_BLAS_ORDER = 384
# Triangular systems up to this order go to LAPACK whole; larger ones are mostly matmul.
TRIANGLE_LEAF = 24
SUM_RUN, SMALL_PRODUCT = 256, 2048
# The least numbers in a job that uses the kernels, and in one that waits for them to compile if
# the package does not hold them. The size alone decides, so that the bits never vary.
KERNEL_WORK: float = 1
COMPILING_WORK = 1 << 22
# Loading the kernels takes about as long as array code does on this many numbers.
ONE_JOB_KERNEL_WORK = 1 << 20
_kernels_failed = False


class CpuBackend:
    name = "cpu"
    xp: Any = np
    tile_elements = 1 << 16
    piece_elements = 1 << 16

    def __reduce__(self) -> str:
        return "CPU"

    @contextmanager
    def session(self, order: int = 0) -> Iterator[None]:
        with threads.turn(own_threads=order < THREADED_BLAS_ORDER), np.errstate(all="ignore"):
            yield

    def place(self, array: Array) -> Array:
        return array if isinstance(array, np.ndarray) else array.get()

    def load(self, block: Array, dtype: np.dtype[Any]) -> Array:
        if type(block) is not np.ndarray and isinstance(block, np.ma.MaskedArray):
            return np.ma.filled(block.astype(dtype), np.nan)
        if block.dtype == dtype and block.flags.aligned and _suits_blas(block):
            return block
        return block.astype(dtype)

    def is_readable(self, block: Array) -> bool:
        return type(block) is np.ndarray and block.dtype in KERNEL_TYPES

    def to_host(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def nonzero(self, mask: Array) -> Array:
        return mask.nonzero()[0]

    def each(self, work: Callable[[Item], Part], items: Sequence[Item]) -> list[Part]:
        return threads.each(work, items)

    def fold(
        self,
        work: Callable[[Item], Part],
        items: Sequence[Item],
        combine: Callable[[Part, Part], Part],
    ) -> Part:
        if len(items) == 1:
            return work(items[0])
        return threads.fold(work, items, combine)

    def kernel_threads(self) -> AbstractContextManager[None]:
        return threads.own_pool()

    def gram(self, a: Array) -> Array:
        return _adjoint(a) @ a

    def inner(self, a: Array, b: Array) -> Array:
        # For a small result the BLAS keeps one running sum, whose error would grow with the rows.
        runs = a.shape[1] // SUM_RUN
        if runs < 2 or a.shape[2] * b.shape[2] > SMALL_PRODUCT:
            return _adjoint(a) @ b
        whole = runs * SUM_RUN
        left, right = (x[:, :whole].reshape(len(x), runs, SUM_RUN, x.shape[2]) for x in (a, b))
        return (_adjoint(left) @ right).sum(axis=1) + _adjoint(a[:, whole:]) @ b[:, whole:]

    def squares(self, a: Array) -> Array:
        if a.dtype.kind == "c":
            return self.squares(a.real) + self.squares(a.imag)
        if a.shape[2] == 1 or a.strides[1] == a.itemsize:
            return np.vecdot(a.mT, a.mT)
        return np.einsum("mij,mij->mj", a, a)

    def inverse_cholesky(self, gram: Array) -> Array:
        return self.invert_upper(lapack.routines().upper_cholesky(gram))

    def invert_upper(self, upper: Array) -> Array:
        order = upper.shape[-1]
        if order <= TRIANGLE_LEAF:
            return lapack.routines().inverse(upper)
        half = order // 2
        inverse = np.zeros_like(upper)
        inverse[:, :half, :half] = self.invert_upper(upper[:, :half, :half])
        inverse[:, half:, half:] = self.invert_upper(upper[:, half:, half:])
        corner = inverse[:, :half, half:]
        np.matmul(upper[:, :half, half:], -inverse[:, half:, half:], out=corner)
        _back_substitute(upper[:, :half, :half], corner)
        return inverse

    def qr_upper(self, a: Array) -> Array:
        height = max(2 * SUM_RUN, 8 * a.shape[2])
        return reductions.upper_by_runs(np, a, height, lambda runs: np.linalg.qr(runs, mode="r"))

    def eigh(self, gram: Array) -> tuple[Array, Array]:
        return np.linalg.eigh(gram)

    def eigenvalues(self, gram: Array) -> Array:
        return lapack.routines().eigenvalues(gram)

    def svd(self, a: Array) -> tuple[Array, Array, Array]:
        return np.linalg.svd(a, full_matrices=False)

    def singular_values(self, a: Array) -> Array:
        return lapack.routines().singular_values(a) if a.size else np.linalg.svdvals(a)

    def kernels(self, work: float) -> Kernels | None:
        return kernels.CpuKernels() if has_kernels(work) else None

    def card_kernels(self, work: float, columns: int) -> None:
        return None


def has_kernels(work: float) -> bool:
    return work >= KERNEL_WORK and _kernels_work(work >= COMPILING_WORK)


@functools.cache
def _kernels_work(may_compile: bool) -> bool:
    """The first call loads and tries them. After one failure, and its warning, none does."""
    global _kernels_failed
    if _kernels_failed:
        return False
    try:
        if not (library.is_built() or (may_compile and levels.of_this_cpu())):
            return False
        kernels.require_right()
    except Exception as error:
        _kernels_failed = True
        selftest.warn_of_failure("the CPU", error)
    return not _kernels_failed


def expect_one_job(elements: float) -> None:
    """For a process that ends after one job on `elements` numbers, which may not repay kernels."""
    global KERNEL_WORK
    if elements < ONE_JOB_KERNEL_WORK:
        KERNEL_WORK = float("inf")


def _adjoint(a: Array) -> Array:
    return (a.conj() if a.dtype.kind == "c" else a).mT


def _suits_blas(block: Array) -> bool:
    """Whether the last two axes are laid out as the BLAS needs: one dense, neither reversed."""
    strides = block.strides[-2:]
    return block.itemsize in strides and min(strides) >= 0


def _back_substitute(upper: Array, right: Array) -> None:
    """Overwrite `right` with upper^-1 right. Multiplying by the inverse would be less stable."""
    order = upper.shape[-1]
    if order <= TRIANGLE_LEAF:
        right[...] = lapack.routines().solve(upper, right)
        return
    half = order // 2
    _back_substitute(upper[:, half:, half:], right[:, half:])
    right[:, :half] -= upper[:, :half, half:] @ right[:, half:]
    _back_substitute(upper[:, :half, :half], right[:, :half])


CPU = CpuBackend()
