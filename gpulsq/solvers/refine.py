"""Solving with a factorization in hand: x += P P' A'W(b - A x), from x = 0, until x is right.

This is iterative refinement of the seminormal equations (Bjorck, 1987). After each step an error
model says, for every target alone, whether it needs another, and in how much precision.
"""

from typing import NamedTuple

from gpulsq import thresholds
from gpulsq.backend.protocol import Array
from gpulsq.doubled import Doubled
from gpulsq.operand import block, length
from gpulsq.solvers.factorization import Factorization
from gpulsq.solvers.system import System
from gpulsq.thresholds import FEW_TARGETS

# What a target needs next: a pass at one of EXTRA_BITS, a pass for its rss alone, or nothing.
RSS_ONLY = len(thresholds.EXTRA_BITS)
DONE = RSS_ONLY + 1
# The model of the first step's error is that of a Gram matrix. R'R from a QR rounds twice as much.
REFLECTION_MARGIN = 4.0


class Refined(NamedTuple):
    x: Array  # (m, d, k)
    low: Array | None  # what x lacks of the answer in doubled precision, where it was refined
    rss: Array  # (m, k)
    error: Array  # (m, k): an estimate of |D (x - x*)|


class Goal(NamedTuple):
    tolerance: Array  # a number, or (m, 1)
    each_entry: bool = False  # where x is refined at all, hold its small entries to that too
    always_step: bool = False  # refine once even if the first solution is good enough


def refine(system: System, factorization: Factorization, goal: Goal) -> Refined:
    """The solutions for every target. NaN targets stay NaN and cost nothing."""
    backend, xp = system.backend, system.backend.xp
    cross, squares = system.find_moments()
    judge = _Judge(system, factorization, squares, goal)
    coordinates = factorization.coordinates(backend, cross)
    x = factorization.expand(coordinates)
    rss, error, progress, need = judge(x, x, coordinates, squares, bits=None)
    if goal.always_step:
        need = xp.where((need >= RSS_ONLY) & xp.isfinite(error), 0, need)
    low = steps = None
    # Past this gain, the noise of doubled precision shows in the last digit of x.
    past_doubled = system.problem.options.precise and bool(
        (factorization.gain * thresholds.GRAM_ROUNDING > 1).any()
    )

    while need.size and (level := int(need.min())) != DONE:
        chosen = need == level
        members, targets = _subset(system, chosen)
        some = system.select(members).with_targets(targets)
        at, columns = block(members, targets, xp, x.shape[1])
        chosen = chosen[at]
        if level == RSS_ONLY:
            rss[at] = xp.where(chosen, some.residual_squares(x[columns]), rss[at])
            need[at] = xp.where(chosen, DONE, need[at])
            continue
        if low is None or steps is None:
            low, steps = xp.zeros_like(x), xp.zeros(need.shape, int)
        bits, part = some.bits_given(thresholds.EXTRA_BITS[level]), factorization.select(members)
        before = Doubled(x[columns], low[columns] if bits else xp.zeros_like(x[columns]))
        gradient, squares_before = some.gradient(before, bits, past_doubled)
        coordinates = part.coordinates(backend, gradient)
        step = part.expand(coordinates)
        after = before + step
        own = goal
        if not isinstance(goal.tolerance, float):
            own = goal._replace(tolerance=goal.tolerance[members])
        new_rss, new_error, new_progress, new_need = _Judge(some, part, squares[at], own)(
            after.high, step, coordinates, squares_before, bits, before.high
        )
        steps[at] += chosen
        # In full precision, a step no smaller than the last is rounding noise, or divergence.
        stalled = (
            (new_progress >= progress[at]) & (bits == thresholds.EXTRA_BITS[-1]) & (steps[at] > 2)
        )
        taken = chosen & ~stalled & xp.isfinite(new_error)
        spent = ~taken | (steps[at] >= thresholds.REFINEMENT_STEP_LIMIT)
        need[at] = xp.where(chosen, xp.where(spent, DONE, new_need), need[at])
        rss[at] = xp.where(chosen, xp.where(taken, new_rss, squares_before), rss[at])
        error[at] = xp.where(taken, new_error, error[at])
        progress[at] = xp.where(taken, new_progress, progress[at])
        x[columns] = xp.where(taken[:, None, :], after.high, x[columns])
        low[columns] = xp.where(taken[:, None, :], after.low, low[columns])
    return Refined(x, low, rss, error)


