"""Numba types for what one thread holds: a `Pack` of doubles, or a `DoubledPack` of two.

On the CPU a pack is a SIMD vector. Left to itself, the compiler cannot vectorise loops as short as
a small problem's; this way it does not need to, and one compilation serves every d. On a GPU a pack
is one double, and the other lanes are other threads.
"""

import math
import operator
import os
from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing import signature
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_cast,
    models,
    register_jitable,
    register_model,
)

from gpulsq import doubled, thresholds
from gpulsq.backend.kernels import levels, primitives
from gpulsq.doubled import Doubled

LEVEL = os.environ[levels.BUILDING_FOR]
LANES = levels.LANES[LEVEL]
# Nothing may raise or allocate, since the kernels run without Numba's runtime.
OPTIONS: Any = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
jitted: Any = register_jitable(**OPTIONS)
built_in: Any = intrinsic  # its annotations count the typing context as an argument

INT32, INT64 = ir.IntType(32), ir.IntType(64)
VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_PAIR = ir.LiteralStructType([VECTOR, VECTOR])


class LaneType(types.Type):
    def __init__(self, name: str, layout: ir.Type) -> None:
        super().__init__(f"gpulsq.{name}")
        self.layout = layout

    def unify(self, context: Any, other: Any) -> Any:
        # A number that starts as a constant is a float until inference reaches its updates.
        return Mask if self == Mask and other == types.boolean else _widest(self, other)


class LaneModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lane_type: LaneType) -> None:
        super().__init__(manager, lane_type, lane_type.layout)


register_model(LaneType)(LaneModel)
Pack = LaneType("Pack", VECTOR)
DoubledPack = LaneType("DoubledPack", _PAIR)
Mask = LaneType("Mask", ir.VectorType(ir.IntType(1), LANES))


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
        right = ir.Constant(VECTOR, [other] * LANES) if isinstance(other, float) else other.value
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
            ir.FunctionType(VECTOR, [VECTOR] * len(values)),
            f"llvm.{name}.v{LANES}f64",
        )
        return _Vector(self.builder, self.builder.call(function, values))

    def fused_multiply_add(self, factor: "_Vector", addend: "_Vector") -> "_Vector":
        return self.call("fma", factor, addend)


def vector_of(builder: Any, scalars: list[Any]) -> Any:
    vector = ir.Constant(VECTOR, ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, INT32(lane))
    return vector


def _unwrap(context: Any, builder: Any, kind: Any, value: Any, to: Any = None) -> Any:
    """A compiled value as a `_Vector` or a `Doubled` of them, widened `to` any type given."""
    if kind == DoubledPack:
        return Doubled(*(_Vector(builder, builder.extract_value(value, at)) for at in (0, 1)))
    if isinstance(kind, types.Number):
        value = vector_of(builder, [context.cast(builder, value, kind, types.float64)] * LANES)
    vector = _Vector(builder, value)
    return Doubled(vector, _Vector(builder, VECTOR(None))) if to == DoubledPack else vector


def _wrap(builder: Any, number: Any) -> Any:
    if isinstance(number, Doubled):
        return cgutils.make_anonymous_struct(builder, [number.high.value, number.low.value])
    return number.value


def define(
    function: Any, arity: int, result: Callable[..., Any], first: type | None = None
) -> Callable[..., Any]:
    """Type `function` with `result`, and build it with the decorated (context, builder, ...).

    `first` is the class of its first argument's type, where another class has its own definition.
    """

    @infer_global(function)
    class Template(AbstractTemplate):
        def generic(self, kinds: Any, keywords: Any) -> Any:
            kinds = [types.unliteral(kind) for kind in kinds]
            found = result(*kinds) if len(kinds) == arity else None
            return None if found is None else signature(found, *kinds)

    def register(build: Any) -> Any:
        choices = [(LaneType, types.Number, types.BaseTuple, types.CPointer)] * arity
        for kinds in product(*([(first,), *choices[1:]] if first else choices)):
            if first or LaneType in kinds:
                lower_builtin(function, *kinds)(build)
        return build

    return register


def _define_arithmetic(operation: Any) -> None:
    @define(operation, 2, _widest)
    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        left, right = (
            _unwrap(context, builder, *arg) for arg in zip(call.args, values, strict=True)
        )
        if call.return_type == Pack:
            left.flags = ("contract",)  # doubled sums must round as they are written
        elif not isinstance(left, Doubled):
            left = _unwrap(context, builder, call.args[0], values[0], DoubledPack)
        return _wrap(builder, operation(left, right))


