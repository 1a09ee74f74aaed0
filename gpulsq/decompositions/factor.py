"""A factored design, for solving again and for the pieces of the mathematics."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gpulsq.backend.devices import backend_of
from gpulsq.backend.protocol import Array
from gpulsq.batch import stacks
from gpulsq.errors import InputError, NonFiniteError, ShapeError
from gpulsq.inputs import frames
from gpulsq.operand import Index
from gpulsq.options import Options
from gpulsq.problem import Problem, numeric_array, working_type
from gpulsq.result import Solution
from gpulsq.solvers import auto, on_card, small
from gpulsq.solvers.answer import Answer
from gpulsq.solvers.factorization import Part
from gpulsq.solvers.fingerprint import watch
from gpulsq.solvers.system import KERNEL_COLUMNS, System

# An A up to this size is copied, so that the caller may reuse theirs. A larger one is watched.
COPIED_BYTES = 32 << 20
AFRESH_COLUMNS = 16


class Factor:
    """A matrix, or a stack of them, factored once. Made by `gpulsq.factor`.

    Refinement reads A again, so a Factor keeps it: a copy up to 32 MB, and otherwise the caller's
    own array, which must then stay as it is (a checksum catches a change).

    Attributes:
        rank, cond, method: as in `Solution`, one for each matrix.
    """

    _index: Any = None  # A's, if it was a pandas frame
    _unchanged: Callable[[], bool] | None = None  # None where A is the factor's own

    def __init__(
        self, a: Any, weights: Any, options: Options, device: str | None, index: Any = None
    ) -> None:
        self._index = index
        a = numeric_array(a, "A")
        watched = a.nbytes > COPIED_BYTES
        self._a = a if watched else _copy(a)
        self._weights = None if weights is None else _copy(numeric_array(weights, "weights"))
        if self._weights is not None and self._weights.ndim >= a.ndim:
            raise ShapeError(
                f"weights has shape {self._weights.shape}, but must have fewer axes than A. For "
                "weights that differ between targets, use gpulsq.solve."
            )
        self._options, self._device = options, device
        no_targets = np.empty((*a.shape[:1], 0), a.dtype)
        summary = small.solve(self._a, no_targets, self._weights, options, device)
        if summary is None:
            with self._problem.backend.session(self._problem.order):
                self._unchanged = watch(self._problem) if watched else None
                afresh = self._solves_afresh(0)
                answer = stacks.find_answer(self._problem) if afresh else self._factors()
                if self._system.masked or not self._problem.rows:
                    answer.forget_rowless(self._system)
                summary = stacks.solution(self._problem, answer)
        self.rank, self.cond, self.method = summary.rank, summary.cond, summary.method

    @cached_property
    def _problem(self) -> Problem:
        return Problem(self._a, None, self._weights, self._options, self._device)

    @cached_property
    def _system(self) -> System:
        return System.whole(self._problem, self._problem.source)

    @cached_property
    def _pieces(self) -> list[tuple[Index, list[Part]]]:
        system = self._system
        runs = auto.pieces(system) if system.shape[0] else []
        return system.backend.each(lambda run: (run, auto.factorize(system.select(run))), runs)

    def _factors(self) -> Answer:
        answer = Answer(self._problem, self._system.shape[0], 0)
        for _, parts in self._pieces:
            for part in parts:
                answer.record_factor(part)
        return answer

    def _solves_afresh(self, targets: int) -> bool:
        """Whether a kernel forms A'A in about the time that the pass for A'b takes anyway."""
        problem, (members, rows, columns, _) = self._problem, self._system.shape
        cheap = columns <= max(AFRESH_COLUMNS * (1 if members == 1 else 3), 2 * targets)
        suits = (
            cheap if columns <= rows else targets > columns
        ) and problem.order <= KERNEL_COLUMNS
        suits = suits and not problem.options.factors_rows
        return suits and bool(
            problem.backend.kernels(problem.work) or on_card.serves_members(problem)
        )

    def solve(self, b: Any) -> Solution:
        """What `gpulsq.solve(A, b)` gives with these options, for b (..., n) or (..., n, k)."""
        if self._index is not None:
            _, b = frames.arrays(A=self._index, b=b)
        b, weights, options = numeric_array(b, "b"), self._weights, self._options
        if found := small.solve(self._a, b, weights, options, self._device):
            return found
        problem = Problem(self._a, b, weights, options, self._device, placed_as=self._problem)
        with problem.backend.session(problem.order):
            self._check_unchanged()
            whole = System.whole(problem, problem.source)
            afresh = problem.work and self._solves_afresh(whole.shape[3])
            # Targets with gaps have other rows than were factored.
            if afresh or stacks.targets_with_gaps(problem) is not None:
                return stacks.solve(problem)
            answer = Answer(problem, whole.shape[0], whole.shape[3])
            fields = {"problem": problem, "source": whole.source, "targets": whole.targets}

            def solve_piece(piece: tuple[Index, list[Part]]) -> None:
                members, parts = piece
                parts = [
                    p._replace(system=replace(p.system, moments=None, **fields)) for p in parts
                ]
                auto.solve_parts(parts, whole.select(members), answer)

            problem.backend.each(solve_piece, self._pieces)
            return stacks.solution(problem, answer)

    def project(self, b: Any) -> Array:
        """A x: the projection of b onto A's column space (weighted, and shrunk by any ridge)."""
        b, x = numeric_array(b, "b"), self.solve(b).x
        a = self._a.astype(x.dtype).filled(float("nan")) if hasattr(self._a, "filled") else self._a
        vectors = b.ndim == 1 or b.ndim == a.ndim - 1
        with backend_of(a).session(self._problem.order):
            return ((a @ x[..., None])[..., 0] if vectors else a @ x).astype(x.dtype, copy=False)

    def null_space(self) -> Array:
        """An orthonormal basis (..., d, d - rank) of the x that A takes to zero.

        Every minimiser is the one from `solve` plus a vector of this space. In a stack, the last
        axis fits the lowest rank, and the other members' spare columns are zero.
        """
        problem, xp = self._problem, self._problem.backend.xp
        members, _, columns, _ = self._system.shape
        with problem.backend.session(columns):
            self._check_unchanged()
            ranks = self._factors().rank
            nullity = columns - int(ranks.min()) if members else 0
            found = xp.zeros((members, columns, nullity), working_type(problem.dtype))
            for part in (part for _, parts in self._pieces for part in parts):
                if (null := _null_space(problem, part)) is not None:
                    width = min(nullity, null.shape[2])
                    spare = xp.arange(width) >= columns - ranks[part.system.members][:, None, None]
                    found[part.system.members, :, :width] = null[:, :, :width] * ~spare
            return problem.stacked(found, problem.dtype)

    def svd(self) -> tuple[Array, Array, Array]:
        """The thin SVD (U, s, Vh) of A, with its rows times the roots of any weights."""
        problem, backend = self._problem, self._problem.backend
        with backend.session(problem.order):
            self._check_unchanged()
            a, _ = self._system.weighted(slice(0, problem.rows))
            if not backend.xp.isfinite(a).all():
                raise NonFiniteError("A is not finite, so it has no SVD. Use missing='drop'.")
            if a.size:
                u, s, vh = backend.svd(a)
            else:
                u, s, vh = a[:, :, : problem.order], a.real.sum(axis=2), a[:, : problem.order]
                s = s[:, : problem.order]
            return (
                problem.stacked(u, problem.dtype),
                problem.stacked(s, problem.real_dtype),
                problem.stacked(vh, problem.dtype),
            )

    def _check_unchanged(self) -> None:
        if self._unchanged is not None and not self._unchanged():
            raise InputError("A has changed since it was factored. Call gpulsq.factor again.")

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has its own A, which nobody else can change."""
        if self._unchanged is not None:
            with self._problem.backend.session(self._problem.order):
                self._check_unchanged()
        return self.__dict__ | {"_unchanged": None}


def _copy(array: Array) -> Array:
    if type(array) is np.ndarray:
        return array.copy(order="K")
    with backend_of(array).session():  # CuPy would copy it to the current card
        return array.copy()


def _null_space(problem: Problem, part: Part) -> Array | None:
    """Orthonormal columns, the first of which span it in the user's units; None if it is empty."""
    system, factorization, transposed = part
    if transposed is not None:
        if system.problem.options.ridge:
            return None
        flipped = transposed.system
        return _complement(
            problem, flipped.tile(slice(0, flipped.shape[1])).a @ factorization.matrix()
        )
    if factorization.null is not None:  # from a kernel, whose basis is too graded for an SVD
        return problem.backend.svd(_unit_columns(factorization.null, problem))[0]
    if factorization.basis is None:
        return None
    units = 1.0 if system.a_scale is None else system.a_scale[:, :, None]
    return _complement(problem, factorization.basis * units)


def _unit_columns(vectors: Array, problem: Problem) -> Array:
    xp = problem.backend.xp
    largest = xp.abs(vectors).max(axis=1, keepdims=True)
    return vectors / xp.where(largest > 0, largest, 1.0)


def _complement(problem: Problem, basis: Array) -> Array:
    """A unitary matrix whose first columns are orthogonal to the basis."""
    count, columns, rank = basis.shape
    square = problem.backend.xp.zeros((count, columns, columns), basis.dtype)
    if rank:
        square[:, :, :rank] = _unit_columns(basis, problem)
    return problem.backend.svd(square)[0][:, :, ::-1]
