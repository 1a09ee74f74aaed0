"""Fixtures that run one test on NumPy, on its kernels, and on a card or the emulator."""

import functools
import importlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from gpulsq.backend import cpu, devices
from gpulsq.backend.kernels.gpu import startup
from tests import emulator as emulation

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

WHY_NO_EMULATOR = "there is a real card" if emulation.has_card() else emulation.unavailable_reason()
if not WHY_NO_EMULATOR:
    # Now, because collecting tests can import CuPy. Only tests that ask for it find a driver.
    emulation.install().driver_version = 0


@dataclass(frozen=True)
class Device:
    name: str  # "numpy" or "cuda"
    xp: Any
    emulator: emulation.Machine | None = None  # None for NumPy and for a real card

    def put(self, host):
        """`host` on this device, read-only wherever that can be enforced."""
        if self.name == "numpy":
            view = np.asanyarray(host).view()
            view.flags.writeable = False
            return view
        array = self.xp.asarray(host)
        if self.emulator:
            self.emulator.protect(array)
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
def emulator(monkeypatch):
    """Two fresh emulated cards under CuPy. Yields their counters and settings: see `Machine`."""
    if WHY_NO_EMULATOR:
        pytest.skip(f"runs only on the emulator: {WHY_NO_EMULATOR}")
    machine = emulation.install()
    machine.reset()
    # Each test has a new card. Its self-test would be slow, and would show in the counters.
    monkeypatch.setattr(startup, "require_right", lambda xp, launcher: None)
    _forget_cuda()
    yield machine
    machine.reset()
    machine.driver_version = 0
    _forget_cuda()


@pytest.fixture
def cuda(request):
    """The `Device` of a real card if there is one, and otherwise of an emulated one."""
    if emulation.has_card():
        if reason := _why_no_card():
            pytest.skip(f"needs a GPU: {reason}")
        return Device("cuda", importlib.import_module("cupy"))
    if WHY_NO_EMULATOR:
        pytest.skip(f"needs a GPU or the emulator: {WHY_NO_EMULATOR}")
    return Device("cuda", importlib.import_module("cupy"), request.getfixturevalue("emulator"))


@pytest.fixture(params=["numpy", "compiled", "cuda"])
def device(request, monkeypatch):
    if request.param == "numpy":  # the array code alone
        monkeypatch.setattr(cpu, "KERNEL_WORK", float("inf"))
    monkeypatch.setattr(cpu, "COMPILING_WORK", 1)
    return request.getfixturevalue("cuda") if request.param == "cuda" else Device("numpy", np)
