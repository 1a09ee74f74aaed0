"""One small problem in NumPy arrays, straight to the kernel that the general route would call.

At this size that route's bookkeeping costs many times the arithmetic. Whatever is unusual, and
whatever the kernel does not vouch for, gives None here and takes the general route.
"""

import functools
import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from gpulsq import thresholds
from gpulsq.backend import cpu
from gpulsq.backend.devices import wants_default_device
from gpulsq.backend.kernels import cpu as kernels
from gpulsq.backend.kernels.outputs import ALL_RIGHT, FACTS
from gpulsq.backend.protocol import Array, Limits, Solved, Tile
from gpulsq.options import Accuracy, Options, accuracy_of
from gpulsq.result import Solution
from gpulsq.solvers import small_qr

# Up to this many numbers a BLAS starts no threads, so there is no need to take a turn.
UNTHREADED_ELEMENTS = 1 << 13
_DOUBLE, _SINGLE = np.dtype(np.float64), np.dtype(np.float32)
_NO_TURN = nullcontext()
_NO_TARGETS = np.empty((1, 0))


class Job(NamedTuple):
    """All that follows from the shapes, types and options."""

    limits: Limits
    packed: Array
    accuracy: Accuracy


def _job_for(a: Array, b: Array, targets: int, options: Options, *wanted: bool) -> Job | None:
    """None unless the problem is small. `wanted` are the last arguments of `_job`."""
    return _job_for_shape(a.shape, a.dtype, b.dtype, targets, options, *wanted)


@functools.lru_cache(maxsize=256)
def _job_for_shape(
    shape: tuple[int, int], design: Any, target: Any, targets: int, options: Options, *wanted: bool
) -> Job | None:
    rows, columns = shape
    sizes = (rows, columns) if kernels.is_tall(rows, columns, options.ridge) else (columns, rows)
    if not rows * columns or kernels.cycles(*sizes, targets) > kernels.CALL_CYCLES:
        return None
    # Sizes are clipped past all that the limits depend on, so that few jobs need remembering.
    tiny = thresholds.EACH_ENTRY_ELEMENTS
    elements = tiny + (rows * columns > tiny)
    targets = min(targets, thresholds.FEW_TARGETS + 1)
    return _job(design, target, columns, elements, targets, options, *wanted)


@functools.lru_cache(maxsize=256)
def _job(
    design: np.dtype[Any],
    target: np.dtype[Any],
    columns: int,
    elements: int,
    targets: int,
    options: Options,
    weighted: bool = False,
    triangle: bool = False,
    intercept: bool = False,
    whiten: bool = False,
) -> Job | None:
    if options.factors_rows or not {design, target} <= {_DOUBLE, _SINGLE}:
        return None
    accuracy = accuracy_of(design, target, columns + intercept, options)
    limits = accuracy.limits.alone(elements, targets)._replace(
        weighted=weighted,
        triangle=triangle,
        ones=int(intercept),
        unpenalized=int(intercept),
        whiten=whiten,
        drop=False,  # a row with a NaN is for the general route
    )
    return Job(limits, kernels.packed(limits), accuracy)


def is_plain(a: Any, device: str | None, axes: int = 2) -> bool:
    """Whether A is a NumPy array for the CPU, and there are kernels for so small a job."""
    plain = type(a) is np.ndarray and a.ndim == axes
    return plain and cpu.has_kernels(1) and wants_default_device(device)


def _pairs_with(a: Array, other: Any, most_axes: int) -> bool:
    return type(other) is np.ndarray and 0 < other.ndim <= most_axes and len(other) == len(a)


def _real(array: Array) -> Array:
    return array.astype(_DOUBLE) if array.dtype.kind in "biu" and array.size < 1 << 20 else array


def _turn(elements: int) -> AbstractContextManager[None]:
    return _NO_TURN if elements <= UNTHREADED_ELEMENTS else cpu.CPU.session()


def find(
    a: Any,
    b: Any,
    weights: Any,
    options: Options,
    device: str | None,
    intercept: bool = False,
    whiten: bool = False,
) -> Solved | None:
    """All that the kernel finds for a tall problem, as a stack of one."""
    if not (inputs := _checked(a, b, weights, device)):
        return None
    a, b, _ = inputs
    columns, targets = a.shape[1] + intercept, 1 if b.ndim == 1 else b.shape[1]
    job = _job_for(a, b, targets, options, weights is not None, False, intercept, whiten)
    if job is None or not kernels.is_tall(len(a), columns, options.ridge) or _lacks_rows(weights):
        return None
    outputs = kernels.outputs_for(1, columns, targets, job.limits)
    kernels.run("solve_alone", job.packed, *inputs, *outputs)
    return kernels.solved_from(outputs, job.limits) if outputs[2][0, ALL_RIGHT, 0] else None


