"""Products over the rows of CuPy arrays, in runs that keep the error model.

cuBLAS may sum each entry of a product in one chain, and `thresholds.GRAM_ROUNDING` allows only for
a short one. So each run of rows is a member of a batched product, and a tree adds them up.
That also fills the card, where one long product would get a thread block per patch of its result.
"""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

from gpulsq.backend import cublas
from gpulsq.backend.protocol import Array
from gpulsq.backend.reductions import FAN_IN, split_rows, total
from gpulsq.backend.stacked_linalg import adjoint

# A chain of n equal terms errs by up to n / 4 units of roundoff. The longest run, which halves the
# partial products, can thus err by twice `GRAM_ROUNDING`.
SHORT_RUN = 256
# A wide Gram matrix is formed in panels of rows, from the diagonal on, which spares up to 7/16 of
# the work. `syrk` would spare half, but has no batched form.
PANEL_STEP, MOST_PANELS = 256, 8
# A batch has one axis. For members and runs, take a call for each of the fewer, unless the calls
# are both many and small. These are reasoned from how the library works, not measured.
FEW_CALLS, CALL_ELEMENTS = 8, 1 << 20


def products_of_runs(a: Array, b: Array) -> Array:
    """A'B over each short run of rows: (n, d), (n, k) -> (runs, d, k). No size may be zero.

    It takes at most two cuBLAS calls, and no copy if each operand has one axis without gaps.
    """
    xp = importlib.import_module("cupy")
    a, b = cublas.readable(a[None]), cublas.readable(b[None])
    (_, rows, columns), targets = a.shape, b.shape[2]
    height = _run_height(rows)
    (a_runs, a_rest), (b_runs, b_rest) = split_rows(a, height), split_rows(b, height)
    parts = cublas.empty_for(xp, a, (math.ceil(rows / height), columns, targets))
    cublas.multiply(xp, a_runs[0], b_runs[0], parts[: rows // height])
    if rows % height:
        cublas.multiply(xp, a_rest, b_rest, parts[-1:])
    return parts


def gram(xp: Any, a: Array, workspace: int) -> Array:
    """A'A, exactly symmetric. `workspace` is as in `inner`."""
    members, _, order = a.shape
    step = PANEL_STEP * max(1, math.ceil(order / (PANEL_STEP * MOST_PANELS)))
    a = cublas.readable(a)
    if order < 2 * step:
        upper = inner(xp, a, a, workspace)
    else:
        upper = xp.zeros((members, order, order), a.dtype)
        for start in range(0, order, step):
            panel, onwards = slice(start, start + step), slice(start, order)
            upper[:, panel, onwards] = inner(xp, a[:, :, panel], a[:, :, onwards], workspace)
    return xp.where(xp.tri(order, k=-1, dtype=bool), adjoint(upper), upper)


def inner(xp: Any, a: Array, b: Array, workspace: int) -> Array:
    """A'B. The runs' products take `workspace` numbers at a time, or one result if that is more."""
    dtype = xp.promote_types(a.dtype, b.dtype)
    members, rows = len(a) if len(b) == 1 else len(b), a.shape[1]
    shape = members, a.shape[2], b.shape[2]
    if not (a.size and b.size):
        return xp.zeros(shape, dtype)
    # cuBLAS shares a broadcast operand as it is, but a cast or a copy would expand it.
    if a.strides[0] == 0 and len(b) == members:
        a = a[:1]
    elif b.strides[0] == 0 and len(a) == members:
        b = b[:1]
    a, b = (cublas.readable(x.astype(dtype, copy=False)) for x in (a, b))
    height = _run_height(rows)
    step = height * max(1, workspace // math.prod(shape))

    def piece(start: int) -> Array:
        return _sum_of_runs(xp, a[:, start : start + step], b[:, start : start + step], height)

    return _sum_in_place(piece, range(0, rows, step))


def squares(xp: Any, a: Array) -> Array:
    """The squared norm of each column, with no array of squares."""
    if a.dtype.kind == "c":
        return squares(xp, a.real) + squares(xp, a.imag)
    if not a.size:
        return xp.zeros((len(a), a.shape[2]), a.dtype)
    of_runs = _squares_of_runs(xp)
    if a.shape[1] <= SHORT_RUN:
        return of_runs(a[:, None])[:, 0]
    whole, rest = split_rows(a, _run_height(a.shape[1]))
    result = total(of_runs(whole))
    if rest.shape[1]:
        result += of_runs(rest[:, None])[:, 0]
    return result


@functools.cache
def _squares_of_runs(xp: Any) -> Callable[[Array], Array]:
    """(m, runs, height, d) -> (m, runs, d), in one launch."""

    def squares_of_runs(runs: Array) -> Array:
        return xp.sum(runs * runs, axis=2)

    return xp.fuse(squares_of_runs)


def _run_height(rows: int, most: int = SHORT_RUN) -> int:
    """If possible one that leaves no rows over, and even, so that the runs stay aligned."""
    if rows <= most:
        return rows
    return next((height for height in range(most, most * 3 // 4, -2) if rows % height == 0), most)


def _sum_in_place(piece: Callable[[int], Array], starts: range) -> Array:
    """A tree with so many branches that only two or three results are alive at a time."""
    if len(starts) == 1:
        return piece(starts[0])
    step = math.ceil(len(starts) / FAN_IN)
    result = _sum_in_place(piece, starts[:step])
    for first in range(step, len(starts), step):
        result += _sum_in_place(piece, starts[first : first + step])
    return result


def _sum_of_runs(xp: Any, a: Array, b: Array, height: int) -> Array:
    if a.shape[1] <= height:
        return _one_run(xp, a, b)
    (a_runs, a_rest), (b_runs, b_rest) = split_rows(a, height), split_rows(b, height)
    result = total(_each_run(xp, a_runs, b_runs))
    if a_rest.shape[1]:
        result += _one_run(xp, a_rest, b_rest)
    return result


def _one_run(xp: Any, a: Array, b: Array) -> Array:
    result = cublas.empty_for(xp, a, (max(len(a), len(b)), a.shape[2], b.shape[2]))
    cublas.multiply(xp, a, b, result)
    return result


def _each_run(xp: Any, a: Array, b: Array) -> Array:
    """(m or 1, runs, height, d), (m or 1, runs, height, k) -> (m, runs, d, k)."""
    members, runs = max(len(a), len(b)), a.shape[1]
    shape = members, runs, a.shape[3], b.shape[3]
    evenly_spaced = all(x.strides[0] == runs * x.strides[1] for x in (a, b))
    too_many = min(members, runs) > max(FEW_CALLS, (a.size + b.size) // CALL_ELEMENTS)
    if len(a) == len(b) and (evenly_spaced or too_many):
        # These are views if the runs are evenly spaced, and otherwise copies.
        a, b = (x.reshape(members * runs, *x.shape[2:]) for x in (a, b))
        return _one_run(xp, a, b).reshape(shape)
    parts = out = cublas.empty_for(xp, a, shape)
    if members > runs:
        a, b, out = (x.swapaxes(0, 1) for x in (a, b, parts))
    for i in range(len(out)):
        cublas.multiply(xp, a[min(i, len(a) - 1)], b[min(i, len(b) - 1)], out[i])
    return parts
