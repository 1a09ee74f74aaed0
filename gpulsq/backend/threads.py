"""CPU threads: our own pool for blocks that fit in cache, or the BLAS's for large matrices.

The BLAS's thread count is process-wide and changes its rounding. So callers that want it at one
thread and callers that want it on every usable core take turns, and the last one out restores it.
"""

import contextvars
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from threadpoolctl import ThreadpoolController

from gpulsq.backend.cores import usable_cores
from gpulsq.backend.protocol import Item, Part

RUNS_PER_WORKER = 8  # enough to even out a slow thread

# None outside any turn. Inside one, how many threads `each` may use: 1 within a worker.
_workers: contextvars.ContextVar[int | None] = contextvars.ContextVar("workers", default=None)
_cancelled: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar(
    "cancelled", default=None
)


class _Pool:
    """Daemon threads. `ThreadPoolExecutor` refuses work once the main thread has ended."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[tuple[Future[None], Callable[[], None]]] = queue.SimpleQueue()
        self.threads, self.growing = 0, threading.Lock()

    def offer(self, work: Callable[[], None], count: int) -> list[Future[None]]:
        """Have up to `count` threads run `work`, each in a copy of the caller's context."""
        with self.growing, suppress(RuntimeError):  # at exit, Python may start no more threads
            while self.threads < count:
                name = f"gpulsq_{self.threads}"
                threading.Thread(target=self._serve, name=name, daemon=True).start()
                self.threads += 1
        futures = [Future[None]() for _ in range(min(count, self.threads))]
        for future in futures:
            self.jobs.put((future, partial(contextvars.copy_context().run, work)))
        return futures

    def _serve(self) -> None:
        while True:
            self._run(*self.jobs.get())  # in a call, so that no job outlives its run

    @staticmethod
    def _run(future: Future[None], work: Callable[[], None]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                work()
                future.set_result(None)
            except BaseException as error:
                future.set_exception(error)


class _Turns:
    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.holders = 0
        self.waiting = {True: 0, False: 0}
        self.own_threads = False
        self.saved: list[tuple[Any, int]] = []
        self.libraries: list[Any] | None = None
        self.saw_scipy = False
        self.workers = 1
        self.pool = _Pool()

    def enter(self, own_threads: bool) -> int:
        with self.changed:
            self.waiting[own_threads] += 1
            try:
                # Let the other kind through first, or a steady stream of ours would starve it.
                if self.holders and self.waiting[not own_threads]:
                    self.changed.wait()
                self.changed.wait_for(lambda: not self.holders or self.own_threads == own_threads)
            finally:
                self.waiting[own_threads] -= 1
            if not self.holders:
                self.own_threads = own_threads
                self.hold_blas()
            self.holders += 1
            return self.workers

    def leave(self) -> None:
        with self.changed:
            self.holders -= 1
            if not self.holders:
                self.release_blas()
                self.changed.notify_all()

    def hold_blas(self) -> None:
        # SciPy brings a BLAS of its own, and may be imported after the first turn.
        if self.libraries is None or self.saw_scipy != ("scipy.linalg" in sys.modules):
            self.saw_scipy = "scipy.linalg" in sys.modules
            self.libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        counts, cores = [library.num_threads for library in self.libraries], usable_cores()
        # The user's limit on the BLAS (OMP_NUM_THREADS, threadpoolctl) is our limit too.
        self.workers = min([cores, *counts])
        most = 1 if self.own_threads else cores  # the BLAS knows nothing of a CPU quota
        self.saved = [pair for pair in zip(self.libraries, counts, strict=True) if pair[1] > most]
        for library, _ in self.saved:
            library.set_num_threads(most)

    def release_blas(self) -> None:
        for library, count in self.saved:
            library.set_num_threads(count)
        self.saved = []


_turns = _Turns()


def _start_afresh() -> None:
    """A forked child has none of its parent's threads, but inherits their hold on the BLAS."""
    global _turns
    _turns.release_blas()
    _turns = _Turns()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)


