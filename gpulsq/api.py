"""The entry points."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, ParamSpec

import numpy as np

from gpulsq.backend.devices import backend_of
from gpulsq.backend.protocol import Array
from gpulsq.batch import groups as grouped
from gpulsq.batch import stacks, windows
from gpulsq.decompositions.factor import Factor
from gpulsq.decompositions.pseudoinverse import pseudoinverse
from gpulsq.decompositions.singular_values import solve_with_singular_values
from gpulsq.errors import NonFiniteError
from gpulsq.problem import Options, Problem, numeric_array
from gpulsq.regression import fit as regression
from gpulsq.regression.results import Fit
from gpulsq.result import Solution
from gpulsq.solvers import small
from gpulsq.streaming import is_dask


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
    if not type(A) is type(b) is np.ndarray or weights is not None:
        if is_dask(A, b, weights):
            from gpulsq.streaming import dask

            options = Options(method, ridge, missing, rcond, precise)
            return dask.solve(A, b, weights=weights, device=device, **asdict(options))
        A, b = numeric_array(A, "A"), numeric_array(_required(b), "b")
    if (
        weights is rcond is None
        and precise is False
        and type(ridge) is float
        and (method, ridge, missing) == ("auto", 0.0, "raise")
        and (found := small.solve(A, b, device))
    ):
        return found
    options = Options(method, ridge, missing, rcond, precise).as_in_lstsq()
    return stacks.solve(Problem(A, b, weights, options, device))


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
    options = Options(method, ridge, missing, rcond, precise).as_in_lstsq()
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
    options = Options(method, ridge, missing, rcond, precise).as_in_lstsq()
    return windows.solve(Problem(A, _required(b), weights, options, device), window, min_rows)


_Arguments = ParamSpec("_Arguments")


def _also_on_dask(in_memory: Callable[_Arguments, Fit]) -> Callable[_Arguments, Fit]:
    @functools.wraps(in_memory)
    def either(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Fit:
        if not is_dask(*args, *kwargs.values()):
            return in_memory(*args, **kwargs)
        from gpulsq.streaming import dask

        on_dask: Callable[..., Fit] = dask.fit
        return on_dask(*args, **kwargs)

    either.__module__ = __name__  # so that it pickles by name
    return either


fit = _also_on_dask(regression.fit)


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
    return Factor(A, weights, Options(method, ridge, missing, rcond, precise).as_in_lstsq(), device)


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
    with _without_keywords():
        return pseudoinverse(Problem(A, None, None, Options(rcond=rcond), device))


def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Array, Array, Array, Array]:
    """`numpy.linalg.lstsq`, with `solve`'s accuracy and default rank rule. It also takes stacks.

    Returns:
        x: (..., d) or (..., d, k).
        residuals: (..., k), with k = 1 for a vector b. Empty unless every A is tall and of full
            rank.
        rank: (...).
        s: (..., min(n, d)). The singular values of a.
    """
    a, b = numeric_array(a, "A"), numeric_array(_required(b), "b")
    # Past the tiny sizes, the general route's singular values, from its factor, are the cheaper.
    if a.size <= small.UNTHREADED_ELEMENTS and rcond is None and (found := small.solve(a, b, None)):
        residuals = np.array(found.rss, ndmin=1)[: None if len(a) > len(found.x) else 0]
        return found.x, residuals, np.int32(found.rank), small.singular_values(a, found.x.dtype)
    problem = Problem(a, b, None, Options(rcond=rcond).as_in_lstsq(), None)
    with _without_keywords():
        found, values = solve_with_singular_values(problem)
    with backend_of(found.x).session():
        residuals = found.rss[..., None] if problem.vectors else found.rss
        if problem.rows <= problem.columns or (found.rank < problem.columns).any():
            residuals = residuals.reshape(-1)[:0]
        return found.x, residuals, found.rank.astype(np.int32), values
