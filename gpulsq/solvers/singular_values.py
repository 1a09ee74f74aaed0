"""The singular values that `lstsq` returns, from what the solve has found."""

from gpulsq import thresholds
from gpulsq.backend.protocol import Array, Backend
from gpulsq.solvers.factorization import Factorization, Part, accurate
from gpulsq.solvers.system import System


def of_triangle(backend: Backend, upper: Array, cond: Array, tolerance: float) -> Array:
    """`cond` is the triangle's kappa for unit columns."""
    if upper.shape[2] >= thresholds.EIGENVALUE_ORDER:
        squares = backend.squares(upper)
        worst = (cond * cond * squares.max(axis=1) / squares.min(axis=1)).max()
        if worst * thresholds.GRAM_ROUNDING <= tolerance:
            return backend.xp.sqrt(backend.eigenvalues(backend.gram(upper)))[:, ::-1]
    return backend.singular_values(upper)


def of_part(part: Part) -> Array:
    """Those of A: from the factorization in hand where that is accurate, and else from a QR."""
    system = part.system if part.transposed is None else part.transposed.system
    backend, xp, factorization = system.backend, system.backend.xp, part.factorization
    rank, order, gain = factorization.rank, system.shape[2], factorization.gain.max()
    if factorization.triangular and gain <= thresholds.PLAIN_PRODUCT_GAIN_LIMIT:
        if gain * thresholds.GRAM_ROUNDING > system.problem.tolerance:
            factorization = accurate(system, factorization)
        upper = backend.invert_upper(factorization.inverse)
    elif factorization.squared and system.a_scale is None and _is_mild(system, factorization):
        # P P' is the pseudoinverse of A'A, and the dependence is exact.
        inverses = backend.singular_values(factorization.matrix())[:, ::-1]
        return xp.concatenate([1 / inverses, xp.zeros((len(inverses), order - rank))], axis=1)
    else:
        upper = system.triangle()
    if system.a_scale is not None:
        upper = upper / system.a_scale[:, None, :]
        return backend.singular_values(upper)
    cond = factorization.cond if rank == order else xp.full(len(upper), xp.inf)
    return of_triangle(backend, upper, cond, system.problem.tolerance)


def _is_mild(system: System, factorization: Factorization) -> bool:
    """Whether even in the user's units, the Gram matrix alone gives every singular value."""
    spread = system.norms.max(axis=1) / system.norms.min(axis=1)
    worst = (factorization.gain * spread).max()
    return (
        bool(worst <= thresholds.GRAM_ALONE_GAIN_LIMIT) and system.problem.real_dtype.itemsize == 8
    )
