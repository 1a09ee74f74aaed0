"""What every factorization ends in: a matrix P that makes the columns of A P orthonormal.

Then A+ = P (A P)', and P P' stands for (A'A)^-1 in refinement and in covariances.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from gpulsq import thresholds
from gpulsq.backend.protocol import Array, Backend, SumKernels, Tile
from gpulsq.doubled import Doubled
from gpulsq.operand import Index, length
from gpulsq.result import Method
from gpulsq.solvers.extended import Sliced, extended_product, power_of_two
from gpulsq.solvers.system import System, symmetric


@dataclass(frozen=True)
class Factorization:
    """P = basis @ inverse, for m members of one rank r."""

    method: Method
    inverse: Array  # (m, r, r)
    gain: Array  # (m,): about |P|^2 for unit columns; how much rounding errors grow
    cond: Array  # (m,): the estimate of kappa within the basis
    basis: Array | None = None  # (m, d, r): spans A's row space in the user's units; None is I
    squared: bool = False  # from the Gram matrix alone, so good to eps kappa^2 and not eps kappa
    null: Array | None = None  # (m, d, d - r): spans the null space; kept only for inference

    @property
    def rank(self) -> int:
        return self.inverse.shape[-1]

    @property
    def triangular(self) -> bool:
        """Whether P is the inverse of an upper triangular R."""
        return self.basis is None and self.method != Method.SVD

    def select(self, members: Index) -> "Factorization":
        if length(members) == len(self.gain):
            return self
        fields = ["inverse", "gain", "cond"]
        fields += [name for name in ("basis", "null") if getattr(self, name) is not None]
        return replace(self, **{name: getattr(self, name)[members] for name in fields})

    def coordinates(self, backend: Backend, gradient: Array) -> Array:
        """P' gradient."""
        if self.basis is not None:
            gradient = backend.inner(self.basis, gradient)
        return backend.inner(self.inverse, gradient)

    def expand(self, coordinates: Array) -> Array:
        """P coordinates. The basis comes last, so that rounding does not leave its span."""
        within = self.inverse @ coordinates
        return within if self.basis is None else self.basis @ within

    def matrix(self) -> Array:
        return self.inverse if self.basis is None else self.basis @ self.inverse


class Transposed(NamedTuple):
    """The tall system A' of wide members."""

    system: System
    spread: Array  # (m,): the largest of A's column norms over the smallest
    present: Array  # (m,): how many of A's rows exist
    operator: Array | None = None  # (m, d, n): A+, where that is accurate and repays forming


class Part(NamedTuple):
    """Members that took the same route."""

    system: System
    factorization: Factorization
    transposed: Transposed | None = None  # where it is A' that was factored


def largest_eigenvalue(backend: Backend, matrix: Array, outer: bool = False) -> Array:
    """A lower bound, by the power method, for a positive `matrix` or, if `outer`, for M M'."""
    xp = backend.xp
    order = matrix.shape[1]
    # Fixed and without pattern, so that no ordinary eigenvector is orthogonal to it.
    vector = xp.cos(xp.arange(order, dtype=float) ** 2 * 0.7 + 0.3)[None, :, None] + 0.1
    for _ in range(thresholds.POWER_STEPS):
        vector = vector / xp.sqrt(backend.squares(vector))[:, None, :]
        vector = matrix @ (backend.inner(matrix, vector) if outer else vector)
    return xp.sqrt(backend.squares(vector))[:, 0]


def measured(
    backend: Backend, method: Method, inverse: Array, norms: Array, largest: Array, squared: bool
) -> Factorization:
    """A factorization with its gain and kappa; `largest` is |A|^2 for unit columns."""
    xp = backend.xp
    scaled = inverse * norms[:, :, None]
    diagonal = backend.squares(scaled.swapaxes(1, 2))
    top = xp.maximum(largest_eigenvalue(backend, scaled, outer=True), diagonal.max(axis=1))
    gain = xp.sqrt(top * diagonal.sum(axis=1))
    cond = xp.sqrt(xp.maximum(top * largest, 1.0))
    return Factorization(method, inverse, gain, cond, squared=squared)


