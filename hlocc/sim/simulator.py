"""A device that runs PTX on the CPU, and is stricter about it than a GPU."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import nullcontext

import numpy as np

from hlocc.diagnostics import DeviceError, LaunchError, Source, suggestion
from hlocc.runtime.device import Access, Argument, Bytes, KernelCall, Pointer, TensorMap
from hlocc.sim import ptx
from hlocc.sim.grid import run_grid
from hlocc.sim.kernel import Kernel, aligned, parameter_offsets
from hlocc.sim.limits import check_launch
from hlocc.sim.memory import ALIGNMENT, GAP, Heap, Window, host_bytes
from hlocc.sim.overlap import Running
from hlocc.sim.prepare import prepare
from hlocc.sim.profile import KernelProfile
from hlocc.sim.state import POISON, VARIABLES_START, WINDOWS, Options, Space
from hlocc.sim.tensor_map import DATA_TYPES, decode_tensor_map, encode_tensor_map
from hlocc.sim.worker import Launch, block_bytes
from hlocc.support.machine import MIB, available_cores
from hlocc.target import TARGETS, Target


class _LoadedModule:
    """Kernels are prepared, and variables given memory, when a launch first needs them."""

    def __init__(self, text: str, options: Options) -> None:
        self.ptx = ptx.Module(Source("<ptx>", text))
        self.target = _target_of(self.ptx)
        self._options = options
        self._kernels: dict[str, Kernel] = {}
        self._windows: dict[str, Window] = {}
        self._addresses: dict[str, int] = {}
        address = VARIABLES_START
        for name, variable in self.ptx.variables.items():
            if variable.space in ("global", "const"):
                self._addresses[name] = aligned(address, max(variable.alignment, ALIGNMENT))
                address = self._addresses[name] + variable.size + GAP

    def function(self, name: str) -> ptx.Function:
        function = self.ptx.functions.get(name)
        if not function or not function.is_kernel:
            kernels = [known for known, function in self.ptx.functions.items() if function.is_kernel]
            raise LaunchError(f"the PTX has no kernel '{name}'{suggestion(name, kernels)}")
        return function

    def kernel(self, name: str) -> Kernel:
        if name not in self._kernels:
            self._kernels[name] = prepare(self.ptx, self.function(name), self.target, self._addresses, self._options)
        return self._kernels[name]

    def variable_bytes(self, kernel: Kernel) -> int:
        """Of all that will have memory once the kernel has run."""
        return sum(self.ptx.variables[name].size for name in kernel.variables | self._windows.keys())

    def variable(self, name: str) -> Window:
        if name not in self._windows:
            variable = self.ptx.variables[name]
            data, space = host_bytes(variable.size), Space[variable.space.upper()]
            initial = np.frombuffer(self.ptx.initial_bytes(variable), np.uint8)
            data[: len(initial)], data[len(initial) :] = initial, 0
            self._windows[name] = Window(f"'{name}'", space, self._addresses[name], data, space is Space.GLOBAL)
        return self._windows[name]


def _target_of(module: ptx.Module) -> Target:
    """The earliest architecture that runs the module."""
    capability = int(module.target.removeprefix("sm_").rstrip("af"))
    for target in TARGETS.values():
        if target.capability >= capability:
            return target
    raise module.error(module.target_offset, f"the simulator does not know the target {module.target}")


class Simulator:
    """With `profile`, each launch adds a record to `profiles`.

    `cores` limits the host threads of a launch. With `backwards`, the warps of a block take turns in the other order.
    """

    def __init__(
        self, sanitize: bool = False, profile: bool = False, *, cores: int | None = None, backwards: bool = False
    ) -> None:
        self.profiles: list[KernelProfile] = []
        self._options = Options(sanitize, profile)
        self._cores, self._backwards = cores or available_cores(), backwards
        self._heap = Heap(track_writes=sanitize)
        self._modules: dict[int, _LoadedModule] = {}
        self._handles = itertools.count(1)
        self._interrupted = threading.Event()
        self._running: list[Running] = []  # Any work but a dependent kernel waits for all that is before it.

    @property
    def description(self) -> str:
        return "the PTX simulator"

    def free_bytes(self) -> int:
        return self._heap.free_bytes

    def allocate(self, size: int) -> int:
        return self._heap.allocate(size)

    def free(self, address: int) -> None:
        self._heap.free(address)

    def upload(self, address: int, data: Bytes) -> None:
        self.synchronize()
        self._heap.window(address, data.size).assign(data.reshape(-1), written=1)

    def download(self, address: int, size: int) -> Bytes:
        self.synchronize()
        return self._heap.window(address, size).data.copy()

    def copy(self, destination: int, source: int, size: int) -> None:
        """Bytes that nothing wrote may be copied, and stay unwritten."""
        self.synchronize()
        original = self._heap.window(source, size)
        self._heap.window(destination, size).assign(original.data, original.written)

    def fill(self, address: int, byte: int, size: int) -> None:
        self.synchronize()
        self._heap.window(address, size).assign(byte, written=1)

    def load(self, ptx: str) -> int:
        handle = next(self._handles)
        self._modules[handle] = _LoadedModule(ptx, self._options)
        return handle

    def unload(self, module: int) -> None:
        self._module(module)
        del self._modules[module]

    def parameter_sizes(self, module: int, kernel: str) -> tuple[int, ...]:
        return tuple(parameter.size for parameter in self._module(module).function(kernel).parameters)

    def launch(self, module: int, call: KernelCall) -> None:
        loaded = self._module(module)
        kernel = loaded.kernel(call.kernel)
        values = [_encoded(argument) for argument in call.arguments]
        check_launch(kernel, call, [len(value) for value in values], loaded.target)
        workers = self._workers_that_fit(loaded, kernel, call)

        pointers = list(self._pointers(call))
        windows = [
            _parameters(kernel, values),
            *self._heap.windows(pointers),
            *map(loaded.variable, sorted(kernel.variables)),
        ]
        for _, pointer in pointers:
            if pointer.access is Access.WRITE and pointer.size:
                self._heap.window(pointer.address, pointer.size).assign(POISON, written=0)
        element_sizes = [DATA_TYPES[tensor.data_type].itemsize for tensor in map(decode_tensor_map, values) if tensor]
        grains = {**kernel.narrowest_store, Space.GLOBAL: min([kernel.narrowest_store[Space.GLOBAL], *element_sizes])}
        running, self._running = self._running if call.dependent else [], []
        launch = Launch(kernel, call, self._options, windows, grains, self._backwards, self._interrupted, running)
        try:
            profile, self._running = run_grid(launch, workers)
        except MemoryError:
            raise DeviceError(f"out of memory: this machine cannot simulate kernel '{call.kernel}'") from None
        if self._options.profile:
            self.profiles.append(profile)

    def record(self, work: Callable[[], None]) -> nullcontext[Callable[[], None]]:
        return nullcontext(work)

    def synchronize(self) -> None:
        """Everything has run by the time its call returns."""
        self._running = []

    def interrupt(self) -> None:
        self._interrupted.set()

    def close(self) -> None:
        self._heap = Heap(track_writes=self._options.sanitize)
        self._modules.clear()

    def _module(self, handle: int) -> _LoadedModule:
        if handle not in self._modules:
            raise DeviceError(f"no module has the handle {handle}")
        return self._modules[handle]

    def _workers_that_fit(self, loaded: _LoadedModule, kernel: Kernel, call: KernelCall) -> int:
        """Variables, registers and local memory come out of the device's memory too, since a few words declare much."""
        variables, block = loaded.variable_bytes(kernel), block_bytes(kernel, call)
        if variables + block > (free := self.free_bytes()):
            raise LaunchError(
                f"cannot launch kernel '{call.kernel}': its variables, registers and local memory need"
                f" {(variables + block) / MIB:,.1f} MiB, and {self.description} has {free / MIB:,.1f} MiB free"
            )
        return min(self._cores, (free - variables) // block)

    def _pointers(self, call: KernelCall) -> Iterator[tuple[str, Pointer]]:
        """An address that comes as raw bytes says nothing of its extent, so it opens its whole allocation."""
        for index, argument in enumerate(call.arguments):
            name = f"argument {index}"
            if isinstance(argument, Pointer | TensorMap):
                yield name, argument if isinstance(argument, Pointer) else argument.base
                continue
            tensor = decode_tensor_map(argument)
            words = np.frombuffer(argument, "<u8", len(argument) // 8).tolist()
            for address in [tensor.base.address] if tensor else words:
                if allocation := self._heap.allocation_at(address):
                    yield f"the allocation of {name}", Pointer(allocation.start, len(allocation.data))


def _encoded(argument: Argument) -> bytes:
    if isinstance(argument, Pointer):
        return argument.address.to_bytes(8, "little")
    return encode_tensor_map(argument) if isinstance(argument, TensorMap) else argument


def _parameters(kernel: Kernel, values: list[bytes]) -> Window:
    offsets = parameter_offsets(kernel.function)
    data = host_bytes(offsets[-1])
    for offset, value in zip(offsets, values):
        data[offset : offset + len(value)] = np.frombuffer(value, np.uint8)
    return Window("the parameters", Space.PARAM, WINDOWS[Space.PARAM], data, writable=False)
