"""Some rows of a longer table, and errors that say where in the table they are."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gpulsq.errors import InputError, NonFiniteError, ShapeError
from gpulsq.options import Options
from gpulsq.problem import Problem


class Chunk(NamedTuple):
    X: Any  # (n, d)
    y: Any  # (n,) or (n, k)
    weights: Any = None  # (n,) or (n, k)
    groups: Any = None  # (n,) labels
    clusters: tuple[Any, ...] = ()  # one or two of (n,) labels


class Place(NamedTuple):
    """Where a chunk is, and what its table calls things."""

    first_row: int | None  # None if the earlier chunks' lengths are unknown
    number: int
    arrays: tuple[str, str] = ("X", "y")
    names: Sequence[Any] | None = None
    targets: Sequence[Any] | None = None


class ChunkProblem(Problem):
    def __init__(
        self,
        chunk: Chunk,
        place: Place,
        options: Options,
        device: str | None,
        intercept: bool = False,
    ) -> None:
        self.place = place
        try:
            super().__init__(chunk.X, chunk.y, chunk.weights, options, device, None, intercept)
        except InputError as error:
            if place.first_row == 0:
                raise
            start = f"the chunk that starts at row {place.first_row}"
            where = f"chunk {place.number}" if place.first_row is None else start
            raise type(error)(f"In {where}: {error}") from None
        if len(chunk.clusters) > 2:
            raise InputError("Clusters may be one-way or two-way. Give one or two sets of labels.")
        for labels in chunk.clusters:
            if len(labels) != self.rows:
                raise ShapeError(f"A chunk has {self.rows} rows and {len(labels)} cluster labels.")
        # A long table repays loading the kernels, however short its chunks are.
        self.work = self.work * ((place.first_row or 0) + self.rows) // max(1, self.rows)

    def refuse(self, name: str, member: int, row: int, column: int, value: Any) -> NoReturn:
        place, array = self.place, self.inputs[name]
        if name != "A":
            column = self.layout.place_of(member, column if name == "b" else 0)[-1]
        else:
            column -= self.intercept
        names = {"A": place.names, "b": place.targets}.get(name)
        row += place.first_row or 0
        if names is not None:
            entry = f"Row {row} of column {names[column]!r}"
        else:
            own = {"A": place.arrays[0], "b": place.arrays[1]}.get(name, name)
            entry = f"{own}[{row}]" if array.ndim == 1 else f"{own}[{row}, {column}]"
        if place.first_row is None:
            entry += f" of chunk {place.number}"
        if np.isnan(value):
            raise NonFiniteError(f"{entry} is NaN. Pass missing='drop' to leave such rows out.")
        raise NonFiniteError(
            f"{entry} is infinite ({value}). Correct it, or give its row weight zero."
        )
