"""The entry points of CUDA's driver that CuPy uses: modules and launches.

Each public method replaces the function of the same name in `cupy_backends.cuda.api.driver`.
"""

from tests.emulator import coalescing, device
from tests.emulator.errors import LaunchError
from tests.emulator.kernels import Module
from tests.emulator.machine import Launch, Machine

# Of `CUfunction_attribute`.
MAX_THREADS_PER_BLOCK, SHARED_SIZE_BYTES, LOCAL_SIZE_BYTES = 0, 1, 3
MAX_DYNAMIC_SHARED_SIZE_BYTES = 8

# Copying uninitialised memory is no use of it. The copy is uninitialised too.
CUPYS_COPYING_KERNELS = ("cupy_copy", "cupy_concatenate", "cupy_take", "cupy_where")


class Driver:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def ctxGetCurrent(self) -> int:
        return 1 + self._machine.current.card

    def ctxGetDevice(self) -> int:
        return self._machine.current.card

    def moduleLoadData(self, image: bytes) -> int:
        return self._machine.add_handle(Module(image, self._machine.current.card))

    def moduleLoad(self, path: str) -> int:
        with open(path, "rb") as file:
            return self.moduleLoadData(file.read())

    def moduleUnload(self, module: int) -> None:
        del self._machine.handles[module]

    def moduleGetFunction(self, module: int, name: str) -> int:
        kernels = self._machine.handles[module].kernels
        if name not in kernels:
            raise LaunchError(f"{name}: the module has only {', '.join(kernels)}")
        return self._machine.add_handle(kernels[name])

    def funcGetAttribute(self, attribute: int, function: int) -> int:
        """Zero for what only ptxas knows, such as the number of registers."""
        kernel = self._machine.handles[function]
        return {
            MAX_THREADS_PER_BLOCK: 1024,
            SHARED_SIZE_BYTES: kernel.header.static_shared_size,
            LOCAL_SIZE_BYTES: kernel.header.local_size,
            MAX_DYNAMIC_SHARED_SIZE_BYTES: kernel.most_dynamic_shared,
        }.get(attribute, 0)

    def funcSetAttribute(self, function: int, attribute: int, value: int) -> None:
        if attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES:
            self._machine.handles[function].allow_dynamic_shared(value)

    def launchKernel(self, function: int, *details: int) -> None:
        machine, request = self._machine, device.REQUEST
        grid, block, (shared, stream, arguments, _) = details[:3], details[3:6], details[6:]
        kernel = machine.handles[function]
        kernel.check_launch(machine.current.card, grid, block, shared)

        request.grid, request.block, request.dynamic_shared_size = grid, block, shared
        request.arguments = arguments
        request.order, request.seed = device.ORDERS.index(machine.order), machine.seed
        request.log_loads = machine.log_loads
        self._choose_checks(request, kernel.name)
        kernel.run(request)

        reads, writes = touched = [], []
        for code in request.touched[: request.touched_count]:
            touched[code % 2].append(machine.heap.allocations[code // 2])
        loads = coalescing.summarise(request.loads, request.load_count)
        launch = Launch(kernel.name, request.traffic, grid, block, shared, loads)
        machine.launch(launch, machine.stream(stream), reads, writes)

    def _choose_checks(self, request: device.Request, name: str) -> None:
        races, uninitialised = self._machine.check_races, self._machine.check_uninitialised
        # CuPy's scans count on a shuffle to order shared memory, load parts of it that they never
        # wrote, and let threads end before a barrier.
        is_ours = not name.startswith("cupy_")
        request.check_barriers = is_ours
        request.check_races = races and is_ours
        request.check_shared_reads = uninitialised and is_ours
        request.check_global_reads = uninitialised and not name.startswith(CUPYS_COPYING_KERNELS)
        request.check_single_stores = races and name.startswith("cupy_scatter_update")
