"""From a system to its answer: cut the work into pieces, factor each, and solve its targets."""

from dataclasses import replace
from typing import Any

from gpulsq.backend.protocol import Array
from gpulsq.operand import Index, cut, within
from gpulsq.problem import working_type
from gpulsq.solvers import from_sums, fused, ladder, rounding, survey, svd, wide
from gpulsq.solvers.answer import Answer
from gpulsq.solvers.factorization import Part
from gpulsq.solvers.refine import Goal, refine
from gpulsq.solvers.system import Moments, System
from gpulsq.thresholds import FEW_TARGETS

LEAST_TARGETS = 640  # in a piece, so that its matmuls run at full rate


def pieces(system: System) -> list[Index]:
    """Runs of members whose tiles and factors are of bounded size together."""
    _, rows, columns, targets = system.shape
    size = (rows + min(rows, columns)) * (columns + min(targets, _targets_at_once(system)))
    return list(system.pieces(size))


def _targets_at_once(system: System) -> int:
    _, rows, columns, _ = system.shape
    return max(LEAST_TARGETS, system.backend.piece_elements // max(1, min(rows, 32), columns))


def solve(system: System, answer: Answer) -> None:
    """Fill in the answer for the system's members."""

    def solve_piece(piece: System) -> None:
        solve_parts(factorize(piece, with_kernels=False), piece, answer)

    parts, systems = fused.solve(system, answer)
    for part in parts:
        _solve_part(part, answer)
    work = [some.select(run) for some in systems if some.shape[0] for run in pieces(some)]
    system.backend.each(solve_piece, work)


def factorize(system: System, with_kernels: bool = True) -> list[Part]:
    """The parts of one piece. With few targets, the same pass finds their moments.

    `with_kernels` is false where they have had their turn.
    """
    problem, xp, options = system.problem, system.backend.xp, system.problem.options
    members, rows, columns, targets = system.shape
    if options.ridge:
        system = system.penalized()
    if not columns or not rows:
        empty = replace(system, norms=xp.ones((members, columns)), penalty=None)
        return [Part(empty, svd.of_rank_zero(empty, working_type(system.problem.dtype)))]
    parts: list[Part] = []
    needs_columns = problem.inference or (problem.intercept and options.ridge)
    if rows < columns and not needs_columns:
        parts, left = wide.factorize(system)
        if not len(left):
            return parts
        system = system.select(left)
    if (
        with_kernels
        and (rows >= columns or options.ridge)
        and (part := from_sums.factorize(system))
    ):
        return [*parts, part]
    if targets <= _targets_at_once(system):
        return parts + ladder.factorize(system)
    return parts + [
        part._replace(system=replace(part.system, targets=system.targets, moments=None))
        for part in ladder.factorize(system.without_targets())
    ]


def solve_parts(parts: list[Part], piece: System, answer: Answer) -> None:
    if sum(part.system.shape[0] for part in parts) < piece.shape[0]:
        answer.forget(piece.members)
    for part in parts:
        answer.record_factor(part)
        _solve_part(part, answer)


def _solve_part(part: Part, answer: Answer) -> None:
    def solve_run(targets: slice) -> None:
        system = part.system.with_targets(targets)
        answer.record(system, *_solve_targets(system, part, answer))

    if targets := part.system.shape[3]:
        part.system.backend.each(solve_run, cut(targets, _targets_at_once(part.system)))


def _solve_targets(system: System, part: Part, answer: Answer) -> tuple[Array, Array]:
    xp = system.backend.xp
    if not system.shape[1]:
        members, _, columns, targets = system.shape
        value = 0.0
        if not system.problem.spectrum:  # `lstsq` keeps NumPy's zeros
            value = xp.nan
            answer.forget(system.members)
        return xp.full((members, columns, targets), value), xp.full((members, targets), value)

    def moments_of(system: System) -> Moments:
        if part.transposed is None:
            return system.find_moments()
        squares = system.backend.squares(system.weighted(slice(0, system.shape[1]))[1])
        return Moments(squares[:, None][:, :0], squares)  # A'b would be as costly as x

    moments = moments_of(system)
    finite: Any = None
    if not survey.in_range(moments.squares).all():
        scales, finite = survey.target_scales(system, moments.squares)
        if system.masked:  # with no rows, every b'Wb is zero
            blank = system.backend.nonzero((moments.squares == 0).all(axis=1))
            rowless = blank[system.backend.nonzero(system.select(blank).lacks_rows())]
            finite[rowless] = False
            answer.forget(within(system.members, rowless))
        if scales is not None:
            system = replace(system, b_scale=scales, moments=None)
            moments = moments_of(system)
    else:
        answer.record_moments(system, moments)
    system = replace(system, moments=moments)
    if part.transposed is None:
        members, _, _, targets = system.source.shape
        cheap = members * targets <= FEW_TARGETS and not system.problem.options.precise
        # Unless it was asked for, a factor that is not A'A's is that of an ill-conditioned A.
        suspect = not (part.factorization.squared or system.problem.options.factors_rows)
        goal = Goal(system.problem.tolerance, cheap, always_step=suspect)
        x, _, rss, _ = refine(system, part.factorization, goal)
        if rounding.threatens_fit(system.problem, part.factorization.gain):
            x, rss = _fit_for_rounding(system, part, x, rss)
    else:
        x, rss = wide.solve(system, part)
    if system.a_scale is not None or system.b_scale is not None:
        x, rss = _in_user_units(system, x, rss)
    if finite is not None:
        x, rss = xp.where(finite[:, None, :], x, xp.nan), xp.where(finite, rss, xp.nan)
    return x, rss


def _fit_for_rounding(system: System, part: Part, x: Array, rss: Array) -> tuple[Array, Array]:
    backend, xp = system.backend, system.backend.xp

    def objective(x: Array) -> Array:
        roots = 0.0 if system.penalty is None else xp.sqrt(system.penalty)[:, :, None]
        return system.residual_squares(x) + backend.squares(roots * x)

    whitener = part.factorization.matrix()
    kept = rounding.keeping_the_fit(system.problem, x, whitener, system.norms, objective)
    return kept, xp.where((kept == x).all(axis=1), rss, system.residual_squares(kept))


def _in_user_units(system: System, x: Array, rss: Array) -> tuple[Array, Array]:
    xp = system.backend.xp
    up = xp.ones((1, 1, 1)) if system.a_scale is None else system.a_scale[:, :, None]
    down = xp.ones((1, 1, 1)) if system.b_scale is None else system.b_scale[:, None, :]
    # In two halves, since the quotient of the scales may be out of range when x is not.
    exponent = xp.frexp(up)[1] - xp.frexp(down)[1]
    half = exponent // 2
    ones = xp.ones(exponent.shape)
    x = x * xp.ldexp(ones, half) * xp.ldexp(ones, exponent - half)
    return x, rss / down[:, 0] / down[:, 0]