class _Judge:
    """The error model. Norms are those of D x, with D the norms of A's columns."""

    def __init__(
        self, system: System, factorization: Factorization, b_squares: Array, goal: Goal
    ) -> None:
        self.system, self.goal, self.squared = system, goal, factorization.squared
        self.gain = factorization.gain[:, None]
        self.b_norm = system.backend.xp.sqrt(b_squares)

    def _squares(self, x: Array, units: Array) -> Array:
        return self.system.backend.squares(x * units[:, :, None])  # x alone may overflow

    def __call__(
        self,
        x: Array,
        step: Array,
        coordinates: Array,
        rss_before: Array,
        bits: int | None,
        x_before: Array | None = None,
    ) -> tuple[Array, Array, Array, Array]:
        """The rss, the error, the size of the step in A's norm, and the next need, after a step."""
        system, xp, gain = self.system, self.system.backend.xp, self.gain
        size = xp.sqrt(self._squares(x, system.norms))
        stride = size if step is x else xp.sqrt(self._squares(step, system.norms))
        explained = system.backend.squares(coordinates)
        progress = xp.sqrt(explained)
        # How much of the step's own error comes back in x.
        fitted = stride if self.squared or bits is None else progress

        rss, objective = rss_before - explained, rss_before
        if system.penalty is not None:
            roots = xp.sqrt(system.penalty)
            carried = 0.0 if x_before is None else self._squares(x_before, roots)
            rss, objective = rss + carried - self._squares(x, roots), objective + carried
        residual = xp.sqrt(objective)
        rss_error = thresholds.rss_error(stride, fitted, residual)
        rss_floor = (thresholds.UNIT_ROUNDOFF * (self.b_norm + size)) ** 2
        rss_right = rss_error <= system.problem.rss_tolerance * rss + rss_floor

        goal = self.goal.tolerance * xp.maximum(size, thresholds.UNIT_ROUNDOFF * self.b_norm)
        if bits is None:
            error = thresholds.step_error(gain, stride, residual)
            error = error if self.squared else error * REFLECTION_MARGIN
            each = system.shape[1] * system.shape[2] <= thresholds.EACH_ENTRY_ELEMENTS
            strict = self._for_each_entry(goal, x, size)
            right, goal = ~(error > (strict if each else goal)), strict  # true of NaN
            residual = xp.sqrt(xp.maximum(rss, 0.0) + rss_error)
        else:
            goal = self._for_each_entry(goal, x, size)
            error = thresholds.step_error(gain, fitted, 0.0)
            noise = self._noise(size, residual) * 2.0**-bits
            at_best = bits == thresholds.EXTRA_BITS[-1]
            right = error <= goal / 2 if at_best else error + noise <= goal
            error = error + noise
        wants_rss = ~rss_right & xp.isfinite(rss) & (system.offset is None)
        # A plain residual is too rough where x is far larger than b, or where all digits count.
        rough = (
            size > thresholds.PLAIN_RESIDUAL_GROWTH * self.b_norm
        ) | system.problem.options.precise
        need = xp.where(wants_rss, xp.where(rough, RSS_ONLY - 1, RSS_ONLY), DONE)
        if bits is not None or not right.all():
            need = xp.where(right, need, self._level(size, residual, goal, error))
        # What is left of a cancellation, within its own error, is an exact fit.
        return xp.where(rss <= rss_error, 0.0, rss), error, progress, need

    def _for_each_entry(self, goal: Array, x: Array, size: Array) -> Array:
        if not self.goal.each_entry or not x.size:
            return goal
        xp = self.system.backend.xp
        share = xp.abs(x * self.system.norms[:, :, None]).min(axis=1) / size
        return goal * xp.fmax(share, thresholds.SMALLEST_ENTRY_SHARE)

    def _noise(self, size: Array, residual: Array) -> Array:
        return thresholds.pass_noise(self.gain, size, self.b_norm, residual)

    def _level(self, size: Array, residual: Array, goal: Array, error: Array) -> Array:
        """The least precision whose noise is below the goal, or below what one step will leave."""
        xp = self.system.backend.xp
        shrinks = thresholds.UNIT_ROUNDOFF * (self.gain if self.squared else xp.sqrt(self.gain))
        excess = self._noise(size, residual) / xp.maximum(goal / 2, 1e-3 * shrinks * error)
        return sum(excess > 2.0**bits for bits in thresholds.EXTRA_BITS[:-1])


def _subset(system: System, chosen: Array) -> tuple[Array, Array]:
    """The members and the targets that hold a chosen pair."""
    members, targets = chosen.shape
    found = []
    for axis, count, few in ((1, members, 1), (0, targets, FEW_TARGETS)):
        index = slice(0, count) if count <= few else system.backend.nonzero(chosen.any(axis=axis))
        found.append(slice(0, count) if length(index) == count else index)
    return found[0], found[1]
