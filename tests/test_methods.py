"""A forced method runs its factorization, and `.method` names what ran. The work is watched."""

from collections import defaultdict

import dask
import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpulsq
from gpulsq.backend import devices
from gpulsq.backend.kernels import cpu as kernels
from gpulsq.solvers import on_card
from tests.oracle import assert_solves, scaled_kappa
from tests.problems import (
    DTYPES,
    METHODS,
    call,
    dummies,
    gaussian,
    in_units,
    low_rank,
    part,
    row_weights,
    run,
    target,
    with_spectrum,
)

OF_SUMS = ("inverse_cholesky", "eigh", "solving kernel")


@pytest.fixture
def work(device, monkeypatch):
    """For each factorization that the device has run, the stacks of matrices that it was given."""
    backend, seen = devices.backend_of(device.put(np.zeros(1))), defaultdict(list)

    def watch(name):
        original = getattr(type(backend), name)

        def watched(self, matrices, *rest):
            seen[name].append(matrices.copy() if hasattr(matrices, "copy") else matrices)
            return original(self, matrices, *rest)

        monkeypatch.setattr(type(backend), name, watched)

    def run_kernel(name, *arguments, original=kernels.run):
        if name.startswith("solve"):
            seen["solving kernel"].append(name)
        original(name, *arguments)

    for name in ("qr_upper", "svd", *OF_SUMS[:2]):
        watch(name)

    def solve_on_card(*arguments, original=on_card.solve):
        if found := original(*arguments):
            seen["solving kernel"].append("on a card")
        return found

    monkeypatch.setattr(kernels, "run", run_kernel)
    monkeypatch.setattr(on_card, "solve", solve_on_card)
    return seen


def reached_householder(device, work, A):
    """Whether every entry of A was given to a QR as it stands."""
    return np.isin(A, np.concatenate([device.get(a).ravel() for a in work["qr_upper"]])).all()


def by_solve(device, A, b, method):
    return run(device, gpulsq.solve, A, b, method=method)


def by_factor(device, A, b, method):
    return run(device, call(device, gpulsq.factor, A, method=method).solve, b)


def by_stack(device, A, b, method):
    return part(by_solve(device, np.stack([2 * A] * 39 + [A]), np.stack([b] * 40), method), -1)


def by_gaps(device, A, b, method):
    A, b = np.vstack([A, A[:1]]), np.tile(np.append(b, np.nan)[:, None], 40)
    return part(run(device, gpulsq.solve, A, b, method=method, missing="drop"), (..., 0))


def by_group(device, A, b, method):
    rows = np.vstack([A, 2 * A]), np.tile(b, 2), np.arange(2).repeat(len(A))
    return part(run(device, gpulsq.solve_groups, *rows, method=method), 0)


def by_window(device, A, b, method):
    rows = np.vstack([A[-5:], A]), np.append(b[-5:], b)
    return part(run(device, gpulsq.solve_rolling, *rows, len(A), method=method), -1)


every_route = pytest.mark.parametrize(
    "route", [by_solve, by_factor, by_stack, by_gaps, by_group, by_window]
)
rows_method = pytest.mark.parametrize("method", ["qr", "svd"])


@every_route
@rows_method
@pytest.mark.parametrize(("shape", "kappa"), [((30, 4), 5), ((30, 4), 9e9), ((4, 9), 5)])
def test_qr_and_svd_factor_the_rows_and_never_their_sums(device, work, shape, kappa, method, route):
    A = with_spectrum(*shape, kappa)
    b = target(A, 1)
    found = route(device, A, b, method)
    assert_solves(found, A, b)
    assert found.method == method
    assert reached_householder(device, work, A)
    assert bool(work["svd"]) == (method == "svd")
    assert not [name for name in OF_SUMS if work[name]]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("method", METHODS[1:])
