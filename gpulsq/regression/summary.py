"""The table that people read, as text and as HTML."""

import html
import math
import textwrap
import unicodedata
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpulsq.errors import InputError
from gpulsq.regression import distributions
from gpulsq.regression.arrays import on_host
from gpulsq.regression.tidy import leading_labels

if TYPE_CHECKING:
    from gpulsq.regression.results import Fit

LINE_WIDTH = 88
_SCALARS = (
    *("ok", "nobs", "rank", "n_clusters", "df_resid", "df_model", "sigma", "r2", "r2_adj"),
    *("fvalue", "f_pvalue", "loglik", "aic", "bic"),
)


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]
    facts: list[str]


@dataclass(frozen=True, repr=False)
class Summary:
    """Print it, or leave it as the value of a notebook's cell."""

    tables: list[Table]
    footer: str = ""

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [*map(_text, self.tables), self.footer]))

    def _repr_html_(self) -> str:
        body = "".join(map(_html, self.tables)) + _tag("p", self.footer) * bool(self.footer)
        # These classes stop MathJax from reading dollar signs in names as formulas.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    return len(text) + wide - sum(unicodedata.combining(letter) > 0 for letter in text)


def _text(table: Table) -> str:
    grid = [table.header, *table.rows]
    widths = [max(map(_width, column)) for column in zip(*grid, strict=True)]
    lines = []
    for row in grid:
        pads = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [pad + cell for pad, cell in zip(pads[1:], row[1:], strict=True)]
        lines.append("  ".join([row[0] + pads[0], *cells]).rstrip())
    rule = "-" * _width(lines[0])
    facts = [textwrap.fill(fact, LINE_WIDTH) for fact in table.facts]
    return "\n".join([table.title, rule, lines[0], rule, *lines[1:], rule, *facts])


def _tag(name: str, text: str, attributes: str = "") -> str:
    return f"<{name}{attributes}>{html.escape(text)}</{name}>"


