"""`einsum` writes some multiplications as dots that sum nothing, such as that of the weights by a mask of heads.

As a multiplication one can give -0 where the dot gives 0, so it is kept only if attention is then fused.
"""

from collections.abc import Collection

from hlocc.index.folds import fold_size
from hlocc.ir import build
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Op
from hlocc.ir.term import Term
from hlocc.passes.dots import sides


def as_multiplications(computation: Computation, derived: Collection[Instruction]) -> dict[Instruction, Instruction]:
    found = {}
    for node in computation.instructions:
        if node.op is not Op.DOT or fold_size(node) > 1 or not node.any_operand(derived.__contains__):
            continue
        if node.shape.dtype.is_float and all(x.shape.dtype is node.shape.dtype for x in node.operands):
            found[node] = build.inherit(_multiplication(node), node)
    return found


def _multiplication(dot: Instruction) -> Instruction:
    factors, first = [], len(sides(dot)[0].batch)
    for side in sides(dot):
        x = Term(side.operand).transpose((*side.batch, *side.free, *side.contracting))
        places = (*range(len(side.batch)), *range(first, first + len(side.free)))
        factors.append(x.reshape(x.dims[: len(places)]).broadcast(dot.shape.dims, places))
        first += len(side.free)
    return (factors[0] * factors[1]).node
