"""One input file, text or Parquet, as SQL whose columns are c0, c1 and so on."""

import csv
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Sequence
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from gpulsq.cli import engine, memory
from gpulsq.cli.header import Dialect, find_layout, tidy, wrong_encoding
from gpulsq.cli.messages import CommandError, Exit, quoted
from gpulsq.cli.notation import Notation, ambiguous_points, are_numbers, is_boolean

_NUMERIC_TYPE = re.compile(
    r"BOOLEAN|FLOAT|DOUBLE|DECIMAL\(.*\d\)|U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?"
)
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
GZIP_RATIO = 3  # about what it does to numbers as text
SCAN_BYTES = 1 << 18
SECTION_BYTES = 8_000_000  # how much text DuckDB gives to a thread


class Table(ABC):
    names: list[str]
    source: str  # what follows FROM
    malformed = "false"  # SQL that is true for a row with the wrong number of cells
    row_count: int | None = None
    likely_rows: float
    title_rows = 0
    piece_bytes = 0  # of a row group

    def __init__(self, connection: engine.Connection, path: Path, notation: Notation) -> None:
        self.connection, self.path, self.notation = connection, path, notation
        self.values = {"path": engine.exact_path(connection, path), **notation.parameters}
        self.stamp = self._stamp()

    @abstractmethod
    def number(self, position: int) -> str:
        """SQL for a column as DOUBLE: NaN or NULL where it is missing, infinite for text."""

    def is_single(self, position: int) -> bool:
        return False

    def presume_numbers(self, names: Collection[str]) -> bool:
        """Read these columns in a faster way, which fails on anything odd. False if none can be."""
        return False

    def doubtful(self, names: Sequence[str]) -> str | None:
        """A cell of these columns whose point may be a thousands separator."""
        return None

    def batches(
        self, numbers: Sequence[str], labels: Sequence[str], flag: str
    ) -> Generator[engine.Rows, None, None]:
        """One more number follows these: 1 for a malformed row, and otherwise `flag`."""
        engine.share_threads(self.connection, self.piece_bytes)
        done = 0
        while True:
            flagged = [*numbers, f"CASE WHEN {self.malformed} THEN 1 ELSE {flag} END::DOUBLE"]
            try:
                for rows in engine.stream(self.connection, flagged, labels, *self._bulk(), done):
                    done += len(rows.numbers)
                    yield rows
                break
            except engine.Failure as error:
                if not self._recovers_from(str(error)):
                    raise self.explain(str(error)) from None
        if self._stamp() != self.stamp:
            raise CommandError(Exit.FILE, f"{self.path} changed while it was being read.")
        if self.row_count not in (None, done):
            raise self.explain(f"it gave {done:,} rows of {self.row_count:,}.")

    def cells(self, row: int) -> list[str | None]:
        """A row as it is written. Empty if there is no such row."""
        query = f"SELECT COLUMNS(*)::VARCHAR FROM {self.source} LIMIT 1 OFFSET {row}"
        try:
            return [
                cell for found in engine.rows(self.connection, query, self.values) for cell in found
            ]
        except engine.Failure as error:
            if self._recovers_from(str(error)):
                return self.cells(row)
            raise self.explain(str(error)) from None

    def explain(self, message: str) -> CommandError:
        first = message.partition("\n")[0]
        code = Exit.MEMORY if first.startswith("Out of Memory") else Exit.DATA
        return CommandError(code, f"Cannot read {self.path}: {first}")

    def _bulk(self) -> tuple[str, dict[str, Any]]:
        """The source and the values that `batches` reads."""
        return self.source, self.values

    def _recovers_from(self, message: str) -> bool:
        return False

    def _rows(self, query: str) -> list[tuple[Any, ...]]:
        try:
            return engine.rows(self.connection, query, self.values)
        except engine.Failure as error:
            raise self.explain(str(error)) from None

    def _stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns


class ParquetTable(Table):
    def __init__(self, connection: engine.Connection, path: Path, notation: Notation) -> None:
        super().__init__(connection, path, notation)
        # The names come from the schema, because a query renames those that differ only in case.
        self.names, nested = [], 0
        for name, children in self._rows("SELECT name, num_children FROM parquet_schema($path)")[
            1:
        ]:
            if nested:
                nested -= 1
            else:
                self.names.append(tidy(name))
            nested += children or 0
        aliases = ", ".join(f"c{at}" for at in range(len(self.names)))
        self.source = f"read_parquet($path, hive_partitioning = false) AS t({aliases})"
        self.types = [row[1] for row in self._rows(f"DESCRIBE FROM {self.source}")]
        query = "SELECT num_rows, num_row_groups FROM parquet_file_metadata($path)"
        self.row_count, row_groups = self._rows(query)[0]
        self.likely_rows = self.row_count or 0
        self.piece_bytes = path.stat().st_size // max(1, row_groups)

    def number(self, position: int) -> str:
        if _NUMERIC_TYPE.fullmatch(self.types[position]):
            return self.notation.from_number(f"c{position}::DOUBLE")
        return self.notation.from_text(f"c{position}::VARCHAR")

    def is_single(self, position: int) -> bool:
        return self.types[position] == "FLOAT"


