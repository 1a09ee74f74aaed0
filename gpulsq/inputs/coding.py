"""From the values of factors to the columns of a design, by formulaic's rules for contrasts."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.parser.types import Factor, Term

from gpulsq.errors import InputError, InputTypeError
from gpulsq.inputs.factors import Values
from gpulsq.inputs.table import unseen_levels
from gpulsq.operand import cut

# formulaic holds several copies of what it builds, so it gets this many numbers at a time.
BLOCK_NUMBERS = 1 << 24
# Up to this many numbers, a second call of formulaic costs more than it can save.
SMALL_DESIGN = 1 << 16


def with_levels_that_occur(values: Values, rows: np.ndarray) -> Values:
    """A level without rows, as the reference, would leave no term estimable."""
    if not values.coded:
        return values
    used = np.bincount(values.data.codes[rows], minlength=len(values.data.categories)) > 0
    return values if used.all() else _recoded(values, values.data.categories[used])


def _recoded(values: Values, levels: Any) -> Values:
    """A row of another level becomes a gap."""
    places = np.append(pd.Index(levels).get_indexer(values.data.categories), -1)
    data = pd.Categorical.from_codes(places[values.data.codes], levels)
    return values._replace(data=data, gaps=values.gaps | data.isna())


def as_in_fit(name: str, values: Values, spec: Any, strict: bool) -> Values:
    """With the fit's levels. If `strict`, another level is an error, and else a gap."""
    kind, state = spec.encoder_state.get(name, (None, {}))
    if kind is not None and kind.value == "numerical" and values.coded:
        raise InputTypeError(f"{name} holds categories or text, but in the fit it held numbers.")
    if "categories" not in state:
        return values
    if not values.coded:
        values = values._replace(data=pd.Categorical(values.data))
    found = _recoded(values, pd.Index(state["categories"], tupleize_cols=False))
    if strict and (unseen := found.gaps & ~values.gaps).any():
        raise unseen_levels(name, pd.Series(values.data[unseen]))
    return found


def learn(terms: Sequence[Any], values: Mapping[str, Values], rows: Any) -> tuple[np.ndarray, Any]:
    """The columns at some complete rows, and formulaic's spec for coding others likewise."""
    spec = formulaic.ModelSpec(formula=_looked_up(terms), output="numpy", na_action="ignore")
    found = _matrix(spec, values, rows)
    return np.asarray(found, float)[:, has_intercept(found.model_spec) :], found.model_spec


def is_one_column(term: Any, values: Mapping[str, Values]) -> bool:
    """Whether a term is a factor's numbers as they are, and so needs no coding."""
    own = values.get(term.factors[0].expr)
    return len(term.factors) == 1 and own is not None and not own.coded and not own.fields


def _looked_up(terms: Sequence[Any]) -> Any:
    """The same terms, for factors that are evaluated already and known by their text."""

    def looked_up(factor: Any) -> Any:
        return factor if factor.eval_method.value == "literal" else Factor(factor.expr)

    return formulaic.SimpleFormula(
        [Term(map(looked_up, term.factors)) for term in terms], _ordering="none"
    )


def has_intercept(spec: Any) -> bool:
    return any(str(term) == "1" for term in spec.formula)


def design(spec: Any, values: Mapping[str, Values], count: int) -> np.ndarray:
    """Without any intercept. A gap is NaN in the terms at fault, so that an error names those."""
    first, terms = has_intercept(spec), list(spec.formula)
    if terms[first:] and all(is_one_column(term, values) for term in terms[first:]):
        return np.array([values[term.factors[0].expr].column for term in terms[first:]]).T
    gaps = any_gap(values, count)
    found = np.zeros((count, len(spec.column_names) - first))
    if not found.size:
        return found
    ready = spec.update(formula=_looked_up(spec.formula), na_action="ignore")
    complete = np.flatnonzero(~gaps)
    for run in cut(len(complete), BLOCK_NUMBERS // found.shape[1]) if len(complete) else ():
        rows = complete[run] if len(complete) < count else run
        found[rows] = np.asarray(_matrix(ready, values, rows))[:, first:]
    if len(complete) < count:
        for term, columns in spec.term_indices.items():
            own = {f.expr: values[f.expr] for f in term.factors if f.expr in values}
            found[np.ix_(any_gap(own, count), np.array(columns, int) - first)] = np.nan
        # A category of one level has no column of its own.
        found[np.flatnonzero(gaps)[~np.isnan(found[gaps]).any(axis=1)]] = np.nan
    return found


def any_gap(values: Mapping[str, Values], count: int) -> np.ndarray:
    gaps = np.zeros(count, bool)
    for some in values.values():
        gaps |= some.gaps
    return gaps


def _matrix(spec: Any, values: Mapping[str, Values], rows: Any) -> Any:
    names = {factor.expr for term in spec.formula for factor in term.factors} & values.keys()
    context = {name: _for_formulaic(values[name].at(rows)) for name in names}
    count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            # It would code such a level as the reference.
            warnings.simplefilter("error", formulaic.errors.DataMismatchWarning)
            return spec.get_model_matrix(pd.DataFrame(index=pd.RangeIndex(count)), context)
    except formulaic.errors.DataMismatchWarning as error:
        raise InputError(str(error).split("They")[0]) from None
    except (formulaic.errors.FormulaicError, TypeError, ValueError) as error:
        raise InputError(f"The formula does not suit the frame: {error}") from error


def _for_formulaic(values: Values) -> Any:
    data = pd.Series(values.data) if values.coded else values.data
    if values.fields:
        data = dict(zip(values.fields, data.T, strict=True))
    return data if values.metadata is None else FactorValues(data, values.metadata)
