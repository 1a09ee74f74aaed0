"""Sums over rows on a GPU.

A team sums short spans itself. For long ones, teams first sum chunks of rows and add those up in a
tree; any span is then a few of its nodes, and the rows at both ends. The order of every sum is
fixed, no row is ever subtracted, and no run of additions grows with the data.
"""

import math

from gpulsq.backend.kernels.gpu import instructions as gpu
from gpulsq.backend.kernels.gpu.arrays import address_in
from gpulsq.backend.kernels.gpu.jobs import (
    COUNT,
    LOG_WEIGHTS,
    TALLIES,
    WARP,
    WEIGHT,
    AddUp,
    Batch,
    Offsets,
    SumChunks,
    SumColumns,
    Tree,
)
from gpulsq.backend.kernels.gpu.loading import Pick, Picked
from gpulsq.backend.kernels.gpu.matrices import as_pack, as_scalar, doubled_matrix, team_total
from gpulsq.backend.kernels.gpu.teams import (
    Run,
    cleared_space,
    doubled_rows,
    inputs_of,
    is_called_off,
    is_spared,
    span_of,
    task_of_team,
)
from gpulsq.backend.kernels.lanes import anchor, jitted
from gpulsq.backend.kernels.per_problem import clear, load_rows
from gpulsq.backend.kernels.primitives import (
    Matrix,
    Number,
    across,
    below,
    gathered,
    high,
    own,
    step,
    together,
    widened,
)
from gpulsq.backend.kernels.solving import Space
from gpulsq.backend.kernels.tiles import add_rows, begin_sums, mark_underflows
from gpulsq.backend.protocol import Limits
from gpulsq.thresholds import BLOCK_ROWS

NOTHING_AHEAD = (0, 0, 0, 0)
_LOG_2, _ROOT_HALF_BITS, _MANTISSA_BITS = math.log(2), 0x3FE6A09E667F3BCD, 52


@jitted
def _log(value: float) -> float:
    """Of a positive number, since there is no mathematical library to link to."""
    tiny = value < 2.0**-1000
    bits = gpu.bits_of(value * 2.0**100 if tiny else value)
    exponent = (bits - _ROOT_HALF_BITS) >> _MANTISSA_BITS
    near_one = gpu.from_bits(bits - (exponent << _MANTISSA_BITS))
    ratio, series = (near_one - 1.0) / (near_one + 1.0), 0.0
    for odd in range(21, 0, -2):
        series = series * ratio * ratio + 1.0 / odd
    return 2.0 * ratio * series + (exponent - 100 * tiny) * _LOG_2


@jitted
def add_column_totals(
    rows: Matrix, count: int, width: int, weights_at: int, rooted: bool, totals: Matrix
) -> None:
    """If `rooted`, the rows hold the roots of their weights already."""
    entries, out = across(rows), across(totals)
    for j in range(0, width, step(rows)):
        total = widened(0.0, totals[0, 0])
        for r in range(count):
            weight = math.sqrt(rows[r, weights_at]) if rooted else rows[r, weights_at]
            total = total + widened(weight, total) * entries[r, j]
        out[0, j] = out[0, j] + total


@jitted
def sum_picked(
    inputs: tuple[Picked, Picked, Picked],
    d: int,
    k: int,
    limits: Limits,
    space: Space,
    left: Matrix | None,
    sums: Matrix,
) -> None:
    """With the two rows below the sums that `jobs` describes; but for COUNT, only if `whiten`."""
    (a, b, weights), rows, totals = inputs, space.rows, below(sums, d + 1)
    longest, block_rows = gpu.largest_of_teams(a.pick.rows), a.offsets.block_rows
    begin_sums(d, k, space.bounds, sums)
    clear(totals, 2, max(d + k, TALLIES))
    present, logs, weight, first = 0.0, 0.0, widened(0.0, sums[0, 0]), 0
    while first < longest:
        count = min(block_rows, longest - first)
        load_rows(a, b, weights, first, count, d, k, limits, left is None, rows)
        for r in range(gpu.lane(), count, gpu.team_lanes()):
            own_weight = as_scalar(rows[r, d + k])
            present += own_weight != 0.0
            if limits.whiten and limits.weighted and own_weight != 0.0:
                weight, logs = weight + own_weight, logs + _log(own_weight)
        if limits.whiten:
            add_column_totals(rows, count, d + k, d + k, left is None and limits.weighted, totals)
        add_rows(rows, count, d, k, limits, left, space.bounds, sums, NOTHING_AHEAD)
        first += block_rows
    if left is not None:
        mark_underflows(d, k, space.bounds, sums)
    totals[1, COUNT] = gathered(as_pack(present), sums)
    if limits.whiten:
        totals[1, WEIGHT] = gathered(weight, sums) if limits.weighted else totals[1, COUNT]
        totals[1, LOG_WEIGHTS] = gathered(as_pack(logs), sums)


