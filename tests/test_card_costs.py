"""What a call asks of a card: launches, waits and traffic. They are counts, and never times."""

import numpy as np
import pytest

import gpulsq
from benchmarks import counts
from benchmarks.counts import CALLS, costs_of

WIDTHS = [(1, "f8"), (3, "f4"), (10, "f4"), (32, "f8")]


@pytest.fixture(autouse=True)
def _without_slow_checks(emulator):
    """The tests of the kernels' answers make them."""
    emulator.check_races = False


def assert_within(emulator, call, limits):
    found = costs_of(emulator, call)
    assert found.error <= (1e-5 if call.arrays[0].dtype == np.float32 else 1e-9)
    assert np.all(np.less_equal(found[:3], limits)), (found, emulator.traffic_by_name)
    return found


@pytest.mark.parametrize("name", CALLS)
def test_the_published_calls(emulator, name):
    build, limits = CALLS[name]
    assert_within(emulator, build(), limits)


def families(d, dtype):
    """Each takes a multiple of its least size."""
    rows = 4 * d + 9
    return {
        "tall": (lambda m: counts.tall(4001 * m, d, dtype=dtype), counts.TALL),
        "offsets": (lambda m: counts.tall(4001 * m, d, 1800.0, dtype=dtype), counts.HARD_TALL),
        "targets": (lambda m: counts.targets(10 * d + 30, d, 150 * m, dtype=dtype), counts.TARGETS),
        "stack": (lambda m: counts.stack(50 * m, rows, d, dtype=dtype), counts.STACK),
        "long stack": (lambda m: counts.stack(3, 1500 * m, d, dtype=dtype), counts.STACK),
        "hard stack": (lambda m: counts.stack(50 * m, rows, d, 1e3, m, dtype), counts.HARD_STACK),
        "gaps": (lambda m: counts.targets(20 * d, d, 60 * m, 0.91, dtype), counts.HARD_STACK),
        "groups": (lambda m: counts.groups(4000 * m, d, 100, dtype), counts.GROUPS),
        "long groups": (lambda m: counts.groups(4000 * m, d, 1900, dtype), counts.GROUPS),
        "windows": (lambda m: counts.windows(150 * m, d, 4 * d + 9, dtype), counts.WINDOWS),
        "HC3": (lambda m: counts.robust_errors(4001 * m, d, dtype), counts.ROBUST),
    }


@pytest.mark.parametrize(("d", "dtype"), WIDTHS)
@pytest.mark.parametrize("family", families(1, "f8"))
def test_other_shapes_cost_no_more_and_more_data_no_more_launches(emulator, family, d, dtype):
    build, limits = families(d, dtype)[family]
    small, large = (assert_within(emulator, build(multiple), limits) for multiple in (1, 3))
    assert large.launches <= small.launches
    assert large.waits <= small.waits


def test_expanding_windows_take_no_more_launches_for_more_rows(emulator):
    calls = (counts.windows(rows, 2, None) for rows in (300, 9000))
    small, large = (assert_within(emulator, call, counts.WINDOWS) for call in calls)
    assert large.launches <= small.launches


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize(
    ("shape", "order"),
    [
        *[((5001, d), order) for d in (1, 3, 17, 32) for order in "CF"],
        *[(shape, order) for shape in ((6000, 32, 4), (3000, 21, 5)) for order in "CF"],
        *[(shape, "C") for shape in ((40_000, 5, 2), (40, 99, 31))],
    ],
)
def test_most_of_what_a_warp_fetches_is_used(emulator, cuda, shape, order, dtype):
    rng = np.random.default_rng(0)
    hosts = (rng.normal(size=shape), rng.normal(size=shape[:-1]))
    a, b = (cuda.put(np.asarray(host, dtype, order)) for host in hosts)
    gpulsq.solve(a, b)
    emulator.reset_counters()
    emulator.log_loads = True
    gpulsq.solve(a, b)
    assert emulator.coalescing(a) >= 0.8


@pytest.mark.parametrize("hidden", [0.0, 0.5])
def test_most_of_what_a_warp_fetches_of_many_targets_is_used(emulator, cuda, hidden):
    call = counts.targets(160, 8, 400, hidden)
    a, b = map(cuda.put, call.arrays)
    emulator.log_loads = True
    call.run(a, b)
    assert emulator.coalescing(b) >= 0.8


@pytest.mark.parametrize(
    "build",
    [
        lambda: counts.tall(2_000_000, 2),
        lambda: counts.stack(4, 500_000, 2),
        lambda: counts.groups(1_000_000, 2, 900_000),
        lambda: counts.robust_errors(1_000_000, 2),
    ],
    ids=["tall", "few long members", "one huge group", "HC3"],
)
def test_a_large_job_fills_the_card(emulator, build):
    """No launch reads a tenth of the data with fewer than four warps on each multiprocessor."""
    call = build()
    costs_of(emulator, call)
    heavy = [each for each in emulator.history if each.traffic > call.arrays[0].nbytes / 10]
    assert heavy
    for launch in heavy:
        assert launch.grid is None or np.prod(launch.grid) * np.prod(launch.block) >= 4 * 132 * 32


def test_weights_cost_no_launch_and_no_wait(emulator):
    plain = counts.tall(100, 5)
    weighted = plain._replace(
        run=lambda A, b, weights: gpulsq.solve(A, b, weights=weights).x,
        arrays=(*plain.arrays, np.full(100, 3.0)),
    )
    assert assert_within(emulator, weighted, counts.TINY)[:2] == (2, 1)


def test_a_long_member_that_needs_doubled_precision_is_the_only_one_read_again(emulator):
    assert_within(emulator, counts.stack(20, 3000, 4, singular=1), counts.STACK)
