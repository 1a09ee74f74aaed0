"""The CPU's kernels: loops over groups of problems, around the functions of `per_problem`."""

import hashlib
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.extending import register_jitable

from gpulsq import doubled, thresholds
from gpulsq.backend.kernels import lanes, per_problem
from gpulsq.backend.kernels.lanes import LANES, any_lane, members, packs
from gpulsq.backend.kernels.per_problem import (
    add_gradient,
    add_residual_squares,
    add_row,
    add_rows,
    clear,
    estimate_kappa,
    factor,
    high,
    judge,
    load_rows,
    select,
    store,
    substitute,
)
from gpulsq.backend.protocol import Limits

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

for _function in (
    *(add_gradient, add_residual_squares, add_row, add_rows, clear, estimate_kappa, factor, judge),
    *(load_rows, store, substitute, per_problem.largest_eigenvalue),
    *(thresholds.step_error, thresholds.rss_error),
):
    register_jitable(**_OPTIONS)(_function)


# Numba's cache watches only this file, so the names of its entries tell the others' contents.
_SOURCES = hashlib.sha256(
    b"".join(Path(str(m.__file__)).read_bytes() for m in (doubled, thresholds, lanes, per_problem))
).hexdigest()[:12]


def _kernel(function: Callable[..., None]) -> Any:
    function.__qualname__ += f"_{LANES}_{_SOURCES}"
    kernel = numba.njit(nogil=True, **_OPTIONS)(function)
    with suppress(RuntimeError):  # no folder can be written: compile once in each process
        kernel.enable_caching()
    return kernel


@register_jitable(**_OPTIONS)
def _sum_rows(
    a: Any, b: Any, weights: Any, n: int, d: int, k: int, limits: Limits, buffer: Any, sums: Any
) -> Any:
    rows, total = packs(buffer, 0), packs(sums, 0)
    clear(total, d + 1, d + k)
    magnitude = 0.0
    for first in range(0, n, len(buffer)):
        count = min(len(buffer), n - first)
        plain = sums.ndim == 3
        magnitude = magnitude + load_rows(a, b, weights, first, count, d, k, limits, plain, rows)
        if sums.ndim == 3:
            add_rows(rows, count, d, k, total)
        else:
            for r in range(count):
                add_row(rows, r, d, k, total, total)
    return magnitude


@_kernel
def solve_members(
    a: Any,
    b: Any,
    weights: Any,
    chosen: Any,
    limits: Limits,
    rounding: float,
    buffer: Any,
    sums: Any,
    scratch: Any,
    x: Any,
    rss: Any,
    cond: Any,
    whitener: Any,
) -> None:
    """Solve the chosen members in the precision of `sums`. cond is NaN for those not accepted."""
    _, n, d = a.shape
    k = b.shape[2]
    rows, total, work = packs(buffer, 0), packs(sums, 0), packs(scratch, 0)
    for at in range(0, len(chosen), LANES):
        own_a, own_b = members(a, chosen, at), members(b, chosen, at)
        own_weights = members(weights, chosen, at)
        magnitude = _sum_rows(own_a, own_b, own_weights, n, d, k, limits, buffer, sums)
        factor(total, d, k, limits, work)
        gain, kappa = estimate_kappa(total, d, limits, work)
        substitute(total, d, k, limits, work)
        x_right, rss_right = judge(total, d, k, gain, magnitude, rounding, limits, work)
        if sums.ndim == 3 and any_lane(x_right > rss_right):
            clear(packs(scratch, 2), 1, d + k)
            for first in range(0, n, len(buffer)):
                count = min(len(buffer), n - first)
                if n > len(buffer):
                    load_rows(own_a, own_b, own_weights, first, count, d, k, limits, True, rows)
                add_residual_squares(rows, count, d, k, total, work)
            for j in range(d, d + k):
                total[d, j] = select(rss_right == 1.0, total[d, j], work[2, j])
        own_x, own_rss = members(x, chosen, at), members(rss, chosen, at)
        store(total, d, k, limits, work, 0, own_x, own_rss, members(whitener, chosen, at))
        members(cond, chosen, at)[0, 0] = select(x_right == 1.0, kappa, math.nan)


