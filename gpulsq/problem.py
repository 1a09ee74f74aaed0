"""The one input gate: options, types, shapes, weights and missing values."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import numpy as np

from gpulsq.backend.cpu import CPU
from gpulsq.backend.devices import as_array, backend_of, choose_backend, deliver
from gpulsq.backend.protocol import Array, Backend, Limits, Tile
from gpulsq.errors import GpulsqError, InputError, InputTypeError, NonFiniteError, ShapeError
from gpulsq.inputs import frames
from gpulsq.layout import Layout, subscript
from gpulsq.operand import Operand, cut
from gpulsq.options import Options, accuracy_of
from gpulsq.source import Arrays

FLOAT64, COMPLEX128 = np.dtype(np.float64), np.dtype(np.complex128)
_WRAPPERS = {"xarray": "data", "pint": "magnitude"}


def unwrapped(value: Any) -> Any:
    """The array within one of xarray's or pint's, which may be NumPy's, CuPy's or Dask's."""
    while (library := type(value).__module__.partition(".")[0]) in _WRAPPERS:
        if not hasattr(type(value), _WRAPPERS[library]):
            break
        value = getattr(value, _WRAPPERS[library])
    return value


def numeric_array(value: Any, name: str) -> Array:
    """`value` as an array of a type that can be solved for."""
    if type(value) is np.ndarray and value.dtype is FLOAT64:
        return value
    value = unwrapped(value)
    kind = type(value)  # a frame is slow to say that it has no such column
    if hasattr(kind, "toarray") or (hasattr(kind, "is_sparse") and value.is_sparse is True):
        raise InputTypeError(
            f"{name} is a sparse matrix, and gpulsq solves dense problems. Pass {name}.toarray(), "
            "or use scipy.sparse.linalg.lsqr."
        )
    try:
        if isinstance(value, list | tuple) and any(np.ma.isMaskedArray(item) for item in value):
            value = np.ma.stack(value)  # asarray would unmask them
        if kind is not np.ndarray:
            (value,) = frames.arrays(**{name: value})
        array = as_array(value)
    except GpulsqError:
        raise
    except TypeError as error:
        raise InputTypeError(f"{name} cannot be read as a dense array: {error}") from error
    except ValueError as error:
        raise ShapeError(f"{name} is not a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biu" and array.dtype.char not in "fdFD":
        held = {"U": "text", "S": "text", "T": "text", "O": "Python objects or text"}
        raise InputTypeError(
            f"{name} holds {held.get(array.dtype.kind, array.dtype)}, which gpulsq cannot solve "
            f"for. Convert it to float32, float64 or their complex types, as in "
            f"{name}.astype(float)."
        )
    return array


def float_type(array: Array) -> np.dtype[Any]:
    return np.dtype(array.dtype.char) if array.dtype.kind in "fc" else FLOAT64


def working_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The precision of all sums and factors, on every device."""
    return COMPLEX128 if dtype.kind == "c" else FLOAT64


class Problem:
    """Checked inputs, seen as `members` problems that each have `targets` right-hand sides.

    Each axis of the batch, and b's last axis, runs over members if A or the rows that count
    differ along it, and otherwise over targets. So a shared A is factored once.

    With `intercept`, A is read with a first column of ones that no ridge penalises. With
    `inference`, the answer also holds what covariances need, and with `spectrum` A's singular
    values.
    """

    _has_zero_weight: bool | None = None  # until the weights are checked

    def __init__(
        self,
        a: Any,
        b: Any | None,
        weights: Any | None,
        options: Options,
        device: str | None,
        placed_as: "Problem | None" = None,
        intercept: bool = False,
        inference: bool = False,
        spectrum: bool = False,
    ) -> None:
        self.options, self.intercept = options, intercept
        self.inference, self.spectrum = inference, spectrum
        named = {"A": a, "b": b, "weights": weights}
        self.inputs = {
            name: numeric_array(value, name)
            for name, value in named.items()
            if value is not None or name == "A"
        }
        a = self.inputs["A"]
        if a.ndim < 2:
            raise ShapeError(
                f"A has shape {a.shape}, but must be (..., n, d). For one column, pass A[:, None]."
            )
        self.rows, self.columns = a.shape[-2], a.shape[-1] + intercept
        aligned = self._align()
        self._choose_precision()
        members = math.prod(aligned["A"].shape[:-3])
        flops = 2.0 * self.rows * self.columns
        flops *= members * min(self.rows, self.columns) + math.prod(self.axes)
        # What decides between array code and kernels; nothing complex has a kernel.
        designs = math.prod(self.axes) if self.own_rows else members
        self.work = self.rows * (designs * self.columns + math.prod(self.axes))
        self.work *= self.dtype.kind == "f"
        chosen = choose_backend(self.inputs, device, flops)
        self.backend: Backend = placed_as.backend if placed_as else chosen
        nothing_to_do = self.backend is CPU and weights is None and type(a) is np.ndarray
        with nullcontext() if nothing_to_do else self.backend.session(self.order):
            self._placed = {name: self.backend.place(view) for name, view in aligned.items()}
            if self.backend is CPU:
                self.check_weights()
        designs = [view for name, view in self._placed.items() if name != "b"]
        axes = range(len(self.axes))
        self._arrange(
            [axis for axis in axes if any(view.shape[axis] != 1 for view in designs)],
            [axis for axis in axes if all(view.shape[axis] == 1 for view in designs)],
        )

    @property
    def order(self) -> int:
        return min(self.rows, self.columns)

    def limits(self, tile: Tile) -> Limits:
        """The options as a kernel takes them."""
        limits = accuracy_of(*self._types, self.columns, self.options).limits
        return limits._replace(
            unpenalized=int(self.intercept),
            weighted=tile.weights is not None,
            whiten=self.inference,
            triangle=limits.triangle or self.spectrum,
        )

    def _align(self) -> dict[str, Array]:
        """Views of the inputs with axes (*batch, k, n, columns); repeated axes have length one."""
        a, b, weights = (self.inputs.get(name) for name in ("A", "b", "weights"))
        assert a is not None
        views = {"A": a[..., None, :, :]}
        self.vectors = b is not None and (b.ndim == 1 or b.ndim == a.ndim - 1)
        if b is None:
            views["b"] = a[..., :0].swapaxes(-1, -2)[..., None]
        else:
            views["b"] = self._by_target(b, "b", self.vectors)
        self.own_rows = self.options.missing == "drop" and not self.vectors and b is not None
        if weights is not None:
            if weights.dtype.kind == "c":
                raise InputTypeError("weights are complex. They must be real and not negative.")
            per_target = b is not None and not self.vectors and weights.ndim == max(a.ndim, b.ndim)
            views["weights"] = self._by_target(weights, "weights", not per_target)
            self.own_rows |= per_target
        try:
            self.axes = np.broadcast_shapes(*(view.shape[:-2] for view in views.values()))
            if self.axes[-1] != views["b"].shape[-3]:
                raise ValueError
        except ValueError:
            raise ShapeError(
                f"The shapes do not broadcast: {self.describe_shapes()}. A is (..., n, d); b is "
                "(..., n) or (..., n, k); weights are (..., n), or (..., n, k) like b."
            ) from None
        for name, view in views.items():
            view = view[(None,) * (len(self.axes) + 2 - view.ndim)]
            if name != "b" and not hasattr(view, "mask"):
                repeats = (stride == 0 for stride in view.strides[:-2])
                view = view[tuple(slice(0, 1) if same else slice(None) for same in repeats)]
            views[name] = view
        return views

    def _by_target(self, array: Array, name: str, vectors: bool) -> Array:
        axis = -1 if vectors else -2
        if array.ndim == 0 or array.shape[axis] != self.rows:
            form = "(..., n)" if vectors else "(..., n, k)"
            raise ShapeError(
                f"Incompatible dimensions: {self.describe_shapes()}. A has n = {self.rows} rows, "
                f"and with {array.ndim} axes {name} is read as {form}."
            )
        return (array[..., None, :] if vectors else array.swapaxes(-1, -2))[..., None]

    def describe_shapes(self) -> str:
        return ", ".join(f"{name} has shape {array.shape}" for name, array in self.inputs.items())

    def _choose_precision(self) -> None:
        a = self.inputs["A"]
        self._types = float_type(a), float_type(self.inputs.get("b", a))
        found = accuracy_of(*self._types, self.columns, self.options)
        self.dtype, self.real_dtype = found.dtype, found.real_dtype
        self.tolerance, self.rss_tolerance = found.tolerance, found.rss_tolerance
        self.promised_kappa, self.cutoff = found.promised_kappa, found.cutoff

    def _blocks(self, name: str) -> list[Array]:
        """A placed input in blocks of bounded size, cut along the axes that are outermost."""
        blocks = [self._placed[name]]
        most = 16 * self.backend.tile_elements
        for axis in np.argsort([-abs(stride) for stride in blocks[0].strides]):
            size = blocks[0].shape[axis]
            runs = cut(size, most * size // max(1, blocks[0].size))
            blocks = [block[(slice(None),) * axis + (run,)] for block in blocks for run in runs]
            if blocks[0].size <= most:
                break
        return blocks

    def check_weights(self) -> None:
        """Refuse a negative weight. On a card looking is a wait, so it is left to array code.

        A kernel vouches for nothing that a negative weight touches.
        """
        if self._has_zero_weight is None:
            self._has_zero_weight = self._least_weight() == 0

    @property
    def may_lack_rows(self) -> bool:
        self.check_weights()
        return self._has_zero_weight or self.options.missing == "drop"

    def _least_weight(self) -> float:
        """Ignoring NaN, and no more than 1. A negative one is refused."""
        if "weights" not in self.inputs or not self._placed["weights"].size:
            return 1.0
        backend = self.backend

        def least(block: Array) -> Array:
            return backend.xp.fmin(backend.load(block, FLOAT64), 1.0).min()

        found = float(backend.fold(least, self._blocks("weights"), backend.xp.minimum))
        if found < 0:
            weights = self.inputs["weights"]
            with backend_of(weights).session():
                where = np.unravel_index(int((weights < 0).argmax()), weights.shape)
            raise InputError(
                f"weights{subscript(where)} is negative. Weights multiply squared residuals, so "
                "they must be zero or more; use zero to leave a row out."
            )
        return found

    @contextmanager
    def solving_in_double(self) -> Iterator[None]:
        """Inside, x is not rounded to the type of single-precision input."""
        own, self.dtype = self.dtype, working_type(self.dtype)
        try:
            yield
        finally:
            self.dtype = own

    def with_targets_times(self, factors: Array) -> "Problem":
        """The problem for a copy of a real b times `factors`, (members, targets), in float64."""
        b, factors = self._placed["b"], self.layout.full(factors)[..., None, None]
        if isinstance(b, np.ndarray):  # also where it is too large for the device
            factors = self.backend.to_host(factors)
        scaled = copy.copy(self)
        scaled.dtype = scaled.real_dtype = FLOAT64
        scaled._placed = self._placed | {"b": b * factors}
        scaled._arrange(self.member_axes, self.target_axes)
        return scaled

    def separate_targets(self) -> None:
        """Make every target a member: target t of member m becomes member m * k + t."""
        self._arrange(self.member_axes + self.target_axes, [])

    def _arrange(self, member_axes: list[int], target_axes: list[int]) -> None:
        self.member_axes, self.target_axes = member_axes, target_axes
        placed, axes = self._placed, self.axes
        members = tuple(self.axes[axis] for axis in self.member_axes)
        order = (*self.member_axes, len(axes), *self.target_axes, len(axes) + 1)
        targets = (*(self.axes[axis] for axis in self.target_axes), 1)
        operands = {
            name: Operand(
                view.transpose(order),
                members,
                self.backend,
                working_type(view.dtype),
                targets if name == "b" else None,
            )
            for name, view in placed.items()
        }
        self.source = Arrays(operands["A"], operands["b"], operands.get("weights"), self.intercept)

    @property
    def layout(self) -> Layout:
        members, targets = tuple(self.member_axes), tuple(self.target_axes)
        return Layout(self.axes, members, targets, self.vectors, self.own_rows, self.dtype)

    def stacked(self, values: Array, dtype: Any) -> Array:
        """(members, ...) results of the design alone, with its batch shape, in the user's place."""
        return self.delivered(self.layout.shaped(values, dtype, per_problem=True))

    def delivered(self, values: Array) -> Array:
        if self.backend is not CPU or type(self.inputs["A"]) is not np.ndarray:
            values = deliver(values, self.backend, self.inputs["A"])
        return values[()] if isinstance(values, np.ndarray) and values.ndim == 0 else values

    def refuse(self, name: str, member: int, row: int, column: int, value: Any) -> NoReturn:
        """Raise for a non-finite entry, named as the user would index it."""
        array = self.inputs[name]
        *batch, target = self.layout.place_of(member, column if name == "b" else 0)
        if name == "A":
            index = [*batch, row, column - self.intercept]
        elif self.vectors or (name == "weights" and self._placed[name].shape[-3] == 1):
            index = [*batch, row] + [0] * (not self.vectors and array.ndim == len(batch) + 2)
        else:
            index = [*batch, row, target]
        index = [at % size for at, size in zip(index[-array.ndim :], array.shape, strict=True)]
        if np.isnan(value):
            what = "NaN or masked" if isinstance(array, np.ma.MaskedArray) else "NaN"
            remedy = "Pass missing='drop' to leave such rows out, or"
        else:
            what, remedy = f"infinite ({value})", "Correct it, give its row weight zero, or pass"
        raise NonFiniteError(
            f"{name}{subscript(index)} is {what}. {remedy} missing='propagate' to get NaN for "
            "the results that it touches."
        )
