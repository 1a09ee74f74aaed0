"""The CPU's kernels: that they answer by themselves, at every edge of their tiles and layouts."""

import ctypes
import mmap
import sys
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_limits

import gpulsq
from gpulsq import thresholds
from gpulsq.backend import cpu
from gpulsq.backend.kernels import cpu as kernels
from gpulsq.backend.kernels import levels, library
from gpulsq.backend.protocol import Limits, Tile
from gpulsq.solvers import ladder
from tests.oracle import assert_solves, scaled_error
from tests.problems import dummies, gaussian, row_weights, target, with_spectrum
from tests.test_process import run_script

pytestmark = pytest.mark.skipif(not levels.of_this_cpu(), reason="this CPU has no kernels")


@pytest.fixture(autouse=True)
def _kernels_alone(monkeypatch):
    """What the kernels leave over has nowhere to go."""
    monkeypatch.setattr(cpu, "COMPILING_WORK", 1)
    monkeypatch.setattr(ladder, "first_pass", None)


def planted(n, d, k=1, offset=0, dependent=(), seed=0):
    """Integers with rows in pairs of opposite residuals, and the shortest solution."""
    rng = np.random.default_rng(seed)
    A = rng.integers(-99, 100, (n // 2, d)).astype(float) + offset
    x = rng.integers(1, 9, (d, k)).astype(float)
    for column in dependent:
        A[:, column], x[column] = A[:, 0] - 2 * A[:, 1], x[0] - 2 * x[1]
    noise = rng.integers(-500, 500, (n // 2, k))
    b = np.stack([A @ x + noise, A @ x - noise], axis=1).reshape(-1, k)
    return A.repeat(2, axis=0), b, x, 2.0 * (noise**2).sum(axis=0)


def losing_different_columns(seed, members):
    """A batch in which each member has up to two zero or dependent columns of its own."""
    rng = np.random.default_rng(seed)
    A = rng.integers(-9, 10, (members, 14, 5)) * 2.0 ** rng.integers(-8, 8, (members, 1, 5))
    for own in A:
        for column in rng.choice(5, rng.integers(3), replace=False):
            own[:, column] = own[:, column - 1] * rng.choice([0, 1, -4])
    b = rng.standard_normal((members, 14))
    return A, b


@pytest.mark.parametrize("offset", [0, 10**7])
@pytest.mark.parametrize(
    ("n", "d", "k"),
    [
        *[(6 * d + 38, d, 1) for d in (1, 2, 3, 5, 6, 7, 8, 9, 13, 24, 25, 47, 79, 80, 97, 161)],
        *[(60, 5, k) for k in (2, 3, 4, 8, 9, 91, 241, 5000)],
        *[(100_002, 3, 1), (20_006, 30, 2), (9002, 9, 500), (3000, 120, 1), (2000, 200, 900)],
        (1400, 600, 1),
    ],
)
def test_every_size(n, d, k, offset):
    A, b, x, rss = planted(n, d, k, offset)
    found = gpulsq.solve(A, b)
    assert np.max(scaled_error(A, b, found.x, x)) <= 1e-11
    assert_allclose(found.rss, rss, rtol=1e-10)
    assert found.rank == d


@pytest.mark.parametrize(
    ("n", "d", "dependent"),
    [(20, 3, [2]), (80, 12, [2, 7, 8, 11]), (600, 40, [9, 39]), (90_000, 6, [3]), (900, 130, [99])],
)
def test_dependent_columns_get_the_shortest_solution(n, d, dependent):
    A, b, x, _ = planted(n, d, 2, 1000, dependent)
    found = gpulsq.solve(A, b)
    assert_allclose(found.x, x, rtol=1e-11, atol=1e-11)
    assert (found.rank, found.cond) == (d - len(dependent), np.inf)


@given(seed=st.integers(0, 10_000), members=st.integers(2, 20))
def test_members_side_by_side_lose_different_columns(seed, members):
    A, b = losing_different_columns(seed, members)
    found = gpulsq.solve(A, b)
    for m in range(members):
        own = gpulsq.Solution(found.x[m], found.rss[m], found.ok[m], found.rank[m], 0, 0)
        assert_solves(own, A[m], b[m])


def test_the_dummy_trap_beside_columns_in_any_units():
    A = np.column_stack([dummies(60, 4)[0], gaussian((60, 3)) * [1e-12, 1, 1e9]])
    b, weights = target(A), row_weights(60)
    assert_solves(gpulsq.solve(A, b, weights=weights), A, b, weights=weights)


@pytest.mark.parametrize("rows", [7, 33, 200])
@pytest.mark.parametrize("kind", ["constant", "mixed", "weighted"])
def test_doubled_sums_are_within_the_error_model(kind, rows):
    A = np.full((rows, 3), [0.1, 1 / 3, 7.7]) if kind == "constant" else gaussian((rows, 3))
    weights = row_weights(rows) if kind == "weighted" else np.ones(rows)
    tile = Tile(A[None], A[None, :, :0], weights[None, :, None])
    sums = kernels.CpuKernels().doubled_sums(tile, Limits(weighted=kind == "weighted"))
    allowed = thresholds.rounding_of_sums(rows, 3, True) * thresholds.GRAM_ROUNDING
    norms = np.sqrt(weights @ A**2)
    for i, j in zip(*np.triu_indices(3), strict=True):
        terms = zip(weights, A[:, i], A[:, j], strict=True)
        exact = sum(Fraction(w) * Fraction(u) * Fraction(v) for w, u, v in terms)
        found = Fraction(sums.high[0, i, j]) + Fraction(sums.low[0, i, j])
        assert abs(found - exact) <= allowed * norms[i] * norms[j]


def unaligned(array):
    memory = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    memory[...] = array
    return memory


LAYOUTS = {
    "Fortran": np.asfortranarray,
    "strided": lambda array: array.repeat(2, axis=-1)[..., ::2],
    "reversed": lambda array: np.flip(np.flip(array).copy()),
    "unaligned": unaligned,
}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(37, 11), (1003, 11), (300, 90), (11, 37, 11), (9, 20, 2)])
def test_every_layout_gives_the_same_bits(shape, layout, dtype):
    A, b = gaussian(shape, dtype), gaussian((*shape[:-1], 3), dtype, seed=1)
    assert_array_equal(gpulsq.solve(*map(LAYOUTS[layout], (A, b))).x, gpulsq.solve(A, b).x)


@pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(13, 3), (403, 5), (50, 11), (5, 9, 3)])
def test_nothing_is_read_past_the_end_of_an_input(shape, order, dtype):
    def before_a_guard(array):
        size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
        guard = ctypes.c_void_p(memory.ctypes.data + size)
        assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
        own = memory[size - array.nbytes : size].view(dtype).reshape(array.shape, order=order)
        own[...] = array
        return own

    A, b = gaussian(shape, dtype), gaussian(shape[:-1], dtype, seed=1)
    assert_array_equal(gpulsq.solve(*map(before_a_guard, (A, b))).x, gpulsq.solve(A, b).x)


