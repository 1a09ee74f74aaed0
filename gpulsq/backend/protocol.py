"""What a device provides. Everything else is written once, against this protocol.

Matrices always come as stacks, with exactly one leading axis, in float64 or complex128. No method
but `to_host` and `nonzero` may wait for the device, none writes to its arguments, and a bad member
of a stack (NaN, singular) neither raises nor affects the others.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from gpulsq import thresholds
from gpulsq.doubled import Doubled
from gpulsq.result import Method

Array: TypeAlias = Any  # a NumPy or CuPy array
KERNEL_TYPES = (np.dtype(np.float64), np.dtype(np.float32))
Item = TypeVar("Item")
Part = TypeVar("Part")


class Tile(NamedTuple):
    """Some rows of some problems. `a` and `weights` have one member if all members share them."""

    a: Array  # (members, rows, d)
    b: Array  # (members, rows, k)
    weights: Array | None  # (members, rows, 1)


class Limits(NamedTuple):
    """The options, and what an answer must meet to be accepted."""

    ridge: float = 0.0
    unpenalized: int = 0  # how many leading columns the ridge leaves alone
    drop: bool = False
    weighted: bool = False  # if not, a kernel never reads its weights
    tolerance: float = 0.0
    rss_tolerance: float = 0.0
    cutoff: float = 0.0
    rcond: float = 0.0  # 0 for none
    whiten: bool = False  # whether `Solved.whitener` is wanted
    ones: int = 0  # 1 if A has a first column of ones that the tile leaves out
    triangle: bool = False  # whether `Solved.upper` is wanted
    each_entry: bool = False  # whether, in doubled precision, x's small entries are judged too
    method: int = -1  # a `Method` that is forced, or -1
    plain: bool = True  # whether to try double precision
    doubled: bool = True  # the precision of sums that are given or asked for

    def alone(self, elements: int, targets: int) -> "Limits":
        """For a job of one A. If that is tiny, doubled precision costs next to nothing."""
        if targets > thresholds.FEW_TARGETS:
            return self
        plain = self.plain and elements > thresholds.EACH_ENTRY_ELEMENTS
        return self._replace(each_entry=True, plain=plain)


class RowSets(NamedTuple):
    """Which of a member's rows make each of its problems. By default all make one."""

    order: Array = None  # groups: group g is the rows order[edges[g] : edges[g + 1]]
    edges: Array = None
    window: int = 0  # windows: problem i is this many rows that end at row i
    longest: int = 0  # the most rows in a group or a window
    least_rows: int = 1  # with fewer rows that count, a problem has no answer

    def per_member(self, rows: int) -> int:
        return rows if self.window else 1 if self.edges is None else len(self.edges) - 1


class Workload(NamedTuple):
    """Problems for a card's kernels. Set s of member m is problem m * sets + s."""

    read: Callable[[slice], Tile]  # these rows of every member, as float64 or float32
    shape: tuple[int, int, int, int]  # members, rows, columns, targets
    rows_at_once: int  # fewer than all only for whole members
    dtype: Any  # of x
    sets: RowSets = RowSets()

    @classmethod
    def of_tile(cls, tile: Tile, ones: int) -> "Workload":
        members = max(len(part) for part in tile if part is not None)
        _, rows, columns = tile.a.shape
        shape = (members, rows, columns + ones, tile.b.shape[2])
        return cls(lambda _: tile, shape, rows, np.float64)


class Sandwich(NamedTuple):
    """What robust errors need of a fit of m problems."""

    coef: Array  # (m, d, k)
    whitener: Array  # (m, d, d)
    factor: Array  # (m,): the meat's small-sample correction
    leverage_power: int  # residuals are divided by this power of the root of 1 - leverage
    leverage_margin: float  # within which of one a leverage counts as one
    rank: Array  # (m,)
    sigma2: Array  # (m, k)
    least_share: float  # of the classical error, above which a robust one is not rounding alone


class RobustErrors(NamedTuple):
    stderr: Array  # (m, d, k)
    meat: Array  # (m, k, d, d)
    ordinary: bool  # whether every rank is full, and every error above `Sandwich.least_share`


