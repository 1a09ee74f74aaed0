"""Compiling the kernels to machine code and to PTX, which run without Numba.

Building the package runs this. In a checkout, run `python -m gpulsq.backend.kernels.build`.
"""

import os
import subprocess
import sys
import warnings
from pathlib import Path

from gpulsq.backend.kernels import levels, library


def compile_into(folder: Path, wanted: list[str]) -> list[str]:
    """Returns the levels that failed. Each has a process, since importing fixes the lanes."""
    folder.mkdir(parents=True, exist_ok=True)
    # Numba would optimise each function again in every one that calls it.
    own = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    own["NUMBA_OPT"] = "0"
    compilers = [
        subprocess.Popen(
            [sys.executable, "-m", _compiler(level), library.path_in(folder.resolve(), level)],
            cwd=Path(__file__).parents[3],
            env=own | {levels.BUILDING_FOR: level},
        )
        for level in wanted
    ]
    return [level for level, compiler in zip(wanted, compilers, strict=True) if compiler.wait()]


def _compiler(level: str) -> str:
    return f"gpulsq.backend.kernels.{'gpu.ptx' if level == levels.GPU else 'machine_code'}"


def build() -> list[Path]:
    """Into the package, for the GPU and every level of this architecture, unless up to date.

    What fails to compile is left out, with a warning: the package works without it.
    """
    wanted = [*levels.of_this_architecture(), levels.GPU]
    paths = {level: library.path_in(library.BUILT, level) for level in wanted}
    for stale in set(library.BUILT.glob("*")) - set(paths.values()):
        stale.unlink()
    missing = [level for level, path in paths.items() if not path.exists()]
    if failed := compile_into(library.BUILT, missing):
        warnings.warn(f"gpulsq's kernels failed to compile for {', '.join(failed)}.", stacklevel=2)
    return [path for path in paths.values() if path.exists()]


if __name__ == "__main__":
    build()
