"""A team's line of an operation in shared memory, at positions that may be computed at run time."""

from collections.abc import Iterator
from typing import Any

from hlocc.codegen.builder import Value
from hlocc.codegen.folds import Values
from hlocc.codegen.indices import Condition
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.memory import Address, load_vector, store_vector
from hlocc.codegen.tile import Point, Tile, registers
from hlocc.index.expr import Expr, Index
from hlocc.ir.dtypes import DType
from hlocc.support.frozen import frozen
from hlocc.target import WARP_SIZE
from hlocc.tiling.lines import Lines, Resident

BANKS_BYTES = 128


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

    def place(self, position: Expr, point: Point) -> Place:
        computed, constant = self._k.indices.split(position, point)
        period = self._across_banks << self._step.swizzle
        ahead = constant - constant % period if min(computed.lo, constant) >= 0 else 0
        return Place(self._k.indices.value(position - ahead, point, DType.S32), ahead)

    def _addresses(self, place: Place) -> Iterator[Address]:
        stride = self._step.team.column.size
        slot = self._origin + place.position * stride
        slot ^= slot >> self._step.swizzle & self._across_banks - 1
        for pointer, dtype in zip(self._pointers, self._types):
            yield Address(pointer + slot * dtype.bytes, place.ahead * stride * dtype.bytes)

    def load(self, place: Place, condition: Condition) -> Values:
        arrays = zip(self._addresses(place), self._types)
        return tuple(load_vector(condition, "shared", address, dtype, 1)[0] for address, dtype in arrays)

    def store(self, place: Place, values: Values, condition: Condition) -> None:
        for address, value in zip(self._addresses(place), values):
            store_vector(condition, "shared", address, [value])

    def read(self, at: Index) -> Tile[Any]:
        node = self._step.node
        position = at[Lines.of(node).axis]

        def element(point: Point) -> Values | Value:
            values = self.load(self.place(position, point), self._k.indices.holds(position.guards, point))
            return values if node.shape.is_tuple else values[0]

        return Tile.of(registers([position]), element)
