"""Offers CuPy the emulated cuBLAS, cuSOLVER and Thrust under the names that it imports."""

import functools
import math
import sys
from collections.abc import Callable
from types import ModuleType

import numpy as np

from tests.emulator import cublas, cusolver
from tests.emulator.errors import LibraryError
from tests.emulator.library_call import Call, run
from tests.emulator.machine import Machine

PREFIXES = {"s": np.float32, "d": np.float64, "c": np.complex64, "z": np.complex128}
DATA_TYPES = {0: np.float32, 1: np.float64, 4: np.complex64, 5: np.complex128}  # `cudaDataType`
WORKSPACE_SIZE = 64

CUBLAS_CONSTANTS = {
    "COMPUTE_32F": 68,
    "COMPUTE_32F_PEDANTIC": 69,
    "COMPUTE_64F": 70,
    "COMPUTE_64F_PEDANTIC": 71,
    "COMPUTE_32F_FAST_TF32": 77,
    "DEFAULT_MATH": 0,
    "TENSOR_OP_MATH": 1,
    "DIAG_NON_UNIT": 0,
    "DIAG_UNIT": 1,
    "FILL_MODE_LOWER": cublas.FILL_MODE_LOWER,
    "FILL_MODE_UPPER": cublas.FILL_MODE_UPPER,
    "GEMM_DEFAULT": -1,
    "GEMM_DEFAULT_TENSOR_OP": 99,
    "OP_N": cublas.OP_N,
    "OP_T": cublas.OP_T,
    "OP_C": cublas.OP_C,
    "POINTER_MODE_HOST": 0,
    "POINTER_MODE_DEVICE": 1,
    "SIDE_LEFT": 0,
    "SIDE_RIGHT": 1,
}
CUBLAS_ROUTINES = {
    "gemm": cublas.gemm,
    "gemmBatched": cublas.gemm_batched,
    "syrk": cublas.syrk,
    "trsm": cublas.trsm,
    "trsmBatched": cublas.trsm_batched,
}
CUSOLVER_ROUTINES = {
    "potrf": cusolver.potrf,
    "potrfBatched": cusolver.potrf_batched,
    "geqrf": cusolver.geqrf,
    "orgqr": cusolver.orgqr,
    "ungqr": cusolver.orgqr,
    "gesvd": cusolver.gesvd,
}


def _add_module(path: str, **members: object) -> ModuleType:
    module = sys.modules[path] = ModuleType(path)
    vars(module).update(members)
    parent, _, name = path.rpartition(".")
    setattr(sys.modules[parent], name, module)
    return module


def _offer(machine: Machine, module: ModuleType, name: str, routine: Callable, dtype) -> None:
    """`dtype` is the routine's type, or the position of the argument that holds its code."""

    def entry_point(handle: int, *arguments: int) -> None:
        chosen = DATA_TYPES[arguments[dtype]] if isinstance(dtype, int) else dtype
        run(machine, name, chosen, routine, *arguments)

    entry_point.__name__ = name
    setattr(module, name, entry_point)
    setattr(module, f"{name}_bufferSize", lambda *arguments: WORKSPACE_SIZE)


def replace_bindings(machine: Machine) -> None:
    """Replaces the modules that link to NVIDIA's libraries. Call it before importing CuPy."""
    import cupy_backends.cuda.libs as bindings

    def create() -> int:
        return 1

    def ignore(*arguments: int) -> None:
        pass

    blas = _add_module(
        f"{bindings.__name__}.cublas",
        **{f"CUBLAS_{name}": value for name, value in CUBLAS_CONSTANTS.items()},
        create=create,
        destroy=ignore,
        getPointerMode=lambda handle: CUBLAS_CONSTANTS["POINTER_MODE_HOST"],
        setPointerMode=ignore,
    )
    solver = _add_module(
        f"{bindings.__name__}.cusolver",
        CUSOLVER_EIG_MODE_NOVECTOR=0,
        CUSOLVER_EIG_MODE_VECTOR=1,
        create=create,
        destroy=ignore,
        createParams=create,
        destroyParams=ignore,
        _getVersionNumber=lambda: 12000,
    )
    for module, routines in ((blas, CUBLAS_ROUTINES), (solver, CUSOLVER_ROUTINES)):
        for name, routine in routines.items():
            for prefix, dtype in PREFIXES.items():
                _offer(machine, module, prefix + name, routine, dtype)
    _offer(machine, blas, "gemmEx", cublas.gemm_ex, 7)
    _offer(machine, blas, "gemmStridedBatchedEx", cublas.gemm_strided_batched_ex, 7)
    _offer(machine, solver, "xsyevd", cusolver.xsyevd, 4)
    solver.xsyevd_bufferSize = lambda *arguments: (WORKSPACE_SIZE, WORKSPACE_SIZE)


