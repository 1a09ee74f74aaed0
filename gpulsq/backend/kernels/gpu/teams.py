"""What a team does on entry: find its problem, its rows and its part of shared memory."""

from typing import NamedTuple

from gpulsq.backend.kernels.gpu import instructions as gpu
from gpulsq.backend.kernels.gpu.arrays import member_of
from gpulsq.backend.kernels.gpu.jobs import WARP, Batch, Offsets, Unless
from gpulsq.backend.kernels.gpu.loading import Pick, Picked
from gpulsq.backend.kernels.gpu.matrices import doubled_matrix, plain_matrix
from gpulsq.backend.kernels.lanes import jitted
from gpulsq.backend.kernels.primitives import Matrix, together
from gpulsq.backend.kernels.solving import Space


class Run(NamedTuple):
    """Of targets. All the teams of a warp have the same, so that their loops are as long."""

    number: int
    first: int
    targets: int


@jitted
def run_of_targets(batch: Batch, number: int) -> Run:
    first = number * batch.run_targets
    return Run(number, first, min(batch.run_targets, batch.targets - first))


@jitted
def task_of_team(batch: Batch) -> tuple[int, Run]:
    """Its number among those with the same run of targets, and that run."""
    group = gpu.quotient(gpu.block(), batch.runs)
    run = run_of_targets(batch, gpu.block() - group * batch.runs)
    return group * gpu.teams() + gpu.team(), run


@jitted
def span_of(batch: Batch, problem: int) -> tuple[int, int, int]:
    """The member that the problem's rows are in, and where they start and stop."""
    member, span = divmod(problem, batch.spans)
    if batch.edges:
        edge = batch.edges + 8 * span
        return member, gpu.read_integer(edge), gpu.read_integer(edge + 8)
    if batch.window:
        return member, max(span + 1 - batch.window, 0), span + 1
    return member, 0, batch.rows


@jitted
def inputs_of(
    batch: Batch, member: int, run: Run, pick: Pick, offsets: Offsets
) -> tuple[Picked, Picked, Picked]:
    return (
        Picked(member_of(batch.a, member, 0), pick, offsets),
        Picked(member_of(batch.b, member, run.first), pick, offsets),
        Picked(member_of(batch.weights, member, 0), pick, offsets),
    )


@jitted
def _first_double(offsets: Offsets) -> int:
    return 1 + gpu.team() * offsets.team_size  # after `matrices.ZERO`


@jitted
def cleared_space(offsets: Offsets) -> Space:
    """Loops across a row read past what they have written, so shared memory starts as zeros."""
    for double in range(gpu.thread(), 1 + gpu.teams() * offsets.team_size, WARP):
        gpu.write_shared_integer(8 * double, 0)
    start, pitch, square_pitch = _first_double(offsets), offsets.pitch, offsets.square_pitch
    rows = plain_matrix(start + offsets.rows, offsets.rows_pitch)
    together(rows)
    return Space(
        0,
        rows,
        plain_matrix(start + offsets.bounds, pitch),
        plain_matrix(start + offsets.work, pitch),
        plain_matrix(start + offsets.upper, square_pitch),
        plain_matrix(start + offsets.inverse, square_pitch),
        plain_matrix(start + offsets.sums, pitch),
        doubled_matrix(start + offsets.sums, pitch),
        doubled_matrix(start + offsets.upper, square_pitch),
        0,
        0,
    )


@jitted
def doubled_rows(offsets: Offsets) -> Matrix:
    """Room for a block of rows times their weights."""
    return doubled_matrix(_first_double(offsets) + offsets.left, offsets.pitch)


@jitted
def plain_rows(offsets: Offsets) -> Matrix:
    return plain_matrix(_first_double(offsets) + offsets.left, offsets.pitch)


@jitted
def is_called_off(retry: int) -> bool:
    return retry != 0 and gpu.read_integer(retry) == 0


@jitted
def is_spared(unless: Unless, tree: int) -> bool:
    return unless.all_right != 0 and gpu.read_byte(unless.all_right + tree) != 0
