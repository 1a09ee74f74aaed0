"""One problem at a time: tall, wide, with many targets, and ill-conditioned."""

from functools import partial

from benchmarks import contenders as by
from benchmarks import data
from benchmarks.model import Case, Target

ON_CPU = (
    by.ours("solve"),
    by.numpy_lstsq,
    by.scipy_gelsy,
    by.torch_gels,
    by.normal_equations,
    by.pinv_times_b,
)
TOY, TOY_TARGETS = (2000, 12), (200, 40, 6)


def flops(n, d, k=1):
    """A symmetric product for the Gram matrix and a general one for the targets."""
    return n * d * (d + 2 * k)


def flops_of_many(k, n, d):
    return flops(n, d, k)


def workspace(nbytes):
    return 0.1 * nbytes + 64e6


def tall(name, shape, speedup, build=data.tall, against=(), **options):
    targets = (Target(speedup, against),)
    return Case(name, build, shape, TOY, ON_CPU, flops, targets, workspace=workspace, **options)


def many_targets(name, shape, speedup):
    targets = (Target(speedup),)
    return Case(name, data.many_targets, shape, TOY_TARGETS, ON_CPU, flops_of_many, targets)


MILLION = (1_000_000, 20)

CASES = [
    tall("tall 1,000,000 x 20", MILLION, 6),
    tall("tall 200,000 x 200", (200_000, 200), 6),
    tall("tall 20,000 x 1000", (20_000, 1000), 2.5),
    tall(
        "tall 1,000,000 x 50, float32",
        (1_000_000, 50),
        6,
        partial(data.tall, dtype="float32"),
        tolerance=1e-3,
    ),
    many_targets("300 x 20, 100,000 targets", (100_000, 300, 20), 10),
    many_targets("5000 x 200, 5000 targets", (5000, 5000, 200), 3),
    Case("wide 200 x 20,000", data.wide, (20_000, 200), TOY, ON_CPU, flops, (Target(3),)),
    # An offset c on d unit-variance columns gives kappa near c * sqrt(d).
    tall("tall 1,000,000 x 20, offset columns", MILLION, 2, partial(data.tall, offset=2200.0)),
    tall("tall 1,000,000 x 20, dummy trap", MILLION, 4, data.dummy_trap, ("numpy",)),
    tall(
        "tall 1,000,000 x 20, kappa 1e9",
        MILLION,
        1,
        data.ill_conditioned,
        our_tolerance=1e-11,
    ),
    Case("small 100 x 5", data.tall, (100, 5), (100, 5), ON_CPU, flops, (Target(0.4, ("numpy",)),)),
]
