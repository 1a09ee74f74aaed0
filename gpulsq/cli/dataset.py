"""The rows of all the files as checked blocks of numbers and labels."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from gpulsq.cli.columns import Roles
from gpulsq.cli.messages import CommandError, Exit, listed, quoted
from gpulsq.cli.suspicions import Spellings, Totals
from gpulsq.cli.tables import Table, TextTable

# Blocks have one size whatever the reader delivers, so equal rows give equal bits in any format.
BLOCK_NUMBERS = 1 << 19
LEAST_BLOCK_ROWS = 2048  # for a wide file, where each block costs a d x d factorization


class Block(NamedTuple):
    numbers: np.ndarray  # (rows, len(roles.numbers)), NaN where missing
    labels: list[np.ndarray]  # (rows,) for each of roles.labels


class Dataset:
    """Every value is judged here, where its file, row and column are still known.

    Attributes:
        rows: how many rows the files hold, once they have been read.
        gaps: by column, how many values were missing in rows that count.
        warnings: what looked wrong, but could be fitted.
    """

    def __init__(
        self, tables: Sequence[Table], roles: Roles, missing: str, all_features: bool
    ) -> None:
        self.tables, self.roles, self.missing = tables, roles, missing
        # A column with no name cannot be a feature, so it must be empty or be left out on purpose.
        self.all_features = all_features
        self.watch_unnamed = all_features and "" not in roles.excluded
        self.rows = 0
        self.gaps: Counter[str] = Counter()
        self.warnings: list[str] = []
        # The rank rule allows for the rounding of features that are stored in single precision.
        self.single = bool(roles.features) and all(
            table.is_single(table.names.index(name))
            for table in tables
            for name in roles.features or []
        )

    def blocks(self, advance: Callable[[int], object]) -> Iterator[Block]:
        """One pass over the files. `advance` is told how many rows have just been read."""
        self.rows, self.gaps, self.warnings = 0, Counter(), []
        spellings = [Spellings(name) for name in self.roles.labels]
        width = len(self.roles.numbers)
        size = max(BLOCK_NUMBERS // (width + 8 * len(self.roles.labels)), LEAST_BLOCK_ROWS)
        numbers, filled = np.empty((size, width), order="F"), 0
        labels: list[list[str]] = [[] for _ in self.roles.labels]
        for table in self.tables:
            for columns, texts in self._checked(table, advance):
                for spelling, text in zip(spellings, texts, strict=True):
                    spelling.add(text)
                start, count = 0, len(columns[0])
                while start < count:
                    stop = min(count, start + size - filled)
                    for at, column in enumerate(columns):
                        numbers[filled : filled + stop - start, at] = column[start:stop]
                    for gathered, text in zip(labels, texts, strict=True):
                        gathered += text[start:stop]
                    filled, start = filled + stop - start, stop
                    if filled == size:
                        yield Block(numbers, list(map(_label_array, labels)))
                        numbers, filled = np.empty_like(numbers), 0
                        labels = [[] for _ in labels]
        if not self.rows:
            raise CommandError(Exit.DATA, f"{self.tables[0].path} has no rows of data.")
        self.warnings += filter(None, (spelling.warning() for spelling in spellings))
        if filled:
            yield Block(numbers[:filled], list(map(_label_array, labels)))

    def _checked(
        self, table: Table, advance: Callable[[int], object]
    ) -> Iterator[tuple[list[np.ndarray], list[list[str]]]]:
        roles, place = self.roles, {name: at for at, name in enumerate(table.names)}
        unnamed = [at for at, name in enumerate(table.names) if self.watch_unnamed and not name]
        filled = " OR ".join(f"{table.notation.label(f'c{at}')} <> ''" for at in unnamed)
        selected = [
            *(table.number(place[name]) for name in roles.numbers),
            *(table.notation.label(f"c{place[name]}") for name in roles.labels),
        ]
        width, first = len(roles.numbers), 0
        totals = Totals(width)
        with closing(table.batches(selected, filled or "false")) as batches:
            for batch in batches:
                columns = [batch.numbers(at) for at in range(width)]
                texts = [batch.texts(width + at) for at in range(len(roles.labels))]
                faulty = batch.numbers(len(selected))
                if faulty.any():
                    row = first + int(faulty.argmax())
                    batches.close()
                    raise _bad_row(table, row, unnamed)
                if fault := self._first_fault(columns, texts, totals.add(columns)):
                    row, name, value = fault
                    batches.close()  # which frees the connection to look the row up
                    raise self._bad_value(table, first + row, name, value)
                first += batch.rows
                self.rows += batch.rows
                advance(batch.rows)
                yield _with_labels(columns, texts)
        if totals.ends_in_total():
            self.warnings.append(
                f"the last row of {table.path} is the sum of the others. If it is a total, remove "
                "it: it has been read as data"
            )

    def _first_fault(
        self, columns: list[np.ndarray], texts: list[list[str]], suspect: np.ndarray
    ) -> tuple[int, str, float] | None:
        """The row, column and value of the first cell that cannot be used. Counts the gaps."""
        roles, faults = self.roles, []
        counts = columns[-1] != 0 if roles.weights else np.True_
        if roles.weights and (negative := columns[-1] < 0).any():
            row = int(negative.argmax())
            faults.append((row, roles.weights[0], float(columns[-1][row])))
        suspects = [(roles.numbers[at], columns[at]) for at in suspect.nonzero()[0]]
        for name, text in zip(roles.labels, texts, strict=True):
            if "" in text:
                suspects.append((name, np.where(_present(text), 0.0, np.nan)))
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


def _bad_row(table: Table, row: int, unnamed: list[int]) -> CommandError:
    cells = table.cells(row)
    place = f"{table.path}, data row {row + 1:,}"
    for at in unnamed:
        if (cell := cells[at] or "").strip():
            return CommandError(
                Exit.DATA,
                f"{place}: column {at + 1} has no name, but holds {quoted(cell)}. Name it, or "
                "leave it out with --exclude '' or --features.",
            )
    written = [cell for cell in cells if cell is not None]
    long = isinstance(table, TextTable) and len(written) > len(table.names) and table.comma_advice
    return CommandError(
        Exit.DATA,
        f"{place}: the header has {len(table.names)} cells and this row has {len(written)}: "
        f"{listed(written)}.{long or ''}",
    )


def _present(text: list[str]) -> np.ndarray:
    return np.fromiter(map(bool, text), bool, len(text))


def _with_labels(
    columns: list[np.ndarray], texts: list[list[str]]
) -> tuple[list[np.ndarray], list[list[str]]]:
    """Without the rows that lack a label. They have weight zero or have been counted as gaps."""
    if not any("" in text for text in texts):
        return columns, texts
    kept = np.logical_and.reduce([_present(text) for text in texts]).nonzero()[0]
    return [column[kept] for column in columns], [[text[at] for at in kept] for text in texts]


def _label_array(labels: list[str]) -> np.ndarray:
    return np.array(labels, dtype=object)
