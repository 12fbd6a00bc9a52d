"""The devices of one process, with arrays that stay on them and programs that pass those on. Calls return at once.

Any thread may call. A failure goes into the buffers that the work was to fill, and on into whatever is made from them.
"""

import threading
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial

import numpy as np

from hlocc.diagnostics import DeviceError, Error, InputError
from hlocc.ir.attrs import Array
from hlocc.program.executable import Executable
from hlocc.program.signature import ArraySpec
from hlocc.runtime.buffers import UNPLACED, Buffer
from hlocc.runtime.collectives.engine import Engine
from hlocc.runtime.collectives.peers import make_engine, needs_job
from hlocc.runtime.collectives.team import Member, Team
from hlocc.runtime.device import Device
from hlocc.runtime.host import Host
from hlocc.runtime.loaded import LoadedProgram, check_has_host, download, upload
from hlocc.runtime.memory import donations
from hlocc.runtime.replay import never_waits
from hlocc.runtime.stream import Event, Stream


class Placed:
    """A program with a device for each of its ranks. It is loaded there when it first runs."""

    def __init__(self, executable: Executable, devices: Sequence[int], host: Host) -> None:
        check_has_host(executable, host)
        if len(devices) != executable.replica_count * executable.num_partitions:
            raise InputError(f"'{executable.name}' was not compiled for {len(devices)} devices")
        self.executable, self.devices, self.host = executable, tuple(devices), host
        self.donations = donations(executable)
        self.needs_team, self.never_waits = needs_job(executable), never_waits(executable.thunks)
        self.parameter_sizes = [parameter.spec.bytes for parameter in executable.parameters]
        self.results = [
            (self.donations.get(i), each.spec.bytes, each.spec) for i, each in enumerate(executable.results)
        ]
        self.loaded: dict[int, LoadedProgram] = {}  # By rank.


class _Crew:
    """The team on one list of devices, with its engines, which keep their communicators from program to program."""

    def __init__(self, size: int) -> None:
        self.team = Team(size)
        self._engines: dict[int, Engine] = {}

    def engine(self, rank: int, device: Device) -> Engine:
        if rank not in self._engines:
            self._engines[rank] = make_engine(device, Member(self.team, rank))
            self.team.on_failure(partial(_abort, self._engines[rank]))
        return self._engines[rank]


def _abort(engine: Engine) -> None:
    with suppress(Error):  # There is a better failure to report.
        engine.close(finished=False)


