"""The directory of compiled code, which all checkouts and processes of a user share."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path

DIRECTORY = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpulsq-emulator"

# PTX wraps integers, rounds every operation by itself, and reads registers as several types.
GCC = ("gcc", "-shared", "-fPIC", "-pipe", "-march=x86-64-v3", "-fno-plt", "-fno-math-errno")
GCC += ("-fwrapv", "-ffp-contract=off", "-fno-strict-aliasing")


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:32]


def cached(name: str, create: Callable[[Path], object]) -> Path:
    """The file `name`. If it is missing, one process calls `create(path)` and the others wait."""
    path = DIRECTORY / name
    if not path.exists():
        DIRECTORY.mkdir(parents=True, exist_ok=True)
        lock_path = DIRECTORY / f"{name}.lock"
        with lock_path.open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                unfinished = DIRECTORY / f"{name}.{os.getpid()}"
                create(unfinished)
                unfinished.replace(path)
            lock_path.unlink(missing_ok=True)
    return path


def compile_c(output: Path, arguments: Sequence[str], source: str = "") -> None:
    """Builds a shared library. `source` is the input that `arguments` call "-"."""
    command = [*GCC, "-o", str(output), *arguments]
    result = subprocess.run(command, input=source, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"gcc failed:\n{result.stderr[:4000]}")


def load(path: Path, mode: int = ctypes.RTLD_LOCAL) -> ctypes.PyDLL:
    """Calls into the library hold the GIL: the native code is not re-entrant."""
    return ctypes.PyDLL(str(path), mode)
