"""From a chunk, through the input gate, to a `Reduced` that adds to those of other chunks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gpulsq.backend.cpu import CPU
from gpulsq.backend.devices import backend_of
from gpulsq.backend.protocol import Array, Backend
from gpulsq.batch import segments
from gpulsq.batch.labels import Grouping, group_rows
from gpulsq.batch.stacks import targets_with_gaps
from gpulsq.errors import ShapeError
from gpulsq.problem import Problem, float_type, working_type
from gpulsq.regression.clusters import codes_of
from gpulsq.solvers.system import System
from gpulsq.streaming import exact, plain
from gpulsq.streaming.sums import Sums


class Form(NamedTuple):
    """What the chunks would be if they were joined, but for the number of rows."""

    columns: int
    targets: int | None  # None for a vector
    a_type: str
    b_type: str
    own_weights: bool  # whether each target has its own

    @classmethod
    def of(cls, problem: Problem) -> "Form":
        a, b, weights = (problem.inputs.get(name) for name in ("A", "b", "weights"))
        assert a is not None and b is not None
        if len(problem.axes) > 1:
            raise ShapeError(
                "A chunk is A of shape (n, d), and b and weights of shape (n,) or (n, k), but "
                f"{problem.describe_shapes()}."
            )
        targets = None if problem.vectors else b.shape[1]
        own = weights is not None and weights.ndim == 2
        return cls(a.shape[1], targets, float_type(a).char, float_type(b).char, own)

    def joined(self, other: "Form") -> "Form":
        if self == other:
            return self
        if self[:2] != other[:2]:
            raise ShapeError(
                f"These rows have {other.describe()}, but the earlier ones {self.describe()}."
            )
        types = (np.promote_types(self[at], other[at]).char for at in (2, 3))  # type: ignore
        own = self.own_weights or other.own_weights
        return Form(self.columns, self.targets, next(types), next(types), own)

    def describe(self) -> str:
        b = "(n,)" if self.targets is None else f"(n, {self.targets})"
        return f"A of shape (n, {self.columns}) and b of shape {b}"


@dataclass(frozen=True)
class Reduced:
    """Where the targets have their own rows, target t of group g is member g * k + t."""

    form: Form
    sums: Sums
    keys: Array | None = None  # the groups' sorted labels
    home: Backend = CPU  # where results go

    @property
    def groups(self) -> int:
        return 1 if self.keys is None else len(self.keys)

    @property
    def owners(self) -> int:
        """How many members a group has."""
        return (self.form.targets or 1) if self.sums.shape[2] == 1 else 1

    def __add__(self, other: "Reduced") -> "Reduced":
        form, home = self.form.joined(other.form), other.home if self.home is CPU else self.home
        if self.keys is None:
            return Reduced(form, self.sums + other.sums, None, home)
        if not self.groups or not other.groups:
            return replace(self if self.groups else other, form=form)
        backend = other.sums.backend if self.sums.backend is CPU else self.sums.backend
        one, two = self.sums.on(backend), other.sums.on(backend)
        with backend.session():
            if self.owners != other.owners:
                one, two = one.by_target(), two.by_target()
            labels, owners = _joined(self.keys, other.keys), max(self.owners, other.owners)
            union = group_rows(labels, len(labels), backend, "groups")
            members = members_of(codes_of(union, backend), owners, backend.xp)
            dtype = np.promote_types(one.products.high.dtype, two.products.high.dtype)
            total = Sums.zeros(backend, len(union.keys) * owners, *one.shape[1:], dtype)
            own, theirs = members[: one.shape[0]], members[one.shape[0] :]
            total[own] = one
            total[theirs] = total[theirs] + two
        return Reduced(form, total, union.keys, home)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds NumPy arrays alone, so that it loads anywhere."""
        return Reduced, (self.form, self.sums, on_host(self.keys))


def on_host(array: Array | None) -> Array:
    return None if array is None else backend_of(array).to_host(array)


def _joined(one: Array, other: Array) -> Array:
    one, other = on_host(one), on_host(other)
    if one.dtype.kind != other.dtype.kind:  # so that 1 never becomes "1"
        one, other = one.astype(object), other.astype(object)
    return np.concatenate([one, other])


def members_of(groups: Array, owners: int, xp: Any) -> Array:
    return (groups[:, None] * owners + xp.arange(owners)).reshape(-1)


def reduce(problem: Problem, plan: plain.Plan | None = None) -> tuple[Reduced, plain.Plan | None]:
    """Also returns a plan that may suit the next chunk."""
    form, backend = Form.of(problem), problem.backend

    def sums_of(system: System) -> Sums:
        nonlocal plan
        if not problem.options.precise and (found := plain.reduce(system, plan)):
            sums, plan = found
            return sums
        plan = None  # or every later chunk would try it first
        return exact.reduce(system)

    with backend.session(problem.columns):
        whole, gaps = System.whole(problem, problem.source), targets_with_gaps(problem)
        if gaps is None or whole.shape[3] == 1:
            sums = sums_of(whole)
        else:
            # Each target with gaps is a problem of its own. Those without any still share one.
            complete, rest = backend.nonzero(~gaps[0]), backend.nonzero(gaps[0])
            sums = _zeros(problem, whole.shape[3], 1)
            if len(complete):
                sums[complete] = exact.reduce(whole.with_targets(complete)).by_target()
            problem.separate_targets()
            sums[rest] = exact.reduce(System.whole(problem, problem.source).select(rest))
    return Reduced(form, sums, None, backend_of(problem.inputs["A"])), plan


def reduce_groups(problem: Problem, labels: Any) -> Reduced:
    form, backend, xp = Form.of(problem), problem.backend, problem.backend.xp
    with backend.session(problem.columns):
        grouping = group_rows(labels, problem.rows, backend, "groups")
        segments.prepare(problem, "fit")
        owners, _, _, targets = problem.source.shape
        sums = _zeros(problem, owners * len(grouping.keys), targets)
        for groups, system in padded_groups(problem, grouping):
            sums[members_of(groups, owners, xp)] = exact.reduce(system)
    return Reduced(form, sums, grouping.keys, backend_of(problem.inputs["A"]))


def _zeros(problem: Problem, members: int, targets: int) -> Sums:
    dtype = working_type(problem.dtype)
    return Sums.zeros(problem.backend, members, problem.columns + 1, targets, dtype)


def size_classes(backend: Backend, edges: Array) -> Iterator[tuple[Array, int]]:
    """The segments of like size, and the size to pad them to."""
    xp, steps = backend.xp, segments.SIZES_PER_DOUBLING
    if len(edges) < 2:
        return
    classes = xp.ceil(xp.log2(edges[1:] - edges[:-1]) * steps - 1e-9).astype(xp.int64)
    for size_class in np.flatnonzero(backend.to_host(xp.bincount(classes))).tolist():
        yield backend.nonzero(classes == size_class), int(2 ** (size_class / steps) + 0.5)


def padded_groups(problem: Problem, grouping: Grouping) -> Iterator[tuple[Array, System]]:
    """Groups of like size as a stack, whose members are ordered as in `Reduced`."""
    xp, (keys, order, edges, _) = problem.backend.xp, grouping
    owners = xp.arange(problem.source.shape[0]) * len(keys)
    for groups, rows in size_classes(problem.backend, edges):
        source = segments.Segments(problem, order, edges[:-1], edges[1:], str, rows)
        members = (groups[:, None] + owners).reshape(-1)
        yield groups, System(problem, source, members, slice(0, source.shape[3]), masked=True)