class TextTable(Table):
    """Cells are read as text, so that what they mean never depends on the first rows.

    Short rows are padded, because DuckDB would refuse a line of spaces. An empty cell is '' and
    only padding is NULL, so they still show. A spare column takes a separator that ends a line.
    """

    def __init__(
        self,
        connection: engine.Connection,
        path: Path,
        notation: Notation,
        dialect: Dialect,
        targets: Sequence[str],
    ) -> None:
        super().__init__(connection, path, notation)
        zipped = path.suffix.lower() == ".gz"
        layout = find_layout(path, zipped, dialect, targets)
        self.names, self.dialect, self.separator = layout.names, dialect, layout.separator
        self.title_rows = sum(bool("".join(row).strip()) for row in layout.above)
        columns = list(zip_longest(*layout.sample, fillvalue=""))[: len(self.names)]
        # Where decimals have commas, cells do not.
        self._points = [] if layout.separator == "," else list(map(ambiguous_points, columns))
        self._sample, self._typed = columns, set[int]()
        self._booleans = {at for at, cells in enumerate(columns) if is_boolean(cells)}
        sampled = sum(len(row) + sum(map(len, row)) for row in layout.sample)
        size = path.stat().st_size * (GZIP_RATIO if zipped else 1)
        self.likely_rows = size * len(layout.sample) / max(1, sampled)
        self.values |= {
            "separator": layout.separator,
            "encoding": dialect.encoding,
            "compression": "gzip" if zipped else "none",
            "skip": len(layout.above) + dialect.header,
            "null": "\x01\x02\x03",  # no cell holds this
        }
        self._read_as(padded=True)
        self._first_row = layout.sample[0] if layout.sample else []

    def number(self, position: int) -> str:
        if position in self._typed:
            return self.notation.from_number(f"c{position}")
        read = self.notation.from_boolean if position in self._booleans else self.notation.from_text
        return read(f"c{position}")

    def presume_numbers(self, names: Collection[str]) -> bool:
        """DuckDB converts numbers as it reads them in two thirds of the time, to the same bits."""
        places = (at for at, name in enumerate(self.names[: len(self._sample)]) if name in names)
        self._typed = {at for at in places if are_numbers(self._sample[at])}
        self.row_count = self._plain_lines() if self._typed else None
        if self.row_count is None:
            self._typed = set()
        return bool(self._typed)

    def _plain_lines(self) -> int | None:
        """The lines of data, or None if DuckDB cannot be left to convert their numbers.

        It would read 2024_01 as 202401. And where one of its threads starts at an odd cell, it may
        drop rows without a word, so they must be counted. That is cheap if the file stays cached.
        """
        plain = self.values["compression"] == "none" and self.dialect.encoding != "utf-16"
        if not plain or self.notation.decimal != "." or 2 * self.stamp[0] > memory.usable_bytes():
            return None
        breaks, end = 0, b""
        with self.path.open("rb") as file:
            for _ in range(self.values["skip"]):
                if b"\r" in file.readline(SCAN_BYTES).removesuffix(b"\r\n"):
                    return None  # a bare CR may end a row, and then this has passed over data
            while block := file.read(SCAN_BYTES):
                if b"_" in block:
                    return None
                breaks += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
                end = block
        return breaks + 1 - end[len(end.rstrip(b"\r\n")) :].count(b"\n")

    def doubtful(self, names: Sequence[str]) -> str | None:
        used = set(names)
        points = [cell for at, cell in enumerate(self._points) if self.names[at] in used]
        return None if None in points else next(filter(None, points), None)

    def batches(
        self, numbers: Sequence[str], labels: Sequence[str], flag: str
    ) -> Generator[engine.Rows, None, None]:
        self._confirm_start()
        self._confirm_last_section()
        return super().batches(numbers, labels, flag)

    def explain(self, message: str) -> CommandError:
        if "unicode" in message.lower() or "encoded" in message.partition("\n")[0]:
            return wrong_encoding(self.path, self.dialect)
        if "state machine reached an invalid state" in message:
            why = "it mixes kinds of line ending, or has a stray quote. Save it again as CSV."
        elif "does not support a full read" in message:
            why = "its cells hold lines that look like rows. Remove them, or convert it to Parquet."
        elif found := re.search(r"CSV Error on Line: (\d+)\nOriginal Line: \s*(.*)", message):
            fault = "cannot be parsed"
            if "Expected Number of Columns" in message:
                counts = re.search(r"Columns: (\d+) Found: (\d+)", message)
                more = "fewer" if counts and int(counts[2]) < int(counts[1]) else "more"
                fault = f"has {more} cells than the header's {len(self.names)}"
            elif "unterminated quote" in message:
                fault = "has a quote that is not closed, or not doubled"
            elif "Maximum line size" in message:
                fault = "is too long, or has a quote that is not closed"
            # After an open quote, the text that DuckDB shows may be another line's.
            text = "" if "quote" in fault else f": {quoted(found[2].rstrip())}"
            why = f"line {found[1]} {fault}{text}."
            why += self.comma_advice if "more cells" in fault else ""
        else:
            return super().explain(message)
        return CommandError(Exit.DATA, f"Cannot read {self.path}: {why}")

    @property
    def comma_advice(self) -> str:
        if self.separator != ",":
            return ""
        return " Numbers with commas need quotes or another --separator, and then --decimal ','."

    def _read_as(self, padded: bool) -> None:
        width = len(self.names)
        columns = [f"c{at}" for at in range(width + padded)]
        self.values |= {"columns": dict.fromkeys(columns, "VARCHAR"), "padded": padded}
        # Never parallel = false: that reader drops all that follows an open quote, without a word.
        self._reader = """read_csv(
            $path, columns = $columns, delim = $separator, encoding = $encoding, skip = $skip,
            compression = $compression, nullstr = $null, null_padding = $padded, parallel = true,
            auto_detect = false, header = false, hive_partitioning = false, strict_mode = true,
            quote = '"', escape = '"', comment = ''
        )"""
        self.source = f"""{self._reader}
            WHERE CASE WHEN c0 >= '!' AND c0 < '~' THEN true  -- a short cut: trimming is slow
            ELSE c0 IS NULL OR trim(replace(concat({", ".join(columns)}), chr(9), '')) <> '' END"""
        last_named = max((at for at, name in enumerate(self.names) if name), default=0)
        self.malformed = f"c{last_named} IS NULL OR trim(c{width}) <> ''" if padded else "false"

    def _bulk(self) -> tuple[str, dict[str, Any]]:
        if not self._typed:
            return super()._bulk()
        columns = self.values["columns"] | {f"c{at}": "DOUBLE" for at in self._typed}
        # This is always true, but DuckDB checks the encoding only of columns that are used.
        texts = "".join(f", {name}" for name, kind in columns.items() if kind == "VARCHAR")
        source = f"{self._reader} WHERE concat('a'{texts}) <> ''"
        return source, self.values | {"columns": columns}

    def _recovers_from(self, message: str) -> bool:
        """DuckDB cannot pad a file that has line breaks inside its cells."""
        if self.values["padded"] and not self._typed and "does not support null_padding" in message:
            self._read_as(padded=False)
            return True
        return False

    def _confirm_start(self) -> None:
        """Python found the header and DuckDB skips it: odd quotes must not make them disagree."""

        def letters(row: Sequence[str | None]) -> str:
            return re.sub(r'[\s"]', "", "".join(cell or "" for cell in row))

        if letters(self.cells(0)) != letters(self._first_row):
            raise CommandError(
                Exit.DATA,
                f"Cannot tell where the data start in {self.path}. Remove the lines above its "
                "header, and any stray quote.",
            )

    def _confirm_last_section(self) -> None:
        """If that starts with a bad row, DuckDB drops it all. A single thread raises the error."""
        start = (self.stamp[0] - 1) // SECTION_BYTES * SECTION_BYTES
        if self.row_count or not start or self.values["compression"] != "none":
            return
        with self.path.open("rb") as file, suppress(UnicodeError, csv.Error, IndexError):
            file.seek(start)
            line = file.read(SCAN_BYTES).splitlines()[1].decode(self.dialect.encoding)
            cells = next(csv.reader([line], delimiter=self.separator, strict=True))
            if len(cells) == len(self._first_row):
                return
        source = self.source.replace("parallel = true", "parallel = false")
        self.row_count = self._rows(f"SELECT count(*) FROM {source}")[0][0]


def open_table(
    connection: engine.Connection,
    path: Path,
    notation: Notation,
    dialect: Dialect,
    targets: Sequence[str],
) -> Table:
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return ParquetTable(connection, path, notation)
    return TextTable(connection, path, notation, dialect, targets)
