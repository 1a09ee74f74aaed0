"""Turns one entry of a PTX module, with the functions that it calls, into a file of C.

Registers become C variables. Every other variable gets a fixed address in the window of its state
space (see native/kernel.h). So a recursive call shares its caller's local memory, which the few in
CuPy's special functions can bear.
"""

import re
from collections import ChainMap

from tests.emulator import instructions, ptx
from tests.emulator.operands import Operation, c_name, integer

VECTOR_ALIGNMENT = 16


class Window:
    """Lays out the variables of one state space."""

    def __init__(self, start: str) -> None:
        self.start, self.size = start, 0

    def reserve(self, size: int, alignment: int) -> int:
        offset = self.size + -self.size % alignment
        self.size = offset + size
        return offset

    def place(self, variable: ptx.Variable) -> str:
        """Reserves room for `variable`, and gives its address in C."""
        return f"({self.start} + {self.reserve(variable.size, variable.alignment)})"


class Translation:
    """The state of the translation of one kernel."""

    def __init__(self, module: ptx.Module, entry: ptx.Function) -> None:
        self.module = module
        self.shared, self.local = Window("SHARED_START"), Window("LOCAL_START")
        self.constant = Window("CONSTANT_START")
        self.parameter_offsets = {
            parameter.name: self.constant.reserve(parameter.size, parameter.alignment)
            for parameter in entry.parameters
        }
        self._tables: list[str] = []  # initialisers of constant memory
        self._module_addresses: dict[str, str] = {}
        self._signatures: dict[str, dict[str, str]] = {}
        self._definitions: list[str] = []
        parameters = {
            name: f"(CONSTANT_START + {offset})" for name, offset in self.parameter_offsets.items()
        }
        self._define(entry, parameters)

    def module_address(self, name: str) -> str:
        """The address of a variable of the module. Only those that are used take room."""
        if name not in self._module_addresses:
            if name not in self.module.variables:
                raise NotImplementedError(f"the name {name}")
            self._module_addresses[name] = self._place(self.module.variables[name])
        return self._module_addresses[name]

    def signature(self, name: str) -> dict[str, str]:
        """The addresses of a called function's results and parameters. Translates the function."""
        if name not in self._signatures:
            function = self.module.functions[name]
            passed = (*function.results, *function.parameters)
            self._signatures[name] = {variable.name: self._place(variable) for variable in passed}
            self._define(function, self._signatures[name])
        return self._signatures[name]

    def _place(self, variable: ptx.Variable) -> str:
        if variable.space == "shared":
            return "DYNAMIC_SHARED" if variable.count is None else self.shared.place(variable)
        if variable.space in ("local", "param"):
            return self.local.place(variable)
        offset, bits = (
            self.constant.reserve(variable.size, variable.alignment),
            ptx.width(variable.type),
        )
        values = (integer(value) % 2**bits for value in variable.initial)
        if content := b"".join(value.to_bytes(bits // 8, "little") for value in values):
            self._tables.append(f"[{offset}] = {', '.join(map(str, content))},")
        return f"(CONSTANT_START + {offset})"

    def _define(self, function: ptx.Function, parameters: dict[str, str]) -> None:
        # Each name in scope, with its address, or with None for a register.
        scope: ChainMap[str, str | None] = ChainMap(dict(parameters))
        used = set(re.findall(r"%\w+", function.body))
        lines = [f"static void {c_name(function.name)}(void) {{"]
        for statement in function.statements():
            match statement:
                case ptx.Instruction():
                    lines.append(instructions.to_c(Operation(statement, scope, self)))
                case ptx.Label(name):
                    lines.append(f"{c_name(name)}:;")
                case ptx.Brace(text):
                    scope = scope.new_child() if text == "{" else scope.parents
                    lines.append(text)
                case ptx.Variable():
                    scope[statement.name] = self._place(statement)
                case ptx.Registers(type_, names):
                    names = [name for name in names if name in used or name[0] != "%"]
                    scope.update(dict.fromkeys(names))
                    if names:
                        lines.append(f"u{ptx.width(type_)} {', '.join(map(c_name, names))};")
        self._definitions.append("\n".join([*lines, "}"]))

    def source(self, entry: ptx.Function) -> str:
        if "DYNAMIC_SHARED" in self._module_addresses.values():
            self.shared.reserve(0, VECTOR_ALIGNMENT)
        parameters = "".join(
            f"{{{self.parameter_offsets[parameter.name]}, {parameter.size}}}, "
            for parameter in entry.parameters
        )
        tables, local_size = "".join(self._tables), self.local.reserve(0, VECTOR_ALIGNMENT)
        prototypes = [f"static void {c_name(name)}(void);" for name in self._signatures]
        definitions = "\n\n".join([*prototypes, *self._definitions])
        return f"""#include "kernel.h"
#define DYNAMIC_SHARED (SHARED_START + {self.shared.size})
static u8 constants[{self.constant.size}] __attribute__((aligned(16))) = {{{tables}}};
static const struct parameter parameters[] = {{{parameters}}};
static u8 carry;

{definitions}

const struct kernel kernel = {{
    {c_name(entry.name)}, constants, {self.constant.size}, {local_size},
    {self.shared.size}, {len(entry.parameters)}, parameters
}};
"""


def to_c(module: ptx.Module, name: str) -> str:
    entry = module.functions[name]
    return Translation(module, entry).source(entry)
