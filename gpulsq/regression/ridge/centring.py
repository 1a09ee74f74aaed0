"""Removing the intercept from a wide design."""

from typing import NamedTuple

from gpulsq.backend.protocol import Array, Backend
from gpulsq.regression.ridge.data import weights_of
from gpulsq.solvers.system import System


class Centring(NamedTuple):
    """A reflection of weighted rows that takes the ones to row `anchor`, and so out of the rest.

    Subtracting means would leave n rows of rank n - 1, with rounding noise in place of the last.
    """

    roots: Array  # (n,): of the weights, over their norm
    norm: Array
    anchor: int
    others: Array  # (n - 1,)

    @classmethod
    def of(cls, system: System) -> "Centring":
        xp, rows, weights = system.backend.xp, system.shape[1], weights_of(system)
        weights = xp.ones(rows) if weights is None else weights
        anchor, norm, others = int(weights.argmax()), xp.sqrt(weights.sum()), xp.arange(rows - 1)
        return cls(xp.sqrt(weights) / norm, norm, anchor, others + (others >= anchor))

    def apply(self, block: Array) -> tuple[Array, Array]:
        """The n - 1 other rows for a block (n, c), and its means less its anchor row."""
        roots = self.roots[self.others]
        rest = block[self.others]
        rest -= block[self.anchor]
        means = roots**2 @ rest
        rest -= means / (1 + self.roots[self.anchor])
        rest *= (roots * self.norm)[:, None]
        return rest, means

    def restore(self, backend: Backend, vectors: Array) -> Array:
        """Vectors (n - 1, c) among the other rows, reflected back: (n, c)."""
        along = self.roots[self.others] @ vectors
        whole = backend.xp.outer(self.roots, along / -(1 + self.roots[self.anchor]))
        whole[: self.anchor] += vectors[: self.anchor]
        whole[self.anchor + 1 :] += vectors[self.anchor :]
        whole[self.anchor] = -along
        return whole
