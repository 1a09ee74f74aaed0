"""A strict stand-in for CuPy, so that the CUDA back end's own code runs without a card.

Passing on it shows that the code is consistent with what is known of CuPy. It is no GPU result.
"""

import contextlib
import sys
from types import ModuleType

import numpy as np
import scipy.special

from tests.standin import array as arrays
from tests.standin import blas, kernels, linalg, names
from tests.standin import machine as model
from tests.standin.array import ndarray
from tests.standin.machine import Machine, RaceError, StandInError, machine

__all__ = ["MODULES", "Machine", "RaceError", "StandInError", "install", "ndarray"]


def _poisoned(allocate):
    def empty(*args, **kwargs):
        result = allocate(*args, **kwargs)
        result[...] = np.nan if result.dtype.kind in "fc" else 113
        return result

    return empty


def array(obj, dtype=None, copy=True, order="K"):
    if isinstance(obj, ndarray):
        if obj.device.id == machine.device:
            return obj.astype(dtype or obj.dtype, order=order, copy=bool(copy))
        machine.launch("peer copy", [obj._memory], peer=True)
        return arrays.run("array", lambda: np.array(obj._data, dtype, order=order), ())
    if isinstance(obj, np.ma.MaskedArray):
        raise StandInError("CuPy would drop the mask")
    if isinstance(obj, list | tuple) and obj and isinstance(obj[0], ndarray):
        return arrays.run("array", np.array, (obj, dtype))
    host = np.array(obj, dtype, order=order)
    return arrays.upload(host.astype(host.dtype.newbyteorder("="), copy=False))


def asarray(a, dtype=None, order=None):
    return array(a, dtype, copy=None, order=order or "K")


def asnumpy(a, stream=None, order="C", out=None):
    return a.get(stream, order, out) if isinstance(a, ndarray) else np.asarray(a, order=order)


def from_dlpack(array):
    if array.__dlpack_device__() != (arrays.DLPACK_CUDA, machine.device):
        raise StandInError("only the current device's stream is ordered after the producer")
    source = array.__dlpack__(stream=1)
    return ndarray(source._data.view(), source._memory)


def einsum(subscripts, *operands, **kwargs):
    arrays.check_keywords("einsum", kwargs, {"dtype", "optimize"})
    return arrays.run("einsum", np.einsum, (subscripts, *operands), kwargs)


def _inspector(function):
    return lambda *args: function(*(a._data if isinstance(a, ndarray) else a for a in args))


def empty_pinned(shape, dtype=float):
    memory = model.Pinned(int(np.prod(shape)) * np.dtype(dtype).itemsize)
    return np.ndarray(shape, dtype, buffer=memory)


@contextlib.contextmanager
def errstate(*, linalg=None):
    outer, machine.linalg_errors = machine.linalg_errors, linalg or machine.linalg_errors
    try:
        yield
    finally:
        machine.linalg_errors = outer


def getDeviceCount():
    if not machine.driver_version:
        raise model.CUDARuntimeError("cudaErrorInsufficientDriver: driver version is insufficient")
    if not machine.device_count:
        raise model.CUDARuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
    return machine.device_count


def _build():
    changed = {
        "empty": _poisoned(np.empty),
        "empty_like": _poisoned(np.empty_like),
        "diagonal": arrays.diagonal,
    }
    top = {name: getattr(np, name) for name in names.SHARED}
    top |= {name: arrays.ufunc(getattr(np, name)) for name in names.UFUNCS}
    top |= {name: _inspector(getattr(np, name)) for name in names.INSPECTORS}
    for name, keywords in (names.CONSTRUCTORS | names.FUNCTIONS).items():
        function = changed.get(name) or getattr(np, name)
        top[name] = arrays.wrap_function(name, function, keywords, name in names.FUNCTIONS)

    def named(*members):
        return {member.__name__: member for member in members}

    contents = {
        "cupy": top
        | named(ndarray, array, asarray, asnumpy, from_dlpack, einsum)
        | {"get_default_memory_pool": lambda: model.MemoryPool(), "fuse": lambda f: f},
        "cupy.linalg": named(linalg.cholesky, linalg.qr, linalg.svd, linalg.norm)
        | named(linalg.eigh, linalg.eigvalsh),
        "cupy.cublas": named(linalg.syrk),
        "cupy.cuda": named(model.Device, model.Stream, model.Event, model.MemoryPool)
        | named(kernels.Module)
        | {"get_current_stream": lambda: machine.stream},
        "cupy.cuda.device": {"get_cublas_handle": lambda: 0},
        "cupy.cuda.memory": named(model.OutOfMemoryError),
        "cupy.cuda.nvrtc": {"getVersion": lambda: (13, 0)},
        "cupy.cuda.runtime": named(model.CUDARuntimeError, getDeviceCount)
        | {
            "CUDA_R_64F": 1,
            "CUDA_C_64F": 5,
            "getDevice": lambda: machine.device,
            "driverGetVersion": lambda: machine.driver_version,
            "getDeviceProperties": lambda device: {"name": b"Stand-in"},
        },
        "cupy_backends": {},
        "cupy_backends.cuda": {},
        "cupy_backends.cuda.libs": {},
        "cupy_backends.cuda.libs.cublas": named(blas.gemmStridedBatchedEx) | blas.CONSTANTS,
        "cupyx": named(empty_pinned, errstate),
        "cupyx.cusolver": {},
        "cupyx.scipy": {},
        "cupyx.scipy.linalg": named(linalg.solve_triangular),
        "cupyx.scipy.special": {n: arrays.ufunc(getattr(scipy.special, n)) for n in names.SPECIAL},
    }
    modules = {}
    for path, members in contents.items():
        module = modules[path] = ModuleType(path)
        vars(module).update(members, __path__=[])
        parent, _, name = path.rpartition(".")
        if parent:
            setattr(modules[parent], name, module)
    return modules


MODULES = _build()


def install(monkeypatch) -> Machine:
    """Puts a fresh stand-in in CuPy's place until `monkeypatch` is undone."""
    machine.reset()
    for path, module in MODULES.items():
        monkeypatch.setitem(sys.modules, path, module)
    return machine
