"""Addresses in shared memory. Buffers that are never in use at the same time may share theirs."""

from collections import defaultdict
from collections.abc import Mapping

from hlocc.index.digits import ceil_div
from hlocc.kernel.steps import Custom, PingPong, Steps, flattened, steps_of
from hlocc.kernel.storage import MBARRIER_BYTES, Buffer, Ring
from hlocc.support.frozen import frozen

SMALLEST_REUSE = 4096  # In bytes. To use less than this again is not worth the barrier.


@frozen(eq=False)
class SharedMemory:
    addresses: Mapping[Buffer, int]  # Of the first stage.
    stage_bytes: Mapping[Ring, int]
    mbarriers: Mapping[Ring, int]
    bytes: int

    def extent(self, buffer: Buffer) -> range:
        start = self.addresses[buffer]
        later_stages = (buffer.ring.stages - 1) * self.stage_bytes[buffer.ring] if buffer.ring else 0
        return range(start, start + later_stages + buffer.bytes)

    def are_aliased(self, a: Buffer, b: Buffer) -> bool:
        """Whether two different buffers share an address."""
        if a is b or (a.ring and a.ring is b.ring):
            return False
        return _intersect(self.extent(a), self.extent(b))


def allocate(steps: Steps) -> SharedMemory:
    """First fit. A ring's buffers lie together, stage by stage."""
    lives = _lifetimes(steps)
    members: dict[Ring | Buffer, list[Buffer]] = defaultdict(list)
    for buffer in sorted(lives, key=lambda buffer: -buffer.alignment):
        members[buffer.ring or buffer].append(buffer)

    addresses: dict[Buffer, int] = {}
    stage_bytes: dict[Ring, int] = {}
    taken: list[tuple[range, range]] = []  # Addresses, and when they are in use.
    for owner, buffers in members.items():
        offsets, size = [], 0
        for buffer in buffers:
            offsets.append(_aligned(size, buffer.alignment))
            size = offsets[-1] + buffer.bytes
        if isinstance(owner, Ring):
            stage_bytes[owner] = _aligned(size, buffers[0].alignment)
            size = owner.stages * stage_bytes[owner]
        life = range(min(lives[x].start for x in buffers), max(lives[x].stop for x in buffers))
        start = _lowest_gap([place for place, when in taken if _intersect(when, life)], size, buffers[0].alignment)
        taken.append((range(start, start + size), life))
        addresses.update(zip(buffers, (start + offset for offset in offsets)))

    stage_bytes |= {mark.ring: 0 for mark in steps_of(PingPong, steps)}
    end, mbarriers = max((place.stop for place, _ in taken), default=0), {}
    for ring in stage_bytes:
        if ring.has_mbarriers:
            mbarriers[ring] = _aligned(end, MBARRIER_BYTES)
            end = mbarriers[ring] + ring.mbarrier_bytes
    return SharedMemory(addresses, stage_bytes, mbarriers, end)


def _lifetimes(steps: Steps) -> dict[Buffer, range]:
    """In positions among the outermost steps, so that all that a loop uses lives through all of it."""
    lives: dict[Buffer, range] = {}
    for position, outer in enumerate(steps):
        for step in flattened([outer]):
            for buffer in (*step.loads, *step.stores):
                first, end = lives[buffer].start if buffer in lives else position, position + 1
                if buffer.ring and buffer.ring.has_mbarriers:
                    first = 0  # Another role fills it ahead of time.
                if isinstance(step, Custom) or (buffer.bytes < SMALLEST_REUSE and not buffer.swizzle):
                    first, end = 0, len(steps)
                lives[buffer] = range(first, end)
    return lives


def _lowest_gap(taken: list[range], size: int, alignment: int) -> int:
    start = 0
    for place in sorted(taken, key=lambda place: place.start):
        if start + size <= place.start:
            break
        start = max(start, _aligned(place.stop, alignment))
    return start


def _aligned(address: int, alignment: int) -> int:
    return ceil_div(address, alignment) * alignment


def _intersect(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)
