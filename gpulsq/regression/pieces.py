"""One way to walk over the rows of every member, be they a stack, groups or windows."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from gpulsq.backend.protocol import Array
from gpulsq.batch.segments import Segments
from gpulsq.operand import cut, positions
from gpulsq.problem import Problem
from gpulsq.solvers.system import System

Part = TypeVar("Part")


class Spans(NamedTuple):
    """Group or window s is the rows `order[starts[s] : stops[s]]`."""

    order: Array | None
    starts: Array
    stops: Array


class Piece(NamedTuple):
    """One member in runs of rows, or several members in a single run."""

    system: System
    runs: list[slice]

    def fold(self, work: Callable[[slice], Part], combine: Callable[[Part, Part], Part]) -> Part:
        return self.system.backend.fold(work, self.runs, combine)

    def pick(self, by_row: Array, rows: slice) -> Array:
        """What an (n,) array holds for these rows: (rows,), or (m, rows) if members differ."""
        source, xp = self.system.source, self.system.backend.xp
        if not isinstance(source, Segments):
            return by_row[rows]
        at, _ = source.rows_of(positions(self.system.members, xp), positions(rows, xp))
        picked = by_row[at]
        return picked[0] if len(picked) == 1 else picked


def pieces(problem: Problem, spans: Spans | None, tile_rows: int, targets: slice) -> list[Piece]:
    """Pieces that cover all members, in tiles of about `tile_rows` rows over all their members."""
    systems = [System.whole(problem, problem.source)]
    if spans is not None:
        segments = Segments(problem, *spans, str)
        systems = segments.by_size(problem.backend.xp.arange(segments.shape[0]))
    return [
        Piece(system.select(members).with_targets(targets), cut(system.shape[1], tile_rows))
        for system in systems
        if system.shape[0]
        for members in cut(system.shape[0], tile_rows // max(1, system.shape[1]))
    ]
