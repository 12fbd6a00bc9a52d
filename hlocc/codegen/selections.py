"""The first few entries of a line, in order, without sorting the rest.

The line is dealt into classes. The k-th of their winners is a threshold that at least k entries pass, and seldom many
more. Those are put in order by counting, for each, how many precede it.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from hlocc.codegen.atomics import count_off
from hlocc.codegen.builder import Value
from hlocc.codegen.folds import Values, call
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.memory import Address, barrier, load_vector, store_vector
from hlocc.codegen.residents import Place, SharedLine
from hlocc.index.digits import ceil_div
from hlocc.ir.dtypes import DType
from hlocc.tiling.lines import Lines
from hlocc.tiling.sorts import Selection


def emit_selection(k: Kernel, step: Selection) -> None:
    selector = _Selector(k, step)
    # A team with no line does nothing, since its entries would not be distinct.
    has_line = k.builder.constant(True, DType.PRED) & k.indices.holds(step.team.rows.position.guards, {})
    selector.line.fill()
    barrier(k.builder)
    for phase in (selector.find_winners, selector.find_threshold, selector.filter, selector.rank):
        with k.builder.when(has_line):
            phase()
        barrier(k.builder)


class _Selector:
    def __init__(self, k: Kernel, step: Selection) -> None:
        self.k, self.builder, self.step, self.line = k, k.builder, step, SharedLine(k, step)
        self.length, self.lane = Lines.of(step.node).length, k.indices.value(step.team.lane.expr, {})
        self.pools = [k.shared.buffer(buffer) for buffer in step.pools]
        self.passed = k.shared.buffer(step.passed).address(k.indices, step.team.row.expr, {})
        self.threshold_slot = self.lane.like(step.pool_size - 1)

    def find_winners(self) -> None:
        classes = self.step.classes
        store_vector(self.lane.eq(0), "shared", self.passed, [self.lane.like(0)])
        with self._each_below(classes) as first:
            winner = [self.builder.variable(value) for value in self.line.load(Place(first), True)]
            with self.builder.loop(ceil_div(self.length, classes) - 1) as turn:
                position = first + (turn + 1) * classes
                entry = self.line.load(Place((position < self.length).select(position, first)), True)
                wins = self._precedes(entry, tuple(variable.value for variable in winner))
                for variable, value in zip(winner, entry):
                    variable.value = wins.select(value, variable.value)
            self._put(first, tuple(variable.value for variable in winner))

    def find_threshold(self) -> None:
        with self._each_below(self.step.classes) as slot:
            winner = self._get(slot)
            with self.builder.when(self._count_preceding(winner, self.step.classes).eq(self.step.wanted - 1)):
                self._put(self.threshold_slot, winner)

    def filter(self) -> None:
        """The order in which they reach the pool varies, but no two are equal, so their ranks do not."""
        threshold = self._get(self.threshold_slot)
        with self._each_below(self.length) as position:
            entry = self.line.load(Place(position), True)
            with self.builder.when(~self._precedes(threshold, entry)):
                self._put(count_off(True, self.passed, position.like(1)), entry)

    def rank(self) -> None:
        (count,) = load_vector(True, "shared", self.passed, DType.S32, 1)
        with self._each_below(count) as slot:
            entry = self._get(slot)
            self.line.store(Place(self._count_preceding(entry, count)), entry, True)

    @contextmanager
    def _each_below(self, count: Value | int) -> Iterator[Value]:
        lanes = self.step.team.lane.size
        turns = ceil_div(count, lanes) if isinstance(count, int) else (count + (lanes - 1)) / lanes
        with self.builder.loop(turns) as turn:
            number = turn * lanes + self.lane
            with self.builder.when(number < count):
                yield number

    def _precedes(self, a: Values, b: Values) -> Value:
        return call(self.step.node.calls[0], [value for pair in zip(a, b) for value in pair])[0]

    def _count_preceding(self, entry: Values, count: Value | int) -> Value:
        total = self.builder.variable(self.lane.like(0))
        with self.builder.loop(count) as slot:
            total.value += self._precedes(self._get(slot), entry).resize(DType.S32)
        return total.value

    def _addresses(self, slot: Value) -> Iterator[Address]:
        for pool in self.pools:
            first = pool.address(self.k.indices, self.step.team.row.expr * self.step.pool_size, {})
            yield Address(first.register + slot * pool.dtype.bytes, first.immediate)

    def _get(self, slot: Value) -> Values:
        places = zip(self._addresses(slot), self.pools)
        return tuple(load_vector(True, "shared", address, pool.dtype, 1)[0] for address, pool in places)

    def _put(self, slot: Value, entry: Values) -> None:
        for address, value in zip(self._addresses(slot), entry):
            store_vector(True, "shared", address, [value])
