"""The GPU's passes over the rows of a fit: its scores, and robust errors from their sums."""

import math

from gpulsq.backend.kernels.gpu import instructions as gpu
from gpulsq.backend.kernels.gpu.arrays import address_in, member_of, read, write
from gpulsq.backend.kernels.gpu.jobs import (
    LEFT_OVER,
    RETRY,
    WARP,
    FindErrors,
    SumClusters,
    SumScores,
)
from gpulsq.backend.kernels.gpu.matrices import as_pack, as_scalar
from gpulsq.backend.kernels.gpu.summing import (
    NOTHING_AHEAD,
    add_column_totals,
    chunk_of_team,
    store_chunk,
)
from gpulsq.backend.kernels.gpu.teams import cleared_space, inputs_of, plain_rows
from gpulsq.backend.kernels.lanes import jitted
from gpulsq.backend.kernels.per_problem import load_rows
from gpulsq.backend.kernels.primitives import Matrix, Number, gathered, own, together
from gpulsq.backend.kernels.tiles import add_rows, begin_sums


@jitted
def _whiten(rows: Matrix, r: int, d: int, whitener: Matrix, scores: Matrix) -> None:
    """Four columns at a time, which share the reads of the row. The last may repeat."""
    for j0 in range(0, d, 4):
        j1, j2, j3 = min(j0 + 1, d - 1), min(j0 + 2, d - 1), min(j0 + 3, d - 1)
        z0 = z1 = z2 = z3 = as_pack(0.0)
        for i in range(d):
            entry = rows[r, i]
            z0, z1 = z0 + entry * whitener[i, j0], z1 + entry * whitener[i, j1]
            z2, z3 = z2 + entry * whitener[i, j2], z3 + entry * whitener[i, j3]
        scores[r, j0], scores[r, j1], scores[r, j2], scores[r, j3] = z0, z1, z2, z3


@jitted
def _weighted_residual(rows: Matrix, r: int, d: int, fitted: Matrix) -> Number:
    residual = rows[r, d]
    for j in range(d):
        residual = residual - rows[r, j] * fitted[d, j]
    return residual * rows[r, d + 1]


@jitted
def _score(job: SumScores, rows: Matrix, r: int, d: int, fitted: Matrix, scores: Matrix) -> None:
    """`fitted` is the whitener, and below it the coefficients."""
    _whiten(rows, r, d, fitted, scores)
    residual, square = _weighted_residual(rows, r, d, fitted), as_pack(0.0)
    for j in range(d):
        square = square + scores[r, j] * scores[r, j]
    room = as_scalar(1.0 - square * rows[r, d + 1])
    if job.leverage_power:
        residual = residual / (room if job.leverage_power == 2 else math.sqrt(room))
        if room <= job.leverage_margin:
            gpu.write_integer(job.flags + 8 * LEFT_OVER, 1)
    for j in range(d):
        scores[r, j] = scores[r, j] * residual


def sum_scores(job: SumScores) -> None:
    batch, limits, offsets, tree = job.chunks[:4]
    (problem, member, run, pick, node), d = chunk_of_team(job.chunks), batch.columns
    a, b, weights = inputs_of(batch, member, run, pick, offsets)
    space, scores = cleared_space(offsets), plain_rows(offsets)
    fitted, whitener = own(space.upper), member_of(job.whitener, problem, 0)
    for j in range(gpu.lane(), d, gpu.team_lanes()):
        for i in range(d):
            fitted[i, j] = whitener[i, j]
        fitted[d, j] = member_of(job.coef, problem, run.first)[j, 0]
    begin_sums(d, 0, space.bounds, space.plain)
    first, longest = 0, gpu.largest_of_teams(pick.rows)
    while first < longest:
        count = min(offsets.block_rows, longest - first)
        load_rows(a, b, weights, first, count, d, 1, limits, False, space.rows)
        for r in range(gpu.lane(), count, gpu.team_lanes()):
            _score(job, space.rows, r, d, fitted, own(scores))
        add_rows(scores, count, d, 0, limits, None, space.bounds, space.plain, NOTHING_AHEAD)
        first += offsets.block_rows
    together(scores)
    if node >= 0:
        store_chunk(space.plain, d, 0, tree, node, False)


def sum_clusters(job: SumClusters) -> None:
    batch, limits, offsets, tree = job.chunks[:4]
    (_, member, run, pick, node), d = chunk_of_team(job.chunks), batch.columns
    a, b, weights = inputs_of(batch, member, run, pick, offsets)
    space, present = cleared_space(offsets), 0.0
    fitted, rows, totals = own(space.upper), space.rows, space.plain
    for j in range(gpu.lane(), d, gpu.team_lanes()):
        fitted[d, j] = member_of(job.coef, member, run.first)[j, 0]
    first, longest = 0, gpu.largest_of_teams(pick.rows)
    while first < longest:
        count = min(offsets.block_rows, longest - first)
        load_rows(a, b, weights, first, count, d, 1, limits, False, rows)
        for r in range(gpu.lane(), count, gpu.team_lanes()):
            present += as_scalar(rows[r, d + 1]) != 0.0
            own(rows)[r, d] = _weighted_residual(rows, r, d, fitted)
        together(rows)
        add_column_totals(rows, count, d, d, False, totals)
        first += offsets.block_rows
    totals[0, d] = gathered(as_pack(present), totals)
    for j in range(gpu.lane(), (d + 1) * (node >= 0), gpu.team_lanes()):
        gpu.write_double(tree.highs + 8 * (node * tree.entries + j), as_scalar(totals[0, j]))


def find_errors(job: FindErrors) -> None:
    """A thread has one term of one target: its row of the meat, and its standard error."""
    d, at = job.columns, gpu.block() * WARP + gpu.thread()
    if at >= job.problems * job.targets * d:
        return
    pair, term = divmod(at, d)
    problem, target = divmod(pair, job.targets)
    sums, whitener = member_of(job.sums, problem, 0), member_of(job.whitener, problem, 0)
    factor, size = read(member_of(job.factor, problem, 0), 0, 0), 0.0
    for j in range(d):
        size += abs(read(whitener, term, j))
    # Loadings of about unit size, whose squares stay in range.
    to_unit, variance, classical, entry = 1.0 / size if size > 0.0 else 1.0, 0.0, 0.0, 0
    for i in range(d):
        along = 0.0
        for j in range(i, d):
            meat = gpu.read_double(address_in(sums, target, entry + j - i)) * factor
            loading = gpu.read_double(address_in(whitener, term, j)) * to_unit
            along += meat * loading * (1.0 if i == j else 2.0)
            if term in (i, j):
                gpu.write_double(job.meat + 8 * (at * d + i + j - term), meat)
        loading = read(whitener, term, i) * to_unit
        variance, classical = variance + along * loading, classical + loading * loading
        entry += d - i
    write(member_of(job.errors, problem, 0), term, target, size * math.sqrt(variance))
    classical *= read(member_of(job.noise, problem, 0), 0, target)
    if variance < classical * job.least_share**2 or gpu.read_integer(job.rank + 8 * problem) < d:
        gpu.write_integer(job.flags + 8 * RETRY, 1)
