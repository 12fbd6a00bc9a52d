"""A fold's term multiplied out, so that sums over the scores can be matched whatever the order of their factors."""

from functools import cache
from itertools import product

from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import constant_of
from hlocc.passes.attention.scores import VIEWS, Factor, Scores, unconverted
from hlocc.support.frozen import frozen

MOST_MONOMIALS = 4
MOST_ARRAYS = 2  # In one of them.


@frozen
class Monomial:
    arrays: tuple[Instruction, ...]  # Of scores.
    factors: tuple[Factor, ...] = ()
    is_negated: bool = False

    def __mul__(self, other: "Monomial") -> "Monomial":
        return Monomial(self.arrays + other.arrays, self.factors + other.factors, self.is_negated != other.is_negated)

    def __neg__(self) -> "Monomial":
        return Monomial(self.arrays, self.factors, not self.is_negated)


def multiplied_out(scores: Scores, term: Instruction) -> list[Monomial]:
    """Their sum is the term, but for rounding."""

    def operand(node: Instruction, number: int, op: Op = Op.MULTIPLY) -> list[Monomial]:
        if node.operands[number] in scores.arrays:
            return expanded(unconverted(node.operands[number]))
        return [Monomial((), ((op, scores.arrays[node].operand(number).source()),))]

    @cache
    def expanded(node: Instruction) -> list[Monomial]:
        found: list[Monomial] = []
        if node.op is Op.NEGATE:
            found = [-x for x in operand(node, 0)]
        elif node.op in (Op.ADD, Op.SUBTRACT):
            found = operand(node, 0) + [x if node.op is Op.ADD else -x for x in operand(node, 1)]
        elif node.op is Op.MULTIPLY or (node.op is Op.DIVIDE and node.operands[1] not in scores.arrays):
            found = [a * b for a, b in product(operand(node, 0), operand(node, 1, node.op))]
        elif scores.is_zeroing(node):
            found = [a * b for a, b in product(operand(node, 0, Op.SELECT), operand(node, 1))]
        is_small = len(found) <= MOST_MONOMIALS and all(len(x.arrays) <= MOST_ARRAYS for x in found)
        return found if found and is_small else [Monomial((node,))]

    return expanded(unconverted(term))


def vanishes_with_weights(scores: Scores, term: Instruction) -> bool:
    """Whether it is zero wherever the softmax's exponential is."""
    vanishing = {scores.exp, *scores.ties}
    for node in scores.behind([term]):
        zeros = [x in vanishing or constant_of(x) == 0 for x in node.operands]
        if (
            (node.op in (Op.MULTIPLY, Op.AND) and any(zeros))
            or (node.op in (*VIEWS, Op.CONVERT, Op.NEGATE, Op.ADD, Op.SUBTRACT) and all(zeros))
            or (node.op is Op.DIVIDE and zeros[0])
            or (node.op is Op.SELECT and all(zeros[1:]))
        ):
            vanishing.add(node)
    return term in vanishing
