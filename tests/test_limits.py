"""Sizes past the limits of the libraries, and every way of cutting work into pieces."""

import numpy as np
import pytest

import gpulsq
from gpulsq.backend import cuda_linalg, devices
from gpulsq.batch import windows
from tests.oracle import assert_each, assert_solves
from tests.problems import FINITE, gaussian, mixed_stack, part, run, target, with_spectrum

PAST_A_GRID_AXIS = 65_535 + 100


def test_more_problems_than_a_grid_axis_holds(device):
    A, x = gaussian((PAST_A_GRID_AXIS, 6, 2)), gaussian((PAST_A_GRID_AXIS, 2), seed=1)
    A[-1, :, 1], x[-1] = A[-1, :, 0], 1
    found = run(device, gpulsq.solve, A, np.matvec(A, x))
    np.testing.assert_allclose(found.x, x, atol=1e-11)
    np.testing.assert_array_equal(found.rank, [2] * (PAST_A_GRID_AXIS - 1) + [1])


@pytest.mark.parametrize("method", ["auto", "qr", "svd"])
def test_more_rows_than_a_grid_axis_holds(device, method):
    A = np.column_stack([np.ones(PAST_A_GRID_AXIS), np.arange(PAST_A_GRID_AXIS)])
    found = run(device, gpulsq.solve, A, A @ [3, 0.25], method=method)
    np.testing.assert_allclose(found.x, [3, 0.25], rtol=1e-11)


@pytest.fixture
def tiny_pieces(device, monkeypatch):
    """Lowers every size limit, so that a small input stands for one past 2^31 elements."""
    backend = devices.backend_of(device.put(np.zeros(1)))
    monkeypatch.setattr(backend, "tile_elements", 32)
    monkeypatch.setattr(backend, "piece_elements", 32)
    monkeypatch.setattr(cuda_linalg, "MAX_ELEMENTS", 4096)
    monkeypatch.setattr(cuda_linalg, "MAX_MEMBERS", 2)
    monkeypatch.setattr(windows, "CHUNK_ROWS", 4)


@pytest.mark.usefixtures("tiny_pieces")
class TestPastTheElementLimit:
    @pytest.mark.parametrize("kappa", [10, 1e5, 1e9])
    def test_one_tall_problem(self, device, kappa):
        A = with_spectrum(2000, 4, kappa)
        b = target(A)
        assert_solves(run(device, gpulsq.solve, A, b), A, b)

    def test_many_targets(self, device):
        A, x = np.round(8 * gaussian((12, 3))), np.round(8 * gaussian((3, 2000), seed=1))
        np.testing.assert_allclose(run(device, gpulsq.solve, A, A @ x).x, x, atol=1e-11)

    def test_a_stack(self, device):
        A, b = mixed_stack(FINITE * 4)
        found = run(device, gpulsq.solve, A, b)
        assert_each((i, part(found, i), A[i], b[i], None) for i in range(len(A)))

    @pytest.mark.parametrize("window", [5, 11, 16, None])
    def test_windows_that_span_several_chunks(self, device, window):
        A, b = gaussian((40, 2)) + 1e4, gaussian(40, seed=1)
        found = run(device, gpulsq.solve_rolling, A, b, window, min_rows=1)
        spans = [slice(max(0, end + 1 - (window or 40)), end + 1) for end in range(40)]
        assert_each((i, part(found, i), A[span], b[span], None) for i, span in enumerate(spans))


@pytest.mark.parametrize("method", ["auto", "svd"])
@pytest.mark.parametrize("rows", [3000, 300_000])
def test_rounding_that_all_goes_one_way_does_not_grow_with_the_rows(device, rows, method):
    A = np.ones((rows, 3)) * [1, 0.1, 0.7]
    found = run(device, gpulsq.solve, A, np.full(rows, 1.5), method=method)
    assert found.rank == 1
    np.testing.assert_allclose(found.x, [1, 0.1, 0.7], rtol=1e-11)
