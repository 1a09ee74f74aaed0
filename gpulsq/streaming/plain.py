"""The sums of one problem at the speed of a Gram matrix, where that is checked to be safe.

Plain sums are wrong by roundoff times the norms of the two columns. That is harmless if the
columns are far from dependent, and a `Plan` makes everyday data so: it takes offsets away, and
replaces by its residual each column that the others explain, such as the last of a set of dummies
or a target that fits nearly exactly. The plan is then undone on the sums, in doubled precision.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from gpulsq.backend.kernels.cpu import cycles
from gpulsq.backend.protocol import Array, Backend, Tile
from gpulsq.doubled import Doubled
from gpulsq.operand import cut, cut_every, length
from gpulsq.problem import working_type
from gpulsq.solvers import survey
from gpulsq.solvers.extended import power_of_two
from gpulsq.solvers.system import System
from gpulsq.streaming import limits, products
from gpulsq.streaming.sums import Sums, from_kernel, tally
from gpulsq.thresholds import TARGETS_PER_COLUMN

LEAST_ROWS, ROWS_PER_COLUMN = 1024, 8  # in a sample
# A shorter chunk costs little in doubled precision, unless it has this many numbers.
LEAST_ELEMENTS = 1 << 17
# With kernels it costs little more than the checks here, unless a chunk takes this many cycles and
# has this many rows for each column. With so few columns, memory sets the pace of both.
CHECKED_CYCLES, CHECKED_ROWS, FREE_COLUMNS = 1 << 21, 64, 6
PLANNED_COLUMNS = 64  # with fewer, following a plan costs more than a kernel's doubled precision
SAMPLED_SHARE = 1 / 8  # a sample this large a part of the chunk costs as much as a pass
COMMON_PERIODS = 2 * 3 * 5 * 7 * 13  # a sample in step with a design would see only some levels
PLANNED_TILE_ROWS = 8192  # a planned copy must stay in the cache until the kernel has read it
ROWS_TOGETHER = 64  # taken as one, to give NumPy's inner loop enough to do
NARROW = 8  # up to this many columns, a block is built faster one column after another


class Plan(NamedTuple):
    """With a = A - shift, the columns [a[:, replaced], b] are read less offsets + a @ slopes."""

    backend: Backend
    shift: Array | None = None  # (d,)
    replaced: Array | None = None  # (r,) column numbers
    offsets: Array | None = None  # (r + k,)
    slopes: Array | None = None  # (d, r + k)


def reduce(system: System, plan: Plan | None) -> tuple[Sums, Plan] | None:
    """The sums, and the plan that gave them, if the last chunk's plan or a new one is safe."""
    members, rows, columns, targets = system.shape
    small = rows < LEAST_ROWS and rows * (columns + targets) < LEAST_ELEMENTS
    if members != 1 or not columns or small or rows < 2 * (columns + 1):
        return None
    modest = cycles(rows, columns, targets) < CHECKED_CYCLES or rows < CHECKED_ROWS * columns
    kernels = system.backend.kernels(system.problem.work)
    # On a card, planning and checking take more launches than doubled sums take time.
    if (kernels and (modest or columns <= FREE_COLUMNS)) or system.card_sum_kernels(ones=1):
        return None
    sample_rows = max(LEAST_ROWS, ROWS_PER_COLUMN * columns) + min(rows // 512, LEAST_ROWS * 8)
    if plan is None or plan.backend is not system.backend:
        plan = Plan(system.backend) if sample_rows > SAMPLED_SHARE * rows else None
    if plan is not None and (sums := _attempt(system, plan)):
        return sums, plan
    steps = range(max(rows // sample_rows, 1), 0, -1)
    step = next(step for step in steps if math.gcd(step, COMMON_PERIODS) == 1)
    if (found := _plan(system, slice(0, rows, step))) is None:
        return None
    plan, sampled = found
    if kernels and columns < PLANNED_COLUMNS and not plan.shift is plan.replaced is None:
        return None
    sums = _checked(system, plan, sampled) if step == 1 else _attempt(system, plan)
    return (sums, plan) if sums else None


def _attempt(system: System, plan: Plan) -> Sums | None:
    if not system.gram_kernels():
        runs = system.factor_runs()
    elif plan.shift is plan.slopes is None:
        runs = system.kernel_runs()
    else:
        runs = cut_every(system.shape[1], PLANNED_TILE_ROWS)
    # Rows that do not exist need zeroing only if they hold a NaN, and then the sums show it.
    planned = _sums(replace(system, masked=False), plan, runs)
    if system.masked and not system.backend.xp.isfinite(planned.diagonal()).all():
        planned = _sums(system, plan, runs)
    return _checked(system, plan, planned)


def _checked(system: System, plan: Plan, planned: Sums) -> Sums | None:
    """The sums with the plan undone, if they are safe."""
    shifted = _undone(planned, plan._replace(shift=None))
    if _is_delicate(planned, shifted, plan):
        return None
    sums = _undone(shifted, Plan(plan.backend, plan.shift))
    squares = sums.diagonal()
    ordinary = survey.in_range(squares)
    if not _is_safe(planned, squares) & (ordinary | (squares == 0)).all():
        return None
    return sums if ordinary.all() or _all_zero(system, ~ordinary[0, 1:]) else None


def _all_zero(system: System, chosen: Array) -> bool:
    """Whether these columns of [A b] hold zeros, and not numbers whose squares underflow."""
    backend, columns = system.backend, system.shape[2]
    of_a, of_b = backend.nonzero(chosen[:columns]), backend.nonzero(chosen[columns:])

    def work(run: slice) -> Array:
        a, b, _ = system.tile(run)
        return a[:, :, of_a].any() | b[:, :, of_b].any()

    found = backend.fold(work, system.row_runs(), lambda one, other: one | other)
    return bool(len(of_a) + len(of_b)) and not found


def _sums(system: System, plan: Plan, runs: list[slice]) -> Sums:
    """Of these rows, as the plan reads them."""
    backend, xp, kernels = system.backend, system.backend.xp, system.gram_kernels()

    def work(run: slice) -> tuple[Array, ...]:
        a, b, weights = tile = _planned(system, plan, system.tile(run))
        counted = tally(backend, weights, 1, a.shape[1])
        if kernels:
            options = system.problem.limits(tile)._replace(drop=False, ones=1)
            return kernels.sums(tile, options), *counted
        a = xp.concatenate([xp.ones((1, a.shape[1], 1)), a], axis=2)
        if weights is not None:
            a, b = a * xp.sqrt(weights), b * xp.sqrt(weights)
        return backend.gram(a), backend.inner(a, b), backend.squares(b), *counted

    *found, count, log_weights = system.total(work, runs)
    if kernels:
        high, squares = from_kernel(found[0], xp)
    else:
        gram, cross, squares = found
        # The two halves must round alike, or they would disagree once the plan is undone.
        high = xp.concatenate([(gram + gram.conj().swapaxes(1, 2)) * 0.5, cross], axis=2)
    doubled = (Doubled(part, xp.zeros_like(part)) for part in (high, squares))
    units = xp.ones((1, high.shape[2]))
    return Sums(backend, next(doubled), next(doubled), units, count, log_weights)


def _planned(system: System, plan: Plan, tile: Tile) -> Tile:
    xp, (a, b, weights) = system.backend.xp, tile
    if plan.shift is not None:
        a = _less_shift(a, plan.shift, xp)
    if plan.replaced is None:
        return Tile(a, b, weights)
    head, dtype = len(plan.replaced), working_type(system.problem.dtype)
    narrow = head + b.shape[2] <= NARROW
    left = xp.empty((a.shape[1], head + b.shape[2]), dtype, order="F" if narrow else "C")
    left[:, :head], left[:, head:] = a[0].T[plan.replaced].T, b[0]
    left -= plan.offsets
    if plan.slopes is not None:
        left -= (plan.slopes.T @ a[0].T).T if narrow else a[0] @ plan.slopes
    if head:
        a = a.astype(dtype, copy=plan.shift is None)  # never write to the input
        a[0].T[plan.replaced] = left[:, :head].T
    return Tile(a, left[None, :, head:], weights)


def _less_shift(a: Array, shift: Array, xp: Any) -> Array:
    together = ROWS_TOGETHER
    if a.flags.c_contiguous and a.shape[1] % together == 0 and len(shift) < together:
        return (a.reshape(-1, together * len(shift)) - xp.tile(shift, together)).reshape(a.shape)
    return a - shift


def _undone(sums: Sums, plan: Plan) -> Sums:
    xp, (_, order, targets) = sums.backend.xp, sums.shape
    if plan.replaced is not None:
        change = xp.zeros((order, order + targets), sums.products.high.dtype)
        places = xp.concatenate([plan.replaced + 1, xp.arange(order, order + targets)])
        change[0, places] = plan.offsets
        if plan.slopes is not None:
            change[1:, places] = plan.slopes
        sums = _changed(sums, change[: 1 if plan.slopes is None else order])
    if plan.shift is not None:
        sums = _changed(sums, xp.concatenate([xp.zeros(1), plan.shift, xp.zeros(targets)])[None])
    return sums


def _changed(sums: Sums, change: Array) -> Sums:
    """The sums of [M b] + M[:, :c] @ change, for a `change` of c rows."""
    backend, (_, order, targets) = sums.backend, sums.shape
    runs = cut(targets, max(TARGETS_PER_COLUMN * order, backend.tile_elements // order))
    if len(runs) == 1:
        return _changed_at_once(sums, change)
    found = Sums.zeros(backend, 1, order, targets, sums.products.high.dtype)

    def fill(run: slice) -> None:
        own = _of_targets(change, order, run, backend.xp)
        part = replace(
            sums,
            products=sums.products.apply(lambda x: _of_targets(x, order, run, backend.xp)),
            squares=sums.squares[:, run],
            scale=_of_targets(sums.scale, order, run, backend.xp),
        )
        found.put(slice(0, 1), run, _changed_at_once(part, own))

    backend.each(fill, runs)
    return found


def _of_targets(array: Array, order: int, run: slice, xp: Any) -> Array:
    return xp.concatenate([array[..., :order], array[..., order:][..., run]], axis=-1)


def _changed_at_once(sums: Sums, change: Array) -> Sums:
    backend, xp, order, used = sums.backend, sums.backend.xp, sums.shape[1], len(change)
    norms = xp.sqrt(sums.diagonal()[:, :used, None])
    units = power_of_two(norms, xp)
    factors = xp.where(norms > 0, change * units, 0.0)

    def times(left: Array, right: Doubled) -> Doubled:
        if used == 1:  # an outer product needs no slicing
            return right * left.conj().swapaxes(1, 2)
        return products.inner(backend, left, right)

    def leading(values: Doubled) -> Doubled:
        return values[:, :used].apply(lambda part: part / units)

    before = sums.products
    half = before + products.adjoint(times(factors, leading(before[:, :, :order])))
    cross = leading(before[:, :, order:] + half[:, :, order:])
    return replace(
        sums,
        products=half + times(factors[:, :, :order], leading(half)),
        squares=sums.squares + products.dots(backend, factors[:, :, order:], cross),
    )


def _unit(planned: Sums, squares: Array) -> tuple[Array, Array]:
    """[G g] for unit columns, and their norms. Negligible columns become independent ones."""
    xp, order = planned.backend.xp, planned.shape[1]
    norms = xp.sqrt(planned.diagonal() + limits.NEGLIGIBLE_SHARE * squares)
    norms = xp.where(norms > 0, norms, 1.0)
    unit = planned.products.high / norms[:, :order, None] / norms[:, None, :]
    unit[:, xp.arange(order), xp.arange(order)] = 1
    return unit, norms


def _is_safe(planned: Sums, squares: Array) -> Array:
    """`squares` are those of the columns before the plan."""
    backend, xp, order = planned.backend, planned.backend.xp, planned.shape[1]
    unit, _ = _unit(planned, squares)
    gram = unit[:, :, :order]
    margin = backend.inverse_cholesky(gram - limits.LEAST_EIGENVALUE * xp.eye(order))
    explained = backend.squares(backend.inner(backend.inverse_cholesky(gram), unit[:, :, order:]))
    return xp.isfinite(margin).all() & (explained <= 1 - limits.LEAST_RSS_SHARE).all()


def _is_delicate(planned: Sums, shifted: Sums, plan: Plan) -> bool:
    """Whether a replaced column is nearly dependent, but not exactly."""
    if plan.replaced is None or not len(plan.replaced):
        return False
    shares = (planned.diagonal() / shifted.diagonal())[0, plan.replaced + 1]
    return bool(((shares > limits.DEPENDENT_SHARE) & (shares < limits.LEAST_RSS_SHARE)).any())


def _plan(system: System, sample: slice) -> tuple[Plan, Sums] | None:
    """A plan that is safe for the sample, if there is one, and the sample's sums under it."""
    backend, xp, order = system.backend, system.backend.xp, system.shape[2] + 1
    # The shift needs only A. With many targets, the sums take the sample in parts.
    plan = Plan(backend, _shift(backend, system.without_targets().tile(sample)))
    reach = sample.step * length(system.factor_runs()[-1])
    runs = [slice(run.start, run.stop, sample.step) for run in cut_every(sample.stop, reach)]
    shifted = _sums(system, plan, runs)
    squares = shifted.diagonal()
    if plan.shift is not None:
        squares = _undone(shifted, plan).diagonal()
    unit, norms = _unit(shifted, squares)
    gram, identity = unit[:, :, :order], xp.eye(order)
    inverse = backend.inverse_cholesky(gram + limits.CHOLESKY_SHIFT * identity)
    basic = xp.abs(inverse.diagonal(axis1=1, axis2=2)) ** 2 * limits.LEAST_PIVOT < 1
    inverse = backend.inverse_cholesky(xp.where(basic[:, :, None] & basic[:, None], gram, identity))
    replaced = backend.nonzero(~basic[0, 1:])
    places = xp.concatenate([replaced + 1, xp.arange(order, unit.shape[2])])
    coordinates = backend.inner(inverse, unit[:, :, places] * basic[:, :, None])
    least = xp.where(places < order, limits.LEAST_PIVOT, limits.PLANNED_RSS_SHARE)
    left = 1 - backend.squares(coordinates)[0]
    if not (left >= least).all():
        units = norms[0, places] / norms[0, :order, None]
        fitted = xp.where(left < least, (inverse @ coordinates)[0] * units, 0.0)
        # The mean alone will do for a constant column, or for a target with a large offset.
        on_ones = unit[0, 0, places]
        centered = 1 - xp.abs(on_ones) ** 2
        needs_slopes = (left < least * centered) & (centered > limits.CHOLESKY_SHIFT)
        for slopes in (True,) if needs_slopes.any() else (False, True):
            offsets = fitted[0] if slopes else xp.where(left < least, on_ones * units[0], 0.0)
            plan = Plan(backend, plan.shift, replaced, offsets, fitted[1:] if slopes else None)
            planned = _sums(system, plan, runs)
            if _is_safe(planned, squares) and not _is_delicate(planned, shifted, plan):
                return plan, planned
        return None
    return (plan, shifted) if _is_safe(shifted, squares) else None


def _shift(backend: Backend, sample: Tile) -> Array | None:
    """The columns' means, if they are large beside their spreads."""
    xp, (a, _, weights) = backend.xp, sample
    weights = xp.ones((1, a.shape[1], 1)) if weights is None else weights
    shares = weights / weights.sum()
    # Measured from one of the rows, the mean of a constant column is exact.
    origin = a[0].take(weights.argmax(), axis=0)
    mean = origin + backend.inner(shares, a - origin)[0, 0]
    variance = backend.squares((a - mean) * xp.sqrt(shares))[0]
    offsets = xp.where(variance > 0, xp.abs(mean) ** 2 / variance, 0.0)
    return mean if offsets.sum() > limits.LARGEST_OFFSETS else None
