"""A closer look at data whose sums of squares came out NaN, infinite, huge or tiny.

Ordinary data never comes here. The causes are a non-finite entry, a column of zeros, and
units so extreme that they need a power of two.
"""

from dataclasses import replace
from typing import NoReturn

from gpulsq import thresholds
from gpulsq.backend import reductions
from gpulsq.backend.protocol import Array
from gpulsq.errors import NonFiniteError
from gpulsq.operand import within
from gpulsq.solvers.extended import power_of_two
from gpulsq.solvers.system import System


def in_range(squares: Array) -> Array:
    return (squares >= thresholds.SMALLEST_SQUARE) & (squares <= thresholds.LARGEST_SQUARE)


def column_scales(system: System, squares: Array) -> tuple[Array | None, Array]:
    """Powers of two that bring A's columns into range (or None), and the finite members."""
    scales, finite = _scales(system.without_targets(), squares, part=0)
    return scales, finite.all(axis=1)


def target_scales(system: System, squares: Array) -> tuple[Array | None, Array]:
    """The same for the columns of b, and which of them are finite."""
    return _scales(system, squares, part=1)


def _scales(system: System, squares: Array, part: int) -> tuple[Array | None, Array]:
    backend, xp = system.backend, system.backend.xp
    members = backend.nonzero(~in_range(squares).all(axis=1))
    suspects = system.select(members)
    largest = xp.zeros(squares.shape)
    if part == 1:
        columns = backend.nonzero(~in_range(squares).all(axis=0))
        suspects = suspects.with_targets(columns)
    else:
        columns = xp.arange(squares.shape[1])

    def work(rows: slice) -> Array:
        block = suspects.weighted(rows)[part]
        return reductions.largest(xp, xp.abs(block if part == 1 else block[:, :, columns]))

    if part == 0 and len(members) == 1:
        columns = backend.nonzero(~in_range(squares).all(axis=0))
    largest[members[:, None], columns] = backend.fold(work, suspects.row_runs(), xp.maximum)
    if part == 0 and system.penalty is not None:
        largest = xp.maximum(largest, xp.sqrt(system.penalty))
    finite = xp.isfinite(largest)
    extreme = finite & ~in_range(squares) & (largest > 0)
    any_extreme, all_finite = backend.to_host(xp.stack([extreme.any(), finite.all()]))
    if not all_finite and system.problem.options.missing != "propagate":
        member = backend.nonzero(~finite.all(axis=1))[:1]
        refuse(replace(system.select(member), a_scale=None, b_scale=None))
    scales = 1 / power_of_two(xp.where(extreme, largest, 0.0), xp) if any_extreme else None
    return scales, finite


def refuse(system: System) -> NoReturn:
    """Raise for the first non-finite entry of the system's one member."""
    xp, to_host = system.backend.xp, system.backend.to_host

    def first(index: object, at: int) -> int:
        found = within(index, slice(at, at + 1))
        return found.start if isinstance(found, slice) else int(found[0])

    for rows in system.row_runs():
        a, b, weights = system.tile(rows)
        for name, block in (("weights", weights), ("A", a), ("b", b)):
            if block is None or xp.isfinite(block).all():
                continue
            row, column = divmod(int((~xp.isfinite(block[0])).argmax()), block.shape[2])
            value = to_host(block[0, row, column])[()]
            member, row = system.source.locate(first(system.members, 0), rows.start + row)
            column = first(system.targets, column) if name == "b" else column
            system.problem.refuse(name, member, row, column, value)
    raise NonFiniteError("The data times the roots of the weights overflows. Scale the weights.")