def _lacks_rows(weights: Array | None) -> bool:
    return weights is not None and not (weights[0] or weights.any())


def _checked(a: Any, b: Any, weights: Any, device: str | None) -> tuple[Array, Array, Array] | None:
    if not (is_plain(a, device) and _pairs_with(a, b, 2)):
        return None
    if a.dtype is not _DOUBLE or b.dtype is not _DOUBLE:
        a, b = _real(a), _real(b)
    if weights is None:
        return a, b, a
    if _pairs_with(a, weights, 1) and (weights := _real(weights)).dtype in (_DOUBLE, _SINGLE):
        return a, b, weights
    return None


def solve(a: Any, b: Any, weights: Any, options: Options, device: str | None) -> Solution | None:
    if options.factors_rows:
        return _solve_by_qr(a, b, options, device) if weights is None else None
    if found := solve_with_triangle(a, b, weights, options, device, False):
        return found[0]
    return _solve_stack(a, b, options, device) if weights is None else None


def _solve_by_qr(a: Any, b: Any, options: Options, device: str | None) -> Solution | None:
    inputs = _checked(a, b, None, device)
    if inputs is None or not {inputs[0].dtype, inputs[1].dtype} <= {_DOUBLE, _SINGLE}:
        return None
    if not small_qr.suits(*inputs[:2], options):
        return None
    with _turn(a.size + b.size), np.errstate(all="ignore"):
        return small_qr.solve(*inputs[:2], options)


def _solve_stack(a: Any, b: Any, options: Options, device: str | None) -> Solution | None:
    """(m, n, d) with (m, n) or (m, n, k)."""
    if not (is_plain(a, device, 3) and type(b) is np.ndarray and 1 < b.ndim < 4):
        return None
    (members, rows, columns), types = a.shape, (a.dtype, b.dtype)
    tile = Tile(a, b[:, :, None] if b.ndim == 2 else b, None)
    work = members * kernels.cycles(rows, columns, tile.b.shape[2])
    usual = options.missing != "drop" and {*types} <= {_DOUBLE, _SINGLE}
    fits = a.shape[:2] == b.shape[:2] and members > 1 and 0 < columns <= rows and a.strides[0]
    if not (usual and fits and work <= kernels.CALL_CYCLES):
        return None
    accuracy = accuracy_of(*types, columns, options)
    x, rss, ok, all_right, cond, rank, method = kernels.solve(tile, accuracy.limits)[:7]
    if not all_right.all():
        return None
    with np.errstate(all="ignore"):
        x, rss, cond = (part.astype(accuracy.dtype, copy=False) for part in (x, rss, cond))
    x, rss, ok = (part[..., 0] if b.ndim == 2 else part for part in (x, rss, ok))
    return Solution(x, rss, ok, rank.astype(np.int64), cond, method.astype(np.int8))


def solve_with_triangle(
    a: Any, b: Any, weights: Any, options: Options, device: str | None, triangle: bool
) -> tuple[Solution, Array] | None:
    """With `triangle`, also an R that has A's singular values."""
    if not (inputs := _checked(a, b, weights, device)):
        return None
    a, b, _ = inputs
    vector, (rows, columns) = b.ndim == 1, a.shape
    targets = 1 if vector else b.shape[1]
    job = _job_for(a, b, targets, options, weights is not None, triangle)
    if job is None or (options.missing == "drop" and not vector):  # then each target has a rank
        return None
    order = columns if kernels.is_tall(rows, columns, options.ridge) else rows
    upper = np.empty((order, order)) if job.limits.triangle else kernels.NOTHING
    if order < columns:
        if weights is not None or options.ridge or not (found := _solve_wide(a, b, job)):
            return None
        x, upper, (cond, rank, method) = found
        rss = np.zeros(targets)
    else:
        x, by_target = np.empty(columns if vector else (columns, targets)), np.empty((2, targets))
        facts = np.empty(FACTS)
        kernels.run("solve_alone", job.packed, *inputs, x, by_target, facts, upper)
        (cond, rank, method, right, _), rss = facts.tolist(), by_target[0]
        if not right or ((options.ridge or not rank) and _lacks_rows(weights)):
            return None
    real = job.accuracy.dtype.type
    if real is not np.float64:
        with np.errstate(all="ignore"):
            x, rss = x.astype(real), rss.astype(real)
    ok = np.True_ if vector else rss == rss
    return Solution(
        x, rss[0] if vector else rss, ok, np.int64(rank), real(cond), int(method)
    ), upper


