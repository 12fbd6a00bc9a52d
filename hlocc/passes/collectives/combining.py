"""Makes one collective of several small ones, whose time is all latency."""

from collections.abc import Hashable
from dataclasses import replace

from hlocc.ir import attrs, build
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.queries import structural_key
from hlocc.ir.rewrite import map_computations, runs_launches
from hlocc.ir.shapes import Shape
from hlocc.options import Options
from hlocc.passes.manager import Pass, note_fired
from hlocc.passes.relink import relink

COMBINED = (Op.ALL_GATHER, Op.ALL_REDUCE, Op.COLLECTIVE_BROADCAST, Op.COLLECTIVE_PERMUTE, Op.REDUCE_SCATTER)
SMALL_BYTES = 4 << 20  # Takes about as long to send as a collective takes to start.
MOST_BYTES = 32 << 20
MOST_OPERANDS = 256


def _bytes(node: Instruction) -> int:
    return max(node.shape.bytes, node.operands[0].shape.bytes)


def _is_small(node: Instruction) -> bool:
    return node.op in COMBINED and node.shape.is_array and not node.after and _bytes(node) <= SMALL_BYTES


def _rounds(computation: Computation) -> dict[Instruction, int]:
    """The most small collectives and effects on a path to each instruction. Those of one round are independent."""
    rounds: dict[Instruction, int] = {}
    last_effect: tuple[Instruction, ...] = ()
    for node in computation.instructions:
        earlier = node.operands + node.after + last_effect * node.has_effect
        rounds[node] = max((rounds[other] for other in earlier), default=0) + (_is_small(node) or node.has_effect)
        last_effect = (node,) if node.has_effect else last_effect
    return rounds


def _likeness(node: Instruction) -> Hashable:
    record = node.attrs_as(attrs.Collective)
    reducer = (structural_key(node.calls[0]), node.shape.dtype) if node.calls else None
    return node.op, replace(record, channel_id=None), record.channel_id is None, reducer


def _batches(rounds: dict[Instruction, int]) -> dict[Instruction, list[Instruction]]:
    """The batch of each small collective."""
    filling: dict[Hashable, list[Instruction]] = {}
    batches = {}
    for node in filter(_is_small, rounds):
        batch = filling.setdefault(key := (rounds[node], _likeness(node)), [])
        if len(batch) == MOST_OPERANDS or sum(map(_bytes, [*batch, node])) > MOST_BYTES:
            batch = filling[key] = []
        batch.append(node)
        batches[node] = batch
    return {node: batch for node, batch in batches.items() if len(batch) > 1}


def _combined(computation: Computation) -> Computation:
    if sum(map(_is_small, computation.instructions)) < 2 or not (batches := _batches(rounds := _rounds(computation))):
        return computation
    new: dict[Instruction, Instruction] = {}
    for node in sorted(rounds, key=rounds.__getitem__):
        if node not in batches:
            new[node] = relink(node, new)
        elif node not in new:
            batch = batches[node]
            note_fired(str(node.op))
            operands = tuple(new[member.operands[0]] for member in batch)
            shape = Shape.tuple_of(member.shape for member in batch)
            whole = node.replace(operands=operands, shape=shape, name=f"{node.name}.combined")
            new |= {member: build.inherit(part, member) for member, part in zip(batch, build.elements(whole))}
    effects = [new[node] for node in computation.effects]
    return computation.ending_in(new[computation.root], effects)


def combine(module: Module, options: Options) -> Module:
    return map_computations(module, _combined, runs_launches)


COMBINE_COLLECTIVES = Pass("combine-collectives", combine, "Makes one collective of small, independent, like ones.")
