"""Which device a call runs on, and how arrays enter and leave it."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpulsq.backend.cpu import CPU
from gpulsq.backend.protocol import Array, Backend
from gpulsq.errors import DeviceError


def as_array(value: Any) -> Array:
    """`value` as a NumPy (possibly masked) or CuPy array, without a copy where it is one."""
    return value if isinstance(value, np.ma.MaskedArray) else np.asarray(value)


def wants_default_device(device: str | None) -> bool:
    """Whether a small job on NumPy input may go straight to the CPU."""
    return (device or os.environ.get("GPULSQ_DEVICE") or "cpu") == "cpu"


def choose_backend(arrays: Mapping[str, Array], device: str | None, flops: float) -> Backend:
    """The back end for a job of about `flops` on `arrays`, which are keyed by argument name."""
    if not wants_default_device(device):
        raise DeviceError("CUDA is not available")
    return CPU


def deliver(result: Array, backend: Backend, like: Array) -> Array:
    """`result`, computed on `backend`, on the device where the input `like` lives."""
    return result
