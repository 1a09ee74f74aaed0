"""Tail probabilities and critical values. Degrees of freedom of None mean the normal law."""

import importlib
from numbers import Real
from typing import Any

import numpy as np

from gpulsq.backend.devices import backend_of
from gpulsq.backend.protocol import Array
from gpulsq.errors import InputError
from gpulsq.operand import cut


def _special(array: Array) -> Any:
    on_host = isinstance(array, np.ndarray)
    return importlib.import_module("scipy.special" if on_host else "cupyx.scipy.special")


def two_sided(t: Array, df: Array | None) -> Array:
    """P(|T| > |t|) for t (m, q, k) and df (m,)."""
    if df is None:
        return 2 * _special(t).ndtr(-abs(t))
    return f_tail(t * t, 1.0, df[:, None, None])


def f_tail(f: Array, df_num: Any, df_denom: Array) -> Array:
    backend, fdtrc = backend_of(f), _special(f).fdtrc
    xp = backend.xp
    df_num = xp.asarray(df_num, dtype=float)
    if f.size <= backend.tile_elements:
        return fdtrc(df_num, df_denom, f)
    inputs = xp.broadcast_arrays(df_num, df_denom, f)
    tail, axis = xp.empty(f.shape), int(np.argmax(f.shape))

    def fill(run: slice) -> None:
        at = (slice(None),) * axis + (run,)
        tail[at] = fdtrc(*(part[at] for part in inputs))

    backend.each(fill, cut(f.shape[axis], backend.tile_elements * f.shape[axis] // (f.size or 1)))
    return tail


def critical_value(level: float, df: Array | None) -> Any:
    """The c with P(|T| <= c) = level: a number, or (m, 1, 1) for df (m,)."""
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise InputError(f"level={level!r} must lie between 0 and 1, as in level=0.95.")
    special, tail = importlib.import_module("scipy.special"), (1 - level) / 2
    if df is None:
        return -float(special.ndtri(tail))
    # CuPy has no t quantile, and there are few distinct degrees of freedom.
    backend = backend_of(df)
    distinct, where = np.unique(backend.to_host(df), return_inverse=True)
    return backend.xp.asarray(-special.stdtrit(distinct, tail)[where])[:, None, None]
