"""The sweep's results, judged against the project's aims, as Markdown."""

from statistics import geometric_mean
from typing import NamedTuple

from benchmarks.measure import Outcome
from benchmarks.sweep.draws import Draw
from benchmarks.table import duration

LARGE_SECONDS, TINY_SECONDS = 5e-3, 1e-4
MEAN_SPEEDUP, LEAST_SPEEDUP, MOST_OF_TORCH, MOST_OF_NUMPY = 5, 2, 1.5, 2
LEAST_WORKSPACE = 1e6  # growth is counted from here, since less is all bookkeeping
COLUMNS = "draw | feature | job | gpulsq | speed-up | over floor | workspace | error"


class Result(NamedTuple):
    number: int
    job: Draw
    ours: Outcome
    peers: dict[str, Outcome]
    floor: float

    @property
    def peer(self):
        """The name of the fastest peer that is right."""
        right = [name for name, found in self.peers.items() if found.seconds and not found.wrong]
        return min(right, key=lambda name: self.peers[name].seconds, default=None)

    def speedup(self, *names):
        """Over the first of these peers that has a time, right or wrong."""
        times = [self.peers[name].seconds for name in names if name in self.peers]
        seconds = next(filter(None, times), None)
        return seconds / self.ours.seconds if seconds and self.ours.seconds else None

    @property
    def ratio(self):
        return self.speedup(self.peer)

    @property
    def over_numpy(self):
        return self.speedup("numpy", "cupy")

    @property
    def over_torch(self):
        return self.speedup("torch gels", "torch")

    @property
    def large(self):
        return bool(self.ratio) and self.peers[self.peer].seconds > LARGE_SECONDS

    @property
    def tiny(self):
        return bool(self.over_numpy) and self.over_numpy * self.ours.seconds < TINY_SECONDS

    @property
    def near_square(self):
        """Without both yardsticks, the general aim applies."""
        return bool(self.job.near_square and self.over_numpy and self.over_torch)

    @property
    def margin(self):
        """Of a large draw: under one if it misses its aim."""
        if self.near_square:
            return min(self.over_numpy / LEAST_SPEEDUP, self.over_torch * MOST_OF_TORCH)
        return self.ratio / LEAST_SPEEDUP

    @property
    def broken(self):
        return self.ours.seconds is None or self.ours.wrong

    @property
    def label(self):
        return f"{self.number} | {self.job.feature} | {self.job}"

    def __str__(self):
        ours = self.ours
        if ours.seconds is None:
            return f"| {self.label} | {ours.note} | | | | |"
        peer = f"{self.ratio:.2g}x {self.peer}" if self.peer else "no peer is right"
        if self.large and self.near_square:
            peer += f" (near-square: {self.over_numpy:.2g}x NumPy, {self.over_torch:.2g}x torch)"
        elif self.tiny:
            peer += f" (tiny: {1 / self.over_numpy:.1f} times NumPy's time)"
        return (
            f"| {self.label} | {duration(ours.seconds)} | {peer} | {ours.seconds / self.floor:.0f} "
            f"| {_megabytes(ours.workspace)} | {ours.error:.0e}{' WRONG' * ours.wrong} |"
        )


class Growth(NamedTuple):
    small: Result
    large: Result

    @property
    def broken(self):
        return self.small.broken or self.large.broken

    @property
    def factors(self):
        """By how much the job's floor, the time and the workspace grow."""
        before, after = (max(r.ours.workspace or 0, LEAST_WORKSPACE) for r in self)
        time = self.large.ours.seconds / self.small.ours.seconds
        return self.large.floor / self.small.floor, time, after / before

    @property
    def excess(self):
        return float("inf") if self.broken else max(self.factors[1:]) / self.factors[0]

    def __str__(self):
        if self.broken:
            at = self.small if self.small.broken else self.large
            return f"| {at.label} | {at.ours.note or f'WRONG: {at.ours.error:.0e}'} | | |"
        (job, time, memory), (small, large) = self.factors, (result.ours for result in self)
        sizes = " to ".join(_megabytes(ours.workspace) for ours in (small, large))
        return (
            f"| {self.small.label} | {job:.1f}x "
            f"| {time:.1f}x, {duration(small.seconds)} to {duration(large.seconds)} "
            f"| {'' if small.workspace is None else f'{memory:.1f}x, {sizes}'} |"
        )


