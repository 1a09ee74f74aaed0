"""The order of work on streams.

All work runs at once. Vector clocks record what a card would have been told to finish first, so an
access that a card could reorder raises `RaceError` every time. This is stricter than CUDA in two
ways: the default stream orders nothing on other streams, and an allocation counts as a whole.
"""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tests.emulator.errors import RaceError

if TYPE_CHECKING:
    from tests.emulator.memory import Allocation

# For each stream, the tick of the last work on it that is covered.
Clock = dict["Stream", int]


def merge(clock: Clock, other: Clock) -> None:
    for stream, tick in list(other.items()):
        if clock.get(stream, 0) < tick:
            clock[stream] = tick


@dataclass(eq=False)
class Stream:
    card: int
    clock: Clock = field(default_factory=dict)  # what precedes the work that is queued next
    freed: Clock = field(default_factory=dict)  # the last uses of the memory in its pool
    last_download: int = 0  # its tick

    def recycle(self, uses: Clock) -> None:
        merge(self.freed, uses)


@dataclass(eq=False)
class Event:
    card: int
    clock: Clock = field(default_factory=dict)


class Timeline:
    """Hands out ticks, and knows which work the host has seen finish."""

    def __init__(self) -> None:
        self._ticks = itertools.count(1)
        self.restart()

    def restart(self) -> None:
        """Takes all work so far as finished."""
        self._start = next(self._ticks)
        self._finished: Clock = {}
        self._callbacks: list[tuple[Stream, int, Callable[[], None]]] = []

    def covers(self, known: Clock, work: Clock) -> bool:
        """Whether all of `work` is finished, or comes before `known`."""
        for stream, tick in work.items():
            if tick > known.get(stream, 0) and tick > self._finished.get(stream, self._start):
                return False
        return True

    def is_finished(self, work: Clock) -> bool:
        return self.covers({}, work)

    def queue(
        self,
        name: str,
        stream: Stream,
        reads: Iterable["Allocation"],
        writes: Iterable["Allocation"],
    ) -> None:
        """Adds one operation, after checking that all it conflicts with comes before it."""
        stream.clock[stream] = tick = next(self._ticks)
        for allocation in reads:
            if not self.covers(stream.clock, allocation.writes):
                raise RaceError(f"{name} reads memory that another stream may still be writing")
            allocation.uses[stream] = tick
        for allocation in writes:
            if not self.covers(stream.clock, allocation.uses):
                raise RaceError(f"{name} writes memory that another stream may still be using")
            allocation.uses[stream] = allocation.writes[stream] = tick

    def when_finished(self, stream: Stream, callback: Callable[[], None]) -> None:
        """Calls back when the host learns that the work so far on `stream` is done."""
        self._callbacks.append((stream, stream.clock[stream], callback))

    def finish(self, work: Clock) -> None:
        """The host has waited for `work`."""
        merge(self._finished, {s: tick for s, tick in list(work.items()) if tick > self._start})
        waiting, self._callbacks = self._callbacks, []
        for stream, tick, callback in waiting:
            if tick <= self._finished.get(stream, 0):
                callback()
            else:
                self._callbacks.append((stream, tick, callback))
