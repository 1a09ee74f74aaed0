"""Sums of products in tiles that stay in registers: the Gram matrix, and Cholesky by panels.

In doubled precision a sum is anchored (see `doubled.plus_product`), at about twice the cost of a
plain one. `bounds` then holds, in its first row, a number for each column whose products bound
the sums. `left` is None in double precision, and otherwise room for a block of doubled rows.
"""

import math

from gpulsq.backend.kernels.lanes import anchor, jitted, plus_product, unanchored
from gpulsq.backend.kernels.per_problem import ROOM, SQUARES, clear, factor_rows, penalize
from gpulsq.backend.kernels.primitives import (
    Matrix,
    Number,
    across,
    address_of,
    high,
    own,
    prefetch,
    select,
    step,
    together,
    turn,
    turns,
    widened,
)
from gpulsq.backend.protocol import Limits

PANEL_ROWS, PANEL_COLUMNS = 6, 96  # a strip of these columns stays in the cache
ANCHOR_MARGIN = 1.5  # so that an anchor is over twice its sum
UNDERFLOWED = 2.0**-1000  # stands for a sum of squares that is not zero, but came out so

Ahead = tuple[int, int, int, int]  # what to prefetch: see the CPU's `upcoming`
Three = tuple[Number, Number, Number]


@jitted
def _anchors(bound: Number, others: Three, like: Matrix) -> Three:
    u, v, w = others
    return anchor(bound * u, like), anchor(bound * v, like), anchor(bound * w, like)


@jitted
def _plus_products(totals: Three, factor: Number, others: Three) -> Three:
    (r, s, t), (u, v, w) = totals, others
    return plus_product(r, factor, u), plus_product(s, factor, v), plus_product(t, factor, w)


@jitted
def _three(entries: Matrix, i: int, columns: tuple[int, int, int]) -> Three:
    return entries[i, columns[0]], entries[i, columns[1]], entries[i, columns[2]]


@jitted
def _combined(before: Three, totals: Three, bound: Number, others: Three, adding: bool) -> Three:
    r = unanchored(totals[0], bound * others[0])
    s = unanchored(totals[1], bound * others[1])
    t = unanchored(totals[2], bound * others[2])
    if not adding:
        r, s, t = -r, -s, -t
    return before[0] + r, before[1] + s, before[2] + t


