"""A stand-in for NCCL behind the real nccl4py and the stand-in driver. It holds calls to NCCL's documented rules.

A group of calls is recorded, and runs, on the host, only when the default stream waits for an event behind it.
"""

import ctypes
import os
import subprocess
import tempfile
import traceback
from collections import defaultdict, deque
from contextlib import contextmanager, suppress
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass, field
from pathlib import Path

from hlocc.ir.dtypes import DTYPES
from hlocc.runtime.collectives.engine import Call, Clique
from hlocc.runtime.collectives.job import MpiCommunicator
from hlocc.runtime.collectives.simulated import run_calls
from hlocc.runtime.collectives.team import Group, Team
from tests.cuda.abi import LEGACY_STREAM, Event, Stream
from tests.cuda.driver import Driver
from tests.cuda.exports import exported
from tests.cuda.library import plugged_in

# As nccl.h numbers them.
TYPES = [DTYPES[name] for name in ("s8", "u8", "s32", "u32", "s64", "u64", "f16", "f32", "f64", "bf16")]
REDUCERS = ["add", "multiply", "maximum", "minimum"]
FUNCTIONS = {"AllReduce": "all_reduce", "ReduceScatter": "reduce_scatter", "AllGather": "all_gather"}
FUNCTIONS |= {"Broadcast": "broadcast", "Send": "send", "Recv": "recv"}
INVALID_USAGE = 5
ID_BYTES = 128
DEFAULT = (None, 0, LEGACY_STREAM)


@dataclass
class Rank:
    group: list | None = None  # The calls since ncclGroupStart.
    queued: deque = field(default_factory=deque)
    ended: int = 0
    submitted: int = 0  # Work on the default stream,
    awaited: int = 0  # and how much of it NCCL's stream has waited for.


class Aborted(Exception):
    pass


class DriverWithNccl(Driver):
    """A subclass says how ranks meet."""

    def __init__(self, gpus):
        super().__init__(gpus=gpus)
        self.communicators, self.identities = {}, set()
        self.ranks = defaultdict(Rank)  # By context.
        self.marks, self.groups_run, self.aborted = {}, 0, 0

    @property
    def own(self):
        return self.ranks[self.context]

    def submit(self, handle, work):
        self.own.submitted += handle in DEFAULT
        super().submit(handle, work)

    def cuEventRecord(self, handle, stream):
        own = self.own
        assert own.group is None, "calls are not on the stream before ncclGroupEnd"
        super().cuEventRecord(handle, stream)
        self.marks[handle] = stream in DEFAULT, own.submitted, own.ended + len(own.queued)

    @exported(c_void_p, c_void_p, c_uint)
    def cuStreamWaitEvent(self, stream, event, flags):
        self._get(event, Event)
        own, (on_default, submitted, groups) = self.own, self.marks[event]
        assert flags == 0 and on_default != (stream in DEFAULT)
        if on_default:
            own.awaited = submitted
        while not on_default and own.ended < groups:
            (communicator, position), calls = own.queued.popleft()
            self.lock.release()  # Other threads must get to their part.
            try:
                with suppress(Aborted):
                    run_calls(self.simulator, communicator, position, calls)
            finally:
                self.lock.acquire()
            own.ended += 1
            self.groups_run += 1

    def nccl(self, name, *arguments):
        try:
            with self.lock:
                if name in FUNCTIONS:
                    self.record(FUNCTIONS[name], *arguments)
                else:
                    getattr(self, name)(*arguments)
        except Exception:
            traceback.print_exc()
            return INVALID_USAGE
        return 0

    def GetUniqueId(self, address, *_):
        ctypes.memmove(address, os.urandom(ID_BYTES), ID_BYTES)

    def CommInitRank(self, out, ranks, address, rank, *_):
        assert self.own.group is None, "making a communicator cannot be grouped with other calls"
        assert self.context, "the GPU must be chosen first"
        identity = ctypes.string_at(address, ID_BYTES)
        assert (identity, self.context) not in self.identities, "an id makes one communicator, with a rank on each GPU"
        self.identities.add((identity, self.context))
        self.communicators[handle := len(self.identities)] = self.meet(identity, ranks, rank), rank
        self.owners[handle] = self.context
        c_void_p.from_address(out).value = handle

    def CommDestroy(self, handle, *_):
        assert not self.own.queued
        self.communicators.pop(handle)[0].close()

    def CommAbort(self, handle, *_):
        self.aborted += 1
        self.communicators.pop(handle)

    def GroupStart(self, *_):
        assert self.own.group is None
        self.own.group = []

    def GroupEnd(self, *_):
        own = self.own
        group, own.group = own.group, None
        assert own.awaited == own.submitted, "NCCL's stream has not waited for the work that makes the operands"
        (handle,) = {handle for handle, _ in group}
        assert self.owners[handle] == self.context
        for _, call in group:
            if call.function != "send":
                self.simulator.fill(call.destination, 0xFF, call.count * call.dtype.bytes)
        own.queued.append((self.communicators[handle], [call for _, call in group]))

    def record(self, function, handle, stream, source, destination, count, type_number, last):
        assert not self._get(stream, Stream).is_blocking, "a blocking stream would not overlap the default one"
        ranks, dtype = self.communicators[handle][0].size, TYPES[type_number]
        read = count * dtype.bytes * (ranks if function == "reduce_scatter" else 1) * (function != "recv")
        written = count * dtype.bytes * (ranks if function == "all_gather" else 1) * (function != "send")
        assert read <= self.rest_of_allocation(source) and written <= self.rest_of_allocation(destination)
        # NCCL allows one overlap for each function, its in-place form. hlocc is to need none.
        assert source + read <= destination or destination + written <= source
        reducing = "reduce" in function
        assert reducing or last < ranks
        call = Call(function, source, destination, count, dtype, REDUCERS[last] if reducing else "", last)
        self.own.group.append((handle, call))


