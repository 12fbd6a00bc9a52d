"""Finds the arrays of scores around a softmax, forward and backward, and the folds in which they end."""

import math
from collections.abc import Collection, Iterable

from hlocc.ir.attrs import Dims
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Instruction, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import constant_of, reducer_op
from hlocc.passes.attention.axes import Labelled, LabelledDot, Mismatch, Order, among, joined, without
from hlocc.support.frozen import frozen

FLOATS = (DType.BF16, DType.F16, DType.F32)
VIEWS = (Op.RESHAPE, Op.TRANSPOSE)
MOST_SCORE_ARRAYS = 200
NEEDS_ITS_TYPE = (Op.BITCAST_CONVERT, Op.REDUCE_PRECISION, Op.STOCHASTIC_CONVERT)


@frozen(eq=False)
class Sink:
    """A fold of scores: a dot with a matrix, a sum or the softmax's maximum."""

    result: Labelled
    term: Instruction
    columns: Order  # The axes that it folds.
    product: LabelledDot | None = None
    side: int = 0  # Of the product's operands, that which is the term.

    @property
    def node(self) -> Instruction:
        return self.result.node

    @property
    def width(self) -> Order:
        return self.product.free(1 - self.side) if self.product else ()


@frozen
class Proportion:
    """A term as the softmax's exponential times, or over, other arrays."""

    inner: tuple[tuple[Op, Labelled], ...]  # Those that vary along the columns.
    outer: tuple[tuple[Op, Labelled], ...]  # Those that can wait until the columns are folded, and masks.


def derived_from_dots(computation: Computation) -> set[Instruction]:
    """Dots, and what is computed from them element for element."""
    found: set[Instruction] = set()
    for node in computation.instructions:
        passes_on = node.op.kind is Kind.ELEMENTWISE or node.op in VIEWS
        if node.op is Op.DOT or (passes_on and node.any_operand(found.__contains__)):
            found.add(node)
    return found


def is_maximum(node: Instruction) -> bool:
    return node.op is Op.REDUCE and reducer_op(node.calls[0]) is Op.MAXIMUM and node.shape.dtype in FLOATS


def unconverted(node: Instruction) -> Instruction:
    """The same numbers, but for rounding and order."""
    while node.op in VIEWS or (node.op is Op.CONVERT and node.operands[0].shape.dtype in FLOATS):
        node = node.operands[0]
    return node


