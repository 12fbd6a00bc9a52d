"""`sum(exp(x - max(x)))` along a product's long rows, spelt so that one pass over them gives both folds."""

import math

import numpy as np

from hlocc.hardware.atoms import WIDEST_TILE
from hlocc.index.folds import fold_size
from hlocc.ir import build
from hlocc.ir.attrs import Dims
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import SOFTMAX, constant_of, marked, reducer_op


def online_logsumexp(computation: Computation, maximum: Instruction) -> dict[Instruction, Instruction]:
    """Replacements for the maximum and the sum, if nothing else needs the logits."""
    logits, start = maximum.operands
    if logits.shape.dtype is not DType.F32 or fold_size(maximum) <= WIDEST_TILE or constant_of(start) != -math.inf:
        return {}
    chain = _to_sum(computation, maximum)
    if not chain:
        return {}
    shifted, exp, total = chain
    folded, spread = maximum.attrs_as(Dims).dimensions, shifted.operands[1]
    kept = tuple(d for d in range(logits.shape.rank) if d not in folded)
    if spread.op is not Op.BROADCAST or spread.attrs_as(Dims).dimensions != kept or total.attrs != maximum.attrs:
        return {}
    is_guarded = _is_zero_unless_finite(spread.operands[0], maximum)
    if not is_guarded and spread.operands[0] is not maximum:
        return {}

    # A running maximum must start from a finite number. Rows without a finite maximum are put right afterwards.
    lowest = build.constant(np.finfo(np.float32).min, DType.F32)
    top = build.inherit(build.reduce([logits], [lowest], folded, maximum.calls[0]), maximum)
    difference = build.elementwise(Op.SUBTRACT, logits, build.broadcast(top, logits.shape.dims, kept))
    weights = marked(build.inherit(build.elementwise(Op.EXP, difference), exp), SOFTMAX)
    running = build.inherit(build.reduce_sum(weights, folded), total)

    def where_equal(x: Instruction, value: float, result: float, otherwise: Instruction) -> Instruction:
        is_equal = build.compare("EQ", x, build.full(value, x.shape))
        return build.select(is_equal, build.full(result, x.shape), otherwise)

    mended = where_equal(top, math.inf, math.inf, running) if is_guarded else where_equal(running, 0, math.nan, running)
    return {maximum: where_equal(running, 0, -math.inf, top), total: mended}


def _to_sum(computation: Computation, maximum: Instruction) -> list[Instruction]:
    """The subtraction, the exponential and the sum, each of which is the only way on from the logits."""
    node, chain = maximum.operands[0], []
    for op in (Op.SUBTRACT, Op.EXP, Op.REDUCE):
        users = [user for user in computation.users[node] if user is not maximum]
        if len(users) != 1 or users[0].op is not op or users[0].operands[0] is not node or node is computation.root:
            return []
        chain.append(node := users[0])
    return chain if reducer_op(node.calls[0]) is Op.ADD and constant_of(node.operands[1]) == 0 else []


def _is_zero_unless_finite(shift: Instruction, maximum: Instruction) -> bool:
    """As `logsumexp` guards its maximum, in JAX and in SciPy."""
    if shift.op is not Op.SELECT:
        return False
    test, chosen, otherwise = shift.operands
    return test.op is Op.IS_FINITE and test.operands[0] is chosen is maximum and constant_of(otherwise) == 0
