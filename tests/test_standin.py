"""The stand-in offers nothing that CuPy lacks, and catches the mistakes it is there to catch."""

import importlib
import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.standin import MODULES, RaceError, StandInError, names


@pytest.fixture
def cupy(standin):
    return importlib.import_module("cupy")


@pytest.fixture
def x(standin, cupy):
    x = cupy.asarray([[4.0, 1.0], [1.0, 3.0]])
    standin.reset_counters()
    return x


def test_names_and_keywords_are_the_real_cupys():
    if importlib.util.find_spec("cupy") is None:
        pytest.skip("CuPy is not installed; its wheel can be inspected without a card")
    command = [sys.executable, "-m", "tests.standin.audit"]
    audit = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert (audit.returncode, audit.stdout) == (0, ""), audit.stdout + audit.stderr


def test_it_lacks_what_cupy_lacks(cupy, x):
    for lacking in names.LACKING:
        path, _, name = lacking.rpartition(".")
        assert not hasattr(MODULES[path], name)
    for call in (
        lambda: x.max(initial=0),
        lambda: cupy.sum(x, where=x > 0),
        lambda: cupy.add(x, x, where=x > 0),
        lambda: cupy.zeros(2, device="cpu"),
        lambda: cupy.linalg.cholesky(x, upper=True),
    ):
        with pytest.raises(TypeError, match="keyword"):
            call()


def test_arrays_do_not_mix_with_the_host(cupy, x):
    host = np.eye(2)
    assert not isinstance(x, np.ndarray)
    for call in (
        lambda: np.asarray(x),
        lambda: np.isfinite(x),
        lambda: x + host,
        lambda: host + x,
        lambda: x @ host,
        lambda: x * [1, 2],
        lambda: x.__setitem__(0, host[0]),
        lambda: cupy.sum([1.0]),
        lambda: cupy.concatenate([x, host]),
        lambda: cupy.where(x > 0, x, host),
        lambda: range(x.argmax()),
    ):
        with pytest.raises(TypeError):
            call()


def test_scalars_are_0d_arrays_and_cost_no_wait(standin, cupy, x):
    for value in (x.sum(), x[0, 1], np.float64(2) * cupy.max(x), (x > 0).any()):
        assert isinstance(value, cupy.ndarray)
        assert value.shape == ()
    assert (standin.waits, standin.transfers) == (0, 0)


WAITS = {
    "bool": lambda xp, x: bool(x[0, 0]),
    "int": lambda xp, x: int(x[0, 0]),
    "float": lambda xp, x: float(x[0, 0]),
    "item": lambda xp, x: x.sum().item(),
    "get": lambda xp, x: x.get(),
    "mask read": lambda xp, x: x[x > 1],
    "mask write": lambda xp, x: x.__setitem__((slice(None), x[0] > 1), 0),
    "nonzero": lambda xp, x: x.nonzero(),
    "where": lambda xp, x: xp.where(x > 1),
    "unique": lambda xp, x: xp.unique(x),
    "repeat": lambda xp, x: xp.repeat(x[0], xp.arange(2)),
    "bincount": lambda xp, x: xp.bincount(xp.arange(2)),
}


@pytest.mark.parametrize("operation", WAITS)
def test_waits_are_counted(standin, cupy, x, operation):
    WAITS[operation](cupy, x)
    assert standin.waits == 1


def test_transfers_are_counted(standin, cupy, x):
    x[np.array([1, 0])].get()
    assert (standin.uploads, standin.downloads, standin.downloaded_bytes) == (1, 1, 32)


def test_views_write_through_and_new_memory_is_not_zero(cupy, x):
    x.diagonal()[...] = 0
    cupy.add(x[0], 1, out=x[0])
    assert_array_equal(x.get(), [[1, 2], [1, 0]])
    assert np.isnan(cupy.empty(3).get()).all()


def test_a_failed_cholesky_is_finite_garbage(cupy, x):
    lower = cupy.linalg.cholesky(cupy.stack([x, -x])).get()
    assert np.isfinite(lower).all()
    assert_array_equal(lower[0], np.linalg.cholesky(x.get()))


def test_calls_that_cupy_would_loop_over_or_get_wrong_are_errors(cupy):
    for call in (
        lambda: cupy.linalg.qr(cupy.ones((2, 3, 3))),
        lambda: cupy.linalg.svd(cupy.ones((2, 33, 3))),
        lambda: cupy.linalg.eigh(cupy.ones((65_536, 1, 1))),
        lambda: cupy.cublas.syrk("T", cupy.ones((8, 4))[::2, :3]),
        lambda: cupy.asarray(np.ma.ones(2)),
    ):
        with pytest.raises(StandInError):
            call()


def test_devices_do_not_mix(cupy, x):
    with cupy.cuda.Device(1), pytest.raises(ValueError, match="device 0"):
        cupy.ones(2) + x


def test_memory_runs_out_and_comes_back(standin, cupy):
    standin.set_memory(free=1000)
    held = cupy.zeros(100)[:1]
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.zeros(100)
    del held
    cupy.zeros(100)


def test_reading_before_a_copy_is_ordered_is_caught(cupy):
    copies = cupy.cuda.Stream(non_blocking=True)
    with copies:
        buffer = cupy.empty(2)
    buffer.set(np.ones(2), stream=copies)
    with pytest.raises(RaceError):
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
    pinned, buffer = importlib.import_module("cupyx").empty_pinned(2), cupy.empty(2)
    buffer.set(pinned)
    cupy.cuda.get_current_stream().record().synchronize()
    pinned[:] = 1
    buffer.set(pinned)
    pinned[:] = 2
    with pytest.raises(RaceError):
        buffer.get()
