"""The CuPy back end. All work is queued on CuPy's current stream."""

import importlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from gpulsq.backend import threads
from gpulsq.backend.cuda_linalg import CudaLinalg
from gpulsq.backend.kernels import selftest
from gpulsq.backend.kernels.gpu import plan, startup
from gpulsq.backend.kernels.gpu.kernels import GpuKernels
from gpulsq.backend.protocol import KERNEL_TYPES, Array, CardKernels, Item, Part
from gpulsq.backend.transfer import Uploader, densely, distinct, wire_type
from gpulsq.errors import DeviceError

# Memory. Block sizes follow the card's total, never what is free, so that the bits never vary.
TILES_PER_CARD = 64
LARGEST_TILE = 1 << 27
WORKSPACE_TILES = 16  # kept free for temporaries when an input is uploaded whole
LARGEST_SLOT_BYTES = 64 << 20
TREES_PER_TILE = 4  # a kernel's partial sums may take this share of a tile


class CudaBackend(CudaLinalg):
    def __init__(self, index: int) -> None:
        self.name, self._index = f"cuda:{index}", index
        self.xp: Any = importlib.import_module("cupy")
        self._cupyx = importlib.import_module("cupyx")
        self.card: str = self.xp.cuda.runtime.getDeviceProperties(index)["name"].decode()
        self._kernels: GpuKernels | None = None
        self._kernels_tried, self._trying = False, threading.Lock()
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

    def is_readable(self, block: Array) -> bool:
        return isinstance(block, self.xp.ndarray) and block.dtype in KERNEL_TYPES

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
        return threads.fold_in_turn(work, items, combine)

    def kernel_threads(self) -> AbstractContextManager[None]:
        return nullcontext()

    def kernels(self, work: float) -> None:
        return None

    def card_kernels(self, work: float, columns: int) -> CardKernels | None:
        if not (work and 0 < columns <= plan.MOST_COLUMNS):  # the work is zero for complex data
            return None
        with self._trying:
            if not self._kernels_tried:
                self._try_kernels()
        return self._kernels if self._kernels and columns <= self._kernels.most_columns else None

    def _try_kernels(self) -> None:
        try:
            with self.xp.cuda.Device(self._index):
                self._kernels = startup.load_kernels(self.xp, self.tile_elements // TREES_PER_TILE)
            self._kernels_tried = True
        except Exception as error:
            if self._is_out_of_memory(error):  # which says nothing about the kernels
                raise
            self._kernels_tried = True
            selftest.warn_of_failure(self.name, error)
