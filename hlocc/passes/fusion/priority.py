"""Merging neighbours, always the pair that saves the most time first."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import count
from operator import attrgetter

from hlocc.index.folds import FOLDS, fold_size
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import reducer_op
from hlocc.passes.fusion.groups import Group, Groups
from hlocc.passes.fusion.judge import Judge
from hlocc.passes.manager import note_fired
from hlocc.support.frozen import frozen
from hlocc.tiling.cost import LAUNCH_US

NEIGHBOURS = 6  # The most readers of one value that are considered together.
SLIGHT = 0.05
# A minor move is costly to plan and saves a launch at most. It is made without a look at its rivals, and a group that
# has refused a few is offered no more.
MINOR_US = 1.25 * LAUNCH_US
COSTLY_TO_PLAN = 96  # Instructions.
PATIENCE = 4
SIBLING_BYTES = 4096  # A smaller shared operand is no reason to merge.

_BYTES = attrgetter("shape.bytes")


@frozen
class Merge:
    rule: str
    old: tuple[Group, ...]
    copied: Group | None = None  # If given, it is the last of them, and each other takes a copy. Else all become one.

    @property
    def parts(self) -> tuple[Group, ...]:
        return self.old[:-1] if self.copied else self.old

    def new(self, groups: Groups) -> list[Group]:
        return [groups.union([part], self.copied) for part in self.parts] if self.copied else [groups.union(self.parts)]


def merge_by_priority(groups: Groups, judge: Judge, around: Iterable[Group] | None = None) -> None:
    """A move enters the queue with what it could save at best, and is planned only when that puts it first.

    The first moves are those around some groups, or else around all.
    """
    queue: list[tuple[float, int, Merge, list[Group] | None]] = []
    queued: set[frozenset[Group]] = set()
    order = count()
    # A group that has only taken in something slight stands for its former self, whose failed moves are not retried.
    ancestor: dict[Group, Group] = {}
    failed: set[tuple[bool, frozenset[Group]]] = set()
    minor_failures: Counter[Group] = Counter()

    def consider(group: Group) -> None:
        for move in _moves(groups, group):
            if (key := frozenset(move.old)) not in queued:
                queued.add(key)
                heapq.heappush(queue, (-_best_saving(move, judge), next(order), move, None))

    for group in groups.alive if around is None else around:
        consider(group)
    while queue:
        priority, _, move, new = heapq.heappop(queue)
        if not all(map(groups.alive.__contains__, old := move.old)):
            continue
        lineage = move.copied is None, frozenset(map(ancestor.get, old, old))
        if new is None and lineage in failed:
            continue
        if not (groups.can_copy(move.copied, move.parts) if move.copied else groups.can_merge(move.parts)):
            continue
        if new is None:
            largest = max(old, key=lambda group: len(group.members))
            is_minor = -priority < MINOR_US and sum([len(group.members) for group in old]) > COSTLY_TO_PLAN
            if is_minor and minor_failures[largest] >= PATIENCE:
                continue
            new = move.new(groups)
            if (saving := _saving(groups, judge, move, new)) <= 0:
                failed.add(lineage)
                minor_failures[largest] += is_minor
                continue
            if queue and queue[0][0] <= -saving and not is_minor:
                heapq.heappush(queue, (-saving, next(order), move, new))
                continue
        groups.replace(old, new)
        note_fired(move.rule)
        for merged, parts in zip(new, [(part, move.copied) for part in move.parts] if move.copied else [move.parts]):
            slight, main = sorted(parts, key=_work_us)
            if _work_us(slight) < SLIGHT * _work_us(main):
                ancestor[merged] = ancestor.get(main, main)
            consider(merged)


def _work_us(group: Group) -> float:
    return (group.us or LAUNCH_US) - LAUNCH_US


def _best_saving(move: Merge, judge: Judge) -> float:
    """A launch, and the traffic of the values that the groups pass or share."""
    if move.copied:
        passed = _bytes(move.copied.owned) * len(move.old)
    else:
        a, b = move.old
        passed = _bytes(a.inputs.keys() & b.inputs.keys()) + 2 * _bytes(a.owned.keys() & b.inputs.keys())
    return LAUNCH_US + passed / judge.options.target.bytes_per_us


def _bytes(nodes: Iterable[Instruction]) -> int:
    return sum(map(_BYTES, nodes))


def _saving(groups: Groups, judge: Judge, move: Merge, new: list[Group]) -> float:
    if not move.copied:
        return sum([judge.time(groups, part) for part in move.parts]) - judge.time(groups, new[0])
    # A copy spares its taker the loading of one value at best, so the first bad one often settles it.
    saving, spared = judge.time(groups, move.copied), _bytes(move.copied.owned) / judge.options.target.bytes_per_us
    pairs = sorted(zip(move.parts, new), key=lambda pair: -judge.time(groups, pair[0]))
    for done, (part, merged) in enumerate(pairs, 1):
        saving += judge.time(groups, part) - judge.time(groups, merged)
        if saving + (len(pairs) - done) * spared <= 0:
            break
    return saving


def _moves(groups: Groups, group: Group) -> Iterator[Merge]:
    """Those that involve the group."""
    if not group.members:
        return
    yield from _copies(groups, group)
    for consumer in _nearest(group, groups.consumers(group)):
        yield Merge("into_consumer", (group, consumer))
    for producer in groups.producers(group):
        if producer.members:
            yield from _copies(groups, producer)
            yield Merge("into_consumer", (producer, group))
    for node in group.inputs:
        if 1 < len(groups.readers[node]) <= 4 * NEIGHBOURS and node.shape.bytes >= SIBLING_BYTES:
            for sibling in _nearest(group, groups.readers[node]):
                yield Merge("siblings", (group, sibling))


def _copies(groups: Groups, producer: Group) -> Iterator[Merge]:
    if len(producer.owned) == 1:
        readers = groups.readers[next(iter(producer.owned))]
        may_take = 1 < len(readers) <= 2 * NEIGHBOURS and all(reader.members for reader in readers)
        if may_take and not any(map(_depends_on_order, producer.members)):
            yield Merge("copy_into_consumers", (*readers, producer), producer)


def _depends_on_order(node: Instruction) -> bool:
    """Kernels add in different orders, so copies of such a fold would give one value two roundings."""
    if node.op.kind not in FOLDS or fold_size(node) <= 2:
        return False
    is_exact = node.calls and reducer_op(node.calls[0]) in (Op.MAXIMUM, Op.MINIMUM)
    return not is_exact and any(x.dtype.is_float or x.dtype.is_complex for x in node.shape.arrays())


def _nearest(group: Group, others: Iterable[Group]) -> list[Group]:
    fusable = [other for other in others if other.members and other is not group]
    if len(fusable) > 1:
        fusable.sort(key=lambda other: abs(other.position - group.position))
    return fusable[:NEIGHBOURS]
