"""Members that have few of their rows, read without the others.

Those that a fused kernel leaves over are mostly of this kind: the pixels that are nearly all cloud.
"""

from dataclasses import replace

from gpulsq.backend.protocol import Array, Tile
from gpulsq.operand import Index, cut
from gpulsq.solvers.system import System, largest_tile
from gpulsq.source import Arrays, Source, row_weights

SPARSE_SHARE = 4  # a member with at most one row in this many is worth gathering


class _PresentRows(Source):
    def __init__(self, source: Arrays, members: Array, rows: Array, xp: Array) -> None:
        self.source, self.members, self.rows, self.xp = source, members, rows, xp
        self.shape = (source.shape[0], rows.shape[1], *source.shape[2:])

    def read(self, members: Index, rows: slice, targets: Index) -> Tile:
        own = self.rows[self.xp.searchsorted(self.members, members), rows]
        return self.source.read(members, own, targets)

    def locate(self, member: int, row: int) -> tuple[int, int]:
        return member, int(self.rows[int((self.members == member).argmax()), row])


def split_off(system: System) -> list[System]:
    """The system, as its members with few rows and the rest. Its members are an ascending array."""
    backend, xp, source = system.backend, system.backend.xp, system.source
    count, rows, columns, targets = system.shape
    most = 2 * columns
    suits = system.masked and isinstance(source, Arrays) and source.shares_design and targets == 1
    if not (
        suits and count and most * SPARSE_SHARE <= rows and not isinstance(system.members, slice)
    ):
        return [system]
    assert isinstance(source, Arrays)
    if not all(part is None or part.flat for part in (source.b, source.weights)):
        return [system]
    counts, first_rows = xp.empty(count, int), xp.empty((count, most), int)

    def look(run: slice) -> None:
        tile = source.read(system.members[run], slice(0, rows), system.targets)
        weights = row_weights(tile, system.problem.options.missing == "drop", xp)
        absent = xp.broadcast_to(weights[:, :, 0] == 0, (run.stop - run.start, rows))
        counts[run] = rows - absent.sum(axis=1)
        first_rows[run] = xp.argsort(xp.arange(rows) + rows * absent, axis=1)[:, :most]

    backend.each(look, cut(count, largest_tile(backend) // 4 // rows))
    few, many = backend.nonzero(counts <= most), backend.nonzero(counts > most)
    # In order of size, so that a piece holds few different ranks.
    few = few[xp.argsort(counts[few])]
    gathered = _PresentRows(source, system.members, first_rows, xp)
    return [replace(system, source=gathered, members=system.members[few]), system.select(many)]
