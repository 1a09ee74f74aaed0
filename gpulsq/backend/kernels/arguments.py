"""How a kernel reads and writes its caller's NumPy arrays, which it gets as one Python tuple.

It reads their fields where NumPy's C interface has them, which takes nanoseconds. It holds no
reference and no lock: the caller keeps the tuple alive.
"""

import operator
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import register_model

from gpulsq.backend.kernels import primitives
from gpulsq.backend.kernels.lanes import (
    INT32,
    INT64,
    LANES,
    LaneModel,
    LaneType,
    Pack,
    built_in,
    cast,
    define,
    indices,
    jitted,
    vector_of,
)
from gpulsq.backend.kernels.matrices import BYTES, DOUBLE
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


def unpacked(builder: Any, value: Any) -> tuple[list[Any], Any, Any]:
    starts, spacing, block = cgutils.unpack_tuple(builder, value, 3)
    fields = cgutils.unpack_tuple(builder, block, len(Block._fields))
    return list(cgutils.unpack_tuple(builder, starts, LANES)), spacing, Block(*fields)


@define(primitives.view, 3, lambda block, chosen, like: _VIEWS[like.alone], types.BaseTuple)
def _view(context: Any, builder: Any, call: Any, values: Any) -> Any:
    """The members at the LANES indices in `chosen`, or at the first if `like` is alone."""
    own, alone = Block(*cgutils.unpack_tuple(builder, values[0])), call.args[2].alone
    numbers = [builder.load(builder.gep(values[1], [INT64(at)])) for at in range(LANES)]
    offsets = [builder.mul(number, own.member_step) for number in numbers]
    spacing = own.column_step if alone else own.member_step
    even = [builder.add(offsets[0], builder.mul(spacing, INT64(at))) for at in range(LANES)]
    if alone:
        offsets = even
    for offset, expected in zip(offsets, even, strict=True):
        spacing = builder.select(builder.icmp_signed("==", offset, expected), spacing, INT64(-1))
    start = builder.inttoptr(own.address, BYTES)
    starts = cgutils.pack_array(builder, [builder.gep(start, [offset]) for offset in offsets])
    return cgutils.make_anonymous_struct(builder, [starts, spacing, values[0]])


@define(primitives.presence, 2, lambda source, row: types.float64)
def _presence(context: Any, builder: Any, call: Any, values: Any) -> Any:
    return DOUBLE(1.0)  # all members have as many rows


def offset_of(builder: Any, i: Any, j: Any, row_step: Any, column_step: Any) -> Any:
    return builder.add(builder.mul(i, row_step), builder.mul(j, column_step))


def _places(context: Any, builder: Any, call: Any, values: Any) -> list[Any]:
    """Where view[i, j] lies, for each of its members. Only float64 is indexed."""
    starts, _, block = unpacked(builder, values[0])
    i, j = indices(context, builder, call, values)
    offset = offset_of(builder, i, j, block.row_step, block.column_step)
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
