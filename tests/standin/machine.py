"""The simulated cards: their memory, the order of work on their streams, and the counters.

Work runs at once, on NumPy. Vector clocks record what a card would have been told to finish first,
so an access that a card could reorder raises `RaceError` every time.
"""

from collections import Counter
from dataclasses import dataclass

import numpy as np

DEVICES = 2
DEFAULT_MEMORY = 8 << 30


class StandInError(AssertionError):
    """Something that CuPy would let through, to give a wrong answer or a slow one."""


class RaceError(StandInError):
    """Two accesses to one buffer that nothing orders."""


class OutOfMemoryError(MemoryError):
    pass


class CUDARuntimeError(RuntimeError):
    pass


def _merge(clock, other):
    for stream, tick in other.items():
        if clock.get(stream, 0) < tick:
            clock[stream] = tick


class Stream:
    """Stricter than CUDA in one way: the default stream orders nothing on other streams."""

    def __init__(self, null=False, non_blocking=False):
        self.device_id = machine.device
        self._clock = {self: 0}  # the work known to precede whatever is queued next
        self._freed = {}  # the last uses of the memory that went back to this stream's pool
        self._outer = []

    def __enter__(self):
        self._outer.append(machine.streams[self.device_id])
        machine.streams[self.device_id] = self
        return self

    def __exit__(self, *error):
        machine.streams[self.device_id] = self._outer.pop()

    def record(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        _merge(self._clock, event._clock)

    def synchronize(self):
        machine.wait("synchronize", self)


class Event:
    def __init__(self, block=False, disable_timing=False):
        self._device = machine.device
        self._clock = {}

    def record(self, stream=None):
        stream = stream or machine.stream
        if stream.device_id != self._device:
            raise CUDARuntimeError("cudaErrorInvalidResourceHandle: event of another device")
        self._clock = dict(stream._clock)

    def synchronize(self):
        machine.event_waits += 1
        machine.finish(self._clock)


class Device:
    compute_capability = "90"

    def __init__(self, device=None):
        self.id = machine.device if device is None else int(device)
        self._outer = []

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    def __enter__(self):
        if not 0 <= self.id < machine.device_count:
            raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
        self._outer.append(machine.device)
        machine.device = self.id
        return self

    def __exit__(self, *error):
        machine.device = self._outer.pop()

    @property
    def mem_info(self):
        return machine.free_memory - machine.used[self.id], machine.total_memory

    def synchronize(self):
        machine.wait("synchronize", machine.streams[self.id])


class MemoryPool:
    def free_bytes(self):
        return 0

    def used_bytes(self):
        return machine.used[machine.device]

    def get_limit(self):
        return machine.pool_limit

    def free_all_blocks(self):
        pass


class Memory:
    """One allocation. Like CuPy's, it goes back to the pool of the stream that made it."""

    nbytes = 0

    def __init__(self, nbytes):
        self.device, self.used, self.stream = machine.device, machine.used, machine.stream
        # Whoever had this memory before may still be using it.
        self.uses, self.writes = dict(self.stream._freed), {}
        if self.used[self.device] + nbytes > (machine.pool_limit or machine.free_memory):
            raise OutOfMemoryError(f"Out of memory allocating {nbytes:,} bytes")
        self.nbytes = nbytes
        self.used[self.device] += nbytes
        machine.peak_memory = max(machine.peak_memory, self.used[self.device])

    def __del__(self):
        self.used[self.device] -= self.nbytes
        for stream, tick in self.uses.items():
            self.stream._freed[stream] = max(tick, self.stream._freed.get(stream, 0))


class Pinned(bytearray):
    """Page-locked host memory: a copy from it reads it later, not during the call."""


def is_pinned(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array.obj if isinstance(array, memoryview) else array, Pinned)


@dataclass
class _Copy:
    stream: Stream
    tick: int
    source: np.ndarray
    content: bytes


class Machine:
    """What the `standin` fixture gives. It models one host thread.

    Counters, all zeroed by `reset_counters`:
      waits, wait_causes  times the host waited for queued work, and a Counter of why
      event_waits         times it waited for one event, as a ring of buffers must
      uploads, downloads  copies from and to the host (`transfers` is their sum), with
                          uploaded_bytes, downloaded_bytes and pageable_uploads
      launches, calls     operations queued, and a Counter of them by name
      peak_memory         the most bytes held on one device
    Settings: device_count, driver_version, pool_limit and `set_memory`.
    """

    def reset(self):
        self.device_count = DEVICES
        self.driver_version = 13000
        self.total_memory = self.free_memory = DEFAULT_MEMORY
        self.pool_limit = 0
        self.linalg_errors = "ignore"
        self.used = [0] * DEVICES
        self.streams = []
        for self.device in range(DEVICES):
            self.streams.append(Stream(null=True))
        self.device = 0
        self._finished = {}
        self._copies = []
        self.reset_counters()

    def reset_counters(self):
        self.wait_causes, self.calls = Counter(), Counter()
        self.event_waits = self.uploads = self.downloads = self.pageable_uploads = 0
        self.uploaded_bytes = self.downloaded_bytes = 0
        self.peak_memory = max(self.used)

    def set_memory(self, total=None, free=None):
        """Bytes on each card. Set `total` before the first solve: block sizes derive from it."""
        self.total_memory = total or self.total_memory
        self.free_memory = self.total_memory if free is None else free

    @property
    def waits(self):
        return self.wait_causes.total()

    @property
    def launches(self):
        return self.calls.total()

    @property
    def transfers(self):
        return self.uploads + self.downloads

    @property
    def stream(self):
        return self.streams[self.device]

    def follows(self, stream, array):
        """Whether the work queued next on `stream` must wait for `array` to be computed."""
        return all(stream._clock.get(s, 0) >= tick for s, tick in array._memory.writes.items())

    def launch(self, name, reads=(), writes=(), stream=None, peer=False):
        """Queues one operation, after checking that all it conflicts with comes before it."""
        stream = stream or self.stream
        clock = stream._clock
        _merge(clock, self._finished)
        for memories, conflicts in ((reads, "writes"), (writes, "uses")):
            for memory in memories:
                if memory.device != stream.device_id and not peer:
                    raise ValueError(
                        f"{name}: the array is on device {memory.device}, but the current "
                        f"device is {stream.device_id}"
                    )
                if any(clock.get(s, 0) < tick for s, tick in getattr(memory, conflicts).items()):
                    raise RaceError(f"{name} is not ordered after another stream's {conflicts}")
        self.calls[name] += 1
        clock[stream] += 1
        for memory in (*reads, *writes):
            memory.uses[stream] = clock[stream]
        for memory in writes:
            memory.writes[stream] = clock[stream]

    def upload(self, source, memory, stream=None):
        stream = stream or self.stream
        self.launch("upload", writes=[memory], stream=stream)
        self.uploads += 1
        self.uploaded_bytes += source.nbytes
        if is_pinned(source):
            self._check_copies(c for c in self._copies if np.may_share_memory(c.source, source))
            self._copies.append(_Copy(stream, stream._clock[stream], source, source.tobytes()))
        else:
            self.pageable_uploads += 1

    def wait(self, cause, stream=None):
        self.wait_causes[cause] += 1
        self.finish((stream or self.stream)._clock)

    def finish(self, clock):
        """The host learns that the work in `clock` is done."""
        _merge(self._finished, clock)
        done = [c for c in self._copies if c.tick <= self._finished.get(c.stream, 0)]
        self._copies = [c for c in self._copies if c.tick > self._finished.get(c.stream, 0)]
        self._check_copies(done)

    @staticmethod
    def _check_copies(copies):
        if any(copy.source.tobytes() != copy.content for copy in copies):
            raise RaceError("a pinned buffer was overwritten before its copy was known to be done")


machine = Machine()
machine.reset()
