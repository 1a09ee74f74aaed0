"""Stacks of problems in Dask arrays: each block of whole problems is solved on its own."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import dask
import dask.array as da
import numpy as np

from gpulsq.backend.cpu import CPU
from gpulsq.backend.devices import as_array
from gpulsq.backend.protocol import Array
from gpulsq.batch import stacks
from gpulsq.errors import GpulsqError
from gpulsq.layout import Layout
from gpulsq.options import Options
from gpulsq.problem import Problem
from gpulsq.regression import fit as regression
from gpulsq.regression.arrays import on_host
from gpulsq.regression.estimates import Robust
from gpulsq.regression.results import Fit, parts_of
from gpulsq.result import Solution
from gpulsq.streaming import is_dask
from gpulsq.streaming.dask_blocks import with_known_sizes

_FIELDS = ("x", "rss", "ok", "rank", "cond", "_method")  # as `Solution` takes them


def is_stack(inputs: Mapping[str, Any]) -> bool:
    return any(getattr(value, "ndim", 0) > 2 for value in inputs.values())


def _solve(options: Options, device: str | None, A: Any, b: Any, weights: Any = None) -> Solution:
    return stacks.solve(Problem(A, b, weights, options, device))


def solve_whole(inputs: Mapping[str, Any], options: Options, device: str | None) -> Solution:
    return _solve(options, device, *dask.compute(*inputs.values()))


class _Blocks:
    """A, b and any weights, with whole problems in each block."""

    def __init__(self, inputs: Mapping[str, Any], options: Options) -> None:
        arrays = [_dask_array(value) for value in inputs.values()]
        # The gate checks the shapes and types of arrays that take no memory.
        shaped = [np.broadcast_to(np.ones((), array.dtype), array.shape) for array in arrays]
        a, b, *rest = shaped
        weights: Any = rest[0] if rest else None
        self.problem = problem = Problem(a, b, weights, options, "cpu")
        own_weights = not problem.vectors and np.ndim(weights) == max(np.ndim(a), np.ndim(b))
        cores = (2, 2 - problem.vectors, 1 + own_weights)
        self.axes = tuple(f"batch{axis}" for axis in range(len(problem.axes) - 1))
        self.arguments: list[Any] = []
        for axis, size in zip(self.axes, problem.axes, strict=False):
            self.arguments += [da.arange(size, chunks=-1), (axis,)]
        for number, (array, core) in enumerate(zip(arrays, cores, strict=False)):
            batch = self.axes[len(self.axes) - (array.ndim - core) :] if array.ndim > core else ()
            whole = array.rechunk(dict.fromkeys(range(array.ndim - core, array.ndim), -1))
            self.arguments += [whole, (*batch, *(f"{number}.{axis}" for axis in range(core)))]
        self.meta = arrays[0]._meta

    def map(self, function: Callable[..., Any]) -> Any:
        """A Dask array with the batch's chunks, whose blocks are what `function` returns."""
        meta = np.empty((0,) * len(self.axes), object)
        located = functools.partial(_located, function, len(self.axes))
        return da.blockwise(located, self.axes, *self.arguments, concatenate=True, meta=meta)


def _located(function: Callable[..., Any], axes: int, *arguments: Any) -> Any:
    """The first arguments are the block's positions along each axis of the batch."""
    try:
        return function(*arguments[axes:])
    except GpulsqError as error:
        start = [int(positions[0]) for positions in arguments[:axes]]
        if not any(start):
            raise
        raise type(error)(f"Counting from the block that starts at {start}: {error}") from None


def _dask_array(value: Any) -> Any:
    if not is_dask(value):
        return da.from_array(as_array(value), chunks=-1, name=False, asarray=False)
    if hasattr(type(value), "to_dask_array"):
        return value.to_dask_array(lengths=True)
    return with_known_sizes(value, 0)


def solve(inputs: Mapping[str, Any], options: Options, device: str | None) -> Solution:
    blocks = _Blocks(inputs, options)
    problem, solved = blocks.problem, blocks.map(functools.partial(_solve, options, device))
    k = () if problem.vectors else problem.axes[-1:]
    own = k if problem.own_rows else ()
    shapes = ((problem.columns, *k), k, k, own, own, own)
    types = (problem.dtype, problem.real_dtype, bool, np.int64, problem.real_dtype, np.int8)

    def field(name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        axes = {f"new{axis}": size for axis, size in enumerate(shape)}
        meta = da.utils.meta_from_array(blocks.meta, len(blocks.axes) + len(shape), dtype)
        take = functools.partial(_field, name)
        return da.blockwise(
            take, (*blocks.axes, *axes), solved, blocks.axes, new_axes=axes, meta=meta
        )

    found = Solution(*map(field, _FIELDS, shapes, types))
    found._method = found._method.map_blocks(
        on_host, meta=np.empty((0,) * found.rank.ndim, np.int8)
    )
    return found


def _field(name: str, solution: Solution) -> Array:
    return getattr(solution, name)


def fit(inputs: Mapping[str, Any], keywords: dict[str, Any]) -> Fit:
    (cluster,) = dask.compute(keywords["cluster"])
    blocks = _Blocks(inputs, Options(missing=keywords["missing"]))
    fitted = blocks.map(functools.partial(_fit, keywords | {"cluster": cluster}))
    grid = np.empty(fitted.numblocks, object)
    parts = dask.compute(*fitted.to_delayed().ravel())
    problem, (first, _, names, kind) = blocks.problem, parts[0]

    def joined(name: str) -> Array:
        if any(part[0][name] is None for part in parts):
            return None
        for place, part in zip(np.ndindex(grid.shape), parts, strict=True):
            own = part[0][name]
            grid[place] = own.reshape(*own.shape[: grid.ndim], -1)
        flat = np.block(grid[..., None].tolist())
        return flat.reshape(int(np.prod(problem.axes)), *first[name].shape[grid.ndim + 1 :])

    arrays = {name: joined(name) for name in first}
    robust = None
    if kind != "classical":
        robust = Robust(kind, *(arrays.pop(name) for name in Robust._fields[1:]))
    members = tuple(range(len(problem.axes)))
    layout = Layout(problem.axes, members, (), problem.vectors, problem.own_rows, problem.dtype)
    with CPU.session():
        return Fit(replace(parts[0][1], **arrays), layout, names, robust, keywords["use_t"])


def _fit(keywords: dict[str, Any], X: Any, y: Any, weights: Any = None) -> tuple[Any, ...]:
    """A block's arrays with axes (*batch, k, ...), as if no two targets shared anything."""
    found = regression.fit(X, y, weights=weights, **keywords)
    estimates, layout, names, robust = parts_of(found)
    estimates = estimates.moved(on_host)
    arrays = {"units": np.ones(estimates.rss.shape)} | estimates.arrays()
    arrays |= {name: getattr(robust, name) for name in Robust._fields[1:] if robust}

    def spread(name: str, values: Array) -> Array:
        if values is None:
            return None
        values, axis = on_host(values), len(layout.axes) - 1
        if name == "meat":
            return np.moveaxis(layout.full(np.moveaxis(values, 1, -1)), -1, axis)[..., None, :, :]
        if name in ("coef", "rss", "tss", "stderr", "units"):
            return np.moveaxis(layout.full(values), -1, axis)[..., None]
        return np.moveaxis(layout.full(values[..., None]), -1, axis)

    spreads = {name: spread(name, values) for name, values in arrays.items()}
    return spreads, estimates.moved(lambda array: array[:0]), names, found.cov_type
