"""Reads the text of a PTX module into functions, variables and instructions."""

import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

_NAME = r"[\w$%]+"
_TYPE = re.compile(r"[bsuf](8|16|32|64)|pred")
_IGNORED = re.compile(r"//.*|^[ \t]*\.(?:version|target|address_size|file|loc)\b.*", re.M)
_FUNCTION = re.compile(
    rf"\.(?:entry|func)\s*(?:\((?P<results>[^)]*)\))?\s*(?P<name>{_NAME})"
    r"\s*(?:\((?P<parameters>[^)]*)\))?[^{;]*\{"
)
_STATEMENT = re.compile(rf"\s*(?:(?P<brace>[{{}}])|(?P<label>{_NAME}):(?!:)|(?P<text>[^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"(?:\{[^}]*\}|\([^)]*\)|[^,])+")


def width(type_: str) -> int:
    """The bits of a type such as "f64". A predicate takes a byte."""
    return 8 if type_ == "pred" else int(type_[1:])


def elements(operand: str) -> list[str]:
    """The parts of a vector "{a, b}" or a list "(a, b)". A scalar is a vector of one."""
    return [part.strip() for part in operand.strip("{}() \t\n").split(",") if part.strip()]


@dataclass(frozen=True)
class Variable:
    """A declaration in any state space but the registers'."""

    space: str
    name: str
    type: str
    count: int | None  # None for `name[]`, which is dynamic shared memory
    alignment: int
    initial: list[str]

    @property
    def size(self) -> int:
        return (self.count or 0) * width(self.type) // 8

    @classmethod
    def parse(cls, text: str) -> "Variable":
        declaration, _, initial = text.partition("=")
        space = re.search(r"\.(global|const|shared|local|param)\b", declaration)[1]
        type_ = re.search(r"\.([bsuf]\d+)\b", declaration)[1]
        name, length = re.search(rf"({_NAME})\s*(?:\[(\d*)\])?\s*$", declaration).groups()
        count = 1 if length is None else int(length) if length else None
        # After `.ptr`, an alignment is that of what the parameter points to.
        stated = re.search(r"\.align\s+(\d+)", declaration.partition(".ptr")[0])
        alignment = int(stated[1]) if stated else width(type_) // 8
        return cls(space, name, type_, count, alignment, elements(initial))


@dataclass(frozen=True)
class Registers:
    type: str
    names: list[str]

    @classmethod
    def parse(cls, text: str) -> "Registers":
        type_, listed = re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*)", text, re.S).groups()
        names = []
        for item in elements(listed):
            stem, _, count = item.rstrip(">").partition("<")
            names += [f"{stem}{i}" for i in range(int(count))] if count else [stem]
        return cls(type_, names)


@dataclass(frozen=True)
class Label:
    name: str


@dataclass(frozen=True)
class Brace:
    """The start or the end of a scope."""

    text: str


@dataclass(frozen=True)
class Instruction:
    """Such as `@%p1 ld.global.f64 %fd1, [%rd2+8]`: a guard, an opcode, modifiers and operands."""

    line: int
    guard: str | None
    opcode: str
    modifiers: tuple[str, ...]
    types: tuple[str, ...]  # those of the modifiers that are types
    operands: list[str]

    @classmethod
    def parse(cls, text: str, line: int) -> "Instruction":
        guard, mnemonic, operands = _INSTRUCTION.fullmatch(text).groups()
        operands = [operand.strip() for operand in _OPERAND.findall(operands)]
        return cls(line, guard, *_split_mnemonic(mnemonic), operands)


@functools.cache
def _split_mnemonic(mnemonic: str) -> tuple[str, tuple[str, ...], tuple[str, ...]]:
    opcode, *modifiers = (part.partition("::")[0] for part in mnemonic.split("."))
    return opcode, tuple(modifiers), tuple(filter(_TYPE.fullmatch, modifiers))


@dataclass(frozen=True)
class Function:
    name: str
    results: list[Variable]
    parameters: list[Variable]
    body: str
    first_line: int

    def statements(self) -> Iterator[Variable | Registers | Label | Brace | Instruction]:
        line, counted = self.first_line, 0
        for match in _STATEMENT.finditer(self.body):
            start, text = match.start(match.lastgroup), match["text"]
            line, counted = line + self.body.count("\n", counted, start), start
            if match["brace"]:
                yield Brace(match["brace"])
            elif match["label"]:
                yield Label(match["label"])
            elif text.startswith(".reg"):
                yield Registers.parse(text)
            elif text.startswith((".local", ".shared", ".param")):
                yield Variable.parse(text)
            elif text and not text.startswith(".pragma"):
                yield Instruction.parse(text, line)


@dataclass(frozen=True)
class Module:
    functions: dict[str, Function]
    variables: dict[str, Variable]

    @classmethod
    def parse(cls, text: str) -> "Module":
        """Finds the functions, but reads a body only when its statements are asked for."""
        text = _IGNORED.sub("", text)
        functions, outside, position = {}, [], 0
        while header := _FUNCTION.search(text, position):
            outside += text[position : header.start()].split(";")[:-1]
            end = _closing_brace(text, header.end())
            results, parameters = (
                [Variable.parse(item) for item in elements(header[group] or "")]
                for group in ("results", "parameters")
            )
            body, line = text[header.end() : end], text.count("\n", 0, header.end()) + 1
            functions[header["name"]] = Function(header["name"], results, parameters, body, line)
            position = end + 1
        outside += text[position:].split(";")[:-1]
        variables = [
            Variable.parse(item)
            for item in outside
            if re.search(r"\.(global|const|shared)\s", item) and "(" not in item.partition("=")[0]
        ]
        return cls(functions, {variable.name: variable for variable in variables})


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    raise ValueError("a function of the PTX does not end")
