"""Compiles the kernels for the level in `lanes`, to the object file that is its one argument."""

import importlib
import sys
from pathlib import Path

import numba
from llvmlite import binding

from gpulsq.backend.kernels import lanes, library

# Numba's own wrapper would report errors through its runtime. Ours takes the result alone.
_WRAPPER = """
declare i32 @"{inner}"(ptr, ptr, i64)
define i64 @{name}(i64 %arguments) {{
  %result = alloca i64
  %error = alloca ptr
  store i64 -1, ptr %result
  call i32 @"{inner}"(ptr %result, ptr %error, i64 %arguments)
  %found = load i64, ptr %result
  ret i64 %found
}}
"""


def machine_code() -> bytes:
    """It defines the symbols in `library.NAMES`, and needs only the C library."""
    module = binding.parse_assembly("")
    for name, home in library.NAMES.items():
        source = getattr(importlib.import_module(f"gpulsq.backend.kernels.{home}"), name)
        function = numba.cfunc("int64(int64)", error_model="numpy")(source)
        inner = function.native_name.removeprefix("cfunc.")
        module.link_in(binding.parse_assembly(_WRAPPER.format(name=name, inner=inner)))
        module.link_in(binding.parse_assembly(function.inspect_llvm()))
    for each in (*module.functions, *module.global_variables):
        if not each.is_declaration and each.name not in library.NAMES:
            each.linkage = "internal"
    machine = library.machine(lanes.LEVEL)
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_unrolling = False  # the loops are short, and their bodies are vectors already
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


if __name__ == "__main__":
    library.write_whole(Path(sys.argv[1]), machine_code())
