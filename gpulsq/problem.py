"""The one input gate: options, types, shapes, weights and missing values."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NoReturn, Self

import numpy as np

from gpulsq import thresholds
from gpulsq.backend.devices import as_array, backend_of, choose_backend, deliver
from gpulsq.backend.protocol import Array, Backend, Limits, Tile
from gpulsq.errors import GpulsqError, InputError, InputTypeError, NonFiniteError, ShapeError
from gpulsq.operand import Index, Operand, cut

METHODS = ("auto", "normal", "qr", "svd")
MISSING = ("raise", "drop", "propagate")
FLOAT64, COMPLEX128 = np.dtype(np.float64), np.dtype(np.complex128)


@dataclass(frozen=True)
class Options:
    """The keywords that every entry point shares, checked."""

    method: str = "auto"
    ridge: float = 0.0
    missing: str = "raise"
    rcond: float | None = None
    precise: bool = False

    def __post_init__(self) -> None:
        for name, allowed in (("method", METHODS), ("missing", MISSING)):
            value = getattr(self, name)
            if not isinstance(value, str) or value not in allowed:
                raise InputError(f"{name}={value!r} is not known. Use one of {allowed}.")
        if not isinstance(self.precise, bool | np.bool_):
            raise InputTypeError(f"precise={self.precise!r} must be True or False.")
        object.__setattr__(self, "ridge", _number(self.ridge, "ridge"))
        if not 0 <= self.ridge < math.inf:
            raise InputError(f"ridge={self.ridge} must be finite and not negative.")
        if self.rcond is not None:
            object.__setattr__(self, "rcond", _number(self.rcond, "rcond"))

    def as_in_lstsq(self) -> "Options":
        """LAPACK, and so NumPy's lstsq, takes an rcond outside (0, 1) for machine precision."""
        if self.rcond is None or 0 < self.rcond < 1:
            return self
        return replace(self, rcond=thresholds.UNIT_ROUNDOFF)


def _number(value: Any, name: str) -> float:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, Real):
        raise InputTypeError(f"{name} must be one real number, not {type(value).__name__}.")
    if math.isnan(value):
        raise InputError(f"{name} is NaN. Give a number.")
    return float(value)


