"""Rank-deficient A: a basis of its row space that is accurate in the user's units.

The minimum-norm solution is the least-squares solution within the row space. Singular vectors
give that space only for unit columns; back in the user's units, their rounding noise in a tiny
column is multiplied by its huge coefficient. So the columns are split into basic and dependent
ones, the larger being basic, and the dependent are fitted to the basic: A_dep = A_basic T. That
is a full-rank problem, refined like any other, and [I; T'] spans the row space.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from gpulsq import thresholds
from gpulsq.backend.protocol import Array, Backend, Tile
from gpulsq.operand import Index
from gpulsq.solvers.extended import power_of_two
from gpulsq.solvers.factorization import Factorization
from gpulsq.solvers.refine import Goal, Refined, refine
from gpulsq.solvers.system import Moments, System
from gpulsq.source import Source


class Split(NamedTuple):
    basic: Array  # (m, r) column numbers
    dependent: Array  # (m, d - r)


class RowSpace(NamedTuple):
    basis: Array  # (m, d, r)
    null: Array | None  # as in `Factorization`
    left_out: Array  # (m,): about the largest scaled singular value outside the basis


def take_columns(array: Array, columns: Array, xp: Any) -> Array:
    """(m, ..., d) -> (m, ..., c), each member taking its own columns (m, c)."""
    if len(columns) == 1:
        return array[..., columns[0]]
    members = xp.arange(len(columns))[:, None]
    if array.ndim == 2:
        return array[members, columns]
    return array.swapaxes(1, 2)[members, columns].swapaxes(1, 2)


def take_rows(array: Array, rows: Array, xp: Any) -> Array:
    return array[xp.arange(len(rows))[:, None], rows]


def _log_units(system: System) -> Array:
    xp = system.backend.xp
    units = xp.log2(system.norms)
    return units if system.a_scale is None else units - xp.log2(system.a_scale)


def split_columns(system: System, vectors: Array, rank: int, noise: Array) -> Split:
    """Choose basic columns from right singular `vectors` (m, d, r or more), good to `noise`."""
    backend, xp = system.backend, system.backend.xp
    columns, units = vectors.shape[1], _log_units(system)
    if vectors.shape[2] == columns and 2 * rank > columns:
        basic = ~_pivots(backend, vectors[:, :, rank:], -units, noise)
    else:
        basic = _pivots(backend, vectors[:, :, :rank], units, noise)
    order = xp.argsort(xp.arange(columns) + columns * ~basic, axis=1)
    return Split(order[:, :rank], order[:, rank:])


def _pivots(backend: Backend, vectors: Array, preference: Array, noise: Array) -> Array:
    """The rows that pivoted Gram-Schmidt takes, sizing a row as its norm times 2^preference."""
    xp = backend.xp
    count, rows, steps = vectors.shape
    members = xp.arange(count)
    remaining = vectors.swapaxes(1, 2).copy()
    taken = xp.zeros((count, rows), bool)
    errors = noise[:, None] + xp.zeros((count, rows))
    for _ in range(steps):
        sizes = xp.sqrt(backend.squares(remaining))
        # Orthonormal vectors leave some row a norm of 1 / sqrt(rows), so one always qualifies.
        floor = xp.minimum(errors, 0.1 / rows**0.5)
        pivot = xp.where((sizes > floor) & ~taken, xp.log2(sizes) + preference, -xp.inf).argmax(1)
        taken[members, pivot] = True
        size = sizes[members, pivot]
        direction = remaining[members, :, pivot][:, :, None] / size[:, None, None]
        shares = backend.inner(direction, remaining)
        remaining -= direction * shares
        # A row inherits the pivot's error in proportion to how much of the pivot it held.
        inherited = xp.abs(shares[:, 0]) * (errors[members, pivot] / size)[:, None]
        errors = xp.maximum(errors, inherited)
    return taken


class _ColumnsAsTargets(Source):
    """A source whose targets are some of a system's columns, and whose design is some or all."""

    def __init__(self, system: System, design: Array | None, targets: Array) -> None:
        self.system, self.design, self.targets = system.without_targets(), design, targets
        members, rows, columns, _ = system.shape
        self.shape = (
            members,
            rows,
            columns if design is None else design.shape[1],
            targets.shape[1],
        )

    def read(self, members: Index, rows: slice, targets: Index) -> Tile:
        xp, some = self.system.backend.xp, self.system.select(members)
        a, _, weights = some.tile(rows)
        a = xp.broadcast_to(a, (some.shape[0], *a.shape[1:]))
        b = take_columns(a, self.targets[members][:, targets], xp)
        return Tile(
            a if self.design is None else take_columns(a, self.design[members], xp), b, weights
        )


