"""`solve` and `fit` for Dask arrays and frames. The graphs run on whatever scheduler is current."""

import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import dask
import numpy as np

from gpulsq.backend.cpu import CPU
from gpulsq.errors import InputError, InputTypeError
from gpulsq.inputs import frames
from gpulsq.options import Options
from gpulsq.problem import unwrapped
from gpulsq.regression import fit as regression
from gpulsq.regression.inputs import read_inputs
from gpulsq.regression.results import Fit
from gpulsq.regression.sandwich import covariance_kind
from gpulsq.result import Solution
from gpulsq.streaming import dask_stacks, finish, is_dask
from gpulsq.streaming.chunk import Chunk, Place
from gpulsq.streaming.chunks import fit_table, reduce_chunk
from gpulsq.streaming.dask_blocks import MisalignedError, check_lengths, row_blocks, tree
from gpulsq.streaming.reduction import Reduced
from gpulsq.streaming.scores import CHANGED, Meat, Scores, SecondPass

Reader = Callable[[Mapping[str, Any], Place], tuple[Chunk, Place]]


def solve(
    A: Any, b: Any, *, weights: Any = None, device: str | None = None, **keywords: Any
) -> Solution:
    """`gpulsq.solve`. One problem is computed at once; a stack's Solution holds Dask arrays."""
    options = Options(**keywords).as_in_lstsq()
    if b is None:
        raise InputTypeError("b is None. Give the targets, as (..., n) or (..., n, k).")
    inputs = _given(A=A, b=b, weights=weights)
    if dask_stacks.is_stack(inputs):
        return dask_stacks.solve(inputs, options, device)
    A = inputs["A"]
    if hasattr(type(A), "rechunk") and A.ndim == 2 and A.shape[0] < A.shape[1]:
        return dask_stacks.solve_whole(inputs, options, device)  # smaller than its d x d sums
    return finish.solution(_Table(inputs, _read_system, options, device).reduce(), options)


def fit(*args: Any, **kwargs: Any) -> Fit:
    """`gpulsq.fit`, computed at once. The result keeps no rows, so no residuals or leverage."""
    call = inspect.signature(regression.fit).bind(*args, **kwargs)
    call.apply_defaults()
    keywords = dict(call.arguments)
    arguments = _given(**{n: keywords.pop(n) for n in ("X", "y", "data", "weights", "groups")})
    intercept, cov, cluster, lags, use_t, device = (
        keywords[name] for name in ("intercept", "cov", "cluster", "lags", "use_t", "device")
    )
    covariance_kind(cov, cluster is not None)
    options = Options(**{n: keywords[n] for n in ("method", "ridge", "missing", "precise")})
    if keywords["window"] is not None or keywords["min_rows"] is not None:
        raise InputError("Windows are not fitted on Dask input. Call .compute() on it first.")
    if isinstance(arguments.get("X"), str):
        raise InputTypeError(
            "A formula is not fitted on a Dask frame, whose partitions may hold different "
            "categories. Build the columns first, as with dask.dataframe.get_dummies."
        )
    if dask_stacks.is_stack(arguments):
        if "groups" in arguments:
            raise InputError("A fit by groups takes X of shape (n, d), not a stack.")
        return dask_stacks.fit(arguments, keywords)
    ways = 0
    if isinstance(cluster, list | tuple) and any(_has_rows(way) for way in cluster[:2]):
        ways = len(cluster)
        arguments |= {f"cluster[{way}]": unwrapped(some) for way, some in enumerate(cluster)}
    elif cluster is not None:
        arguments["cluster"] = unwrapped(cluster)
    inputs = {name: value for name, value in arguments.items() if not _names_columns(name, value)}
    named = {name: value for name, value in arguments.items() if name not in inputs}
    data: Any = arguments.get("data")
    if _is_frame(data) and "X" in named:
        # Dask then reads only these from a file.
        used = {column for given in named.values() for column in np.atleast_1d(given).tolist()}
        if used <= set(data.columns):  # otherwise the error lists the columns that there are
            inputs["data"] = data[[column for column in data.columns if column in used]]
    read = functools.partial(_read_regression, named, ways, bool(intercept))
    return fit_table(_Table(inputs, read, options, device), options, intercept, cov, lags, use_t)


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: unwrapped(value) for name, value in arguments.items() if value is not None}


