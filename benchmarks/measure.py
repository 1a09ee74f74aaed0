"""Timing a contender, checking its answer and measuring its memory."""

import statistics
import time
import traceback
import tracemalloc
import warnings
from dataclasses import dataclass

MOST_REPEATS = 2000
# A thread pool counts as idle once the process uses under a tenth of a core for this long.
IDLE_SECONDS = 0.02


@dataclass
class Outcome:
    """One contender on one case. Without `seconds`, `note` says why there is no time."""

    seconds: float | None = None
    error: float | None = None
    wrong: bool = False
    note: str = ""
    output_bytes: int = 0
    workspace: int | None = None
    # The traceback of a failure, or the warnings of a call that has a time.
    details: str = ""

    @property
    def skipped(self):
        return self.note.startswith("skipped")


def wait_until_idle():
    """BLAS and OpenMP threads spin after a call, and would take cores from the next contender."""
    for _ in range(50):
        before = time.process_time()
        time.sleep(IDLE_SECONDS)
        if time.process_time() - before < IDLE_SECONDS / 10:
            return


def _timed(run, wait):
    wait()
    start = time.perf_counter()
    result = run()
    wait()
    return time.perf_counter() - start, result


def times(run, budget, wait=lambda: None):
    """The times of as many runs as fit in `budget` seconds, and of at least one."""
    found, deadline = [], time.perf_counter() + budget
    while not found or (time.perf_counter() + found[-1] < deadline and len(found) < MOST_REPEATS):
        found.append(_timed(run, wait)[0])
    return found


def workspace(run):
    """Peak bytes allocated through Python and NumPy, less those that the result still holds."""
    tracemalloc.start()
    try:
        _result = run()
        held, peak = tracemalloc.get_traced_memory()
        return peak - held
    finally:
        tracemalloc.stop()


def measure(case, contender, data, budget, wait=lambda: None):
    """The median time after one untimed run, which also gives the answer that is checked."""
    data = contender.data(data)
    try:
        with warnings.catch_warnings(record=True, action="default") as warned:
            call = contender.prepare(data)
            wait_until_idle()
            x = call.x(_timed(call.run, wait)[1])
            outcome = Outcome(error=data.error(x), output_bytes=getattr(x, "nbytes", 0))
            del x
            outcome.wrong = outcome.error > case.allowed_error(contender)
            wait_until_idle()
            outcome.seconds = statistics.median(times(call.run, budget, wait))
    except Exception as failure:
        missing = isinstance(failure, ImportError) and contender.role != "ours"
        reason = f"{type(failure).__name__}: {failure}".splitlines()[0][:120]
        if missing:
            return Outcome(note=f"skipped: {reason}")
        return Outcome(note=f"failed: {reason}", details=traceback.format_exc())
    outcome.details = "\n".join(dict.fromkeys(f"Warning: {each.message}" for each in warned))
    return outcome
