"""Device memory that outlives a run, and the pool that it comes from."""

import gc
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from heapq import heappop, heappush

from hlocc.diagnostics import DeviceError, InputError, too_big
from hlocc.runtime.device import Device
from hlocc.support.machine import MIB

UNPLACED = -1
LEAST_SPARE_BYTES = 64 * MIB  # So much may always lie idle in a pool.

Described = Iterable[tuple[int, str]]  # Sizes in bytes, each with what it is.


class OutOfMemory(InputError):
    """Its message names the largest buffers."""


class Buffer:
    """Bytes on a device, which stay valid while this object lives. It may exist before its memory does."""

    __slots__ = ("__weakref__", "address", "contents", "error", "size")

    def __init__(self, size: int, contents: object, address: int = UNPLACED) -> None:
        self.size, self.address = size, address
        self.contents = contents  # Its text describes them.
        self.error: BaseException | None = None  # Why the work that was to fill it failed.

    def overlaps(self, other: "Buffer") -> bool:
        return max(self.address, other.address) < min(self.address + self.size, other.address + other.size)

    def check_filled(self) -> None:
        if self.error:
            raise self.error
        if self.address == UNPLACED:
            raise InputError("a callback cannot use an array that is still waiting to be computed")


class Pool:
    """Memory that is let go is used again with no wait, since a device works in order. One thread at a time calls it.

    The lowest spare address of a size goes first, so that a loop settles on a few layouts, and its recordings hold.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._loans: dict[weakref.ref[Buffer], tuple[int, int]] = {}  # Addresses and sizes.
        self._returned: deque[weakref.ref[Buffer]] = deque()  # Any thread adds to it, and no Python code runs for that.
        self._spares: defaultdict[int, list[int]] = defaultdict(list)  # By size, a heap of addresses.
        self._lent_bytes = self.held_bytes = self.peak_bytes = 0

    def take(self, size: int, contents: object) -> Buffer:
        self.provide([buffer := Buffer(size, contents)])
        return buffer

    def provide(self, buffers: Sequence[Buffer], describe: Callable[[], Described] = tuple) -> None:
        """Give memory to those that have none. `describe` names what is inside them, should it not fit."""
        self._reclaim()
        missing, loans, spares, give_back, lent = [], self._loans, self._spares, self._returned.append, 0
        for buffer in buffers:
            if buffer.address != UNPLACED:
                continue
            if addresses := spares[buffer.size]:
                buffer.address = heappop(addresses)
                loans[weakref.ref(buffer, give_back)] = buffer.address, buffer.size
                lent += buffer.size
            else:
                missing.append(buffer)
        self._lent_bytes += lent
        if missing:
            self._allocate(missing, describe)
        self.peak_bytes = max(self.peak_bytes, self._lent_bytes)

    def live_buffers(self) -> list[Buffer]:
        return [buffer for loan in list(self._loans) if (buffer := loan())]

    def out_of_memory(self, needed: int, wanted: Described) -> OutOfMemory:
        live = [(buffer.size, f"{buffer.contents}, on the device already") for buffer in self.live_buffers()]
        device = self._device
        return OutOfMemory(
            str(too_big("the program", needed, device.description, device.free_bytes(), [*wanted, *live]))
        )

    def _reclaim(self) -> None:
        returned, loans, spares, reclaimed = self._returned, self._loans, self._spares, 0
        while returned:
            address, size = loans.pop(returned.popleft())
            heappush(spares[size], address)
            reclaimed += size
        self._lent_bytes -= reclaimed

    def _allocate(self, buffers: list[Buffer], describe: Callable[[], Described]) -> None:
        needed = sum(buffer.size for buffer in buffers)
        if self.held_bytes - self._lent_bytes > max(self.peak_bytes, LEAST_SPARE_BYTES):
            self._free_spares()
        if self._try_to_allocate(buffers):
            return
        gc.collect()  # A cycle may be all that holds some arrays.
        self._reclaim()
        self._free_spares()
        if not self._try_to_allocate([buffer for buffer in buffers if buffer.address == UNPLACED]):
            raise self.out_of_memory(needed, list(describe()) or [(each.size, str(each.contents)) for each in buffers])

    def _try_to_allocate(self, buffers: list[Buffer]) -> bool:
        if sum(buffer.size for buffer in buffers) > self._device.free_bytes():
            return False
        for buffer in buffers:
            try:
                buffer.address = self._device.allocate(buffer.size)
            except DeviceError:
                return False  # A device that has failed in another way fails again at the next call.
            self._loans[weakref.ref(buffer, self._returned.append)] = buffer.address, buffer.size
            self.held_bytes += buffer.size
            self._lent_bytes += buffer.size
        return True

    def _free_spares(self) -> None:
        self._device.synchronize()
        while self._spares:
            size, addresses = self._spares.popitem()
            for address in addresses:
                self._device.free(address)
                self.held_bytes -= size
