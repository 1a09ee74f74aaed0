"""The `gpulsq` command. Results go to stdout, and everything else to stderr."""

import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from gpulsq.cli.arguments import parser
from gpulsq.cli.messages import CommandError, Exit, as_options, note
from gpulsq.errors import DeviceError, GpulsqError


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    options = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _stopping_cleanly(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: note(f"warning: {message}")
            importlib.import_module(f"gpulsq.cli.{options.command}").run(options)
            sys.stdout.flush()
    except CommandError as error:
        return _fail(error.code, str(error))
    except DeviceError as error:
        return _fail(Exit.UNAVAILABLE, as_options(str(error)))
    except GpulsqError as error:
        return _fail(Exit.DATA, as_options(str(error)))
    except MemoryError as error:
        return _fail(Exit.MEMORY, f"Out of memory. {error}")
    except BrokenPipeError:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.BROKEN_PIPE
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        return _fail(Exit.FILE, f"{place}{error.strerror or error}")
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    return Exit.OK


def _fail(code: Exit, message: str) -> Exit:
    note(f"error: {message}")
    return code


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Unwind on SIGTERM, so that no partial file stays. A container's first process ignores it."""

    def stop(*_: object) -> NoReturn:
        sys.exit(Exit.TERMINATED)

    before = signal.signal(signal.SIGTERM, stop)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
