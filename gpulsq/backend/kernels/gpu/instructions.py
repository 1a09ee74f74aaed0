"""The GPU's own instructions, as functions that a kernel can call.

Numba compiles for the host, which has none of these. So a kernel calls a placeholder, and `ptx`
links in `DEFINITIONS` once the code has left Numba.

A block is one warp, of shape (lanes in a team, teams).
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from gpulsq.backend.kernels.gpu.jobs import WARP
from gpulsq.backend.kernels.lanes import INT32, INT64, built_in, jitted

BIT, INT8, FLOAT, DOUBLE = ir.IntType(1), ir.IntType(8), ir.FloatType(), ir.DoubleType()
VOID = ir.VoidType()
_GLOBAL, _SHARED = 1, 3  # address spaces
_EVERY_LANE = INT32(-1)
_NUMBA_TYPES = {INT64: types.int64, DOUBLE: types.float64, BIT: types.boolean, VOID: types.none}

DEFINITIONS = ir.Module()
_SCRATCH = ir.GlobalVariable(DEFINITIONS, ir.ArrayType(INT8, 0), "scratch", _SHARED)
_SCRATCH.align = 16


class Instruction:
    """A function of `DEFINITIONS`: `emit` calls it from LLVM's builder, `jitted` from Python."""

    def __init__(self, result: Any, arguments: tuple[Any, ...], body: Callable[..., Any]) -> None:
        self.kind = ir.FunctionType(result, arguments)
        self.name = DEFINITIONS.get_unique_name("gpulsq_instruction")
        function = ir.Function(DEFINITIONS, self.kind, self.name)
        builder = ir.IRBuilder(function.append_basic_block())
        value = body(builder, *function.args)
        builder.ret_void() if result == VOID else builder.ret(value)
        binding.add_symbol(self.name, 1)  # Numba links what it compiles, though nothing runs it

    def emit(self, builder: Any, *values: Any) -> Any:
        return _call(builder, self.name, self.kind.return_type, *values)

    def jitted(self) -> Any:
        kinds = [_NUMBA_TYPES[kind] for kind in self.kind.args]
        signature = _NUMBA_TYPES[self.kind.return_type](*kinds)

        def build(context: Any, builder: Any, call: Any, values: Any) -> Any:
            found = self.emit(builder, *values)
            return context.get_dummy_value() if found.type == VOID else found

        by_arity = (
            lambda typing: (signature, build),
            lambda typing, one: (signature, build),
            lambda typing, one, two: (signature, build),
        )
        return built_in(by_arity[len(kinds)])


def _instruction(result: Any, *arguments: Any) -> Callable[[Any], Any]:
    return lambda body: Instruction(result, arguments, body).jitted()


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    kind = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)


def _register(builder: Any, name: str) -> Any:
    return builder.zext(_call(builder, f"llvm.nvvm.read.ptx.sreg.{name}", INT32), INT64)


# Which thread this is.


def _team_bits(builder: Any) -> Any:
    # Seeing a small power of two, the compiler turns a loop's division by its step into a shift.
    return builder.and_(builder.cttz(_register(builder, "ntid.x"), BIT(1)), INT64(7))


LANE = Instruction(INT64, (), lambda builder: builder.and_(_register(builder, "tid.x"), INT64(31)))
TEAM_LANES = Instruction(INT64, (), lambda builder: builder.shl(INT64(1), _team_bits(builder)))
lane, team_lanes = LANE.jitted(), TEAM_LANES.jitted()
team_bits = _instruction(INT64)(_team_bits)
team = _instruction(INT64)(lambda builder: builder.and_(_register(builder, "tid.y"), INT64(31)))
block = _instruction(INT64)(lambda builder: _register(builder, "ctaid.x"))
blocks = _instruction(INT64)(lambda builder: _register(builder, "nctaid.x"))


@jitted
def teams() -> int:
    return WARP >> team_bits()


@jitted
def thread() -> int:
    """Its number in the warp."""
    return (team() << team_bits()) + lane()


# Lanes working together.

BARRIER = Instruction(
    VOID, (), lambda builder: _call(builder, "llvm.nvvm.bar.warp.sync", VOID, _EVERY_LANE)
)


def _exchange_word(builder: Any, word: Any, span: Any) -> Any:
    arguments = (_EVERY_LANE, word, builder.trunc(span, INT32), INT32(WARP - 1))
    return _call(builder, "llvm.nvvm.shfl.sync.bfly.i32", INT32, *arguments)


def _exchange(builder: Any, value: Any, span: Any) -> Any:
    """The value of the thread whose number differs from this one's in the bits of `span`."""
    bits = builder.bitcast(value, INT64)
    low, high = (
        builder.zext(_exchange_word(builder, builder.trunc(half, INT32), span), INT64)
        for half in (bits, builder.lshr(bits, INT64(32)))
    )
    return builder.bitcast(builder.or_(low, builder.shl(high, INT64(32))), value.type)


def _any_thread(builder: Any, condition: Any) -> Any:
    word = builder.zext(condition, INT32)
    for bit in range(WARP.bit_length() - 1):
        word = builder.or_(word, _exchange_word(builder, word, INT64(1 << bit)))
    return builder.icmp_unsigned("!=", word, INT32(0))


