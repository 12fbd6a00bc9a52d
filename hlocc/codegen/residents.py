"""A team's line of an operation in shared memory, at positions that may be computed at run time."""

from collections.abc import Iterator
from typing import Any

from hlocc.codegen.builder import Value
from hlocc.codegen.folds import Values
from hlocc.codegen.indices import Condition
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.memory import Address, load_vector, store_vector
from hlocc.codegen.tile import Point, Tile, points, registers
from hlocc.index.expr import Expr, Index
from hlocc.ir.dtypes import DType
from hlocc.support.frozen import frozen
from hlocc.target import WARP_SIZE
from hlocc.tiling.lines import Lines, Resident, skewed

BANKS_BYTES = 128
ALL_ARRAYS = slice(None)


@frozen
class Place:
    position: Value
    ahead: int = 0  # So many positions further on: whole periods of the swizzle, which need no instruction.


class SharedLine:
    """Each position has an element of every operand's type. From now on, the kernel reads the operation from here."""

    def __init__(self, k: Kernel, step: Resident) -> None:
        self._k, self._step = k, step
        self._origin = k.indices.value(step.origin, {})
        self._types = [operand.shape.dtype for operand in step.node.operands]
        self._pointers = [k.shared.buffer(buffer).pointer for buffer in step.buffers]
        self._across_banks = min(BANKS_BYTES // min(dtype.bytes for dtype in self._types), WARP_SIZE)
        k.residents[step.node] = self.read

    def fill(self) -> None:
        """With the operands as they are."""
        k, step, lines = self._k, self._step, Lines.of(self._step.node)
        position = step.source
        with k.indices.each(step.team.walk(lines.length).digits[0]):
            tiles = [k.read(operand, step.team.index(lines, position)) for operand in step.node.operands]
            for point in points(registers([position])):
                values = tuple(tile[point] for tile in tiles)
                self.store(self.place(position, point), values, k.indices.holds(position.guards, point))

    def place(self, position: Expr, point: Point) -> Place:
        computed, constant = self._k.indices.split(position, point)
        period = WARP_SIZE if self._step.swizzle is None else self._across_banks << self._step.swizzle
        ahead = constant - constant % period if min(computed.lo, constant) >= 0 else 0
        return Place(self._k.indices.value(position - ahead, point, DType.S32), ahead)

    def _addresses(self, place: Place, arrays: slice) -> Iterator[Address]:
        stride, swizzle = self._step.team.column.size, self._step.swizzle
        if swizzle is None:
            gaps = (place.position.bitcast(DType.U32) / WARP_SIZE).bitcast(DType.S32)
            slot, ahead = self._origin + (place.position + gaps) * stride, skewed(place.ahead)
        else:
            slot, ahead = self._origin + place.position * stride, place.ahead
            slot ^= slot >> swizzle & self._across_banks - 1
        for pointer, dtype in zip(self._pointers[arrays], self._types[arrays]):
            yield Address(pointer + slot * dtype.bytes, ahead * stride * dtype.bytes)

    def load(self, place: Place, condition: Condition, arrays: slice = ALL_ARRAYS) -> Values:
        places = zip(self._addresses(place, arrays), self._types[arrays])
        return tuple(load_vector(condition, "shared", address, dtype, 1)[0] for address, dtype in places)

    def store(self, place: Place, values: Values, condition: Condition, arrays: slice = ALL_ARRAYS) -> None:
        for address, value in zip(self._addresses(place, arrays), values):
            store_vector(condition, "shared", address, [value])

    def read(self, at: Index) -> Tile[Any]:
        node = self._step.node
        position = at[Lines.of(node).axis]

        def element(point: Point) -> Values | Value:
            values = self.load(self.place(position, point), self._k.indices.holds(position.guards, point))
            return values if node.shape.is_tuple else values[0]

        return Tile.of(registers([position]), element)
