"""Sink logits: a few columns that are joined to the scores to take some of a softmax's weight, and are then cut off.

Everything on the joined array is done on its two parts instead, and the scores get a maximum of their own:

    exp(scores - whole maximum) = exp(scores - own maximum) * exp(own maximum - whole maximum)
"""

from collections.abc import Collection

import ml_dtypes

from hlocc.ir import build
from hlocc.ir.attrs import Comparison, Dims, PadDim, Padding, Slice
from hlocc.ir.graph import Computation, Instruction, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import constant_of, reducer_op
from hlocc.ir.term import Term
from hlocc.passes.attention.axes import Labelled, TooCoarse, fresh, without
from hlocc.passes.attention.scores import is_maximum


def split_off_extra_logits(
    computation: Computation, derived: Collection[Instruction]
) -> dict[Instruction, Instruction]:
    """Replacements for the reductions and slices of each such array. They stand for themselves in one another."""
    replacements: dict[Instruction, Instruction] = {}
    for maximum in filter(is_maximum, computation.instructions):
        joined = maximum.operands[0]
        while joined.op is Op.CONVERT:
            joined = joined.operands[0]
        if joined.op is Op.CONCATENATE and joined.attrs == maximum.attrs and len(joined.operands) == 2:
            main = [i for i, operand in enumerate(joined.operands) if operand in derived]
            if len(main) == 1:
                replacements |= _Splitter(joined, maximum, main[0]).replacements(computation)
    return replacements


class _Splitter:
    def __init__(self, joined: Instruction, maximum: Instruction, main: int) -> None:
        self.joined, self.maximum, self.main = joined, maximum, main
        (self.axis,) = joined.attrs_as(Dims).dimensions
        first = joined.operands[0].shape.dims[self.axis]
        self.ranges = range(first), range(first, joined.shape.dims[self.axis])
        self.parts: dict[Instruction, list[Instruction]] = {}

        # It starts out finite, so that a row in which only the sink is unmasked has weights of 0.
        lowest = float(ml_dtypes.finfo(maximum.shape.dtype.numpy).min)
        self.own_maximum = Term(self._split(maximum.operands[0])[main]).reduce(Op.MAXIMUM, lowest, [self.axis])

    def replacements(self, computation: Computation) -> dict[Instruction, Instruction]:
        wide = post_order([self.joined], lambda x: [y for y in computation.users[x] if y.op.kind is Kind.ELEMENTWISE])
        ends = {user: None for node in wide for user in computation.users[node]}
        return {node: build.inherit(new, node) for node in ends if (new := self._from_parts(node))}

    def _from_parts(self, node: Instruction) -> Instruction | None:
        if isinstance(node.attrs, Slice) and (taken := node.attrs.slice[self.axis]) in self.ranges:
            part = self._split(node.operands[0])[self.ranges.index(taken)]
            return build.slice(part, (range(len(x)) if d == self.axis else x for d, x in enumerate(node.attrs.slice)))
        if node.op is not Op.REDUCE or self.axis not in (folded := node.attrs_as(Dims).dimensions):
            return None
        op = reducer_op(node.calls[0])
        if op is None or not (node is self.maximum or (op is Op.ADD and constant_of(node.operands[1]) == 0)):
            return None
        totals = [build.reduce(x, node.operands[1], folded, node.calls[0]) for x in self._split(node.operands[0])]
        if node is self.maximum:
            totals[self.main] = self.own_maximum.node
        return build.elementwise(op, *totals)

    def _split(self, array: Instruction) -> list[Instruction]:
        for node in post_order([array], lambda x: x.operands if x.op.kind is Kind.ELEMENTWISE else ()):
            if node not in self.parts:
                self.parts[node] = [build.inherit(self._part(node, i), node) for i in (0, 1)]
        return self.parts[array]

    def _part(self, node: Instruction, i: int) -> Instruction:
        taken, axis = self.ranges[i], self.axis
        dims = [len(taken) if d == axis else size for d, size in enumerate(node.shape.dims)]
        if node is self.joined:
            return node.operands[i]
        if node.op.kind is Kind.ELEMENTWISE:
            rebased = self._rebased(node) if i == self.main else None
            operands = (self.parts[operand][i] for operand in node.operands)
            return rebased.node if rebased else build.make(node.op, operands, node.attrs, like=node.shape)
        if node.op is Op.BROADCAST and axis not in (kept := node.attrs_as(Dims).dimensions):
            return build.broadcast(node.operands[0], dims, kept)
        for padded, inner in enumerate(self.ranges):  # The gradient of a slice.
            around = PadDim(inner.start, node.shape.dims[axis] - inner.stop)
            if node.attrs == Padding(tuple(around if d == axis else PadDim() for d in range(len(dims)))):
                return node.operands[0] if i == padded else build.broadcast(node.operands[1], dims)
        return build.slice_along(node, axis, taken.start, taken.stop)

    def _rebased(self, node: Instruction) -> Term | None:
        """The exponential of the scores, or the test for their being the maximum, in terms of their own."""
        is_exp = node.op is Op.EXP and node.operands[0].op is Op.SUBTRACT
        if not (is_exp or node.attrs == Comparison("EQ")):
            return None
        logits, shift = node.operands[0].operands if is_exp else node.operands
        if logits is not self.maximum.operands[0] or not self._is_spread_maximum(shift):
            return None
        scores, own, whole = Term(self.parts[logits][self.main]), self.own_maximum, Term(self.maximum)

        def spread(x: Term) -> Term:
            return x.repeat(self.axis, len(self.ranges[self.main]))

        if is_exp:
            return (scores - spread(own)).apply(Op.EXP) * spread((own - whole).apply(Op.EXP))
        return scores.equals(spread(own)) & spread(own.equals(whole))

    def _is_spread_maximum(self, node: Instruction) -> bool:
        array = Labelled(node, fresh(*node.shape.dims))
        try:
            return array.source() == Labelled(self.maximum, without(array.order, array.groups[self.axis]))
        except TooCoarse:
            return False
