"""`primitives.copy_columns` on the CPU: from arrays of any layout into a kernel's own rows."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import overload

from gpulsq.backend.kernels import matrices, primitives
from gpulsq.backend.kernels.arguments import offset_of, unpacked
from gpulsq.backend.kernels.lanes import (
    INT32,
    INT64,
    LANES,
    OPTIONS,
    VECTOR,
    built_in,
    define,
    define_as_nothing,
)
from gpulsq.backend.kernels.matrices import BYTES, DOUBLE, MatrixType

_MASK = ir.VectorType(ir.IntType(1), LANES)
# The hardware follows members longer than this by itself, but not several short ones at once.
_PREFETCHED_BYTES = 16 << 10


def _ahead(builder: Any, alone: bool, block: Any, count: Any) -> tuple[Any, Any, Any]:
    """The bytes to what is read some blocks later, and the steps that go through it by lines."""

    def smaller(one: Any, other: Any) -> Any:
        return builder.icmp_signed("<", one, other)

    steps = (block.row_step, block.column_step)
    ahead = builder.mul(block.row_step, builder.shl(count, INT64(1)))
    if alone:
        return ahead, *steps
    # A pack spans the lanes along any axis that is finer than they are.
    short = smaller(block.member_step, INT64(_PREFETCHED_BYTES))
    pace = builder.select(short, INT64(LANES), INT64(0))
    row_step, column_step = (
        builder.mul(each, builder.select(smaller(each, block.member_step), pace, INT64(1)))
        for each in steps
    )
    is_dealt = builder.icmp_signed("==", block.members, INT64(LANES))
    ahead = builder.select(is_dealt, ahead, builder.mul(block.member_step, INT64(2 * LANES)))
    return ahead, row_step, column_step


def _prefetch(builder: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [BYTES, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [address, INT32(0), INT32(2), INT32(1)])  # read data, into level 2


@define(primitives.prefetch, 1, lambda address: types.none, types.Number)
def _prefetch_address(context: Any, builder: Any, call: Any, values: Any) -> Any:
    _prefetch(builder, builder.inttoptr(values[0], BYTES))
    return context.get_dummy_value()


define_as_nothing(primitives.await_copies)


@built_in
def upcoming(typing: Any, source: Any, first: Any, count: Any) -> Any:
    """For fetching while a block is multiplied: an address, steps for rows and packs, and packs."""
    kind = types.UniTuple(types.int64, 4)

    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        (starts, _, block), (first, count) = unpacked(builder, values[0]), values[1:]
        ahead, row_step, column_step = _ahead(builder, source.alone, block, count)
        offset = builder.add(ahead, builder.mul(builder.add(first, count), row_step))
        start, columns = builder.ptrtoint(starts[0], INT64), INT64(LANES if source.alone else 1)
        steps = (row_step, builder.mul(column_step, columns))
        packs = builder.udiv(block.columns, columns)
        return context.make_tuple(builder, kind, [builder.add(start, offset), *steps, packs])

    return kind(source, types.int64, types.int64), build


def _read_dense(builder: Any, places: list[Any], held: Any, exist: Any) -> Any:
    kind = ir.VectorType(held, LANES)
    name = f"llvm.masked.load.v{LANES}{'f64' if held == DOUBLE else 'f32'}.p0"
    signature = ir.FunctionType(kind, [BYTES, INT32, exist.type, kind])
    load = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(load, [places[0], INT32(1), exist, kind(None)])


def _read_apart(builder: Any, places: list[Any], held: Any, exist: Any) -> Any:
    found = ir.VectorType(held, LANES)(None)
    for lane, place in enumerate(places):
        safe = builder.select(builder.extract_element(exist, INT32(lane)), place, places[0])
        number = builder.load(builder.bitcast(safe, held.as_pointer()), align=1)
        found = builder.insert_element(found, number, INT32(lane))
    return builder.select(exist, found, found.type(None))


def _read_shared(builder: Any, places: list[Any], held: Any, exist: Any) -> Any:
    return _read_apart(builder, places[:1] * LANES, held, exist)


def _transposed(builder: Any, vectors: list[Any]) -> list[Any]:
    """By swapping ever larger blocks."""
    span = 1
    while span < LANES:
        low = [lane + (LANES - span if lane & span else 0) for lane in range(LANES)]
        orders = [ir.VectorType(INT32, LANES)([at + by for at in low]) for by in (0, span)]
        vectors = [
            builder.shuffle_vector(vectors[at & ~span], vectors[at | span], orders[bool(at & span)])
            for at in range(LANES)
        ]
        span *= 2
    return vectors


class _Copy:
    """Builds the loops of one call, once for each way of reading, so that none branches inside."""

    def __init__(self, builder: Any, alone: bool, values: Any) -> None:
        self.builder, self.alone = builder, alone
        self.starts, self.spacing, self.block = unpacked(builder, values[0])
        self.first, self.count, self.width, self.matrix, self.at = values[1:]
        self.ahead, *self.steps = _ahead(builder, alone, self.block, self.count)

    def build(self) -> None:
        builder, block, equal = self.builder, self.block, partial(self.builder.icmp_signed, "==")
        with builder.if_else(equal(block.single, INT64(0))) as branches:
            for branch, held, size in zip(branches, (DOUBLE, ir.FloatType()), (8, 4), strict=True):
                with branch, ExitStack() as otherwise:
                    ways: list[Any] = [
                        (equal(self.spacing, INT64(size)), partial(self._packs, _read_dense))
                    ]
                    if not self.alone:
                        several = builder.icmp_signed(">", self.width, INT64(2))
                        dense_rows = builder.and_(equal(block.column_step, INT64(size)), several)
                        ways += [
                            (equal(self.spacing, INT64(0)), partial(self._packs, _read_shared)),
                            (dense_rows, self._squares),
                        ]
                    for suits, loops in ways:
                        then, rest = otherwise.enter_context(builder.if_else(suits))
                        with then:
                            loops(held)
                        otherwise.enter_context(rest)
                    self._packs(_read_apart, held)

    def _packs(self, read: Any, held: Any) -> None:
        def copy(r: Any, j: Any, exist: Any) -> None:
            pack = read(self.builder, self._places(r, j), held, exist)
            self._store(self._widened(pack), r, j, fetching=read is not _read_shared)

        self._loops(copy, LANES if self.alone else 1)

    def _squares(self, held: Any) -> None:
        """LANES columns of each lane's row at a time."""
        builder = self.builder

        def copy(r: Any, j: Any, exist: Any) -> None:
            rows = [_read_dense(builder, [place], held, exist) for place in self._places(r, j)]
            for column, pack in enumerate(_transposed(builder, [*map(self._widened, rows)])):
                with builder.if_then(builder.extract_element(exist, INT32(column)), likely=True):
                    self._store(pack, r, builder.add(j, INT64(column)), fetching=True)

        self._loops(copy, LANES)

    def _loops(self, copy: Callable[[Any, Any, Any], None], columns: int) -> None:
        builder = self.builder
        whole = builder.and_(self.width, INT64(-columns))
        spare, in_tail = builder.sub(self.width, whole), _MASK(None)
        for lane in range(LANES):
            inside = builder.icmp_signed("<", INT64(lane), spare)
            in_tail = builder.insert_element(in_tail, inside, INT32(lane))
        with cgutils.for_range(builder, self.count) as row:
            with cgutils.for_range_slice(builder, INT64(0), whole, INT64(columns)) as (j, _):
                copy(row.index, j, _MASK([1] * LANES))
            if columns > 1:
                with builder.if_then(builder.icmp_signed(">", spare, INT64(0))):
                    copy(row.index, whole, in_tail)

    def _places(self, r: Any, j: Any) -> list[Any]:
        builder, steps = self.builder, (self.block.row_step, self.block.column_step)
        offset = offset_of(builder, builder.add(self.first, r), j, *steps)
        return [builder.gep(start, [offset]) for start in self.starts]

    def _widened(self, pack: Any) -> Any:
        return pack if pack.type == VECTOR else self.builder.fpext(pack, VECTOR)

    def _fetch(self, i: Any, j: Any) -> None:
        """Each pack that is read fetches one that is needed later."""
        builder = self.builder
        if self.alone:  # in Fortran order, rows take turns among a pack's columns
            fortran, turn = builder.icmp_signed("<", *self.steps), builder.and_(i, INT64(LANES - 1))
            j = builder.add(j, builder.select(fortran, turn, INT64(0)))
        offset = builder.add(self.ahead, offset_of(builder, i, j, *self.steps))
        _prefetch(builder, builder.gep(self.starts[0], [offset]))

    def _store(self, pack: Any, r: Any, j: Any, fetching: bool) -> None:
        builder, kind = self.builder, MatrixType(self.alone, False, True)
        if fetching:
            self._fetch(builder.add(self.first, r), j)
        (place,) = matrices.addresses(builder, kind, self.matrix, r, builder.add(self.at, j))
        builder.store(pack, place, 8)


@built_in
def _copy_columns(
    typing: Any, source: Any, first: Any, count: Any, width: Any, rows: Any, at: Any
) -> Any:
    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        _Copy(builder, rows.alone, values).build()
        return context.get_dummy_value()

    return types.none(source, *[types.int64] * 3, rows, types.int64), build


@overload(primitives.copy_columns, jit_options=OPTIONS, strict=False)
def _compiled_copy(source: Any, first: Any, count: Any, width: Any, rows: Any, at: Any) -> Any:
    return lambda source, first, count, width, rows, at: _copy_columns(
        source, first, count, width, rows, at
    )
