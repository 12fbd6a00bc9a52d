"""Where each element of a data movement comes from."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hlocc.index.expr import ZERO, Expr, Index, Lookup, Within, delinearize, guards_of, linearize
from hlocc.ir.attrs import Dims, Gather, Iota, Padding, Slice
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import scalar_constant
from hlocc.support.memo import memo


class Access(NamedTuple):
    """An element of an array, and the conditions under which it is the one meant."""

    node: Instruction
    at: Index
    guards: tuple[Within, ...] = ()

    @property
    def element(self) -> "Access":
        """The same without the conditions: how it is known once read."""
        return Access(self.node, self.at) if self.guards else self

    @property
    def offset(self) -> Expr:
        return linearize(self.at, self.node.shape.dims)


def alternatives(node: Instruction, at: Index) -> list[Access]:
    """The element of a REINDEX or MOVE operation is the first of these whose guards hold, or else the last."""
    possible = []
    for access in _alternatives(node, at):
        if not any(guard.never for guard in access.guards):
            possible.append(access)
            if not access.guards:
                break
    return possible or [Access(node.operands[0], (ZERO,) * node.operands[0].shape.rank)]  # Then nothing uses it.


def _alternatives(node: Instruction, at: Index) -> Iterator[Access]:
    source, *others = node.operands
    dims = source.shape.dims
    match node.op, node.attrs:
        case Op.RESHAPE, _:
            yield Access(source, reshaped(at, node.shape.dims, dims))
        case Op.BROADCAST, Dims(kept):
            yield Access(source, tuple(at[d] if size > 1 else ZERO for d, size in zip(kept, dims)))
        case Op.TRANSPOSE, Dims(permutation):
            yield Access(source, tuple(at[permutation.index(d)] for d in range(len(dims))))
        case Op.REVERSE, Dims(flipped):
            yield Access(source, tuple(i * -1 + (dims[d] - 1) if d in flipped else i for d, i in enumerate(at)))
        case Op.SLICE, Slice(ranges):
            yield Access(source, tuple(i * taken.step + taken.start for i, taken in zip(at, ranges)))
        case Op.DYNAMIC_SLICE, _:
            yield Access(source, tuple(i + start for i, start in zip(at, window_start(node))))
        case Op.GATHER, Gather() as gather:
            yield Access(source, _gathered(node, gather, at))
        case Op.PAD, Padding(padding):
            yield _guarded(
                source, [undilated(i - p.low, size, p.interior + 1) for i, size, p in zip(at, dims, padding)], at
            )
            yield Access(others[0], ())
        case Op.DYNAMIC_UPDATE_SLICE, _:
            update = others[0]
            inside = [(i - start).within(size) for i, start, size in zip(at, window_start(node), update.shape.dims)]
            yield _guarded(update, inside, at)
            yield Access(source, at)
        case Op.CONCATENATE, Dims([axis]):
            start = 0
            for piece in node.operands:
                size = piece.shape.dims[axis]
                yield _guarded(piece, [*at[:axis], (at[axis] - start).within(size), *at[axis + 1 :]], at)
                start += size
        case _:
            raise AssertionError(f"{node} moves no data")


def _guarded(node: Instruction, at: Sequence[Expr], outer: Index) -> Access:
    """An access under the guards that it adds to those of the index that it came from."""
    known = guards_of(outer)
    return Access(node, tuple(at), tuple(guard for guard in guards_of(at) if guard not in known))


def undilated(position: Expr, size: int, dilation: int) -> Expr:
    """The index of the element at a position of a dimension whose elements are `dilation` apart."""
    position = position.within((size - 1) * dilation + 1)
    if dilation == 1 or size == 1:
        return position
    return (position // dilation + position % dilation * size).within(size)  # A hole lands past the end.


def clamped(node: Instruction, at: Index, highest: int) -> Expr:
    if (known := scalar_constant(node)) is not None:
        return ZERO + min(max(int(known), 0), highest)
    if (counted := _counted(node, at)) is not None and counted.lo >= 0 and counted.hi <= highest:
        return counted
    return Lookup.of(node, at, 0, highest).expr if highest else ZERO


def _counted(node: Instruction, at: Index) -> Expr | None:
    """The element's value, if the array is a view of an iota that does not wrap."""
    while node.op.kind is Kind.REINDEX:
        node, at, _ = alternatives(node, at)[0]
    match node.attrs:
        case Iota(dimension) if at[dimension].hi < 1 << node.shape.dtype.bits - 1:
            return at[dimension]
    return None


def window_start(node: Instruction) -> Index:
    """Where a dynamic slice or update starts, once it has been moved to fit."""
    source = node.operands[0]
    window = node.shape if node.op is Op.DYNAMIC_SLICE else node.operands[1].shape
    starts = node.operands[len(node.operands) - source.shape.rank :]
    return tuple(clamped(start, (), whole - part) for start, whole, part in zip(starts, source.shape.dims, window.dims))


def index_component(indices: Instruction, batch: Index, vector_dim: int, component: int) -> Index:
    """Where a gather's or a scatter's indices hold one component of a start."""
    if vector_dim == indices.shape.rank:
        return batch
    return (*batch[:vector_dim], ZERO + component, *batch[vector_dim:])


def _gathered(node: Instruction, gather: Gather, at: Index) -> Index:
    source, indices = node.operands
    batch = tuple(i for d, i in enumerate(at) if d not in gather.offset_dims)
    offsets = (at[d] for d in gather.offset_dims)
    dropped = gather.collapsed_slice_dims + gather.operand_batching_dims
    index = [ZERO if d in dropped else next(offsets) for d in range(source.shape.rank)]
    for component, d in enumerate(gather.start_index_map):
        where = index_component(indices, batch, gather.index_vector_dim, component)
        index[d] += clamped(indices, where, source.shape.dims[d] - max(gather.slice_sizes[d], 1))
    for d, paired in zip(gather.operand_batching_dims, gather.start_indices_batching_dims):
        index[d] = batch[paired - (paired > gather.index_vector_dim)]
    return tuple(index)


@memo
def reshaped(at: Index, dims: tuple[int, ...], new_dims: tuple[int, ...]) -> Index:
    """The index of the same row-major position in other dimensions. Those that a reshape keeps apart stay apart."""
    index: list[Expr] = []
    start = 0
    for end in range(1, len(dims) + 1):
        size = math.prod(dims[start:end])
        for new_end in range(len(index), len(new_dims) + 1):
            if math.prod(group := new_dims[len(index) : new_end]) == size:
                index += delinearize(linearize(at[start:end], dims[start:end]), group)
                start = end
                break
    return (*index, *[ZERO] * (len(new_dims) - len(index)))
