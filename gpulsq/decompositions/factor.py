"""A factored design, for solving again and for the pieces of the mathematics."""

from dataclasses import replace
from typing import Any

from gpulsq.backend.devices import backend_of
from gpulsq.backend.protocol import Array
from gpulsq.batch import stacks
from gpulsq.errors import InputError, NonFiniteError, ShapeError
from gpulsq.operand import Index
from gpulsq.options import Options
from gpulsq.problem import Problem, numeric_array, working_type
from gpulsq.result import Solution
from gpulsq.solvers import auto
from gpulsq.solvers.answer import Answer
from gpulsq.solvers.factorization import Part
from gpulsq.solvers.system import System

# An A up to this size is copied, so that the caller may reuse theirs. A larger one is watched.
COPIED_BYTES = 32 << 20


class Factor:
    """A matrix, or a stack of them, factored once. Made by `gpulsq.factor`.

    Refinement reads A again, so a Factor keeps it: a copy up to 32 MB, and otherwise the caller's
    own array, which must then stay as it is (a change to a column's norm is caught).

    Attributes:
        rank, cond, method: as in `Solution`, one for each matrix.
    """

    def __init__(self, a: Any, weights: Any, options: Options, device: str | None) -> None:
        a = numeric_array(a, "A")
        self._watched = a.nbytes > COPIED_BYTES
        self._a = a if self._watched else _copy(a)
        self._weights = None if weights is None else _copy(numeric_array(weights, "weights"))
        if self._weights is not None and self._weights.ndim >= a.ndim:
            raise ShapeError(
                f"weights has shape {self._weights.shape}, but must have fewer axes than A. For "
                "weights that differ between targets, use gpulsq.solve."
            )
        self._device = device
        self._problem = problem = Problem(self._a, None, self._weights, options, device)
        with problem.backend.session(problem.order):
            self._system = System.whole(problem, problem.source)
            self._pieces = _factor_pieces(self._system)
            answer = Answer(problem, self._system.shape[0], 0)
            for _, parts in self._pieces:
                for part in parts:
                    answer.record_factor(part)
            self._ranks = answer.rank
            self._fingerprint = self._system.column_squares() if self._watched else None
            summary = stacks.solution(problem, answer)
        self.rank, self.cond, self.method = summary.rank, summary.cond, summary.method

    def solve(self, b: Any) -> Solution:
        """What `gpulsq.solve(A, b)` gives with these options, for b (..., n) or (..., n, k)."""
        own, weights = self._problem, self._weights
        b = numeric_array(b, "b")
        problem = Problem(self._a, b, weights, own.options, self._device, placed_as=own)
        with problem.backend.session(problem.order):
            self._check_unchanged()
            if stacks.targets_with_gaps(problem) is not None:
                return stacks.solve(problem)  # those targets have other rows than were factored
            whole = System.whole(problem, problem.source)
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
            nullity = columns - int(self._ranks.min()) if members else 0
            found = xp.zeros((members, columns, nullity), working_type(problem.dtype))
            for part in (part for _, parts in self._pieces for part in parts):
                basis = _row_space(part)
                if basis is not None:
                    rank = self._ranks[part.system.members][:, None, None]
                    null = _complement(problem, basis)[:, :, :nullity]
                    found[part.system.members] = null * (xp.arange(nullity) < columns - rank)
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
        if self._fingerprint is not None:
            now, then = self._system.column_squares(), self._fingerprint
            if ((now != then) & (then == then)).any():
                raise InputError("A has changed since it was factored. Call gpulsq.factor again.")


def _copy(array: Array) -> Array:
    with backend_of(array).session():  # CuPy would copy it to the current card
        return array.copy()


def _factor_pieces(system: System) -> list[tuple[Index, list[Part]]]:
    runs = auto.pieces(system) if system.shape[0] else []
    return system.backend.each(lambda run: (run, auto.factorize(system.select(run))), runs)


def _row_space(part: Part) -> Array | None:
    """Columns that span A's row space in the user's units; None if that is everything."""
    system, factorization, transposed = part
    if transposed is not None:
        if system.problem.options.ridge:
            return None
        flipped = transposed.system
        return flipped.tile(slice(0, flipped.shape[1])).a @ factorization.matrix()
    if factorization.basis is None or system.a_scale is None:
        return factorization.basis
    return factorization.basis * system.a_scale[:, :, None]


def _complement(problem: Problem, basis: Array) -> Array:
    """A unitary matrix whose first columns are orthogonal to the basis."""
    backend, xp = problem.backend, problem.backend.xp
    count, columns, rank = basis.shape
    square = xp.zeros((count, columns, columns), basis.dtype)
    if rank:
        largest = xp.abs(basis).max(axis=1, keepdims=True)
        square[:, :, :rank] = basis / xp.where(largest > 0, largest, 1.0)
    return backend.svd(square)[0][:, :, ::-1]
