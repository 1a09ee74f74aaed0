"""A few problems with known answers, which kernels must solve before they are trusted.

They guard against a compiler, a driver or a card that behaves unlike those that were tested.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpulsq import thresholds
from gpulsq.backend.protocol import Limits, Solved, Tile

LIMITS = Limits(tolerance=1e-11, rss_tolerance=1e-10, cutoff=thresholds.rank_cutoff(3, 0.0))
_X = (1.0, 2.0, 3.0)


class Known(NamedTuple):
    tile: Tile
    rss: float


def known(rows: int, members: int = 1, targets: int = 1, dtype: Any = np.float64) -> Known:
    """Small integers, in pairs of rows with residuals of 5 and -5, so that x is exactly `_X`.

    Of every three members the first is well-conditioned, the second needs doubled precision, and
    the third is singular, with `_X` its shortest solution.
    """
    t = np.arange(rows // 2).repeat(2)
    easy = np.stack([t % 7 - 3.0, t * t % 11 - 5.0, t % 5 - 2.0], axis=1)
    singular = np.column_stack([easy[:, :2], easy[:, :2].sum(axis=1)])
    a = np.stack([easy, easy + 1e5, singular])[np.arange(members) % 3]
    b = a @ np.array(_X) + np.resize([5.0, -5.0], rows)
    return Known(
        Tile(a.astype(dtype), b[:, :, None].repeat(targets, 2).astype(dtype), None), 25.0 * rows
    )


def require_right(problem: Known, solved: Solved, to_host: Callable[[Any], Any]) -> None:
    x, rss, right = (to_host(part) for part in (solved.x, solved.rss, solved.right))
    errors = np.abs(x - np.array(_X)[:, None]).max(), np.abs(rss / problem.rss - 1).max()
    if not (right.all() and errors[0] < 1e-10 and errors[1] < 1e-9):
        raise ArithmeticError(f"they gave a wrong answer for A of shape {problem.tile.a.shape}")


def warn_of_failure(device: str, error: Exception) -> None:
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    warnings.warn(
        f"gpulsq cannot use its kernels on {device} ({cause}). It runs array code instead, which "
        "is as accurate but slower. Reinstalling gpulsq may mend this.",
        RuntimeWarning,
        stacklevel=2,
    )
