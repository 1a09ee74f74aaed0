"""What a solve returns."""

from enum import IntEnum
from typing import Any

import numpy as np


class Method(IntEnum):
    """The factorization that produced an answer; NONE where there is no answer.

    NORMAL is any factorization of A'A, in double or in doubled precision.
    """

    NORMAL = 0
    QR = 1
    SVD = 2
    NONE = 3


_METHOD_NAMES = np.array([method.name.lower() for method in Method])


class Solution:
    """The answer to one least-squares problem or to a batch of them.

    Attributes:
        x: (..., d) or (..., d, k). The minimum-norm minimiser.
        rss: (...) or (..., k). The weighted residual sum of squares, without any ridge penalty.
        ok: like `rss`. False where there is no answer, as for a problem with no rows. There x
            and rss are NaN.
        rank: one for each problem: (...), or (..., k) where each target has its own rows.
        cond: like `rank`. An estimate of the condition number of A with unit columns (unit rows,
            for most wide A); infinite where the rank is below min(n, d).
        method: like `rank`. The factorization that ran: "normal" (of A'A, in any precision), "qr"
            or "svd"; "none" where there is no answer.
        keys: the sorted labels, from `solve_groups`; otherwise None.
    """

    __slots__ = ("_method", "cond", "keys", "ok", "rank", "rss", "x")

    def __init__(self, x: Any, rss: Any, ok: Any, rank: Any, cond: Any, method: Any) -> None:
        self.x = x
        self.rss = rss
        self.ok = ok
        self.rank = rank
        self.keys: Any = None
        self.cond = cond
        self._method = method

    @property
    def method(self) -> Any:
        # A GPU holds no strings, so the codes come to the host only when they are read.
        codes = self._method.get() if hasattr(self._method, "get") else self._method
        names = _METHOD_NAMES[codes]
        return names if names.ndim else str(names)

    def __repr__(self) -> str:
        shown = ["x", "rank", "rss", "cond", "method", "ok"] + ["keys"] * (self.keys is not None)
        with np.printoptions(threshold=24, legacy="1.25"):
            fields = (f"{name}={getattr(self, name)!r}" for name in shown)
            return "Solution(\n" + "".join(f"    {field},\n" for field in fields) + ")"
