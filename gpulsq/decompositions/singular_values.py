"""A solve that also gives the singular values, as `lstsq` must."""

from gpulsq import thresholds
from gpulsq.backend.protocol import Array
from gpulsq.batch import stacks
from gpulsq.operand import Index
from gpulsq.problem import Problem
from gpulsq.result import Method, Solution
from gpulsq.solvers import auto
from gpulsq.solvers.answer import Answer
from gpulsq.solvers.factorization import Factorization, Part, accurate
from gpulsq.solvers.system import System


def solve_with_singular_values(problem: Problem) -> tuple[Solution, Array]:
    backend, xp = problem.backend, problem.backend.xp
    whole = System.whole(problem, problem.source)
    members, _, _, targets = whole.shape

    def solve_piece(run: Index) -> None:
        parts = auto.factorize(whole.select(run))
        auto.solve_parts(parts, whole.select(run), answer)
        for part in parts if problem.order else []:
            values[part.system.members] = _singular_values(part)

    with backend.session(problem.order):
        answer, values = Answer(problem, members, targets), xp.empty((members, problem.order))
        backend.each(solve_piece, auto.pieces(whole) if members else [])
        return stacks.solution(problem, answer), problem.stacked(values, problem.real_dtype)


def _singular_values(part: Part) -> Array:
    """Those of A: from the factorization in hand where that is accurate, and else from a QR."""
    system = part.system if part.transposed is None else part.transposed.system
    backend, xp, factorization = system.backend, system.backend.xp, part.factorization
    rank, order, gain = factorization.rank, system.shape[2], factorization.gain.max()
    if factorization.method != Method.SVD and gain <= thresholds.PLAIN_PRODUCT_GAIN_LIMIT:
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


def _is_mild(system: System, factorization: Factorization) -> bool:
    """Whether even in the user's units, the Gram matrix alone gives every singular value."""
    spread = system.norms.max(axis=1) / system.norms.min(axis=1)
    worst = (factorization.gain * spread).max()
    return (
        bool(worst <= thresholds.GRAM_ALONE_GAIN_LIMIT) and system.problem.real_dtype.itemsize == 8
    )