@jitted
def packed_place(i: int, j: int, d: int, width: int) -> tuple[int, int]:
    """The entry that [i, j] stands for, if j is past its row's end. Past them all, i is d + 3."""
    while i < d + 3 and j >= (TALLIES if i == d + 2 else width):
        i, j = i + 1, j - width + (i + 1 if i < d else 0)
    return i, j


@jitted
def store_chunk(sums: Matrix, d: int, k: int, tree: Tree, node: int, doubled: bool) -> None:
    """A short last run of targets leaves entries over, which get zeros."""
    i, j = 0, gpu.lane()
    for entry in range(gpu.lane(), tree.entries, gpu.team_lanes()):
        i, j = packed_place(i, j, d, d + k)
        value = sums[i, j] if i < d + 3 else 0.0
        at = 8 * (node * tree.entries + entry)
        gpu.write_double(tree.highs + at, as_scalar(high(value)))
        if doubled:
            gpu.write_double(tree.lows + at, as_scalar(high(value - high(value))))
        j += gpu.team_lanes()


@jitted
def chunk_of_team(job: SumChunks) -> tuple[int, int, Run, Pick, int]:
    """Its problem, member, run of targets and rows; and its node, or -1 if none is needed."""
    batch, tree = job.batch, job.tree
    task, run = task_of_team(batch)
    chunk, problem = divmod(task, batch.problems)
    member, start, stop = span_of(batch, problem)
    start += chunk * tree.chunk_rows
    own_tree = problem * batch.runs + run.number
    needed = chunk < job.chunks and not is_spared(job.unless, own_tree)
    count = min(stop - start, tree.chunk_rows) if needed else 0
    node = own_tree * tree.chunks + job.first_chunk + chunk if needed else -1
    return problem, member, run, Pick(start, count, count, 0, batch.order), node


def sum_chunks(job: SumChunks) -> None:
    if is_called_off(job.unless.retry):
        return
    _, member, run, pick, node = chunk_of_team(job)
    if not gpu.any_thread(node >= 0):
        return
    inputs = inputs_of(job.batch, member, run, pick, job.offsets)
    d, k = job.batch.columns, run.targets
    space = cleared_space(job.offsets)
    if job.limits.doubled:
        sum_picked(inputs, d, k, job.limits, space, doubled_rows(job.offsets), space.doubled)
        if node >= 0:
            store_chunk(space.doubled, d, k, job.tree, node, True)
    else:
        sum_picked(inputs, d, k, job.limits, space, None, space.plain)
        if node >= 0:
            store_chunk(space.plain, d, k, job.tree, node, False)


@jitted
def _total_of_nodes(highs: int, lows: int, first: int, count: int, entries: int) -> Number:
    """Entry `first`, and the same entry of the nodes that follow. In doubled precision."""
    total, low = anchor(as_pack(0.0), doubled_matrix(0, 0)), 0.0
    for node in range(count):
        total = total + gpu.read_double(highs + 8 * (first + node * entries))
    for node in range(count if lows else 0):
        low += gpu.read_double(lows + 8 * (first + node * entries))
    return total + low


