"""What a fit keeps of its rows: arrays for m members, d terms and k targets."""

from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from gpulsq import thresholds
from gpulsq.backend.devices import backend_of
from gpulsq.backend.protocol import Array, Backend

# A column of ones is in the design's span if no more than this share of its squared norm is left.
# The whitener is good to about 1e-13.
CONSTANT_LEFTOVER = 1e-12
# Robust covariances of many targets are kept up to this many numbers, and else found when needed.
KEPT_MEAT = 1 << 23


class Names(NamedTuple):
    terms: tuple[str, ...]
    targets: tuple[str, ...] | None  # None for y0, y1, ..., which may be very many
    keys: Array | None = None  # the groups' labels
    features: tuple[Any, ...] | None = None  # the columns that `predict` takes from a frame
    formula: Any = None  # what builds the design from a frame
    rolling: bool = False
    library: str | None = None  # that the frames came from

    def of_targets(self, count: int | None) -> list[str]:
        """`count` is None for one target that came as a vector."""
        if self.targets is not None:
            return list(self.targets)
        return ["y"] if count is None else [f"y{target}" for target in range(count)]


@lru_cache(maxsize=16)
def default_terms(columns: int, intercept: bool) -> tuple[str, ...]:
    return ("intercept",) * intercept + tuple(f"x{j}" for j in range(columns - intercept))


class Robust(NamedTuple):
    """A covariance P meat P', where P is the whitener."""

    kind: str
    stderr: Array  # (m, d, k)
    meat: Array | None  # (m, k, d, d); None if it was too large to keep
    blind: Array | None  # (m, d, d): projects on what only rows of leverage one determine
    clusters: Array | None  # (m,): how many there are, in the way that has fewest


@dataclass(frozen=True)
class Estimates:
    coef: Array  # (m, d, k)
    whitener: Array  # (m, d, d); this and the next have fewer columns for a wide fit: see wide.py
    null: Array  # (m, d, d)
    rank: Array  # (m,)
    rss: Array  # (m, k)
    tss: Array  # (m, k): about the mean where there is a constant
    nobs: Array  # (m,)
    log_weights: Array  # (m,)
    constant: Array  # (m, d): coefficients that give a column of ones; zeros if none do
    intercept: bool
    ridge: float
    units: Array | None = None  # (m, k): what y was multiplied by for all of this; see units.py

    @property
    def backend(self) -> Backend:
        return backend_of(self.coef)

    def moved(self, move: Any) -> "Estimates":
        """With `move` applied to each array."""
        return replace(self, **{name: move(array) for name, array in self.arrays().items()})

    def arrays(self) -> dict[str, Array]:
        names = [field.name for field in fields(self) if field.name not in ("intercept", "ridge")]
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def in_user_units(self, values: Array, power: int = 1) -> Array:
        """Of values (m, ..., k) that grow as that power of y."""
        if self.units is not None:
            for _ in range(power):  # the square of a unit may be out of range
                values = values / self.units[(slice(None), *[None] * (values.ndim - 2))]
        return values

    @cached_property
    def has_constant(self) -> Array:
        return (self.constant != 0).any(axis=1)

    @cached_property
    def shrinkage(self) -> Array | None:
        """P'X'WXP, (m, d, d), under a ridge. Without one it is the identity."""
        if not self.ridge:
            return None
        xp, columns = self.backend.xp, self.whitener.shape[2]
        identity = xp.eye(columns) * (xp.arange(columns) < self.rank[:, None, None])
        penalised = self.whitener[:, int(self.intercept) :] * self.ridge**0.5
        return identity - self.backend.gram(penalised)

    @cached_property
    def parameters(self) -> Array:
        """The trace of the hat matrix H."""
        if self.shrinkage is None:
            return self.rank
        return self.backend.xp.trace(self.shrinkage, axis1=1, axis2=2)

    @cached_property
    def df_resid(self) -> Array:
        """The trace of (I - H)^2, which makes rss / df_resid unbiased for the noise."""
        if self.shrinkage is None:
            return self.nobs - self.rank
        return self.nobs - 2 * self.parameters + (self.shrinkage**2).sum(axis=(1, 2))

    @cached_property
    def usable_df(self) -> Array:
        """`df_resid`, with NaN where nothing is left to estimate the noise from."""
        xp = self.backend.xp
        return xp.where(self.df_resid > self.nobs * thresholds.GRAM_NOISE, self.df_resid, xp.nan)

    @cached_property
    def sigma2(self) -> Array:
        return self.rss / self.usable_df[:, None]


def first_term(backend: Backend, members: int, columns: int, intercept: bool) -> Array:
    """`Estimates.constant` where only an intercept counts as one."""
    constant = backend.xp.zeros((members, columns))
    constant[:, : int(intercept)] = 1.0
    return constant


def find_constant(whitener: Array, column_sums: Array, weight: Array) -> Array:
    """`Estimates.constant` from X'W1 (m, d) and 1'W1 (m,). A full set of dummies counts too."""
    xp = backend_of(whitener).xp
    sums = (column_sums / xp.sqrt(weight)[:, None])[:, None, :]
    along = sums @ whitener
    rounding = thresholds.GRAM_ROUNDING * (xp.abs(sums) @ xp.abs(whitener)).sum(axis=(1, 2))
    spanned = 1 - (along**2).sum(axis=(1, 2)) <= CONSTANT_LEFTOVER + rounding
    constant = (whitener @ along.swapaxes(1, 2))[:, :, 0] * xp.sqrt(weight)[:, None]
    return xp.where(spanned[:, None], constant, 0.0)