@jitted
def add_products(
    left: Matrix,
    right: Matrix,
    count: int,
    top: int,
    bottom: int,
    start: int,
    width: int,
    bounds: Matrix,
    adding: bool,
    sums: Matrix,
    ahead: Ahead,
) -> None:
    """Add or take away left' right, in the upper triangle's part of a block of the sums."""
    lefts, row_sizes, stride = own(left), own(bounds), step(own(sums))
    entries, out, sizes = across(own(right)), across(own(sums)), across(row_sizes)
    wanted, row_step, pack_step, packs = ahead
    start = max(top, start) & -stride
    # Tiles are numbered down each strip of columns, from the last strip, and are taken in turn.
    i0, j = top + 3 * turn(sums), (width - 1) & -stride
    together(sums)
    while True:
        while j >= start and i0 >= min(bottom, j + stride):
            i0, j = i0 - (min(bottom, j + stride) - top + 2) // 3 * 3, j - 3 * stride
        if j < start:
            break
        # At an edge, a tile repeats a row or a column.
        columns = (max(j - 2 * stride, start), max(j - stride, start), j)
        others = _three(sizes, 0, columns)
        # A lone thread runs down the strip. Several take one tile each, and so stay in step.
        for _ in range((min(bottom, j + stride) - i0 + 2) // 3 if turns(sums) == 1 else 1):
            i1, i2 = min(i0 + 1, bottom - 1), min(i0 + 2, bottom - 1)
            b0, b1, b2 = _three(row_sizes, 0, (i0, i1, i2))
            s0, s1 = _anchors(b0, others, sums), _anchors(b1, others, sums)
            s2 = _anchors(b2, others, sums)
            for r in range(count):
                prefetch(wanted + r * row_step)  # memory would otherwise idle until the next block
                v = _three(entries, r, columns)
                s0 = _plus_products(s0, lefts[r, i0], v)
                s1 = _plus_products(s1, lefts[r, i1], v)
                s2 = _plus_products(s2, lefts[r, i2], v)
            packs -= 1
            wanted += pack_step * (packs > 0)
            s0 = _combined(_three(out, i0, columns), s0, b0, others, adding)
            s1 = _combined(_three(out, i1, columns), s1, b1, others, adding)
            s2 = _combined(_three(out, i2, columns), s2, b2, others, adding)
            j0, j1, j2 = columns
            out[i0, j0], out[i0, j1], out[i0, j2] = s0
            out[i1, j0], out[i1, j1], out[i1, j2] = s1
            out[i2, j0], out[i2, j1], out[i2, j2] = s2
            i0 += 3 * turns(sums)
    together(sums)


@jitted
def _add_block(
    left: Matrix,
    right: Matrix,
    count: int,
    d: int,
    k: int,
    bounds: Matrix,
    sums: Matrix,
    ahead: Ahead,
) -> None:
    add_products(left, right, count, 0, d, 0, d + k, bounds, True, sums, ahead)
    lefts, rights, sizes, out = across(left), across(right), across(bounds), across(sums)
    for j in range(d, d + k, step(sums)):
        bound = sizes[0, j] * sizes[0, j]
        total = anchor(bound, sums)
        for r in range(count):
            total = plus_product(total, lefts[r, j], rights[r, j])
        out[d, j] = out[d, j] + unanchored(total, bound)


@jitted
def _find_bounds(rows: Matrix, count: int, width: int, bounds: Matrix) -> None:
    """Also adds the columns' magnitudes to the second row."""
    entries, sizes = across(rows), across(bounds)
    for j in range(0, width, step(rows)):
        square, magnitude = 0.0, sizes[1, j]
        for r in range(count):
            square = square + entries[r, j] * rows[r, width] * entries[r, j]
            magnitude = magnitude + abs(entries[r, j])
        sizes[0, j], sizes[1, j] = math.sqrt(square) * ANCHOR_MARGIN, magnitude


@jitted
def begin_sums(d: int, k: int, bounds: Matrix, sums: Matrix) -> None:
    clear(sums, d + 1, d + k)
    clear(bounds, 2, d + k)


@jitted
def add_rows(
    rows: Matrix,
    count: int,
    d: int,
    k: int,
    limits: Limits,
    left: Matrix | None,
    bounds: Matrix,
    sums: Matrix,
    ahead: Ahead,
) -> None:
    """A block from `load_rows`: times the weights' roots in double precision, and else not."""
    if left is not None:
        _find_bounds(rows, count, d + k, bounds)
        if limits.weighted:  # exactly, since their roots would round
            entries, products = across(rows), across(left)
            for r in range(count):
                weight = widened(rows[r, d + k], left[0, 0])
                for j in range(0, d + k + step(rows) - 1, step(rows)):
                    products[r, j] = weight * entries[r, j]
            _add_block(left, rows, count, d, k, bounds, sums, ahead)
            return
    _add_block(rows, rows, count, d, k, bounds, sums, ahead)


@jitted
def mark_underflows(d: int, k: int, bounds: Matrix, sums: Matrix) -> None:
    """After the last block in doubled precision, so that only zeros have a norm of zero."""
    for j in range(d + k):
        lost = (high(sums[min(j, d), j]) == 0.0) & (bounds[1, j] > 0.0)
        sums[min(j, d), j] = select(lost, UNDERFLOWED, sums[min(j, d), j])


@jitted
def factor(
    sums: Matrix, d: int, k: int, count: Number, limits: Limits, bounds: Matrix, work: Matrix
) -> None:
    """`factor_rows` for all of them. The sums are those of no more than `count` rows."""
    work[ROOM, 0] = math.inf if limits.ridge > 0.0 else count
    penalize(sums, d, k, limits, work)
    sizes, squares = across(bounds), across(work)
    if d > PANEL_ROWS:
        for j in range(0, d + k, step(sums)):
            sizes[0, j] = math.sqrt(squares[SQUARES, j]) * ANCHOR_MARGIN
    for start in range(0, d + k, PANEL_COLUMNS):
        stop = min(start + PANEL_COLUMNS, d + k)
        for first in range(0, min(d, stop), PANEL_ROWS):
            last = min(first + PANEL_ROWS, d)
            if first:
                add_products(
                    sums,
                    sums,
                    first,
                    first,
                    last,
                    start,
                    stop,
                    bounds,
                    False,
                    sums,
                    (address_of(sums), 0, 0, 0),
                )
            factor_rows(sums, first, last, start, stop, d, work)
