"""Which device a call runs on, and how arrays enter and leave it."""

import functools
import importlib
import os
import re
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from gpulsq.backend.cpu import CPU
from gpulsq.backend.protocol import Array, Backend
from gpulsq.backend.threads import usable_cores
from gpulsq.errors import DeviceError, InputTypeError

if TYPE_CHECKING:
    from gpulsq.backend.cuda import CudaBackend

# Whether host input repays its transfer. Operations are counted as in a general product, 2 n d².
# The choice ignores whether CuPy is loaded already, so that the same call gives the same bits.
# The kernels' best rate in docs/benchmarks.md, on 200,000 x 200. Narrow problems run at a lower
# one, being bound by memory, but reading them is then faster still than any upload.
CORE_FLOPS_PER_SECOND = 1.6e11
# The rest are cautious guesses, which the GPU report can check.
UPLOAD_BYTES_PER_SECOND = 5e9
MULTIPROCESSOR_FLOAT32_FLOPS_PER_SECOND = 1.5e11  # 64 lanes at 1.2 GHz, which few cards are below
START_SECONDS = 2.0  # a first call must load CuPy and its kernels
LEAST_SPEEDUP = 2.0

DLPACK_HOST = (1, 3)  # ordinary and pinned memory
DLPACK_CUDA = (2, 13)  # device and managed memory

INSTALL = "Install gpulsq with the extra [cuda13], or [cuda12] for a driver older than 580."


def as_array(value: Any) -> Array:
    """`value` as a NumPy (possibly masked) or CuPy array, without a copy where it is one."""
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())  # NumPy imports it lazily
    if type(value) is np.ndarray or isinstance(value, masked) or _is_cupy(value):
        return value
    if isinstance(value, np.ndarray | list | tuple):
        return np.asarray(value)
    if hasattr(value, "__dlpack_device__"):
        return _from_tensor(value)
    if hasattr(value, "__cuda_array_interface__"):
        return _require_cupy("An input is on a GPU").asarray(value)
    return np.asarray(value)


def wants_default_device(device: str | None) -> bool:
    """Whether a small job on NumPy input may go straight to the CPU."""
    if device is None:
        return (os.environ.get("GPULSQ_DEVICE") or "cpu") == "cpu"
    return device == "cpu"


def choose_backend(arrays: Mapping[str, Array], device: str | None, flops: float) -> Backend:
    """The back end for a job of about `flops` on `arrays`, which are keyed by argument name.

    `device` overrides everything. GPULSQ_DEVICE decides for host input alone: a setting of the
    whole process must not pull device arrays off their card.
    """
    home = _common_index(arrays)
    if device is not None:
        return _requested(device, "device", home)
    if home is not None:
        return cuda_backend(home)
    if device := os.environ.get("GPULSQ_DEVICE"):
        return _requested(device, "GPULSQ_DEVICE", None)
    return _requested("cuda", "device", None) if _repays_transfer(arrays, flops) else CPU


def deliver(result: Array, backend: Backend, like: Array) -> Array:
    """`result`, computed on `backend`, on the device where the input `like` lives."""
    if not _is_cupy(like):
        return result if backend is CPU else backend.to_host(result)
    home = cuda_backend(like.device.id)
    if home is backend and _is_cupy(result):
        return result
    with home.session():
        return home.fetch(result)


def backend_of(array: Array) -> Backend:
    """The back end of the device where `array` lives."""
    return cuda_backend(array.device.id) if _is_cupy(array) else CPU


def default_device() -> str:
    """Where NumPy input goes if that repays the transfer: "cpu", or "cuda:0 (the card's name)"."""
    device = os.environ.get("GPULSQ_DEVICE") or ("cpu" if cuda_unavailable_reason() else "cuda")
    backend = _requested(device, "GPULSQ_DEVICE", None)
    if backend is CPU:
        return "cpu"
    return f"{backend.name} ({cuda_backend(int(backend.name.partition(':')[2])).card})"


@functools.cache
def cuda_unavailable_reason() -> str | None:
    """Why no GPU can be used, with the remedy, or None if one can. Imports CuPy."""
    try:
        cupy = importlib.import_module("cupy")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            return f"CuPy is not installed. {INSTALL}"
        return f"CuPy is installed but fails to import ({_summary(error)}). {INSTALL}"
    runtime = cupy.cuda.runtime
    try:
        if runtime.driverGetVersion() == 0:
            return "no NVIDIA driver was found. Install one; give a container --gpus all."
        if runtime.getDeviceCount() == 0:
            raise RuntimeError("cudaErrorNoDevice")
    except RuntimeError as error:
        if "InsufficientDriver" in str(error):
            return f"the NVIDIA driver is too old for this CuPy. {INSTALL}"
        return f"the driver offers no GPU ({_summary(error)}). Check CUDA_VISIBLE_DEVICES."
    try:
        # CuPy loads these on first use, and its own `is_available` does not look for them.
        for library in ("cupy.cublas", "cupyx.cusolver", "cupyx.scipy.linalg"):
            importlib.import_module(library)
        cupy.cuda.nvrtc.getVersion()
    except Exception as error:
        return f"CuPy cannot load the CUDA libraries ({_summary(error)}). {INSTALL}"
    return None


