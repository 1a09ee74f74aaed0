"""One way to walk over the rows of every member, be they a stack, groups or windows."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from gpulsq.backend.protocol import Array
from gpulsq.batch.segments import SIZES_PER_DOUBLING, Segments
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
        own = positions(self.system.members, xp) % len(source.starts)
        at = source.starts[own][:, None] + positions(rows, xp)
        at = xp.minimum(at, source.stops[own][:, None] - 1)  # padding has weight zero
        picked = by_row[at if source.order is None else source.order[at]]
        return picked[0] if len(picked) == 1 else picked


def pieces(problem: Problem, spans: Spans | None, tile_rows: int, targets: slice) -> list[Piece]:
    """Pieces that cover all members, in tiles of about `tile_rows` rows over all their members."""
    systems = [System.whole(problem, problem.source)] if spans is None else _by_size(problem, spans)
    return [
        Piece(system.select(members).with_targets(targets), cut(system.shape[1], tile_rows))
        for system in systems
        if system.shape[0]
        for members in cut(system.shape[0], tile_rows // max(1, system.shape[1]))
    ]


def _by_size(problem: Problem, spans: Spans) -> list[System]:
    """Segments of like size, as padded stacks."""
    backend, xp = problem.backend, problem.backend.xp
    sizes = xp.tile(spans.stops - spans.starts, problem.source.shape[0])
    if not len(sizes):
        return []
    classes = xp.ceil(xp.log2(sizes) * SIZES_PER_DOUBLING).astype(xp.int64)
    systems = []
    for size_class in np.flatnonzero(backend.to_host(xp.bincount(classes))).tolist():
        chosen = backend.nonzero(classes == size_class)
        padded = Segments(problem, *spans, str, int(sizes[chosen].max()))
        systems.append(System(problem, padded, chosen, slice(0, padded.shape[3]), masked=True))
    return systems
