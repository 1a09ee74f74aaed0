"""The first use of a card: load the kernels, and see that they are right."""

from typing import Any

import numpy as np

from gpulsq.backend.kernels import levels, library, selftest
from gpulsq.backend.kernels.gpu import plan
from gpulsq.backend.kernels.gpu.kernels import GpuKernels
from gpulsq.backend.kernels.gpu.launching import Launcher
from gpulsq.backend.kernels.gpu.solver import MANY_TARGETS
from gpulsq.backend.protocol import Sandwich, Tile, Workload

LEAST_CAPABILITY = 80


def load_kernels(xp: Any, workspace: int) -> GpuKernels:
    """For the current card. Raises whatever went wrong."""
    if (capability := int(xp.cuda.Device().compute_capability)) < LEAST_CAPABILITY:
        raise RuntimeError(f"they need compute capability 8.0, and it has {capability / 10}")
    kernels = GpuKernels(xp, Launcher(xp, library.code_for(levels.GPU), workspace))
    for problem in (
        selftest.known(40, members=3),
        selftest.known(plan.SHORT_ROWS + 10, members=2, dtype=np.float32),
        selftest.known(40, targets=MANY_TARGETS),
    ):
        workload = _uploaded(xp, problem.tile)
        selftest.require_right(problem, kernels.solve(workload, selftest.LIMITS), xp.asnumpy)
    _check_robust_errors(xp, kernels)
    return kernels


def _uploaded(xp: Any, tile: Tile) -> Workload:
    return Workload.of_tile(Tile(xp.asarray(tile.a), xp.asarray(tile.b), None), 0)


def _check_robust_errors(xp: Any, kernels: GpuKernels) -> None:
    """Every residual is 5 in size, so the meat of whitened rows is 25 times the identity."""
    workload, limits = _uploaded(xp, selftest.known(40).tile), selftest.LIMITS._replace(whiten=True)
    solved = kernels.solve(workload, limits)
    assert solved.spaces is not None
    sandwich = Sandwich(
        solved.x, solved.spaces[0], xp.asarray([1.0]), 0, 0.0, solved.rank, solved.rss, 0.0
    )
    found = kernels.robust_errors(workload, limits, sandwich)
    if found is None or not np.abs(found.meat.get() - 25 * np.eye(3)).max() < 1e-10:
        raise ArithmeticError("they gave wrong robust errors")
