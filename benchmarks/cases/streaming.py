"""Rows in chunks: the Accumulator against a solve in memory, and Dask against its own lstsq."""

from dataclasses import replace
from functools import partial
from operator import attrgetter

from benchmarks import contenders as by
from benchmarks import data
from benchmarks.cases.core import flops
from benchmarks.model import Call, Case, Contender, Target

IN_MEMORY = replace(by.ours("solve"), name="gpulsq, in memory", role="aside")
CHUNKS, DASK_BLOCKS = 20, 40


def accumulator(chunks):
    def prepare(job):
        from gpulsq.streaming.accumulator import Accumulator

        step = -(-len(job.A) // chunks)

        def run():
            total = Accumulator(device="cpu")
            for first in range(0, len(job.A), step):
                total.update(job.A[first : first + step], job.b[first : first + step])
            return total.solve()

        return Call(run, attrgetter("x"))

    return Contender("gpulsq", prepare, "ours")


def _in_blocks(job):
    """Views of the rows, where `from_array` would copy them."""
    import dask
    import dask.array as da

    step = -(-len(job.A) // DASK_BLOCKS)

    def lazy(array):
        blocks = (array[first : first + step] for first in range(0, len(array), step))
        return da.concatenate([da.from_delayed(dask.delayed(x), x.shape, x.dtype) for x in blocks])

    return lazy(job.A), lazy(job.b)


@by.contender("gpulsq", "ours")
def on_dask(job):
    from gpulsq.streaming.dask import solve

    A, b = _in_blocks(job)
    return Call(lambda: solve(A, b, device="cpu"), attrgetter("x"))


@by.contender("dask lstsq")
def dask_lstsq(job):
    import dask.array as da

    A, b = _in_blocks(job)
    return Call(lambda: da.linalg.lstsq(A, b)[0].compute())


def streamed(name, build, rows, chunks=CHUNKS, targets=()):
    contenders = (accumulator(chunks), IN_MEMORY)
    name = f"streaming {rows:,} x 20 in {chunks} chunks{name}"
    return Case(name, build, (rows, 20), (60_000, 20), contenders, flops, targets)


CASES = [
    streamed("", data.tall, 20_000_000, targets=(Target(1 / 1.5, (IN_MEMORY.name,)),)),
    streamed("", data.tall, 4_000_000, 40),
    streamed("", data.tall, 4_000_000, 4000),
    streamed(", offset", partial(data.tall, offset=1e3), 4_000_000, 4),
    streamed(", dummy trap", data.dummy_trap, 4_000_000, 4),
    streamed(", kappa 1e9", data.ill_conditioned, 4_000_000, 4),
    Case(
        "Dask 10,000,000 x 32",
        data.tall,
        (10_000_000, 32),
        (8000, 32),
        (on_dask, dask_lstsq),
        flops,
        (Target(3),),
    ),
]
