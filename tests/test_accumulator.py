"""The Accumulator against exact solutions, Householder QR and `solve`."""

import pickle
import subprocess
import sys
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

import gpulsq
from gpulsq.solvers.system import System
from gpulsq.streaming import exact as exact_route
from gpulsq.streaming import plain
from gpulsq.streaming.accumulator import Accumulator
from tests import problems
from tests.oracle import assert_solves, exact, scaled_error
from tests.problems import DTYPES, FINITE, call, dummies, gaussian, run, target, with_spectrum
from tests.test_reference import CEILINGS, digits, folder, read_nist  # noqa: F401


@pytest.fixture
def plans(monkeypatch):
    """Plain sums even for the chunks that kernels would sum in doubled precision."""
    for name in ("CHECKED_CYCLES", "CHECKED_ROWS", "FREE_COLUMNS", "PLANNED_COLUMNS"):
        monkeypatch.setattr(plain, name, 0)
    monkeypatch.setattr(System, "card_sum_kernels", lambda self, ones=0: None)


def fed(device, A, b, weights=None, cuts=(0, 1, 1, 3, 20), **options):
    accumulator = Accumulator(**options)
    for start, stop in pairwise([0, *cuts, len(A)]):
        own = None if weights is None else weights[start:stop]
        call(device, accumulator.update, A[start:stop], b[start:stop], own)
    return accumulator


def solved(device, accumulator, **options):
    return run(device, accumulator.solve, **options)


@pytest.mark.parametrize("kind", FINITE)
def test_every_kind_of_design(device, kind):
    A, b = problems.member(kind, 60, k=2)
    assert_solves(solved(device, fed(device, A, b)), A, b)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("ridge", [0.0, 1e-3])
def test_types_weights_and_ridge(device, dtype, ridge):
    A = problems.in_units(with_spectrum(50, 4, 1e4, dtype), 3)
    b, weights = target(A), problems.row_weights(50, 3)
    b[weights == 0] = np.nan
    found = solved(device, fed(device, A, b, weights), ridge=ridge)
    assert found.x.dtype == dtype
    assert_solves(found, A, b, weights=weights, ridge=ridge)


@pytest.mark.parametrize("kappa", [1e3, 1e7, 1e10, 1e12])
@pytest.mark.parametrize("residual", [1e-13, 1e-6, 1.0])
def test_beats_householder(device, kappa, residual):
    A = with_spectrum(80, 6, kappa)
    b = target(A, residual)
    expected, (Q, R) = exact(A, b), np.linalg.qr(A)
    found = solved(device, fed(device, A, b))
    assert found.rank == 6
    householder = scaled_error(A, b, np.linalg.solve(R, Q.T @ b), expected.x)
    assert scaled_error(A, b, found.x, expected.x) <= householder + 1e-15
    assert abs(found.rss - expected.rss) <= 1e-9 * expected.rss + 1e-29 * (expected.x @ expected.x)


def everyday(kind, n=4500):
    A, noise = gaussian((n, 6)), gaussian(n, seed=1)
    if "offset" in kind:
        A[:, 4:] += (1e3, 1.75e9)
    if "constant" in kind:
        A[:, 1] = 0.1
    if "trap" in kind:
        A[:, :4] = dummies(n, 3)[0]
    if "zero" in kind:
        A[:, 2] = 0
    if "complex" in kind:
        A = A + 1j * gaussian((n, 6), seed=2)
    return A, A @ np.arange(6.0) + noise * (1e-5 if "exact" in kind else 1.0)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    "kind", ["good", "constant", "offset", "trap", "trap offset", "exact", "zero", "complex offset"]
)
def test_everyday_data_takes_the_fast_route(device, kind, weighted, plans, monkeypatch):
    A, b = everyday(kind)
    weights = problems.row_weights(len(A)) if weighted else None
    if weighted:
        A[weights == 0, 0] = np.nan
    expected = solved(device, fed(device, A, b, weights, cuts=(), precise=True))
    monkeypatch.setattr(exact_route, "reduce", None)
    found = solved(device, fed(device, A, b, weights, cuts=(2200,)))
    assert found.rank == expected.rank == 6 - ("trap" in kind or "zero" in kind)
    assert scaled_error(np.nan_to_num(A), b, found.x, expected.x) < (
        1e-10 if "offset" in kind else 1e-13
    )
    assert_allclose(found.rss, expected.rss, rtol=1e-9)


