"""`gpulsq solve`: arrays in .npy files, memory-mapped."""

import argparse
import math
import tokenize
from pathlib import Path

import numpy as np

from gpulsq.api import solve
from gpulsq.backend.cpu import expect_one_job
from gpulsq.cli import memory, paths
from gpulsq.cli.messages import CommandError, Exit, note
from gpulsq.errors import GpulsqError
from gpulsq.result import Solution


def run(options: argparse.Namespace) -> None:
    names = [options.A, options.B, *([options.weights] if options.weights else [])]
    inputs = [paths.existing(name) for name in names]
    paths.check_output(options.output, inputs, [".npy"])
    a, b, *weights = map(_load, inputs)
    _require_memory(a, b)
    expect_one_job(a.size + b.size)
    try:
        solution = solve(
            a,
            b,
            weights=weights[0] if weights else None,
            method=options.method,
            ridge=options.ridge,
            missing=options.missing,
            rcond=options.rcond,
            precise=options.precise,
            device=options.device,
        )
    except GpulsqError as error:
        files = ", ".join(map("{} is {}".format, ("A", "b", "weights"), inputs))
        raise type(error)(f"{error} ({files})") from None
    with paths.replacing(options.output) as draft:
        np.save(draft, solution.x)
    _report(solution, min(a.shape[-2:]), options.output)


def _load(path: Path) -> np.ndarray:
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except (ValueError, EOFError, SyntaxError, OverflowError, tokenize.TokenError) as error:
        raise CommandError(
            Exit.DATA, f"{path} is not a whole .npy file of numbers, as numpy.save writes: {error}"
        ) from None


def _require_memory(a: np.ndarray, b: np.ndarray) -> None:
    if a.ndim < 2:
        return  # `solve` explains
    vectors = b.ndim in (1, a.ndim - 1)
    problems = max(math.prod(a.shape[:-2]), math.prod(b.shape[: -1 if vectors else -2]))
    targets = 1 if vectors else math.prod(b.shape[-1:])
    memory.require(
        min(a.shape[-2:]),
        problems * a.shape[-1] * targets,
        "Use fewer columns or targets.",
        16 if "c" in (a.dtype.kind, b.dtype.kind) else 8,
    )


def _report(solution: Solution, full_rank: int, output: Path) -> None:
    ok, rank = np.asarray(solution.ok), np.asarray(solution.rank)
    note(f"wrote {output}: {solution.x.dtype}, shape {solution.x.shape}")
    if short := np.count_nonzero((rank < full_rank) & (np.asarray(solution.method) != "none")):
        note(f"rank below {full_rank} in {short:,} of {rank.size:,} problems: x has least norm")
    if failed := ok.size - np.count_nonzero(ok):
        note(f"{failed:,} of {ok.size:,} solutions are NaN")
