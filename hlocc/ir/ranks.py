"""The devices that a module runs on, and which of them each collective joins.

Rank `replica * num_partitions + partition` is also that device's global id.
"""

import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import lru_cache

from hlocc.diagnostics import CompileError
from hlocc.ir.attrs import Collective, Ints, Transfer
from hlocc.ir.graph import Instruction, Module
from hlocc.ir.ops import Kind, Op, ops_of
from hlocc.support.frozen import frozen

Groups = tuple[Ints, ...]

IDS = (Op.REPLICA_ID, Op.PARTITION_ID)
PERMUTES = (Op.COLLECTIVE_PERMUTE, Op.COLLECTIVE_PERMUTE_START)
_GATHERS = (Op.ALL_GATHER, Op.ALL_GATHER_START)
_TAKING_GLOBAL_IDS = (*_GATHERS, Op.ALL_REDUCE, Op.ALL_REDUCE_START, Op.REDUCE_SCATTER)
_DONE = {Op.ALL_GATHER_DONE, Op.ALL_REDUCE_DONE, Op.COLLECTIVE_PERMUTE_DONE}
_AMONG_RANKS = (ops_of(Kind.COLLECTIVE) - _DONE) | {Op.SEND, Op.RECV}
_TRANSFER_PAIRS = re.compile(r'_xla_send_recv_source_target_pairs="?([{}\d,\s]*)')


class _Mode(Enum):
    """What the numbers in a group stand for."""

    REPLICAS = auto()  # The group is repeated in each partition.
    PARTITIONS = auto()  # It is repeated in each replica.
    WHOLE_REPLICAS = auto()  # Each with all its partitions.
    DEVICES = auto()


@frozen
class Ranks:
    replicas: int = 1
    partitions: int = 1

    @staticmethod
    def of(module: Module) -> "Ranks":
        return Ranks(module.replica_count, module.num_partitions)

    @property
    def count(self) -> int:
        return self.replicas * self.partitions

    def groups(self, node: Instruction) -> Groups:
        """The ranks of each group, in order; or the source and target of each pair of a permute or a transfer."""
        mode, listed = _mode(node.op, node.attrs), _listed(node)
        if isinstance(node.attrs, Transfer) and (listed is None or self.partitions == 1):
            mode = _Mode.REPLICAS
            listed = tuple((n, n) for n in range(self.replicas)) if listed is None else listed
        if (highest := max(map(max, filter(None, listed or ())), default=0)) >= _extent(self, mode):
            raise CompileError(
                node.span,
                f"'{node.name}' names device {highest}, but the module has replica_count={self.replicas} "
                f"and num_partitions={self.partitions}",
            )
        if isinstance(node.attrs, Transfer) and any(len(set(side)) < len(side) for side in zip(*listed or ())):
            raise CompileError(node.span, f"'{node.name}' needs pairs in which no rank sends twice or receives twice")
        return _resolved(self, mode, listed)

    def spelling(self, op: Op, groups: Groups, channel: int) -> Collective:
        """Attributes that give an instruction these groups, written out."""
        if op not in _TAKING_GLOBAL_IDS:
            for channel_id, part in ((None, 0), (channel, 1)):
                ids = (tuple(divmod(rank, self.partitions)[part] for rank in group) for group in groups)
                record = Collective(channel_id, tuple(dict.fromkeys(ids)))
                if set(_resolved(self, _mode(op, record), record.replica_groups)) == set(groups):
                    return record
        return Collective(channel, groups, use_global_device_ids=True)


def _mode(op: Op, record: object) -> _Mode:
    if not isinstance(record, Collective):
        across_partitions = op is Op.PARTITION_ID or (isinstance(record, Transfer) and bool(record.channel_id))
        return _Mode.PARTITIONS if across_partitions else _Mode.REPLICAS
    if record.use_global_device_ids:
        return _Mode.DEVICES
    if record.channel_id is None:
        return _Mode.REPLICAS
    return _Mode.WHOLE_REPLICAS if op in _TAKING_GLOBAL_IDS else _Mode.PARTITIONS