class Client:
    """It has the devices for the life of the process. They are named by their positions."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.streams = [Stream(device) for device in devices]
        self._ordering = threading.Lock()  # Work that spans streams must stand in the same order on all.
        self._crews: dict[tuple[int, ...], _Crew] = {}
        self._choosing_crew = threading.Lock()

    def put(self, array: Array, spec: ArraySpec, device: int, after: Event | None = None) -> Buffer:
        """The array must be row-major, and stay as it is from the event on."""
        stream, buffer = self.streams[device], Buffer(spec.bytes, spec)

        def work() -> None:
            if after:
                after.check()
            stream.pool.provide([buffer])
            upload(stream.device, buffer.address, array)

        stream.submit(work, [buffer])
        return buffer

    def read(self, buffer: Buffer, spec: ArraySpec, device: int, into: Array) -> Event:
        stream = self.streams[device]

        def work() -> None:
            buffer.check_filled()
            into[...] = download(stream.device, buffer.address, spec)

        return stream.submit(work)

    def ready(self, buffer: Buffer, device: int) -> Event:
        """It also waits for what was asked of the device after that buffer's work."""
        stream = self.streams[device]

        def work() -> None:
            buffer.check_filled()
            stream.device.synchronize()

        return stream.submit(work)

    def copy(self, buffer: Buffer, spec: ArraySpec, source: int, destination: int) -> Buffer:
        """Between two devices it goes through the host."""
        if source != destination:
            staged = np.empty(spec.dims, spec.dtype.numpy)
            with self._spanning_streams():
                return self.put(staged, spec, destination, after=self.read(buffer, spec, source, staged))
        stream, copy = self.streams[source], Buffer(buffer.size, spec)

        def work() -> None:
            buffer.check_filled()
            stream.pool.provide([copy])
            stream.device.copy(copy.address, buffer.address, copy.size)

        stream.submit(work, [copy], never_waits=True)
        return copy

    def execute(
        self, program: Placed, arguments: Sequence[list[Buffer]], kept: Collection[int] = ()
    ) -> list[tuple[list[Buffer], Event]]:
        """For each rank, its results and the end of its work on the host.

        A donated argument becomes a result, unless it is among those to be `kept`.
        """
        for parameters in arguments:
            _check_arguments(program, parameters, kept)
        if not program.needs_team:
            return [self._submit(program, 0, arguments[0], kept, None)]
        chosen: list[_Crew] = []  # By the first rank to start: only then is it known whether earlier runs failed.
        with self._spanning_streams():
            return [self._submit(program, rank, each, kept, chosen) for rank, each in enumerate(arguments)]

    def unload(self, program: Placed) -> None:
        def work(rank: int) -> None:
            if loaded := program.loaded.pop(rank, None):
                loaded.unload()

        for rank, device in enumerate(program.devices):
            self.streams[device].queue(partial(work, rank))

    def interrupt(self) -> None:
        for stream in self.streams:
            stream.interrupt()
        for crew in list(self._crews.values()):
            crew.team.fail(DeviceError("the work was interrupted"))

    def finish(self) -> None:
        """Do what is queued, and end the threads."""
        for stream in self.streams:
            stream.close()

    def _spanning_streams(self) -> AbstractContextManager[bool]:
        if any(stream.is_current for stream in self.streams):
            raise InputError("a callback cannot start work that involves several devices")
        return self._ordering

    def _submit(
        self, program: Placed, rank: int, parameters: list[Buffer], kept: Collection[int], chosen: list[_Crew] | None
    ) -> tuple[list[Buffer], Event]:
        device = program.devices[rank]
        for i in set(program.donations.values()).intersection(kept) if kept else ():
            parameters = parameters.copy()
            parameters[i] = self.copy(parameters[i], program.executable.parameters[i].spec, device, device)
        results = [Buffer(size, spec) if taken is None else parameters[taken] for taken, size, spec in program.results]
        work = partial(self._run, program, rank, parameters, results, chosen)
        is_quick = program.never_waits and chosen is None and rank in program.loaded
        return results, self.streams[device].submit(work, results, never_waits=is_quick)

    def _run(
        self, program: Placed, rank: int, parameters: list[Buffer], results: list[Buffer], chosen: list[_Crew] | None
    ) -> None:
        stream = self.streams[program.devices[rank]]
        crew = None if chosen is None else self._crew(program.devices, chosen)
        try:
            stream.check_uninterrupted()
            for buffer in parameters:
                if buffer.error or buffer.address == UNPLACED:
                    buffer.check_filled()
            if rank not in program.loaded:
                loaded = LoadedProgram(program.executable, stream.device, stream.pool, stream.check_uninterrupted)
                program.loaded[rank] = loaded
            engine = crew.engine(rank, stream.device) if crew else None
            program.loaded[rank].enqueue(parameters, results, program.host, engine)
            if engine:
                engine.ranks.line_up()  # So that a failure on any rank is one on all.
        except BaseException as error:
            if crew and (first := crew.team.fail(error)) is not error:
                raise first from None
            raise

    def _crew(self, devices: tuple[int, ...], chosen: list[_Crew]) -> _Crew:
        with self._choosing_crew:
            if not chosen:
                if devices not in self._crews or self._crews[devices].team.failure:
                    self._crews[devices] = _Crew(len(devices))
                chosen.append(self._crews[devices])
            return chosen[0]


def _check_arguments(program: Placed, parameters: list[Buffer], kept: Collection[int]) -> None:
    if [buffer.size for buffer in parameters] != program.parameter_sizes:
        raise InputError(f"the arguments do not have the sizes that '{program.executable.name}' was compiled for")
    if program.donations and len(set(parameters)) < len(parameters):
        for i in program.donations.values():
            if i not in kept and parameters.count(parameters[i]) > 1:
                raise InputError(f"argument {i} is donated, so it is overwritten, but it is another argument too")
