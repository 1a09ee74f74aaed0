"""Numba types that put one problem in each SIMD lane, so that `per_problem` runs on several.

A `Pack` is a vector of doubles, and a `DoubledPack` a pair of them. `packs` and `members` view
NumPy arrays as matrices of those. Left to itself, the compiler cannot vectorise loops as short as
a small problem's; this way it does not need to, and one compilation serves every d.
"""

import math
import operator
from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.typing import signature
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model

from gpulsq.backend.kernels import per_problem
from gpulsq.doubled import Doubled

LANES = 8 if binding.get_host_cpu_features().get("avx512f") else 4

_intrinsic: Any = intrinsic  # its annotations count the typing context as an argument
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_PAIR = ir.LiteralStructType([_VECTOR, _VECTOR])
_BYTES = ir.IntType(8).as_pointer()


class _LaneType(types.Type):
    def __init__(self, name: str, layout: ir.Type, element: Any = None) -> None:
        super().__init__(f"gpulsq.{name}")
        self.layout, self.element = layout, element

    def __reduce__(self) -> str:
        return self.name.removeprefix("gpulsq.")

    def unify(self, context: Any, other: Any) -> Any:
        return _widest(self, other)


@register_model(_LaneType)
class _LaneModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lane_type: _LaneType) -> None:
        super().__init__(manager, lane_type, lane_type.layout)


def _matrix_layout(element: ir.Type) -> ir.Type:
    return ir.LiteralStructType([element.as_pointer(), _INT64])


Pack = _LaneType("Pack", _VECTOR)
DoubledPack = _LaneType("DoubledPack", _PAIR)
Mask = _LaneType("Mask", ir.VectorType(ir.IntType(1), LANES))
PackMatrix = _LaneType("PackMatrix", _matrix_layout(_VECTOR), Pack)
DoubledMatrix = _LaneType("DoubledMatrix", _matrix_layout(_PAIR), DoubledPack)
# A start for each lane, the two strides, the bytes from lane to lane, and what to prefetch.
_MEMBERS = ir.LiteralStructType([*[_BYTES] * LANES, _INT64, _INT64, _INT64, _BYTES, _INT64])
Members = _LaneType("Members", _MEMBERS, Pack)
_ROW_STRIDE, _COLUMN_STRIDE, _SPACING, _AHEAD, _AHEAD_PACE = range(LANES, LANES + 5)
# The hardware follows members longer than this by itself, but not several short ones at once.
_PREFETCHED_BYTES = 16 << 10


def _widest(*kinds: Any) -> Any:
    """The type of arithmetic on these, or None if it is not ours."""
    if not all(kind in (Pack, DoubledPack) or isinstance(kind, types.Number) for kind in kinds):
        return None
    return DoubledPack if DoubledPack in kinds else Pack if Pack in kinds else None


class _Vector:
    """A vector in the code being built. With operators, `Doubled` can do its arithmetic on it."""

    def __init__(self, builder: Any, value: Any, flags: tuple[str, ...] = ()) -> None:
        self.builder, self.value, self.flags = builder, value, flags

    def _with(self, instruction: str, other: Any) -> "_Vector":
        right = ir.Constant(_VECTOR, [other] * LANES) if isinstance(other, float) else other.value
        result = getattr(self.builder, instruction)(self.value, right, flags=self.flags)
        return _Vector(self.builder, result)

    def __add__(self, other: Any) -> "_Vector":
        return self._with("fadd", other)

    def __sub__(self, other: Any) -> "_Vector":
        return self._with("fsub", other)

    def __mul__(self, other: Any) -> "_Vector":
        return self._with("fmul", other)

    def __truediv__(self, other: Any) -> "_Vector":
        return self._with("fdiv", other)

    def __neg__(self) -> "_Vector":
        return _Vector(self.builder, self.builder.fneg(self.value))

    def call(self, name: str, *others: "_Vector") -> "_Vector":
        values = [self.value, *(other.value for other in others)]
        function = cgutils.get_or_insert_function(
            self.builder.module,
            ir.FunctionType(_VECTOR, [_VECTOR] * len(values)),
            f"llvm.{name}.v{LANES}f64",
        )
        return _Vector(self.builder, self.builder.call(function, values))

    def fused_multiply_add(self, factor: "_Vector", addend: "_Vector") -> "_Vector":
        return self.call("fma", factor, addend)


def _vector_of(builder: Any, scalars: list[Any]) -> Any:
    vector = ir.Constant(_VECTOR, ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, _INT32(lane))
    return vector


def _unwrap(context: Any, builder: Any, kind: Any, value: Any, to: Any = None) -> Any:
    """A compiled value as a `_Vector` or a `Doubled` of them, widened `to` any type given."""
    if kind == DoubledPack:
        return Doubled(*(_Vector(builder, builder.extract_value(value, at)) for at in (0, 1)))
    if isinstance(kind, types.Number):
        value = _vector_of(builder, [context.cast(builder, value, kind, types.float64)] * LANES)
    vector = _Vector(builder, value)
    return Doubled(vector, _Vector(builder, _VECTOR(None))) if to == DoubledPack else vector


