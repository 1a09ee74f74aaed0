"""The rows of all the files as checked blocks of numbers and labels."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from gpulsq.cli.columns import Roles
from gpulsq.cli.messages import CommandError, Exit
from gpulsq.cli.scan import Rows, Rules, Scan
from gpulsq.cli.suspicions import Spellings
from gpulsq.cli.tables import Table

# Blocks have one size whatever the reader delivers, so a file always gives the same bits.
BLOCK_NUMBERS = 1 << 19
LEAST_BLOCK_ROWS = 2048  # for a wide file, where each block costs a d x d factorization


@dataclass
class Dataset:
    tables: Sequence[Table]
    roles: Roles
    rules: Rules
    # Once the files have been read: their rows, by column the gaps in rows that count, and
    # what else the user should be told.
    rows: int = 0
    gaps: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)

    def is_single(self) -> bool:
        """The rank rule allows for the rounding of features stored in single precision."""
        features = self.roles.features or []
        return bool(features) and all(
            table.is_single(table.names.index(name)) for table in self.tables for name in features
        )

    def blocks(self, advance: Callable[[int], object]) -> Iterator[Rows]:
        """One pass over the files. `advance` is told how many rows have just been read."""
        self.rows, self.gaps, self.notes = 0, Counter(), []
        spellings = [Spellings(name) for name in self.roles.labels]
        width = len(self.roles.numbers)
        size = max(BLOCK_NUMBERS // (width + 8 * len(self.roles.labels)), LEAST_BLOCK_ROWS)

        def empty_block() -> Rows:
            numbers = np.empty((size, width), order="F")  # files are read by column
            return Rows(numbers, np.empty((size, len(spellings)), object))

        block, filled = empty_block(), 0
        for table in self.tables:
            scan = Scan(table, self.roles, self.rules)
            for numbers, labels in scan.checked(advance):
                for spelling, texts in zip(spellings, labels.T, strict=True):
                    spelling.add(texts)
                start = 0
                while start < len(numbers):
                    stop = min(len(numbers), start + size - filled)
                    block.numbers[filled : filled + stop - start] = numbers[start:stop]
                    block.labels[filled : filled + stop - start] = labels[start:stop]
                    filled, start = filled + stop - start, stop
                    if filled == size:
                        yield block
                        block, filled = empty_block(), 0
            self.rows += scan.rows
            self.gaps += scan.gaps
            self.notes += scan.notes()
        if not self.rows:
            raise CommandError(Exit.DATA, f"{self.tables[0].path} has no rows of data.")
        for spelling in [] if self.rules.exact_labels else spellings:
            spelling.check()
        if filled:
            yield Rows(block.numbers[:filled], block.labels[:filled])