class ProcessWithNccl(DriverWithNccl):
    def __init__(self, job):
        super().__init__(gpus=job.size)
        self.job, self.world = job, job.world.Dup()

    def GetUniqueId(self, address, *_):
        ctypes.memmove(address, bytes([self.job.rank]) + os.urandom(ID_BYTES - 1), ID_BYTES)

    def meet(self, identity, ranks, rank):
        if (maker := identity[0]) == self.job.rank:
            joined = sorted([(rank, maker, identity), *(self.world.recv() for _ in range(ranks - 1))])
            assert [(position, same) for position, _, same in joined] == [(i, identity) for i in range(ranks)]
            members = [member for _, member, _ in joined]
            for member in set(members) - {maker}:
                self.world.send(members, member)
        else:
            self.world.send((rank, self.job.rank, identity), maker)
            members = self.world.recv(source=maker)
        return MpiCommunicator(self.job, self.world.Create_group(self.world.group.Incl(members)))


class ThreadsWithNccl(DriverWithNccl):
    def __init__(self, gpus):
        super().__init__(gpus)
        self.teams = {}  # By id.

    def meet(self, identity, ranks, rank):
        team = self.teams.setdefault(identity, Team(ranks))
        group = Group(team, Clique((tuple(range(ranks)),)), rank)
        group.abort = lambda: team.fail(Aborted())
        return group

    def CommAbort(self, handle, *_):
        self.communicators[handle][0].abort()
        super().CommAbort(handle)


def install(driver):
    source = Path(__file__).with_name("libnccl.c")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libnccl.so.2")
        subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2", source, "-o", path], check=True)
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    prototype = ctypes.CFUNCTYPE(c_int, c_char_p, *[c_size_t] * 7)
    driver.handler = prototype(lambda name, *arguments: driver.nccl(name.decode(), *arguments))
    library.set_handler(driver.handler)
    return driver


@contextmanager
def standing_in(job):
    with plugged_in(install(ProcessWithNccl(job))) as driver:
        yield
    assert driver.groups_run, "NCCL was never called"
    assert (driver.open_handles(), driver.communicators) == ([], {})
