"""Some members and targets of a problem, and the passes over their rows.

Every pass reduces tiles of rows to something of size d x d or d x k, so memory stays bounded.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gpulsq import thresholds
from gpulsq.backend import reductions
from gpulsq.backend.kernels.cpu import CALL_CYCLES, cycles
from gpulsq.backend.protocol import Array, Backend, Kernels, Limits, SumKernels, Tile
from gpulsq.doubled import Doubled
from gpulsq.operand import Index, cut, cut_every, length, within
from gpulsq.problem import Problem
from gpulsq.solvers.extended import Sliced, plain_product, power_of_two
from gpulsq.source import Source, row_weights, without_absent_rows

# A tile has at least this many rows where memory allows, so that matmul outweighs adding it up.
LEAST_TILE_ROWS = 512
NARROW_COLUMNS = 6  # up to here the BLAS multiplies by a vector far below the speed of memory
KERNEL_LEAST_ROWS, KERNEL_TILE_ROWS, KERNEL_TILES = 1024, 1 << 15, 16
# Past the first, the BLAS's threads form and factor a Gram matrix faster than a kernel. Past the
# second, they are faster at all that doubled precision spares.
KERNEL_COLUMNS, DOUBLED_KERNEL_COLUMNS = 512, 2048
KERNEL_GRADIENT_WIDTH = 64


def largest_tile(backend: Backend) -> int:
    """The most numbers in a tile. One sized for a cache may stretch far; one for a card, little."""
    return min(16 * backend.tile_elements, max(2 * backend.tile_elements, 1 << 20))


def symmetric(upper: Array, xp: Any) -> Array:
    """The real matrices with these upper triangles, below which a kernel leaves zeros."""
    return xp.where(upper == 0, upper.swapaxes(1, 2), upper)


class Moments(NamedTuple):
    cross: Array  # A'Wb: (m, d, k)
    squares: Array  # b'Wb: (m, k)


@dataclass(frozen=True)
class System:
    """Minimise |W^(1/2) (A x - b)|^2 + sum(penalty |x|^2) - 2 Re(offset' x), for m members.

    Data that would overflow or underflow is read times powers of two, `a_scale` and `b_scale`;
    all other fields, and all results, are in those units.
    """

    problem: Problem
    source: Source
    members: Index
    targets: Index
    masked: bool = False  # whether rows that do not exist are zeroed as they are read
    a_scale: Array | None = None  # (m, d)
    b_scale: Array | None = None  # (m, k)
    penalty: Array | None = None  # (m, d)
    offset: Array | None = None  # (m, d, k)
    norms: Array = None  # (m, d): of the weighted columns with the penalty; 1 for none
    moments: Moments | None = None  # where a pass has already found them

    @classmethod
    def whole(cls, problem: Problem, source: Source, **fields: Any) -> "System":
        members, _, _, targets = source.shape
        problem.check_weights()
        fields.setdefault("masked", source is problem.source and problem.may_lack_rows)
        return cls(problem, source, slice(0, members), slice(0, targets), **fields)

    @property
    def backend(self) -> Backend:
        return self.problem.backend

    @property
    def shape(self) -> tuple[int, int, int, int]:
        _, rows, columns, _ = self.source.shape
        return length(self.members), rows, columns, length(self.targets)

    def select(self, members: Index) -> "System":
        if length(members) == length(self.members):
            return self
        fields = ("a_scale", "b_scale", "penalty", "offset", "norms")
        picked: dict[str, Any] = {name: _pick(getattr(self, name), members) for name in fields}
        moments = self.moments and Moments(*(part[members] for part in self.moments))
        return replace(self, members=within(self.members, members), moments=moments, **picked)

    def with_targets(self, targets: Index) -> "System":
        if length(targets) == length(self.targets):
            return self
        at = (..., targets)
        return replace(
            self,
            targets=within(self.targets, targets),
            b_scale=_pick(self.b_scale, at),
            offset=_pick(self.offset, at),
            moments=self.moments and Moments(*(part[at] for part in self.moments)),
        )

    def without_targets(self) -> "System":
        return self.with_targets(slice(0, 0))

    def pieces(self, size: int) -> list[slice]:
        """Runs of members that are of bounded size together, if each takes `size` numbers."""
        return cut(self.shape[0], largest_tile(self.backend) // 4 // max(1, size))

    def row_runs(self, least_rows: int = LEAST_TILE_ROWS) -> list[slice]:
        _, rows, columns, targets = self.shape
        width = max(1, columns + targets)
        elements = max(
            self.backend.tile_elements, min(least_rows * width, largest_tile(self.backend))
        )
        return cut(rows, elements // width)

    def factor_runs(self) -> list[slice]:
        """Tiles that are tall enough to repay handling a d x d result for each."""
        return cut(self.shape[1], max(length(self.row_runs()[-1]), 4 * self.shape[2]))

    def penalized(self) -> "System":
        """With the problem's ridge as its penalty."""
        problem, xp, (members, _, columns, _) = self.problem, self.backend.xp, self.shape
        penalty = problem.options.ridge * (xp.arange(columns) >= int(problem.intercept))
        return replace(self, penalty=penalty + xp.zeros((members, 1)))

    def kernel_runs(self, square: bool = True) -> list[slice]:
        """Long tiles, since a kernel blocks for the cache itself, but enough to share out.

        `square` says that each gives a d x d result, which only many rows repay.
        """
        if not self.backend.kernels(self.problem.work):  # a card shares a tile out by itself
            return self.row_runs()
        _, rows, columns, targets = self.shape
        most = min(KERNEL_TILE_ROWS, largest_tile(self.backend) // max(1, columns + targets))
        worthwhile = CALL_CYCLES * rows // 2 // cycles(rows, columns, targets)
        step = min(most, max(rows // KERNEL_TILES, worthwhile))
        if square:
            step = max(
                step, min(max(KERNEL_LEAST_ROWS, 3 * columns), max(rows + 1 >> 1, worthwhile))
            )
        count = -(-rows // max(step, 1))
        count += count > 1 and count % 2
        step = -(-rows // max(count, 1)) + 7 & -8  # whole vectors of rows
        return cut_every(rows, max(step, 1))

    def _targets_to_read(self, drop: bool) -> Index:
        """A gap in a member's one target takes its row out of A, even in a pass over A alone."""
        gaps_count = drop and not length(self.targets) and self.source.shape[3] == 1
        return slice(0, 1) if gaps_count else self.targets

    def tile(self, rows: slice) -> Tile:
        """The rows in this system's units."""
        drop = self.masked and self.problem.options.missing == "drop"
        tile = self.source.read(self.members, rows, self._targets_to_read(drop))
        if self.masked:
            tile = without_absent_rows(tile, drop, self.backend.xp)
            tile = tile._replace(b=tile.b[:, :, : length(self.targets)])
        a, b, weights = tile
        a = a if self.a_scale is None else a * self.a_scale[:, None, :]
        b = b if self.b_scale is None else b * self.b_scale[:, None, :]
        return Tile(a, b, weights)

    def lacks_rows(self) -> Array:
        """Which members have no row that exists. It reads no further than it must to tell."""
        xp, (members, rows, _, _) = self.backend.xp, self.shape
        lacking = xp.full(members, self.masked or not rows)
        if not (self.masked and members and rows):
            return lacking
        design, drop = self.without_targets(), self.problem.options.missing == "drop"
        targets = design._targets_to_read(drop)
        for run in design.row_runs():
            tile = self.source.read(self.members, run, targets)
            lacking &= (row_weights(tile, drop, xp) == 0).all(axis=(1, 2))
            if not lacking.any():
                break
        return lacking

    def kernel_tile(self, rows: slice) -> tuple[Tile, Limits]:
        """The arguments of a kernel, which zeroes the rows that do not exist by itself."""
        drop = self.masked and self.problem.options.missing == "drop"
        if self.a_scale is self.b_scale is None and self._targets_to_read(drop) is self.targets:
            tile = self.source.read_for_kernel(self.members, rows, self.targets)
        else:
            tile = self.tile(rows)
        ones = self.shape[2] - tile.a.shape[2]
        return tile, self.problem.limits(tile)._replace(ones=ones, drop=drop)

    def weighted(self, rows: slice) -> tuple[Array, Array]:
        """A and b times the roots of the weights, with one member each for every member."""
        xp = self.backend.xp
        a, b, weights = self.tile(rows)
        if weights is not None:
            roots = xp.sqrt(weights)
            a, b = a * roots, b * roots
        return self._each_member(a), self._each_member(b)

    def _each_member(self, block: Array) -> Array:
        shape = (length(self.members), *block.shape[1:])
        return block if block.shape == shape else self.backend.xp.broadcast_to(block, shape)

    def total(self, work: Callable[[slice], tuple[Any, ...]], runs: Any = None) -> Any:
        """The sum over tiles of each of the things that `work` returns."""
        return self.backend.fold(work, runs or self.row_runs(), _add)

    def kernel_sums(
        self, kernels: SumKernels, doubled: bool, runs: list[slice], ones: int = 0
    ) -> Any:
        """As `Kernels` lays them out, with `ones` more columns of ones."""

        def work(rows: slice) -> Any:
            tile, limits = self.kernel_tile(rows)
            limits = limits._replace(ones=limits.ones + ones)
            return (kernels.doubled_sums if doubled else kernels.sums)(tile, limits)

        with self.backend.kernel_threads():
            return self.backend.fold(work, runs, kernels.add if doubled else operator.add)

    def gram_kernels(self) -> Kernels | None:
        """The kernels, where they beat the BLAS: on one problem of moderate width."""
        members, rows, columns, targets = self.shape
        suits = members == self.source.shape[0] == 1 and columns + targets <= KERNEL_COLUMNS
        suits = suits and rows > 0 and columns > 0
        return self.backend.kernels(self.problem.work) if suits else None

    def card_sum_kernels(self, ones: int = 0) -> SumKernels | None:
        """A card's kernels, if they can sum these columns with `ones` more."""
        members, rows, columns, targets = self.shape
        kernels = self.backend.card_kernels(self.problem.work * members * rows, columns + ones)
        return kernels if kernels and kernels.can_sum(columns + ones, targets) else None

    def gram(self) -> tuple[Array, Moments]:
        """A'WA with the penalty, and the moments, in one pass."""
        backend, xp, columns = self.backend, self.backend.xp, self.shape[2]

        def work(rows: slice) -> tuple[Array, ...]:
            a, b = self.weighted(rows)
            return backend.gram(a), backend.inner(a, b), backend.squares(b)

        if kernels := self.gram_kernels() or self.card_sum_kernels():
            sums = self.kernel_sums(kernels, False, self.kernel_runs())
            gram = symmetric(sums[:, :columns, :columns], xp)
            cross, squares = sums[:, :columns, columns:], sums[:, columns, columns:]
        elif self.source.shares_design and self.a_scale is None and self.shape[0] > columns:
            gram, cross, squares = self.total(self._shared_design_sums)
        else:
            gram, cross, squares = self.total(work, self.factor_runs())
        if self.penalty is not None:
            gram = gram + self.penalty[:, :, None] * xp.eye(columns)
        return gram, self._moments(cross, squares)

    def _shared_design_sums(self, rows: slice) -> tuple[Array, ...]:
        """For members that differ only in b and weights: all their Gram matrices are one matmul."""
        backend, xp, (members, _, columns, targets) = self.backend, self.backend.xp, self.shape
        drop = self.masked and self.problem.options.missing == "drop"
        a, b, weights = self.source.read(self.members, rows, self._targets_to_read(drop))
        weights = row_weights(Tile(a, b, weights), drop, xp) + xp.zeros((members, 1, 1))
        b = xp.where(weights != 0, b, 0.0)[:, :, :targets]
        # A row whose products are not finite must spoil only the members that weigh it.
        sound = xp.isfinite(a * a).all(axis=2, keepdims=True)
        a = xp.where(sound, a, 0.0)
        products = (a.conj()[:, :, :, None] * a[:, :, None, :]).reshape(1, a.shape[1], -1)
        products = xp.concatenate([products, ~sound], axis=2)
        sums = backend.inner(weights.swapaxes(0, 2), products)[0]
        gram = xp.where(sums[:, -1:] == 0, sums[:, :-1], xp.nan).reshape(members, columns, columns)
        weighted = (b * weights).swapaxes(0, 1).reshape(1, a.shape[1], members * targets)
        cross = backend.inner(a, weighted).reshape(columns, members, targets).swapaxes(0, 1)
        return gram, cross, backend.squares(b * xp.sqrt(weights))

    def find_moments(self) -> Moments:
        def work(rows: slice) -> tuple[Array, ...]:
            a, b = self.weighted(rows)
            return self.backend.inner(a, b), self.backend.squares(b)

        return self.moments or self._moments(*self.total(work))

    def _moments(self, cross: Array, squares: Array) -> Moments:
        return Moments(cross if self.offset is None else cross + self.offset, squares)

    def column_squares(self) -> Array:
        design = self.without_targets()
        (squares,) = design.total(lambda rows: (self.backend.squares(design.weighted(rows)[0]),))
        return squares if self.penalty is None else squares + self.penalty

    def triangle(self) -> Array:
        """R with R'R = A'WA plus the penalty, by Householder QR of each tile, then of their R."""
        xp, qr_upper, design = self.backend.xp, self.backend.qr_upper, self.without_targets()

        def merge(one: Array, other: Array) -> Array:
            return qr_upper(xp.concatenate([one, other], axis=1))

        upper = self.backend.fold(
            lambda rows: qr_upper(design.weighted(rows)[0]),
            design.factor_runs(),
            merge,
        )
        if self.penalty is not None:
            upper = merge(upper, xp.sqrt(self.penalty)[:, :, None] * xp.eye(self.shape[2]))
        return upper

    def residual_squares(self, x: Array) -> Array:
        if self.bits_given(0):
            return self.gradient(Doubled(x, self.backend.xp.zeros_like(x)), self.bits_given(0))[1]
        return self.total(lambda rows: (self.backend.squares(self._residual(rows, x)[1]),))[0]

    def _residual(self, rows: slice, x: Array) -> tuple[Array, Array]:
        a, b = self.weighted(rows)
        residual = plain_product(self.backend, a, x).astype(
            self.backend.xp.result_type(x.dtype, b.dtype), copy=False
        )
        return a, self.backend.xp.subtract(b, residual, out=residual)

    def _gradient_kernels(self) -> Kernels | None:
        # Against many targets of a wide design, sliced matmuls are the faster.
        _, _, columns, targets = self.source.shape
        suits = min(columns, 8 * targets) <= KERNEL_GRADIENT_WIDTH and self.shape[1] * columns > 0
        return self.backend.kernels(self.problem.work) if suits else None

    def bits_given(self, extra_bits: int) -> int:
        """The precision to run a pass in. A kernel gives all of it, and may be the faster."""
        slow = self.masked or self.shape[2] <= NARROW_COLUMNS
        wanted = extra_bits or (slow and self.shape[3] <= 2 and self.gram_kernels())
        return thresholds.EXTRA_BITS[-1] if wanted and self._gradient_kernels() else extra_bits

    def gradient(self, x: Doubled, extra_bits: int, sliced: bool = False) -> tuple[Array, Array]:
        """Half the downhill gradient at x, and the rss there, to `extra_bits` beyond double.

        `sliced` rules out the kernel, which stops at doubled precision where slices go further.
        """

        def plain(rows: slice) -> tuple[Any, ...]:
            a, residual = self._residual(rows, x.high)
            return self.backend.inner(a, residual), self.backend.squares(residual)

        def compiled(rows: slice) -> tuple[Any, ...]:
            assert kernels is not None
            tile, limits = self.kernel_tile(rows)
            return kernels.gradient(tile, x, limits)

        if not extra_bits:
            gradient, rss = self.total(plain)
        elif not sliced and (kernels := self._gradient_kernels()):
            with self.backend.kernel_threads():
                gradient, rss = self.total(compiled, self.kernel_runs(square=False))
        else:
            # Slicing makes many temporaries, so these tiles stay small.
            gradient, rss = self.total(self._extended_gradient(x, extra_bits), self.row_runs(32))
        if self.penalty is not None:
            gradient = gradient - (x if extra_bits else x.high) * self.penalty[:, :, None]
        if self.offset is not None:
            gradient = gradient + self.offset
        return (gradient.high + gradient.low if extra_bits else gradient), rss

    def _extended_gradient(self, x: Doubled, extra_bits: int) -> Callable[[slice], tuple[Any, ...]]:
        backend, xp = self.backend, self.backend.xp
        units = power_of_two(self.norms, xp)[:, :, None]
        scaled_x = x.apply(lambda part: part * units)
        to_unit = 1 / units.swapaxes(1, 2)

        def work(rows: slice) -> tuple[Any, ...]:
            a, b, weights = self.tile(rows)
            a = a * to_unit
            if weights is not None:
                # Roots would round, so the rows take only the weights' powers of two.
                roots = power_of_two(xp.sqrt(weights), xp)
                weights, roots = weights / roots / roots, roots * (weights != 0)
                a, b = a * roots, b * roots
            sliced = Sliced(backend, a, extra_bits, x.high.dtype.kind == "c")
            residual = -sliced.times(scaled_x) + b
            weighted = residual if weights is None else residual * weights
            rss = reductions.total((residual.high.conj() * weighted.high).real)
            return sliced.inner(weighted).apply(lambda part: part * units), rss

        return work


def _pick(array: Array | None, index: Any) -> Array | None:
    return None if array is None else array[index]


def _add(one: tuple[Any, ...], other: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(left + right for left, right in zip(one, other, strict=True))
