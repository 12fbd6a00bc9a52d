"""Which type the tensor cores may multiply a dot's or a convolution's operands in."""

from hlocc.hardware.atoms import WGMMA
from hlocc.index.folds import Matmul
from hlocc.ir.attrs import Convolution, Dot
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.options import Options
from hlocc.tiling.region import Region

# Other algorithms ask for more precision than one pass gives, so they run in full f32.
ALGORITHM_TYPES = {
    "dot_bf16_bf16_bf16": DType.BF16,
    "dot_bf16_bf16_f32": DType.BF16,
    "dot_f16_f16_f16": DType.F16,
    "dot_f16_f16_f32": DType.F16,
    "dot_tf32_tf32_f32": DType.F32,
}
FAST_FP8 = "dot_any_f8_any_f8_f32_fast_accum"
IN_PIECES = "dot_bf16_bf16_f32_x3"
IN_NINE_PIECES = "dot_bf16_bf16_f32_x9"


def piece_count(node: Instruction) -> int:
    """Into how many bf16 pieces a kernel cuts an f32 operand that meets a bf16 one.

    Attention's two are closer than TF32, and take as much time. Three are exact.
    """
    if node.op is not Op.DOT or {operand.shape.dtype for operand in node.operands} != {DType.F32, DType.BF16}:
        return 1
    return {IN_PIECES: 2, IN_NINE_PIECES: 3}.get(node.attrs_as(Dot).algorithm, 1)


def tensor_type(region: Region, node: Instruction, options: Options) -> DType | None:
    """F32 stands for TF32. None means that tensor cores would lose precision that the program is owed."""
    record, operand, result = node.attrs, node.operands[0].shape.dtype, node.shape.dtype
    assert isinstance(record, Dot | Convolution)
    if piece_count(node) > 1:
        return DType.BF16
    if result is DType.F64 and operand.is_float and record.algorithm in ("", "unset", "dot_f64_f64_f64"):
        return DType.F64
    if result.bits > 32:
        return None
    if operand.is_integer and result.is_integer:
        return DType.S8 if operand.bits < 8 or operand is DType.S8 else None
    if not (operand.is_float and result.is_float) or operand in (DType.F64, DType.F8E8M0FNU):
        return None
    if operand in (DType.F8E4M3FN, DType.F8E5M2) and options.target.has_wgmma:
        # The fp8 tensor cores keep fewer bits of a sum than f32 has, so the program must have asked for that.
        matmul = Matmul.of(node)
        if (options.fast_math or record.algorithm == FAST_FP8) and min(matmul.m, matmul.n) >= WGMMA.rows:
            return operand
    if operand is not DType.F32:
        return DType.BF16 if operand is DType.BF16 else DType.F16  # It holds every narrower float exactly.
    if record.algorithm not in ("", "unset"):
        return ALGORITHM_TYPES.get(record.algorithm)
    if not options.tf32 or "highest" in record.operand_precision:
        return None
    converts = [x for x in region.behind(node.operands) if x.op is Op.CONVERT and x in region]
    widens_a_byte = any(x.shape.dtype is DType.F32 and x.operands[0].shape.dtype.bits <= 8 for x in converts)
    return None if widens_a_byte else DType.F32
