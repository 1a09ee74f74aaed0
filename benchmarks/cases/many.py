"""Many small problems: stacks, gaps and weights per target, groups and windows."""

from dataclasses import replace
from functools import partial

from benchmarks import contenders as by
from benchmarks import data
from benchmarks.model import Case, Target

ON_STACKS = (by.ours("solve"), by.torch_gels, by.normal_equations)
TOY_STACK, TOY_SERIES = (200, 32, 4), (6000, 4, 30)


def stack_flops(count, n, d):
    return count * (n * d * (d + 2) + d**3 / 3)


def group_flops(n, d, rows_each):
    return stack_flops(n / rows_each, rows_each, d)


def window_flops(n, d, window):
    """Each row enters one prefix and one suffix, and each window is factored."""
    return stack_flops(n, 2, d)


def batch(name, build, shape, toy, contenders, flops, speedup):
    # There is one peer, and its time is the yardstick even where its answer is marked wrong.
    peer = next(each for each in contenders if each.role == "peer")
    targets = (Target(speedup, (peer.name,)),)
    return Case(name, build, shape, toy, contenders, flops, targets, workspace=lambda _: 256e6)


def stacked(name, shape, speedup, build=data.stack, toy=TOY_STACK):
    return batch(name, build, shape, toy, ON_STACKS, stack_flops, speedup)


def singular(case):
    ours = case.contenders[0]
    regular = by.without_singular_members(ours)
    return replace(
        case,
        name=f"{case.name}, 1% singular",
        build=data.with_singular_members(case.build),
        contenders=(ours, regular, *case.contenders[1:]),
        targets=(Target(0.5, (regular.name,)),),
    )


def trending(case, trend):
    build = partial(case.build, trend=trend)
    return replace(case, name=f"{case.name}, trending {trend}", build=build, targets=())


GROUPS = batch(
    "groups 2,000,000 x 6 in 20,000",
    data.groups,
    (2_000_000, 6, 100),
    TOY_SERIES,
    (by.ours("solve_groups"), by.polars_groups),
    group_flops,
    4,
)
WINDOWS = batch(
    "windows 500,000 x 6 of 252",
    data.windows,
    (500_000, 6, 252),
    TOY_SERIES,
    (by.ours("solve_rolling"), by.polars_windows),
    window_flops,
    5,
)
REGULAR = [
    stacked("stack 100,000 of 32 x 4", (100_000, 32, 4), 15),
    stacked("stack 20,000 of 100 x 10", (20_000, 100, 10), 10),
    stacked("stack 2,000 of 500 x 40", (2000, 500, 40), 6),
    stacked(
        "gaps 113 x 8, 111,556 targets, 69% NaN",
        (111_556, 113, 8),
        30,
        partial(data.pixels, hidden=0.69),
        (200, 113, 4),
    ),
    GROUPS,
    WINDOWS,
]

CASES = [
    *REGULAR,
    *map(singular, REGULAR),
    *(trending(case, trend) for case in (GROUPS, WINDOWS) for trend in ("price", "time")),
]
