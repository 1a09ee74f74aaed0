"""The pseudoinverse as a matrix."""

from gpulsq import thresholds
from gpulsq.backend.protocol import Array
from gpulsq.operand import Index
from gpulsq.problem import Problem
from gpulsq.solvers import auto
from gpulsq.solvers.factorization import Part, correction, whitened
from gpulsq.solvers.system import System


def pseudoinverse(problem: Problem) -> Array:
    """A+ = P (A P)', for every member."""
    backend, xp = problem.backend, problem.backend.xp
    whole = System.whole(problem, problem.source)
    members, rows, columns, _ = whole.shape

    def invert(run: Index) -> None:
        for part in auto.factorize(whole.select(run)):
            _invert_part(part, adjoint)

    with backend.session(problem.order):
        # Filled by rows of A, so the result is the transposed view of this.
        adjoint = xp.zeros((members, rows, columns), problem.dtype)
        if adjoint.size:
            backend.each(invert, auto.pieces(whole))
        return problem.stacked(adjoint.swapaxes(1, 2), problem.dtype)


def _invert_part(part: Part, adjoint: Array) -> None:
    """With Q = A P as it is computed, A+ = P (Q'Q)^-1 Q', which leaves A+ A = I to eps kappa."""
    system, factorization, transposed = part
    tall, backend = system if transposed is None else transposed.system, system.backend
    left = right = factorization.matrix()
    gain = float(factorization.gain.max())
    # Rounding in A P is harmless for a triangular P, and for any P that is not large.
    rough = not factorization.triangular and gain > thresholds.PLAIN_PRODUCT_GAIN_LIMIT
    bits = thresholds.EXTRA_BITS[2] * rough
    if gain * thresholds.GRAM_ROUNDING > system.problem.tolerance:
        closer = correction(tall, right, bits, as_computed=True)
        left = right @ (closer @ closer.conj().swapaxes(1, 2))
    if tall.a_scale is not None:
        left = left * tall.a_scale[:, :, None]

    def fill(rows: slice) -> None:
        product = whitened(tall, rows, right, bits) @ left.conj().swapaxes(1, 2)
        if transposed is None:
            adjoint[system.members, rows] = product.conj()
        else:
            adjoint[system.members, :, rows] = product.swapaxes(1, 2)

    backend.each(fill, tall.without_targets().factor_runs())
