"""Cutting text into rows and cells, so that every line is a row, a blank or a fault.

Python's strict `csv` reader says what the rows are. Arrow's is ten times as fast but passes over
bad quotes, so it gets only blocks whose quotes are regular, and must find the rows counted here.
"""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from gpulsq.cli import arrow
from gpulsq.cli.messages import listed
from gpulsq.cli.notation import COMMON_GAPS

ALIGNED = " \t"  # as a separator, any run of these
LONGEST_CELL = 1 << 24  # characters; an open quote is not followed further
NEWLINE, QUOTE = b'\n"'


@dataclass(frozen=True)
class Cells:
    """Some rows, by column."""

    columns: dict[int, pa.Array]  # by position
    count: int
    fault: str | None = None  # what is wrong with the row after these
    empty_rows: int = 0  # left out: their cells are all blank
    joined_line: int | None = None  # the first row with a cell whose lines all look like rows
    stray_quotes: bool = False
    reread: Callable[[], "Cells"] | None = None  # all as text, if some were converted as read

    def as_written(self) -> "Cells":
        return self.reread() if self.reread else self

    def first(self, count: int) -> "Cells":
        columns = {at: column[:count] for at, column in self.columns.items()}
        return replace(self, columns=columns, count=count, fault=None)


def split_rows(lines: Iterable[str], separator: str, strict: bool = True) -> Any:
    """A `csv.reader`, which also allows spaces around a quoted cell."""
    csv.field_size_limit(LONGEST_CELL)
    if separator == ALIGNED:
        lines = (line.replace("\t", " ").strip(" \n") + "\n" for line in lines)
    elif separator != " ":
        padding = re.compile(f'" +(?={re.escape(separator)}|$)')
        lines = (padding.sub('"', line) if '" ' in line else line for line in lines)
    return csv.reader(
        lines, delimiter=separator[0], skipinitialspace=separator != " ", strict=strict
    )


def is_blank(row: list[str]) -> bool:
    return not "".join(row).strip()


def bad_quote(line: int) -> str:
    return f"line {line} has a quote that is not closed, or not doubled."


