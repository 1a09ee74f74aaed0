"""What the kernels are compiled for: the GPU, and families of CPU. Others run the array code."""

import functools
import platform

GPU = "gpu"
# By LLVM's name for a family: the doubles that a thread holds. All have a fused multiply-add.
LANES = {"x86-64-v4": 8, "x86-64-v3": 4, "generic": 4, GPU: 1}
BUILDING_FOR = "GPULSQ_BUILDING_FOR"  # the variable by which a build tells a compiler its level

_V3 = ("avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")


def of_this_architecture() -> list[str]:
    machine = platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        return ["x86-64-v4", "x86-64-v3"]
    return ["generic"] if machine in ("aarch64", "arm64") else []


@functools.cache
def of_this_cpu() -> str | None:
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    needs = {"x86-64-v4": _V4, "x86-64-v3": _V3, "generic": ()}
    fitting = (name for name in of_this_architecture() if all(map(features.get, needs[name])))
    return next(fitting, None)
