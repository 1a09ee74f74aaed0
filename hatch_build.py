"""Compiles the CPU's and the GPU's kernels into the wheel, so that no call waits for a compiler."""

import sys
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelsHook(BuildHookInterface):
    def initialize(self, version, build_data):
        sys.path.insert(0, self.root)
        from gpulsq.backend.kernels.build import build

        built = [path.relative_to(Path(self.root).resolve()).as_posix() for path in build()]
        if built:
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data["artifacts"] += built
            build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}
