"""The normal equations: Cholesky of A'A. The fastest route, usable up to a kappa of about 1e6."""

from dataclasses import replace
from typing import NamedTuple

from gpulsq import thresholds
from gpulsq.backend.protocol import Array, Backend
from gpulsq.operand import Index, length
from gpulsq.result import Method
from gpulsq.solvers.factorization import (
    Factorization,
    has_full_rank,
    largest_eigenvalue,
    measured,
)
from gpulsq.solvers.system import System


class Gram(NamedTuple):
    """A'A for unit columns."""

    matrix: Array  # (m, d, d)
    largest: Array  # (m,): an estimate of its largest eigenvalue

    @classmethod
    def of(cls, backend: Backend, gram: Array, norms: Array) -> "Gram":
        matrix = gram / norms[:, :, None]
        matrix /= norms[:, None, :]
        return cls(matrix, backend.xp.fmax(largest_eigenvalue(backend, matrix), 1.0))

    def select(self, members: Index) -> "Gram":
        if length(members) == len(self.largest):
            return self
        return Gram(self.matrix[members], self.largest[members])


def cholesky(backend: Backend, gram: Gram, norms: Array) -> tuple[Factorization, Array]:
    """The factorization, and the members for which refinement is sure to converge with it.

    That is judged on the gain, since Cholesky often succeeds on a singular matrix.
    """
    inverse = backend.inverse_cholesky(gram.matrix)
    inverse /= norms[:, :, None]
    factorization = measured(backend, Method.NORMAL, inverse, norms, gram.largest, squared=True)
    return factorization, factorization.gain <= thresholds.NORMAL_GAIN_LIMIT


def factor(system: System, gram: Gram) -> tuple[Factorization, Array]:
    factorization, usable = cholesky(system.backend, gram, system.norms)
    return factorization, usable & has_full_rank(system, factorization)


def factor_within(system: System, gram: Gram, basis: Array) -> tuple[Factorization, Array]:
    """The same for A times `basis`, whose columns have unit norm when A's have."""
    backend = system.backend
    scaled = basis * system.norms[:, :, None]
    reduced = Gram(backend.inner(scaled, gram.matrix @ scaled), gram.largest)
    factorization, usable = cholesky(backend, reduced, backend.xp.ones(reduced.matrix.shape[:2]))
    return replace(factorization, basis=basis), usable
