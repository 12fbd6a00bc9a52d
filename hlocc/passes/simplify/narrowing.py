"""Rules that give an elementwise operation the smallest shape that it can have."""

from hlocc.ir import build
from hlocc.ir.attrs import Dims, Ints, Iota
from hlocc.ir.dimensions import squeezed
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.passes.driver import ELEMENTWISE, rule


@rule(Op.CLAMP, Op.SELECT)
def broadcast_scalar_operands(node: Instruction) -> Instruction | None:
    """Writes out the broadcast that a scalar operand implies, so that no other rule need think of it."""
    dims = node.shape.dims
    if not dims or all(x.shape.dims for x in node.operands):
        return None
    return node.replace(operands=tuple(x if x.shape.dims else build.broadcast(x, dims) for x in node.operands))


@rule(*ELEMENTWISE)
def broadcast_last(node: Instruction) -> Instruction | None:
    """An operation on broadcasts is done once for each distinct element, and its result broadcast."""
    dims = node.shape.dims
    if not all(x.op in (Op.BROADCAST, Op.IOTA) and x.shape.dims == dims for x in node.operands):
        return None
    varying = sorted({d for x in node.operands for d in _varying(x)})
    small = node.shape.with_dims(dims[d] for d in varying)
    if small.size == node.shape.size:
        return None

    def shrunk(x: Instruction) -> Instruction:
        own = [varying.index(d) for d in _varying(x)]
        if x.op is Op.IOTA:
            return build.iota(x.shape.with_dims(small.dims), own[0])
        return build.broadcast(x.operands[0], small.dims, own)

    return build.broadcast(node.replace(operands=tuple(map(shrunk, node.operands)), shape=small), dims, varying)


@rule(*ELEMENTWISE)
def add_units_last(node: Instruction) -> Instruction | None:
    """Operates before dimensions of size 1 are added, so that the reshape meets the one that drops them again."""
    dims = node.shape.dims
    if 1 not in dims or node.any_operand(lambda x: x.shape.dims != dims):
        return None
    small = squeezed(dims)
    arrays = [x for x in node.operands if x.op not in (Op.BROADCAST, Op.IOTA, Op.CONSTANT)]
    if not all(x.op is Op.RESHAPE for x in arrays) or not any(x.operands[0].shape.dims == small for x in arrays):
        return None
    operands = tuple(build.reshape(x, small) for x in node.operands)
    return build.reshape(node.replace(operands=operands, shape=node.shape.with_dims(small)), dims)


def _varying(node: Instruction) -> Ints:
    return (node.attrs.iota_dimension,) if isinstance(node.attrs, Iota) else node.attrs_as(Dims).dimensions
