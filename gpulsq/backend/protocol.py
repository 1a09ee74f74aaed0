"""What a device provides. Everything else is written once, against this protocol.

Matrices always come as stacks, with exactly one leading axis, in float64 or complex128. No method
but `to_host` and `nonzero` may wait for the device, none writes to its arguments, and a bad member
of a stack (NaN, singular) neither raises nor affects the others.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

Array: TypeAlias = Any  # a NumPy or CuPy array
Item = TypeVar("Item")
Part = TypeVar("Part")


class Backend(Protocol):
    name: str  # "cpu" or "cuda:N"
    xp: Any  # the numpy or cupy module
    tile_elements: int  # how many numbers of the input one step of a pass takes
    piece_elements: int  # how many numbers one array of factors or solutions may hold

    def session(self, order: int = 0) -> AbstractContextManager[None]:
        """Wraps all work on this device. Floating-point warnings are off inside; it may nest.

        `order` is the size of the square factors to come, a hint for how to use threads.
        """

    def place(self, array: Array) -> Array:
        """A whole input, on this device if that is worthwhile. Otherwise `load` streams it."""

    def load(self, block: Array, dtype: np.dtype[Any]) -> Array:
        """A block of a placed input, on this device as `dtype`, with NaN for masked entries.

        The result may be a view, and has any strides that `matmul` takes at full speed.
        """

    def to_host(self, array: Array) -> np.ndarray:
        """`array` as a NumPy array. Waits for the device."""

    def nonzero(self, mask: Array) -> Array:
        """The positions where a 1-D mask is true, on this device. Waits for the device."""

    def each(self, work: Callable[[Item], Part], items: Sequence[Item]) -> list[Part]:
        """`work` on every item, possibly in parallel; the results are in order."""

    def fold(
        self,
        work: Callable[[Item], Part],
        items: Sequence[Item],
        combine: Callable[[Part, Part], Part],
    ) -> Part:
        """`work` on every item, combined in a fixed order, with few parts alive at a time."""

    def gram(self, a: Array) -> Array:
        """A'A, both triangles: (m, n, d) -> (m, d, d). Here and below, ' also conjugates."""

    def inner(self, a: Array, b: Array) -> Array:
        """A'B: (m or 1, n, d), (m, n, k) -> (m, d, k)."""

    def squares(self, a: Array) -> Array:
        """The squared norm of each column: (m, n, d) -> real (m, d)."""

    def inverse_cholesky(self, gram: Array) -> Array:
        """The upper triangular P with P' gram P = I. Members that fail hold a NaN."""

    def invert_upper(self, upper: Array) -> Array:
        """The inverse of upper triangular matrices. Singular members hold a NaN or an Inf."""

    def qr_upper(self, a: Array) -> Array:
        """R of a Householder QR of finite matrices: (m, n, d) -> (m, min(n, d), d)."""

    def eigh(self, gram: Array) -> tuple[Array, Array]:
        """Ascending eigenvalues (m, d) and eigenvectors (m, d, d) of finite Hermitian matrices."""

    def svd(self, a: Array) -> tuple[Array, Array, Array]:
        """The thin SVD of finite matrices, tall or wide: orthonormal U, descending s, and V'."""

    def singular_values(self, a: Array) -> Array:
        """The s of `svd` alone."""