@_kernel
def sum_members(
    a: Any, b: Any, weights: Any, chosen: Any, limits: Limits, buffer: Any, sums: Any
) -> None:
    """The sums of each LANES members, in `sums[0]`, `sums[1]` and so on."""
    n, d = a.shape[1], a.shape[2] + limits.ones
    for at in range(0, len(chosen), LANES):
        own_a, own_b = members(a, chosen, at), members(b, chosen, at)
        own_weights = members(weights, chosen, at)
        _sum_rows(own_a, own_b, own_weights, n, d, b.shape[2], limits, buffer, sums[at // LANES])


@_kernel
def gradient_members(
    a: Any,
    b: Any,
    weights: Any,
    chosen: Any,
    limits: Limits,
    x: Any,
    buffer: Any,
    residuals: Any,
    sums: Any,
) -> None:
    """`add_gradient` for each LANES members, from `x[0]` to `sums[0]` and so on."""
    n, d = a.shape[1], a.shape[2] + limits.ones
    k = b.shape[2]
    rows = packs(buffer, 0)
    for at in range(0, len(chosen), LANES):
        own_a, own_b = members(a, chosen, at), members(b, chosen, at)
        own_weights = members(weights, chosen, at)
        own_x, total = packs(x[at // LANES], 0), packs(sums[at // LANES], 0)
        clear(total, d + 1, k)
        for first in range(0, n, len(buffer)):
            count = min(len(buffer), n - first)
            load_rows(own_a, own_b, own_weights, first, count, d, k, limits, False, rows)
            add_gradient(rows, count, d, k, own_x, packs(residuals, 0), total)


@_kernel
def totals_by_code(a: Any, b: Any, weights: Any, weighted: bool, codes: Any, totals: Any) -> None:
    d, k = a.shape[2], b.shape[2]
    for r in range(len(codes)):
        own = totals[codes[r]]
        for t in range(k):
            scale = b[0, r, t]
            for j in range(d):
                own[t * d + j] += scale * a[0, r, j]
        own[k * d] += not weighted or weights[0, r, 0] != 0


@_kernel
def solve_windows(
    a: Any,
    b: Any,
    weights: Any,
    chosen: Any,
    limits: Limits,
    middles: Any,
    buffer: Any,
    sums: Any,
    scratch: Any,
    x: Any,
    rss: Any,
    cond: Any,
    whitener: Any,
    upper: Any,
) -> None:
    """Solve the windows of the chosen chunks, as `Kernels.solve_windows` describes."""
    _, n, d = a.shape
    k, length = b.shape[2], rss.shape[1]
    leaving, height = n - length, d + 1
    rows, work = packs(buffer, 0), packs(scratch, 0)
    prefix, total = packs(sums, 0), packs(sums, height)
    for at in range(0, len(chosen), LANES):
        own_a, own_b = members(a, chosen, at), members(b, chosen, at)
        load_rows(own_a, own_b, members(weights, chosen, at), 0, n, d, k, limits, False, rows)
        middle = suffix = packs(middles[at // LANES], 0)
        for r in range(leaving - 1, -1, -1):
            longer = packs(sums, (2 + min(r, length)) * height)
            add_row(rows, r, d, k, suffix, longer)
            suffix = longer
        clear(prefix, height, d + k)
        own_cond, own_upper = members(cond, chosen, at), members(upper, chosen, at)
        for r in range(length):
            add_row(rows, leaving + r, d, k, prefix, prefix)
            suffix = packs(sums, (2 + r) * height) if r < leaving else middle
            for i in range(height):
                for j in range(i, d + k):
                    total[i, j] = prefix[i, j] + suffix[i, j]
            factor(total, d, k, limits, work)
            gain, kappa = estimate_kappa(total, d, limits, work)
            own_cond[r, 0] = select(gain == gain, kappa, math.nan)
            if any_lane(select(gain == gain, 0.0, 1.0) == 1.0):
                for i in range(d):
                    for j in range(d + k):
                        own_upper[r * d + i, j] = high(total[i, j]) if j >= i else 0.0
            substitute(total, d, k, limits, work)
            own_x, own_rss = members(x, chosen, at), members(rss, chosen, at)
            store(total, d, k, limits, work, r, own_x, own_rss, members(whitener, chosen, at))
