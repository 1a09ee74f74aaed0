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
            print(end="", flush=True)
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
    return Exit.OK


def _fail(code: Exit, message: str) -> Exit:
    note(f"error: {message}")
    return code


@contextmanager
def _stopping_cleanly() -> Iterator[None]:
    """Unwind on Ctrl-C and SIGTERM, so that no partial file stays, and exit as a shell expects."""
    received: list[int] = []

    def stop(number: int, _: object) -> NoReturn:
        received.append(number)
        raise KeyboardInterrupt

    # A job in the background has been told to ignore Ctrl-C.
    heard = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, stop) for number in heard}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:  # whatever was raised: DuckDB turns an interrupt into errors of its own
            sys.exit(128 + received[0])
