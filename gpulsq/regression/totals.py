"""What the fit of a constant alone would find: counts, means and squares about them."""

import copy
from typing import Any, NamedTuple

import numpy as np

from gpulsq import thresholds
from gpulsq.backend import reductions
from gpulsq.backend.protocol import Array, Backend, Tile
from gpulsq.operand import Operand, cut
from gpulsq.problem import FLOAT64, Problem
from gpulsq.regression.pieces import Piece, Spans, pieces
from gpulsq.solvers.answer import Answer
from gpulsq.source import Arrays

TARGETS_AT_ONCE = 256
# Squares are centred by a subtraction of sums, which saves a copy, if that loses six bits at most.
CANCELLATION = 64.0


class Totals(NamedTuple):
    """Of the rows that count, for m members."""

    count: Array  # (m, 1)
    weight: Array  # (m, 1)
    log_weights: Array  # (m, 1)
    column_sums: Array  # (m, d): X'W1; (m, 0) where an intercept makes them needless
    mean: Array  # (m, k)
    squares: Array  # (m, k): about the mean

    def merged(self, other: "Totals") -> "Totals":
        """Chan, Golub and LeVeque's update, which never subtracts one sum from another."""
        sums = [one + two for one, two in zip(self[:4], other[:4], strict=True)]
        share = other.weight / (sums[1] + (sums[1] == 0))
        step = other.mean - self.mean
        squares = self.squares + other.squares + step * step * (self.weight * share)
        return Totals._make((*sums, self.mean + step * share, squares))

    def tss(self, centred: Array, xp: Any) -> Array:
        """The total sum of squares; about the mean for the members that are `centred`."""
        level = self.weight * self.mean**2
        # A constant target leaves only the rounding of its mean.
        squares = xp.where(self.squares <= thresholds.GRAM_ROUNDING**2 * level, 0.0, self.squares)
        return xp.where(centred[:, None], squares, squares + level)


def totals_after(problem: Problem, answer: Answer) -> Totals:
    """Those of whole members, with no pass over y where the solver's sums are enough."""
    return totals_from_sums(problem, answer) or find_totals(problem, None)


def totals_from_card(answer: Answer) -> Totals | None:
    return None if answer.totals is None else Totals._make(answer.totals)


def totals_from_sums(problem: Problem, answer: Answer) -> Totals | None:
    """None unless the solver kept y's sums, which it does only where they are in range."""
    if len(answer.b_moments):
        counts = _counts(problem)
        sums, squares = answer.b_moments
        mean = sums / counts.weight
        level = sums * mean
        if (level <= CANCELLATION * (squares - level)).all():
            return counts._replace(mean=mean, squares=squares - level)
    return None


def _counts(problem: Problem) -> Totals:
    """The totals of no target, for a problem with an intercept."""
    if problem.source.weights is not None or problem.may_lack_rows:
        return find_totals(problem, None, targets=0)
    zeros = problem.backend.xp.zeros((problem.source.shape[0], 1))
    count, nothing = zeros + problem.rows, zeros[:, :0]
    return Totals(count, count, zeros, nothing, nothing, nothing)


def find_totals(problem: Problem, spans: Spans | None, targets: int | None = None) -> Totals:
    """Of each member or span, for all the targets or the first few."""
    backend, xp, light = problem.backend, problem.backend.xp, _only_what_matters(problem)
    owners, _, columns, every_target = light.source.shape
    targets = every_target if targets is None else targets
    members = owners * (1 if spans is None else len(spans.starts))
    widths = (1, 1, 1, 0 if problem.intercept else columns, targets, targets)
    totals = Totals._make(xp.zeros((members, width)) for width in widths)
    at_once = max(TARGETS_AT_ONCE, 8 * backend.tile_elements // min(problem.rows + 1, 256))

    def fill(job: tuple[Piece, slice]) -> None:
        piece, run = job
        system = piece.system.with_targets(run)
        found = piece.fold(
            lambda rows: _of_tile(backend, system.tile(rows), widths[3]), Totals.merged
        )
        for whole, part in zip(totals[:4] if run.start == 0 else (), found, strict=False):
            whole[system.members] = part
        totals.mean[system.members, run], totals.squares[system.members, run] = found[4:]

    tile_rows = max(64, 12 * backend.tile_elements // (columns + min(targets, at_once) + 8))
    every = pieces(light, spans, tile_rows, slice(0, targets))
    backend.each(fill, [(piece, run) for piece in every for run in cut(targets, at_once)])
    return totals


def window_totals(problem: Problem, span: int) -> Totals:
    """Those of each window, from windows of 1, 2, 4, ... rows, so that no row is subtracted."""
    xp, rows = problem.backend.xp, problem.rows
    singles = find_totals(problem, Spans(None, xp.arange(rows), xp.arange(rows) + 1))
    owners = problem.source.shape[0]
    power = Totals._make(part.reshape(owners, rows, part.shape[1]) for part in singles)

    def extend(later: Totals, length: int, earlier: Totals) -> None:
        found = Totals._make(part[:, : rows - length] for part in earlier).merged(
            Totals._make(part[:, length:] for part in later)
        )
        for whole, part in zip(later, found, strict=True):
            whole[:, length:] = part

    total, covered = Totals._make(xp.zeros_like(part) for part in power), 0
    for bit in range(span.bit_length()):
        if bit:
            extend(power, 1 << (bit - 1), power)
        if span >> bit & 1:
            extend(total, covered, power)
            covered += 1 << bit
    return Totals._make(part.reshape(owners * rows, part.shape[2]) for part in total)


def _only_what_matters(problem: Problem) -> Problem:
    """The problem without its column of ones, and without X unless that is needed."""
    source, light, xp = problem.source, copy.copy(problem), problem.backend.xp
    design = source.a
    if problem.intercept and problem.options.missing != "drop":
        design = Operand(xp.zeros((1, problem.rows, 0)), source.shape[:1], problem.backend, FLOAT64)
    light.source = Arrays(design, source.b, source.weights)
    return light


def _of_tile(backend: Backend, tile: Tile, columns: int) -> Totals:
    xp, (a, b, given) = backend.xp, tile
    weights = xp.ones((1, b.shape[1], 1)) if given is None else given
    if given is None:
        count = weight = xp.full((1, 1), float(b.shape[1]))
        logs = xp.zeros((1, 1))
    else:
        present = weights != 0
        count, weight = reductions.total(present), reductions.total(weights)
        logs = reductions.total(xp.log(xp.where(present, weights, 1.0)))
    mean = backend.inner(weights, b)[:, 0] / (weight + (weight == 0))
    column_sums = backend.inner(weights, a)[:, 0] if columns else xp.zeros((1, 0))
    return Totals(count, weight, logs, column_sums, mean, _squares_about(backend, mean, b, given))


def _squares_about(backend: Backend, mean: Array, b: Array, weights: Array | None) -> Array:
    xp = backend.xp
    if weights is not None:
        return backend.squares((b - mean[:, None]) * xp.sqrt(weights))
    if xp is np:  # asking is cheap on the host, but makes a GPU wait
        level = b.shape[1] * mean**2
        squares = backend.squares(b) - level
        if (level <= CANCELLATION * squares).all():
            return squares
    return backend.squares(b - mean[:, None])
