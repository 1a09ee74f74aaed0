"""Sorting rows into groups by labels of any type."""

from typing import Any, NamedTuple

import numpy as np

from gpulsq.backend.devices import as_array, backend_of
from gpulsq.backend.protocol import Array, Backend, RowSets
from gpulsq.errors import InputError, InputTypeError, ShapeError
from gpulsq.operand import cut
from gpulsq.problem import Problem
from gpulsq.source import row_weights


class MissingLabelError(InputError):
    """A row has no label, which is a mistake only if the row counts."""


class Grouping(NamedTuple):
    """Group g has the label keys[g], and the ascending rows order[edges[g] : edges[g + 1]]."""

    keys: Array  # where the labels were
    order: Array
    edges: Array
    longest: int  # the most rows in a group

    @property
    def sets(self) -> RowSets:
        return RowSets(self.order, self.edges, longest=self.longest)


def group_rows(labels: Any, rows: int, backend: Backend, name: str) -> Grouping:
    """`order` and `edges` are on `backend`; `name` is the argument's, for error messages."""
    labels = _label_array(labels, rows, name)
    if isinstance(labels, np.ma.MaskedArray):
        if np.ma.is_masked(labels):
            raise _missing_label(name, int(np.ma.getmaskarray(labels).argmax()))
        labels = labels.data
    if not rows:
        return Grouping(labels, backend.xp.zeros(0, int), backend.xp.zeros(1, int), 0)
    home = backend_of(labels)
    with home.session():
        keys, order, edges, longest = _sorted(labels, home, name)
    if home is not backend:
        order, edges = (backend.xp.asarray(home.to_host(part)) for part in (order, edges))
    return Grouping(keys, order, edges, longest)


def group_rows_of(problem: Problem, labels: Any, name: str) -> tuple[Grouping, Array | None]:
    """As `group_rows`, but a row that does not count needs no label. Also returns any such rows."""
    try:
        return group_rows(labels, problem.rows, problem.backend, name), None
    except MissingLabelError:
        labels, gaps = fill_gaps(problem, labels, name)
    return group_rows(labels, problem.rows, problem.backend, name), np.flatnonzero(gaps)


def fill_gaps(problem: Problem, labels: Any, name: str) -> tuple[Array, np.ndarray]:
    """The labels, with another row's for each that is missing, and a mask of those on the host.

    That changes no result, since it is an error for such a row to count.
    """
    labels = _label_array(labels, problem.rows, name)
    home = backend_of(labels)
    with home.session():
        gaps = _gaps(labels if home.xp is np else home.to_host(labels))
    with problem.backend.session(problem.order):
        at_fault = gaps & problem.backend.to_host(_rows_that_count(problem))
    if at_fault.any():
        raise _missing_label(name, int(at_fault.argmax()))
    labels = labels.data if isinstance(labels, np.ma.MaskedArray) else labels
    with home.session():
        return labels[home.xp.asarray(np.where(gaps, gaps.argmin(), np.arange(len(gaps))))], gaps


def _rows_that_count(problem: Problem) -> Array:
    """(n,): those that count for some target of some member."""
    backend, xp, drop = problem.backend, problem.backend.xp, problem.options.missing == "drop"
    members, rows, columns, targets = problem.source.shape
    counted, most = xp.zeros(rows, bool), backend.tile_elements // (columns + targets + 1)
    for run in cut(rows, most):
        for some in cut(members, most // max(1, rows)):
            tile = problem.source.read(some, run, slice(0, targets))
            present = row_weights(tile, drop, xp) != 0
            if drop:
                present = present & ~xp.isnan(tile.b).all(axis=2, keepdims=True)
            counted[run] |= present.any(axis=(0, 2))
    return counted


def _gaps(labels: np.ndarray) -> np.ndarray:
    masked, labels = np.ma.getmaskarray(labels), np.ma.getdata(labels)
    if labels.dtype.kind in "OT":
        return masked | np.fromiter(map(_is_missing, labels), bool, len(labels))
    return masked | (labels != labels)


def _sorted(labels: Array, home: Backend, name: str) -> Grouping:
    xp, rows = home.xp, len(labels)
    kernels = home.card_kernels(rows * np.can_cast(labels.dtype, np.int64), 1)
    if kernels and (sets := kernels.sort_labels(labels)):
        return Grouping(labels[sets.order[sets.edges[:-1]]], sets.order, sets.edges, sets.longest)
    runs = cut(rows, 4 * home.tile_elements)
    # Sorting the code and the row number as one integer is many times faster than an argsort.
    row_bits = rows.bit_length()
    encode = _encoder(labels, xp, 62 - row_bits, name)
    packed = xp.empty(rows, xp.int64)
    for run in runs:
        packed[run] = (encode(labels[run]) << row_bits) | xp.arange(run.start, run.stop)
    packed.sort()
    edges = [xp.zeros(1, xp.int64)]
    for run in runs:
        codes = packed[run.start : run.stop + 1] >> row_bits
        edges.append(home.nonzero(codes[1:] != codes[:-1]) + (run.start + 1))
    starts = xp.concatenate(edges)
    packed &= (1 << row_bits) - 1
    bounds = xp.concatenate([starts, xp.full(1, rows)])
    return Grouping(labels[packed[starts]], packed, bounds, int((bounds[1:] - starts).max()))


def _label_array(labels: Any, rows: int, name: str) -> Array:
    if isinstance(labels, list | tuple):
        # NumPy would turn 1 and "1" into one label, tuples into an axis, and huge integers
        # into floats.
        kinds = {type(label) for label in labels}
        if len(kinds) > 1 or kinds & {tuple, list} or (kinds == {int} and max(labels) >= 2**63):
            labels = np.fromiter(labels, object, len(labels))
    labels = as_array(labels)
    if labels.shape != (rows,):
        raise ShapeError(
            f"{name} has shape {labels.shape}, but needs one label for each of {rows} rows."
        )
    return labels


def _is_missing(label: Any) -> bool:
    if isinstance(label, tuple):
        return any(map(_is_missing, label))
    same = label == label
    return label is None or (same is not True and same is not np.True_)


def _missing_label(name: str, row: int) -> MissingLabelError:
    return MissingLabelError(
        f"{name}[{row}] is missing (NaN or None). Give that row a label, or remove it."
    )


def _encoder(labels: Array, xp: Any, code_bits: int, name: str) -> Any:
    """A function from labels to integers below 2^code_bits that are in the same order."""
    if labels.dtype.kind in "iu":
        least = labels.min()
        if int(labels.max()) - int(least) < 1 << code_bits:
            return lambda some: some.astype(xp.int64) - least.astype(xp.int64)
    if labels.dtype.kind in "biufcmM":
        if (labels != labels).any():
            raise _missing_label(name, int((labels != labels).argmax()))
        keys = xp.unique(labels)
        return lambda some: xp.searchsorted(keys, some)

    try:
        distinct: set[Any] = set()
        for run in cut(len(labels), 1 << 18):
            distinct.update(labels[run].tolist())
        for key in distinct:
            if _is_missing(key):
                raise _missing_label(name, int(_gaps(labels).argmax()))
        codes = {key: code for code, key in enumerate(sorted(distinct))}
    except TypeError as error:
        raise InputTypeError(
            f"The labels in {name} cannot be sorted ({error}). "
            "Make them all of one type, with none missing."
        ) from None
    return lambda some: np.fromiter(map(codes.__getitem__, some.tolist()), np.int64, len(some))