@contextmanager
def turn(own_threads: bool) -> Iterator[None]:
    """Inside, either `each` or the BLAS runs in parallel. A nested turn keeps the outer choice."""
    if _workers.get() is not None:
        yield
        return
    turns = _turns
    workers = turns.enter(own_threads)
    token = _workers.set(workers if own_threads else 1)
    try:
        yield
    finally:
        _workers.reset(token)
        turns.leave()


@contextmanager
def own_pool() -> Iterator[None]:
    """Within a turn, lets `each` run in parallel although the BLAS could."""
    within_worker = _cancelled.get() is not None
    token = _workers.set(_workers.get() and (1 if within_worker else _turns.workers))
    try:
        yield
    finally:
        _workers.reset(token)


def each(work: Callable[[Item], Part], items: Sequence[Item]) -> list[Part]:
    """`work` on every item. If several fail, the earliest item's error is the one raised."""
    workers = min(_workers.get() or 1, len(items))
    if workers <= 1:
        return [_unless_cancelled(work, item) for item in items]

    results: list[Any] = [None] * len(items)
    errors: dict[int, Exception] = {}
    positions = iter(range(len(items)))
    cancelled = threading.Event()

    def drain() -> None:
        _workers.set(1)
        _cancelled.set(cancelled)
        while not errors and (position := next(positions, None)) is not None:
            try:
                results[position] = _unless_cancelled(work, items[position])
            except Exception as error:
                errors[position] = error

    helpers = _turns.pool.offer(drain, workers - 1)
    try:
        contextvars.copy_context().run(drain)
        wait([helper for helper in helpers if not helper.cancel()])
    except BaseException:  # Ctrl-C: the helpers stop at their next block
        cancelled.set()
        wait([helper for helper in helpers if not helper.cancel()])
        raise
    if errors:
        raise errors[min(errors)]
    return results


def fold(
    work: Callable[[Item], Part], items: Sequence[Item], combine: Callable[[Part, Part], Part]
) -> Part:
    """Combine `work` on the items pairwise. The tree is the same for any number of threads."""
    whole, workers = range(len(items)), _workers.get() or 1
    runs, parents = [whole], dict[range, range]()
    while workers > 1 and len(runs) < min(RUNS_PER_WORKER * workers, len(items)):
        parents |= {half: run for run in runs if len(run) > 1 for half in _halves(run)}
        runs = [half for run in runs for half in _halves(run)]
    waiting: dict[range, Part] = {}  # by parent: the half that finished first
    lock = threading.Lock()

    def climb(run: range) -> None:
        """Halves are combined as soon as both are there, so that few are alive at a time."""
        part = _total(work, items, combine, run)
        while run != whole:
            parent = parents[run]
            with lock:
                if parent not in waiting:
                    waiting[parent] = part
                    return
                other = waiting.pop(parent)
            part = combine(part, other) if run.start == parent.start else combine(other, part)
            run = parent
        waiting[whole] = part

    each(climb, runs)
    return waiting.pop(whole)


def fold_in_turn(
    work: Callable[[Item], Part], items: Sequence[Item], combine: Callable[[Part, Part], Part]
) -> Part:
    """The tree of `fold` on this thread alone. A chain's error would grow with the items."""
    return _total(work, items, combine, range(len(items)))


def _halves(run: range) -> list[range]:
    return [run] if len(run) == 1 else [run[: len(run) // 2], run[len(run) // 2 :]]


def _total(
    work: Callable[[Item], Part],
    items: Sequence[Item],
    combine: Callable[[Part, Part], Part],
    run: range,
) -> Part:
    if len(run) == 1:
        return _unless_cancelled(work, items[run[0]])
    return combine(*(_total(work, items, combine, half) for half in _halves(run)))


def _unless_cancelled(work: Callable[[Item], Part], item: Item) -> Part:
    cancelled = _cancelled.get()
    if cancelled is not None and cancelled.is_set():
        raise InterruptedError
    return work(item)
