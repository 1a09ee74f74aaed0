"""One problem for each window of rows, at a cost per row that does not depend on the window.

The rows are cut into chunks. A window is then the end of one chunk, some whole chunks, and the
start of another, so its sums never subtract a row that has left, and nothing drifts.
"""

import copy
from dataclasses import replace
from numbers import Integral
from typing import Any

from gpulsq import thresholds
from gpulsq.backend.protocol import Array, Backend, RowSets, Solved, Tile
from gpulsq.batch import segments, stacks
from gpulsq.batch.window_sums import ArrayKernels, sliding_sums
from gpulsq.doubled import Doubled
from gpulsq.errors import InputError, InputTypeError
from gpulsq.layout import Layout
from gpulsq.operand import Index, cut, length, positions, within
from gpulsq.problem import Problem, working_type
from gpulsq.result import Method, Solution
from gpulsq.solvers import auto, on_card, survey
from gpulsq.solvers.answer import Answer
from gpulsq.solvers.system import System
from gpulsq.source import Arrays

# A chunk keeps the sums of each of its rows: at most this many rows, and about this many numbers.
CHUNK_ROWS, CHUNK_ELEMENTS = 256, 1 << 16
TARGETS_AT_ONCE = 32
STRETCH_TILES = 32  # the chunks whose sums are kept at a time fill this many tiles
# Past this many columns those sums outgrow the workspace, and each window is solved from its rows.
MOST_COLUMNS = 96
# Windows that a card's kernels leave over are solved from their rows, if these are no more than
# this many times all the rows. The array code's sums take about as long as that.
LEFT_OVER_ROWS = 128
PLAIN_COLUMNS = 12  # from here it pays to try each window's factor in double precision first


def solve(problem: Problem, window: int | str | None, min_rows: int | None) -> Solution:
    with problem.backend.session(problem.order):
        return stacks.solution(problem, find_answer(problem, window, min_rows), problem.rows)


def find_answer(problem: Problem, window: int | str | None, min_rows: int | None) -> Answer:
    """Its member m * n + i is the window of the problem's member m that ends at row i."""
    backend, xp, rows = problem.backend, problem.backend.xp, problem.rows
    span, min_rows = checked(window, min_rows, problem)
    with backend.session(problem.order):
        segments.prepare(problem, "solve_rolling")
        owners, _, columns, targets = problem.source.shape
        sets = RowSets(window=span, longest=span, least_rows=min(min_rows, rows + 1))
        found = on_card.solve(problem, sets)
        if found and found.all_right is None:
            return found.answer
        answer = found.answer if found else Answer(problem, owners * rows, targets)
        if not owners * rows:
            return answer
        present, extreme = _survey(problem)
        wanted = by_rows = _count_in_windows(present, span, xp) >= min_rows
        if found and int((~found.all_right).sum()) * span <= LEFT_OVER_ROWS * owners * rows:
            by_rows = wanted & ~found.all_right
        elif 0 < columns <= MOST_COLUMNS and targets and not problem.options.factors_rows:
            by_rows = wanted & (_out_of_range(problem, span) if extreme else False)
            for run in cut(targets, TARGETS_AT_ONCE):
                chunks = _Chunks(problem, span, min_rows, run, wanted & ~by_rows, answer)
                chunks.solve()
                by_rows |= chunks.by_rows
        answer.forget(backend.nonzero(~wanted))
        if len(members := backend.nonzero(by_rows)):
            stops = xp.arange(1, rows + 1)
            starts = xp.maximum(stops - span, 0)
            segments.Segments(problem, None, starts, stops, _name).solve(members, answer)
        return answer


def _name(row: int) -> str:
    return f"the window that ends at row {row}"


