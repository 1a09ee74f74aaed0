"""Where a CPU kernel's matrices lie in its scratch space."""

from typing import Any

from gpulsq.backend.kernels.arguments import integers
from gpulsq.backend.kernels.lanes import LANES, jitted
from gpulsq.backend.kernels.matrices import (
    PACK_BYTES,
    doubled_alone,
    doubled_side_by_side,
    plain_alone,
    plain_side_by_side,
)
from gpulsq.backend.kernels.outputs import WORK_ROWS
from gpulsq.backend.kernels.primitives import address_of, below
from gpulsq.backend.kernels.solving import Space
from gpulsq.thresholds import block_rows


@jitted
def _space(address: int, d: int, width: int, plain: Any, doubled: Any) -> Space:
    address = address + PACK_BYTES - 1 & -PACK_BYTES
    rows = plain(address + PACK_BYTES, width)
    bounds = below(rows, block_rows(d))
    work = below(bounds, 2)
    # The two precisions take turns in one place.
    sums = below(work, WORK_ROWS)
    precise = doubled(address_of(sums), width)
    spare = below(precise, d + 1)
    upper = plain(address_of(below(spare, max(block_rows(d), 2 * d))), d)
    ends = address_of(below(spare, block_rows(d))), address_of(below(upper, 2 * d + 1))
    inverse = below(upper, d + 1)
    return Space(integers(address), rows, bounds, work, upper, inverse, sums, precise, spare, *ends)


@jitted
def space_alone(address: int, d: int, width: int) -> Space:
    return _space(address, d, width, plain_alone, doubled_alone)


@jitted
def space_side_by_side(address: int, d: int, width: int) -> Space:
    return _space(address, d, width, plain_side_by_side, doubled_side_by_side)


@jitted
def choose(space: Space, first: int, members: int) -> None:
    """Members from `first` on. Lanes past the end repeat the last."""
    for lane in range(LANES):
        space.chosen[lane] = min(first + lane, members - 1)