def test_a_plan_that_stops_suiting_is_dropped(device, plans):
    kinds = ["trap offset", "good", "exact", "offset", "zero"]
    A, b = (np.concatenate(part) for part in zip(*(everyday(k, 2100) for k in kinds), strict=True))
    A[-2100:, 2] = 1e-200
    found = solved(device, fed(device, A, b, cuts=range(2100, len(A), 2100)))
    assert scaled_error(A, b, found.x, gpulsq.solve(A, b, precise=True).x) < 1e-12


def test_a_column_whose_squares_underflow_is_not_zero(device):
    A, b = everyday("good")
    A[:, 2] *= 1e-200
    assert_allclose(solved(device, fed(device, A, b, cuts=())).x, gpulsq.solve(A, b).x, rtol=1e-9)


def test_the_rank_survives_100000_chunks_and_many_merges():
    A, level = dummies(100_000, 4)
    A, b, accumulator = A * 0.1, level + 1.0, Accumulator()
    for row in range(len(A)):
        accumulator.update(A[row : row + 1], b[row : row + 1])
    saved = pickle.loads(pickle.dumps(accumulator))
    for _ in range(1000):
        accumulator.merge(saved)
    found = accumulator.solve()
    assert found.rank == 4
    assert_allclose(found.x, [20, -10, 0, 10, 20], atol=1e-13)


def hard_inputs():
    rng, k = np.random.default_rng(0), np.arange(600.0)
    x, flag = rng.uniform(5, 6, 20_000).astype("f4"), k % 2
    yield np.column_stack([x**0, x]), 3 - 2 * x, [3, -2], 1e-5
    yield np.column_stack([k**0, 1.75e9 + k]), 10 + k / 4, [10 - 1.75e9 / 4, 0.25], 1e-12
    yield (
        np.column_stack([k**0, rng.uniform(1e16, 2e16, 600), flag]),
        2 + 5 * flag,
        [2, 0, 5],
        1e-12,
    )
    (A, level), z = dummies(5000, 4), gaussian(5000)
    yield np.column_stack([A, 1e-12 * z]), level + 1 + 3 * z, [2, -1, 0, 1, 2, 3e12], 1e-11
    yield np.array([[1.0, 10]]), np.array([101.0]), [1, 10], 1e-14
    yield np.column_stack([z, z**2, z]), 2 * z + z**2, [1, 1, 1], 1e-13


@pytest.mark.parametrize(("A", "b", "x", "tolerance"), list(hard_inputs()))
def test_hard_inputs(device, A, b, x, tolerance):
    found = solved(device, fed(device, A, b))
    assert_allclose(found.x, x, rtol=tolerance, atol=tolerance)
    assert np.isfinite(found.cond) == np.isfinite(gpulsq.solve(A, b).cond)


def test_the_cutoff_is_that_of_the_input_type(device):
    c = np.linspace(0, 30, 3000, dtype="f4")
    A = np.column_stack([c**0, c, c + np.float32(273.15)])
    assert solved(device, fed(device, A, c)).rank == 2
    assert solved(device, fed(device, A.astype(float), c)).rank == 3


def test_chunks_in_very_different_units(device):
    A, b = problems.member("good", 40)
    A[20:, 1] *= 2.0**600
    A[:20, 2] *= 2.0**-600
    A[20:, 2] = 0
    assert_solves(solved(device, fed(device, A, b)), A, b)
    A, weights = gaussian((40, 4)), np.geomspace(1e290, 1e300, 40)
    assert_allclose(solved(device, fed(device, A, b, weights)).x, exact(A, b, weights).x)


