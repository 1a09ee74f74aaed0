"""The keywords that every entry point shares, and the accuracy that they and the types ask for."""

import functools
import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from gpulsq import thresholds
from gpulsq.backend.protocol import Limits
from gpulsq.errors import InputError, InputTypeError
from gpulsq.result import Method

METHODS = ("auto", "normal", "qr", "svd")
MISSING = ("raise", "drop", "propagate")


@dataclass(frozen=True)
class Options:
    """The keywords that every entry point shares, checked."""

    method: str = "auto"
    ridge: float = 0.0
    missing: str = "raise"
    rcond: float | None = None
    precise: bool = False

    def __post_init__(self) -> None:
        for name, allowed in (("method", METHODS), ("missing", MISSING)):
            value = getattr(self, name)
            if not isinstance(value, str) or value not in allowed:
                raise InputError(f"{name}={value!r} is not known. Use one of {allowed}.")
        if not isinstance(self.precise, bool | np.bool_):
            raise InputTypeError(f"precise={self.precise!r} must be True or False.")
        object.__setattr__(self, "ridge", _number(self.ridge, "ridge"))
        if not 0 <= self.ridge < math.inf:
            raise InputError(f"ridge={self.ridge} must be finite and not negative.")
        if self.rcond is not None:
            object.__setattr__(self, "rcond", _number(self.rcond, "rcond"))

    @property
    def factors_rows(self) -> bool:
        """Whether the method is a factorization of A itself, so that A'A is never formed."""
        return self.method in ("qr", "svd")

    def as_in_lstsq(self) -> "Options":
        """LAPACK, and so NumPy's lstsq, takes an rcond outside (0, 1) for machine precision."""
        if self.rcond is None or 0 < self.rcond < 1:
            return self
        return replace(self, rcond=thresholds.UNIT_ROUNDOFF)


def _number(value: Any, name: str) -> float:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if not isinstance(value, Real):
        raise InputTypeError(f"{name} must be one real number, not {type(value).__name__}.")
    if math.isnan(value):
        raise InputError(f"{name} is NaN. Give a number.")
    return float(value)


def solve_options(*keywords: Any) -> Options:
    """The fields of `Options` as `solve` takes them. Checking costs as much as a tiny solve."""
    try:
        return _remembered(*keywords)
    except TypeError:  # one cannot be hashed, or is refused
        return Options(*keywords).as_in_lstsq()


@functools.lru_cache(maxsize=64, typed=True)
def _remembered(*keywords: Any) -> Options:
    return Options(*keywords).as_in_lstsq()


class Accuracy(NamedTuple):
    dtype: np.dtype[Any]  # of x
    real_dtype: np.dtype[Any]
    tolerance: float
    rss_tolerance: float
    promised_kappa: float
    cutoff: float
    limits: Limits  # all this and the options, as a kernel takes them


@functools.lru_cache(maxsize=256)
def accuracy_of(
    design: np.dtype[Any], targets: np.dtype[Any], columns: int, options: Options
) -> Accuracy:
    """For A and b of these floating-point types."""
    dtype = np.promote_types(design, targets)
    real_dtype = np.finfo(dtype).dtype
    single = real_dtype == np.float32
    tolerance = thresholds.tolerance(single)
    rss_tolerance = tolerance * (1 if single else thresholds.RSS_SLACK)
    if options.precise:
        tolerance, rss_tolerance = thresholds.PRECISE_TOLERANCE, 128 * thresholds.UNIT_ROUNDOFF
    # An explicit rcond replaces the allowance for rounding in the data. A penalty needs none,
    # since it leaves one minimiser.
    rounded = np.finfo(design).dtype == np.float32 and options.rcond is None and not options.ridge
    promised_kappa = thresholds.PROMISED_KAPPA["single" if rounded else "double"]
    cutoff = thresholds.rank_cutoff(columns, thresholds.SINGLE_EPS if rounded else 0.0)
    if single and options.ridge and options.rcond is None:
        cutoff = thresholds.SINGLE_X_FLOOR
    limits = Limits(
        ridge=options.ridge,
        drop=options.missing == "drop",
        tolerance=tolerance,
        rss_tolerance=rss_tolerance,
        cutoff=cutoff,
        rcond=options.rcond or 0.0,
        method=-1 if options.method == "auto" else int(Method[options.method.upper()]),
        plain=not options.precise,
    )
    return Accuracy(dtype, real_dtype, tolerance, rss_tolerance, promised_kappa, cutoff, limits)
