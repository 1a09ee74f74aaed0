"""How numbers, labels and missing values are written in text, and why a cell cannot be read."""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpulsq.cli import arrow

# For numbers only: as a label, NA is Namibia.
MISSING_MARKERS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none")
COMMON_GAPS = ("", "NA", "N/A", "#N/A", "NULL", "null")  # of those, as they are often spelt
MINUS = "\N{MINUS SIGN}"
SPACES = " \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}"
APOSTROPHES = "'\N{RIGHT SINGLE QUOTATION MARK}"
OUTER_SPACES = SPACES + "".join(map(chr, [0x1680, *range(0x2000, 0x200B), 0x205F, 0x3000]))

_NUMBER = re.compile(rf"[-+{MINUS}]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
# What Arrow converts, but for the infinities.
_PLAIN = r"[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:nan(\(\w*\))?))"


def looks_numeric(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.strip()))


def are_plain(cells: Sequence[str]) -> bool:
    try:
        return bool([float(cell) for cell in cells if cell not in COMMON_GAPS])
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

    def numbers(self, texts: pa.Array, boolean: bool = False) -> np.ndarray:
        """A column of text as float64: NaN where it is missing, infinite where it is no number."""
        values = self._read(texts)
        if boolean:
            words = pc.ascii_lower(pc.utf8_trim_whitespace(texts))
            values = np.where(arrow.is_among(words, ["true"]), 1.0, values)
            values = np.where(arrow.is_among(words, ["false"]), 0.0, values)
        return self.without_sentinels(values, np.float64)

    def without_sentinels(self, values: np.ndarray, stored: type[np.floating]) -> np.ndarray:
        """NaN in place of the markers that are numbers, as a column of type `stored` holds them."""
        if not self.markers:
            return values
        with np.errstate(over="ignore"):
            sentinels = self._sentinels.astype(stored)
        return np.where(np.isin(values, sentinels[np.isfinite(sentinels)]), np.nan, values)

    def labels(self, texts: Sequence[str]) -> np.ndarray:
        """Labels as they are compared: empty where they are missing."""
        tidied = (unicodedata.normalize("NFC", text.strip(OUTER_SPACES)) for text in texts)
        return np.array(["" if text in self.markers else text for text in tidied], dtype=object)

    @cached_property
    def _sentinels(self) -> np.ndarray:
        """A marker is read as a cell would be, or failing that with the other decimal mark."""
        markers, own = arrow.from_texts(self.markers), replace(self, markers=())
        other = Notation("." if self.decimal == "," else ",")
        values = own._read(markers)
        return np.where(np.isfinite(values), values, other._read(markers))

    def _read(self, texts: pa.Array) -> np.ndarray:
        values = self._plain(texts)
        if values is not None and not (self.markers and np.isinf(values).any()):  # --na=inf
            return values
        texts = pc.utf8_trim_whitespace(texts)
        missing = arrow.is_among(pc.ascii_lower(texts), MISSING_MARKERS)
        if self.markers:
            missing = missing | arrow.is_among(texts, self.markers)
        written = arrow.selected(texts, ~missing)
        present = self._plain(written)
        values = np.full(len(texts), np.nan)
        values[~missing] = self._ornate(written) if present is None else present
        return values

    def _plain(self, texts: pa.Array) -> np.ndarray | None:
        """The values, if every cell is a number with no spaces and no thousands."""
        with suppress(pa.ArrowInvalid):
            return arrow.to_floats(self._with_points(texts))
        return None

    def _ornate(self, texts: pa.Array) -> np.ndarray:
        if self.thousands:  # only where they are properly grouped: 1,5 is not 15
            kinds = (SPACES, APOSTROPHES, self.thousands)
            marks, bare = next(kind for kind in kinds if self.thousands in kind), texts
            for mark in marks:
                bare = pc.replace_substring(bare, mark, "")
            grouped = arrow.matches(texts, _grouped(marks, self.decimal))
            texts = pc.if_else(arrow.from_numpy(grouped), bare, texts)
        texts = self._with_points(pc.replace_substring(texts, MINUS, "-"))
        readable = arrow.matches(texts, _PLAIN)
        values = np.full(len(texts), np.inf)
        values[readable] = arrow.to_floats(arrow.selected(texts, readable))
        return values

    def _with_points(self, texts: pa.Array) -> pa.Array:
        if self.decimal == ".":
            return texts
        # A point must then fail, not be read as a decimal mark too.
        return pc.replace_substring(pc.replace_substring(texts, ".", "!"), ",", ".")

    def advice(self, cell: str) -> str | None:
        """The options, or the change, that would make a number of a cell that is none."""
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
        if ways:
            return f"If it is one, pass {' or else '.join(ways)}."
        if re.fullmatch(r"\([\d.,]+\)|[\d.,]+-", cell):
            return "Write a negative number with its minus sign first."
        if any(sign == "%" or unicodedata.category(sign) == "Sc" for sign in cell):
            return "Take currency and percent signs out of the cells."
        return None
