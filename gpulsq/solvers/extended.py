"""Matrix products beyond double precision, from ordinary matmuls.

Each operand is cut into slices so short that their products, and any sum of them, are exact
(Ozaki, Ogita, Oishi and Rump, 2012). Only the products of the last remainders round.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from gpulsq.backend.protocol import Array, Backend
from gpulsq.backend.reductions import largest_magnitude
from gpulsq.doubled import Doubled, exact_sum


def power_of_two(values: Array, xp: Array) -> Array:
    """The power of two just above each positive value, and 1 for zero."""
    return xp.ldexp(xp.ones_like(values), xp.clip(xp.frexp(values)[1], -1000, 1000))


def plain_product(backend: Backend, a: Array, x: Array) -> Array:
    """A x. CuPy's `matmul` would first copy an A that is not in C order."""
    if backend.xp is np or a.dtype.kind == "c":
        return a @ x
    return backend.inner(a.swapaxes(1, 2), x)


def extended_product(
    backend: Backend, a: Array, norms: Array, other: Doubled, extra_bits: int
) -> Array:
    """A times `other`, rounded once, for an A whose columns have the given norms (m, d)."""
    units = power_of_two(norms, backend.xp)[:, :, None]
    complex_ = "c" in (a.dtype.kind, other.high.dtype.kind)
    sliced = Sliced(backend, a / units.swapaxes(1, 2), extra_bits, complex_)
    product = sliced.times(other.apply(lambda part: part * units))
    return product.high + product.low


def slice_width(terms: int, complex_: bool) -> int:
    """The most bits in a slice for which a sum of this many products is exact."""
    return (53 - math.ceil(math.log2(max(terms, 1) * (2 if complex_ else 1)))) // 2


class Slices(NamedTuple):
    pieces: list[Array]
    remainders: list[Array]  # before each piece was taken, and after the last

    @classmethod
    def of(
        cls,
        values: Array | Doubled,
        xp: Array,
        width: int,
        count: int,
        axes: tuple[int, ...] = (1,),
        left_only: bool = False,
    ) -> "Slices":
        """Entries along `axes` share a grid. A left operand needs only its last remainder."""
        high = values.high if isinstance(values, Doubled) else values
        # Adding and taking away this constant rounds to the slice's grid.
        shift = power_of_two(largest_magnitude(xp, high, axes), xp)
        shift = shift * (1.5 * 2.0 ** (52 - width) * (1 + 1j if high.dtype.kind == "c" else 1))
        pieces, remainders = [], []
        low = values.low if isinstance(values, Doubled) else None
        rest = high
        for depth in range(count):
            if low is not None and depth == 2:  # the slices have reached the low part
                total = exact_sum(rest, low)
                rest, low = total.high, total.low
            if not left_only:
                remainders.append(rest if low is None else rest + low)
            piece = rest + shift
            piece -= shift
            pieces.append(piece)
            rest, shift = rest - piece, shift * 2.0**-width
        remainders.append(rest if low is None else rest + low)
        return cls(pieces, remainders)

    def product(self, right: "Slices", multiply: Callable[[Array, Array], Array]) -> Doubled:
        """For any bilinear `multiply`, and operands that were cut to the same width and count."""
        count, exact, rounded = len(self.pieces), [], 0.0
        for depth, piece in enumerate([*self.pieces, self.remainders[-1]]):
            exact += [multiply(piece, other) for other in right.pieces[: count - depth]]
            rounded = rounded + multiply(piece, right.remainders[count - depth])
        return sum_of([rounded, *reversed(exact)])


def sum_of(terms: list[Array]) -> Doubled:
    """The sum of arrays that are given from the smallest up."""
    high, low = terms[0], 0.0
    for term in terms[1:]:
        total = exact_sum(high, term)
        high, low = total.high, low + total.low
    return Doubled(high, low)


class Sliced:
    """A stack of matrices, ready for products that are good to `extra_bits` beyond double.

    Each is sliced once, on one grid, for use on either side; so its columns must be of like size.
    """

    def __init__(self, backend: Backend, matrix: Array, extra_bits: int, complex_: bool) -> None:
        self.backend, self.width = backend, slice_width(max(matrix.shape[1:]), complex_)
        self.count = math.ceil(extra_bits / (self.width - 2))
        self.slices = Slices.of(matrix, backend.xp, self.width, self.count, (1, 2), left_only=True)

    def times(self, other: Doubled) -> Doubled:
        return self.slices.product(self._cut(other), partial(plain_product, self.backend))

    def inner(self, other: Doubled) -> Doubled:
        """The conjugate transpose times `other`."""
        return self.slices.product(self._cut(other), self.backend.inner)

    def _cut(self, other: Doubled) -> Slices:
        return Slices.of(other, self.backend.xp, self.width, self.count)
