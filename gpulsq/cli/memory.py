"""Refusing a job that cannot fit, before the kernel ends it without a word."""

import math
import os
from contextlib import suppress

from gpulsq.backend.cores import cgroup_folders
from gpulsq.cli.messages import CommandError, Exit

# The fewest d x d arrays that are alive at once: a Gram matrix, its factor, an inverse, a product.
FACTOR_COPIES = 4


def usable_bytes() -> float:
    """The machine's memory, or the container's limit. Infinite where neither is known."""
    limits = [math.inf]
    with suppress(AttributeError, OSError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for folder in cgroup_folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def require(order: int, result_numbers: int, remedy: str, itemsize: int = 8) -> None:
    needed = itemsize * (FACTOR_COPIES * order**2 + result_numbers)
    if needed > (usable := usable_bytes()):
        raise CommandError(
            Exit.MEMORY,
            f"The {order:,} x {order:,} factor and the results need at least "
            f"{needed / 1e9:,.1f} GB of memory, and there are {usable / 1e9:,.1f} GB. {remedy}",
        )
