"""One pass over one file. Every value is judged here, where its row and column are still known."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpulsq.cli import arrow, workers
from gpulsq.cli.columns import Roles
from gpulsq.cli.messages import CommandError, Exit, listed, quoted
from gpulsq.cli.notation import MISSING_MARKERS, looks_numeric
from gpulsq.cli.records import Cells
from gpulsq.cli.suspicions import TOTAL_LABEL, Totals
from gpulsq.cli.tables import Table
from gpulsq.cli.text import TextTable

CAPTION_COLUMNS = 2  # "Total" is written at the left
KEEP_TOTALS = "Remove it, or pass --keep-totals if it is data."


@dataclass(frozen=True)
class Rules:
    missing: str
    all_features: bool
    keep_totals: bool
    exact_labels: bool


class Rows(NamedTuple):
    numbers: np.ndarray  # (rows, columns), NaN where missing
    labels: np.ndarray  # (rows, columns of labels), of str


class _Block(NamedTuple):
    cells: Cells
    numbers: np.ndarray
    labels: np.ndarray
    captioned: np.ndarray  # (rows,): as a total


class _Fault(NamedTuple):
    row: int  # in its block
    why: str
    heading: bool = False  # whether the row may start another table, whatever it holds


class Scan:
    def __init__(self, table: Table, roles: Roles, rules: Rules) -> None:
        self.table, self.roles, self.rules = table, roles, rules
        self.rows = self._empty_rows = 0
        self.gaps: Counter[str] = Counter()
        self._joined_line: int | None = None
        self._stray_quotes = False
        self._place = {name: at for at, name in enumerate(table.names)}
        columns = list(enumerate(table.names))
        # A column with no name cannot be a feature, so it must be empty or be left out on purpose.
        watch = rules.all_features and "" not in roles.excluded
        self._unnamed = [at for at, name in columns[table.row_names :] if watch and not name]
        fitted = {*roles.numbers, *roles.group}  # a group of totals spoils no other
        spare = [at for at, name in columns if name not in fitted]
        captions = isinstance(table, TextTable) and not rules.keep_totals
        self._captions = spare[:CAPTION_COLUMNS] if captions else []

    def checked(self, advance: Callable[[int], object]) -> Iterator[Rows]:
        totals = Totals()
        for block in self._blocks():
            numbers, labels = block.numbers, block.labels
            counts = numbers[:, -1] != 0 if self.roles.weights else np.ones(len(numbers), bool)
            sums, unlabelled = _column_sums(numbers), labels == ""
            faults = [
                *self._bad_rows(block, counts),
                *self._bad_values(block, sums, unlabelled, counts),
            ]
            if faults:
                raise self._error(block.cells, min(faults, key=lambda fault: fault.row))
            self.rows += len(numbers)
            advance(len(numbers))
            if unlabelled.any():  # they have been counted as gaps
                kept = ~unlabelled.any(axis=1)
                numbers, labels, counts = numbers[kept], labels[kept], counts[kept]
            counted = numbers if counts.all() else numbers[counts]
            totals.add(counted, sums if counted is block.numbers else _column_sums(counted))
            yield Rows(numbers, labels)
        self.table.require_unchanged()
        if self._joined_line and self._stray_quotes:
            raise CommandError(
                Exit.DATA,
                f"{self._joining()}, and the file has stray quotes. Double each quote that is "
                "text, and put its cell in quotes.",
            )
        if not self.rules.keep_totals and (end := totals.find()):
            raise CommandError(
                Exit.DATA,
                f"The {end} row of {self.table.path} is the sum of the others. {KEEP_TOTALS}",
            )

    def notes(self) -> list[str]:
        notes = [f"{self._joining()}: read as one row"] if self._joined_line else []
        if self._empty_rows:
            notes.append(f"{self.table.path}: skipped {self._empty_rows:,} row(s) of empty cells")
        return notes

    def _joining(self) -> str:
        return (
            f"{self.table.path}: quotes in line {self._joined_line} join lines that look like rows"
        )

    def _blocks(self) -> Iterator[_Block]:
        """Up to the last row that is wanted."""
        table, most = self.table, self.table.reading.rows or math.inf
        numbers = [self._place[name] for name in self.roles.numbers]
        texts = [self._place[name] for name in self.roles.labels] + self._unnamed
        with (
            closing(table.blocks(numbers, texts)) as jobs,
            closing(workers.in_order(self._convert, jobs, table.blocks_ahead)) as blocks,
        ):
            for block in blocks:
                cells = block.cells
                self._empty_rows += cells.empty_rows
                self._joined_line = self._joined_line or cells.joined_line
                self._stray_quotes |= cells.stray_quotes
                if self.rows + cells.count >= most:
                    wanted = int(most) - self.rows
                    yield _Block(cells.first(wanted), *(array[:wanted] for array in block[1:]))
                    table.check_rest()
                    return
                yield block

    def _convert(self, job: Callable[[], Cells]) -> _Block:
        cells = job()
        numbers = np.empty((cells.count, len(self.roles.numbers)), order="F")
        labels = np.empty((cells.count, len(self.roles.labels)), object)
        captioned = np.zeros(cells.count, bool)
        if cells.count:
            for at, name in enumerate(self.roles.numbers):
                numbers[:, at] = self.table.numbers(cells, self._place[name])
            for at, name in enumerate(self.roles.labels):
                labels[:, at] = self.table.labels(cells, self._place[name])
            for position in self._captions:
                captioned |= arrow.matches(cells.columns[position], TOTAL_LABEL)
        return _Block(cells, numbers, labels, captioned)

    def _bad_rows(self, block: _Block, counts: np.ndarray) -> Iterator[_Fault]:
        table, cells = self.table, block.cells
        if cells.fault:
            yield _Fault(cells.count, f": {cells.fault}", heading=True)
        for position in self._unnamed if cells.count else []:
            if (row := _first(table.labels(cells, position) != "")) is not None:
                yield _Fault(
                    row,
                    f": column {position + 1} has no name, but holds "
                    f"{quoted(table.row(cells, row)[position].strip())}. Name it, or leave it out "
                    "with --exclude '' or --features.",
                )
        if (row := _first(block.captioned & counts)) is not None:
            written = list(table.row(cells, row).values())
            yield _Fault(row, f" is a total: {listed(written, 4)}. {KEEP_TOTALS}")
        if isinstance(table, TextTable) and (row := table.repeated_header(cells)) is not None:
            yield _Fault(row, " is another header.", heading=True)

    def _bad_values(
        self, block: _Block, sums: np.ndarray, unlabelled: np.ndarray, counts: np.ndarray
    ) -> Iterator[_Fault]:
        """The first cell of each column that cannot be used. Counts the gaps."""
        roles, numbers = self.roles, block.numbers
        if roles.weights and (row := _first(numbers[:, -1] < 0)) is not None:
            yield self._bad_value(block.cells, row, roles.weights[0], numbers[row, -1])
        suspects = [
            (roles.numbers[at], numbers[:, at]) for at in np.flatnonzero(~np.isfinite(sums))
        ]
        for name, gaps in zip(roles.labels, unlabelled.T, strict=True):
            if gaps.any():
                suspects.append((name, np.where(gaps, np.nan, 0.0)))
        for name, column in suspects:
            gaps = np.isnan(column) & counts
            self.gaps[name] += int(gaps.sum())
            bad = (np.isinf(column) & counts) | (gaps & (self.rules.missing == "raise"))
            if (row := _first(bad)) is not None:
                yield self._bad_value(block.cells, row, name, column[row])

    def _bad_value(self, cells: Cells, row: int, name: str, value: float) -> _Fault:
        column = cells.as_written().columns[self._place[name]]
        cell = self.table.texts(column[row : row + 1])[0]
        if math.isnan(value):
            what = f"has the missing value {quoted(cell)}" if cell.strip() else "is empty"
            remedy = "Pass --missing drop to leave such rows out."
        elif math.isfinite(value):
            what, remedy = f"has the weight {quoted(cell)}", "Weights must be zero or more."
        else:
            what = f"has {quoted(cell)}, which is not a finite number"
            remedy = self.table.notation.advice(cell) or (
                "Correct it, or pass it to --na if it marks a missing value."
            )
            if self.rules.all_features and name in (self.roles.features or []):
                remedy += " To leave the column out, use --exclude or --features."
        return _Fault(row, f": column {quoted(name)} {what}. {remedy}")

    def _error(self, cells: Cells, fault: _Fault) -> CommandError:
        message = f"{self.table.path}, data row {self.rows + fault.row + 1:,}{fault.why}"
        if fault.heading or self._is_heading(cells, fault.row):
            start = fault.row
            while self._is_heading(cells, start - 1):
                start -= 1
            if above := self.rows + start:
                message += f" If the table ends before it, --rows {above} reads only that far."
            elif not fault.heading:
                message += " If the row only gives units or more names, remove it."
        return CommandError(Exit.DATA, message)

    def _is_heading(self, cells: Cells, row: int) -> bool:
        """Whether a row may be a footnote, or the title or the header of another table."""
        if not isinstance(self.table, TextTable) or not 0 <= row < cells.count:
            return False
        written = [cell for cell in self.table.row(cells, row).values() if cell.strip()]
        words = [cell for cell in written if cell.strip().lower() not in MISSING_MARKERS]
        if not any(map(looks_numeric, words)):
            return bool(words)
        first = self.table.names[0]
        captioned = first in self.roles.numbers and not looks_numeric(words[0])
        return captioned or words[0].strip() == first


def _first(found: np.ndarray) -> int | None:
    return int(found.argmax()) if found.any() else None


def _column_sums(numbers: np.ndarray) -> np.ndarray:
    return np.einsum("ij->j", numbers)  # on short rows, several times as fast as `sum`
