"""Totals of scores within clusters.

They are sums over runs of sorted rows. Scattered additions would be simpler, but on a GPU they come
in any order, and the bits would vary.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpulsq.backend.devices import backend_of
from gpulsq.backend.protocol import Array, Backend
from gpulsq.batch.labels import Grouping, group_rows

# Parts are merged once they hold this many times the largest, so that adding stays linear in all.
GROWTH_BEFORE_MERGING = 4


class Part(NamedTuple):
    labels: tuple[Array, ...]  # one (u,) array; two for the cells of a two-way table
    totals: Array  # (m, u, c)


@dataclass(frozen=True)
class ClusterTotals:
    """Additive. Its memory grows with the number of clusters, not of rows."""

    parts: tuple[Part, ...]

    @classmethod
    def of(cls, labels: tuple[Array, ...], values: Array) -> "ClusterTotals":
        """From values (m, rows, c) and labels (rows,); or (m, rows), which cannot be added to."""
        if labels[0].ndim == 2:
            return cls((Part((), _totals_by_own_codes(labels, values)),))
        return cls((_totals(labels, values),))

    def __add__(self, other: "ClusterTotals") -> "ClusterTotals":
        both = ClusterTotals(self.parts + other.parts)
        sizes = [part.totals.shape[1] for part in both.parts]
        if sum(sizes) < GROWTH_BEFORE_MERGING * max(sizes):
            return both
        return ClusterTotals((both.merged(),))

    def merged(self) -> Part:
        parts = [part for part in self.parts if part.totals.shape[1]] or [self.parts[0]]
        if len(parts) == 1:
            return parts[0]
        labels = tuple(map(_joined, zip(*(part.labels for part in parts), strict=True)))
        xp = backend_of(parts[0].totals).xp
        return _totals(labels, xp.concatenate([part.totals for part in parts], axis=1))


def _joined(labels: tuple[Array, ...]) -> Array:
    if len({some.dtype.kind for some in labels}) > 1 and isinstance(labels[0], np.ndarray):
        labels = tuple(some.astype(object) for some in labels)  # so that 1 never becomes "1"
    return backend_of(labels[0]).xp.concatenate(labels)


def codes_of(grouping: Grouping, backend: Backend) -> Array:
    """For each row, the number of its group."""
    xp, order, edges = backend.xp, grouping.order, grouping.edges
    steps, codes = xp.zeros(len(order), xp.int64), xp.empty(len(order), xp.int64)
    steps[edges[1:-1]] = 1
    codes[order] = xp.cumsum(steps)
    return codes


def _totals(labels: tuple[Array, ...], values: Array) -> Part:
    backend, rows = backend_of(values), values.shape[1]
    grouping = group_rows(labels[0], rows, backend, "cluster")
    keys: tuple[Array, ...] = (grouping.keys,)
    if len(labels) == 2:
        other = group_rows(labels[1], rows, backend, "cluster")
        count = max(1, len(other.keys))
        cells = codes_of(grouping, backend) * count + codes_of(other, backend)
        table = group_rows(cells, rows, backend, "cluster")
        keys = (_pick(grouping.keys, table.keys // count), _pick(other.keys, table.keys % count))
        grouping = table
    running = values.take(grouping.order, axis=1)
    if len(keys[0]) == rows:
        return Part(keys, running)
    if backend.xp is np:  # the same totals, without writing every running sum
        return Part(keys, np.add.reduceat(running, grouping.edges[:-1], axis=1))
    totals = backend.xp.cumsum(running, axis=1, out=running).take(grouping.edges[1:] - 1, axis=1)
    totals[:, 1:] = totals[:, 1:] - totals[:, :-1]
    return Part(keys, totals)


def _pick(keys: Array, index: Array) -> Array:
    return keys[backend_of(index).to_host(index) if isinstance(keys, np.ndarray) else index]


def _totals_by_own_codes(codes: tuple[Array, ...], values: Array) -> Array:
    """(m, rows, c): each cluster's total in one row, and zeros in the others."""
    backend, (members, rows, width) = backend_of(values), values.shape
    xp = backend.xp
    cells = codes[0] if len(codes) == 1 else codes[0] * (codes[1].max() + 1) + codes[1]
    order = xp.argsort(cells, axis=1)
    cells = xp.take_along_axis(cells, order, axis=1)
    running = xp.cumsum(values[xp.arange(members)[:, None], order], axis=1).reshape(-1, width)
    last = xp.ones((members, rows), bool)
    last[:, :-1] = cells[:, 1:] != cells[:, :-1]
    ends = backend.nonzero(last.reshape(-1))
    found = running[ends]
    same_member = (ends[1:] // rows == ends[:-1] // rows)[:, None]
    found[1:] = found[1:] - xp.where(same_member, found[:-1], 0.0)
    totals = xp.zeros_like(running)
    totals[ends] = found
    return totals.reshape(members, rows, width)
