"""Features that meet in unusual ways."""

import tracemalloc

import numpy as np
import pytest

import gpulsq
from gpulsq.batch import segments
from tests.oracle import assert_solves
from tests.problems import call, gaussian, part, run, with_spectrum


def peak_bytes(function, *args, **options):
    function(*args, **options)
    tracemalloc.start()
    try:
        function(*args, **options)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_real_wide_factor_takes_a_complex_target(device):
    A, b = gaussian((4, 30)), np.full(4, 1j)
    A[:, 0] *= 1e4
    x = device.get(gpulsq.factor(device.put(A)).solve(device.put(b)).x)
    np.testing.assert_allclose(A @ x, b, atol=1e-13)


@pytest.mark.parametrize("kappa", [1e2, 1e4, 1e6, 1e9])
@pytest.mark.parametrize("wide", [False, True])
def test_pinv_is_a_one_sided_inverse_to_eps_kappa(device, kappa, wide):
    A = with_spectrum(12, 4, kappa)
    inverse = device.get(call(device, gpulsq.pinv, A.T if wide else A))
    assert np.abs((inverse.T if wide else inverse) @ A - np.eye(4)).max() < 4e-15 * kappa


def test_a_list_of_masked_arrays_keeps_its_masks():
    A, b = gaussian((10, 2)), gaussian(10, seed=1)
    A[3, 0] = -9999
    found = gpulsq.solve([np.ma.masked_equal(A, -9999)] * 2, b, missing="drop")
    assert_solves(part(found, 1), np.delete(A, 3, axis=0), np.delete(b, 3))


def test_a_pandas_frame_of_floats_booleans_and_nullable_integers():
    pandas = pytest.importorskip("pandas")
    counts = pandas.array([1, 4, None, 2, 8], "Int64")
    frame = pandas.DataFrame(
        {"u": [0.5, 1, 2, 3, 5], "flag": [True, False] * 2 + [True], "n": counts}
    )
    found = gpulsq.solve(frame, [5.5, 13, 0, 9, 31], missing="drop")
    np.testing.assert_allclose(found.x, [1, 2, 3])


def test_refining_one_target_of_a_group_reads_no_others():
    A, B = gaussian((20_000, 3)), gaussian((20_000, 700), seed=1)
    B[:, 0] = A @ [1, 2, 3]
    assert peak_bytes(gpulsq.solve_groups, A, B, np.zeros(20_000, int)) < B.nbytes / 2


@pytest.mark.parametrize(("scale", "rcond"), [(1, 1e-10), (1e-70, None)])
def test_a_wide_ridge_never_works_in_the_long_dimension(scale, rcond):
    A, b = gaussian((8, 3000)), gaussian(8, seed=1)
    A[:, 0] *= scale
    assert peak_bytes(gpulsq.solve, A, b, ridge=1.0, rcond=rcond) < 20 * A.nbytes
    x = gpulsq.solve(A, b, ridge=1.0, rcond=rcond).x
    np.testing.assert_allclose(x, A.T @ np.linalg.solve(A @ A.T + np.eye(8), b), rtol=1e-9)


def test_labels_that_numpy_would_merge_or_split():
    A, b = gaussian((6, 1)), gaussian(6, seed=1)
    huge = [2**63 + 1, 2**63 + 2, -1]
    assert list(gpulsq.solve_groups(A, b, huge * 2).keys) == sorted(huge)
    with pytest.raises(gpulsq.InputError, match="missing"):
        gpulsq.solve_groups(A, b, [(1, float("nan")) for _ in range(6)])


def test_one_tiny_entry_sends_no_window_back_to_its_rows(monkeypatch):
    A, b = gaussian((50, 3)), gaussian(50, seed=1)
    A[:, 2], A[0, 0] = 0, 1e-200
    monkeypatch.delattr(segments.Segments, "solve")
    assert_solves(part(gpulsq.solve_rolling(A, b, None), 49), A, b)


@pytest.mark.parametrize("method", ["normal", "qr"])
def test_a_forced_method_on_windows_in_extreme_units(device, method):
    A, b = gaussian((14, 2)) * 1e-170, gaussian(14, seed=1)
    found = run(device, gpulsq.solve_rolling, A, b, 10, method=method)
    assert_solves(part(found, 13), A[4:], b[4:])


def test_precise_must_be_a_boolean():
    with pytest.raises(gpulsq.InputTypeError, match="True or False"):
        gpulsq.solve(np.eye(2), np.ones(2), precise="no")


@pytest.mark.parametrize("form", ["gaps", "weights"])
def test_targets_that_keep_few_of_many_rows(device, form):
    A, B = gaussian((80, 4)), gaussian((80, 24), seed=1)
    A[:, 0] += 1e3
    kept = np.argsort(gaussian(B.shape, seed=2), axis=0) < np.arange(24) % 12
    options = {"missing": "drop"} if form == "gaps" else {"weights": kept * 0.3}
    B[~kept] = np.nan
    assert_solves(run(device, gpulsq.solve, A, B, **options), A, B, **options)


def test_an_infinity_among_few_rows_is_named(device):
    A, B = gaussian((80, 4)), np.full((80, 6), np.nan)
    B[[3, 70]], B[70, 4] = 1, np.inf
    with pytest.raises(gpulsq.NonFiniteError, match=r"b\[70, 4\]"):
        call(device, gpulsq.solve, A, B, missing="drop")
