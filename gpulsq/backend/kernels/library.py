"""Finding and loading the kernels' machine code.

An installed package holds it. A bare checkout compiles it when a large job first needs it, and
keeps it in the user's cache if that can be written.
"""

import ctypes
import functools
import os
import sys
import threading
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpulsq.backend.kernels import levels

# Each kernel, and the module that defines it.
NAMES = {
    "solve_alone": "compiled",
    "solve_side_by_side": "compiled",
    "solve_from_sums": "compiled",
    "sums": "summing",
    "add": "summing",
    "solve_windows": "sliding",
    "gradient": "scores",
    "totals_by_code": "scores",
}
_HERE = Path(__file__).resolve().parent
BUILT = _HERE / "built"
_SOURCES = (
    *dict.fromkeys(NAMES.values()),
    *("arguments", "entry", "lanes", "loading", "machine_code", "matrices", "outputs"),
    *("per_problem", "shortest", "solving", "tiles", "../protocol"),
    *("../../doubled", "../../result", "../../thresholds"),
)
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.py_object)  # releases the GIL

_loading = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
    )


@functools.cache
def _fingerprint() -> str:
    """Changes with the kernels' source, and with the layout of the objects that they read."""
    source = b"".join((_HERE / f"{name}.py").read_bytes() for name in _SOURCES)
    layout = f"{sys.platform} {object.__basicsize__} {tuple.__basicsize__}".encode()
    return f"{zlib.crc32(source + layout):08x}"


def path_in(folder: Path, level: str) -> Path:
    return folder / f"{level}-{_fingerprint()}.o"


@functools.cache
def is_built() -> bool:
    """Whether the package holds the kernels for this CPU."""
    level = levels.of_this_cpu() if BUILT.is_dir() else None
    return level is not None and path_in(BUILT, level).exists()


def machine(level: str) -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(cpu=level, opt=3, codemodel="jitdefault", jit=True)


def _machine_code(level: str) -> bytes:
    if is_built():
        return path_in(BUILT, level).read_bytes()
    from tempfile import TemporaryDirectory

    from gpulsq.backend.kernels.build import compile_into

    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gpulsq")
    with suppress(OSError):
        return path_in(cache, level).read_bytes()
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as elsewhere:
        folder = cache if cache.is_dir() and os.access(cache, os.W_OK) else Path(elsewhere)
        compile_into(folder, [level])
        return path_in(folder, level).read_bytes()


@functools.cache
def _engine() -> Any:
    """It owns the memory that the code runs from."""
    from llvmlite import binding

    level = str(levels.of_this_cpu())
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine(level))
    engine.add_object_file(binding.ObjectFileRef.from_data(_machine_code(level)))
    engine.finalize_object()
    return engine


@functools.cache
def kernel(name: str) -> Callable[[tuple[Any, ...]], int]:
    """One of `NAMES`, to be called as `entry` describes."""
    with _loading:
        return _SIGNATURE(_engine().get_function_address(name))
