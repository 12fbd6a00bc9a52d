"""One rank's part in the thunks that involve others, as calls of an engine."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence

from hlocc.diagnostics import InputError
from hlocc.program.executable import Executable
from hlocc.program.obstacles import wrong_rank_count
from hlocc.program.thunks import BufferSlice, Collective, DeviceArray, RankId, Transfer, Wait, walk
from hlocc.runtime.buffers import Buffer, Pool
from hlocc.runtime.collectives.engine import Call, Clique, Engine, Function, Ranks
from hlocc.runtime.collectives.job import launched_ranks
from hlocc.runtime.device import Device
from hlocc.runtime.gpu import as_gpu

Piece = tuple[int, int]  # An address and a size.

FUNCTIONS: dict[str, Function] = {
    "all-reduce": "all_reduce",
    "reduce-scatter": "reduce_scatter",
    "all-gather": "all_gather",
    "collective-broadcast": "broadcast",
}


def needs_job(executable: Executable) -> bool:
    several = executable.replica_count * executable.num_partitions > 1
    return several or any(isinstance(thunk, Collective | Transfer | RankId) for thunk in walk(executable.thunks))


def check_rank_count(executable: Executable) -> None:
    """A program for one device may run beside others, under any launcher."""
    ranks = launched_ranks() if needs_job(executable) else 1
    if problem := wrong_rank_count(executable.replica_count, executable.num_partitions, ranks):
        raise InputError(problem)


def make_engine(device: Device, ranks: Ranks) -> Engine:
    if gpu := as_gpu(device):
        from hlocc.runtime.collectives.nccl import NcclEngine

        return NcclEngine(gpu, ranks)
    from hlocc.runtime.collectives.simulated import SimulatedEngine

    return SimulatedEngine(device, ranks)


def cliques_of(executable: Executable) -> list[Clique]:
    steps = (thunk for thunk in walk(executable.thunks) if isinstance(thunk, Collective | Transfer))
    return list(dict.fromkeys(_clique(thunk, executable.replica_count * executable.num_partitions) for thunk in steps))


def _clique(thunk: Collective | Transfer, ranks: int) -> Clique:
    everyone = (tuple(range(ranks)),)
    if isinstance(thunk, Transfer):
        return Clique(everyone, thunk.channel)
    return Clique(everyone if thunk.opcode == "collective-permute" else thunk.groups)


class Peers:
    """It lasts for one run."""

    def __init__(
        self, executable: Executable, device: Device, pool: Pool, engine: Engine, address: Callable[[BufferSlice], int]
    ) -> None:
        self._device, self._pool, self._engine, self._address = device, pool, engine, address
        self._rank = engine.ranks.rank
        self._ids = dict(zip(("replica", "partition"), divmod(self._rank, executable.num_partitions)))
        self._tickets: dict[str, int] = {}  # Of the collectives under way, by label.
        self._lead: Counter[tuple[int, int]] = Counter()  # By channel and source: messages received, less those sent.
        self._inboxes: defaultdict[tuple[int, int], deque[list[Buffer]]] = defaultdict(deque)

    def run(self, thunk: Collective | Wait | Transfer | RankId) -> None:
        match thunk:
            case Collective():
                self._start(thunk)
            case Wait():
                self._engine.wait(self._tickets.pop(thunk.collective))
            case Transfer(end="send"):
                self._send(thunk)
            case Transfer():
                self._receive(thunk)
            case RankId():
                for i, byte in enumerate(self._ids[thunk.axis].to_bytes(4, "little")):  # An upload would wait.
                    self._device.fill(self._address(thunk.destination) + i, byte, 1)

    def _start(self, thunk: Collective) -> None:
        operands, results = self._pieces(thunk.operands), self._pieces(thunk.results)
        if thunk.opcode == "collective-permute":
            source, target = self._ends(thunk.groups)
            calls, receives = _messages(operands, target, results, source), source is not None
        else:
            group = Clique(thunk.groups).group_of(self._rank)
            calls, receives = _calls(thunk, operands, results, len(group)) if group else [], bool(group)
        if not receives:
            self._zero(results)
        ticket = self._engine.start(self._clique(thunk), calls)
        if thunk.overlapped:
            self._tickets[thunk.label] = ticket
        else:
            self._engine.wait(ticket)

    def _send(self, thunk: Transfer) -> None:
        """A send blocks until it is received, so a rank takes its own source's message at the same time.

        That is the one which the same thunk sends there, unless this rank has asked for it already.
        """
        (source, target), pieces = self._ends(thunk.pairs or ()), self._pieces(thunk.arrays)
        early = []
        if source is not None and self._lead[thunk.channel, source] > 0:
            self._lead[thunk.channel, source] -= 1
        elif source is not None:
            buffers = [self._pool.take(size, "a message") for _, size in pieces]
            self._inboxes[thunk.channel, source].append(buffers)
            early = [(buffer.address, buffer.size) for buffer in buffers]
        self._engine.wait(self._engine.start(self._clique(thunk), _messages(pieces, target, early, source)))

    def _receive(self, thunk: Transfer) -> None:
        (source, _), pieces = self._ends(thunk.pairs or ()), self._pieces(thunk.arrays)
        if source is None:
            self._zero(pieces)
        elif inbox := self._inboxes[thunk.channel, source]:
            for (destination, size), early in zip(pieces, inbox.popleft()):
                self._device.copy(destination, early.address, size)
        else:
            self._lead[thunk.channel, source] += 1
            self._engine.wait(self._engine.start(self._clique(thunk), _messages([], None, pieces, source)))

    def _clique(self, thunk: Collective | Transfer) -> Clique:
        return _clique(thunk, self._engine.ranks.size)

    def _ends(self, pairs: Sequence[Sequence[int]]) -> tuple[int | None, int | None]:
        """The rank that sends to this one, and the rank that this one sends to."""
        source = next((source for source, target in pairs if target == self._rank), None)
        return source, next((target for source, target in pairs if source == self._rank), None)

    def _pieces(self, arrays: Sequence[DeviceArray]) -> list[Piece]:
        return [(self._address(array.buffer), array.buffer.size) for array in arrays if array.buffer.size]

    def _zero(self, pieces: list[Piece]) -> None:
        for address, size in pieces:
            self._device.fill(address, 0, size)


def _messages(sent: list[Piece], target: int | None, received: list[Piece], source: int | None) -> list[Call]:
    sends = [Call("send", address, 0, size, peer=target) for address, size in sent if target is not None]
    return sends + [Call("recv", 0, address, size, peer=source) for address, size in received if source is not None]


def _calls(thunk: Collective, operands: list[Piece], results: list[Piece], ranks: int) -> list[Call]:
    """What only moves data moves it as bytes."""
    if thunk.opcode == "all-to-all":
        shares = zip(_shares(operands, ranks), _shares(results, ranks))
        return [call for peer, (sent, got) in enumerate(shares) for call in _messages([sent], peer, [got], peer)]
    calls, function = [], FUNCTIONS[thunk.opcode]
    dtypes = [array.spec.dtype for array in thunk.operands if array.buffer.size]  # An empty array has no piece.
    for dtype, (source, size), (destination, result_size) in zip(dtypes, operands, results):
        if thunk.reducer:
            calls.append(Call(function, source, destination, result_size // dtype.bytes, dtype, thunk.reducer))
        else:
            calls.append(Call(function, source, destination, size))
    return calls


def _shares(pieces: list[Piece], ranks: int) -> list[Piece]:
    """An all-to-all has an array for each rank, or one to cut up."""
    if len(pieces) != 1:
        return pieces
    address, size = pieces[0][0], pieces[0][1] // ranks
    return [(address + peer * size, size) for peer in range(ranks)]
