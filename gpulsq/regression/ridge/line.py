"""A fit at one penalty by the solver of `solve`, with the intercept taken out of the norm."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpulsq.backend.devices import backend_of
from gpulsq.backend.protocol import Array, Solved
from gpulsq.batch import stacks
from gpulsq.options import solve_options
from gpulsq.problem import Problem
from gpulsq.regression.ridge.svd import graded_svd
from gpulsq.solvers import small
from gpulsq.solvers.answer import Answer
from gpulsq.solvers.system import System

CHECKED_ROWS = 256
ROUNDING_SHARE = 0.01  # of the fit: what rounding the shortest coefficients may move it by


class Singular(NamedTuple):
    """What the singular values of the centred X come from. They cost more than the fit."""

    rank: int
    source: Array  # the values themselves, or a root (d, r) of the Gram matrix's pseudoinverse
    null: Array | None = None  # (d, q): what is still to be projected out of that root

    def values(self) -> Array:
        """As many as the rank, in descending order."""
        if self.source.ndim == 1:
            return self.source
        root, backend = self.source, backend_of(self.source)
        if self.null is not None:
            root = root - self.null @ _projection(self.null, root)
        return 1 / graded_svd(backend, root, most=self.rank).values[: self.rank][::-1]


class Line(NamedTuple):
    """On the problem's device."""

    coef: Array  # (d, k)
    intercept: Array | None  # (k,)
    method: int
    singular: Singular | None = None  # without a penalty

    def moved(self, move: Callable[[Array], Array]) -> "Line":
        def each(*arrays: Array) -> list[Array]:
            return [None if array is None else move(array) for array in arrays]

        coef, intercept = each(self.coef, self.intercept)
        singular = self.singular and Singular(self.singular.rank, *each(*self.singular[1:]))
        return Line(coef, intercept, self.method, singular)


def from_solver(
    found: Solved | Answer,
    spaces: tuple[Array, Array] | None,
    first: int,
    system: System | None = None,
) -> Line | None:
    """The solver's x is shortest with the intercept counted. `spaces` come without a penalty."""
    x, rank, singular = found.x[0], int(found.rank[0]), None
    null = None
    if first and rank < len(x):
        if spaces is None:  # the penalty was lost in rounding
            return None
        null = spaces[1][0, :, : len(x) - rank]
        slide = null @ _projection(null[1:], x[1:])
        x, null = (x - slide, null[1:]) if _keeps_the_fit(system, x, slide) else (x, null[1:])
    if spaces is not None:
        singular = Singular(rank - first, spaces[0][0, first:, :rank], null)
    return Line(x[first:], x[0] if first else None, int(found.method[0]), singular)


def _keeps_the_fit(system: System | None, x: Array, slide: Array) -> bool:
    """On some of the rows. A long slide along a direction that is only nearly null does not."""
    if system is None:  # the kernel vouches only for exact dependence
        return True
    _, rows, columns, _ = system.shape
    step = max(rows // (CHECKED_ROWS + columns), 1)
    a = system.without_targets().weighted(slice(0, rows, step))[0][0]
    xp, share = system.backend.xp, system.problem.tolerance**0.5
    size, eps = xp.abs(a @ x).max(), np.finfo(system.problem.real_dtype).eps
    before, after = (eps * (xp.abs(a) @ xp.abs(own)).max() for own in (x, x - slide))
    # Under a penalty, x may have passed the solver's test of its rounding by luck alone.
    allowed = 0.0 if system.problem.options.ridge else 2 * before
    survives_rounding = after <= xp.maximum(allowed, ROUNDING_SHARE * size)
    return bool((xp.abs(a @ slide).max() <= share * size) & survives_rounding)


def _projection(a: Array, b: Array) -> Array:
    """The x that brings a x nearest to b."""
    options, device = solve_options(), backend_of(a).name
    found = small.find(a, b, None, options, device)
    return (found or stacks.find_answer(Problem(a, b, None, options, device))).x[0]
