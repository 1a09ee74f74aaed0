"""The first use of a card: load the kernels, and see that they are right."""

import copy
from typing import Any

import numpy as np

from gpulsq.backend.kernels import levels, library, selftest
from gpulsq.backend.kernels.gpu import plan
from gpulsq.backend.kernels.gpu.kernels import GpuKernels
from gpulsq.backend.kernels.gpu.launching import Launcher
from gpulsq.backend.kernels.gpu.solver import MANY_TARGETS
from gpulsq.backend.protocol import Sandwich, Tile, Workload

LEAST_CAPABILITY = 80
MEMBERS_IN_SMALL_TEAMS = 50


def load_kernels(xp: Any, workspace: int) -> GpuKernels:
    """For the current card. Raises whatever went wrong."""
    if (capability := int(xp.cuda.Device().compute_capability)) < LEAST_CAPABILITY:
        raise RuntimeError(f"they need compute capability 8.0, and it has {capability / 10}")
    launcher = Launcher(xp, library.code_for(levels.GPU), workspace)
    require_right(xp, launcher)
    return GpuKernels(xp, launcher)


def require_right(xp: Any, launcher: Launcher) -> None:
    """Planned for a tiny card, on which a few problems share a warp as those of a large job do."""
    tiny = copy.copy(launcher)
    tiny.card = launcher.card._replace(multiprocessors=1)
    kernels = GpuKernels(xp, tiny)
    for problem in (
        selftest.known(22, members=MEMBERS_IN_SMALL_TEAMS),
        selftest.known(plan.SHORT_ROWS + 10, members=2, dtype=np.float32),
        selftest.known(40, targets=MANY_TARGETS),
    ):
        workload = _uploaded(xp, problem.tile)
        selftest.require_right(problem, kernels.solve(workload, selftest.LIMITS), xp.asnumpy)
    _check_groups(xp, kernels)


def _uploaded(xp: Any, tile: Tile) -> Workload:
    return Workload.of_tile(Tile(*(part if part is None else xp.asarray(part) for part in tile)), 0)


def _check_groups(xp: Any, kernels: GpuKernels) -> None:
    """Three copies of a problem, interleaved. A last row is in each group, but has a gap."""
    problem = selftest.known(40)
    a, b = (np.insert(part, 40, np.nan, axis=1).repeat(3, axis=1) for part in problem.tile[:2])
    limits = selftest.LIMITS._replace(whiten=True, weighted=True, drop=True)
    workload = _uploaded(xp, Tile(a, b, np.ones(b.shape)))
    sets = kernels.sort_labels(xp.asarray(np.arange(b.size) % 3))
    assert sets is not None
    solved = kernels.solve(workload._replace(sets=sets), limits)
    selftest.require_right(problem, solved, xp.asnumpy)
    assert solved.spaces is not None
    # Every residual is 5 in size, so the meat of whitened rows is 25 times the identity.
    ones = xp.asarray(np.ones(3))
    sandwich = Sandwich(solved.x, solved.spaces[0], ones, 0, 0.0, solved.rank, solved.rss, 0.0)
    found = kernels.robust_errors(workload._replace(sets=sets), limits, sandwich)
    if found is None or not np.abs(found.meat.get() - 25 * np.eye(3)).max() < 1e-10:
        raise ArithmeticError("they gave wrong robust errors")
