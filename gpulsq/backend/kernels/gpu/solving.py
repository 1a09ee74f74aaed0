"""The GPU's kernels that solve. The card itself decides which problems need doubled precision."""

import math

from gpulsq.backend.kernels.gpu import instructions as gpu
from gpulsq.backend.kernels.gpu.arrays import address_in, member_of, read, write
from gpulsq.backend.kernels.gpu.jobs import (
    COUNT,
    LEFT_OVER,
    LOG_WEIGHTS,
    RETRY,
    WEIGHT,
    Outputs,
    Solve,
    SolveTargets,
    Strided,
    Tallies,
)
from gpulsq.backend.kernels.gpu.matrices import as_scalar
from gpulsq.backend.kernels.gpu.summing import sum_span
from gpulsq.backend.kernels.gpu.teams import (
    Run,
    cleared_space,
    doubled_rows,
    is_called_off,
    run_of_targets,
    task_of_team,
)
from gpulsq.backend.kernels.lanes import jitted
from gpulsq.backend.kernels.outputs import ALL_RIGHT, COND, IS_RIGHT, METHOD, RANK, RSS
from gpulsq.backend.kernels.per_problem import RIGHT
from gpulsq.backend.kernels.primitives import Matrix, below, high, own, select, together
from gpulsq.backend.kernels.solving import (
    UNCOUNTED,
    Results,
    Space,
    solve_doubled,
    solve_more_targets,
    solve_sums,
    store,
)
from gpulsq.result import Method
from gpulsq.thresholds import BLOCK_ROWS

_NONE = float(Method.NONE)


@jitted
def _results(outputs: Outputs, problem: int, run: Run) -> Results:
    """Only the first run writes what follows from A alone, so that no two warps race to."""
    design = problem if run.number == 0 else -1
    unwanted = member_of(outputs.x, -1, 0)
    rss = member_of(outputs.rss, problem, run.first)
    right = member_of(outputs.right, problem, run.first)
    facts = (
        member_of(outputs.cond, design, 0),
        member_of(outputs.rank, design, 0),
        member_of(outputs.method, design, 0),
        member_of(outputs.all_right, problem, run.number),
        unwanted,
    )
    x, squares = member_of(outputs.x, problem, run.first), member_of(outputs.squares, design, 0)
    return Results(x, (rss, right, unwanted, unwanted), facts, squares)


@jitted
def _store_tallies(sums: Matrix, d: int, tallies: Tallies, problem: int, run: Run) -> None:
    totals, design = below(sums, d + 1), problem if run.number == 0 else -1
    weight = totals[1, WEIGHT]
    member_of(tallies.rows, design, 0)[0, 0] = high(totals[1, COUNT])
    member_of(tallies.weight, design, 0)[0, 0] = high(weight)
    member_of(tallies.log_weights, design, 0)[0, 0] = high(totals[1, LOG_WEIGHTS])
    for j in range(gpu.lane(), d, gpu.team_lanes()):
        member_of(tallies.column_sums, design, 0)[0, j] = high(totals[0, j])
    for t in range(gpu.lane(), run.targets, gpu.team_lanes()):
        total = totals[0, d + t]
        mean = select(high(weight) > 0.0, high(total) / high(weight), 0.0)
        # The mean's rounding changes this only in the second order.
        squares = sums[d, d + t] - (total + total - weight * mean) * mean
        member_of(tallies.mean, problem, run.first)[0, t] = mean
        member_of(tallies.squares, problem, run.first)[0, t] = high(squares)


@jitted
def _is_finite(sums: Matrix, d: int, k: int) -> bool:
    total = 0.0
    for j in range(d + k):
        total += as_scalar(high(sums[min(j, d), j]))
    return total < math.inf


@jitted
def _forget(results: Results, d: int, k: int, whiten: bool, vouched: bool) -> None:
    """As `Answer.forget`."""
    x, by_target, facts, squares = results
    for t in range(gpu.lane(), k, gpu.team_lanes()):
        by_target[RSS, t], by_target[IS_RIGHT, t] = math.nan, 0.0
        for i in range(d):
            x[i, t] = math.nan
    facts[COND, 0], facts[RANK, 0], facts[METHOD, 0] = math.nan, 0.0, _NONE
    facts[ALL_RIGHT, 0] = 1.0 if vouched else 0.0
    for j in range(gpu.lane(), d * whiten, gpu.team_lanes()):
        for i in range(d):
            squares[i, j], squares[d + i, j] = math.nan, 0.0


