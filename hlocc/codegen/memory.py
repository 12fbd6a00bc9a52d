"""Loads and stores of tiles, as wide as their indices can be proved to allow, and predicated where guards may fail."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

from hlocc.codegen.builder import Builder, Value
from hlocc.codegen.indices import Condition, Indices
from hlocc.codegen.tile import Point, Tile, points, registers
from hlocc.codegen.words import from_words, operand_list, to_words, word_layout
from hlocc.index.digits import vector_run
from hlocc.index.expr import Digit, Expr, Within
from hlocc.ir.dtypes import DType
from hlocc.kernel.layouts import SWIZZLE_PERIOD
from hlocc.kernel.storage import VECTOR_BYTES
from hlocc.support.frozen import frozen

LARGEST_IMMEDIATE = 2**31 - 1


@frozen
class Address:
    register: Value
    immediate: int

    def text(self, operand: int) -> str:
        return f"[${operand}+{self.immediate}]" if self.immediate else f"[${operand}]"


class Addressable(Protocol):
    @property
    def dtype(self) -> DType: ...

    @property
    def space(self) -> str: ...

    def address(self, indices: Indices, offset: Expr, point: Point) -> Address: ...


@frozen
class GlobalBuffer:
    pointer: Value
    dtype: DType
    read_only: bool = False  # Whether nothing writes to it while the kernel runs.

    @property
    def space(self) -> str:
        return "global.nc" if self.read_only else "global"

    def address(self, indices: Indices, offset: Expr, point: Point) -> Address:
        computed, constant = indices.split(offset, point)

        def emit() -> Value:
            return self.pointer + indices.value(computed, point).resize(DType.S64) * self.dtype.bytes

        register, immediate = indices.shared_by(self.pointer.ref, computed, point, emit), constant * self.dtype.bytes
        return Address(register, immediate) if abs(immediate) <= LARGEST_IMMEDIATE else Address(register + immediate, 0)


@frozen
class SharedBuffer:
    pointer: Value
    dtype: DType
    swizzle: tuple[int, int] = (0, 0)  # As `TileLayout.swizzle`. The pointer is then a multiple of its period.
    space: str = "shared"

    def address(self, indices: Indices, offset: Expr, point: Point) -> Address:
        computed, constant = indices.split(offset, point)
        shift, mask = self.swizzle
        constant *= self.dtype.bytes
        swizzled = constant % SWIZZLE_PERIOD if mask else 0  # Whole periods can be added after the swizzle.

        def emit() -> Value:
            place = indices.value(computed, point, DType.S32) * self.dtype.bytes + swizzled
            return self.pointer + (place ^ (place >> shift & mask) if mask else place)

        key = self.pointer.ref, self.dtype, self.swizzle, swizzled
        return Address(indices.shared_by(key, computed, point, emit), constant - swizzled)


def barrier(builder: Builder) -> None:
    builder.asm("bar.sync 0;", [], ordered=True)


def vectors(digits: tuple[Digit, ...], along: Digit | None, width: int) -> Iterator[list[Point]]:
    """The points, in groups that move together."""
    for point in points(digits):
        if along is None:
            yield [point]
        elif point[along] % width == 0:
            yield [{**point, along: point[along] + i} for i in range(width)]


def _suffix(size: int) -> str:
    return {1: "u8", 2: "b16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}[size]


def predicated(
    condition: Condition, text: str, results: Sequence[DType], *arguments: Value, tied: int = 0
) -> list[Value]:
    """An instruction that runs only where the condition holds, which it is not known never to do."""
    builder = arguments[0].builder
    if isinstance(condition, Value):
        text, arguments = f"@${len(results) + len(arguments)} {text}", (*arguments, condition)
    return builder.asm(text, results, *arguments, tied=tied, ordered=True)


def load_vector(condition: Condition, space: str, address: Address, dtype: DType, width: int) -> list[Value]:
    """Zeros where the condition fails."""
    word, count = (dtype, width) if dtype is DType.F32 else word_layout(width * dtype.bytes)
    words = zeros = [address.register.builder.constant(0, word)] * count
    if condition is not False:
        tied = zeros if isinstance(condition, Value) else []
        text = f"ld.{space}.{_suffix(width * dtype.bytes)} {operand_list(0, count)}, {address.text(count + len(tied))};"
        words = predicated(condition, text, [word] * count, *tied, address.register, tied=len(tied))
    return from_words(words, dtype, width)


def store_vector(condition: Condition, space: str, address: Address, values: Sequence[Value]) -> None:
    if condition is not False:
        words = values if values[0].dtype is DType.F32 else to_words(values)
        text = f"st.{space}.{_suffix(len(values) * values[0].dtype.bytes)} {address.text(0)}, "
        predicated(condition, f"{text}{operand_list(1, len(words))};", [], address.register, *words)


def _groups(indices: Indices, offset: Expr, guards: Sequence[Within], dtype: DType) -> Iterable[list[Point]]:
    """The points of an access, in groups that move together."""
    digits, limit = registers([offset, *guards]), VECTOR_BYTES // dtype.bytes
    along, width = vector_run(offset, guards, limit)
    computed, _ = indices.split(offset, {})
    wider = math.gcd(limit, *(scale for _, scale in computed.terms))
    if wider > width and len(digits) > 1 and (groups := _across_digits(indices, offset, guards, wider)):
        return groups
    return vectors(digits, along, width)


def _across_digits(indices: Indices, offset: Expr, guards: Sequence[Within], width: int) -> list[list[Point]]:
    """Vectors that take in every point, as four rows of three elements make three vectors of four. Or else none."""
    terms = [offset, *(guard.value for guard in guards)]
    if registers(indices.split(term, {})[0] for term in terms):
        return []

    def mask(point: Point) -> list[int]:
        """Points with equal masks pass and fail the guards together."""
        parts = [(guard.size, *indices.split(guard.value, point)) for guard in guards]
        return [constant // math.gcd(size, *(scale for _, scale in rest.terms)) for size, rest, constant in parts]

    everything = points(registers(terms))
    at = {indices.split(offset, point)[1]: point for point in everything}
    starts = [start for start in at if start % width == 0 and all(start + i in at for i in range(width))]
    groups = [[at[start + i] for i in range(width)] for start in starts]
    if len(groups) * width < len(everything) or any(mask(x) != mask(first) for first, *rest in groups for x in rest):
        return []
    return groups


def load(indices: Indices, buffer: Addressable, offset: Expr, guards: Sequence[Within] = ()) -> Tile[Value]:
    """Zero where a guard fails."""
    loaded: dict[tuple[int, ...], Value] = {}
    for group in _groups(indices, offset, guards, buffer.dtype):
        condition, address = indices.holds(guards, group[0]), buffer.address(indices, offset, group[0])
        values = load_vector(condition, buffer.space, address, buffer.dtype, len(group))
        loaded.update(zip((tuple(point.values()) for point in group), values))
    return Tile.of(registers([offset, *guards]), lambda point: loaded[tuple(point.values())])


def store(
    indices: Indices, buffer: Addressable, offset: Expr, tile: Tile[Value], guards: Sequence[Within] = ()
) -> None:
    for group in _groups(indices, offset, guards, buffer.dtype):
        condition, address = indices.holds(guards, group[0]), buffer.address(indices, offset, group[0])
        store_vector(condition, buffer.space, address, [tile[point] for point in group])
