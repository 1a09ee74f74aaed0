"""An interpreter for the PTX of a kernel whose threads never meet.

It checks what plain Python cannot: the compiler's translation, and the layout of the arguments.
Registers hold bits, and each array has an address range of its own.
"""

import math
import operator
import re
import struct
from fractions import Fraction

import numpy as np

from tests.standin.kernels import Pointer
from tests.standin.machine import StandInError

ARRAY_RANGE = 1 << 48


def _bits(number):
    return int.from_bytes(struct.pack("<d", number), "little")


def _number(bits, kind):
    if kind == "f64":
        return np.float64(struct.unpack("<d", (bits % 2**64).to_bytes(8, "little"))[0])
    if kind == "pred":
        return bits & 1
    span = 1 << int(kind[1:])
    return (bits + span // 2) % span - span // 2 if kind[0] == "s" else bits % span


def _fma(a, b, c):
    plain = a * b + c
    return float(Fraction(a) * Fraction(b) + Fraction(c)) if math.isfinite(plain) else plain


def _compare(name, a, b):
    if a != a or b != b:
        return name.endswith("u") or name == "nan"
    return name == "num" or (name != "nan" and getattr(operator, name[:2])(a, b))


OPERATIONS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **dict.fromkeys(("mov", "cvt", "cvta"), operator.pos),
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "mad": lambda a, b, c: a * b + c,
    "min": min,
    "max": max,
    "selp": lambda a, b, chosen: a if chosen else b,
    "fma": _fma,
    "div": operator.truediv,
    "rcp": lambda a: 1 / a,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "copysign": lambda sign, size: np.copysign(size, sign),
}


class Program:
    def __init__(self, ptx):
        text = re.sub(r"//.*", "", ptx)
        header, body = re.search(r"\.entry[^(]*\((.*?)\).*?\{(.*?)\n\}", text, re.S).groups()
        self.parameters = re.findall(r"\.param \.\w(\d+)[^,]* (\w+)\s*(?:,|$)", header)
        self.code, self.labels = [], {}
        for line in filter(None, (line.strip("{}; \t") for line in body.splitlines())):
            if line.endswith(":"):
                self.labels[line[:-1]] = len(self.code)
            elif not line.startswith("."):
                guard, name, rest = re.match(r"(?:@(\S+)\s+)?(\S+)(.*)", line).groups()
                operands = re.findall(r"[^\s,{}]+", rest)
                if name == "mov.b64" and len(operands) == 3:
                    name = "split" if rest.lstrip()[0] == "{" else "join"
                name = name.replace("cvt.rmi.f64.f64", "floor.f64")
                self.code.append((guard, name.split("."), operands))
                known = {*OPERATIONS, "ld", "st", "setp", "bra", "ret", "split", "join"}
                if name.split(".")[0] not in known or re.search(r"\.hi|\.r.i|f32|div\.[su]", name):
                    raise NotImplementedError(f"the interpreter lacks the instruction {name}")

    def __call__(self, block, thread, block_size, arguments):
        registers = {"%ctaid.x": block, "%tid.x": thread, "%ntid.x": block_size}
        local = {}
        for i, ((size, name), value) in enumerate(zip(self.parameters, arguments, strict=True)):
            if isinstance(value, Pointer):
                value = np.int64((i + 1) * ARRAY_RANGE)
            if value.nbytes * 8 != int(size):
                raise StandInError(f"argument {i} is a {value.dtype}, for {size} bits")
            registers[name] = int.from_bytes(value.tobytes(), "little")

        def read(operand):
            if operand[0] in "-0123456789":
                return int(operand[2:], 16) if operand[1:2] == "d" else int(operand.rstrip("U"), 0)
            return registers.get(operand, 0)  # the local frame starts at 0

        def locate(space, operand):
            address = sum(map(read, operand.strip("[]").split("+"))) % 2**64
            if space == "local":
                return local, address // 8
            i = (address + ARRAY_RANGE // 2) // ARRAY_RANGE
            return arguments[i - 1], (address - i * ARRAY_RANGE) // 8

        at = 0
        while True:
            guard, (name, *options), operands = self.code[at]
            at += 1
            if guard and read(guard.lstrip("!")) & 1 == (guard[0] == "!"):
                continue
            if name == "ret":
                return
            if name == "bra":
                at = self.labels[operands[0]]
            elif name == "split":
                registers[operands[1]], registers[operands[0]] = divmod(read(operands[2]), 2**32)
            elif name == "join":
                registers[operands[0]] = read(operands[1]) % 2**32 + (read(operands[2]) << 32)
            elif name == "ld" and options[0] == "param":
                registers[operands[0]] = read(operands[1].strip("[]"))
            elif name == "ld":
                memory, index = locate(options[0], operands[-1])
                for i, target in enumerate(operands[:-1]):
                    registers[target] = _bits(memory[index + i])
            elif name == "st":
                memory, index = locate(options[0], operands[0])
                for i, source in enumerate(operands[1:]):
                    memory[index + i] = _number(read(source), "f64")
            else:
                values = [_number(read(operand), options[-1]) for operand in operands[1:]]
                if name == "setp":
                    result = int(_compare(options[0], *values))
                else:
                    result = OPERATIONS[name](*values)
                    kind = options[-2 if name == "cvt" else -1]
                    if kind == "f64":
                        result = _bits(result)
                    elif "wide" not in options:
                        result = _number(int(result), kind)
                registers[operands[0]] = result
