"""The `gpulsq` command. Results go to stdout, and everything else to stderr."""

import gc
import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import NoReturn

from gpulsq.cli.messages import CommandError, Exit, as_options, note


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code. Without `argv`, the process is about to end."""
    if argv is not None:
        return _run(argv, importlib.import_module)
    try:
        return _run(None, _import_for_good)
    finally:
        gc.freeze()  # the collections at exit would take longer than a small job


def _import_for_good(name: str) -> ModuleType:
    """Imports make many objects and no garbage, so the collector need never look at them."""
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def _run(argv: Sequence[str] | None, load: Callable[[str], ModuleType]) -> int:
    errors = load("gpulsq.errors")  # and with it NumPy
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _stopping_cleanly(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: note(f"warning: {message}")
            options = load("gpulsq.cli.arguments").parser().parse_args(argv)
            load(f"gpulsq.cli.{options.command}").run(options)
            print(end="", flush=True)
    except CommandError as error:
        return _fail(error.code, str(error))
    except errors.DeviceError as error:
        return _fail(Exit.UNAVAILABLE, as_options(str(error)))
    except errors.GpulsqError as error:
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
        if received:  # whatever was raised: a library may turn an interrupt into its own error
            sys.exit(128 + received[0])
