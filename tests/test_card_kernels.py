"""The GPU's kernels: that they answer by themselves, at every edge of their teams and trees."""

import functools
import gc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import gpulsq
from gpulsq import thresholds
from gpulsq.backend import devices
from gpulsq.backend.kernels.gpu import plan
from gpulsq.backend.protocol import Limits, Tile
from gpulsq.regression import sandwich
from gpulsq.solvers import auto
from tests.oracle import assert_solves, scaled_error
from tests.problems import call, gaussian, part, row_weights, run
from tests.test_kernels import losing_different_columns, planted


@pytest.fixture(autouse=True)
def _kernels_alone(monkeypatch):
    """What the kernels leave over has nowhere to go."""
    monkeypatch.setattr(auto, "solve", None)
    monkeypatch.setattr(sandwich, "tile_sums", None)


def use_teams_of(lanes, monkeypatch):
    """Or the next size that fits. A test's few problems would always get a whole warp each."""

    def team_for(needs, tasks, card, least_in_warp=1):
        teams = (plan.team_of(needs, lanes << bit) for bit in range(6))
        return next(team for team in teams if team.warp_bytes <= card.shared_bytes)

    monkeypatch.setattr(plan, "team_for", team_for)


@pytest.fixture(params=[1, 2, 4, 8, 16, 32])
def lanes(request, monkeypatch):
    use_teams_of(request.param, monkeypatch)


def lstsq(A, b, weights=None):
    roots = np.ones(len(A)) if weights is None else np.sqrt(weights)
    keep = ~np.isnan(b) & (roots > 0)
    return np.linalg.lstsq((A * roots[:, None])[keep], (b * roots)[keep])[0]


@pytest.mark.parametrize("offset", [0, 10**7])
@pytest.mark.parametrize(
    ("n", "d", "k"),
    [
        *[(6 * d + 38, d, 1) for d in (1, 2, 3, 5, 6, 7, 13, 31, 32, 33, 41)],
        *[(60, 5, k) for k in (2, 4, 31, 32, 33, 64, 241)],
        *[(20_002, 3, 1), (2006, 30, 2), (1100, 9, 70), (3000, 2, 130)],
    ],
)
def test_every_size(cuda, n, d, k, offset):
    A, b, x, rss = planted(n, d, k, offset)
    found = run(cuda, gpulsq.solve, A, b)
    assert np.max(scaled_error(A, b, found.x, x)) <= 1e-11
    assert_allclose(found.rss, rss, rtol=1e-10)
    assert found.rank == d


