"""Designs from formulas, through formulaic, with a row for every row of the frame."""

import functools
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpulsq.errors import InputError, InputTypeError
from gpulsq.regression import frames

# A comparison turns a NaN into False, which would pass for data, unless the term sees to nulls.
COMPARES = re.compile(r"[<>]|[=!]=|\.(isin|between)\(")
HANDLES_NULLS = re.compile(r"\b(fillna|[bf]fill|nan_to_num|(is|not)(na|nan|null|finite))\(")


class Design(NamedTuple):
    values: np.ndarray  # without the intercept's column; a row that has a null holds a NaN
    names: tuple[str, ...]
    intercept: bool
    spec: Any  # repeats the coding and transforms on new rows


def _formulaic() -> Any:
    return frames.require("formulaic", "A formula", "it, or gpulsq's extra [formula]")


def designs(
    text: str, frame: Any, intercept: bool, spare: Sequence[Any]
) -> tuple[Design, list[Design]]:
    """The right side, and each target. Evaluated apart, a gap in one leaves the others whole.

    A dot stands for the `spare` columns that are not targets.
    """
    formulaic = _formulaic()
    try:
        available = {"__formulaic_variables_available__": list(map(str, spare))}
        parsed = formulaic.Formula(text, _context=available)
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        raise InputError(f"The formula {text!r} cannot be read: {error}") from error
    left, right = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
    if not all(isinstance(side, formulaic.SimpleFormula) for side in (left, right)) or not left:
        raise InputError(f"The formula {text!r} must have the form 'y ~ x + z'.")
    assert right is not None
    terms = [term for term in right if intercept or str(term) != "1"]
    targets = [evaluate(formulaic.Formula([term]), frame) for term in left]
    for term, target in zip(left, targets, strict=True):
        if any(kind.value == "categorical" for kind, _ in target.spec.encoder_state.values()):
            raise InputError(f"The target {str(term)!r} holds categories or text, not numbers.")
    design = evaluate(formulaic.Formula(terms), frame)
    if len(frame) and np.isnan(design.values[0]).any() and np.isnan(design.values).any(1).all():
        raise InputError(
            f"No row has a value for every term of {text!r}. One null is enough to spoil a "
            "statistic of a whole column, such as np.mean; use np.nanmean."
        )
    return design, targets


def evaluate(recipe: Any, frame: Any) -> Design:
    """From a formula, or from the `spec` of an earlier design."""
    formulaic = _formulaic()
    is_spec = isinstance(recipe, formulaic.ModelSpec)
    terms = recipe.formula if is_spec else recipe
    factors = [factor for term in terms for factor in term.factors]
    table = _table(frame, factors)
    dropped = _compared_nulls(table, factors)
    options = {} if is_spec else {"output": "numpy"}
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            # It would code a category that the fit never saw as the reference category.
            warnings.simplefilter("error", formulaic.errors.DataMismatchWarning)
            found = recipe.get_model_matrix(table, _transforms(), drop_rows=dropped, **options)
    except formulaic.errors.DataMismatchWarning as error:
        raise InputError(
            f"The frame has categories that the fit did not see. {str(error).split('They')[0]}"
        ) from None
    except (formulaic.errors.FormulaicError, TypeError, ValueError) as error:
        raise InputError(f"The formula does not suit the frame: {error}") from error
    spec = found.model_spec
    intercept = any(str(term) == "1" for term in spec.formula)
    values = np.asarray(found, dtype=float)
    if dropped:
        values = _with_gaps(values, dropped, spec, table, intercept)
    return Design(values[:, intercept:], tuple(spec.column_names[intercept:]), intercept, spec)


def _table(frame: Any, factors: Sequence[Any]) -> Any:
    """The columns that the factors may read, in pandas, which formulaic requires anyway.

    Its route for other frames codes booleans and categories otherwise, so that a fit would depend
    on the library. The index is dropped because formulaic drops rows by their labels.
    """
    import pandas as pd

    text = " ".join(factor.expr for factor in factors)
    columns = {
        str(name): _column(frame.get_column(name)) for name in frame.columns if str(name) in text
    }
    for name in {factor.expr for factor in factors} & columns.keys():
        if columns[name].dtype.kind in "mM":
            raise InputTypeError(
                f"The column {name!r} holds dates or durations. Convert it to numbers or, for one "
                f"term for each value, write C({name})."
            )
    return pd.DataFrame(columns, index=pd.RangeIndex(len(frame)), copy=False)


def _column(series: Any) -> Any:
    import narwhals as nw
    import pandas as pd

    if series.implementation.is_pandas():
        column = series.to_native().reset_index(drop=True)
    elif series.dtype == nw.Enum:
        column = pd.Series(pd.Categorical(series.to_numpy(), series.dtype.categories))
    elif series.dtype == nw.Decimal or (series.dtype == nw.Boolean and series.null_count()):
        column = pd.Series(frames.vector(series, "data"))
    else:
        column = pd.Series(series.to_numpy(), copy=False)
    # A level without rows, as the reference, would leave no term estimable.
    return column.cat.remove_unused_categories() if column.dtype == "category" else column


def _compared_nulls(table: Any, factors: Sequence[Any]) -> set[int]:
    compared = [
        variable.root
        for factor in factors
        if COMPARES.search(factor.expr) and not HANDLES_NULLS.search(factor.expr)
        for variable in factor.required_variables
        if variable.root in table
    ]
    return set(np.flatnonzero(table[compared].isna().any(axis=1)).tolist()) if compared else set()


@functools.cache
def _transforms() -> dict[str, Any]:
    """formulaic's own take their mean over all rows, so that one NaN would spoil every row."""
    from formulaic.transforms import TRANSFORMS, stateful_transform

    def past_gaps(transform: Any) -> Any:
        @stateful_transform
        def apply(data: Any, *arguments: Any, _state: Any = None, **keywords: Any) -> Any:
            data = np.asarray(data, dtype=float)
            if not _state:
                complete = np.isfinite(data).all(axis=tuple(range(1, data.ndim)))
                transform(data[complete], *arguments, _state=_state, **keywords)
            return transform(data, *arguments, _state=_state, **keywords)

        return apply

    return {name: past_gaps(TRANSFORMS[name]) for name in ("center", "scale", "standardize")}


def _with_gaps(values: Any, dropped: set[int], spec: Any, table: Any, first: int) -> np.ndarray:
    """All the rows again, with NaN in the terms at fault, so that an error names one of those."""
    gone = np.zeros(len(table), bool)
    gone[list(dropped)] = True
    gaps = np.zeros((len(dropped), values.shape[1]))
    for variable, columns in spec.variable_indices.items():
        if variable.root in table:
            gaps[np.ix_(table[variable.root].isna().to_numpy()[gone], columns)] = np.nan
    computed = [
        column
        for term, columns in spec.term_indices.items()
        if any(f.eval_method.value == "python" and f.expr[:2] != "C(" for f in term.factors)
        for column in columns
    ]
    suspects = np.array(computed or range(first, gaps.shape[1]), int)
    gaps[np.ix_(~np.isnan(gaps).any(axis=1), suspects)] = np.nan
    whole = np.empty((len(table), values.shape[1]))
    whole[~gone], whole[gone] = values, gaps
    return whole