class Solved(NamedTuple):
    """What a kernel found for m problems. It vouches only for the targets that are `right`.

    The last four are there if `Limits` asked for them, and are otherwise None.
    """

    x: Array  # (m, d, k)
    rss: Array  # (m, k)
    right: Array  # (m, k)
    all_right: Array  # (m,): whether it vouches for A and every target; a card's None is all
    cond: Array  # (m,): infinite below full rank; NaN if the rank is in doubt
    rank: Array  # (m,)
    method: Array  # (m,)
    gain: Array = None  # (m,): as in `Factorization`, from a kernel that can hand one over
    spaces: tuple[Array, Array] | None = None  # the whitener and null basis, as in `Answer`
    b_moments: Array = None  # (2, m, k), as in `Answer`
    upper: Array = None  # (m, d, d): R, with a row of zeros for each dependent column
    totals: Sequence[Array] | None = None  # from a card, in place of `b_moments`: see `Totals`

    @classmethod
    def of_full_rank(cls, xp: Any, x: Array, rss: Array, cond: Array, whitener: Array) -> "Solved":
        """Right wherever `cond` is not NaN. The whitener has no rows if it is not wanted."""
        known, (members, columns, _) = ~xp.isnan(cond), x.shape
        rank, method = xp.full(members, columns), xp.full(members, int(Method.NORMAL))
        spaces = (whitener, xp.zeros_like(whitener)) if whitener.shape[1] else None
        right = xp.broadcast_to(known[:, None], rss.shape)
        return cls(x, rss, right, known, cond, rank, method, spaces=spaces)

    def of_members(self, members: Any) -> "Solved":
        """These alone, with no `b_moments`."""
        arrays = self._replace(spaces=None, b_moments=None)
        picked = Solved(*(None if part is None else part[members] for part in arrays))
        spaces = self.spaces and (self.spaces[0][members], self.spaces[1][members])
        return picked._replace(spaces=spaces)


class SumKernels(Protocol):
    """Compiled forms of array code, for real tiles as they were read, with no rows zeroed.

    Sums are laid out as (m, d + 1, d + k): the upper triangle of A'W[A b], and b'Wb below it.
    """

    def sums(self, tile: Tile, limits: Limits) -> Array:
        """The sums of each member."""

    def doubled_sums(self, tile: Tile, limits: Limits) -> Doubled:
        """The same in doubled precision."""

    def add(self, one: Doubled, other: Doubled) -> Doubled:
        """Real arrays of one shape."""


class CardKernels(SumKernels, Protocol):
    """A GPU's, which take a whole workload and make its decisions on the card."""

    def solve(self, workload: Workload, limits: Limits) -> Solved:
        """In double precision, then in doubled where that is needed. It waits once.

        A problem with too few rows is as `Answer.forget` leaves it, and counts as all right.
        """

    def can_sum(self, columns: int, targets: int) -> bool:
        """Whether `sums` has room for so many."""

    def robust_errors(
        self, workload: Workload, limits: Limits, sandwich: Sandwich
    ) -> RobustErrors | None:
        """None if they depend on leverage, and some row's is one. It waits once."""

    def cluster_totals(self, workload: Workload, limits: Limits, coef: Array) -> Array:
        """For each group: X'W(y - X coef) over its rows, and how many exist.

        `coef` is (members, d, k), and the result (members, groups, k d + 1).
        """

    def checksums(self, arrays: list[Array]) -> Array:
        """Two integers for each stack: a hash of its entries and their order, and its NaNs."""

    def sort_labels(self, labels: Array) -> RowSets | None:
        """The groups of integer labels (n,), in ascending order; None if they are too large."""


