"""A'B in doubled precision from ordinary matmuls, with each column sliced on its own grid.

The method is that of `solvers.extended`. Two slices suffice, since no sum here is long.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from gpulsq.backend.protocol import Array, Backend
from gpulsq.doubled import Doubled, exact_sum
from gpulsq.solvers.extended import power_of_two


class Slices(NamedTuple):
    first: Array
    second: Array
    leading: Array  # their sum
    rest: Array

    @classmethod
    def of(cls, values: Array | Doubled, xp: Any) -> "Slices":
        high = values.high if isinstance(values, Doubled) else values
        complex_ = high.dtype.kind == "c"
        width = (53 - math.ceil(math.log2(max(high.shape[1], 1) * (1 + complex_)))) // 2
        # Adding and taking away this constant rounds to the slice's grid.
        shift = power_of_two(xp.abs(high).max(axis=1, keepdims=True), xp)
        shift = shift * (1.5 * 2.0 ** (52 - width) * (1 + 1j if complex_ else 1))
        first = high + shift
        first -= shift
        rest, shift = high - first, shift * 2.0**-width
        second = rest + shift
        second -= shift
        rest -= second
        if isinstance(values, Doubled):
            rest += values.low
        return cls(first, second, first + second, rest)


def inner(backend: Backend, left: Any, right: Any) -> Doubled:
    """left' right, for stacks that are arrays, `Doubled` or `Slices`."""
    return _product(backend.inner, _sliced(left, backend), _sliced(right, backend))


def dots(backend: Backend, left: Any, right: Any) -> Doubled:
    """The real part of the diagonal of `inner`."""
    return _product(
        lambda one, other: (one.conj() * other).real.sum(axis=1),
        _sliced(left, backend),
        _sliced(right, backend),
    )


def gram(backend: Backend, a: Slices) -> Doubled:
    """`inner(a, a)`, at half the cost."""

    def both_ways(half: Array) -> Array:
        return half + half.conj().swapaxes(1, 2)

    return _assembled(
        backend.gram(a.first),
        both_ways(backend.inner(a.first, a.second)),
        backend.gram(a.second),
        both_ways(backend.inner(a.leading + a.rest * 0.5, a.rest)),
    )


def rounded(value: Doubled) -> Array:
    return value.high + value.low


def adjoint(value: Doubled) -> Doubled:
    return value.apply(lambda part: part.conj().swapaxes(1, 2))


def joined(parts: list[Doubled], axis: int, xp: Any) -> Doubled:
    highs, lows = [part.high for part in parts], [part.low for part in parts]
    return Doubled(xp.concatenate(highs, axis=axis), xp.concatenate(lows, axis=axis))


def _sliced(values: Any, backend: Backend) -> Slices:
    return values if isinstance(values, Slices) else Slices.of(values, backend.xp)


def _product(multiply: Callable[[Array, Array], Array], left: Slices, right: Slices) -> Doubled:
    return _assembled(
        multiply(left.first, right.first),
        multiply(left.first, right.second) + multiply(left.second, right.first),
        multiply(left.second, right.second),
        multiply(left.leading, right.rest) + multiply(left.rest, right.leading + right.rest),
    )


def _assembled(large: Array, middle: Array, small: Array, inexact: Array) -> Doubled:
    return exact_sum(large, middle) + exact_sum(small, inexact)
