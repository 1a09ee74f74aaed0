"""Residual diagnostics. Many rows are drawn as a density, so that drawing takes a fixed time."""

from typing import TYPE_CHECKING, Any

import numpy as np

from gpulsq.errors import InputError
from gpulsq.inputs import frames
from gpulsq.regression.arrays import on_host
from gpulsq.regression.sandwich import LEVERAGE_MARGIN
from gpulsq.regression.summary import printable

if TYPE_CHECKING:
    from gpulsq.regression.results import Fit

MOST_POINTS = 5000
CELLS = 120  # along each side of a density
SPARSE_CELL = 2  # rows in cells that hold no more than this stay visible as points
TREND_BINS = 30
INK, LINE = "#27608f", "#d1495b"


def plot_fit(fit: "Fit", target: int | str, at: int | tuple[int, ...]) -> Any:
    pyplot = frames.require("matplotlib.pyplot", "plot()", "it, or gpulsq's extra [plot]")
    from scipy.special import ndtri

    name, fitted, resid, leverage, standard = _diagnostics(fit, target, at)
    figure, panels = pyplot.subplots(2, 2, figsize=(10, 7.5), layout="constrained")
    figure.suptitle(f"Residuals of {printable(name)}, {len(resid):,} rows", parse_math=False)
    against_fit, normal, spread, influence = panels.flat

    _cloud(against_fit, fitted, resid, trend=True)
    against_fit.axhline(0, color="gray", linewidth=0.8)
    against_fit.set(title="Residuals against fitted values", xlabel="fitted", ylabel="residual")

    ordered = np.sort(standard[np.isfinite(standard)])
    ranks = _ranks(len(ordered))
    normal.scatter(ndtri((ranks + 0.5) / max(1, len(ordered))), ordered[ranks], s=7, color=INK)
    normal.axline((0, 0), slope=1, color=LINE, linewidth=1.2)
    normal.set(title="Normal quantiles", xlabel="expected", ylabel="standardised residual")

    _cloud(spread, fitted, np.sqrt(np.abs(standard)), trend=True)
    spread.set(title="Spread", xlabel="fitted", ylabel="root of |standardised residual|")

    _cloud(influence, leverage, standard, trend=False)
    influence.axhline(0, color="gray", linewidth=0.8)
    influence.set(title="Influence", xlabel="leverage", ylabel="standardised residual")
    influence.locator_params(axis="x", nbins=5)
    return figure


def _diagnostics(fit: "Fit", target: int | str, at: int | tuple[int, ...]) -> tuple[Any, ...]:
    """The target's name, and then values for the rows that count. Groups and windows pool."""
    rows = fit._model.need_rows("plot()")
    if isinstance(target, str) and target in fit.targets:
        target = fit.targets.index(target)
    if not isinstance(target, int | np.integer) or not 0 <= target < len(fit.targets):
        raise InputError(f"target={target!r} is not one of the {len(fit.targets)} targets.")
    batch, place = rows.problem.axes[:-1], at if isinstance(at, tuple) else (at,)
    if len(place) != len(batch) or not all(0 <= i < n for i, n in zip(place, batch, strict=True)):
        raise InputError(f"at={at!r} must pick one problem from a stack of shape {batch}.")
    with fit._backend.session():
        picked = [values[place] for values in (fit.fitted, fit.resid, fit.leverage)]
        fitted, resid, leverage = (on_host(v[:, target] if v.ndim > 1 else v) for v in picked)
        scale = on_host(rows.residual_scale()[place][:, target])
        if fit._e.units is not None:  # groups and windows share theirs
            scale = scale * on_host(fit._layout.full(fit._e.units))[place][..., target].max()
    counted = np.isfinite(resid)
    if not counted.any():
        raise InputError("There are no residuals to plot: the fit has no answer, or no rows.")
    with np.errstate(all="ignore"):
        standard = resid * scale / np.sqrt(1 - leverage)
    standard[leverage >= 1 - LEVERAGE_MARGIN] = np.nan
    return fit.targets[target], *(v[counted] for v in (fitted, resid, leverage, standard))


def _ranks(count: int) -> np.ndarray:
    """Ranks spread evenly, and ever more closely towards the extremes."""
    if count <= MOST_POINTS:
        return np.arange(count)
    tail = np.geomspace(1, count / 2, 600).astype(int) - 1
    return np.unique([*tail, *(count - 1 - tail), *np.linspace(0, count - 1, 400).astype(int)])


def _cells(values: np.ndarray, count: int) -> tuple[np.ndarray, tuple[float, float]]:
    low, high = float(values.min()), float(values.max())
    if high - low <= 1e-12 * abs(high):
        low, high = low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2
    return np.minimum(((values - low) * (count / (high - low))).astype(int), count - 1), (low, high)


def _cloud(panel: Any, x: np.ndarray, y: np.ndarray, trend: bool) -> None:
    finite = np.isfinite(y)
    x, y = x[finite], y[finite]
    if not len(x):
        return
    (across, x_range), (up, y_range) = _cells(x, CELLS), _cells(y, CELLS)
    if len(x) <= MOST_POINTS:
        panel.scatter(x, y, s=12, color=INK, alpha=0.6, linewidths=0)
    else:
        from matplotlib.colors import LinearSegmentedColormap, LogNorm

        cells = up * CELLS + across
        counts = np.bincount(cells, minlength=CELLS**2)
        panel.use_sticky_edges = False
        panel.imshow(
            np.ma.masked_less_equal(counts.reshape(CELLS, CELLS), SPARSE_CELL),
            extent=(*x_range, *y_range),
            origin="lower",
            aspect="auto",
            interpolation="nearest",
            cmap=LinearSegmentedColormap.from_list("density", ["#a9c8e2", INK, "#0b2238"]),
            norm=LogNorm(SPARSE_CELL, max(int(counts.max()), 2 * SPARSE_CELL)),
        )
        lone = counts[cells] <= SPARSE_CELL
        panel.scatter(x[lone], y[lone], s=5, color="#6fa0c9", linewidths=0)
    if trend:
        bins = min(TREND_BINS, max(2, len(x) // 30))
        own = across * bins // CELLS
        sizes = np.bincount(own)
        full = sizes >= min(20, int(sizes.max()))
        means = [np.bincount(own, values)[full] / sizes[full] for values in (x, y)]
        panel.plot(*means, color=LINE, linewidth=1.5)
