"""A Parquet file, read a few pages at a time whatever the size of its row groups."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gpulsq.cli import arrow, formats, workers
from gpulsq.cli.header import tidy
from gpulsq.cli.messages import CommandError, Exit, quoted
from gpulsq.cli.records import Cells
from gpulsq.cli.tables import Jobs, Reading, Table

BLOCK_CELLS, LEAST_BLOCK_ROWS = 1 << 18, 1024
BUFFER_BYTES = 1 << 16  # for each column. Without one, a whole row group is held
FLOATS: dict[pa.DataType, type[np.floating]] = {
    pa.float16(): np.float16,
    pa.float32(): np.float32,
    pa.float64(): np.float64,
}


class ParquetTable(Table):
    def __init__(self, path: Path, reading: Reading) -> None:
        super().__init__(path, reading)
        with self._opened() as file:
            self._schema, self._total = file.schema_arrow, file.metadata.num_rows
            self._written = self._schema.names
        self.names = list(map(tidy, self._written))
        self.row_count = self.likely_rows = min(self._total, reading.rows or self._total)

    def blocks(self, numbers: Collection[int], texts: Collection[int]) -> Jobs:
        for field in map(self._schema.field, numbers):
            if _counts_time(field):
                raise CommandError(
                    Exit.DATA,
                    f"{self.path}: column {quoted(field.name)} holds durations or periods, not "
                    "numbers. Convert it to the unit that you mean, or leave it out.",
                )
        pa.set_cpu_count(workers.thread_count())
        names = sorted({self._written[at] for at in (*numbers, *texts)})
        size, done = max(BLOCK_CELLS // len(names), LEAST_BLOCK_ROWS), 0
        with self._opened() as file:
            for batch in file.iter_batches(size, columns=names):
                columns = {
                    at: _unwrapped(batch.column(found))
                    for name in names
                    for at, found in zip(
                        self._schema.get_all_field_indices(name),
                        batch.schema.get_all_field_indices(name),
                        strict=True,
                    )
                }
                batch.validate(full=True)  # its text may not be UTF-8
                done += batch.num_rows
                yield partial(Cells, columns, batch.num_rows)
        if done != self._total:
            raise CommandError(
                Exit.DATA, f"Cannot read {self.path}: it gave {done:,} rows of {self._total:,}."
            )

    def numbers(self, cells: Cells, position: int) -> np.ndarray:
        column = cells.columns[position]
        if not _is_number(column.type):  # a decimal too, which only so is rounded correctly
            return self.notation.numbers(self._as_text(column))
        values = arrow.to_floats(column)
        if self.notation.markers and (infinite := np.isinf(values)).any():  # --na=inf
            values = values.copy()
            values[infinite] = self.notation.numbers(
                self._as_text(arrow.selected(column, infinite))
            )
        return self.notation.without_sentinels(values, FLOATS.get(column.type, np.float64))

    def labels(self, cells: Cells, position: int) -> np.ndarray:
        labels = super().labels(cells, position)
        kind = cells.columns[position].type
        if kind in FLOATS or pa.types.is_decimal(kind):
            labels[np.isnan(self.numbers(cells, position))] = ""
        return labels

    def texts(self, column: pa.Array) -> list[str]:
        kind = column.type
        if kind in FLOATS:  # 7.0, where Arrow would write 7
            values = arrow.to_floats(column).astype(FLOATS[kind])
            nulls = arrow.to_numpy(column.is_null())
            shortest = (str(float(str(value)) + 0.0) for value in values)  # 0.1, and never -0.0
            return ["" if null else text for text, null in zip(shortest, nulls, strict=True)]
        if pa.types.is_timestamp(kind) or pa.types.is_time(kind):
            zone = "+00" if getattr(kind, "tz", None) else ""
            clock = column.view(pa.timestamp(kind.unit)) if zone else column
            texts = self._as_text(clock).to_pylist()
            return [text and re.sub(r"\.0+$|(\.\d+?)0+$", r"\1", text) + zone for text in texts]
        return self._as_text(column).to_pylist()

    def is_single(self, position: int) -> bool:
        return self._schema.field(position).type in (pa.float16(), pa.float32())

    @staticmethod
    def _as_text(column: pa.Array) -> pa.Array:
        """Empty where it is null."""
        if column.type != pa.uuid():
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # bytes, lists
                return arrow.without_nulls(column.cast(pa.string()))
        values = column.to_pylist()
        return arrow.from_texts(["" if value is None else _shown(value) for value in values])

    @contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        with self.path.open("rb") as file:
            head = file.read(formats.HEAD_BYTES)
        if not head.startswith(b"PAR1"):
            formats.refuse_other_format(self.path, head)
        try:
            # Given a name, pyarrow might take it for a URL.
            with pa.OSFile(os.fsencode(self.path.absolute())) as source:
                yield pq.ParquetFile(
                    source,
                    pre_buffer=False,
                    buffer_size=BUFFER_BYTES,
                    page_checksum_verification=True,
                )
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, UnicodeError) as error:
            why = str(error).strip().partition("\n")[0]
            raise CommandError(Exit.DATA, f"Cannot read {self.path}: {why}") from None


def write(columns: dict[str, np.ndarray], path: Path) -> None:
    table = pa.Table.from_arrays(list(map(arrow.from_numpy, columns.values())), list(columns))
    with path.open("wb") as file:
        pq.write_table(table, file)


def _unwrapped(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        return column.dictionary_decode()
    if isinstance(column, pa.ExtensionArray) and column.type != pa.uuid():
        return column.storage
    return column.view(pa.int64()) if pa.types.is_duration(column.type) else column


def _counts_time(field: pa.Field) -> bool:
    """Whether it is stored as whole numbers, of a unit that the writer chose."""
    # pandas' type is known only if pandas has been imported.
    named = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
    extension = getattr(field.type, "extension_name", named)
    return pa.types.is_duration(field.type) or extension == "pandas.period"


def _is_number(kind: pa.DataType) -> bool:
    return kind in FLOATS or pa.types.is_integer(kind) or pa.types.is_boolean(kind)


def _shown(value: object) -> str:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
