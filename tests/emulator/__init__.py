"""Runs the real CuPy, and the real PTX of its kernels and ours, on the CPU: see docs/emulator.md.

| files | job |
|---|---|
| hooks, driver_api, runtime_api, copies, nvrtc | stand where CUDA would, under CuPy |
| libraries, library_call, cublas, cusolver | NVIDIA's libraries, from NumPy and SciPy |
| machine, memory, streams, coalescing | the state of the cards, the settings and the counters |
| kernels, ptx, translate, instructions, arithmetic, operands | PTX to C, and C to a library |
| device, native/ | runs threads, and checks each access and barrier |

Passing here is no GPU result.
"""

import ctypes
import functools
import importlib.metadata
import inspect
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from tests.emulator.errors import (
    AddressError,
    BarrierError,
    EmulatorError,
    LaunchError,
    LibraryError,
    RaceError,
    ReadOnlyError,
    UninitialisedError,
)
from tests.emulator.machine import Launch, Machine

__all__ = [
    "AddressError",
    "BarrierError",
    "EmulatorError",
    "Launch",
    "LaunchError",
    "LibraryError",
    "Machine",
    "RaceError",
    "ReadOnlyError",
    "UninitialisedError",
    "has_card",
    "install",
    "unavailable_reason",
]

PACKAGES = ("cupy-cuda13x", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime")


@functools.cache
def has_card() -> bool:
    """Whether a driver offers a real card. It does not import CuPy."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return (
        not driver.cuInit(0)
        and not driver.cuDeviceGetCount(ctypes.byref(count))
        and count.value > 0
    )


@functools.cache
def unavailable_reason() -> str | None:
    """Why `install` cannot work here, or None if it can."""
    if sys.platform != "linux" or "avx2" not in Path("/proc/cpuinfo").read_text().split():
        return "the emulator runs only on Linux, on x86-64 with AVX2"
    try:
        for package in PACKAGES:
            importlib.metadata.distribution(package)
    except importlib.metadata.PackageNotFoundError:
        return "the emulator needs the extra [emulator]"
    return None if shutil.which("gcc") else "the emulator needs gcc"


@functools.cache
def install() -> Machine:
    """Puts two emulated cards under CuPy, for good. Call it before CuPy is imported."""
    if reason := unavailable_reason():
        raise RuntimeError(reason)
    if "cupy" in sys.modules:
        raise RuntimeError("The emulator must be installed before CuPy is imported.")
    from cupy_backends.cuda.api import driver, runtime

    from tests.emulator import hooks, libraries, nvrtc
    from tests.emulator.driver_api import Driver
    from tests.emulator.runtime_api import Runtime

    machine = Machine()
    os.environ.update(nvrtc.ENVIRONMENT)
    for module, api in ((driver, Driver(machine)), (runtime, Runtime(machine))):
        methods = inspect.getmembers(api, inspect.ismethod)
        entry_points = {name: method for name, method in methods if name in module.__pyx_capi__}
        hooks.replace(module, {name: _locked(machine, f) for name, f in entry_points.items()})
    libraries.replace_bindings(machine)

    import cupy

    libraries.replace_wrappers(machine)
    nvrtc.use_shared_cache()
    # The pool would round sizes up, and hide when memory is freed. `Heap` models its reuse.
    cupy.cuda.set_allocator(None)
    return machine


def _locked(machine: Machine, function: Callable) -> Callable:
    def entry_point(*arguments):
        __tracebackhide__ = True
        with machine.lock:
            return function(*arguments)

    return entry_point