@functools.cache
def cuda_backend(index: int) -> "CudaBackend":
    """The one back end of a card."""
    count = _require_cupy(f"cuda:{index} is needed").cuda.runtime.getDeviceCount()
    if index >= count:
        offered = ", ".join(f"cuda:{i}" for i in range(count))
        raise DeviceError(f"There is no cuda:{index}. This process can see {offered}.")
    from gpulsq.backend.cuda import CudaBackend

    return CudaBackend(index)


def _is_cupy(value: Any) -> bool:
    # There is no CuPy array until somebody has imported CuPy.
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def _summary(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip(" =")]
    return lines[0] if lines else type(error).__name__


def _require_cupy(need: str) -> Any:
    if reason := cuda_unavailable_reason():
        raise DeviceError(f"{need}, but CUDA is not available: {reason}")
    return sys.modules["cupy"]


def _from_tensor(tensor: Any) -> Array:
    """Another library's array, sharing its memory."""
    if getattr(tensor, "requires_grad", False):
        raise InputTypeError("gpulsq does not compute gradients. Pass tensor.detach().")
    if hasattr(tensor, "resolve_conj"):  # PyTorch's lazy signs do not survive an export
        tensor = tensor.resolve_conj().resolve_neg()
    try:
        kind, index = tensor.__dlpack_device__()
    except TypeError:  # an Arrow array that DLPack cannot describe
        return np.asarray(tensor)
    except (BufferError, ValueError) as error:
        raise InputTypeError(f"An input does not lie on one CPU or GPU: {error}") from error
    if kind in DLPACK_HOST:
        return np.asarray(tensor) if hasattr(tensor, "__array__") else np.from_dlpack(tensor)
    if kind not in DLPACK_CUDA:
        raise DeviceError(
            f"An input is on {getattr(tensor, 'device', f'DLPack device type {kind}')}, which is "
            "neither the CPU nor a CUDA device. Move it to one."
        )
    cupy = _require_cupy("An input is on a GPU")
    # The producer orders its work before the current stream, which belongs to the current device.
    with cupy.cuda.Device(index):
        return cupy.from_dlpack(tensor)


def _common_index(arrays: Mapping[str, Array]) -> int | None:
    """The card that holds all the arrays, or None for the host."""
    places = {name: x.device.id if _is_cupy(x) else None for name, x in arrays.items()}
    if len(set(places.values())) > 1:
        listed = (
            f"{name} is on {'cpu' if i is None else f'cuda:{i}'}" for name, i in places.items()
        )
        raise DeviceError(
            f"The inputs are on different devices: {', '.join(listed)}. Move them to one, with "
            "cupy.asarray or cupy.asnumpy."
        )
    return next(iter(places.values()), None)


def _requested(device: Any, setting: str, home: int | None) -> Backend:
    match = isinstance(device, str) and re.fullmatch(r"cpu|cuda(?::([0-9]+))?", device)
    if not match:
        raise DeviceError(f"{setting}={device!r} is not a device. Use 'cpu', 'cuda' or 'cuda:N'.")
    if device == "cpu":
        return CPU
    cupy = _require_cupy(f"{setting}={device!r} asks for a GPU")
    if match[1] is not None:
        return cuda_backend(int(match[1]))
    return cuda_backend(cupy.cuda.runtime.getDevice() if home is None else home)


def _repays_transfer(arrays: Mapping[str, Array], flops: float) -> bool:
    """Whether there is a card, and the job would end sooner there. Few jobs need CuPy to tell."""
    if flops < START_SECONDS * CORE_FLOPS_PER_SECOND:
        return False
    on_cpu = flops / (CORE_FLOPS_PER_SECOND * usable_cores())
    upload = sum(array.nbytes for array in arrays.values()) / UPLOAD_BYTES_PER_SECOND
    allowed = (on_cpu - START_SECONDS) / LEAST_SPEEDUP - upload
    if allowed <= 0 or cuda_unavailable_reason():
        return False
    return flops / _float64_flops_per_second() <= allowed


def _float64_flops_per_second() -> float:
    """Of the current card. On a workstation's, that is 1/32 or 1/64 of the float32 rate."""
    runtime = sys.modules["cupy"].cuda.runtime
    multiprocessors, slowdown = (
        runtime.deviceGetAttribute(attribute, runtime.getDevice())
        for attribute in (
            runtime.cudaDevAttrMultiProcessorCount,
            runtime.cudaDevAttrSingleToDoublePrecisionPerfRatio,
        )
    )
    return multiprocessors * MULTIPROCESSOR_FLOAT32_FLOPS_PER_SECOND / max(1, slowdown)
