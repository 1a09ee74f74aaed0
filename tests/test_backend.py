"""Each method of the back-end protocol, on every device."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

from gpulsq.backend import cuda_linalg, devices
from gpulsq.errors import DeviceError

FLOAT64 = np.dtype(np.float64)
# Either side of the batched SVD's order, tall, wide, square and thin.
SHAPES = [(1, 1), (7, 1), (1, 7), (9, 4), (4, 9), (70, 6), (6, 70), (36, 36), (50, 34), (34, 50)]

each_type = pytest.mark.parametrize("dtype", [float, complex])
one_and_many = pytest.mark.parametrize("members", [1, 3])
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


@pytest.fixture
def backend(device):
    backend = devices.backend_of(device.put(np.zeros(1)))
    with backend.session():
        yield backend


@pytest.fixture
def call(device, backend):
    """Runs a method on host arrays, and gives host arrays."""

    def call(method, *arrays):
        result = getattr(backend, method)(*map(device.put, arrays))
        return tuple(map(device.get, result)) if isinstance(result, tuple) else device.get(result)

    return call


@pytest.fixture
def card(emulator):
    backend = devices.cuda_backend(0)
    with backend.session():
        yield backend


def gaussian(shape, dtype=float, seed=0):
    real, imaginary = np.random.default_rng(seed).standard_normal((2, *shape))
    return real + 1j * imaginary if dtype is complex else real


def adjoint(a):
    return a.conj().mT


def with_spectrum(values, shape, dtype):
    u, v = (
        np.linalg.qr(gaussian((len(values), size, min(shape)), dtype, seed)).Q
        for seed, size in enumerate(shape)
    )
    return (u * values[:, None, :]) @ adjoint(v)


def hard_spectra(order):
    ramp = np.arange(order)
    return np.array(
        [
            np.logspace(0, -20, order),
            np.ones(order),
            np.zeros(order),
            1.0 * (ramp < order / 2),
            np.where(ramp < 2, 1.0, 3e-15),
            np.logspace(250, 245, order),
            np.logspace(-250, -255, order),
        ]
    )


def assert_orthonormal(columns):
    assert np.abs(adjoint(columns) @ columns - np.eye(columns.shape[-1])).max() < 1e-13


LAYOUTS = {
    "C": lambda x: x,
    "Fortran": np.asfortranarray,
    "rows of Fortran": lambda x: np.asfortranarray(x)[:, 1:-1],
    "strided": lambda x: x[:, ::2, ::3],
    "reversed": lambda x: x[::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[:1, :, :1], x.shape),
    "float32": lambda x: x.astype(np.float32),
    "big-endian": lambda x: x.astype(">f8"),
    "integer": lambda x: (100 * x).astype(">i2"),
    "boolean": lambda x: x > 0,
    "masked": lambda x: np.ma.masked_less(x, 0),
    "masked Fortran": lambda x: np.ma.masked_less(x.T.copy(), 0).T,
    "masked integer": lambda x: np.ma.masked_less((100 * x).astype(int), 0),
    "masked nowhere": np.ma.asarray,
    "masked broadcast": lambda x: np.ma.array(np.broadcast_to(x[0], x.shape), mask=x < 0),
    "empty": lambda x: x[:, :0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("placed", [True, False])
def test_host_input_loads_as_its_values(device, backend, layout, placed):
    host = LAYOUTS[layout](gaussian((3, 40, 7)))
    source = backend.place(host) if placed else host
    loaded = device.get(backend.load(source[:, 2:30], FLOAT64))
    assert_array_equal(loaded, np.ma.filled(host[:, 2:30].astype(float), np.nan), strict=True)


def test_device_input_is_placed_and_loaded_without_a_copy(device, backend):
    array = device.put(gaussian((2, 9, 3)))
    assert device.xp.may_share_memory(backend.load(backend.place(array), FLOAT64), array)


def test_device_blocks_are_cast(device, backend):
    host = gaussian((2, 9, 4)).astype(np.float32)
    loaded = backend.load(device.put(host).swapaxes(1, 2)[:, ::2], np.dtype(complex))
    assert_array_equal(device.get(loaded), host.mT[:, ::2].astype(complex), strict=True)


def test_to_host_and_nonzero(device, backend, call):
    mask = np.array([False, True, True, False, True])
    assert type(backend.to_host(device.put(mask))) is np.ndarray
    assert_array_equal(backend.to_host(device.put(mask)), mask)
    assert_array_equal(call("nonzero", mask), [1, 2, 4])
    assert call("nonzero", mask[:1]).shape == (0,)


def test_each_and_fold_keep_the_order(backend):
    items = list(range(37))
    assert backend.each(str, items) == [str(item) for item in items]
    assert backend.fold(lambda item: [item], items, lambda one, other: one + other) == items


def test_sessions_nest_and_silence_floating_point_warnings(device, backend):
    with backend.session():
        pass
    assert np.isnan(device.get(device.put(np.zeros(2)) / 0.0)).all()


@each_type
@one_and_many
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(0, 3), (5, 0), (1, 4), (30, 1), (30, 5), (1031, 5)], ids=str)
def test_products(call, shape, members, dtype, order):
    a = np.asarray(gaussian((members, *shape), dtype), order=order)
    assert_allclose(call("gram", a), adjoint(a) @ a, atol=1e-11, strict=True)
    assert_allclose(call("squares", a), (np.abs(a) ** 2).sum(axis=1), rtol=1e-13, strict=True)
    for targets, kind in [(0, float), (2, float), (2, complex), (9, float), (9, complex)]:
        b = gaussian((members, shape[0], targets), kind, seed=1)
        for x, y in [(a, b), (a[:1], b), (a, b[:1])]:
            assert_allclose(call("inner", x, y), adjoint(x) @ y, atol=1e-11, strict=True)


def test_gram_of_a_view_with_gaps(device, backend):
    host = gaussian((1, 40, 9))
    gram = backend.gram(device.put(host)[:, ::2, 1:6])
    assert_allclose(device.get(gram), host[:, ::2, 1:6].mT @ host[:, ::2, 1:6], atol=1e-12)


@each_type
@one_and_many
@pytest.mark.parametrize("order", [1, 5, 60])
def test_inverse_cholesky(call, order, members, dtype):
    a = gaussian((members, 3 * order, order), dtype) * np.logspace(-40, 40, order)
    p = call("inverse_cholesky", adjoint(a) @ a)
    assert_array_equal(p, np.triu(p))
    assert_orthonormal(a @ p)


@each_type
@pytest.mark.parametrize(
    "bad",
    [[[1, 2], [2, 1]], [[1, 1], [1, 1]], [[0, 0], [0, 0]], [[-1, 0], [0, 1]], [[np.nan] * 2] * 2],
    ids=["indefinite", "singular", "zero", "negative", "NaN"],
)
def test_a_failed_cholesky_holds_a_nan_and_spares_the_others(call, bad, dtype):
    good = [[4, 2], [2, 2]]
    p = call("inverse_cholesky", np.array([good, bad, good], dtype))
    assert np.isnan(p[1]).any()
    assert_allclose(p[::2], [[[0.5, -0.5], [0, 1]]] * 2, atol=1e-15)
    assert np.isnan(call("inverse_cholesky", np.array([bad], dtype))).any()


@each_type
@one_and_many
@pytest.mark.parametrize("order", [1, 5, 60])
def test_invert_upper(call, order, members, dtype):
    upper = np.linalg.qr(gaussian((members, 3 * order, order), dtype), mode="r")
    expected = np.array([scipy.linalg.solve_triangular(r, np.eye(order)) for r in upper])
    assert_allclose(call("invert_upper", upper), expected, atol=1e-13)
    upper[-1, order // 2, order // 2] = 0
    inverse = call("invert_upper", upper)
    assert not np.isfinite(inverse[-1]).all()
    assert_allclose(inverse[:-1], expected[:-1], atol=1e-13)


@each_type
@one_and_many
@each_shape
def test_qr_upper_is_lapacks_up_to_signs(call, shape, members, dtype):
    a = gaussian((members, *shape), dtype)
    upper = call("qr_upper", a)
    assert_array_equal(upper, np.triu(upper))
    assert_allclose(np.abs(upper), np.abs(np.linalg.qr(a, mode="r")), atol=1e-11, strict=True)
    assert_allclose(adjoint(upper) @ upper, adjoint(a) @ a, atol=1e-11)


@each_type
def test_qr_upper_keeps_small_singular_values_in_any_units(call, dtype):
    spectra = hard_spectra(6)[:5]
    units = 2.0 ** np.array([900, -900, 0, 600, -600, 30])
    upper = call("qr_upper", with_spectrum(spectra, (20, 6), dtype) * units)
    assert_allclose(np.linalg.svdvals(upper / units), spectra, rtol=0, atol=4e-15)


def test_qr_upper_of_a_remainder_whose_squares_underflow(call):
    a = np.array([[[1, 1, 0], [0, tiny, 1], [0, tiny, 2]] for tiny in np.logspace(-130, -170, 41)])
    upper = call("qr_upper", a)
    assert_allclose(upper.mT @ upper, a.mT @ a, atol=1e-14)


@each_type
@one_and_many
@pytest.mark.parametrize("order", [1, 5, 40])
def test_eigh(call, order, members, dtype):
    a = gaussian((members, order, order), dtype)
    hermitian = a + adjoint(a)
    values, vectors = call("eigh", hermitian)
    assert_allclose(values, np.linalg.eigvalsh(hermitian), atol=1e-12, strict=True)
    assert_allclose(hermitian @ vectors, vectors * values[:, None, :], atol=1e-12)
    assert_orthonormal(vectors)


@each_type
@each_shape
@pytest.mark.parametrize("members", [slice(1), slice(None)], ids=["one", "many"])
def test_svd_of_hard_spectra(call, shape, members, dtype):
    spectra = hard_spectra(min(shape))[members]
    a = with_spectrum(spectra, shape, dtype)
    u, s, vh = call("svd", a)
    size = np.maximum(spectra[:, :1], 1e-300)
    assert_orthonormal(u)
    assert_orthonormal(adjoint(vh))
    assert_allclose((u * s[:, None, :]) @ vh / size[:, None], a / size[:, None], atol=2e-14)
    for values in (s, call("singular_values", a)):
        assert_allclose(values / size, spectra / size, rtol=0, atol=2e-14, strict=True)
        assert (values >= 0).all()
        assert (np.diff(values) <= 0).all()


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0), (2, 0, 3), (2, 3, 0), (1, 0, 0)], ids=str)
def test_factorizations_of_nothing(call, shape):
    a, (members, rows, columns), order = np.zeros(shape), shape, min(shape[1:])
    u, s, vh = call("svd", a)
    assert (u.shape, vh.shape) == ((members, rows, order), (members, order, columns))
    assert s.shape == call("singular_values", a).shape == (members, order)
    assert call("qr_upper", a).shape == (members, order, columns)
    if rows == columns:
        assert call("inverse_cholesky", a).shape == call("invert_upper", a).shape == shape
        assert call("eigh", a)[1].shape == shape


def test_more_members_than_a_grid_axis_holds(call):
    values = np.arange(1.0, 70_001.0)[:, None]
    a = values[:, :, None]
    assert_allclose(call("inverse_cholesky", a * a), 1 / a)
    assert_allclose(call("inner", a[:1], a), a)
    assert_allclose(call("svd", a)[1], values)
    assert_allclose(call("eigh", a)[0], values)


def factor_in_every_way(backend, a):
    gram, upper = backend.gram(a), backend.qr_upper(a)
    backend.inner(a, a), backend.squares(a), backend.svd(a), backend.singular_values(a)
    backend.inverse_cholesky(gram), backend.eigh(gram), backend.invert_upper(upper)


@pytest.mark.parametrize("shape", [(9, 4), (50, 34)], ids=str)
def test_stacks_take_no_wait_and_no_loop_over_members(emulator, card, shape):
    launches = set()
    for members in (2, 40):
        a = card.xp.asarray(gaussian((members, *shape)))
        emulator.reset_counters()
        factor_in_every_way(card, a)
        assert (emulator.all_waits, emulator.transfers) == (0, 0)
        launches.add(emulator.launches)
    assert len(launches) == 1


def test_one_matrix_takes_the_routines_for_one_matrix(emulator, card):
    factor_in_every_way(card, card.xp.asarray(gaussian((1, 50, 34))))
    assert {"dpotrf", "dtrsm", "dgeqrf", "dgesvd", "xsyevd"} <= set(emulator.calls)
    assert not any(name.endswith("Batched") for name in emulator.calls)
    assert emulator.all_waits == 0


def test_a_matrix_past_32_bit_sizes_is_cut_or_refused(card, monkeypatch):
    monkeypatch.setattr(cuda_linalg, "MAX_ELEMENTS", 100)
    host = gaussian((1, 90, 4))
    a = card.xp.asarray(host)
    assert_allclose(np.abs(card.qr_upper(a).get()), np.abs(np.linalg.qr(host, "r")), atol=1e-12)
    assert_allclose(card.singular_values(a).get(), np.linalg.svdvals(host))
    with pytest.raises(DeviceError, match="90 x 4"):
        card.svd(a)


def test_a_callers_errstate_does_not_fail_a_stack(emulator):
    import cupyx

    backend = devices.cuda_backend(0)
    gram = backend.xp.asarray([[[4.0]], [[-1.0]]])
    with cupyx.errstate(linalg="raise"), backend.session():
        assert_array_equal(backend.inverse_cholesky(gram).get(), [[[0.5]], [[np.nan]]])
