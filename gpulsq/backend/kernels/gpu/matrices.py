"""A team's matrices in shared memory, and the primitives on them.

An entry is one number that all the team's lanes hold; in `across`, each lane has the next column.
A lane may read what another wrote, so barriers surround these writes. They cost nothing while the
warp runs in step. The `own` view has none.
"""

import operator
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import register_model

from gpulsq.backend.kernels import primitives
from gpulsq.backend.kernels.gpu import instructions as gpu
from gpulsq.backend.kernels.lanes import (
    INT32,
    INT64,
    DoubledPack,
    LaneModel,
    LaneType,
    Pack,
    built_in,
    cast,
    define,
    define_as_nothing,
    indices,
    plus_exchanged,
    vector_of,
)

ZERO = 0  # the first double of shared memory, which stands for whatever is past a row's end
_TEAM, _ACROSS, _OWN = "team", "across", "own"


class SharedMatrix(LaneType):
    """Its first byte, and its pitch in doubles. A row's low parts follow its high ones."""

    def __init__(self, doubled: bool, access: str) -> None:
        super().__init__(f"Shared{doubled, access}", ir.LiteralStructType([INT32, INT32]))
        self.doubled, self.access = doubled, access
        self.element = DoubledPack if doubled else Pack


register_model(SharedMatrix)(LaneModel)
_KINDS = {kind: SharedMatrix(*kind) for kind in product([False, True], [_TEAM, _ACROSS, _OWN])}


def _if_matrix(result: Any) -> Any:
    return lambda matrix, *_: result(matrix) if isinstance(matrix, SharedMatrix) else None


def _allocator(doubled: bool) -> Any:
    @built_in
    def allocate(typing: Any, first_double: Any, pitch: Any) -> Any:
        def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
            start, pitch = (builder.trunc(value, INT32) for value in values)
            return cgutils.make_anonymous_struct(builder, [builder.shl(start, INT32(3)), pitch])

        return _KINDS[doubled, _TEAM](types.int64, types.int64), build

    return allocate


plain_matrix, doubled_matrix = _allocator(False), _allocator(True)


def _byte(builder: Any, kind: SharedMatrix, matrix: Any, i: Any, j: Any) -> Any:
    """Of a high part. Sums in 32 bits take half the instructions."""
    start, pitch = cgutils.unpack_tuple(builder, matrix, 2)
    row = builder.mul(builder.trunc(i, INT32), builder.mul(pitch, INT32(8 + 8 * kind.doubled)))
    return builder.add(builder.add(start, row), builder.shl(builder.trunc(j, INT32), INT32(3)))


@built_in
def place_of(typing: Any, matrix: Any, i: Any, j: Any) -> Any:
    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        return builder.sext(_byte(builder, matrix, *values), INT64)

    return types.int64(matrix, types.int64, types.int64), build


def _entry(context: Any, builder: Any, call: Any, values: Any) -> tuple[list[Any], Any]:
    """The places of this lane's parts of matrix[i, j], and whether they are inside the row."""
    kind, (i, j) = call.args[0], indices(context, builder, call, values)
    pitch, inside = builder.extract_value(values[0], 1), gpu.BIT(1)
    if kind.access == _ACROSS:
        j = builder.add(j, gpu.LANE.emit(builder))
        inside = builder.icmp_signed("<", builder.trunc(j, INT32), pitch)
    high = _byte(builder, kind, values[0], i, j)
    places = [high, builder.add(high, builder.shl(pitch, INT32(3)))][: 1 + kind.doubled]
    return [builder.sext(place, INT64) for place in places], inside


@define(operator.getitem, 2, _if_matrix(lambda matrix: matrix.element), SharedMatrix)
def _get(context: Any, builder: Any, call: Any, values: Any) -> Any:
    places, inside = _entry(context, builder, call, values)
    places = [builder.select(inside, place, INT64(ZERO)) for place in places]
    parts = [vector_of(builder, [gpu.READ_SHARED.emit(builder, place)]) for place in places]
    return cgutils.make_anonymous_struct(builder, parts) if call.args[0].doubled else parts[0]


