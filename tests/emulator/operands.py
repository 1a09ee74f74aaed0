"""The operands of a PTX instruction, as C expressions."""

import functools
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from tests.emulator import ptx

if TYPE_CHECKING:
    from tests.emulator.translate import Translation

_SPECIAL = re.compile(r"%(tid|ntid|ctaid|nctaid|laneid|warpid|dynamic_smem_size)(?:\.([xyz]))?")
_FLOAT_BITS = re.compile(r"0[fd]([0-9a-f]{8,16})", re.I)


@functools.cache
def c_name(name: str) -> str:
    return "_" + name.replace("%", "reg_").replace("$", "S")


def integer(literal: str) -> int:
    """The value of a literal. A float's is its bits."""
    bits = _FLOAT_BITS.fullmatch(literal)
    return int(bits[1], 16) if bits else int(literal.rstrip("U"), 0)


def c_type(type_: str) -> str:
    return "u8" if type_ == "pred" else type_.replace("b", "u")


class Operation:
    """An instruction in its scope. Operands are given as text, or by their position."""

    def __init__(
        self, instruction: ptx.Instruction, scope: Mapping[str, str | None], kernel: "Translation"
    ) -> None:
        self.scope, self.kernel = scope, kernel
        self.line, self.guard = instruction.line, instruction.guard
        self.opcode, self.modifiers = instruction.opcode, instruction.modifiers
        self.types, self.operands = instruction.types, instruction.operands
        self.type = self.types[-1] if self.types else "b32"
        self.width = ptx.width(self.type)
        self.is_float, self.is_signed = self.type[0] == "f", self.type[0] == "s"

    def has(self, modifier: str) -> bool:
        return modifier in self.modifiers

    def which(self, *modifiers: str) -> str | None:
        """The one of `modifiers` that the instruction has."""
        return next((modifier for modifier in self.modifiers if modifier in modifiers), None)

    def is_register(self, operand: str) -> bool:
        return self.scope.get(operand, "") is None

    def bits(self, operand: int | str) -> str:
        """An operand as an unsigned integer: a register, a literal, or a variable's address."""
        text = self.operands[operand] if isinstance(operand, int) else operand
        if text in self.scope:
            return self.scope[text] or c_name(text)
        if text[0] == "!":
            return f"!{self.bits(text[1:])}"
        if text[0] in "-0123456789":
            return f"{integer(text) % 2**64:#x}ul"
        if special := _SPECIAL.fullmatch(text):
            return f"ptx_special({special[1].upper()}, {'xyz'.index(special[2] or 'x')})"
        return "32" if text == "WARP_SZ" else self.kernel.module_address(text)

    def value(self, operand: int | str, type_: str | None = None) -> str:
        """An operand as a value of `type_`, which is the instruction's own by default."""
        text = self.operands[operand] if isinstance(operand, int) else operand
        type_, bits = type_ or self.type, self.bits(text)
        if type_[0] != "f":
            return f"({c_type(type_)}){bits}"
        number = f"AS({type_}, {bits})" if self.is_register(text) else f"FROM_BITS({type_}, {bits})"
        return self._flushed(number, type_)

    def sources(self) -> list[str]:
        """The values of all operands but the first."""
        return [self.value(operand) for operand in self.operands[1:]]

    def address(self, position: int) -> str:
        base, _, offset = self.operands[position].strip("[] ").partition("+")
        return f"{self.bits(base.strip())} + {offset or 0}"

    def assign(self, expression: str, type_: str | None = None, to: str | None = None) -> str:
        """A statement that puts a value of `type_` in a register: by default, the first operand."""
        type_, to = type_ or self.type, to or self.operands[0]
        if to == "_":
            return f"(void)({expression});"
        if type_[0] == "f":
            return f"AS({type_}, {self.bits(to)}) = {self._flushed(expression, type_)};"
        if type_ == "pred":
            return f"{self.bits(to)} = ({expression}) & 1;"
        return f"{self.bits(to)} = ({c_type(type_)})({expression});"

    def _flushed(self, number: str, type_: str) -> str:
        return f"ptx_flush_denormal({number})" if type_ == "f32" and self.has("ftz") else number
