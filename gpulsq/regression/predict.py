"""Predictions at new rows, and their intervals."""

from typing import Any, NamedTuple

import numpy as np

from gpulsq.backend.devices import backend_of
from gpulsq.backend.protocol import Array, Backend
from gpulsq.batch.labels import group_rows
from gpulsq.errors import InputError, InputTypeError, ShapeError
from gpulsq.operand import cut
from gpulsq.problem import FLOAT64, numeric_array
from gpulsq.regression import distributions, formula, frames
from gpulsq.regression.clusters import codes_of
from gpulsq.regression.estimates import Names
from gpulsq.regression.layout import Layout
from gpulsq.regression.model import EVERY, Model

INTERVALS = (None, "confidence", "prediction")


class Interval(NamedTuple):
    """The ends are NaN at a row whose mean the data do not identify."""

    mean: Array
    lower: Array
    upper: Array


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
    members, columns, targets = e.coef.shape
    frame = frames.wrap(X, "X")
    weights, groups = _columns(frame, weights=weights, groups=groups)
    X = _design(X, frame, names, columns - e.intercept)
    rows = X.shape[-2]

    def fill(run: slice) -> None:
        a, own = _load(backend, X[:, run]), EVERY
        if e.intercept:
            a = xp.concatenate([xp.ones((*a.shape[:2], 1)), a], axis=2)
        shape = (len(mean), a.shape[1], targets)
        if owners is not None:  # each row becomes a member
            a = xp.broadcast_to(a, (*shape[:2], columns)).reshape(shape[0] * shape[1], 1, columns)
            own = owners[:, run].reshape(-1)
        mean[:, run] = (a @ e.coef[own]).reshape(shape)
        if interval is None:
            return
        errors = model.errors_of(a, own)
        if interval == "prediction":
            noise = xp.broadcast_to(e.sigma2[own][:, None], errors.shape).reshape(shape)
            noise = noise if weights is None else noise / weights[run, None]
            errors = xp.sqrt(errors**2 + noise.reshape(errors.shape))
        margin[:, run] = (errors * (critical[own] if model.use_t else critical)).reshape(shape)

    with backend.session():
        critical: Any = distributions.critical_value(level, model.df_t) if interval else None
        weights = None if weights is None else _weights(weights, rows, interval, backend)
        owners, size = None, columns + targets if interval is None else columns * columns + targets
        if groups is None:
            X = _by_member(X, layout)
        else:
            owners = _owners(groups, names.keys, X, members, backend)
            X, layout, members = X[None], layout.unsegmented(), len(owners)
            size *= columns + targets
        mean = xp.empty((members, rows, targets))
        margin = xp.empty(mean.shape if interval else 0)
        backend.each(fill, cut(rows, max(16, 4 * backend.tile_elements // (members * size + 1))))
        if interval is None:
            return layout.shaped(mean)
        return Interval(*map(layout.shaped, (mean, mean - margin, mean + margin)))


def _load(backend: Backend, block: Array) -> Array:
    return backend.load(backend.place(block), FLOAT64)


def _columns(frame: Any, **named: Any) -> list[Any]:
    """Arguments that may be series, or name a column of the frame, as arrays."""
    found = []
    for name, value in named.items():
        series = frames.wrap(value, name)
        if isinstance(value, str) and frames.is_frame(frame):
            frames.require_columns(frame, [value], name)
            series = frame.get_column(value)
        frames.check_indexes({"X": frame, name: series})
        read = frames.labels if name == "groups" else frames.vector
        found.append(value if series is None else read(series, name))
    return found


def _design(X: Any, frame: Any, names: Names, columns: int) -> Array:
    """(..., rows, columns), without the intercept."""
    if frames.is_frame(frame) and names.formula is not None:
        return formula.evaluate(names.formula, frame).values
    if frames.is_frame(frame):
        X = frames.matrix(frame, frame.columns if names.features is None else names.features, "X")
    elif frame is not None:
        X = frames.vector(frame, "X")
    X = numeric_array(X, "X")
    if X.dtype.kind == "c":
        raise InputTypeError("X is complex, but the fit is real.")
    if X.ndim == 1 and columns == 1:
        X = X[:, None]
    if X.ndim < 2 or X.shape[-1] != columns:
        raise ShapeError(
            f"X has shape {X.shape}, but the fit needs (rows, {columns}), with no column for an "
            "intercept that it added. For one row, pass X[None]."
        )
    return X


def _by_member(X: Array, layout: Layout) -> Array:
    """(members or 1, rows, columns)."""
    if X.ndim == 2:
        return X[None]
    own = tuple(size if axis in layout.member_axes else 1 for axis, size in enumerate(layout.axes))
    xp, tail, order = backend_of(X).xp, X.shape[-2:], layout.member_axes + layout.target_axes
    if isinstance(X, np.ma.MaskedArray):
        X = np.ma.filled(X.astype(float), np.nan)
    try:
        X = xp.broadcast_to(X[..., None, :, :], own + tail)
    except ValueError:
        raise ShapeError(
            f"X has shape {X.shape}, but the fit's designs form a stack of shape {own[:-1]}."
        ) from None
    return X.transpose(*order, len(own), len(own) + 1).reshape(int(np.prod(own)), *tail)


def _weights(weights: Any, rows: int, interval: str | None, backend: Backend) -> Array:
    if interval != "prediction":
        raise InputError("weights apply only to interval='prediction'.")
    weights = numeric_array(weights, "weights")
    if weights.shape not in ((), (rows,)):
        raise ShapeError(f"weights has shape {weights.shape}, but X has {rows} rows.")
    weights = _load(backend, weights.reshape(1, -1, 1))[0, :, 0]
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
    known, wanted = (backend_of(some).to_host(some) for some in (keys, grouping.keys))
    numbers = {key: number for number, key in enumerate(known)}
    if unknown := [key for key in wanted if key not in numbers]:
        raise InputError(f"The fit has no group {unknown[0]}.")
    segments = xp.asarray(np.array([numbers[key] for key in wanted], int))
    first = xp.arange(0, members, max(1, len(known)))
    return first[:, None] + segments[codes_of(grouping, backend)]
