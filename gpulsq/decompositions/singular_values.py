"""A solve that also gives the singular values, as `lstsq` must."""

from gpulsq import thresholds
from gpulsq.backend.protocol import Array
from gpulsq.batch import stacks
from gpulsq.operand import Index
from gpulsq.problem import Problem
from gpulsq.result import Method, Solution
from gpulsq.solvers import auto
from gpulsq.solvers.answer import Answer
from gpulsq.solvers.factorization import Part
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
    """Those of A, from the Cholesky factor where that is accurate, and else from a QR."""
    system = part.system if part.transposed is None else part.transposed.system
    backend, factorization = system.backend, part.factorization
    if factorization.method == Method.NORMAL and (
        factorization.gain.max() <= thresholds.GRAM_ALONE_GAIN_LIMIT
    ):
        upper = backend.invert_upper(factorization.inverse)
    else:
        upper = system.triangle()
    if system.a_scale is not None:
        upper = upper / system.a_scale[:, None, :]
    return backend.singular_values(upper)
