"""QR: for full-rank problems that are too ill-conditioned for the normal equations."""

from dataclasses import replace

from gpulsq import thresholds
from gpulsq.backend.protocol import Array
from gpulsq.result import Method
from gpulsq.solvers.factorization import (
    Factorization,
    has_full_rank,
    largest_eigenvalue,
    measured,
    reorthogonalized,
)
from gpulsq.solvers.normal import Gram
from gpulsq.solvers.system import System


def shifted_cholesky(system: System, gram: Gram) -> tuple[Factorization, Array]:
    """Shifted Cholesky QR (Fukaya and others, 2020), which is all matmul.

    It stops after one pass of their two: refinement needs A P only roughly orthonormal.
    """
    backend, xp = system.backend, system.backend.xp
    shift = thresholds.GRAM_NOISE * gram.largest[:, None, None] * xp.eye(system.shape[2])
    rough = backend.inverse_cholesky(gram.matrix + shift) / system.norms[:, :, None]
    inverse = reorthogonalized(system, Factorization(Method.QR, rough, gram.largest, gram.largest))
    factorization = measured(backend, Method.QR, inverse, system.norms, gram.largest, squared=False)
    usable = factorization.cond <= thresholds.CHOLESKY_QR_KAPPA_LIMIT
    return factorization, usable & has_full_rank(system, factorization)


def from_triangle(system: System, upper: Array, norms: Array) -> Factorization:
    """From Householder's R of a matrix whose columns have the given norms."""
    backend = system.backend
    largest = largest_eigenvalue(backend, upper / norms[:, None, :], outer=True)
    return measured(backend, Method.QR, backend.invert_upper(upper), norms, largest, squared=False)


def factor_within(system: System, upper: Array, basis: Array) -> Factorization:
    """The same for A times `basis`, whose columns have unit norm when A's have."""
    reduced = system.backend.qr_upper(upper @ basis)
    ones = system.backend.xp.ones(reduced.shape[:2])
    return replace(from_triangle(system, reduced, ones), basis=basis)
