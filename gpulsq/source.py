"""Where the rows of a batch of problems come from, and which of them exist."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np

from gpulsq.backend.protocol import Array, Backend, Tile
from gpulsq.layout import Layout, subscript
from gpulsq.operand import Index, Operand


class Source(ABC):
    """Hands out tiles of rows."""

    shape: tuple[int, int, int, int]  # members, rows, columns, targets
    shares_design = False  # whether a tile has one A for all its members

    @abstractmethod
    def read(self, members: Index, rows: slice, targets: Index) -> Tile: ...

    def read_for_kernel(self, members: Index, rows: slice, targets: Index) -> Tile:
        """Possibly as the numbers lie, and with no column for an intercept."""
        return self.read(members, rows, targets)

    def locate(self, member: int, row: int) -> tuple[int, int]:
        """The member and the row of the problem's own inputs that a row came from."""
        return member, row

    def describe(self, member: int, layout: Layout) -> str:
        """A member as the user knows it, for an error message."""
        place = layout.place_of(member)[: None if layout.own_rows else -1]
        return f"problem {subscript(place)}" if place else "this problem"


class Arrays(Source):
    """A source whose rows lie in arrays."""

    def __init__(
        self, a: Operand, b: Operand, weights: Operand | None, intercept: bool = False
    ) -> None:
        self.a, self.b, self.weights, self.intercept = a, b, weights, intercept
        self.shape = (*a.shape[:2], a.shape[2] + intercept, b.shape[2])
        self.shares_design = a.shared

    @classmethod
    def of(cls, backend: Backend, a: Array, b: Array) -> Self:
        """From stacks (m, n, d) and (m, n, k) that are on the device in working precision."""
        design, targets = (Operand(x, a.shape[:1], backend, x.dtype) for x in (a, b))
        return cls(design, targets, None)

    def read(self, members: Index, rows: Any, targets: Index) -> Tile:
        weights = None if self.weights is None else self.weights.read(members, rows)
        a, xp = self.a.read(members, rows), self.a.backend.xp
        if self.intercept:
            a = xp.concatenate([xp.ones((*a.shape[:2], 1)), a], axis=2)
        return Tile(a, self.b.read(members, rows, targets), weights)

    def read_for_kernel(self, members: Index, rows: slice, targets: Index) -> Tile:
        weights = None if self.weights is None else self.weights.read(members, rows, None, True)
        a, b = self.a.read(members, rows, None, True), self.b.read(members, rows, targets, True)
        return Tile(a, b, weights)


def row_weights(tile: Tile, drop: bool, xp: Any) -> Array:
    """The weights, with zero, if `drop`, for a row that holds a NaN.

    A NaN in b counts only where there is one target: each target with gaps is a member of its own.
    """
    a, b, weights = tile
    if weights is None:
        weights = xp.ones((1, a.shape[1], 1))
    if not drop:
        return weights
    absent, gaps = xp.isnan(weights), xp.isnan(a)
    if xp is not np or gaps.any():  # asking is cheap on the host, but makes a GPU wait
        absent = absent | gaps.any(axis=2, keepdims=True)
    return xp.where(absent | xp.isnan(b) if b.shape[2] == 1 else absent, 0.0, weights)


def without_absent_rows(tile: Tile, drop: bool, xp: Any) -> Tile:
    """Zeros in the rows that do not exist, whatever they held."""
    if tile.weights is None and not drop:
        return tile
    weights = row_weights(tile, drop, xp)
    present = weights != 0
    if xp is np and present.all():
        return tile._replace(weights=weights)
    return Tile(xp.where(present, tile.a, 0.0), xp.where(present, tile.b, 0.0), weights)