def _wrap(builder: Any, number: Any) -> Any:
    if isinstance(number, Doubled):
        return cgutils.make_anonymous_struct(builder, [number.high.value, number.low.value])
    return number.value


def _define(function: Any, arity: int, result: Callable[..., Any]) -> Callable[..., Any]:
    """Type `function` with `result`, and build it with the decorated (context, builder, ...)."""

    @infer_global(function)
    class Template(AbstractTemplate):
        def generic(self, kinds: Any, keywords: Any) -> Any:
            kinds = [types.unliteral(kind) for kind in kinds]
            found = result(*kinds) if len(kinds) == arity else None
            return None if found is None else signature(found, *kinds)

    def register(build: Any) -> Any:
        choices = [(_LaneType, types.Number, types.BaseTuple)] * arity
        for kinds in product(*choices):
            if _LaneType in kinds:
                lower_builtin(function, *kinds)(build)
        return build

    return register


def _define_arithmetic(operation: Any) -> None:
    @_define(operation, 2, _widest)
    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        left, right = (
            _unwrap(context, builder, *arg) for arg in zip(call.args, values, strict=True)
        )
        if call.return_type == Pack:
            left.flags = (
                "contract",
            )  # never in doubled precision, whose sums must round as written
        elif not isinstance(left, Doubled):
            left = _unwrap(context, builder, call.args[0], values[0], DoubledPack)
        return _wrap(builder, operation(left, right))


def _define_comparison(operation: Any, symbol: str) -> None:
    @_define(operation, 2, lambda *kinds: Mask if _widest(*kinds) == Pack else None)
    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        left, right = (
            _unwrap(context, builder, *arg) for arg in zip(call.args, values, strict=True)
        )
        return builder.fcmp_ordered(symbol, left.value, right.value)


def _define_logic(operation: Any, instruction: str) -> None:
    @_define(operation, 2, lambda *kinds: Mask if kinds == (Mask, Mask) else None)
    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*values)


def _define_unary(function: Any, operation: Callable[[Any], Any], result: Any = _widest) -> None:
    @_define(function, 1, result)
    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        return _wrap(builder, operation(_unwrap(context, builder, call.args[0], values[0])))


def _inverse_root(number: Any) -> Any:
    if isinstance(number, Doubled):
        return number.inverse_root(_inverse_root(number.high))
    return _Vector(number.builder, ir.Constant(_VECTOR, [1.0] * LANES)) / number.call("sqrt")


def _only_pack(kind: Any) -> Any:
    return Pack if kind == Pack else None


for _operation in (operator.add, operator.sub, operator.mul, operator.truediv):
    _define_arithmetic(_operation)
for _name, _symbol in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define_comparison(getattr(operator, _name), _symbol)
_define_logic(operator.and_, "and_")
_define_logic(operator.or_, "or_")
_define_unary(operator.neg, operator.neg)
_define_unary(math.sqrt, lambda number: number.call("sqrt"), _only_pack)
_define_unary(abs, lambda number: number.call("fabs"), _only_pack)
_define_unary(per_problem.inverse_root, _inverse_root)
_define_unary(per_problem.high, lambda number: getattr(number, "high", number), lambda kind: Pack)


