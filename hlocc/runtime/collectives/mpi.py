"""The simulator's engine. MPI carries the bytes, and NumPy stands in for NCCL's arithmetic."""

from collections import deque
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from hlocc.runtime.collectives.engine import Call, Clique
from hlocc.runtime.collectives.job import Job
from hlocc.runtime.device import Bytes, Device

REDUCERS = {"add": np.add, "multiply": np.multiply, "minimum": np.fmin, "maximum": np.fmax}
POISON = 0xFF


class MpiEngine:
    """Calls spoil their results at the start and run at the wait, so that using their buffers between shows."""

    def __init__(self, device: Device, job: Job, cliques: Sequence[Clique]) -> None:
        self._device, self._job = device, job
        self._started: deque[tuple[Any, Sequence[Call]]] = deque()
        self._ended = 0
        self._communicators = {}
        job.gather(None)  # Ranks arrive far apart, and Split spins.
        for clique in cliques:
            group = clique.group_of(job.rank)
            place = (group[0], group.index(job.rank)) if group else (job.mpi.UNDEFINED, 0)
            self._communicators[clique] = job.world.Split(*place)

    def start(self, clique: Clique, calls: Sequence[Call]) -> int:
        communicator = self._communicators[clique]
        for call in calls:
            if call.function != "send":
                shares = communicator.size if call.function == "all_gather" else 1
                self._device.fill(call.destination, POISON, shares * call.count * call.dtype.bytes)
        self._started.append((communicator, calls))
        return self._ended + len(self._started)

    def wait(self, ticket: int) -> None:
        while self._ended < ticket:
            run_calls(self._device, self._job, *self._started.popleft())
            self._ended += 1

    def close(self, *, finished: bool) -> None:
        for communicator in filter(None, self._communicators.values()) if finished else ():
            communicator.Free()


def run_calls(device: Device, job: Job, communicator: Any, calls: Sequence[Call]) -> None:
    posted = [_post(device, communicator, call) for call in calls]
    job.wait([request for request, _ in posted])
    for call, (_, received) in zip(calls, posted):
        if call.reducer:
            with np.errstate(all="ignore"):
                received = reduce(REDUCERS[call.reducer], received.view(call.dtype.numpy))
        if call.function != "send":
            device.upload(call.destination, received.reshape(-1).view(np.uint8))


def _post(device: Device, communicator: Any, call: Call) -> tuple[Any, Bytes]:
    """The request, and the array that it fills: for a reduction, a row from each rank."""
    size, ranks = call.count * call.dtype.bytes, communicator.size
    if call.function == "recv":
        return communicator.Irecv(data := np.empty(size, np.uint8), call.peer), data
    data = device.download(call.source, size * ranks if call.function == "reduce_scatter" else size)
    if call.function == "send":
        return communicator.Isend(data, call.peer), data
    if call.function == "broadcast":
        return communicator.Ibcast(data, call.peer), data
    rows = np.empty((ranks, size), np.uint8)
    post = communicator.Ialltoall if call.function == "reduce_scatter" else communicator.Iallgather
    return post(data, rows), rows
