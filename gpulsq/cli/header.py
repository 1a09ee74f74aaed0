"""Finding the separator and the header of a text file.

DuckDB's sniffer may skip rows that it finds irregular, so nothing is left to it. The user has named
a target, and the header is the row that holds that name.
"""

import csv
import gzip
import unicodedata
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from gpulsq.cli.messages import CommandError, Exit, listed
from gpulsq.cli.notation import looks_numeric

SEPARATORS = ",;\t|"
SAMPLE_CHARACTERS = 1 << 18
LEAST_SAMPLE_LINES = 12
TITLE_ROWS = 100  # how far down a header is looked for


@dataclass(frozen=True)
class Dialect:
    """What the user has said about the text. None leaves it to be found."""

    separator: str | None = None
    encoding: str = "utf-8"
    skip: int | None = None
    header: bool = True


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    above: list[list[str]]  # the rows above the header, blank ones too
    sample: list[list[str]]  # the first rows of data, without blank ones


def tidy(name: str) -> str:
    """A name as it is compared and shown: é is one letter however it was typed."""
    return unicodedata.normalize("NFC", name).strip()


def find_layout(path: Path, zipped: bool, dialect: Dialect, targets: Sequence[str]) -> Layout:
    lines = _first_lines(path, zipped, dialect)
    candidates = [
        layout
        for separator in dialect.separator or SEPARATORS
        if (layout := _best_under(separator, lines, dialect, targets))
    ]
    if not candidates:
        below = f" below --skip {dialect.skip}" if dialect.skip else ""
        raise CommandError(Exit.DATA, f"{path} is empty{below}.")
    layout = max(candidates, key=lambda layout: _merit(layout, targets))
    if dialect.skip is None and dialect.header:
        _refuse_doubt(path, layout, targets)
    return layout


def _first_lines(path: Path, zipped: bool, dialect: Dialect) -> list[str]:
    encoding = "utf-8-sig" if dialect.encoding == "utf-8" else dialect.encoding
    try:
        with (gzip.open if zipped else open)(path, "rt", encoding=encoding, newline="") as text:
            lines = list(islice(iter(text.readline, ""), (dialect.skip or 0) + LEAST_SAMPLE_LINES))
            return lines + text.readlines(SAMPLE_CHARACTERS)
    except UnicodeError:
        raise wrong_encoding(path, dialect) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise CommandError(Exit.DATA, f"{path} is cut short or damaged: {error}.") from None


def wrong_encoding(path: Path, dialect: Dialect) -> CommandError:
    return CommandError(
        Exit.DATA,
        f"{path} is not {dialect.encoding} text. Save it as CSV in UTF-8, or name its encoding "
        "with --encoding. The name of a Parquet file must end in .parquet, and of gzip in .gz.",
    )


def _best_under(
    separator: str, lines: list[str], dialect: Dialect, targets: Sequence[str]
) -> Layout | None:
    rows: list[list[str]] = []
    with suppress(csv.Error):  # a runaway quote: DuckDB will say where
        rows.extend(csv.reader(lines, delimiter=separator, skipinitialspace=separator != " "))
    filled = [at for at, row in enumerate(rows) if "".join(row).strip()]
    filled = [at for at in filled if at >= (dialect.skip or 0)]

    def starting(place: int) -> Layout:
        at = filled[place]
        names = [tidy(cell) for cell in rows[at]]
        if not dialect.header:
            names = [f"column{number + 1}" for number in range(len(names))]
        data = [rows[row] for row in filled[place + dialect.header :]]
        return Layout(separator, names, rows[:at], data)

    searched = TITLE_ROWS if dialect.skip is None and dialect.header else 1
    layouts = map(starting, range(min(searched, len(filled))))
    return max(layouts, key=lambda layout: _merit(layout, targets), default=None)


def _merit(layout: Layout, targets: Sequence[str]) -> tuple[bool, ...]:
    """Among equals the first wins: the highest row, and the commonest separator."""
    return (
        not _folded(targets).isdisjoint(_folded(layout.names)),
        sum(map(bool, layout.names)) > 1,
        all(len(row) == len(layout.names) for row in layout.sample[:1]),
    )


def _folded(names: Sequence[str]) -> set[str]:
    return {name.casefold() for name in names}


def _refuse_doubt(path: Path, layout: Layout, targets: Sequence[str]) -> None:
    """Raise where going on could lose a row of data."""
    skip = len(layout.above)
    named = [name for name in layout.names if name]
    if all(map(looks_numeric, named)):
        raise CommandError(
            Exit.DATA,
            f"{path} seems to have no header: it starts with {listed(named)}. Pass --no-header to "
            f"call its columns column1, column2 and so on, or --skip {skip} if these are names.",
        )
    places = [at for at, name in enumerate(layout.names) if name.casefold() in _folded(targets)]
    for row in layout.above:
        numbers = [at for at, cell in enumerate(row) if looks_numeric(cell)]
        if len(row) == len(layout.names) and len(numbers) > 1 and set(numbers) & set(places):
            raise CommandError(
                Exit.DATA,
                f"{path} has what looks like data above its header: {listed(row)}. Move the "
                f"header to the top, or pass --skip {skip} to leave out all that is above it.",
            )
