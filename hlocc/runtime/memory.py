"""Where an executable's allocations are on a device."""

from collections.abc import Iterable

import numpy as np

from hlocc.diagnostics import InputError, too_big
from hlocc.program import thunks
from hlocc.program.executable import Executable
from hlocc.program.thunks import BufferSlice
from hlocc.runtime.device import Device
from hlocc.support.machine import MIB

STAGED_BYTES = MIB  # An upload of no more than this becomes a copy on the device, which can be replayed.


def is_staged(upload: thunks.Upload) -> bool:
    return len(upload.data) <= STAGED_BYTES


class Memory:
    """Nothing is allocated before a run needs it, since the caller may lend the memory of parameters and results."""

    def __init__(self, executable: Executable, device: Device) -> None:
        self._executable, self._device = executable, device
        self._owned: dict[int, int] = {}  # Addresses, by allocation.
        self._borrowed: dict[int, int] = {}
        self.staged: dict[bytes, int] = {}  # The address of the data of each small upload.
        self._check_fits(i for i, allocation in enumerate(executable.allocations) if allocation.kind != "parameter")

    @property
    def layout(self) -> frozenset[tuple[int, int]]:
        """Equal for runs that use the same addresses."""
        return frozenset((self._owned | self._borrowed).items())

    def address(self, part: BufferSlice) -> int:
        return (self._borrowed.get(part.allocation) or self._owned[part.allocation]) + part.offset

    def place(self, part: BufferSlice, address: int | None) -> None:
        """Find a parameter or a result at an address of the caller's from now on or, with None, in our own memory."""
        if address is None:
            self._borrowed.pop(part.allocation, None)
        elif part.size:
            if part.size != self._executable.allocations[part.allocation].size:
                raise InputError("the program packs several arrays into one allocation, so it takes no device arrays")
            self._borrowed[part.allocation] = address

    def provide(self) -> None:
        """Allocate whatever has no place yet."""
        allocations = self._executable.allocations
        missing = [i for i in range(len(allocations)) if i not in self._owned and i not in self._borrowed]
        if not missing:
            return
        self._check_fits(missing)
        for i in missing:
            self._owned[i] = self._allocate(allocations[i].size, allocations[i].data)
        for thunk in thunks.walk(self._executable.thunks):
            if isinstance(thunk, thunks.Upload) and is_staged(thunk) and thunk.data not in self.staged:
                self.staged[thunk.data] = self._allocate(len(thunk.data), thunk.data)

    def _allocate(self, size: int, data: bytes) -> int:
        address = self._device.allocate(size)
        if data:
            self._device.upload(address, np.frombuffer(data, np.uint8))
        return address

    def _check_fits(self, allocations: Iterable[int]) -> None:
        executable, device = self._executable, self._device
        needed, free = sum(executable.allocations[i].size for i in allocations), device.free_bytes()
        if needed <= free:
            return
        arrays = executable.results + executable.parameters
        buffers = {array.buffer: f"{array.spec.name} {array.spec}" for array in arrays}
        for thunk in thunks.walk(executable.thunks):
            if isinstance(thunk, thunks.Launch):
                buffers |= {part: f"written by {thunk.label}" for part in thunk.writes if part not in buffers}
        described = ((part.size, description) for part, description in buffers.items())
        raise too_big("the program", needed, device.description, free, described)
