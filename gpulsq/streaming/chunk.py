"""Some rows of a longer table, and errors that say where in the table they are."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import numpy as np

from gpulsq.batch.labels import MissingLabelError, fill_gaps
from gpulsq.errors import InputError, NonFiniteError, ShapeError
from gpulsq.options import Options
from gpulsq.problem import Problem

Result = TypeVar("Result")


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

    def located(self, error: InputError) -> InputError:
        if self.first_row == 0:
            return error
        start = f"the chunk that starts at row {self.first_row}"
        where = f"chunk {self.number}" if self.first_row is None else start
        return type(error)(f"In {where}: {error}")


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
            raise place.located(error) from None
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


def past_missing_labels(
    work: Callable[[Chunk], Result],
    chunk: Chunk,
    place: Place,
    options: Options,
    device: str | None,
) -> Result:
    """`work` on a chunk in which the rows that do not count need no labels."""
    try:
        return work(chunk)
    except MissingLabelError:
        problem = ChunkProblem(chunk, place, options, device)
    named = [("cluster", labels) for labels in chunk.clusters]
    named += [] if chunk.groups is None else [("groups", chunk.groups)]
    try:
        filled = [fill_gaps(problem, labels, name) for name, labels in named]
    except MissingLabelError as error:
        raise place.located(error) from None
    # Where there is no label to fill with, no row counts.
    rows = slice(0 if any(gaps.all() for _, gaps in filled) else None)
    arrays = [problem.inputs.get(name) for name in ("A", "b", "weights")]
    X, y, weights = (None if array is None else array[rows] for array in arrays)
    labels = [some[rows] for some, _ in filled]
    groups = None if chunk.groups is None else labels.pop()
    return work(Chunk(X, y, weights, groups, tuple(labels)))
