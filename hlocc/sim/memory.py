"""Device memory, and the windows on it that one launch may use."""

import bisect
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from hlocc.diagnostics import DeviceError
from hlocc.runtime.device import Access, Bytes, Pointer
from hlocc.sim.state import HEAP_START, POISON, Space
from hlocc.support.frozen import frozen
from hlocc.support.machine import host_memory

ALIGNMENT = 256
GAP = 1 << 20  # Between allocations, so that running off the end of one does not reach the next.


@frozen
class Window:
    """Generic addresses from `start` on, and the host's bytes behind them."""

    name: str
    space: Space
    start: int
    data: Bytes
    writable: bool
    written: Bytes | None = None  # A flag for each byte, if the sanitizer is on.

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def part(self, address: int, size: int) -> "Window":
        cut = slice(address - self.start, address - self.start + size)
        written = None if self.written is None else self.written[cut]
        return Window(self.name, self.space, address, self.data[cut], self.writable, written)

    def assign(self, data: Bytes | int, written: Bytes | int | None) -> None:
        self.data[:] = data
        if self.written is not None and written is not None:
            self.written[:] = written


def host_bytes(size: int) -> Bytes:
    """Poisoned bytes at an address that suits any atomic instruction."""
    return np.full(-(-size // 8) * 8, POISON, np.uint8)[:size]


class Heap:
    """Addresses are never reused, so one that was freed stays invalid."""

    def __init__(self, track_writes: bool) -> None:
        self._track_writes = track_writes
        self._allocations: list[Window] = []
        self._next_address = HEAP_START
        self.free_bytes = host_memory() // 2  # The rest is for the host's own copies of inputs and results.

    def allocate(self, size: int) -> int:
        try:
            if not 0 <= size <= self.free_bytes:
                raise MemoryError
            written = np.zeros(size, np.uint8) if self._track_writes else None
            allocation = Window("an allocation", Space.GLOBAL, self._next_address, host_bytes(size), True, written)
        except MemoryError:
            raise DeviceError(f"out of memory: the simulator cannot allocate {size} bytes") from None
        self._allocations.append(allocation)
        self._next_address += -(-size // ALIGNMENT) * ALIGNMENT + GAP
        self.free_bytes -= size
        return allocation.start

    def free(self, address: int) -> None:
        index = self._index(address)
        if index < 0 or self._allocations[index].start != address:
            raise DeviceError(f"cannot free {address:#x}: no allocation starts there")
        self.free_bytes += len(self._allocations.pop(index).data)

    def allocation_at(self, address: int) -> Window | None:
        index = self._index(address)
        return self._allocations[index] if index >= 0 and address <= self._allocations[index].end else None

    def window(self, address: int, size: int) -> Window:
        allocation = self.allocation_at(address)
        if allocation is None or size < 0 or address + size > allocation.end:
            raise DeviceError(f"the {size} bytes at {address:#x} are not inside one allocation")
        return allocation.part(address, size)

    def windows(self, pointers: Iterable[tuple[str, Pointer]]) -> list[Window]:
        """What the named pointers allow. Ranges that overlap become one."""
        windows: list[Window] = []
        for name, pointer in sorted(pointers, key=lambda named: named[1].address):
            if pointer.size == 0:
                continue
            start, end, writable = pointer.address, pointer.address + pointer.size, pointer.access is not Access.READ
            if windows and start < windows[-1].end:
                last = windows.pop()
                name, start, end, writable = last.name, last.start, max(end, last.end), writable or last.writable
            windows.append(replace(self.window(start, end - start), name=name, writable=writable))
        return windows

    def _index(self, address: int) -> int:
        return bisect.bisect_right(self._allocations, address, key=lambda allocation: allocation.start) - 1
