"""Doubled precision: a number held as the unevaluated sum of two doubles.

The arithmetic is Dekker's (1971). It uses only operators, so the parts may be floats, NumPy or
CuPy arrays, or the values of a kernel that is being compiled.
"""

from collections.abc import Callable
from typing import Any

_SPLITTER = 2.0**27 + 1


class Doubled:
    __slots__ = ("high", "low")
    __array_ufunc__ = None  # an array on the left must not take this for an element

    def __init__(self, high: Any, low: Any) -> None:
        self.high = high
        self.low = low

    def __add__(self, other: Any) -> "Doubled":
        if isinstance(other, Doubled):
            total = exact_sum(self.high, other.high)
            return _renormalized(total.high, total.low + (self.low + other.low))
        total = exact_sum(self.high, other)
        return _renormalized(total.high, total.low + self.low)

    def __neg__(self) -> "Doubled":
        return Doubled(-self.high, -self.low)

    def __sub__(self, other: Any) -> "Doubled":
        return self + -other

    def __mul__(self, other: Any) -> "Doubled":
        if isinstance(other, Doubled):
            product = exact_product(self.high, other.high)
            return Doubled(
                product.high, product.low + (self.high * other.low + self.low * other.high)
            )
        product = exact_product(self.high, other)
        return Doubled(product.high, product.low + self.low * other)

    def inverse_root(self, estimate: Any) -> "Doubled":
        """1 / sqrt(self), by a Newton step from an `estimate` that is good to double precision."""
        near_one = self * estimate * estimate
        excess = (near_one.high - 1.0) + near_one.low
        return _renormalized(estimate, estimate * excess * (excess * 0.375 - 0.5))

    def total(self) -> "Doubled":
        """The sum of arrays along axis 1, pairwise. It overwrites the terms."""
        count = self.high.shape[1]
        while count > 1:
            half = count // 2
            self[:, :half] = self[:, :half] + self[:, count - half : count]
            count -= half
        return self[:, 0]

    def apply(self, exact: Callable[[Any], Any]) -> "Doubled":
        """A function that does not round (indexing, a power of two) applied to both parts."""
        return Doubled(exact(self.high), exact(self.low))

    def __getitem__(self, index: Any) -> "Doubled":
        return Doubled(self.high[index], self.low[index])

    def __setitem__(self, index: Any, value: "Doubled") -> None:
        self.high[index] = value.high
        self.low[index] = value.low


def exact_sum(a: Any, b: Any) -> Doubled:
    total = a + b
    from_b = total - a
    return Doubled(total, (a - (total - from_b)) + (b - from_b))


def exact_product(a: Any, b: Any) -> Doubled:
    if hasattr(a, "fused_multiply_add"):
        product = a * b
        return Doubled(product, a.fused_multiply_add(b, -product))
    if _is_complex(a) and _is_complex(b):
        return exact_product(a.real, b) + exact_product(a.imag, b * 1j)
    product = a * b
    a_high, a_low = _halves(a)
    b_high, b_low = _halves(b)
    return Doubled(
        product, ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    )


def plus_product(total: Doubled, a: Any, b: Any) -> Doubled:
    """total + a b in four operations, for a kernel's values, where a and b may be doubled.

    The sum must start from an anchor of over twice any partial sum's size. Its high part then
    stays within a factor of three, so that the change in it is exact (Rump, 2009).
    """
    u, v = (getattr(factor, "high", factor) for factor in (a, b))
    high = u.fused_multiply_add(v, total.high)
    lost = u.fused_multiply_add(v, total.high - high)
    if isinstance(a, Doubled):
        lost = a.low.fused_multiply_add(v, lost)
    if isinstance(b, Doubled):
        lost = b.low.fused_multiply_add(u, lost)
    return Doubled(high, total.low + lost)


def _halves(value: Any) -> tuple[Any, Any]:
    stretched = value * _SPLITTER
    high = stretched - (stretched - value)
    return high, value - high


def _renormalized(high: Any, low: Any) -> Doubled:
    total = high + low
    return Doubled(total, low - (total - high))


def _is_complex(value: Any) -> bool:
    return hasattr(value, "dtype") and value.dtype.kind == "c"
