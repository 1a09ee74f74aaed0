"""The CuPy back end.

A stack of one goes to the routine for one matrix, which can fill a card alone; other stacks go to
batched routines or to array code. All work is queued on CuPy's current stream.
"""

import functools
import importlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from gpulsq.backend import stacked_linalg as stacked
from gpulsq.backend.kernels import cuda as fused
from gpulsq.backend.protocol import Array, Item, Limits, Part, Solved, Tile
from gpulsq.backend.stacked_linalg import abs_squared, adjoint
from gpulsq.backend.transfer import Uploader, densely, distinct, wire_type
from gpulsq.errors import DeviceError

# Limits of the libraries.
MAX_ELEMENTS = 2**31 - 1  # sizes and offsets are 32-bit
MAX_MEMBERS = 65_535  # batched routines lay members along a grid axis of this length
MAX_BATCHED_SVD = 32  # past this order CuPy loops over members
EIGH_WORKSPACE = 1 << 10  # least numbers per member: the 32-bit count overflows near 2M members

# Memory. Block sizes follow the card's total, never what is free, so that the bits never vary.
TILES_PER_CARD = 64
LARGEST_TILE = 1 << 27
WORKSPACE_TILES = 16  # kept free for temporaries when an input is uploaded whole
LARGEST_SLOT_BYTES = 64 << 20

# Filling a card: a product gets one thread block per patch of its result, however long the sum.
# These are reasoned from how the libraries work, not measured.
PATCH = 64
BUSY_BLOCKS = 1024
BUSY_SUMS = 1 << 16
LEAST_SLAB_ROWS = 256
SYRK_ORDER = 768  # from here one triangle has patches enough

# A Cholesky factor reproduces its matrix to (d + 1) eps / 2; this allows for blocked variants.
CHOLESKY_SLACK = 16 * 2.0**-52


