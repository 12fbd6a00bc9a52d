"""A warpgroup's accumulators for wgmma, which reads its operands from shared memory through descriptors."""

from collections.abc import Sequence

from hlocc.codegen.builder import NEWLINE, Value
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.roles import warpgroup_index
from hlocc.codegen.scalar.convert import convert
from hlocc.codegen.tile import Tile, points
from hlocc.codegen.words import from_words, operand_list
from hlocc.hardware.atoms import FRAGMENT_BYTES, FRAGMENT_WORDS
from hlocc.index.expr import ZERO
from hlocc.ir.dtypes import DType
from hlocc.kernel.steps import Mma
from hlocc.kernel.storage import Accumulator, SharedTile

SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # By the bytes in a panel's row.
ADDRESS_MASK = 0x3FFFF
MOVED_TOGETHER = 8  # LLVM spells out the type of all the results each time that it takes one.


class WarpgroupRegisters:
    """They are named PTX registers, which LLVM does not see."""

    def __init__(self, k: Kernel, accumulator: Accumulator) -> None:
        self.k, self.accumulator = k, accumulator
        self._totals = k.builder.named_registers(accumulator.layout.columns // 2, accumulator.dtype)
        self._issue([f"mov.b32 {total}, 0;" for total in self._totals])

    def values(self, dtype: DType) -> list[Value]:
        own = self.accumulator.dtype
        if own is DType.F32 and dtype in (DType.BF16, DType.F16):
            pairs = [f"{high}, {low}" for low, high in zip(self._totals[::2], self._totals[1::2])]
            return from_words(self._take(f"cvt.rn.{dtype}x2.f32", pairs, DType.U32), dtype, len(self._totals))
        return [convert(total, dtype) for total in self._take("mov.b32", self._totals, own)]

    def scale(self, factors: Tile[Value]) -> None:
        numbers = Tile(factors.digits, list(range(len(factors.values))))
        places = zip(self._totals, points(self.accumulator.layout.digits))
        self._issue([f"mul.rn.f32 {total}, {total}, ${numbers[point]};" for total, point in places], *factors.values)

    def multiply(self, mma: Mma, held: Sequence[Value]) -> None:
        """Start one group of instructions. `held` is the left operand, if that is in registers."""
        accumulator, dtype = self.accumulator, mma.right.layout.dtype
        opcode = f"wgmma.mma_async.sync.aligned.m64n{accumulator.width}{accumulator.atom.types[dtype]}"
        flags = ["1", "1"] * dtype.is_float  # Neither operand is negated.
        flags += [str(int(not tile.layout.k_major)) for tile in mma.tiles] * (dtype.bytes == 2)
        arguments, each = list(held), FRAGMENT_WORDS
        if isinstance(mma.left, SharedTile):
            first_row = warpgroup_index(self.k.builder) * accumulator.atom.rows
            arguments, each = self._descriptors(mma.left, first_row, mma.depth), 1

        # As one piece of text, so that LLVM can put nothing between the fence and the commit.
        lines = ["wgmma.fence.sync.aligned;"]
        for column in range(0, accumulator.layout.columns, accumulator.width):
            totals = "{" + ", ".join(self._totals[column // 2 : (column + accumulator.width) // 2]) + "}"
            for i, right in enumerate(self._descriptors(mma.right, column, mma.depth)):
                operands = totals, operand_list(i * each, each), f"${len(arguments)}", str(int(mma.adds or i > 0))
                lines.append(f"{opcode} {', '.join([*operands, *flags])};")
                arguments.append(right)
        self._issue([*lines, "wgmma.commit_group.sync.aligned;"], *arguments)

    def _descriptors(self, tile: SharedTile, first: Value | int, depth: int) -> list[Value]:
        """One for each instruction along k, from so far along the side. They count in units of 16 bytes."""
        layout, width = tile.layout, tile.layout.dtype.bytes
        row_bytes = layout.panel_width * width
        pointer = self.k.shared.buffer(tile.buffer, tile.lag).pointer
        pointer += first * (row_bytes if layout.k_major else layout.rows * width)
        leading = 1 if layout.k_major else layout.rows * row_bytes // 16  # To the next panel. K-major ignores it.
        stride = 8 * row_bytes // 16  # To the next eight rows.
        upper = SWIZZLE_MODES[row_bytes] << 62 | stride << 32
        start = (pointer.bitcast(DType.U32) & ADDRESS_MASK) >> 4
        offsets = (layout.slot(ZERO, ZERO + k).constant for k in range(0, depth, FRAGMENT_BYTES // width))
        return [(start + (leading << 16 | offset * width // 16)).resize(DType.U64) | upper for offset in offsets]

    def _take(self, opcode: str, sources: Sequence[str], dtype: DType) -> list[Value]:
        values = []
        for start in range(0, len(sources), MOVED_TOGETHER):
            lines = [f"{opcode} ${i}, {source};" for i, source in enumerate(sources[start : start + MOVED_TOGETHER])]
            values += self.k.builder.asm(NEWLINE.join(lines), [dtype] * len(lines), ordered=True)
        return values

    def _issue(self, lines: Sequence[str], *arguments: Value) -> None:
        self.k.builder.asm(NEWLINE.join(lines), [], *arguments, ordered=True)
