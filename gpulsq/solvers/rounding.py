"""Keeping the fit when a penalised x is rounded to single precision.

A penalty leaves one minimiser, however small it is. But that x may lie so far along directions
that are nearly null that rounding it undoes more than they fit. They are then left out.
"""

from collections.abc import Callable

import numpy as np

from gpulsq import thresholds
from gpulsq.backend.protocol import Array
from gpulsq.problem import Problem

WORSE_FIT = 1.02  # the minimiser stands unless, once rounded, its objective is this much larger


def threatens_fit(problem: Problem, gain: Array) -> bool:
    """Without a penalty, the rank rule has left those directions out already."""
    penalised_in_single = problem.cutoff == thresholds.SINGLE_X_FLOOR
    return penalised_in_single and bool((gain > thresholds.SINGLE_FIT_GAIN_LIMIT).any())


def keeping_the_fit(
    problem: Problem, x: Array, whitener: Array, norms: Array, objective: Callable[[Array], Array]
) -> Array:
    """x, (m, d, k), or for the targets that need it, x without those directions."""
    backend, xp, norms = problem.backend, problem.backend.xp, norms[:, :, None]
    # The singular values of the whitener are the reciprocals of A's.
    _, growth, directions = backend.svd((whitener * norms).conj().swapaxes(1, 2))
    too_long = growth * thresholds.rank_cutoff(x.shape[1], thresholds.SINGLE_EPS) > 1
    directions = directions[:, : growth.shape[1]] * too_long[:, :, None]
    shorter = x - backend.inner(directions, directions @ (x * norms)) / norms

    def when_rounded(x: Array) -> Array:
        return objective(
            x.astype(np.complex64 if x.dtype.kind == "c" else np.float32).astype(x.dtype)
        )

    loses_fit = when_rounded(x) > WORSE_FIT * when_rounded(shorter)
    return xp.where(loses_fit[:, None, :], shorter, x)