def _megabytes(size):
    return "" if size is None else f"{size / 1e6:.0f} MB"


def _table(title, columns, rows):
    if rows:
        print(f"\n{title}\n\n| {columns} |\n{'|---' * len(columns.split('|'))}|", *rows, sep="\n")


def _aims(results):
    def row(aim, draws, found, missed):
        return f"| {aim} | {len(draws)} | {found} | {'MISSED' if missed else 'met'} |"

    if ratios := [result.ratio for result in results if result.ratio]:
        mean = geometric_mean(ratios)
        yield row(f"geometric mean of {MEAN_SPEEDUP}x", ratios, f"{mean:.2f}x", mean < MEAN_SPEEDUP)
    large = [result for result in results if result.large]
    if ratios := [result.ratio for result in large if not result.near_square]:
        slow = sum(ratio < LEAST_SPEEDUP for ratio in ratios)
        found = f"{slow} under; worst {min(ratios):.2g}x"
        yield row(f"{LEAST_SPEEDUP}x where the peer takes over 5 ms", ratios, found, slow)
    if square := [result for result in large if result.near_square]:
        slow = sum(result.margin < 1 for result in square)
        found = f"{slow} short; worst {min(r.over_numpy for r in square):.2g}x NumPy, "
        found += f"{1 / min(r.over_torch for r in square):.2g} times torch's time"
        aim = (
            f"there, if near-square: {LEAST_SPEEDUP}x NumPy, and {MOST_OF_TORCH} times torch's time"
        )
        yield row(aim, square, found, slow)
    if times := [1 / result.over_numpy for result in results if result.tiny]:
        slow = sum(time > MOST_OF_NUMPY for time in times)
        found = f"{slow} over; {geometric_mean(times):.1f} times on average, worst {max(times):.1f}"
        yield row(
            f"{MOST_OF_NUMPY} times NumPy's time where that is under 0.1 ms", times, found, slow
        )
    broken = sum(result.broken for result in results)
    yield row("no failure and no wrong answer", results, broken, broken)


def _features(results):
    compared = [result for result in results if result.ratio]
    for name in dict.fromkeys(result.job.feature for result in compared):
        own = [result for result in compared if result.job.feature == name]
        row = f"| {name} | {len(own)} | {geometric_mean(r.ratio for r in own):.2g}x |"
        if ratios := [result.ratio for result in own if result.large]:
            slow = sum(result.margin < 1 for result in own if result.large)
            mean = geometric_mean(ratios)
            yield f"{row} {len(ratios)} | {mean:.2g}x | {min(ratios):.2g}x | {slow} |"
        else:
            yield f"{row} 0 | | | |"


def speed(results, shown):
    alone = sum(not result.peer for result in results)
    title = f"{len(results)} draws. No peer was right on {alone}, which the speed-ups leave out."
    _table(title, "aim | draws | found | verdict", list(_aims(results)))
    columns = (
        "feature | draws | geometric mean | peer over 5 ms | their mean | worst | short of aim"
    )
    _table("By feature:", columns, list(_features(results)))
    rest = [r for r in results if r.ratio and not r.large and not r.tiny]
    for title, group, key in (
        ("Failed or wrong:", [r for r in results if r.broken], lambda r: r.number),
        (
            "Worst where the peer takes over 5 ms:",
            [r for r in results if r.large],
            lambda r: r.margin,
        ),
        ("Worst of the tiny calls:", [r for r in results if r.tiny], lambda r: r.over_numpy),
        ("Worst of the rest:", rest, lambda r: r.ratio),
    ):
        _table(title, COLUMNS, sorted(group, key=key)[:shown])
    lost = [
        f"| {result.label} | {name} | {found.note.replace('|', '/')} |"
        for result in results
        for name, found in result.peers.items()
        if found.seconds is None
    ]
    _table(f"{len(lost)} peers gave no answer:", "draw | feature | job | peer | why", lost[:shown])


def growth(results, shown):
    worst = sorted(results, key=lambda result: -result.excess)
    over = sum(result.excess > 1 for result in results)
    title = f"On {over} of {len(results)} draws, time or workspace grew faster than the floor:"
    _table(title, "draw | feature | job | floor | time | workspace", worst[:shown])
