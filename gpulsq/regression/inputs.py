"""From the many ways of calling `fit` and `ridge_cv` to arrays and names."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from gpulsq.backend.devices import as_array
from gpulsq.backend.protocol import Array
from gpulsq.errors import InputError, InputTypeError, NonFiniteError, ShapeError
from gpulsq.inputs import frames
from gpulsq.inputs.columns import labels, numbers
from gpulsq.regression.arrays import real_array
from gpulsq.regression.estimates import Names, default_terms


class Inputs(NamedTuple):
    X: Array
    y: Array
    weights: Array | None
    clusters: tuple[Any, ...]
    groups: Any
    intercept: bool
    names: Names


class Reader:
    """Reads arguments that may name columns of `frame`, and notes the columns and indexes used."""

    def __init__(self, frame: Any, name: str) -> None:
        self.frame: Any = frame if frames.is_frame(frame) else None
        self.used: set[Any] = set()
        self.indexed: dict[str, Any] = {name: frame}

    def are_names(self, value: Any) -> bool:
        """Numbers are names only if the frame has them, and they are too few to be a column."""
        if not isinstance(value, list | tuple) or not value:
            return False
        if all(isinstance(name, str) for name in value):
            return True
        if self.frame is None or len(value) == len(self.frame):
            return False
        return all(map(self.is_name, value)) and len(set(value)) == len(value)

    def is_name(self, value: Any) -> bool:
        if self.frame is not None and isinstance(value, int) and not isinstance(value, bool):
            return value in self.frame.columns
        return isinstance(value, str)

    def unused(self) -> tuple[Any, ...]:
        return tuple(column for column in self.frame.columns if column not in self.used)

    def claim(self, columns: Any, name: str) -> None:
        if self.frame is None:
            raise InputTypeError(f"{name}={columns!r} names columns, but no data frame was given.")
        frames.require_columns(self.frame, columns, name)
        self.used.update(columns)

    def wrap(self, value: Any, name: str) -> Any:
        if self.is_name(value):
            self.claim([value], name)
            return self.frame.get_column(value)
        wrapped = self.indexed[name] = frames.wrap(value, name)
        return wrapped

    def numbers(self, value: Any, name: str) -> tuple[Array, tuple[Any, ...] | None]:
        """The array, and the names of its columns if they have any."""
        if self.are_names(value):
            self.claim(value, name)
            return frames.matrix(self.frame, value, name), tuple(value)
        wrapped = self.wrap(value, name)
        if wrapped is None:
            array, columns = real_array(value, name), None
        elif frames.is_frame(wrapped):
            array, columns = frames.matrix(wrapped, wrapped.columns, name), tuple(wrapped.columns)
        else:
            array = numbers(wrapped, name)
            columns = None if wrapped.name in (None, "") else (wrapped.name,)
        return array, columns

    def labels(self, value: Any, name: str) -> Any:
        wrapped = self.wrap(value, name)
        several = self.frame is not None and self.are_names(value) and len(value) < len(self.frame)
        if frames.is_frame(wrapped) or (several and set(value) <= set(self.frame.columns)):
            raise ShapeError(f"{name} must be one column of labels. Combine several into one.")
        return value if wrapped is None else labels(wrapped)

    def clusters(self, value: Any) -> tuple[Any, ...]:
        if value is None:
            return ()
        wrapped, ways = None if self.is_name(value) else self.wrap(value, "cluster"), [value]
        if wrapped is not None and frames.is_frame(wrapped):
            ways = [wrapped.get_column(column) for column in wrapped.columns]
        elif isinstance(value, list | tuple):
            columns = () if self.frame is None else self.frame.columns
            named = self.frame is not None and len(value) != len(self.frame)
            if value and all(
                (named or way in columns) if isinstance(way, str) else _is_sequence(way)
                for way in value
            ):
                ways = list(value)
        elif wrapped is None and getattr(value, "ndim", 1) == 2:
            array = as_array(value)
            ways = [array[:, way] for way in range(min(3, array.shape[1]))]
        if len(ways) not in (1, 2):
            raise ShapeError("cluster takes one label for each row, or two such columns.")
        names = ["cluster"] if len(ways) == 1 else ["cluster[0]", "cluster[1]"]
        return tuple(map(self.labels, ways, names))


def _is_sequence(value: Any) -> bool:
    """A tuple is one label, of several parts."""
    return hasattr(value, "__len__") and not isinstance(value, tuple | bytes)


def read_inputs(
    X: Any,
    y: Any,
    data: Any,
    weights: Any,
    cluster: Any,
    groups: Any,
    intercept: bool,
    groups_name: str = "groups",
    missing: str = "raise",
) -> Inputs:
    if data is None and cluster is None and groups is None:
        found = _plain_inputs(X, y, weights, intercept)
        if found is not None:
            return found
    is_formula = isinstance(X, str)
    if is_formula and (y is None) == (data is None):
        raise InputTypeError("A formula takes one data frame: fit('y ~ x', frame).")
    if y is None and not is_formula:
        raise InputTypeError("fit needs a target: fit(X, y), or fit('y ~ x', frame).")
    given, name = (y if is_formula and data is None else data), "data"
    if given is None:
        given, name = X, "X"
    frame = frames.wrap(given, name)
    if name == "data" and not frames.is_frame(frame):
        raise InputTypeError(f"The data must be a data frame, not {type(given).__name__}.")
    reader = Reader(frame, name)

    weights, weighed = (None, None) if weights is None else reader.numbers(weights, "weights")
    clusters, groups = reader.clusters(cluster), reader.labels(groups, groups_name)
    features: tuple[Any, ...] | None
    targets: tuple[Any, ...] | None
    if is_formula:
        design = _formulas().design(
            X, frame, intercept, reader.unused(), weights, missing == "drop"
        )
        X, features, y, targets, intercept, spec = design
        y = y[:, 0] if y.shape[1] == 1 else y
    else:
        (y, targets), spec = reader.numbers(y, "y"), None
        if name == "X" and reader.frame is not None:
            features = reader.unused()
            X = frames.matrix(frame, features, "X")
        else:
            X, features = reader.numbers(X, "X")
            X = X[:, None] if X.ndim == 1 else X
    frames.check_indexes(reader.indexed)
    if weighed and targets and weighed != targets and set(weighed) == set(targets):
        weights = weights[:, [weighed.index(target) for target in targets]]
    if X.ndim == 0:
        raise ShapeError("X is a single number, but must be (..., n, d).")

    library = None if frame is None else frames.library_of(frame)
    names = _names(X.shape[-1], intercept, features, targets, spec, library)
    return Inputs(X, y, weights, clusters, groups, intercept, names)


def _formulas() -> Any:
    frames.require("formulaic", "A formula", "it, or gpulsq's extra [formula]")
    from gpulsq.inputs import formula

    return formula


def _plain_inputs(X: Any, y: Any, weights: Any, intercept: bool) -> Inputs | None:
    """Without a `Reader`, where no argument needs one."""
    if not (weights is None or type(weights) is np.ndarray):
        return None
    if not ((target := frames.plain(y)) and (design := frames.plain(X)) and design.values.ndim > 1):
        return None
    (X, features, index), (y, targets, other) = design, target
    if not (index is None or other is None or index.equals(other)):
        return None
    library = None if index is None else "pandas"
    weights = None if weights is None else real_array(weights, "weights")
    names = _names(X.shape[-1], intercept, features, targets, None, library)
    return Inputs(X, y, weights, (), None, intercept, names)


def _names(
    columns: int, intercept: bool, features: Any, targets: Any, spec: Any, library: str | None
) -> Names:
    if features is None:
        terms = default_terms(columns + intercept, intercept)
    else:
        terms = named_terms(features, intercept)
    targets = None if targets is None else tuple(map(str, targets))
    return Names(terms, targets, None, features, spec, False, library)


def new_rows(X: Any, names: Names, columns: int) -> Array:
    """The rows to predict at, without any intercept. A frame's columns are matched by name."""
    wrapped, recipe = frames.wrap(X, "X"), names.formula
    is_series = wrapped is not None and not frames.is_frame(wrapped)
    if recipe is not None and is_series and _formulas().reads(recipe, wrapped.name):
        wrapped = wrapped.to_frame()
    if frames.is_frame(wrapped) and recipe is not None:
        return _formulas().new_rows(recipe, wrapped)
    if frames.is_frame(wrapped):
        features = wrapped.columns if names.features is None else names.features
        return frames.matrix(wrapped, features, "X")
    if isinstance(X, dict):
        raise InputTypeError("X is a dict. Pass a data frame, as in pandas.DataFrame(X).")
    X = real_array(X if wrapped is None else numbers(wrapped, "X"), "X")
    if X.ndim != 1 or columns != 1:
        return X
    if recipe is not None and not _formulas().reads(recipe, names.terms[-1]):
        raise InputTypeError(
            f"X may be values of {names.terms[-1]}, or of what that is made from. Pass a frame "
            "with the formula's columns or, for values of the term itself, X[:, None]."
        )
    return X[:, None]


@contextmanager
def errors_in_terms_of(names: Names) -> Iterator[None]:
    """The solver's messages speak of A and b, and number their columns."""
    try:
        yield
    except (NonFiniteError, ShapeError) as error:
        text = re.sub(
            r"\bsolve_(groups|rolling) takes", "A fit by groups or windows takes", str(error)
        )
        text = re.sub(r"\bA(?=\[| has| is| of)", "X", re.sub(r"\bb\b", "y", text))
        if at := re.match(r"([Xy])\[(\d+)(?:, (\d+))?\]", text):
            columns = names.features if at[1] == "X" else names.targets
            if columns is not None:
                text = f"{at[0]}, in the column {columns[int(at[3] or 0)]!r},{text[at.end() :]}"
        raise type(error)(text) from None


def named_terms(features: Any, intercept: bool) -> tuple[str, ...]:
    terms = ("intercept",) * intercept + tuple(map(str, features))
    if len(set(terms)) < len(terms):
        twice = next(term for term in terms if terms.count(term) > 1)
        raise InputError(
            f"Two terms would be named {twice!r}. Rename the column or, if it is the "
            "intercept's, pass intercept=False."
        )
    return terms
