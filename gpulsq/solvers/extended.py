"""Matrix products beyond double precision, from ordinary matmuls.

Each operand is cut into slices so short that their products, and any sum of them, are exact
(Ozaki, Ogita, Oishi and Rump, 2012). Only the products of the last remainders round. Unlike there,
a matrix is sliced once, on one grid, for use on either side; so its columns must be of like size.
"""

import math

from gpulsq.backend.protocol import Array, Backend
from gpulsq.doubled import Doubled, exact_sum


def power_of_two(values: Array, xp: Array) -> Array:
    """The power of two just above each positive value, and 1 for zero."""
    return xp.ldexp(xp.ones_like(values), xp.clip(xp.frexp(values)[1], -1000, 1000))


def extended_product(
    backend: Backend, a: Array, norms: Array, other: Doubled, extra_bits: int
) -> Array:
    """A times `other`, rounded once, for an A whose columns have the given norms (m, d)."""
    units = power_of_two(norms, backend.xp)[:, :, None]
    complex_ = "c" in (a.dtype.kind, other.high.dtype.kind)
    sliced = Sliced(backend, a / units.swapaxes(1, 2), extra_bits, complex_)
    product = sliced.times(other.apply(lambda part: part * units))
    return product.high + product.low


class Sliced:
    """A stack of matrices, ready for products that are good to `extra_bits` beyond double."""

    def __init__(self, backend: Backend, matrix: Array, extra_bits: int, complex_: bool) -> None:
        self.backend = backend
        terms = max(*matrix.shape[1:], 1) * (2 if complex_ else 1)
        self.width = (53 - math.ceil(math.log2(terms))) // 2
        self.count = math.ceil(extra_bits / (self.width - 2))
        self.slices, remainders = self._cut(matrix, (1, 2), keep_remainders=False)
        self.slices.append(remainders[-1])

    def times(self, other: Doubled) -> Doubled:
        return self._product(other, self.backend.xp.matmul)

    def inner(self, other: Doubled) -> Doubled:
        """The conjugate transpose times `other`."""
        return self._product(other, self.backend.inner)

    def _cut(
        self, values: Array, axes: tuple[int, ...], keep_remainders: bool
    ) -> tuple[list[Array], list[Array]]:
        xp = self.backend.xp
        # Adding and taking away this constant rounds to the slice's grid.
        shift = power_of_two(xp.abs(values).max(axis=axes, keepdims=True), xp)
        shift = shift * (1.5 * 2.0 ** (52 - self.width))
        if values.dtype.kind == "c":
            shift = shift * (1 + 1j)
        slices, remainders = [], [values]
        for _ in range(self.count):
            piece = remainders[-1] + shift
            piece -= shift
            slices.append(piece)
            remainders = [*(remainders if keep_remainders else []), remainders[-1] - piece]
            shift = shift * 2.0**-self.width
        return slices, remainders

    def _product(self, other: Doubled, multiply: Array) -> Doubled:
        slices, remainders = self._cut(other.high, (1,), keep_remainders=True)
        exact, rounded = [], 0.0
        for depth, piece in enumerate(self.slices):
            exact += [multiply(piece, right) for right in slices[: self.count - depth]]
            rounded = rounded + multiply(piece, remainders[self.count - depth] + other.low)
        high, low = rounded, 0.0
        for term in reversed(exact):
            total = exact_sum(high, term)
            high, low = total.high, low + total.low
        return Doubled(high, low)
