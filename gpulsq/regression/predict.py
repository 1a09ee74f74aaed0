"""Predictions at new rows, and their intervals."""

import math
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpulsq.backend.protocol import Array, Backend
from gpulsq.batch.labels import group_rows
from gpulsq.errors import InputError, ShapeError
from gpulsq.inputs import frames
from gpulsq.layout import Layout
from gpulsq.operand import Index, Operand, cut, length, within
from gpulsq.problem import FLOAT64
from gpulsq.regression import distributions
from gpulsq.regression.arrays import on_host
from gpulsq.regression.clusters import codes_of
from gpulsq.regression.estimates import Names
from gpulsq.regression.inputs import Reader, new_rows
from gpulsq.regression.model import Model, pick

INTERVALS = (None, "confidence", "prediction")
LEAST_ROWS = 16  # in a block, so that its product is a matmul


class Interval(NamedTuple):
    """The ends are NaN at a row whose mean the data do not identify."""

    mean: Array
    lower: Array
    upper: Array


class _Pairing(NamedTuple):
    """Which of the fit's coefficients meet which new rows, for the M members of the result."""

    layout: Layout
    members: Index  # (M,); or (M, rows), where each row has its own
    targets: Array | None = None  # (M, k); None for all


def predict(
    model: Model,
    layout: Layout,
    names: Names,
    X: Any,
    interval: str | None,
    level: float,
    weights: Any,
    groups: Any,
) -> Array | Interval:
    if interval not in INTERVALS:
        raise InputError(f"interval={interval!r} is not known. Use one of {INTERVALS}.")
    e, backend, xp = model.estimates, model.estimates.backend, model.estimates.backend.xp
    _, columns, targets = e.coef.shape
    reader = Reader(frames.wrap(X, "X"), "X")
    if weights is not None:  # here a number is a weight, and never a column's name
        weights = reader.numbers(
            float(weights) if isinstance(weights, int) else weights, "weights"
        )[0]
    groups = reader.labels(groups, "groups")
    frames.check_indexes(reader.indexed)
    X = new_rows(X, names, columns - e.intercept)
    if X.ndim < 2 or X.shape[-1] != columns - e.intercept:
        raise ShapeError(
            f"X has shape {X.shape}, but the fit needs (rows, {columns - e.intercept}), with no "
            "column for an intercept that it added. For one row, pass X[None]."
        )
    rows = X.shape[-2]

    def fill(part: Model, run: slice, block: tuple[slice, slice]) -> None:
        a, (some, at) = design.read(*block), block
        shape = (length(some), length(at), length(run))
        if e.intercept:
            a = xp.concatenate([xp.ones((*a.shape[:2], 1)), a], axis=2)
        own, chosen = within(pairing.members, some), pairing.targets
        chosen = None if chosen is None else chosen[some]
        if groups is not None:  # each row becomes a member
            a = xp.broadcast_to(a, (*shape[:2], columns)).reshape(shape[0] * shape[1], 1, columns)
            own = own[:, at].reshape(-1)
        mean[some, at, run] = (a @ pick(part.estimates.coef, own, chosen)).reshape(shape)
        if interval is None:
            return
        errors = part.errors_of(a, own, chosen)
        if interval == "prediction":
            noise = pick(part.estimates.sigma2, own, chosen)[:, None]
            noise = xp.broadcast_to(noise, errors.shape).reshape(shape)
            noise = noise if weights is None else noise / weights[at, None]
            errors = xp.sqrt(errors**2 + noise.reshape(errors.shape))
        errors = errors * (critical[own] if model.use_t else critical)
        margin[some, at, run] = errors.reshape(shape)

    def shaped(values: Array) -> Array:
        if e.units is not None:  # the groups of a target share theirs
            own = pairing.members if groups is None else pairing.members[:, :1].sum(axis=1)
            values = values / pick(e.units, own, pairing.targets)[:, None]
        return pairing.layout.shaped(values)

    with backend.session():
        critical: Any = distributions.critical_value(level, model.df_t) if interval else None
        weights = None if weights is None else _weights(weights, rows, interval, backend)
        if groups is None:
            pairing = _by_position(X, layout, len(e.coef), targets, xp)
        else:
            owners = _owners(groups, names.keys, X, len(e.coef), backend)
            pairing = _Pairing(layout.unsegmented(), owners)
        design, members = _by_member(X, pairing.layout, backend), length(pairing.members)
        targets = targets if pairing.targets is None else pairing.targets.shape[1]
        mean = xp.empty((members, rows, targets))
        margin = xp.empty(mean.shape if interval else 0)
        size = columns + targets if interval is None else columns * columns + targets
        size *= 1 if groups is None else columns + targets
        most = max(LEAST_ROWS, 4 * backend.tile_elements // (size + 1))
        runs = cut(rows, most)
        blocks = [(some, at) for some in cut(members, most // max(rows, columns, 1)) for at in runs]
        if interval is None:
            backend.each(partial(fill, model, slice(0, targets)), blocks)
            return shaped(mean)
        for run, part in model.parts(whole=pairing.targets is not None):
            backend.each(partial(fill, part, slice(run.start, min(run.stop, targets))), blocks)
        return Interval(*map(shaped, (mean, mean - margin, mean + margin)))


def _by_position(X: Array, layout: Layout, members: int, targets: int, xp: Any) -> _Pairing:
    """The leading axes of X broadcast against those of the fit."""
    if X.ndim == 2:
        return _Pairing(layout, slice(0, members))
    try:
        axes = (*np.broadcast_shapes(X.shape[:-2], layout.axes[:-1]), layout.axes[-1])
    except ValueError:
        raise ShapeError(
            f"X has shape {X.shape}, but the fits form a stack of shape {layout.axes[:-1]}."
        ) from None
    added, own = len(axes) - len(layout.axes), _batch(X, axes)
    shared = tuple(axis + added for axis in layout.target_axes if own[axis + added] == 1)
    apart = tuple(axis for axis in range(len(axes)) if axis not in shared)
    count, width = (math.prod(axes[axis] for axis in some) for some in (apart, shared))

    def paired(numbers: Array, one_target: bool) -> Array:
        numbers = xp.broadcast_to(layout.full(numbers, one_target), axes)
        return numbers.transpose(apart + shared).reshape(count, width)

    owners = paired(xp.arange(members)[:, None], True)[:, :1].sum(axis=1)
    chosen = None
    if width != targets:  # targets that shared a design now have rows of their own
        chosen = paired(xp.broadcast_to(xp.arange(targets), (members, targets)), False)
    return _Pairing(
        replace(layout, axes=axes, member_axes=apart, target_axes=shared), owners, chosen
    )


def _batch(X: Array, axes: tuple[int, ...]) -> tuple[int, ...]:
    """The sizes of X along a layout's axes."""
    return (*[1] * (len(axes) + 1 - X.ndim), *X.shape[:-2], 1)


def _by_member(X: Array, layout: Layout, backend: Backend) -> Operand:
    own, order = _batch(X, layout.axes), layout.member_axes
    X = backend.place(X).reshape(own + X.shape[-2:])
    X = X.transpose(*order, len(own), *layout.target_axes, len(own) + 1)
    return Operand(X, tuple(layout.axes[axis] for axis in order), backend, FLOAT64)


def _weights(weights: Any, rows: int, interval: str | None, backend: Backend) -> Array:
    if interval != "prediction":
        raise InputError("weights apply only to interval='prediction'.")
    if weights.shape not in ((), (rows,)):
        raise ShapeError(f"weights has shape {weights.shape}, but X has {rows} rows.")
    weights = backend.load(backend.place(weights.reshape(1, -1, 1)), FLOAT64)[0, :, 0]
    if not (weights > 0).all():
        raise InputError("The weights of new observations must be positive.")
    return backend.xp.broadcast_to(weights, (rows,))


def _owners(groups: Any, keys: Array | None, X: Array, members: int, backend: Backend) -> Array:
    """(targets that have their own rows or 1, rows): the member that predicts each row."""
    if keys is None:
        raise InputError("groups applies only to a fit that was made with groups=.")
    if X.ndim != 2:
        raise ShapeError(f"With groups, X must be (rows, d), but it has shape {X.shape}.")
    grouping, xp = group_rows(groups, len(X), backend, "groups"), backend.xp
    known, wanted = on_host(keys), on_host(grouping.keys)
    numbers = {key: number for number, key in enumerate(known)}
    if unknown := [key for key in wanted if key not in numbers]:
        raise InputError(f"The fit has no group {unknown[0]}.")
    segments = xp.asarray(np.array([numbers[key] for key in wanted], int))
    first = xp.arange(0, members, max(1, len(known)))
    return first[:, None] + segments[codes_of(grouping, backend)]
