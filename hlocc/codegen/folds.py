"""Running totals of a fold: registers fold first, then lanes shuffle, then warps meet in shared memory."""

from collections.abc import Sequence
from functools import partial, reduce
from operator import itemgetter
from typing import Any

from hlocc.codegen.builder import Builder, Value
from hlocc.codegen.indices import Condition, Indices, choose
from hlocc.codegen.memory import SharedBuffer, load, store
from hlocc.codegen.scalar.convert import convert
from hlocc.codegen.scalar.elementwise import apply, elementwise, multiply_add
from hlocc.codegen.tile import Point, Tile, each, points, registers
from hlocc.codegen.words import from_words, to_words
from hlocc.index.digits import hardware_digits, number, register_digit
from hlocc.index.expr import Digit, Level
from hlocc.index.folds import accumulator_types, identity
from hlocc.index.moves import Access
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import reducer_op, scalar_constant
from hlocc.target import WARP_SIZE

Values = tuple[Value, ...]


def call(computation: Computation, arguments: Sequence[Value]) -> Values:
    """Apply a computation of scalars."""
    values = dict(zip(computation.parameters, arguments))
    for node in computation.instructions:
        if node.op.kind is Kind.ELEMENTWISE:
            values[node] = elementwise(node, [values[operand] for operand in node.operands])
        elif (literal := scalar_constant(node)) is not None:
            values[node] = arguments[0].builder.constant(literal, node.shape.dtype)
    return tuple(values[result] for result in computation.results)


def shuffle(value: Value, mode: str, lane: Value | int) -> Value:
    """Another lane's value, by shfl.sync's bfly, idx, down or up."""
    builder = value.builder
    lane = lane if isinstance(lane, Value) else builder.constant(lane, DType.U32)
    text = f"shfl.sync.{mode}.b32 $0, $1, $2, {0 if mode == 'up' else 31}, -1;"
    words = [
        builder.asm(text, [DType.U32], word.resize(DType.U32), lane, ordered=True)[0].resize(word.dtype)
        for word in to_words([value])
    ]
    return from_words(words, value.dtype, 1)[0]


class FoldRegisters:
    def __init__(self, builder: Builder, fold: Access, initial: Values, starts_at_initial: bool) -> None:
        self.node, self.types = fold.node, accumulator_types(fold.node)
        self._op = Op.ADD if self.node.op.kind is Kind.CONTRACTION else reducer_op(self.node.calls[0])
        start = self._widened(initial)
        # Threads that share a fold start from the identity where we know it, so that the initial value counts once.
        self._owed: Values | None = None
        if (neutral := identity(self.node)) is not None and not (starts_at_initial and initial):
            start, self._owed = (builder.constant(neutral, self.types[0]),), start or None
        self._totals = Tile.of(registers(fold.at), lambda _: [builder.variable(value) for value in start])

    def _widened(self, values: Sequence[Value]) -> Values:
        return tuple(map(convert, values, self.types))

    def _combine(self, a: Values, b: Values) -> Values:
        return (apply(self._op, a[0], b[0]),) if self._op else call(self.node.calls[0], a + b)

    @property
    def totals(self) -> Tile[Values]:
        return each(lambda variables: tuple(variable.value for variable in variables), self._totals)

    @totals.setter
    def totals(self, totals: Tile[Values]) -> None:
        for point in points(self._totals.digits):
            for variable, value in zip(self._totals[point], totals[point]):
                variable.value = value

    def absorb(self, along: tuple[Digit, ...], elements: Sequence[Tile[Value]], valid: Tile[Condition]) -> None:
        """Fold in the elements that the thread holds along some register digits, in order."""
        is_product = self.node.op.kind is Kind.CONTRACTION
        types = self.types * 2 if is_product else self.types
        elements = [each(partial(convert, dtype=dtype), tile) for tile, dtype in zip(elements, types)]
        totals = self.totals

        def absorbed(point: Point) -> Values:
            total = totals[point]
            for place in ({**point, **step} for step in points(along)):
                if (condition := valid[place]) is not False:
                    values = tuple(tile[place] for tile in elements)
                    more = (
                        (multiply_add(values[0], values[1], total[0]),) if is_product else self._combine(total, values)
                    )
                    total = tuple(choose(condition, new, old) for new, old in zip(more, total))
            return total

        self.totals = Tile.of(totals.digits, absorbed)

    def reduce_lanes(self, indices: Indices, digit: Digit) -> None:
        """Fold over the bits of a thread digit that lie inside a warp. Every lane gets the same result."""
        totals, bit = self.totals, digit.stride
        while bit < min(digit.stride * digit.size, WARP_SIZE):
            is_upper = None if self._op else indices.value(digit.expr // (bit // digit.stride) % 2, {}).ne(0)
            totals = each(partial(self._with_partner, bit, is_upper), totals)
            bit *= 2
        self.totals = totals

    def _with_partner(self, bit: int, is_upper: Value | None, mine: Values) -> Values:
        theirs = tuple(shuffle(value, "bfly", bit) for value in mine)
        if is_upper is None:
            return self._combine(mine, theirs)
        # The reducer may not commute, and both lanes must agree.
        return self._combine(tuple(map(is_upper.select, theirs, mine)), tuple(map(is_upper.select, mine, theirs)))

    def share(self, indices: Indices, buffers: Sequence[SharedBuffer], threads: int) -> None:
        totals, (thread,) = self.totals, hardware_digits(Level.THREAD, thread=threads)
        for i, buffer in enumerate(buffers):
            store(indices, buffer, number(*totals.digits, thread), each(itemgetter(i), totals))

    def reduce_warps(self, indices: Indices, digit: Digit, buffers: Sequence[SharedBuffer], threads: int) -> None:
        """Fold what `share` has stored, over the bits of a thread digit that tell warps apart."""
        stride, (thread,) = max(digit.stride, WARP_SIZE), hardware_digits(Level.THREAD, thread=threads)
        partners = register_digit("partner", digit.stride * digit.size // stride)
        partner = thread.expr + (partners.expr - thread.expr // stride % partners.size) * stride
        parts = [load(indices, buffer, number(*self._totals.digits) * threads + partner) for buffer in buffers]

        def folded(point: Point) -> Values:
            places = [{**point, partners: i} for i in range(partners.size)]
            return reduce(self._combine, [tuple(part[place] for part in parts) for place in places])

        self.totals = Tile.of(self._totals.digits, folded)

    def result(self) -> Tile[Any]:
        def finished(total: Values) -> Value | Values:
            total = self._combine(self._owed, total) if self._owed else total
            values = tuple(convert(value, shape.dtype) for value, shape in zip(total, self.node.shape.arrays()))
            return values if self.node.shape.is_tuple else values[0]

        return each(finished, self.totals)
