"""The entry points."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any

import numpy as np

from gpulsq.backend.devices import backend_of
from gpulsq.backend.protocol import Array
from gpulsq.batch import groups as grouped
from gpulsq.batch import stacks, windows
from gpulsq.decompositions.factor import Factor
from gpulsq.decompositions.pseudoinverse import pseudoinverse
from gpulsq.errors import NonFiniteError
from gpulsq.inputs import frames
from gpulsq.options import Options, solve_options
from gpulsq.problem import Problem, numeric_array
from gpulsq.result import Solution
from gpulsq.solvers import small
from gpulsq.streaming import is_dask

_DEFAULTS = Options()


def solve(
    A: Any,
    b: Any,
    *,
    method: str = "auto",
    weights: Any = None,
    ridge: float = 0.0,
    missing: str = "raise",
    rcond: float | None = None,
    precise: bool = False,
    device: str | None = None,
) -> Solution:
    """The x of least norm that minimises sum(weights * |A x - b|^2) + ridge * |x|^2.

    Args:
        A: (..., n, d). Tall, square or wide, of any rank, real or complex.
        b: (..., n) if it has one axis, or one fewer than A; otherwise (..., n, k). Leading axes
            broadcast, and a shared A is factored once.
        method: "auto" takes the cheapest factorization that is safe for each problem. "normal",
            "qr" or "svd" forces one; the first two raise on a problem they cannot solve.
        weights: (..., n), or (..., n, k) with as many axes as b for weights per target. A row of
            weight zero does not exist, whatever it holds.
        ridge: the penalty on |x|^2.
        missing: what a NaN or a masked entry does. "raise" names its position. "drop" leaves out
            its row, for that target or problem alone. "propagate" gives that target or problem
            NaN and ok=False, as it does for an infinity.
        rcond: as in `numpy.linalg.lstsq`. The default decides the rank on A with unit columns.
        precise: refine until x has all the digits that the data hold.
        device: "cpu", "cuda" or "cuda:N". By default, where the input is; large NumPy jobs go to
            a GPU if there is one. Results come back to where the input is.
    """
    options = solve_options(method, ridge, missing, rcond, precise)
    if weights is not None or not _are_numbers(A, b):
        if is_dask(A, b, weights):
            from gpulsq.streaming import dask

            return dask.solve(A, b, weights=weights, device=device, **asdict(options))
        A, b, weights = frames.arrays(A=A, b=b, weights=weights)
        A, b = numeric_array(A, "A"), numeric_array(_required(b), "b")
        weights = None if weights is None else numeric_array(weights, "weights")
    found = small.solve(A, b, weights, options, device)
    return found or stacks.solve(Problem(A, b, weights, options, device))


def _are_numbers(A: Any, b: Any) -> bool:
    return type(A) is type(b) is np.ndarray and not (A.dtype.hasobject or b.dtype.hasobject)


def _required(b: Any) -> Any:
    return np.array(None) if b is None else b  # the gate refuses it, where None would mean no b


def solve_groups(
    A: Any,
    b: Any,
    groups: Any,
    *,
    method: str = "auto",
    weights: Any = None,
    ridge: float = 0.0,
    missing: str = "raise",
    rcond: float | None = None,
    precise: bool = False,
    device: str | None = None,
) -> Solution:
    """One least-squares problem for each group of rows. The keywords are `solve`'s.

    Args:
        A: (n, d).
        b: (n,) or (n, k).
        groups: (n,). Labels of any one type that can be sorted, in any order.

    Returns:
        A Solution whose first axis follows `keys`, the sorted labels: x is (groups, d[, k]).
    """
    options = solve_options(method, ridge, missing, rcond, precise)
    A, b, weights, groups = frames.arrays(A=A, b=b, weights=weights, groups=groups)
    return grouped.solve(Problem(A, _required(b), weights, options, device), groups)


def solve_rolling(
    A: Any,
    b: Any,
    window: int | str | None,
    *,
    min_rows: int | None = None,
    method: str = "auto",
    weights: Any = None,
    ridge: float = 0.0,
    missing: str = "raise",
    rcond: float | None = None,
    precise: bool = False,
    device: str | None = None,
) -> Solution:
    """One least-squares problem for each window of rows. The other keywords are `solve`'s.

    Args:
        A: (n, d).
        b: (n,) or (n, k).
        window: how many rows a window spans, or None or "expanding" for all the rows so far.
        min_rows: a window in which fewer rows exist is NaN, with ok=False. Rows of weight zero and
            dropped rows do not count. The default is `window`, or d if it expands.

    Returns:
        A Solution whose row i is the window that ends at row i: x is (n, d[, k]).
    """
    options = solve_options(method, ridge, missing, rcond, precise)
    A, b, weights = frames.arrays(A=A, b=b, weights=weights)
    return windows.solve(Problem(A, _required(b), weights, options, device), window, min_rows)


def factor(
    A: Any,
    *,
    method: str = "auto",
    weights: Any = None,
    ridge: float = 0.0,
    missing: str = "raise",
    rcond: float | None = None,
    precise: bool = False,
    device: str | None = None,
) -> Factor:
    """Factor A, (..., n, d), for right-hand sides that come later. The keywords are `solve`'s."""
    index, (A, weights) = frames.index_alone(A), frames.arrays(A=A, weights=weights)
    options = solve_options(method, ridge, missing, rcond, precise)
    return Factor(A, weights, options, device, index)


