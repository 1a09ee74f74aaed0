"""The entry points of CUDA's runtime that CuPy uses: cards, memory, streams and events.

Each public method replaces the function of the same name in `cupy_backends.cuda.api.runtime`.
"""

from cupy_backends.cuda.api import runtime

from tests.emulator import copies, kernels
from tests.emulator.machine import Machine
from tests.emulator.memory import is_device_address
from tests.emulator.streams import Event, Stream, merge

# Of `cudaError_t`.
SUCCESS, INSUFFICIENT_DRIVER, NO_DEVICE, INVALID_DEVICE = 0, 35, 100, 101
INVALID_RESOURCE_HANDLE, NOT_READY = 400, 600

# An H100: the number of each attribute in `cudaDeviceAttr`, its name as a property, and its value.
ATTRIBUTES = {
    1: ("maxThreadsPerBlock", 1024),
    2: ("maxBlockDimX", 1024),
    3: ("maxBlockDimY", 1024),
    4: ("maxBlockDimZ", 64),
    5: ("maxGridDimX", 2**31 - 1),
    6: ("maxGridDimY", 65_535),
    7: ("maxGridDimZ", 65_535),
    8: ("sharedMemPerBlock", kernels.DEFAULT_SHARED_LIMIT),
    10: ("warpSize", 32),
    12: ("regsPerBlock", 65_536),
    16: ("multiProcessorCount", 132),
    38: ("l2CacheSize", 50 << 20),
    39: ("maxThreadsPerMultiProcessor", 2048),
    75: ("major", 9),
    76: ("minor", 0),
    81: ("sharedMemPerMultiprocessor", 228 << 10),
    82: ("regsPerMultiprocessor", 65_536),
    87: ("singleToDoublePrecisionPerfRatio", 2),
    97: ("sharedMemPerBlockOptin", kernels.OPT_IN_SHARED_LIMIT),
    106: ("maxBlocksPerMultiProcessor", 32),
    111: ("reservedSharedMemPerBlock", 1024),
}


