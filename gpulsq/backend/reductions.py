"""Reductions over many rows, as trees of short runs. The rows are the second axis of a stack.

A running sum's error grows with its length. And CuPy gives each result of a reduction to one
thread block at most, so a long reduction to a few numbers would leave the card idle.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpulsq.backend.protocol import Array

# Partial sums are added this many at a time. If all are equal, that errs by up to 8 units of
# roundoff in one chain, and by about one in the tree that a thread block makes of them.
FAN_IN = 32
# A reduction that does not round takes this many rows at a time, and so few numbers in one step.
BLOCK_ROWS, FEW_NUMBERS = 256, 4096


def split_rows(a: Array, height: int) -> tuple[Array, Array]:
    """Views of a stack's rows: (m, n // height, height, ...), and those left over."""
    runs = a.shape[1] // height
    whole, rest = a[:, : runs * height], a[:, runs * height :]
    return whole.reshape(len(a), runs, height, *a.shape[2:]), rest


def total(a: Array) -> Array:
    """`a.sum(axis=1)`."""
    if isinstance(a, np.ndarray) or a.shape[1] <= FAN_IN:
        return a.sum(axis=1)
    whole, rest = split_rows(a, FAN_IN)
    result = total(whole.sum(axis=2))
    if rest.shape[1]:
        result += rest.sum(axis=1)
    return result


def largest(xp: Any, a: Array) -> Array:
    """`a.max(axis=1)`."""
    if xp is np or a.shape[1] <= BLOCK_ROWS:
        return a.max(axis=1)
    whole, rest = split_rows(a, BLOCK_ROWS)
    result = largest(xp, whole.max(axis=2))
    return xp.maximum(result, rest.max(axis=1)) if rest.shape[1] else result


def largest_magnitude(xp: Any, a: Array, axes: tuple[int, ...]) -> Array:
    """Of each column, for the axes (1,), or of each matrix, for (1, 2). The axes are kept."""
    if xp is np or a.size <= len(a) * FEW_NUMBERS:
        return xp.abs(a).max(axis=axes, keepdims=True)
    columns = largest(xp, xp.abs(a))
    return (columns if axes == (1,) else largest(xp, columns)[:, None])[:, None]


def upper_by_runs(xp: Any, a: Array, height: int, qr_upper: Callable[[Array], Array]) -> Array:
    """R of a QR, from those of runs of rows, since reflections are running sums too.

    `height` is at least twice the columns, and `qr_upper` is given fewer than twice that many rows.
    """
    members, _, columns = a.shape
    while a.shape[1] >= 2 * height:
        whole, rest = split_rows(a, height)
        uppers = qr_upper(whole.reshape(members * whole.shape[1], height, columns))
        a = xp.concatenate([uppers.reshape(members, whole.shape[1] * columns, columns), rest], 1)
    return qr_upper(a)
