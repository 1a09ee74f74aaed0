"""Numba types for the kernels' own matrices on the CPU, in their two layouts.

Side by side, an entry holds the same place of LANES problems. Alone, a matrix is one problem's,
an entry is one number in every lane, and an entry of `across` is LANES adjacent columns.
"""

import operator
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import register_model

from gpulsq.backend.kernels import primitives
from gpulsq.backend.kernels.lanes import (
    INT32,
    INT64,
    LANES,
    VECTOR,
    DoubledPack,
    LaneModel,
    LaneType,
    Mask,
    Pack,
    built_in,
    cast,
    define,
    define_as_nothing,
    indices,
    plus_exchanged,
    vector_of,
)

BYTES, DOUBLE = ir.IntType(8).as_pointer(), ir.DoubleType()
PACK_BYTES = 8 * LANES


class MatrixType(LaneType):
    """Its start, and the bytes from row to row. Alone, a row's low parts follow its high ones."""

    def __init__(self, alone: bool, doubled: bool, across: bool = False) -> None:
        super().__init__(f"Matrix{alone, doubled, across}", ir.LiteralStructType([BYTES, INT64]))
        self.alone, self.doubled, self.across = alone, doubled, across and alone
        self.element = DoubledPack if doubled else Pack


register_model(MatrixType)(LaneModel)
_KINDS = {kind: MatrixType(*kind) for kind in product([False, True], repeat=3)}


def _if_matrix(result: Any) -> Any:
    return lambda matrix, *_: result(matrix) if isinstance(matrix, MatrixType) else None


def _allocator(alone: bool, doubled: bool) -> Any:
    @built_in
    def allocate(typing: Any, address: Any, width: Any) -> Any:
        """A matrix at an address, with room past each row for a step and a weight."""

        def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
            packs = builder.add(values[1], INT64(2 * LANES if alone else 1))
            if alone:  # an odd number, so that a column is spread over the cache
                packs = builder.or_(builder.udiv(packs, INT64(LANES)), INT64(1))
            pitch = builder.mul(packs, INT64(PACK_BYTES * (1 + doubled)))
            start = builder.inttoptr(values[0], BYTES)
            return cgutils.make_anonymous_struct(builder, [start, pitch])

        return _KINDS[alone, doubled, False](types.int64, types.int64), build

    return allocate


plain_alone, doubled_alone = _allocator(True, False), _allocator(True, True)
plain_side_by_side, doubled_side_by_side = _allocator(False, False), _allocator(False, True)


def _row(builder: Any, matrix: Any, row: Any) -> Any:
    start, pitch = cgutils.unpack_tuple(builder, matrix, 2)
    return builder.gep(start, [builder.mul(row, pitch)])


@define(primitives.below, 2, _if_matrix(lambda matrix: matrix))
def _below(context: Any, builder: Any, call: Any, values: Any) -> Any:
    return builder.insert_value(values[0], _row(builder, *values), 0)


@define(primitives.address_of, 1, _if_matrix(lambda matrix: types.int64))
def _address_of(context: Any, builder: Any, call: Any, values: Any) -> Any:
    return builder.ptrtoint(builder.extract_value(values[0], 0), INT64)


@built_in
def halves(typing: Any, matrix: Any) -> Any:
    """The high and the low parts of a doubled matrix that is alone, as plain ones."""
    kind = types.UniTuple(_KINDS[True, False, False], 2)

    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        start, pitch = cgutils.unpack_tuple(builder, values[0], 2)
        low = builder.insert_value(
            values[0], builder.gep(start, [builder.lshr(pitch, INT64(1))]), 0
        )
        return context.make_tuple(builder, kind, [values[0], low])

    return kind(matrix), build


@define(primitives.across, 1, _if_matrix(lambda m: _KINDS[m.alone, m.doubled, m.alone]))
def _across(context: Any, builder: Any, call: Any, values: Any) -> Any:
    return values[0]


@define(primitives.step, 1, _if_matrix(lambda matrix: types.int64))
def _step(context: Any, builder: Any, call: Any, values: Any) -> Any:
    return INT64(LANES if call.args[0].alone else 1)


@define(primitives.summed, 2, lambda value, matrix: value)
def _summed(context: Any, builder: Any, call: Any, values: Any) -> Any:
    total, span = values[0], 1
    while call.args[1].alone and span < LANES:
        order = ir.Constant(ir.VectorType(INT32, LANES), [lane ^ span for lane in range(LANES)])

        def swapped(part: Any, order: Any = order) -> Any:
            return builder.shuffle_vector(part, part, order)

        total, span = plus_exchanged(context, builder, call.args[0], total, swapped), 2 * span
    return total


@define(primitives.any_lane, 1, lambda mask: types.boolean)
def _any_lane(context: Any, builder: Any, call: Any, values: Any) -> Any:
    bits = builder.bitcast(values[0], ir.IntType(LANES))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


@built_in
def all_lanes(typing: Any, mask: Any) -> Any:
    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], ir.IntType(LANES))
        return builder.icmp_unsigned("==", bits, bits.type(-1))

    return types.boolean(Mask), build


def _first_argument(context: Any, builder: Any, call: Any, values: Any) -> Any:
    return values[0]


# One thread has the whole matrix, so it takes every turn and waits for nothing.
define(primitives.turn, 1, lambda matrix: types.int64)(lambda *_: INT64(0))
define(primitives.turns, 1, lambda matrix: types.int64)(lambda *_: INT64(1))
define(primitives.own, 1, lambda matrix: matrix)(_first_argument)
define(primitives.gathered, 2, lambda value, matrix: value)(_first_argument)
define_as_nothing(primitives.together)


def addresses(builder: Any, kind: MatrixType, matrix: Any, i: Any, j: Any) -> list[Any]:
    """Of the high part of matrix[i, j], and of any low part."""
    size = 8 if kind.alone else PACK_BYTES * (1 + kind.doubled)
    high = builder.gep(_row(builder, matrix, i), [builder.mul(j, INT64(size))])
    apart = INT64(PACK_BYTES)
    if kind.alone:
        apart = builder.lshr(builder.extract_value(matrix, 1), INT64(1))
    held = DOUBLE if kind.alone and not kind.across else VECTOR
    parts = [high, builder.gep(high, [apart])][: 1 + kind.doubled]
    return [builder.bitcast(part, held.as_pointer()) for part in parts]


@define(operator.getitem, 2, _if_matrix(lambda matrix: matrix.element), MatrixType)
def _get(context: Any, builder: Any, call: Any, values: Any) -> Any:
    places = addresses(builder, call.args[0], values[0], *indices(context, builder, call, values))
    parts = [builder.load(place, align=8) for place in places]
    parts = [vector_of(builder, [part] * LANES) if part.type == DOUBLE else part for part in parts]
    return cgutils.make_anonymous_struct(builder, parts) if call.args[0].doubled else parts[0]


@define(operator.setitem, 3, _if_matrix(lambda matrix: types.none), MatrixType)
def _set(context: Any, builder: Any, call: Any, values: Any) -> Any:
    kind = call.args[0]
    value = cast(context, builder, call.args[2], kind.element, values[2])
    parts = cgutils.unpack_tuple(builder, value, 2) if kind.doubled else [value]
    places = addresses(builder, kind, values[0], *indices(context, builder, call, values))
    for part, place in zip(parts, places, strict=True):
        one = kind.alone and not kind.across
        builder.store(builder.extract_element(part, INT32(0)) if one else part, place, align=8)
    return context.get_dummy_value()
