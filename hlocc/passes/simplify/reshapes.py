"""Rules for reshapes, transposes, broadcasts and iotas.

In the canonical form a broadcast comes last, makes more elements, has rising dimensions, and reads an operand with no
dimension of size 1.
"""

from hlocc.ir import build
from hlocc.ir.attrs import Dims, Iota
from hlocc.ir.dimensions import inverse, is_rising, places, reshape_groups, squeezed
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.passes.driver import rule


@rule(Op.RESHAPE)
def needless_reshape(node: Instruction) -> Instruction | None:
    [x] = node.operands
    return x if x.shape.dims == node.shape.dims else None


@rule(Op.RESHAPE)
def merge_reshapes(node: Instruction) -> Instruction | None:
    match node:
        case Instruction(_, [Instruction(Op.RESHAPE, [x])]):
            return build.reshape(x, node.shape.dims)
    return None


@rule(Op.RESHAPE)
def reshape_of_broadcast(node: Instruction) -> Instruction | None:
    """Reshapes the small operand instead, unless one of its dimensions is merged with a broadcast one."""
    match node:
        case Instruction(_, [Instruction(Op.BROADCAST, [x], Dims(own)) as wide]):
            kept: list[int] = []
            for sources, targets in reshape_groups(wide.shape.dims, node.shape.dims):
                if all(d in own for d in sources):
                    kept += targets
                elif any(d in own for d in sources):
                    return None
            return build.broadcast(build.reshape(x, [node.shape.dims[d] for d in kept]), node.shape.dims, kept)
    return None


@rule(Op.RESHAPE)
def reshape_of_iota(node: Instruction) -> Instruction | None:
    match node:
        case Instruction(_, [Instruction(Op.IOTA, _, Iota(counted)) as iota]):
            for sources, targets in reshape_groups(iota.shape.dims, node.shape.dims):
                if sources == [counted] and len(targets) == 1:
                    return build.iota(node.shape, targets[0])
    return None


@rule(Op.TRANSPOSE)
def transpose_of_units(node: Instruction) -> Instruction | None:
    """A transpose that moves only dimensions of size 1 is a reshape."""
    [x], order = node.operands, node.attrs_as(Dims).dimensions
    return build.reshape(x, node.shape.dims) if is_rising([d for d in order if x.shape.dims[d] != 1]) else None


@rule(Op.TRANSPOSE)
def merge_transposes(node: Instruction) -> Instruction | None:
    match node:
        case Instruction(_, [Instruction(Op.TRANSPOSE, [x], Dims(first))], Dims(second)):
            return build.transpose(x, [first[d] for d in second])
    return None


@rule(Op.TRANSPOSE)
def transpose_of_broadcast(node: Instruction) -> Instruction | None:
    match node:
        case Instruction(_, [Instruction(Op.BROADCAST, [x], Dims(own))], Dims(order)):
            return build.broadcast(x, node.shape.dims, [order.index(d) for d in own])
        case Instruction(_, [Instruction(Op.IOTA, _, Iota(counted))], Dims(order)):
            return build.iota(node.shape, order.index(counted))
    return None


@rule(Op.BROADCAST)
def merge_broadcasts(node: Instruction) -> Instruction | None:
    match node:
        case Instruction(_, [Instruction(Op.BROADCAST, [x], Dims(first))], Dims(second)):
            return build.broadcast(x, node.shape.dims, [second[d] for d in first])
        case Instruction(_, [Instruction(Op.IOTA, _, Iota(counted))], Dims(own)):
            return build.iota(node.shape, own[counted])
    return None


@rule(Op.BROADCAST)
def transposing_broadcast(node: Instruction) -> Instruction | None:
    [x], own = node.operands, node.attrs_as(Dims).dimensions
    if is_rising(own):
        return None
    return build.broadcast(build.transpose(x, inverse(places(own))), node.shape.dims, sorted(own))


@rule(Op.BROADCAST)
def broadcast_to_units(node: Instruction) -> Instruction | None:
    """A broadcast that makes no more elements is a reshape."""
    [x] = node.operands
    return build.reshape(x, node.shape.dims) if x.shape.size == node.shape.size else None


@rule(Op.BROADCAST)
def broadcast_from_units(node: Instruction) -> Instruction | None:
    [x], own = node.operands, node.attrs_as(Dims).dimensions
    if 1 not in x.shape.dims:
        return None
    kept = [d for d in own if node.shape.dims[d] != 1]
    return build.broadcast(build.reshape(x, squeezed(x.shape.dims)), node.shape.dims, kept)


@rule(Op.IOTA)
def iota_of_one(node: Instruction) -> Instruction | None:
    return build.full(0, node.shape) if node.shape.dims[node.attrs_as(Iota).iota_dimension] == 1 else None


@rule(Op.REVERSE)
def needless_reverse(node: Instruction) -> Instruction | None:
    """Drops the dimensions along which the operand does not vary."""
    [x], dimensions = node.operands, node.attrs_as(Dims).dimensions
    varying = x.attrs_as(Dims).dimensions if x.op is Op.BROADCAST else range(x.shape.rank)
    needed = [d for d in dimensions if d in varying and x.shape.dims[d] != 1]
    return None if needed and len(needed) == len(dimensions) else build.reverse(x, needed)


@rule(Op.REVERSE)
def merge_reverses(node: Instruction) -> Instruction | None:
    match node:
        case Instruction(_, [Instruction(Op.REVERSE, [x], Dims(first))], Dims(second)):
            return build.reverse(x, sorted(set(first) ^ set(second)))
    return None
