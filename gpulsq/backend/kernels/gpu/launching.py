"""Loading the PTX with CuPy, and launching its kernels on CuPy's current stream."""

import struct
from typing import Any

import numpy as np

from gpulsq.backend.kernels.gpu import jobs
from gpulsq.backend.kernels.gpu.jobs import WARP, Strided
from gpulsq.backend.kernels.gpu.plan import Card, Team
from gpulsq.backend.protocol import Array

# What a block may have on every card that can run the kernels, if the driver does not tell.
LEAST_SHARED_BYTES = 99 << 10
_MOST_DYNAMIC_SHARED_BYTES = 8  # the driver's number for this attribute of a kernel
_KINDS = {"d": jobs.FLOAT64, "f": jobs.FLOAT32, "l": jobs.INT64, "q": jobs.INT64}


class Launcher:
    """Make and use it with its card current. A launch never waits."""

    def __init__(self, cupy: Any, ptx: bytes, workspace: int) -> None:
        runtime, index = cupy.cuda.runtime, cupy.cuda.runtime.getDevice()
        shared_bytes = runtime.deviceGetAttribute(
            runtime.cudaDevAttrMaxSharedMemoryPerBlockOptin, index
        )
        multiprocessors = runtime.deviceGetAttribute(runtime.cudaDevAttrMultiProcessorCount, index)
        self.card = Card(multiprocessors, max(shared_bytes, LEAST_SHARED_BYTES), workspace)
        self._module = cupy.cuda.Module()
        self._module.load(ptx)
        self._kernels = {}
        for job, path in jobs.KERNELS.items():
            kernel = self._module.get_function(path.split(".")[1])
            cupy.cuda.driver.funcSetAttribute(
                kernel.ptr, _MOST_DYNAMIC_SHARED_BYTES, self.card.shared_bytes
            )
            words = "".join("d" if kind is float else "q" for kind in jobs.field_types(job))
            self._kernels[job] = kernel, struct.Struct(f"<{words}")

    def in_teams(self, job: Any, team: Team, tasks: int, runs: int = 1) -> None:
        """A team for each task in each run of targets."""
        self._launch(job, -(-tasks // team.in_warp) * runs, team.lanes, team.warp_bytes)

    def in_threads(self, job: Any, threads: int, lanes: int = WARP) -> None:
        """For a kernel that uses no shared memory."""
        self._launch(job, -(-threads // WARP), lanes, 0)

    def _launch(self, job: Any, warps: int, lanes: int, shared_bytes: int) -> None:
        kernel, layout = self._kernels[type(job)]
        # CuPy passes a host array of one element by value.
        by_value = np.frombuffer(layout.pack(*_fields(job, [])), f"V{layout.size}")
        kernel((warps,), (lanes, WARP // lanes), (by_value,), shared_mem=shared_bytes)


def _fields(job: tuple[Any, ...], found: list[Any]) -> list[Any]:
    for field in job:
        if isinstance(field, tuple):
            _fields(field, found)
        else:
            found.append(field)
    return found


def address(array: Array | None) -> int:
    """Hold the array until the launch. After that, the order of the stream protects it."""
    return array.data.ptr if array is not None and array.size else 0


def strided(array: Array | None) -> Strided:
    """Of shape (members, rows, columns), (members, columns) or (members,). One member is shared."""
    if array is None:
        return Strided()
    kind = jobs.BYTE if array.itemsize == 1 else _KINDS[array.dtype.char]
    member_step = array.strides[0] if len(array) > 1 else 0
    row_step = array.strides[1] if array.ndim == 3 else 0
    column_step = array.strides[-1] if array.ndim > 1 and array.shape[-1] > 1 else 0
    return Strided(address(array), member_step, row_step, column_step, kind)
