"""What one thread of the fused CUDA kernel does: one whole problem, in double precision.

This is plain Python around the functions of `per_problem`. The sizes of its matrices are constants,
so that a compiler can unroll the loops over them and keep them in registers.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpulsq.backend.kernels.per_problem import (
    IMAGE,
    SCALES,
    WORK_ROWS,
    WRONG,
    X_RIGHT,
    Matrix,
    add_residual_squares,
    add_row,
    clear,
    estimate_kappa,
    factor_rows,
    judge,
    load_rows,
    penalize,
    select,
    substitute,
    worst_verdict,
)
from gpulsq.backend.protocol import Limits

UNROLLED_COLUMNS = 8
Pointer = Any  # to doubles, with any integer as an index


def read_row(source: Pointer, start: int, step: int, count: int, row: Matrix) -> None:
    for j in range(count):
        row[0, j] = source[start + j * step]


def specialized(cuda: Any, d: int, k: int) -> Callable[..., None]:
    """The kernel for d columns and k targets. `cuda` gives thread numbers and local arrays."""
    row_shape, sums_shape, work_shape = (1, d + k + 1), (d + 1, d + k), (WORK_ROWS, d + k)
    upper_shape = (d + 1, d)

    def solve_member(
        a: Pointer, a_member: int, a_row: int, a_column: int,
        b: Pointer, b_member: int, b_row: int, b_column: int,
        weights: Pointer, weights_member: int, weights_row: int, weights_column: int,
        x: Pointer, rss: Pointer, cond: Pointer, whitener: Pointer,
        members: int, rows: int, limits: Limits,
    ) -> None:  # fmt: skip
        m = cuda.grid(1)
        if m >= members:
            return
        own_a, own_b = cuda.local.array((1, d), np.float64), cuda.local.array((1, k), np.float64)
        own_weight = cuda.local.array((1, 1), np.float64)
        row = cuda.local.array(row_shape, np.float64)
        sums = cuda.local.array(sums_shape, np.float64)
        work = cuda.local.array(work_shape, np.float64)

        def load(r: int, times_roots: bool) -> None:
            read_row(a, m * a_member + r * a_row, a_column, d, own_a)
            read_row(b, m * b_member + r * b_row, b_column, k, own_b)
            if limits.weighted:
                at = m * weights_member + r * weights_row
                read_row(weights, at, weights_column, 1, own_weight)
            load_rows(own_a, own_b, own_weight, 0, 1, d, k, limits, times_roots, row)

        clear(sums, d + 1, d + k)
        magnitude = 0.0
        for r in range(rows):
            load(r, False)
            add_row(row, 0, d, k, sums, sums)
            for t in range(k):
                magnitude += abs(row[0, d + t])
        # Too large a factor would spill. A size that is no constant leaves it in local memory.
        order = d if d <= UNROLLED_COLUMNS else min(d, d + rows)
        penalize(sums, order, k, limits, work)
        factor_rows(sums, 0, order, 0, order + k, order, work)
        # In this order R's registers are free before its two scaled copies need theirs.
        substitute(sums, order, k, limits)
        upper = cuda.local.array(upper_shape, np.float64)
        inverse = cuda.local.array((d, d), np.float64)
        gain, kappa, rank = estimate_kappa(sums, order, limits, work, upper, inverse)
        judge(sums, order, k, gain, magnitude, False, 1.0, limits, work)
        verdict = select(rank == d, worst_verdict(d, k, work), WRONG)
        cond[m] = select(verdict == WRONG, math.nan, kappa)

        for t in range(k):
            rss[m * k + t] = sums[d, d + t]
            for i in range(d):
                x[(m * d + i) * k + t] = sums[i, d + t]
        for i in range(d if limits.whiten else 0):
            for j in range(i):
                whitener[(m * d + i) * d + j] = 0.0
            for j in range(i, d):
                whitener[(m * d + i) * d + j] = inverse[i, j] * work[SCALES, i]
        if verdict == X_RIGHT:  # so close a fit that the sums have lost its rss
            clear(work, WORK_ROWS, d + k)
            for r in range(rows):
                load(r, True)
                add_residual_squares(row, 1, d, k, sums, work)
            for t in range(k):
                rss[m * k + t] = work[IMAGE, d + t]

    return solve_member
