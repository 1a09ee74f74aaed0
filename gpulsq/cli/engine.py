"""DuckDB, kept to local files. Whatever comes from the user or a file is bound as a parameter."""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np

from gpulsq.backend.cores import usable_cores
from gpulsq.cli import arrow
from gpulsq.cli.messages import CommandError, Exit

Connection = duckdb.DuckDBPyConnection
Failure = (duckdb.Error, arrow.StreamError)

# Each thread holds a row group or a block of text, so memory grows with them.
MOST_THREADS, THREADS_BYTES = 8, 160_000_000


class Rows(NamedTuple):
    numbers: np.ndarray  # (rows, columns), NaN where missing
    labels: list[list[str]]  # (rows,) for each column of labels


def connect() -> Connection:
    connection = duckdb.connect(
        config={
            "threads": min(usable_cores(), MOST_THREADS),
            # Every remote file system is an extension.
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "allow_community_extensions": False,
            "enable_external_file_cache": False,  # it would grow to the size of the file
            "temp_directory": "",
            # These gain nothing here, and take time quadratic in the number of columns.
            "disabled_optimizers": "common_subexpressions,expression_rewriter",
        }
    )
    connection.execute("SET enable_progress_bar = false")
    # Reading ahead pays on a network. On a local disk it only takes memory.
    connection.execute("SET read_ahead_depth = 0; SET disable_parquet_prefetching = true")
    return connection


def share_threads(connection: Connection, bytes_each: int) -> None:
    count = min(usable_cores(), MOST_THREADS, max(1, THREADS_BYTES // max(1, bytes_each)))
    connection.execute(f"SET threads = {count}")


def rows(
    connection: Connection, query: str, values: Mapping[str, Any] | None = None
) -> list[tuple[Any, ...]]:
    return connection.execute(query, _used(query, values or {})).fetchall()


def stream(
    connection: Connection,
    numbers: Sequence[str],
    labels: Sequence[str],
    source: str,
    values: Mapping[str, Any],
    skip: int,
) -> Iterator[Rows]:
    """DOUBLE and VARCHAR expressions for the rows of `source`, in the file's order.

    DuckDB's batches have a fixed length, so those of a wide table would take gigabytes. They are
    given a cell a line instead, and the rows are put together again here.
    """
    width = max(len(numbers), len(labels))
    cells = ", ".join(f"unnest([{', '.join(kind)}])" for kind in (numbers, labels) if kind)
    query = f"SELECT {cells} FROM {source}" + (f" OFFSET {skip * width}" if skip else "")
    relation = connection.sql(query, params=_used(query, values))
    held = Rows(np.empty(0), [[] for _ in labels])  # of a row that a batch has cut
    for batch in arrow.batches(relation.__arrow_c_stream__()):
        flat = np.concatenate([held.numbers, batch.numbers(0)])
        texts = [
            start + batch.texts(1, (at - len(held.numbers)) % width, width)
            for at, start in enumerate(held.labels)
        ]
        count = len(flat) // width
        held = Rows(flat[count * width :], [text[count:] for text in texts])
        if count:
            whole = flat[: count * width].reshape(count, width)
            yield Rows(whole[:, : len(numbers)], [text[:count] for text in texts])


def exact_path(connection: Connection, path: Path) -> str:
    """What DuckDB, which takes every name for a glob or a URL, must be given to read this file."""
    name = os.path.realpath(path)
    pattern = glob.escape(name)
    if name.encode(errors="replace").decode() != name or (
        pattern != name and rows(connection, "FROM glob($name)", {"name": pattern}) != [(name,)]
    ):
        raise CommandError(Exit.FILE, f"DuckDB cannot open a file named {name!r}. Rename it.")
    return pattern


def _used(query: str, values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if f"${name}" in query}
