"""`gpulsq fit`: a regression on files, read in blocks."""

import argparse
import importlib.util
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from gpulsq.backend.cpu import expect_one_job
from gpulsq.backend.devices import choose_backend
from gpulsq.cli import memory, paths, report
from gpulsq.cli.columns import Roles, resolve, split_names
from gpulsq.cli.dataset import Dataset
from gpulsq.cli.header import tidy
from gpulsq.cli.messages import CommandError, Exit, note, quoted
from gpulsq.cli.notation import Notation
from gpulsq.cli.plot import Sample
from gpulsq.cli.scan import Rows, Rules
from gpulsq.cli.tables import Reading, Table
from gpulsq.cli.text import TextTable
from gpulsq.regression.results import Fit
from gpulsq.streaming.chunks import Chunk, fit_chunks

PROGRESS_DELAY = 0.5  # seconds; a small file shows no bar
MOST_SUMMARIES = 20
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")


def run(options: argparse.Namespace) -> None:
    _check_options(options)
    inputs = paths.expand(options.files)
    if options.output:
        paths.check_output(options.output, inputs, (".csv", ".parquet"))
    if options.plot:
        paths.check_output(options.plot, inputs, (".png", ".svg", ".pdf"))
    choose_backend({}, options.device, 0.0)
    dataset = _open(options, inputs)
    fit, sample = _fit(options, dataset)
    if not fit.nobs.any():
        raise _nothing_left(dataset)
    for message in dataset.notes:
        note(message)
    for name, count in dataset.gaps.items():
        if count:
            note(
                f"column {quoted(name)} is missing in {count:,} of {dataset.rows:,} rows: left out"
            )
    text = report.as_json(fit) if options.json else str(fit.summary(max_fits=MOST_SUMMARIES))
    with ExitStack() as outputs:  # neither file appears unless both could be made
        if options.output:
            report.write_table(fit, outputs.enter_context(paths.replacing(options.output)))
        if sample is not None:
            sample.draw(fit, outputs.enter_context(paths.replacing(options.plot)))
    print(text)


def _check_options(options: argparse.Namespace) -> None:
    for wrong, message in (
        (options.cluster and options.cov, "--cluster chooses the covariance: leave out --cov."),
        (options.lags is not None and options.cov != "HAC", "--lags needs --cov HAC."),
        (options.features and options.exclude, "Give --features or --exclude, not both."),
        (options.thousands == (options.decimal or "."), "--thousands must differ from --decimal."),
        (options.plot and options.group, "--plot shows one fit, so it cannot go with --group."),
    ):
        if wrong:
            raise CommandError(Exit.USAGE, message)
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        raise CommandError(
            Exit.UNAVAILABLE,
            "--plot needs matplotlib. Install it, or gpulsq's extra [plot].",
        )


def _open(options: argparse.Namespace, inputs: list[Path]) -> Dataset:
    markers = tuple(map(tidy, options.na))
    notation = Notation(options.decimal or ".", options.thousands or "", markers)
    reading = Reading(
        notation,
        options.separator,
        options.encoding,
        options.skip,
        options.header,
        options.row_names,
        options.rows,
    )
    sought = [name for name in (*map(tidy, options.target), *split_names(options.target)) if name]
    tables = [_open_table(path, reading, sought) for path in inputs]
    weights, group = (
        [] if name is None else [tidy(name)] for name in (options.weights, options.group)
    )
    asked = Roles(
        options.target, options.features, options.exclude, weights, group, options.cluster
    )
    roles = resolve(asked, tables, options.intercept)
    order = len(roles.features or []) + options.intercept
    memory.require(order, order * len(roles.targets), "Choose fewer columns with --features.")
    for table in tables:
        if options.decimal is None and (cell := table.doubtful(roles.numbers)):
            raise CommandError(
                Exit.DATA,
                f"{table.path} has numbers such as {quoted(cell)}, whose point may mark decimals "
                "or thousands. Pass --decimal '.', or else --decimal ',' --thousands '.'.",
            )
        if table.title_rows and options.skip is None:
            note(f"{table.path}: skipped {table.title_rows} line(s) above the header")
        if table.row_names and not options.row_names:
            note(f"{table.path}: took the first column for the rows' names")
    expect_one_job(len(roles.numbers) * sum(table.likely_rows for table in tables))
    rules = Rules(
        options.missing,
        all_features=options.features is None,
        keep_totals=options.keep_totals,
        exact_labels=options.exact_labels,
    )
    return Dataset(tables, roles, rules)


def _open_table(path: Path, reading: Reading, targets: list[str]) -> Table:
    if path.suffix.lower() not in PARQUET_SUFFIXES:
        return TextTable(path, reading, targets)
    from gpulsq.cli.parquet import ParquetTable  # text need not wait for its imports

    return ParquetTable(path, reading)


@contextmanager
def _progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function that counts rows. Only a long pass on a terminal waits for tqdm to load."""
    due, done, bar = time.monotonic() + PROGRESS_DELAY, 0, None

    def advance(rows: int) -> None:
        nonlocal done, bar
        done += rows
        if bar is not None:
            bar.update(rows)
        elif time.monotonic() >= due and sys.stderr and sys.stderr.isatty():
            from tqdm import tqdm

            bar = tqdm(None, title, total, leave=False, unit=" rows", unit_scale=True, initial=done)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.close()


def _fit(options: argparse.Namespace, dataset: Dataset) -> tuple[Fit, Sample | None]:
    passes, single = itertools.count(1), dataset.is_single()
    sample = Sample(options.intercept, options.missing) if options.plot else None
    counts = [table.row_count or 0 for table in dataset.tables]
    dataset.rows = sum(counts) if all(counts) else 0

    def read() -> Iterator[Chunk]:
        number = next(passes)
        with _progress(f"pass {number}", dataset.rows or None) as advance:
            for block in dataset.blocks(advance):
                chunk = _chunk(block, dataset.roles, single)
                if sample is not None and number == 1:
                    sample.add(chunk)
                yield chunk

    fit = fit_chunks(
        read,
        names=dataset.roles.features or [],
        targets=dataset.roles.targets,
        intercept=options.intercept,
        cov=options.cov or "classical",
        lags=options.lags,
        use_t=options.use_t,
        ridge=options.ridge,
        missing=options.missing,
        device=options.device,
    )
    return fit, sample


def _nothing_left(dataset: Dataset) -> CommandError:
    why = "every row has a missing value or weight zero"
    if name := max(dataset.gaps, key=dataset.gaps.__getitem__, default=None):
        why += f". Column {quoted(name)} is missing in {dataset.gaps[name]:,} of {dataset.rows:,}"
    return CommandError(Exit.DATA, f"There are no rows to fit: {why}.")


def _chunk(block: Rows, roles: Roles, single: bool) -> Chunk:
    d, k = len(roles.features or []), len(roles.targets)
    labels = list(block.labels.T)
    return Chunk(
        block.numbers[:, :d].astype(np.float32 if single else np.float64, copy=False),
        block.numbers[:, d : d + k],
        block.numbers[:, d + k] if roles.weights else None,
        labels[0] if roles.group else None,
        tuple(labels[len(roles.group) :]),
    )
