"""Decompositions that stay accurate when a matrix's rows are in wildly different units.

A library SVD is accurate relative to the largest singular value, so a feature in units of 1e9
would cost every other feature nine digits.
"""

import math
from operator import add
from typing import NamedTuple

from gpulsq.backend.protocol import Array, Backend
from gpulsq.operand import cut

# Eigenvalues of a Gram matrix down to this share of the largest are good to about 1e-12.
RESOLVED_SHARE = 1e-4
# One projection shrinks what it removes by at least this many bits.
PROJECTION_BITS = 40
MOST_PROJECTIONS = 16


class Graded(NamedTuple):
    """matrix @ right = left * values, and matrix @ null is what lies past the rank."""

    left: Array  # (d, r)
    values: Array  # (r,), descending
    right: Array  # (m, r)
    null: Array  # (m, m - r)


def graded_svd(
    backend: Backend,
    matrix: Array,
    most: float = math.inf,
    eigen: tuple[Array, Array] | None = None,
) -> Graded:
    """The SVD of a (d, m) matrix, by rotating its columns until they are orthogonal.

    As in one-sided Jacobi, each row then has rounding errors of its own size alone. Each round
    takes its rotation from a Gram matrix, keeps the large columns, and goes on with the others.
    It decides no rank: `most` is that, where it is below m.
    `eigen` is `gram_eigen` of the matrix's Gram matrix, where the caller has it.
    """
    xp, (rows, columns) = backend.xp, matrix.shape
    left, right = xp.empty((columns, rows)).T, xp.empty((columns, columns)).T
    values, turned = xp.empty(columns), None
    rank, end = 0, min(columns, most)
    while rank < end and (size := _largest(matrix)):
        in_range = eigen is not None or 1e-100 < size < 1e100
        unit = 1.0 if in_range else 2.0 ** min(1000, -math.frexp(size)[1])
        if eigen is None:
            eigen = gram_eigen(backend, _gram(backend, matrix if in_range else matrix * unit))
        (squares, rotation), eigen = eigen, None
        matrix = _product(backend, matrix, rotation)
        turned = rotation if turned is None else turned @ rotation
        large = int((squares >= RESOLVED_SHARE * squares[0]).sum())
        found, new = xp.sqrt(squares[:large]) / unit, slice(rank, rank + large)
        xp.divide(matrix[:, :large], found, out=left[:, new])
        values[new], right[:, new], rank = found, turned[:, :large], new.stop
        matrix, turned = matrix[:, large:], turned[:, large:].copy()
        if rank < end:
            _deflate(matrix, turned, Graded(left[:, :rank], values[:rank], right[:, :rank], None))
    right[:, rank:] = xp.eye(columns) if turned is None else turned
    return Graded(left[:, :rank], values[:rank], right[:, :rank], right[:, rank:])


def gram_eigen(backend: Backend, gram: Array) -> tuple[Array, Array]:
    """Descending eigenvalues (m,) and their vectors (m, m), of a Gram matrix (1, m, m)."""
    squares, rotation = (part[0, ..., ::-1] for part in backend.eigh(gram))
    return squares, backend.xp.ascontiguousarray(rotation)


def long_runs(backend: Backend, rows: int, columns: int) -> list[slice]:
    """Runs of a tall matrix's rows that share out its products among the cores."""
    return cut(rows, max(2 * columns, backend.tile_elements // max(1, columns)))


def _gram(backend: Backend, matrix: Array) -> Array:
    runs = long_runs(backend, *matrix.shape)
    return backend.fold(lambda run: backend.gram(matrix[None, run]), runs, add)


def _product(backend: Backend, matrix: Array, square: Array) -> Array:
    """With contiguous columns, which are what each round keeps or goes on with."""
    found = backend.xp.empty(matrix.shape[::-1])

    def fill(run: slice) -> None:
        found[:, run] = square.T @ matrix[run].T

    backend.each(fill, long_runs(backend, *matrix.shape))
    return found.T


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
        matrix -= (overlap.T @ done.left.T).T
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