@pytest.mark.parametrize("shared", [99 << 10, 227 << 10])
def test_the_widest_problem_fits_in_shared_memory(cuda, monkeypatch, shared):
    kernels = devices.cuda_backend(0).card_kernels(1, 1)
    card = kernels._card._replace(shared_bytes=min(shared, kernels._card.shared_bytes))
    monkeypatch.setattr(kernels._launcher, "card", card)
    d = plan.most_columns(card)
    assert d >= 40
    A, b, x, _ = planted(3 * d, d, 40, 1000, dependent=[d - 1])
    found = call(cuda, gpulsq.fit, A, b, intercept=False, weights=np.full(len(A), 3.0))
    assert_allclose(cuda.get(found.coef), x, rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(("n", "d", "k"), [(9, 2, 1), (45, 7, 3), (1500, 4, 1)])
def test_every_size_of_team(cuda, lanes, n, d, k, dtype):
    A, b = gaussian((35, n, d), dtype), gaussian((35, n, k), dtype, seed=1)
    A[3::5] += 300
    A[::4, :, -1] = 2 * A[::4, :, 0]
    weights = row_weights((35, n))
    A[weights == 0] = np.nan
    found = run(cuda, gpulsq.solve, A, b, weights=weights)
    for m in (0, 1, 3, 8, 32, 33, 34):
        assert_solves(part(found, m), A[m], b[m], weights=weights[m])


@given(seed=st.integers(0, 10_000), members=st.integers(2, 20))
def test_teams_of_one_warp_lose_different_columns(cuda, monkeypatch, seed, members):
    use_teams_of(4, monkeypatch)
    A, b = losing_different_columns(seed, members)
    found = run(cuda, gpulsq.solve, A, b)
    for m in range(members):
        assert_solves(part(found, m), A[m], b[m])


def test_targets_with_fewer_rows_than_columns(cuda, lanes):
    A, b = gaussian((40, 8)), gaussian((40, 150), seed=1)
    b[np.random.default_rng(0).random(b.shape) < 0.85] = np.nan
    b[:, 7] = np.nan
    found = run(cuda, gpulsq.solve, A, b, missing="drop")
    present = (~np.isnan(b)).sum(axis=0)
    assert_array_equal(found.rank, np.minimum(present, 8))
    assert_array_equal(found.ok, present > 0)
    for t in np.flatnonzero(present):
        assert_allclose(found.x[:, t], lstsq(A, b[:, t]), rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("gap", [1e-3, 1e-5, 1e-6])
def test_an_underdetermined_problem_whose_first_columns_are_nearly_dependent(cuda, gap):
    """Its three rows are far from it. The pivot after them is rounding noise, but large."""
    A = gaussian((50, 4, 4))
    A[:, :, 2] = (
        A[:, :, 0] - A[:, :, 1] + gap * np.linalg.svd(A[:, [0, 1, 3], :2])[0][:, [0, 1, 0, 2], 2]
    )
    b, weights = gaussian((50, 4), seed=2), np.array([1.0, 1, 0, 1])
    found = run(cuda, gpulsq.solve, A, b, weights=weights)
    for m in range(50):
        assert_allclose(found.x[m], lstsq(A[m], b[m], weights), rtol=1e-11, atol=1e-12)


LAYOUTS = {
    "Fortran": lambda xp, array: array.copy("F"),
    "strided": lambda xp, array: array.repeat(2, axis=-1)[..., ::2],
    "reversed": lambda xp, array: xp.flip(xp.flip(array).copy()),
    "rows outermost": lambda xp, array: array.swapaxes(0, -2).copy().swapaxes(0, -2),
}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(37, 11), (2003, 5), (11, 37, 3)])
def test_every_layout_gives_the_same_bits(cuda, monkeypatch, shape, layout, dtype):
    use_teams_of(8, monkeypatch)
    A, b = cuda.put(gaussian(shape, dtype)), cuda.put(gaussian((*shape[:-1], 3), dtype, seed=1))
    found = gpulsq.solve(*(LAYOUTS[layout](cuda.xp, array) for array in (A, b)))
    assert_array_equal(found.x.get(), gpulsq.solve(A, b).x.get())


@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_many_targets_in_either_order(cuda, orders):
    A, b, x, rss = planted(1300, 6, 100)
    b[:, 40] = A @ x[:, 40]  # an exact fit, which its run repeats in doubled precision
    rss[40] = 0
    found = gpulsq.solve(
        *(cuda.put(np.asarray(v, order=o)) for v, o in zip((A, b), orders, strict=True))
    )
    assert_allclose(found.x.get(), x, rtol=1e-11)
    assert_allclose(found.rss.get(), rss, rtol=1e-10)


def test_groups_of_very_different_sizes(cuda, lanes):
    sizes = [1, 2, 3000, 5, 40, 1100, 33, 700]
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(8) * 7 - 20, sizes))
    A, b = gaussian((len(labels), 3)), gaussian((len(labels),), seed=1)
    A[labels == -6] += 1e4
    found = run(cuda, gpulsq.solve_groups, A, b, labels)
    for g, key in enumerate(np.unique(labels)):
        own = labels == key
        assert_solves(part(found, g), A[own], b[own])


def test_labels_too_large_to_pack_with_their_rows(cuda):
    labels = np.array([2**62, -(2**62), 5])[np.arange(60) % 3]
    A, b = gaussian((60, 2)), gaussian((60,), seed=1)
    found = gpulsq.solve_groups(*map(cuda.put, (A, b, labels)))
    assert_array_equal(found.keys.get(), [-(2**62), 5, 2**62])
    assert_allclose(found.x.get(), [lstsq(A[g::3], b[g::3]) for g in (1, 2, 0)], rtol=1e-11)


