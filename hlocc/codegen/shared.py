"""The addresses of buffers and mbarriers, at the stage of each ring that the thread has reached."""

from hlocc.codegen.builder import Builder, Value
from hlocc.codegen.memory import SharedBuffer
from hlocc.ir.dtypes import DType
from hlocc.kernel.allocate import SharedMemory
from hlocc.kernel.steps import State
from hlocc.kernel.storage import MBARRIER_BYTES, Buffer, Ring


class _Cursor:
    """It starts at the last stage of an odd round, so that the first advance is to the first stage of the first."""

    def __init__(self, builder: Builder, ring: Ring) -> None:
        last = builder.constant(ring.stages - 1, DType.S32)
        self.stage, self.previous, self.parity = map(builder.variable, (last, last, last.like(1)))


class SharedAddresses:
    def __init__(self, builder: Builder, memory: SharedMemory) -> None:
        self._builder, self._memory = builder, memory
        self._cursors = {ring: _Cursor(builder, ring) for ring in memory.stage_bytes}

    def _at(self, address: int) -> Value:
        return self._builder.compute("ptrtoint ptr addrspace(3) @shared to i32", DType.S32) + address

    def advance(self, ring: Ring) -> None:
        cursor = self._cursors[ring]
        stage, parity = cursor.stage.value, cursor.parity.value
        wraps = stage.eq(ring.stages - 1)
        cursor.previous.value = stage
        cursor.stage.value = wraps.select(0, stage + 1) if ring.stages > 1 else stage
        cursor.parity.value = wraps.select(parity ^ 1, parity)

    def _stage(self, ring: Ring, lag: int) -> Value:
        return self._cursors[ring].previous.value if lag else self._cursors[ring].stage.value

    def parity(self, ring: Ring) -> Value:
        """Of the round that the thread is in."""
        return self._cursors[ring].parity.value

    def buffer(self, buffer: Buffer, lag: int = 0) -> SharedBuffer:
        pointer = self._at(self._memory.addresses[buffer])
        if buffer.ring and buffer.ring.stages > 1:
            pointer += self._stage(buffer.ring, lag) * self._memory.stage_bytes[buffer.ring]
        return SharedBuffer(pointer, buffer.dtype, buffer.swizzle or (0, 0))

    def mbarriers(self, ring: Ring, state: State) -> Value:
        """The first stage's. The others follow it."""
        return self._at(self._memory.mbarriers[ring] + (state == "empty") * ring.stages * MBARRIER_BYTES)

    def mbarrier(self, ring: Ring, state: State, lag: int = 0) -> Value:
        return self.mbarriers(ring, state) + self._stage(ring, lag) * MBARRIER_BYTES
