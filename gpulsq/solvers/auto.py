"""From a system to its answer: cut the work into pieces, factor each, and solve its targets."""

from dataclasses import replace
from typing import Any

from gpulsq.backend.protocol import Array
from gpulsq.operand import Index, cut, length
from gpulsq.problem import Problem, working_type
from gpulsq.result import Method
from gpulsq.solvers import ladder, survey, svd, wide
from gpulsq.solvers.factorization import Part
from gpulsq.solvers.refine import refine
from gpulsq.solvers.system import TILE_STRETCH, System

LEAST_TARGETS = 256  # in a piece, so that its matmuls run at full rate


class Answer:
    """The results for m members of k targets each. It starts as "no answer" but for x."""

    def __init__(self, problem: Problem, members: int, targets: int) -> None:
        xp = problem.backend.xp
        self.xp = xp
        self.x = xp.empty((members, problem.columns, targets), problem.dtype)
        self.rss = xp.full((members, targets), xp.nan)
        self.rank = xp.zeros(members, xp.int64)
        self.cond = xp.full(members, xp.nan)
        self.method = xp.full(members, int(Method.NONE), xp.int8)

    def separate_targets(self) -> None:
        """Follow `Problem.separate_targets`."""
        members, columns, targets = self.x.shape
        self.x = self.x.swapaxes(1, 2).reshape(members * targets, columns, 1)
        self.rss = self.rss.reshape(members * targets, 1)
        self.rank, self.cond, self.method = (
            self.xp.broadcast_to(values[:, None], (members, targets)).copy().reshape(-1)
            for values in (self.rank, self.cond, self.method)
        )

    def record_factor(self, part: Part) -> None:
        system, factorization, transposed = part
        members, rank, cond = system.members, factorization.rank, factorization.cond
        if transposed is not None and not system.problem.options.ridge:
            rank = self.xp.minimum(transposed.present, rank)
        elif transposed is not None:
            rank = system.shape[2]
        self.rank[members] = rank
        self.cond[members] = self.xp.where(
            self.xp.asarray(rank < system.problem.order), self.xp.inf, cond
        )
        self.method[members] = int(factorization.method)

    def record_full_rank(
        self, members: Index, x: Array, rss: Array, cond: Array, targets: Index
    ) -> None:
        self.x[members, :, targets], self.rss[members, targets], self.cond[members] = x, rss, cond
        self.rank[members], self.method[members] = self.x.shape[1], int(Method.NORMAL)

    def forget(self, members: Index) -> None:
        self.x[members] = self.rss[members] = self.cond[members] = self.xp.nan
        self.rank[members], self.method[members] = 0, int(Method.NONE)

    def record(self, system: System, x: Array, rss: Array) -> None:
        # At most one of the two indices is an array, so these are plain blocks.
        self.x[system.members, :, system.targets] = x
        self.rss[system.members, system.targets] = rss


def pieces(system: System) -> list[Index]:
    """Runs of members whose tiles and factors are of bounded size together."""
    members, rows, columns, targets = system.shape
    size = (rows + min(rows, columns)) * (columns + min(targets, _targets_at_once(system)))
    return cut(members, TILE_STRETCH * system.backend.tile_elements // 4 // max(1, size))


def _targets_at_once(system: System) -> int:
    return max(LEAST_TARGETS, system.backend.piece_elements // max(32, system.shape[2]))


def solve(system: System, answer: Answer) -> None:
    """Fill in the answer for the system's members."""

    def solve_piece(members: Index) -> None:
        solve_parts(factorize(system.select(members)), system.select(members), answer)

    system = _solve_fused(system, answer)
    if system.shape[0]:
        system.backend.each(solve_piece, pieces(system))


def _solve_fused(system: System, answer: Answer) -> System:
    """Try every member in the back end's fused kernel, if it has one. Returns those left over."""
    problem, backend, xp = system.problem, system.backend, system.backend.xp
    members, rows, columns, targets = system.shape
    suits = problem.options.method in ("auto", "normal") and min(system.shape) > 0
    suits &= rows >= columns or problem.options.ridge > 0
    kernel = backend.fused_solver(system.shape, problem.work) if suits else None
    if kernel is None:
        return system
    left = xp.empty(members, bool)

    def solve_piece(run: slice) -> None:
        some = system.select(run)
        tile = some.tile(slice(0, rows), for_kernel=True)
        x, rss, cond = kernel(tile, problem.limits(tile))
        answer.record_full_rank(some.members, x, rss, cond, some.targets)
        left[run] = xp.isnan(cond)

    size = rows * (targets + columns * (not system.source.shares_design)) + columns * targets
    at_once = TILE_STRETCH * backend.tile_elements // 2 // size
    backend.each(solve_piece, cut(members, max(at_once, 32)))
    system = system.select(backend.nonzero(left))
    answer.forget(system.members)
    return system


def factorize(system: System) -> list[Part]:
    """The parts of one piece. With few targets, the same pass finds their moments."""
    xp, options = system.backend.xp, system.problem.options
    members, rows, columns, targets = system.shape
    if options.ridge:
        system = replace(system, penalty=xp.full((members, columns), options.ridge))
    if not columns or not rows:
        empty = replace(system, norms=xp.ones((members, columns)), penalty=None)
        return [Part(empty, svd.of_rank_zero(empty, working_type(system.problem.dtype)))]
    parts = []
    if rows < columns and (options.method != "svd" or options.ridge):
        parts, left = wide.factorize(system)
        if not len(left):
            return parts
        system = system.select(left)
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

        def solve_run(targets: slice, part: Part = part) -> None:
            system = part.system.with_targets(targets)
            answer.record(system, *_solve_targets(system, part))

        if length(part.system.targets):
            runs = cut(part.system.shape[3], _targets_at_once(part.system))
            piece.backend.each(solve_run, runs)


def _solve_targets(system: System, part: Part) -> tuple[Array, Array]:
    xp = system.backend.xp
    if not system.shape[1]:
        members, _, columns, targets = system.shape
        return xp.zeros((members, columns, targets)), xp.zeros((members, targets))
    moments = system.find_moments()
    finite: Any = None
    if not survey.in_range(moments.squares).all():
        if survey.needs_mask(system, moments.squares):
            return _solve_targets(replace(system, masked=True, moments=None), part)
        scales, finite = survey.target_scales(system, moments.squares)
        if scales is not None:
            system = replace(system, b_scale=scales, moments=None)
            moments = system.find_moments()
    system = replace(system, moments=moments)
    if part.transposed is None:
        x, _, rss, _ = refine(system, part.factorization, system.problem.tolerance)
    else:
        x, rss = wide.solve(system, part)
    if system.a_scale is not None or system.b_scale is not None:
        x, rss = _in_user_units(system, x, rss)
    if finite is not None:
        x, rss = xp.where(finite[:, None, :], x, xp.nan), xp.where(finite, rss, xp.nan)
    return x, rss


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
