"""Windows from sums in doubled precision, as array code; `Kernels` has the compiled form.

The Gram matrix in doubled precision holds all that the promised accuracy needs, so no window
reads its rows twice. Sums are laid out as `Kernels` describes.
"""

from dataclasses import replace
from typing import Any

from gpulsq import thresholds
from gpulsq.backend.protocol import Array, Limits, Solved, Tile
from gpulsq.doubled import Doubled, exact_product
from gpulsq.problem import Problem
from gpulsq.solvers import qr, survey
from gpulsq.solvers.factorization import has_full_rank
from gpulsq.solvers.system import System
from gpulsq.source import Arrays, without_absent_rows


def sliding_sums(terms: Doubled, count: int, xp: Any) -> Doubled:
    """Along axis 1, each term plus the count - 1 before it. Nothing is ever subtracted."""
    length = terms.high.shape[1]
    total, covered, span = terms.apply(xp.zeros_like), 0, 1
    count = min(count, 1 << length.bit_length())
    runs = terms.apply(lambda part: part.copy())  # each holds the `span` terms that end at it
    while count:
        if count & 1 and covered < length:
            total[:, covered:] = total[:, covered:] + runs[:, : length - covered]
            covered += span
        count >>= 1
        if count and span < length:
            runs[:, span:] = runs[:, span:] + runs[:, : length - span]
        span *= 2
    return total


class ArrayKernels:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.xp = problem, problem.backend.xp

    def _row_sums(self, tile: Tile, limits: Limits) -> Doubled:
        """(m, rows, d + 1, d + k): what each row adds."""
        xp, columns = self.xp, tile.a.shape[2]
        a, b, weights = without_absent_rows(tile, limits.drop, xp)
        row = xp.concatenate([a, b], axis=2)
        left = exact_product(row.conj(), weights)
        upper, last = left[:, :, :columns, None] * row[:, :, None, :], (left * row)[:, :, None]
        return Doubled(
            xp.concatenate([upper.high, last.high], axis=2),
            xp.concatenate([upper.low, last.low], axis=2),
        )

    def doubled_sums(self, tile: Tile, limits: Limits) -> Doubled:
        return self._row_sums(tile, limits).total()

    def solve_windows(
        self, tile: Tile, middles: Doubled, length: int, limits: Limits
    ) -> tuple[Solved, Array]:
        xp, terms = self.xp, self._row_sums(tile, limits)
        leaving = tile.a.shape[1] - length
        sums = sliding_sums(terms[:, leaving:], 2 * length, xp) + middles[:, None]
        if leaving:
            suffixes = sliding_sums(terms[:, :leaving][:, ::-1], 2 * leaving, xp)[:, ::-1]
            sums[:, :leaving] = sums[:, :leaving] + suffixes[:, :length]
        return self._solve(sums.apply(lambda part: part.reshape(-1, *part.shape[2:])), limits)

    def _solve(self, sums: Doubled, limits: Limits) -> tuple[Solved, Array]:
        xp, d = self.xp, self.problem.columns
        diagonal = xp.arange(d)
        ridge = limits.ridge * (diagonal >= limits.unpenalized)
        sums[:, diagonal, diagonal] = sums[:, diagonal, diagonal] + ridge
        squares, roots = sums.high[:, diagonal, diagonal].real, []
        for i in range(d):
            pivot = sums[:, i, i : i + 1].apply(xp.real)
            kept = pivot.high > squares[:, i : i + 1] * thresholds.LOST_PIVOT
            root = pivot.inverse_root(1 / xp.sqrt(pivot.high))
            roots.append(Doubled(xp.where(kept, root.high, 0.0), xp.where(kept, root.low, 0.0)))
            sums[:, i, i:] = row = sums[:, i, i:] * roots[i] + 0.0
            below = row[:, 1 : d - i, None].apply(xp.conj) * row[:, None, 1:]
            sums[:, i + 1 : d, i + 1 :] = sums[:, i + 1 : d, i + 1 :] - below
        upper = xp.triu(sums.high[:, :d])

        x, rss = sums[:, :d, d:], sums[:, d, d:] - _squares(sums[:, :d, d:], xp)
        for i in reversed(range(d)):
            x[:, i] = x[:, i] * roots[i] + 0.0
            x[:, :i] = x[:, :i] - sums[:, :i, i : i + 1] * x[:, i : i + 1]
        if limits.ridge:
            rss = rss - (x.apply(xp.conj) * x * ridge[:, None]).total()

        source = Arrays.of(self.problem.backend, upper[:, :, :d], upper[:, :, d:])
        system = replace(System.whole(self.problem, source), norms=xp.sqrt(squares))
        factorization = qr.from_triangle(system, upper[:, :, :d], system.norms)
        certain = has_full_rank(system, factorization) & survey.in_range(squares).all(axis=1)
        cond = xp.where(certain, factorization.cond, xp.nan)
        whitener = factorization.inverse[:, : d * limits.whiten]
        return Solved.of_full_rank(
            xp, x.high, xp.maximum(rss.high.real, 0.0), cond, whitener
        ), upper


def _squares(values: Doubled, xp: Any) -> Doubled:
    return (values.apply(xp.conj) * values).total()
