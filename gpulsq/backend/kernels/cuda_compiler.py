"""Compiling `cuda_thread` with numba-cuda-mlir. It shares no registry with the CPU's Numba."""

import functools
import inspect
import re
from typing import Any, NamedTuple

from numba_cuda_mlir import cuda, extending, types

from gpulsq import thresholds
from gpulsq.backend.kernels import cuda_thread, per_problem
from gpulsq.backend.protocol import Limits

for _module in (cuda_thread, per_problem, thresholds):
    for _function in vars(_module).values():
        if inspect.isfunction(_function) and _function.__module__ == _module.__name__:
            extending.register_jitable(typing_registry=extending.typing_registry)(_function)

_TYPES: dict[Any, Any] = {bool: types.boolean, int: types.int64, float: types.float64}
_TYPES[cuda_thread.Pointer] = types.CPointer(types.float64)
_TYPES[Limits] = types.BaseTuple.from_types(
    [_TYPES[kind] for kind in Limits.__annotations__.values()], Limits
)


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    name: str


@functools.cache
def compile_kernel(columns: int, targets: int, capability: str) -> Compiled:
    """The kernel for a card of compute `capability`, such as "90".

    It takes only pointers and numbers, `Limits` field by field, so that CuPy can launch it.
    """
    function = cuda_thread.specialized(cuda, columns, targets)
    kinds = [_TYPES[each.annotation] for each in inspect.signature(function).parameters.values()]
    function.__annotations__ = {}  # the compiler would take them for a signature of its own kind
    # No fast math: NaN is how a member is declined.
    found = cuda.jit(function, chip=f"sm_{capability}").compile(types.void(*kinds)).metadata
    (name,) = re.findall(r"\.entry\s+(\w+)", found["ptx"])
    return Compiled(bytes(found["cubin"]), found["ptx"], name)
