"""How numbers and missing values are written in text: the SQL that reads them, and why it fails."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# For numbers only: as a label, NA is Namibia.
MISSING_MARKERS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")
MINUS = "\N{MINUS SIGN}"
SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"

_NUMBER = re.compile(rf"[-+{MINUS}]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")


def looks_numeric(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def are_numbers(cells: Sequence[str]) -> bool:
    try:
        return bool([*map(float, cells)])
    except ValueError:
        return False


def _grouped(thousands: str, decimal: str) -> str:
    """A pattern for 1,234,567.8 and, as in India, 12,34,567.8."""
    mark = f"[{thousands}]"
    return rf"[-+{MINUS}]?[1-9]\d{{0,2}}({mark}\d\d)*({mark}\d\d\d)+([{decimal}]\d*)?"


def ambiguous_points(cells: Sequence[str]) -> str | None:
    """A cell such as 1.234, or "" if none has a point. None if a cell such as 1.5 settles it."""
    doubt = ""
    for cell in map(str.strip, cells):
        if "." in cell and looks_numeric(cell):
            if not re.fullmatch(_grouped(".", ","), cell):
                return None
            doubt = cell
    return doubt


def is_boolean(cells: Sequence[str]) -> bool:
    """Among numbers, a FALSE is a formula gone wrong, not a zero."""
    words = (cell.strip().lower() for cell in cells)
    return not any(map(looks_numeric, cells)) and any(word in ("true", "false") for word in words)


@dataclass(frozen=True)
class Notation:
    decimal: str = "."
    thousands: str = ""
    markers: tuple[str, ...] = ()  # the user's own for a missing value

    @property
    def parameters(self) -> dict[str, Any]:
        marks = next((kind for kind in (SPACES, APOSTROPHES) if self.thousands in kind), None)
        marks = marks or self.thousands
        return {
            "minus": MINUS,
            "usual": list(MISSING_MARKERS),
            "markers": list(self.markers),
            "sentinels": [
                float(marker.replace(",", ".").replace(MINUS, "-"))
                for marker in self.markers
                if looks_numeric(marker)
            ],
            "marks": marks,
            "grouped": _grouped(marks, self.decimal),
        }

    def from_text(self, column: str) -> str:
        """SQL for a text column as DOUBLE: NaN where it is missing, infinite where it is text."""
        trimmed = f"trim({column})"
        bare = trimmed
        if self.thousands:  # DuckDB's own option drops the mark wherever it is: 1,5 would be 15
            bare = (
                f"CASE WHEN regexp_full_match({trimmed}, $grouped) "
                f"THEN translate({trimmed}, $marks, '') ELSE {trimmed} END"
            )
        missing = f"{column} IS NULL OR list_contains($usual, lower({trimmed}))"
        if self.markers:
            missing += f" OR list_contains($markers, {trimmed})"
        tidied = f"replace({bare}, $minus, '-')"
        # DuckDB would read 2024_01 as 202401.
        plain = f"CASE WHEN NOT contains({column}, '_') THEN {self._cast(column)} END"
        # Each argument is evaluated only for the cells that those before it could not read.
        return self.from_number(
            f"coalesce({plain}, CASE WHEN {missing} THEN 'nan'::DOUBLE "
            f"WHEN NOT contains({column}, '_') THEN {self._cast(tidied)} END, 'inf'::DOUBLE)"
        )

    def from_boolean(self, column: str) -> str:
        return (
            f"CASE lower(trim({column})) WHEN 'true' THEN 1 WHEN 'false' THEN 0 "
            f"ELSE {self.from_text(column)} END"
        )

    def from_number(self, number: str) -> str:
        if not any(map(looks_numeric, self.markers)):
            return number
        return f"CASE WHEN list_contains($sentinels, {number}) THEN NULL ELSE {number} END"

    def label(self, column: str) -> str:
        """SQL for a column as text, which is empty where it is missing."""
        text = f"coalesce(nfc_normalize(trim({column}::VARCHAR)), '')"
        if not self.markers:
            return text
        return f"CASE WHEN list_contains($markers, {text}) THEN '' ELSE {text} END"

    def _cast(self, text: str) -> str:
        if self.decimal == ",":  # a point must then fail, not be read as a decimal mark too
            text = f"replace(replace({text}, '.', '!'), ',', '.')"
        return f"TRY_CAST({text} AS DOUBLE)"

    def advice(self, cell: str) -> str | None:
        """The options under which a cell that could not be read would be a number."""
        cell, ways = cell.strip(), []
        for decimal, other in (".,", ",."):
            option = f"--decimal '{decimal}'"
            if decimal != self.decimal and looks_numeric(cell) and other not in cell:
                ways.append(option)
            for marks in (other, SPACES, APOSTROPHES):
                if re.fullmatch(_grouped(marks, decimal), cell):
                    both = f'{option} --thousands "{marks[0]}"'
                    ways.append(
                        both if decimal != self.decimal else both.removeprefix(option + " ")
                    )
        return f"If it is one, pass {' or else '.join(ways)}." if ways else None
