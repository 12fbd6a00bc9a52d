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
from hlocc.passes.attention.axes import Labelled, Order, among, joined, size_of, without
from hlocc.passes.attention.dropout import with_packed_masks
from hlocc.passes.attention.kernels import KernelWriter, Roles
from hlocc.passes.attention.row_sums import row_sum
from hlocc.passes.attention.scores import Factor, Proportion, Scores, Sink, unconverted
from hlocc.passes.attention.spans import Spans, find_spans
from hlocc.passes.attention.terms import vanishes_with_weights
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
        self._sides: dict[Instruction, Factor] = {}
        self._spans: Spans | None = None

    def rewrite(self) -> dict[Instruction, Instruction]:
        scores = self.scores
        others = [sink for sink in scores.sinks if sink is not scores.maximum]
        online: dict[Sink, Proportion] = {}
        for sink in others:
            if (proportion := scores.proportion(sink)) and _fit([*online, sink]):
                online[sink] = proportion
        total = self._softmax(online)
        kernels: list[list[Sink]] = []
        for sink in others:
            if sink in online:
                continue
            if value := row_sum(scores, sink, total):
                self._replace(sink, value.node, value.order)
            elif kernel := next((kernel for kernel in kernels if self._can_join(kernel, sink)), None):
                kernel.append(sink)
            else:
                kernels.append([sink])
        for kernel in kernels:
            self._recompute(kernel)
        if scores.kept:
            self._keep()
        return self.replacements

    def _replace(self, sink: Sink, value: Instruction, order: Order) -> None:
        if folded := without(order, sink.result.order):
            value = build.reduce_sum(Labelled(value, order).arranged(sink.result.order, folded), [1])
            order = sink.result.order
        value = Labelled(build.convert(value, sink.node.shape.dtype), order).arranged(*sink.result.groups)
        self.replacements[sink.node] = build.inherit(value, sink.node)

    def _softmax(self, online: dict[Sink, Proportion]) -> Labelled:
        """Gives each row's total. The maximum starts out finite, so that a row masked so far has weights of 0."""
        scores, sink = self.scores, self.scores.maximum
        roles = Roles.of(scores, [sink, *online]).split(self.options.target)
        writer = KernelWriter(scores, roles, sink.node, self.options)
        logits = Term(writer.copy(sink.term, {}))
        self._spans = find_spans(scores, roles, self.options.target)
        if self._spans and not self._spans.is_provable and (inside := self._spans.inside(writer)):
            logits = logits.where(inside, -math.inf)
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
                side = Term(writer.side(factor))
                term = term.where(side, 0) if op is Op.SELECT else term.apply(op, side)
            fold = Term(writer.fold(other, term.node) if other.product or proportion.inner else total)
            if other in finished:
                fold = (fold / Term(total).repeat(2, fold.dims[2])).to(other.node.shape.dtype)
            folds[other] = build.inherit(fold.node, other.node)
        totals = list(dict.fromkeys([top.node, total, *folds.values()]))
        results = dict(zip(totals, _joined_parts(list(map(Term, writer.finish(totals))), roles)))

        rows = _Rows((without(roles.batch, roles.parts), roles.rows), results[total], start)
        maximum = Labelled(rows.unless_empty(results[top.node], -math.inf).node, joined(rows.groups))
        self._replace(sink, maximum.node, maximum.order)
        for other, proportion in online.items():
            value, groups = results[folds[other]], (*rows.groups, other.width) if other.product else rows.groups
            value = value if other in finished else self._with_outer_factors(value, groups, proportion, rows)
            self._replace(other, value.node, joined(groups))
        as_written = rows.unless_empty(rows.total, math.nan)
        self._hand_on(maximum, as_written)
        return Labelled(as_written.node, maximum.order)

    def _only_normalises(self, proportion: Proportion) -> bool:
        return [(op, self.scores.is_denominator(x)) for op, x in proportion.outer] == [(Op.DIVIDE, True)]

    def _with_outer_factors(self, value: Term, groups: tuple[Order, ...], proportion: Proportion, rows: _Rows) -> Term:
        if not self._only_normalises(proportion):
            value = rows.unless_empty(value, math.nan)
        for op, factor in reversed(proportion.outer):
            if op is Op.SELECT:
                value = rows.unless_empty(value, 0)
            elif op is Op.OR:
                columns = among(factor.order, self.scores.maximum.columns)
                kept, flags = without(factor.order, columns), Labelled(with_packed_masks(factor.node), factor.order)
                is_any = Term(flags.arranged(kept, columns)).reduce(Op.OR, False, [1])
                value = value.where(Term(Labelled(is_any.node, kept).arranged(*groups)), 0)
            else:
                value = value.apply(op, Term(factor.arranged(*groups)).to(DType.F32))
        return value

    def _hand_on(self, maximum: Labelled, total: Term) -> None:
        """Later kernels get the maximum before it is rounded, and multiply where the program divides whole rows."""
        scores = self.scores
        self._sides[scores.shifted] = Op.SUBTRACT, maximum
        reciprocal = Labelled(build.inherit((1 / total).node, scores.exp), maximum.order)
        before_maximum = scores.behind([scores.maximum.term])  # Every kernel must round these alike.
        for node in scores.arrays:
            if node.op is not Op.DIVIDE or node.operands[1] in scores.arrays:
                continue
            (divisor,), value = scores.sides(node), constant_of(node.operands[1])
            if scores.is_denominator(divisor):
                self._sides[node] = Op.MULTIPLY, reciprocal
            elif node not in before_maximum and not among(divisor.order, scores.maximum.columns):
                inverse = build.constant(1 / value, DType.F32) if value else (1 / Term(divisor.node).to(DType.F32)).node
                self._sides[node] = Op.MULTIPLY, Labelled(inverse, () if value else divisor.order)

    def _can_join(self, kernel: list[Sink], sink: Sink) -> bool:
        needs = [side.node for node in self.scores.behind([sink.term]) for side in self.scores.sides(node)]
        needs += [sink.node.operands[1 - sink.side]]
        is_alike = set(sink.columns) == set(kernel[0].columns)
        return is_alike and _fit([*kernel, sink]) and not self.scores.depends(needs, kernel)

    def _recompute(self, sinks: list[Sink]) -> None:
        roles = Roles.of(self.scores, sinks)
        writer = KernelWriter(self.scores, roles, sinks[0].node, self.options)
        terms = [Term(writer.copy(sink.term, self._sides)) for sink in sinks]
        may_skip = all(vanishes_with_weights(self.scores, sink.term) for sink in sinks)
        if may_skip and self._spans and (inside := self._spans.inside(writer)):
            terms = [term.where(inside, 0) for term in terms]
        totals = [writer.fold(sink, term.node) for sink, term in zip(sinks, terms)]
        for sink, result in zip(sinks, writer.finish(totals)):
            if self._counts_ties(sink):  # The program divides by this, so it must not depend on how kernels round.
                result = Term(result).apply(Op.MAXIMUM, 1).node
            self._replace(sink, result, roles.batch + roles.rows + sink.width)

    def _counts_ties(self, sink: Sink) -> bool:
        term = unconverted(sink.term)
        is_tie = term.op is Op.CONVERT and unconverted(term.operands[0]) in self.scores.ties
        return is_tie and not sink.product and set(sink.columns) == set(self.scores.maximum.columns)

    def _keep(self) -> None:
        """Scores that must be written are computed once more, by instructions that the fusion pass will join."""
        scores = self.scores
        sinks = [Sink(scores.arrays[node], node, scores.maximum.columns) for node in scores.kept]
        roles = Roles.of(scores, sinks)
        writer = KernelWriter(scores, roles, sinks[0].node, self.options)
        for sink in sinks:
            self._replace(sink, writer.copy(sink.term, self._sides), roles.batch + roles.rows + roles.columns)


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
