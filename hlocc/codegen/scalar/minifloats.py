"""Floats of 8 bits or fewer, to and from f32. Each is its code in a byte; ml_dtypes says what the codes mean."""

import math
from functools import cache

import ml_dtypes
import numpy as np

from hlocc.codegen.builder import Value
from hlocc.codegen.scalar.floats import absolute, format_of, is_nan, sign_bit, to_bits
from hlocc.ir.dtypes import DType
from hlocc.support.frozen import frozen

F32 = format_of(DType.F32)
HARDWARE_NAMES = {DType.F8E4M3FN: "e4m3x2", DType.F8E5M2: "e5m2x2"}
HARDWARE_CAPABILITY = 89


@frozen
class Codes:
    """The codes that some positive values round to."""

    sign: int
    largest: int
    overflow: int  # Infinity if there is one, else NaN if there is one, else the largest.
    nan: int
    has_infinity: bool
    has_nan: bool
    has_negative_zero: bool


def is_minifloat(dtype: DType) -> bool:
    return dtype.is_float and dtype.bits <= 8


@cache
def codes_of(dtype: DType) -> Codes:
    with np.errstate(all="ignore"):
        values = np.array([float(ml_dtypes.finfo(dtype.numpy).max), math.inf, math.nan, -0.0]).astype(dtype.numpy)
    largest, overflow, nan, _ = map(int, values.view(np.uint8))
    _, infinity, not_a_number, zero = map(float, values)
    negative_zero = zero == 0 and math.copysign(1, zero) < 0
    return Codes(
        1 << dtype.bits - 1, largest, overflow, nan, math.isinf(infinity), math.isnan(not_a_number), negative_zero
    )


def decode(x: Value) -> Value:
    code = to_bits(x, signed=False).resize(DType.U32)
    if x.dtype is DType.F8E8M0FNU:  # An f32's exponent, but that 0 stands for 2^-127 and 255 for NaN.
        return ((code.eq(0) | code.eq(255)).resize(DType.U32) << 22 | code << 23).bitcast(DType.F32)
    if x.dtype is DType.F8E5M2:  # The upper half of an f16.
        return (code.resize(DType.U16) << 8).bitcast(DType.F16).cast("fpext", DType.F32)
    if _in_hardware(x, x.dtype):
        [halves] = x.builder.asm(f"cvt.rn.f16x2.{HARDWARE_NAMES[x.dtype]} $0, $1;", [DType.U32], code.resize(DType.U16))
        return halves.resize(DType.U16).bitcast(DType.F16).cast("fpext", DType.F32)

    form, codes = format_of(x.dtype), codes_of(x.dtype)
    magnitude = code & codes.sign - 1
    # With the fields in f32's places, only the bias is wrong, for subnormals too.
    value = (magnitude << F32.mantissa_bits - form.mantissa_bits).bitcast(DType.F32) * 2.0 ** (F32.bias - form.bias)
    if codes.has_nan:
        value = (magnitude > codes.largest if codes.has_negative_zero else code.eq(codes.nan)).select(math.nan, value)
    if codes.has_infinity:
        value = magnitude.eq(codes.overflow).select(math.inf, value)
    # By its bits, since PTX leaves open the sign of a negated NaN, and total order needs it.
    return (value.bitcast(DType.U32) | (code & codes.sign) << 32 - x.dtype.bits).bitcast(DType.F32)


def encode(x: Value, dtype: DType) -> Value:
    """An f32 rounded to nearest even."""
    code = _encode_exponent(x) if dtype is DType.F8E8M0FNU else _encode_signed(x, dtype)
    return code.resize(DType.U8).bitcast(dtype)


def _encode_signed(x: Value, dtype: DType) -> Value:
    form, codes = format_of(dtype), codes_of(dtype)
    size = absolute(x)
    if _in_hardware(x, dtype):
        [pair] = x.builder.asm(f"cvt.rn.satfinite.{HARDWARE_NAMES[dtype]}.f32 $0, $1, $1;", [DType.U16], size)
        code = pair.resize(DType.U8).resize(DType.U32)
    else:
        bits, dropped = to_bits(size, signed=False), F32.mantissa_bits - form.mantissa_bits
        normal = (round_off(bits, dropped) >> dropped) - (F32.bias - form.bias << form.mantissa_bits)
        # The last place of this number is the smallest subnormal, so an addition rounds to it.
        shifter = x.like(2.0 ** (1 - form.bias + dropped))
        subnormal = to_bits(size + shifter, signed=False) - to_bits(shifter, signed=False)
        code = (size < 2.0 ** (1 - form.bias)).select(subnormal, normal)

    largest = float(ml_dtypes.finfo(dtype.numpy).max)
    halfway = largest + 2.0 ** (math.frexp(largest)[1] - form.mantissa_bits - 2)
    code = size.compare(">=" if codes.largest % 2 else ">", halfway).select(codes.overflow, code)
    code = is_nan(x).select(codes.nan, code)
    negative = sign_bit(x) if codes.has_negative_zero else sign_bit(x) & (code & codes.sign - 1).ne(0)
    return negative.select(code ^ codes.sign, code)


def _encode_exponent(x: Value) -> Value:
    """The nearest power of two, with ties going up. There is no zero, sign or infinity: those give NaN."""
    bits = to_bits(x, signed=False)
    code = (bits < 3 << 21).select(0, bits + (1 << 22) >> 23)
    return ((x > 0) & (code < 255)).select(code, 255)


def round_off(bits: Value, dropped: int) -> Value:
    """The nearest multiple of 2^dropped, with ties to even."""
    return bits + ((bits >> dropped) & 1) + ((1 << dropped - 1) - 1) & -(1 << dropped)


def _in_hardware(x: Value, dtype: DType) -> bool:
    return dtype in HARDWARE_NAMES and x.builder.options.target.capability >= HARDWARE_CAPABILITY
