"""What the command says on stderr, and its exit codes."""

import re
import sys
from collections.abc import Sequence
from enum import IntEnum


class Exit(IntEnum):
    OK = 0  # 1 is left to Python, for a bug
    USAGE = 2
    DATA = 3
    FILE = 4
    UNAVAILABLE = 5
    MEMORY = 6
    BROKEN_PIPE = 141


class CommandError(Exception):
    """Something that the user can put right."""

    def __init__(self, code: Exit, message: str) -> None:
        super().__init__(message)
        self.code = code


def note(message: str) -> None:
    print(f"gpulsq: {message}", file=sys.stderr)


def quoted(text: str, most: int = 80) -> str:
    """Text from a file, cut short and with control characters escaped."""
    return repr(text[:most]) + "..." * (len(text) > most)


def listed(names: Sequence[str], most: int = 12) -> str:
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(quoted, names[:most])) + rest


def as_options(message: str) -> str:
    """A message of the library's, with its keywords spelt as the command's options."""
    message = re.sub(
        r"\b(method|missing|device|cov|lags|ridge|rcond)='?([\w:]+)'?", r"--\1 \2", message
    )
    return message.replace("precise=True", "--precise")
