"""The emulator's libraries, memory, streams and counters, as CuPy's array code meets them."""

import importlib
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.emulator import (
    AddressError,
    LibraryError,
    RaceError,
    ReadOnlyError,
    UninitialisedError,
)


@pytest.fixture
def cupy(emulator):
    return importlib.import_module("cupy")


@pytest.fixture
def x(emulator, cupy):
    x = cupy.asarray([[4.0, 1.0], [1.0, 3.0]])
    emulator.reset_counters()
    return x


WAITS = {
    "bool": lambda xp, x: bool(x[0, 0]),
    "item": lambda xp, x: x.sum().item(),
    "get": lambda xp, x: x.get(),
    "mask": lambda xp, x: x[x > 1],
    "nonzero": lambda xp, x: x.nonzero(),
    "sort": lambda xp, x: xp.sort(x),
}


@pytest.mark.parametrize("operation", WAITS)
def test_waits_are_counted(emulator, cupy, x, operation):
    WAITS[operation](cupy, x)
    assert emulator.waits == emulator.all_waits == 1


def test_other_waits_are_counted_apart(emulator, cupy, x):
    stream = cupy.cuda.get_current_stream()
    for wait in (stream.synchronize, cupy.cuda.Device().synchronize):
        x += 1
        wait()
    stream.record().synchronize()
    assert (emulator.waits, emulator.synchronizations, emulator.event_waits) == (0, 2, 1)


def test_transfers_are_counted(emulator, x):
    x[np.array([1, 0])].get()
    assert (emulator.uploads, emulator.downloads, emulator.downloaded_bytes) == (1, 1, 32)


def test_launches_and_traffic_of_copies_and_library_calls(emulator, cupy):
    a = cupy.zeros((100, 4))
    a.T @ a, cupy.copyto(cupy.empty_like(a), a)
    assert [launch.traffic for launch in emulator.history] == [3200, 3200 + 128, 6400]
    assert emulator.calls == {"memset": 1, "memcpy": 1, "gemmEx": 1}


@pytest.mark.parametrize("bad", [-1.0, np.nan])
def test_a_failed_cholesky_is_finite_garbage(cupy, x, bad):
    lower = cupy.linalg.cholesky(cupy.stack([x, bad * x])).get()
    assert np.isfinite(lower).all()
    assert (lower[1].diagonal() > 0).all()
    assert_allclose(lower[0], np.linalg.cholesky(x.get()))
    with importlib.import_module("cupyx").errstate(linalg="raise"):
        cupy.linalg.cholesky(x)
        with pytest.raises(np.linalg.LinAlgError):
            cupy.linalg.cholesky(bad * x)


def test_calls_that_cupy_would_loop_over_or_get_wrong_are_errors(cupy):
    for call in (
        lambda: cupy.linalg.qr(cupy.ones((2, 3, 3))),
        lambda: cupy.linalg.svd(cupy.ones((2, 33, 3))),
        lambda: cupy.linalg.eigh(cupy.ones((65_536, 1, 1))),
        lambda: cupy.linalg.svd(cupy.full((3, 3), np.nan)),
    ):
        with pytest.raises(LibraryError):
            call()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex128])
@pytest.mark.parametrize("shape", [(5, 7), (3, 5, 7)])
def test_chained_products_are_products(emulator, cupy, shape, dtype):
    emulator.chain_sums = True
    real, imaginary = np.random.default_rng(0).integers(-9, 9, (2, *shape))
    a = (real + 1j * imaginary if dtype is np.complex128 else real).astype(dtype)
    b = a.mT[..., :4] + 1
    assert_array_equal((cupy.asarray(a) @ cupy.asarray(b)).get(), a @ b, strict=True)


def test_a_chained_product_rounds_once_for_each_term(emulator, cupy):
    emulator.chain_sums = True
    a, total = np.random.default_rng(0).uniform(size=(3000, 2)), 0.0
    for left, right in a.tolist():
        total = float(Fraction(left) * Fraction(right) + Fraction(total))
    a = cupy.asarray(a)
    assert (a.T @ a)[0, 1] == total
    assert importlib.import_module("cupy.cublas").syrk("T", a)[0, 1] == total