class Runtime:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    # Cards.

    def _ensure_context(self) -> None:
        pass

    def driverGetVersion(self) -> int:
        return self._machine.driver_version

    def runtimeGetVersion(self) -> int:
        return 13000

    def getDeviceCount(self) -> int:
        if not self._machine.driver_version:
            raise runtime.CUDARuntimeError(INSUFFICIENT_DRIVER)
        if not self._machine.device_count:
            raise runtime.CUDARuntimeError(NO_DEVICE)
        return self._machine.device_count

    def getDevice(self) -> int:
        return self._machine.current.card

    def setDevice(self, index: int) -> None:
        if not 0 <= index < self.getDeviceCount():
            raise runtime.CUDARuntimeError(INVALID_DEVICE)
        self._machine.current.card = index

    def deviceGetAttribute(self, attribute: int, index: int) -> int:
        return ATTRIBUTES[attribute][1] if attribute in ATTRIBUTES else 0

    def getDeviceProperties(self, index: int) -> dict[str, object]:
        own = {"name": b"Emulator", "totalGlobalMem": self._machine.total_memory}
        return dict(ATTRIBUTES.values()) | own

    def deviceCanAccessPeer(self, index: int, peer: int) -> int:
        return False

    def _deviceEnsurePeerAccess(self, peer: int) -> None:
        pass

    # Memory.

    def memGetInfo(self) -> tuple[int, int]:
        machine = self._machine
        return max(0, machine.free_memory - machine.card.used), machine.total_memory

    def malloc(self, size: int) -> int:
        import cupy

        machine, card = self._machine, self._machine.card
        pool_limit = cupy.get_default_memory_pool().get_limit()
        if card.used + size > min(machine.free_memory, pool_limit or machine.free_memory):
            raise cupy.cuda.memory.OutOfMemoryError(size, card.used, pool_limit)
        allocation = machine.heap.allocate(size, card, machine.current_stream())
        machine.peak_memory = max(machine.peak_memory, card.used)
        return allocation.address

    def free(self, address: int) -> None:
        self._machine.heap.free(address)

    def hostAlloc(self, size: int, flags: int) -> int:
        return self._machine.pinned.allocate(size)

    def freeHost(self, address: int) -> None:
        self._machine.pinned.free(address)

    def pointerGetMemoryType(self, address: int) -> int:
        if is_device_address(address):
            return runtime.memoryTypeDevice
        if self._machine.pinned.find(address, 0) is None:
            return runtime.memoryTypeUnregistered
        return runtime.memoryTypeHost

    def pointerGetAttributes(self, address: int) -> runtime.PointerAttributes:
        kind = self.pointerGetMemoryType(address)
        if kind != runtime.memoryTypeDevice:
            return runtime.PointerAttributes(runtime.cudaInvalidDeviceId, 0, address, kind)
        card = self._machine.heap.find("pointerGetAttributes", address, 0).card
        return runtime.PointerAttributes(card.index, address, 0, kind)

    def memcpyAsync(self, target: int, source: int, size: int, kind: int, stream: int) -> None:
        copies.copy(self._machine, target, source, size, self._machine.stream(stream))

    def memcpy(self, target: int, source: int, size: int, kind: int) -> None:
        self.memcpyAsync(target, source, size, kind, 0)
        if not (is_device_address(target) and is_device_address(source)):
            self._machine.timeline.finish(self._machine.stream(0).clock)

    def memcpyPeerAsync(
        self, target: int, target_card: int, source: int, source_card: int, size: int, stream: int
    ) -> None:
        self.memcpyAsync(target, source, size, runtime.memcpyDefault, stream)

    def memcpyPeer(
        self, target: int, target_card: int, source: int, source_card: int, size: int
    ) -> None:
        self.memcpy(target, source, size, runtime.memcpyDefault)

    def memsetAsync(self, address: int, value: int, size: int, stream: int) -> None:
        copies.fill(self._machine, address, value, size, self._machine.stream(stream))

    def memset(self, address: int, value: int, size: int) -> None:
        self.memsetAsync(address, value, size, 0)

    # Streams.

    def streamCreate(self) -> int:
        return self._machine.add_handle(Stream(self._machine.current.card))

    def streamCreateWithFlags(self, flags: int) -> int:
        return self.streamCreate()

    def streamCreateWithPriority(self, flags: int, priority: int) -> int:
        return self.streamCreate()

    def streamDestroy(self, stream: int) -> None:
        del self._machine.handles[stream]

    def streamIsCapturing(self, stream: int) -> int:
        return False

    def streamGetFlags(self, stream: int) -> int:
        return 0

    def streamQuery(self, stream: int) -> int:
        return self._status(self._machine.stream(stream))

    def streamWaitEvent(self, stream: int, event: int) -> None:
        merge(self._machine.stream(stream).clock, self._machine.event(event).clock)

    def streamSynchronize(self, stream: int) -> None:
        self._synchronize([self._machine.stream(stream)])

    def deviceSynchronize(self) -> None:
        machine = self._machine
        things = [*machine.default_streams, *machine.handles.values()]
        self._synchronize([s for s in things if type(s) is Stream and s.card == machine.card.index])

    def _synchronize(self, streams: list[Stream]) -> None:
        # A stream whose last work is a download has had its wait counted.
        if any(self._status(s) and s.clock.get(s) != s.last_download for s in streams):
            self._machine.synchronizations += 1
        for stream in streams:
            self._machine.timeline.finish(stream.clock)

    def _status(self, thing: Stream | Event) -> int:
        """The card is as slow as can be: nothing is done until the host has waited for it."""
        return SUCCESS if self._machine.timeline.is_finished(thing.clock) else NOT_READY

    # Events.

    def eventCreate(self) -> int:
        return self._machine.add_handle(Event(self._machine.current.card))

    def eventCreateWithFlags(self, flags: int) -> int:
        return self.eventCreate()

    def eventDestroy(self, event: int) -> None:
        del self._machine.handles[event]

    def eventRecord(self, event_handle: int, stream_handle: int) -> None:
        event, stream = self._machine.event(event_handle), self._machine.stream(stream_handle)
        if event.card != stream.card:
            raise runtime.CUDARuntimeError(INVALID_RESOURCE_HANDLE)
        event.clock = dict(stream.clock)

    def eventQuery(self, event: int) -> int:
        return self._status(self._machine.event(event))

    def eventSynchronize(self, event: int) -> None:
        self._machine.event_waits += 1
        self._machine.timeline.finish(self._machine.event(event).clock)
