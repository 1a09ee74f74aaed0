"""The rows of all the files as checked blocks of numbers and labels."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from gpulsq.cli.columns import Roles
from gpulsq.cli.engine import Rows
from gpulsq.cli.messages import CommandError, Exit, listed, quoted
from gpulsq.cli.suspicions import TOTAL_LABEL, Spellings, Totals
from gpulsq.cli.tables import Table, TextTable

# Blocks have one size whatever the reader delivers, so a file always gives the same bits.
BLOCK_NUMBERS = 1 << 19
LEAST_BLOCK_ROWS = 2048  # for a wide file, where each block costs a d x d factorization
MALFORMED, TOTAL = 1, 2  # a row's flags
CAPTION_COLUMNS = 2  # "Total" is written at the left
KEEP_TOTALS = "Remove it, or pass --keep-totals if it is data."


@dataclass
class Dataset:
    """Every value is judged here, where its file, row and column are still known."""

    tables: Sequence[Table]
    roles: Roles
    missing: str
    all_features: bool
    keep_totals: bool
    exact_labels: bool
    # Once the files have been read: their rows, and by column the gaps in rows that count.
    rows: int = 0
    gaps: Counter[str] = field(default_factory=Counter)

    def is_single(self) -> bool:
        """The rank rule allows for the rounding of features stored in single precision."""
        features = self.roles.features or []
        return bool(features) and all(
            table.is_single(table.names.index(name)) for table in self.tables for name in features
        )

    def blocks(self, advance: Callable[[int], object]) -> Iterator[Rows]:
        """One pass over the files. `advance` is told how many rows have just been read."""
        self.rows, self.gaps = 0, Counter()
        spellings = [Spellings(name) for name in self.roles.labels]
        width = len(self.roles.numbers)
        size = max(BLOCK_NUMBERS // (width + 8 * len(self.roles.labels)), LEAST_BLOCK_ROWS)
        block, filled = Rows(np.empty((size, width)), [[] for _ in spellings]), 0
        for table in self.tables:
            for numbers, labels in self._checked(table, advance):
                for spelling, texts in zip(spellings, labels, strict=True):
                    spelling.add(texts)
                start = 0
                while start < len(numbers):
                    stop = min(len(numbers), start + size - filled)
                    block.numbers[filled : filled + stop - start] = numbers[start:stop]
                    for gathered, texts in zip(block.labels, labels, strict=True):
                        gathered += texts[start:stop]
                    filled, start = filled + stop - start, stop
                    if filled == size:
                        yield block
                        block, filled = Rows(np.empty((size, width)), [[] for _ in labels]), 0
        if not self.rows:
            raise CommandError(Exit.DATA, f"{self.tables[0].path} has no rows of data.")
        for spelling in [] if self.exact_labels else spellings:
            spelling.check()
        if filled:
            yield Rows(block.numbers[:filled], block.labels)

    def _checked(self, table: Table, advance: Callable[[int], object]) -> Iterator[Rows]:
        roles, place = self.roles, {name: at for at, name in enumerate(table.names)}
        # A column with no name cannot be a feature, so it must be empty or be left out on purpose.
        watch = self.all_features and "" not in roles.excluded
        unnamed = [at for at, name in enumerate(table.names) if watch and not name]
        batches = table.batches(
            [table.number(place[name]) for name in roles.numbers],
            [table.notation.label(f"c{place[name]}") for name in roles.labels],
            self._flag(table, unnamed),
        )
        first, totals = 0, Totals()
        with closing(batches):
            for flagged, labels in batches:
                numbers, flags = flagged[:, :-1], flagged[:, -1]
                counts = numbers[:, -1] != 0 if roles.weights else np.ones(len(numbers), bool)
                odd = (flags == MALFORMED) | ((flags == TOTAL) & counts)
                if odd.any():
                    row = int(odd.argmax())
                    batches.close()  # which frees the connection to look the row up
                    raise _bad_row(table, first + row, flags[row], unnamed)
                sums = _column_sums(numbers)
                if fault := self._first_fault(numbers, sums, labels, counts):
                    row, name, value = fault
                    batches.close()
                    raise self._bad_value(table, first + row, name, value)
                first += len(numbers)
                self.rows += len(numbers)
                advance(len(numbers))
                unlabelled = any("" in texts for texts in labels)
                if unlabelled:  # they have been counted as gaps
                    kept = np.logical_and.reduce(list(map(_present, labels)))
                    numbers, counts = numbers[kept], counts[kept]
                    labels = [list(compress(texts, kept)) for texts in labels]
                counted = numbers if counts.all() else numbers[counts]
                whole = counted is numbers and not unlabelled
                totals.add(counted, sums if whole else _column_sums(counted))
                yield Rows(numbers, labels)
        if not self.keep_totals and (end := totals.find()):
            raise CommandError(
                Exit.DATA, f"The {end} row of {table.path} is the sum of the others. {KEEP_TOTALS}"
            )

    def _flag(self, table: Table, unnamed: list[int]) -> str:
        cases = [f"WHEN {table.notation.label(f'c{at}')} <> '' THEN {MALFORMED}" for at in unnamed]
        if isinstance(table, TextTable) and not self.keep_totals:
            fitted = {*self.roles.numbers, *self.roles.group}  # a group of totals spoils no other
            spare = [at for at, name in enumerate(table.names) if name not in fitted]
            cases += [
                f"WHEN regexp_full_match(c{at}, '{TOTAL_LABEL}') THEN {TOTAL}"
                for at in spare[:CAPTION_COLUMNS]
            ]
        return f"CASE {' '.join(cases)} ELSE 0 END" if cases else "0"

    def _first_fault(
        self, numbers: np.ndarray, sums: np.ndarray, labels: list[list[str]], counts: np.ndarray
    ) -> tuple[int, str, float] | None:
        """The row, column and value of the first cell that cannot be used. Counts the gaps."""
        roles, names, faults = self.roles, self.roles.numbers, []
        if roles.weights and (negative := numbers[:, -1] < 0).any():
            row = int(negative.argmax())
            faults.append((row, roles.weights[0], float(numbers[row, -1])))
        suspects = [(names[at], numbers[:, at]) for at in np.flatnonzero(~np.isfinite(sums))]
        for name, texts in zip(roles.labels, labels, strict=True):
            if "" in texts:
                suspects.append((name, np.where(_present(texts), 0.0, np.nan)))
        for name, column in suspects:
            gaps = np.isnan(column) & counts
            self.gaps[name] += int(gaps.sum())
            bad = (np.isinf(column) & counts) | (gaps & (self.missing == "raise"))
            if bad.any():
                row = int(bad.argmax())
                faults.append((row, name, float(column[row])))
        return min(faults, key=lambda fault: fault[0], default=None)

    def _bad_value(self, table: Table, row: int, name: str, value: float) -> CommandError:
        cell = table.cells(row)[table.names.index(name)] or ""
        if math.isnan(value):
            what = f"has the missing value {quoted(cell)}" if cell.strip() else "is empty"
            remedy = "Pass --missing drop to leave such rows out."
        elif math.isfinite(value):
            what, remedy = f"has the weight {quoted(cell)}", "Weights must be zero or more."
        else:
            what = f"has {quoted(cell)}, which is not a finite number"
            remedy = table.notation.advice(cell) or (
                "Correct it, or pass it to --na if it marks a missing value."
            )
            if self.all_features and name in (self.roles.features or []):
                remedy += " To leave the column out, use --exclude or --features."
        return CommandError(
            Exit.DATA, f"{table.path}, data row {row + 1:,}: column {quoted(name)} {what}. {remedy}"
        )


def _bad_row(table: Table, row: int, flag: float, unnamed: list[int]) -> CommandError:
    cells = table.cells(row)
    place = f"{table.path}, data row {row + 1:,}"
    written = [cell for cell in cells if cell is not None]
    if flag == TOTAL:
        return CommandError(Exit.DATA, f"{place} is a total: {listed(written, 4)}. {KEEP_TOTALS}")
    for at in unnamed:
        if (cell := cells[at] or "").strip():
            return CommandError(
                Exit.DATA,
                f"{place}: column {at + 1} has no name, but holds {quoted(cell)}. Name it, or "
                "leave it out with --exclude '' or --features.",
            )
    long = isinstance(table, TextTable) and len(written) > len(table.names) and table.comma_advice
    return CommandError(
        Exit.DATA,
        f"{place}: the header has {len(table.names)} cells and this row has {len(written)}: "
        f"{listed(written)}.{long or ''}",
    )


def _column_sums(numbers: np.ndarray) -> np.ndarray:
    return np.einsum("ij->j", numbers)  # on short rows, several times as fast as `sum`


def _present(text: list[str]) -> np.ndarray:
    return np.fromiter(map(bool, text), bool, len(text))
