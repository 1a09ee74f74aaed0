"""Products and reductions over many rows, in every layout. Whole numbers make them exact."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from gpulsq.backend import devices, products, reductions

# Each cuts (members, rows, columns) from a C-ordered (members + 1, 2 rows, 2 columns) array.
VIEWS = {
    "C": lambda x, m, n, d: x[:m, :n, :d].copy(),
    "Fortran": lambda x, m, n, d: x[:m, :n, :d].swapaxes(1, 2).copy().swapaxes(1, 2),
    "part of C": lambda x, m, n, d: x[1:, n:, d:],
    "part of Fortran": lambda x, m, n, d: x.swapaxes(1, 2).copy().swapaxes(1, 2)[1:, n:, d:],
    "every other row": lambda x, m, n, d: x[1:, ::2, d:],
    "shared": lambda x, m, n, d: x[:1, :n, :d].copy(),
    "strided": lambda x, m, n, d: x[1:, ::2, ::2],
    "reversed": lambda x, m, n, d: x[1:, :n, :d][::-1, ::-1],
}
views = st.sampled_from(list(VIEWS))


@pytest.fixture
def backend(device):
    backend = devices.backend_of(device.put(np.zeros(1)))
    with backend.session():
        yield backend


def whole_numbers(shape, is_complex=False, seed=0):
    real, imaginary = np.random.default_rng(seed).integers(-9, 10, (2, *shape)).astype(float)
    return real + 1j * imaginary if is_complex else real


def viewed(device, view, shape, is_complex=False, seed=0):
    """The same view on the host and on the device."""
    members, rows, columns = shape
    host = whole_numbers((members + 1, 2 * rows, 2 * columns), is_complex, seed)
    return VIEWS[view](host, *shape), VIEWS[view](device.put(host), *shape)


@given(
    members=st.sampled_from([1, 2, 10]),
    rows=st.sampled_from([1, 7, 256, 257, 1000, 2563]),
    widths=st.tuples(st.sampled_from([1, 3]), st.sampled_from([1, 2, 5])),
    layouts=st.tuples(views, views),
    kinds=st.tuples(st.booleans(), st.booleans()),
    workspace=st.sampled_from([1, 100, 1 << 20]),
)
def test_products_in_any_layout(
    device, backend, monkeypatch, members, rows, widths, layouts, kinds, workspace
):
    monkeypatch.setattr(backend, "piece_elements", workspace)
    (a, on_a), (b, on_b) = (
        viewed(device, layouts[i], (members, rows, widths[i]), kinds[i], seed=i) for i in (0, 1)
    )
    assert_array_equal(device.get(backend.inner(on_a, on_b)), a.conj().mT @ b, strict=True)
    assert_array_equal(device.get(backend.gram(on_a)), a.conj().mT @ a, strict=True)
    squares = (a.conj() * a).real.sum(axis=1)
    assert_array_equal(device.get(backend.squares(on_a)), squares, strict=True)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("view", ["C", "part of Fortran"])
@pytest.mark.parametrize(
    "shape", [(10, 2563, 3), (10, 2560, 3), (3, 2563, 3), (10, 771, 3)], ids=str
)
def test_stacks_of_long_members(device, backend, shape, view, is_complex):
    a, on_a = viewed(device, view, shape, is_complex)
    assert_array_equal(device.get(backend.gram(on_a)), a.conj().mT @ a)
    assert_array_equal(device.get(backend.inner(on_a[:1], on_a)), a[:1].conj().mT @ a)


def test_a_broadcast_operand(device, backend):
    (a, on_a), (b, on_b) = (viewed(device, "C", (m, 600, 2), seed=m) for m in (1, 4))
    repeated, each = device.xp.broadcast_to(on_a, b.shape), np.broadcast_to(a, b.shape)
    assert_array_equal(device.get(backend.inner(repeated, on_b)), each.mT @ b)
    assert_array_equal(device.get(backend.inner(on_b, repeated)), b.mT @ each)
    assert_array_equal(device.get(backend.inner(repeated, on_a)), each.mT @ a, strict=True)
    assert_array_equal(device.get(backend.gram(repeated)), each.mT @ each, strict=True)


def test_more_pieces_than_one_level_adds(device, backend, monkeypatch):
    monkeypatch.setattr(backend, "piece_elements", 1)
    a, on_a = viewed(device, "C", (1, 70 * 256 + 1, 2))
    assert_array_equal(device.get(backend.gram(on_a)), a.mT @ a)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize("view", ["C", "Fortran"])
def test_a_gram_matrix_in_panels(device, backend, monkeypatch, view, is_complex):
    monkeypatch.setattr(products, "PANEL_STEP", 4)
    a, on_a = viewed(device, view, (2, 600, 13), is_complex)
    assert_array_equal(device.get(backend.gram(on_a)), a.conj().mT @ a)


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 33, 3), (1, 1057, 2), (2, 8200, 2), (1, 2, 8200)])
def test_reductions(device, shape):
    a, on_a = viewed(device, "part of C", shape)
    ramp = np.arange(np.prod(shape)).reshape(shape)
    assert_array_equal(device.get(reductions.total(on_a)), a.sum(axis=1), strict=True)
    for host in (a * ramp, a * ramp[::-1, ::-1, ::-1]):
        for axes in [(1,), (1, 2)]:
            found = reductions.largest_magnitude(device.xp, device.put(host), axes)
            expected = np.abs(host).max(axis=axes, keepdims=True)
            assert_array_equal(device.get(found), expected, strict=True)


@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize(
    "shape", [(1, 600, 3), (1, 5001, 3), (1, 45_000, 3), (3, 1100, 2)], ids=str
)
def test_qr_of_many_rows(device, backend, shape, is_complex):
    a, on_a = viewed(device, "Fortran", shape, is_complex)
    upper = device.get(backend.qr_upper(on_a))
    assert_array_equal(upper, np.triu(upper))
    assert_allclose(upper.conj().mT @ upper, a.conj().mT @ a, rtol=0, atol=3e-13 * shape[1])


@pytest.mark.parametrize("view", ["C", "Fortran", "part of C", "part of Fortran"])
@pytest.mark.parametrize("rows", [1, 500, 1000, 2563])
def test_products_of_runs_take_two_calls_at_most(emulator, cuda, view, rows):
    (a, on_a), (b, on_b) = (viewed(cuda, view, (1, rows, width), seed=width) for width in (3, 2))
    emulator.reset_counters()
    parts = products.products_of_runs(on_a[0], on_b[0])
    assert emulator.launches <= 2
    assert len(parts) >= rows / 512
    assert_array_equal(cuda.get(parts).sum(axis=0), a[0].T @ b[0])


@pytest.mark.parametrize("view", ["C", "part of Fortran"])
@pytest.mark.parametrize("shape", [(1, 20_011, 8), (1, 500, 40), (300, 100, 4)], ids=str)
def test_products_read_their_operands_once(emulator, cuda, shape, view):
    a, on_a = viewed(cuda, view, shape)
    backend = devices.backend_of(on_a)
    for product in (lambda: backend.inner(on_a, on_a[:, :, :1]), lambda: backend.squares(on_a)):
        emulator.reset_counters()
        product()
        assert emulator.traffic < 2.2 * a.nbytes  # a copy would make it three times
        assert emulator.launches <= 8


def test_the_largest_entry_is_found_by_many_thread_blocks(emulator, cuda):
    a = cuda.put(whole_numbers((1, 100_000, 2)))
    emulator.reset_counters()
    reductions.largest_magnitude(cuda.xp, a, (1, 2))
    heavy = [launch for launch in emulator.history if launch.traffic > a.nbytes / 2]
    assert heavy
    assert all(launch.grid[0] >= 16 for launch in heavy)
