"""Sorts by any comparator, in shared memory: a bitonic network or, if only the first few are read, a selection."""

from collections.abc import Sequence

from hlocc.index.digits import ceil_div, power_of_two_above
from hlocc.ir.attrs import Sort
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.queries import is_marked
from hlocc.kernel.storage import Buffer
from hlocc.support.frozen import frozen
from hlocc.target import Target
from hlocc.tiling.cost import instructions_of
from hlocc.tiling.lines import (
    MOST_THREADS,
    RESIDENT_BYTES,
    Lines,
    Resident,
    Team,
    element_bytes,
    line_buffers,
    power_of_two_below,
    skewed,
)
from hlocc.tiling.schedule import Refusal

# Marks a sort whose lines fall and then rise or, at a power of two, are a rotation of that. One merge sorts them.
BITONIC = "bitonic"
DISTINCT = "distinct"  # Marks a sort whose comparator is known to order its entries, with no two equal.
HELD_BYTES = 128
BUSY_THREADS = 1 << 16  # Until there are so many, elements are spread thinly, for short code and low latency.


@frozen
class Network(Resident):
    """Between barriers, a thread takes a few elements through several stages."""

    held: int  # Elements in one thread's registers.
    merges_only: bool


@frozen
class Selection(Resident):
    wanted: int  # How many of the first entries it puts in order.
    classes: int
    # For the classes' winners, then for what passes the threshold. That itself is in the last slot.
    pools: tuple[Buffer, ...]
    passed: Buffer  # How many have.

    @property
    def title(self) -> str:
        return f"sort {self.node.name}, selecting {self.wanted}"

    @property
    def stores(self) -> Sequence[Buffer]:
        return *self.buffers, *self.pools, self.passed

    @property
    def pool_size(self) -> int:
        return self.pools[0].size // self.team.row.size


def longest_sort(arrays: list[Instruction], target: Target) -> int:
    return power_of_two_below(target.shared_bytes // element_bytes(arrays))


def sort_capacity(node: Instruction) -> int:
    return max(power_of_two_above(Lines.of(node).length), 2)


def sort_share(node: Instruction) -> int:
    """How many elements a thread should hold."""
    capacity = sort_capacity(node)
    wanted = max(power_of_two_below(node.operands[0].shape.size // BUSY_THREADS), capacity // MOST_THREADS, 4)
    fitting = max(power_of_two_below(HELD_BYTES // element_bytes(node.operands)), 2)
    return min(wanted, fitting, capacity, 16)


def plan_network(node: Instruction, team: Team) -> Network:
    if node.attrs_as(Sort).is_stable:
        raise Refusal(f"'{node.name}' is stable, so its comparator must be made to break ties first")
    capacity, merges_only = sort_capacity(node), is_marked(node, BITONIC)
    held = min(sort_share(node), max(capacity // team.lane.size, 2))
    levels = capacity.bit_length() - 1
    stages = levels if merges_only else levels * (levels + 1) // 2
    exchange = instructions_of(node) + element_bytes(node.operands) // 2
    instructions = stages * ceil_div(Lines.of(node).length, 2 * team.lane.size) * exchange
    source = team.walk(Lines.of(node).length).position
    buffers = line_buffers(node, team, capacity)
    return Network(node, team, buffers, capacity, held.bit_length() - 1, source, instructions, held, merges_only)


def quickest_for_first(network: Network, wanted: int) -> Resident:
    """The network or a selection, given that nothing past so many entries is read."""
    node, team, length = network.node, network.team, Lines.of(network.node).length
    classes = power_of_two_above(2 * wanted)
    if not is_marked(node, DISTINCT) or team.column.size > 1 or 2 * classes > length:
        return network
    # It counts among the winners, and then among the few more than `wanted` that usually pass.
    comparisons = 3 * length + classes**2 + (2 * wanted) ** 2
    instructions = ceil_div(comparisons, team.lane.size) * (instructions_of(node) + 3)
    if instructions >= network.instructions:
        return network
    capacity, most_passed = skewed(length), max(classes, wanted * ceil_div(length, classes))
    slots = team.row.size * (most_passed + 1)
    pools = tuple(Buffer(f"{node.name}.pool{i}", x.shape.dtype, slots) for i, x in enumerate(node.operands))
    passed, buffers = Buffer(f"{node.name}.passed", DType.S32, team.row.size), line_buffers(node, team, capacity)
    if sum(buffer.bytes for buffer in (*buffers, *pools)) > RESIDENT_BYTES:
        return network
    return Selection(node, team, buffers, capacity, None, network.source, instructions, wanted, classes, pools, passed)