@pytest.mark.parametrize("missing", ["drop", "propagate"])
def test_gaps_belong_to_their_target(device, missing):
    A, b = problems.member("offset", 50, k=3)
    b[30, 1] = b[2, 2] = np.nan
    found = solved(device, fed(device, A, b, missing=missing))
    assert_solves(found, A, b, missing=missing)
    assert found.rank.shape == gpulsq.solve(A, b, missing=missing).rank.shape
    A[40, 0] = np.nan
    assert_solves(solved(device, fed(device, A, b, missing=missing)), A, b, missing=missing)


def test_weights_for_each_target(device):
    A, b = problems.member("good", 50, k=3)
    weights = problems.row_weights((50, 3))
    assert_solves(solved(device, fed(device, A, b, weights)), A, b, weights=weights)


@pytest.mark.parametrize(("n", "d", "k"), [(0, 3, 2), (5, 0, 2), (5, 3, 0), (2, 5, 1)])
def test_empty_shapes(device, n, d, k):
    A, b = gaussian((n, d)), gaussian((n, k), seed=1)
    found, expected = solved(device, fed(device, A, b)), gpulsq.solve(A, b)
    assert_allclose(found.x, expected.x)
    assert_allclose(found.rss, expected.rss, atol=1e-25)
    assert found.rank == expected.rank


def test_method_and_rcond_mean_what_they_do_in_solve():
    A = with_spectrum(50, 4, 1e9)
    b = target(A)
    accumulator = Accumulator().update(A, b)
    assert_allclose(accumulator.solve(rcond=1e-4).x, np.linalg.lstsq(A, b, rcond=1e-4)[0])
    assert accumulator.solve(method="svd").method == "svd"
    with pytest.raises(gpulsq.MethodError):
        accumulator.solve(method="normal")


@pytest.mark.parametrize("rows", [5, 3000])
def test_a_rejected_chunk_changes_nothing(device, rows):
    A, b = problems.member("good", rows)
    accumulator = fed(device, A, b)
    before, spoiled = pickle.dumps(accumulator), A.copy()
    spoiled[-1, 2] = np.inf
    with pytest.raises(gpulsq.NonFiniteError, match=rf"A\[{rows - 1}, 2\]"):
        call(device, accumulator.update, spoiled, b)
    for bad in [(A[:, :3], b), (A, b[:, None]), (A, b[1:]), (A, b, -np.ones(rows)), (A[None], b)]:
        with pytest.raises(gpulsq.InputError):
            call(device, accumulator.update, *bad)
    for other in (Accumulator().update(A[:, :2], b), Accumulator(missing="drop"), None):
        with pytest.raises(gpulsq.GpulsqError):
            accumulator.merge(other)
    assert pickle.dumps(accumulator) == before


def test_buffers_may_be_refilled_and_looking_changes_no_bit():
    A, b = problems.member("kappa 1e5", 40)
    quiet, watched, buffer = Accumulator(), Accumulator(), np.empty((10, 4))
    for rows in np.split(np.arange(40), 4):
        buffer[:] = A[rows]
        quiet.update(A[rows], b[rows])
        watched.update(buffer, b[rows]).solve()
    assert_array_equal(watched.solve().x, quiet.solve().x)
    with pytest.raises(gpulsq.InputError, match="no chunk"):
        Accumulator().solve()


def test_host_and_device_chunks_mix_and_merge(device):
    A, b = problems.member("dummies", 60)
    one = Accumulator().update(A[:20].astype("f4"), b[:20])
    other = call(device, Accumulator().update, A[20:40], b[20:40]).update(A[40:], b[40:])
    assert_solves(solved(device, one.merge(other).merge(Accumulator())), A, b)
    assert (one.rows, other.rows) == (60, 40)


