"""What every input file gives: its names, and its rows in blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from gpulsq.cli import arrow
from gpulsq.cli.messages import CommandError, Exit
from gpulsq.cli.notation import Notation
from gpulsq.cli.records import Cells

Jobs = Generator[Callable[[], Cells], None, None]


@dataclass(frozen=True)
class Reading:
    """What the user has said about the files. None leaves it to be found."""

    notation: Notation
    separator: str | None = None
    encoding: str = "utf-8"
    skip: int | None = None
    header: bool = True
    row_names: bool = False
    rows: int | None = None


class Table(ABC):
    names: list[str]
    row_count: int | None = None  # where it is known beforehand
    likely_rows: float
    title_rows = 0
    row_names = False  # whether the first column only names the rows
    blocks_ahead = 0  # to read before they are wanted, beyond one for each thread

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self.reading, self.notation = path, reading, reading.notation
        self._stamp = self._current_stamp()

    @abstractmethod
    def blocks(self, numbers: Collection[int], texts: Collection[int]) -> Jobs:
        """Jobs, for any thread, that give the rows in order, with at least these columns."""

    @abstractmethod
    def numbers(self, cells: Cells, position: int) -> np.ndarray:
        """A column as float64: NaN where it is missing, infinite where it is no number."""

    def texts(self, column: pa.Array) -> list[str]:
        """Cells as they are shown."""
        return column.to_pylist()

    def labels(self, cells: Cells, position: int) -> np.ndarray:
        """A column as an array of `str`, which are empty where they are missing."""
        column = cells.columns[position]
        try:
            coded = column.dictionary_encode(null_encoding="encode")
        except pa.ArrowNotImplementedError:  # lists and the like
            return self.notation.labels(self.texts(column))
        return self.notation.labels(self.texts(coded.dictionary))[arrow.to_numpy(coded.indices)]

    def is_single(self, position: int) -> bool:
        return False

    def doubtful(self, names: Sequence[str]) -> str | None:
        """A cell of these columns whose point may be a thousands separator."""
        return None

    def check_rest(self) -> None:
        """Raise if the rows that were not wanted show those that were to be damaged."""
        return

    def row(self, cells: Cells, row: int) -> dict[int, str]:
        columns = cells.as_written().columns
        return {at: self.texts(column[row : row + 1])[0] for at, column in columns.items()}

    def require_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise CommandError(Exit.FILE, f"{self.path} changed while it was being read.")

    def _current_stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns
