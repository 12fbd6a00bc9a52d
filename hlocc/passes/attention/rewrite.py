"""What takes the place of each sink: the softmax in one kernel, and the rest in kernels that recompute the scores."""

import math

import numpy as np

from hlocc.ir import build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import SOFTMAX, constant_of, marked
from hlocc.ir.term import Term
from hlocc.options import Options
from hlocc.passes.attention.axes import Labelled, LabelledDot, Order, among, joined, size_of, without
from hlocc.passes.attention.kernels import KernelWriter, Roles
from hlocc.passes.attention.scores import Proportion, Scores, Sink, unconverted
from hlocc.support.frozen import frozen

LOWEST = float(np.finfo(np.float32).min)
MOST_PRODUCTS = 2  # In one kernel,
MOST_WIDTH = 256  # and their columns together.


@frozen
class _Rows:
    groups: tuple[Order, Order]
    total: Term  # Of each one's exponentials.
    start: float  # Of the maximum, as written.

    def unless_empty(self, value: Term, otherwise: float) -> Term:
        """As written, a row of -inf has -inf for its maximum and NaN for its exponentials."""
        is_empty = self.total.equals(0).broadcast(value.dims, (0, 1))
        return value.where(~is_empty, otherwise) if self.start == -math.inf else value


class Rewriter:
    """Its new instructions use old ones, of which the sinks stand for their replacements."""

    def __init__(self, scores: Scores, options: Options) -> None:
        self.scores, self.options = scores, options
        self.replacements: dict[Instruction, Instruction] = {}
        self._sides: dict[Instruction, tuple[Op, Labelled]] = {}

    def rewrite(self) -> dict[Instruction, Instruction]:
        scores = self.scores
        others = [sink for sink in scores.sinks if sink is not scores.maximum]
        online: dict[Sink, Proportion] = {}
        for sink in others:
            if (proportion := scores.proportion(sink)) and _fit([*online, sink]):
                online[sink] = proportion
        self._softmax(online)
        kernels: list[list[Sink]] = []
        for sink in others:
            if sink not in online and not self._through_output(sink):
                if kernel := next((kernel for kernel in kernels if self._can_join(kernel, sink)), None):
                    kernel.append(sink)
                else:
                    kernels.append([sink])
        for kernel in kernels:
            self._recompute(kernel)
        return self.replacements

    def _replace(self, sink: Sink, value: Instruction, order: Order) -> None:
        value = Labelled(build.convert(value, sink.node.shape.dtype), order).arranged(*sink.result.groups)
        self.replacements[sink.node] = build.inherit(value, sink.node)

    def _softmax(self, online: dict[Sink, Proportion]) -> None:
        """The maximum starts out finite, so that a row that is masked so far has weights of 0."""
        scores, sink = self.scores, self.scores.maximum
        roles = Roles.of(scores, [sink, *online]).split(self.options.target)
        writer = KernelWriter(scores, roles, sink.node)
        logits = Term(writer.copy(sink.term, {}))
        start = constant_of(sink.node.operands[1]) or 0
        top = _maximum(logits, 2, max(start, LOWEST))
        exps = Term(marked((logits - top.repeat(2, logits.dims[2])).apply(Op.EXP).node, SOFTMAX))
        total = build.inherit(exps.sum([2]).node, scores.exp)
        # Left to the fusion pass, the usual division might go to a reader, and the result be written in f32.
        finished = [x for x in online if x.product and not roles.parts and self._only_normalises(online[x])]
        folds = {}
        for other, proportion in online.items():
            term = exps
            for op, factor in reversed(proportion.inner):
                term = term.apply(op, Term(writer.side(factor)))
            fold = Term(writer.fold(other, term.node) if other.product or proportion.inner else total)
            if other in finished:
                fold = (fold / Term(total).repeat(2, fold.dims[2])).to(other.node.shape.dtype)
            folds[other] = build.inherit(fold.node, other.node)
        totals = list(dict.fromkeys([top.node, total, *folds.values()]))
        results = dict(zip(totals, _joined_parts(list(map(Term, writer.finish(totals, self.options))), roles)))

        rows = _Rows((without(roles.batch, roles.parts), roles.rows), results[total], start)
        maximum = Labelled(rows.unless_empty(results[top.node], -math.inf).node, joined(rows.groups))
        self._replace(sink, maximum.node, maximum.order)
        for other, proportion in online.items():
            value, groups = results[folds[other]], (*rows.groups, other.width) if other.product else rows.groups
            value = value if other in finished else self._with_outer_factors(value, groups, proportion, rows)
            self._replace(other, value.node, joined(groups))
        self._hand_on(maximum, rows.unless_empty(rows.total, math.nan))

    def _only_normalises(self, proportion: Proportion) -> bool:
        return [(op, self.scores.is_denominator(x)) for op, x in proportion.outer] == [(Op.DIVIDE, True)]

    def _with_outer_factors(self, value: Term, groups: tuple[Order, ...], proportion: Proportion, rows: _Rows) -> Term:
        if not self._only_normalises(proportion):
            value = rows.unless_empty(value, math.nan)
        for op, factor in reversed(proportion.outer):
            if op is Op.SELECT:
                value = rows.unless_empty(value, 0)
            else:
                value = value.apply(op, Term(factor.arranged(*groups)).to(DType.F32))
        return value

    def _hand_on(self, maximum: Labelled, total: Term) -> None:
        """Later kernels get the maximum before it is rounded, and multiply by the reciprocal of the sum."""
        scores = self.scores
        self._sides[scores.shifted] = Op.SUBTRACT, maximum
        reciprocal = Labelled(build.inherit((1 / total).node, scores.exp), maximum.order)
        for node in scores.arrays:
            divisors = scores.sides(node) if node.op is Op.DIVIDE and node.operands[0] in scores.arrays else []
            if any(map(scores.is_denominator, divisors)):
                self._sides[node] = Op.MULTIPLY, reciprocal

    def _can_join(self, kernel: list[Sink], sink: Sink) -> bool:
        needs = [side.node for node in self.scores.behind([sink.term]) for side in self.scores.sides(node)]
        needs += [sink.node.operands[1 - sink.side]]
        is_alike = set(sink.columns) == set(kernel[0].columns)
        return is_alike and _fit([*kernel, sink]) and not self.scores.depends(needs, kernel)

    def _recompute(self, sinks: list[Sink]) -> None:
        roles = Roles.of(self.scores, sinks)
        writer = KernelWriter(self.scores, roles, sinks[0].node)
        totals = [writer.fold(sink, writer.copy(sink.term, self._sides)) for sink in sinks]
        for sink, result in zip(sinks, writer.finish(totals, self.options)):
            self._replace(sink, result, roles.batch + roles.rows + sink.width)

    def _through_output(self, sink: Sink) -> bool:
        """Replace the sum of `P * dot(dO, V)` over the keys by that of `dO * dot(P, V)` over the features, if it is."""
        scores, term = self.scores, unconverted(sink.term)
        negated = term.op is Op.NEGATE
        term = unconverted(term.operands[0]) if negated else term
        if sink.product or term.op is not Op.MULTIPLY:
            return False
        factors = [unconverted(operand) for operand in term.operands]
        for weights, dot in (factors, factors[::-1]):
            for output in scores.sinks:
                is_alike = unconverted(output.term) is weights and set(output.columns) == set(sink.columns)
                if is_alike and dot in scores.dots and (gradient := _cotangent(scores.dots[dot], output)):
                    kept = self._as_stored(output.result)
                    axes = [(axis,) for axis in kept.order]
                    a, b = (Term(x.arranged(*axes)).to(DType.F32) for x in (gradient, kept))
                    total = (a * b).sum(kept.order.index(axis) for axis in output.width)
                    self._replace(sink, (-total if negated else total).node, without(kept.order, output.width))
                    return True
        return False

    def _as_stored(self, array: Labelled) -> Labelled:
        """After the transposes that it goes through anyway, so that the kernel writes it only once."""
        users = self.scores.computation.users
        while len(users[array.node]) == 1 and users[array.node][0].op is Op.TRANSPOSE:
            array = array.user(users[array.node][0])
        return array


def _fit(sinks: list[Sink]) -> bool:
    widths = [size_of(sink.width) for sink in sinks if sink.product]
    return len(widths) <= 1 or (len(widths) <= MOST_PRODUCTS and max(widths) * len(widths) <= MOST_WIDTH)


def _maximum(x: Term, axis: int, start: float) -> Term:
    return Term(build.reduce(x.node, build.constant(start, x.dtype), [axis], build.reducer(Op.MAXIMUM, x.dtype)))


def _joined_parts(totals: list[Term], roles: Roles) -> list[Term]:
    """The totals of whole rows from those of their parts. The first is the maximum."""
    if not roles.parts:
        return totals
    count = size_of(roles.parts)
    tops, *others = (total.reshape((total.dims[0] // count, count, *total.dims[1:])) for total in totals)
    top = _maximum(tops, 1, LOWEST)
    shares = (tops - top.repeat(1, count)).apply(Op.EXP)
    return [top, *((other * shares.broadcast(other.dims, (0, 1, 2))).sum([1]) for other in others)]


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
