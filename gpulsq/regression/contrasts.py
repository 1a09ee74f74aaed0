"""t and F tests of linear combinations of the coefficients, for all targets at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpulsq.backend.protocol import Array
from gpulsq.errors import InputError, ShapeError
from gpulsq.layout import Layout
from gpulsq.regression import distributions, inference
from gpulsq.regression.arrays import on_host, real_array
from gpulsq.regression.model import Model


@dataclass(frozen=True)
class TTest:
    """Each is shaped like `coef`, with contrasts for terms; one contrast has no such axis."""

    effect: Array
    stderr: Array
    tvalues: Array
    pvalues: Array
    lower: Array
    upper: Array


@dataclass(frozen=True)
class FTest:
    fvalue: Array
    pvalue: Array
    df_num: int
    df_denom: Array


def _host(value: Any, name: str) -> np.ndarray:
    array = on_host(real_array(value, name))
    if not np.isfinite(array).all():
        raise InputError(f"{name} must hold finite numbers.")
    return array.astype(float)


def _row(contrast: Any, terms: tuple[str, ...]) -> np.ndarray:
    row = np.zeros(len(terms))
    for name, weight in ({contrast: 1} if isinstance(contrast, str) else contrast).items():
        if str(name) not in terms:
            raise InputError(f"The contrast names {name!r}, but the terms are {list(terms)}.")
        row[terms.index(str(name))] = weight
    return row


def parse(contrasts: Any, value: Any, terms: tuple[str, ...]) -> tuple[Array, Array, bool]:
    """The matrix (q, d), its values under the hypothesis (q, 1), and whether it came as one row."""
    if isinstance(contrasts, str | Mapping):
        contrasts = _row(contrasts, terms)
    elif isinstance(contrasts, list | tuple):
        contrasts = [_row(c, terms) if isinstance(c, str | Mapping) else c for c in contrasts]
    matrix, values = _host(contrasts, "contrasts"), _host(value, "value")
    if matrix.ndim not in (1, 2) or matrix.shape[-1] != len(terms) or not matrix.size:
        raise ShapeError(
            f"contrasts has shape {matrix.shape}, but each needs {len(terms)} numbers: one for "
            "each term, with any intercept first."
        )
    single, matrix = matrix.ndim == 1, np.atleast_2d(matrix)
    if values.shape not in ((), (len(matrix),)):
        raise ShapeError(f"value has shape {values.shape}, for {len(matrix)} contrast(s).")
    return matrix, (values + np.zeros(len(matrix)))[:, None], single


def t_test(
    model: Model, layout: Layout, matrix: Array, values: Array, single: bool, level: float
) -> TTest:
    e, xp = model.estimates, model.estimates.backend.xp
    matrix = xp.asarray(matrix)[None]
    effect, stderr = matrix @ e.coef, model.errors_of(matrix)
    t = model.tvalues(effect - _in_units_of(model, values), stderr, matrix @ e.whitener)
    margin = distributions.critical_value(level, model.df_t) * stderr
    p = distributions.two_sided(t, model.df_t)

    def shaped(part: Array, power: int, dtype: Any = None) -> Array:
        return layout.shaped(e.in_user_units(part[:, 0] if single else part, power), dtype)

    ends = shaped(effect - margin, 1), shaped(effect + margin, 1)
    return TTest(shaped(effect, 1), shaped(stderr, 1), shaped(t, 0), shaped(p, 0, float), *ends)


def _in_units_of(model: Model, values: np.ndarray) -> Array:
    e = model.estimates
    values = e.backend.xp.asarray(values)
    return values if e.units is None else values * e.units[:, None]


def f_test(model: Model, layout: Layout, matrix: Array, values: Array) -> FTest:
    e, xp, count = model.estimates, model.estimates.backend.xp, len(matrix)
    scaled = matrix
    for axis in (0, 1):
        scaled = scaled / np.maximum(np.abs(scaled).max(axis, keepdims=True), np.finfo(float).tiny)
    if np.linalg.matrix_rank(scaled) < count:
        raise InputError("The contrasts are linearly dependent. Leave out the redundant ones.")
    matrix = xp.asarray(matrix)[None]
    departures = matrix @ e.coef - _in_units_of(model, values)
    loadings = matrix @ e.whitener
    total = model.wald(*inference.whitened_hypothesis(loadings, departures))
    known = inference.estimable(matrix, e.null, model.itemsize).all(axis=1)
    if (rounding := model.is_rounding(departures, loadings)) is not None:
        known = known & ~rounding.all(axis=1)
    known &= count <= loadings.shape[2]  # a wide fit varies in no more directions than that
    f = xp.where(known, total / count, xp.nan)
    p = distributions.f_tail(f, count, model.df_denom[:, None])
    df_denom = layout.shaped(model.df_denom, np.float64, per_problem=True)
    return FTest(layout.shaped(f), layout.shaped(p, float), count, df_denom)
