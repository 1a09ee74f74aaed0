"""Choosing a device, entering and leaving it, and streaming host data through it."""

import importlib
import re
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpulsq
from gpulsq.backend import devices, transfer
from gpulsq.backend.cpu import CPU
from gpulsq.errors import DeviceError, InputTypeError
from tests.test_backend import FLOAT64, LAYOUTS, gaussian

HOST = {"A": np.zeros((4, 2))}
HUGE_FLOPS = 1e16
SMALL_CARD = 1 << 20


@pytest.fixture
def cupy(emulator, monkeypatch):
    monkeypatch.delenv("GPULSQ_DEVICE")
    return importlib.import_module("cupy")


def chosen(arrays=HOST, device=None, flops=1.0):
    return devices.choose_backend(arrays, device, flops).name


def on_card(cupy, host, index):
    with cupy.cuda.Device(index):
        return cupy.asarray(host)


class Tensor:
    """Another library's array: it offers DLPack and nothing else."""

    def __init__(self, array, place=None):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = (lambda: place) if place else array.__dlpack_device__


def test_without_a_card_a_large_job_stays_on_the_cpu(emulator, cupy):
    emulator.device_count = 0
    assert chosen(flops=HUGE_FLOPS) == devices.default_device() == "cpu"


def test_default_device_names_the_card(cupy, monkeypatch):
    assert devices.default_device() == "cuda:0 (Emulator)"
    monkeypatch.setenv("GPULSQ_DEVICE", "cpu")
    assert devices.default_device() == "cpu"


def test_the_keyword_beats_the_environment(cupy, monkeypatch):
    assert devices.wants_default_device(None)
    monkeypatch.setenv("GPULSQ_DEVICE", "cuda:1")
    assert not devices.wants_default_device(None)
    assert devices.wants_default_device("cpu")
    assert [chosen(device=d) for d in (None, "cpu", "cuda:0")] == ["cuda:1", "cpu", "cuda:0"]


def test_device_input_moves_only_for_the_keyword(cupy, monkeypatch):
    monkeypatch.setenv("GPULSQ_DEVICE", "cpu")
    arrays = {"A": on_card(cupy, HOST["A"], 1)}
    asked = (None, "cuda", "cuda:0", "cpu")
    assert [chosen(arrays, d) for d in asked] == ["cuda:1", "cuda:1", "cuda:0", "cpu"]
    assert devices.backend_of(arrays["A"]).name == "cuda:1"
    assert devices.backend_of(HOST["A"]) is CPU


@pytest.mark.parametrize("bad", ["gpu", "", "CUDA", "cuda:", "cuda:-1", "cuda:x", "cpu:0", 0])
def test_a_bad_device_is_named(bad):
    assert not devices.wants_default_device(bad)
    with pytest.raises(DeviceError, match=f"device={bad!r} is not a device"):
        gpulsq.solve(np.eye(2), np.ones(2), device=bad)


def test_a_bad_environment_variable_is_named(monkeypatch):
    monkeypatch.setenv("GPULSQ_DEVICE", "gpu")
    with pytest.raises(DeviceError, match="GPULSQ_DEVICE='gpu'"):
        gpulsq.solve(np.eye(2), np.ones(2))


def _raise(error):
    def fail():
        raise error

    return fail


@pytest.mark.parametrize(
    "cause",
    ["not installed", "no NVIDIA driver", "too old", "no GPU", "CUDA libraries", "libnvrtc"],
)
def test_asking_for_cuda_where_there_is_none_names_the_cause(emulator, cupy, monkeypatch, cause):
    if cause == "not installed":
        monkeypatch.setitem(sys.modules, "cupy", None)
    elif cause == "no NVIDIA driver":
        emulator.driver_version = 0
    elif cause == "too old":
        error = RuntimeError("cudaErrorInsufficientDriver")
        monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", _raise(error))
    elif cause == "no GPU":
        emulator.device_count = 0
    elif cause == "CUDA libraries":
        monkeypatch.setitem(sys.modules, "cupy.cublas", None)
    else:
        monkeypatch.setattr(cupy.cuda.nvrtc, "getVersion", _raise(RuntimeError("no libnvrtc")))
    assert cause in devices.cuda_unavailable_reason()
    with pytest.raises(DeviceError, match=cause):
        gpulsq.solve(np.eye(2), np.ones(2), device="cuda")


def test_a_missing_index_lists_the_cards(cupy):
    with pytest.raises(DeviceError, match=r"no cuda:2.*cuda:0, cuda:1"):
        chosen(device="cuda:2")