def has_full_rank(system: System, factorization: Factorization) -> Array:
    """Which members are of full rank beyond doubt, without their singular values."""
    bound = factorization.cond * thresholds.KAPPA_MARGIN
    certain = bound * system.problem.cutoff < 1
    rcond = system.problem.options.rcond
    if rcond is not None:
        norms = system.norms if system.a_scale is None else system.norms / system.a_scale
        certain &= bound * rcond * norms.max(axis=1) < norms.min(axis=1)
    return certain


def accurate(system: System, factorization: Factorization, extra_bits: int = 0) -> Factorization:
    """With A P orthonormal to about 1e-13; without `extra_bits`, to no better than eps kappa."""
    limit = thresholds.GRAM_ALONE_GAIN_LIMIT ** (1 if factorization.squared else 2)
    rough = factorization.gain > limit
    if not (factorization.squared or extra_bits) or not rough.any():
        return factorization
    extra_bits *= bool((factorization.gain > thresholds.PLAIN_PRODUCT_GAIN_LIMIT).any())
    better = reorthogonalized(system, factorization, extra_bits)
    xp = system.backend.xp
    rough = rough & xp.isfinite(better).all(axis=(1, 2))  # next to the rank cutoff it may fail
    inverse = xp.where(rough[:, None, None], better, factorization.inverse)
    return replace(factorization, inverse=inverse)


def reorthogonalized(system: System, factorization: Factorization, extra_bits: int = 0) -> Array:
    """A better `inverse`, from one more pass: a step of Cholesky QR on A P."""
    return factorization.inverse @ correction(system, factorization.matrix(), extra_bits)


def whitened(system: System, rows: slice, whitener: Array, extra_bits: int) -> Array:
    """These rows of W^(1/2) A P."""
    backend, design = system.backend, system.without_targets()
    if not extra_bits:
        return design.weighted(rows)[0] @ whitener
    a, _, weights = design.tile(rows)
    product = extended_product(backend, a, system.norms, Doubled(whitener, 0.0), extra_bits)
    return product if weights is None else product * backend.xp.sqrt(weights)


def correction(
    system: System, whitener: Array, extra_bits: int, as_computed: bool = False
) -> Array:
    """The C, close to I, that makes the columns of A P C orthonormal.

    `as_computed` is for A P with the very rounding that `whitened` gives it on `factor_runs`.
    """
    backend, design = system.backend, system.without_targets()
    if not as_computed and (kernels := design.gram_kernels() or design.card_sum_kernels()):
        gram = _compiled_gram(design, kernels, whitener, extra_bits)
    else:
        (gram,) = design.total(
            lambda rows: (backend.gram(whitened(design, rows, whitener, extra_bits)),),
            design.factor_runs(),
        )
    if system.penalty is not None:
        gram = gram + backend.gram(backend.xp.sqrt(system.penalty)[:, :, None] * whitener)
    return backend.inverse_cholesky(gram)


def _compiled_gram(design: System, kernels: SumKernels, whitener: Array, extra_bits: int) -> Array:
    """(A P)'W(A P). In extra precision it is cheaper to sum first and multiply by P afterwards."""
    backend, xp, (_, columns, rank) = design.backend, design.backend.xp, whitener.shape

    def of_product(rows: slice) -> tuple[Array]:
        product = whitened(design, rows, whitener, 0)
        tile = Tile(product, product[:, :, :0], None)
        return (kernels.sums(tile, design.problem.limits(tile))[:, :rank],)

    if not extra_bits:
        return symmetric(design.total(of_product, design.kernel_runs())[0], xp)
    units = power_of_two(design.norms, xp)[:, :, None]
    upper = design.kernel_sums(kernels, True, design.kernel_runs())[:, :columns]
    gram = upper.apply(lambda part: symmetric(part, xp) / units / units.swapaxes(1, 2))
    scaled = Sliced(backend, whitener * units, 2 * extra_bits, complex_=False)
    half = scaled.inner(gram).apply(lambda part: part.swapaxes(1, 2))
    found = scaled.inner(half)
    return found.high + found.low