def _whitener(tall: Array, job: Job, tolerance: float) -> tuple[Array, list[float]] | None:
    """The whitener, the null basis and any triangle, one below another; and the facts."""
    order = tall.shape[1]
    squares, facts = np.empty(((2 + job.limits.triangle) * order, order)), np.empty(FACTS)
    packed, nothing = _packed_for_whitener(job.limits, tolerance), _NO_TARGETS
    kernels.run("solve_alone", packed, tall, nothing, tall, nothing, nothing, facts, squares)
    listed = facts.tolist()
    return (squares, listed) if listed[ALL_RIGHT] else None


@functools.lru_cache(maxsize=256)
def _packed_for_whitener(limits: Limits, tolerance: float) -> Array:
    return kernels.packed(limits._replace(whiten=True, tolerance=tolerance))


def _solve_wide(a: Array, b: Array, job: Job) -> tuple[Array, Array, list[float]] | None:
    """x = A'P P'b, where P whitens A'. The promise is in the columns' units, and this is not."""
    rows = len(a)
    with _turn(max(a.size, b.size)), np.errstate(all="ignore"):
        a = a.astype(_DOUBLE, copy=False)
        squares = np.einsum("ij,ij->j", a, a)
        largest = np.maximum.reduce(squares)
        spread = math.sqrt(largest / np.minimum.reduce(squares))
        if not spread < 1 / thresholds.UNIT_ROUNDOFF:
            return None
        tolerance = job.limits.tolerance / 2 ** math.ceil(math.log2(2 * spread))
        if not (found := _whitener(a.T, job, tolerance)):
            return None
        whitener, (cond, rank, method, _, gain) = found[0][:rows], found[1]
        x = a.T.dot(whitener.dot(whitener.T.dot(b)))
        sizes = np.einsum("i...,i...", x, x) if b.ndim > 1 else x.dot(x)
        in_range = (sizes >= thresholds.SMALLEST_SQUARE) & (sizes <= thresholds.LARGEST_SQUARE)
        single = job.accuracy.dtype == _SINGLE  # then the fit must survive the rounding of x
        if single and largest * np.vdot(whitener, whitener) > thresholds.SINGLE_FIT_GAIN_LIMIT:
            return None
    if rank < rows or gain**0.5 * thresholds.RESIDUAL_ROUNDING > tolerance or not in_range.all():
        return None
    return x, found[0][2 * rows :], [cond, rank, method]


def lstsq(a: Array, b: Array, options: Options) -> tuple[Solution, Array] | None:
    """The solution, and A's singular values."""
    if not (found := solve_with_triangle(a, b, None, options, None, True)):
        return None
    solution, upper = found
    with _turn(upper.size):
        if len(upper) < thresholds.EIGENVALUE_ORDER:
            values = cpu.CPU.singular_values(upper)
        else:
            from gpulsq.solvers.singular_values import of_triangle

            tolerance = thresholds.tolerance(solution.x.dtype == _SINGLE)
            with np.errstate(all="ignore"):
                (values,) = of_triangle(cpu.CPU, upper[None], solution.cond, tolerance)
    return solution, values.astype(solution.x.dtype, copy=False)


def pinv(a: Any, options: Options, device: str | None) -> Array | None:
    """P (A P)', with a second whitening of A P as it is computed where one is not enough."""
    if not is_plain(a, device):
        return None
    a = _real(a)
    wide, job = len(a) < a.shape[1], _job_for(a, a, min(a.shape), options)
    tall = a.T if wide else a
    if job is None or not (found := _whitener(tall, job, job.limits.tolerance)):
        return None
    order, (_, rank, _, _, gain) = tall.shape[1], found[1]
    rough = gain * thresholds.GRAM_ROUNDING > job.limits.tolerance
    if rank < order and (wide or rough):
        return None
    with _turn(a.size):
        left = found[0][:order]
        whitened = tall.dot(left)
        if rough:
            if not (closer := _whitener(whitened, job, job.limits.tolerance)):
                return None
            left = left.dot(closer[0][:order].dot(closer[0][:order].T))
        inverse = whitened.dot(left.T) if wide else left.dot(whitened.T)
    if job.accuracy.dtype is _DOUBLE:
        return inverse
    with np.errstate(all="ignore"):
        return inverse.astype(job.accuracy.dtype)
