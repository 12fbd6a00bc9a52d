"""Writes the fusion for some sinks: a private copy of the scores, in f32 and in the planner's spelling."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from hlocc.hardware.atoms import SQUARE
from hlocc.index.digits import ceil_div
from hlocc.ir import build
from hlocc.ir.attrs import Dot, Fusion
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Instruction, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import SEED, SOFTMAX, constant_array, marked, scalar_constant
from hlocc.options import Options
from hlocc.passes.attention.axes import Labelled, LabelledDot, Mismatch, Order, among, grouped, size_of, without
from hlocc.passes.attention.scores import VIEWS, Scores, Sink
from hlocc.support.frozen import frozen
from hlocc.target import Target
from hlocc.tiling.cost import SCHEDULERS
from hlocc.tiling.plan import plan_alike
from hlocc.tiling.schedule import Refusal

SCORING = Dot((0,), (2,), (0,), (2,))  # [batch, row, depth] by [batch, column, depth]
MIXING = Dot((0,), (2,), (0,), (1,))  # [batch, row, column] by [batch, column, width]
MOST_ROWS = 128  # Of a block.

LONGEST_MASK = 48  # Instructions that are copied into each kernel. Random numbers take more.
SHORTEST_PART = 256  # Of the columns, when they are split.


@frozen
class Roles:
    batch: Order
    rows: Order
    columns: Order
    parts: Order = ()  # Split from the columns. They come last in the batch.

    @staticmethod
    def of(scores: Scores, sinks: Sequence[Sink]) -> "Roles":
        """Rows are the axes along which no dot's streamed matrix varies."""
        columns = among(scores.order, sinks[0].columns)
        if not among(columns, scores.maximum.columns):
            # These are queries, perhaps of several heads. Positions lead, so that a causal mask still bounds the loop.
            columns = tuple(sorted(columns, key=lambda axis: -axis.size))
        rows = without(scores.order, columns)
        for node in scores.behind(sink.term for sink in sinks):
            if dot := scores.dots.get(node):
                rows = among(rows, dot.free(1 - streamed_side(dot, columns)))
        for sink in sinks:
            rows = among(rows, sink.product.free(sink.side)) if sink.product else rows
        if rows and (longest := max(rows, key=lambda axis: axis.size)).size >= MOST_ROWS:
            rows = (longest,)
        return Roles(without(scores.order, rows + columns), rows, columns)

    def split(self, target: Target) -> "Roles":
        """With the columns in equal parts, if there would be too few warps for all the tensor cores otherwise."""
        warps, length = size_of(self.batch) * ceil_div(size_of(self.rows), SQUARE), size_of(self.columns)
        most = min(SCHEDULERS * target.multiprocessors // warps, length // SHORTEST_PART)
        count = max((n for n in range(1, most + 1) if self.columns[0].size % n == 0), default=1)
        parts, columns = grouped(self.columns, (count, length // count))
        return Roles(self.batch + parts, self.rows, columns, parts)


def streamed_side(dot: LabelledDot, columns: Order) -> int:
    for side in (1, 0):
        if columns and set(columns) <= set(dot.free(side)):
            return side
    raise Mismatch


class KernelWriter:
    def __init__(self, scores: Scores, roles: Roles, namesake: Instruction) -> None:
        self.scores, self.roles, self._namesake = scores, roles, namesake
        self.values: dict[Instruction, Instruction] = {}  # The copy of each array of scores.
        self._inputs: set[Instruction] = set()
        self._matrices: dict[Hashable, Instruction] = {}

    def side(self, array: Labelled) -> Instruction:
        """An array that is not made of scores, at each of them."""
        roles, dtype = self.roles, _working_type(array.node)
        if (value := scalar_constant(array.node)) is not None:
            array = Labelled(build.constant(value, dtype), ())
        self._admit(array.node, with_positions=True)
        return build.convert(array.arranged(roles.batch, roles.rows, roles.columns), dtype)

    def _matrix(self, array: Labelled, features: Order, *, streamed: bool) -> Instruction:
        """Dots that stream the same matrix get the same instruction, and so share its tile."""
        key = array.node, without(array.order, features), tuple(map(array.order.index, features)), streamed
        if key not in self._matrices:
            self._admit(array.node, with_positions=False)
            positions = self.roles.columns if streamed else self.roles.rows
            self._matrices[key] = array.arranged(self.roles.batch, positions, features)
        return self._matrices[key]

    def _admit(self, node: Instruction, *, with_positions: bool) -> None:
        """Decide where the kernel's inputs begin. It takes in views, and masks that it can work out from positions."""
        kinds = (Kind.REINDEX, Kind.ELEMENTWISE) if with_positions else ()
        positional: set[Instruction] = set()
        for x in post_order([node], lambda x: x.operands if x.op.kind in kinds else ()):
            if x.op is Op.IOTA or (x.op.kind in kinds and x.any_operand(positional.__contains__)):
                positional.add(x)

        def is_inside(x: Instruction) -> bool:
            is_free = x.op.kind is Kind.REINDEX or scalar_constant(x) is not None
            return is_free or (x in positional and len(positional) <= LONGEST_MASK)

        reached = post_order([node], lambda x: x.operands if is_inside(x) else ())
        self._inputs.update(x for x in reached if not is_inside(x))

    def copy(self, term: Instruction, sides: Mapping[Instruction, tuple[Op, Labelled]]) -> Instruction:
        """For some arrays, `sides` gives another operation and another second operand."""
        scores, values = self.scores, self.values
        for node in scores.behind([term]):
            if node in values:
                continue
            if dot := scores.dots.get(node):
                side = streamed_side(dot, self.roles.parts + self.roles.columns)
                left = self._matrix(dot.operand(1 - side), dot.contracted, streamed=False)
                right = self._matrix(dot.operand(side), dot.contracted, streamed=True)
                values[node] = _dot(node, left, right, SCORING)
            elif node.op in VIEWS:
                values[node] = values[node.operands[0]]
            elif node.op is Op.CONVERT:
                values[node] = build.convert(values[node.operands[0]], _working_type(node))
            else:
                op, others = (sides[node][0], [sides[node][1]]) if node in sides else (node.op, scores.sides(node))
                operands = [values[x] if x in scores.arrays else self.side(others.pop(0)) for x in node.operands]
                values[node] = build.elementwise(op, *operands, attrs=node.attrs)
                if op is Op.EXP:
                    values[node] = marked(values[node], SOFTMAX)
            build.inherit(values[node], node)
        return values[term]

    def fold(self, sink: Sink, term: Instruction) -> Instruction:
        if not sink.product:
            return build.inherit(build.reduce_sum(term, [2]), sink.node)
        matrix = self._matrix(sink.product.operand(1 - sink.side), sink.width, streamed=True)
        return build.inherit(_dot(sink.node, build.convert(term, matrix.shape.dtype), matrix, MIXING), sink.node)

    def finish(self, totals: Sequence[Instruction], options: Options) -> list[Instruction]:
        """The totals as the results of a fusion. Raises Mismatch if it cannot be a kernel."""
        nodes = post_order(totals, lambda node: () if node in self._inputs else node.operands)
        operands = [node for node in nodes if node in self._inputs]
        inner = {node: build.parameter(i, node.shape, f"{node.name}.in") for i, node in enumerate(operands)}
        parameters = list(inner.values())
        inner = {node: _within_known_range(parameter, node) for node, parameter in inner.items()}
        for node in nodes:
            if node not in inner:
                inner[node] = node.replace(operands=tuple(inner[operand] for operand in node.operands), after=())
        body = Computation.of("attention", parameters, build.one_or_tuple([inner[total] for total in totals]))
        fusion = build.inherit(build.fusion(operands, body, Fusion("kInput")), self._namesake)
        try:
            schedule = plan_alike(fusion, options).schedule
        except Refusal:
            raise Mismatch from None
        if not all(part.tiling and part.tiling.problem.span for part in schedule.parts):
            raise Mismatch
        return build.elements(marked(fusion, SEED))


def _within_known_range(parameter: Instruction, operand: Instruction) -> Instruction:
    """The clamp changes nothing, but tells the mask analysis that a table, such as ALiBi's slopes, masks nothing."""
    table, dtype = constant_array(operand), operand.shape.dtype
    if table is None or not dtype.is_float or operand.shape.rank != 1 or not np.isfinite(table).all():
        return parameter
    lowest, highest = build.constant(table.min(), dtype), build.constant(table.max(), dtype)
    return build.elementwise(Op.CLAMP, lowest, parameter, highest)


def _working_type(node: Instruction) -> DType:
    return DType.F32 if node.shape.dtype.is_float else node.shape.dtype


def _dot(original: Instruction, left: Instruction, right: Instruction, numbers: Dot) -> Instruction:
    record = original.attrs_as(Dot)
    numbers = replace(numbers, operand_precision=record.operand_precision, algorithm=record.algorithm)
    return build.dot(left, right, numbers, DType.F32)
