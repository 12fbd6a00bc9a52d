"""A bitonic sort in which every exchange points the same way, so that a line can end anywhere.

Level l merges runs into runs of 2**l. Its first stage compares mirror images, and its others compare positions that
differ in one bit, from high to low. In a round, a thread holds the elements that differ in a few neighbouring bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from hlocc.codegen.builder import Value
from hlocc.codegen.folds import call
from hlocc.codegen.indices import Condition
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.memory import barrier
from hlocc.codegen.residents import Place, SharedLine
from hlocc.index.digits import ceil_div, loop_digit
from hlocc.index.folds import Axis
from hlocc.ir.dtypes import DType
from hlocc.tiling.lines import Lines
from hlocc.tiling.sorts import Network


def emit_network(k: Kernel, step: Network) -> None:
    sorter, builder = _Sorter(k, step), k.builder
    sorter.line.fill()
    barrier(builder)
    levels, bits = step.capacity.bit_length() - 1, sorter.bits
    if step.merges_only:
        sorter.finish_level(builder.constant(levels, DType.S32))
        return
    with sorter.round(builder.constant(0, DType.S32)) as held:
        for level in range(1, bits + 1):
            held.merge(level)
    if levels > bits:
        with builder.loop(levels - bits) as turn:
            with sorter.round(turn + 1, mirrored=True) as held:
                held.merge(bits)
            sorter.finish_level(turn + 1)


def _opaque(flag: Value) -> Value:
    """Else LLVM makes an exchange a minimum and a maximum, and for 64 bits ptxas makes a comparison of each."""
    return flag.builder.asm("mov.pred $0, $1;", [DType.PRED], flag)[0]


class _HeldElements:
    """The elements that a thread holds in a round. Those past the end of the line stay where they are."""

    def __init__(self, step: Network, line: SharedLine, positions: list[Value]) -> None:
        self._comparator, length = step.node.calls[0], Lines.of(step.node).length
        self.exists: list[Condition] = [length == step.capacity or position < length for position in positions]
        self._elements = [
            [value.builder.variable(value) for value in line.load(Place(position), exists)]
            for position, exists in zip(positions, self.exists)
        ]

    def values(self, i: int) -> tuple[Value, ...]:
        return tuple(variable.value for variable in self._elements[i])

    def merge(self, level: int) -> None:
        self.exchange(2**level - 1)
        for bit in reversed(range(level - 1)):
            self.exchange(2**bit)

    def exchange(self, mask: int) -> None:
        for lower in range(len(self._elements)):
            if (upper := lower ^ mask) > lower:
                pairs = list(zip(self.values(upper), self.values(lower)))
                (overtakes,) = call(self._comparator, [value for pair in pairs for value in pair])
                if pairs[0][0].dtype.bits == 64:
                    overtakes = _opaque(overtakes)
                overtakes &= self.exists[upper]
                for first, second, (later, earlier) in zip(self._elements[lower], self._elements[upper], pairs):
                    first.value, second.value = overtakes.select(later, earlier), overtakes.select(earlier, later)


class _Sorter:
    def __init__(self, k: Kernel, step: Network) -> None:
        self.k, self.step, self.line = k, step, SharedLine(k, step)
        self.bits = step.held.bit_length() - 1

    @contextmanager
    def round(self, shift: Value, mirrored: bool = False) -> Iterator[_HeldElements]:
        """Each thread holds elements whose positions differ in the bits from `shift` up."""
        indices, step, lane = self.k.indices, self.step, self.step.team.lane
        count = step.capacity // step.held
        shares = Axis((loop_digit("share", ceil_div(count, lane.size)), lane), count)
        with indices.each(shares.digits[0]):
            number, below = indices.value(shares.position, {}), (shift.like(1) << shift) - 1
            first = (number & ~below) << self.bits | number & below
            with shift.builder.when(first < Lines.of(step.node).length):
                positions = [first | shift.like(i) << shift for i in range(step.held)]
                if mirrored:
                    positions[step.held // 2 :] = [position ^ below for position in positions[step.held // 2 :]]
                held = _HeldElements(step, self.line, positions)
                yield held
                for i, position in enumerate(positions):
                    self.line.store(Place(position), held.values(i), held.exists[i])
        barrier(shift.builder)

    def finish_level(self, bits: Value) -> None:
        """The stages for the lowest `bits` bits."""
        builder = bits.builder
        with builder.loop((bits + (self.bits - 1)) / self.bits) as turn:
            left = bits - turn * self.bits
            with self.round((left > self.bits).select(left - self.bits, 0)) as held:
                for bit in reversed(range(self.bits)):
                    with builder.when(left > bit):
                        held.exchange(2**bit)