@pytest.mark.parametrize("window", [5, 64, 97, 600, None])
def test_every_window_has_its_own_rows(cuda, monkeypatch, window):
    use_teams_of(2, monkeypatch)
    A, b, weights = gaussian((1101, 2)), gaussian((1101,), seed=1), row_weights(1101)
    found = run(cuda, gpulsq.solve_rolling, A, b, window, min_rows=3, weights=weights)
    for end in range(1101):
        rows = slice(max(end + 1 - (window or 1101), 0), end + 1)
        assert found.ok[end] == (np.count_nonzero(weights[rows]) >= 3)
        if found.ok[end]:
            expected = lstsq(A[rows], b[rows], weights[rows])
            assert np.abs(found.x[end] - expected).max() <= 1e-10 * np.abs(expected).max()


def outcomes(cuda):
    """Something from every kernel."""
    A, b = gaussian((1500, 5)) + 40, gaussian((1500, 70), seed=1)
    A[:750, 4] = A[:750, 3]
    A, b, labels = cuda.put(A), cuda.put(b), cuda.put(np.arange(1500) % 37)
    weights = cuda.put(row_weights(1500))
    fit = functools.partial(gpulsq.fit, A, b[:, :2], weights=weights)
    return [
        gpulsq.solve(A, b).x,
        gpulsq.solve(A.astype("f4").reshape(30, 50, 5), b[:, 0].reshape(30, 50)).x,
        gpulsq.solve_groups(A, b[:, 0], labels).x,
        gpulsq.solve_rolling(A[700:900], b[700:900, 0], 130, min_rows=9).x,
        fit(cov="HC3").stderr,
        fit(cluster=labels).stderr,
        fit(groups=labels).tss,
    ]


@pytest.mark.parametrize("order", ["reverse", "shuffled"])
def test_the_order_of_threads_changes_no_bit(emulator, cuda, monkeypatch, order):
    use_teams_of(8, monkeypatch)
    expected = [array.get() for array in outcomes(cuda)]
    emulator.order = order
    for found, wanted in zip(outcomes(cuda), expected, strict=True):
        assert_array_equal(found.get(), wanted)


def test_a_member_that_needs_doubled_precision_leaves_the_others_bits_alone(cuda, lanes):
    A, b = gaussian((20, 30, 3)), gaussian((20, 30), seed=1)
    before = run(cuda, gpulsq.solve, A, b)
    A[6, :, 1] = A[6, :, 0]
    after = run(cuda, gpulsq.solve, A, b)
    for name in ("x", "rss", "cond"):
        assert_array_equal(*(np.delete(getattr(each, name), 6, axis=0) for each in (before, after)))


@pytest.mark.parametrize("rows", [7, 33, 5000])
@pytest.mark.parametrize("kind", ["constant", "mixed", "weighted"])
def test_sums_are_within_the_error_model(cuda, kind, rows):
    A = np.full((rows, 3), [0.1, 1 / 3, 7.7]) if kind == "constant" else gaussian((rows, 3))
    weights = row_weights(rows) if kind == "weighted" else np.ones(rows)
    tile = Tile(*map(cuda.put, (A[None], A[None, :, :0], weights[None, :, None])))
    kernels, limits = (
        devices.cuda_backend(0).card_kernels(1, 3),
        Limits(weighted=kind == "weighted"),
    )
    plain, doubled = (
        kernels.sums(tile, limits).get(),
        kernels.doubled_sums(tile, limits).apply(cuda.get),
    )
    norms = np.sqrt(weights @ A**2)
    for i, j in zip(*np.triu_indices(3), strict=True):
        terms = zip(weights, A[:, i], A[:, j], strict=True)
        exact = sum(Fraction(w) * Fraction(u) * Fraction(v) for w, u, v in terms)
        allowed = thresholds.GRAM_ROUNDING * norms[i] * norms[j]
        assert abs(Fraction(plain[0, i, j]) - exact) <= allowed
        found = Fraction(doubled.high[0, i, j]) + Fraction(doubled.low[0, i, j])
        assert abs(found - exact) <= allowed * thresholds.rounding_of_sums(min(rows, 128), 3, True)