@contextmanager
def _without_keywords() -> Iterator[None]:
    try:
        yield
    except NonFiniteError as error:
        raise NonFiniteError(f"{error} These are keywords of gpulsq.solve.") from None


def pinv(A: Any, *, rcond: float | None = None, device: str | None = None) -> Array:
    """The Moore-Penrose pseudoinverse, (..., d, n), of A, (..., n, d), under `solve`'s rank rule.

    `rcond` is as in `numpy.linalg.pinv`. To solve a problem, `solve` is faster and more accurate.
    """
    if not _are_numbers(A, A):
        (A,) = frames.arrays(A=A)
    A, options = numeric_array(A, "A"), _DEFAULTS if rcond is None else Options(rcond=rcond)
    if (found := small.pinv(A, options, device)) is not None:
        return found
    with _without_keywords():
        return pseudoinverse(Problem(A, None, None, options, device))


def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Array, Array, Array, Array]:
    """`numpy.linalg.lstsq`, with `solve`'s accuracy and default rank rule. It also takes stacks.

    Returns:
        x: (..., d) or (..., d, k).
        residuals: (..., k), with k = 1 for a vector b. Empty unless every A is tall and of full
            rank.
        rank: (...).
        s: (..., min(n, d)). The singular values of a.
    """
    if not _are_numbers(a, b):
        a, b = frames.arrays(A=a, b=b)
    a, b = numeric_array(a, "A"), numeric_array(_required(b), "b")
    options = solve_options("auto", 0.0, "raise", rcond, False)
    if both := small.lstsq(a, b, options):
        found, values = both
        has_residuals = len(a) > len(found.x) == found.rank
        residuals = np.array(found.rss, ndmin=1)[: None if has_residuals else 0]
        return found.x, residuals, np.int32(found.rank), values
    problem = Problem(a, b, None, options, None, spectrum=True)
    with _without_keywords(), problem.backend.session(problem.order):
        answer = stacks.find_answer(problem)
        found = stacks.solution(problem, answer)
        values = problem.stacked(answer.values, problem.real_dtype)
    with backend_of(found.x).session():
        residuals = found.rss[..., None] if problem.vectors else found.rss
        if problem.rows <= problem.columns or (found.rank < problem.columns).any():
            residuals = residuals.reshape(-1)[:0]
        return found.x, residuals, found.rank.astype(np.int32), values
