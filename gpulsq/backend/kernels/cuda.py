"""The fused CUDA kernel as the solvers call it: when it is used, and how it is launched.

CuPy loads and launches it, so it runs on CuPy's current stream and nothing waits.
"""

import os
import threading
from typing import Any, NamedTuple

import numpy as np

from gpulsq.backend.protocol import Array, Limits, Solved, Tile
from gpulsq.errors import DeviceError

SWITCH = "GPULSQ_FUSED"

# By the number of targets. A thread's sums must fit in its 255 registers; the tests ask ptxas.
MOST_COLUMNS = {1: 12, 2: 6, 3: 6, 4: 6}
# A thread keeps one running sum, and GRAM_ROUNDING allows for runs of this length.
MOST_ROWS = 512
BLOCK_THREADS = 128  # at 255 registers each, two blocks fit on a multiprocessor
SCALARS: dict[type, Any] = {bool: np.bool_, int: np.int64, float: np.float64}


class Win(NamedTuple):
    """Shapes on which the kernel has passed its tests and beaten the libraries on a real card."""

    columns: int
    targets: int
    rows: range
    least_members: int


WINS: tuple[Win, ...] = ()


def is_chosen(shape: tuple[int, int, int, int]) -> bool:
    """Whether (members, rows, columns, targets) goes to the kernel."""
    members, rows, columns, targets = shape
    switch = os.environ.get(SWITCH, "")
    if switch not in ("", "0", "1"):
        raise DeviceError(f"{SWITCH}={switch!r} is not known. Use '1' or '0', or leave it unset.")
    if members < 2 or rows > MOST_ROWS or columns > MOST_COLUMNS.get(targets, 0):
        return False
    if switch:
        return switch == "1"
    return (
        any(
            (columns, targets) == (win.columns, win.targets)
            and rows in win.rows
            and members >= win.least_members
            for win in WINS
        )
        and not missing_compiler()
    )


def missing_compiler() -> str | None:
    """Why the kernel cannot be compiled, with the remedy, or None if it can."""
    try:
        import gpulsq.backend.kernels.cuda_compiler  # noqa: F401
    except (ImportError, OSError) as error:
        return (
            f"its compiler, numba-cuda-mlir, fails to import ({error}). "
            "Install gpulsq with the extra [fused] ([fused12] for CUDA 12)"
        )
    return None


def build(columns: int, targets: int, capability: str) -> tuple[bytes, str]:
    """The machine code for one shape, and the kernel's name in it."""
    if reason := missing_compiler():
        raise DeviceError(f"{SWITCH}=1 asks for the fused kernel, but {reason}, or unset {SWITCH}.")
    from gpulsq.backend.kernels.cuda_compiler import compile_kernel

    try:
        compiled = compile_kernel(columns, targets, capability)
    except Exception as error:
        raise DeviceError(
            f"The fused kernel failed to compile for sm_{capability} ({error}). "
            f"Set {SWITCH}=0 to do without it."
        ) from error
    return compiled.cubin, compiled.name


class FusedSolver:
    """Call it with its card current. Members that it does not accept get a cond of NaN."""

    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        self._kernels: dict[tuple[int, int], Any] = {}
        self._lock = threading.Lock()

    def __call__(self, tile: Tile, limits: Limits) -> Solved:
        xp = self._cupy
        inputs = (tile.a, tile.b, tile.a if tile.weights is None else tile.weights)
        members, (_, rows, d), k = max(map(len, inputs)), tile.a.shape, tile.b.shape[2]
        shapes = ((d, k), (k,), (), (d * limits.whiten, d))
        solved = [xp.empty((members, *shape)) for shape in shapes]
        arguments = [part for block in inputs for part in (block, *_steps(block))]
        arguments += [*solved, np.int64(members), np.int64(rows)]
        # CuPy passes each number in the size of its type, and checks none against the kernel's.
        kinds = Limits.__annotations__.values()
        arguments += [SCALARS[kind](value) for kind, value in zip(kinds, limits, strict=True)]
        self._kernel(d, k)((-(-members // BLOCK_THREADS),), (BLOCK_THREADS,), tuple(arguments))
        return Solved.of_full_rank(xp, *solved)

    def _kernel(self, columns: int, targets: int) -> Any:
        with self._lock:
            if (columns, targets) not in self._kernels:
                cubin, name = build(columns, targets, self._cupy.cuda.Device().compute_capability)
                module = self._cupy.cuda.Module()
                module.load(cubin)
                self._kernels[columns, targets] = module.get_function(name)
            return self._kernels[columns, targets]


def _steps(block: Array) -> list[np.int64]:
    """Its strides in elements. An axis of length one is shared."""
    axes = zip(block.shape, block.strides, strict=True)
    return [np.int64(stride // block.itemsize if size > 1 else 0) for size, stride in axes]