def _is_frame(value: Any) -> bool:
    return is_dask(value) and hasattr(type(value), "columns")


def _has_rows(value: Any) -> bool:
    return is_dask(value) or (hasattr(value, "__len__") and not isinstance(value, str | tuple))


def _names_columns(name: str, value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return isinstance(value, str)
    labels = name not in ("X", "y") and (name != "cluster" or len(value) > 2)
    return not labels and {type(item) for item in value} == {str}


def _read_system(parts: Mapping[str, Any], place: Place) -> tuple[Chunk, Place]:
    A, b, weights = frames.arrays(A=parts["A"], b=parts["b"], weights=parts.get("weights"))
    return Chunk(A, b, weights), place._replace(arrays=("A", "b"))


def _read_regression(
    named: Mapping[str, Any], ways: int, intercept: bool, parts: Mapping[str, Any], place: Place
) -> tuple[Chunk, Place]:
    given = {**named, **parts}
    cluster = [given[f"cluster[{way}]"] for way in range(ways)] or given.get("cluster")
    X, y, data, weights = (given.get(name) for name in ("X", "y", "data", "weights"))
    found = read_inputs(X, y, data, weights, cluster, given.get("groups"), intercept)
    chunk = Chunk(found.X, found.y, found.weights, found.groups, found.clusters)
    return chunk, place._replace(names=found.names.features, targets=found.names.targets)


class _First(NamedTuple):
    """What the first pass finds."""

    reduced: Reduced
    rows: int
    clustered: bool
    place: Place


class _Table:
    def __init__(
        self, inputs: Mapping[str, Any], read: Reader, options: Options, device: str | None
    ) -> None:
        self.inputs, self.read, self.options, self.device = inputs, read, options, device
        self.blocks = row_blocks(inputs, measure=False)
        self.rows, self.clustered, self.place = 0, False, Place(0, 0)

    def _task(self, work: Callable[..., Any], number: int, *more: Any) -> Any:
        parts, first_row = self.blocks[number]
        bound = functools.partial(work, self.read, Place(first_row, number))
        return dask.delayed(bound, name=work.__name__.strip("_"), pure=False)(parts, *more)

    def reduce(self) -> Reduced:
        def compute() -> _First:
            numbers = range(len(self.blocks))
            tasks = [self._task(_reduce_block, at, self.options, self.device) for at in numbers]
            return tree(tasks, _merge).compute()

        try:
            found = compute()
        except MisalignedError:
            self.blocks = row_blocks(self.inputs, measure=True)
            found = compute()
        reduced, self.rows, self.clustered, self.place = found
        return reduced

    def meat(self, second: SecondPass) -> Meat:
        # Each block is scored where it lies, and only the host sees the sums.
        second = replace(second.on(CPU), device=self.device)
        shared, numbers = dask.delayed(second, traverse=False), range(len(self.blocks))
        if second.kind == "HAC":
            total = None
            for at in numbers:
                total = self._task(_score_block, at, shared, total)
        else:
            total = tree([self._task(_score_block, at, shared, None) for at in numbers], _add)
        assert total is not None
        scores = total.compute()
        if scores.rows != self.rows:
            raise InputError(CHANGED)
        return second.finish(scores)


def _reduce_block(
    read: Reader, place: Place, parts: Mapping[str, Any], options: Options, device: str | None
) -> _First:
    check_lengths(parts)
    chunk, place = read(parts, place)
    reduced, _ = reduce_chunk(chunk, place, options, device)
    return _First(reduced, len(chunk.X), bool(chunk.clusters), place)


def _merge(*found: _First) -> _First:
    reduced = functools.reduce(operator.add, (some.reduced for some in found))
    return found[0]._replace(reduced=reduced, rows=sum(some.rows for some in found))


def _score_block(
    read: Reader, place: Place, parts: Mapping[str, Any], second: SecondPass, before: Scores | None
) -> Scores:
    history = None if before is None else before.history
    found = second.scores(*read(parts, place), history).on_host()
    return found if before is None else _add(before, found)


def _add(*scores: Scores) -> Scores:
    with CPU.session():
        return functools.reduce(Scores.plus, scores)
