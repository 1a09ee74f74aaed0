"""Which factorization each member gets: the cheapest one that is checked to be safe for it."""

from collections.abc import Iterator
from dataclasses import replace

from gpulsq.backend.protocol import Array
from gpulsq.errors import MethodError
from gpulsq.operand import within
from gpulsq.problem import working_type
from gpulsq.solvers import from_sums, normal, qr, survey, svd
from gpulsq.solvers.factorization import Factorization, Part, has_full_rank
from gpulsq.solvers.normal import Gram
from gpulsq.solvers.system import System


def factorize(system: System, raises: bool = True) -> list[Part]:
    """Factor every member. Those with non-finite data, if that is allowed, are in no part.

    Members that a forced method cannot solve are an error if `raises`, and are left out if not.
    """
    _, rows, columns, _ = system.shape
    tall = rows >= columns or system.penalty is not None
    system, gram = first_pass(system, tall and not system.problem.options.factors_rows)
    return list(climb(system, gram, raises))


def first_pass(system: System, use_gram: bool) -> tuple[System, Array | None]:
    """The finite members, in range and with their norms; and their Gram matrices, if wanted."""
    xp = system.backend.xp

    def sums(system: System) -> tuple[System, Array | None, Array]:
        if not use_gram:
            return system, None, system.column_squares()
        gram, moments = system.gram()
        return replace(system, moments=moments), gram, gram.diagonal(axis1=1, axis2=2).real

    system, gram, squares = sums(system)
    if not survey.in_range(squares).all():
        scales, finite = survey.column_scales(system, squares)
        if scales is not None:
            penalty = None if system.penalty is None else system.penalty * scales * scales
            system, gram, squares = sums(replace(system, a_scale=scales, penalty=penalty))
        members = system.backend.nonzero(finite)
        system, squares = system.select(members), squares[members]
        gram = None if gram is None else gram[members]
        squares = xp.where(squares > 0, squares, 1.0)
    return replace(system, norms=xp.sqrt(squares)), gram


def climb(system: System, raw_gram: Array | None, raises: bool) -> Iterator[Part]:
    """Normal equations, exact dependence, Cholesky QR, then the SVD, each for those still left."""
    backend, xp, options = system.backend, system.backend.xp, system.problem.options
    if not system.shape[0]:
        return
    if raw_gram is not None:
        gram = Gram.of(backend, raw_gram, system.norms)
        del raw_gram
        exact = options.rcond is None and system.penalty is None
        rungs = [_normal, _doubled, *[svd.factor_from_gram] * exact, _cholesky_qr]
        for rung in rungs if options.method == "auto" else [_normal]:
            left, count = xp.ones(system.shape[0], bool), system.shape[0]
            for members, factorization in rung(system, gram):
                yield Part(system.select(members), factorization)
                if not (count := count - len(members)):
                    return
                left[members] = False
            members = backend.nonzero(left)
            system, gram = system.select(members), gram.select(members)

    if options.method == "normal":
        cause = "is rank-deficient or too ill-conditioned (kappa above about 1e6)"
        yield from _refuse(system, cause) if raises else ()
        return
    _, rows, columns, _ = system.shape
    short = rows < columns and system.penalty is None
    upper = system.without_targets().weighted(slice(0, rows))[0] if short else system.triangle()
    if options.method != "qr":
        yield from svd.factor(system, upper)
        return
    full = xp.zeros(system.shape[0], bool)
    if not short:
        factorization = qr.from_triangle(system, upper, system.norms)
        full = has_full_rank(system, factorization)
        if not len(doubtful := backend.nonzero(~full)):
            yield Part(system, factorization)
            return
        full[doubtful] = svd.ranks(system.select(doubtful), upper[doubtful]) == columns
    if raises and not full.all():
        yield from _refuse(system.select(backend.nonzero(~full)), "is rank-deficient")
    if len(members := backend.nonzero(full)):
        yield Part(system.select(members), factorization.select(members))


def _normal(system: System, gram: Gram) -> Iterator[tuple[Array, Factorization]]:
    return _accepted(system, *normal.factor(system, gram))


def _doubled(system: System, gram: Gram) -> Iterator[tuple[Array, Factorization]]:
    """Where double precision suits the kernels, they have had their turn before this ladder."""
    if not from_sums.suits(system) and (part := from_sums.factorize(system, plain=False)):
        yield system.backend.xp.arange(1), part.factorization


def _cholesky_qr(system: System, gram: Gram) -> Iterator[tuple[Array, Factorization]]:
    return _accepted(system, *qr.shifted_cholesky(system, gram))


def _accepted(
    system: System, factorization: Factorization, usable: Array
) -> Iterator[tuple[Array, Factorization]]:
    members = system.backend.nonzero(usable)
    if len(members):
        yield members, factorization.select(members)


def _refuse(system: System, cause: str) -> list[Part]:
    """Raise, unless none of the members has a row: then no method would give them an answer."""
    problem, refused = system.problem, system.backend.nonzero(~system.lacks_rows())
    if not len(refused):
        return [Part(system, svd.of_rank_zero(system, working_type(problem.dtype)))]
    which = system.source.describe(int(within(system.members, refused)[0]), problem.layout)
    raise MethodError(
        f"method={problem.options.method!r} cannot solve {which}: A {cause}. "
        "Use method='auto' or 'svd', which give the minimum-norm solution."
    )
