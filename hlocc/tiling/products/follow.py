"""Where an element of a product goes: its index in each later instruction."""

from hlocc.index.expr import ZERO, Index, digits_of
from hlocc.index.folds import fold_size
from hlocc.index.moves import reshaped
from hlocc.ir.attrs import Dims, Dot, Slice
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.tiling.region import Region


def follow(region: Region, start: Instruction, index: Index) -> dict[Instruction, Index]:
    """An index in each node that the start reaches through one-to-one operations and through whole folds.

    Until a fold, distinct indices stay distinct. Through a slice, it is the same place in another section.
    """
    at = {start: index}
    for node in region.nodes[region.position[start] + 1 :]:
        source = next((operand for operand in node.operands if operand in at), None)
        if source is not None and (moved := _moved(node, source, at[source])) is not None:
            at[node] = moved
    return at


def _moved(node: Instruction, source: Instruction, at: Index) -> Index | None:
    match node.op, node.attrs:
        case op, _ if op.kind is Kind.ELEMENTWISE or op is Op.GET_TUPLE_ELEMENT:
            return at
        case Op.RESHAPE, _:
            return reshaped(at, source.shape.dims, node.shape.dims)
        case Op.TRANSPOSE, Dims(order):
            return tuple(at[d] for d in order)
        case Op.SLICE, Slice(ranges) if all(i % taken.step is ZERO for i, taken in zip(at, ranges)):
            inside = tuple(i // taken.step for i, taken in zip(at, ranges))
            return inside if all(i.hi < size for i, size in zip(inside, node.shape.dims)) else None
        case Op.REDUCE | Op.DOT, _:
            kept, folded = split_by_fold(node, source, at)
            return kept if kept is not None and digits_of(kept).isdisjoint(digits_of(folded)) else None
    return None


def split_by_fold(node: Instruction, source: Instruction, at: Index) -> tuple[Index | None, Index]:
    """The one element of a reduce or a dot that an operand's element goes to, if it is one, and its folded part."""
    if isinstance(node.attrs, Dims):
        reduced = node.attrs.dimensions
        is_data = source in node.operands[: len(node.operands) // 2]
        kept = tuple(i for d, i in enumerate(at) if d not in reduced)
        return kept if is_data else None, tuple(at[d] for d in reduced if is_data)
    dot, is_left = node.attrs_as(Dot), source is node.operands[0]
    batch, contracting = (
        (dot.lhs_batch_dims, dot.lhs_contracting_dims) if is_left else (dot.rhs_batch_dims, dot.rhs_contracting_dims)
    )
    folded = tuple(at[d] for d in contracting)
    free = tuple(i for d, i in enumerate(at) if d not in batch + contracting)
    others = (ZERO,) * (node.shape.rank - len(batch) - len(free))
    is_vector = node.shape.size * fold_size(node) == source.shape.size
    kept = tuple(at[d] for d in batch) + (free + others if is_left else others + free)
    return kept if is_vector else None, folded
