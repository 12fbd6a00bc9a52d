"""Runs an executable on any device. Thunks run alike on the GPU and in the simulator."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, assert_never

import numpy as np

from hlocc.diagnostics import InputError
from hlocc.ir.attrs import Array
from hlocc.program import thunks
from hlocc.program.executable import Executable
from hlocc.program.file import format_program
from hlocc.program.obstacles import elided_constant, unhandled_call
from hlocc.program.signature import check_count, checked_array, checked_arrays
from hlocc.program.thunks import BufferSlice, DeviceArray, Thunk
from hlocc.runtime.collectives.peers import Peers, check_rank_count, needs_job
from hlocc.runtime.device import Access, Argument, Device, KernelCall, Pointer, TensorMap, as_gpu
from hlocc.runtime.fft import prepare_ffts
from hlocc.runtime.gemm import prepare_gemms
from hlocc.runtime.host import Host
from hlocc.runtime.memory import Memory, is_staged
from hlocc.runtime.replay import Replayer

Progress = Callable[[int, int], None]  # Thunks done, and thunks expected.


def check_runnable(executable: Executable, host: Host) -> None:
    """Refuse, before anything starts, a run that could not finish."""
    check_rank_count(executable)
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


class Executor:
    """An executable's memory and kernels on a device. It takes the device over, and closes it."""

    def __init__(self, executable: Executable, device: Device, progress: Progress | None = None) -> None:
        self.executable, self.device, self._progress = executable, device, progress
        self._calls: dict[int, KernelCall] = {}  # By the identity of the thunk.
        self._resident: set[int] = set()  # The parameters whose buffers hold an array.
        self._expected = _expected_steps(executable.thunks)
        self._host, self._done, self._rng_counter = Host(), 0, 0
        with ExitStack() as cleanup:
            cleanup.callback(device.close)
            self.memory = Memory(executable, device)
            self._layout = self.memory.layout
            self._module = device.load(executable.ptx if as_gpu(device) else _numbered_as_in_file(executable))
            ffts = [thunk for thunk in thunks.walk(executable.thunks) if isinstance(thunk, thunks.Fft)]
            self._ffts = prepare_ffts(device, ffts, cleanup)
            gemms = [thunk for thunk in thunks.walk(executable.thunks) if isinstance(thunk, thunks.Gemm)]
            self._multiply = prepare_gemms(device, gemms, cleanup)
            self._peers = Peers(executable, device, self._address) if needs_job(executable) else None
            if self._peers:
                cleanup.callback(self._peers.close)
            self._replayer = Replayer(device, self._advance)
            cleanup.callback(self._replayer.close)
            self._cleanup: ExitStack | None = cleanup.pop_all()

    def __enter__(self) -> "Executor":
        return self

    def __exit__(self, *failure: object) -> None:
        cleanup, self._cleanup = self._cleanup, None
        if cleanup:
            cleanup.close()

    def run(self, arrays: Sequence[Any], host: Host) -> list[Array]:
        """None in place of an array keeps what its buffer holds: the last array given or, if donated, the result."""
        self.prepare(arrays, host)
        self.execute(host)
        return self.results()

    def check_ready(self, host: Host) -> None:
        if self._cleanup is None:
            raise InputError("the program is no longer on the device: run it inside the 'with' block")
        check_runnable(self.executable, host)

    def prepare(self, arrays: Sequence[Any], host: Host) -> None:
        """Check that a run can finish, and put its arrays in place. A `Pointer` is one that is on the device."""
        self.check_ready(host)
        self._set_parameters(arrays)
        if (layout := self.memory.layout) != self._layout:
            self._layout, self._calls = layout, {}
        self._replayer.use(layout)

    def execute(self, host: Host) -> None:
        """Run what was prepared, to the end."""
        resident, self._resident = self._resident, set()  # A failed run may leave anything in donated buffers.
        self.enqueue(host)
        self.device.synchronize()
        self._resident = resident

    def enqueue(self, host: Host) -> None:
        """Ask the device for all the work of a run, waiting for it only where a thunk must."""
        self._host, self._done, self._rng_counter = host, 0, 0
        with self._peers.running() if self._peers else nullcontext():
            self._replayer.execute(self.executable.thunks)

    def results(self) -> list[Array]:
        return self._download(self.executable.results)

    def _set_parameters(self, arrays: Sequence[Any]) -> None:
        parameters = self.executable.parameters
        check_count(arrays, [parameter.spec for parameter in parameters], "input")
        uploads = {}
        for i, (array, parameter) in enumerate(zip(arrays, parameters)):
            if array is None and i not in self._resident:
                raise InputError(f"input {i} ('{parameter.spec.name}') is None, but the device holds no earlier array")
            if not isinstance(array, Pointer | None):
                uploads[i] = checked_array(array, parameter.spec, f"input {i}")
        self._resident.clear()  # Until all have their places.
        for array, parameter in zip(arrays, parameters):
            if array is not None:
                self.memory.place(parameter.buffer, array.address if isinstance(array, Pointer) else None)
        self.memory.provide()
        self._upload([parameters[i] for i in uploads], uploads.values())
        self._resident.update(range(len(parameters)))

    def _advance(self, thunk: Thunk) -> None:
        self._step(thunk)
        self._done += 1
        if self._progress:
            self._progress(self._done, max(self._done, self._expected))

    def _step(self, thunk: Thunk) -> None:
        match thunk:
            case thunks.Launch():
                self._launch(thunk)
            case thunks.Copy(_, destination, source):
                self.device.copy(self._address(destination), self._address(source), source.size)
            case thunks.Upload(_, destination, data) if is_staged(thunk):
                self.device.copy(self._address(destination), self.memory.staged[data], len(data))
            case thunks.Upload(_, destination, data):
                self.device.upload(self._address(destination), np.frombuffer(data, np.uint8))
            case thunks.Memset(_, destination, byte):
                self.device.fill(self._address(destination), byte, destination.size)
            case thunks.Repeat():
                self._replayer.execute(thunk.body, thunk.trips)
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
                self.device.upload(self._address(destination), state.view(np.uint8))
                self._rng_counter = (self._rng_counter + delta) % 2**64
            case thunks.Fft():
                self._ffts[thunk](self._address(thunk.operand.buffer), self._address(thunk.result.buffer))
            case thunks.Gemm():
                self._multiply(thunk, *(self._address(array.buffer) for array, _ in thunk.matrices))
            case thunks.Collective() | thunks.Wait() | thunks.Transfer() | thunks.RankId():
                assert self._peers
                self._peers.run(thunk)
            case _:
                assert_never(thunk)

    def _launch(self, launch: thunks.Launch) -> None:
        def pointers(own: Sequence[BufferSlice], others: Sequence[BufferSlice], access: Access) -> list[Pointer]:
            return [
                Pointer(self._address(part), part.size, Access.UPDATE if any(map(part.overlaps, others)) else access)
                for part in own
            ]

        if id(launch) not in self._calls:
            reads = pointers(launch.reads, launch.writes, Access.READ)
            writes = pointers(launch.writes, launch.reads, Access.WRITE)
            maps = [_tensor_map(view, reads[view.read]) for view in launch.views]
            arguments: tuple[Argument, ...] = (*reads, *writes, *maps)
            self._calls[id(launch)] = KernelCall(
                launch.kernel, launch.grid, launch.block, arguments, launch.shared_bytes, label=launch.label
            )
        self.device.launch(self._module, self._calls[id(launch)])

    def _address(self, part: BufferSlice) -> int:
        return self.memory.address(part)

    def _integer(self, part: BufferSlice) -> int:
        """Unsigned, so that a negative branch index is out of range at the top."""
        return int.from_bytes(self.device.download(self._address(part), part.size).tobytes(), "little")

    def _upload(self, places: Iterable[DeviceArray], arrays: Iterable[Array]) -> None:
        for place, array in zip(places, arrays):
            if array.size:
                self.device.upload(self._address(place.buffer), array.reshape(-1).view(np.uint8))

    def _download(self, places: Iterable[DeviceArray]) -> list[Array]:
        def download(place: DeviceArray) -> Array:
            dtype, dims = place.spec.dtype.numpy, place.spec.dims
            if not place.buffer.size:
                return np.empty(dims, dtype)
            return self.device.download(self._address(place.buffer), place.buffer.size).view(dtype).reshape(dims)

        return [download(place) for place in places]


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
