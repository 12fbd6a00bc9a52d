"""Which buffers hold something at each step, and at the step when most bytes do."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import Literal

from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.lowering.buffers import Buffers
from hlocc.lowering.chains import Chain, Chains
from hlocc.lowering.dataflow import Value
from hlocc.lowering.launches import is_launch
from hlocc.lowering.schedule import Schedule
from hlocc.support.frozen import frozen
from hlocc.tools.explain.labels import Labels

Role = Literal["parameter", "constant", "result", "temporary"]


@frozen
class Buffer:
    """A value, for the steps in which it has a buffer to itself. A step is a launch, or the start of a loop."""

    name: str
    shape: str
    bytes: int
    role: Role
    source: str
    op_name: str
    first: int
    last: int


@frozen
class Memory:
    steps: tuple[str, ...]  # The instruction of each.
    buffers: tuple[Buffer, ...]  # Largest first.
    live_bytes: tuple[int, ...]  # At each step.
    allocated_bytes: dict[str, int]  # By role.

    @property
    def peak_step(self) -> int:
        return self.live_bytes.index(max(self.live_bytes))

    @property
    def at_peak(self) -> list[Buffer]:
        peak = self.peak_step
        return [buffer for buffer in self.buffers if buffer.first <= peak <= buffer.last]

    def by_source(self) -> list[tuple[str, int, int]]:
        """Each source line with its bytes and its number of buffers at the peak, largest first."""
        sizes: Counter[str] = Counter()
        for buffer in self.at_peak:
            sizes[buffer.source] += buffer.bytes
        counts = Counter(buffer.source for buffer in self.at_peak)
        return [(source, size, counts[source]) for source, size in sizes.most_common()]


def describe_memory(schedule: Schedule, assigned: Buffers, labels: Labels) -> Memory:
    timeline = _Timeline(schedule, assigned, labels)
    buffers = sorted(timeline.buffers(), key=lambda buffer: (-buffer.bytes, buffer.first))
    changes = [0] * (len(timeline.steps) + 1)
    for buffer in buffers:
        changes[buffer.first] += buffer.bytes
        changes[buffer.last + 1] -= buffer.bytes
    allocated: Counter[str] = Counter()
    for allocation in assigned.allocations:
        allocated[allocation.kind] += allocation.size
    return Memory(timeline.steps, tuple(buffers), tuple(accumulate(changes[:-1])), dict(allocated))


class _Timeline:
    def __init__(self, schedule: Schedule, assigned: Buffers, labels: Labels) -> None:
        self.schedule, self.assigned, self.labels = schedule, assigned, labels
        self.entry = schedule.chains[schedule.module.entry]
        working = [node for node in assigned.times if is_launch(node) or node.op in (Op.WHILE, Op.CONDITIONAL)]
        self.times = [assigned.times[node] for node in working] or [0]
        self.steps = tuple(map(labels.name, working or [schedule.module.entry.root]))

    def buffers(self) -> Iterator[Buffer]:
        constants = set()
        for chains in self.schedule.chains.values():
            for chain in chains.distinct():
                place = self.assigned.slices.get(chain.values[0])
                is_the_callers = chains is not self.entry and (chain.parameter, chain.result) != (None, None)
                if chain not in self.assigned.lifetimes or place is None or is_the_callers or place in constants:
                    continue
                if _role(chain) == "constant":
                    constants.add(place)
                yield from self._tenants(chain, chains)

    def _tenants(self, chain: Chain, chains: Chains) -> Iterator[Buffer]:
        """The values that follow one another in the chain's buffer."""
        starts = [bisect_left(self.times, self.assigned.times[value.node]) for value in chain.values]
        if chain.values[0].node.op in (Op.PARAMETER, Op.CONSTANT):
            starts[0] = 0
        for value, first, following in zip(chain.values, starts, [*starts[1:], self._end(chain)]):
            if first < following:
                node = _computed_by(value, chains)
                name, source, op_name = self.labels.name(node), self.labels.source(node), self.labels.op_name(node)
                yield Buffer(name, str(value.shape), value.size, _role(chain), source, op_name, first, following - 1)

    def _end(self, chain: Chain) -> int:
        """The first step without it. The caller holds on to a parameter, unless it donated that to a result."""
        end = bisect_right(self.times, self.assigned.lifetimes[chain].last)
        if chain.is_temporary:
            return end
        if chain.result is None and (heir := self.heirs.get(chain.parameter)):
            return min(end, bisect_left(self.times, self.assigned.lifetimes[heir].first))
        return len(self.steps)

    @cached_property
    def heirs(self) -> dict[int | None, Chain]:
        """For each donated parameter, the chain of the result that takes its buffer."""
        flow = self.entry.flow
        homes = flow.convention.homes.items()
        return {home: self.entry.of[result] for number, home in homes if (result := flow.results[number])}


def _role(chain: Chain) -> Role:
    if chain.parameter is not None:
        return "parameter"
    return "result" if chain.result is not None else "constant" if chain.is_constant else "temporary"


def _computed_by(value: Value, chains: Chains) -> Instruction:
    """Inside a fusion, the instruction whose result the value is."""
    node = value.node
    return node.calls[0].results[chains.flow.leaves(node).index(value)] if node.op is Op.FUSION else node
