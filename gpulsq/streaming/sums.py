"""All that is kept of some rows: their sums of products, in doubled precision."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpulsq.backend.cpu import CPU
from gpulsq.backend.protocol import Array, Backend
from gpulsq.doubled import Doubled
from gpulsq.operand import Index
from gpulsq.solvers.system import symmetric


@dataclass(frozen=True)
class Sums:
    """For m members, of M = [1, A] with D columns and b with k. Never written to once shared.

    The column of ones is always there, so that an intercept can be asked for afterwards.
    """

    backend: Backend
    products: Doubled  # (m, D, D + k): M'W[M b]
    squares: Doubled  # (m, k): b'Wb
    scale: Array  # (m, D + k): the powers of two that the columns were multiplied by
    count: Array  # (m,): the rows that exist
    log_weights: Array  # (m,): the sum of the logarithms of their weights

    @classmethod
    def zeros(cls, backend: Backend, members: int, order: int, targets: int, dtype: Any) -> "Sums":
        xp, shape = backend.xp, (members, order, order + targets)
        return cls(
            backend,
            Doubled(xp.zeros(shape, dtype), xp.zeros(shape, dtype)),
            Doubled(xp.zeros((members, targets)), xp.zeros((members, targets))),
            xp.ones((members, order + targets)),
            xp.zeros(members, xp.int64),
            xp.zeros(members),
        )

    @property
    def shape(self) -> tuple[int, int, int]:
        """m, D and k."""
        members, order, width = self.products.high.shape
        return members, order, width - order

    def arrays(self) -> tuple[Array, ...]:
        products, squares = self.products, self.squares
        doubled = (products.high, products.low, squares.high, squares.low)
        return (*doubled, self.scale, self.count, self.log_weights)

    @classmethod
    def of_arrays(cls, backend: Backend, arrays: Any) -> "Sums":
        high, low, squares_high, squares_low, *others = arrays
        return cls(backend, Doubled(high, low), Doubled(squares_high, squares_low), *others)

    def apply(self, function: Callable[[Array], Array]) -> "Sums":
        return Sums.of_arrays(self.backend, map(function, self.arrays()))

    def __getitem__(self, members: Index) -> "Sums":
        return self.apply(lambda array: array[members])

    def __setitem__(self, members: Index, other: "Sums") -> None:
        for own, new in zip(self.arrays(), other.arrays(), strict=True):
            own[members] = new

    def put(self, members: slice, targets: slice, other: "Sums") -> None:
        """Set some targets of some members. M's own sums come with the first target."""
        order = self.shape[1]
        first = order if targets.start else 0
        columns = slice(first + targets.start, order + targets.stop)
        self.products[members, :, columns] = other.products[:, :, first:]
        self.squares[members, targets] = other.squares
        self.scale[members, columns] = other.scale[:, first:]
        if not first:
            self.count[members], self.log_weights[members] = other.count, other.log_weights

    def on(self, backend: Backend) -> "Sums":
        if backend is self.backend:
            return self
        with backend.session():
            moved = (backend.xp.asarray(self.backend.to_host(array)) for array in self.arrays())
            return Sums.of_arrays(backend, moved)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_host, (self.on(CPU).arrays(),)

    def diagonal(self) -> Array:
        """(m, D + k): the squared norm of every column."""
        design = self.products.high.diagonal(axis1=1, axis2=2).real
        return self.backend.xp.concatenate([design, self.squares.high], axis=1)

    def times(self, factors: Array) -> "Sums":
        """With the columns multiplied by more powers of two, (m, D + k)."""
        order = self.shape[1]
        rows, targets = factors[:, :order, None], factors[:, order:]
        return replace(
            self,
            products=self.products.apply(lambda part: part * rows * factors[:, None, :]),
            squares=self.squares.apply(lambda part: part * targets * targets),
            scale=self.scale * factors,
        )

    def __add__(self, other: "Sums") -> "Sums":
        """On a GPU if either is. If one has a member for each target, so has the result."""
        backend = other.backend if self.backend is CPU else self.backend
        xp, one, other = backend.xp, self.on(backend), other.on(backend)
        with backend.session():
            if one.shape[2] != other.shape[2]:
                one, other = one.by_target(), other.by_target()
            scale = one.scale
            if (scale != other.scale).any():
                # The larger column sets the units, and one of zeros has none.
                own, theirs = (xp.where(s.diagonal() == 0, xp.inf, s.scale) for s in (one, other))
                scale = xp.minimum(own, theirs)
                scale = xp.where(scale == xp.inf, 1.0, scale)
                one, other = (s.times(xp.minimum(scale / s.scale, 1.0)) for s in (one, other))
            return Sums(
                backend,
                one.products + other.products,
                one.squares + other.squares,
                scale,
                one.count + other.count,
                one.log_weights + other.log_weights,
            )

    def by_target(self) -> "Sums":
        """Target t of member m becomes member m * k + t."""
        xp, (members, order, targets) = self.backend.xp, self.shape
        if targets == 1:
            return self
        owners = xp.arange(members * targets) // max(targets, 1)

        def spread(array: Array) -> Array:
            own = xp.moveaxis(array[..., order:], -1, 1).reshape(len(owners), *array.shape[1:-1], 1)
            return xp.concatenate([array[..., :order][owners], own], axis=-1)

        return Sums(
            self.backend,
            self.products.apply(spread),
            self.squares.apply(lambda part: part.reshape(-1, 1)),
            spread(self.scale),
            self.count[owners],
            self.log_weights[owners],
        )

    def without_ones(self) -> "Sums":
        return replace(self, products=self.products[:, 1:, 1:], scale=self.scale[:, 1:])


def _from_host(arrays: tuple[np.ndarray, ...]) -> Sums:
    return Sums.of_arrays(CPU, arrays)


def tally(backend: Backend, weights: Array | None, members: int, rows: int) -> tuple[Array, Array]:
    """A tile's `count` and `log_weights`."""
    xp = backend.xp
    if weights is None:
        return xp.full(members, rows, xp.int64), xp.zeros(members)
    present = weights[:, :, 0] != 0
    logs = xp.log(xp.where(present, weights[:, :, 0], 1.0)).sum(axis=1)
    return present.sum(axis=1) + xp.zeros(members, xp.int64), logs + xp.zeros(members)


def from_kernel(found: Array, xp: Any) -> tuple[Array, Array]:
    """A kernel's sums as `products` and `squares`."""
    order = found.shape[1] - 1
    gram, cross = symmetric(found[:, :order, :order], xp), found[:, :order, order:]
    return xp.concatenate([gram, cross], axis=2), found[:, order, order:]
