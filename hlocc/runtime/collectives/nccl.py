"""The GPU's engine: NCCL on a stream of its own, tied to the default stream by events. The host only carries ids.

There is a communicator for each set of groups and for each channel of `send`. The calls of one thunk form one NCCL
group, every rank issues thunks in one order, and no call is in place.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hlocc.diagnostics import DeviceError
from hlocc.ir.dtypes import DType
from hlocc.runtime.collectives.engine import Call, Clique, Ranks
from hlocc.runtime.cuda.device import DEFAULT_STREAM, CudaDevice
from hlocc.runtime.cuda.driver import call as driver_call
from hlocc.runtime.cuda.driver import cu

DATA_TYPES = {
    **{DType.S8: "Int8", DType.U8: "Uint8", DType.S32: "Int32", DType.U32: "Uint32"},
    **{DType.S64: "Int64", DType.U64: "Uint64"},
    **{DType.F16: "Float16", DType.BF16: "Bfloat16", DType.F32: "Float32", DType.F64: "Float64"},
}
REDUCERS = {"add": "Sum", "multiply": "Prod", "minimum": "Min", "maximum": "Max"}
INSTALL = "install hlocc's extra 'nccl' (pip install 'hlocc[nccl]')"


class NcclEngine:
    """One stream serves all communicators, so that no two of them ever run at once."""

    def __init__(self, device: CudaDevice, ranks: Ranks) -> None:
        self._nccl, self._context, self.ranks = _bindings(), device.context, ranks
        self._joined: set[Clique] = set()
        self._communicators: dict[Clique, Any] = {}
        self._ends: deque[Any] = deque()  # An event for each start that has not been waited for.
        self._waited = 0
        with self._context:
            self._stream = driver_call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def join(self, cliques: Sequence[Clique]) -> None:
        self.ranks.line_up()  # An allocation may wait for a kernel of NCCL's on another GPU, which waits for this rank.
        for clique in cliques:
            if clique not in self._joined:
                with self._context, _reporting():
                    self._join(clique)

    def start(self, clique: Clique, calls: Sequence[Call]) -> int:
        with self._context:
            _hold(self._stream, _mark(DEFAULT_STREAM))
            if calls:
                self._issue_together(calls, self._communicators[clique])
            self._ends.append(_mark(self._stream))  # Only now are the calls sure to be on the stream.
        return self._waited + len(self._ends)

    def wait(self, ticket: int) -> None:
        while self._waited < ticket:
            with self._context:
                _hold(DEFAULT_STREAM, self._ends.popleft())
            self._waited += 1

    def close(self, *, finished: bool) -> None:
        with self._context, _reporting():
            while self._ends:
                cu.cuEventDestroy(self._ends.pop())
            for clique in list(self._communicators):  # In one order on every rank.
                (self._nccl.comm_destroy if finished else self._nccl.comm_abort)(self._communicators.pop(clique))
            cu.cuStreamDestroy(self._stream)

    def _join(self, clique: Clique) -> None:
        rank = self.ranks.rank
        group = clique.group_of(rank)
        identities = self.ranks.gather(bytes(self._nccl.get_unique_id()) if group[:1] == (rank,) else b"")
        if group:
            identity = self._nccl.UniqueId.from_buffer(bytearray(identities[group[0]]))
            self._communicators[clique] = self._nccl.comm_init_rank(len(group), identity, group.index(rank))
        self._joined.add(clique)

    def _issue_together(self, calls: Sequence[Call], communicator: Any) -> None:
        """A send and a receive that wait for each other must share a group."""
        with _reporting():
            self._nccl.group_start()
            try:
                for call in calls:
                    self._issue(call, communicator)
            finally:
                self._nccl.group_end()

    def _issue(self, call: Call, communicator: Any) -> None:
        nccl = self._nccl
        data, where = (call.count, nccl.DataType[DATA_TYPES[call.dtype]]), (communicator, int(self._stream))
        match call.function:
            case "all_reduce":
                nccl.all_reduce(call.source, call.destination, *data, nccl.RedOp[REDUCERS[call.reducer]], *where)
            case "reduce_scatter":
                nccl.reduce_scatter(call.source, call.destination, *data, nccl.RedOp[REDUCERS[call.reducer]], *where)
            case "all_gather":
                nccl.all_gather(call.source, call.destination, *data, *where)
            case "broadcast":
                nccl.broadcast(call.source, call.destination, *data, call.peer, *where)
            case "send":
                nccl.send(call.source, *data, call.peer, *where)
            case "recv":
                nccl.recv(call.destination, *data, call.peer, *where)


def _mark(stream: Any) -> Any:
    event = driver_call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
    driver_call(cu.cuEventRecord, event, stream)
    return event


def _hold(stream: Any, event: Any) -> None:
    """The driver keeps a destroyed event until it has happened."""
    driver_call(cu.cuStreamWaitEvent, stream, event, 0)
    driver_call(cu.cuEventDestroy, event)


def _bindings() -> Any:
    try:
        from nccl.bindings import nccl

        nccl.get_version()
    except Exception as error:  # A missing package and a missing library share no base class.
        raise DeviceError(f"collectives on GPUs need nccl4py and NCCL: {INSTALL}") from error
    return nccl


@contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except _bindings().NCCLError as error:
        raise DeviceError(f"NCCL failed: {error}; NCCL_DEBUG=WARN says more") from error
