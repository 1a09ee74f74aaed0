"""A'B in doubled precision, with each column sliced on its own grid.

Two slices suffice, since no sum here is long.
"""

from typing import Any

from gpulsq.backend.protocol import Array, Backend
from gpulsq.doubled import Doubled
from gpulsq.solvers.extended import Slices, slice_width, sum_of


def sliced(values: Array | Doubled | Slices, xp: Any, left_only: bool = False) -> Slices:
    if isinstance(values, Slices):
        return values
    high = values.high if isinstance(values, Doubled) else values
    width = slice_width(high.shape[1], high.dtype.kind == "c")
    return Slices.of(values, xp, width, 2, left_only=left_only)


def inner(backend: Backend, left: Any, right: Any) -> Doubled:
    """left' right, for stacks that are arrays, `Doubled` or `Slices`."""
    return sliced(left, backend.xp, True).product(sliced(right, backend.xp), backend.inner)


def dots(backend: Backend, left: Any, right: Any) -> Doubled:
    """The real part of the diagonal of `inner`."""
    return sliced(left, backend.xp, True).product(
        sliced(right, backend.xp), lambda one, other: (one.conj() * other).real.sum(axis=1)
    )


def gram(backend: Backend, a: Slices) -> Doubled:
    """`inner(a, a)`, at half the cost."""
    (first, second), (whole, _, rest) = a

    def both_ways(left: Array, right: Array) -> Array:
        half = backend.inner(left, right)
        return half + half.conj().swapaxes(1, 2)

    inexact = both_ways(whole - rest * 0.5, rest) + backend.gram(second)
    return sum_of([inexact, both_ways(first, second), backend.gram(first)])


def rounded(value: Doubled) -> Array:
    return value.high + value.low


def adjoint(value: Doubled) -> Doubled:
    return value.apply(lambda part: part.conj().swapaxes(1, 2))


def joined(parts: list[Doubled], axis: int, xp: Any) -> Doubled:
    highs, lows = [part.high for part in parts], [part.low for part in parts]
    return Doubled(xp.concatenate(highs, axis=axis), xp.concatenate(lows, axis=axis))
