"""Loading and launching a kernel. Threads run one after another, as Python or as PTX."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tests.standin.array import ndarray
from tests.standin.machine import StandInError, machine


class Pointer:
    """The address of an array's first entry. Using memory outside the array is an error."""

    def __init__(self, array):
        data = array._data
        if data.dtype != np.float64:
            raise StandInError(f"the kernel would read {data.dtype} as doubles")
        reach = [(n - 1) * stride // 8 for n, stride in zip(data.shape, data.strides, strict=True)]
        self._first = -sum(step for step in reach if step < 0)
        lowest = data[tuple(slice(None, None, -1 if step < 0 else 1) for step in reach)]
        self._span = as_strided(lowest, (data.size and sum(map(abs, reach)) + 1,), (8,))
        self.memory, self.written = array._memory, False

    def _place(self, index):
        if not 0 <= self._first + index < len(self._span):
            raise StandInError(f"the kernel uses entry {index}, which is outside its array")
        return self._first + index

    def __getitem__(self, index):
        return self._span[self._place(index)]

    def __setitem__(self, index, value):
        self._span[self._place(index)], self.written = value, True


class Module:
    """In place of machine code it takes a function of (block, thread, block size, arguments)."""

    def load(self, cubin):
        self._thread, self._device = cubin, machine.device

    def get_function(self, name):
        def launch(grid, block, args):
            if machine.device != self._device:
                raise StandInError("a module belongs to the device that loaded it")
            if not all(isinstance(arg, ndarray | np.generic) for arg in args):
                raise StandInError("a kernel's numbers need NumPy types, which fix their sizes")
            values = [Pointer(arg) if isinstance(arg, ndarray) else arg for arg in args]
            with np.errstate(all="ignore"):
                for place in np.ndindex(*grid, *block):
                    self._thread(*place, *block, values)
            arrays = [value for value in values if isinstance(value, Pointer)]
            written = [array.memory for array in arrays if array.written]
            machine.launch("kernel", [array.memory for array in arrays], written)

        return launch
