"""LAPACK on stacks, where a member that fails gets NaN and the others are solved.

NumPy's public functions raise for the whole stack instead. Its private ones do what is needed, and
are used if they pass a test; otherwise the public ones run, on ever smaller parts of a stack.
Floating-point warnings must be off.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Routine = Callable[..., Any]


class Routines(NamedTuple):
    upper_cholesky: Routine
    inverse: Routine
    solve: Routine
    eigenvalues: Routine  # ascending, of Hermitian matrices, from their upper triangles
    singular_values: Routine


@functools.cache
def routines() -> Routines:
    try:
        from numpy.linalg import _umath_linalg as private

        found = Routines(
            private.cholesky_up, private.inv, private.solve, private.eigvalsh_up, private.svd
        )
        return found if _behave(found) else PUBLIC
    except Exception:  # a private function may change in any way
        return PUBLIC


def _behave(found: Routines) -> bool:
    """On a matrix whose answers are known, beside a singular one."""
    pair = np.array([[[4.0, 2.0], [2.0, 4.0]], [[0.0, 0.0], [0.0, 0.0]]])
    inverses = [np.array([[2, -1], [-1, 2]]) / 6, np.full((2, 2), np.nan)]
    with np.errstate(all="ignore"):
        checks: list[tuple[np.ndarray, Any]] = [
            (found.upper_cholesky(pair), [[[2, 1], [0, 3**0.5]], inverses[1]]),
            (found.inverse(pair), inverses),
            (found.solve(pair, np.eye(2)[None]), inverses),
            (found.eigenvalues(np.triu(pair)), [[2, 6], [0, 0]]),
            (found.singular_values(pair), [[6, 2], [0, 0]]),
        ]
    return all(
        one.shape == np.shape(other) and np.allclose(one, other, atol=1e-14, equal_nan=True)
        for one, other in checks
    )


def _never_raising(public: Routine, gives_values: bool = False) -> Routine:
    def run(*stacks: np.ndarray) -> np.ndarray:
        try:
            return np.asarray(public(*stacks))
        except np.linalg.LinAlgError:
            last = stacks[-1]
            if last.ndim > 2 and (half := len(last) // 2):
                halves = ([stack[:half] for stack in stacks], [stack[half:] for stack in stacks])
                return np.concatenate([run(*some) for some in halves])
            if gives_values:
                return np.full((*last.shape[:-2], min(last.shape[-2:])), np.nan)
            return np.full(last.shape, np.nan, np.result_type(*stacks))

    return run


PUBLIC = Routines(
    _never_raising(functools.partial(np.linalg.cholesky, upper=True)),
    _never_raising(np.linalg.inv),
    _never_raising(np.linalg.solve),
    _never_raising(functools.partial(np.linalg.eigvalsh, UPLO="U"), gives_values=True),
    _never_raising(np.linalg.svdvals, gives_values=True),
)
