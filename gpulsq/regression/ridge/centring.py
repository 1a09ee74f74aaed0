"""Removing the intercept from a wide design."""

from gpulsq.backend.protocol import Array
from gpulsq.regression.ridge.data import Sample


class Centring:
    """A reflection of weighted rows that takes the ones to the anchor row, and so out of the rest.

    Subtracting means would leave n rows of rank n - 1, with rounding noise in place of the last.
    """

    def __init__(self, sample: Sample) -> None:
        self.xp, self.anchor = sample.backend.xp, sample.anchor
        xp, count, weights = self.xp, sample.count, sample.weights
        self.norm = sample.total_weight() ** 0.5  # of the weighted ones
        self.others: Array = slice(1, count)
        if self.anchor:
            self.others = xp.arange(count - 1) + (xp.arange(count - 1) >= self.anchor)
        self.scales = None if weights is None else xp.sqrt(weights[self.others])[:, None]
        self.roots = (xp.ones(count) if weights is None else xp.sqrt(weights)) / self.norm
        self.pivot = 1 + self.roots[self.anchor]

    def apply(self, block: Array, rest: Array) -> Array:
        """Fill `rest` with the n - 1 other rows for a block, and give its means less its anchor."""
        self.xp.subtract(block[self.others], block[self.anchor], out=rest)
        means = self.roots[self.others] ** 2 @ rest
        rest -= means / self.pivot
        if self.scales is not None:
            rest *= self.scales
        return means

    def restore(self, vectors: Array) -> Array:
        """The ones, then vectors (n - 1, c) among the other rows, reflected back: (n, 1 + c)."""
        along = self.roots[self.others] @ vectors
        whole = self.xp.empty((len(self.roots), 1 + len(along)))
        whole[:, 0], whole[self.anchor, 1:] = self.roots, -along
        whole[self.others, 1:] = vectors - self.roots[self.others, None] * (along / self.pivot)
        return whole