@lower_cast(types.Number, _LaneType)
@lower_cast(_LaneType, _LaneType)
def _cast(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    return _wrap(builder, _unwrap(context, builder, source, value, target))


@_define(per_problem.widened, 2, _widest)
def _widened(context: Any, builder: Any, call: Any, values: Any) -> Any:
    return _cast(context, builder, call.args[0], call.return_type, values[0])


@_define(per_problem.select, 3, lambda mask, *kinds: _widest(Pack, *kinds))
def _select(context: Any, builder: Any, call: Any, values: Any) -> Any:
    chosen, otherwise = (
        _unwrap(context, builder, kind, value, call.return_type)
        for kind, value in zip(call.args[1:], values[1:], strict=True)
    )
    if call.return_type == Pack:
        return builder.select(values[0], chosen.value, otherwise.value)
    parts = ((chosen.high, otherwise.high), (chosen.low, otherwise.low))
    picked = [builder.select(values[0], one.value, other.value) for one, other in parts]
    return cgutils.make_anonymous_struct(builder, picked)


def _addresses(context: Any, builder: Any, call: Any, values: Any) -> list[Any]:
    """Where matrix[i, j] lies: one address, or one for each lane of `Members`."""
    i, j = (
        context.cast(builder, index, kind, types.int64)
        for index, kind in zip(cgutils.unpack_tuple(builder, values[1]), call.args[1], strict=True)
    )
    fields = cgutils.unpack_tuple(builder, values[0], len(call.args[0].layout.elements))
    if call.args[0] != Members:
        return [builder.gep(fields[0], [builder.add(builder.mul(i, fields[1]), j)])]
    offset = builder.add(
        builder.mul(i, fields[_ROW_STRIDE]), builder.mul(j, fields[_COLUMN_STRIDE])
    )
    double = ir.DoubleType().as_pointer()
    return [builder.bitcast(builder.gep(start, [offset]), double) for start in fields[:LANES]]


def _prefetch(builder: Any, matrix: Any, address: Any) -> None:
    """Each pack that is read fetches one pack's worth of the members that come next."""
    start, ahead, pace = (builder.extract_value(matrix, at) for at in (0, _AHEAD, _AHEAD_PACE))
    offset = builder.sub(builder.ptrtoint(address, _INT64), builder.ptrtoint(start, _INT64))
    kind = ir.FunctionType(ir.VoidType(), [_BYTES, _INT32, _INT32, _INT32])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    wanted = builder.gep(ahead, [builder.mul(offset, pace)])
    builder.call(prefetch, [wanted, _INT32(0), _INT32(2), _INT32(1)])  # read data, into level 2


@_define(operator.getitem, 2, lambda matrix, index: getattr(matrix, "element", None))
def _get(context: Any, builder: Any, call: Any, values: Any) -> Any:
    addresses = _addresses(context, builder, call, values)
    if call.args[0] != Members:
        return builder.load(addresses[0], align=8)
    result = cgutils.alloca_once(builder, _VECTOR)
    spacing = builder.extract_value(values[0], _SPACING)
    with builder.if_else(builder.icmp_signed("==", spacing, _INT64(0))) as (shared, separate):
        with shared:
            builder.store(_vector_of(builder, [builder.load(addresses[0])] * LANES), result)
        with separate:
            _prefetch(builder, values[0], addresses[0])
            with builder.if_else(builder.icmp_signed("==", spacing, _INT64(8))) as (dense, apart):
                with dense:
                    whole = builder.bitcast(addresses[0], _VECTOR.as_pointer())
                    builder.store(builder.load(whole, align=8), result)
                with apart:
                    scalars = [builder.load(at) for at in addresses]
                    builder.store(_vector_of(builder, scalars), result)
    return builder.load(result)


@_define(operator.setitem, 3, lambda matrix, *_: types.none if hasattr(matrix, "element") else None)
def _set(context: Any, builder: Any, call: Any, values: Any) -> Any:
    addresses = _addresses(context, builder, call, values)
    value = _cast(context, builder, call.args[2], call.args[0].element, values[2])
    if call.args[0] != Members:
        builder.store(value, addresses[0], align=8)
    else:
        for lane, address in enumerate(addresses):
            builder.store(builder.extract_element(value, _INT32(lane)), address)
    return context.get_dummy_value()


@_intrinsic
def packs(typing: Any, array: Any, first_row: Any) -> Any:
    """A C-ordered (rows, columns, LANES) or (rows, columns, 2, LANES) array, from a row on."""
    kind = PackMatrix if array.ndim == 3 else DoubledMatrix

    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        view = context.make_array(array)(context, builder, values[0])
        columns = builder.extract_value(view.shape, 1)
        start = builder.bitcast(view.data, kind.layout.elements[0])
        start = builder.gep(start, [builder.mul(values[1], columns)])
        return cgutils.make_anonymous_struct(builder, [start, columns])

    return kind(array, types.int64), build


@_intrinsic
def members(typing: Any, array: Any, chosen: Any, first: Any) -> Any:
    """The matrices `array[chosen[first:]]`, one a lane. Lanes past the end repeat the last."""

    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        view = context.make_array(array)(context, builder, values[0])
        indices = context.make_array(chosen)(context, builder, values[1])
        step, *strides = cgutils.unpack_tuple(builder, view.strides)
        last = builder.sub(indices.nitems, _INT64(1))
        starts = []
        for lane in range(LANES):
            at = builder.add(values[2], _INT64(lane))
            at = builder.select(builder.icmp_signed("<", at, last), at, last)
            offset = builder.mul(builder.load(builder.gep(indices.data, [at])), step)
            starts.append(builder.gep(builder.bitcast(view.data, _BYTES), [offset]))
        # `chosen` ascends, so its ends show whether the lanes are evenly spaced. If not, -1.
        first, end = (builder.ptrtoint(start, _INT64) for start in (starts[0], starts[-1]))
        even = builder.icmp_signed(
            "==", builder.sub(end, first), builder.mul(step, _INT64(LANES - 1))
        )
        full = builder.icmp_signed("<=", builder.add(values[2], _INT64(LANES - 1)), last)
        alike = builder.icmp_signed("==", step, _INT64(0))
        spacing = builder.select(builder.or_(builder.and_(even, full), alike), step, _INT64(-1))
        ahead = builder.gep(starts[0], [builder.mul(step, _INT64(2 * LANES))])
        interleaved = builder.icmp_signed("<", step, strides[0])
        short = builder.icmp_signed("<=", step, _INT64(_PREFETCHED_BYTES))
        pace = builder.select(
            interleaved, _INT64(1), builder.select(short, _INT64(LANES), _INT64(0))
        )
        return cgutils.make_anonymous_struct(builder, [*starts, *strides, spacing, ahead, pace])

    return Members(array, chosen, types.int64), build


@_intrinsic
def any_lane(typing: Any, mask: Any) -> Any:
    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], ir.IntType(LANES))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(Mask), build
