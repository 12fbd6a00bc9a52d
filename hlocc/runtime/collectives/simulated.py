"""The simulator's engine. The host carries the bytes, and NumPy stands in for NCCL's arithmetic."""

from collections import deque
from collections.abc import Sequence
from functools import reduce

import numpy as np

from hlocc.runtime.collectives.engine import Call, Clique, Communicator, Ranks
from hlocc.runtime.device import Bytes, Device

REDUCERS = {"add": np.add, "multiply": np.multiply, "minimum": np.fmin, "maximum": np.fmax}
POISON = 0xFF


class SimulatedEngine:
    """Calls spoil their results at the start and run at the wait, so that using their buffers between shows."""

    def __init__(self, device: Device, ranks: Ranks) -> None:
        self._device, self.ranks = device, ranks
        self._started: deque[tuple[Clique, Sequence[Call]]] = deque()
        self._ended = 0
        self._communicators: dict[Clique, Communicator | None] = {}

    def join(self, cliques: Sequence[Clique]) -> None:
        for clique in cliques:
            if clique not in self._communicators:
                self._communicators[clique] = self.ranks.split(clique)

    def start(self, clique: Clique, calls: Sequence[Call]) -> int:
        for call in calls:
            if call.function != "send":
                shares = len(clique.group_of(self.ranks.rank)) if call.function == "all_gather" else 1
                self._device.fill(call.destination, POISON, shares * call.count * call.dtype.bytes)
        self._started.append((clique, calls))
        return self._ended + len(self._started)

    def wait(self, ticket: int) -> None:
        while self._ended < ticket:
            clique, calls = self._started.popleft()
            if communicator := self._communicators[clique]:
                run_calls(self._device, communicator, clique.group_of(self.ranks.rank).index(self.ranks.rank), calls)
            self._ended += 1

    def close(self, *, finished: bool) -> None:
        for communicator in filter(None, self._communicators.values()) if finished else ():
            communicator.close()


def run_calls(device: Device, communicator: Communicator, position: int, calls: Sequence[Call]) -> None:
    everyone = range(communicator.size)
    sends = [message for call in calls for message in _messages(device, call, position, everyone)]
    receives = [(peer, call.count * call.dtype.bytes) for call in calls for peer in _sources(call, everyone)]
    received = iter(communicator.exchange(sends, receives))
    for call in calls:
        rows = [next(received) for _ in _sources(call, everyone)]
        if call.reducer:
            with np.errstate(all="ignore"):
                rows = [reduce(REDUCERS[call.reducer], [row.view(call.dtype.numpy) for row in rows]).view(np.uint8)]
        if rows:
            device.upload(call.destination, np.concatenate(rows))


def _messages(device: Device, call: Call, position: int, everyone: range) -> list[tuple[int, Bytes]]:
    size = call.count * call.dtype.bytes
    if call.function == "recv" or (call.function == "broadcast" and position != call.peer):
        return []
    if call.function == "reduce_scatter":
        return [(peer, device.download(call.source + peer * size, size)) for peer in everyone]
    data = device.download(call.source, size)
    return [(peer, data) for peer in ([call.peer] if call.function == "send" else everyone)]


def _sources(call: Call, everyone: range) -> Sequence[int]:
    if call.function == "send":
        return []
    return [call.peer] if call.function in ("recv", "broadcast") else everyone
