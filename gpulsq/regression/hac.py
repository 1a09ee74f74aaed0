"""Newey and West's covariance, for errors that are correlated in time.

With Bartlett's weights, the weighted sum of autocovariances up to lag L equals the Gram matrix of
the sums of L + 1 neighbouring scores, over L + 1. So the cost does not grow with L, and the result
is never indefinite.
"""

from numbers import Integral
from typing import Any

from gpulsq.backend.protocol import Array
from gpulsq.errors import InputError
from gpulsq.operand import cut
from gpulsq.regression.pieces import Piece
from gpulsq.regression.sandwich import SandwichSums, grams


def check_lags(lags: Any, kind: str, rows: int) -> None:
    if lags is None:
        return
    if kind != "HAC":
        raise InputError("lags applies only to cov='HAC'.")
    if not isinstance(lags, Integral) or isinstance(lags, bool) or not 0 <= int(lags) < rows:
        raise InputError(f"lags={lags!r} must be a whole number, from 0 to below the {rows} rows.")


def hac_sums(
    piece: Piece, coef: Array, whitener: Array, nobs: Array, lags: int | None
) -> SandwichSums:
    """Rows that do not count leave no gap: their neighbours become adjacent."""
    backend, xp = piece.system.backend, piece.system.backend.xp
    (members, _, targets), rows, columns = coef.shape, piece.system.shape[1], whitener.shape[2]
    longest = int(_default_lags(rows)) if lags is None else int(lags)
    own = xp.minimum(_default_lags(nobs).astype(xp.int64), longest) if lags is None else None
    span = xp.full((members, 1), longest + 1) if own is None else own[:, None] + 1
    each = xp.arange(members)[:, None]
    recent = xp.zeros((members, longest + 1, targets * columns))
    meat = xp.zeros((members, targets, columns, columns))

    def advance(scores: Array, count: Array | None) -> None:
        """Take in scores, of which the first `count` (m, 1) exist."""
        nonlocal recent, meat
        steps = xp.arange(scores.shape[1])
        joined = xp.concatenate([recent, scores], axis=1)
        running = xp.cumsum(joined, axis=1)
        moving = running[:, longest + 1 :] - running[each, steps + (longest + 1) - span]
        if count is None:
            recent = joined[:, len(steps) :]
        else:
            moving *= (steps < count)[:, :, None]
            recent = joined[each, count + xp.arange(longest + 1)]
        meat += grams(backend, moving.reshape(members, len(steps), targets, columns).swapaxes(1, 2))

    for run in cut(rows, max(piece.runs[-1].stop - piece.runs[-1].start, longest)):
        a, b, weights = piece.system.tile(run)
        residual, count = b - a @ coef, None
        residual = residual if weights is None else residual * weights
        scores = residual[:, :, :, None] * (a @ whitener)[:, :, None, :]
        scores = scores.reshape(members, a.shape[1], targets * columns)
        if weights is not None:
            absent = weights[:, :, 0] == 0
            order = xp.argsort(absent * a.shape[1] + xp.arange(a.shape[1]), axis=1)
            scores, count = scores[each, order], (~absent).sum(axis=1, keepdims=True)
        advance(scores, count)
    advance(xp.zeros_like(recent), None)  # the sums that run past the last row
    return SandwichSums("HAC", meat / span[:, :, None, None])


def _default_lags(rows: Any) -> Any:
    """Newey and West's rule of thumb, before rounding down."""
    return 4 * (rows / 100) ** (2 / 9)
