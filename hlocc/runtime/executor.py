"""One program with a device to itself, run from the calling thread. Its parameters stay there between runs."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from hlocc.diagnostics import DeviceError, InputError
from hlocc.ir.attrs import Array
from hlocc.program.executable import Executable
from hlocc.program.signature import check_count, checked_array
from hlocc.runtime.buffers import Buffer, Pool
from hlocc.runtime.collectives.job import join_job
from hlocc.runtime.collectives.peers import check_rank_count, make_engine, needs_job
from hlocc.runtime.device import Device
from hlocc.runtime.host import Host
from hlocc.runtime.loaded import LoadedProgram, Progress, check_has_host, download, upload
from hlocc.runtime.memory import describe_buffers, donations


def check_runnable(executable: Executable, host: Host) -> None:
    """Refuse, before anything starts, a run that could not finish."""
    check_rank_count(executable)
    check_has_host(executable, host)


class Executor:
    """It takes the device over, and closes it."""

    def __init__(self, executable: Executable, device: Device, progress: Progress | None = None) -> None:
        self.executable, self.device, self.pool = executable, device, Pool(device)
        self.donations = donations(executable)
        self.parameters: dict[int, Buffer] = {}  # Those that hold an array.
        self.result_buffers: list[Buffer] = []
        self._is_in_step = True  # With the other ranks.
        with ExitStack() as cleanup:
            cleanup.callback(device.close)
            needed = sum(allocation.size for allocation in executable.allocations if allocation.kind != "parameter")
            if needed > device.free_bytes():
                raise self.pool.out_of_memory(needed, describe_buffers(executable))
            check_rank_count(executable)
            self._program = LoadedProgram(executable, device, self.pool, progress)
            cleanup.callback(self._program.close)
            self._engine = make_engine(device, join_job()) if needs_job(executable) else None
            if engine := self._engine:
                cleanup.callback(lambda: engine.close(finished=self._is_in_step))
            self._cleanup: ExitStack | None = cleanup.pop_all()

    def __enter__(self) -> "Executor":
        return self

    def __exit__(self, *failure: object) -> None:
        cleanup, self._cleanup = self._cleanup, None
        self.parameters, self.result_buffers = {}, []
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
        """Check that a run can finish, and put its arrays in place. A `Buffer` is one that is on the device."""
        self.check_ready(host)
        specs = [parameter.spec for parameter in self.executable.parameters]
        check_count(arrays, specs, "input")
        uploads = {}
        for i, (array, spec) in enumerate(zip(arrays, specs)):
            if array is None and i not in self.parameters:
                raise InputError(f"input {i} ('{spec.name}') is None, but the device holds no earlier array")
            if not isinstance(array, Buffer | None):
                uploads[i] = checked_array(array, spec, f"input {i}")

        buffers = {i: self.parameters[i] if array is None else array for i, array in enumerate(arrays)}
        buffers |= {i: Buffer(specs[i].bytes, specs[i]) for i in uploads}
        self.parameters, self.result_buffers = {}, []  # Their memory can now be used again.
        self.pool.provide(list(buffers.values()), lambda: describe_buffers(self.executable))
        for i, array in uploads.items():
            upload(self.device, buffers[i].address, array)
        self.result_buffers = [
            buffers[self.donations[i]] if i in self.donations else Buffer(result.spec.bytes, result.spec)
            for i, result in enumerate(self.executable.results)
        ]
        self.parameters = buffers

    def execute(self, host: Host) -> None:
        """Run what was prepared, to the end."""
        try:
            self.enqueue(host)
            self.device.synchronize()
        except BaseException:
            self.parameters = {}  # A failed run may leave anything in donated buffers.
            raise

    def enqueue(self, host: Host) -> None:
        """Ask the device for all the work of a run, waiting for it only where a thunk must."""
        if self._engine and not self._is_in_step:
            raise DeviceError("an earlier run failed midway, so the ranks are out of step: open the program again")
        self._is_in_step = False
        self._program.enqueue(list(self.parameters.values()), self.result_buffers, host, self._engine)
        self._is_in_step = True

    def results(self) -> list[Array]:
        pairs = zip(self.result_buffers, self.executable.results)
        return [download(self.device, buffer.address, result.spec) for buffer, result in pairs]
