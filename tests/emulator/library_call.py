"""One call of cuBLAS, cuSOLVER or Thrust: its checked access to device memory, and its count."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from tests.emulator import device
from tests.emulator.errors import AddressError, LibraryError, UninitialisedError
from tests.emulator.machine import Launch, Machine
from tests.emulator.memory import Allocation, host_bytes

MOST_MEMBERS = 65_535  # batched solvers lay members along a grid's second or third axis
MOST_ELEMENTS = 2**31 - 1

Addresses = int | np.ndarray  # of one matrix, or of each member of a batch


class Call:
    """Matrices lie in Fortran order, and are read as stacks (members, rows, columns)."""

    def __init__(self, machine: Machine, name: str, dtype: DTypeLike) -> None:
        self.machine, self.name, self.dtype = machine, name, np.dtype(dtype)
        self.reads: set[Allocation] = set()
        self.writes: set[Allocation] = set()
        self.traffic: dict[int, int] = {}  # bytes by address, so that an operand counts once

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise LibraryError(f"{self.name}: {problem}")

    def require_batch(self, members: int) -> None:
        self.require(members <= MOST_MEMBERS, f"{members} members are past the library's limits")

    def scalar(self, host_address: int) -> np.generic:
        return host_bytes(host_address, self.dtype.itemsize).view(self.dtype)[0]

    def vector(
        self, address: int, count: int, dtype: DTypeLike, writes: bool = False
    ) -> np.ndarray:
        """A view of a small operand, which does not count as traffic."""
        size = count * np.dtype(dtype).itemsize
        allocation = self._use(address, size, writes)
        initialised = device.native().ptx_visit(address, size, writes)
        self._require_initialised(initialised or writes)
        return allocation.bytes(address, size).view(dtype)

    def batch(self, address: int, members: int) -> np.ndarray:
        """The addresses in an array of pointers."""
        return self.vector(address, members, np.int64)

    def strided(self, address: int, stride: int, members: int) -> np.ndarray:
        return address + stride * self.dtype.itemsize * np.arange(members)

    def read(
        self, addresses: Addresses, rows: int, columns: int, leading: int, whole: bool = True
    ) -> np.ndarray:
        """A copy. Unless `whole`, the routine needs only a triangle to be initialised."""
        matrices, members, initialised = self._reach(addresses, rows, columns, leading, False)
        self._require_initialised(initialised or not whole)
        return matrices[members].mT

    def write(self, addresses: Addresses, leading: int, values: np.ndarray) -> None:
        matrices, members, _ = self._reach(addresses, *values.shape[-2:], leading, True)
        matrices[members] = values.mT

    def _reach(
        self, addresses: Addresses, rows: int, columns: int, leading: int, writes: bool
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """The transposed matrix that starts at each element, and the members' indices in those."""
        self.require(leading >= max(1, rows), "a leading dimension is too small")
        self.require(rows * columns <= MOST_ELEMENTS, "a matrix is past the library's limits")
        addresses, item = np.array(addresses, np.int64, ndmin=1), self.dtype.itemsize
        if not rows * columns:
            return np.empty((1, columns, rows), self.dtype), np.zeros_like(addresses), True
        first, last = int(addresses.min()), int(addresses.max())
        size = last - first + (leading * (columns - 1) + rows) * item
        allocation = self._use(first, size, writes)
        if (addresses % item).any():
            raise AddressError(f"{self.name}: a misaligned matrix")
        initialised = device.native().ptx_visit_matrices(
            addresses.ctypes.data, len(addresses), columns, leading * item, rows * item, writes
        )
        self.traffic.update(dict.fromkeys(addresses.tolist(), rows * columns * item))
        shape, strides = ((last - first) // item + 1, columns, rows), (item, leading * item, item)
        matrices = np.ndarray(shape, self.dtype, allocation.bytes(first, size), strides=strides)
        return matrices, (addresses - first) // item, initialised

    def _use(self, address: int, size: int, writes: bool) -> Allocation:
        allocation = self.machine.heap.find(self.name, address, size)
        (self.writes if writes else self.reads).add(allocation)
        return allocation

    def _require_initialised(self, initialised: bool) -> None:
        if self.machine.check_uninitialised and not initialised:
            raise UninitialisedError(f"{self.name}: a read of uninitialised global memory")


def run(machine: Machine, name: str, dtype: DTypeLike, routine: Callable, *arguments) -> None:
    """Calls `routine(call, *arguments)` as one launch on the current stream."""
    call = Call(machine, name, dtype)
    with machine.lock, np.errstate(all="ignore"):
        routine(call, *arguments)
        launch = Launch(name, sum(call.traffic.values()))
        machine.launch(launch, machine.current_stream(), call.reads, call.writes)
