"""Designs from formulas, with a row for every row of the frame.

Levels, and what transforms such as `center` learn, come from the rows that count alone.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, reduce
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from gpulsq.errors import GpulsqError, InputError
from gpulsq.inputs import coding, table, terms
from gpulsq.inputs.expression import Expression
from gpulsq.inputs.factors import Factor, Reach, Values
from gpulsq.inputs.scope import Variables, callers_variables


class Recipe(NamedTuple):
    """What builds a fit's design from new rows. Pickles of fits hold it."""

    spec: Any  # formulaic's, with the levels and contrasts
    terms: Sequence[Any]
    state: dict[str, Any]  # of the transforms
    columns: Mapping[str, table.Held]
    variables: Mapping[str, Any]
    # The factors that depend on other rows, each with a digest of the columns that it repeats on.
    bound: Mapping[str, bytes | None]


class Design(NamedTuple):
    X: np.ndarray  # without the intercept's column; a row that has a gap holds a NaN
    features: tuple[str, ...]
    Y: np.ndarray
    targets: tuple[str, ...]
    intercept: bool
    recipe: Recipe


class _Learner:
    """A factor, and its values on the rows that are thought to count."""

    def __init__(self, factor: Factor, rows: np.ndarray, count: int) -> None:
        self.factor, self.count = factor, count
        self.values: Values
        self._learn(rows)
        self.reach = factor.reach(rows, self.values, self.state)
        if self.reach is not Reach.ROW:
            factor.by_row = False
            self._learn(rows)
        self.whole: Values | None = self.values if len(rows) == count else None
        if self.reach is Reach.NEIGHBOURS and self.whole is None:
            # A row that does not count is still the row before the next.
            self._learn(np.arange(count))
            self.whole, self.values = self.values, self.values.at(rows)

    def _learn(self, rows: np.ndarray) -> None:
        self.state: dict[str, Any] = {}
        self.values = self.factor.evaluate(
            self.count if len(rows) == self.count else rows, self.state
        )

    @property
    def learns(self) -> bool:
        return self.reach is Reach.COLUMN or (self.reach is Reach.ROW and any(self.state.values()))

    def sure_gaps(self, rows: np.ndarray) -> np.ndarray:
        """Those that do not depend on which other rows count."""
        return self.values.gaps & self.factor.nulls(rows) if self.learns else self.values.gaps

    def narrow(self, rows: np.ndarray, kept: np.ndarray) -> None:
        # A null changes the type, and so the names, of levels such as those of C(day.dt.month).
        may_rename = self.factor.by_row and self.values.coded and self.values.gaps.any()
        if self.learns or may_rename:
            self._learn(rows[kept])
            self.whole = None
        else:
            self.values = self.values.at(kept)

    def elsewhere(self, rows: np.ndarray) -> Values:
        """Of rows that do not count, which may hold anything."""
        if self.whole is not None:
            return self.whole.at(rows)
        try:
            if self.reach is Reach.ROW:
                return self.factor.evaluate(rows, self.state)
        except GpulsqError:
            pass
        return self.values.at(np.zeros(len(rows), int))._replace(gaps=np.ones(len(rows), bool))

    def digest(self) -> bytes | None:
        repeatable = self.whole is not None and self.factor.table
        return table.digest(self.factor.table) if repeatable else None


class _Rows:
    """The positions of the rows that count, and of the others."""

    def __init__(self, rows: np.ndarray, count: int, drop: bool) -> None:
        self.rows, self.drop = rows, drop
        absent = np.ones(count, bool)
        absent[rows if len(rows) < count else slice(None)] = False
        self.others = np.flatnonzero(absent)

    @cached_property
    def _places(self) -> np.ndarray:
        return np.argsort(np.concatenate([self.rows, self.others]), kind="stable")

    def joined(self, counted: Values, others: Values) -> Values:
        """In the frame's order."""
        return counted.followed_by(others).at(self._places)


def design(
    text: str, frame: Any, intercept: bool, spare: Sequence[Any], weights: Any, drop: bool
) -> Design:
    """A dot stands for the `spare` columns. With `drop`, a row with a gap does not count."""
    left, right = terms.parse(text, spare, intercept)
    count, factors = len(frame), _bind([*left, *right], frame)
    weighed = _weighed(weights, count, len(left))
    # Where no row counts, all of them name the terms of a fit that has no answer.
    rows = np.flatnonzero(weighed.any(axis=1) if weighed.any() else np.ones(count, bool))
    learners = {factor.text: _Learner(factor, rows, count) for factor in factors}

    def complete(side: Sequence[Any]) -> np.ndarray:
        gaps = [learners[name].sure_gaps(rows) for name in _names(side)]
        return ~reduce(np.logical_or, gaps, np.zeros(len(rows), bool))

    kept = complete(right)
    if drop and kept.any():
        targets = weighed[rows] & np.transpose([complete([term]) for term in left])
        with_target = kept & targets.any(axis=1)
        kept = with_target if with_target.any() else kept
        if not kept.all():
            for learner in learners.values():
                learner.narrow(rows, kept)
            rows = rows[kept]
    if count and coding.any_gap({n: learners[n].values for n in _names(right)}, len(rows)).all():
        raise InputError(
            f"No row has a value for every term of {text!r}. One null or infinity is enough to "
            "spoil a statistic of a whole column; remove it, or use np.nanmean for np.mean."
        )

    counted = _Rows(rows, count, drop)
    Y, names = zip(*(_target(term, learners, counted) for term in left), strict=True)
    X, spec = _columns(right, learners, counted)
    intercept = coding.has_intercept(spec)
    features, recipe = spec.column_names[intercept:], _recipe(spec, right, learners)
    return Design(X, tuple(features), np.hstack(Y), tuple(chain(*names)), intercept, recipe)


