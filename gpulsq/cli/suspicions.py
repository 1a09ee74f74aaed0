"""Warnings about data that can be fitted as they are, but are probably not what was meant."""

import unicodedata
from collections.abc import Sequence

import numpy as np

from gpulsq.cli.messages import quoted

TOTAL_TOLERANCE = 1e-3  # a sheet's total is the sum of its cells before they were rounded
LEAST_ROWS_ABOVE_TOTAL = 4  # among fewer, a sum comes up by chance
MOST_LABELS = 100_000  # more are identifiers, which nobody typed


class Totals:
    """Whether a file's last row is the sum of the others, whatever it is labelled."""

    def __init__(self, width: int) -> None:
        self.sums, self.last, self.rows = np.zeros(width), np.zeros(width), 0

    def add(self, columns: Sequence[np.ndarray]) -> np.ndarray:
        """Also says which columns may hold a value that is not finite, which the sums reveal."""
        with np.errstate(all="ignore"):
            sums = np.array([column.sum() for column in columns])
            suspect = ~np.isfinite(sums)
            for at in suspect.nonzero()[0]:
                sums[at] = np.nansum(columns[at])
            self.sums += sums
        self.last = np.array([column[-1] for column in columns])
        self.rows += len(columns[0])
        return suspect

    def ends_in_total(self) -> bool:
        with np.errstate(all="ignore"):
            summed = np.abs(self.sums - 2 * self.last) < TOTAL_TOLERANCE * np.abs(self.last)
        return self.rows > LEAST_ROWS_ABOVE_TOTAL and 2 * int(summed.sum()) > len(summed)


class Spellings:
    """Labels that differ only in letter case, width or a full stop, such as North and north."""

    def __init__(self, column: str) -> None:
        self.column = column
        self.seen: set[str] = set()

    def add(self, labels: Sequence[str]) -> None:
        if len(self.seen) < MOST_LABELS:
            self.seen.update(labels)

    def warning(self) -> str | None:
        firsts: dict[str, str] = {}
        for label in sorted(self.seen):
            plain = unicodedata.normalize("NFKC", label).casefold().rstrip(".").strip()
            if (first := firsts.setdefault(plain, label)) != label:
                return (
                    f"column {quoted(self.column)} has both {quoted(first)} and {quoted(label)}, "
                    "which count as different labels"
                )
        return None