@dataclass(frozen=True)
class Grid:
    """The shape that every row must have."""

    separator: str
    width: int  # of the header. Any cells beyond it must be blank
    least: int  # up to its last name
    usual: int  # the cells in most rows
    plain: frozenset[int] = frozenset()  # columns that are likely to hold only plain numbers

    def blocks(self, text: TextIO, line: int, size: int) -> Iterator[Callable[[], Cells]]:
        """Jobs that each parse about `size` characters. `text` is at the start of that line."""
        while block := _whole_lines(text, size):
            data = block.encode()
            survey = self._survey(data)
            if survey is None:
                # Only parsing can tell where such a block's last row ends.
                cells, lines = self._parse_slowly(block, line, rest=text)
                yield partial(replace, cells)
                if cells.fault:
                    return
            else:
                lines, rows = survey
                yield partial(self._parse, data, line, rows)
            line += lines

    def _survey(self, data: bytes) -> tuple[int, int] | None:
        """The lines, and the rows that are not empty. None if Arrow is not to be trusted."""
        if b"\0" in data or data.startswith("\ufeff".encode()):  # it gives these a meaning
            return None
        codes = np.frombuffer(data, np.uint8)
        line_ends = row_ends = np.flatnonzero(codes == NEWLINE)
        if QUOTE in data:
            quotes = np.flatnonzero(codes == QUOTE)
            if self.separator == ALIGNED or not self._are_regular(quotes, codes):
                return None
            outside = np.searchsorted(quotes, line_ends) % 2 == 0
            row_ends = line_ends[outside]
            if not outside.all() and self._may_join_rows(codes, line_ends, outside):
                return None
        return len(line_ends), int(np.count_nonzero(np.diff(row_ends, prepend=-1) > 1))

    def _are_regular(self, quotes: np.ndarray, codes: np.ndarray) -> bool:
        """Whether quotes only enclose whole cells or are doubled, so that they pair off in turn."""
        # A block ends in a line end, which so stands before its first character too.
        outer = codes.take(quotes[::2] - 1).tobytes() + codes.take(quotes[1::2] + 1).tobytes()
        return len(quotes) % 2 == 0 and not outer.translate(None, f'\n"{self.separator}'.encode())

    def _may_join_rows(self, codes: np.ndarray, line_ends: np.ndarray, outside: np.ndarray) -> bool:
        """Whether a row of several lines has a row's worth of separators in its first and last."""
        separators = np.flatnonzero(codes == ord(self.separator))
        full = np.diff(np.searchsorted(separators, line_ends), prepend=0) == self.usual - 1
        starts_row = np.concatenate([[True], outside[:-1]])
        return bool((full[starts_row & ~outside] & full[outside & ~starts_row]).any())

    def _parse(self, data: bytes, line: int, rows: int) -> Cells:
        as_text = cache(partial(self._parse_text, data, line, rows))
        # Converting numbers as they are read saves a quarter of the time, and gives the same bits.
        cells = self._parse_quickly(data, rows, self.plain) if self.plain else None
        if cells is None or _empty_rows(cells).any():
            return as_text()
        return replace(cells, reread=as_text)

    def _parse_text(self, data: bytes, line: int, rows: int) -> Cells:
        cells = self._parse_quickly(data, rows, frozenset())
        if cells is None:
            return self._parse_slowly(data.decode(), line)[0]
        if not (count := int((empty := _empty_rows(cells)).sum())):
            return cells
        columns = {at: arrow.selected(column, ~empty) for at, column in cells.columns.items()}
        return Cells(columns, rows - count, empty_rows=count)

    def _parse_quickly(self, data: bytes, rows: int, numbers: frozenset[int]) -> Cells | None:
        """None unless there are so many rows, all of the usual length."""
        if self.separator == ALIGNED:
            data = b"\n".join(map(b" ".join, map(bytes.split, data.split(b"\n"))))
        types = {
            str(at): pa.float64() if at in numbers else pa.string() for at in range(self.usual)
        }
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(data),
                arrow_csv.ReadOptions(
                    column_names=types, use_threads=False, block_size=len(data) + 1
                ),
                arrow_csv.ParseOptions(delimiter=self.separator[0], newlines_in_values=True),
                arrow_csv.ConvertOptions(
                    column_types=types, null_values=COMMON_GAPS, check_utf8=False
                ),
            )
        except pa.ArrowInvalid:
            return None
        if not rows or table.num_rows != rows:
            return None
        columns = [column.chunk(0) for column in table.columns]
        if not all(arrow.is_blank(column).all() for column in columns[self.width :]):
            return None
        if self.usual < self.width:
            columns += [arrow.from_texts([""] * rows)] * (self.width - self.usual)
        return Cells(dict(enumerate(columns[: self.width])), rows)

    def _parse_slowly(self, block: str, line: int, rest: Iterable[str] = ()) -> tuple[Cells, int]:
        """The rows that start in `block`, and how many lines they take."""
        lines, further = io.StringIO(block).readlines(), list[str]()

        def read_on() -> Iterator[str]:
            for text in rest:
                further.append(text)
                yield text

        reader = split_rows(chain(lines, read_on()), self.separator)
        rows: list[list[str]] = []
        fault, joined_line, empty_rows, dittos = None, None, 0, False
        while (start := reader.line_num) < len(lines):
            try:
                row = next(reader)
            except csv.Error:
                fault = bad_quote(line + start)
                break
            if is_blank(row):
                empty_rows += len(row) >= min(2, self.width)  # a blank line is no row
                continue
            if fault := self._misfit(row, line + start):
                break
            if reader.line_num > start + 1 and self._looks_like_rows(row):
                joined_line = joined_line or line + start
                dittos |= any(map(self._is_between_dittos, row))
            rows.append(row + [""] * (self.width - len(row)))
        texts = zip(*rows, strict=False) if rows else [()] * self.width
        columns = dict(zip(range(self.width), map(arrow.from_texts, texts), strict=False))
        codes = np.frombuffer("".join([block, *further, "\n"]).encode(), np.uint8)
        stray = dittos or not self._are_regular(np.flatnonzero(codes == QUOTE), codes)
        return Cells(columns, len(rows), fault, empty_rows, joined_line, stray), reader.line_num

    def _misfit(self, row: list[str], line: int) -> str | None:
        if len(row) >= self.least and is_blank(row[self.width :]):
            return None
        more = len(row) > self.width
        fault = (
            f"line {line} has {'more' if more else 'fewer'} cells than the header. That has "
            f"{self.width}, and this row has {len(row)}: {listed(row)}."
        )
        if more and self.separator == ",":
            fault += " Numbers with commas need quotes or another --separator, and --decimal ','."
        if not more and self.separator == ALIGNED:
            fault += (
                " A gap needs a marker such as NA or, between single spaces, --separator space."
            )
        return fault

    def _looks_like_rows(self, row: list[str]) -> bool:
        lines = self.separator[0].join(row).split("\n")
        split = str.split if self.separator == ALIGNED else partial(str.split, sep=self.separator)
        return len(split(lines[0])) == len(split(lines[-1])) == self.usual

    def _is_between_dittos(self, cell: str) -> bool:
        """Whether each quote around a cell of several lines could be a whole cell: a ditto mark."""
        edges = ("\n", *self.separator)
        return "\n" in cell and cell.startswith(edges) and cell.endswith(edges)


def _whole_lines(text: TextIO, size: int) -> str:
    """Some lines. They go on, for a while, to the end of a cell that seems to be open."""
    block = text.read(size) + text.readline()
    if '"' in block:
        pieces, quotes = [block], block.count('"')
        while quotes % 2 and size > 0 and (line := text.readline()):
            pieces.append(line)
            quotes, size = quotes + line.count('"'), size - len(line)
        block = "".join(pieces)
    return block if block.endswith("\n") or not block else block + "\n"


def _empty_rows(cells: Cells) -> np.ndarray:
    """Among converted numbers, any gap counts as empty."""
    if any(pa.types.is_floating(c.type) and not c.null_count for c in cells.columns.values()):
        return np.zeros(cells.count, bool)
    empty = np.ones(cells.count, bool)
    for column in cells.columns.values():
        is_text = pa.types.is_string(column.type)
        empty &= arrow.is_blank(column) if is_text else arrow.to_numpy(column.is_null())
        if not empty.any():
            break
    return empty
