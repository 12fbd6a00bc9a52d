"""The fence before each write by TMA, and the waits until it has read its buffer.

A wait comes as late as it can: before that memory is next stored to, and at the end, since shared memory goes with its
block. `barriers` then makes the other threads wait for the one that issued the write.
"""

from collections.abc import Mapping
from dataclasses import replace

from hlocc.kernel.allocate import SharedMemory
from hlocc.kernel.steps import Persist, ProxyFence, Role, Step, Steps, WaitWrites, WriteBoxes, flattened, steps_of
from hlocc.kernel.storage import Buffer

InFlight = Mapping[Buffer, int]  # How many writes were started after the last that reads each.


def drain(steps: Steps, memory: SharedMemory) -> Steps:
    if not steps_of(WriteBoxes, steps):
        return steps
    if steps_of(Role, steps):
        return tuple(replace(x, steps=drain(x.steps, memory)) if isinstance(x, Role) else x for x in steps)
    return *_waited(steps, {}, memory)[0], WaitWrites(0)


def _waited(steps: Steps, flying: InFlight, memory: SharedMemory) -> tuple[Steps, InFlight]:
    result: list[Step] = []
    written = {write.buffer for write in steps_of(WriteBoxes, steps)}
    for step in steps:
        if isinstance(step, Persist):  # Its second tile starts with what the first has left.
            assert not flying
            body, flying = _waited(step.steps, _waited(step.steps, {}, memory)[1], memory)
            result.append(replace(step, steps=body))
            continue
        stored = [buffer for inner in flattened([step]) for buffer in inner.stores]
        if in_the_way := [x for x in flying if any(x is other or memory.are_aliased(x, other) for other in stored)]:
            pending = min(flying[buffer] for buffer in in_the_way)
            result.append(WaitWrites(pending, tuple(x for x, later in flying.items() if later >= pending)))
            flying = {buffer: later for buffer, later in flying.items() if later < pending}
        if isinstance(step, WriteBoxes):
            flying = {buffer: later + 1 for buffer, later in flying.items()} | {step.buffer: 0}
        result.append(step)
        if not written.isdisjoint(stored):
            result.append(ProxyFence())  # At once, so that whichever barrier orders the stores comes after it.
    return tuple(result), flying
