"""Time random jobs beside the fastest peer that gets each right, and list the worst first.

The exit status is 1 if gpulsq fails on a draw or breaks its promise of accuracy.
"""

import argparse
import os
import re
import signal
import sys
import tempfile
from contextlib import closing

import numpy as np

from benchmarks import hardware
from benchmarks.measure import Outcome
from benchmarks.sweep import draws, features, report, worker

PROMISE = {"float64": 1e-11, "float32": 1e-6}
# A peer, or a feature with no promise of digits, is right at five fewer or, in float32, three.
RIGHT = {"float64": 1e-6, "float32": 1e-3}
SCALE = 10
# Windows and gaps have results, or a peer's copies, that count toward the largest size.
LEAST_SHARE = 1 / 3


def job_of(options, number):
    """Each draw has its own seed, so that one can be run again alone."""
    rng = np.random.default_rng([options.seed, number])
    sizes = (int(size * 1e6) for size in (options.least_megabytes, options.megabytes))
    job = draws.draw(rng, features.feature_of(number), *sizes)
    return job if options.device == "cpu" or job.layout == "Fortran" else job._replace(layout="C")


def our_allowance(feature, job):
    if job.feature in ("pinv", "Accumulator") and job.kind in ("graded", "polynomial", "offset"):
        return np.inf  # backward stable only: the error grows with kappa squared
    # As in the promise, kappa decides: it is not finite for these kinds, nor known for gaps.
    promised = feature.promised and job.kind not in ("dummies", "deficient")
    return (PROMISE if promised else RIGHT)[job.dtype]


def run(options, call, rates, number, job):
    def attempt(name, allowed_error):
        try:
            call(worker.build, *draw)  # again, if the contender before had to be stopped
            found = call(worker.timed, name, allowed_error, *draw, seconds=options.patience)
            if name == "gpulsq" and found.seconds:
                found.workspace = call(worker.memory, name, *draw)
            if options.cold and found.seconds:
                call.close()
                found.seconds = call(worker.first_call, name, *draw)
        except worker.StoppedError as error:
            return Outcome(note=str(error))
        return found

    with tempfile.TemporaryDirectory() as folder:
        draw = number, job, folder
        try:
            mine, *others = call(worker.build, *draw)
        except worker.StoppedError as error:
            return report.Result(number, job, Outcome(note=f"building was {error}"), {}, 0.0)
        ours = attempt(mine, our_allowance(features.feature_of(number), job))
        peers = {name: attempt(name, RIGHT[job.dtype]) for name in others if not options.scale}
    floor = rates.floor(job.nbytes + ours.output_bytes, job.flops)
    return report.Result(number, job, ours, peers, floor)


def parse():
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--draws", type=int, default=200, help="each 20 bring two more, of `gpulsq fit`")
    add("--megabytes", type=float, default=200, help="the largest input")
    add("--least-megabytes", type=float, default=0, help="the smallest input")
    add("--seconds", type=float, default=0.1, help="on repeats of each contender")
    add("--patience", type=int, default=120, help="seconds for a contender's runs, two or more")
    add("--gigabytes", type=float, default=0.8 * memory, help="for the data and one contender")
    add("--cold", action="store_true", help="time first calls, imports included")
    add("--scale", action="store_true", help="gpulsq alone, and again at ten times the size")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="cuda is untested on a card")
    add("--show", type=int, default=25, help="how many of the worst to list")
    add("-k", default="", metavar="PATTERN", help="a regex for the features")
    add("--only", type=int, nargs="+", metavar="DRAW", help="run just these")
    options = parser.parse_args()
    if options.least_megabytes > LEAST_SHARE * options.megabytes:
        parser.error("--least-megabytes may be at most a third of --megabytes")
    return options


def main():
    options, results = parse(), []
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, to stop the worker too
    with closing(worker.Worker(options)) as call:
        rates = call(worker.rates)
        for number in options.only or features.numbers(options.draws):
            feature = features.feature_of(number)
            if re.search(options.k, feature.name) and (
                options.device == "cpu" or feature.gpu_peers
            ):
                job = job_of(options, number)
                found = run(options, call, rates, number, job)
                if options.scale:
                    found = report.Growth(
                        found, run(options, call, rates, number, job.scaled(SCALE))
                    )
                results.append(found)
                print(found, file=sys.stderr, flush=True)
        (report.growth if options.scale else report.speed)(results, options.show)
        print(f"\n{call(worker.machine)}\n{rates}\n{hardware.versions()}")
    return int(any(result.broken for result in results))


if __name__ == "__main__":
    sys.exit(main())
