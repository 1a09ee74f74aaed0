"""`primitives.copy_columns` on a GPU: the whole warp copies a block of rows for all its teams.

Neighbouring threads take neighbouring addresses, whichever axis of the input that is.
"""

from typing import Any, NamedTuple

from numba.extending import overload

from gpulsq.backend.kernels import primitives
from gpulsq.backend.kernels.gpu import instructions as gpu
from gpulsq.backend.kernels.gpu.jobs import FLOAT32, WARP, Offsets, Strided
from gpulsq.backend.kernels.gpu.matrices import place_of
from gpulsq.backend.kernels.lanes import OPTIONS, jitted
from gpulsq.backend.kernels.primitives import Matrix, own, together


class Pick(NamedTuple):
    """So many `rows` from `start` on, with `skipped` left out after the first `before_skip`."""

    start: int
    rows: int
    before_skip: int
    skipped: int
    order: int  # as in `Batch`


class Picked(NamedTuple):
    """The rows that a team reads of one input."""

    array: Strided
    pick: Pick
    offsets: Offsets


@jitted
def _row_number(pick: Pick, r: int) -> int:
    """Before any `order`."""
    return pick.start + r + (pick.skipped if r >= pick.before_skip else 0)


@jitted
def _note_addresses(source: Picked, first: int, rows: Matrix) -> None:
    """In the last column of `rows`, for other teams to read. It is 0 for a row past the end."""
    array, pick, offsets = source
    together(rows)
    for r in range(gpu.lane(), offsets.block_rows, gpu.team_lanes()):
        address = 0
        if first + r < pick.rows:
            row = _row_number(pick, first + r)
            row = gpu.read_integer(pick.order + 8 * row) if pick.order else row
            address = array.address + row * array.row_step
        gpu.write_shared_integer(place_of(rows, r, offsets.rows_pitch - 1), address)
    together(rows)


@jitted
def _start_copy(array: Strided, place: int, address: int) -> None:
    if array.kind == FLOAT32:
        gpu.copy_single(place, address)
    else:
        gpu.copy_double(place, address)


@jitted
def _copy_evenly_spaced(
    source: Picked, start: int, spacing: int, count: int, width: int, rows: Matrix, at: int
) -> None:
    """Each team has `count` rows in a row, `spacing` bytes after the team before."""
    array, _, offsets = source
    columns_finest = width > 1 and abs(array.column_step) <= abs(array.row_step)
    # Short members that lie back to back are read as one, or each would end in a ragged load.
    back_to_back = spacing == count * array.row_step and (columns_finest or width == 1)
    joined = gpu.teams() if back_to_back and count * width % WARP else 1
    divisor = width if columns_finest or joined > 1 else count
    reciprocal, of_count = _reciprocal(divisor), _reciprocal(count)
    for entry in range(gpu.thread(), joined * count * width, WARP):
        coarse, fine = _divided(entry, divisor, reciprocal)
        line, j = (coarse, fine) if columns_finest or joined > 1 else (fine, coarse)
        first_team, r = _divided(line, count, of_count)
        address = start + line * array.row_step + j * array.column_step
        place = place_of(rows, r, at + j + (first_team - gpu.team()) * offsets.team_size)
        for team in range(1 if joined > 1 else gpu.teams()):
            _start_copy(array, place + 8 * team * offsets.team_size, address + team * spacing)


@jitted
def _reciprocal(divisor: int) -> int:
    """2^32 over the divisor, rounded up."""
    return gpu.quotient(0xFFFFFFFF, divisor) + 1


@jitted
def _divided(entry: int, divisor: int, reciprocal: int) -> tuple[int, int]:
    """`divmod` in a few instructions, for no more entries than shared memory holds."""
    quotient = (entry & 0xFFFF) * reciprocal >> 32
    return quotient, (entry - quotient * divisor) & 0xFFFF


@jitted
def _copy_by_addresses(source: Picked, first: int, width: int, rows: Matrix, at: int) -> None:
    """Any rows at all, at about four times the instructions."""
    array, _, offsets = source
    _note_addresses(source, first, rows)
    block_rows, teams = offsets.block_rows, gpu.teams()
    by_row, by_column = abs(array.row_step), abs(array.column_step)
    by_team = abs(array.member_step) if array.member_step else by_row + by_column + 1
    # An entry's number holds its column and its line, a row of a team, with the finer one last.
    columns_finest = width > 1 and by_column <= by_row and by_column <= by_team
    divisor = width if columns_finest else block_rows * teams
    reciprocal = _reciprocal(divisor)
    row_shift = gpu.bits_in(teams) if by_team < by_row else 0
    team_shift = 0 if by_team < by_row else gpu.bits_in(block_rows)
    for entry in range(gpu.thread(), block_rows * teams * width, WARP):
        coarse, fine = _divided(entry, divisor, reciprocal)
        j, line = (fine, coarse) if columns_finest else (coarse, fine)
        r, team = line >> row_shift & block_rows - 1, line >> team_shift & teams - 1
        row = place_of(rows, r, (team - gpu.team()) * offsets.team_size)
        address = gpu.read_shared_integer(row + 8 * (offsets.rows_pitch - 1))
        if address:
            _start_copy(array, row + 8 * (at + j), address + j * array.column_step)
        else:
            gpu.write_shared_integer(row + 8 * (at + j), 0)


@jitted
def _copy(source: Picked, first: int, count: int, width: int, rows: Matrix, at: int) -> None:
    if not width:
        return
    array, pick, _ = source
    own_start = array.address + _row_number(pick, first) * array.row_step
    start = gpu.value_of_team(own_start, 0)
    spacing = gpu.value_of_team(own_start, min(1, gpu.teams() - 1)) - start
    in_a_row = _row_number(pick, first + count - 1) - _row_number(pick, first) < count
    regular = first + count <= pick.rows and in_a_row and own_start == start + gpu.team() * spacing
    teams_finest = 0 < abs(spacing) < abs(array.row_step)
    if pick.order or teams_finest or gpu.any_thread(not regular):
        _copy_by_addresses(source, first, width, rows, at)
    else:
        _copy_evenly_spaced(source, start, spacing, count, width, rows, at)
    if array.kind == FLOAT32:
        _await(rows)
        for r in range(gpu.lane(), count, gpu.team_lanes()):
            for j in range(at, at + width):
                own(rows)[r, j] = gpu.read_shared_single(place_of(rows, r, j))


@jitted
def _await(rows: Matrix) -> None:
    gpu.await_own_copies()
    together(rows)


@overload(primitives.copy_columns, jit_options=OPTIONS, strict=False)
def _copy_columns(source: Any, first: Any, count: Any, width: Any, rows: Any, at: Any) -> Any:
    return lambda source, first, count, width, rows, at: _copy(
        source, first, count, width, rows, at
    )


@overload(primitives.await_copies, jit_options=OPTIONS, strict=False)
def _await_copies(rows: Any) -> Any:
    return lambda rows: _await(rows)


@overload(primitives.presence, jit_options=OPTIONS, strict=False)
def _presence(source: Any, row: Any) -> Any:
    return lambda source, row: 1.0 if row < source.pick.rows else 0.0