@jitted
def _put_zero_columns_last(sums: Matrix, d: int, results: Results) -> None:
    """In the whitener those of lost pivots, and in the null basis the others."""
    for i in range(gpu.lane(), 2 * d, gpu.team_lanes()):
        filled = 0
        for j in range(d):
            if as_scalar(high(sums[d, j]) == 0.0) == (i >= d):
                write(results.squares, i, filled, read(results.squares, i, j))
                filled += 1
        for j in range(filled, d):
            write(results.squares, i, j, 0.0)


@jitted
def _attempt(
    job: Solve,
    problem: int,
    writes: bool,
    run: Run,
    space: Space,
    left: Matrix | None,
    sums: Matrix,
) -> bool:
    """Whether all is right. A team that has nothing to do repeats another's work, unwritten."""
    d, k, limits = job.batch.columns, run.targets, job.limits
    written = problem if writes else -1
    rows = sum_span(job.batch, job.tree, job.offsets, problem, run, limits, space, left, sums)
    count = as_scalar(high(sums[d + 2, COUNT]))
    too_few = count < job.least_rows
    # Only a solution vouches for tallies in double precision, and such a problem has none.
    vouched = too_few and _is_finite(sums, d, k) and (left is not None or not limits.whiten)
    if limits.whiten:
        _store_tallies(sums, d, job.tallies, written, run)
    results = _results(job.outputs, written, run)
    if left is None:
        gain = solve_sums(space.plain, None, d, k, count, rows, limits, space, results)
        right = store(space.plain, d, k, gain, RIGHT, False, space, results)
    else:
        right = solve_doubled(d, k, count, rows, job.again or limits.plain, limits, space, results)
        if limits.whiten:
            _put_zero_columns_last(sums, d, results)
    together(sums)
    if too_few:  # it has no answer, but a bad entry in its rows is still the host's to report
        _forget(results, d, k, limits.whiten, vouched)
    together(sums)
    return vouched if too_few else as_scalar(right)


def solve(job: Solve) -> None:
    if job.again and is_called_off(job.flags + 8 * RETRY):
        return
    problem, run = task_of_team(job.batch)
    pending, problem = problem < job.batch.problems, min(problem, job.batch.problems - 1)
    if job.again:
        pending &= read(member_of(job.outputs.all_right, problem, 0), 0, run.number) == 0.0
    space = cleared_space(job.offsets)
    if job.limits.plain:
        pending &= not _attempt(job, problem, pending, run, space, None, space.plain)
    some_pending = gpu.largest_of_teams(problem if pending else -1)
    if job.limits.doubled and some_pending >= 0:
        problem = problem if pending else some_pending
        left = doubled_rows(job.offsets)
        pending &= not _attempt(job, problem, pending, run, space, left, space.doubled)
    if pending:
        gpu.write_integer(job.flags + 8 * (LEFT_OVER if job.limits.doubled else RETRY), 1)


@jitted
def _total(parts: Strided, count: int, i: int, j: int) -> float:
    total = 0.0
    for part in range(count):
        total += gpu.read_double(address_in(parts, i, j) + part * parts.member_step)
    return total


def solve_targets(given: SolveTargets) -> None:
    """In double precision. Each warp is one team, which factors A'A once for all its runs."""
    job, d = given.solve, given.solve.batch.columns
    space, limits, design = cleared_space(job.offsets), job.limits, Run(0, 0, 0)
    sums = space.plain
    rows = sum_span(job.batch, job.tree, job.offsets, 0, design, limits, space, None, sums)
    rows = max(rows, given.chain * BLOCK_ROWS)
    results = _results(job.outputs, 0 if gpu.block() == 0 else -1, design)
    gain = solve_sums(sums, None, d, 0, UNCOUNTED, rows, limits, space, results)
    number = gpu.block()
    while number < job.batch.runs:
        run = run_of_targets(job.batch, number)
        for t in range(gpu.lane(), run.targets, gpu.team_lanes()):
            for i in range(d):
                own(sums)[i, d + t] = _total(given.cross, given.cross_parts, i, run.first + t)
            own(sums)[d, d + t] = _total(given.squares, given.squares_parts, 0, run.first + t)
        together(sums)
        solve_more_targets(sums, d, run.targets, gain, rows, limits, space.work)
        results = _results(job.outputs, 0, run)
        if not as_scalar(store(sums, d, run.targets, gain, RIGHT, False, space, results)):
            gpu.write_integer(job.flags + 8 * RETRY, 1)
        number += gpu.blocks()