def checked(window: Any, min_rows: Any, problem: Problem) -> tuple[int, int]:
    """The rows that a window spans at most, and the fewest that give it an answer."""
    if isinstance(window, str) and window == "expanding":
        window = None
    for name, value in (("window", window), ("min_rows", min_rows)):
        if value is not None and (not isinstance(value, Integral) or isinstance(value, bool)):
            raise InputTypeError(f"{name}={value!r} must be a whole number of rows, or None.")
        if value is not None and value < 1:
            raise InputError(f"{name}={value} must be at least 1.")
    if window is None:
        return problem.rows, max(1, problem.columns) if min_rows is None else int(min_rows)
    if min_rows is not None and min_rows > window:
        raise InputError(
            f"min_rows={min_rows} is more than window={window}, so no window has them."
        )
    return min(int(window), problem.rows), int(window if min_rows is None else min_rows)


def _blocks(whole: System) -> list[tuple[Index, slice]]:
    return [(members, rows) for members in auto.pieces(whole) for rows in whole.row_runs()]


def _survey(problem: Problem) -> tuple[Array, bool]:
    """Which rows exist, (members, n), and whether any holds a huge or a tiny number."""
    backend, xp = problem.backend, problem.backend.xp
    whole = System.whole(problem, problem.source)
    present = xp.full(whole.shape[:2], True)

    def look(block: tuple[Index, slice]) -> bool:
        members, rows = block
        tile, extreme = whole.select(members).tile(rows), False
        if tile.weights is not None:
            present[members, rows] = tile.weights[:, :, 0] != 0
        for values in (part for part in tile if part is not None):
            size, least = xp.abs(values), thresholds.SMALLEST_ENTRY
            ordinary = (size <= 1 / least) & ((size >= least) | (size == 0))
            if ordinary.all():
                continue
            finite = xp.isfinite(values)
            if problem.options.missing != "propagate" and not finite.all():
                member = backend.nonzero(~finite.all(axis=(1, 2)))[:1]
                survey.refuse(whole.select(members).select(member))
            extreme |= bool((finite & ~ordinary).any())
        return extreme

    return present, any(backend.each(look, _blocks(whole)))


def _out_of_range(problem: Problem, span: int) -> Array:
    """The windows whose sums may overflow, or in which some column is all tiny."""
    xp, whole = problem.backend.xp, System.whole(problem, problem.source)
    members, rows, columns, targets = whole.shape
    # 0 for zero, 1 for tiny, 2 for ordinary and 3 for huge.
    classes = xp.zeros((columns + targets, members, rows), xp.int8)
    least = thresholds.SMALLEST_SQUARE**0.5 * 2.0**32  # leaves room for any number of rows

    def classify(block: tuple[Index, slice]) -> None:
        size = xp.abs(xp.concatenate(whole.select(block[0]).weighted(block[1]), axis=2))
        found = (size > 0).astype(xp.int8) + (size >= least) + (size > 1 / least)
        classes[:, block[0], block[1]] = found.transpose(2, 0, 1)

    problem.backend.each(classify, _blocks(whole))
    unsafe = xp.zeros(members * rows, bool)
    for column in classes:
        tiny, ordinary, huge = (_count_in_windows(column == c, span, xp) > 0 for c in (1, 2, 3))
        unsafe |= huge | (tiny & ~ordinary)
    return unsafe


def _count_in_windows(flags: Array, span: int, xp: Any) -> Array:
    counts = xp.cumsum(flags, axis=1, dtype=xp.int32 if flags.shape[1] < 2**31 else xp.int64)
    counts[:, span:] = counts[:, span:] - counts[:, :-span]
    return counts.reshape(-1)


