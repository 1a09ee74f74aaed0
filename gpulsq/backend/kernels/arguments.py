"""How a kernel reads and writes its caller's NumPy arrays, which it gets as one Python tuple.

It reads their fields where NumPy's C interface has them, which takes nanoseconds. It holds no
reference and no lock: the caller keeps the tuple alive.
"""

import operator
from contextlib import ExitStack
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import overload, register_model

from gpulsq.backend.kernels import matrices, per_problem
from gpulsq.backend.kernels.lanes import (
    INT32,
    INT64,
    LANES,
    OPTIONS,
    VECTOR,
    LaneModel,
    LaneType,
    Pack,
    built_in,
    cast,
    define,
    jitted,
    vector_of,
)
from gpulsq.backend.kernels.matrices import BYTES, DOUBLE, MatrixType
from gpulsq.backend.protocol import Limits

_HEADER, _ITEMS = object.__basicsize__, tuple.__basicsize__
_DATA, _AXES, _SHAPE, _STRIDES, _TYPE = 0, 1, 2, 3, 5  # words of an array, after the header
_TYPE_CHARACTER, _FLOAT32 = _HEADER + 9, ord("f")


class Block(NamedTuple):
    """A stack of float64 or float32 matrices. Steps are in bytes."""

    address: int
    members: int
    rows: int
    columns: int
    member_step: int
    row_step: int
    column_step: int
    single: int


def _pointer_to(kind: Any) -> Any:
    @built_in
    def pointer(typing: Any, address: Any) -> Any:
        def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(call.return_type))

        return types.CPointer(kind)(types.int64), build

    return pointer


integers, doubles = _pointer_to(types.int64), _pointer_to(types.float64)
singles, _bytes = _pointer_to(types.float32), _pointer_to(types.uint8)


@jitted
def argument(arguments: int, position: int) -> Block:
    """An array of shape (members, rows, columns), (rows, columns) or (rows,)."""
    fields = integers(integers(arguments + _ITEMS)[position] + _HEADER)
    axes, shape, strides = (
        fields[_AXES] & 0xFF,
        integers(fields[_SHAPE]),
        integers(fields[_STRIDES]),
    )
    members, row = shape[0] if axes == 3 else 1, max(axes - 2, 0)
    single = 1 if _bytes(fields[_TYPE])[_TYPE_CHARACTER] == _FLOAT32 else 0
    columns = shape[axes - 1] if axes > 1 else 1
    member_step = strides[0] if members > 1 else 0
    column_step = strides[axes - 1] if columns > 1 else 8 - 4 * single
    return Block(
        fields[_DATA], members, shape[row], columns, member_step, strides[row], column_step, single
    )


@built_in
def read_limits(typing: Any, address: Any) -> Any:
    """From an array with a double for each field."""
    named = {bool: types.boolean, int: types.int64, float: types.float64}
    kinds = [named[kind] for kind in Limits.__annotations__.values()]

    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        start = builder.inttoptr(values[0], DOUBLE.as_pointer())
        fields = [
            context.cast(
                builder, builder.load(builder.gep(start, [INT64(at)])), types.float64, kind
            )
            for at, kind in enumerate(kinds)
        ]
        return context.make_tuple(builder, call.return_type, fields)

    return types.BaseTuple.from_types(kinds, Limits)(types.int64), build


@jitted
def some_columns(block: Block, first: int) -> Block:
    """Those from `first` on."""
    address, members, rows, columns, member_step, row_step, column_step, single = block
    address, columns = address + first * column_step, columns - first
    return Block(address, members, rows, columns, member_step, row_step, column_step, single)