def replace_wrappers(machine: Machine) -> None:
    """Replaces the parts of CuPy that have cuSOLVER and Thrust compiled into them."""
    import cupy
    import cupyx

    _add_module(
        f"{cupyx.__name__}.cusolver",
        check_availability=lambda name: True,
        syevj=functools.partial(_batched_eigh, machine),
        _gesvdj_batched=functools.partial(_batched_svd, machine),
        _gesvd_batched=_refusal("CuPy's svd loops over the members of a stack past 32 x 32"),
        _geqrf_orgqr_batched=_refusal("CuPy's qr loops over the members of a stack"),
    )
    cupy.cuda.thrust.sort = lambda dtype, data, keys, shape: run(
        machine, "thrust", dtype, _sort, data, shape
    )
    cupy.cuda.thrust.argsort = lambda dtype, indices, data, keys, shape: run(
        machine, "thrust", dtype, _argsort, indices, data, shape
    )


def _refusal(reason: str) -> Callable:
    def refuse(*arguments: object) -> None:
        raise LibraryError(reason)

    return refuse


def _batched_eigh(machine: Machine, a, UPLO: str = "L", with_eigen_vector: bool = True):
    import cupy

    dtype, order = np.result_type(a.dtype, np.float32), a.shape[-1]
    vectors = a.swapaxes(-2, -1).astype(dtype, order="C")
    values = cupy.empty(a.shape[:-1], dtype.char.lower())
    fill_mode = cublas.FILL_MODE_LOWER if UPLO == "L" else cublas.FILL_MODE_UPPER
    operands = (order, vectors.data.ptr, values.data.ptr, math.prod(a.shape[:-2]))
    routine = cusolver.syevj_batched
    run(machine, "syevjBatched", dtype, routine, with_eigen_vector, fill_mode, *operands)
    return (values, vectors.swapaxes(-2, -1)) if with_eigen_vector else values


def _batched_svd(machine: Machine, a, full_matrices: bool, compute_uv: bool, overwrite_a: bool):
    import cupy

    (members, m, n), order = a.shape, min(a.shape[1:])
    a = a.swapaxes(1, 2).copy()
    s = cupy.empty((members, order), a.dtype.char.lower())
    u, v = (cupy.empty((members, size, size), a.dtype).swapaxes(1, 2) for size in (m, n))
    addresses = (array.data.ptr for array in (a, s, u, v))
    routine = cusolver.gesvdj_batched
    run(machine, "gesvdjBatched", a.dtype, routine, compute_uv, m, n, *addresses, members)
    if not compute_uv:
        return s
    return (u, s, v) if full_matrices else (u[..., :order], s, v[..., :order])


def _keys(call: Call, data: int, shape: tuple[int, ...], passes: int) -> np.ndarray:
    """Thrust waits for the card, and moves the keys several times."""
    keys = call.vector(data, math.prod(shape), call.dtype).reshape(shape)
    call.traffic[data] = passes * keys.nbytes
    call.machine.waits += 1
    return keys


def _sort(call: Call, data: int, shape: tuple[int, ...]) -> None:
    keys = _keys(call, data, shape, passes=4)
    call.vector(data, keys.size, call.dtype, writes=True)[:] = np.sort(keys).ravel()


def _argsort(call: Call, indices: int, data: int, shape: tuple[int, ...]) -> None:
    order = _keys(call, data, shape, passes=8).argsort(kind="stable")
    call.vector(indices, order.size, np.intp, writes=True)[:] = order.ravel()
