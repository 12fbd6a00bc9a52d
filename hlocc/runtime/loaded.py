"""An executable on a device. Thunks run alike on the GPU and in the simulator."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, assert_never

import numpy as np

from hlocc.diagnostics import InputError
from hlocc.ir.attrs import Array
from hlocc.program import thunks
from hlocc.program.executable import Executable
from hlocc.program.file import format_program
from hlocc.program.obstacles import elided_constant, unhandled_call
from hlocc.program.signature import ArraySpec, checked_arrays
from hlocc.program.thunks import BufferSlice, DeviceArray, Thunk
from hlocc.runtime.buffers import Buffer, Pool
from hlocc.runtime.collectives.engine import Engine
from hlocc.runtime.collectives.peers import Peers, cliques_of, needs_job
from hlocc.runtime.device import Access, Argument, Device, KernelCall, Pointer, TensorMap
from hlocc.runtime.fft import prepare_ffts
from hlocc.runtime.gemm import prepare_gemms
from hlocc.runtime.gpu import as_gpu
from hlocc.runtime.host import Host
from hlocc.runtime.libraries import prepare_library
from hlocc.runtime.memory import Memory, is_staged
from hlocc.runtime.replay import Replayer, can_be_node

if TYPE_CHECKING:
    from hlocc.runtime.cuda.control import ConditionalNodes

Progress = Callable[[int, int], None]  # Thunks done, and thunks expected.


def check_has_host(executable: Executable, host: Host) -> None:
    """Refuse, before anything starts, a run that could not finish."""
    if executable.elided:
        raise InputError(elided_constant(executable.elided[0]))
    for thunk in thunks.walk(executable.thunks):
        if isinstance(thunk, thunks.HostCall) and not host.handles(thunk.target):
            raise InputError(unhandled_call(thunk.target))
        if isinstance(thunk, thunks.Transfer) and thunk.pairs is None:
            raise InputError(f"'{thunk.label}' ({thunk.end}) needs the host program that it was exported from")
        if isinstance(thunk, thunks.Infeed) and thunk.results and host.infeed is None:
            needed = ", ".join(str(result.spec) for result in thunk.results)
            raise InputError(f"the infeed '{thunk.label}' needs {needed}: give data with --infeed (in Python, infeed=)")


def upload(device: Device, address: int, array: Array) -> None:
    if array.size:
        device.upload(address, array.reshape(-1).view(np.uint8))


def download(device: Device, address: int, spec: ArraySpec) -> Array:
    if not spec.bytes:
        return np.empty(spec.dims, spec.dtype.numpy)
    return device.download(address, spec.bytes).view(spec.dtype.numpy).reshape(spec.dims)


class LoadedProgram:
    """Its kernels, constants and library plans. It shares the device and the pool with others."""

    def __init__(self, executable: Executable, device: Device, pool: Pool, progress: Progress | None = None) -> None:
        self.executable, self._device, self._pool, self._progress = executable, device, pool, progress
        self._calls: dict[tuple[int, bool], KernelCall] = {}  # By the identity of the thunk, and if dependent.
        self._follows_kernel = False  # Whether the last work in this stream or graph was a kernel of this run.
        self._expected = _expected_steps(executable.thunks)
        self._host, self._done, self._rng_counter = Host(), 0, 0
        self._peers: Peers | None = None
        self._is_running = False
        every, gpu = list(thunks.walk(executable.thunks)), as_gpu(device)
        self._cliques = cliques_of(executable)
        with ExitStack() as cleanup:
            self._memory = Memory(executable, device, pool)
            self._module = device.load(executable.ptx if gpu else _numbered_as_in_file(executable))
            if gpu and needs_job(executable):
                gpu.preload(self._module, [thunk.kernel for thunk in every if isinstance(thunk, thunks.Launch)])
            self._ffts = prepare_ffts(device, [thunk for thunk in every if isinstance(thunk, thunks.Fft)], cleanup)
            self._multiply = prepare_gemms(
                device, [thunk for thunk in every if isinstance(thunk, thunks.Gemm)], cleanup
            )
            calls = [thunk for thunk in every if isinstance(thunk, thunks.LibraryCall)]
            self._library = prepare_library(device, calls, cleanup)
            self._nodes = _conditional_nodes(device, self._module, every)
            self._replayer = Replayer(device, self._advance, self._end_overlap, device_decides=self._nodes is not None)
            cleanup.callback(self._replayer.close)
            self._cleanup = cleanup.pop_all()

    def enqueue(
        self, parameters: Sequence[Buffer], results: Sequence[Buffer], host: Host, engine: Engine | None = None
    ) -> None:
        """Ask the device for all the work of a run, waiting for it only where a thunk must.

        A result that takes a parameter's place must be that same buffer. The others are given memory if they have none.
        """
        if self._is_running:
            raise InputError("a callback cannot run the program that called it")
        memory = self._memory
        try:
            self._is_running = True
            self._host, self._done, self._rng_counter, self._calls = host, 0, 0, {}
            memory.bind(parameters, results)
            self._end_overlap()  # An earlier program may still be writing what this one takes for weights.
            is_new = self._replayer.use(memory.layout)
            if engine:
                engine.join(self._cliques)
                self._peers = Peers(self.executable, self._device, self._pool, engine, memory.address)
            self._replayer.execute(self.executable.thunks)
            memory.deliver()
            if is_new:
                memory.settle_wanderers()
        finally:
            self._is_running, self._peers = False, None
            memory.release()

    def close(self) -> None:
        """Release all but what closing the device does."""
        self._cleanup.close()

    def unload(self) -> None:
        self._device.synchronize()
        self.close()
        self._device.unload(self._module)
        if self._nodes:
            self._device.unload(self._nodes.module)

    def _advance(self, thunk: Thunk) -> None:
        self._step(thunk)
        if not isinstance(thunk, thunks.Launch | thunks.Repeat):
            self._end_overlap()
        self._done += 1
        if self._progress:
            self._progress(self._done, max(self._done, self._expected))

    def _end_overlap(self) -> None:
        """Only a kernel can let the next one start early."""
        self._follows_kernel = False

    def _step(self, thunk: Thunk) -> None:
        match thunk:
            case thunks.Launch():
                self._launch(thunk)
            case thunks.Copy(_, destination, source):
                self._device.copy(self._address(destination), self._address(source), source.size)
            case thunks.Upload(_, destination, data) if is_staged(thunk):
                self._device.copy(self._address(destination), self._memory.staged[data].address, len(data))
            case thunks.Upload(_, destination, data):
                self._device.upload(self._address(destination), np.frombuffer(data, np.uint8))
            case thunks.Memset(_, destination, byte):
                self._device.fill(self._address(destination), byte, destination.size)
            case thunks.Repeat():
                self._replayer.execute(thunk.body, thunk.trips)
            case thunks.While() | thunks.Conditional() if self._replayer.is_recording:
                self._add_node(thunk)
            case thunks.While():
                self._replayer.execute(thunk.condition)
                while self._integer(thunk.flag):
                    self._replayer.execute(thunk.body)
                    self._replayer.execute(thunk.condition)
            case thunks.Conditional(_, selector, branches):
                value = self._integer(selector)
                chosen = int(not value) if selector.size == 1 else value
                self._replayer.execute(branches[min(chosen, len(branches) - 1)])
            case thunks.Infeed(_, results):
                self._upload(results, self._host.take([result.spec for result in results]))
            case thunks.Outfeed(_, operands):
                self._host.give(self._download(operands))
            case thunks.HostCall(_, target, operands, results):
                returned = self._host.handle(target, *self._download(operands))
                specs = [result.spec for result in results]
                self._upload(results, checked_arrays(returned, specs, f"'{target}' result"))
            case thunks.RngState(_, destination, delta):
                state = np.array([self._rng_counter, self._host.seed], np.uint64)
                self._device.upload(self._address(destination), state.view(np.uint8))
                self._rng_counter = (self._rng_counter + delta) % 2**64
            case thunks.Fft():
                self._ffts[thunk](self._address(thunk.operand.buffer), self._address(thunk.result.buffer))
            case thunks.Gemm():
                self._multiply(thunk, *(self._address(array.buffer) for array, _ in thunk.matrices))
            case thunks.LibraryCall(_, _, _, operands, results):
                self._library(thunk, *([self._address(x.buffer) for x in arrays] for arrays in (operands, results)))
            case thunks.Collective() | thunks.Wait() | thunks.Transfer() | thunks.RankId():
                assert self._peers
                self._peers.run(thunk)
            case _:
                assert_never(thunk)

    def _add_node(self, thunk: thunks.While | thunks.Conditional) -> None:
        assert self._nodes
        value = thunk.flag if isinstance(thunk, thunks.While) else thunk.selector
        pointer = Pointer(self._address(value), value.size, Access.READ)

        def in_own_graph(block: Sequence[Thunk]) -> None:
            self._end_overlap()
            self._replayer.execute(block)

        if isinstance(thunk, thunks.While):
            condition = partial(self._replayer.execute, thunk.condition)
            self._nodes.loop(condition, pointer, partial(in_own_graph, thunk.body))
        else:
            self._nodes.branch(pointer, [partial(in_own_graph, block) for block in thunk.branches])

    def _launch(self, launch: thunks.Launch) -> None:
        def pointers(own: Sequence[BufferSlice], others: Sequence[BufferSlice], access: Access) -> list[Pointer]:
            return [
                Pointer(self._address(part), part.size, Access.UPDATE if any(map(part.overlaps, others)) else access)
                for part in own
            ]

        key = id(launch), (is_dependent := self._follows_kernel)
        if key not in self._calls:
            reads = pointers(launch.reads, launch.writes, Access.READ)
            writes = pointers(launch.writes, launch.reads, Access.WRITE)
            maps = [_tensor_map(view, [*reads, *writes][view.read]) for view in launch.views]
            arguments: tuple[Argument, ...] = (*reads, *writes, *maps)
            self._calls[key] = KernelCall(
                launch.kernel, launch.grid, launch.block, arguments, launch.shared_bytes, launch.label, is_dependent
            )
        self._device.launch(self._module, self._calls[key])
        self._follows_kernel = self.executable.dependent_launch

    def _address(self, part: BufferSlice) -> int:
        return self._memory.address(part)

    def _integer(self, part: BufferSlice) -> int:
        """Unsigned, so that a negative branch index is out of range at the top."""
        self._end_overlap()
        return int.from_bytes(self._device.download(self._address(part), part.size).tobytes(), "little")

    def _upload(self, places: Iterable[DeviceArray], arrays: Iterable[Array]) -> None:
        for place, array in zip(places, arrays):
            upload(self._device, self._address(place.buffer), array)

    def _download(self, places: Iterable[DeviceArray]) -> list[Array]:
        return [download(self._device, self._address(place.buffer), place.spec) for place in places]


def _conditional_nodes(device: Device, module: int, every: Sequence[Thunk]) -> "ConditionalNodes | None":
    """None if the host is to take the decisions, or there are none to take."""
    gpu, choices = as_gpu(device), list(filter(can_be_node, every))
    if not choices or not gpu or gpu.is_profiling:
        return None
    from hlocc.runtime.cuda.control import ConditionalNodes

    # They are recorded before they have ever run.
    gpu.preload(module, [thunk.kernel for thunk in thunks.walk(choices) if isinstance(thunk, thunks.Launch)])
    return ConditionalNodes(gpu)


def _numbered_as_in_file(executable: Executable) -> str:
    """The PTX, on the lines that it has in the program file, for the simulator's findings to name.

    This encodes every constant, which a GPU is spared: its faults name no line.
    """
    return "\n" * format_program(replace(executable, ptx="")).count("\n") + executable.ptx


def _tensor_map(view: thunks.TensorView, buffer: Pointer) -> TensorMap:
    width = view.element_bytes
    return TensorMap(
        data_type=view.data_type,
        base=Pointer(buffer.address + view.start * width, buffer.size - view.start * width, buffer.access),
        dims=view.dims,
        byte_strides=tuple(stride * width for stride in view.strides[1:]),
        box=view.box,
        element_strides=(1,) * len(view.dims),
        swizzle=f"{view.box[0] * width}B",
        l2_promotion="L2_128B",
    )


def _expected_steps(block: Iterable[Thunk]) -> int:
    """A loop of unknown length is taken to run once, and a conditional to run its longest branch."""
    steps = 0
    for thunk in block:
        steps += 1
        match thunk:
            case thunks.Repeat():
                steps += thunk.trips * _expected_steps(thunk.body)
            case thunks.While():
                steps += 2 * _expected_steps(thunk.condition) + _expected_steps(thunk.body)
            case thunks.Conditional():
                steps += max(map(_expected_steps, thunk.branches))
    return steps
