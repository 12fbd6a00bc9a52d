"""The backward pass's sums along each row, taken from the forward pass's results instead of from the scores.

The sum of `P * dot(dO, V)` over the keys is that of `dO * dot(P, V)` over the features.
"""

from collections import Counter
from functools import reduce
from operator import add

from hlocc.ir.dtypes import DType
from hlocc.ir.ops import Op
from hlocc.ir.term import Term
from hlocc.passes.attention.axes import Labelled, LabelledDot, among, joined, without
from hlocc.passes.attention.scores import Factor, Scores, Sink
from hlocc.passes.attention.terms import Monomial, multiplied_out

Sum = tuple[Labelled, list[Factor]]  # A number for each row, and what it is still to be multiplied by.


def row_sum(scores: Scores, sink: Sink, total: Labelled) -> Labelled | None:
    """The sink's value in f32, if it needs no scores. `total` is the sum of each row's exponentials."""
    if sink.product or set(sink.columns) != set(scores.maximum.columns):
        return None
    monomials = multiplied_out(scores, sink.term)
    sums: list[Sum] = []
    for monomial in monomials:
        found = (total, [*monomial.factors]) if monomial.arrays == (scores.exp,) else _by_output(scores, sink, monomial)
        if not found or any(among(array.order, sink.columns) for _, array in found[1]):
            return None
        sums.append(found)

    order = next((array.order for array, _ in sums if array is not total), total.order)
    axes, values = [(axis,) for axis in order], []
    for monomial, (array, factors) in zip(monomials, sums):
        value = Term(array.arranged(*axes))
        for op, factor in factors:
            other = Term(factor.arranged(*axes))
            value = value.where(other, 0) if op is Op.SELECT else value.apply(op, other.to(DType.F32))
        values.append(-value if monomial.is_negated else value)
    return Labelled(reduce(add, values).node, order)


def _by_output(scores: Scores, sink: Sink, monomial: Monomial) -> Sum | None:
    dots = [scores.dots[node] for node in monomial.arrays if node in scores.dots]
    if len(dots) != 1 or set(monomial.arrays) != {scores.exp, dots[0].node}:
        return None
    for output in scores.sinks:
        gradient = _cotangent(dots[0], output) if set(output.columns) == set(sink.columns) else None
        if not gradient or scores.depends([output.node], [sink]):
            continue
        weights, *others = multiplied_out(scores, output.term)
        if others or weights.arrays != (scores.exp,) or weights.is_negated:
            continue
        lacking = list((Counter(monomial.factors) - Counter(weights.factors)).elements())
        surplus = list((Counter(weights.factors) - Counter(monomial.factors)).elements())
        if all(op is Op.DIVIDE and scores.is_denominator(array) for op, array in surplus):
            kept = _as_stored(scores, output.result)
            axes = [(axis,) for axis in kept.order]
            a, b = (Term(x.arranged(*axes)).to(DType.F32) for x in (gradient, kept))
            value = (a * b).sum(kept.order.index(axis) for axis in output.width)
            undoing = [(Op.MULTIPLY, array) for _, array in surplus]
            return Labelled(value.node, without(kept.order, output.width)), lacking + undoing
    return None


def _as_stored(scores: Scores, array: Labelled) -> Labelled:
    """After the transposes that it goes through anyway, so that the kernel writes it only once."""
    users = scores.computation.users
    while len(users[array.node]) == 1 and users[array.node][0].op is Op.TRANSPOSE:
        array = array.user(users[array.node][0])
    return array


def _cotangent(dot: LabelledDot, output: Sink) -> Labelled | None:
    """The dot's other operand, with the output's axes, if one is the output's matrix and its features are folded."""
    if not output.product:
        return None
    matrix = output.product.groups[1 - output.side]
    for side in (0, 1):
        if dot.node.operands[side] is output.node.operands[1 - output.side]:
            own = joined(dot.groups[side])
            if [axis.size for axis in own] != [axis.size for axis in joined(matrix)]:
                continue
            renamed = dict(zip(own, joined(matrix)))
            changed = {axis for axis in own if renamed[axis] is not axis}
            other = dot.operand(1 - side)
            if changed == set(dot.contracted) and not among(other.order, output.columns):
                return Labelled(other.node, tuple(renamed.get(axis, axis) for axis in other.order))
    return None