def test_a_pickle_is_versioned_and_loads_without_a_gpu(emulator):
    import cupy

    A, b = problems.member("good", 30)
    accumulator = Accumulator().update(cupy.asarray(A), cupy.asarray(b))
    code = "import pickle, sys; print(*pickle.load(sys.stdin.buffer).solve().x)"
    printed = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(accumulator))
    assert_allclose([float(word) for word in printed.split()], exact(A, b).x)
    with pytest.raises(gpulsq.InputError, match="format 2"):
        Accumulator().__setstate__(accumulator.__getstate__() | {"format": 2})


def test_memory_is_linear_in_the_targets():
    A, b = gaussian((40, 5)), gaussian((40, 20_000))
    Accumulator().update(A, b).solve()
    tracemalloc.start()
    found = Accumulator().update(A, b).update(A, b).solve()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # k x k would be 3.2 GB
    assert_allclose(found.x, np.linalg.lstsq(A, b)[0], atol=1e-13)


def test_wide_designs_of_low_rank(device):
    A = problems.low_rank(400, 150, 100) * 0.25
    b = gaussian(400, seed=5)
    found = solved(device, fed(device, A, b))
    assert found.rank == 100
    assert_allclose(found.x, np.linalg.lstsq(A, b)[0], atol=1e-13)


def test_frames_are_matched_by_name_and_name_the_fit():
    pd = pytest.importorskip("pandas")
    A, b = gaussian((60, 3)), gaussian((60, 2), seed=1)
    X, Y = pd.DataFrame(A, columns=list("abc")), pd.DataFrame(b, columns=list("yz"))
    total = pickle.loads(pickle.dumps(Accumulator().update(X[:20], Y[:20])))
    total.update(X[20:40][list("cab")], Y[20:40][list("zy")]).update(A[40:], b[40:])
    with pytest.raises(gpulsq.InputError, match="lacks 'c' and adds 'd'"):
        total.update(X.rename(columns={"c": "d"}), Y)
    with pytest.raises(gpulsq.InputError, match="indexes"):
        total.update(X, Y[::-1])
    with pytest.raises(gpulsq.InputError, match="same order"):
        total.merge(Accumulator().update(X[list("cba")], Y))
    assert_solves(total.solve(), A, b)
    found = Accumulator().merge(total).fit()
    assert (found.terms, found.targets) == (["intercept", "a", "b", "c"], ["y", "z"])
    assert_allclose(found.predict(X[list("cba")]), gpulsq.fit(X, Y).predict(X))


def test_mistakes_get_their_own_remedy():
    A, b = problems.member("good", 30)
    with pytest.raises(gpulsq.ShapeError, match="For one row"):
        Accumulator().update(A[0], b[0])
    with pytest.raises(gpulsq.InputTypeError, match="b is None"):
        Accumulator().update(A, None)
    with pytest.raises(gpulsq.InputError, match="not known"):
        Accumulator().update(A, b).fit(cov="hc9")


@pytest.mark.parametrize("missing", ["raise", "drop"])
def test_chunks_that_skip_the_gate_are_still_checked(missing):
    (A, b), ones = problems.member("good", 30), np.ones(30)
    total = Accumulator(missing=missing).update(A, b, ones)
    before, spoiled = pickle.dumps(total), np.where(np.arange(30) == 7, -np.inf, 1.0)
    bad = [(A * spoiled[:, None], b, ones), (A, spoiled, ones), (A, b, -ones), (A, b, ones[:1])]
    bad += [(A, b[:1], ones), (A, b, abs(spoiled))]
    for chunk in bad + [(A, b * np.nan, ones)] * (missing == "raise"):
        with pytest.raises(gpulsq.InputError):
            total.update(*chunk)
    assert pickle.dumps(total) == before


def test_waiting_chunks_may_change_type_and_weights():
    A, b = problems.member("good", 40)
    A, weights = np.round(A * 9) + 0j, np.repeat([1.0, 2.0, 1.0, 1.0], 10)
    A[20:30] *= 1j
    total = Accumulator().update(A[:10].real.astype(int), b[:10])
    total.update(A[10:20].real, b[10:20], weights[10:20]).update(A[20:30], b[20:30])
    assert_solves(total.update(A[30:].real, b[30:]).solve(), A, b, weights=weights)


