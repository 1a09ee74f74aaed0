"""Finding the kernels' compiled code, and loading the CPU's.

An installed package holds it. A bare checkout compiles it when it is first needed, and keeps it in
the user's cache if that can be written.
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

# Each of the CPU's kernels, and the module that defines it.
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
_SHARED_SOURCES = (
    *("lanes", "outputs", "per_problem", "primitives", "shortest", "solving", "tiles"),
    *("../protocol", "../../doubled", "../../result", "../../thresholds"),
)
_CPU_SOURCES = (
    *dict.fromkeys(NAMES.values()),
    *("arguments", "entry", "loading", "machine_code", "matrices", "scratch"),
)
_GPU_SOURCES = (
    *("gpu/arrays", "gpu/instructions", "gpu/jobs", "gpu/loading", "gpu/matrices", "gpu/ptx"),
    *("gpu/scanning", "gpu/scores", "gpu/solving", "gpu/summing", "gpu/teams"),
)
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.py_object)  # releases the GIL

_loading = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
    )


@functools.cache
def _fingerprint(for_gpu: bool) -> str:
    """Changes with the kernels' source, and with the layout of the objects that the CPU's read."""
    names = _SHARED_SOURCES + (_GPU_SOURCES if for_gpu else _CPU_SOURCES)
    source = b"".join((_HERE / f"{name}.py").read_bytes() for name in names)
    layout = "" if for_gpu else f"{sys.platform} {object.__basicsize__} {tuple.__basicsize__}"
    return f"{zlib.crc32(source + layout.encode()):08x}"


def path_in(folder: Path, level: str) -> Path:
    for_gpu = level == levels.GPU
    return folder / f"{level}-{_fingerprint(for_gpu)}.{'ptx' if for_gpu else 'o'}"


def _seal(code: bytes) -> bytes:
    """A file ends in this, since a loader may crash on damaged code. To PTX it is a comment."""
    return b"\n// %08x\n" % zlib.crc32(code)


def write_whole(path: Path, code: bytes) -> None:
    """So that another process never reads half of it."""
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_bytes(code + _seal(code))
    draft.replace(path)


def _read_whole(path: Path) -> bytes:
    content = path.read_bytes()
    code = content[: -len(_seal(b""))]
    if content != code + _seal(code):
        raise ValueError(f"{path} is damaged")
    return code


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


def code_for(level: str) -> bytes:
    """An object file, or for the GPU its PTX."""
    if path_in(BUILT, level).exists():
        return _read_whole(path_in(BUILT, level))
    from tempfile import TemporaryDirectory

    from gpulsq.backend.kernels.build import compile_into

    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gpulsq")
    with suppress(OSError, ValueError):
        return _read_whole(path_in(cache, level))
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as elsewhere:
        folder = cache if cache.is_dir() and os.access(cache, os.W_OK) else Path(elsewhere)
        if compile_into(folder, [level]):
            raise RuntimeError("they failed to compile; the cause is printed above")
        return _read_whole(path_in(folder, level))


@functools.cache
def _engine() -> Any:
    """It owns the memory that the code runs from."""
    from llvmlite import binding

    level = str(levels.of_this_cpu())
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine(level))
    engine.add_object_file(binding.ObjectFileRef.from_data(code_for(level)))
    engine.finalize_object()
    return engine


@functools.cache
def kernel(name: str) -> Callable[[tuple[Any, ...]], int]:
    """One of `NAMES`, to be called as `entry` describes."""
    with _loading:
        if not (address := _engine().get_function_address(name)):
            raise LookupError(f"their code lacks {name}")
        return _SIGNATURE(address)