def test_mixed_devices_are_refused(cupy):
    a, b = np.eye(2), np.ones(2)
    with pytest.raises(DeviceError, match="A is on cuda:0, b is on cuda:1"):
        gpulsq.solve(on_card(cupy, a, 0), on_card(cupy, b, 1))
    with pytest.raises(DeviceError, match="A is on cpu, b is on cuda:0"):
        gpulsq.solve(a, on_card(cupy, b, 0), device="cuda")


def test_a_small_job_never_imports_cupy(monkeypatch):
    monkeypatch.delenv("GPULSQ_DEVICE")
    code = (
        "import sys, numpy, gpulsq\n"
        "gpulsq.solve(numpy.eye(300, 20), numpy.ones((300, 50)), weights=numpy.ones(300))\n"
        "assert 'cupy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("home", [None, 0, 1])
@pytest.mark.parametrize("asked", [None, "cpu", "cuda:0", "cuda:1"])
def test_results_return_where_the_input_lived(cupy, home, asked):
    a, b = gaussian((30, 4)), gaussian((30, 2), seed=1)
    inputs = (a, b) if home is None else (on_card(cupy, a, home), on_card(cupy, b, home))
    solution = gpulsq.solve(*inputs, device=asked)
    for result in (solution.x, solution.rss):
        assert devices.backend_of(result) is devices.backend_of(inputs[0])
    assert_allclose(cupy.asnumpy(solution.x), np.linalg.lstsq(a, b)[0], atol=1e-13)
    assert cupy.cuda.Device().id == 0


CALLS = {
    "lstsq": lambda a, b, labels, device: gpulsq.lstsq(a, b)[0],
    "pinv": lambda a, b, labels, device: gpulsq.pinv(a, device=device),
    "factor": lambda a, b, labels, device: gpulsq.factor(a, device=device).project(b),
    "groups": lambda a, b, labels, device: gpulsq.solve_groups(a, b, labels, device=device).x,
    "windows": lambda a, b, labels, device: gpulsq.solve_rolling(a, b, 9, device=device).x,
}


@pytest.mark.parametrize("asked", [None, "cpu", "cuda:0"])
@pytest.mark.parametrize("call", CALLS)
def test_inputs_may_be_on_a_card_that_is_not_current(cupy, call, asked):
    inputs = gaussian((30, 4)), gaussian((30,), seed=1), np.arange(30) % 3
    result = CALLS[call](*(on_card(cupy, x, 1) for x in inputs), asked)
    assert result.device.id == 1
    assert_allclose(result.get(), CALLS[call](*inputs, "cpu"), atol=1e-11)


def test_host_arrays_enter_without_a_copy():
    array, masked = np.ones((3, 2)), np.ma.ones(3)
    assert devices.as_array(array) is array
    assert devices.as_array(masked) is masked
    subclass = devices.as_array(array.view(np.memmap))
    assert type(subclass) is np.ndarray
    assert np.shares_memory(subclass, array)
    assert np.shares_memory(devices.as_array(Tensor(array)), array)
    assert_array_equal(devices.as_array([[1, 2]]), [[1, 2]])


def test_cuda_tensors_enter_without_a_copy(emulator, cupy):
    array = on_card(cupy, np.ones(3), 1)
    emulator.reset_counters()
    entered = devices.as_array(Tensor(array))
    assert devices.as_array(array) is array
    assert cupy.may_share_memory(entered, array)
    assert entered.device.id == 1
    assert emulator.launches == 0


def test_tensors_that_cannot_enter_say_why(cupy, monkeypatch):
    with pytest.raises(DeviceError, match="neither the CPU nor a CUDA device"):
        devices.as_array(Tensor(np.ones(3), place=(8, 0)))
    tracked = Tensor(np.ones(3))
    tracked.requires_grad = True
    with pytest.raises(InputTypeError, match="detach"):
        devices.as_array(tracked)
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(DeviceError, match="CuPy is not installed"):
        devices.as_array(Tensor(np.ones(3), place=(2, 0)))


def test_torch_tensors_on_the_cpu():
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    tensor = torch.tensor([1 + 2j, 3j])
    assert np.shares_memory(devices.as_array(tensor), tensor.numpy())
    assert_array_equal(devices.as_array(tensor.conj()), [1 - 2j, -3j])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_streaming_cuts_any_layout_into_pinned_slots(emulator, layout):
    emulator.set_memory(total=1 << 17)
    backend, host = devices.cuda_backend(0), LAYOUTS[layout](gaussian((3, 90, 7)))
    with backend.session():
        loaded = backend.load(host, FLOAT64)
    assert (emulator.waits, emulator.synchronizations, emulator.pageable_uploads) == (0, 0, 0)
    assert emulator.uploaded_bytes <= 512 * emulator.uploads
    assert_array_equal(loaded.get(), np.ma.filled(host.astype(float), np.nan))


def test_threads_share_the_filling_of_a_large_slot(emulator, monkeypatch):
    monkeypatch.setattr(transfer, "FILL_BYTES", 256)
    host = np.ma.masked_less(gaussian((3, 90, 7)), 0)
    assert_array_equal(devices.cuda_backend(0).place(host).get(), host.filled(np.nan))


def test_broadcast_and_narrow_inputs_are_not_expanded_for_the_journey(emulator):
    host = np.broadcast_to(np.arange(50, dtype=np.int16), (1000, 50))
    placed = devices.cuda_backend(0).place(host)
    assert emulator.uploaded_bytes == 100
    assert emulator.peak_memory < 1000
    assert_array_equal(placed.get(), host)


def test_input_is_placed_only_where_it_leaves_room(emulator, cupy, request):
    request.addfinalizer(lambda: cupy.get_default_memory_pool().set_limit(0))
    emulator.set_memory(total=SMALL_CARD)
    backend, host = devices.cuda_backend(0), np.zeros(SMALL_CARD // 64)
    assert backend.place(host) is not host
    cupy.get_default_memory_pool().set_limit(SMALL_CARD // 3)
    assert backend.place(host) is host
    cupy.get_default_memory_pool().set_limit(0)
    emulator.set_memory(free=SMALL_CARD // 3)
    assert backend.place(host) is host


def test_block_sizes_ignore_what_is_free(emulator):
    first = devices.cuda_backend(0)
    emulator.set_memory(free=SMALL_CARD)
    second = devices.cuda_backend(1)
    assert first.tile_elements == second.tile_elements
    assert first.piece_elements == second.piece_elements


def test_a_copy_does_not_wait_for_the_work_on_the_block_before(emulator, cupy):
    backend, host = devices.cuda_backend(0), gaussian((1, 20, 3))
    with backend.session():
        for _ in range(2 * transfer.SLOTS):
            gram = backend.gram(backend.load(host, FLOAT64))
        backend.load(host, FLOAT64)
    assert emulator.waits == emulator.synchronizations == 0
    assert not emulator.follows(backend._uploader._stream, gram)


@pytest.mark.parametrize("case", ["plain", "ill-conditioned", "dependent", "gaps", "stack"])
def test_data_larger_than_the_card_stream_through_it(emulator, tmp_path, case):
    emulator.set_memory(total=SMALL_CARD)
    shape = (400, 50, 8) if case == "stack" else (20_000, 8)
    a = np.memmap(tmp_path / "a", float, "w+", shape=shape)
    a[...], b = gaussian(shape), gaussian(shape[:-1], seed=1)
    if case in ("ill-conditioned", "dependent"):
        a[:, 0] = a[:, 1] + (case == "ill-conditioned") * 1e-8 * a[:, 0]
    elif case == "stack":
        a[::7, :, 0] = a[::7, :, 1]
    elif case == "gaps":
        b = np.ma.masked_greater(b, 2)
    assert a.nbytes > SMALL_CARD
    solution = gpulsq.solve(a, b, missing="drop", device="cuda")
    assert emulator.uploaded_bytes >= a.nbytes
    expected = gpulsq.solve(a, b, missing="drop", device="cpu")
    assert_allclose(solution.x, expected.x, atol=1e-10 * np.abs(expected.x).max())
    assert_array_equal(solution.rank, expected.rank)


@pytest.mark.parametrize("order", ["C", "F"])
def test_streamed_and_resident_input_give_the_same_bits(emulator, order):
    a, b = np.asarray(gaussian((30_000, 8)), order=order), gaussian((30_000,), seed=1)
    emulator.set_memory(total=8 * SMALL_CARD)
    resident = gpulsq.solve(a, b, device="cuda").x
    assert emulator.peak_memory > a.nbytes
    emulator.set_memory(free=a.nbytes)
    assert_array_equal(gpulsq.solve(a, b, device="cuda").x, resident)


def test_running_out_of_memory_is_a_clear_error(emulator):
    emulator.set_memory(free=1000)
    with pytest.raises(DeviceError, match=r"cuda:0 ran out of memory.*device='cpu'"):
        gpulsq.solve(gaussian((500, 8)), np.ones(500), device="cuda")
    emulator.set_memory()
    assert_allclose(gpulsq.solve(np.eye(2), np.ones(2), device="cuda").x, 1)


def test_work_runs_on_the_callers_stream(device):
    if device.name == "numpy":
        pytest.skip("NumPy has no streams")
    a, b = gaussian((30, 4)), gaussian((30,), seed=1)
    for _ in range(2):
        with device.xp.cuda.Stream(non_blocking=True):
            resident = device.get(gpulsq.solve(device.put(a), device.put(b)).x)
            uploaded = gpulsq.solve(a, b, device="cuda").x
        assert_allclose([resident, uploaded], [np.linalg.lstsq(a, b)[0]] * 2, atol=1e-13)


def start_counting(emulator, cupy):
    gpulsq.solve(cupy.eye(3, 2), cupy.ones(3))  # the first use of a card tests its kernels
    emulator.reset_counters()


def traffic(emulator, cupy, a, b, **options):
    a, b = cupy.asarray(a), cupy.asarray(b)
    start_counting(emulator, cupy)
    gpulsq.solve(a, b, **options)
    assert emulator.downloaded_bytes <= 64 * emulator.downloads, "more than flags went to the host"
    return emulator.all_waits, emulator.transfers


@pytest.mark.parametrize("method", ["auto", "qr", "svd"])
@pytest.mark.parametrize("gap", [1.0, 1e-4, 1e-9, 0.0])
def test_waits_and_transfers_do_not_grow_with_the_targets(emulator, cupy, gap, method):
    if (gap, method) == (0.0, "qr"):
        pytest.skip("qr refuses a rank-deficient A")
    a, b = gaussian((60, 5)), gaussian((60, 8), seed=1)
    a[:, 0] = a[:, 1] + gap * a[:, 0]
    some, many = (traffic(emulator, cupy, a, np.tile(b, n), method=method) for n in (20, 400))
    assert many[0] <= some[0]
    assert many[1] <= some[1]


def mixed_stack(count, rows, columns, gaps):
    a, b = gaussian((len(gaps), rows, columns)), gaussian((len(gaps), rows), seed=1)
    a[:, :, 0] = a[:, :, 1] + np.array(gaps)[:, None] * a[:, :, 0]
    return np.tile(a, (count, 1, 1)), np.tile(b, (count, 1))


def stack_job(method, rows, columns):
    gaps = [1.0, 1e-4, 1e-9] + [0.0] * (method != "qr")
    return lambda n: (gpulsq.solve, mixed_stack(n, rows, columns, gaps), {"method": method})


def gaps_job(n):
    b = gaussian((24, 5), seed=1)
    b[::2, 1] = b[5:, 2] = b[2:, 3] = b[:, 4] = np.nan
    return gpulsq.solve, (gaussian((24, 4)), np.tile(b, n)), {"missing": "drop"}


def groups_job(n):
    a, b = mixed_stack(n, 20, 3, [1.0, 1e-4, 1e-9, 0.0])
    sizes = np.tile([20, 20, 20, 1, 19], n)
    labels = np.arange(len(sizes)).repeat(sizes)
    return gpulsq.solve_groups, (a.reshape(-1, 3), b.ravel(), labels), {}


def windows_job(n):
    a, b = mixed_stack(n, 20, 3, [1.0, 1e-4, 1e-9, 0.0])
    return gpulsq.solve_rolling, (a.reshape(-1, 3), b.ravel()), {"window": 10}


JOBS = {
    f"{method} {rows} x {columns}": stack_job(method, rows, columns)
    for method in ("auto", "qr", "svd")
    for rows, columns in ((20, 3), (50, 34))  # CuPy batches its SVD up to 32 x 32
} | {"gaps": gaps_job, "groups": groups_job, "windows": windows_job}


@pytest.mark.parametrize("job", JOBS)
def test_waits_and_launches_do_not_grow_with_the_members(emulator, cupy, job):
    costs = []
    for n in (5, 40):
        function, arrays, options = JOBS[job](n)
        arrays = [cupy.asarray(array) for array in arrays]
        start_counting(emulator, cupy)
        function(*arrays, **options)
        assert emulator.downloaded_bytes <= 512 * emulator.downloads, "more than counts came back"
        # CuPy's scans take a few more kernels once they span several blocks.
        launches = sum(not re.search("scan|bsum|nonzero", each.name) for each in emulator.history)
        costs.append((emulator.all_waits, emulator.transfers, launches))
    assert np.all(np.less_equal(costs[1], costs[0])), costs


def test_a_shared_operand_is_not_copied_for_every_member(emulator, cupy):
    shared, own = cupy.broadcast_to(cupy.ones((1, 200, 8)), (50, 200, 8)), cupy.ones((50, 200, 1))
    for operands in ((shared, own), (own, shared)):
        emulator.reset_counters()
        assert (devices.cuda_backend(0).inner(*operands) == 200).all()
        assert emulator.peak_memory < shared.nbytes / 2