def _listed(node: Instruction) -> Groups | None:
    """The groups or pairs as written. None if they are left out, which means all together, or each to itself."""
    if isinstance(node.attrs, Collective):
        return node.attrs.source_target_pairs if node.op in PERMUTES else node.attrs.replica_groups or None
    if node.op is Op.RECV_DONE and node.operands[0].op is Op.RECV:
        node = node.operands[0]
    found = _TRANSFER_PAIRS.search(node.extra("frontend_attributes") or "")
    return tuple((int(a), int(b)) for a, b in re.findall(r"(\d+)\s*,\s*(\d+)", found[1])) if found else None


def _extent(ranks: Ranks, mode: _Mode) -> int:
    return {_Mode.PARTITIONS: ranks.partitions, _Mode.DEVICES: ranks.count}.get(mode, ranks.replicas)


@lru_cache(maxsize=64)
def _resolved(ranks: Ranks, mode: _Mode, listed: Groups | None) -> Groups:
    listed = (tuple(range(_extent(ranks, mode))),) if listed is None else tuple(filter(None, listed))
    width = ranks.partitions
    match mode:
        case _Mode.REPLICAS:
            return tuple(tuple(r * width + p for r in ids) for ids in listed for p in range(width))
        case _Mode.PARTITIONS:
            return tuple(tuple(r * width + p for p in ids) for r in range(ranks.replicas) for ids in listed)
        case _Mode.WHOLE_REPLICAS:
            return tuple(tuple(r * width + p for r in ids for p in range(width)) for ids in listed)
    return listed


def with_rank_counts(module: Module, offered: int = 1) -> Module:
    """The module with the `replica_count` and `num_partitions` that it really runs on.

    Dumps often leave them out. They are then the least that the collectives need, or `offered` if that is more.
    """
    stated, nodes = Ranks.of(module), list(_among_ranks(module))
    if stated.count == 1 and nodes:
        ranks = _implied(nodes, offered)
    elif stated.partitions > 1 and _is_only_annotated(module, nodes):
        ranks = Ranks(stated.replicas, 1)
    else:
        return module
    return module if ranks == stated else module.replace(replica_count=ranks.replicas, num_partitions=ranks.partitions)


def _among_ranks(module: Module) -> Iterator[Instruction]:
    for computation in module.computations:
        for node in computation.instructions:
            if node.op in _AMONG_RANKS and not (isinstance(node.attrs, Transfer) and node.attrs.is_host_transfer):
                yield node


def _implied(nodes: list[Instruction], offered: int) -> Ranks:
    needed: dict[_Mode, int] = {}
    for node in nodes:
        mode, listed = _mode(node.op, node.attrs), _listed(node)
        if mode is _Mode.WHOLE_REPLICAS and listed is None:
            mode = _Mode.DEVICES
        highest = max(map(max, filter(None, listed or ())), default=0)
        needed[mode] = max(needed.get(mode, 1), highest + 1, _group_size_from_shapes(node) * (listed is None))
    replicas = max(needed.get(_Mode.REPLICAS, 1), needed.get(_Mode.WHOLE_REPLICAS, 1))
    partitions = needed.get(_Mode.PARTITIONS, 1)
    count = max(needed.get(_Mode.DEVICES, 1), replicas * partitions, offered)
    if _Mode.PARTITIONS in needed or _Mode.REPLICAS not in needed:
        return Ranks(replicas, -(-count // replicas))
    return Ranks(count, 1)


def _group_size_from_shapes(node: Instruction) -> int:
    if node.op is Op.ALL_TO_ALL:
        return len(node.operands)
    if node.op not in (*_GATHERS, Op.REDUCE_SCATTER):
        return 1
    part, whole = sorted([node.operands[-1].shape.size, node.shape.arrays()[-1].size])
    return whole // part if part else 1


def _is_only_annotated(module: Module, among_ranks: list[Instruction]) -> bool:
    """XLA's partitioner leaves shardings on the parameters, but it also renames the entry."""
    if "_spmd" in module.entry.name or any(_mode(node.op, node.attrs) is not _Mode.REPLICAS for node in among_ranks):
        return False
    nodes = (node for computation in module.computations for node in computation.instructions)
    return any(node.extra("sharding") or "xla.sdy." in (node.extra("frontend_attributes") or "") for node in nodes)
