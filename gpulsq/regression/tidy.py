"""A fit as a table, with a row for each term of each target of each problem."""

import importlib.util
from typing import TYPE_CHECKING, Any

import numpy as np

from gpulsq.errors import InputError
from gpulsq.inputs import frames
from gpulsq.regression.arrays import on_host

if TYPE_CHECKING:
    from gpulsq.regression.results import Fit


def leading_labels(fit: "Fit") -> dict[str, np.ndarray]:
    """For each leading axis, its name and the labels along it."""
    batch = fit._layout.axes[:-1]
    if fit.keys is not None:
        return {"group": on_host(fit.keys)}
    if fit._names.rolling:
        return {"row": np.arange(batch[0])}
    names = ["problem"] if len(batch) == 1 else [f"axis{axis}" for axis in range(len(batch))]
    return {name: np.arange(size) for name, size in zip(names, batch, strict=True)}


def tidy_columns(fit: "Fit", level: float) -> dict[str, np.ndarray]:
    labels = leading_labels(fit)
    labels |= {"target": np.array(fit.targets, object), "term": np.array(fit.terms, object)}
    shape = tuple(map(len, labels.values()))
    places = np.indices(shape, sparse=True)
    columns = {
        name: values[np.broadcast_to(place, shape).ravel()]
        for (name, values), place in zip(labels.items(), places, strict=True)
    }
    ends = on_host(fit.conf_int(level))
    statistics = {"coef": fit.coef, "stderr": fit.stderr, "t": fit.tvalues, "p": fit.pvalues}
    statistics |= {"lower": ends[..., 0], "upper": ends[..., 1], "estimable": fit.estimable}
    for name, values in statistics.items():
        values = on_host(values)
        values = values[..., None] if values.ndim < len(shape) else values
        columns[name] = np.broadcast_to(values.swapaxes(-1, -2), shape).flatten()
    return columns


def tidy_frame(columns: dict[str, np.ndarray], library: str | None) -> Any:
    if library is None:
        library = "polars" if importlib.util.find_spec("pandas") is None else "pandas"
    if library not in ("pandas", "polars"):
        raise InputError(f"library={library!r} is not known. Use 'pandas' or 'polars'.")
    module = frames.require(library, "to_frame(), unlike to_dict(),", library)
    return module.DataFrame(
        {
            name: values.tolist() if values.dtype == object else values
            for name, values in columns.items()
        }
    )
