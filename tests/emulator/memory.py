"""The memory of the simulated cards. native/global.c checks a kernel's accesses to it."""

import ctypes
import itertools
from dataclasses import dataclass, field

import numpy as np

from tests.emulator import device
from tests.emulator.errors import AddressError
from tests.emulator.streams import Clock, Stream

# An address is an allocation's number, shifted by this, plus an offset. The first number puts all
# of them above any address of the host.
OFFSET_BITS = 35
NUMBERS = range(1 << 12, 1 << 18)
LARGEST_ALLOCATION = 1 << (OFFSET_BITS - 1)


def is_device_address(address: int) -> bool:
    return address >> OFFSET_BITS >= NUMBERS.start


def host_bytes(address: int, size: int) -> np.ndarray:
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)


@dataclass
class Card:
    index: int
    used: int = 0


@dataclass(eq=False, slots=True)
class Allocation:
    """Exactly the bytes that CuPy asked for."""

    number: int
    size: int
    host_address: int
    card: Card
    stream: Stream  # the one whose pool it would go back to
    uses: Clock  # the last work on each stream that read or wrote it
    writes: Clock = field(default_factory=dict)
    read_only: bool = False

    @property
    def address(self) -> int:
        return self.number << OFFSET_BITS

    def bytes(self, address: int, size: int) -> np.ndarray:
        return host_bytes(self.host_address + address - self.address, size)


class Heap:
    """The live allocations. A number is not used again for long, so use after free is caught."""

    def __init__(self) -> None:
        self.allocations: dict[int, Allocation] = {}
        self._numbers = itertools.cycle(NUMBERS)

    def allocate(self, size: int, card: Card, stream: Stream) -> Allocation:
        number = next(n for n in self._numbers if n not in self.allocations)
        host_address = size <= LARGEST_ALLOCATION and device.native().ptx_allocate(number, size)
        if not host_address:
            raise MemoryError(f"The emulator cannot hold {size:,} bytes in one allocation.")
        # CuPy's pool could hand out any block that was freed on this stream, and is still in use.
        allocation = Allocation(number, size, host_address, card, stream, dict(stream.freed))
        self.allocations[number] = allocation
        card.used += size
        return allocation

    def free(self, address: int) -> None:
        allocation = self.allocations.pop(address >> OFFSET_BITS)
        allocation.card.used -= allocation.size
        allocation.stream.recycle(allocation.uses)
        device.native().ptx_free(allocation.number)

    def find(self, name: str, address: int, size: int) -> Allocation:
        """The allocation that holds all these bytes. `name` says who asks."""
        allocation = self.allocations.get(address >> OFFSET_BITS)
        if allocation is None:
            raise AddressError(f"{name}: {address:#x} is not device memory, or was freed")
        if (end := address - allocation.address + size) > allocation.size:
            raise AddressError(
                f"{name}: out of bounds, up to byte {end} of an allocation of {allocation.size}"
            )
        return allocation


class PinnedHeap:
    """Page-locked host memory, which a copy uses later than the call that queues it."""

    def __init__(self) -> None:
        self._buffers: dict[int, np.ndarray] = {}

    def allocate(self, size: int) -> int:
        buffer = np.empty(size, np.uint8)
        self._buffers[buffer.ctypes.data] = buffer
        return buffer.ctypes.data

    def free(self, address: int) -> None:
        del self._buffers[address]

    def find(self, address: int, size: int) -> np.ndarray | None:
        """A view of these bytes, which keeps them alive, or None if they are pageable."""
        if address in self._buffers:
            return self._buffers[address][:size]
        for start, buffer in list(self._buffers.items()):
            if start <= address < start + len(buffer):
                return buffer[address - start :][:size]
        return None
