"""The linear algebra of the CuPy back end, on NVIDIA's libraries and array code.

A stack of one goes to the routine for one matrix, which can fill a card alone; other stacks go to
batched routines or to array code.
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpulsq.backend import products, reductions
from gpulsq.backend import stacked_linalg as stacked
from gpulsq.backend.protocol import Array
from gpulsq.backend.stacked_linalg import adjoint
from gpulsq.errors import DeviceError

# Limits of the libraries.
MAX_ELEMENTS = 2**31 - 1  # sizes and offsets are 32-bit
MAX_MEMBERS = 65_535  # batched routines lay members along a grid axis of this length
MAX_BATCHED_SVD = 32  # past this order CuPy loops over members
EIGH_WORKSPACE = 1 << 10  # least numbers per member: the 32-bit count overflows near 2M members

QR_ROWS_PER_COLUMN = 4  # in a run of a wide matrix, so that each level of the tree is 4 times less

# A Cholesky factor reproduces its matrix to (d + 1) eps / 2; this allows for blocked variants.
CHOLESKY_SLACK = 16 * 2.0**-52


class CudaLinalg:
    """The protocol's methods from `gram` to `singular_values`."""

    xp: Any
    piece_elements: int

    def _by_members(self, function: Callable[..., Any], *stacks: Array, workspace: int = 0) -> Any:
        """`function` on as many members at a time as the libraries take. Stacks of one are shared.

        `workspace` is how many numbers a routine allocates for each member.
        """
        members = max(len(stack) for stack in stacks)
        size = max(1, *(math.prod(stack.shape[1:]) for stack in stacks))
        most = min(MAX_MEMBERS, MAX_ELEMENTS // size, self.piece_elements // max(1, workspace))
        if members <= max(1, most):
            return function(*stacks)
        count = -(-members // max(1, most))
        runs = [slice(i * members // count, (i + 1) * members // count) for i in range(count)]
        parts = [function(*(x if len(x) == 1 else x[run] for x in stacks)) for run in runs]
        if isinstance(parts[0], tuple):
            return tuple(self.xp.concatenate(outputs) for outputs in zip(*parts, strict=True))
        return self.xp.concatenate(parts)

    def gram(self, a: Array) -> Array:
        return products.gram(self.xp, a, self.piece_elements)

    def inner(self, a: Array, b: Array) -> Array:
        return products.inner(self.xp, a, b, self.piece_elements)

    def squares(self, a: Array) -> Array:
        return products.squares(self.xp, a)

    def inverse_cholesky(self, gram: Array) -> Array:
        if gram.size == 0:
            return self.xp.zeros_like(gram)
        return self._by_members(self._inverse_cholesky, gram)

    def _inverse_cholesky(self, gram: Array) -> Array:
        xp = self.xp
        lower = _one_or_batched(xp.linalg.cholesky, gram)
        upper = adjoint(lower)
        # CuPy drops potrf's status, and a failed factor can be finite: multiply it out.
        norms = xp.sqrt(gram.diagonal(0, 1, 2).real)
        allowed = CHOLESKY_SLACK * (gram.shape[1] + 1) * norms[:, :, None] * norms[:, None, :]
        error = xp.tril(xp.abs(_one_or_batched(xp.matmul, lower, upper) - gram))
        positive = lower.diagonal(0, 1, 2).real[:, :, None] > 0
        good = (positive & (error / allowed <= 1.0)).all(axis=(1, 2), keepdims=True)
        return xp.where(good, self._invert_upper(upper), np.nan)

    def invert_upper(self, upper: Array) -> Array:
        if upper.size == 0:
            return self.xp.zeros_like(upper)
        return self._by_members(self._invert_upper, upper)

    def _invert_upper(self, upper: Array) -> Array:
        xp = self.xp
        identity = xp.broadcast_to(xp.eye(upper.shape[1], dtype=upper.dtype), upper.shape)
        trsm = importlib.import_module("cupyx.scipy.linalg").solve_triangular
        # trsm promises nothing about a zero pivot.
        regular = (upper.diagonal(0, 1, 2) != 0).all(axis=1)[:, None, None]
        return xp.where(regular, _one_or_batched(trsm, upper, identity), np.nan)

    def qr_upper(self, a: Array) -> Array:
        xp, (members, rows, columns) = self.xp, a.shape
        if a.size == 0:
            return xp.zeros((members, min(rows, columns), columns), a.dtype)
        if members == 1 and a.size > MAX_ELEMENTS and rows > 2 * columns:
            halves = [self.qr_upper(half) for half in (a[:, : rows // 2], a[:, rows // 2 :])]
            return self.qr_upper(xp.concatenate(halves, axis=1))
        height = max(products.SHORT_RUN, QR_ROWS_PER_COLUMN * columns)
        of_runs = self._upper_of_each if members == 1 else functools.partial(stacked.qr_upper, xp)
        return reductions.upper_by_runs(xp, a, height, of_runs)

    def _upper_of_each(self, runs: Array) -> Array:
        """Array code takes its launches for each column, and cuSOLVER for each run."""
        xp, (count, rows, columns) = self.xp, runs.shape
        if count > columns:
            return stacked.qr_upper(xp, runs)
        _require_32_bits(runs)
        uppers = xp.empty((count, min(rows, columns), columns), runs.dtype)
        for i in range(count):
            uppers[i] = xp.linalg.qr(runs[i], mode="r")
        return uppers

    # cuSOLVER's syevd and gesvd iterate under the host's control, so they wait inside the library.
    # They do so for each call, never for each member or target.

    def eigh(self, gram: Array) -> tuple[Array, Array]:
        return self._eigen(self.xp.linalg.eigh, gram)

    def eigenvalues(self, gram: Array) -> Array:
        return self._eigen(self.xp.linalg.eigvalsh, gram)

    def _eigen(self, routine: Callable[[Array], Any], hermitian: Array) -> Any:
        _require_32_bits(hermitian)
        workspace = max(EIGH_WORKSPACE, 4 * hermitian.shape[1] ** 2)
        solve = functools.partial(_one_or_batched, routine)
        return self._by_members(solve, hermitian, workspace=workspace)

    def svd(self, a: Array) -> tuple[Array, Array, Array]:
        xp, (members, rows, columns) = self.xp, a.shape
        if a.size == 0:
            order = min(rows, columns)
            u, vh = (xp.zeros((members, *s), a.dtype) for s in ((rows, order), (order, columns)))
            return u, xp.zeros((members, order)), vh
        _require_32_bits(a)
        scale = stacked.binary_scale(xp, a, (1, 2))  # cuSOLVER, unlike LAPACK, does not scale
        u, s, vh = self._by_members(self._svd, a * scale)
        return u, s / scale[:, 0], vh

    def _svd(self, a: Array) -> tuple[Array, Array, Array]:
        xp, (members, rows, columns) = self.xp, a.shape
        if members == 1 or max(rows, columns) <= MAX_BATCHED_SVD:
            return _one_or_batched(functools.partial(xp.linalg.svd, full_matrices=False), a)
        if rows == columns:
            return stacked.square_svd(xp, a, self.eigh)
        if rows < columns:
            v, s, uh = self._svd(adjoint(a))
            return adjoint(uh), s, adjoint(v)
        q, upper = stacked.qr(xp, a)
        u, s, vh = self._svd(upper)
        return q @ u, s, vh

    def singular_values(self, a: Array) -> Array:
        if a.size == 0:
            return self.xp.zeros((len(a), min(a.shape[1:])))
        scale = stacked.binary_scale(self.xp, a, (1, 2))
        return self._by_members(self._singular_values, a * scale) / scale[:, 0]

    def _singular_values(self, a: Array) -> Array:
        xp, (members, rows, columns) = self.xp, a.shape
        if max(rows, columns) > MAX_BATCHED_SVD and rows != columns:
            a = self.qr_upper(a if rows > columns else a.swapaxes(1, 2))
        _require_32_bits(a)
        if members > 1 and a.shape[1] > MAX_BATCHED_SVD:
            return stacked.upper_half(xp, self.eigenvalues(stacked.dilation(xp, a)))
        values = functools.partial(xp.linalg.svd, full_matrices=False, compute_uv=False)
        return _one_or_batched(values, a)


def _one_or_batched(routine: Callable[..., Any], *stacks: Array) -> Any:
    """CuPy picks the batched routine by `ndim`, though those are slow on one large matrix."""
    if len(stacks[0]) != 1:
        return routine(*stacks)
    result = routine(*(stack[0] for stack in stacks))
    return tuple(part[None] for part in result) if isinstance(result, tuple) else result[None]


def _require_32_bits(a: Array) -> None:
    if math.prod(a.shape[1:]) > MAX_ELEMENTS:
        raise DeviceError(
            f"cuSOLVER cannot factor a {a.shape[1]} x {a.shape[2]} matrix: it takes fewer than "
            "2^31 entries. Pass device='cpu'."
        )