def sandwich_of(X, y, weights, kind, clusters=None):
    """The textbook's, from a QR."""
    (n, d), roots = X.shape, np.sqrt(weights)
    Q, R = np.linalg.qr(X * roots[:, None])
    residual, room = y * roots - Q @ (Q.T @ (y * roots)), 1 - (Q * Q).sum(axis=1)
    scale = {"HC0": 1, "HC1": n / (n - d), "HC2": 1 / room, "HC3": 1 / room**2}.get(kind, 1)
    scores = Q * (residual * np.sqrt(scale))[:, None]
    if clusters is not None:
        keys = np.unique(clusters)
        scores = np.array([scores[clusters == key].sum(axis=0) for key in keys])
        scores *= np.sqrt(len(keys) / (len(keys) - 1) * (n - 1) / (n - d))
    half = np.linalg.solve(R, scores.T)
    return half @ half.T


@pytest.mark.parametrize("kind", ["HC0", "HC1", "HC2", "HC3", "cluster"])
def test_robust_covariances(cuda, lanes, kind):
    X, y, weights = gaussian((1300, 4)) + 3, gaussian((1300, 2), seed=1), row_weights(1300)
    clusters = np.minimum(np.arange(1300) % 50, 30) if kind == "cluster" else None
    found = call(cuda, gpulsq.fit, X, y, weights=weights, cov=kind, cluster=clusters)
    keep, design = weights > 0, np.column_stack([np.ones(1300), X])
    for t in range(2):
        own = None if clusters is None else clusters[keep]
        expected = sandwich_of(design[keep], y[keep, t], weights[keep], kind, own)
        assert_allclose(cuda.get(found.stderr)[:, t], np.sqrt(expected.diagonal()), rtol=1e-10)
        assert_allclose(cuda.get(found.cov)[..., t], expected, rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("level", [0.0, 1e7])
@pytest.mark.parametrize("decades", [1, 12])
def test_the_totals_that_come_with_a_fit(cuda, level, decades):
    X, y = gaussian((2100, 2)), gaussian((2100,), seed=1) + level
    weights = row_weights(2100) * 10.0**-decades
    found, keep = call(cuda, gpulsq.fit, X, y, weights=weights), weights > 0
    shifted = y - level
    tss = weights @ (shifted - np.average(shifted, weights=weights)) ** 2
    n, rss = keep.sum(), cuda.get(found.rss)
    loglik = (np.log(weights[keep]).sum() - n * (np.log(2 * np.pi * rss / n) + 1)) / 2
    assert cuda.get(found.nobs) == n
    assert_allclose([cuda.get(found.tss), cuda.get(found.loglik)], [tss, loglik], rtol=1e-12)


def test_a_checksum_notices_any_change(cuda):
    kernels, stack = devices.cuda_backend(0).card_kernels(1, 1), gaussian((3, 70, 5))
    swapped, nudged, gaps = stack[:, ::-1].copy(), stack.copy(), stack.copy()
    nudged[2, 69, 4] = np.nextafter(nudged[2, 69, 4], 9)
    gaps[1, :3, 2] = np.nan
    found = kernels.checksums(
        [cuda.put(each) for each in (stack, stack, swapped, nudged, gaps)]
    ).get()
    assert found[0, 0] == found[1, 0]
    assert len(set(found[1:, 0])) == 4
    assert_array_equal(found[:, 1], [0, 0, 0, 0, 3])


def test_a_solve_keeps_nothing_on_the_card(emulator, cuda):
    gc.disable()
    try:
        held = []
        for _ in range(3):
            gpulsq.solve(cuda.put(gaussian((2000, 4))), cuda.put(gaussian((2000,), seed=1)))
            held.append(emulator.card.used)
    finally:
        gc.enable()
    assert held == [0, 0, 0]


def test_float32_from_the_host_gives_the_same_bits_whatever_is_free(emulator):
    A, b = gaussian((9000, 8), "float32"), gaussian((9000,), seed=1)
    emulator.set_memory(total=8 << 20)
    resident = gpulsq.solve(A, b, device="cuda").x
    emulator.set_memory(free=2 << 20)
    assert_array_equal(gpulsq.solve(A, b, device="cuda").x, resident)
