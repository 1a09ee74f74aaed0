"""The command's options."""

import argparse
import codecs
import functools
import io
import math
from pathlib import Path
from typing import Any

from gpulsq import __version__
from gpulsq.options import METHODS, MISSING

COVARIANCES = ("classical", "HC0", "HC1", "HC2", "HC3", "HAC")
MOST_DIGITS = 18  # of a 64-bit integer
CHARACTER_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}

EXIT_CODES = (
    "Exit codes: 0 done; 2 wrong options; 3 unusable data; 4 a file cannot be read or written; "
    "5 a device or an extra is not available; 6 not enough memory."
)


class _Parser(argparse.ArgumentParser):
    """argparse imports shutil for the terminal's width, to check options that it may never show."""

    def __init__(self, **keywords: Any) -> None:
        unshown = functools.partial(argparse.HelpFormatter, width=80)
        super().__init__(epilog=EXIT_CODES, formatter_class=unshown, **keywords)

    def parse_known_args(self, *arguments: Any, **keywords: Any) -> Any:
        self.formatter_class = argparse.HelpFormatter
        return super().parse_known_args(*arguments, **keywords)


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="gpulsq", description="Fast, accurate least squares on files.")
    top.add_argument("--version", action="version", version=f"gpulsq {__version__}")
    commands = top.add_subparsers(dest="command", required=True)
    for name, summary, add_options in (
        ("fit", "fit a regression to CSV, TSV or Parquet files of any size", _fit),
        ("solve", "solve A X = B for arrays in .npy files", _solve),
        ("info", "show the device and the libraries in use", _info),
    ):
        add_options(commands.add_parser(name, help=summary, description=summary))
    return top


def _fit(command: argparse.ArgumentParser) -> None:
    command.add_argument("files", nargs="+", metavar="FILE", help="files or globs; text may be .gz")
    names: dict[str, Any] = {"action": "append", "metavar": "A,B"}

    add = command.add_argument_group("columns", "Separate names by commas, or repeat.").add_argument
    add("-t", "--target", required=True, help="what to explain", **names)
    add("-f", "--features", help="default: every column that has no other part", **names)
    add("-x", "--exclude", default=[], help="columns that are not features", **names)
    add("-w", "--weights", metavar="NAME", help="multiplies the squared residuals")
    add("-g", "--group", metavar="NAME", help="one fit for each of its labels")
    add("--cluster", default=[], help="labels to cluster the errors by", **names)

    add = command.add_argument_group("model").add_argument
    add("--no-intercept", dest="intercept", action="store_false", help="fit no constant term")
    add("--cov", type=_covariance, choices=COVARIANCES, help="default: classical")
    add("--lags", type=_count, metavar="N", help="for --cov HAC")
    add(
        "--no-t",
        dest="use_t",
        action="store_false",
        default=None,
        help="take p-values and intervals from the normal law (default: Student's t)",
    )
    add("--ridge", type=_amount, default=0.0, metavar="X", help="penalty on all but the intercept")
    add("--missing", choices=("raise", "drop"), default="raise", help="default: raise")
    add("--rows", type=_some, metavar="N", help="read only the first N rows of each file")
    add("--keep-totals", action="store_true", help="rows that look like totals are data")
    add("--exact-labels", action="store_true", help="labels such as North and north differ")
    add("--device", help="cpu, cuda or cuda:N")

    add = command.add_argument_group("text files").add_argument
    add("--separator", "--sep", type=_character, metavar="C", help="default: , ; tab | or spaces")
    add("--decimal", choices=(".", ","), metavar="C", help="the decimal mark: . (default) or ,")
    add("--thousands", type=_character, choices=list(",.' "), metavar="C", help=", . ' or space")
    add("--na", type=_text, action="append", default=[], help="another mark of a missing value")
    add("--skip", type=_count, metavar="N", help="rows above the header (default: as found)")
    add("--no-header", dest="header", action="store_false", help="name columns column1, column2...")
    add("--row-names", action="store_true", help="the first column only names the rows")
    add("--encoding", type=_encoding, default="utf-8", help="such as cp1252 (default: utf-8)")

    add = command.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print JSON in place of the summary")
    add("-o", "--output", type=Path, metavar="FILE", help="the coefficients, as .csv or .parquet")
    add("--plot", type=Path, metavar="FILE", help="diagnostics, as .png, .svg or .pdf")


def _solve(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("A", help="(..., n, d)")
    add("B", help="(..., n) or (..., n, k)")
    add("-o", "--output", type=Path, required=True, metavar="X.npy", help="the solution")
    add("-w", "--weights", metavar="W.npy", help="(..., n), or shaped like B")
    add("--method", choices=METHODS, default="auto", help="default: auto")
    add("--ridge", type=_amount, default=0.0, metavar="X", help="the penalty on |x|^2")
    add("--missing", choices=MISSING, default="raise", help="what a NaN does (default: raise)")
    add("--rcond", type=_amount, metavar="X", help="as in numpy.linalg.lstsq")
    add("--precise", action="store_true", help="all the digits that the data hold")
    add("--device", help="cpu, cuda or cuda:N")


def _info(command: argparse.ArgumentParser) -> None:
    command.add_argument("--json", action="store_true", help="print JSON")


def _covariance(text: str) -> str:
    return next((kind for kind in COVARIANCES if kind.lower() == text.lower()), text)


def _character(text: str) -> str:
    text = CHARACTER_NAMES.get(text, text)
    if len(text) != 1 or not text.isascii() or text in '"\r\n\0':
        raise argparse.ArgumentTypeError(f"give one ASCII character, tab or space, not {text!r}")
    return text


def _count(text: str) -> int:
    if not text.isdecimal() or len(text) > MOST_DIGITS:
        raise argparse.ArgumentTypeError(f"give a whole number, zero or more, not {text!r}")
    return int(text)


def _some(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"give a whole number, one or more, not {text!r}")
    return _count(text)


def _text(text: str) -> str:
    """Python keeps bytes that the locale cannot decode as surrogates, which no cell can hold."""
    return text.encode(errors="surrogateescape").decode()


def _encoding(text: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), text)  # which refuses codecs that are not for text
        return codecs.lookup(text).name
    except (LookupError, ValueError):
        raise argparse.ArgumentTypeError(
            f"give one of Python's text encodings, such as cp1252 or utf-16, not {text!r}"
        ) from None


def _amount(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"give a finite number, zero or more, not {text!r}")
    return value
