"""A warp's accumulators for mma.sync, which takes its operands from registers, in squares of 16 by 16."""

from collections.abc import Sequence

from hlocc.codegen.builder import Value
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.memory import SharedBuffer, load
from hlocc.codegen.scalar.convert import convert
from hlocc.codegen.staging import SQUARE_VALUES, to_tf32
from hlocc.codegen.tile import Tile, points
from hlocc.codegen.words import operand_list
from hlocc.hardware.atoms import FRAGMENT_BYTES, FRAGMENT_WORDS, HALF_F64, SQUARE
from hlocc.index.digits import hardware_digits, register_digit
from hlocc.index.expr import Expr, Level
from hlocc.ir.dtypes import DType
from hlocc.kernel.layouts import LOWER
from hlocc.kernel.steps import Mma
from hlocc.kernel.storage import Accumulator, SharedTile
from hlocc.target import WARP_SIZE


class WarpRegisters:
    def __init__(self, k: Kernel, accumulator: Accumulator) -> None:
        self.k, self.accumulator, self.layout = k, accumulator, accumulator.layout
        zero = k.builder.constant(0, accumulator.dtype)
        self._totals = [k.builder.variable(zero) for _ in points(self.layout.digits)]

    def values(self, dtype: DType) -> list[Value]:
        return [convert(total.value, dtype) for total in self._totals]

    def scale(self, factors: Tile[Value]) -> None:
        for total, point in zip(self._totals, points(self.layout.digits)):
            total.value *= factors[point]

    def multiply(self, mma: Mma, held: Sequence[Value]) -> None:
        """`held` is the left operand, if that is in registers."""
        layout, dtype = self.layout, mma.right.layout.dtype
        warp_m, warp_n, _, _ = layout.threads
        height, width = layout.rows // warp_m.size, layout.columns // warp_n.size
        buffers = {tile: self.k.shared.buffer(tile.buffer, tile.lag) for tile in mma.tiles}

        def squares(tile: SharedTile, first: Expr, length: int, depth: int) -> list[list[Value]]:
            return [_load_square(self.k, buffers[tile], tile, first + i, depth) for i in range(0, length, SQUARE)]

        totals = [total.value for total in self._totals]
        for number, depth in enumerate(range(0, mma.depth, FRAGMENT_BYTES // dtype.bytes)):
            if isinstance(mma.left, SharedTile):
                rows = squares(mma.left, warp_m.expr * height, height, depth)
            else:
                rows = [list(held[number * FRAGMENT_WORDS : (number + 1) * FRAGMENT_WORDS])]
            columns = squares(mma.right, warp_n.expr * width, width, depth)
            pairs = [(a, b) for a in rows for b in columns]
            for start, (a, b) in zip(range(0, len(totals), SQUARE_VALUES), pairs, strict=True):
                square = slice(start, start + SQUARE_VALUES)
                totals[square] = _multiply_square(self.accumulator.atom.types[dtype], totals[square], a, b)
        for variable, total in zip(self._totals, totals):
            variable.value = total


def _load_square(k: Kernel, buffer: SharedBuffer, tile: SharedTile, first: Expr, depth: int) -> list[Value]:
    """Four registers for the 16 rows from `first` on: the two halves of the side, for each half of k."""
    layout = tile.layout
    lane, half = hardware_digits(Level.THREAD, lane=WARP_SIZE)[0].expr, FRAGMENT_BYTES // 2 // buffer.dtype.bytes
    if buffer.dtype is DType.F64:  # Two registers, for the halves of the side.
        slot = layout.slot(first + LOWER.expr * 8 + lane // 4, lane % 4 + depth)
        return list(load(k.indices, buffer, slot).values)
    if not layout.k_major and buffer.dtype is DType.F32:
        quarter = register_digit("quarter", 4).expr
        slot = layout.slot(first + quarter % 2 * 8 + lane // 4, quarter // 2 * half + lane % 4 + depth)
        words = [word.bitcast(DType.U32) for word in load(k.indices, buffer, slot).values]
    else:
        if layout.k_major:
            slot = layout.slot(first + lane % 16, lane // 16 * half + depth)
        else:
            slot = layout.slot(first + lane // 8 % 2 * 8, lane // 16 * half + lane % 8 + depth)
        form = f"ldmatrix.sync.aligned.m8n8.x4{'' if layout.k_major else '.trans'}.shared.b16 {operand_list(0, 4)}"
        address = buffer.address(k.indices, slot, {})
        words = k.builder.asm(f"{form}, {address.text(4)};", [DType.U32] * 4, address.register, ordered=True)
    return [to_tf32(word) for word in words] if tile.rounds else words


def _multiply_square(
    form: str, totals: Sequence[Value], rows: Sequence[Value], columns: Sequence[Value]
) -> list[Value]:
    """A square's eight accumulators, with the product of two loaded squares added."""
    results = []
    for half in (0, 1):
        own, right = totals[4 * half : 4 * half + 4], columns[half::2]
        if own[0].dtype is DType.F64 and own[0].builder.options.target.capability < 90:
            results += _issue(HALF_F64, own[:2], rows[:1], right) + _issue(HALF_F64, own[2:], rows[1:], right)
        else:
            results += _issue(form, own, rows, right)
    return results


def _issue(form: str, totals: Sequence[Value], left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
    count = len(totals)
    lists = (0, count), (2 * count, len(left)), (2 * count + len(left), len(right)), (count, count)
    text = f"mma.sync.aligned.{form} {', '.join(operand_list(*each, braces=True) for each in lists)};"
    return totals[0].builder.asm(text, [totals[0].dtype] * count, *totals, *left, *right, tied=count, ordered=True)
