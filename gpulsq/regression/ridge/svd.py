"""Decompositions that stay accurate when a matrix's rows are in wildly different units.

A library SVD is accurate relative to the largest singular value, so a feature in units of 1e9
would cost every other feature nine digits.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from gpulsq.backend.protocol import Array, Backend

# Eigenvalues of a Gram matrix down to this share of the largest are good to about 1e-12.
RESOLVED_SHARE = 1e-4
# One projection shrinks what it removes by at least this many bits.
PROJECTION_BITS = 40
MOST_PROJECTIONS = 16


class Graded(NamedTuple):
    """matrix @ right = left * values, and matrix @ null is noise."""

    left: Array  # (d, r)
    values: Array  # (r,), descending
    right: Array  # (m, r)
    null: Array  # (m, m - r)


def graded_svd(
    backend: Backend,
    matrix: Array,
    is_noise: Callable[[Array], Array] | None = None,
    most: float = math.inf,
) -> Graded:
    """The SVD of a (d, m) matrix, by rotating its columns until they are orthogonal.

    As in one-sided Jacobi, each row then has rounding errors of its own size alone. Each round
    takes its rotation from a Gram matrix, keeps the large columns, and goes on with the others.
    `is_noise` says which of the columns it is given count as zero; `most` is the rank, if known.
    """
    xp, (rows, columns) = backend.xp, matrix.shape
    left, right = xp.empty((columns, rows)).T, xp.empty((columns, columns)).T
    values, turned = xp.empty(columns), None
    rank, end = 0, columns  # the null vectors fill `right` from its end
    while rank < min(end, most) and (size := _largest(matrix)):
        unit = 2.0 ** min(1000, -math.frexp(size)[1]) if not 1e-100 < size < 1e100 else 1.0
        gram = backend.gram((matrix if unit == 1 else matrix * unit)[None])
        squares, rotation = (part[0, ..., ::-1] for part in backend.eigh(gram))
        del gram
        rotation = xp.ascontiguousarray(rotation)
        matrix, turned = matrix @ rotation, rotation if turned is None else turned @ rotation
        large = int((squares >= RESOLVED_SHARE * squares[0]).sum())
        kept: Array = slice(0, large)
        if is_noise is not None and (noise := is_noise(matrix[:, :large])).any():
            kept, dropped = backend.nonzero(~noise), backend.nonzero(noise)
            end -= len(dropped)
            right[:, end : end + len(dropped)] = turned[:, dropped]
        found = xp.sqrt(squares[kept]) / unit
        new = slice(rank, rank + len(found))
        xp.divide(matrix[:, kept], found, out=left[:, new])
        values[new], right[:, new], rank = found, turned[:, kept], new.stop
        matrix, turned = matrix[:, large:].copy(), turned[:, large:].copy()
        if 0 < rank < min(end, most):
            _deflate(matrix, turned, Graded(left[:, :rank], values[:rank], right[:, :rank], None))
        if is_noise is not None and rank < end and (noise := is_noise(matrix)).any():
            kept, dropped = backend.nonzero(~noise), backend.nonzero(noise)
            end -= len(dropped)
            right[:, end : end + len(dropped)] = turned[:, dropped]
            matrix, turned = matrix[:, kept], turned[:, kept]
    right[:, rank:end] = xp.eye(columns) if turned is None else turned
    return Graded(left[:, :rank], values[:rank], right[:, :rank], right[:, rank:])


def _largest(matrix: Array) -> float:
    return max(float(matrix.max()), -float(matrix.min())) if matrix.size else 0.0


def _deflate(matrix: Array, turned: Array, done: Graded) -> None:
    """Take out of `matrix` what rounding left of the finished directions.

    A remnant is multiplied by the large singular value when X meets the small direction, so it
    must fall by the square of their ratio.
    """
    top = math.log2(float(done.values[0]))
    for count in range(1, MOST_PROJECTIONS + 1):
        overlap = done.left.T @ matrix
        matrix -= done.left @ overlap
        turned -= done.right @ (overlap / done.values[:, None])
        size = _largest(matrix)
        if not size or 2 * (top - math.log2(size)) <= count * PROJECTION_BITS:
            return


def complement(backend: Backend, vectors: Array) -> Array:
    """An orthonormal basis (d, d - q) of what is orthogonal to q independent vectors (d, q).

    Householder reflections onto each vector's largest entry never mix unrelated features.
    """
    xp, (rows, count) = backend.xp, vectors.shape
    normals = (vectors / xp.abs(vectors).max(axis=0)).T.copy()
    free = xp.ones(rows, bool)
    for step in range(count):
        normal = normals[step] * free
        pivot = xp.arange(rows) == xp.abs(normal).argmax()
        normal = normal / xp.abs(normal).max()
        normal += pivot * xp.copysign(xp.sqrt(normal @ normal), normal)
        normals[step] = normal = normal / xp.sqrt(normal @ normal)
        normals[step + 1 :] -= 2 * (normals[step + 1 :] @ normal)[:, None] * normal
        free &= ~pivot
    # The product of the reflections is I - N T N' (the compact WY form).
    triangle = xp.triu(normals @ normals.T, 1) + xp.eye(count) / 2
    kept = backend.nonzero(free)
    basis = -normals.T @ (backend.invert_upper(triangle[None])[0] @ normals[:, kept])
    basis[kept, xp.arange(len(kept))] += 1
    return basis
