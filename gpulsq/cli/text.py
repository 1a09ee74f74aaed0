"""A text file. Cells are read as text, so that what they mean never depends on the first rows."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import islice, zip_longest
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpulsq.cli import arrow, formats
from gpulsq.cli.header import find_layout
from gpulsq.cli.notation import ambiguous_points, are_plain, is_boolean, looks_numeric
from gpulsq.cli.records import Cells, Grid, is_blank
from gpulsq.cli.tables import Jobs, Reading, Table

YEAR = r"(19|20)\d\d"
GZIP_RATIO = 3  # about what it does to numbers as text
BLOCK_CHARACTERS = 1 << 20
# Each column of a block costs some Python, so a wide file's blocks are larger.
CHARACTERS_A_COLUMN, MOST_BLOCK_CHARACTERS = 1 << 14, 1 << 24


class TextTable(Table):
    blocks_ahead = 4

    def __init__(self, path: Path, reading: Reading, targets: Sequence[str]) -> None:
        super().__init__(path, reading)
        layout = find_layout(path, reading, targets)
        self.names, self.row_names = layout.names, layout.row_names
        self.title_rows = sum(not is_blank(row) for row in layout.above)
        self._start = layout.lines
        numeric = [looks_numeric(name) for name in self.names]
        self._numeric_names = any(numeric) and not all(numeric)  # else data may equal them
        width = len(self.names)
        least = max((at + 1 for at, name in enumerate(self.names) if name), default=1)
        lengths = [len(row) for row in layout.sample if len(row) >= least]
        usual = Counter(lengths or [width]).most_common(1)[0][0]
        self._grid = Grid(layout.separator, width, least, usual)
        columns = list(zip_longest(*layout.sample, fillvalue=""))[:width]
        # Where decimals have commas, cells do not.
        self._points = [] if layout.separator == "," else list(map(ambiguous_points, columns))
        self._booleans = {at for at, cells in enumerate(columns) if is_boolean(cells)}
        convertible = self.notation.decimal == "." and not self._numeric_names
        self._plain = {at for at, cells in enumerate(columns) if convertible and are_plain(cells)}
        sampled = sum(len(row) + sum(map(len, row)) for row in layout.sample)
        size = path.stat().st_size * (GZIP_RATIO if formats.is_zipped(path) else 1)
        self.likely_rows = size * len(layout.sample) / max(1, sampled)

    def blocks(self, numbers: Collection[int], texts: Collection[int]) -> Jobs:
        grid = replace(self._grid, plain=frozenset(self._plain.intersection(numbers) - set(texts)))
        wide = min(CHARACTERS_A_COLUMN * len(self.names), MOST_BLOCK_CHARACTERS)
        with formats.open_text(self.path, self.reading.encoding) as text:
            for _ in islice(text, self._start):
                pass
            yield from grid.blocks(text, self._start + 1, max(BLOCK_CHARACTERS, wide))

    def check_rest(self) -> None:
        """A gzip file's checksum, at its end, is all that vouches for its first rows."""
        if formats.is_zipped(self.path):
            with formats.open_text(self.path, "latin-1") as text:
                while text.read(BLOCK_CHARACTERS):
                    pass

    def numbers(self, cells: Cells, position: int) -> np.ndarray:
        column = cells.columns[position]
        if pa.types.is_floating(column.type):
            values = arrow.to_floats(column)
            if not (self.notation.markers and np.isinf(values).any()):  # --na=inf
                return self.notation.without_sentinels(values, np.float64)
            column = cells.as_written().columns[position]
        return self.notation.numbers(column, position in self._booleans)

    def repeated_header(self, cells: Cells) -> int | None:
        """The first row that is the header again. Where names are years, it would pass for data."""
        if not self._numeric_names or not cells.count:
            return None
        same = np.ones(cells.count, bool)
        for position, name in enumerate(self.names):
            texts = pc.utf8_trim_whitespace(cells.columns[position])
            is_year = re.fullmatch(YEAR, name)
            same &= arrow.matches(texts, YEAR) if is_year else arrow.is_among(texts, [name])
            if not same.any():
                return None
        return int(same.argmax())

    def doubtful(self, names: Sequence[str]) -> str | None:
        used = set(names)
        points = [cell for at, cell in enumerate(self._points) if self.names[at] in used]
        return None if None in points else next(filter(None, points), None)
