"""A fit as JSON, and its table of coefficients as a CSV or Parquet file."""

import csv
import json
import math
from pathlib import Path
from typing import Any

import numpy as np

from gpulsq.cli.notation import looks_numeric
from gpulsq.regression.results import Fit

BY_TERM = ("coef", "stderr", "tvalues", "pvalues")
BY_FIT = ("nobs", "rank", "df_resid", "rss", "sigma", "r2", "r2_adj", "fvalue", "f_pvalue")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def as_json(fit: Fit) -> str:
    """{target: statistics}, or {target: {"groups": {label: statistics}}}. NaN becomes null."""
    groups, d, k = 1 if fit.keys is None else len(fit.keys), len(fit.terms), len(fit.targets)
    by_term = {name: getattr(fit, name) for name in BY_TERM}
    by_term["ci_lower"], by_term["ci_upper"] = np.moveaxis(fit.conf_int(), -1, 0)
    by_term = {name: values.reshape(groups, d, k) for name, values in by_term.items()}
    by_fit = {
        name: np.broadcast_to(np.reshape(values, (groups, -1)), (groups, k))
        for name in (*BY_FIT, "n_clusters")
        if (values := getattr(fit, name)) is not None
    }

    def statistics(group: int, target: int) -> dict[str, Any]:
        found: dict[str, Any] = {
            name: dict(zip(fit.terms, map(_plain, values[group, :, target].tolist()), strict=True))
            for name, values in by_term.items()
        }
        found |= {name: _plain(values[group, target].item()) for name, values in by_fit.items()}
        return found | {"cov_type": fit.cov_type}

    def entry(target: int) -> dict[str, Any]:
        if fit.keys is None:
            return statistics(0, target)
        return {"groups": {str(key): statistics(at, target) for at, key in enumerate(fit.keys)}}

    entries = {name: entry(target) for target, name in enumerate(fit.targets)}
    return json.dumps(entries, indent=2, allow_nan=False)


def write_table(fit: Fit, path: Path) -> None:
    if path.suffix == ".parquet":
        from gpulsq.cli import parquet

        parquet.write(fit.to_dict(), path)
        return
    columns = {name: values.tolist() for name, values in fit.to_dict().items()}
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows(map(_inert, row) for row in zip(*columns.values(), strict=True))


def _plain(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _inert(cell: Any) -> Any:
    """A cell that a spreadsheet will not take for a formula."""
    if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) and not looks_numeric(cell):
        return f"'{cell}"
    return "" if isinstance(cell, float) and math.isnan(cell) else cell
