"""The C for PTX's arithmetic, logic, comparisons and conversions."""

from collections.abc import Callable

from tests.emulator import ptx
from tests.emulator.operands import Operation

# In these, {0}, {1}... are the sources, {n} the bits of the type, and {f} C's suffix for float32.
_FLOAT = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "fma": "__builtin_fma{f}({0}, {1}, {2})",
    "mad": "__builtin_fma{f}({0}, {1}, {2})",
    "neg": "-{0}",
    "abs": "__builtin_fabs{f}({0})",
    "min": "__builtin_fmin{f}({0}, {1})",
    "max": "__builtin_fmax{f}({0}, {1})",
    "copysign": "__builtin_copysign{f}({1}, {0})",
    "sqrt": "__builtin_sqrt{f}({0})",
    "rcp": "1 / {0}",
    "rsqrt": "1 / __builtin_sqrt({0})",
    "ex2": "__builtin_exp2({0})",
    "lg2": "__builtin_log2({0})",
    "sin": "__builtin_sin({0})",
    "cos": "__builtin_cos({0})",
    "tanh": "__builtin_tanh({0})",
}
_INTEGER = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    # The CPU traps on a zero divisor, and on the most negative number over -1. A card does not.
    "div": "{1} == 0 ? -1 : {signed} && {1} == -1 ? -{0} : {0} / {1}",
    "rem": "{1} == 0 ? -1 : {signed} && {1} == -1 ? 0 : {0} % {1}",
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} > {1} ? {0} : {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "cnot": "!{0}",
    "popc": "__builtin_popcountl({0})",
    "clz": "{0} ? __builtin_clzl({0}) - (64 - {n}) : {n}",
    "brev": "ptx_reverse_bits({0}, {n})",
    "bfe": "ptx_extract_bits({0}, {1}, {2}, {n}, {signed})",
    "bfi": "ptx_insert_bits({0}, {1}, {2}, {3})",
    "prmt": "ptx_permute_bytes({0}, {1}, {2})",
}
_RELATIONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_RELATIONS |= {"lo": "<", "ls": "<=", "hi": ">", "hs": ">="}
_CONNECTIVES = {"and": "&", "or": "|", "xor": "^"}
_WHOLE_NUMBERS = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
_CLASSES = {
    "finite": "!!__builtin_isfinite({0})",
    "infinite": "!!__builtin_isinf({0})",
    "number": "!__builtin_isnan({0})",
    "notanumber": "!!__builtin_isnan({0})",
}


def _saturated(op: Operation, number: str) -> str:
    return f"__builtin_fmin(__builtin_fmax({number}, 0), 1)" if op.has("sat") else number


def formula(op: Operation) -> str:
    if op.is_float:
        return _float_formula(op)
    if op.has("cc") or op.opcode in ("addc", "subc", "madc"):
        return _with_carry(op)
    if op.opcode in ("mul", "mad"):
        return _integer_product(op)
    if not op.types or op.which("sat", "relu") or (op.opcode == "prmt" and len(op.modifiers) > 1):
        raise NotImplementedError("this form")
    return op.assign(
        _INTEGER[op.opcode].format(*op.sources(), n=op.width, signed=int(op.is_signed))
    )


def _float_formula(op: Operation) -> str:
    sources = op.sources()
    number = _FLOAT[op.opcode].format(*sources, f="f" if op.width == 32 else "")
    if op.has("NaN"):
        number = f'__builtin_isunordered({sources[0]}, {sources[1]}) ? __builtin_nan("") : {number}'
    code = op.assign(_saturated(op, number))
    if op.width == 64 and op.has("ftz"):  # these approximations give only the upper word
        code += f" {op.bits(0)} &= ~0xfffffffful;"
    return code


def _half_of_product(op: Operation) -> str:
    a, b = op.value(1), op.value(2)
    if op.has("hi"):
        return f"({'s' if op.is_signed else 'u'}128){a} * {b} >> {op.width}"
    return f"(u64){a} * (u64){b}"


def _integer_product(op: Operation) -> str:
    type_ = f"{op.type[0]}{2 * op.width}" if op.has("wide") else op.type
    addend = f" + {op.value(3, type_)}" if op.opcode == "mad" else ""
    return op.assign(f"({_half_of_product(op)}){addend}", type_)


