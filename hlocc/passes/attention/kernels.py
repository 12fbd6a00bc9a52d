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
from hlocc.ir.term import Term
from hlocc.options import Options
from hlocc.passes.attention.axes import Labelled, LabelledDot, Mismatch, Order, among, grouped, size_of, without
from hlocc.passes.attention.dropout import with_packed_masks
from hlocc.passes.attention.scores import VIEWS, Factor, Scores, Sink
from hlocc.support.frozen import frozen
from hlocc.target import Target
from hlocc.tiling.cost import SCHEDULERS
from hlocc.tiling.plan import plan_alike
from hlocc.tiling.precision import ALGORITHM_TYPES, IN_PIECES
from hlocc.tiling.schedule import Refusal

SCORING = Dot((0,), (2,), (0,), (2,))  # [batch, row, depth] by [batch, column, depth]
MIXING = Dot((0,), (2,), (0,), (1,))  # [batch, row, column] by [batch, column, width]
MOST_ROWS = 128  # Of a block.

LONGEST_MASK = 48  # Instructions that are copied into each kernel.
TIE = 1 - 2**-13  # The exponential of the maximum itself is 1, but kernels round a score a little differently.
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
    raise Mismatch("it folds the scores along another axis than the queries' or the keys'")


class KernelWriter:
    def __init__(self, scores: Scores, roles: Roles, namesake: Instruction, options: Options) -> None:
        self.scores, self.roles, self._namesake, self._options = scores, roles, namesake, options
        self.values: dict[Instruction, Instruction] = {}  # The copy of each array of scores.
        self._inputs: set[Instruction] = set()
        self._matrices: dict[Hashable, Instruction] = {}

    def side(self, array: Labelled) -> Instruction:
        """An array that is not made of scores, at each of them."""
        roles, dtype = self.roles, _working_type(array.node)
        if (value := scalar_constant(array.node)) is not None:
            array = Labelled(build.constant(value, dtype), ())
        array = Labelled(with_packed_masks(array.node), array.order)
        self._admit(array.node, with_positions=True)
        return build.convert(array.arranged(roles.batch, roles.rows, roles.columns), dtype)

    def _matrix(self, array: Labelled, features: Order, *, streamed: bool) -> Instruction:
        """Dots that stream the same matrix get the same instruction, and so share its tile."""
        layout = tuple(features.index(axis) if axis in features else axis for axis in array.order)
        key = array.node, layout, size_of(features), streamed
        if key not in self._matrices:
            self._admit(array.node, with_positions=False)
            positions = self.roles.columns if streamed else self.roles.rows
            self._matrices[key] = array.arranged(self.roles.batch, positions, features)
        return self._matrices[key]

    def _admit(self, node: Instruction, *, with_positions: bool) -> None:
        """Decide where the kernel's inputs begin. It takes in views, and masks that come from smaller arrays."""
        kinds = (Kind.REINDEX, Kind.ELEMENTWISE) if with_positions else ()
        positional: set[Instruction] = set()
        for x in post_order([node], lambda x: x.operands if x.op.kind in kinds else ()):
            is_spread = x.op is Op.BROADCAST and x.shape.size > x.operands[0].shape.size > 1
            if x.op is Op.IOTA or is_spread or (x.op.kind in kinds and x.any_operand(positional.__contains__)):
                positional.add(x)

        def is_inside(x: Instruction) -> bool:
            is_free = x.op.kind is Kind.REINDEX or scalar_constant(x) is not None
            return is_free or (x in positional and len(positional) <= LONGEST_MASK)

        reached = post_order([node], lambda x: x.operands if is_inside(x) else ())
        self._inputs.update(x for x in reached if not is_inside(x))

    def copy(self, term: Instruction, sides: Mapping[Instruction, Factor]) -> Instruction:
        """For some arrays, `sides` gives another operation and another second operand."""
        scores, values = self.scores, self.values
        for node in scores.behind([term]):
            if node in values:
                continue
            if dot := scores.dots.get(node):
                side = streamed_side(dot, self.roles.parts + self.roles.columns)
                left = self._matrix(_as_multiplied(dot, 1 - side), dot.contracted, streamed=False)
                right = self._matrix(_as_multiplied(dot, side), dot.contracted, streamed=True)
                values[node] = _dot(node, left, right, SCORING)
            elif node in scores.ties:
                values[node] = (Term(self.copy(scores.exp, sides)) >= TIE).node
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
        array, record = _as_multiplied(sink.product, 1 - sink.side), sink.node.attrs_as(Dot)
        may_round = (
            self._options.tf32 and record.algorithm in ("", "unset") and "highest" not in record.operand_precision
        )
        if may_round and (narrow := _before_widening(array, DType.BF16)):
            matrix = self._matrix(narrow, sink.width, streamed=True)
            return build.inherit(build.dot(term, matrix, replace(MIXING, algorithm=IN_PIECES), DType.F32), sink.node)
        matrix = self._matrix(array, sink.width, streamed=True)
        return build.inherit(_dot(sink.node, build.convert(term, matrix.shape.dtype), matrix, MIXING), sink.node)

    def finish(self, totals: Sequence[Instruction]) -> list[Instruction]:
        """The totals as the results of a fusion. Raises Mismatch if it cannot be a kernel."""
        nodes = post_order(totals, lambda node: () if node in self._inputs else node.operands)
        operands = [node for node in nodes if node in self._inputs]
        inner = {node: build.parameter(i, node.shape, f"{node.name}.in") for i, node in enumerate(operands)}
        parameters = list(inner.values())
        inner = {node: _within_known_range(parameter, node) for node, parameter in inner.items()}
        for node in nodes:
            if node not in inner:
                copy = node.replace(operands=tuple(inner[operand] for operand in node.operands), after=())
                inner[node] = _as_select(copy)
        body = Computation.of("attention", parameters, build.one_or_tuple([inner[total] for total in totals]))
        fusion = build.inherit(build.fusion(operands, body, Fusion("kInput")), self._namesake)
        try:
            schedule = plan_alike(fusion, self._options).schedule
        except Refusal as refusal:
            raise Mismatch(str(refusal)) from None
        if not all(part.tiling and part.tiling.problem.span for part in schedule.parts):
            raise Mismatch("its products are not for tensor cores, by their types, their precision or their sizes")
        return build.elements(marked(fusion, SEED))


def _as_multiplied(dot: LabelledDot, side: int) -> Labelled:
    """In the type that the dot's algorithm names. JAX widens such operands in a gradient, and TMA could not narrow."""
    array = dot.operand(side)
    dtype = ALGORITHM_TYPES.get(dot.node.attrs_as(Dot).algorithm, array.node.shape.dtype)
    if dtype.bits >= array.node.shape.dtype.bits:
        return array
    source = array.source()
    return _before_widening(array, dtype) or Labelled(build.convert(source.node, dtype), source.order)


def _before_widening(array: Labelled, dtype: DType) -> Labelled | None:
    source = array.source()
    is_widened = source.node.op is Op.CONVERT and source.node.shape.dtype is DType.F32
    return source.operand() if is_widened and source.node.operands[0].shape.dtype is dtype else None


def _as_select(node: Instruction) -> Instruction:
    """A mask that is converted to numbers is no quantised operand, and must not cost the products their TF32."""
    if node.op is not Op.CONVERT or node.operands[0].shape.dtype is not DType.PRED:
        return node
    return build.inherit(build.select(node.operands[0], build.full(1, node.shape), build.full(0, node.shape)), node)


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
