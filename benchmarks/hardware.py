"""What the machine is, and the rates that set the floor under any solver."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.measure import times, wait_until_idle

PACKAGES = ("numpy", "scipy", "numba", "llvmlite", "torch", "jax", "polars-ds")


class Rates(NamedTuple):
    """Bytes read and float64 matmul operations, per second."""

    bandwidth: float
    matmul: float

    def floor(self, nbytes, flops):
        """Every route sums in double precision, so float32 input has the same matmul rate."""
        return max(nbytes / self.bandwidth, flops / self.matmul)

    def __str__(self):
        return (
            f"Measured rates: {self.bandwidth / 1e9:.0f} GB/s reading, "
            f"{self.matmul / 1e9:.0f} GFLOP/s in float64 matmul."
        )


def cores():
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def cpu_rates(toy=False):
    budget, size = (0.01, 200) if toy else (0.5, 2000)
    square = np.ones((size, size))
    matmul = 2 * size**3 / min(times(lambda: square @ square, budget))
    wait_until_idle()
    # Far larger than a cache, and read by every core with a reduction that NumPy vectorises.
    values = np.ones(2**18 if toy else 2**27, np.int64)
    pieces = np.array_split(values, cores())
    with ThreadPoolExecutor(cores()) as pool:
        seconds = min(times(lambda: list(pool.map(np.max, pieces)), budget))
    return Rates(values.nbytes / seconds, matmul)


def gpu_rates(cupy, wait, toy=False):
    """Reading counts as the faster of a sum and a copy, which moves each byte twice."""
    budget, order, count = (0.001, 16, 2**10) if toy else (0.3, 4096, 2**27)
    square, values = cupy.ones((order, order)), cupy.ones(count)

    def least(run):
        run()
        return min(times(run, budget, wait))

    reading = min(least(values.sum), least(values.copy) / 2)
    return Rates(values.nbytes / reading, 2 * order**3 / least(lambda: square @ square))


def _processor():
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def versions():
    found = [f"Python {platform.python_version()}"]
    for name in PACKAGES:
        try:
            found.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            continue
    return ", ".join(found) + "."


def describe_cpu():
    from threadpoolctl import threadpool_info

    libraries = {
        f"{pool['internal_api']} {pool['version']} "
        f"({pool.get('architecture', 'unnamed')} kernel, {pool['num_threads']} threads)"
        for pool in threadpool_info()
        if pool["user_api"] == "blas"
    }
    return f"{_processor()}, {cores()} cores. BLAS: {', '.join(sorted(libraries)) or 'unknown'}."


def describe_gpu(cupy):
    runtime = cupy.cuda.runtime
    card = runtime.getDeviceProperties(cupy.cuda.Device().id)
    return (
        f"{card['name'].decode()}, {card['totalGlobalMem'] / 2**30:.0f} GiB, "
        f"sm_{card['major']}{card['minor']}. CUDA driver {runtime.driverGetVersion()}, "
        f"runtime {runtime.runtimeGetVersion()}, CuPy {cupy.__version__}."
    )