def _with_carry(op: Operation) -> str:
    unsigned, sign = f"u{op.width}", "-" if op.opcode.startswith("sub") else "+"
    first = _half_of_product(op) if op.opcode.startswith("mad") else op.bits(1)
    total = f"(u128)({unsigned})({first}) {sign} {op.value(-1, unsigned)}"
    if op.opcode.endswith("c"):
        total += f" {sign} carry"
    carry_out = f"carry = total >> {op.width} & 1;" if op.has("cc") else ""
    return f"{{ u128 total = {total}; {op.assign('total')} {carry_out} }}"


def shift(op: Operation) -> str:
    """Unlike C's, PTX's shifts are defined for any distance."""
    x, distance = op.value(1), op.value(2, "u32")
    shifted = f"(u64){x} << {distance}" if op.opcode == "shl" else f"{x} >> {distance}"
    emptied = f"{x} >> {op.width - 1}" if op.is_signed else "0"
    return op.assign(f"{distance} < {op.width} ? {shifted} : {emptied}")


def funnel_shift(op: Operation) -> str:
    low, high, distance = op.sources()
    distance = f"({distance} & 31)" if op.has("wrap") else f"({distance} > 32 ? 32 : {distance})"
    both = f"((u64){high} << 32 | {low})"
    return op.assign(f"{both} << {distance} >> 32" if op.has("l") else f"{both} >> {distance}")


def find_leading_bit(op: Operation) -> str:
    x = op.value(1)
    x = f"({x} < 0 ? ~{x} : {x})"
    position = f"63 - __builtin_clzl({x})"
    found = f"{op.width - 1} - ({position})" if op.has("shiftamt") else position
    return op.assign(f"{x} ? {found} : -1", "u32")


def _comparison(op: Operation) -> str:
    relation, a, b = op.modifiers[0], op.value(1), op.value(2)
    unordered = f"__builtin_isunordered({a}, {b})"
    if relation in ("nan", "num"):
        return unordered if relation == "nan" else f"!{unordered}"
    if op.is_float and relation == "ne":
        return f"__builtin_islessgreater({a}, {b})"
    holds = f"({a} {_RELATIONS[relation[:2]]} {b})"
    return f"({holds} | {unordered})" if relation[2:] == "u" else holds


def set_predicate(op: Operation) -> str:
    """`setp`. After a bar, a second target gets the opposite comparison."""
    connective = op.which(*_CONNECTIVES)
    rest = f" {_CONNECTIVES[connective]} {op.bits(3)}" if connective else ""
    target, _, opposite = (part.strip() for part in op.operands[0].partition("|"))
    if not opposite:
        return op.assign(_comparison(op) + rest, "pred", target)
    return (
        f"{{ u8 yes = {_comparison(op)}{rest}, no = !{_comparison(op)}{rest}; "
        f"{op.assign('yes', 'pred', target)} {op.assign('no', 'pred', opposite)} }}"
    )


def convert(op: Operation) -> str:
    if len(op.types) != 2 or len(op.operands) != 2:
        raise NotImplementedError("this conversion")
    target, source = op.types
    number = op.value(1, source)
    if rounding := op.which(*_WHOLE_NUMBERS):
        number = f"__builtin_{_WHOLE_NUMBERS[rounding]}({number})"
    if target[0] == "f":
        return op.assign(f"({target}){_saturated(op, number)}", target)
    if source[0] == "f" or op.has("sat"):
        number = f"ptx_float_to_integer({number}, {ptx.width(target)}, {int(target[0] == 's')})"
    return op.assign(number, target)


TRANSLATORS: dict[str, Callable[[Operation], str]] = {
    **dict.fromkeys([*_FLOAT, *_INTEGER, "addc", "subc", "madc"], formula),
    "shl": shift,
    "shr": shift,
    "shf": funnel_shift,
    "bfind": find_leading_bit,
    "setp": set_predicate,
    "selp": lambda op: op.assign(f"{op.bits(3)} ? {op.bits(1)} : {op.bits(2)}", f"u{op.width}"),
    "testp": lambda op: op.assign(_CLASSES[op.modifiers[0]].format(op.value(1)), "pred"),
    "cvt": convert,
}
