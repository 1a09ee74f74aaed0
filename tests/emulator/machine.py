"""The simulated computer: its settings, its counters, and the state behind CUDA's API."""

import itertools
import threading
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from tests.emulator import coalescing, device
from tests.emulator.errors import AddressError, LaunchError, ReadOnlyError
from tests.emulator.memory import Allocation, Card, Heap, PinnedHeap
from tests.emulator.streams import Event, Stream, Timeline

CARDS = 2
DEFAULT_MEMORY = 80 << 30
DEFAULT_STREAM_HANDLES = (0, 1, 2)  # null, legacy and per-thread


@dataclass(frozen=True, slots=True)
class Launch:
    """A kernel, a library call, a copy on a card, or a memset. Only kernels have a grid."""

    name: str
    traffic: int
    grid: tuple[int, ...] | None = None
    block: tuple[int, ...] | None = None
    shared: int = 0  # bytes of dynamic shared memory
    loads: tuple[coalescing.Loads, ...] = ()  # only under `log_loads`


class _Current(threading.local):
    card = 0


class Machine:
    """What `install()` and the `emulator` fixture give. docs/emulator.md lists the attributes."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # one host thread at a time is inside the API
        self.heap, self.pinned, self.timeline = Heap(), PinnedHeap(), Timeline()
        self.current = _Current()
        self.handles: dict[int, object] = {}  # streams, events, modules and kernels
        self._new_handles = itertools.count(1 << 12)
        self.reset()

    def reset(self) -> None:
        """Restores the settings, and forgets the work and the memory of earlier tests."""
        self.device_count = CARDS
        self.driver_version = 13000
        self.total_memory = self.free_memory = DEFAULT_MEMORY
        self.order = "forward"
        self.seed = 0
        self.check_uninitialised = True
        self.check_races = True
        self.log_loads = False
        self.chain_sums = False

        self.cards = [Card(index) for index in range(CARDS)]
        self.default_streams = [Stream(index) for index in range(CARDS)]
        self.current.card = 0
        self.timeline.restart()
        self.reset_counters()

    def reset_counters(self) -> None:
        self.history: list[Launch] = []
        self.waits = self.synchronizations = self.event_waits = 0
        self.uploads = self.downloads = self.pageable_uploads = 0
        self.uploaded_bytes = self.downloaded_bytes = 0
        self.peak_memory = max(card.used for card in self.cards)

    def set_memory(self, total: int | None = None, free: int | None = None) -> None:
        """Bytes on each card. Set `total` before the first solve: block sizes derive from it."""
        self.total_memory = total or self.total_memory
        self.free_memory = self.total_memory if free is None else free

    # What tests ask.

    @property
    def launches(self) -> int:
        return len(self.history)

    @property
    def calls(self) -> Counter[str]:
        return Counter(launch.name for launch in self.history)

    @property
    def traffic(self) -> int:
        return sum(launch.traffic for launch in self.history)

    @property
    def traffic_by_name(self) -> Counter[str]:
        totals: Counter[str] = Counter()
        for launch in self.history:
            totals[launch.name] += launch.traffic
        return totals

    @property
    def all_waits(self) -> int:
        return self.waits + self.synchronizations + self.event_waits

    @property
    def transfers(self) -> int:
        return self.uploads + self.downloads

    def coalescing(self, array=None, kernel: str | None = None) -> float:
        """The share of the bytes fetched that were used: of `array` and by `kernel`, or of all."""
        number = None if array is None else self._allocation_of(array).number
        return coalescing.efficiency(
            loads
            for launch in self.history
            for loads in launch.loads
            if kernel in (None, launch.name) and number in (None, loads.allocation)
        )

    def protect(self, array) -> None:
        """From now on, a write to the memory of `array`, through any view, is an error."""
        if array.size:
            allocation = self._allocation_of(array)
            allocation.read_only = True
            device.native().ptx_protect(allocation.number)

    def follows(self, stream, array) -> bool:
        """Whether the work queued next on a CuPy stream must wait for `array` to be computed."""
        clock = self.stream(stream.ptr).clock
        return all(clock.get(s, 0) >= tick for s, tick in self._allocation_of(array).writes.items())

    def _allocation_of(self, array) -> Allocation:
        return self.heap.find("array", array.data.ptr, 0)

    # What the entry points and the libraries share.

    @property
    def card(self) -> Card:
        return self.cards[self.current.card]

    def add_handle(self, thing: object) -> int:
        handle = next(self._new_handles)
        self.handles[handle] = thing
        return handle

    def stream(self, handle: int) -> Stream:
        if handle in DEFAULT_STREAM_HANDLES:
            return self.default_streams[self.current.card]
        return self.handles[handle]

    def event(self, handle: int) -> Event:
        return self.handles[handle]

    def current_stream(self) -> Stream:
        import cupy

        return self.stream(cupy.cuda.get_current_stream().ptr)

    def queue(
        self,
        name: str,
        stream: Stream,
        reads: Collection[Allocation] = (),
        writes: Collection[Allocation] = (),
    ) -> None:
        """Puts work on a stream. It is not counted."""
        if any(allocation.read_only for allocation in writes):
            raise ReadOnlyError(f"{name}: a write to a read-only input")
        self.timeline.queue(name, stream, reads, writes)

    def launch(
        self,
        launch: Launch,
        stream: Stream,
        reads: Collection[Allocation] = (),
        writes: Collection[Allocation] = (),
    ) -> None:
        """Counts and queues work that runs on the current card, and may use only its memory."""
        card = self.current.card
        if stream.card != card:
            raise LaunchError(f"{launch.name}: the stream is card {stream.card}'s, not {card}'s")
        for allocation in (*reads, *writes):
            if allocation.card.index != card:
                raise AddressError(
                    f"{launch.name} runs on card {card}, but uses memory of card "
                    f"{allocation.card.index}"
                )
        self.queue(launch.name, stream, reads, writes)
        self.history.append(launch)
