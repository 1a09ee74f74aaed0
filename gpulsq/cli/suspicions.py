"""Data that could be fitted as they are, but are probably not what was meant."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from gpulsq.cli.messages import CommandError, Exit, quoted

# As spreadsheets label them: Total, Subtotal, Grand Total, North Total.
TOTAL_LABEL = r"(?i)\s*((.+ )?(sub-?)?totals?|sum):?\s*"
TOTAL_TOLERANCE = 1e-3  # a sheet's total is the sum of its cells before they were rounded
LEAST_ROWS_BESIDE_TOTAL = 4  # among fewer, a sum comes up by chance
MOST_LABELS = 100_000  # more are identifiers, which nobody typed


class Totals:
    """Whether a file's first or last row is the sum of the others, whatever it is labelled."""

    def __init__(self) -> None:
        self.rows = 0
        self.sums = np.zeros(1)
        self.ends: dict[str, np.ndarray] = {}

    def add(self, numbers: np.ndarray, sums: np.ndarray) -> None:
        """`sums` are those of the columns of `numbers`."""
        if not len(numbers):
            return
        with np.errstate(all="ignore"):
            self.sums = self.sums + (np.nansum(numbers, axis=0) if np.isnan(sums).any() else sums)
        self.ends.setdefault("first", numbers[0].copy())
        self.ends["last"] = numbers[-1].copy()
        self.rows += len(numbers)

    def find(self) -> str | None:
        """Which end it is. Columns such as prices are often averaged in a row of totals."""
        for end, row in self.ends.items() if self.rows > LEAST_ROWS_BESIDE_TOTAL else ():
            with np.errstate(all="ignore"):
                others, close = self.sums - row, TOTAL_TOLERANCE * np.abs(row)
                summed = (np.abs(others - row) < close) & (row != 1)  # not a dummy with two ones
                averaged = np.abs(others / (self.rows - 1) - row) < close
            if 2 * (summed | averaged).sum() > len(row) and 4 * summed.sum() >= len(row):
                return end
        return None


class Spellings:
    """Labels that differ only in case, width, spacing or ending: North and north., 7 and 7.0."""

    def __init__(self, column: str) -> None:
        self.column = column
        self.seen: set[str] = set()

    def add(self, labels: Iterable[str]) -> None:
        if len(self.seen) < MOST_LABELS:
            self.seen.update(labels)

    def check(self) -> None:
        firsts: dict[str, str] = {}
        for label in sorted(self.seen):
            plain = unicodedata.normalize("NFKC", label).casefold()
            plain = re.sub(r"\.0*$", "", re.sub(r"[\s\0]+", " ", plain).strip())
            if (first := firsts.setdefault(plain, label)) != label:
                raise CommandError(
                    Exit.DATA,
                    f"Column {quoted(self.column)} has both {quoted(first)} and {quoted(label)}. "
                    "Spell them alike, or pass --exact-labels if they are different labels.",
                )
