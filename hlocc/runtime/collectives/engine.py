"""What moves bytes between ranks: NCCL on GPUs, MPI in the simulator."""

from collections.abc import Sequence
from typing import Literal, Protocol

from hlocc.ir.dtypes import DType
from hlocc.support.frozen import frozen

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


class Engine(Protocol):
    """It is made for a list of cliques, by every rank at once."""

    def start(self, clique: Clique, calls: Sequence[Call]) -> int:
        """Let the calls progress together, after the device's work so far and after earlier calls. Gives a ticket."""

    def wait(self, ticket: int) -> None:
        """Hold the device's further work until those calls have ended."""

    def close(self, *, finished: bool) -> None:
        """Unless the last run finished, other ranks must not be waited for."""
