"""From the many ways of calling `fit` to arrays and names."""

from typing import Any, NamedTuple

import numpy as np

from gpulsq.backend.devices import as_array
from gpulsq.backend.protocol import Array
from gpulsq.errors import InputError, InputTypeError, ShapeError
from gpulsq.problem import numeric_array
from gpulsq.regression import formula, frames
from gpulsq.regression.estimates import Names
from gpulsq.regression.summaries import default_terms


class Inputs(NamedTuple):
    X: Array
    y: Array
    weights: Array | None
    clusters: tuple[Any, ...]
    groups: Any
    intercept: bool
    names: Names


def _are_names(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(v, str) for v in value or [None])


class _Reader:
    """Reads arguments that may name columns of `frame`, and notes the columns and indexes used."""

    def __init__(self, frame: Any, name: str) -> None:
        self.frame = frame
        self.used: set[Any] = set()
        self.indexed: dict[str, Any] = {name: frame}

    def claim(self, columns: Any, name: str) -> None:
        if self.frame is None:
            raise InputTypeError(f"{name}={columns!r} names columns, but no data frame was given.")
        frames.require_columns(self.frame, columns, name)
        self.used.update(columns)

    def wrap(self, value: Any, name: str) -> Any:
        if isinstance(value, str):
            self.claim([value], name)
            return self.frame.get_column(value)
        wrapped = self.indexed[name] = frames.wrap(value, name)
        return wrapped

    def numbers(self, value: Any, name: str) -> tuple[Array, tuple[Any, ...] | None]:
        """The array, and the names of its columns if they have any."""
        if _are_names(value):
            self.claim(value, name)
            return frames.matrix(self.frame, value, name), tuple(value)
        wrapped = self.wrap(value, name)
        if wrapped is None:
            array, columns = numeric_array(value, name), None
        elif frames.is_frame(wrapped):
            array, columns = frames.matrix(wrapped, wrapped.columns, name), tuple(wrapped.columns)
        else:
            array = frames.vector(wrapped, name)
            columns = None if wrapped.name in (None, "") else (wrapped.name,)
        if array.dtype.kind == "c":
            raise InputTypeError(
                f"{name} is complex, and the statistics of fit are those of real data. Use "
                "gpulsq.solve for the coefficients."
            )
        return array, columns

    def labels(self, value: Any, name: str) -> Any:
        wrapped = self.wrap(value, name)
        if frames.is_frame(wrapped):
            raise ShapeError(f"{name} must be one column of labels, not a frame.")
        return value if wrapped is None else frames.labels(wrapped, name)

    def clusters(self, value: Any) -> tuple[Any, ...]:
        if value is None:
            return ()
        wrapped, ways = None if isinstance(value, str) else self.wrap(value, "cluster"), [value]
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
    X: Any, y: Any, data: Any, weights: Any, cluster: Any, groups: Any, intercept: bool
) -> Inputs:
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
    reader = _Reader(frame if frames.is_frame(frame) else None, name)

    weights = None if weights is None else reader.numbers(weights, "weights")[0]
    clusters, groups = reader.clusters(cluster), reader.labels(groups, "groups")
    features: tuple[Any, ...] | None
    targets: tuple[Any, ...] | None
    if is_formula:
        right, left = formula.designs(X, frame, intercept)
        X, features, intercept, spec = right
        targets = tuple(name for target in left for name in target.names)
        y = np.hstack([target.values for target in left])
        y = y[:, 0] if len(targets) == 1 else y
    else:
        (y, targets), spec = reader.numbers(y, "y"), None
        if name == "X" and reader.frame is not None:
            features = tuple(column for column in frame.columns if column not in reader.used)
            X = frames.matrix(frame, features, "X")
        else:
            X, features = reader.numbers(X, "X")
            X = X[:, None] if X.ndim == 1 else X
    frames.check_indexes(reader.indexed)
    if X.ndim == 0:
        raise ShapeError("X is a single number, but must be (..., n, d).")

    terms = default_terms(X.shape[-1] + intercept, intercept)
    if features is not None:
        terms = terms[:intercept] + tuple(map(str, features))
        if len(set(terms)) < len(terms):
            twice = next(term for term in terms if terms.count(term) > 1)
            raise InputError(
                f"Two terms would be named {twice!r}. Rename the column or, if it is the "
                "intercept's, pass intercept=False."
            )
    library = None if frame is None else frames.library_of(frame)
    targets = None if targets is None else tuple(map(str, targets))
    names = Names(terms, targets, features=features, formula=spec, library=library)
    return Inputs(X, y, weights, clusters, groups, intercept, names)
