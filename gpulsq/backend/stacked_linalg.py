"""The factorizations that CuPy would loop over, as array code along the batch axis.

Nothing here branches on a value, so nothing waits for the device.
"""

from collections.abc import Callable
from typing import Any

from gpulsq.backend.protocol import Array
from gpulsq.backend.reductions import largest_magnitude

# With a column's largest entry near one, a remainder below this is nothing to it, and has squares
# too near underflow to make an orthogonal reflector.
NEGLIGIBLE_NORM = 2.0**-450
# Scales stay within this power of two, so that they and their reciprocals are normal numbers.
LARGEST_EXPONENT = 1000


def adjoint(a: Array) -> Array:
    return (a.conj() if a.dtype.kind == "c" else a).swapaxes(-1, -2)


def abs_squared(a: Array) -> Array:
    return a.real * a.real + a.imag * a.imag if a.dtype.kind == "c" else a * a


def binary_scale(xp: Any, a: Array, axes: tuple[int, ...]) -> Array:
    """Powers of two that bring the largest entry along `axes` near one."""
    largest = largest_magnitude(xp, a, axes)
    exponent = xp.frexp(largest)[1].clip(-LARGEST_EXPONENT, LARGEST_EXPONENT)
    return xp.ldexp(xp.ones_like(largest), -exponent)


def _phase(xp: Any, z: Array) -> Array:
    """z / |z|, and one where z is so small that the quotient would lose digits."""
    size = xp.abs(z)
    return xp.where(size > NEGLIGIBLE_NORM**2, z / size, 1.0)


def _reflect(columns: Array, v: Array) -> None:
    """Applies I - v v' in place; both arguments hold their vectors along the last axis."""
    columns -= (columns * v.conj()).sum(axis=2, keepdims=True) * v


def _householder(xp: Any, a: Array) -> tuple[Array, list[Array]]:
    """R, and the reflectors whose product is Q (Golub and Van Loan's algorithm 5.2.1)."""
    scale = binary_scale(xp, a, (1,))
    columns = xp.ascontiguousarray((a * scale).swapaxes(1, 2))
    order = min(a.shape[1:])
    reflectors = []
    for j in range(order):
        x = columns[:, j : j + 1, j:]
        norm = xp.sqrt(abs_squared(x).sum(axis=2, keepdims=True))
        live, head = norm > NEGLIGIBLE_NORM, x[:, :, :1]
        weight = xp.where(live, 1.0 / xp.sqrt(norm * (norm + xp.abs(head))), 0.0)
        shift = _phase(xp, head) * norm
        v = x * weight
        v[:, :, :1] += shift * weight
        head[...] = xp.where(live, -shift, head)
        _reflect(columns[:, j + 1 :, j:], v)
        reflectors.append(v)
    return xp.triu(columns[:, :, :order].swapaxes(1, 2)) / scale, reflectors


def qr_upper(xp: Any, a: Array) -> Array:
    return _householder(xp, a)[0]


def qr(xp: Any, a: Array) -> tuple[Array, Array]:
    """The thin QR. Q is orthonormal whatever the rank."""
    upper, reflectors = _householder(xp, a)
    columns = xp.empty((len(a), len(reflectors), a.shape[1]), a.dtype)
    columns[...] = xp.eye(*columns.shape[1:])
    for j in reversed(range(len(reflectors))):
        _reflect(columns[:, j:, j:], reflectors[j])
    return columns.swapaxes(1, 2), upper


def dilation(xp: Any, a: Array) -> Array:
    """[[0, A'], [A, 0]] for square A: its eigenvalues are the singular values, with both signs."""
    zero = xp.zeros(a.shape, a.dtype)
    halves = [xp.concatenate(row, axis=2) for row in ([zero, adjoint(a)], [a, zero])]
    return xp.concatenate(halves, axis=1)


def upper_half(xp: Any, eigenvalues: Array) -> Array:
    """The descending singular values among the ascending eigenvalues of a dilation."""
    return xp.maximum(eigenvalues[:, ::-1][:, : eigenvalues.shape[1] // 2], 0.0)


def square_svd(
    xp: Any, a: Array, eigh: Callable[[Array], tuple[Array, Array]]
) -> tuple[Array, Array, Array]:
    """The SVD from one batched eigendecomposition, without squaring the condition number.

    The dilation has the eigenvectors (v, u) and (v, -u), which rounding mixes by eps / s. A QR of
    the v in descending order makes them orthonormal and leaves A V = U S wrong by eps alone, so a
    QR of A V gives U. Jacobi sweeps would need a wait each, or a count fit for the worst case.
    """
    order = a.shape[1]
    values, vectors = eigh(dilation(xp, a))
    v = qr(xp, vectors[:, :order, ::-1][:, :, :order])[0]
    u, upper = qr(xp, a @ v)
    u = u * _phase(xp, upper.diagonal(0, 1, 2))[:, None, :]
    return u, upper_half(xp, values), adjoint(v)
