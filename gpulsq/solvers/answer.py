"""Where the routes leave their results, each for its own members."""

from collections.abc import Sequence

from gpulsq import thresholds
from gpulsq.backend.protocol import Array, Solved
from gpulsq.operand import Index, block, within
from gpulsq.problem import Problem, working_type
from gpulsq.result import Method
from gpulsq.solvers import singular_values
from gpulsq.solvers.factorization import Part, accurate
from gpulsq.solvers.system import Moments, System

_PER_MEMBER = ("rank", "cond", "method", "whitener", "null")


class Answer:
    """The results for m members of k targets each. It starts as "no answer" but for x.

    For `Problem.inference` it also holds, in the user's units, two stacks (m, d, d) whose columns
    past the rank, or the nullity, are zero:
        whitener: P, with P P' the pseudoinverse of A'WA plus any ridge.
        null: a basis of A's null space, with exact zeros in the rows of identified coefficients.
    With an intercept too, `b_moments` (2, m, k) holds 1'Wb and b'Wb where a pass found them, and
    NaN elsewhere. For `Problem.spectrum`, `values` holds the singular values.

    Where a card's kernels have answered for everything, they also give `ok`, and for inference the
    fields of `Totals`.
    """

    ok: Array = None
    totals: Sequence[Array] | None = None

    def __init__(self, problem: Problem, members: int, targets: int) -> None:
        xp = problem.backend.xp
        self.xp, self.problem = xp, problem
        self.x = xp.empty((members, problem.columns, targets), problem.dtype)
        self.rss = xp.full((members, targets), xp.nan)
        self.rank = xp.zeros(members, xp.int64)
        self.cond = xp.full(members, xp.nan)
        self.method = xp.full(members, int(Method.NONE), xp.int8)
        shape = (members, problem.columns * problem.inference, problem.columns)
        self.whitener, self.null = (xp.zeros(shape, working_type(problem.dtype)) for _ in range(2))
        self.values = xp.zeros((members, problem.order * problem.spectrum))
        kept = 2 * (problem.inference and problem.intercept)
        self.b_moments = xp.full((kept, members, targets), xp.nan)

    @classmethod
    def from_card(cls, problem: Problem, solved: Solved) -> "Answer":
        """In the kernel's own arrays, since each copy or fill would be a launch."""
        answer, (members, columns, targets) = cls.__new__(cls), solved.x.shape
        answer.xp, answer.problem = problem.backend.xp, problem
        answer.x, answer.rss, answer.cond = solved.x, solved.rss, solved.cond
        answer.rank, answer.method = solved.rank, solved.method
        xp, nothing = answer.xp, answer.xp.empty((members, 0, columns))
        answer.whitener, answer.null = solved.spaces or (nothing, nothing)
        answer.values = xp.empty((members, problem.order * problem.spectrum))
        answer.b_moments = xp.empty((0, members, targets))
        if problem.spectrum:
            answer._record_values(slice(0, members), solved)
        if solved.all_right is None:
            answer.ok, answer.totals = solved.right, solved.totals
        return answer

    def separate_targets(self) -> None:
        """Follow `Problem.separate_targets`."""
        members, columns, targets = self.x.shape
        self.x = self.x.swapaxes(1, 2).reshape(members * targets, columns, 1)
        self.rss = self.rss.reshape(members * targets, 1)
        self.b_moments = self.b_moments.reshape(len(self.b_moments), members * targets, 1)
        owners = self.xp.arange(members * targets) // targets
        for name in _PER_MEMBER:
            setattr(self, name, getattr(self, name)[owners])

    def copy_factors(self, members: Index, other: "Answer") -> None:
        for name in _PER_MEMBER:
            getattr(self, name)[members] = getattr(other, name)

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
        if system.problem.inference:
            self._record_spaces(part)
        if system.problem.spectrum and system.problem.order:
            self.values[members] = singular_values.of_part(part)

    def _record_spaces(self, part: Part) -> None:
        system, factorization, _ = part
        members, rank, columns = system.members, factorization.rank, system.shape[2]
        units = 1.0 if system.a_scale is None else system.a_scale[:, :, None]
        self.whitener[members] = self.null[members] = 0
        if rank:
            whitener = accurate(system, factorization, thresholds.EXTRA_BITS[2]).matrix()
            self.whitener[members, :, :rank] = whitener * units
        if factorization.null is not None:
            self.null[members, :, : columns - rank] = factorization.null * units
        elif rank < columns:  # no columns at all, or an explicit rcond: nothing is identified
            self.null[members] = self.xp.eye(columns)

    def record_solved(self, members: Index, targets: Index, solved: Solved) -> None:
        """What a kernel found for these targets, right or not."""
        self.x[members, :, targets], self.rss[members, targets] = solved.x, solved.rss
        if len(self.b_moments) and solved.b_moments is not None:
            for own, found in zip(self.b_moments, solved.b_moments, strict=True):
                own[members, targets] = self.xp.where(solved.right, found, self.xp.nan)

    def record_solved_factor(self, members: Index, solved: Solved) -> None:
        problem = self.problem
        self.cond[members] = solved.cond
        self.rank[members], self.method[members] = solved.rank, solved.method
        if problem.inference and solved.spaces:
            self.whitener[members], self.null[members] = solved.spaces
        if problem.spectrum and solved.upper is not None:
            self._record_values(members, solved)

    def _record_values(self, members: Index, solved: Solved) -> None:
        xp, problem = self.xp, self.problem
        upper = xp.where(xp.isnan(solved.cond)[:, None, None], 0.0, solved.upper)
        self.values[members] = singular_values.of_triangle(
            problem.backend, upper, self.cond[members], problem.tolerance
        )

    def forget(self, members: Index) -> None:
        for values in (self.x, self.rss, self.cond, self.whitener):
            values[members] = self.xp.nan
        self.null[members] = 0
        self.rank[members], self.method[members] = 0, int(Method.NONE)

    def forget_rowless(self, suspects: System) -> Array:
        """A member with no rows has no answer. Returns which of the suspects are such."""
        members, rows, columns, _ = suspects.shape
        rowless = self.xp.zeros(members, bool)
        for run in suspects.pieces(rows * (columns + 1)):
            rowless[run] = suspects.select(run).lacks_rows()
        self.forget(within(suspects.members, suspects.backend.nonzero(rowless)))
        return rowless

    def record_moments(self, system: System, moments: Moments) -> None:
        if len(self.b_moments) and system.a_scale is None and moments.cross.shape[1]:
            at, _ = block(system.members, system.targets, self.xp, 0)
            self.b_moments[0][at], self.b_moments[1][at] = moments.cross[:, 0].real, moments.squares

    def record(self, system: System, x: Array, rss: Array) -> None:
        at, columns = block(system.members, system.targets, self.xp, x.shape[1])
        self.x[columns], self.rss[at] = x, rss
