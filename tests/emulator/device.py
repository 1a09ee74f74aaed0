"""The C in native/, built on first use, and the structures that Python shares with it."""

import ctypes
import functools
from ctypes import POINTER, c_char, c_int, c_uint32, c_uint64, c_void_p
from pathlib import Path

from tests.emulator import cache, errors

NATIVE = Path(__file__).parent / "native"

# In the order of `enum order` and `enum fault` in device.h.
ORDERS = ("forward", "reverse", "shuffled")
FAULTS = (
    None,
    errors.AddressError,
    errors.UninitialisedError,
    errors.ReadOnlyError,
    errors.RaceError,
    errors.BarrierError,
    errors.LaunchError,
)


class KernelHeader(ctypes.Structure):
    """The start of `struct kernel`."""

    _fields_ = (
        ("run_thread", c_void_p),
        ("constants", c_void_p),
        ("constant_size", c_uint32),
        ("local_size", c_uint32),
        ("static_shared_size", c_uint32),
    )


class Request(ctypes.Structure):
    """`struct launch`."""

    _fields_ = (
        ("kernel", POINTER(KernelHeader)),
        ("arguments", c_void_p),
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("dynamic_shared_size", c_uint32),
        ("order", c_uint32),
        ("seed", c_uint32),
        ("log_loads", c_uint32),
        ("check_global_reads", c_uint32),
        ("check_shared_reads", c_uint32),
        ("check_races", c_uint32),
        ("check_barriers", c_uint32),
        ("check_single_stores", c_uint32),
        ("fault", c_uint32),
        ("fault_line", c_uint32),
        ("message", c_char * 256),
        ("traffic", c_uint64),
        ("touched_count", c_uint32),
        ("touched", POINTER(c_uint32)),
        ("load_count", c_uint64),
        ("loads", c_void_p),
    )


# There is one, because it owns the log of loads.
REQUEST = Request()

_PRODUCT = (None, [c_void_p] * 3 + [c_uint64] * 4)
_SIGNATURES = {
    "ptx_launch": (None, [POINTER(Request)]),
    "ptx_allocate": (c_void_p, [c_uint32, c_uint64]),
    "ptx_free": (None, [c_uint32]),
    "ptx_protect": (None, [c_uint32]),
    "ptx_visit": (c_int, [c_uint64, c_uint64, c_int]),
    "ptx_visit_matrices": (c_int, [c_void_p, *[c_uint64] * 4, c_int]),
    "ptx_copy_initialised": (None, [c_uint64] * 3),
    "ptx_chained_product_f32": _PRODUCT,
    "ptx_chained_product_f64": _PRODUCT,
}


@functools.cache
def native() -> ctypes.PyDLL:
    """The library. It is loaded globally, so that kernels find its functions."""
    sources = sorted(NATIVE.glob("*.[ch]"))
    arguments = ["-O3", "-fvisibility=hidden", "-Wl,-Bsymbolic", "-Wall"]
    name = cache.digest(*cache.GCC, *arguments, *(path.read_text() for path in sources))
    # As one unit, so that the checks are inlined across files.
    unit = "".join(f'#include "{path}"\n' for path in sources if path.suffix == ".c")
    path = cache.cached(
        f"device-{name}.so",
        lambda output: cache.compile_c(output, [*arguments, "-xc", "-", "-lm"], unit),
    )
    library = cache.load(path, ctypes.RTLD_GLOBAL)
    for function, (result, parameters) in _SIGNATURES.items():
        getattr(library, function).restype = result
        getattr(library, function).argtypes = parameters
    return library
