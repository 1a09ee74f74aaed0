"""The sums over rows behind robust covariances.

The covariance is P meat P', and the meat is summed over whitened rows z = x P. Those are
orthonormal, so rounding errors grow with kappa where the textbook sandwich has kappa squared.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

from gpulsq.backend.devices import backend_of
from gpulsq.backend.protocol import Array, Backend, Kernels, Limits, Tile
from gpulsq.errors import InputError
from gpulsq.regression.clusters import ClusterTotals, Part
from gpulsq.solvers.system import symmetric

KINDS = ("classical", "HC0", "HC1", "HC2", "HC3", "HAC", "cluster")
# Within this of one, a leverage counts as one: 1 - h would have four digits or fewer.
LEVERAGE_MARGIN = 1e-9
# Tiles for clusters are this many times longer, so that each holds several rows of a cluster.
CLUSTER_STRETCH = 8


def covariance_kind(cov: Any, clustered: bool) -> str:
    """One of KINDS, from the user's `cov` and whether there is a `cluster`."""
    if not isinstance(cov, str) or cov not in KINDS:
        raise InputError(f"cov={cov!r} is not known. Use one of {KINDS}.")
    if clustered and cov not in ("classical", "cluster"):
        raise InputError(f"cluster is a covariance of its own. Leave out cov={cov!r}, or cluster.")
    if cov == "cluster" and not clustered:
        raise InputError("cov='cluster' needs the clusters' labels. Pass cluster=.")
    return "cluster" if clustered else cov


@dataclass(frozen=True)
class SandwichSums:
    """The sums of some rows. Those of other rows, under the same fit, add to them."""

    kind: str
    meat: Array | None = None  # (m, k, d, d)
    blind: Array | None = None  # (m, d, d): the sum of z z' over rows of leverage one
    # For each way, and then for their cells: k d unwhitened scores and the count of rows.
    ways: tuple[ClusterTotals, ...] = ()

    def __add__(self, other: "SandwichSums") -> "SandwichSums":
        if (self.kind, len(self.ways)) != (other.kind, len(other.ways)):
            raise InputError("These sums are for different covariances, and cannot be added.")
        return SandwichSums(
            self.kind,
            None if self.meat is None else self.meat + other.meat,
            None if self.blind is None else self.blind + other.blind,
            tuple(one + two for one, two in zip(self.ways, other.ways, strict=True)),
        )

    def finish(self, whitener: Array, nobs: Array, df: Array) -> tuple[Array, Array | None]:
        """The meat with its small-sample correction, and the least number of clusters of a way.

        `df` is NaN where there are no residual degrees of freedom, and then so is the meat.
        """
        backend = backend_of(whitener)
        xp, (members, columns, _) = backend.xp, whitener.shape
        if not self.ways:
            factor = small_sample_factor(self.kind, nobs, df)
            return self.meat * factor[:, None, None, None], None
        meat: Array = 0.0
        fewest = None
        # Cameron, Gelbach and Miller: add the two ways, and subtract their cells.
        for way, sign in zip(self.ways, (1, 1, -1), strict=False):
            totals = way.merged().totals
            count = (totals[:, :, -1] > 0).sum(axis=1)
            fewest = count if fewest is None else xp.minimum(fewest, count)
            factor = xp.where(count > 1, sign * count / (count - 1) * (nobs - 1) / df, xp.nan)
            targets = (totals.shape[2] - 1) // columns if columns else 1
            shape = (members, totals.shape[1], targets, columns)
            scores = totals[:, :, :-1].reshape(shape).swapaxes(1, 2) @ whitener[:, None]
            meat = meat + grams(backend, scores) * factor[:, None, None, None]
        return meat, fewest


def small_sample_factor(kind: str, nobs: Array, df: Array) -> Array:
    """Of a meat without clusters. NaN where `df` is."""
    return nobs / df if kind == "HC1" else df / df


