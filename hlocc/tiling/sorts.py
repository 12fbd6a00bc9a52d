"""A bitonic network in shared memory. Between barriers, a thread takes a few elements through several stages."""

from hlocc.index.digits import ceil_div, power_of_two_above
from hlocc.ir.attrs import Sort
from hlocc.ir.graph import Instruction
from hlocc.ir.queries import is_marked
from hlocc.support.frozen import frozen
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
)
from hlocc.tiling.schedule import Refusal

BITONIC = "bitonic"  # Marks a sort whose lines rise and then fall, or a rotation of that. One merge sorts them.
HELD_BYTES = 128
BUSY_THREADS = 1 << 16  # Until there are so many, elements are spread thinly, for short code and low latency.


@frozen
class Network(Resident):
    held: int  # Elements in one thread's registers.
    merges_only: bool


def longest_sort(arrays: list[Instruction]) -> int:
    return power_of_two_below(RESIDENT_BYTES // element_bytes(arrays))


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
    instructions = stages * ceil_div(capacity // 2, team.lane.size) * exchange
    source = team.walk(Lines.of(node).length).position
    buffers = line_buffers(node, team, capacity)
    return Network(node, team, buffers, capacity, held.bit_length() - 1, source, instructions, held, merges_only)
