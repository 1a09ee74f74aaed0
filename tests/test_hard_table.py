"""One table of hard inputs, through every entry point and on every device."""

import pytest

from gpulsq.backend import cpu
from gpulsq.errors import MethodError
from tests import emulator
from tests.hard_cases import CASES
from tests.oracle import promise
from tests.problems import fetch
from tests.routes import (
    by_accumulator,
    by_command_fit,
    by_command_solve,
    by_dask,
    by_estimator,
    by_factor,
    by_fit,
    by_gaps,
    by_group,
    by_lstsq,
    by_many_targets,
    by_ridge_cv,
    by_ridge_cv_estimator,
    by_solve,
    by_stack,
    by_svd,
    by_window,
)

EMULATED_ONE_IN = 3
SOLVERS = [by_solve, by_svd, by_lstsq, by_factor, by_many_targets, by_gaps, by_stack, by_group]
SOLVERS += [by_window, by_accumulator, by_dask, by_command_solve]
REGRESSIONS = [by_fit, by_ridge_cv, by_estimator, by_ridge_cv_estimator, by_command_fit]
NOT_REFINED = [by_accumulator, by_dask, by_command_fit, by_ridge_cv, by_ridge_cv_estimator]


def accepts(route, case):
    if route is by_lstsq:
        return case.weights is None and not case.ridge
    if route in (by_ridge_cv, by_ridge_cv_estimator) and len(case.A) < 2:
        return False
    return route in SOLVERS or case.dtype.kind != "c"


def has_an_intercept(case):
    return (case.A[:, 0] == 1).all() and case.ignores_the_norm()


def calls_for(case):
    routes = [route for route in SOLVERS + REGRESSIONS if accepts(route, case)]
    yield from ((route, False) for route in routes)
    if has_an_intercept(case):
        yield from ((route, True) for route in routes if route in REGRESSIONS)


def table():
    """The emulator is slow, so there each case takes a share of the routes, and they rotate."""
    for row, (name, case) in enumerate(CASES.items()):
        for column, (route, intercept) in enumerate(calls_for(case)):
            on_cuda = emulator.has_card() or (row + column) % EMULATED_ONE_IN == 0
            options = {"intercept": True} if intercept else {}
            for device in ["numpy", "compiled", "cuda"][: 2 + on_cuda]:
                label = "-".join([device, name, route.__name__, *options])
                yield pytest.param(device, case, route, options, id=label)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cpu, "KERNEL_WORK", cpu.KERNEL_WORK)  # the command changes it


@pytest.mark.parametrize(("device", "case", "route", "options"), list(table()), indirect=["device"])
def test_a_hard_input_is_solved(device, request, case, route, options):
    if route in (by_command_solve, by_command_fit):
        request.getfixturevalue("folder")
    x, rank = route(device, case, **options)
    x, rank = fetch(device, x), None if rank is None else int(rank)
    assert x.dtype == (float if route is by_command_fit else case.dtype)
    case.check(x, rank, refined=route not in NOT_REFINED)


@pytest.mark.parametrize("method", ["normal", "qr"])
@pytest.mark.parametrize("name", CASES)
def test_a_forced_method_is_right_or_refuses(device, name, method):
    case = CASES[name]
    try:
        x, rank = by_solve(device, case, method=method)
    except MethodError:
        assert case.kappa > {"normal": 1e5, "qr": promise(case.dtype).kappa}[method]
    else:
        case.check(x, rank, refined=True)