def test_short_chunks_share_passes_and_one_plan(plans, monkeypatch):
    (A, b), calls, total = everyday("offset", 200_000), [], Accumulator()
    for name in ("reduce", "_plan"):
        own = getattr(plain, name)
        monkeypatch.setattr(plain, name, lambda *x, f=own: calls.append(f.__name__) or f(*x))
    for first in range(0, len(A), 500):
        total.update(A[first : first + 500], b[first : first + 500])
    assert scaled_error(A, b, total.solve().x, gpulsq.solve(A, b).x) < 1e-10
    assert calls.count("_plan") == 1
    assert calls.count("reduce") < 10


@pytest.mark.parametrize("levels", [2, 3, 5, 7])
@pytest.mark.parametrize("rows", [4500, 9000, 17_000])
def test_balanced_designs_take_the_fast_route(levels, rows, plans, monkeypatch):
    A, b = dummies(rows, levels)[0], gaussian(rows)
    monkeypatch.setattr(exact_route, "reduce", None)
    assert_allclose(Accumulator().update(A, b).solve().x, gpulsq.solve(A, b).x, atol=1e-13)


@pytest.mark.parametrize("shape", [(700, 200, 1), (40, 3, 4000)])
@pytest.mark.parametrize("offset", [0, 100])
def test_short_but_large_chunks_take_the_fast_route(device, shape, offset, plans, monkeypatch):
    n, d, k = shape
    A, b = gaussian((n, d)) + offset, gaussian((n, k), seed=1)
    monkeypatch.setattr(exact_route, "reduce", None)
    found = solved(device, fed(device, A, b, cuts=()))
    assert scaled_error(A, b, found.x, gpulsq.solve(A, b).x) < 1e-11


def test_doubled_sums_take_many_targets_a_few_at_a_time():
    A, b = gaussian((400, 3)), gaussian((400, 10_000), seed=1)
    b[:, 9000] *= 1e200
    Accumulator(precise=True).update(A, b[:, :2000]).solve()
    tracemalloc.start()
    with threadpool_limits(2):
        total = Accumulator(precise=True).update(A, b)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < b.nbytes / 2
    assert_allclose(total.solve().x, gpulsq.solve(A, b, precise=True).x, rtol=1e-13)
    b[5, 9999] = np.inf
    with pytest.raises(gpulsq.NonFiniteError, match=r"b\[5, 9999\]"):
        total.update(A, b)


@pytest.mark.parametrize("row", [1, 4000])
def test_one_row_that_breaks_a_dependence_keeps_every_digit(row):
    A, b = gaussian((30_000, 3)), gaussian(30_000, seed=1)
    A[:, 2] = 3 * A[:, 0] - A[:, 1]
    A[row, 2] += 1e-5
    found = Accumulator().update(A, b).solve()
    assert scaled_error(A, b, found.x, gpulsq.solve(A, b, precise=True).x) < 1e-12


@pytest.mark.parametrize("name", CEILINGS)
def test_nist(folder, name):  # noqa: F811
    A, b, certified, _ = read_nist(folder, name)
    total = Accumulator()
    for row in range(len(A)):
        total.merge(Accumulator().update(A[row : row + 1], b[row : row + 1]))
    assert digits(total.solve().x, certified) >= CEILINGS[name] - 0.2


def test_many_targets_that_fit_closely(device, monkeypatch, plans):
    A = gaussian((64, 7)) + 100
    b = A @ gaussian((7, 9000), seed=1) + 1e-4 * gaussian((64, 9000), seed=2)
    monkeypatch.setattr(exact_route, "reduce", None)
    found, expected = solved(device, fed(device, A, b, cuts=())), gpulsq.solve(A, b, precise=True)
    assert scaled_error(A, b, found.x, expected.x) < 1e-13
    assert_allclose(found.rss, expected.rss, rtol=1e-9)
