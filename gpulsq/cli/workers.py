"""Threads that parse and convert the next blocks of a file while the last is fitted."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from gpulsq.backend.cores import usable_cores

MOST_THREADS = 8  # each holds a block, so memory grows with them

Item = TypeVar("Item")
Result = TypeVar("Result")


def thread_count() -> int:
    return min(usable_cores(), MOST_THREADS)


def in_order(
    work: Callable[[Item], Result], items: Iterable[Item], ahead: int
) -> Generator[Result, None, None]:
    """As `map`, with up to `ahead` items in hand beyond one for each thread."""
    threads = thread_count()
    pool = ThreadPoolExecutor(threads)
    waiting: deque[Future[Result]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(work, item))
            if len(waiting) >= threads + ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