@jitted
def dealt(block: Block, member: int) -> Block:
    """One member's rows, dealt out to LANES members in turn. Any that are left over are lost."""
    address, _, rows, columns, member_step, row_step, column_step, single = block
    address, steps = address + member * member_step, (row_step, LANES * row_step, column_step)
    return Block(address, LANES, rows // LANES, columns, *steps, single)


@jitted
def every(block: Block, count: int, first: int) -> Block:
    """Every `count`-th member, from `first` on."""
    address, members, rows, columns, member_step, row_step, column_step, single = block
    address, steps = address + first * member_step, (count * member_step, row_step, column_step)
    return Block(address, members // count, rows, columns, *steps, single)


class _ViewType(LaneType):
    """A start for each lane, the bytes from lane to lane if they are even or else -1, a `Block`."""

    def __init__(self, alone: bool) -> None:
        fields = [ir.ArrayType(BYTES, LANES), INT64, ir.ArrayType(INT64, len(Block._fields))]
        super().__init__(f"View{alone}", ir.LiteralStructType(fields))
        self.alone = alone


register_model(_ViewType)(LaneModel)
_VIEWS = {alone: _ViewType(alone) for alone in (False, True)}


def _unpacked(builder: Any, value: Any) -> tuple[list[Any], Any, Any]:
    starts, spacing, block = cgutils.unpack_tuple(builder, value, 3)
    fields = cgutils.unpack_tuple(builder, block, len(Block._fields))
    return list(cgutils.unpack_tuple(builder, starts, LANES)), spacing, Block(*fields)


@built_in
def view(typing: Any, block: Any, chosen: Any, like: Any) -> Any:
    """The members at the LANES indices in `chosen`, or at the first if `like` is alone."""

    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        own = Block(*cgutils.unpack_tuple(builder, values[0]))
        numbers = [builder.load(builder.gep(values[1], [INT64(at)])) for at in range(LANES)]
        offsets = [builder.mul(number, own.member_step) for number in numbers]
        spacing = own.column_step if like.alone else own.member_step
        even = [builder.add(offsets[0], builder.mul(spacing, INT64(at))) for at in range(LANES)]
        if like.alone:
            offsets = even
        for offset, expected in zip(offsets, even, strict=True):
            spacing = builder.select(
                builder.icmp_signed("==", offset, expected), spacing, INT64(-1)
            )
        start = builder.inttoptr(own.address, BYTES)
        starts = cgutils.pack_array(builder, [builder.gep(start, [offset]) for offset in offsets])
        return cgutils.make_anonymous_struct(builder, [starts, spacing, values[0]])

    return _VIEWS[like.alone](block, chosen, like), build


def _offset(builder: Any, i: Any, j: Any, row_step: Any, column_step: Any) -> Any:
    return builder.add(builder.mul(i, row_step), builder.mul(j, column_step))


def _places(context: Any, builder: Any, call: Any, values: Any) -> list[Any]:
    """Where view[i, j] lies, for each of its members. Only float64 is indexed."""
    starts, _, block = _unpacked(builder, values[0])
    i, j = matrices.indices(context, builder, call, values)
    offset = _offset(builder, i, j, block.row_step, block.column_step)
    found = [builder.bitcast(builder.gep(start, [offset]), DOUBLE.as_pointer()) for start in starts]
    return found[:1] if call.args[0].alone else found


def _if_view(result: Any) -> Any:
    return lambda kind, *_: result if isinstance(kind, _ViewType) else None


@define(operator.getitem, 2, _if_view(Pack), _ViewType)
def _get(context: Any, builder: Any, call: Any, values: Any) -> Any:
    found = [builder.load(place) for place in _places(context, builder, call, values)]
    return vector_of(builder, found * (LANES // len(found)))


@define(operator.setitem, 3, _if_view(types.none), _ViewType)
def _set(context: Any, builder: Any, call: Any, values: Any) -> Any:
    value = cast(context, builder, call.args[2], Pack, values[2])
    for lane, place in enumerate(_places(context, builder, call, values)):
        builder.store(builder.extract_element(value, INT32(lane)), place)
    return context.get_dummy_value()


# The hardware follows members longer than this by itself, but not several short ones at once.
_PREFETCHED_BYTES = 16 << 10


def _prefetcher(builder: Any, alone: bool, start: Any, block: Any, count: Any) -> Any:
    """A function of (i, j) by which each pack that is read fetches one that is needed later."""

    def smaller(one: Any, other: Any) -> Any:
        return builder.icmp_signed("<", one, other)

    steps = (block.row_step, block.column_step)
    ahead = builder.mul(block.row_step, builder.shl(count, INT64(1)))
    if not alone:
        # A pack spans the lanes along any axis that is finer than they are.
        finer = [smaller(each, block.member_step) for each in steps]
        short = smaller(block.member_step, INT64(_PREFETCHED_BYTES))
        pace = builder.select(short, INT64(LANES), INT64(0))
        paces = [builder.select(is_finer, pace, INT64(1)) for is_finer in finer]
        steps = (builder.mul(steps[0], paces[0]), builder.mul(steps[1], paces[1]))
        is_dealt = builder.icmp_signed("==", block.members, INT64(LANES))
        ahead = builder.select(is_dealt, ahead, builder.mul(block.member_step, INT64(2 * LANES)))
    kind = ir.FunctionType(ir.VoidType(), [BYTES, INT32, INT32, INT32])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")

    def fetch(i: Any, j: Any) -> None:
        if alone:  # in Fortran order, rows take turns among a pack's columns
            turn = builder.and_(i, INT64(LANES - 1))
            j = builder.add(j, builder.select(smaller(*steps), turn, INT64(0)))
        wanted = builder.gep(start, [builder.add(ahead, _offset(builder, i, j, *steps))])
        builder.call(prefetch, [wanted, INT32(0), INT32(2), INT32(1)])  # read data, into level 2

    return fetch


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


@built_in
def _copy_columns(
    typing: Any, source: Any, first: Any, count: Any, width: Any, rows: Any, at: Any
) -> Any:
    """With the choice of a way to read outside the loops."""
    target = MatrixType(rows.alone, False, True)
    masks = ir.VectorType(ir.IntType(1), LANES)

    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        (starts, spacing, block), (first, count, width, matrix, at) = (
            _unpacked(builder, values[0]),
            values[1:],
        )
        fetch = _prefetcher(builder, rows.alone, starts[0], block, count)
        stride = INT64(LANES if rows.alone else 1)
        whole = builder.and_(width, builder.neg(stride))
        spare = builder.sub(width, whole)
        in_tail = masks(None)
        for lane in range(LANES):
            inside = builder.icmp_signed("<", INT64(lane), spare)
            in_tail = builder.insert_element(in_tail, inside, INT32(lane))

        def loops(read: Any, held: Any) -> None:
            def copy(r: Any, j: Any, exist: Any) -> None:
                i = builder.add(first, r)
                offset = _offset(builder, i, j, block.row_step, block.column_step)
                if read is not _read_shared:
                    fetch(i, j)
                pack = read(builder, [builder.gep(s, [offset]) for s in starts], held, exist)
                (place,) = matrices.addresses(builder, target, matrix, r, builder.add(at, j))
                builder.store(pack if held == DOUBLE else builder.fpext(pack, VECTOR), place, 8)

            with cgutils.for_range(builder, count) as row:
                with cgutils.for_range_slice(builder, INT64(0), whole, stride) as (j, _):
                    copy(row.index, j, masks([1] * LANES))
                if rows.alone:
                    with builder.if_then(builder.icmp_signed(">", spare, INT64(0))):
                        copy(row.index, whole, in_tail)

        with builder.if_else(builder.icmp_signed("==", block.single, INT64(0))) as branches:
            for branch, held, size in zip(branches, (DOUBLE, ir.FloatType()), (8, 4), strict=True):
                with branch, ExitStack() as otherwise:
                    for read, gap in ((_read_dense, size), (_read_shared, 0))[: 2 - rows.alone]:
                        suits = builder.icmp_signed("==", spacing, INT64(gap))
                        then, rest = otherwise.enter_context(builder.if_else(suits))
                        with then:
                            loops(read, held)
                        otherwise.enter_context(rest)
                    loops(_read_apart, held)
        return context.get_dummy_value()

    whole_number = types.int64
    return types.none(source, whole_number, whole_number, whole_number, rows, whole_number), build


@overload(per_problem.copy_columns, jit_options=OPTIONS, strict=False)
def _compiled_copy(source: Any, first: Any, count: Any, width: Any, rows: Any, at: Any) -> Any:
    return lambda source, first, count, width, rows, at: _copy_columns(
        source, first, count, width, rows, at
    )