class Kernels(SumKernels, Protocol):
    """The CPU's, which the host's threads call on a tile at a time."""

    def solve(self, tile: Tile, limits: Limits) -> Solved:
        """Every member in double precision, and then in doubled precision those that need it."""

    def gradient(self, tile: Tile, x: Doubled, limits: Limits) -> tuple[Doubled, Array]:
        """A'W(b - A x) in doubled precision, and the rss."""

    def solve_sums(
        self, sums: Array | Doubled, rows: int, limits: Limits, before: Solved | None = None
    ) -> Solved:
        """From sums of tiles that had up to this many rows. What was right `before` is kept."""

    def totals_by_code(self, tile: Tile, codes: Array, count: int) -> Array:
        """For one member, and each code below `count`: A'b over its rows, and how many exist.

        The result is (count, k d + 1). Rows that do not exist must hold zeros.
        """

    def solve_windows(
        self, tile: Tile, middles: Doubled, length: int, limits: Limits
    ) -> tuple[Solved, Array]:
        """Each member is a chunk of `length` windows, and its last `length` rows end them.

        Window r is the sums in `middles`, those rows up to r, and the rows before them from r on.
        Also returns [R, Q'b], (m length, d, d + k), which is set where not all is right.
        """


class Backend(Protocol):
    name: str  # "cpu" or "cuda:N"
    xp: Any  # the numpy or cupy module
    tile_elements: int  # how many numbers of the input one step of a pass takes
    piece_elements: int  # how many numbers one array of factors or solutions may hold

    def session(self, order: int = 0) -> AbstractContextManager[None]:
        """Wraps all work on this device. Floating-point warnings are off inside; it may nest.

        `order` is the size of the square factors to come, a hint for how to use threads.
        """

    def place(self, array: Array) -> Array:
        """A whole input, on this device if that is worthwhile. Otherwise `load` streams it."""

    def load(self, block: Array, dtype: np.dtype[Any]) -> Array:
        """A block of a placed input, on this device as `dtype`, with NaN for masked entries.

        The result may be a view, and has any strides that `matmul` takes at full speed.
        """

    def is_readable(self, block: Array) -> bool:
        """Whether a kernel can read this block as it lies, with no `load`."""

    def to_host(self, array: Array) -> np.ndarray:
        """`array` as a NumPy array. Waits for the device."""

    def nonzero(self, mask: Array) -> Array:
        """The positions where a 1-D mask is true, on this device. Waits for the device."""

    def each(self, work: Callable[[Item], Part], items: Sequence[Item]) -> list[Part]:
        """`work` on every item, possibly in parallel; the results are in order."""

    def fold(
        self,
        work: Callable[[Item], Part],
        items: Sequence[Item],
        combine: Callable[[Part, Part], Part],
    ) -> Part:
        """`work` on every item, combined in a fixed order, with few parts alive at a time."""

    def kernel_threads(self) -> AbstractContextManager[None]:
        """For work that calls no BLAS: inside, `each` and `fold` are parallel in any session."""

    def gram(self, a: Array) -> Array:
        """A'A, both triangles: (m, n, d) -> (m, d, d). Here and below, ' also conjugates."""

    def inner(self, a: Array, b: Array) -> Array:
        """A'B: (m or 1, n, d), (m or 1, n, k) -> (m, d, k)."""

    def squares(self, a: Array) -> Array:
        """The squared norm of each column: (m, n, d) -> real (m, d)."""

    def inverse_cholesky(self, gram: Array) -> Array:
        """The upper triangular P with P' gram P = I. Members that fail hold a NaN."""

    def invert_upper(self, upper: Array) -> Array:
        """The inverse of upper triangular matrices. Singular members hold a NaN or an Inf."""

    def qr_upper(self, a: Array) -> Array:
        """R of a Householder QR of finite matrices: (m, n, d) -> (m, min(n, d), d)."""

    def eigh(self, gram: Array) -> tuple[Array, Array]:
        """Ascending eigenvalues (m, d) and eigenvectors (m, d, d) of finite Hermitian matrices."""

    def eigenvalues(self, gram: Array) -> Array:
        """Those of `eigh` alone."""

    def svd(self, a: Array) -> tuple[Array, Array, Array]:
        """The thin SVD of finite matrices, tall or wide: orthonormal U, descending s, and V'."""

    def singular_values(self, a: Array) -> Array:
        """The s of `svd` alone."""

    def kernels(self, work: float) -> Kernels | None:
        """The CPU's kernels, if a job on `work` numbers repays loading them."""

    def card_kernels(self, work: float, columns: int) -> CardKernels | None:
        """A GPU's kernels, if they serve real problems of this many columns."""
