"""A warp's tensor-core work by ldmatrix and mma.sync, in squares of 16 by 16."""

from collections.abc import Sequence

from hlocc.codegen.builder import Value
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.memory import Address, SharedBuffer, load
from hlocc.codegen.words import operand_list
from hlocc.index.digits import hardware_digits, register_digit
from hlocc.index.expr import Expr, Level
from hlocc.ir.dtypes import DType
from hlocc.target import WARP_SIZE
from hlocc.tiling.operands import FRAGMENT_BYTES, TileLayout

MMA_FORMS = {
    DType.BF16: "m16n8k16.row.col.f32.bf16.bf16.f32",
    DType.F16: "m16n8k16.row.col.f32.f16.f16.f32",
    DType.F32: "m16n8k8.row.col.f32.tf32.tf32.f32",
    DType.S8: "m16n8k32.row.col.s32.s8.s8.s32",
}


def load_square(k: Kernel, buffer: SharedBuffer, layout: TileLayout, first: Expr, depth: int) -> list[Value]:
    """Four registers for the 16 rows from `first` on: the two halves of the side, for each half of k."""
    lane, half = hardware_digits(Level.THREAD, lane=WARP_SIZE)[0].expr, FRAGMENT_BYTES // 2 // buffer.dtype.bytes
    if not layout.k_major and buffer.dtype is DType.F32:
        quarter = register_digit("quarter", 4).expr
        slot = layout.slot(first + quarter % 2 * 8 + lane // 4, quarter // 2 * half + lane % 4 + depth)
        return [word.bitcast(DType.U32) for word in load(k.indices, buffer, slot).values]
    if layout.k_major:
        slot = layout.slot(first + lane % 16, lane // 16 * half + depth)
    else:
        slot = layout.slot(first + lane // 8 % 2 * 8, lane // 16 * half + lane % 8 + depth)
    form = f"ldmatrix.sync.aligned.m8n8.x4{'' if layout.k_major else '.trans'}.shared.b16 {operand_list(0, 4)}"
    address = buffer.address(k.indices, slot, {})
    return k.builder.asm(f"{form}, {address.text(4)};", [DType.U32] * 4, address.register, ordered=True)


def store_square(address: Address, words: Sequence[Value]) -> None:
    """A square's 16-bit results, in pairs. Lanes 0 to 15 give the addresses of its rows, the rest of their middles."""
    text = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 {address.text(0)}, {operand_list(1, 4)};"
    address.register.builder.asm(text, [], address.register, *words, ordered=True)


def multiply_square(
    dtype: DType, totals: Sequence[Value], rows: Sequence[Value], columns: Sequence[Value]
) -> list[Value]:
    """A square's eight accumulators, with the product of two loaded squares added."""
    operands = ", ".join(operand_list(start, count) for start, count in ((0, 4), (8, 4), (12, 2), (4, 4)))
    text = f"mma.sync.aligned.{MMA_FORMS[dtype]} {operands};"
    results = []
    for half in (0, 1):
        arguments = [*totals[4 * half : 4 * half + 4], *rows, *columns[half::2]]
        results += totals[0].builder.asm(text, [totals[0].dtype] * 4, *arguments, tied=4, ordered=True)
    return results
