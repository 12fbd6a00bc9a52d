"""Hopper's asynchronous matrix instruction, which a warpgroup of 128 threads issues together."""

from collections.abc import Sequence

from hlocc.codegen.builder import NEWLINE, Builder, Value
from hlocc.codegen.words import operand_list
from hlocc.index.expr import ZERO
from hlocc.ir.dtypes import DType
from hlocc.support.frozen import frozen
from hlocc.tiling.operands import FRAGMENT_BYTES, TileLayout

TYPES = {
    DType.BF16: "f32.bf16.bf16",
    DType.F16: "f32.f16.f16",
    DType.F32: "f32.tf32.tf32",
    DType.F8E4M3FN: "f32.e4m3.e4m3",
    DType.F8E5M2: "f32.e5m2.e5m2",
    DType.S8: "s32.s8.s8",
}
SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # By the bytes in a panel's row.
ADDRESS_MASK = 0x3FFFF
MOVED_TOGETHER = 8  # LLVM spells out the type of all the results each time that it takes one.
FRAGMENT_WORDS = 4  # What a thread holds of a left operand in registers, for each instruction.


@frozen
class SharedMatrix:
    """A tile in shared memory. What ordinary stores or cp.async wrote there needs a `proxy_fence` first."""

    layout: TileLayout
    pointer: Value

    def from_row(self, first: Value) -> "SharedMatrix":
        """The part that starts so far along the side, at a multiple of 64."""
        layout = self.layout
        stride = layout.panel_width if layout.k_major else layout.rows
        return SharedMatrix(layout, self.pointer + first * (stride * layout.dtype.bytes))

    def descriptors(self) -> list[Value]:
        """One for each instruction along k. They count in units of 16 bytes."""
        layout, width = self.layout, self.layout.dtype.bytes
        assert layout.suits_wgmma
        row_bytes = layout.panel_width * width
        leading = 1 if layout.k_major else layout.rows * row_bytes // 16  # To the next panel. K-major ignores it.
        stride = 8 * row_bytes // 16  # To the next eight rows.
        upper = SWIZZLE_MODES[row_bytes] << 62 | stride << 32
        start = (self.pointer.bitcast(DType.U32) & ADDRESS_MASK) >> 4
        offsets = (layout.slot(ZERO, ZERO + k).constant for k in range(0, layout.depth, FRAGMENT_BYTES // width))
        return [(start + (leading << 16 | offset * width // 16)).resize(DType.U64) | upper for offset in offsets]


class MatrixAccumulator:
    """A warpgroup's result of 64 rows, 16 to a warp.

    Value `4 * i + 2 * lower + j` of a thread is in its warp's row `8 * lower + lane // 4`, at column
    `8 * i + lane % 4 * 2 + j`. So the values, packed in pairs in their order, are a 16-bit left operand.
    """

    def __init__(self, builder: Builder, columns: int, dtype: DType = DType.F32) -> None:
        self.builder, self.columns, self.dtype = builder, columns, dtype
        self._totals = builder.named_registers(columns // 2, dtype)
        self._issue([f"mov.b32 {total}, 0;" for total in self._totals])

    @property
    def values(self) -> list[Value]:
        """Not to be read or set between `multiply` and the `wait_for_groups` that ends it."""
        return self._take("mov.b32", self._totals, self.dtype)

    @values.setter
    def values(self, values: Sequence[Value]) -> None:
        self._issue([f"mov.b32 {total}, ${i};" for i, total in enumerate(self._totals)], *values)

    def rounded_pairs(self, dtype: DType) -> list[Value]:
        """The values as 16-bit floats, two to a word."""
        pairs = [f"{high}, {low}" for low, high in zip(self._totals[::2], self._totals[1::2])]
        return self._take(f"cvt.rn.{dtype}x2.f32", pairs, DType.U32)

    def multiply(self, left: SharedMatrix | Sequence[Value], right: SharedMatrix, *, add: bool = True) -> None:
        """Start one group of instructions over the tiles' whole depth. The left may be 32-bit words in registers."""
        dtype, totals = right.layout.dtype, "{" + ", ".join(self._totals) + "}"
        opcode = f"wgmma.mma_async.sync.aligned.m64n{self.columns}k{FRAGMENT_BYTES // dtype.bytes}.{TYPES[dtype]}"
        shared = [left, right] if isinstance(left, SharedMatrix) else [right]
        flags = ["1", "1"] * dtype.is_float  # Neither operand is negated.
        flags += [str(int(not matrix.layout.k_major)) for matrix in shared] * (dtype.bytes == 2)
        lefts, each = (left.descriptors(), 1) if isinstance(left, SharedMatrix) else (left, FRAGMENT_WORDS)
        rights = right.descriptors()
        assert len(lefts) == each * len(rights)

        # As one piece of text, so that LLVM can put nothing between the fence and the commit.
        lines = ["wgmma.fence.sync.aligned;"]
        for i in range(len(rights)):
            a, b = operand_list(i * each, each), f"${len(lefts) + i}"
            lines.append(f"{opcode} {', '.join([totals, a, b, str(int(add or i > 0)), *flags])};")
        self._issue([*lines, "wgmma.commit_group.sync.aligned;"], *lefts, *rights)

    def _take(self, opcode: str, sources: Sequence[str], dtype: DType) -> list[Value]:
        values = []
        for start in range(0, len(sources), MOVED_TOGETHER):
            lines = [f"{opcode} ${i}, {source};" for i, source in enumerate(sources[start : start + MOVED_TOGETHER])]
            values += self.builder.asm(NEWLINE.join(lines), [dtype] * len(lines), ordered=True)
        return values

    def _issue(self, lines: Sequence[str], *arguments: Value) -> None:
        self.builder.asm(NEWLINE.join(lines), [], *arguments, ordered=True)


def wait_for_groups(builder: Builder, pending: int = 0) -> None:
    """Wait for all but the warp's latest `pending` groups, whichever accumulators they belong to."""
    builder.asm(f"wgmma.wait_group.sync.aligned {pending};", [], ordered=True)


def proxy_fence(builder: Builder) -> None:
    """Order the thread's writes to shared memory before wgmma's and TMA's accesses that follow a barrier."""
    builder.asm("fence.proxy.async.shared::cta;", [], ordered=True)