def _define_comparison(operation: Any, symbol: str) -> None:
    @define(operation, 2, lambda *kinds: Mask if _widest(*kinds) == Pack else None)
    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        left, right = (
            _unwrap(context, builder, *arg) for arg in zip(call.args, values, strict=True)
        )
        return builder.fcmp_ordered(symbol, left.value, right.value)


def _define_logic(operation: Any, instruction: str) -> None:
    @define(operation, 2, lambda *kinds: Mask if Mask in kinds else None)
    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*values)


def _define_unary(function: Any, operation: Callable[[Any], Any], result: Any = _widest) -> None:
    @define(function, 1, result)
    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        return _wrap(builder, operation(_unwrap(context, builder, call.args[0], values[0])))


def _inverse_root(number: Any) -> Any:
    if isinstance(number, Doubled):
        return number.inverse_root(_inverse_root(number.high))
    return _Vector(number.builder, ir.Constant(VECTOR, [1.0] * LANES)) / number.call("sqrt")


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
_define_unary(primitives.inverse_root, _inverse_root)
_define_unary(primitives.high, lambda number: getattr(number, "high", number), lambda kind: Pack)


def define_as_nothing(function: Any, first: type = LaneType) -> None:
    """For a primitive of one argument that this target does not need."""
    define(function, 1, lambda kind: types.none, first)(
        lambda context, *_: context.get_dummy_value()
    )


def indices(context: Any, builder: Any, call: Any, values: Any) -> list[Any]:
    """The i and j of matrix[i, j]."""
    pairs = zip(cgutils.unpack_tuple(builder, values[1]), call.args[1], strict=True)
    return [context.cast(builder, index, kind, types.int64) for index, kind in pairs]


@lower_cast(types.Number, LaneType)
@lower_cast(LaneType, LaneType)
def cast(context: Any, builder: Any, source: Any, target: Any, value: Any) -> Any:
    return _wrap(builder, _unwrap(context, builder, source, value, target))


@define(primitives.widened, 2, _widest)
def _widened(context: Any, builder: Any, call: Any, values: Any) -> Any:
    return cast(context, builder, call.args[0], call.return_type, values[0])


@define(primitives.select, 3, lambda mask, *kinds: _widest(Pack, *kinds))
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


def plus_exchanged(
    context: Any, builder: Any, kind: Any, value: Any, exchange: Callable[[Any], Any]
) -> Any:
    """A step of a sum over lanes: the value plus what `exchange` makes of each of its vectors."""

    def exchanged(part: _Vector) -> _Vector:
        return _Vector(builder, exchange(part.value))

    own = _unwrap(context, builder, kind, value)
    return _wrap(builder, own + (own.apply(exchanged) if kind == DoubledPack else exchanged(own)))


@built_in
def anchor(typing: Any, bound: Any, sums: Any) -> Any:
    """What a sum of products starts from, in the precision of the matrix `sums`."""

    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        plain = sums.element == Pack
        return VECTOR(None) if plain else cast(context, builder, Pack, DoubledPack, values[0])

    return sums.element(Pack, sums), build


@built_in
def plus_product(typing: Any, total: Any, left: Any, right: Any) -> Any:
    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        so_far, u, v = (_unwrap(context, builder, *x) for x in zip(call.args, values, strict=True))
        found = u.fused_multiply_add(v, so_far) if total == Pack else None
        return _wrap(builder, found or doubled.plus_product(so_far, u, v))

    return total(total, left, right), build


@built_in
def unanchored(typing: Any, total: Any, bound: Any) -> Any:
    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        if total == Pack:
            return values[0]
        found = _unwrap(context, builder, total, values[0])
        return _wrap(builder, Doubled(found.high - _Vector(builder, values[1]), found.low))

    return total(total, Pack), build


@built_in
def lane_of(typing: Any, pack: Any, lane: Any) -> Any:
    def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
        return builder.extract_element(*values)

    return types.float64(Pack, types.int64), build


for _function in (
    thresholds.block_rows,
    thresholds.cross_share,
    thresholds.dependence_noise,
    thresholds.rough_gain_limit,
    thresholds.rounding_of_sums,
    thresholds.rss_error,
    thresholds.step_error,
    thresholds.targets_in_run,
):
    jitted(_function)