def _fit_dependent(
    system: System, split: Split, basics: Factorization, moments: Moments | None
) -> Refined:
    xp, (_, rows, columns, _) = system.backend.xp, system.shape
    # The step matters for the misfit, which must be told from the rank cutoff.
    # Only a Gram matrix's dependences, which come with moments, are sure not to amplify errors.
    tolerance = thresholds.TOLERANCE["double"] / 10 if moments else thresholds.UNIT_ROUNDOFF
    goal = Goal(tolerance, always_step=True)
    if rows < columns and system.penalty is None:
        source = _ColumnsAsTargets(system, split.basic, split.dependent)
        norms = take_columns(system.norms, split.basic, xp)
        return refine(System.whole(system.problem, source, norms=norms), basics, goal)
    # A tall design is read whole, and held to its basic columns, which spares copying them.
    source = _ColumnsAsTargets(system, None, split.dependent)
    selection = (xp.arange(columns)[:, None] == split.basic[:, None, :]).astype(float)
    fields = {"norms": system.norms, "penalty": system.penalty, "moments": moments}
    fit = refine(
        System.whole(system.problem, source, **fields), replace(basics, basis=selection), goal
    )
    return fit._replace(x=take_rows(fit.x, split.basic, xp))


def row_space(
    system: System, split: Split, basics: Factorization, moments: Moments | None = None
) -> RowSpace:
    """`basics` factors the basic columns. `moments` are the dependent ones', against all."""
    backend, xp = system.backend, system.backend.xp
    fit = _fit_dependent(system, split, basics, moments)
    basic_norms = take_columns(system.norms, split.basic, xp)
    own_norms = take_columns(system.norms, split.dependent, xp)[:, None, :]
    scaled = fit.x * basic_norms[:, :, None] / own_norms
    whole = xp.sqrt(1 + backend.squares(scaled))[:, None, :]
    misfit = xp.sqrt(fit.rss)[:, None, :] / own_norms
    left_out = (misfit / whole).max(axis=(1, 2))

    # A coefficient within its own standard error is rounding. It matters on the smaller columns.
    spread = xp.sqrt(backend.squares(basics.inverse.swapaxes(1, 2))) * basic_norms
    noise = thresholds.dependence_noise(spread[:, :, None], misfit, whole)
    noise = xp.maximum(noise, fit.error[:, None, :] / own_norms)
    noise = xp.minimum(noise, thresholds.DEPENDENCE_NOISE_LIMIT * whole)
    units = _log_units(system)
    ratio = take_columns(units, split.dependent, xp)[:, None, :]
    ratio = ratio - take_columns(units, split.basic, xp)[:, :, None]
    is_noise = (scaled == 0) | ((xp.abs(scaled) <= noise) & (ratio > 0))
    coefficients = xp.where(is_noise, 0.0, fit.x)
    if system.a_scale is not None:
        rescale = take_columns(system.a_scale, split.basic, xp)[:, :, None]
        rescale = rescale / take_columns(system.a_scale, split.dependent, xp)[:, None, :]
        coefficients = xp.where(is_noise, 0.0, coefficients * rescale * rescale)

    count, rank = split.basic.shape
    members = xp.arange(count)[:, None]
    basis = xp.zeros((count, system.shape[2], rank), coefficients.dtype)
    basis[members, split.basic, xp.arange(rank)] = 1
    basis[members, split.dependent] = coefficients.conj().swapaxes(1, 2)
    null = None
    if system.problem.inference:
        null = xp.zeros((count, system.shape[2], system.shape[2] - rank), basis.dtype)
        null[members, split.dependent, xp.arange(null.shape[2])] = 1
        null[members, split.basic] = xp.where(xp.abs(scaled) <= noise, 0.0, -fit.x)
    return RowSpace(unit_basis(system, basis), null, left_out)


def unit_basis(system: System, basis: Array) -> Array:
    """Scale by powers of two, which keeps the span exact, to about unit norm for unit columns."""
    xp = system.backend.xp
    largest = xp.abs(basis * system.norms[:, :, None]).max(axis=1, keepdims=True)
    return basis / power_of_two(largest, xp)