@pytest.mark.parametrize("stale", [np.nan, np.inf, 1e300])
@pytest.mark.parametrize("shape", [(30, 5), (900, 13), (200, 100), (9, 30, 7)])
def test_what_the_scratch_space_held_changes_nothing(shape, stale):
    A, b = gaussian(shape) + 50, gaussian((*shape[:-1], 3), seed=1)
    A[..., -1] = A[..., 1]
    before = gpulsq.fit(A, b)
    kernels._scratch.space[:] = stale
    after = gpulsq.fit(A, b)
    assert_array_equal(after.coef, before.coef)
    assert_array_equal(after.stderr, before.stderr)


@pytest.mark.parametrize(("n", "d", "k"), [(200_000, 7, 1), (3000, 150, 700), (300, 9, 30_000)])
def test_one_thread_gives_the_same_bits(n, d, k):
    A, b = gaussian((n, d)) + 5, gaussian((n, k), seed=1)
    with threadpool_limits(1):
        alone = gpulsq.solve(A, b).x
    assert_array_equal(gpulsq.solve(A, b).x, alone)


@pytest.mark.parametrize("rows", [1000, 200_000])
def test_a_target_that_needs_doubled_precision_leaves_the_others_bits_alone(rows):
    A, b = gaussian((rows, 6)), gaussian((rows, 6), seed=1)
    b += A @ gaussian((6, 6), seed=2)
    before = gpulsq.solve(A, b).x
    b[:, 2] = A.sum(axis=1)
    after = gpulsq.solve(A, b)
    assert_array_equal(np.delete(after.x, 2, axis=1), np.delete(before, 2, axis=1))
    assert_allclose(after.x[:, 2], 1, rtol=1e-14)


def test_past_doubled_precision_its_factor_is_refined():
    A = np.tile(with_spectrum(40, 6, 8e9), (4000, 1))
    b = np.tile(target(A[:40]), 4000)
    found = gpulsq.solve(A, b)
    found.rss /= 4000
    assert_solves(found, A[:40], b[:40])


@pytest.mark.parametrize(("n", "d"), [(300_000, 4), (3000, 120)])
@pytest.mark.parametrize("offset", [0, 10**4, 10**9])
def test_a_long_problem_through_the_other_entry_points(n, d, offset):
    A, b, x, _ = planted(n, d, 2, offset)
    found, _, rank, values = gpulsq.lstsq(A, b)
    factor = gpulsq.factor(A)
    assert rank == factor.rank == d
    for each in (found, factor.solve(b).x, gpulsq.fit(A, b, intercept=False).coef):
        assert np.max(scaled_error(A, b, each, x)) <= 1e-11
    assert_allclose(values, np.linalg.svdvals(A), rtol=1e-11, atol=1e-13 * values[0])


@pytest.mark.skipif(levels.of_this_cpu() != "x86-64-v4", reason="the other tests cover this CPU")
def test_the_narrower_vectors_of_older_cpus():
    if not library.path_in(library.BUILT, "x86-64-v3").exists():
        pytest.skip("needs the built package")
    said = run_script("""
        import pytest
        from gpulsq.backend.kernels import levels
        levels.of_this_cpu = lambda: "x86-64-v3"
        print(int(pytest.main(["tests/test_kernels.py", "-q", "-p", "no:cacheprovider"])))
    """)
    assert said[-1] == "0", " ".join(said)