class CudaBackend:
    kernel_types: tuple[np.dtype[Any], ...] = ()

    def __init__(self, index: int) -> None:
        self.name, self._index = f"cuda:{index}", index
        self.xp: Any = importlib.import_module("cupy")
        self._cupyx = importlib.import_module("cupyx")
        self._syrk = importlib.import_module("cupy.cublas").syrk
        self._trsm = importlib.import_module("cupyx.scipy.linalg").solve_triangular
        self.card: str = self.xp.cuda.runtime.getDeviceProperties(index)["name"].decode()
        self._fused = fused.FusedSolver(self.xp)
        with self.session():
            share = max(16, self.xp.cuda.Device().mem_info[1] // (8 * TILES_PER_CARD))
            self.tile_elements: int = min(LARGEST_TILE, 1 << share.bit_length() - 1)
            self.piece_elements: int = self.tile_elements
            slot_bytes = min(LARGEST_SLOT_BYTES, 2 * self.tile_elements)
            self._uploader = Uploader(self.xp, self._cupyx, slot_bytes)

    @contextmanager
    def session(self, order: int = 0) -> Iterator[None]:
        try:
            # A caller's errstate(linalg="raise") would wait, and fail a stack for one member.
            with (
                self.xp.cuda.Device(self._index),
                self._cupyx.errstate(linalg="ignore"),
                np.errstate(all="ignore"),
            ):
                yield
        except (MemoryError, RuntimeError) as error:
            if not self._is_out_of_memory(error):
                raise
            raise DeviceError(
                f"{self.name} ran out of memory ({error}). Free what other arrays or libraries "
                "hold on it, solve fewer problems or targets in one call, or pass device='cpu'."
            ) from error

    def _is_out_of_memory(self, error: Exception) -> bool:
        # The runtime and the libraries also allocate outside CuPy's pool.
        statuses = ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "_ALLOC_FAILED")
        return isinstance(error, self.xp.cuda.memory.OutOfMemoryError) or (
            not isinstance(error, DeviceError) and any(status in str(error) for status in statuses)
        )

    def _free_bytes(self) -> int:
        pool = self.xp.get_default_memory_pool()
        free = self.xp.cuda.Device().mem_info[0] + pool.free_bytes()
        limit = pool.get_limit()
        return int(min(free, limit - pool.used_bytes()) if limit else free)

    def place(self, array: Array) -> Array:
        if isinstance(array, self.xp.ndarray):
            return self.fetch(array)
        dtype = wire_type(array)
        room = self._free_bytes() - 8 * WORKSPACE_TILES * self.tile_elements
        # Half the room stays free for the results.
        if distinct(array).size * dtype.itemsize > room // 2:
            return array
        return self.load(array, dtype)

    def fetch(self, array: Array) -> Array:
        """An array from the host or from any card, on this one."""
        xp = self.xp
        if not isinstance(array, xp.ndarray):
            return xp.asarray(array)
        if array.device.id == self._index:
            return array

        def copy(source: Array) -> Array:
            # CuPy orders a copy between cards after neither stream's work, hence both waits.
            with source.device:
                source = source.astype(source.dtype, order="C", copy=False)
                xp.cuda.get_current_stream().synchronize()
            result = xp.asarray(source)
            xp.cuda.get_current_stream().synchronize()
            return result

        return densely(xp, array, copy)

    def load(self, block: Array, dtype: np.dtype[Any]) -> Array:
        if not isinstance(block, self.xp.ndarray):
            return densely(self.xp, block, lambda part: self._uploader.upload(part, dtype))
        if block.dtype == dtype and block.flags.c_contiguous:
            return block
        return densely(self.xp, block, lambda part: part.astype(dtype, order="C", copy=False))

    def to_host(self, array: Array) -> np.ndarray:
        if not isinstance(array, self.xp.ndarray):
            return np.asarray(array)
        with self.session():
            return array.get()

    def nonzero(self, mask: Array) -> Array:
        return self.xp.flatnonzero(mask)  # CuPy waits to learn the size of the result

    def each(self, work: Callable[[Item], Part], items: Sequence[Item]) -> list[Part]:
        return [work(item) for item in items]

    def fold(
        self,
        work: Callable[[Item], Part],
        items: Sequence[Item],
        combine: Callable[[Part, Part], Part],
    ) -> Part:
        return functools.reduce(combine, map(work, items))

    def kernel_threads(self) -> AbstractContextManager[None]:
        return nullcontext()

    def kernels(self, work: float) -> None:
        return None

    def fused_solver(
        self, shape: tuple[int, int, int, int], work: float
    ) -> Callable[[Tile, Limits], Solved] | None:
        # The work is zero for complex problems.
        return self._fused if work and fused.is_chosen(shape) else None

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
        xp, (members, rows, order) = self.xp, a.shape
        few_rows = rows < 2 * LEAST_SLAB_ROWS
        if members == 1 and a.size and a.dtype.kind == "f" and (order >= SYRK_ORDER or few_rows):
            # CuPy's syrk misreads a matrix with gaps, and copies one ordered unlike `out`.
            matrix = a[0] if a[0].flags.f_contiguous else xp.ascontiguousarray(a[0])
            out = xp.zeros((order, order), a.dtype, "C" if matrix.flags.c_contiguous else "F")
            product = self._syrk("T", matrix, out=out)[None]
        else:
            product = self.inner(a, a)
        return xp.where(xp.tri(order, k=-1, dtype=bool), adjoint(product), product)

    def inner(self, a: Array, b: Array) -> Array:
        # matmul shares a stack of one, but would copy a broadcast stack for every member.
        if len(a) == len(b) > 1 and (a.strides[0] == 0) != (b.strides[0] == 0):
            a, b = (a[:1], b) if a.strides[0] == 0 else (a, b[:1])
        if a.dtype.kind != "c":
            return self._by_members(self._transposed_product, a, b)
        if a.size <= b.size:  # conjugating copies, so do it to the smaller
            return self._by_members(self._transposed_product, a.conj(), b)
        return self._by_members(self._transposed_product, a, b.conj()).conj()

    def _transposed_product(self, a: Array, b: Array) -> Array:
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

    def squares(self, a: Array) -> Array:
        members, rows, columns = a.shape
        slabs = min(BUSY_SUMS // max(1, members * columns), rows // LEAST_SLAB_ROWS)
        if slabs < 2:
            return abs_squared(a).sum(axis=1)
        whole, rest = _slabs(abs_squared(a), slabs)
        return whole.sum(axis=2).sum(axis=1) + rest.sum(axis=1)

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
        # trsm promises nothing about a zero pivot.
        regular = (upper.diagonal(0, 1, 2) != 0).all(axis=1)[:, None, None]
        return xp.where(regular, _one_or_batched(self._trsm, upper, identity), np.nan)

    def qr_upper(self, a: Array) -> Array:
        xp, (members, rows, columns) = self.xp, a.shape
        if a.size == 0:
            return xp.zeros((members, min(rows, columns), columns), a.dtype)
        if members > 1:
            return stacked.qr_upper(xp, a)
        if a.size > MAX_ELEMENTS and rows > 2 * columns:
            halves = [self.qr_upper(half) for half in (a[:, : rows // 2], a[:, rows // 2 :])]
            return self.qr_upper(xp.concatenate(halves, axis=1))
        _require_32_bits(a)
        # R is a view, which would keep CuPy's copy of the whole matrix alive.
        return xp.linalg.qr(a[0], mode="r").copy()[None]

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


def _slabs(a: Array, count: int) -> tuple[Array, Array]:
    """Views of the rows: (m, count, n // count, d), and those left over."""
    members, rows, columns = a.shape
    height = rows // count
    return a[:, : count * height].reshape(members, count, height, columns), a[:, count * height :]


def _require_32_bits(a: Array) -> None:
    if math.prod(a.shape[1:]) > MAX_ELEMENTS:
        raise DeviceError(
            f"cuSOLVER cannot factor a {a.shape[1]} x {a.shape[2]} matrix: it takes fewer than "
            "2^31 entries. Pass device='cpu'."
        )
