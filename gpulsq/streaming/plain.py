"""The sums of one problem at the speed of a Gram matrix, where that is checked to be safe.

Plain sums are wrong by roundoff times the norms of the two columns. That is harmless if the
columns are far from dependent, and a `Plan` makes everyday data so: it takes offsets away, and
replaces by its residual each column that the others explain, such as the last of a set of dummies
or a target that fits nearly exactly. The plan is then undone on the sums, in doubled precision.
"""

from dataclasses import replace
from typing import Any, NamedTuple

from gpulsq.backend.protocol import Array, Backend, Tile
from gpulsq.doubled import Doubled
from gpulsq.problem import working_type
from gpulsq.solvers import survey
from gpulsq.solvers.extended import power_of_two
from gpulsq.solvers.system import KERNEL_TILE_ROWS, System
from gpulsq.streaming import limits, products
from gpulsq.streaming.sums import Sums, mirrored, tally

LEAST_ROWS, ROWS_PER_COLUMN = 1024, 8  # in a sample, and so in a chunk that is worth a plan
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
    members, rows, columns, _ = system.shape
    sample_rows = max(LEAST_ROWS, ROWS_PER_COLUMN * columns)
    if members != 1 or rows < sample_rows or not columns:
        return None
    if plan is not None and plan.backend is system.backend and (sums := _attempt(system, plan)):
        return sums, plan
    step = rows // (sample_rows + min(rows // 512, LEAST_ROWS * 8))
    step = max(step - 1, 0) | 1  # odd, to miss the period of most balanced designs
    sample = system.tile(slice(0, rows, step))
    plan = _plan(system, sample)
    return (sums, plan) if plan is not None and (sums := _attempt(system, plan)) else None