def _bind(every: Sequence[Any], frame: Any) -> list[Factor]:
    """The factors of these terms, with the columns and the caller's variables that they name."""
    expressions = _expressions(every)
    columns = table.read(frame, {name for own in expressions for name in own.values}, {})
    code = [own for own in expressions if not own.is_name]
    free = {name for own in code for name in (own.values - columns.keys()) | own.functions}
    variables = callers_variables(free, len(frame))
    return [Factor(own, columns, variables) for own in expressions]


def _recipe(spec: Any, side: Sequence[Any], learners: Mapping[str, _Learner]) -> Recipe:
    state: dict[str, Any] = {}
    columns: dict[str, table.Held] = {}
    variables, bound = Variables(), {}
    for name in _names(side):
        learner = learners[name]
        state |= learner.state
        columns |= {own: column.held for own, column in learner.factor.table.items()}
        variables.update(learner.factor.variables)
        if learner.reach is not Reach.ROW:
            bound[name] = learner.digest()
    return Recipe(spec, side, state, columns, variables, bound)


def _factors(side: Iterable[Any]) -> dict[str, Any]:
    every = (factor for term in side for factor in term.factors)
    return {factor.expr: factor for factor in every if factor.eval_method.value != "literal"}


def _names(side: Iterable[Any]) -> list[str]:
    return list(_factors(side))


def _expressions(side: Iterable[Any]) -> list[Expression]:
    return [Expression(factor) for factor in _factors(side).values()]


def _weighed(weights: Any, count: int, targets: int) -> np.ndarray:
    """(n, 1 or k): where a weight is not zero. Weights of a wrong shape are refused later."""
    if isinstance(weights, np.ndarray):
        present = np.ma.filled((weights != 0) & (weights == weights), False)
        if targets > 1 and present.shape == (count, targets):
            return present
        if present.shape[-1:] == (count,):
            return np.reshape(present.any(axis=tuple(range(present.ndim - 1))), (count, 1))
    return np.ones((count, 1), bool)


def _target(
    term: Any, learners: Mapping[str, _Learner], counted: _Rows
) -> tuple[np.ndarray, Sequence[str]]:
    """The columns of a term on the left, and their names."""
    own = {name: learners[name].values for name in _names([term])}
    if any(values.coded for values in own.values()):
        raise InputError(f"The target {str(term)!r} holds categories or text, not numbers.")
    if not coding.is_one_column(term, own):
        columns, spec = _columns([term], learners, counted)
        return columns, spec.column_names
    ((name, values),) = own.items()
    if len(counted.others):
        values = counted.joined(values, learners[name].elsewhere(counted.others))
    return values.column[:, None], [name]


def _columns(
    side: Sequence[Any], learners: Mapping[str, _Learner], counted: _Rows
) -> tuple[np.ndarray, Any]:
    """The columns of some terms, for all the frame's rows, and their spec."""
    own = {name: learners[name] for name in _names(side)}
    gaps = coding.any_gap({name: own[name].values for name in own}, len(counted.rows))
    count, complete = len(counted.rows) + len(counted.others), ~gaps
    values, widths = {}, {}
    for name, learner in own.items():
        present = complete if counted.drop else ~learner.values.gaps
        values[name] = some = coding.with_levels_that_occur(learner.values, present)
        widths[name] = len(some.data.categories) if some.coded else len(some.fields) or 1
        if some.is_text and learner.factor.expression.is_name:
            table.refuse_numbers_as_text(name, some.data.categories, int(present.sum()))
    read = {name for learner in own.values() for name in learner.factor.table}
    coded = {name for name in values if values[name].coded}
    size = count * terms.check_size(side, widths, coded, count, len(read))
    if size <= coding.SMALL_DESIGN and not len(counted.others) and not gaps.any():
        return coding.learn(side, values, slice(0, count))

    # The levels are known, so one row is enough to learn the coding from.
    _, spec = coding.learn(side, values, np.flatnonzero(complete)[:1])
    for name, learner in own.items():
        values[name] = coding.as_in_fit(name, values[name], spec, strict=True)
        if len(counted.others):
            rest = coding.as_in_fit(name, learner.elsewhere(counted.others), spec, strict=False)
            values[name] = counted.joined(values[name], rest)
    return coding.design(spec, values, count), spec


def _whole(recipe: Any) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    # A pickle of version 0.1 holds formulaic's spec alone.
    return Recipe(recipe, list(recipe.formula), recipe.transform_state, {}, {}, {})


def reads(recipe: Any, column: Any) -> bool:
    return any(str(column) in own.values for own in _expressions(_whole(recipe).terms))


def new_rows(recipe: Any, frame: Any) -> np.ndarray:
    """A fit's design at the rows of another frame."""
    recipe = _whole(recipe)
    expressions = _expressions(recipe.terms)
    names = {name for own in expressions for name in own.values} - recipe.variables.keys()
    columns, values = table.read(frame, recipe.columns or names, recipe.columns), {}
    for expression in expressions:
        factor, name = Factor(expression, columns, recipe.variables), expression.text
        if name in recipe.bound and recipe.bound[name] != table.digest(factor.table):
            raise InputError(
                f"{name} depends on the other rows of the fit, so at these rows it would mean "
                "something else. Use center(x), scale(x), poly(x, p) or bs(x), which remember the "
                "fit's rows, or compute the term as a column of the frame."
            )
        factor.by_row = name not in recipe.bound
        found = factor.evaluate(len(frame), recipe.state)
        values[name] = coding.as_in_fit(name, found, recipe.spec, strict=True)
    return coding.design(recipe.spec, values, len(frame))
