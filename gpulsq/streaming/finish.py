"""From reduced rows to a `Solution` or a `Fit`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpulsq.backend.devices import deliver
from gpulsq.backend.protocol import Array
from gpulsq.batch import stacks
from gpulsq.errors import InputTypeError, ShapeError
from gpulsq.options import Options
from gpulsq.problem import Problem
from gpulsq.regression.estimates import find_constant
from gpulsq.regression.inputs import named_terms
from gpulsq.regression.results import Fit
from gpulsq.regression.summaries import fit_from_summaries
from gpulsq.result import Solution
from gpulsq.streaming import factor, limits, products
from gpulsq.streaming.reduction import Reduced
from gpulsq.streaming.scores import Meat
from gpulsq.streaming.sums import Sums


def _stand_in(
    reduced: Reduced, options: Options, intercept: bool = False, inference: bool = False
) -> tuple[Problem, Sums]:
    """A problem of one row with the chunks' form, which gives the types, cutoff and shapes."""
    form, xp, sums = reduced.form, reduced.home.xp, reduced.sums
    shape = (1,) if form.targets is None else (1, form.targets)
    with reduced.home.session():
        a, b = xp.ones((1, form.columns), form.a_type), xp.ones(shape, form.b_type)
        weights = xp.ones(shape) if form.own_weights else None
    problem = Problem(a, b, weights, options, sums.backend.name, None, intercept, inference)
    if form.own_weights or reduced.owners > 1 or (inference and problem.own_rows):
        problem.separate_targets()
        with sums.backend.session():
            sums = sums.by_target()
    return problem, sums


def solution(reduced: Reduced, options: Options) -> Solution:
    problem, sums = _stand_in(reduced, options)
    with problem.backend.session(problem.columns):
        return stacks.solution(problem, factor.find_answer(sums, problem))


class Fitted:
    """The coefficients of reduced rows, with members as in `Reduced`, on the way to a `Fit`."""

    def __init__(self, reduced: Reduced, options: Options, intercept: bool) -> None:
        if not isinstance(intercept, bool | np.bool_):
            raise InputTypeError(f"intercept={intercept!r} must be True or False.")
        self.problem, self.sums = _stand_in(
            reduced, options, intercept=bool(intercept), inference=True
        )
        self.keys, self.groups, problem = reduced.keys, reduced.groups, self.problem
        self.dtype = problem.dtype
        if problem.dtype.kind == "c":
            raise InputTypeError("fit takes real data. For complex data, use solve.")
        problem.dtype = np.dtype(np.float64)  # residuals need the unrounded coefficients
        with problem.backend.session(problem.columns):
            self.sums, self.units = _in_units_of_targets(self.sums, self.groups)
            self.answer = factor.find_answer(self.sums, problem)

    def result(
        self,
        meat: Meat | None = None,
        names: Sequence[str] | None = None,
        targets: Sequence[str] | None = None,
        use_t: bool | None = None,
    ) -> Fit:
        keywords: dict[str, Any] = {"use_t": use_t}
        problem, answer, sums = self.problem, self.answer, self.sums
        backend, xp, members = problem.backend, problem.backend.xp, sums.shape[0]

        features = problem.columns - problem.intercept
        for given, count, what in (
            (names, features, "names"),
            (targets, problem.axes[-1], "targets"),
        ):
            if given is not None and (isinstance(given, str) or len(given) != count):
                raise ShapeError(f"{what} must be a list of {count}, one for each column.")
        if names is not None:
            keywords |= {"terms": named_terms(names, problem.intercept), "features": names}

        def arranged(array: Array) -> Array:
            # A Fit has the groups within each target.
            by_group = array.reshape(self.groups, members // max(1, self.groups), *array.shape[1:])
            array = by_group.swapaxes(0, 1).reshape(array.shape)
            return deliver(array, backend, problem.inputs["A"])

        with backend.session(problem.columns):
            constant, centered = None, xp.full(members, problem.intercept)
            if not problem.intercept and not problem.options.ridge:
                ones, order = sums.products.high[:, 0], sums.shape[1]
                constant = find_constant(
                    answer.whitener / sums.scale[:, 1:order, None], ones[:, 1:order], ones[:, 0]
                )
                constant = constant * sums.scale[:, 1:order] / sums.scale[:, :1]
                centered = (constant != 0).any(axis=1)
            arrays = {
                "coef": answer.x,
                "whitener": answer.whitener,
                "null": answer.null,
                "rank": answer.rank,
                "rss": answer.rss,
                "tss": _total_squares(sums, centered),
                "nobs": sums.count,
                "log_weights": sums.log_weights,
            }
            keywords |= {name: arranged(array) for name, array in arrays.items()}
            keywords["constant"] = None if constant is None else arranged(constant)
            if self.units is not None:
                keywords["units"] = arranged(xp.concatenate([self.units] * self.groups))
            keywords["sandwich"] = meat and meat.apply(arranged)
        return fit_from_summaries(
            intercept=problem.intercept,
            ridge=problem.options.ridge,
            vectors=problem.vectors,
            keys=self.keys,
            targets=None if targets is None else [*map(str, targets)],
            own_rows=problem.own_rows,
            dtype=self.dtype,
            **keywords,
        )


def _in_units_of_targets(sums: Sums, groups: int) -> tuple[Sums, Array | None]:
    """The sums of b times `Estimates.units`, and those units for one group; None if all are one."""
    xp, (members, order, targets) = sums.backend.xp, sums.shape
    own = sums.scale[:, order:]
    if (own == 1).all():
        return sums, None
    # The largest group sets the units, and one of zeros has none.
    by_group = xp.where(sums.squares.high == 0, xp.inf, own)
    units = by_group.reshape(groups, members // groups, targets).min(axis=0)
    units = xp.where(units == xp.inf, 1.0, units)
    left = own / xp.concatenate([units] * groups)
    return replace(sums, scale=xp.concatenate([sums.scale[:, :order], left], axis=1)), units


def _total_squares(sums: Sums, centered: Array) -> Array:
    """(m, k): about the mean for the members that are `centered`."""
    xp, order = sums.backend.xp, sums.shape[1]
    weight, totals = sums.products[:, 0, :1], sums.products[:, 0, order:]
    means = xp.where(centered[:, None] & (weight.high > 0), totals.high / weight.high, 0.0)
    leftover = totals - weight * means
    tss = products.rounded(sums.squares - (totals + leftover) * means)
    tss = xp.where(tss <= limits.CONSTANT_SHARE * sums.squares.high, 0.0, tss)
    return tss / sums.scale[:, order:] / sums.scale[:, order:]
