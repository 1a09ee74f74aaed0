"""The cases of the GPU report, in stages, with the most important first."""

from functools import partial
from typing import NamedTuple

from benchmarks import contenders as by
from benchmarks import data
from benchmarks.cases import regression, ridge
from benchmarks.cases.core import TOY_TARGETS, flops, flops_of_many
from benchmarks.cases.many import TOY_STACK, group_flops, stack_flops, window_flops
from benchmarks.model import Case, Target

FRAMEWORKS = (by.torch_gels, by.jax_lstsq)
ON_ONE = (by.ours("solve"), by.cupy_lstsq, *FRAMEWORKS, by.normal_equations)
# `cupy.linalg.lstsq` takes no stack.
ON_MANY = (by.ours("solve"), *FRAMEWORKS, by.normal_equations)
OVER_FRAMEWORKS = Target(5, tuple(each.name for each in FRAMEWORKS))
OVER_CUPY = Target(20, (by.cupy_lstsq.name,))
MOST_READS = 2
TOY, TOY_SERIES = (600, 6), (600, 4, 30)
PEER_TOLERANCE = {"float64": 1e-4, "float32": 1e-3}


class Stage(NamedTuple):
    cases: list[Case]
    share: float  # of the time that the earlier stages leave


def tall(n, d, dtype="float64"):
    build, name = partial(data.tall, dtype=dtype), f"tall {n:,} x {d}, {dtype}"
    targets, reads = (OVER_FRAMEWORKS, OVER_CUPY), MOST_READS if d <= 32 else None
    options = {"tolerance": PEER_TOLERANCE[dtype], "most_reads": reads}
    return Case(name, build, (n, d), TOY, ON_ONE, flops, targets if reads else (), **options)


def hard_tall(kind, build):
    return Case(f"tall 10,000,000 x 32, {kind}", build, (10_000_000, 32), TOY, ON_ONE, flops)


def stack(count, n, d, dtype="float64"):
    build, name = partial(data.stack, dtype=dtype), f"stack {count:,} of {n} x {d}, {dtype}"
    options = {"tolerance": PEER_TOLERANCE[dtype], "most_reads": MOST_READS}
    shape, targets = (count, n, d), (OVER_FRAMEWORKS,)
    return Case(name, build, shape, TOY_STACK, ON_MANY, stack_flops, targets, **options)


def many_targets(dtype):
    build, name = partial(data.many_targets, dtype=dtype), f"2000 x 100, 200,000 targets, {dtype}"
    shape, tolerance = (200_000, 2000, 100), PEER_TOLERANCE[dtype]
    return Case(name, build, shape, TOY_TARGETS, ON_ONE, flops_of_many, tolerance=tolerance)


def fit(cov):
    build, name = partial(regression.one_target, cov=cov), f"fit 10,000,000 x 32, {cov}"
    contenders = (regression.ours("stderr"), regression.errors_by_hand)
    return Case(name, build, (10_000_000, 32), TOY, contenders, flops)


def from_the_host(n, d):
    """Where the card beats the CPU although the data must travel, and what the default picks."""
    contenders = (
        by.ours_from_the_host("gpulsq", "ours", "cuda"),
        by.ours_from_the_host("on the CPU", "peer", "cpu"),
        by.ours_from_the_host("by default", "aside", None),
    )

    def build(n, d, xp):
        job = data.tall(n, d, xp=xp)
        job.A, job.b = job.A.get(), job.b.get()
        return job

    return Case(f"tall {n:,} x {d}, from the host", build, (n, d), TOY, contenders, flops)


def ridge_path(k, n, d, toy):
    name = f"ridge_cv {n} x {d}, {k:,} targets, 20 penalties, float32"
    build, contenders = partial(ridge.many_targets, dtype="float32"), (ridge.ours, ridge.himalaya)
    tolerances = {"tolerance": 1e-2, "our_tolerance": 1e-5}
    return Case(name, build, (k, n, d), toy, contenders, ridge.path_flops, **tolerances)


TALL_AND_STACKS = [
    tall(10_000_000, 32),
    tall(10_000_000, 32, "float32"),
    stack(2_000_000, 32, 4),
    tall(20_000_000, 8),
    tall(20_000_000, 8, "float32"),
    stack(2_000_000, 32, 4, "float32"),
    stack(200_000, 100, 10),
]
OTHER_JOBS = [
    Case(
        "gaps 160 x 8, 590,000 targets, 91% NaN",
        partial(data.pixels, hidden=0.91),
        (590_000, 160, 8),
        (200, 160, 4),
        ON_MANY,
        stack_flops,
    ),
    Case(
        "groups 10,000,000 x 6 in 100,000",
        data.groups,
        (10_000_000, 6, 100),
        TOY_SERIES,
        (by.ours("solve_groups"), *FRAMEWORKS),
        group_flops,
    ),
    Case(
        "windows 1,000,000 x 6 of 252",
        data.windows,
        (1_000_000, 6, 252),
        TOY_SERIES,
        (by.ours("solve_rolling"), *FRAMEWORKS),
        window_flops,
    ),
    many_targets("float64"),
    fit("HC3"),
]
FROM_THE_HOST = [from_the_host(n, d) for n, d in [(4_000_000, 32), (500_000, 256), (64_000, 2048)]]
THE_REST = [
    hard_tall("offset columns", partial(data.tall, offset=1800.0)),
    hard_tall("dummy trap", data.dummy_trap),
    Case("small 100 x 5", data.tall, (100, 5), (100, 5), ON_ONE, flops),
    tall(2_000_000, 256),
    many_targets("float32"),
    Case(
        "weights 39 x 7, 620,000 targets",
        data.voxels,
        (620_000, 39, 7),
        TOY_STACK,
        ON_MANY,
        stack_flops,
    ),
    fit("classical"),
    fit("cluster"),
    Case(
        "fit 300 x 20, 1,000,000 targets, t values",
        regression.many_targets,
        (1_000_000, 300, 20),
        TOY_TARGETS,
        regression.T_VALUES,
        flops_of_many,
    ),
    ridge_path(50_000, 2000, 300, (200, 60, 8)),
    ridge_path(84_000, 3600, 6820, (200, 30, 50)),
]

STAGES = [
    Stage(TALL_AND_STACKS, 0.5),
    Stage(OTHER_JOBS, 0.65),
    Stage(FROM_THE_HOST, 0.5),
    Stage(THE_REST, 1.0),
]
BY_NAME = {case.name: case for stage in STAGES for case in stage.cases}
