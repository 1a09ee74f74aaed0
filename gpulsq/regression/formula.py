"""Designs from formulas, through formulaic, with a row for every row of the frame."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from gpulsq.errors import InputError
from gpulsq.regression import frames


class Design(NamedTuple):
    values: np.ndarray  # without the intercept's column; NaN in the rows that have a null
    names: tuple[str, ...]
    intercept: bool
    spec: Any  # repeats the coding and transforms on new rows


def _formulaic() -> Any:
    return frames.require("formulaic", "A formula", "'gpulsq[formula]'")


def designs(text: str, frame: Any, intercept: bool) -> tuple[Design, list[Design]]:
    """The right side, and each target. Evaluated apart, a gap in one leaves the others whole."""
    formulaic = _formulaic()
    try:
        parsed = formulaic.Formula(text)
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
    return evaluate(formulaic.Formula(terms), frame), targets


def evaluate(recipe: Any, frame: Any) -> Design:
    """From a formula, or from the `spec` of an earlier design."""
    formulaic, native = _formulaic(), frame.to_native()
    if frame.implementation.is_pandas():
        native = native.reset_index(drop=True)  # formulaic drops rows by their labels
    options = {} if isinstance(recipe, formulaic.ModelSpec) else {"output": "numpy"}
    dropped: set[int] = set()
    try:
        with warnings.catch_warnings():
            # It would code a category that the fit never saw as the reference category.
            warnings.simplefilter("error", formulaic.errors.DataMismatchWarning)
            found = recipe.get_model_matrix(native, context={}, drop_rows=dropped, **options)
    except formulaic.errors.DataMismatchWarning as error:
        raise InputError(
            f"The frame has categories that the fit did not see. {str(error).split('They')[0]}"
        ) from None
    except formulaic.errors.FormulaicError as error:
        raise InputError(f"The formula does not suit the frame: {error}") from error
    spec = found.model_spec
    intercept = any(str(term) == "1" for term in spec.formula)
    values = np.asarray(found, dtype=float)[:, intercept:]
    if dropped:
        kept = np.ones(len(frame), bool)
        kept[list(dropped)] = False
        whole = np.full((len(frame), values.shape[1]), np.nan)
        whole[kept] = values
        values = whole
    return Design(values, tuple(spec.column_names[intercept:]), intercept, spec)
