"""The columns of frames are matched by name from one chunk to the next, never by position."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gpulsq.errors import InputError
from gpulsq.inputs import frames


class Columns(NamedTuple):
    """The names that the first frames gave to the columns of A and of b."""

    names: list[Any] | None = None
    target_names: list[Any] | None = None

    def read(self, A: Any, b: Any, weights: Any) -> tuple["Columns", Any, Any, Any]:
        """These names with any new ones, and the arrays, with their columns in that order."""
        given = {"A": A, "b": b, "weights": weights}
        wrapped = {name: frames.wrap(value, name) for name, value in given.items()}
        frames.check_indexes(wrapped)
        A, b, weights = frames.arrays(**given)
        names, A = _in_order(A, wrapped["A"], self.names, "A")
        targets, b = _in_order(b, wrapped["b"], self.target_names, "b")
        return Columns(names, targets), A, b, weights

    def joined(self, other: "Columns") -> "Columns":
        for own, theirs in zip(self, other, strict=True):
            if own and theirs and len(own) > 1 and own != theirs:
                raise InputError(
                    f"An accumulator with the columns {_shown(own)} cannot take one with "
                    f"{_shown(theirs)}. Give both the same columns, in the same order."
                )
        return Columns(self.names or other.names, self.target_names or other.target_names)


def _in_order(array: Any, wrapped: Any, known: list[Any] | None, name: str) -> tuple[Any, Any]:
    if wrapped is None:
        return known, array
    if not frames.is_frame(wrapped):
        return known or ([wrapped.name] if wrapped.name else None), array
    own = list(wrapped.columns)
    if known is None or own == known:
        return own, array
    return known, array[:, order_of(known, own, name)]


def order_of(known: Sequence[Any], own: Sequence[Any], name: str) -> list[int]:
    """Where each of the `known` columns is among a chunk's `own`."""
    places = {column: place for place, column in enumerate(own)}
    if places.keys() != set(known):
        absent = [column for column in known if column not in places]
        new = [column for column in own if column not in known]
        faults = [f"{verb} {_shown(x)}" for verb, x in (("lacks", absent), ("adds", new)) if x]
        raise InputError(
            f"Every chunk of {name} must have the same columns, but this one "
            f"{' and '.join(faults)}."
        )
    return [places[column] for column in known]


def _shown(columns: Sequence[Any]) -> str:
    return ", ".join(map(repr, columns[:10])) + ", ..." * (len(columns) > 10)
