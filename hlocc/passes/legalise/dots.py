"""Block-scaled dots as ordinary ones."""

from hlocc.ir import attrs, build
from hlocc.ir.dtypes import DType, holds
from hlocc.ir.graph import Instruction
from hlocc.ir.term import Term
from hlocc.passes.legalise.types import working_type


def scaled_dot(node: Instruction) -> Instruction:
    operands, scales = node.operands[:2], node.operands[2:]
    powers_of_two = all(scale.shape.dtype is DType.F8E8M0FNU for scale in scales)
    exact_in_bf16 = powers_of_two and all(holds(DType.BF16, x.shape.dtype) for x in operands)
    dtype = DType.BF16 if exact_in_bf16 else working_type(*(x.shape.dtype for x in node.operands))
    lhs, rhs = (Term(x).to(dtype) * _over_blocks(Term(s).to(dtype), x.shape.dims) for x, s in zip(operands, scales))
    return build.dot(lhs.node, rhs.node, node.attrs_as(attrs.Dot), node.shape.dtype)


def _over_blocks(scale: Term, dims: attrs.Ints) -> Term:
    if not scale.dims:
        return scale
    blocked = [size for count, whole in zip(scale.dims, dims) for size in (count, whole // max(count, 1))]
    return scale.broadcast(blocked, range(0, len(blocked), 2)).reshape(dims)
