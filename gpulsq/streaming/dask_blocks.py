"""Cutting Dask arrays, Dask frames and arrays in memory into blocks of the same rows."""

import functools
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import dask
import numpy as np

from gpulsq.errors import ShapeError
from gpulsq.streaming import is_dask
from gpulsq.streaming.columns import order_of

FAN_IN = 8


class MisalignedError(ShapeError):
    """Blocks of unknown length were paired, and their lengths differ."""


class Block(NamedTuple):
    parts: dict[str, Any]  # for each input, a Delayed of these rows
    first_row: int | None


def row_blocks(inputs: Mapping[str, Any], measure: bool) -> list[Block]:
    """Unknown lengths cost a pass, which is spared unless `measure` or the inputs demand it."""
    lengths = {name: _lengths(name, value) for name, value in inputs.items()}
    lazy = {name: value for name, value in inputs.items() if is_dask(value)}
    # Optimised one by one, inputs that share their first steps would each repeat them.
    pieces = {name: _pieces(name, value, len(lazy) == 1) for name, value in lazy.items()}
    unknown = [name for name in inputs if lengths[name] is None]
    pairable = len(pieces) == len(inputs) and len({len(some) for some in pieces.values()}) == 1
    if unknown and pairable and not measure:
        rows = zip(*pieces.values(), strict=True)
        return [Block(dict(zip(pieces, parts, strict=True)), None) for parts in rows]
    counted = {name: [dask.delayed(len)(piece) for piece in pieces[name]] for name in unknown}
    known = lengths | dask.compute(counted)[0]
    edges = {name: [0, *accumulate(known[name])] for name in inputs}
    if len({own[-1] for own in edges.values()}) > 1:
        listed = ", ".join(f"{name} has {own[-1]}" for name, own in edges.items())
        raise ShapeError(f"The inputs must have the same number of rows, but {listed}.")

    def part(name: str, start: int, stop: int) -> Any:
        if name not in pieces:
            return dask.delayed(_rows(inputs[name], start, stop), traverse=False)
        own = edges[name]
        at = min(bisect_right(own, start), len(own) - 1) - 1
        if (start, stop) == (own[at], own[at + 1]):
            return pieces[name][at]
        return dask.delayed(_rows)(pieces[name][at], start - own[at], stop - own[at])

    spans = list(pairwise(sorted(set().union(*edges.values())))) or [(0, 0)]
    return [Block({name: part(name, *span) for name in inputs}, span[0]) for span in spans]


def _pieces(name: str, value: Any, optimize: bool) -> list[Any]:
    if _is_array(value):
        whole_rows = with_known_sizes(value, 1).rechunk(dict.fromkeys(range(1, value.ndim), -1))
        return list(whole_rows.to_delayed(optimize_graph=False).ravel())
    pieces = value.to_delayed(optimize_graph=optimize)
    if value.ndim < 2:
        return list(pieces)
    in_order = dask.delayed(functools.partial(_in_order, name, list(value.columns)), name="columns")
    return [in_order(piece) for piece in pieces]


def _in_order(name: str, columns: list[Any], partition: Any) -> Any:
    """Dask does not always check that a partition has the columns that it declared."""
    own = list(partition.columns)
    return partition if own == columns else partition.iloc[:, order_of(columns, own, name)]


def _lengths(name: str, value: Any) -> Any:
    if not hasattr(value, "__len__") or getattr(value, "ndim", 1) == 0:
        raise ShapeError(f"{name} must have a row for each row of the others.")
    if not is_dask(value):
        return [len(value)]
    chunks = value.chunks[0] if _is_array(value) else [np.nan]
    return None if np.isnan(chunks).any() else chunks


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "rechunk")  # on a frame, an attribute may be a column


def with_known_sizes(value: Any, first_axis: int) -> Any:
    """A Dask array's sizes, computed if any from `first_axis` on is unknown."""
    if is_dask(value) and _is_array(value) and np.isnan(value.shape[first_axis:]).any():
        return value.copy().compute_chunk_sizes()
    return value


def _rows(value: Any, start: int, stop: int) -> Any:
    return getattr(value, "iloc", value)[start:stop]


def check_lengths(parts: Mapping[str, Any]) -> None:
    if len({len(part) for part in parts.values()}) > 1:
        raise MisalignedError("The inputs' blocks have different numbers of rows.")


def tree(tasks: Sequence[Any], combine: Callable[..., Any]) -> Any:
    """The tree follows from the blocks alone, so the bits never depend on the scheduler."""
    while len(tasks) > 1:
        groups = (tasks[first : first + FAN_IN] for first in range(0, len(tasks), FAN_IN))
        tasks = [dask.delayed(combine)(*group) for group in groups]
    return tasks[0]
