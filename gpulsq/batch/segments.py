"""Problems that are each some of the rows of one A: what groups and windows have in common."""

from collections.abc import Callable

import numpy as np

from gpulsq.backend.protocol import Array, Tile
from gpulsq.batch.stacks import separate_targets_with_gaps
from gpulsq.errors import ShapeError
from gpulsq.layout import Layout
from gpulsq.operand import Index, positions
from gpulsq.problem import Problem
from gpulsq.solvers import auto
from gpulsq.solvers.answer import Answer
from gpulsq.solvers.system import System
from gpulsq.source import Source

# Segments are padded to one of this many sizes for each doubling of size.
SIZES_PER_DOUBLING = 3


def prepare(problem: Problem, caller: str) -> None:
    """After this, the problem has one member, or one for each target if their rows differ."""
    if len(problem.axes) > 1:
        raise ShapeError(
            f"{caller} takes A of shape (n, d), and b and weights of shape (n,) or (n, k), "
            f"but {problem.describe_shapes()}."
        )
    separate_targets_with_gaps(problem)


def read_rows(problem: Problem, owners: Array, rows: Array, exist: Array, targets: Index) -> Tile:
    """Rows (m, r) of the problem's members `owners`. Those that do not `exist` get weight zero."""
    xp = problem.backend.xp
    a, b, weights = problem.source.read(owners, rows, targets)
    return Tile(a, b, xp.where(exist[:, :, None], 1.0 if weights is None else weights, 0.0))


class Segments(Source):
    """Member m * count + s is the rows `order[starts[s] : stops[s]]` of the problem's member m."""

    def __init__(
        self,
        problem: Problem,
        order: Array | None,
        starts: Array,
        stops: Array,
        name: Callable[[int], str],
        rows: int = 0,
    ) -> None:
        self.problem, self.order, self.starts, self.stops = problem, order, starts, stops
        self.name = name
        owners, _, columns, targets = problem.source.shape
        self.shape = (owners * len(starts), rows, columns, targets)

    def rows_of(self, members: Array, offsets: Array) -> tuple[Array, Array]:
        """The input rows at these offsets of each member, and which of them are not padding."""
        xp, segments = self.problem.backend.xp, members % len(self.starts)
        at, stops = self.starts[segments][:, None] + offsets, self.stops[segments][:, None]
        inside = xp.minimum(at, stops - 1)
        return (inside if self.order is None else self.order.take(inside)), at < stops

    def read(self, members: Index, rows: slice, targets: Index) -> Tile:
        xp = self.problem.backend.xp
        members = positions(members, xp)
        at, exist = self.rows_of(members, positions(rows, xp))
        return read_rows(self.problem, members // len(self.starts), at, exist, targets)

    def locate(self, member: int, row: int) -> tuple[int, int]:
        xp = self.problem.backend.xp
        at, _ = self.rows_of(xp.full(1, member), xp.full(1, row))
        return member // len(self.starts), int(at[0, 0])

    def describe(self, member: int, layout: Layout) -> str:
        return self.name(member % len(self.starts))

    def by_size(self, members: Array) -> list[System]:
        """These members, those of like size together as a padded stack."""
        problem, backend, xp = self.problem, self.problem.backend, self.problem.backend.xp
        if not len(members):
            return []
        sizes = (self.stops - self.starts)[members % len(self.starts)]
        classes = xp.ceil(xp.log2(sizes) * SIZES_PER_DOUBLING - 1e-9).astype(xp.int64)
        systems = []
        for size_class in np.flatnonzero(backend.to_host(xp.bincount(classes))).tolist():
            rows = int(2 ** (size_class / SIZES_PER_DOUBLING) + 0.5)
            padded = Segments(problem, self.order, self.starts, self.stops, self.name, rows)
            chosen = members[backend.nonzero(classes == size_class)]
            systems.append(System.whole(problem, padded, masked=True).select(chosen))
        return systems

    def solve(self, members: Array, answer: Answer) -> None:
        for system in self.by_size(members):
            auto.solve(system, answer)