@define(operator.setitem, 3, _if_matrix(lambda matrix: types.none), SharedMatrix)
def _set(context: Any, builder: Any, call: Any, values: Any) -> Any:
    kind = call.args[0]
    value = cast(context, builder, call.args[2], kind.element, values[2])
    parts = cgutils.unpack_tuple(builder, value, 2) if kind.doubled else [value]
    numbers = [builder.extract_element(part, INT32(0)) for part in parts]
    places, writes = _entry(context, builder, call, values)
    if kind.access == _OWN:
        for place, number in zip(places, numbers, strict=True):
            gpu.WRITE_SHARED.emit(builder, place, number)
        return context.get_dummy_value()
    if kind.access == _TEAM:
        writes = builder.icmp_signed("==", gpu.LANE.emit(builder), INT64(0))
    gpu.BARRIER.emit(builder)
    for place, number in zip(places, numbers, strict=True):
        gpu.WRITE_SHARED_IF.emit(builder, writes, place, number)
    gpu.BARRIER.emit(builder)
    return context.get_dummy_value()


def _viewed(matrix: SharedMatrix, access: str) -> SharedMatrix:
    return matrix if matrix.access == _OWN else _KINDS[matrix.doubled, access]


@define(primitives.across, 1, _if_matrix(lambda matrix: _viewed(matrix, _ACROSS)))
@define(primitives.own, 1, _if_matrix(lambda matrix: _viewed(matrix, _OWN)))
def _same_place(context: Any, builder: Any, call: Any, values: Any) -> Any:
    return values[0]


@define(primitives.below, 2, _if_matrix(lambda matrix: matrix))
def _below(context: Any, builder: Any, call: Any, values: Any) -> Any:
    return builder.insert_value(
        values[0], _byte(builder, call.args[0], values[0], values[1], INT64(0)), 0
    )


@define(primitives.step, 1, _if_matrix(lambda matrix: types.int64))
def _step(context: Any, builder: Any, call: Any, values: Any) -> Any:
    return INT64(1) if call.args[0].access == _OWN else gpu.TEAM_LANES.emit(builder)


@built_in
def team_total(typing: Any, value: Any) -> Any:
    """In every lane."""
    return value(value), _team_total


@define(primitives.gathered, 2, lambda value, matrix: value)
def _team_total(context: Any, builder: Any, call: Any, values: Any) -> Any:
    total = cgutils.alloca_once_value(builder, values[0])
    bits = builder.cttz(gpu.TEAM_LANES.emit(builder), gpu.BIT(1))
    with cgutils.for_range(builder, bits) as bit:

        def exchange(part: Any) -> Any:
            number, span = builder.extract_element(part, INT32(0)), builder.shl(INT64(1), bit.index)
            return vector_of(builder, [gpu.EXCHANGE.emit(builder, number, span)])

        so_far = builder.load(total)
        builder.store(plus_exchanged(context, builder, call.args[0], so_far, exchange), total)
    return builder.load(total)


@define(primitives.summed, 2, lambda value, matrix: value)
def _summed(context: Any, builder: Any, call: Any, values: Any) -> Any:
    return values[0] if call.args[1].access == _OWN else _team_total(context, builder, call, values)


@define(primitives.any_lane, 1, lambda mask: types.boolean)
def _any_lane(context: Any, builder: Any, call: Any, values: Any) -> Any:
    return gpu.ANY_THREAD.emit(builder, builder.extract_element(values[0], INT32(0)))


@define(primitives.together, 1, lambda matrix: types.none)
def _together(context: Any, builder: Any, call: Any, values: Any) -> Any:
    gpu.BARRIER.emit(builder)
    return context.get_dummy_value()


def _number(instruction: gpu.Instruction) -> Any:
    return lambda context, builder, *_: instruction.emit(builder)


define(primitives.turn, 1, lambda matrix: types.int64)(_number(gpu.LANE))
define(primitives.turns, 1, lambda matrix: types.int64)(_number(gpu.TEAM_LANES))
# Other warps hide the wait for memory, so nothing is fetched ahead.
define(primitives.address_of, 1, lambda matrix: types.int64)(lambda *_: INT64(0))
define_as_nothing(primitives.prefetch, types.Number)


@built_in
def as_pack(typing: Any, number: Any) -> Any:
    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        return cast(context, builder, number, Pack, values[0])

    return Pack(number), build


@built_in
def as_scalar(typing: Any, lanes: Any) -> Any:
    """This thread's float or boolean, which it may branch on where no barrier lies ahead."""

    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        return builder.extract_element(values[0], INT32(0))

    return (types.float64 if lanes == Pack else types.boolean)(lanes), build
