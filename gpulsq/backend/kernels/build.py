"""Compiling the kernels to machine code that runs without Numba.

Building the package runs this. In a checkout, run `python -m gpulsq.backend.kernels.build`.
"""

import os
import subprocess
import sys
from pathlib import Path

from gpulsq.backend.kernels import levels, library


def compile_into(folder: Path, wanted: list[str]) -> None:
    """The width of a vector is fixed when the kernels are imported, so each level has a process."""
    folder.mkdir(parents=True, exist_ok=True)
    # Numba would optimise each function again in every one that calls it.
    own = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    own["NUMBA_OPT"] = "0"
    command = [sys.executable, "-m", "gpulsq.backend.kernels.machine_code"]
    compilers = [
        subprocess.Popen(
            [*command, library.path_in(folder.resolve(), level)],
            cwd=Path(__file__).parents[3],
            env=own | {levels.BUILDING_FOR: level},
        )
        for level in wanted
    ]
    statuses = [compiler.wait() for compiler in compilers]
    if any(statuses):
        raise RuntimeError("gpulsq's CPU kernels failed to compile; the cause is printed above.")


def build() -> list[Path]:
    """Into the package, for every level of this architecture, unless they are up to date."""
    paths = {
        level: library.path_in(library.BUILT, level) for level in levels.of_this_architecture()
    }
    for stale in set(library.BUILT.glob("*")) - set(paths.values()):
        stale.unlink()
    compile_into(library.BUILT, [level for level, path in paths.items() if not path.exists()])
    return list(paths.values())


if __name__ == "__main__":
    build()
