"""Splitting a nest into members that never read one another's elements, as `vmap` would have joined them."""

import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from hlocc.ir import attrs
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.support.frozen import frozen
from hlocc.support.memo import memo
from hlocc.tiling.control.nest import Nest
from hlocc.tiling.control.stopping import lane_votes, prove_stopping
from hlocc.tiling.schedule import Refusal


@frozen(eq=False)
class Batch:
    size: int
    axes: dict[Instruction, int]  # An array that has none is the same for all members, and each may read any of it.
    votes: frozenset[Instruction] = frozenset()  # Each is an `any` over the members, for which a member's own will do.

    def dims(self, node: Instruction, members: int = 1) -> tuple[int, ...]:
        """Of what so many members have of an array."""
        axis, shape = self.axes.get(node), node.shape.elements[0] if node.shape.is_tuple else node.shape
        return tuple(members if d == axis else size for d, size in enumerate(shape.dims))


def batches(nest: Nest) -> Iterator[Batch | Refusal]:
    """Along each dimension of the largest array that a loop carries, and then with all in one member."""
    state = [x.current for loop in nest.loops for x in loop.state]
    if largest := max(state, key=lambda node: node.shape.size, default=None):
        for axis, size in enumerate(largest.shape.dims):
            if size > 1:
                try:
                    yield _batch(nest, largest, axis)
                except Refusal as refusal:
                    yield refusal
    yield Batch(1, {})


def _batch(nest: Nest, seed: Instruction, axis: int) -> Batch:
    size, votes = seed.shape.dims[axis], lane_votes(nest)
    axes = _spread(nest, {}, seed, axis, votes)
    # State that does not depend on the seed had better be split too.
    for node in dict.fromkeys(parameter for _, parameter in nest.flows):
        for d in (d for d, length in enumerate(node.shape.dims) if length == size):
            with suppress(Refusal):
                axes = axes if node in axes else _spread(nest, axes, node, d, votes)
    split_votes = frozenset(vote for vote in votes if vote.operands[0] in axes)
    for vote in split_votes:
        prove_stopping(nest, votes[vote], vote)
    _add_wanted(nest, axes, split_votes)
    return Batch(size, axes, split_votes)


def _spread(
    nest: Nest, axes: dict[Instruction, int], seed: Instruction, axis: int, votes: Collection[Instruction]
) -> dict[Instruction, int]:
    """What is computed from an array that is split must be split alike."""
    axes, pending = axes | {seed: axis}, [seed]
    for node in pending:
        for user in nest.users[node]:
            if user in votes:
                continue
            for found in (moves.get(axes[node]) for moves in _moves_from(node, user)):
                if found is None or axes.get(user, found) != found:
                    raise Refusal(f"'{user.name}' mixes the {seed.shape.dims[axis]} parts of the state")
                if user not in axes:
                    axes[user] = found
                    pending.append(user)
    # A loop's result lies where its state did.
    for x in (x for loop in nest.loops for x in loop.state if x.final in axes and x.current not in axes):
        axes = _spread(nest, axes, x.current, axes[x.final], votes)
    return axes


def _add_wanted(nest: Nest, axes: dict[Instruction, int], votes: frozenset[Instruction]) -> None:
    """Also split an array if each member asks only for its own part of it."""
    whole = {*nest.region.outputs, *(parameter for _, parameter in nest.flows)}
    for node in reversed(nest.region.inputs + nest.region.nodes):
        if node in axes or node in whole:
            continue
        wanted = {
            next((d for d, to in moves.items() if to == axes.get(user)), None)
            for user in nest.users[node]
            if user not in votes
            for moves in _moves_from(node, user)
        }
        if len(wanted) == 1 and (axis := wanted.pop()) is not None:
            axes[node] = axis


def _moves_from(node: Instruction, user: Instruction) -> list[dict[int, int]]:
    if user.op is Op.PARAMETER:
        return [_same(range(node.shape.rank))]
    return [moves for operand, moves in zip(user.operands, kept_axes(user)) if operand is node]


def _same(axes: Iterable[int]) -> dict[int, int]:
    return {d: d for d in axes}


