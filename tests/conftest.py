"""Fixtures that run one test on NumPy, on its kernels, on the CuPy stand-in and on a card."""

import functools
import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from gpulsq.backend import cpu, devices
from tests import standin as cupy_standin

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


@dataclass(frozen=True)
class Device:
    name: str  # "numpy", "standin" or "cupy"
    xp: Any

    def put(self, host):
        """`host` on this device, read-only wherever that can be enforced."""
        if self.name == "numpy":
            view = np.asanyarray(host).view()
            view.flags.writeable = False
            return view
        array = self.xp.asarray(host)
        if self.name == "standin":
            array.flags.writeable = False
        return array

    def get(self, array):
        """A result as a NumPy array, having checked that it came back on this device."""
        if self.name == "numpy":
            assert isinstance(array, np.ndarray | np.generic), f"{type(array)} is not NumPy's"
            return np.asarray(array)
        assert isinstance(array, self.xp.ndarray), f"{type(array)} is not on the device"
        return array.get()


def _forget_cuda():
    devices.cuda_unavailable_reason.cache_clear()
    devices.cuda_backend.cache_clear()


@functools.cache
def _why_no_card():
    return devices.cuda_unavailable_reason()


@pytest.fixture(autouse=True)
def _host_input_stays_on_the_cpu(monkeypatch):
    """Even beside a card. Device arrays, and calls that pass `device=`, are not affected."""
    monkeypatch.setenv("GPULSQ_DEVICE", "cpu")


@pytest.fixture
def standin(monkeypatch):
    """Makes `import cupy` give the stand-in. Yields its counters and settings: see `Machine`."""
    _forget_cuda()
    yield cupy_standin.install(monkeypatch)
    _forget_cuda()


@pytest.fixture(params=["numpy", "compiled", "standin", "cupy"])
def device(request, monkeypatch):
    if request.param == "numpy":  # the array code alone, which is also what a card runs
        monkeypatch.setattr(cpu, "KERNEL_WORK", float("inf"))
    monkeypatch.setattr(cpu, "COMPILING_WORK", 1)
    if request.param in ("numpy", "compiled"):
        return Device("numpy", np)
    if request.param == "standin":
        request.getfixturevalue("standin")
    elif reason := _why_no_card():
        pytest.skip(f"needs a GPU: {reason}")
    return Device(request.param, importlib.import_module("cupy"))
