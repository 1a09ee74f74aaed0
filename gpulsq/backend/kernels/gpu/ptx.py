"""Compiles the GPU's kernels to the PTX file that is its one argument.

Numba turns the Python into LLVM's language, and llvmlite's NVPTX target does the rest. No part of
CUDA is needed. The driver turns PTX into machine code for whichever card loads it.
"""

import importlib
import re
import sys
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba import types

from gpulsq.backend.kernels import lanes, library
from gpulsq.backend.kernels.gpu import instructions, jobs

OLDEST_CARD, PTX_VERSION = "sm_80", "+ptx70"  # the first that copies to shared memory by itself
_LLVM_OPTIONS = (
    "-nvptx-short-ptr",  # shared memory by 32-bit addresses
    # Moving work out of loops takes registers. The driver does it too, and knows how many are left.
    *("-opt-disable=licm", "-disable-machine-licm", "-disable-lsr"),
)
_SCALARS = {
    int: (types.int64, "i64"),
    float: (types.float64, "double"),
    bool: (types.boolean, "i8"),
}

# A job arrives as 64-bit words, and Numba's function takes its fields one by one.
_ENTRY = """
declare i32 @"{inner}"(ptr, ptr, {kinds})
define ptx_kernel void @{name}(ptr byval([{words} x i64]) align 8 %job) #0 {{
  %result = alloca ptr
  %error = alloca ptr
  {loads}
  call i32 @"{inner}"(ptr %result, ptr %error, {arguments})
  ret void
}}
attributes #0 = {{ convergent "nvvm.maxntid"="{warp}" "nvvm.minctasm"="{resident}" }}
"""
_LOAD = (
    "%at{n} = getelementptr i64, ptr %job, i32 {n}\n  %field{n} = load {kind}, ptr %at{n}, align 8"
)


def _numba_type(kind: Any) -> Any:
    if kind in _SCALARS:
        return _SCALARS[kind][0]
    return types.BaseTuple.from_types([*map(_numba_type, kind.__annotations__.values())], kind)


def _kernel_modules(job: Any, path: str) -> list[Any]:
    home, name = path.split(".")
    source = getattr(importlib.import_module(f"{__package__}.{home}"), name)
    signature = (_numba_type(job),)
    function: Any = numba.njit(signature, **lanes.OPTIONS | {"no_cpython_wrapper": True})(source)
    kinds = [_SCALARS[kind][1] for kind in jobs.field_types(job)]
    entry = _ENTRY.format(
        name=name,
        inner=function.overloads[signature].fndesc.mangled_name,
        words=len(kinds),
        kinds=", ".join(kinds),
        loads="\n  ".join(_LOAD.format(n=n, kind=kind) for n, kind in enumerate(kinds)),
        arguments=", ".join(f"{kind} %field{n}" for n, kind in enumerate(kinds)),
        warp=jobs.WARP,
        resident=jobs.RESIDENT_WARPS,
    )
    # Numba leaves these two to the C library.
    return [entry, re.sub(r"@(sqrt|floor)\(", r"@llvm.\1.f64(", function.inspect_llvm(signature))]


def ptx() -> str:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    for option in _LLVM_OPTIONS:  # before Numba's first pass, which is when LLVM reads some
        binding.set_option("", option)
    texts = [text for job, path in jobs.KERNELS.items() for text in _kernel_modules(job, path)]
    target = binding.Target.from_triple("nvptx64-nvidia-cuda")
    machine = target.create_target_machine(cpu=OLDEST_CARD, features=PTX_VERSION, opt=3)
    module = binding.parse_assembly("")
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for text in (*texts, str(instructions.DEFINITIONS)):
        module.link_in(binding.parse_assembly(re.sub(r"(?m)^target .*", "", text)))
    names = {path.split(".")[1] for path in jobs.KERNELS.values()}
    for each in (*module.functions, *module.global_variables):
        if not each.is_declaration and each.name not in names:
            each.linkage = "internal"
            if each.is_function:
                each.add_function_attribute("alwaysinline")
                each.add_function_attribute("convergent")
    options = binding.create_pipeline_tuning_options(speed_level=3)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = binding.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_assembly(module)


if __name__ == "__main__":
    library.write_whole(Path(sys.argv[1]), ptx().encode())
