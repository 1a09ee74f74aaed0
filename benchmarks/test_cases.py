"""The table of cases under pytest-benchmark: `pytest benchmarks [--toy]`."""

from functools import lru_cache

import pytest

from benchmarks import cases
from benchmarks.measure import times, wait_until_idle

CASES = {case.name: case for case in cases.load()}


@lru_cache(maxsize=1)
def build(name, toy):
    return CASES[name].build(*CASES[name].sizes(toy))


@pytest.mark.parametrize(
    ("case", "contender"),
    [
        pytest.param(
            case,
            contender,
            id=f"{case.name}: {contender.name}",
            marks=() if contender.role == "ours" else pytest.mark.filterwarnings("ignore"),
        )
        for case in CASES.values()
        for contender in case.contenders
    ],
)
def test_speed(benchmark, pytestconfig, case, contender):
    toy = pytestconfig.getoption("toy")
    data = contender.data(build(case.name, toy))
    try:
        call = contender.prepare(data)
        error = data.error(call.x(call.run()))
    except Exception as failure:
        if contender.role == "ours":
            raise
        pytest.skip(f"{contender.name} cannot run: {failure!r}")
    if error > case.allowed_error(contender):
        report = pytest.fail if contender.role == "ours" else pytest.xfail
        report(f"{contender.name} is wrong by {error:.0e}")
    benchmark.group = case.name
    benchmark.extra_info["error"] = error
    wait_until_idle()
    benchmark.pedantic(call.run, rounds=len(times(call.run, 0.005 if toy else 0.5)))
