"""One input file, text or Parquet, as SQL whose columns are c0, c1 and so on."""

import re
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

from gpulsq.cli import engine
from gpulsq.cli.header import Dialect, find_layout, tidy, wrong_encoding
from gpulsq.cli.messages import CommandError, Exit, quoted
from gpulsq.cli.notation import Notation, ambiguous_points, is_boolean

_NUMERIC_TYPE = re.compile(
    r"BOOLEAN|FLOAT|DOUBLE|DECIMAL\(.*\d\)|U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?"
)
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
GZIP_RATIO = 3  # about what it does to numbers as text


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
                for rows in engine.stream(
                    self.connection, flagged, labels, self.source, self.values, done
                ):
                    done += len(rows.numbers)
                    yield rows
                break
            except engine.Failure as error:
                if not self._recovers_from(str(error)):
                    raise self.explain(str(error)) from None
        if self._stamp() != self.stamp:
            raise CommandError(Exit.FILE, f"{self.path} changed while it was being read.")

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
    """Every cell is read as text, so no type is ever guessed from the first rows.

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
        read = self.notation.from_boolean if position in self._booleans else self.notation.from_text
        return read(f"c{position}")

    def doubtful(self, names: Sequence[str]) -> str | None:
        used = set(names)
        points = [cell for at, cell in enumerate(self._points) if self.names[at] in used]
        return None if None in points else next(filter(None, points), None)

    def batches(
        self, numbers: Sequence[str], labels: Sequence[str], flag: str
    ) -> Generator[engine.Rows, None, None]:
        self._confirm_start()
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
        self.source = f"""read_csv(
            $path, columns = $columns, delim = $separator, encoding = $encoding, skip = $skip,
            compression = $compression, nullstr = $null, null_padding = $padded, parallel = true,
            auto_detect = false, header = false, hive_partitioning = false, strict_mode = true,
            quote = '"', escape = '"', comment = ''
        ) WHERE CASE WHEN c0 >= '!' AND c0 < '~' THEN true  -- a short cut: trimming is slow
            ELSE c0 IS NULL OR trim(replace(concat({", ".join(columns)}), chr(9), '')) <> '' END"""
        last_named = max((at for at, name in enumerate(self.names) if name), default=0)
        self.malformed = f"c{last_named} IS NULL OR trim(c{width}) <> ''" if padded else "false"

    def _recovers_from(self, message: str) -> bool:
        """DuckDB cannot pad a file that has line breaks inside its cells."""
        if self.values["padded"] and "does not support null_padding" in message:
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