class Scores:
    """All arrays that are joined to a softmax's logits element for element. Raises Mismatch if any must be stored."""

    def __init__(
        self, computation: Computation, derived: Collection[Instruction], maximum: Instruction, order: Order
    ) -> None:
        self.computation, self.order = computation, order
        self.arrays = self._flood(Labelled(maximum.operands[0], order), derived)
        folds = {user: None for node in self.arrays for user in computation.users[node] if not self._passes_on(user)}
        self.sinks = [self._sink(node, maximum) for node in sorted(folds, key=computation.position.__getitem__)]
        self.maximum = next(sink for sink in self.sinks if sink.node is maximum)
        self.dots = {node: LabelledDot.of_result(array) for node, array in self.arrays.items() if node.op is Op.DOT}
        shifts = [node for node in self.arrays if any(unconverted(x.node) is maximum for x in self.sides(node))]
        if len(shifts) != 1 or computation.root in self.arrays or not any(sink.product for sink in self.sinks):
            raise Mismatch
        self.shifted, self.exp = shifts[0], self._exp_of(shifts[0])

    def _passes_on(self, user: Instruction) -> bool:
        return user in self.arrays and user.op is not Op.DOT

    def _flood(self, start: Labelled, derived: Collection[Instruction]) -> dict[Instruction, Labelled]:
        arrays: dict[Instruction, Labelled] = {}
        pending = [start]
        for array in pending:
            node = array.node
            if node in arrays:
                if arrays[node] != array:
                    raise Mismatch
                continue
            arrays[node] = array
            if len(arrays) > MOST_SCORE_ARRAYS or node.shape.dtype not in (*FLOATS, DType.PRED):
                raise Mismatch
            if node.op in NEEDS_ITS_TYPE or (node.op is not Op.DOT and node.any_operand(_is_wide)):
                raise Mismatch
            if node.op is not Op.DOT:
                pending += [array.operand(i) for i, operand in enumerate(node.operands) if operand in derived]
            pending += [array.user(x) for x in self.computation.users[node] if x in derived and x.op is not Op.DOT]
        return arrays

    def _sink(self, node: Instruction, maximum: Instruction) -> Sink:
        sides = [side for side, operand in enumerate(node.operands) if operand in self.arrays]
        if len(sides) != 1 or node in self.arrays or node.shape.dtype not in FLOATS:
            raise Mismatch
        term = self.arrays[node.operands[sides[0]]]
        if node.op is Op.DOT:
            product = LabelledDot.of_operand(node, sides[0], term.groups)
            return Sink(product.result, term.node, product.contracted, product, sides[0])
        start = constant_of(node.operands[1]) if node.op is Op.REDUCE else None
        if start is None or not (start < math.inf if node is maximum else start == 0 and _is_sum(node)):
            raise Mismatch
        columns = joined(term.groups[d] for d in sorted(node.attrs_as(Dims).dimensions))
        return Sink(Labelled(node, without(term.order, columns)), term.node, columns)

    def _exp_of(self, shifted: Instruction) -> Instruction:
        if shifted.op is not Op.SUBTRACT or unconverted(shifted.operands[0]) is not unconverted(self.maximum.term):
            raise Mismatch
        exps = [node for node in self.arrays if node.op is Op.EXP and unconverted(node.operands[0]) is shifted]
        if not exps or not self.is_result_of(self.maximum, self.arrays[shifted].operand(1)):
            raise Mismatch
        return exps[0]

    @staticmethod
    def is_result_of(sink: Sink, array: Labelled) -> bool:
        array = array.source()
        while array.node.op is Op.CONVERT and array.node.shape.dtype in FLOATS:
            array = array.operand().source()
        return array == sink.result

    def sides(self, node: Instruction) -> list[Labelled]:
        """What an array is computed from, apart from other arrays of scores."""
        if node.op is Op.DOT:
            return [self.dots[node].operand(side) for side in (0, 1)]
        array = self.arrays[node]
        return [array.operand(i).source() for i, operand in enumerate(node.operands) if operand not in self.arrays]

    def behind(self, terms: Iterable[Instruction]) -> list[Instruction]:
        return post_order(terms, lambda node: [x for x in node.operands if x in self.arrays])

    def depends(self, nodes: Iterable[Instruction], sinks: Iterable[Sink]) -> bool:
        """Whether any of the nodes needs any of the sinks."""
        targets, position = {sink.node for sink in sinks}, self.computation.position
        first = min(map(position.__getitem__, targets))
        return not targets.isdisjoint(post_order(nodes, lambda x: x.operands if position[x] > first else ()))

    def proportion(self, sink: Sink) -> Proportion | None:
        """If the sink can be computed along with the maximum."""
        if set(sink.columns) != set(self.maximum.columns):
            return None
        inner: list[tuple[Op, Labelled]] = []
        outer: list[tuple[Op, Labelled]] = []
        node = unconverted(sink.term)
        while node is not self.exp:
            own = [i for i, operand in enumerate(node.operands) if operand in self.arrays]
            scales = len(own) == 1 and (node.op is Op.MULTIPLY or (node.op is Op.DIVIDE and own == [0]))
            if not scales and not self._masks_again(node):
                return None
            factor = self.sides(node)[0]
            (inner if scales and among(factor.order, sink.columns) else outer).append((node.op, factor))
            node = unconverted(node.operands[own[0]])
        if sink.product and sink.term.shape.dtype is DType.F16 and (inner or not all(map(self._normalises, outer))):
            return None  # The weights would be narrowed at another scale than the program's, and f16 has little range.
        early = [factor.node for _, factor in inner] + ([sink.node.operands[1 - sink.side]] if sink.product else [])
        return None if self.depends(early, [self.maximum]) else Proportion(tuple(inner), tuple(outer))

    def _normalises(self, factor: tuple[Op, Labelled]) -> bool:
        op, array = factor
        return op is Op.SELECT or (op is Op.DIVIDE and self.is_denominator(array))

    def _masks_again(self, node: Instruction) -> bool:
        """Whether it zeroes just the weights whose logits are -inf, and so changes only rows that have no others."""
        logits = unconverted(self.maximum.term)
        for select, fill in ((node, 0), (logits, -math.inf)):
            if select.op is not Op.SELECT or select.operands[0] in self.arrays:
                return False
            if constant_of(select.operands[2]) != fill:
                return False
        biases = [x for array in self.behind(logits.operands[1:2]) if array not in self.dots for x in self.sides(array)]
        is_plain = all(constant_of(bias.node) is not None for bias in biases)
        starts_low = constant_of(self.maximum.node.operands[1]) == -math.inf
        return is_plain and starts_low and self.sides(node)[0] == self.sides(logits)[0]

    def is_denominator(self, array: Labelled) -> bool:
        """Whether it is the sum of each row's exponentials."""
        sums = (sink for sink in self.sinks if not sink.product and unconverted(sink.term) is self.exp)
        return any(set(x.columns) == set(self.maximum.columns) and self.is_result_of(x, array) for x in sums)


def _is_wide(node: Instruction) -> bool:
    return node.shape.dtype.is_complex or node.shape.dtype is DType.F64


def _is_sum(node: Instruction) -> bool:
    return reducer_op(node.calls[0]) is Op.ADD
