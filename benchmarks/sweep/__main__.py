"""Time random jobs beside the fastest peer that gets each right, and list the worst first.

The exit status is 1 if gpulsq fails on a draw or breaks its promise of accuracy.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from benchmarks import hardware
from benchmarks.measure import Outcome, measure, workspace
from benchmarks.sweep import draws
from benchmarks.sweep.features import FEATURES
from benchmarks.table import duration

PROMISE = {"float64": 1e-11, "float32": 1e-6}
# A peer, or a feature with no promise of digits, is right at five fewer or, in float32, three.
RIGHT = {"float64": 1e-6, "float32": 1e-3}
LARGE_SECONDS, TINY_SECONDS = 5e-3, 1e-4


class Result(NamedTuple):
    number: int
    job: draws.Draw
    ours: Outcome
    peer_name: str | None
    peer: Outcome | None
    floor: float

    @property
    def ratio(self):
        return self.peer.seconds / self.ours.seconds if self.peer and self.ours.seconds else None

    @property
    def broken(self):
        return self.ours.seconds is None or self.ours.wrong

    def __str__(self):
        ours, start = self.ours, f"| {self.number} | {self.job.feature} | {self.job} |"
        if ours.seconds is None:
            return f"{start} {ours.note} | | | | |"
        peer = f"{self.ratio:.2g}x {self.peer_name}" if self.peer else "no peer is right"
        return (
            f"{start} {duration(ours.seconds)} | {peer} | {ours.seconds / self.floor:.0f} | "
            f"{ours.workspace / 1e6:.0f} MB | {ours.error:.0e}{' WRONG' * ours.wrong} |"
        )


def job_number(options, number):
    """Each draw has its own seed, so that one can be run again alone."""
    feature = FEATURES[number % len(FEATURES)]
    rng = np.random.default_rng([options.seed, number])
    return feature, draws.draw(rng, feature, int(options.megabytes * 1e6))


def first_call(options, number, name):
    """Run in a new process: print the time of a contender's imports and first call."""
    feature, job = job_number(options, number)
    with tempfile.TemporaryDirectory() as folder:
        data = feature.build(job, folder)
        contender = next(c for c in feature.contenders(job, folder) if c.name == name)
        start = time.perf_counter()
        contender.prepare(data).run()
        print(time.perf_counter() - start)


def cold_seconds(options, number, name):
    line = [sys.executable, "-W", "ignore", "-m", "benchmarks.sweep", "--first-call", name]
    line += [f"--seed={options.seed}", f"--megabytes={options.megabytes}", f"--only={number}"]
    return float(subprocess.run(line, check=True, capture_output=True, text=True).stdout)


def run(options, number, rates):
    feature, job = job_number(options, number)
    # As in the promise, kappa decides: it is not finite for these kinds, nor known for gaps.
    promised = feature.promised and job.kind not in ("dummies", "deficient")
    allowed = {"ours": (PROMISE if promised else RIGHT)[job.dtype], "peer": RIGHT[job.dtype]}
    if job.feature in ("pinv", "Accumulator") and job.kind in ("graded", "polynomial", "offset"):
        allowed["ours"] = np.inf  # backward stable only: the error grows with kappa squared
    case = SimpleNamespace(allowed_error=lambda contender: allowed[contender.role])
    with tempfile.TemporaryDirectory() as folder:
        data = feature.build(job, folder)
        mine, *peers = feature.contenders(job, folder)
        ours = measure(case, mine, data, options.seconds)
        if ours.seconds is not None:
            ours.workspace = workspace(mine.prepare(data).run)
        outcomes = {peer.name: measure(case, peer, data, options.seconds) for peer in peers}
    right = {name: found for name, found in outcomes.items() if found.seconds and not found.wrong}
    if options.cold and ours.seconds is not None:
        for name, outcome in (right | {mine.name: ours}).items():
            outcome.seconds = cold_seconds(options, number, name)
    name = min(right, key=lambda name: right[name].seconds, default=None)
    floor = rates.floor(job.elements * np.dtype(job.dtype).itemsize + ours.output_bytes, job.flops)
    return Result(number, job, ours, name, right.get(name), floor)


def summarize(label, results):
    ratios = [result.ratio for result in results if result.ratio]
    if ratios:
        mean, slow = statistics.geometric_mean(ratios), sum(ratio < 2 for ratio in ratios)
        print(f"| {label} | {len(ratios)} | {mean:.2g}x | {min(ratios):.2g}x | {slow} |")


def report(results, shown):
    print("\n| draws | count | geometric mean | worst | under 2x |\n|---|---|---|---|---|")
    compared = [result for result in results if result.ratio]
    large = [result for result in compared if result.peer.seconds > LARGE_SECONDS]
    summarize("all", compared)
    summarize("peer under 0.1 ms", [r for r in compared if r.peer.seconds < TINY_SECONDS])
    summarize("peer over 5 ms", large)
    for name in dict.fromkeys(feature.name for feature in FEATURES):
        summarize(f"peer over 5 ms: {name}", [r for r in large if r.job.feature == name])
    broken = [result for result in results if result.broken]
    print(f"\n{len(results)} draws. No peer was right on {len(results) - len(compared)}.")
    print(f"gpulsq failed or was wrong on {len(broken)}.\n")
    print("| draw | feature | job | gpulsq | speed-up | over floor | workspace | error |")
    print("|---" * 8 + "|")
    rest = [result for result in compared if result not in large]
    for group in (broken, large, rest):
        for result in sorted(group, key=lambda result: result.ratio or 0)[:shown]:
            print(result)
    return 1 if broken else 0


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--megabytes", type=float, default=200, help="the largest input")
    parser.add_argument("--seconds", type=float, default=0.1, help="on repeats of each contender")
    parser.add_argument("--cold", action="store_true", help="time first calls, imports included")
    parser.add_argument("--show", type=int, default=25, help="how many of the worst to list")
    parser.add_argument("-k", default="", metavar="PATTERN", help="a regex for the features")
    parser.add_argument("--only", type=int, nargs="+", metavar="DRAW", help="run just these")
    parser.add_argument("--first-call", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_call:
        return first_call(options, options.only[0], options.first_call)
    rates, results = hardware.cpu_rates(toy=options.megabytes < 1), []
    for number in options.only or range(options.draws):
        if re.search(options.k, FEATURES[number % len(FEATURES)].name):
            results.append(run(options, number, rates))
            print(results[-1], file=sys.stderr, flush=True)
    status = report(results, options.show)
    print(f"\n{hardware.describe_cpu()}\n{rates}\n{hardware.versions()}")
    return status


if __name__ == "__main__":
    sys.exit(main())
