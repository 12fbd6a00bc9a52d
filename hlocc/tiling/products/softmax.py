"""Online softmax: sums of `exp(x - max(x))` need not wait for the maximum, if they are rescaled whenever it rises."""

import math
from collections.abc import Collection

from hlocc.index.expr import Index
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import SOFTMAX, constant_of, is_marked, reducer_op
from hlocc.support.frozen import frozen
from hlocc.tiling.region import Region


@frozen
class Softmax:
    maximum: Instruction
    exp: Instruction
    proportional: frozenset[Instruction]  # The sums and products whose terms have the exponential as a factor.

    @property
    def logits(self) -> Instruction:
        return self.maximum.operands[0]


@frozen
class ScoreTile:
    """What the mask analysis is told of a loop over scores that are [batch, row, column]."""

    at: Index
    dims: tuple[int, ...]
    dots: tuple[Instruction, ...]
    weights: Collection[Instruction]  # All that is computed from the dots.
    terms: tuple[Instruction, ...]  # What the loop adds up.
    softmax: Softmax | None


def is_weight(node: Instruction) -> bool:
    return node.op is Op.EXP and is_marked(node, SOFTMAX)


def is_sum(fold: Instruction) -> bool:
    return fold.op.kind is Kind.CONTRACTION or (fold.op is Op.REDUCE and reducer_op(fold.calls[0]) is Op.ADD)


def find_softmax(region: Region) -> Softmax | None:
    for exp in filter(is_weight, region.nodes):
        if exp.operands[0].op is Op.SUBTRACT and exp.operands[0] in region:
            logits, shift = exp.operands[0].operands
            maximum = shift.operands[0] if shift.op is Op.BROADCAST and shift in region else shift
            if maximum in region and _is_finite_maximum(maximum) and maximum.operands[0] is logits:
                return Softmax(maximum, exp, _proportional(region, maximum, exp))
    return None


def _is_finite_maximum(node: Instruction) -> bool:
    """If it started from -inf, a row that has been masked so far would have NaN for its weights."""
    if node.op is not Op.REDUCE or reducer_op(node.calls[0]) is not Op.MAXIMUM:
        return False
    start = constant_of(node.operands[1])
    return start is not None and math.isfinite(start)


def _proportional(region: Region, maximum: Instruction, exp: Instruction) -> frozenset[Instruction]:
    late, scaled, totals = {maximum}, {exp}, set()
    for node in region.nodes:
        needs = [i for i, operand in enumerate(node.operands) if operand in late]
        if needs:
            late.add(node)
        if len(needs) != 1 or node.operands[needs[0]] not in scaled:
            continue
        is_zeroing = node.op is Op.SELECT and needs == [1] and constant_of(node.operands[2]) == 0
        if is_zeroing or node.op in (Op.CONVERT, Op.MULTIPLY) or (node.op is Op.DIVIDE and needs == [0]):
            scaled.add(node)
        elif is_sum(node):
            totals.add(node)
    return frozenset(totals)
