"""Races and reads of unwritten memory, found with vector clocks.

Each access leaves a stamp (who, how, where, when) in the cells that it covers. An earlier access is ordered before the
present one if the same thread made it, or if barriers have carried its time into the present warp's clock. Blocks run
one after the other here, so a stamp from before this block started belongs to another block.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum, auto
from typing import Generic, TypeVar

from hlocc.sim.native.control import counting, leave, leave_if, propagate, when
from hlocc.sim.native.jit import Routine, routine
from hlocc.sim.native.records import Array, load, store
from hlocc.sim.native.values import BOOL, U8, U32, U64, Value, fold, maximum, minimum, select
from hlocc.sim.overlap import Hazard
from hlocc.sim.state import (
    EARLIER_KERNEL_CLOCK,
    MAX_WARPS,
    PROXY_CLOCKS,
    SLOT_BYTES,
    Block,
    Cell,
    Region,
    Space,
    Status,
    Step,
    Touch,
    Warp,
    fault_if,
)
from hlocc.support.frozen import frozen
from hlocc.target import MAX_BLOCK_THREADS, WARP_SIZE

N = TypeVar("N", Value, int)
UNKNOWN_PC = (1 << 17) - 1


class Manner(IntEnum):
    PLAIN = 0
    STRONG = auto()
    REPEATED = auto()  # Several threads wrote the same value.
    IN_FLIGHT = auto()


@frozen(eq=False)
class Stamp(Generic[N]):
    """An access, packed into 64 bits. Threads from 1024 up stand for bulk copies."""

    bits: N

    @property
    def time(self) -> N:
        return self.bits >> 32

    @property
    def pc(self) -> N:
        return self.bits >> 15 & UNKNOWN_PC

    @property
    def manner(self) -> N:
        return self.bits >> 12 & 7

    @property
    def thread(self) -> N:
        return self.bits & 0xFFF

    @property
    def warp(self) -> N:
        return self.thread >> 5


def _stamp(block: Block, thread: Value, pc: Value, manner: Value | int) -> Value:
    return U64(block.now) << 32 | U64(minimum(pc, UNKNOWN_PC)) << 15 | U64(manner) << 12 | U64(thread)


class _Access:
    """One thread's access, as it is compared with the stamps of earlier ones."""

    def __init__(self, warp: Warp, thread: Value, region: Region, address: Value, width: int, touch: Touch) -> None:
        self.warp, self.block, self.thread, self.touch = warp, warp.block, U64(thread), touch
        self.details = {"thread": thread, "address": address, "width": U32(width), "touch": U32(touch.value)}
        self.in_shared = region.space == Space.SHARED
        self.started = U64(self.block.started)
        # Shared memory is new in each block. Otherwise only fences order one block's accesses before another's.
        self.known_of_others = select(self.in_shared, self.started, U64(self.block.acquired))

    def follows(self, earlier: Stamp[Value]) -> Value:
        in_this_block = (earlier.thread == self.thread) | (earlier.time <= U64(self.warp.clock[earlier.warp]))
        return select(earlier.time < self.started, earlier.time <= self.known_of_others, in_this_block)

    def races_with(self, earlier: Stamp[Value]) -> Value:
        return ~self.follows(earlier) & ~((earlier.manner == Manner.STRONG) & self.touch.strong)

    def in_flight(self, writer: Stamp[Value]) -> Value:
        return (writer.manner == Manner.IN_FLIGHT) & (writer.time >= self.started)

    def same_warp(self, earlier: Stamp[Value]) -> Value:
        return (earlier.warp == self.thread / WARP_SIZE) & (earlier.time >= self.started)

    def fault_if(self, condition: Value, status: Status, earlier: Stamp[Value] | None = None) -> None:
        fault_if(condition, status, self.block, stamp=earlier.bits if earlier else 0, **self.details)

    def check_overlap(self, region: Region) -> None:
        """Against the kernels that may still be running. ptxas may move a cached load above the wait."""
        hazard = region.write_hazard if self.touch.writes else region.read_hazard
        with when(hazard != Hazard.NONE):
            is_safe = _has_waited(self.warp) & (hazard == Hazard.UNTIL_WAIT) & (self.touch is not Touch.CACHED_READ)
            self.fault_if(~is_safe, Status.TOO_EARLY)

    def check_read(self, cell: Cell) -> None:
        writer = Stamp(cell.writer)
        self.fault_if(self.in_shared & (writer.time < self.started), Status.UNWRITTEN)
        self.fault_if(self.in_flight(writer), Status.IN_FLIGHT, writer)
        wrote_it_too = (writer.manner == Manner.REPEATED) & self.same_warp(writer)
        self.fault_if(self.races_with(writer) & ~wrote_it_too, Status.RACE, writer)
        if self.touch is Touch.CACHED_READ:
            self.fault_if(writer.time != 0, Status.STALE, writer)
        if self.touch is Touch.PROXY_READ:
            fenced = writer.time <= U64(self.warp.clock[writer.warp % MAX_WARPS + PROXY_CLOCKS])
            needs_fence = writer.thread < MAX_BLOCK_THREADS  # Only bulk copies write through the async proxy.
            self.fault_if(needs_fence & ~fenced, Status.NO_PROXY_FENCE, writer)

    def check_write(self, cell: Cell, unchanged: Value) -> Value:
        """Whether this repeats an unordered write, which is harmless."""
        writer = Stamp(cell.writer)
        self.fault_if(self.in_flight(writer) & ~unchanged, Status.IN_FLIGHT, writer)
        unordered = self.races_with(writer)
        self.fault_if(unordered & ~unchanged, Status.RACE, writer)
        for reader in (Stamp(cell.reader), Stamp(cell.other_reader)):
            self.fault_if(self.races_with(reader), Status.RACE, reader)
        return unordered

    def note_read(self, cell: Cell, stamp: Value) -> None:
        """Keep two reads that are not ordered with each other, from different warps if there are such."""
        first = Stamp(cell.reader)
        replaces_first = self.follows(first)
        cell.reader = select(replaces_first, stamp, first.bits)
        with when(~replaces_first):
            second = Stamp(cell.other_reader)
            cell.other_reader = select(self.follows(second) | ~self.same_warp(first), stamp, second.bits)