def _attempt(system: System, plan: Plan, masked: bool = False) -> Sums | None:
    # Rows that do not exist need zeroing only if they hold a NaN, and then the sums show it.
    xp, rows, reader = system.backend.xp, system.shape[1], replace(system, masked=masked)

    def work(run: slice) -> tuple[Array, ...]:
        return _tile_sums(system, plan, reader.tile(run))

    if system.gram_kernels():
        # A shifted copy must stay in the cache until the kernel has read it.
        step = KERNEL_TILE_ROWS // (1 if plan.shift is plan.slopes is None else 4)
        # Runs of equal length and an even number keep the threads equally busy.
        count = -(-rows // step)
        step = -(-rows // (count + count % 2 * (count > 1)) // ROWS_TOGETHER) * ROWS_TOGETHER
        runs = [slice(first, min(first + step, rows)) for first in range(0, rows, step)]
    else:
        runs = system.factor_runs()
    planned = _assembled(system, plan, system.total(work, runs))
    sums = _undone(planned, plan)
    squares = sums.diagonal()
    ordinary = survey.in_range(squares)
    if ordinary.all() & _is_safe(planned, squares):
        return sums
    if not xp.isfinite(squares).all():
        return _attempt(system, plan, masked=True) if system.masked and not masked else None
    if (ordinary | (squares == 0)).all() & _is_safe(planned, squares):
        return sums if _all_zero(system, ~ordinary[0, 1:]) else None
    return None


def _all_zero(system: System, chosen: Array) -> bool:
    """Whether these columns of [A b] hold zeros, and not numbers whose squares underflow."""
    backend, columns = system.backend, system.shape[2]
    of_a, of_b = backend.nonzero(chosen[:columns]), backend.nonzero(chosen[columns:])

    def work(run: slice) -> Array:
        a, b, _ = system.tile(run)
        return a[:, :, of_a].any() | b[:, :, of_b].any()

    found = backend.fold(work, system.row_runs(), lambda one, other: one | other)
    return bool(len(of_a) + len(of_b)) and not found


def _tile_sums(system: System, plan: Plan, tile: Tile) -> tuple[Array, ...]:
    """With t = [1, the residuals]: a'W[a t], the rows of t'Wt that are not b's, and diag(t'Wt)."""
    backend, xp = system.backend, system.backend.xp
    a, b, weights = tile
    if plan.shift is not None:
        a = _less_shift(a, plan.shift, xp)
    rows, head = a.shape[1], 1 + (0 if plan.replaced is None else len(plan.replaced))
    width, dtype = head + b.shape[2], working_type(system.problem.dtype)
    thin = xp.empty((rows, width), dtype, order="F" if width <= NARROW else "C")
    thin[:, 0], thin[:, head:] = 1, b[0]
    if plan.replaced is not None:
        thin[:, 1:head] = a[0].T[plan.replaced].T
    if plan.offsets is not None:
        thin[:, 1:] -= plan.offsets
    if plan.slopes is not None:
        thin[:, 1:] -= (plan.slopes.T @ a[0].T).T if width <= NARROW else a[0] @ plan.slopes
    thin, counted = thin[None], tally(backend, weights, 1, rows)
    corner = backend.inner(
        thin[:, :, :head] if weights is None else thin[:, :, :head] * weights, thin
    )
    if kernels := system.gram_kernels():
        tile = Tile(a, thin, weights)
        found = kernels.sums(tile, system.problem.limits(tile)._replace(drop=False))
        return found[:, :-1], corner, found[:, -1, a.shape[2] :], *counted
    if weights is not None:
        a, thin = a * xp.sqrt(weights), thin * xp.sqrt(weights)
    upper = xp.concatenate([backend.gram(a), backend.inner(a, thin)], axis=2)
    return upper, corner, backend.squares(thin), *counted


def _less_shift(a: Array, shift: Array, xp: Any) -> Array:
    together = ROWS_TOGETHER
    if a.flags.c_contiguous and a.shape[1] % together == 0 and len(shift) < together:
        return (a.reshape(-1, together * len(shift)) - xp.tile(shift, together)).reshape(a.shape)
    return a - shift


def _assembled(system: System, plan: Plan, totals: tuple[Array, ...]) -> Sums:
    """The sums of the columns as the plan reads them, each in its own place."""
    backend, xp, columns = system.backend, system.backend.xp, system.shape[2]
    upper, corner, squares, count, log_weights = totals
    if system.gram_kernels():
        upper = mirrored(upper, xp)
    head = corner.shape[1]
    lower = xp.concatenate([upper[:, :, columns : columns + head].conj().swapaxes(1, 2), corner], 2)
    both = xp.concatenate([upper, lower], axis=1)
    design = xp.concatenate([xp.full(1, columns), xp.arange(columns)])
    if plan.replaced is not None:
        design[plan.replaced + 1] = xp.arange(columns + 1, columns + head)
    order = xp.concatenate([design, xp.arange(columns + head, both.shape[2])])
    high, squares = both[:, design[:, None], order], squares[:, head:]
    # The two halves must round alike, or they would disagree once the plan is undone.
    gram = high[:, :, : columns + 1]
    high[:, :, : columns + 1] = (gram + gram.conj().swapaxes(1, 2)) * 0.5
    doubled = (Doubled(part, xp.zeros_like(part)) for part in (high, squares))
    return Sums(backend, next(doubled), next(doubled), xp.ones((1, len(order))), count, log_weights)


def _undone(sums: Sums, plan: Plan) -> Sums:
    xp, (_, order, targets) = sums.backend.xp, sums.shape
    if plan.offsets is not None:
        change = xp.zeros((order, order + targets), sums.products.high.dtype)
        places = xp.arange(order, order + targets)
        if plan.replaced is not None:
            places = xp.concatenate([plan.replaced + 1, places])
        change[0, places] = plan.offsets
        if plan.slopes is not None:
            change[1:, places] = plan.slopes
        sums = _changed(sums, change[: 1 if plan.slopes is None else order])
    if plan.shift is not None:
        sums = _changed(sums, xp.concatenate([xp.zeros(1), plan.shift, xp.zeros(targets)])[None])
    return sums


def _changed(sums: Sums, change: Array) -> Sums:
    """The sums of [M b] + M[:, :c] @ change, for a `change` of c rows."""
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


def _plan(system: System, sample: Tile) -> Plan | None:
    """A plan that is safe for the sample, if there is one."""
    backend, xp, order = system.backend, system.backend.xp, system.shape[2] + 1
    plan = Plan(backend, _shift(backend, sample))
    shifted = _assembled(system, plan, _tile_sums(system, plan, sample))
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
            planned = _assembled(system, plan, _tile_sums(system, plan, sample))
            shares = (planned.diagonal() / shifted.diagonal())[0, replaced + 1]
            delicate = (shares > limits.DEPENDENT_SHARE) & (shares < limits.LEAST_RSS_SHARE)
            if _is_safe(planned, squares) & ~delicate.any():
                return plan
        return None
    return plan if _is_safe(shifted, squares) else None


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
