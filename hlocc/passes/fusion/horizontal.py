"""Packing unrelated kernels into one launch, side by side in its grid."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from hlocc.ir.graph import post_order
from hlocc.ir.ops import Kind, Op
from hlocc.passes.fusion.groups import Group, Groups
from hlocc.passes.fusion.judge import MAX_ARRAYS, MAX_CODE_SIZE, MAX_INSTRUCTIONS, Judge, Verdict
from hlocc.passes.manager import note_fired
from hlocc.tiling.cost import LAUNCH_US

SHORT_US = (
    4 * LAUNCH_US
)  # Longer kernels of different kinds would cost each other more occupancy than a launch is worth.
TINY_BLOCKS = 4
LARGEST_EARLY_BYTES = 2**26  # Larger results are not made long before they are needed, just to save a launch.


def pack_independent(groups: Groups, judge: Judge) -> None:
    """Groups at one distance from the start cannot depend on each other, nor can those that no launch needs."""
    for wave in _waves(groups):
        _pack(groups, judge, wave)
    # Packing delays a group, and with it the release of its inputs, so only short ones wait for the end.
    last = [group for group in groups.alive if group.members and _is_last(groups, group)]
    _pack(groups, judge, [group for group in last if judge.time(groups, group) < SHORT_US])


def _pack(groups: Groups, judge: Judge, wave: Sequence[Group]) -> None:
    for pack in _packs(groups, judge, sorted(wave, key=lambda group: group.position)):
        merged = groups.union(pack)
        if judge.time(groups, merged) < sum(judge.time(groups, group) for group in pack):
            groups.replace(pack, [merged])
            note_fired("side_by_side")


def _waves(groups: Groups) -> list[list[Group]]:
    distance: dict[Group, int] = {}
    waves: dict[int, list[Group]] = defaultdict(list)
    for group in sorted(groups.alive, key=lambda group: group.level):
        distance[group] = max((distance[other] + _takes_time(other) for other in groups.producers(group)), default=0)
    for group, own in distance.items():
        is_large = sum(node.shape.bytes for node in group.owned) > LARGEST_EARLY_BYTES
        needed = min((distance[other] for other in _next_launches(groups, group)), default=0) if is_large else 0
        if group.members and needed <= own + 1:
            waves[own].append(group)
    return [wave for wave in waves.values() if len(wave) > 1]


def _is_last(groups: Groups, group: Group) -> bool:
    return not _next_launches(groups, group)


def _next_launches(groups: Groups, group: Group) -> list[Group]:
    def beyond(other: Group) -> list[Group]:
        return groups.consumers(other) if other is group or not _takes_time(other) else []

    return [other for other in post_order([group], beyond) if other is not group and _takes_time(other)]


def _takes_time(group: Group) -> bool:
    free = (node.op.kind is Kind.STRUCTURE or node.op in (Op.PARAMETER, Op.CONSTANT) for node in group.owned)
    return bool(group.members) or not all(free)


def _packs(groups: Groups, judge: Judge, wave: Sequence[Group]) -> Iterator[list[Group]]:
    verdicts = {group: v for group in wave if isinstance(v := judge.verdict(groups.region(group)), Verdict)}
    classes: dict[object, list[Group]] = defaultdict(list)  # By the size of block, in which they must agree.
    tiny = []
    for group, verdict in verdicts.items():
        if verdict.only_writes and verdict.blocks <= TINY_BLOCKS:
            tiny.append(group)
        elif verdict.only_writes or (verdict.estimate.us < SHORT_US and not verdict.multiplies):
            classes[verdict.threads].append(group)
        else:
            classes[group].append(group)
    classes[next(iter(classes), None)] += tiny
    for candidates in classes.values():
        yield from (pack for pack in _within_limits(candidates, verdicts) if len(pack) > 1)


def _within_limits(candidates: Sequence[Group], verdicts: Mapping[Group, Verdict]) -> Iterator[list[Group]]:
    pack: list[Group] = []
    instructions = arrays = code_size = 0
    for group in candidates:
        own_arrays, own_size = len(group.inputs) + len(group.owned), verdicts[group].estimate.code_size
        is_full = instructions + len(group.members) > MAX_INSTRUCTIONS or arrays + own_arrays > MAX_ARRAYS
        if is_full or code_size + own_size > MAX_CODE_SIZE:
            yield pack
            pack, instructions, arrays, code_size = [], 0, 0, 0
        pack.append(group)
        instructions, arrays, code_size = instructions + len(group.members), arrays + own_arrays, code_size + own_size
    yield pack