@contextmanager
def _each_cell(region: Region, address: Value, width: Value | int) -> Iterator[Cell]:
    first = region.cells[(address >> region.grain) - (region.start >> region.grain)]
    with counting(maximum(U32(width) >> region.grain, 1)) as index:
        yield first[index]


@routine(Warp, U32, U32, Region, U64, U32)
def observe(
    warp: Warp, thread: Value, pc: Value, region: Region, address: Value, unchanged: Value, width: int, touch: Touch
) -> None:
    """Check an access and record it. `unchanged` says that a write stores what is there already."""
    access = _Access(warp, thread, region, address, width, touch)
    access.check_overlap(region)
    with when(region.written != 0):
        flags = region.written + (address - region.start)
        if touch.reads:
            access.fault_if(fold("and", load(U8.times(width), flags)) == 0, Status.UNWRITTEN)
        if touch.writes:
            store(flags, U8.times(width)(1))
    leave_if(region.cells.address == 0, Status.NEXT)
    manner = Manner.IN_FLIGHT if touch is Touch.COPY else Manner.STRONG if touch.strong else Manner.PLAIN
    stamp = _stamp(warp.block, thread, pc, manner)
    repetition = _stamp(warp.block, thread, pc, Manner.REPEATED) if touch is Touch.WRITE else stamp
    with _each_cell(region, address, width) as cell:
        if touch.reads:
            access.check_read(cell)
        if touch.writes:
            cell.writer = select(access.check_write(cell, BOOL(unchanged)), repetition, stamp)
            cell.reader, cell.other_reader = 0, 0
        elif touch is not Touch.PROXY_READ:
            access.note_read(cell, stamp)


