"""A stand-in for NCCL behind the real nccl4py and the stand-in driver. It holds calls to NCCL's documented rules.

A group of calls is recorded, and runs, through MPI, only when the default stream waits for an event behind it.
"""

import ctypes
import os
import subprocess
import tempfile
import traceback
from collections import deque
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

from hlocc.ir.dtypes import DTYPES
from hlocc.runtime.collectives.engine import Call
from hlocc.runtime.collectives.job import MpiCommunicator
from hlocc.runtime.collectives.simulated import run_calls
from tests.cuda.abi import LEGACY_STREAM, Event, Stream
from tests.cuda.driver import Driver, exported
from tests.cuda.library import plugged_in

# As nccl.h numbers them.
TYPES = [DTYPES[name] for name in ("s8", "u8", "s32", "u32", "s64", "u64", "f16", "f32", "f64", "bf16")]
REDUCERS = ["add", "multiply", "maximum", "minimum"]
FUNCTIONS = {"AllReduce": "all_reduce", "ReduceScatter": "reduce_scatter", "AllGather": "all_gather"}
FUNCTIONS |= {"Broadcast": "broadcast", "Send": "send", "Recv": "recv"}
INVALID_USAGE = 5
ID_BYTES = 128
DEFAULT = (None, 0, LEGACY_STREAM)


class DriverWithNccl(Driver):
    def __init__(self, job):
        super().__init__(gpus=job.size)
        self.job, self.world = job, job.world.Dup()
        self.communicators, self.identities = {}, set()
        self.group = None  # The calls since ncclGroupStart.
        self.queued, self.ended = deque(), 0
        self.submitted, self.awaited = 0, 0  # Work on the default stream, and how much NCCL's stream has waited for.
        self.marks = {}

    def submit(self, handle, work):
        self.submitted += handle in DEFAULT
        super().submit(handle, work)

    def cuEventRecord(self, handle, stream):
        assert self.group is None, "calls are not on the stream before ncclGroupEnd"
        super().cuEventRecord(handle, stream)
        self.marks[handle] = stream in DEFAULT, self.submitted, self.ended + len(self.queued)

    @exported(c_void_p, c_void_p, c_uint)
    def cuStreamWaitEvent(self, stream, event, flags):
        self._get(event, Event)
        on_default, submitted, groups = self.marks[event]
        assert flags == 0 and on_default != (stream in DEFAULT)
        if on_default:
            self.awaited = submitted
        while not on_default and self.ended < groups:
            group, calls = self.queued.popleft()
            run_calls(self.simulator, MpiCommunicator(self.job, group), group.rank, calls)
            self.ended += 1

    def nccl(self, name, *arguments):
        try:
            if name in FUNCTIONS:
                self.record(FUNCTIONS[name], *arguments)
            else:
                getattr(self, name)(*arguments)
        except Exception:
            traceback.print_exc()
            return INVALID_USAGE
        return 0

    def GetUniqueId(self, address, *_):
        identity = bytes([self.job.rank]) + os.urandom(ID_BYTES - 1)
        ctypes.memmove(address, identity, ID_BYTES)

    def CommInitRank(self, out, ranks, address, rank, *_):
        assert self.group is None, "making a communicator cannot be grouped with other calls"
        assert self.context, "the GPU must be chosen first"
        identity = ctypes.string_at(address, ID_BYTES)
        assert identity not in self.identities, "an id makes one communicator"
        self.identities.add(identity)
        if (maker := identity[0]) == self.job.rank:
            joined = sorted([(rank, maker, identity), *(self.world.recv() for _ in range(ranks - 1))])
            assert [(position, same) for position, _, same in joined] == [(i, identity) for i in range(ranks)]
            members = [member for _, member, _ in joined]
            for member in set(members) - {maker}:
                self.world.send(members, member)
        else:
            self.world.send((rank, self.job.rank, identity), maker)
            members = self.world.recv(source=maker)
        self.communicators[handle := len(self.identities)] = self.world.Create_group(self.world.group.Incl(members))
        c_void_p.from_address(out).value = handle

    def CommDestroy(self, handle, *_):
        assert not self.queued
        self.communicators.pop(handle).Free()

    def GroupStart(self, *_):
        assert self.group is None
        self.group = []

    def GroupEnd(self, *_):
        group, self.group = self.group, None
        assert self.awaited == self.submitted, "NCCL's stream has not waited for the work that makes the operands"
        (handle,) = {handle for handle, _ in group}
        for _, call in group:
            if call.function != "send":
                self.simulator.fill(call.destination, 0xFF, call.count * call.dtype.bytes)
        self.queued.append((self.communicators[handle], [call for _, call in group]))

    def record(self, function, handle, stream, source, destination, count, type_number, last):
        assert not self._get(stream, Stream).is_blocking, "a blocking stream would not overlap the default one"
        ranks, dtype = self.communicators[handle].size, TYPES[type_number]
        read = count * dtype.bytes * (ranks if function == "reduce_scatter" else 1) * (function != "recv")
        written = count * dtype.bytes * (ranks if function == "all_gather" else 1) * (function != "send")
        assert read <= self.rest_of_allocation(source) and written <= self.rest_of_allocation(destination)
        # NCCL allows one overlap for each function, its in-place form. hlocc is to need none.
        assert source + read <= destination or destination + written <= source
        reducing = "reduce" in function
        assert reducing or last < ranks
        call = Call(function, source, destination, count, dtype, REDUCERS[last] if reducing else "", last)
        self.group.append((handle, call))


@contextmanager
def standing_in(job):
    with tempfile.TemporaryDirectory() as folder:
        path, source = Path(folder, "libnccl.so.2"), Path(__file__).with_name("libnccl.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libnccl.so.2", source, "-o", path], check=True)
        library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    driver = DriverWithNccl(job)
    prototype = ctypes.CFUNCTYPE(c_int, c_char_p, *[c_size_t] * 7)
    handler = prototype(lambda name, *arguments: driver.nccl(name.decode(), *arguments))
    library.set_handler(handler)
    with plugged_in(driver):
        yield
    assert driver.ended, "NCCL was never called"
    assert (driver.open_handles(), driver.communicators) == ([], {})