@memo
def kept_axes(node: Instruction) -> list[dict[int, int]]:
    """For each operand, where its dimensions go of which position `i` is used only for position `i` of the result."""
    count, source = len(node.operands), node.operands[0]
    dims = (node.shape.elements[0] if node.shape.is_tuple else node.shape).dims
    if node.op.kind is Kind.ELEMENTWISE or node.op is Op.GET_TUPLE_ELEMENT:
        return [_same(range(len(dims)))] * count
    before, nothing = source.shape.dims, list[dict[int, int]]([{}]) * count
    whole = _same([d for d, (old, new) in enumerate(zip(before, dims)) if old == new])
    match node.op, node.attrs:
        case Op.BROADCAST, attrs.Dims(places):
            return [{d: to for d, to in enumerate(places) if before[d] == dims[to]}]
        case Op.TRANSPOSE, attrs.Dims(order):
            return [{d: to for to, d in enumerate(order)}]
        case Op.RESHAPE, _:
            after = {(math.prod(dims[:d]), size): d for d, size in enumerate(dims)}
            return [{d: after[key] for d, size in enumerate(before) if (key := (math.prod(before[:d]), size)) in after}]
        case ((Op.REVERSE | Op.CONCATENATE), attrs.Dims(changed)):
            return [_same([d for d in whole if d not in changed])] * count
        case ((Op.SLICE | Op.DYNAMIC_SLICE), _):
            return [whole, *nothing[1:]]
        case Op.DYNAMIC_UPDATE_SLICE, _:
            covered = _same([d for d in whole if node.operands[1].shape.dims[d] == dims[d]])
            return [covered, covered, *nothing[2:]]
        case Op.PAD, attrs.Padding(padding):
            return [_same([d for d in whole if not padding[d].low and not padding[d].interior]), {}]
        case Op.REDUCE, attrs.Dims(reduced):
            moves = {d: to for to, d in enumerate(d for d in range(len(before)) if d not in reduced)}
            return [moves] * (count // 2) + nothing[: count // 2]
        case Op.REDUCE_WINDOW, attrs.Windowed(window):
            plain = [d for d, w in enumerate(window) if (w.size, w.stride, w.base_dilation, w.pad_low) == (1, 1, 1, 0)]
            return [_same([d for d in plain if d in whole])] * (count // 2) + nothing[: count // 2]
        case Op.DOT, attrs.Dot() as dot:
            return _dot_axes(node, dot)
        case Op.CONVOLUTION, attrs.Convolution(labels) as convolution if convolution.batch_group_count == 1:
            return [{labels.lhs[0]: labels.result[0]}, {}]
        case Op.GATHER, attrs.Gather() as gather:
            return _gather_axes(node, gather)
    return nothing


def _dot_axes(node: Instruction, dot: attrs.Dot) -> list[dict[int, int]]:
    free = iter(range(len(dot.lhs_batch_dims), node.shape.rank))
    sides = (dot.lhs_batch_dims, dot.lhs_contracting_dims), (dot.rhs_batch_dims, dot.rhs_contracting_dims)
    return [
        {d: batch.index(d) if d in batch else next(free) for d in range(operand.shape.rank) if d not in contracted}
        for operand, (batch, contracted) in zip(node.operands, sides)
    ]


def _gather_axes(node: Instruction, gather: attrs.Gather) -> list[dict[int, int]]:
    source, indices = (operand.shape for operand in node.operands)
    places = (d for d in range(node.shape.rank) if d not in gather.offset_dims)
    of_indices = dict(zip((d for d in range(indices.rank) if d != gather.index_vector_dim), places))
    dropped = gather.collapsed_slice_dims + gather.operand_batching_dims
    offsets = zip((d for d in range(source.rank) if d not in dropped), gather.offset_dims)
    of_source = {d: to for d, to in offsets if gather.slice_sizes[d] == source.dims[d]}
    paired = zip(gather.operand_batching_dims, gather.start_indices_batching_dims)
    return [of_source | {d: of_indices[other] for d, other in paired}, of_indices]
