"""How much of what a warp fetches from global memory it uses.

A request is one load instruction executed by one warp. Lanes run one at a time here, so requests
are pieced together: after each barrier of the whole warp, the k-th load that each lane makes on one
line of the PTX belongs to the same request.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tests.emulator import memory

SECTOR_SIZE = 32
WARP_SIZE = 32

# `struct logged_load` in native/global.c.
LOGGED_LOAD = np.dtype(
    [("address", "u8"), ("size", "u4"), ("line", "u4"), ("thread", "u4"), ("converged_at", "u4")]
)


@dataclass(frozen=True)
class Loads:
    """The requests that one load instruction made of one allocation, in one launch."""

    line: int  # of the PTX
    allocation: int  # its number
    used: int  # distinct bytes, summed over the requests
    fetched: int  # the bytes of the distinct sectors, likewise


def efficiency(loads: Iterable[Loads]) -> float:
    loads = list(loads)
    if not loads:
        raise ValueError("No kernel loaded from there while `log_loads` was set.")
    return sum(each.used for each in loads) / sum(each.fetched for each in loads)


def _differs_from_previous(*sorted_keys: np.ndarray) -> np.ndarray:
    differs = np.zeros(len(sorted_keys[0]), bool)
    differs[:1] = True
    for key in sorted_keys:
        differs[1:] |= key[1:] != key[:-1]
    return differs


def _occurrences(*keys: np.ndarray) -> np.ndarray:
    """For each entry, how many earlier ones have the same keys."""
    order, positions = np.lexsort(keys), np.arange(len(keys[0]))
    first = _differs_from_previous(*(key[order] for key in keys))
    counts = np.empty_like(positions)
    counts[order] = positions - np.maximum.accumulate(np.where(first, positions, 0))
    return counts


def summarise(log_address: int, count: int) -> tuple[Loads, ...]:
    """Reduces the log of one launch."""
    if not count:
        return ()
    log = memory.host_bytes(log_address, count * LOGGED_LOAD.itemsize).view(LOGGED_LOAD)
    turn = _occurrences(log["line"], log["thread"], log["converged_at"])
    reads = log["size"] > 0  # a cp.async that only fills with zeros keeps its lane in step
    log, turn = log[reads], turn[reads]
    request = (turn, log["line"], log["thread"] // WARP_SIZE, log["converged_at"])
    order = np.lexsort((log["address"], *request))
    log, request = log[order], [key[order] for key in request]
    used = log["size"] * _differs_from_previous(log["address"], *request)
    fetched = SECTOR_SIZE * _differs_from_previous(log["address"] // SECTOR_SIZE, *request)

    allocations = (log["address"] >> memory.OFFSET_BITS).astype(np.int64)
    sites, site = np.unique(allocations << 32 | log["line"], return_inverse=True)
    totals = zip(sites.tolist(), np.bincount(site, used), np.bincount(site, fetched), strict=True)
    return tuple(Loads(key % 2**32, key >> 32, int(u), int(f)) for key, u, f in totals)
