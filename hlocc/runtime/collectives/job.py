"""The processes that an MPI launcher started. Importing this loads no MPI."""

import os
import socket
import sys
import time
from collections.abc import Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from hlocc.diagnostics import DeviceError

if TYPE_CHECKING:
    from hlocc.runtime.collectives.engine import Clique
    from hlocc.runtime.device import Bytes

T = TypeVar("T")

SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")  # MPICH and Slurm; Open MPI.
POLL_SECONDS = 0.001
INSTALL = "install hlocc's extra 'distributed' (pip install 'hlocc[distributed]')"


def launched_ranks() -> int:
    """How many processes were started together with this one, itself included."""
    sizes = (os.environ.get(name, "") for name in SIZE_VARIABLES)
    return next((int(size) for size in sizes if size.isdecimal()), 1)


class Job:
    """All but `abort` must be called by every rank, in one order."""

    def __init__(self, mpi: Any) -> None:
        self.mpi, self.world = mpi, mpi.COMM_WORLD.Dup()  # The user's own messages stay apart.
        self.rank: int = self.world.rank
        self.size: int = self.world.size

    def wait(self, requests: Sequence[Any]) -> None:
        """MPI's own waits spin, which starves the other ranks where they outnumber the cores."""
        while not self.mpi.Request.Testall(requests):
            time.sleep(POLL_SECONDS)

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        self.wait([self.world.Ibarrier()])
        return list(self.world.allgather(value))

    def split(self, clique: "Clique") -> "MpiCommunicator | None":
        self.gather(None)  # Ranks arrive far apart, and Split spins.
        group = clique.group_of(self.rank)
        handle = self.world.Split(*((group[0], group.index(self.rank)) if group else (self.mpi.UNDEFINED, 0)))
        return MpiCommunicator(self, handle) if group else None

    def line_up(self) -> None:
        """Each rank has a process of its own."""

    def from_first(self, value: T) -> T:
        """The value that rank 0 gives."""
        self.wait([self.world.Ibarrier()])
        value = self.world.bcast(value)
        return value

    @cached_property
    def gpu_ordinal(self) -> int:
        """The ranks that see the same GPUs take one each."""
        views = self.gather((socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")))
        return views[: self.rank].count(views[self.rank])

    def abort(self, status: int) -> NoReturn:
        """End every rank at once."""
        sys.stderr.flush()
        self.world.Abort(status)
        os._exit(status)


class MpiCommunicator:
    def __init__(self, job: Job, handle: Any) -> None:
        self._job, self._handle = job, handle
        self.size: int = handle.size

    def exchange(self, sends: Sequence[tuple[int, "Bytes"]], receives: Sequence[tuple[int, int]]) -> list["Bytes"]:
        import numpy as np

        received = [np.empty(size, np.uint8) for _, size in receives]
        requests = [self._handle.Irecv(data, peer) for data, (peer, _) in zip(received, receives)]
        self._job.wait(requests + [self._handle.Isend(data, peer) for peer, data in sends])
        return received

    def close(self) -> None:
        self._handle.Free()


@cache
def join_job() -> Job:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # The second if mpi4py finds no MPI library.
        raise DeviceError(f"several ranks need mpi4py and an MPI library: {INSTALL}") from error
    job = Job(MPI)
    if job.size != launched_ranks():
        raise DeviceError(
            f"the launcher started {launched_ranks()} processes, but MPI sees {job.size}:"
            " use the mpiexec of the MPI library that mpi4py loads"
        )
    return job
