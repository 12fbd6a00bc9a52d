"""Finds the arrays of scores around a softmax, forward and backward, and the folds in which they end."""

import math
from collections.abc import Collection, Iterable

from hlocc.ir.attrs import Comparison, Dims
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Instruction, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import constant_of, reducer_op
from hlocc.passes.attention.axes import Labelled, LabelledDot, Mismatch, Order, among, joined, size_of, without
from hlocc.support.frozen import frozen

FLOATS = (DType.BF16, DType.F16, DType.F32)
VIEWS = (Op.RESHAPE, Op.TRANSPOSE)
MOST_SCORE_ARRAYS = 200
NEEDS_ITS_TYPE = (Op.BITCAST_CONVERT, Op.REDUCE_PRECISION, Op.STOCHASTIC_CONVERT)
DEEPEST_RECOMPUTED = 256  # Of a dot whose scores are written anyway.

Factor = tuple[Op, Labelled]  # A multiplication, a division, or a select that gives zero where the array is not set.


@frozen(eq=False)
class Sink:
    """A fold of scores: a dot with a matrix, a sum or the softmax's maximum."""

    result: Labelled
    term: Instruction
    columns: Order  # The axes that a kernel folds. A sum may fold others too, afterwards.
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

    inner: tuple[Factor, ...]  # Those that vary along the columns.
    outer: tuple[Factor, ...]  # Those that can wait until the columns are folded, and masks.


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
    """All arrays that are joined to a softmax's logits element for element."""

    def __init__(
        self, computation: Computation, derived: Collection[Instruction], maximum: Instruction, order: Order
    ) -> None:
        self.computation, self.order = computation, order
        self.arrays = self._flood(Labelled(maximum.operands[0], order), derived)
        self.dots = {node: LabelledDot.of_result(array) for node, array in self.arrays.items() if node.op is Op.DOT}
        self.maximum = self._maximum(maximum)

        self.sinks: list[Sink] = []
        self.kept = {node: None for node in self.arrays if node is computation.root}  # Those that must be written.
        ends = {user: None for node in self.arrays for user in computation.users[node] if not self._passes_on(user)}
        for node in sorted(ends, key=computation.position.__getitem__):
            if sink := self.maximum if node is maximum else self._sink(node):
                self.sinks.append(sink)
            else:
                self.kept |= {operand: None for operand in node.operands if operand in self.arrays}
        if not any(sink.product for sink in self.sinks):
            raise Mismatch("no product takes its weights alone")
        if self.kept and any(size_of(dot.contracted) > DEEPEST_RECOMPUTED for dot in self.dots.values()):
            raise Mismatch("its scores are needed in memory, and would take long to compute again")

        shifts = [node for node in self.arrays if any(unconverted(x.node) is maximum for x in self.sides(node))]
        self.ties = [node for node in shifts if self._is_tie(node)]  # They give the maximum its gradient.
        is_gradient = not set(self.dots) <= set(self.behind([self.maximum.term]))
        if self.ties and not is_gradient:  # Kernels find ties only roughly, which does for a gradient alone.
            raise Mismatch("it asks which of its scores equal the maximum")
        shifts = [node for node in shifts if node not in self.ties]
        if len(shifts) != 1:
            raise Mismatch("its softmax does not just subtract the maximum itself")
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
                    raise Mismatch(f"'{node.name}' is used with its axes in two orders")
                continue
            arrays[node] = array
            if len(arrays) > MOST_SCORE_ARRAYS:
                raise Mismatch(f"its scores go through over {MOST_SCORE_ARRAYS} instructions")
            is_wide = node.op is not Op.DOT and node.any_operand(_is_wide)
            if is_wide or node.op in NEEDS_ITS_TYPE or node.shape.dtype not in (*FLOATS, DType.PRED):
                raise Mismatch(f"'{node.name}' cannot be computed in f32")
            if node.op is not Op.DOT:
                pending += [array.operand(i) for i, operand in enumerate(node.operands) if operand in derived]
            pending += [array.user(x) for x in self.computation.users[node] if x in derived and x.op is not Op.DOT]
        return arrays

    def _maximum(self, node: Instruction) -> Sink:
        start = constant_of(node.operands[1])
        if start is None or not start < math.inf:
            raise Mismatch("its maximum does not start from a number")
        return self._reduction(node)

    def _reduction(self, node: Instruction) -> Sink:
        term = self.arrays[node.operands[0]]
        columns = joined(term.groups[d] for d in sorted(node.attrs_as(Dims).dimensions))
        return Sink(Labelled(node, without(term.order, columns)), term.node, columns)

    def _sink(self, node: Instruction) -> Sink | None:
        """None if it needs the scores in memory."""
        sides = [side for side, operand in enumerate(node.operands) if operand in self.arrays]
        if node in self.arrays or is_maximum(node):
            raise Mismatch(f"'{node.name}' starts another softmax or more scores from them")
        if len(sides) != 1 or not node.shape.is_array or node.shape.dtype not in FLOATS:
            return None
        if node.op is Op.DOT:
            term = self.arrays[node.operands[sides[0]]]
            product = LabelledDot.of_operand(node, sides[0], term.groups)
            return Sink(product.result, term.node, product.contracted, product, sides[0])
        if node.op is not Op.REDUCE or constant_of(node.operands[1]) != 0 or not _is_sum(node):
            return None
        # A sum over the batch alone, as for the gradient of a bias, has a result for each query and key.
        sink, keys = self._reduction(node), self.maximum.columns
        free = [dot.free(side) for dot in self.dots.values() for side in (0, 1)]
        queries = next((axes for axes in free if not among(axes, keys)), ())
        columns = keys if set(keys) <= set(sink.columns) else among(sink.columns, queries)
        is_whole = columns is keys or (queries and max(queries, key=lambda axis: axis.size) in columns)
        return Sink(sink.result, sink.term, columns) if is_whole else None

    def _is_logits_and_maximum(self, node: Instruction) -> bool:
        is_logits = unconverted(node.operands[0]) is unconverted(self.maximum.term)
        return is_logits and self.is_result_of(self.maximum, self.arrays[node].operand(1))

    def _is_tie(self, node: Instruction) -> bool:
        return node.attrs == Comparison("EQ") and self._is_logits_and_maximum(node)

    def _exp_of(self, shifted: Instruction) -> Instruction:
        exps = [node for node in self.arrays if node.op is Op.EXP and unconverted(node.operands[0]) is shifted]
        if not exps or shifted.op is not Op.SUBTRACT or not self._is_logits_and_maximum(shifted):
            raise Mismatch("its softmax does not just subtract the maximum itself")
        return exps[0]

    def is_zeroing(self, node: Instruction) -> bool:
        """Whether it selects scores or zero, by something that is not made of scores."""
        return node.op is Op.SELECT and node.operands[0] not in self.arrays and constant_of(node.operands[2]) == 0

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
        inner: list[Factor] = []
        outer: list[Factor] = []
        node = unconverted(sink.term)
        while node is not self.exp:
            own = [i for i, operand in enumerate(node.operands) if operand in self.arrays]
            scales = len(own) == 1 and (node.op is Op.MULTIPLY or (node.op is Op.DIVIDE and own == [0]))
            if not scales and not self.is_zeroing(node):
                return None
            array = self.sides(node)[0]
            if scales:
                (inner if among(array.order, sink.columns) else outer).append((node.op, array))
            elif self._masks_again(node):
                outer.append((Op.SELECT, array))
            else:  # A row of NaN still gives zero if none of it is selected.
                inner.append((Op.SELECT, array))
                outer.append((Op.OR, array))
            node = unconverted(node.operands[own[0]])
        if sink.product and sink.term.shape.dtype is DType.F16 and (inner or not all(map(self._normalises, outer))):
            return None  # The weights would be narrowed at another scale than the program's, and f16 has little range.
        early = [factor.node for _, factor in inner] + ([sink.node.operands[1 - sink.side]] if sink.product else [])
        return None if self.depends(early, [self.maximum]) else Proportion(tuple(inner), tuple(outer))

    def _normalises(self, factor: Factor) -> bool:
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
        rows = set(self.maximum.result.order)
        return any(set(x.result.order) == rows and self.is_result_of(x, array) for x in sums)


def _is_wide(node: Instruction) -> bool:
    return node.shape.dtype.is_complex or node.shape.dtype is DType.F64


def _is_sum(node: Instruction) -> bool:
    return reducer_op(node.calls[0]) is Op.ADD
