"""Finding input files, and writing output files whole or not at all."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gpulsq.cli.messages import CommandError, Exit


def expand(patterns: Sequence[str]) -> list[Path]:
    """The files named. A name that exists is never taken for a glob."""
    found: dict[str, Path] = {}
    for pattern in patterns:
        names = [pattern]
        if not os.path.lexists(pattern):
            names = sorted(glob.glob(os.path.expanduser(pattern), recursive=True)) or names
        for name in names:
            path = existing(name)
            if found.setdefault(os.path.realpath(path), path) is not path:
                raise CommandError(Exit.USAGE, f"{name} is named twice: its rows would be too.")
    return list(found.values())


def existing(name: str) -> Path:
    if os.path.isfile(name):
        return Path(name)
    if os.path.isdir(name):
        why = f"is a folder. Name its files, as in '{os.path.join(name, '*.csv')}'."
    elif name == "-" or os.path.exists(name):
        why = "is not a regular file. Input may be read more than once: save it to a file first."
    elif "://" in name:
        why = "is not a local file, and gpulsq fetches nothing. Download it first."
    else:
        why = "matches no file that can be read."
    raise CommandError(Exit.FILE, f"{name} {why}")


def check_output(path: Path, inputs: Sequence[Path], suffixes: Sequence[str]) -> None:
    """Raise now for what would otherwise fail, or do harm, after the work is done."""
    if path.exists() and any(path.samefile(source) for source in inputs):
        raise CommandError(Exit.USAGE, f"{path} is an input, and would be overwritten.")
    if path.suffix.lower() not in suffixes:
        raise CommandError(Exit.USAGE, f"The name {path} must end in {' or '.join(suffixes)}.")
    if path.exists() and not path.is_file():
        raise CommandError(Exit.FILE, f"Cannot write {path}: it is not a regular file.")
    with _scratch_beside(path):
        pass


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write to, which becomes `path` if the block ends well."""
    with _scratch_beside(path) as folder:
        draft = folder / f"draft{path.suffix.lower()}"
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        if path.exists():
            draft.chmod(path.stat().st_mode)
        draft.replace(os.path.realpath(path))


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    """`tempfile` takes longer to import than a small problem does to solve."""
    folder = Path(os.path.realpath(path)).with_name(f".gpulsq-{os.urandom(8).hex()}")
    try:
        folder.mkdir(0o700)
        try:
            yield folder
        finally:
            for left in folder.iterdir():
                left.unlink()
            folder.rmdir()
    except OSError as error:
        raise CommandError(Exit.FILE, f"Cannot write {path}: {error.strerror or error}.") from error
