"""Buffer assignment: a slice of an allocation for every value.

Temporaries are packed, largest first, at the lowest address that is free for their lifetime. The lowest addresses stand
for result buffers and donated parameters, which are scratch while they hold nothing; the rest is one allocation.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate

from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import constant_array
from hlocc.lowering.chains import Chain
from hlocc.lowering.dataflow import Leaf, Value
from hlocc.lowering.packing import ALIGNMENT, Occupancy, aligned
from hlocc.lowering.schedule import Schedule, callees_run
from hlocc.program.thunks import Allocation, BufferSlice
from hlocc.support.frozen import frozen

MOST_LENDERS = 256  # Each buffer that is lent as scratch lengthens the search for every temporary.
NOTHING = BufferSlice(0, 0, 0)  # The slice of an empty array.


@frozen
class Lifetime:
    """Times count the steps of the whole program, with each loop body and branch written out once."""

    first: int
    last: int


@frozen(eq=False, slots=False)
class Buffers:
    allocations: tuple[Allocation, ...]  # The temporary one comes first.
    slices: dict[Value, BufferSlice]  # A constant that is only copied, once, has none.
    lifetimes: dict[Chain, Lifetime]
    times: dict[Instruction, int]  # When each instruction starts, earliest first.

    @property
    def temp_bytes(self) -> int:
        return self.allocations[0].size

    @property
    def total_bytes(self) -> int:
        return sum(allocation.size for allocation in self.allocations)

    def slice(self, leaf: Leaf) -> BufferSlice:
        return self.slices[leaf] if leaf else NOTHING


@frozen
class _Lender:
    """A result's buffer, and when it holds nothing."""

    buffer: BufferSlice
    idle: Lifetime


def assign_buffers(schedule: Schedule) -> Buffers:
    return _Assignment(schedule).run()


class _Assignment:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule
        self.entry = schedule.chains[schedule.module.entry]
        self.allocations = [Allocation("temporary", 0)]
        self.constants: dict[bytes | Value, BufferSlice] = {}
        self.lifetimes: dict[Chain, Lifetime] = {}
        self.times: dict[Instruction, int] = {}
        self.temporaries: dict[Chain, BufferSlice] = {}
        self.slices: dict[Value, BufferSlice] = {}

    def run(self) -> Buffers:
        flow = self.entry.flow
        duration = self._time(flow.computation, 0)
        parameters = [
            self._allocate(Allocation("parameter", leaf.size)) if leaf else NOTHING for leaf in flow.parameters
        ]
        results = [NOTHING] * len(flow.results)
        for number, leaf in enumerate(flow.results):
            if number in flow.convention.homes:
                results[number] = parameters[flow.convention.homes[number]]
            elif leaf:
                results[number] = self._allocate(Allocation("result", leaf.size))
        self._pack(list(self._lenders(results)), duration)
        self._locate(flow.computation, parameters, results)
        return Buffers(tuple(self.allocations), self.slices, self.lifetimes, self.times)

    def _allocate(self, allocation: Allocation) -> BufferSlice:
        self.allocations.append(allocation)
        return BufferSlice(len(self.allocations) - 1, 0, allocation.size)

    def _time(self, computation: Computation, clock: int) -> int:
        """Note the lifetime of each chain, and return the time after the computation."""
        starts = []
        for node in computation.instructions:
            starts.append(clock)
            self.times[node] = clock
            clock += 1
            for callee in callees_run(node):
                clock = self._time(callee, clock)
        starts += [clock, clock + 1]  # One more step, in which the caller reads the results.
        for chain in self.schedule.chains[computation].distinct():
            self.lifetimes[chain] = Lifetime(starts[chain.start], starts[chain.end + 1] - 1)
        return clock + 1

    def _lenders(self, results: list[BufferSlice]) -> Iterator[_Lender]:
        flow = self.entry.flow
        for number, result in enumerate(flow.results):
            if result:
                home = flow.convention.homes.get(number)
                tenant = None if home is None else flow.parameters[home]
                first = self.lifetimes[self.entry.of[tenant]].last + 1 if tenant else 0
                last = self.lifetimes[self.entry.of[result]].first - 1
                if first <= last:
                    yield _Lender(results[number], Lifetime(first, last))

    def _pack(self, lenders: list[_Lender], duration: int) -> None:
        lenders = sorted(lenders, key=lambda lender: lender.buffer.size)[-MOST_LENDERS:]
        sizes = [lender.buffer.size for lender in lenders]
        bases = [0, *accumulate(aligned(size) + ALIGNMENT for size in sizes)]  # The last is the temporaries'.
        occupancy = Occupancy(duration)
        for lender, base, following in zip(lenders, bases, bases[1:]):
            usable = lender.buffer.size // ALIGNMENT * ALIGNMENT
            occupancy.take(base + usable, following - base - usable, 0, duration)  # So that nothing spans two.
            occupancy.take(base, following - base, 0, lender.idle.first - 1)
            occupancy.take(base, following - base, lender.idle.last + 1, duration)

        top = 0
        chains = [chain for chain in self.lifetimes if chain.is_temporary]
        for chain in sorted(chains, key=lambda chain: (-chain.size, -self.lifetimes[chain].last)):
            size, life = aligned(chain.size), self.lifetimes[chain]
            address = occupancy.lowest_free(bases[bisect_left(sizes, size)], size, life.first, life.last)
            occupancy.take(address, size, life.first, life.last)
            region = bisect_right(bases, address) - 1
            allocation = lenders[region].buffer.allocation if region < len(lenders) else 0
            self.temporaries[chain] = BufferSlice(allocation, address - bases[region], chain.size)
            top = max(top, address + chain.size - bases[-1])
        self.allocations[0] = Allocation("temporary", top)

    def _locate(self, computation: Computation, parameters: list[BufferSlice], results: list[BufferSlice]) -> None:
        chains = self.schedule.chains[computation]
        flow = chains.flow
        uploaded = self._uploaded() if chains is self.entry else set()
        for value, chain in chains.of.items():
            if chain.parameter is not None:
                self.slices[value] = parameters[chain.parameter]
            elif chain.result is not None:
                self.slices[value] = results[chain.result]
            elif chain.is_temporary:
                self.slices[value] = self.temporaries[chain]
            elif value not in uploaded:
                self.slices[value] = self._constant(value)

        def slices(node: Instruction) -> list[BufferSlice]:
            return [self.slices[leaf] if leaf else NOTHING for leaf in flow.leaves(node)]

        for node in computation.instructions:
            for i, callee in enumerate(callees_run(node)):
                self._locate(callee, slices(node.operands[0 if node.op is Op.WHILE else i + 1]), slices(node))

    def _uploaded(self) -> set[Value]:
        """The entry's values whose one reader is a copy. If such a value is a constant, it can stay on the host."""
        readers: dict[Value, list[Op]] = {}
        for node, values in self.entry.flow.reads.items():
            for value in values:
                readers.setdefault(value, []).append(node.op)
        return {value for value, ops in readers.items() if ops == [Op.COPY] and constant_array(value.node) is not None}

    def _constant(self, value: Value) -> BufferSlice:
        """Constants with the same bytes share an allocation. An elided one has no data."""
        array = constant_array(value.node)
        data = b"" if array is None else array.tobytes()
        if (key := data or value) not in self.constants:
            self.constants[key] = self._allocate(Allocation("constant", value.size, data))
        return self.constants[key]
