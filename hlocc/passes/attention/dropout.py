"""A random mask takes longer to draw than its attention does to run. So it is drawn once, and kept as bits."""

from hlocc.index.digits import ceil_div
from hlocc.ir import build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.ir.rewrite import relinked
from hlocc.ir.term import Term

WORD_BITS = 32
POINTWISE = (Kind.REINDEX, Kind.ELEMENTWISE)


def with_packed_masks(array: Instruction) -> Instruction:
    """The same array, with each random pred that it is computed from read from bits."""

    def operands(node: Instruction) -> tuple[Instruction, ...]:
        return node.operands if node.op.kind in POINTWISE and not _is_random_mask(node) else ()

    new: dict[Instruction, Instruction] = {}
    for node in post_order([array], operands):
        if _is_random_mask(node):
            new[node] = build.inherit(_unpacked(_packed(Term(node)), node.shape.dims[-1]).node, node)
        elif operands(node):
            new[node] = relinked(node, new)
    return new.get(array, array)


def _is_random_mask(node: Instruction) -> bool:
    """Generators mix their bits by exclusive or, which masks of positions have no use for."""
    if node.op is not Op.COMPARE or node.shape.rank < 2 or node.shape.dims[-1] < WORD_BITS:
        return False
    recipe = post_order([node], lambda x: x.operands if x.op.kind is Kind.ELEMENTWISE else ())
    return any(x.op is Op.XOR and x.shape.dtype.is_integer for x in recipe)


def _packed(mask: Term) -> Term:
    *outer, length = mask.dims
    words, axis = ceil_div(length, WORD_BITS), len(outer)
    bits = mask.pad(axis, 0, words * WORD_BITS - length).reshape((*outer, words, WORD_BITS)).to(DType.U32)
    return (bits << Term.iota(bits.dims, axis + 1, DType.U32)).reduce(Op.OR, 0, [axis + 1])


def _unpacked(words: Term, length: int) -> Term:
    *outer, count = words.dims
    spread = words.repeat(words.rank, WORD_BITS)
    bits = spread >> Term.iota(spread.dims, words.rank, DType.U32)
    return (bits & 1).equals(1).reshape((*outer, count * WORD_BITS)).slice(len(outer), 0, length)
