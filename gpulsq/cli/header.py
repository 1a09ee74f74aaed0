"""Finding the separator, the header and any row names of a text file.

A sniffer may skip rows that it finds irregular, so none is used. The user has named a target, and
the header is the row that holds that name.
"""

import csv
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, pairwise, takewhile
from pathlib import Path

from gpulsq.cli.formats import open_text
from gpulsq.cli.messages import CommandError, Exit, listed
from gpulsq.cli.notation import looks_numeric
from gpulsq.cli.records import ALIGNED, bad_quote, is_blank, split_rows
from gpulsq.cli.tables import Reading

SEPARATORS = (",", ";", "\t", "|", ALIGNED)
SAMPLE_CHARACTERS = 1 << 18
LEAST_SAMPLE_LINES = 12
TITLE_ROWS = 100  # how far down a header is looked for
TELLING_ROWS = 100  # how many of the first rows tell whether the rows have names
IDENTIFIER = re.compile(r"(?i)(.*[ _.])?(id|name|index|row|no|nr|key|label|obs)")


@dataclass(frozen=True)
class Layout:
    separator: str
    names: list[str]
    above: list[list[str]]  # the rows above the header, blank ones too
    sample: list[list[str]]  # the first rows of data, without blank ones
    lines: int  # before the data
    row_names: bool = False  # in the first column, whose name is then empty


def tidy(name: str) -> str:
    """A name as it is compared and shown: é is one letter however it was typed."""
    return unicodedata.normalize("NFC", name).strip()


def find_layout(path: Path, reading: Reading, targets: Sequence[str]) -> Layout:
    with open_text(path, reading.encoding) as text:
        lines = list(islice(text, (reading.skip or 0) + LEAST_SAMPLE_LINES))
        lines += text.readlines(SAMPLE_CHARACTERS)
    lines[:1] = [line.removeprefix("\ufeff") for line in lines[:1]]
    layout = _best_layout(lines, reading, targets)
    if layout is None:
        below = f" below --skip {reading.skip}" if reading.skip else ""
        raise CommandError(Exit.DATA, f"{path} is empty{below}.")
    _refuse_open_quote(path, lines[: layout.lines], layout.separator)
    if reading.skip is None and reading.header:
        _refuse_doubt(path, layout, targets)
    return _with_row_names(path, layout, reading, lines)


def _best_layout(lines: list[str], reading: Reading, targets: Sequence[str]) -> Layout | None:
    # Single spaces, between which a cell may be empty, are meant only if the user says so.
    separators = {None: SEPARATORS, " ": (" ", ALIGNED)}.get(reading.separator)
    best, best_merit = None, None
    for separator in separators or [reading.separator or ""]:
        if separator == ALIGNED and not reading.separator and _is_separated(best, targets):
            break
        for layout in _layouts(separator, lines, reading):
            merit = _merit(layout, reading, targets)
            if all(merit):
                return layout
            if best_merit is None or merit > best_merit:
                best, best_merit = layout, merit
    return best


def _is_separated(layout: Layout | None, targets: Sequence[str]) -> bool:
    """Whether the target is one of several names, each set off by a single separator."""
    names = layout.names if layout else []
    return len(names) > 1 and all(names[1:-1]) and not _folded(targets).isdisjoint(_folded(names))


def _layouts(separator: str, lines: list[str], reading: Reading) -> Iterator[Layout]:
    """One for each row that may be the header."""
    rows: list[list[str]] = []
    starts = [0]
    reader = split_rows(lines, separator, strict=False)  # a title may hold any quotes
    with suppress(csv.Error):  # a runaway quote, which reading the rows will report
        for row in reader:
            rows.append(row)
            starts.append(reader.line_num)
    filled = [at for at, row in enumerate(rows) if at >= (reading.skip or 0) and not is_blank(row)]
    searched = TITLE_ROWS if reading.skip is None and reading.header else 1
    filled_rows = [rows[at] for at in filled]
    for place, at in enumerate(filled[:searched]):
        names = [tidy(cell) for cell in rows[at]]
        if not reading.header:
            names = [f"column{number + 1}" for number in range(len(names))]
        sample = filled_rows[place + reading.header :][: reading.rows]
        if separator == ALIGNED and names[0] == "#" and sample and len(sample[0]) < len(names):
            del names[0]  # as numpy.savetxt starts a header
        yield Layout(separator, names, rows[:at], sample, starts[at + reading.header])


