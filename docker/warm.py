"""Usage: warm.py FOLDER. Fill a Numba cache for this CPU, and one for each x86-64 family.

Jobs run here show which signatures the library asks for. Those are then compiled, but not run, for
each family, so the building machine need not have the instructions that the running one has.
"""

import importlib
import multiprocessing
import os
import pickle
import platform
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

FAMILIES = {"x86-64-v3": {"avx512f": False}, "x86-64-v4": {"avx512f": True}}


def kernels() -> dict[str, Any]:
    from numba.extending import is_jitted

    module = importlib.import_module("gpulsq.backend.kernels.compiled")
    return {name: value for name, value in vars(module).items() if is_jitted(value)}


def run_jobs() -> None:
    """One job for each kernel, in double and in doubled precision, large enough to be given it."""
    import numpy as np

    import gpulsq

    random = np.random.default_rng(0)
    for offset in (0.0, 1e5):
        a, b = random.normal(size=(1 << 18, 4)) + offset, random.normal(size=1 << 18)
        gpulsq.solve(a, b, device="cpu")
        gpulsq.solve(a, b, weights=b * b, device="cpu")
        gpulsq.solve(a.reshape(-1, 32, 4), b.reshape(-1, 32), device="cpu")
        gpulsq.fit(a, b, cluster=np.arange(len(b)) % 100, device="cpu")
        for window in (20, 5000):
            gpulsq.solve_rolling(a, b, window, device="cpu")


def compile_for(family: str, folder: Path, pickled: bytes) -> None:
    """The signatures come pickled, since loading them imports Numba, which reads these settings."""
    os.environ.update(NUMBA_CACHE_DIR=str(folder), NUMBA_CPU_NAME=family, NUMBA_CPU_FEATURES="")
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    features.update(FAMILIES[family])
    # The kernels choose their vector width when they are imported, by the host's features.
    with mock.patch.object(binding, "get_host_cpu_features", return_value=features):
        found = kernels()
    for name, signatures in pickle.loads(pickled).items():
        for signature in signatures:
            found[name].compile(signature)


def main(folder: Path) -> None:
    os.environ["NUMBA_CACHE_DIR"] = str(folder / "native")
    run_jobs()
    signatures = {name: kernel.signatures for name, kernel in kernels().items()}
    if cold := [name for name, found in signatures.items() if not found]:
        sys.exit(f"No job in {__file__} reaches {', '.join(cold)}. Add one.")
    if platform.machine() == "x86_64":
        fresh, pickled = multiprocessing.get_context("spawn"), pickle.dumps(signatures)
        with ProcessPoolExecutor(len(FAMILIES), fresh, max_tasks_per_child=1) as pool:
            jobs = [pool.submit(compile_for, name, folder / name, pickled) for name in FAMILIES]
            for job in jobs:
                job.result()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
