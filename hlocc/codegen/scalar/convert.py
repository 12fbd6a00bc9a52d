"""Conversions between element types. Each rounds once."""

import math

from hlocc.codegen.builder import Value, llvm_type
from hlocc.codegen.scalar import minifloats
from hlocc.codegen.scalar.floats import absolute, copysign, format_of, is_nan, to_bits, trunc
from hlocc.codegen.scalar.minifloats import is_minifloat
from hlocc.codegen.scalar.pairs import pair_type
from hlocc.ir.attrs import ReducePrecision
from hlocc.ir.dtypes import DType, complex_type, integer_type

UNIT_FLOAT, UNIT_FLOAT_BITS = 1.5 * 2**23, 0x4B400000


def pack(real: Value, imaginary: Value) -> Value:
    builder, dtype = real.builder, complex_type(real.dtype)
    half = builder.emit(f"insertelement {llvm_type(dtype)} poison, {real}, i32 0", dtype)
    return builder.emit(f"insertelement {half}, {imaginary}, i32 1", dtype)


def unpack(z: Value) -> tuple[Value, Value]:
    """The real and imaginary parts, of a real number too."""
    if not z.dtype.is_complex:
        return z, z.like(0)
    real, imaginary = (z.builder.emit(f"extractelement {z}, i32 {part}", z.dtype.real) for part in (0, 1))
    return real, imaginary


def convert(value: Value, dtype: DType) -> Value:
    source = value.dtype
    if source is dtype:
        return value
    if source is DType.BF16 and value.lane:  # Left to itself, ptxas takes two instructions for the upper half.
        word = value.builder.emit(f"bitcast {pair_type(value)} {value.lane.pair} to i32", DType.U32)
        return convert((word & 0xFFFF0000 if value.lane.position else word << 16).bitcast(DType.F32), dtype)
    if source.is_float and source.bits < 32:
        return convert(minifloats.decode(value) if is_minifloat(source) else value.cast("fpext", DType.F32), dtype)
    if dtype.is_complex:
        return pack(*(convert(part, dtype.real) for part in unpack(value)))
    if source.is_complex:
        real, imaginary = unpack(value)
        return real.ne(0) | imaginary.ne(0) if dtype is DType.PRED else convert(real, dtype)
    if dtype is DType.PRED:
        return value.ne(0)
    if dtype.is_integer:
        return _saturate(value, dtype) if source.is_float else value.resize(dtype)
    if source is DType.S1:  # LLVM's NVPTX back end would give +1.
        return convert(value.ne(0).select(value.builder.constant(-1, DType.F32), 0), dtype)
    if dtype.bits < 32:
        single = _round_to_odd(value)
        return minifloats.encode(single, dtype) if is_minifloat(dtype) else single.cast("fptrunc", dtype)
    if source.is_float:
        return value.cast("fpext" if dtype is DType.F64 else "fptrunc", dtype)
    if source.bits < 32 and dtype is DType.F32:
        return _small_integer(value)
    return value.cast("sitofp" if source.is_signed else "uitofp", dtype)


def _small_integer(x: Value) -> Value:
    """Added to the bits of a float whose unit is 1. The conversion instruction has an eighth of an addition's rate."""
    return (x.resize(DType.S32) + UNIT_FLOAT_BITS).bitcast(DType.F32) - UNIT_FLOAT


def _saturate(x: Value, dtype: DType) -> Value:
    """Truncated and clamped to the integer type, with NaN as 0."""
    if dtype.bits == 1:  # The back end gets this wrong too.
        return (x <= -1 if dtype.is_signed else x >= 1).bitcast(dtype)
    return x.builder.call(f"llvm.fpto{'s' if dtype.is_signed else 'u'}i.sat.{llvm_type(dtype)}.{x.dtype}", dtype, x)


def _round_to_odd(value: Value) -> Value:
    """An f32 whose last bit records that some were lost, so that it narrows further as the value itself would."""
    if value.dtype is DType.F32 or value.dtype.bits <= 16:
        return convert(value, DType.F32)
    [cut] = value.builder.asm(f"cvt.rz.f32.{value.dtype} $0, $1;", [DType.F32], value)
    return (to_bits(cut) | convert(cut, value.dtype).ne(value).resize(DType.S32)).bitcast(DType.F32)


def bitcast_convert(value: Value, dtype: DType) -> Value:
    """Between equal widths. A pred counts as a byte. A 4-bit float is held in a byte, but a 4-bit integer is not."""
    if dtype is DType.PRED:
        return value if value.dtype is dtype else value.bitcast(DType.U8).ne(0)
    if value.dtype is DType.PRED:
        return value.resize(DType.U8).bitcast(dtype)
    if is_minifloat(value.dtype):
        return to_bits(value, signed=False).cast("trunc", dtype)
    return value.cast("zext" if is_minifloat(dtype) else "bitcast", dtype)


def stochastic_convert(value: Value, random: Value, dtype: DType) -> Value:
    """To an integer: away from zero if the random bits, read as a fraction, are less than the value's fraction."""
    wide = convert(value, DType.F64 if value.dtype is DType.F64 else DType.F32)
    size = absolute(wide)
    whole = trunc(size)
    threshold = convert((size - whole) * 2.0**random.dtype.bits, random.dtype)
    return convert(copysign((random < threshold).select(whole + 1, whole), wide), dtype)


def reduce_precision(x: Value, precision: ReducePrecision) -> Value:
    """Round to a narrower format that has no subnormals, and stay in this type."""
    form = format_of(x.dtype)
    if is_minifloat(x.dtype):
        if precision.exponent_bits >= form.exponent_bits:  # The type's own subnormals stay.
            precision = ReducePrecision(format_of(DType.F32).exponent_bits, precision.mantissa_bits)
        return convert(reduce_precision(convert(x, DType.F32), precision), x.dtype)
    bits = to_bits(x, signed=False)
    sign = bits & 1 << x.dtype.bits - 1
    size = bits ^ sign
    if precision.mantissa_bits < form.mantissa_bits:
        size = minifloats.round_off(size, form.mantissa_bits - precision.mantissa_bits)
    if precision.exponent_bits < form.exponent_bits:
        reach = (1 << precision.exponent_bits - 1) - 1
        exponent = size >> form.mantissa_bits
        size = (exponent > form.bias + reach).select(to_bits(x.like(math.inf), signed=False), size)
        size = (exponent <= form.bias - reach).select(0, size)
    return is_nan(x).select(x, (size | sign).bitcast(x.dtype))


def total_order_key(x: Value) -> Value:
    """A signed integer that sorts as the float does in IEEE's total order: -NaN, -inf, ..., -0, +0, ..., inf, NaN."""
    if is_minifloat(x.dtype) and not minifloats.codes_of(x.dtype).has_negative_zero:
        x = convert(x, DType.F32)
    key = integer_type(8 * x.dtype.bytes, signed=True)
    bits = x.bitcast(key) << key.bits - x.dtype.bits
    return bits ^ (bits >> key.bits - 1) & (1 << key.bits - 1) - 1
