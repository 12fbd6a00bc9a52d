"""Where an executable's allocations are during a run."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from hlocc.program import thunks
from hlocc.program.executable import Executable
from hlocc.program.thunks import BufferSlice
from hlocc.runtime.buffers import Buffer, Described, Pool
from hlocc.runtime.device import Device
from hlocc.support.machine import MIB

STAGED_BYTES = MIB  # An upload of no more than this becomes a copy on the device, which can be replayed.
MOST_LAYOUTS = 8  # A recording holds addresses. Callers tend to rotate among a few sets of them.
SETTLED_BYTES = MIB  # An array of no more than this, if its address keeps changing, is copied through a fixed place.


def is_staged(upload: thunks.Upload) -> bool:
    return len(upload.data) <= STAGED_BYTES


def donations(executable: Executable) -> dict[int, int]:
    """The results that take a parameter's buffer, with that parameter's number."""
    numbers = {array.buffer: i for i, array in enumerate(executable.parameters) if array.buffer.size}
    return {i: numbers.pop(array.buffer) for i, array in enumerate(executable.results) if array.buffer in numbers}


def describe_buffers(executable: Executable) -> Described:
    buffers = {array.buffer: f"{array.spec.name} {array.spec}" for array in executable.results + executable.parameters}
    for thunk in thunks.walk(executable.thunks):
        if isinstance(thunk, thunks.Launch):
            buffers |= {part: f"written by {thunk.label}" for part in thunk.writes if part not in buffers}
    return [(part.size, description) for part, description in buffers.items()]


class Memory:
    """Parameters and results are in the caller's buffers, and temporaries are the pool's between runs."""

    def __init__(self, executable: Executable, device: Device, pool: Pool) -> None:
        self._executable, self._device, self._pool = executable, device, pool
        self._arrays = [array.buffer for array in executable.parameters + executable.results]
        self._donations, allocations = donations(executable), executable.allocations
        self._fresh_results = [i for i in range(len(executable.results)) if i not in self._donations]
        self._own = {i: self._holding(each.data, each.size) for i, each in enumerate(allocations) if each.data}
        uploads = (thunk for thunk in thunks.walk(executable.thunks) if isinstance(thunk, thunks.Upload))
        self.staged = {data: self._holding(data, len(data)) for data in {x.data for x in uploads if is_staged(x)}}
        self._seen: defaultdict[int, set[int]] = defaultdict(set)  # The addresses that each allocation has had.
        self._run: list[Buffer] = []  # Parameters, results, temporaries, and then our own.
        self.layout: tuple[int, ...] = ()  # The address of each allocation.
        self._arrange()

    def address(self, part: BufferSlice) -> int:
        return self.layout[part.allocation] + part.offset

    def bind(self, parameters: Sequence[Buffer], results: Sequence[Buffer]) -> None:
        temporaries = [Buffer(size, "temporaries") for size in self._temporary_sizes]
        fresh = [results[i] for i in self._fresh_results]
        self._pool.provide(fresh + temporaries, lambda: describe_buffers(self._executable))
        self._run = run = [*parameters, *results, *temporaries, *self._own.values()]
        self.layout = tuple([run[i].address for i in self._sources])
        for i in self._copied_in:
            self._device.copy(self.address(self._arrays[i]), run[i].address, run[i].size)

    def deliver(self) -> None:
        for i in self._copied_out:
            self._device.copy(self._run[i].address, self.address(self._arrays[i]), self._run[i].size)

    def release(self) -> None:
        self._run = []

    def settle_wanderers(self) -> None:
        """For after a run whose layout was new. A loop that keeps each step's loss would else never replay."""
        for i, address in enumerate(self.layout):
            size = self._executable.allocations[i].size
            if size <= SETTLED_BYTES and i not in self._own:
                self._seen[i].add(address)
                if len(self._seen[i]) > MOST_LAYOUTS:
                    self._own[i] = self._pool.take(size, "a program's fixed place for an array")
        if len(self._own) > self._own_count:
            self._arrange()

    def _arrange(self) -> None:
        """An array that is not the whole of an allocation is copied, as is one whose allocation has another source."""
        allocations, first_result = self._executable.allocations, len(self._executable.parameters)
        sources: dict[int, int] = {}
        for i, part in enumerate(self._arrays):
            if part.size and part.size == allocations[part.allocation].size and part.allocation not in self._own:
                sources.setdefault(part.allocation, i)
        takers = {first_result + result: parameter for result, parameter in self._donations.items()}
        copied = [i for i, x in enumerate(self._arrays) if x.size and sources.get(x.allocation) != takers.get(i, i)]
        self._copied_in = [i for i in copied if i < first_result]
        self._copied_out = [i for i in copied if i >= first_result]
        temporary = [i for i in range(len(allocations)) if i not in sources and i not in self._own]
        sources |= {allocation: len(self._arrays) + i for i, allocation in enumerate([*temporary, *self._own])}
        self._temporary_sizes = [allocations[i].size for i in temporary]
        self._sources, self._own_count = [sources[i] for i in range(len(allocations))], len(self._own)

    def _holding(self, data: bytes, size: int) -> Buffer:
        buffer = self._pool.take(size, f"a constant of {self._executable.name}")
        if data:
            self._device.upload(buffer.address, np.frombuffer(data, np.uint8))
        return buffer
