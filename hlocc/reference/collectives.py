"""What each collective, `send` and `recv` gives to one rank."""

import re
from collections.abc import Sequence

import numpy as np

from hlocc.diagnostics import CompileError
from hlocc.ir.attrs import Array, Collective, Ints, Transfer
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.shapes import Shape
from hlocc.reference.functions import Function
from hlocc.reference.network import Network, Waiting
from hlocc.reference.numbers import convert, type_of
from hlocc.reference.reductions import accumulating, fold
from hlocc.reference.values import Value, flatten, unflatten, zeros
from hlocc.support.frozen import frozen


@frozen(slots=False)
class Endpoint:
    network: Network
    rank: int

    def evaluate(self, node: Instruction, operands: Sequence[Value], reducers: Sequence[Function]) -> Waiting[Value]:
        arrays, shape = flatten(tuple(operands)), node.shape
        match node.op, operands:
            case ((Op.REPLICA_ID | Op.PARTITION_ID), _):
                replica, partition = divmod(self.rank, self.network.partitions)
                return np.asarray(replica if node.op is Op.REPLICA_ID else partition, shape.dtype.numpy)
            case Op.ALL_REDUCE_DONE, [value]:
                return value
            case ((Op.ALL_GATHER_DONE | Op.COLLECTIVE_PERMUTE_DONE), [tuple(started)]):
                return started[1]
            case ((Op.ALL_GATHER_START | Op.COLLECTIVE_PERMUTE_START), _):
                results = yield from self._exchange(node, arrays, reducers)
                sent, received, *contexts = shape.elements
                return unflatten(sent, iter(arrays)), unflatten(received, iter(results)), *map(zeros, contexts)
            case Op.SEND, [data, _]:
                for source, target in self._transfer_pairs(node):
                    if source == self.rank:
                        self.network.send(node.attrs_as(Transfer).channel_id, source, target, data)
                return data, *map(zeros, shape.elements[1:])
            case Op.RECV_DONE, _:
                return (yield from self._receive(node, shape.elements[0])), None
            case ((Op.SEND_DONE | Op.RECV), _):
                return zeros(shape)
        return unflatten(shape, iter((yield from self._exchange(node, arrays, reducers))))

    def _exchange(self, node: Instruction, arrays: list[Array], reducers: Sequence[Function]) -> Waiting[list[Array]]:
        if node.op in (Op.COLLECTIVE_PERMUTE, Op.COLLECTIVE_PERMUTE_START):
            return (yield from self._permute(node, arrays))
        group = self.network.group(node, self.rank)
        if not group and node.op is Op.COLLECTIVE_BROADCAST:
            return list(map(np.zeros_like, arrays))
        if not group:
            raise CompileError(node.span, f"rank {self.rank} is in none of the replica_groups of '{node.name}'")
        for peer in group:
            self.network.send(node, self.rank, peer, tuple(arrays))
        everyone = []
        for peer in group:
            everyone.append(flatten((yield from self.network.receive(node, node, peer, self.rank))))
        return _combined(node, everyone, group.index(self.rank), reducers)

    def _pairs(self, node: Instruction, pairs: Sequence[Ints], *, across_partitions: bool) -> list[list[int]]:
        listed = self.network.peers(self.rank, across_partitions=across_partitions)
        return [self.network.resolve(node, pair, listed) for pair in pairs]

    def _permute(self, node: Instruction, arrays: list[Array]) -> Waiting[list[Array]]:
        """A rank to which nothing is sent gets zeros."""
        how = node.attrs_as(Collective)
        if node.extra("slice_sizes"):
            raise CompileError(node.span, "the in-place form of 'collective-permute' (slice_sizes) is not supported")
        pairs = self._pairs(node, how.source_target_pairs, across_partitions=how.channel_id is not None)
        for source, target in pairs:
            if source == self.rank:
                self.network.send(node, source, target, tuple(arrays))
        for source, target in pairs:
            if target == self.rank:
                return flatten((yield from self.network.receive(node, node, source, target)))
        return list(map(np.zeros_like, arrays))

    def _transfer_pairs(self, node: Instruction) -> list[list[int]]:
        """A frontend attribute names the ends of a transfer. Without it, a rank sends to itself."""
        how = node.attrs_as(Transfer)
        if how.is_host_transfer:
            raise CompileError(node.span, f"'{node.name}' needs the host program that it was exported from")
        found = re.search(r'_xla_send_recv_source_target_pairs="?([{}\d,\s]*)', node.extra("frontend_attributes") or "")
        if not found:
            return [[self.rank, self.rank]]
        pairs = [(int(source), int(target)) for source, target in re.findall(r"(\d+)\s*,\s*(\d+)", found[1])]
        return self._pairs(node, pairs, across_partitions=bool(how.channel_id) and self.network.partitions > 1)

    def _receive(self, done: Instruction, shape: Shape) -> Waiting[Value]:
        start = done.operands[0] if done.operands[0].op is Op.RECV else done  # A pipelined one comes through a loop.
        for source, target in self._transfer_pairs(start):
            if target == self.rank:
                return (yield from self.network.receive(done, start.attrs_as(Transfer).channel_id, source, target))
        return zeros(shape)


def _combined(node: Instruction, everyone: list[list[Array]], own: int, reducers: Sequence[Function]) -> list[Array]:
    """The results of the member at position `own`, from the operands of all its group."""
    dims, count = node.attrs_as(Collective).dimensions, len(everyone)
    by_operand = list(zip(*everyone))
    match node.op:
        case Op.ALL_REDUCE | Op.ALL_REDUCE_START:
            return [_reduced(reducers[0], parts) for parts in by_operand]
        case Op.REDUCE_SCATTER:
            return [np.split(_reduced(reducers[0], parts), count, dims[0])[own] for parts in by_operand]
        case Op.ALL_GATHER | Op.ALL_GATHER_START:
            return [np.concatenate(parts, dims[0]) for parts in by_operand]
        case Op.ALL_TO_ALL if dims:
            return [np.concatenate([np.split(x, count, dims[0])[own] for x in parts], dims[0]) for parts in by_operand]
        case Op.ALL_TO_ALL:
            return list(by_operand[own])
        case Op.RAGGED_ALL_TO_ALL:
            return [_ragged_all_to_all(everyone, own)]
    assert node.op is Op.COLLECTIVE_BROADCAST
    return everyone[0]


def _reduced(reducer: Function, parts: Sequence[Array]) -> Array:
    combine, rows = accumulating(reducer, [np.stack(parts, axis=-1)])
    return convert(fold(combine, rows)[0], type_of(parts[0]))


def _ragged_all_to_all(everyone: list[list[Array]], own: int) -> Array:
    """A sender says both where its rows are and where they go."""
    result = everyone[own][1].copy()
    for rows, _, *tables, _ in everyone:
        for start, size, target in zip(*(table.reshape(len(everyone), -1)[own].tolist() for table in tables)):
            result[target : target + size] = rows[start : start + size]
    return result