def test_libraries_and_copies_check_memory_too(emulator, cupy, x):
    for use in (lambda a: a @ x, lambda a: a.get(), lambda a: a + 1, cupy.sort):
        with pytest.raises(UninitialisedError):
            use(cupy.empty((2, 2)))
    with pytest.raises(AddressError, match="gemmEx: out of bounds"):
        x @ cupy.ndarray((2, 3), memptr=x.data)
    with pytest.raises(AddressError, match="overlap"):
        x.ravel()[1:].data.copy_from_device(x.data, 24)
    emulator.protect(x)
    for write in (lambda: x.fill(0), lambda: x.set(np.eye(2)), x.sort, lambda: x[0].fill(1)):
        with pytest.raises(ReadOnlyError):
            write()


def test_a_scatter_that_names_an_entry_twice(cupy, x):
    x[cupy.zeros(2, int)] = 1.0
    with pytest.raises(RaceError, match="either may win"):
        x[cupy.zeros(2, int)] = x + 1


def test_cards_do_not_mix(cupy, x):
    with cupy.cuda.Device(1):
        with pytest.raises(ValueError, match="device"):
            cupy.ones(2) + x
        with pytest.raises(AddressError, match="runs on card 1, but uses memory of card 0"):
            cupy.RawKernel('extern "C" __global__ void k(int *x) { *x = 0; }', "k")(
                (1,), (1,), (x,)
            )


def test_memory_runs_out_and_comes_back(emulator, cupy):
    emulator.set_memory(free=1000)
    held = cupy.zeros(100)[:1]
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.zeros(100)
    del held
    cupy.zeros(100)
    assert emulator.peak_memory == 800


def test_reading_before_a_copy_is_ordered_is_caught(cupy):
    copies = cupy.cuda.Stream(non_blocking=True)
    with copies:
        buffer = cupy.empty(2)
    buffer.set(np.ones(2), stream=copies)
    with pytest.raises(RaceError, match="cupy_sum reads"):
        buffer.sum()
    cupy.cuda.get_current_stream().wait_event(copies.record())
    buffer.sum()
    with pytest.raises(RaceError):  # and so is overwriting it before that sum has run
        buffer.set(np.ones(2), stream=copies)


def test_memory_from_the_pool_may_still_be_in_use(cupy):
    copies = cupy.cuda.Stream(non_blocking=True)
    with copies:
        buffer = cupy.ones(2)
    cupy.cuda.get_current_stream().wait_event(copies.record())
    buffer.sum()
    del buffer
    with copies, pytest.raises(RaceError):
        cupy.ones(2)


def test_refilling_a_pinned_buffer_too_early_is_caught(cupy):
    pinned, buffer = importlib.import_module("cupyx").zeros_pinned(2), cupy.empty(2)
    stream = cupy.cuda.get_current_stream()
    buffer.set(pinned, stream)
    stream.record().synchronize()
    pinned[:] = 1
    buffer.set(pinned, stream)
    pinned[:] = 2
    with pytest.raises(RaceError, match="pinned"):
        buffer.get()


def test_a_download_to_pinned_memory_arrives_only_at_the_wait(cupy, x):
    pinned = importlib.import_module("cupyx").zeros_pinned((2, 2))
    x.get(out=pinned, blocking=False)
    assert np.isnan(pinned).all()
    cupy.cuda.get_current_stream().synchronize()
    assert_array_equal(pinned, [[4, 1], [1, 3]])


def test_a_process_ends_cleanly_with_cupys_objects_alive(emulator):
    code = (
        "from tests import emulator; emulator.install()\n"
        "import builtins, cupy, cupyx, sys\n"
        "x = cupy.ones((2, 2))\n"
        "builtins.kept = [x @ x, cupy.cuda.Stream(), cupy.cuda.Event(), cupyx.empty_pinned(9)]\n"
        "builtins.kept.append(builtins.kept)\n"
        "print(x.sum()); sys.exit(3)"
    )
    root = Path(__file__).parents[1]
    ended = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (3, "4.0\n", "")
