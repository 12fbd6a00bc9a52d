"""What moves bytes between ranks: NCCL on GPUs, and the host in the simulator."""

from collections.abc import Sequence
from typing import Literal, Protocol, TypeVar

from hlocc.ir.dtypes import DType
from hlocc.runtime.device import Bytes
from hlocc.support.frozen import frozen

T = TypeVar("T")
Function = Literal["all_reduce", "reduce_scatter", "all_gather", "broadcast", "send", "recv"]


@frozen
class Clique:
    """The groups for which communicators are made together. A rank is in one of them at most."""

    groups: tuple[tuple[int, ...], ...]
    channel: int | None = None  # Messages carry no tag, so each channel of `send` has a communicator of its own.

    def group_of(self, rank: int) -> tuple[int, ...]:
        return next((group for group in self.groups if rank in group), ())


@frozen
class Call:
    """One of NCCL's functions. Source and destination never overlap."""

    function: Function
    source: int
    destination: int
    count: int  # The elements of the smaller of the two.
    dtype: DType = DType.U8
    reducer: str = ""
    peer: int = 0  # A position in the group: the other end, or the root.


class Communicator(Protocol):
    """Carries host bytes inside a group. Peers are positions in it, and messages between two keep their order."""

    size: int

    def exchange(self, sends: Sequence[tuple[int, Bytes]], receives: Sequence[tuple[int, int]]) -> list[Bytes]:
        """Each is a peer, with the bytes for it or the number of those from it."""

    def close(self) -> None: ...


class Ranks(Protocol):
    """One rank's view of all: processes under MPI, or threads. Every rank makes the same calls in the same order."""

    rank: int
    size: int

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""

    def split(self, clique: Clique) -> Communicator | None:
        """That of this rank's group, if it is in one."""

    def line_up(self) -> None:
        """Wait for the ranks that share this process."""


class Engine(Protocol):
    ranks: Ranks

    def join(self, cliques: Sequence[Clique]) -> None:
        """Every rank calls this before a run, once it has its memory. Communicators are kept for later runs."""

    def start(self, clique: Clique, calls: Sequence[Call]) -> int:
        """Let the calls progress together, after the device's work so far and after earlier calls. Gives a ticket."""

    def wait(self, ticket: int) -> None:
        """Hold the device's further work until those calls have ended."""

    def close(self, *, finished: bool) -> None:
        """Unless the last run finished, other ranks must not be waited for."""