@routine(Warp, U32, U32, Region, U64, U32)
def land(warp: Warp, thread: Value, pc: Value, region: Region, address: Value, width: Value) -> None:
    """The end of an asynchronous write."""
    with _each_cell(region, address, width) as cell:
        cell.writer = _stamp(warp.block, thread, pc, Manner.PLAIN)


@routine(Warp, U32, U32, Region, U64, U32)
def end_proxy_read(warp: Warp, thread: Value, pc: Value, region: Region, address: Value, issued: Value) -> None:
    """The end of an asynchronous read of 16 bytes, which nothing may have written since it was issued."""
    access = _Access(warp, thread, region, address, 16, Touch.PROXY_READ)
    with _each_cell(region, address, 16) as cell:
        writer = Stamp(cell.writer)
        access.fault_if(writer.time > U64(issued), Status.IN_FLIGHT, writer)
        access.note_read(cell, _stamp(warp.block, thread, pc, Manner.PLAIN))


@routine(Warp, U32, U32, Region, U64, U64, U32)
def for_each_address(
    warp: Warp,
    thread: Value,
    pc: Value,
    region: Region,
    addresses: Value,
    extras: Value,
    count: Value,
    check: Routine,
    *choices: object,
) -> None:
    """One of the three routines above, for the arrays of a bulk copy."""
    with counting(count) as n:
        propagate(check(warp, thread, pc, region, Array(U64, addresses)[n], Array(U32, extras)[n], *choices))


def release(warp: Warp, clock: Array) -> None:
    """Add to `clock` all that this warp has done or learnt."""
    clock.write(maximum(clock.read(), warp.clock.read()))
    clock[warp.index] = warp.block.now


def acquire(warp: Warp, clock: Array) -> None:
    warp.clock.write(maximum(warp.clock.read(), clock.read()))


def synchronise_warp(warp: Warp) -> None:
    warp.clock[warp.index] = warp.block.now


@routine(Warp)
def fence(warp: Warp, across_blocks: bool) -> None:
    """Fences order in the sequence in which they ran. That a flag really passed between them is taken on trust."""
    block = warp.block
    release(warp, block.fence_clock)
    acquire(warp, block.fence_clock)
    if across_blocks:
        with when(block.published < block.started):
            block.acquired = block.published
        block.published = block.now


def await_earlier_kernel(warp: Warp) -> None:
    warp.clock[EARLIER_KERNEL_CLOCK] = warp.block.now
    warp.block.waited = 1


def release_next_kernel(warp: Warp) -> None:
    warp.block.released_early |= U32(~_has_waited(warp))


def _has_waited(warp: Warp) -> Value:
    """Itself, or by a barrier with a warp that has."""
    return warp.clock[EARLIER_KERNEL_CLOCK] >= warp.block.started


def proxy_fence(warp: Warp) -> None:
    """The writes that this warp knows of become visible to wgmma and bulk copies."""
    fenced = warp.clock.part(PROXY_CLOCKS, MAX_WARPS)
    fenced.write(maximum(fenced.read(), warp.clock.part(0, MAX_WARPS).read()))
    fenced[warp.index] = warp.block.now


@routine(Warp, Step)
def watch_registers(warp: Warp, step: Step) -> None:
    """Keep instructions off the accumulators and the A fragments of a wgmma in flight.

    A move between registers only renames, as it does for ptxas, but may not replace such a register by another value.
    """
    slots = Array(U32, step.operands)
    with when(step.is_move != 0):
        destination, source = (warp.register_uses[slots[n] / SLOT_BYTES] for n in range(2))
        ended = warp.wgmma_groups_ended
        fault_if((destination.group > ended) & (source.group <= ended), Status.ACCUMULATOR_IN_FLIGHT, warp.block)
        destination.group, destination.fences = source.group, source.fences
        leave(Status.NEXT)
    with counting(step.registers) as n:
        use = warp.register_uses[slots[n] / SLOT_BYTES]
        fault_if(use.group > warp.wgmma_groups_ended, Status.ACCUMULATOR_IN_FLIGHT, warp.block)
        use.fences = warp.wgmma_fences