class _Chunks:
    """The windows of some targets. Chunk c of member m is number m * count + c."""

    def __init__(
        self,
        problem: Problem,
        span: int,
        min_rows: int,
        targets: slice,
        wanted: Array,
        answer: Answer,
    ) -> None:
        self.problem, self.span, self.targets = problem, span, targets
        self.wanted, self.answer = wanted, answer
        self.by_rows = problem.backend.xp.zeros(len(wanted), bool)  # those that the sums fail
        self.owners, rows, columns, _ = problem.source.shape
        self.sums_shape = (columns + 1, columns + length(targets))
        size = self.sums_shape[0] * self.sums_shape[1]
        most = min(max(CHUNK_ELEMENTS // size, columns // 2, 1), CHUNK_ROWS)
        self.length = span // -(-span // most)
        self.count = -(-rows // self.length)
        self.whole = span // self.length - 1  # chunks that lie wholly inside each window
        self.leaving = span - 1 - self.whole * self.length
        self.expands = span == rows  # no row ever leaves
        if self.expands:
            self.whole, self.leaving = self.count, 0
        kernels = problem.backend.kernels(problem.work * (columns + 1) * 2)
        self.kernels = kernels or ArrayKernels(problem)
        budget = problem.backend.tile_elements * (16 if kernels else 1)
        self.chunks_at_once = max(budget // (size * self.length), 8 if kernels else 1)
        # A stretch sums again the chunks before it that its first windows hold.
        most = max(STRETCH_TILES * problem.backend.tile_elements // size, 1)
        most = most if self.expands else max(most, 2 * self.whole)
        # A lone member's first chunks may end no window that is wanted.
        unwanted = 0 if self.expands or self.owners > 1 else min(min_rows, rows) - 1
        solved = slice(unwanted // self.length, self.count)
        self.stretches = [
            slice(some.start * self.count + own.start, (some.stop - 1) * self.count + own.stop)
            for some in cut(self.owners, most // self.count)
            for own in (within(solved, run) for run in cut(length(solved), most))
        ]

    def _runs(self, chunks: slice) -> list[slice]:
        return cut(length(chunks), self.chunks_at_once)

    def _read(self, run: slice, offsets: Array) -> tuple[Tile, Array]:
        """The rows at `offsets` from the start of each chunk, and their numbers."""
        xp, rows = self.problem.backend.xp, self.problem.rows
        chunks = positions(run, xp)
        owners, at = chunks // self.count, (chunks % self.count * self.length)[:, None] + offsets
        inside = xp.clip(at, 0, rows - 1)
        return segments.read_rows(self.problem, owners, inside, at == inside, self.targets), at

    def _middles(self, stretch: slice, before: Doubled | None) -> Doubled | None:
        """For each chunk, the sums of the whole chunks that all its windows hold.

        `before` are those of the stretch before, from which an expanding window goes on.
        """
        if not self.whole:
            return None
        problem, xp, earlier = self.problem, self.problem.backend.xp, stretch.start % self.count
        lead = 0 if self.expands else min(self.whole - 1, earlier)
        chunks = slice(stretch.start - lead, stretch.stop)
        shape = (length(chunks), *self.sums_shape)
        totals = Doubled(*(xp.empty(shape, working_type(problem.dtype)) for _ in range(2)))

        def fill(run: slice) -> None:
            tile, _ = self._read(within(chunks, run), xp.arange(-self.length, 0))
            totals[run] = self.kernels.doubled_sums(tile, problem.limits(tile))

        problem.backend.each(fill, self._runs(chunks))
        if self.expands and earlier and before is not None:
            totals[0] = totals[0] + before[-1]
        owners = max(length(stretch) // self.count, 1)
        by_member = totals.apply(lambda part: part.reshape(owners, -1, *shape[1:]))

        def slide(row: int) -> None:
            upper = (slice(None), slice(None), row, slice(row, None))
            by_member[upper] = sliding_sums(by_member[upper], self.whole, xp)

        problem.backend.each(slide, range(shape[1]))
        return totals[lead:]

    def solve(self) -> None:
        middles = None
        for stretch in self.stretches:
            middles = self._middles(stretch, middles)
            self._solve(stretch, middles)

    def _solve(self, stretch: slice, middles: Doubled | None) -> None:
        problem, xp = self.problem, self.problem.backend.xp
        offsets = xp.concatenate([xp.arange(self.leaving) + 1 - self.span, xp.arange(self.length)])

        def solve_run(part: slice) -> None:
            run = within(stretch, part)
            tile, at = self._read(run, offsets)
            zeros = xp.zeros((length(run), *self.sums_shape))
            own = Doubled(zeros, zeros) if middles is None else middles[part]
            limits = problem.limits(tile)
            limits = limits._replace(plain=limits.plain and problem.columns >= PLAIN_COLUMNS)
            solved, upper = self.kernels.solve_windows(tile, own, self.length, limits)
            first, last = (self._first_member(chunk) for chunk in (run.start, run.stop))
            real: Index = slice(0, last - first)
            if self.owners > 1:  # each member's last chunk may run past its rows
                real = problem.backend.nonzero(at[:, self.leaving :].reshape(-1) < problem.rows)
            self._record(slice(first, last), solved.of_members(real), upper[real])

        problem.backend.each(solve_run, self._runs(stretch))

    def _first_member(self, chunk: int) -> int:
        owner, own_chunk = divmod(chunk, self.count)
        return owner * self.problem.rows + own_chunk * self.length

    def _record(self, members: slice, solved: Solved, upper: Array) -> None:
        """Keep the windows of full rank. The others' triangles go to the common solver."""
        problem, answer, xp = self.problem, self.answer, self.problem.backend.xp
        columns = problem.columns
        x, rss = solved.x, solved.rss
        answer.record_solved(members, self.targets, solved)
        answer.record_solved_factor(members, solved)
        # No pass over the rows would improve on doubled sums of full rank.
        right = solved.all_right | ((solved.rank == columns) & ~xp.isnan(solved.cond))
        doubtful = problem.backend.nonzero(~right & self.wanted[members])
        if not len(doubtful):
            return
        unsound = _has_lost_too_much(problem.backend, upper[doubtful][:, :, :columns])
        unsound |= problem.cutoff == thresholds.SINGLE_X_FLOOR  # see `solvers.rounding`
        self.by_rows[doubtful + members.start] |= unsound
        doubtful = doubtful[problem.backend.nonzero(~unsound)]
        upper, at = upper[doubtful], doubtful + members.start
        reduced = copy.copy(problem)
        reduced.options = replace(problem.options, ridge=0.0, missing="propagate")
        reduced.work = 0
        source = _Triangles.of(problem.backend, upper[:, :, :columns], upper[:, :, columns:])
        source.rows = at % problem.rows
        found = Answer(reduced, len(doubtful), length(self.targets))
        auto.solve(System.whole(reduced, source), found)
        # Rounding the triangle cost digits that the doubled solution has.
        full = (found.rank == columns)[:, None, None]
        answer.x[at, :, self.targets] = xp.where(full, x[doubtful], found.x)
        answer.rss[at, self.targets] = rss[doubtful] + found.rss
        answer.copy_factors(at, found)
        answer.method[at] = xp.where(full[:, 0, 0], int(Method.NORMAL), found.method)


def _has_lost_too_much(backend: Backend, upper: Array) -> Array:
    """Dropping a pivot changes its column by roundoff times the norm of its null vector."""
    xp, norms = backend.xp, backend.xp.sqrt(backend.squares(upper))
    lost = upper.diagonal(axis1=1, axis2=2) == 0
    filled = upper / xp.where(norms > 0, norms, 1.0)[:, None, :] + lost[:, None] * xp.eye(
        len(lost.T)
    )
    longest = xp.where(lost, backend.squares(backend.invert_upper(filled)), 0.0).max(axis=1)
    return xp.isfinite(norms).all(axis=1) & ~(longest <= thresholds.NORMAL_GAIN_LIMIT)


class _Triangles(Arrays):
    rows: Array  # where each member's window ends

    def describe(self, member: int, layout: Layout) -> str:
        return _name(int(self.rows[member]))
