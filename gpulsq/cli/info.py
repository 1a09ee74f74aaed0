"""`gpulsq info`: the device and the libraries in use."""

import argparse
import json
import math
import platform
from importlib import metadata
from typing import Any

from threadpoolctl import threadpool_info

from gpulsq import __version__
from gpulsq.backend.cores import cpu_quota, usable_cores
from gpulsq.backend.devices import cuda_unavailable_reason, default_device
from gpulsq.backend.kernels import levels, library
from gpulsq.cli import memory
from gpulsq.errors import DeviceError

LIBRARIES = ("numpy", "scipy", "numba", "pyarrow", "dask", "matplotlib")
CUPY_BUILDS = ("cupy-cuda13x", "cupy-cuda12x", "cupy")


def run(options: argparse.Namespace) -> None:
    facts = _facts()
    if options.json:
        print(json.dumps(facts, indent=2))
        return
    width = max(map(len, facts))
    for name, value in facts.items():
        print(f"{name:<{width}}  {'none' if value is None else value}")


def _facts() -> dict[str, Any]:
    try:
        device = default_device()
    except DeviceError as error:  # the very thing that this command is run to find out
        device = f"none: {error}"
    reason, usable = cuda_unavailable_reason(), memory.usable_bytes()
    blas = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
    return {
        "gpulsq": __version__,
        "device": device,
        "gpu": f"not available: {reason}" if reason else "available",
        "cpu_kernels": _cpu_kernels(),
        "gpu_kernels": _state(levels.GPU),
        "cores": usable_cores(),
        "cpu_quota": cpu_quota(),
        "memory_gb": round(usable / 1e9, 1) if math.isfinite(usable) else None,
        "python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "blas": ", ".join(f"{pool['internal_api']} {pool['version']}" for pool in blas) or None,
        "cupy": next(filter(None, map(_version, CUPY_BUILDS)), None),
        **{name: _version(name) for name in LIBRARIES},
    }


def _cpu_kernels() -> str | None:
    level = levels.of_this_cpu()
    return level and f"{level}, {_state(level)}"


def _state(level: str) -> str:
    return "built" if library.path_in(library.BUILT, level).exists() else "compiled on first use"


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None