def tile_rows(backend: Backend, kind: str, columns: int, targets: int) -> int:
    if kind in ("cluster", "HAC"):
        stretch = CLUSTER_STRETCH if kind == "cluster" else 1
        return max(64, stretch * backend.tile_elements // (columns * targets + 1))
    return max(64, 2 * columns, 2 * backend.tile_elements // (columns + targets + 1))


def tile_sums(
    kind: str,
    tile: Tile,
    coef: Array,
    whitener: Array,
    labels: tuple[Array, ...] = (),
    kernels: Kernels | None = None,
) -> SandwichSums:
    """The sums of a tile that has any intercept's column, and zeros in its absent rows.

    `kernels` are for a tile of one member, whose labels are integers from zero up.
    """
    backend = backend_of(coef)
    xp, (a, b, weights) = backend.xp, tile
    residual = b - a @ coef
    if weights is not None:
        residual = residual * weights
    if kind == "cluster":
        return SandwichSums(kind, ways=_cluster_totals(tile._replace(b=residual), labels, kernels))

    z, blind = a @ whitener, None
    if kind in ("HC2", "HC3"):
        room = 1 - leverage(backend, z, weights)
        alone = room <= LEVERAGE_MARGIN
        residual = xp.where(alone, 0.0, residual / (room if kind == "HC3" else xp.sqrt(room)))
        blind = xp.zeros((len(whitener), z.shape[2], z.shape[2]))
        if alone.any():
            blind = backend.gram(z * (alone if weights is None else alone * xp.sqrt(weights)))
    if kernels and residual.shape[2] == 1:
        scores = Tile(z, z[:, :, :0], residual * residual)
        upper = kernels.sums(scores, Limits(weighted=True))[:, :-1]
        return SandwichSums(kind, symmetric(upper, xp)[:, None], blind)
    return SandwichSums(kind, _weighted_grams(backend, z, residual), blind)


def _cluster_totals(
    tile: Tile, labels: tuple[Array, ...], kernels: Kernels | None
) -> tuple[ClusterTotals, ...]:
    """Of the scores of a tile whose b is its weighted residual: for each way, then their cells."""
    a, residual, weights = tile
    xp, (members, rows, targets) = backend_of(residual).xp, residual.shape

    @cache
    def by_row() -> Array:
        values = xp.empty((members, rows, targets * a.shape[2] + 1))
        scores = values[:, :, :-1].reshape(members, rows, targets, a.shape[2])
        xp.multiply(residual[:, :, :, None], a[:, :, None, :], out=scores)
        values[:, :, -1] = 1.0 if weights is None else weights[:, :, 0] != 0
        return values

    def totals(way: tuple[Array, ...]) -> ClusterTotals:
        if kernels and rows and len(way) == 1 and (count := int(way[0].max()) + 1) <= rows:
            found = kernels.totals_by_code(tile, way[0], count)
            return ClusterTotals((Part((xp.arange(count),), found[None]),))
        return ClusterTotals.of(way, by_row())

    return tuple(map(totals, [(some,) for some in labels] + [labels] * (len(labels) == 2)))


def leverage(backend: Backend, z: Array, weights: Array | None) -> Array:
    """(m, rows, 1), from whitened rows."""
    squares = backend.squares(z.swapaxes(1, 2))[:, :, None]
    return squares if weights is None else squares * weights


def grams(backend: Backend, scores: Array) -> Array:
    """(m, k, rows, d) -> (m, k, d, d)."""
    members, targets, rows, columns = scores.shape
    found = backend.gram(scores.reshape(members * targets, rows, columns))
    return found.reshape(members, targets, columns, columns)


def _weighted_grams(backend: Backend, z: Array, residual: Array) -> Array:
    """For each target, the sum of residual^2 z z'. Overwrites z."""
    (members, _, columns), targets = z.shape, residual.shape[2]
    if targets == 1:
        z *= residual
        return backend.gram(z)[:, None]
    if targets < 4:
        return grams(backend, z[:, None] * residual.swapaxes(1, 2)[:, :, :, None])
    # The targets share the products of z's columns, so that all their sums are a few matmuls.
    meat, squares = backend.xp.empty((members, targets, columns, columns)), residual * residual
    for j in range(columns):
        found = backend.inner(squares, z[:, :, j:] * z[:, :, j : j + 1])
        meat[:, :, j, j:] = meat[:, :, j:, j] = found
    return meat
