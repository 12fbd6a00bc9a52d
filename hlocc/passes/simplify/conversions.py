"""Rules for changes of element type."""

from hlocc.ir import build
from hlocc.ir.dtypes import holds
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.passes.driver import rule


@rule(Op.CONVERT, Op.BITCAST_CONVERT, Op.REAL)
def same_type(node: Instruction) -> Instruction | None:
    [x] = node.operands
    return x if x.shape.dtype is node.shape.dtype else None


@rule(Op.CONVERT)
def skip_exact_conversion(node: Instruction) -> Instruction | None:
    """A conversion that loses nothing need not come before another. One that rounds stays."""
    match node:
        case Instruction(_, [Instruction(Op.CONVERT, [x]) as middle]):
            source, between, target = x.shape.dtype, middle.shape.dtype, node.shape.dtype
            # Into an integer, an integer wraps where a float saturates.
            same_overflow = source.is_float == between.is_float or target.is_float
            if holds(between, source) and not between.is_complex and same_overflow:
                return build.convert(x, target)
    return None


@rule(Op.BITCAST_CONVERT)
def merge_bitcast_converts(node: Instruction) -> Instruction | None:
    match node:
        case Instruction(_, [Instruction(Op.BITCAST_CONVERT, [x]) as middle]):
            if x.shape.dtype.bits == middle.shape.dtype.bits == node.shape.dtype.bits:
                return build.bitcast_convert(x, node.shape.dtype)
    return None


@rule(Op.REAL, Op.IMAG)
def part_of_complex(node: Instruction) -> Instruction | None:
    match node:
        case Instruction(op, [Instruction(Op.COMPLEX, [real, imaginary])]):
            return real if op is Op.REAL else imaginary
    return None