def _merit(layout: Layout, reading: Reading, targets: Sequence[str]) -> tuple[bool, ...]:
    """Among equals the first wins: the commonest separator, and the highest row."""
    names, sample = layout.names, layout.sample
    # Data has one cell more than its header if it starts with the row's name.
    even = all(
        len(row) == len(names) or (len(row) == len(names) + 1 and any(map(looks_numeric, row[1:])))
        for row in sample[:1]
    )
    if layout.separator == " ":
        even = all(names[1:-1]) and all(len(row) == len(names) for row in sample)
    elif layout.separator == ALIGNED and reading.separator is None:
        # Any sentence is words between spaces, so these must stand above numbers.
        above_numbers = any(
            len(row) <= len(names) + 1 and any(map(looks_numeric, row)) for row in sample[:1]
        )
        separated = any(mark in name for name in names for mark in ",;|")
        if separated or not above_numbers:
            return (False,)
        even = even and len(names) > 1
    return (
        not _folded(targets).isdisjoint(_folded(names)),
        sum(map(bool, names)) > 1,
        even,
    )


def _folded(names: Sequence[str]) -> set[str]:
    return {name.casefold() for name in names}


def _refuse_open_quote(path: Path, lines: list[str], separator: str) -> None:
    """In a title or the header, one would take in the rows down to the next quote."""
    reader, start = split_rows([*lines, "\n"], separator, strict=False), 0
    for _ in reader:
        if reader.line_num > start + 1:
            try:
                list(split_rows(lines[start : reader.line_num], separator))
            except csv.Error:
                raise CommandError(Exit.DATA, f"{path}: {bad_quote(start + 1)}") from None
        start = reader.line_num


def _with_row_names(path: Path, layout: Layout, reading: Reading, lines: list[str]) -> Layout:
    """R and pandas write the rows' names first, under an empty name or under none."""
    top, width = layout.sample[:TELLING_ROWS], len(layout.names)
    rows = list(takewhile(lambda row: len(row) == len(top[0]) and row[0].strip(), top))
    firsts = [row[0].strip() for row in rows]
    if not reading.header or len(rows) < (1 if reading.row_names else 2):
        return replace(layout, row_names=reading.row_names)
    numbers = [cell for cell in firsts if looks_numeric(cell)]
    distinct = len(set(firsts)) == len(firsts)
    like_names = distinct and all(map(str.isdecimal, numbers))
    first_line = next((line for line in lines[layout.lines :] if line.strip()), "")
    all_quoted = first_line.count('"') >= 2 * len(rows[0])  # and then quotes tell nothing
    quoted = distinct and first_line.lstrip().startswith('"') and not all_quoted
    # A separator at the end of each row is no cell.
    longer = len(rows[0]) == width + 1 and any(row[-1].strip() for row in rows)
    if not longer:
        unnamed = not layout.names[0] and (like_names or quoted)
        return replace(layout, row_names=reading.row_names or unnamed)
    counting = firsts in ([str(at + start) for at in range(len(rows))] for start in (0, 1))
    likely = like_names and (counting or not numbers) and not IDENTIFIER.fullmatch(layout.names[0])
    split = layout.separator == "," and _may_be_split_numbers(rows)
    if not (reading.row_names or quoted or (likely and not split)):
        raise CommandError(
            Exit.DATA,
            f"{path} has {width} names in its header, and {width + 1} cells in its first rows: "
            f"{listed(rows[0])}. If the first is the row's name, pass --row-names. Otherwise, "
            "name every column."
            + " Numbers with commas need quotes or another --separator, and --decimal ','."
            * split,
        )
    return replace(layout, names=["", *layout.names], row_names=True)


def _may_be_split_numbers(rows: list[list[str]]) -> bool:
    """Whether two columns may be the halves of numbers such as 1,5 or 1,234.5."""
    decimals = not any("." in cell and looks_numeric(cell) for row in rows for cell in row)
    tail = r"\d+" if decimals else r"\d\d\d(\.\d*)?"
    return any(
        all(re.fullmatch(r"\s*-?\d+", cell) for cell in left)
        and all(re.fullmatch(tail, cell.rstrip()) for cell in right)
        for left, right in pairwise(zip(*rows, strict=True))
    )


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
    widths = set[int]()  # of the rows under an earlier header that names the target too
    for row in layout.above:
        numbers = [at for at, cell in enumerate(row) if looks_numeric(cell)]
        if len(row) > 1 and not _folded(targets).isdisjoint(_folded(list(map(tidy, row)))):
            widths |= {len(row), len(row) + 1}
        like_own = len(row) == len(layout.names) and set(numbers) & set(places)
        if len(numbers) > 1 and (like_own or len(row) in widths):
            raise CommandError(
                Exit.DATA,
                f"{path} has what looks like data above its header: {listed(row)}. Move the "
                f"header to the top, or pass --skip {skip} to leave out all that is above it.",
            )
