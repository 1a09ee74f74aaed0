"""Opening a file as text, and naming the format of one that is something else."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from gpulsq.cli.messages import CommandError, Exit

HEAD_BYTES = 512
EXPORT, UNPACK = "Export it as CSV or Parquet.", "Unpack it first."

# How a file starts: what it is, and the remedy.
SIGNATURES = {
    rb"PK\x03\x04": ("a zip archive", UNPACK),
    rb"BZh\d1AY&SY": ("a bzip2 archive", UNPACK),
    rb"\xfd7zXZ\0": ("an xz archive", UNPACK),
    rb"\x28\xb5\x2f\xfd": ("a Zstandard archive", UNPACK),
    rb"\x04\x22\x4d\x18": ("an LZ4 archive", UNPACK),
    rb"7z\xbc\xaf": ("a 7z archive", UNPACK),
    rb"Rar!\x1a": ("a RAR archive", UNPACK),
    rb".{257}ustar(\0|  \0)": ("a tar archive", UNPACK),
    rb"\x1f\x8b": ("a gzip archive", "Its name must end in .gz, and it must be packed only once."),
    rb"PAR1\x15": ("a Parquet file", "Its name must end in .parquet."),
    rb"\xd0\xcf\x11\xe0": ("an Excel workbook (.xls)", EXPORT),
    rb"<stata_dta>|[\x6e-\x73][\x01\x02]\x01\0": ("a Stata file (.dta)", EXPORT),
    rb"\$FL[23]@": ("an SPSS file (.sav)", EXPORT),
    rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}": ("a SAS file", EXPORT),
    rb"(RDX\d\n)?X\n\0": ("an R data file", EXPORT),
    rb"MATLAB \d\.\d MAT-file": ("a MATLAB file", EXPORT),
    rb"ARROW1\0": ("an Arrow or Feather file", EXPORT),
    rb"\x89HDF": ("an HDF5 file", EXPORT),
    rb"SQLite format 3\0": ("an SQLite database", EXPORT),
    rb"\x80[\x04\x05]\x95": ("a Python pickle", EXPORT),
    rb"%PDF-": ("a PDF document", EXPORT),
    rb'\s*(\[\s*)?\{\s*"[^"]*"\s*:': ("JSON", EXPORT),
    rb"\x93NUMPY": ("a NumPy array (.npy)", "Use `gpulsq solve` for arrays."),
}
# These are zip archives that only their names tell apart.
ZIPPED_FORMATS = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb"), "an Excel workbook"),
    ".ods": "an OpenDocument spreadsheet",
    ".numbers": "a Numbers spreadsheet",
    ".npz": "a set of NumPy arrays",
}


def is_zipped(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """The text, with every kind of line end as LF. A fault in its bytes is a `CommandError`."""
    try:
        with gzip.open(path) if is_zipped(path) else path.open("rb") as file:
            refuse_other_format(path, file.read(HEAD_BYTES))
            file.seek(0)
            yield io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding)
    except UnicodeError as error:
        raise CommandError(
            Exit.DATA,
            f"{path} is not {encoding} text{_evidence(error)}. Save it as CSV in UTF-8, or name "
            "its encoding, as in --encoding cp1252 (Western Windows) or --encoding utf-16.",
        ) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise CommandError(Exit.DATA, f"{path} is cut short or damaged: {error}.") from None


def refuse_other_format(path: Path, head: bytes) -> None:
    for signature, (kind, remedy) in SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            if head.startswith(b"PK") and (suffix := path.suffix.lower()) in ZIPPED_FORMATS:
                kind, remedy = f"{ZIPPED_FORMATS[suffix]} ({suffix})", EXPORT
            raise CommandError(Exit.DATA, f"{path} is {kind}. {remedy}")


def _evidence(error: UnicodeError) -> str:
    if not isinstance(error, UnicodeDecodeError):
        return ""
    around = error.object[max(0, error.start - 20) : error.start + 20]
    return f": it has {repr(bytes(around)).removeprefix('b')}"