def numeric_array(value: Any, name: str) -> Array:
    """`value` as an array of a type that can be solved for."""
    if type(value) is np.ndarray and value.dtype is FLOAT64:
        return value
    if hasattr(value, "toarray") or getattr(value, "is_sparse", False) is True:
        raise InputTypeError(
            f"{name} is a sparse matrix, and gpulsq solves dense problems. Pass {name}.toarray(), "
            "or use scipy.sparse.linalg.lsqr."
        )
    try:
        if isinstance(value, list | tuple) and any(np.ma.isMaskedArray(item) for item in value):
            value = np.ma.stack(value)  # asarray would unmask them
        array = as_array(value)
        if array.dtype.kind == "O" and _is_numeric_frame(value):
            array = value.to_numpy(dtype=float, na_value=np.nan)
    except GpulsqError:
        raise
    except TypeError as error:
        raise InputTypeError(f"{name} cannot be read as a dense array: {error}") from error
    except ValueError as error:
        raise ShapeError(f"{name} is not a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "biu" and array.dtype.char not in "fdFD":
        kind = {"U": "text", "S": "text", "T": "text", "O": "Python objects or text"}
        raise InputTypeError(
            f"{name} holds {kind.get(array.dtype.kind, array.dtype)}, which gpulsq cannot solve "
            f"for. Convert it to float32, float64 or their complex types, as in "
            f"{name}.astype(float)."
        )
    return array


def _is_numeric_frame(value: Any) -> bool:
    """pandas gives objects for a mix of floats and booleans, and for its nullable types."""
    types = getattr(value, "dtypes", [object])
    return all(
        getattr(kind, "kind", "O") in "biuf" for kind in (types if np.iterable(types) else [types])
    )


def float_type(array: Array) -> np.dtype[Any]:
    return np.dtype(array.dtype.char) if array.dtype.kind in "fc" else FLOAT64


def working_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The precision of all sums and factors, on every device."""
    return COMPLEX128 if dtype.kind == "c" else FLOAT64


class Source(ABC):
    """Where the rows of a batch of problems come from."""

    shape: tuple[int, int, int, int]  # members, rows, columns, targets
    shares_design = False  # whether a tile has one A for all its members

    @abstractmethod
    def read(self, members: Index, rows: slice, targets: Index) -> Tile: ...

    def locate(self, member: int, row: int) -> tuple[int, int]:
        """The member and the row of the problem's own inputs that a row came from."""
        return member, row

    def describe(self, member: int, problem: "Problem") -> str:
        """A member as the user knows it, for an error message."""
        place = problem.place_of(member)[: None if problem.own_rows else -1]
        return f"problem {_subscript(place)}" if place else "this problem"


class Arrays(Source):
    """A source whose rows lie in arrays."""

    def __init__(
        self, a: Operand, b: Operand, weights: Operand | None, intercept: bool = False
    ) -> None:
        self.a, self.b, self.weights, self.intercept = a, b, weights, intercept
        self.shape = (*a.shape[:2], a.shape[2] + intercept, b.shape[2])
        self.shares_design = a.shared

    @classmethod
    def of(cls, backend: Backend, a: Array, b: Array) -> Self:
        """From stacks (m, n, d) and (m, n, k) that are on the device in working precision."""
        design, targets = (Operand(x, a.shape[:1], backend, x.dtype) for x in (a, b))
        return cls(design, targets, None)

    def read(self, members: Index, rows: Any, targets: Index) -> Tile:
        weights = None if self.weights is None else self.weights.read(members, rows)
        a, xp = self.a.read(members, rows), self.a.backend.xp
        if self.intercept:
            a = xp.concatenate([xp.ones((*a.shape[:2], 1)), a], axis=2)
        return Tile(a, self.b.read(members, rows, targets), weights)


def row_weights(tile: Tile, drop: bool, xp: Any) -> Array:
    """The weights, with zero, if `drop`, for a row that holds a NaN.

    A NaN in b counts only where there is one target: each target with gaps is a member of its own.
    """
    a, b, weights = tile
    if weights is None:
        weights = xp.ones((1, a.shape[1], 1))
    if not drop:
        return weights
    absent, gaps = xp.isnan(weights), xp.isnan(a)
    if xp is not np or gaps.any():  # asking is cheap on the host, but makes a GPU wait
        absent = absent | gaps.any(axis=2, keepdims=True)
    return xp.where(absent | xp.isnan(b) if b.shape[2] == 1 else absent, 0.0, weights)


def without_absent_rows(tile: Tile, drop: bool, xp: Any) -> Tile:
    """Zeros in the rows that do not exist, whatever they held."""
    if tile.weights is None and not drop:
        return tile
    weights = row_weights(tile, drop, xp)
    present = weights != 0
    if xp is np and present.all():
        return tile._replace(weights=weights)
    return Tile(xp.where(present, tile.a, 0.0), xp.where(present, tile.b, 0.0), weights)


class Problem:
    """Checked inputs, seen as `members` problems that each have `targets` right-hand sides.

    Each axis of the batch, and b's last axis, runs over members if A or the rows that count
    differ along it, and otherwise over targets. So a shared A is factored once.

    With `intercept`, A is read with a first column of ones that no ridge penalises. With
    `inference`, the answer also holds what covariances need.
    """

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
    ) -> None:
        self.options, self.intercept, self.inference = options, intercept, inference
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
        with self.backend.session(self.order):
            self._placed = {name: self.backend.place(view) for name, view in aligned.items()}
            self.may_lack_rows = self._least_weight() == 0 or options.missing == "drop"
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
        options = self.options
        return Limits(
            ridge=options.ridge,
            unpenalized=int(self.intercept),
            drop=options.missing == "drop",
            weighted=tile.weights is not None,
            tolerance=self.tolerance,
            rss_tolerance=self.rss_tolerance,
            cutoff=self.cutoff,
            rcond=options.rcond or 0.0,
            whiten=self.inference,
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
            if name != "b" and not isinstance(view, np.ma.MaskedArray):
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
        design = float_type(self.inputs["A"])
        self.dtype = np.promote_types(design, float_type(self.inputs.get("b", self.inputs["A"])))
        self.real_dtype = np.finfo(self.dtype).dtype
        single = self.real_dtype == np.float32
        self.tolerance = thresholds.tolerance(single)
        self.rss_tolerance = self.tolerance * (1 if single else thresholds.RSS_SLACK)
        if self.options.precise:
            self.tolerance = thresholds.PRECISE_TOLERANCE
            self.rss_tolerance = 128 * thresholds.UNIT_ROUNDOFF
        # An explicit rcond replaces the allowance for rounding in the data.
        rounded = np.finfo(design).dtype == np.float32 and self.options.rcond is None
        self.promised_kappa = thresholds.PROMISED_KAPPA["single" if rounded else "double"]
        self.cutoff = thresholds.rank_cutoff(self.columns, 2.0**-23 if rounded else 0.0)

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
                f"weights{_subscript(where)} is negative. Weights multiply squared residuals, so "
                "they must be zero or more; use zero to leave a row out."
            )
        return found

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

    def shaped(self, values: Array, dtype: Any, per_problem: bool = False) -> Array:
        """(members, targets, ...) results in the user's shape, (*batch, ..., k), and place.

        With `per_problem`, `values` are (members,) and keep k only if targets have their own rows.
        """
        xp, inner = self.backend.xp, values.shape[2:]
        order = self.member_axes + self.target_axes
        sizes = [1 if per_problem and a in self.target_axes else self.axes[a] for a in order]
        values = values.reshape((*sizes, *inner))
        *batch, k = np.argsort(order).tolist()
        values = values.transpose(*batch, *range(len(order), values.ndim), k)
        drop_k = self.vectors or (per_problem and not self.own_rows)
        if per_problem:
            full = (*self.axes[:-1], 1 if drop_k else self.axes[-1])
            values = values if values.shape == full else xp.broadcast_to(values, full).copy()
        values = (values[..., 0] if drop_k else values).astype(dtype, copy=False)
        return self.delivered(values)

    def stacked(self, values: Array, dtype: Any) -> Array:
        """(members, ...) results of the design alone, with its batch shape, in the user's place."""
        batch = self.axes[:-1]
        own = [size if axis in self.member_axes else 1 for axis, size in enumerate(batch)]
        values = values.reshape((*own, *values.shape[1:])).astype(dtype, copy=False)
        full = (*batch, *values.shape[len(batch) :])
        if values.shape != full:
            values = self.backend.xp.broadcast_to(values, full).copy()
        return self.delivered(values)

    def delivered(self, values: Array) -> Array:
        values = deliver(values, self.backend, self.inputs["A"])
        return values[()] if isinstance(values, np.ndarray) and values.ndim == 0 else values

    def place_of(self, member: int, target: int = 0) -> tuple[int, ...]:
        """The (*batch, k) position of a member's target."""
        place = [0] * len(self.axes)
        for axes, flat in ((self.member_axes, member), (self.target_axes, target)):
            sizes = [max(1, self.axes[axis]) for axis in axes]
            for axis, at in zip(axes, np.unravel_index(flat, sizes), strict=True):
                place[axis] = int(at)
        return tuple(place)

    def refuse(self, name: str, member: int, row: int, column: int, value: Any) -> NoReturn:
        """Raise for a non-finite entry, named as the user would index it."""
        array = self.inputs[name]
        *batch, target = self.place_of(member, column if name == "b" else 0)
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
            f"{name}{_subscript(index)} is {what}. {remedy} missing='propagate' to get NaN for "
            "the results that it touches."
        )


def _subscript(index: Any) -> str:
    return f"[{', '.join(str(int(at)) for at in index)}]"
