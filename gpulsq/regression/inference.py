"""Standard errors and Wald statistics of linear combinations of the coefficients.

A combination c has the loadings c P on the whitened coordinates, whose covariance is the meat.
"""

import numpy as np

from gpulsq import thresholds
from gpulsq.backend.devices import backend_of
from gpulsq.backend.protocol import Array
from gpulsq.regression.estimates import Estimates

# A combination rests on rows of leverage one if they carry more than this share of its variance.
BLIND_SHARE = 1e-12
# A covariance with an eigenvalue below this share of its largest is singular but for rounding.
SINGULAR_SHARE = 1e-13
# How nearly a combination must cancel on the null space, by the precision of the data in bytes.
ESTIMABLE_SLACK = {8: 1e-8, 4: 1e-4}


def _normalised(loadings: Array) -> tuple[Array, Array]:
    """Rows of about unit size, whose squares stay in range, and their sizes (m, q, 1)."""
    xp = backend_of(loadings).xp
    sizes = xp.abs(loadings) @ xp.ones((loadings.shape[2], 1))
    return loadings / xp.where(sizes > 0, sizes, 1.0), sizes


def standard_errors(loadings: Array, meat: Array | None, blind: Array | None = None) -> Array:
    """(m, q, k) from loadings (m, q, d) and meat (m, k, d, d). No meat is the identity."""
    backend = backend_of(loadings)
    xp, (unit, sizes) = backend.xp, _normalised(loadings)
    plain = backend.squares(unit.swapaxes(1, 2))[:, :, None]
    if meat is None:
        return sizes * xp.sqrt(plain)
    (members, targets, columns, _), count = meat.shape, unit.shape[1]
    if targets < columns:
        variance = ((unit[:, None] @ meat) * unit[:, None]).sum(axis=3).swapaxes(1, 2)
    else:
        pairs = (unit[:, :, :, None] * unit[:, :, None, :]).reshape(members, count, columns**2)
        variance = pairs @ meat.reshape(members, targets, columns**2).swapaxes(1, 2)
    # A variance that has cancelled to the rounding of its terms is zero.
    largest = xp.abs(unit) @ xp.sqrt(xp.abs(meat.diagonal(axis1=2, axis2=3))).swapaxes(1, 2)
    variance = xp.where(xp.abs(variance) < thresholds.GRAM_NOISE * largest**2, 0.0, variance)
    # Two-way clustering can give a negative variance, whose root is rightly NaN.
    errors = sizes * xp.sqrt(variance)
    if blind is None:
        return errors
    unseen = ((unit @ blind) * unit).sum(axis=2, keepdims=True)
    return xp.where(unseen > BLIND_SHARE * plain, xp.nan, errors)


def estimable(combinations: Array, null: Array, itemsize: int) -> Array:
    """(m, q, 1): which combinations (m or 1, q, d) the data determine."""
    xp = backend_of(null).xp
    slack = ESTIMABLE_SLACK[itemsize] * (xp.abs(combinations) @ xp.abs(null))
    return (xp.abs(combinations @ null) <= slack).all(axis=2, keepdims=True)


def whitened_hypothesis(loadings: Array, departures: Array) -> tuple[Array, Array]:
    """The same hypothesis, with orthonormal loadings (m, q, d) and their departures (m, q, k)."""
    backend = backend_of(loadings)
    xp, (unit, sizes) = backend.xp, _normalised(loadings)
    left, singular, right = backend.svd(xp.where(xp.isfinite(unit), unit, 0.0))
    return right, backend.inner(left, departures / sizes) / singular[:, :, None]


def model_hypothesis(estimates: Estimates) -> tuple[Array, Array]:
    """That no term but a constant matters: a projector (m, d, d), and departures (m, d, k).

    In whitened coordinates this can be stated even where single terms are not estimable.
    """
    e, xp = estimates, estimates.backend.xp
    columns, right = e.whitener.shape[2], xp.concatenate([e.constant[:, :, None], e.coef], axis=2)
    if columns < e.coef.shape[1]:  # a wide fit: what lies outside its whitener's span is null
        reduced = e.backend.qr_upper(xp.concatenate([e.whitener, right], axis=2))[:, :columns]
        square, right = reduced[:, :, :columns], reduced[:, :, columns:]
    else:  # the null basis, reversed, fills the columns that the whitener leaves empty
        square = e.whitener + _balanced_null(e)[:, :, ::-1]
    basis, sizes = _normalised(square)
    right = right / sizes
    sound = xp.isfinite(basis).all(axis=(1, 2)) & (e.rank > 0)
    identity = xp.eye(columns)
    found = _inverse(xp.where(sound[:, None, None], basis, identity)) @ right
    inside = (xp.arange(columns) < e.rank[:, None])[:, :, None]
    ones = found[:, :, :1] * inside
    ones = ones / xp.sqrt(e.backend.squares(ones))[:, None]
    ones = xp.where(e.has_constant[:, None, None], ones, 0.0)
    projector = identity * inside - ones * ones.swapaxes(1, 2)
    return projector, projector @ found[:, :, 1:]


def _balanced_null(e: Estimates) -> Array:
    """The null basis, with each vector scaled to be neither lost beside the whitener nor drown it.

    A row of the whitener is of the size of its coefficient, except in a dependent column that is
    far smaller than the others. A null vector has one such column at most, so its second largest
    entry is a fair measure.
    """
    xp = e.backend.xp
    if e.null.shape[1] < 2 or (xp is np and not e.null.any()):
        return e.null
    _, sizes = _normalised(e.whitener)
    second = xp.sort(xp.where(e.null != 0, xp.abs(e.null) / sizes, 0.0), axis=1)[:, -2:-1]
    return e.null / xp.where((second > 0) & (second < xp.inf), second, 1.0)


def _inverse(square: Array) -> Array:
    backend, order = backend_of(square), square.shape[1]
    identity = backend.xp.broadcast_to(backend.xp.eye(order), square.shape)
    both = backend.qr_upper(backend.xp.concatenate([square, identity], axis=2))  # [R, Q']
    return backend.invert_upper(both[:, :, :order]) @ both[:, :, order:]


def wald(
    loadings: Array, departures: Array, meat: Array, blind: Array | None, least: Array
) -> Array:
    """(m, k): departures' covariance^-1 departures, or NaN if that covariance is singular.

    The rows of `loadings` are orthonormal, or are those of a projector. A standard error below
    `least`, (m, k), counts as zero.
    """
    backend = backend_of(loadings)
    xp, (members, count, targets) = backend.xp, departures.shape
    transposed = loadings.swapaxes(1, 2)
    covariance = loadings[:, None] @ meat @ transposed[:, None]
    size = xp.abs(covariance).max(axis=(2, 3), keepdims=True)
    covariance = covariance / size + (xp.eye(count) - loadings @ transposed)[:, None]
    covariance = xp.where(xp.isfinite(covariance), covariance, 0.0)
    values, vectors = backend.eigh(covariance.reshape(-1, count, count))
    along = backend.inner(vectors, departures.swapaxes(1, 2).reshape(-1, count, 1))[:, :, 0]
    regular = values[:, 0] > SINGULAR_SHARE * values[:, -1]
    regular &= ~(values[:, 0] < (least * least / size[:, :, 0, 0]).reshape(-1))
    found = xp.where(regular, (along * along / values).sum(axis=1), xp.nan)
    found = found.reshape(members, targets) / size[:, :, 0, 0]
    if blind is None:
        return found
    unseen = ((loadings @ blind) * loadings).sum(axis=(1, 2))
    return xp.where((unseen > BLIND_SHARE)[:, None], xp.nan, found)