def add_up(job: AddUp) -> None:
    totals = -(-job.nodes // job.fan)
    at = gpu.block() * WARP + gpu.thread()
    if at >= job.trees * totals * job.entries or is_called_off(job.unless.retry):
        return
    node, entry = divmod(at, job.entries)
    tree, first = node // totals, node % totals * job.fan
    if is_spared(job.unless, tree):
        return
    start, count = (tree * job.nodes + first) * job.entries + entry, min(job.fan, job.nodes - first)
    total = _total_of_nodes(job.highs, job.lows, start, count, job.entries)
    gpu.write_double(job.total_highs + 8 * at, as_scalar(high(total)))
    if job.total_lows:
        gpu.write_double(job.total_lows + 8 * at, as_scalar(high(total - high(total))))


@jitted
def _add_nodes(
    tree: Tree, first: int, count: int, d: int, k: int, doubled: bool, sums: Matrix
) -> None:
    mine, lows = own(sums), tree.lows if doubled else 0
    entry, (i, j) = gpu.lane(), packed_place(0, gpu.lane(), d, d + k)
    while count > 0 and i < d + 3:
        total = _total_of_nodes(tree.highs, lows, first * tree.entries + entry, count, tree.entries)
        mine[i, j] = mine[i, j] + high(total) + high(total - high(total))
        entry += gpu.team_lanes()
        i, j = packed_place(i, j + gpu.team_lanes(), d, d + k)


@jitted
def sum_span(
    batch: Batch,
    tree: Tree,
    offsets: Offsets,
    problem: int,
    run: Run,
    limits: Limits,
    space: Space,
    left: Matrix | None,
    sums: Matrix,
) -> int:
    """A problem's sums. Returns the length of a running sum that rounds as much as they do."""
    (member, start, stop), d, k = span_of(batch, problem), batch.columns, run.targets
    # The chunks from `low` to `top` lie inside the span. The last of all may be short.
    low = -(-start // tree.chunk_rows)
    top = tree.chunks if stop == batch.rows else min(stop // tree.chunk_rows, tree.chunks)
    skipped = min(top * tree.chunk_rows, stop) - low * tree.chunk_rows if low < top else 0
    pick = Pick(start, stop - start - skipped, low * tree.chunk_rows - start, skipped, batch.order)
    sum_picked(inputs_of(batch, member, run, pick, offsets), d, k, limits, space, left, sums)

    longest = max(pick.rows, tree.chunk_rows)
    level, level_start, nodes, fan = 0, 0, tree.chunks, 1 << tree.fan_bits
    while low < top:
        first = level_start + (member * batch.runs + run.number) * nodes
        above = (nodes + fan - 1) >> tree.fan_bits
        next_low = (low + fan - 1) >> tree.fan_bits
        next_top = above if top == nodes else top >> tree.fan_bits
        inner_low, inner_top = next_low * fan, next_top * fan
        if level + 1 == tree.levels or next_low >= next_top:
            inner_low = inner_top = top
            next_low = next_top
        for side_low, side_top in ((low, inner_low), (inner_top, top)):
            _add_nodes(tree, first + side_low, side_top - side_low, d, k, left is not None, sums)
            longest += BLOCK_ROWS * max(side_top - side_low, 0)
        level, level_start, nodes = level + 1, level_start + tree.trees * nodes, above
        low, top = next_low, next_top
    together(sums)
    return longest


def sum_columns(job: SumColumns) -> None:
    """A team takes a column of a run: its lanes lie along the rows, and teams along columns."""
    run, j = divmod(gpu.block() * gpu.teams() + gpu.team(), job.columns)
    start = run * job.run_rows
    stop, total = min(start + job.run_rows, job.rows), 0.0
    for first in range(start + gpu.lane(), stop, BLOCK_ROWS * gpu.team_lanes()):
        part = 0.0
        for r in range(first, min(first + BLOCK_ROWS * gpu.team_lanes(), stop), gpu.team_lanes()):
            entry = gpu.read_double(address_in(job.matrix, r, j))
            part += entry * entry
        total += part
    total = as_scalar(team_total(as_pack(total)))
    if start < job.rows:
        gpu.write_double(job.totals + 8 * (run * job.columns + j), total)