def _html(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        first = _tag("th", cells[0], ' style="text-align:left"')
        return f"<tr>{first}{''.join(_tag(tag, cell) for cell in cells[1:])}</tr>"

    head, body = row(table.header, "th"), "".join(row(cells, "td") for cells in table.rows)
    return (
        f"<p>{_tag('b', table.title)}</p><table><thead>{head}</thead><tbody>{body}</tbody></table>"
        f"<p>{'<br>'.join(map(html.escape, table.facts))}</p>"
    )


def printable(name: Any) -> str:
    """Control characters in a name must not reach a terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(name))


def _number(value: float, form: str = ".6g") -> str:
    return "-" if math.isnan(value) else format(value, form)


def _p(value: float) -> str:
    return "<1e-16" if value < 1e-16 else _number(value, ".4f" if value >= 1e-3 else ".1e")


def summarise(fit: "Fit", level: float, max_fits: int) -> Summary:
    if not isinstance(max_fits, int | np.integer) or max_fits < 1:
        raise InputError(f"max_fits={max_fits!r} must be a whole number, and at least 1.")
    axes, labels = fit._layout.axes, leading_labels(fit)
    count, rolling = math.prod(axes), fit._names.rolling
    # The first windows are too short to have an answer.
    first = max(0, count - max_fits) if rolling else 0
    shown = range(first, min(count, first + max_fits))
    places = [tuple(map(int, np.unravel_index(flat, axes))) for flat in shown]
    tables = []
    for place in places:
        where = [f"{name} {labels[name][at]}" for name, at in zip(labels, place, strict=False)]
        title = ", ".join([f"Least squares for {fit.targets[place[-1]]}", *where])
        tables.append(_table(fit, place, printable(title), level))
    footer = (
        f"These are the {'last' if rolling else 'first'} {len(places):,} of {count:,} fits. "
        "Use to_frame() for all, or summary(max_fits=...)."
    )
    return Summary(tables, footer * (count > len(places)))


def _table(fit: "Fit", place: tuple[int, ...], title: str, level: float) -> Table:
    """Only this fit's p-values are computed, however many targets there are."""
    *batch, target = place

    def pick(values: Any, inner: int) -> Any:
        with fit._backend.session():
            values = values[tuple(batch)]
            return on_host(values[..., target] if values.ndim > inner else values)

    found = {name: getattr(fit, name) for name in _SCALARS}
    s = {name: pick(values, 0).item() for name, values in found.items() if values is not None}
    by_term = (fit.coef, fit.stderr, fit.tvalues, fit.estimable)
    coef, stderr, t, estimable = (pick(values, 1) for values in by_term)
    df = np.array([s["n_clusters"] - 1 if "n_clusters" in s else s["df_resid"]], float)
    with np.errstate(all="ignore"):
        t, df_t = t.astype(float), df if fit.use_t else None
        p = distributions.two_sided(t[None, :, None], df_t)[0, :, 0]
        margin = np.ravel(distributions.critical_value(level, df_t)) * stderr
    notes, rows = _notes(fit, s), []
    for j, term in enumerate(fit.terms):
        mark = ""
        if s["ok"] and not estimable[j]:
            mark = " (a)"
            notes[mark] = (
                "(a) Not estimable: other terms can stand in for it. Its coefficient is the one "
                "of least norm among many that fit equally well."
            )
        elif math.isnan(stderr[j]) and not math.isnan(s["sigma"]) and df[0] > 0:
            mark = " (b)"
            notes[mark] = "(b) No standard error: " + (
                "the clustered variance is zero or negative."
                if fit.cov_type == "cluster"
                else "it rests on a row of leverage one, or on rows that are fitted exactly."
            )
        elif math.isnan(t[j]) and not math.isnan(stderr[j]):
            mark = " (c)"
            notes[mark] = "(c) No test: the fit is exact, and this term is zero but for rounding."
        ends = [_number(coef[j] + sign * margin[j]) for sign in (-1, 1)]
        numbers = [_number(coef[j]), _number(stderr[j]), _number(t[j], ".4g"), _p(p[j])]
        rows.append([printable(term) + mark, *numbers, *ends])
    letter, tail = "t" if fit.use_t else "z", 50 * (1 - level)
    header = ["term", "coef", "std err", letter, "p", f"{tail:.4g}%", f"{100 - tail:.6g}%"]
    return Table(title, header, rows, _facts(fit, s, df[0]) + list(notes.values()))


def _facts(fit: "Fit", s: dict[str, Any], df: float) -> list[str]:
    covariance = f"clustered ({s['n_clusters']:,} clusters)" if "n_clusters" in s else fit.cov_type
    degrees = f"{s['df_model']:.6g} and {max(df, 0):,.10g}"
    return [
        f"Rows: {s['nobs']:,}   Rank: {s['rank']}   Covariance: {covariance}",
        f"Residual std: {_number(s['sigma'])} on {round(s['df_resid'], 2):,} degrees of freedom",
        f"R2: {_number(s['r2'], '.4f')}   Adjusted R2: {_number(s['r2_adj'], '.4f')}   "
        f"F: {_number(s['fvalue'], '.5g')} on {degrees}, p: {_p(s['f_pvalue'])}",
        f"Log-likelihood: {_number(s['loglik'], '.2f')}   AIC: {_number(s['aic'], '.2f')}   "
        f"BIC: {_number(s['bic'], '.2f')}",
    ]


def _notes(fit: "Fit", s: dict[str, Any]) -> dict[str, str]:
    notes = {}
    if not s["ok"]:
        notes["ok"] = "There is no answer: too few rows, or values that are not finite."
    elif math.isnan(s["sigma"]):
        notes["df"] = "No residual degrees of freedom are left, so the noise cannot be estimated."
    elif s.get("n_clusters", 2) < 2:
        notes["clusters"] = "A single cluster gives no standard errors."
    if fit._e.ridge:
        notes["ridge"] = (
            f"Ridge {fit._e.ridge:g}: errors, tests and intervals describe the shrunken "
            "coefficients, and leave out their bias."
        )
    return notes
