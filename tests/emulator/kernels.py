"""Loaded modules and their kernels. A kernel is translated and compiled when it is first used."""

import ctypes
import functools
import re
from pathlib import Path

from tests.emulator import cache, device, ptx, translate
from tests.emulator.errors import LaunchError

DEFAULT_SHARED_LIMIT = 48 << 10
OPT_IN_SHARED_LIMIT = 227 << 10

_OPTIONS = ("-O1", "-w", "-s", "-nostdlib", "-fno-asynchronous-unwind-tables")
_TRANSLATOR = ("ptx.py", "translate.py", "operands.py", "instructions.py", "arithmetic.py")


@functools.cache
def _translator_version() -> str:
    paths = [device.NATIVE / "kernel.h", *(Path(__file__).with_name(n) for n in _TRANSLATOR)]
    return cache.digest(*cache.GCC, *_OPTIONS, *(path.read_text() for path in paths))


@functools.cache
def _compiled(text: str, name: str) -> device.KernelHeader:
    def build(output: Path) -> None:
        source = translate.to_c(ptx.Module.parse(text), name)
        cache.compile_c(output, [*_OPTIONS, f"-I{device.NATIVE}", "-xc", "-", "-lgcc"], source)

    device.native()  # which defines what the kernel calls
    path = cache.cached(f"{cache.digest(_translator_version(), name, text)}.so", build)
    return device.KernelHeader.in_dll(cache.load(path), "kernel")


class Module:
    """PTX that was loaded on one card."""

    def __init__(self, image: bytes, card: int) -> None:
        if not re.search(rb"^\s*\.version\b", image, re.M):
            raise LaunchError("The emulator loads only PTX, not machine code.")
        self.text, self.card = image.rstrip(b"\0").decode(), card
        self.kernels = {
            name: Kernel(self, name) for name in re.findall(r"\.entry\s+([\w$]+)", self.text)
        }

    def line(self, number: int) -> str:
        return " ".join(self.text.split("\n")[number - 1].split())


class Kernel:
    def __init__(self, module: Module, name: str) -> None:
        self.module, self.name = module, name
        self.dynamic_shared_limit: int | None = None  # as raised through the driver

    @functools.cached_property
    def header(self) -> device.KernelHeader:
        return _compiled(self.module.text, self.name)

    def allow_dynamic_shared(self, size: int) -> None:
        if self.header.static_shared_size + size > OPT_IN_SHARED_LIMIT:
            raise LaunchError(f"{self.name}: no card allows {size} bytes of shared memory")
        self.dynamic_shared_limit = size

    @property
    def most_dynamic_shared(self) -> int:
        if self.dynamic_shared_limit is None:
            return DEFAULT_SHARED_LIMIT - self.header.static_shared_size
        return self.dynamic_shared_limit

    def check_launch(
        self, card: int, grid: tuple[int, ...], block: tuple[int, ...], shared: int
    ) -> None:
        """Refuses what the driver would."""
        if card != self.module.card:
            problem = f"it was loaded on card {self.module.card}, but card {card} is current"
        elif not all(grid) or grid[0] >= 2**31 or max(grid[1:]) > 65_535:
            problem = f"no card runs a grid of {grid}"
        elif not 0 < block[0] * block[1] * block[2] <= 1024 or block[2] > 64:
            problem = f"no card runs a block of {block}"
        elif shared > self.most_dynamic_shared:
            problem = (
                f"{shared} bytes of dynamic shared memory are more than its limit of "
                f"{self.most_dynamic_shared}, which MAX_DYNAMIC_SHARED_SIZE_BYTES raises"
            )
        else:
            return
        raise LaunchError(f"{self.name}: {problem}")

    def run(self, request: device.Request) -> None:
        """Runs the grid that `request` describes, and raises its first fault."""
        request.kernel = ctypes.pointer(self.header)
        device.native().ptx_launch(request)
        if request.fault:
            where = f"PTX line {request.fault_line}: {self.module.line(request.fault_line)}"
            raise device.FAULTS[request.fault](f"{self.name}, {request.message.decode()} ({where})")
