"""Computing a large array again where it is read, from less than it would take to store.

Merging copies only whole groups. This takes one array out of a group: the f32 values that a gradient needs, say, whose
kernel had them in bf16 just before.
"""

from collections.abc import Collection, Iterable, Sequence

from hlocc.ir.graph import Instruction, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.passes.fusion.groups import Group, Groups, Nodes
from hlocc.passes.fusion.judge import Judge
from hlocc.passes.manager import note_fired
from hlocc.tiling.cost import instructions_of

SMALLEST_BYTES = 2**23  # Less is not worth the planning, and stays in the cache between its kernels.
MOST_READERS = 4
MOST_WORK = 48  # Instructions for each element. With more, a kernel that waited for memory would wait for arithmetic.
_REPEATABLE = (Kind.ELEMENTWISE, Kind.REINDEX, Kind.SOURCE)


def recompute_large_arrays(groups: Groups, judge: Judge) -> list[Group]:
    """Wherever the cost model finds that faster. Gives the groups that have changed."""
    changed = []
    for node in [node for group in groups.alive for node in group.owned if _is_candidate(groups, node)]:
        producer = groups.owner[node]
        if producer not in groups.alive or node not in producer.owned or not _is_candidate(groups, node):
            continue
        readers = list(groups.readers[node])
        if node in (sources := _cheapest_sources(groups, producer, node, readers)):
            continue
        if new := _without(groups, producer, node, sources):
            old = [producer, *readers]
            if _time(groups, judge, new) < _time(groups, judge, old):
                groups.replace(old, new)
                note_fired("recompute")
                changed += new
    return [group for group in changed if group in groups.alive]


def _is_repeatable(node: Instruction) -> bool:
    return node.op.kind in _REPEATABLE and node.op is not Op.COPY


def _is_candidate(groups: Groups, node: Instruction) -> bool:
    readers = groups.readers[node]
    if not _is_repeatable(node) or node.shape.bytes < SMALLEST_BYTES or not 0 < len(readers) <= MOST_READERS:
        return False
    return node in groups.owner[node].members and all(reader.members for reader in readers)


def _cheapest_sources(groups: Groups, producer: Group, array: Instruction, readers: Sequence[Group]) -> Nodes:
    """What the readers should load to have the array, for the least traffic. That may be the array itself."""

    def traffic(nodes: Iterable[Instruction]) -> int:
        total = 0
        for node in nodes:
            loads = sum(node is array or node not in reader.inputs for reader in readers)
            # An input that must now outlive the group is charged as a store is, since it may have to be copied.
            is_stored = node is not array and (node in producer.owned or not loads)
            total += node.shape.bytes * (loads + (not is_stored))
        return total

    def operands(node: Instruction) -> Sequence[Instruction]:
        return node.operands if node in producer.members and _is_repeatable(node) else ()

    sources: dict[Instruction, Nodes] = {}
    repeated: dict[Instruction, set[Instruction]] = {}
    for node in post_order([array], operands):
        sources[node], repeated[node] = {node: None}, set()
        if node in producer.members and _is_repeatable(node):
            earlier = {source: None for x in node.operands for source in sources[x]}
            work = {node}.union(*(repeated[x] for x in node.operands))
            is_cheaper = traffic(earlier) < traffic([node]) or (node.op is Op.RESHAPE and node is not array)
            if is_cheaper and sum(map(instructions_of, work)) <= MOST_WORK:
                sources[node], repeated[node] = earlier, work
    return sources[array]


def _without(groups: Groups, producer: Group, array: Instruction, sources: Nodes) -> list[Group]:
    """What the producer and the readers become. Empty if the readers might then have to wait for something else."""
    recipe = _part(producer, [array], given=sources)
    promised = [x for x in recipe.inputs if x in producer.members and x not in producer.owned]
    results = [x for x in (*producer.owned, *promised) if x is not array]
    is_owned_elsewhere = any(groups.readers[x] for x in promised)
    if not results or is_owned_elsewhere or any(map(groups.is_overwritten, recipe.inputs)):
        return []
    rest = _part(producer, results, given=())
    rest.promised = promised
    return [rest, *(groups.union([reader], recipe) for reader in groups.readers[array])]


def _part(group: Group, results: Collection[Instruction], given: Collection[Instruction]) -> Group:
    """The members that some results need, if certain others are loaded."""

    def is_member(node: Instruction) -> bool:
        return node in group.members and node not in given

    behind = post_order(results, lambda node: node.operands if is_member(node) else ())
    members: Nodes = dict.fromkeys(filter(is_member, behind))
    inputs: Nodes = {node: None for node in behind if node not in members}
    return Group(members, inputs, dict.fromkeys(results), group.position)


def _time(groups: Groups, judge: Judge, parts: Iterable[Group]) -> float:
    return sum(judge.time(groups, group) for group in parts)