def test_a_forced_method_runs_in_any_type_with_weights_and_a_ridge(device, work, method, dtype):
    A = with_spectrum(50, 4, 20, dtype)
    b, options = target(A, k=2), {"weights": row_weights(50).astype(A.real.dtype), "ridge": 0.01}
    for chosen in ({}, options):
        work.clear()
        assert_solves(run(device, gpulsq.solve, A, b, method=method, **chosen), A, b, **chosen)
        assert bool(work["qr_upper"]) == (method != "normal")
        assert bool(work["svd"]) == (method == "svd")
        assert any(work[name] for name in OF_SUMS) == (method == "normal")


@rows_method
def test_a_long_problem_is_factored_from_its_rows_too(device, work, method):
    A = gaussian((30_000, 5))
    b = target(A)
    assert_solves(by_solve(device, A, b, method), A, b)
    assert reached_householder(device, work, A)
    assert not [name for name in OF_SUMS if work[name]]


@rows_method
def test_a_fit_is_factored_from_its_rows(device, work, method):
    X = gaussian((30, 3))
    fit = call(device, gpulsq.fit, X, X @ [1, 2, 3] + 4, method=method)
    np.testing.assert_allclose(device.get(fit.coef), [4, 1, 2, 3])
    assert reached_householder(device, work, X)
    assert bool(work["svd"]) == (method == "svd")


def by_accumulator(device, A, b, method):
    return run(device, call(device, gpulsq.Accumulator().update, A, b).solve, method=method)


def by_dask(device, A, b, method):
    blocks = da.from_array(device.put(A), 20, name=False, asarray=False)
    with dask.config.set(scheduler="synchronous"):
        return run(device, gpulsq.solve, blocks, b, method=method)


@rows_method
@pytest.mark.parametrize("route", [by_accumulator, by_dask])
def test_a_stream_keeps_no_rows_and_so_factors_the_root_of_its_sums(device, work, method, route):
    A = with_spectrum(30, 4, 1e8)
    b = target(A, 1)
    found = route(device, A, b, method)
    assert_solves(found, A, b)
    assert found.method == method
    root = device.get(work["qr_upper"][0])[0, :, :4]
    np.testing.assert_allclose(root.T @ root, A.T @ A, atol=1e-13)
    assert bool(work["svd"]) == (method == "svd")


@every_route
def test_normal_factors_the_sums_alone(device, work, route):
    A = with_spectrum(30, 4, 1e4)
    b = target(A, 1)
    found = route(device, A, b, "normal")
    assert_solves(found, A, b)
    assert found.method == "normal"
    assert not work["svd"]
    assert not work["qr_upper"]


MATRICES = {
    "good": gaussian((30, 4)),
    "kappa 1e8": with_spectrum(30, 4, 1e8),
    "kappa 1e13": with_spectrum(30, 4, 1e13),
    "dummies": dummies(30, 3)[0],
    "wide and singular": low_rank(4, 9, 2),
}


@pytest.mark.parametrize("name", MATRICES)
def test_auto_names_what_it_ran(device, work, name):
    A = MATRICES[name]
    method = by_solve(device, A, gaussian(len(A), seed=1), "auto").method
    # Cholesky QR factors twice: the shifted sums, and then the sums of the rows times the result.
    cholesky_qr = len(work["inverse_cholesky"]) > 1 and not work["svd"] and name != "dummies"
    assert (method == "svd") == bool(work["svd"])
    assert method != "qr" or cholesky_qr or work["qr_upper"]


@rows_method
@given(
    rows=st.integers(6, 400),
    kappa=st.floats(1, 1e4),
    residual=st.sampled_from([0, 1e-8, 0.1, 30]),
    dtype=st.sampled_from(["float64", "float32"]),
    targets=st.sampled_from([None, 3]),
)
def test_a_small_problem_keeps_the_promise_refined_or_not(
    method, rows, kappa, residual, dtype, targets
):
    A = in_units(with_spectrum(rows, 6, kappa, dtype), 6)
    b = target(A, residual, targets)
    found = gpulsq.solve(A, b, method=method)
    assert_solves(found, A, b)
    assert found.x.dtype == found.rss.dtype == found.cond.dtype == dtype
    assert 0.2 <= found.cond / scaled_kappa(A) <= 5