EXCHANGE = Instruction(DOUBLE, (DOUBLE, INT64), _exchange)
ANY_THREAD = Instruction(BIT, (BIT,), _any_thread)
any_thread = ANY_THREAD.jitted()
exchange_integer = _instruction(INT64, INT64, INT64)(_exchange)


@jitted
def value_of_team(value: int, other: int) -> int:
    return exchange_integer(value, (team() ^ other) << team_bits())


@jitted
def largest_of_teams(value: int) -> int:
    """Of a number that a team's lanes agree on."""
    span = team_lanes()
    while span < WARP:
        value, span = max(value, exchange_integer(value, span)), 2 * span
    return value


# Shared memory, by the byte from its start.


def _shared(builder: Any, place: Any, held: Any) -> Any:
    start = builder.bitcast(_SCRATCH, INT8.as_pointer(_SHARED))
    pointer = builder.gep(start, [builder.trunc(place, INT32)], inbounds=True)
    return builder.bitcast(pointer, held.as_pointer(_SHARED))


def _write_shared_if(builder: Any, condition: Any, place: Any, value: Any) -> None:
    # LLVM would branch around the store.
    address = builder.ptrtoint(_shared(builder, place, DOUBLE), INT32)
    kind = ir.FunctionType(VOID, [BIT, INT32, DOUBLE])
    text, constraints = "@$0 st.shared.f64 [$1], $2;", "b,r,d,~{memory}"
    builder.asm(kind, text, constraints, [condition, address, value], side_effect=True)


def _read_shared(held: Any) -> Callable[..., Any]:
    return lambda builder, place: builder.load(_shared(builder, place, held))


def _write_shared(builder: Any, place: Any, value: Any) -> None:
    builder.store(value, _shared(builder, place, value.type))


READ_SHARED = Instruction(DOUBLE, (INT64,), _read_shared(DOUBLE))
WRITE_SHARED = Instruction(VOID, (INT64, DOUBLE), _write_shared)
WRITE_SHARED_IF = Instruction(VOID, (BIT, INT64, DOUBLE), _write_shared_if)
read_shared_integer = _instruction(INT64, INT64)(_read_shared(INT64))
write_shared_integer = _instruction(VOID, INT64, INT64)(_write_shared)
read_shared_single = _instruction(DOUBLE, INT64)(
    lambda builder, place: builder.fpext(_read_shared(FLOAT)(builder, place), DOUBLE)
)


# Global memory, by address.


def _global(builder: Any, address: Any, held: Any) -> Any:
    return builder.inttoptr(address, held.as_pointer(_GLOBAL))


def _reader(held: Any, result: Any, widen: str) -> Any:
    """`widen` and `narrow` are LLVM's conversions, which leave a value of their own type alone."""

    def read(builder: Any, address: Any) -> Any:
        return getattr(builder, widen)(builder.load(_global(builder, address, held)), result)

    return _instruction(result, INT64)(read)


def _writer(held: Any, given: Any, narrow: str) -> Any:
    def write(builder: Any, address: Any, value: Any) -> None:
        builder.store(getattr(builder, narrow)(value, held), _global(builder, address, held))

    return _instruction(VOID, INT64, given)(write)


read_double, write_double = _reader(DOUBLE, DOUBLE, "fpext"), _writer(DOUBLE, DOUBLE, "fptrunc")
read_single, write_single = _reader(FLOAT, DOUBLE, "fpext"), _writer(FLOAT, DOUBLE, "fptrunc")
read_integer, write_integer = _reader(INT64, INT64, "sext"), _writer(INT64, INT64, "trunc")
read_byte, write_byte = _reader(INT8, INT64, "sext"), _writer(INT8, INT64, "trunc")


@_instruction(VOID, INT64, INT64)
def add_atomically(builder: Any, address: Any, value: Any) -> None:
    builder.atomic_rmw("add", _global(builder, address, INT64), value, "monotonic")


def _copier(size: int) -> Any:
    """Starts a copy from global to shared memory, which needs no register and does not wait."""

    def copy(builder: Any, place: Any, address: Any) -> None:
        pointers = _shared(builder, place, INT8), _global(builder, address, INT8)
        _call(builder, f"llvm.nvvm.cp.async.ca.shared.global.{size}", VOID, *pointers)

    return _instruction(VOID, INT64, INT64)(copy)


copy_double, copy_single = _copier(8), _copier(4)
await_own_copies = _instruction(VOID)(
    lambda builder: _call(builder, "llvm.nvvm.cp.async.wait.all", VOID)
)


# Arithmetic that Python spells in a slower way, or not at all.


@_instruction(INT64, INT64, INT64)
def quotient(builder: Any, dividend: Any, divisor: Any) -> Any:
    """Of numbers below 2^32."""
    narrow = (builder.trunc(number, INT32) for number in (dividend, divisor))
    return builder.zext(builder.udiv(*narrow), INT64)


bits_of = _instruction(INT64, DOUBLE)(lambda builder, value: builder.bitcast(value, INT64))
from_bits = _instruction(DOUBLE, INT64)(lambda builder, bits: builder.bitcast(bits, DOUBLE))
bits_in = _instruction(INT64, INT64)(lambda builder, power: builder.cttz(power, BIT(1)))
