"""Kernels that keep whole lines in shared memory: one sort or FFT, or a chain of them with anything in between."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from hlocc.index.digits import ceil_div, power_of_two_above
from hlocc.index.moves import Access
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.kernel.steps import Write, along
from hlocc.options import Options
from hlocc.support.frozen import frozen
from hlocc.tiling.ffts import plan_transform, transform_capacity, transform_share
from hlocc.tiling.lines import RESIDENT_BYTES, Lines, Resident, Team, element_bytes, power_of_two_below
from hlocc.tiling.radix import is_radix_sort, plan_radix_sort, radix_capacity, radix_share
from hlocc.tiling.region import Piece, Region
from hlocc.tiling.schedule import Part, Refusal
from hlocc.tiling.sorts import Network, plan_network, quickest_for_first, sort_capacity, sort_share
from hlocc.tiling.trace import trace, written


@frozen
class Algorithm:
    capacity: Callable[[Instruction], int]  # Slots for one line.
    share: Callable[[Instruction], int]  # Elements for one thread.
    plan: Callable[[Instruction, Team], Resident]


ALGORITHMS = {
    Op.SORT: Algorithm(sort_capacity, sort_share, plan_network),
    Op.FFT: Algorithm(transform_capacity, transform_share, plan_transform),
}
RADIX = Algorithm(radix_capacity, radix_share, plan_radix_sort)


def _algorithm(node: Instruction) -> Algorithm:
    return RADIX if node.op is Op.SORT and is_radix_sort(node) else ALGORITHMS[node.op]


def plan_residents(region: Region, pieces: Sequence[Piece], options: Options) -> Part | None:
    def residents_behind(pieces: Sequence[Piece]) -> list[Instruction]:
        return [node for node in region.behind(p.node for p in pieces) if node.op in ALGORITHMS and node in region]

    if not any(node.op in ALGORITHMS for node in region.nodes) or not (nodes := residents_behind(pieces)):
        return None
    team = _team(nodes)
    steps = {node: _algorithm(node).plan(node, team) for node in nodes}
    reach: dict[Instruction, int] = defaultdict(int)  # How much of each line is read.

    def claim(access: Access) -> list[Access] | None:
        if access.node not in steps:
            return None
        lines = Lines.of(access.node)
        if not team.owns(lines, access.at):
            raise Refusal(f"a block has only its own lines of '{access.node.name}', and others are needed")
        reach[access.node] = max(reach[access.node], access.at[lines.axis].hi + 1)
        return [Access(x, team.index(lines, steps[access.node].source)) for x in access.node.operands]

    writes: dict[int, list[Write]] = defaultdict(list)
    for piece in pieces:
        if residents_behind([piece]):
            length = team.length_of(piece)
            writes[length].append(team.write(piece, team.walk(length).position))
    reads = trace(region, written(write for group in writes.values() for write in group), claim)
    if unread := set(steps) - {access.node for access in reads}:
        raise Refusal(f"nothing reads '{min(node.name for node in unread)}'")
    steps |= {node: quickest_for_first(step, reach[node]) for node, step in steps.items() if isinstance(step, Network)}
    sweeps = [step for length, group in writes.items() for step in along(team.walk(length), group)]
    kind = " and ".join(dict.fromkeys(str(node.op) for node in nodes))
    instructions = sum(step.instructions for step in steps.values())
    return Part(kind, team.blocks, team.threads, (*steps.values(), *sweeps), reads, instructions=instructions)


def _team(nodes: Sequence[Instruction]) -> Team:
    first = Lines.of(nodes[0])
    lanes = line_bytes = 0
    for node in nodes:
        lines, algorithm = Lines.of(node), _algorithm(node)
        if (lines.outer, lines.inner) != (first.outer, first.inner):
            raise Refusal(f"'{nodes[0].name}' and '{node.name}' work on different lines")
        lanes = max(lanes, ceil_div(algorithm.capacity(node), algorithm.share(node)))
        line_bytes += algorithm.capacity(node) * element_bytes(node.operands)
    return Team.of(first, power_of_two_above(lanes), power_of_two_below(RESIDENT_BYTES // line_bytes))
