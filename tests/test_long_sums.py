"""The error model holds where the library sums each entry of a product in one chain."""

from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpulsq
from gpulsq import thresholds
from gpulsq.backend import devices

# Equal terms all round the same way, which is the worst case for a running sum.
LEVELS = np.array([0.94, 1.45, 0.7])
ROWS = 10_000_000


@pytest.fixture
def backend(cuda):
    if cuda.emulator:
        cuda.emulator.chain_sums = True
        cuda.emulator.check_uninitialised = cuda.emulator.check_races = False  # for speed
    backend = devices.cuda_backend(0)
    with backend.session():
        yield backend


def repeated(cuda, row, *shape):
    return cuda.put(np.broadcast_to(row, (*shape, len(row))).copy())


def exact_gram(row, count):
    return np.array([[float(Fraction(x) * Fraction(y) * count) for y in row] for x in row])


@pytest.mark.parametrize(("members", "rows"), [(1, 2_000_001), (600, 4001)])
def test_sums_of_equal_terms(cuda, backend, members, rows):
    a, expected = repeated(cuda, LEVELS, members, rows), exact_gram(LEVELS, rows)
    for found in (backend.gram(a), backend.inner(a, a)):
        assert_allclose(cuda.get(found)[-1], expected, rtol=thresholds.GRAM_ROUNDING)
    squares = cuda.get(backend.squares(a))[-1]
    assert_allclose(squares, expected.diagonal(), rtol=thresholds.GRAM_ROUNDING)


def test_sums_of_many_columns(cuda, backend):
    rows, copies = 3000, 256
    gram = cuda.get(backend.gram(repeated(cuda, np.tile(LEVELS, copies), 1, rows)))[0]
    expected = np.tile(exact_gram(LEVELS, rows), (copies, copies))
    assert_allclose(gram, expected, rtol=thresholds.GRAM_ROUNDING)


def test_sums_over_many_tiles(backend):
    count = 20_000
    found = backend.fold(lambda _: 0.94, range(count), lambda one, other: one + other)
    assert_allclose(found, float(Fraction(0.94) * count), rtol=thresholds.GRAM_ROUNDING)


def test_qr_sees_that_constant_columns_are_dependent(cuda, backend):
    upper = cuda.get(backend.qr_upper(repeated(cuda, LEVELS[:2], 1, 200_001)))[0]
    assert abs(upper[1, 1]) <= thresholds.GRAM_ROUNDING * abs(upper[0, 1])
    if cuda.emulator:  # its QR does not sum in one chain, so see that no call has many rows
        most = 2 * 512 * LEVELS[:2].nbytes  # read and written
        calls = [launch for launch in cuda.emulator.history if "geqrf" in launch.name]
        assert 0 < max(launch.traffic for launch in calls) <= most


@pytest.mark.usefixtures("backend")
def test_two_constant_columns_count_once(cuda):
    A = np.tile([[0.94, 1.45, 1.0], [0.94, 1.45, -1.0]], (ROWS // 2, 1))
    x = np.array([0.94, 1.45, 3.0])  # in the span of the rows, and so the shortest
    found = gpulsq.solve(cuda.put(A), cuda.put(A @ x))
    assert int(found.rank) == 2
    assert_allclose(cuda.get(found.x), x, rtol=1e-11)


@pytest.mark.usefixtures("backend")
def test_a_kappa_of_20_keeps_the_promise(cuda):
    rows = np.array([[1.45, 1.45 * ratio, sign] for sign in (1, -1) for ratio in (1.1, 0.9)])
    x = np.array([1.0, 2.0, 3.0])
    A, b = np.tile(rows, (ROWS // 4, 1)), np.tile(rows @ x, ROWS // 4)
    assert_allclose(cuda.get(gpulsq.solve(cuda.put(A), cuda.put(b)).x), x, rtol=1e-11)


@pytest.mark.parametrize(("rows", "targets"), [(512, 200), (1024, 200), (16_384, 20)])
def test_targets_that_are_constant_in_two_halves_and_nearly_cancel(device, rows, targets):
    """Within a half, every term of A'b rounds the same way."""
    if device.emulator:
        device.emulator.chain_sums = True
    first = np.random.default_rng(0).uniform(0.1, 1, targets)
    second = -first * (1 - 2.1e-4)
    b = np.stack([first, second]).repeat(rows // 2, axis=0)
    x = device.get(gpulsq.solve(device.put(np.ones((rows, 1))), device.put(b)).x)
    assert np.abs(x[0] / ((first + second) / 2) - 1).max() <= 1e-11
